"""Where each trajectory is, and what it must do before its next step. All of it is on the host."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from node_cli.engines.eager.entries import NONE
from node_cli.ode.problem import INPUT, SAMPLE, Floats, Ints, Schedule
from node_cli.ode.rules import Precision
from node_cli.ode.solution import Status
from node_cli.ode.system import System, Trigger

IDLE = -3  # Beside the kinds of mark: nothing is due.
# The current time is fixed, or moves with an event time (0 and up), or with a condition's root.
FIXED, ANY = -1, -2


def root_anchor(condition: Ints) -> Ints:
    """From a condition to its anchor, and back."""
    return -3 - condition


@dataclass(frozen=True)
class Chores:
    indices: Ints
    kind: Ints  # SAMPLE, INPUT or an event.
    from_mark: NDArray[np.bool_]
    slot: Ints  # The event time that is due, or NONE.
    anchor: Ints  # What the current time must move with.


class Agenda:
    def __init__(self, system: System, schedule: Schedule, event_times: Floats, precision: Precision) -> None:
        count, events, conditions = len(schedule), len(system.events), system.triggered_by(Trigger.WHEN)
        self.t, self.last_mark, self.dt = schedule.start.copy(), schedule.start.copy(), np.zeros(count)
        self.cursor, self.row, self.held_row = (
            schedule.offsets[:-1].copy(),
            *np.tile(schedule.first_row, (2, 1)),
        )
        self.anchor = np.full(count, FIXED)
        self.running = np.ones(count, bool)
        self.counts = np.zeros((count, 3), np.int64)
        self.pending = np.zeros((count, events), bool)
        self.event_times = _snapped(event_times, schedule, precision)
        self.rest = np.zeros((count, len(conditions)))
        self.far_side = np.zeros((count, len(conditions)))  # See barriers.py.
        # For each condition: when it last fired, its last and longest gaps, and how often they have shrunk.
        self.history = np.zeros((4, count, len(conditions)))
        self.history[0] = schedule.start[:, None]
        self.event_of_time = np.array(system.timed_events(), np.int64)
        self.moving = np.array([system.events[event].moving for event in self.event_of_time], bool)
        self.event_anchor = np.full(events + 1, ANY)
        self.event_anchor[conditions] = root_anchor(np.arange(len(conditions)))
        self.end(np.flatnonzero(np.isnan(event_times).any(1)), Status.NON_FINITE)

    def end(self, indices: Ints, status: int | Ints) -> None:
        self.running[indices], self.counts[indices, 0] = False, status

    def chores(self, schedule: Schedule) -> Chores:
        """The next thing that each trajectory has to do now: inputs, then events as written, then samples."""
        indices = np.flatnonzero(self.running)
        cursor, t, none = self.cursor[indices], self.t[indices], self.pending.shape[1]
        marks_left = cursor < schedule.offsets[indices + 1]
        cursor = cursor - ~marks_left
        kind = np.where(marks_left & (schedule.time[cursor] <= t), schedule.kind[cursor], IDLE)
        from_mark, slot, anchor = kind != IDLE, np.full(len(t), NONE), np.full(len(t), FIXED)
        if none:
            event, slot = self._first_event(indices)
            from_mark &= (event == none) | (kind == INPUT) | ((kind != SAMPLE) & (kind < event))
            kind = np.where(from_mark | (event == none), kind, event)
            slot[from_mark] = NONE
            anchor = np.where(
                from_mark, FIXED, np.where(slot == NONE, self.event_anchor[event], self.anchor_of(slot))
            )
        busy = kind != IDLE
        self.running[indices[~busy & ~marks_left]] = False
        return Chores(indices[busy], kind[busy], from_mark[busy], slot[busy], anchor[busy])

    def _first_event(self, indices: Ints) -> tuple[Ints, Ints]:
        none = self.pending.shape[1]
        event = np.where(self.pending[indices], np.arange(none), none).min(1)
        due = np.where(self.event_times[indices] <= self.t[indices, None], self.event_of_time, none)
        timed = due.min(1, initial=none)
        slot = np.where(timed < event, due.argmin(1), NONE) if due.size else np.full(len(indices), NONE)
        return np.minimum(event, timed), slot

    def anchor_of(self, slot: Ints) -> Ints:
        return np.where(np.append(self.moving, False)[slot], slot, FIXED)

    def next_event_time(self, indices: Ints) -> tuple[Floats, Ints]:
        times = self.event_times[indices]
        return times.min(1), times.argmin(1)

    def piles_up(self, indices: Ints, conditions: Ints, precision: Precision) -> NDArray[np.bool_]:
        """Note a firing, and say whether the gaps between firings are shrinking to nothing."""
        last, previous, longest, shrinking = self.history[:, indices, conditions]
        gap = self.t[indices] - last
        longest, shrinking = (
            np.maximum(longest, gap),
            np.where((gap < previous) | (gap == 0), shrinking + 1, 0),
        )
        self.history[:, indices, conditions] = self.t[indices], gap, longest, shrinking
        return (shrinking >= 3) & (gap * gap <= precision.pile_up * longest * previous)  # type: ignore[no-any-return]


def _snapped(absolute: Floats, schedule: Schedule, precision: Precision) -> Floats:
    """Event times from each origin. One within rounding of a mark is that mark's time; past ones are inf."""
    times = absolute - schedule.origin[:, None]
    for index in range(len(times) if times.size else 0):
        known = np.append(schedule.start[index], schedule.time[slice(*schedule.offsets[index : index + 2])])
        nearest = known[np.abs(known - times[index, :, None]).argmin(1)]
        slack = precision.near * np.abs(nearest) + 2 * precision.epsilon * np.abs(
            nearest + schedule.origin[index]
        )
        times[index] = np.where(np.abs(nearest - times[index]) <= slack, nearest, times[index])
    start = schedule.start[:, None]
    return np.where((times > start) | ((times == start) & (schedule.resumed[:, None] == 0)), times, np.inf)
