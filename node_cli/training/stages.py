"""A stage: one optimiser on one view of the data."""

import math
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from node_cli.training.cost import Way
from node_cli.training.optimizers.first_order import FIRST_ORDER
from node_cli.training.optimizers.lbfgs import Lbfgs
from node_cli.training.optimizers.levenberg import LevenbergMarquardt
from node_cli.training.optimizers.log_scale import OnLogScale
from node_cli.training.optimizers.optimizer import Optimizer
from node_cli.training.tasks.task import Scope, Task

DEFAULT_STEPS = {"adam": 1000, "adamw": 1000, "sgd": 1000, "lbfgs": 500, "lm": 200}
DEFAULT_RATE = 0.01
DEFAULT_DECAY = {"adamw": 0.01}


@dataclass(frozen=True)
class Stage:
    optimizer: str
    steps: int
    segment: int | None = None
    lr: float = DEFAULT_RATE
    final_lr: float | None = None
    batch_size: int | None = None
    window: float | None = None
    weight_decay: float = 0.0
    clip: float | None = None
    # The rest is chosen by `auto` alone.
    warm_up: bool = False  # It finds a start for the next, so it may stop early, fail or be undone.
    free_starts: bool = False
    logarithmic: bool = False  # Parameters move by factors.
    squares: bool = False  # A likelihood is approached by least squares.
    penalty: float = 0.0  # On the weights of networks that have none of their own.
    solver_steps: int | None = None  # It ends when its solves have taken this many.

    @property
    def scope(self) -> Scope:
        return Scope(self.segment, self.window, self.free_starts)

    def on(self, scope: Scope) -> Self:
        return replace(self, segment=scope.segment, window=scope.window, free_starts=scope.free_starts)

    @property
    def first_order(self) -> bool:
        return self.optimizer in FIRST_ORDER

    def rate(self, step: int) -> float:
        if self.final_lr is None:
            return self.lr
        return (
            self.final_lr
            + (self.lr - self.final_lr) * (1 + math.cos(math.pi * min(1, step / self.steps))) / 2
        )

    def build(self, task: Task, x: Tensor) -> Optimizer:
        if self.optimizer != "lm" and len(task.space.logarithmic):
            return OnLogScale(task, x, self.build)
        if self.first_order:
            return FIRST_ORDER[self.optimizer](task, x, self.rate, self.weight_decay, self.clip)
        if self.optimizer == "lbfgs":
            return Lbfgs(task, x)
        return LevenbergMarquardt(task, x, self.tolerance(task), self.logarithmic)

    def tolerance(self, task: Task) -> float:
        """The share of the loss that a step must gain. One residual's square is the unit of what matters."""
        if task.workload.way == Way.EXACT:
            if task.residual_variance and not (self.warm_up or self.penalty):
                # Scoring converges only by a steady factor, which is the nearer to 1 the more is trained.
                return min(1e-8 * len(task.space) ** 3, 2e-5) / task.terms
            return 1e-4 if self.warm_up else 0.01 / task.residuals if self.penalty else 1e-12
        # Such steps are dear, and come nearer to the minimum only by a steady factor.
        return 1e-3 if self.warm_up else (0.01 if task.space.named.all() else 0.25) / task.residuals

    def __str__(self) -> str:
        return self.described(self.steps)

    def described(self, steps: int, exact: bool = True) -> str:
        """When train.steps leaves it `steps`; or, if not `exact`, at most so many."""
        parts = [f"{self.optimizer} on {self.scope}"] + ["on a log scale"] * self.logarithmic
        parts += ["by least squares"] * self.squares
        parts += [f"penalty {self.penalty:.2g}"] * bool(self.penalty)
        parts.append(f"{'' if self.first_order and exact else 'up to '}{steps} step{'s' * (steps != 1)}")
        over = f" by step {self.steps}" * (steps != self.steps)
        parts += [
            f"lr {self.lr:g}" + (f" to {self.final_lr:g}{over}" if self.final_lr is not None else "")
        ] * self.first_order
        parts += [f"weight decay {self.weight_decay:g}"] * bool(self.weight_decay)
        parts += [] if self.clip is None else [f"gradient clipped at {self.clip:g}"]
        return ", ".join(parts + [f"batches of {self.batch_size}"] * bool(self.batch_size))
