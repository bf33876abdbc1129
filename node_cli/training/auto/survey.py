"""A look at the loss alone, over many decades, for guesses so far off that its slope leads nowhere."""

import math
from collections.abc import Iterable

import numpy as np

from node_cli import interrupt
from node_cli.data.dataset import Floats
from node_cli.training.planner import or_infinite
from node_cli.training.tasks.task import Task

_DECADES = np.arange(0.5, 9.1, 0.5)
_SWEEPS = 3
_CLEARLY = 0.99  # A loss must fall to this share, since a plateau slopes gently away from the data.


class Survey:
    """It stops looking when its solves have taken `solver_steps`."""

    def __init__(self, task: Task, solver_steps: float) -> None:
        self.task, self.left = task, solver_steps

    def loss(self, values: Floats) -> float:
        space = self.task.variables.space
        if self.left <= 0 or (values < space.low).any() or (values > space.high).any():
            return math.inf
        interrupt.poll()
        found = self.task.value(self.task.start_from(self.task.backend.placement.tensor(values)))
        self.left -= found.accepted + found.rejected
        return or_infinite(found.loss)

    def best(self, candidates: Iterable[Floats]) -> Floats:
        return min(candidates, key=self.loss)

    def scanned(self, values: Floats, groups: list[list[int]]) -> Floats:
        """Makes the best change of one group by one factor, and then looks again from there."""
        lowest = self.loss(values)
        for _ in range(_SWEEPS):
            rays = (self.ray(values, group, sign, lowest) for group in groups for sign in (-1, 1))
            loss, moved = min(rays, key=lambda each: each[0])
            if not loss < lowest:
                break
            lowest, values = loss, moved
        return values

    def ray(self, values: Floats, group: list[int], sign: int, lowest: float) -> tuple[float, Floats]:
        """Beyond a point that cannot be solved there are seldom any that can, and failures are dear."""
        best, solved, failures = values, lowest < math.inf, 0
        for decades in sign * _DECADES:
            moved = values.copy()
            moved[group] *= 10**decades
            if (loss := self.loss(moved)) < _CLEARLY * lowest:
                lowest, best = loss, moved
            solved, failures = solved or loss < math.inf, (failures + 1) * (loss == math.inf)
            if solved and failures > 1:
                break
        return lowest, best
