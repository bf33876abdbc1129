"""Controllers decide where each trajectory's next step ends, and whether it stands."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from node_cli.ode.method import Method
from node_cli.ode.problem import Floats, Ints
from node_cli.ode.rules import MOST_GROWTH, MOST_SHRINK, SAFETY, SLIVER, UNDERFLOW
from node_cli.tensors import to_host


class Adaptive:
    def __init__(self, method: Method, count: int) -> None:
        self.exponent, self.max_step = -1 / method.tableau.error_order, method.max_step
        self.h = np.full(count, np.nan)  # NaN until a first step is chosen.
        self.after_rejection = np.zeros(count, bool)

    def length(self, indices: Ints, room: Floats) -> Floats:
        h = np.minimum(self.h[indices], self.max_step)
        return np.where(h * (1 + SLIVER) >= room, room, h)

    def judge(self, indices: Ints, h: Floats, error: Floats) -> NDArray[np.bool_]:
        accepted = error <= 1
        with np.errstate(divide="ignore"):
            factor = np.nan_to_num(SAFETY * error**self.exponent, nan=0.0)
        growth = np.where(self.after_rejection[indices], 1.0, MOST_GROWTH)
        proposed = h * np.clip(factor, MOST_SHRINK, growth)
        # A step that was cut short to land on a stop says nothing against the longer one.
        keep = accepted & (factor >= 1) & (h < self.h[indices])
        self.h[indices] = np.where(keep, np.maximum(proposed, self.h[indices]), proposed)
        self.after_rejection[indices] = ~accepted
        return accepted

    def note_cut(self, indices: Ints, fraction: Floats) -> None:
        """A step far longer than the gaps between events would bury them in its own rounding."""
        self.h[indices] *= np.clip(MOST_GROWTH * fraction, MOST_SHRINK / MOST_GROWTH, 1)

    def underflowed(self, indices: Ints, t: Floats, span: Floats) -> NDArray[np.bool_]:
        return ~(self.h[indices] > UNDERFLOW * np.maximum(np.abs(t), 1e-20 * span))


def first_length(
    method: Method, y: Tensor, slope: Tensor, scale: Tensor, room: Floats, probe: Callable[[Floats], Tensor]
) -> Floats:
    """Hairer, Nørsett and Wanner's rule. `probe` gives the slope after an Euler step within the room."""

    def norm(values: Tensor) -> Floats:
        return to_host((values / scale).square().mean(1).sqrt())

    with np.errstate(all="ignore"):
        size, speed = norm(y), norm(slope)
        trial = np.where(
            (size > 1e-5) & (speed > 1e-5) & np.isfinite(speed), 0.01 * size / speed, 1e-6 * room
        )
        trial = np.minimum(trial, room)
        change = np.maximum(speed, norm(probe(trial) - slope) / trial)
        h = np.minimum(100 * trial, (0.01 / change) ** (1 / method.tableau.error_order))
    return np.where(h > 0, h, trial)


def next_grid_time(t: Floats, first: Floats, last: Floats, step: float) -> Floats:
    """The next point of the even grid from one mark to the next. Events cut that grid, and never move it."""
    count = np.maximum(np.ceil((last - first) / step * (1 - SLIVER)), 1)
    h = (last - first) / count
    index = np.floor((t - first) / h + 1e3 * SLIVER) + 1
    return np.where(index >= count, last, first + index * h)


class RecordedGrid:
    """The goals of the accepted steps of a solve, so that finite differences can take the same steps."""

    def __init__(self, count: int) -> None:
        self.goals: list[list[float]] = [[] for _ in range(count)]

    def record(self, indices: Ints, goals: Floats) -> None:
        for index, goal in zip(indices.tolist(), goals.tolist(), strict=True):
            self.goals[index].append(goal)

    def goal(self, indices: Ints, taken: Ints) -> Floats:
        pairs = zip(indices.tolist(), taken.tolist(), strict=True)
        return np.array([self.goals[m][k] if k < len(self.goals[m]) else np.inf for m, k in pairs])
