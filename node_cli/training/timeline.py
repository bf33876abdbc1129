"""A dataset's rows end to end, and the schedules that visit them."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from node_cli.data.dataset import Dataset, Floats, Trajectory, censoring_column
from node_cli.diagnostic import bad_config, bad_data
from node_cli.models.model import Model
from node_cli.ode.problem import INPUT, SAMPLE, Ints, Schedule
from node_cli.ode.system import Trigger
from node_cli.training.inputs import polynomials

Flags = NDArray[np.bool_]


class Timeline:
    """Table row i is data row i. One more for each trajectory follows, for the time before its first row."""

    def __init__(self, model: Model, dataset: Dataset) -> None:
        self.model, self.dataset, self.trajectories = model, dataset, dataset.trajectories
        lengths = [len(trajectory) for trajectory in self.trajectories]
        self.offsets = np.concatenate([[0], np.cumsum(lengths)])
        self.owner = np.repeat(np.arange(len(lengths)), lengths)
        self.origin = np.array([trajectory.start for trajectory in self.trajectories], np.float64)
        self.t = np.concatenate([trajectory.t for trajectory in self.trajectories])
        self.at_rest = np.isinf(self.t)
        # From each origin. A row at rest has the last finite time, at which the clock stops.
        self.clock = np.concatenate([trajectory.clock for trajectory in self.trajectories])
        self.time = self.clock - self.origin[self.owner]
        self.split = np.concatenate([trajectory.split for trajectory in self.trajectories])
        self.skipped = np.concatenate([np.arange(len(each)) < each.skip for each in self.trajectories])

    def __len__(self) -> int:
        return len(self.t)

    @property
    def begins_tail(self) -> Flags:
        """The first held-out row of a trajectory that begins with training rows."""
        return np.append(False, (np.diff(self.split) != 0) & (np.diff(self.owner) == 0))

    def locate(self, row: int | np.integer) -> tuple[Trajectory, int | None]:
        trajectory = self.trajectories[self.owner[row]]
        return trajectory, trajectory.line(int(row - self.offsets[self.owner[row]]))

    def column(self, name: str) -> Floats:
        present = name in self.trajectories[0].columns
        return self.dataset.stacked(name) if present else np.full(len(self), np.nan)

    def columns(self, names: list[str] | tuple[str, ...]) -> Floats:
        return np.column_stack([np.zeros((len(self), 0)), *map(self.column, names)])

    @cached_property
    def censored(self) -> Flags:
        """The cells of the fitted columns that are written as limits, such as <0.5."""
        marks = self.columns([censoring_column(name) for name in self.model.observation.names])
        return np.nan_to_num(marks) != 0  # type: ignore[no-any-return]

    def table(self, *extra: Floats) -> Floats:
        """What the model's functions read, then any further columns."""
        rows = np.column_stack([self.inputs, np.nan_to_num(self.columns(self.model.layout.cells)), *extra])
        lead = rows[self.offsets[:-1]]
        lead[:, : self.inputs.shape[1]] *= np.arange(self.inputs.shape[1]) % self.model.layout.terms == 0
        return np.concatenate([rows, lead])

    @cached_property
    def inputs(self) -> Floats:
        layout = self.model.layout
        parts = [
            np.concatenate(
                [
                    polynomials(each.clock - each.start, each.columns[name], layout.hold)
                    for each in self.trajectories
                ]
            )
            for name in layout.inputs
        ]
        return np.column_stack([np.zeros((len(self), 0)), *parts])

    def args(self) -> Floats:
        return np.stack([self.model.args_of(trajectory) for trajectory in self.trajectories])

    def schedule(self, sampled: Flags, land_on_all: bool) -> tuple[Schedule, Ints]:
        """Runs each trajectory that has samples as far as its last one. Also gives which those are."""
        last = np.full(len(self.trajectories), -1)
        np.maximum.at(last, self.owner[sampled], np.flatnonzero(sampled))
        events = self.model.dynamics.row_events if self.model.dynamics else {}
        # Fixed steps land on every row, scored or not, so that all splits see one grid.
        lands = self.input_changes() | (~sampled & land_on_all)
        due = np.column_stack([lands, *(self.fires(index) for index in events), sampled])
        if self.at_rest.any():
            self.check_rests(np.asarray(due[:, 1:-1].any(1)))
            due[1:, 0] &= ~self.follows_rest
        indices, early = np.flatnonzero(last >= 0), self.time < 0
        if early.any():
            self.check_backward(np.asarray(due[:, 1:-1].any(1)))
        # The way back to a sample passes every row between it and the start.
        reached = (np.arange(len(self)) <= last[self.owner]) | (early & (last >= 0)[self.owner])
        rows, which = np.nonzero(due & reached[:, None])
        first = self.offsets[indices]
        schedule = Schedule(
            names=np.array([self.trajectories[index].id for index in indices], np.str_),
            origin=self.origin[indices],
            start=np.zeros(len(indices)),
            first_row=self.start_rows[indices],
            resumed=np.zeros(len(indices), np.int64),
            offsets=np.append(np.searchsorted(rows, first), len(rows)),
            time=self.time[rows],
            kind=np.array([INPUT, *events, SAMPLE])[which],
            row=rows,
            knot=np.concatenate([self.time, np.zeros(len(self.trajectories))]),
            at_rest=np.append(self.at_rest, np.zeros(len(self.trajectories), bool)),
        )
        return schedule, indices

    @cached_property
    def start_rows(self) -> Ints:
        """For each trajectory, the table row whose inputs hold at its start."""
        count, first = len(self.trajectories), self.offsets[:-1]
        following = first + np.bincount(self.owner[self.time < 0], minlength=count)
        is_on_row = (following < self.offsets[1:]) & (self.time[np.minimum(following, len(self) - 1)] == 0)
        before = np.where(following > first, following - 1, len(self) + np.arange(count))
        return np.where(is_on_row, following, before)

    def check_backward(self, fires: Flags) -> None:
        """An event cannot be undone, and a state at rest has no past."""
        system, early = self.model.system, self.time < 0
        fix = "Start at or before the first row, or leave out the early rows with dataset.rows."
        for row in np.flatnonzero(fires & early):
            trajectory, line = self.locate(row)
            message = "An event fires at this row, before the start, and cannot be solved backward."
            raise bad_data(message, fix, trajectory.file, line)
        events = [f"the event '{each.name}'" for each in system.events if each.trigger != Trigger.ROWS]
        for what in events + ["a start at rest"] * (system.steady_start is not None):
            first = self.locate(early.argmax())[0]
            message = (
                f"Trajectory {first.id} has rows before its start, and {what} cannot be solved backward."
            )
            raise bad_config("dataset.start", message, fix)

    @property
    def follows_rest(self) -> Flags:
        """For each row but the first."""
        return np.asarray(self.at_rest[:-1] & (np.diff(self.owner) == 0))

    def check_rests(self, fires: Flags) -> None:
        """A trajectory has one rest, so nothing may happen between its rows at t = inf."""
        layout, observed = self.model.layout, self.model.dynamics.idle_inputs if self.model.dynamics else ()
        inputs = self.inputs[
            :, np.repeat([name not in observed for name in layout.inputs], layout.terms) != 0
        ]
        changes = (inputs[1:] != inputs[:-1]).any(1) & self.follows_rest
        for row in np.flatnonzero((fires & self.at_rest) | np.append(False, changes)):
            trajectory, line = self.locate(row)
            what = "An event fires at a row" if fires[row] else "An input changes between two rows"
            fix = "Move it to a finite time, or give each steady state a trajectory of its own."
            raise bad_data(f"{what} whose time is inf.", fix, trajectory.file, line)

    def input_changes(self) -> Flags:
        if not self.model.layout.inputs or self.model.layout.hold != "previous":
            return np.full(len(self), bool(self.model.layout.inputs))
        changes: Flags = (self.inputs != np.roll(self.inputs, 1, 0)).any(1) & (
            self.owner == np.roll(self.owner, 1)
        )
        return changes

    def fires(self, index: int) -> Flags:
        assert self.model.dynamics is not None
        event = self.model.dynamics.row_events[index]
        fires: Flags = np.nan_to_num(self.column(event.column)) != 0
        for cell in event.cells:
            for row in np.flatnonzero(fires & np.isnan(self.column(cell))):
                trajectory, line = self.locate(row)
                name = self.model.dynamics.events[index].name
                message = f"The event '{name}' fires at this row and uses '{cell}', which is empty."
                raise bad_data(message, "Fill in the cell.", trajectory.file, line)
        return fires


def cut(schedule: Schedule, after: Ints) -> tuple[Schedule, Ints]:
    """Start a new segment after each of these schedule points. Also gives each segment's trajectory."""
    offsets = np.union1d(schedule.offsets, after + 1)
    parents = np.searchsorted(schedule.offsets, offsets[:-1], side="right") - 1
    resumed, before, whole = np.isin(offsets[:-1], after + 1), offsets[:-1] - 1, schedule.repeated(parents)
    start = np.where(resumed, schedule.time[before], whole.start)
    first_row = np.where(resumed, schedule.row[before], whole.first_row)
    return replace(whole, offsets=offsets, start=start, first_row=first_row, resumed=resumed * 1), parents
