"""A system, the trajectories to solve it on, and what to read from them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from node_cli.ode.system import System

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# What a mark asks for. A kind from 0 up is the index of a `rows` event.
SAMPLE, INPUT = -1, -2


@dataclass(frozen=True)
class Schedule:
    """What happens at known times: each trajectory's marks, in order, end to end in flat arrays.

    A multiple-shooting segment is a trajectory here. Times are float64 on the host and count from
    the trajectory's origin, so that neither float32 nor a far origin costs precision.
    """

    names: NDArray[np.str_]
    origin: Floats
    start: Floats
    first_row: Ints  # The table row whose inputs hold at the start.
    resumed: Ints  # 1 for a later segment: events at its very start have already happened.
    offsets: Ints  # Trajectory i has marks offsets[i] to offsets[i + 1], and at least one.
    time: Floats
    kind: Ints
    row: Ints
    knot: Floats  # For each table row, the time from which its inputs' polynomial counts.

    def __len__(self) -> int:
        return len(self.start)

    @cached_property
    def end(self) -> Floats:
        return self.time[self.offsets[1:] - 1]

    @cached_property
    def samples_before(self) -> Ints:
        """For each mark, and one past the last, how many samples precede it."""
        return np.concatenate([[0], np.cumsum(self.kind == SAMPLE)])

    @cached_property
    def sample_counts(self) -> Ints:
        return np.diff(self.samples_before[self.offsets])

    @cached_property
    def sample_owner(self) -> Ints:
        return np.repeat(np.arange(len(self)), self.sample_counts)

    def stops(self, adaptive: bool) -> Floats:
        """For each mark, the next time on which a step must land. Adaptive methods pass over samples."""
        if not adaptive:
            return self.time
        lands = self.kind != SAMPLE
        lands[self.offsets[1:] - 1] = True
        landings = np.flatnonzero(lands)
        return self.time[landings[np.searchsorted(landings, np.arange(len(lands)))]]

    def select(self, indices: Ints) -> Schedule:
        counts = np.diff(self.offsets)[indices]
        marks, offsets = ranges(self.offsets[indices], counts), np.concatenate([[0], np.cumsum(counts)])
        own = self.repeated(indices)
        return replace(
            own, offsets=offsets, time=self.time[marks], kind=self.kind[marks], row=self.row[marks]
        )

    def repeated(self, indices: Ints) -> Schedule:
        """These trajectories' beginnings, with the marks left as they are: for replaying recorded moves."""
        each = ("names", "origin", "start", "first_row", "resumed")
        return replace(self, **{name: getattr(self, name)[indices] for name in each})


def ranges(starts: Ints, counts: Ints) -> Ints:
    """arange(start, start + count) for each pair, joined."""
    joined: Ints = np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return joined


@dataclass(frozen=True)
class Problem:
    system: System
    schedule: Schedule
    table: Tensor  # A row of numbers for each data row; it also fixes the dtype and the device.
    readout: nn.Module  # What each sample gives.
    outputs: int  # How many numbers that is.
