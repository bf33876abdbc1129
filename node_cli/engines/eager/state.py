"""The integrator's state on the host: each trajectory's time, status and due events."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from node_cli.engines.eager.entries import NONE
from node_cli.ode.problem import INPUT, SAMPLE, Floats, Ints, Schedule
from node_cli.ode.rules import Precision
from node_cli.ode.solution import Status
from node_cli.ode.system import GUARD, System, Trigger

IDLE = -3  # Beside the kinds of schedule point: nothing is due.
# A time source is what the current time depends on: nothing, an event time (from 0 up), or a root.
# An event that can happen at any of them has ANY_SOURCE.
CONSTANT_TIME, ANY_SOURCE = -1, -2


def root_source(condition: Ints) -> Ints:
    """From a condition to its time source, and back."""
    return -3 - condition


@dataclass(frozen=True)
class DueEvents:
    indices: Ints
    kind: Ints  # SAMPLE, INPUT or an event.
    from_point: NDArray[np.bool_]
    slot: Ints  # The event time that is due, or NONE.
    time_source: Ints  # What its time depends on.


class IntegratorState:
    def __init__(self, system: System, schedule: Schedule, event_times: Floats, precision: Precision) -> None:
        count, events, conditions = len(schedule), len(system.events), system.triggered_by(Trigger.WHEN)
        self.t, self.last_dt = schedule.start.copy(), np.zeros(count)
        self.cursor = schedule.offsets[:-1].copy()  # The next schedule point.
        # The table rows whose inputs hold now, and held during the last step.
        self.row, self.last_step_row = schedule.first_row.copy(), schedule.first_row.copy()
        self.time_source = np.full(count, CONSTANT_TIME)
        self.running = np.ones(count, bool)
        self.counts = np.zeros((count, 3), np.int64)
        self.pending = np.zeros((count, events), bool)
        self.event_times = _snap_event_times(event_times, schedule, precision)
        # Within this of zero, a condition has not yet left the surface that it fired on.
        self.surface_band = np.zeros((count, len(conditions)))
        self.far_side = np.zeros((count, len(conditions)))  # See penetration.py.
        # For each condition: when it last fired, its last and longest gaps, and how often they have shrunk.
        self.history = np.zeros((4, count, len(conditions)))
        self.is_guard = np.array([system.events[event].direction == GUARD for event in conditions], bool)
        self.history[0] = schedule.start[:, None]
        self.event_of_time = np.array(system.event_of_time(), np.int64)
        self.moving = np.array([system.events[event].moving for event in self.event_of_time], bool)
        self.event_source = np.full(events + 1, ANY_SOURCE)
        self.event_source[conditions] = root_source(np.arange(len(conditions)))
        self.finish(np.flatnonzero(np.isnan(event_times).any(1)), Status.NON_FINITE)

    def finish(self, indices: Ints, status: int | Ints) -> None:
        self.running[indices], self.counts[indices, 0] = False, status

    def due(self, schedule: Schedule) -> DueEvents:
        """What is due next in each trajectory: inputs first, then events as written, then samples."""
        indices = np.flatnonzero(self.running)
        cursor, t, none = self.cursor[indices], self.t[indices], self.pending.shape[1]
        points_left = cursor < schedule.offsets[indices + 1]
        cursor = cursor - ~points_left
        kind = np.where(points_left & (schedule.time[cursor] <= t), schedule.kind[cursor], IDLE)
        from_point, slot, time_source = kind != IDLE, np.full(len(t), NONE), np.full(len(t), CONSTANT_TIME)
        if none:
            event, slot = self._first_due_event(indices)
            from_point &= (event == none) | (kind == INPUT) | ((kind != SAMPLE) & (kind < event))
            kind = np.where(from_point | (event == none), kind, event)
            slot[from_point] = NONE
            time_source = np.where(
                from_point,
                CONSTANT_TIME,
                np.where(slot == NONE, self.event_source[event], self.source_of(slot)),
            )
        busy = kind != IDLE
        self.running[indices[~busy & ~points_left]] = False
        return DueEvents(indices[busy], kind[busy], from_point[busy], slot[busy], time_source[busy])

    def _first_due_event(self, indices: Ints) -> tuple[Ints, Ints]:
        """The first, as written, that is pending or whose time has come; else the number of events."""
        none = self.pending.shape[1]
        event = np.where(self.pending[indices], np.arange(none), none).min(1)
        due = np.where(self.event_times[indices] <= self.t[indices, None], self.event_of_time, none)
        timed = due.min(1, initial=none)
        slot = np.where(timed < event, due.argmin(1), NONE) if due.size else np.full(len(indices), NONE)
        return np.minimum(event, timed), slot

    def source_of(self, slot: Ints) -> Ints:
        return np.where(np.append(self.moving, False)[slot], slot, CONSTANT_TIME)

    def next_event_time(self, indices: Ints) -> tuple[Floats, Ints]:
        times = self.event_times[indices]
        return times.min(1), times.argmin(1)

    def is_zeno(self, indices: Ints, conditions: Ints, precision: Precision) -> NDArray[np.bool_]:
        """Records a firing. Zeno: the gaps shrink, and the next would be below zeno_ratio of the longest."""
        last, previous, longest, shrinking = self.history[:, indices, conditions]
        gap = self.t[indices] - last
        # A guard may fire again within rounding of its root, so only a run of short gaps counts.
        shrinking[self.is_guard[conditions] & (previous > precision.zeno_ratio * longest)] = 0
        longest, shrinking = (
            np.maximum(longest, gap),
            np.where((gap < previous) | (gap == 0), shrinking + 1, 0),
        )
        self.history[:, indices, conditions] = self.t[indices], gap, longest, shrinking
        return (shrinking >= 3) & (gap * gap <= precision.zeno_ratio * longest * previous)  # type: ignore[no-any-return]


def _snap_event_times(absolute: Floats, schedule: Schedule, precision: Precision) -> Floats:
    """From each origin. One within rounding of a schedule point becomes that point's, and a past one inf."""
    times = absolute - schedule.origin[:, None]
    for index in range(len(times) if times.size else 0):
        known = np.append(schedule.start[index], schedule.time[slice(*schedule.offsets[index : index + 2])])
        nearest = known[np.abs(known - times[index, :, None]).argmin(1)]
        slack = precision.same_time * np.abs(nearest) + 2 * precision.epsilon * np.abs(
            nearest + schedule.origin[index]
        )
        times[index] = np.where(np.abs(nearest - times[index]) <= slack, nearest, times[index])
    start = schedule.start[:, None]
    return np.where((times > start) | ((times == start) & (schedule.resumed[:, None] == 0)), times, np.inf)
