"""The step loop: each trajectory has its own time, step size and status."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli import interrupt
from node_cli.engines.eager.agenda import FIXED, Agenda, root_anchor
from node_cli.engines.eager.barriers import breached, note_far_sides
from node_cli.engines.eager.caller import to_host
from node_cli.engines.eager.chores import settle
from node_cli.engines.eager.control import Adaptive, RecordedGrid, first_length, next_grid_time
from node_cli.engines.eager.crossing import Crossings, find_crossings
from node_cli.engines.eager.journal import Journal
from node_cli.engines.eager.motion import Lags, Motion
from node_cli.engines.eager.moves import NONE, Reading, Step
from node_cli.engines.eager.stages import Stages
from node_cli.ode.problem import Floats, Ints, ranges
from node_cli.ode.rules import SLIVER
from node_cli.ode.solution import Status
from node_cli.ode.system import Trigger

BLOCK = 16  # Nothing is carried over a multiple of this many rounds, so a walk can restart there exactly.


@dataclass(frozen=True)
class Options:
    careful: bool = False  # Look for non-finite states after each fixed step, at the price of a host sync.
    record: RecordedGrid | None = None
    replay: RecordedGrid | None = None


@dataclass(frozen=True)
class _Trial:
    step: Step
    state: Tensor
    lags: Lags | None
    stages: Stages

    def select(self, which: Ints, take: Callable[[Tensor, Ints], Tensor]) -> _Trial:
        def part(tensor: Tensor) -> Tensor:
            return take(tensor, which)

        lags = self.lags and Lags(part(self.lags.start), part(self.lags.goal))
        return _Trial(self.step.select(which), part(self.state), lags, self.stages.select(part))


class Walk:
    def __init__(self, motion: Motion, journal: Journal, options: Options) -> None:
        self.motion, self.journal, self.options = motion, journal, options
        self.caller = caller = motion.caller
        self.schedule, system, method = caller.schedule, caller.system, motion.method
        count = len(self.schedule)
        self.state, times = caller.start(np.arange(count))
        event_times = to_host(times) if times.numel() else np.zeros((count, 0))
        self.agenda = Agenda(system, self.schedule, event_times, caller.precision)
        self.control = Adaptive(method, count) if method.adaptive and options.replay is None else None
        self.stops, self.span = self.schedule.stops(method.adaptive), self.schedule.end - self.schedule.start
        self.budget = method.budget(self.schedule)
        self.crossers, self.steppers = (system.triggered_by(t) for t in (Trigger.WHEN, Trigger.EVERY_STEP))
        self.directions = np.array([system.events[event].direction for event in self.crossers], np.int64)
        self.carry, self.carried = caller.y_of(self.state).detach(), np.zeros(count, bool)
        self.rounds = 0

    def snapshot(self) -> Walk:
        twin = copy.copy(self)
        twin.agenda, twin.control, twin.carried = copy.deepcopy((self.agenda, self.control, self.carried))
        return twin

    def run(self, rounds: float = np.inf) -> bool:
        """Take this many more rounds of steps, and say whether any trajectory is still running."""
        last = self.rounds + rounds
        while self.rounds < last and self.agenda.running.any():
            interrupt.poll()
            if self.rounds % BLOCK == 0:
                self.carry, self.carried[:] = self.carry.detach(), False
            self.state, changed = settle(self.motion, self.agenda, self.journal, self.state)
            self.carried[changed] = False
            self.agenda.end(np.flatnonzero(self.agenda.running & self.spent()), Status.STEP_BUDGET)
            if self.agenda.running.any():
                self.attempt(np.flatnonzero(self.agenda.running))
            self.rounds += 1
        return bool(self.agenda.running.any())

    def spent(self) -> NDArray[np.bool_]:
        return self.agenda.counts[:, 1] + self.agenda.counts[:, 2] >= self.budget

    def attempt(self, members: Ints) -> None:
        trial = self.try_step(self.propose(members))
        if self.control is not None or self.options.careful or self.crossers:
            accepted, finite = self.judge(trial)
            if not len(accepted):
                return
            if len(accepted) < len(members):
                # Masking would not do: one infinite row makes the shared weights' gradient NaN.
                reuse = finite or not torch.is_grad_enabled()
                trial = (
                    trial.select(accepted, self.caller.take)
                    if reuse
                    else self.try_step(trial.step.select(accepted))
                )
        if self.crossers:
            self.accept_up_to_crossings(trial)
        else:
            self.accept(trial)

    def propose(self, members: Ints) -> Step:
        agenda, t = self.agenda, self.agenda.t[members]
        mark = stop = self.stops[agenda.cursor[members]]
        target = np.full(len(members), NONE)
        if agenda.event_times.size:
            event_time, slot = agenda.next_event_time(members)
            stop = np.minimum(mark, event_time)
        if self.control is not None:
            self.choose_first_lengths(members, stop - t)
            h = self.control.length(members, stop - t)
            goal = np.where(h == stop - t, stop, t + h)
        elif self.options.replay is not None:
            goal = np.minimum(self.options.replay.goal(members, agenda.counts[members, 1]), stop)
        else:
            goal = next_grid_time(t, agenda.last_mark[members], mark, self.motion.method.fixed_step)
            goal = np.where(stop - goal <= SLIVER * (goal - t), stop, goal)
        if agenda.event_times.size:
            target = np.where(goal == event_time, agenda.anchor_of(slot), NONE)
        return Step.toward(
            members, agenda.row[members], t, goal, (agenda.anchor[members] != FIXED) * 1, target
        )

    def choose_first_lengths(self, members: Ints, room: Floats) -> None:
        assert self.control is not None
        new = np.isnan(self.control.h[members])
        if not new.any():
            return
        members, caller = members[new], self.caller
        frame, t = caller.frame(members, self.agenda.row[members]), self.agenda.t[members]
        with torch.no_grad():
            y = caller.y_of(caller.take(self.state, members))
            slope = caller.field(frame, t, y)

            def probe(h: Floats) -> Tensor:
                return caller.field(frame, t + h, y + self.motion.length(h) * slope)

            self.control.h[members] = first_length(
                self.motion.method, y, slope, self.motion.scale(y), room[new], probe
            )

    def try_step(self, step: Step) -> _Trial:
        state = self.caller.take(self.state, step.members)
        lags = self.motion.lags(step, state)
        reusable = lags is None and self.carried[step.members].all()
        first = self.caller.take(self.carry, step.members) if reusable else None
        return _Trial(step, state, lags, self.motion.stages(step, state, lags, first))

    def judge(self, trial: _Trial) -> tuple[Ints, bool]:
        """Which rows of the trial stand, and whether all of it is finite."""
        step, stages, agenda = trial.step, trial.stages, self.agenda
        with torch.no_grad():
            if self.control is None:
                finite = to_host(stages.end.isfinite().all(1)) != 0
                agenda.end(step.members[~finite], Status.NON_FINITE)
                return np.flatnonzero(finite), bool(finite.all())
            error = to_host(stages.error(self.motion.scale(stages.start, stages.end)))
        accepted = self.control.judge(step.members, step.goal - step.t, error)
        agenda.counts[step.members[~accepted], 2] += 1
        stuck = self.control.underflowed(step.members, step.t, self.span[step.members])
        if np.isnan(error).any():  # No shorter step can mend its own first slope.
            stuck |= to_host(stages.slopes[0].isfinite().all(1)) == 0
        agenda.end(
            step.members[stuck], np.where(np.isnan(error[stuck]), Status.NON_FINITE, Status.STEP_UNDERFLOW)
        )
        return np.flatnonzero(accepted & ~stuck), bool(np.isfinite(error).all())

    def conditions(self, trial: _Trial, rows: Ints, fraction: Floats) -> Floats:
        with torch.no_grad():
            part = trial.select(rows, self.caller.take)
            frame = self.caller.frame(part.step.members, part.step.row)
            y = self.motion.interpolate(part.stages, fraction)
            return to_host(self.caller.conditions(frame, part.step.time_at(fraction), y))

    @np.errstate(invalid="ignore")
    def accept_up_to_crossings(self, trial: _Trial) -> None:
        step, agenda, rest = trial.step, self.agenda, self.agenda.rest[trial.step.members]
        found = find_crossings(partial(self.conditions, trial), self.directions, rest, self.caller.precision)
        sunk = breached(self.motion, agenda, step, trial.stages, found)
        agenda.end(step.members[sunk], Status.EVENTS_PILED_UP)
        if not sunk.any():
            self.accept(replace(trial, step=self.cut_at_crossings(trial, found)))
        elif not sunk.all():
            self.accept_up_to_crossings(trial.select(np.flatnonzero(~sunk), self.caller.take))

    def cut_at_crossings(self, trial: _Trial, found: Crossings) -> Step:
        agenda, rows = self.agenda, np.flatnonzero(np.isfinite(found.fraction).any(1))
        agenda.rest[trial.step.members] = found.rest
        if not len(rows):
            return trial.step
        step, fires = self.cut(trial.step, rows, found.fraction[rows])
        members, values = step.members[rows], self.conditions(trial, rows, step.fraction[rows])
        level = 4 * np.abs(values) + 256 * self.caller.precision.epsilon * found.swing[rows]
        agenda.rest[members] = np.where(fires, level, agenda.rest[members])
        agenda.pending[members[:, None], self.crossers] = fires
        if self.control is not None:
            self.control.note_cut(members, step.fraction[rows])
        firing, fired = np.nonzero(fires)
        note_far_sides(self.motion, agenda, step, trial.stages, rows[firing], fired)
        return step

    def cut(self, step: Step, rows: Ints, crossings: Floats) -> tuple[Step, Floats]:
        """End these rows at their first crossing, and say which conditions cross at that same time."""
        part, first = step.select(rows), crossings.min(1)
        h, time = part.goal - part.t, part.time_at(first)
        slack = self.caller.precision.near * np.maximum(np.abs(time), np.abs(part.t))
        fires = (crossings - first[:, None]) * h[:, None] <= slack[:, None]
        landing = np.minimum(self.schedule.time[self.first_mark_from(part.members, time - slack)], part.goal)
        snaps = np.abs(landing - time) <= slack
        root, fraction, end = step.root.copy(), step.fraction.copy(), step.end.copy()
        root[rows], end[rows] = fires.argmax(1), np.where(snaps, landing, time)
        fraction[rows] = np.where(snaps, (landing - part.t) / h, first)
        return replace(step, root=root, fraction=fraction, end=end), fires

    def first_mark_from(self, members: Ints, t: Floats) -> Ints:
        """Each trajectory's first mark at or after its time, which is not past its end."""
        marks, time = self.agenda.cursor[members], self.schedule.time
        for row in np.flatnonzero(time[marks] < t):
            marks[row] += np.searchsorted(time[marks[row] : self.schedule.offsets[members[row] + 1]], t[row])
        return marks

    def accept(self, trial: _Trial) -> None:
        step, agenda, caller, members = trial.step, self.agenda, self.caller, trial.step.members
        after = self.motion.finish(step, trial.state, trial.stages, trial.lags)
        inside = self.read_inside(trial) if self.motion.method.adaptive else None
        self.journal.step(step, trial.state, after, trial.stages, inside)
        self.state = caller.put(self.state, members, after)
        if self.motion.tableau.carried >= 0:
            self.carry = caller.put(self.carry, members, trial.stages.slopes[self.motion.tableau.carried])
            self.carried[members] = step.root == NONE
        if self.options.record is not None:
            self.options.record.record(members, np.where(step.target == NONE, step.goal, np.inf))
        agenda.t[members], agenda.dt[members], agenda.held_row[members] = (
            step.end,
            step.end - step.t,
            step.row,
        )
        agenda.counts[members, 1] += 1
        if caller.timed:
            agenda.anchor[members] = np.where(step.root == NONE, step.target, root_anchor(step.root))
        if self.steppers:
            agenda.pending[members[:, None], self.steppers] = True

    def read_inside(self, trial: _Trial) -> tuple[Ints, Reading, Tensor] | None:
        """Interpolate the samples that the step has passed over: their rows in the step, and their states."""
        step, cursor = trial.step, self.agenda.cursor[trial.step.members]
        counts = self.first_mark_from(step.members, step.end) - cursor
        if not counts.any():
            return None
        rows, marks = np.repeat(np.arange(len(step)), counts), ranges(cursor, counts)
        self.agenda.cursor[step.members] += counts
        part, t = trial.select(rows, self.caller.take), self.schedule.time[marks]
        states = self.motion.finish(part.step.cut_at(t), part.state, part.stages, part.lags)
        return rows, Reading(part.step.members, self.schedule.row[marks], t, marks), states
