"""Runge-Kutta coefficients as data, shared by the torch and native engines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Tableau:
    name: str
    order: int
    a: Floats  # Lower triangular; a diagonal that is not zero makes the stage implicit.
    b: Floats
    dense: Floats  # Dense output: stage i's weight at a fraction x of the step is sum_j dense[i, j] x^(j+1).
    dense_order: int
    error: Floats | None = None  # b minus the embedded weights.
    error_order: int = 0  # The estimate shrinks as the step to this power.
    coarse_error: Floats | None = None  # A second estimate, of lower order, which DOP853 blends in.

    def __post_init__(self) -> None:
        sums = [
            self.b.sum() - 1,
            *(self.dense.sum(1) - self.b),
            0 if self.error is None else self.error.sum(),
        ]
        if np.triu(self.a, 1).any() or np.abs(sums).max() > 1e-10:
            raise ValueError(f"the coefficients of {self.name} are inconsistent")

    @property
    def stages(self) -> int:
        return len(self.b)

    @cached_property
    def c(self) -> Floats:
        sums = self.a.sum(1)
        return np.where(np.abs(sums - 1) < 1e-12, 1.0, sums)

    @cached_property
    def implicit(self) -> bool:
        return bool(self.a.diagonal().any())

    @cached_property
    def fsal(self) -> int:
        """First same as last (FSAL): the stage that is also the next step's first, or -1."""
        same = [i for i in range(self.stages) if np.array_equal(self.a[i], self.b)]
        return same[0] if same and not self.implicit else -1

    @cached_property
    def last_gaps(self) -> tuple[Floats, Floats]:
        """The weights that give the last two stages' difference in slope and, over h, in state."""
        unit = np.eye(self.stages)
        return unit[-1] - unit[-2], self.a[-1] - self.a[-2]

    @cached_property
    def predictor(self) -> Floats:
        """Like `a`, for a guess of each stage's state: the parabola through the three nearest before it."""
        rows = np.zeros_like(self.a)
        for i in range(1, self.stages):
            nearest = np.argsort(np.abs(self.c[:i] - self.c[i]), kind="stable")[:3]
            powers = np.vander(self.c[nearest] - self.c[i], increasing=True)
            rows[i] = np.linalg.solve(powers, self.a[nearest])[0]
        return rows

    def weights_at(self, fraction: Floats) -> Floats:
        """The slopes' weights in the dense output."""
        return (fraction[:, None] ** np.arange(1, self.dense.shape[1] + 1)) @ self.dense.T

    def rate_weights_at(self, fraction: Floats) -> Floats:
        """The slopes' weights in the time derivative of the dense output."""
        powers = np.arange(self.dense.shape[1])
        slopes: Floats = ((powers + 1) * fraction[:, None] ** powers) @ self.dense.T
        return slopes


def square(rows: Sequence[Sequence[float]]) -> Floats:
    """The stage matrix, from its rows after the first."""
    matrix = np.zeros((len(rows) + 1, len(rows) + 1))
    for i, row in enumerate(rows, start=1):
        matrix[i, : len(row)] = row
    return matrix
