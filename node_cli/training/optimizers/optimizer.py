"""What the training loop asks of an optimiser."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from node_cli.ode.problem import Ints
from node_cli.training.tasks.task import Evaluation, Task


@dataclass(slots=True)
class Progress:
    """The loss and gradient where a step began."""

    evaluation: Evaluation
    gradient_norm: float
    trial_steps: int = 0  # The solver's, at the points that were tried from there.


class Stuck(Exception):
    """The loss or its gradient is not finite at a point that there is no way back from."""

    def __init__(self, task: Task, x: Tensor, evaluation: Evaluation, indices: Ints | None = None) -> None:
        super().__init__("the loss or its gradient is not finite")
        self.task, self.x, self.evaluation, self.indices = task, x, evaluation, indices


class Optimizer(ABC):
    saved: ClassVar[tuple[str, ...]] = ()  # The attributes, beside these, that a resume needs.

    def __init__(self, task: Task, x: Tensor) -> None:
        self.task, self.x, self.converged = task, x, False
        self.refused = 0  # Trial points that could not be solved.
        tensor, space = task.backend.placement.tensor, task.space
        self.bounded, self.low, self.high = space.bounded, tensor(space.low), tensor(space.high)

    @abstractmethod
    def step(self, indices: Ints | None) -> Progress:
        """Must leave the state as it was if an evaluation raises."""

    def final(self) -> Tensor:
        """The latest point that can be solved."""
        return self.x

    def project(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high) if self.bounded else x

    def held(self, x: Tensor, gradient: Tensor) -> Tensor:
        """The variables that are on a bound and pressing against it."""
        pushes_down, pushes_up = (gradient > 0).to(x.device), (gradient < 0).to(x.device)
        return ((x <= self.low) & pushes_down) | ((x >= self.high) & pushes_up)

    def state(self) -> dict[str, Any]:
        return {
            name: _copied(getattr(self, name), "cpu") for name in ("x", "converged", "refused", *self.saved)
        }

    def load_state(self, state: dict[str, Any]) -> None:
        device = self.x.device
        for name, value in state.items():
            setattr(self, name, _copied(value, device))


def _copied(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, list):
        return [_copied(item, device) for item in value]
    if isinstance(value, Tensor):
        stays = value.dtype == torch.float64 and torch.device(device).type == "mps"
        return value.detach().to("cpu" if stays else device, copy=True)
    return value
