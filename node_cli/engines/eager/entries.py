"""The entries of a tape: steps, actions and samples, each for some of the trajectories.

Step times are constants. Only an event's time, and the step sizes that follow from it, have derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from node_cli.ode.problem import Floats, Ints

NONE = -1


@dataclass(frozen=True, slots=True)
class TapeEntry:
    """Every field is an array with an element for each of its trajectories."""

    indices: Ints
    row: Ints
    t: Floats

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, which: Ints) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    @classmethod
    def join(cls, entries: Sequence[Self]) -> Self:
        return cls(
            *(np.concatenate([getattr(each, field.name) for each in entries]) for field in fields(cls))
        )


@dataclass(frozen=True, slots=True)
class Step(TapeEntry):
    """From t toward t_next. With t_next = t, it only changes what the current time depends on."""

    t_next: Floats
    t_moves: Ints  # 1 where `t` is an event's time, and so has a derivative.
    event_time: Ints  # The event time that `t_next` is, or NONE.
    root: Ints  # The condition whose zero ends the step at `t_end`, or NONE.
    theta: Floats  # The fraction of the step up to `t_end`.
    t_end: Floats
    stiff: Ints  # 1 where solver=auto takes its stiff method. Rows that are stepped together must agree.

    @classmethod
    def toward(
        cls,
        indices: Ints,
        row: Ints,
        t: Floats,
        t_next: Floats,
        t_moves: Ints,
        event_time: Ints,
        stiff: int = 0,
    ) -> Step:
        root, theta = np.full(len(t), NONE), (t_next > t).astype(np.float64)
        return cls(indices, row, t, t_next, t_moves, event_time, root, theta, t_next, np.full(len(t), stiff))

    @property
    def ends_move(self) -> bool:
        """Whether the first or the last time of any row has a derivative."""
        return bool(self.t_moves.any() or (self.root != NONE).any() or (self.event_time != NONE).any())

    def time_at(self, theta: float | Floats) -> Floats:
        if isinstance(theta, float):
            return self.t_next if theta == 1 else self.t + theta * (self.t_next - self.t)
        return np.where(theta == 1, self.t_next, self.t + theta * (self.t_next - self.t))

    def cut_at(self, times: Floats) -> Step:
        """The same step, ending at constant times inside it."""
        theta = (times - self.t) / (self.t_next - self.t)
        return replace(self, root=np.full(len(times), NONE), theta=theta, t_end=times)


@dataclass(frozen=True, slots=True)
class Action(TapeEntry):
    last_dt: Floats
    event: Ints


@dataclass(frozen=True, slots=True)
class Samples(TapeEntry):
    point: Ints  # In the schedule.
