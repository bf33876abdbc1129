"""A system, the trajectories to solve it on, and what to read from them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from node_cli.ode.system import System

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# The kinds of schedule point. A kind from 0 up is the index of a `rows` event.
SAMPLE, INPUT = -1, -2


@dataclass(frozen=True)
class Schedule:
    """What happens at known times: each trajectory's points, in order, end to end in flat arrays.

    A multiple-shooting segment is a trajectory here. Times are float64 on the host and count from
    the trajectory's origin, so that neither float32 nor a far origin costs precision.
    """

    names: NDArray[np.str_]
    origin: Floats
    start: Floats
    first_row: Ints  # The table row whose inputs hold at the start.
    resumed: Ints  # 1 for a later segment: events at its very start have already happened.
    offsets: Ints  # Trajectory i has the points from offsets[i] to offsets[i + 1], and at least one.
    time: Floats
    kind: Ints
    row: Ints
    knot: Floats  # For each table row, the time from which its inputs' polynomial counts.
    # For each table row, whether it is sampled at the rest that its trajectory comes to from the row's time.
    at_rest: NDArray[np.bool_] | None = None

    def __len__(self) -> int:
        return len(self.start)

    @cached_property
    def end(self) -> Floats:
        return self.time[self.offsets[1:] - 1]

    @cached_property
    def earliest(self) -> Floats:
        """Points before a start are for engines/backward.py: no engine is given any."""
        return np.minimum(self.start, self.time[self.offsets[:-1]])

    @cached_property
    def rests(self) -> NDArray[np.bool_]:
        """For each point, whether it is a sample at rest. Only such samples may follow one."""
        return np.asarray((self.kind == SAMPLE) & (False if self.at_rest is None else self.at_rest[self.row]))

    @cached_property
    def samples_before(self) -> Ints:
        """For each point, and one past the last, how many samples precede it."""
        return np.concatenate([[0], np.cumsum(self.kind == SAMPLE)])

    @cached_property
    def sample_counts(self) -> Ints:
        return np.diff(self.samples_before[self.offsets])

    @cached_property
    def sample_owner(self) -> Ints:
        return np.repeat(np.arange(len(self)), self.sample_counts)

    @cached_property
    def previous_time(self) -> Floats:
        """For each point, the time of the one before it, or its trajectory's start."""
        previous = np.roll(self.time, 1)
        previous[self.offsets[:-1]] = self.start
        return previous

    def tstops(self, adaptive: bool) -> Floats:
        """For each point, the first time from there on at which a step must end.

        Adaptive methods step over samples, and read them from the dense output.
        """
        if not adaptive:
            return self.time
        ends_step = self.kind != SAMPLE
        ends_step[self.offsets[1:] - 1] = True
        ends = np.flatnonzero(ends_step)
        return self.time[ends[np.searchsorted(ends, np.arange(len(ends_step)))]]

    def select(self, indices: Ints) -> Schedule:
        return self._first_points(indices, np.diff(self.offsets)[indices])

    def leading(self, samples: int) -> Schedule:
        """Each trajectory only as far as this many samples."""
        first = self.offsets[:-1]
        ends = np.searchsorted(self.samples_before, self.samples_before[first] + samples)
        return self._first_points(np.arange(len(self)), np.minimum(ends, self.offsets[1:]) - first)

    def thinned(self, keep: NDArray[np.bool_]) -> Schedule:
        """Only these points."""
        offsets = np.append(0, np.cumsum(keep))[self.offsets]
        return replace(self, offsets=offsets, time=self.time[keep], kind=self.kind[keep], row=self.row[keep])

    def _first_points(self, indices: Ints, counts: Ints) -> Schedule:
        points, offsets = ranges(self.offsets[indices], counts), np.concatenate([[0], np.cumsum(counts)])
        return replace(
            self.repeated(indices),
            offsets=offsets,
            time=self.time[points],
            kind=self.kind[points],
            row=self.row[points],
        )

    def repeated(self, indices: Ints) -> Schedule:
        """These trajectories' names and starts, with the points left as they are: for replaying a tape."""
        each = ("names", "origin", "start", "first_row", "resumed")
        return replace(self, **{name: getattr(self, name)[indices] for name in each})


def ranges(starts: Ints, counts: Ints) -> Ints:
    """arange(start, start + count) for each pair, joined."""
    joined: Ints = np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return joined


@dataclass(frozen=True)
class Problem:
    """All that stays the same from one solve to the next. Nothing here is differentiated."""

    system: System
    schedule: Schedule
    table: Tensor  # A row of numbers for each data row; it also fixes the dtype and the device.
    args: Tensor  # A row for each trajectory, which the model's functions get as Point.args.
    readout: nn.Module  # What each sample gives.
    outputs: int  # How many numbers that is.
    # The args that each solve is given anew as `parameters`, and can be differentiated by.
    parameter_columns: tuple[int, ...] = ()

    @cached_property
    def _columns(self) -> Tensor:
        return torch.tensor(self.parameter_columns, dtype=torch.int64).to(self.args.device)

    @property
    def parameters(self) -> Tensor:
        """The parameters that leave `args` as they are."""
        return self.parameters_of(self.args)

    def parameters_of(self, like_args: Tensor) -> Tensor:
        """The parameters' part of args, or of a derivative by them."""
        return like_args.index_select(-1, self._columns)

    def args_with(self, parameters: Tensor) -> Tensor:
        return self.args.index_copy(1, self._columns, parameters) if self.parameter_columns else self.args

    def select(self, indices: Ints) -> Problem:
        return replace(
            self, schedule=self.schedule.select(indices), args=self.args[torch.from_numpy(indices)]
        )
