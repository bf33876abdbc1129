"""Adam, AdamW and plain gradient descent."""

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
_NORM_EPSILON = 1e-6  # As in torch.nn.utils.clip_grad_norm_.


class FirstOrder(Optimizer):
    saved: ClassVar[tuple[str, ...]] = ("previous", "steps")

    def __init__(
        self, task: Task, x: Tensor, rate: Callable[[int], float], weight_decay: float, clip: float | None
    ) -> None:
        super().__init__(task, x)
        self.rate, self.clip, self.steps = rate, clip, 0
        self.weight_decay = weight_decay * _parameters(task) if weight_decay else None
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
                idle = evaluation.idle
                moved = self.update(*self.decayed(x, self.clipped(gradient, norm)), bool(refused), idle)
                moved = moved if idle is None else x.where(idle, moved)
                self.previous, self.x = x, self.project(moved)
                return Progress(evaluation, norm)
        raise Stuck(self.task, x, evaluation, indices)

    def clipped(self, gradient: Tensor, norm: float) -> Tensor:
        if self.clip is None or norm + _NORM_EPSILON <= self.clip:
            return gradient
        return gradient * (self.clip / (norm + _NORM_EPSILON))

    def decayed(self, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The point and the gradient to update from."""
        return x, gradient if self.weight_decay is None else gradient.addcmul(self.weight_decay, x)

    def final(self) -> Tensor:
        return next((x for x in self.retreats() if self.task.value(x).finite), self.x)

    @abstractmethod
    def update(self, x: Tensor, gradient: Tensor, retreated: bool, idle: Tensor | None) -> Tensor: ...


class Sgd(FirstOrder):
    def update(self, x: Tensor, gradient: Tensor, retreated: bool, idle: Tensor | None) -> Tensor:
        return x.add(gradient, alpha=-self.rate(self.steps))


class Adam(FirstOrder):
    """As torch.optim.Adam, but a named parameter steps in units of its guess's power of ten."""

    saved = (*FirstOrder.saved, "mean", "square", "missed")

    def __init__(
        self, task: Task, x: Tensor, rate: Callable[[int], float], weight_decay: float, clip: float | None
    ) -> None:
        super().__init__(task, x, rate, weight_decay, clip)
        self.mean, self.square = torch.zeros_like(x), torch.zeros_like(x)
        self.missed: Tensor | None = None  # For each variable, the steps in which it was idle.
        units = 10 ** np.trunc(np.log10(task.space.scale))
        self.units = None if (units == 1).all() else task.backend.placement.tensor(units)
        # Python scalars cost more.
        self.decay, self.epsilon = x.new_tensor(_BETAS[1]), x.new_tensor(_EPSILON)

    def update(self, x: Tensor, gradient: Tensor, retreated: bool, idle: Tensor | None) -> Tensor:
        if self.units is not None:
            gradient = gradient * self.units
        if retreated:  # The momentum led to a point that could not be solved.
            self.mean.zero_()
        if idle is not None or self.missed is not None:
            return self.update_some(
                x, gradient, torch.zeros_like(x, dtype=torch.bool) if idle is None else idle
            )
        self.mean.lerp_(gradient, 1 - _BETAS[0])
        self.square.mul_(self.decay).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        correction = math.sqrt(1 - _BETAS[1] ** self.steps)
        spread = self.square.sqrt().add_(self.epsilon, alpha=correction)
        size = self.rate(self.steps) * correction / (1 - _BETAS[0] ** self.steps)
        return x.addcdiv(self.mean if self.units is None else self.mean * self.units, spread, value=-size)

    def update_some(self, x: Tensor, gradient: Tensor, idle: Tensor) -> Tensor:
        """As in torch, an idle variable keeps its moments, and the step does not count for it."""
        self.missed = idle.long() if self.missed is None else self.missed + idle
        self.mean = self.mean.where(idle, self.mean.lerp(gradient, 1 - _BETAS[0]))
        self.square = self.square.where(idle, self.square.lerp(gradient.square(), 1 - _BETAS[1]))
        steps = (self.steps - self.missed).clamp(min=1).to(x.dtype)
        mean, square = self.mean / (1 - _BETAS[0] ** steps), self.square / (1 - _BETAS[1] ** steps)
        mean = mean if self.units is None else mean * self.units
        return x.addcdiv(mean, square.sqrt() + _EPSILON, value=-self.rate(self.steps))


class AdamW(Adam):
    """The decay shrinks the values themselves, and so is not divided by the gradient's size."""

    def decayed(self, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        if self.weight_decay is None:
            return x, gradient
        return x.addcmul(self.weight_decay, x, value=-self.rate(self.steps)), gradient


FIRST_ORDER: dict[str, type[Sgd | Adam]] = {"adam": Adam, "adamw": AdamW, "sgd": Sgd}


def _parameters(task: Task) -> Tensor:
    """One for each of the model's parameters, and zero for each fitted initial state."""
    variables = task.variables
    flags = np.arange(len(task.space)) < variables.shared
    flags[list(variables.listed.values())] = True
    return task.backend.placement.tensor(flags.astype(np.float64))
