"""`scale: log` for the optimisers that take only gradients. Levenberg-Marquardt steps by factors itself."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from node_cli.ode.problem import Ints
from node_cli.training.optimizers.optimizer import Optimizer, Progress, Stuck
from node_cli.training.tasks.task import Evaluation, Task

_LONGEST = 2.0


class _OfLogarithms(Task):
    """The same task, as a function of the logarithms of the variables that are on a log scale."""

    def __init__(self, task: Task) -> None:
        space, places, tensor = task.space, task.space.logarithmic, task.backend.placement.tensor
        low, high, scale = space.low.copy(), space.high.copy(), space.scale.copy()
        with np.errstate(divide="ignore"):
            low[places], high[places], scale[places] = np.log(low[places]), np.log(high[places]), 1
        logs = replace(space, low=low, high=high, scale=scale, logarithmic=places[:0])
        super().__init__(task.variables, task.backend, logs, penalised=False)
        self.task, self.places, self.units, self.terms = task, tensor(places), task.units, task.terms
        self.bounds = [tensor(each[places]) for each in (low, high, space.low, space.high)]

    def logarithms(self, x: Tensor) -> Tensor:
        return x.index_copy(0, self.places, x[self.places].log())

    def natural(self, z: Tensor) -> Tensor:
        """A bound comes back exactly, whatever exp rounds to."""
        logs, (lowest, highest, low, high) = z[self.places], self.bounds
        values = torch.where(logs <= lowest, low, torch.where(logs >= highest, high, logs.exp()))
        return z.index_copy(0, self.places, values.clamp(low, high))

    def longest_move(self, direction: Tensor) -> float:
        """A leap over many decades may lower the loss, and land where a value has no effect."""
        return _LONGEST / (float(direction[self.places].abs().max()) or 1e-300)

    def _value(self, x: Tensor) -> Evaluation:
        return self.task.value(self.natural(x))

    def gradient(self, x: Tensor, indices: Ints | None = None) -> Evaluation:
        """The inner task has applied any hooks."""
        return self._gradient(x, indices)

    def _gradient(self, x: Tensor, indices: Ints | None) -> Evaluation:
        evaluation = self.task.gradient(values := self.natural(x), indices)
        if evaluation.gradient is not None:
            evaluation.gradient[self.places] *= values[self.places]
        return evaluation


class OnLogScale(Optimizer):
    """Its own point is on the natural scale, like every other that a run sees or saves."""

    def __init__(self, task: Task, x: Tensor, build: Callable[[Task, Tensor], Optimizer]) -> None:
        super().__init__(task, x)
        self.logs = _OfLogarithms(task)
        self.inner, self.moved = build(self.logs, self.logs.logarithms(x)), False

    def step(self, indices: Ints | None) -> Progress:
        try:
            progress = self.inner.step(indices)
        except Stuck as stuck:
            raise Stuck(self.task, self.logs.natural(stuck.x), stuck.evaluation, stuck.indices) from None
        self.x, self.moved = self.logs.natural(self.inner.x), True
        self.converged, self.refused = self.inner.converged, self.inner.refused
        return progress

    def final(self) -> Tensor:
        return self.logs.natural(self.inner.final()) if self.moved else self.x

    def state(self) -> dict[str, Any]:
        return super().state() | {"moved": self.moved, "inner": self.inner.state()}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state({name: value for name, value in state.items() if name != "inner"})
        self.inner.load_state(state["inner"])
