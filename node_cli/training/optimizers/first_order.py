"""Adam and plain gradient descent."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from node_cli.ode.problem import Ints
from node_cli.training.optimizers.optimizer import Optimizer, Progress, Stuck
from node_cli.training.tasks.task import Task

_HALVINGS = 10
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class FirstOrder(Optimizer):
    saved: ClassVar[tuple[str, ...]] = ("previous", "steps")

    def __init__(self, task: Task, x: Tensor, rate: Callable[[int], float]) -> None:
        super().__init__(task, x)
        self.rate, self.steps = rate, 0
        self.previous: Tensor | None = None

    def retreats(self) -> Iterator[Tensor]:
        """The last step's end, then ever nearer to where it began. A point that fails is a rejected step."""
        yield self.x
        if self.previous is not None:
            yield from (torch.lerp(self.previous, self.x, 0.5**k) for k in range(1, _HALVINGS))
            yield self.previous

    def step(self, indices: Ints | None) -> Progress:
        for refused, x in enumerate(self.retreats()):
            evaluation = self.task.gradient(x, indices)
            gradient = evaluation.gradient
            assert gradient is not None
            norm = math.sqrt(gradient.dot(gradient).item())
            if math.isfinite(evaluation.loss + norm):
                self.steps, self.refused = self.steps + 1, self.refused + bool(refused)
                self.previous, self.x = x, self.project(self.update(x, gradient, bool(refused)))
                return Progress(evaluation, norm)
        raise Stuck(self.task, x, evaluation, indices)

    def final(self) -> Tensor:
        return next((x for x in self.retreats() if self.task.value(x).finite), self.x)

    @abstractmethod
    def update(self, x: Tensor, gradient: Tensor, retreated: bool) -> Tensor: ...


class Sgd(FirstOrder):
    def update(self, x: Tensor, gradient: Tensor, retreated: bool) -> Tensor:
        return x.add(gradient, alpha=-self.rate(self.steps))


class Adam(FirstOrder):
    """As torch.optim.Adam, but a named parameter steps in units of its guess's power of ten."""

    saved = (*FirstOrder.saved, "mean", "square")

    def __init__(self, task: Task, x: Tensor, rate: Callable[[int], float]) -> None:
        super().__init__(task, x, rate)
        self.mean, self.square = torch.zeros_like(x), torch.zeros_like(x)
        units = 10 ** np.trunc(np.log10(task.space.scale))
        self.units = None if (units == 1).all() else task.backend.placement.tensor(units)
        self.decay, self.epsilon = (
            x.new_tensor(_BETAS[1]),
            x.new_tensor(_EPSILON),
        )  # Python scalars cost more.

    def update(self, x: Tensor, gradient: Tensor, retreated: bool) -> Tensor:
        if self.units is not None:
            gradient = gradient * self.units
        if retreated:  # The momentum led to a point that could not be solved.
            self.mean.zero_()
        self.mean.lerp_(gradient, 1 - _BETAS[0])
        self.square.mul_(self.decay).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        correction = math.sqrt(1 - _BETAS[1] ** self.steps)
        spread = self.square.sqrt().add_(self.epsilon, alpha=correction)
        size = self.rate(self.steps) * correction / (1 - _BETAS[0] ** self.steps)
        return x.addcdiv(self.mean if self.units is None else self.mean * self.units, spread, value=-size)
