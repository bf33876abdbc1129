"""The record of a solve: steps, actions and readings, each for some trajectories.

Step times are constants. Only an event's time, and the lengths that follow from it, have derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from node_cli.ode.problem import Floats, Ints

NONE = -1


@dataclass(frozen=True, slots=True)
class Move:
    """Every field is an array with an entry for each trajectory that makes the move."""

    indices: Ints
    row: Ints
    t: Floats

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, which: Ints) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    @classmethod
    def join(cls, moves: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(move, field.name) for move in moves]) for field in fields(cls)))


@dataclass(frozen=True, slots=True)
class Step(Move):
    """A step of no length changes only which event the current time moves with."""

    goal: Floats
    live: Ints  # 1 where `t` is an event's time.
    target: Ints  # The event time that `goal` is, or NONE.
    root: Ints  # The condition whose zero cuts the step short, or NONE.
    fraction: Floats  # How much of the step is taken.
    end: Floats

    @classmethod
    def toward(cls, indices: Ints, row: Ints, t: Floats, goal: Floats, live: Ints, target: Ints) -> Step:
        return cls(
            indices, row, t, goal, live, target, np.full(len(t), NONE), (goal > t).astype(np.float64), goal
        )

    def time_at(self, fraction: float | Floats) -> Floats:
        if isinstance(fraction, float):
            return self.goal if fraction == 1 else self.t + fraction * (self.goal - self.t)
        return np.where(fraction == 1, self.goal, self.t + fraction * (self.goal - self.t))

    def cut_at(self, times: Floats) -> Step:
        """The same step, ending at fixed times inside it."""
        fraction = (times - self.t) / (self.goal - self.t)
        return replace(self, root=np.full(len(times), NONE), fraction=fraction, end=times)


@dataclass(frozen=True, slots=True)
class Action(Move):
    dt: Floats
    event: Ints


@dataclass(frozen=True, slots=True)
class Reading(Move):
    mark: Ints
