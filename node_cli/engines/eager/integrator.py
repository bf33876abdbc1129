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
from node_cli.engines.eager.controller import Adaptive, RecordedGrid, first_length, next_grid_time
from node_cli.engines.eager.due_events import settle
from node_cli.engines.eager.entries import NONE, Reading, Step
from node_cli.engines.eager.penetration import breached, note_far_sides
from node_cli.engines.eager.recorder import Journal
from node_cli.engines.eager.root_finding import Crossings, find_crossings
from node_cli.engines.eager.state import FIXED, Agenda, root_anchor
from node_cli.engines.eager.stepper import Stages
from node_cli.engines.eager.transitions import Lags, Motion
from node_cli.ode.problem import Floats, Ints, ranges
from node_cli.ode.rules import SLIVER
from node_cli.ode.solution import Status
from node_cli.ode.system import Trigger
from node_cli.tensors import to_host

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
        self.evaluator = evaluator = motion.evaluator
        self.schedule, system, method = evaluator.schedule, evaluator.system, motion.method
        count = len(self.schedule)
        self.state, times = evaluator.start(np.arange(count))
        event_times = to_host(times) if times.numel() else np.zeros((count, 0))
        self.agenda = Agenda(system, self.schedule, event_times, evaluator.precision)
        self.control = Adaptive(method, count) if method.adaptive and options.replay is None else None
        self.stops, self.span = self.schedule.stops(method.adaptive), self.schedule.end - self.schedule.start
        self.budget = method.budget(self.schedule)
        self.crossers, self.steppers = (system.triggered_by(t) for t in (Trigger.WHEN, Trigger.EVERY_STEP))
        self.directions = np.array([system.events[event].direction for event in self.crossers], np.int64)
        self.carry, self.carried = evaluator.y_of(self.state).detach(), np.zeros(count, bool)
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

    def attempt(self, indices: Ints) -> None:
        trial = self.try_step(self.propose(indices))
        if self.control is not None or self.options.careful or self.crossers:
            accepted, finite = self.judge(trial)
            if not len(accepted):
                return
            if len(accepted) < len(indices):
                # Masking would not do: one infinite row makes the shared weights' gradient NaN.
                reuse = finite or not torch.is_grad_enabled()
                trial = (
                    trial.select(accepted, self.evaluator.take)
                    if reuse
                    else self.try_step(trial.step.select(accepted))
                )
        if self.crossers:
            self.accept_up_to_crossings(trial)
        else:
            self.accept(trial)

    def propose(self, indices: Ints) -> Step:
        agenda, t = self.agenda, self.agenda.t[indices]
        mark = stop = self.stops[agenda.cursor[indices]]
        target = np.full(len(indices), NONE)
        if agenda.event_times.size:
            event_time, slot = agenda.next_event_time(indices)
            stop = np.minimum(mark, event_time)
        if self.control is not None:
            self.choose_first_lengths(indices, stop - t)
            h = self.control.length(indices, stop - t)
            goal = np.where(h == stop - t, stop, t + h)
        elif self.options.replay is not None:
            goal = np.minimum(self.options.replay.goal(indices, agenda.counts[indices, 1]), stop)
        else:
            goal = next_grid_time(t, agenda.last_mark[indices], mark, self.motion.method.fixed_step)
            goal = np.where(stop - goal <= SLIVER * (goal - t), stop, goal)
        if agenda.event_times.size:
            target = np.where(goal == event_time, agenda.anchor_of(slot), NONE)
        return Step.toward(
            indices, agenda.row[indices], t, goal, (agenda.anchor[indices] != FIXED) * 1, target
        )

    def choose_first_lengths(self, indices: Ints, room: Floats) -> None:
        assert self.control is not None
        new = np.isnan(self.control.h[indices])
        if not new.any():
            return
        indices, evaluator = indices[new], self.evaluator
        frame, t = evaluator.frame(indices, self.agenda.row[indices]), self.agenda.t[indices]
        with torch.no_grad():
            y = evaluator.y_of(evaluator.take(self.state, indices))
            slope = evaluator.field(frame, t, y)

            def probe(h: Floats) -> Tensor:
                return evaluator.field(frame, t + h, y + self.motion.length(h) * slope)

            self.control.h[indices] = first_length(
                self.motion.method, y, slope, self.motion.scale(y), room[new], probe
            )

    def try_step(self, step: Step) -> _Trial:
        state = self.evaluator.take(self.state, step.indices)
        lags = self.motion.lags(step, state)
        reusable = lags is None and self.carried[step.indices].all()
        first = self.evaluator.take(self.carry, step.indices) if reusable else None
        return _Trial(step, state, lags, self.motion.stages(step, state, lags, first))

    def judge(self, trial: _Trial) -> tuple[Ints, bool]:
        """Which rows of the trial stand, and whether all of it is finite."""
        step, stages, agenda = trial.step, trial.stages, self.agenda
        with torch.no_grad():
            if self.control is None:
                finite = to_host(stages.end.isfinite().all(1)) != 0
                agenda.end(step.indices[~finite], Status.NON_FINITE)
                return np.flatnonzero(finite), bool(finite.all())
            error = to_host(stages.error(self.motion.scale(stages.start, stages.end)))
        accepted = self.control.judge(step.indices, step.goal - step.t, error)
        agenda.counts[step.indices[~accepted], 2] += 1
        stuck = self.control.underflowed(step.indices, step.t, self.span[step.indices])
        if np.isnan(error).any():  # No shorter step can mend its own first slope.
            stuck |= to_host(stages.slopes[0].isfinite().all(1)) == 0
        agenda.end(
            step.indices[stuck], np.where(np.isnan(error[stuck]), Status.NON_FINITE, Status.STEP_UNDERFLOW)
        )
        return np.flatnonzero(accepted & ~stuck), bool(np.isfinite(error).all())

    def conditions(self, trial: _Trial, rows: Ints, fraction: Floats) -> Floats:
        with torch.no_grad():
            part = trial.select(rows, self.evaluator.take)
            frame = self.evaluator.frame(part.step.indices, part.step.row)
            y = self.motion.interpolate(part.stages, fraction)
            return to_host(self.evaluator.conditions(frame, part.step.time_at(fraction), y))

    @np.errstate(invalid="ignore")
    def accept_up_to_crossings(self, trial: _Trial) -> None:
        step, agenda, rest = trial.step, self.agenda, self.agenda.rest[trial.step.indices]
        found = find_crossings(
            partial(self.conditions, trial), self.directions, rest, self.evaluator.precision
        )
        sunk = breached(self.motion, agenda, step, trial.stages, found)
        agenda.end(step.indices[sunk], Status.EVENTS_PILED_UP)
        if not sunk.any():
            self.accept(replace(trial, step=self.cut_at_crossings(trial, found)))
        elif not sunk.all():
            self.accept_up_to_crossings(trial.select(np.flatnonzero(~sunk), self.evaluator.take))

    def cut_at_crossings(self, trial: _Trial, found: Crossings) -> Step:
        agenda, rows = self.agenda, np.flatnonzero(np.isfinite(found.fraction).any(1))
        agenda.rest[trial.step.indices] = found.rest
        if not len(rows):
            return trial.step
        step, fires = self.cut(trial.step, rows, found.fraction[rows])
        indices, values = step.indices[rows], self.conditions(trial, rows, step.fraction[rows])
        level = 4 * np.abs(values) + 256 * self.evaluator.precision.epsilon * found.swing[rows]
        agenda.rest[indices] = np.where(fires, level, agenda.rest[indices])
        agenda.pending[indices[:, None], self.crossers] = fires
        if self.control is not None:
            self.control.note_cut(indices, step.fraction[rows])
        firing, fired = np.nonzero(fires)
        note_far_sides(self.motion, agenda, step, trial.stages, rows[firing], fired)
        return step

    def cut(self, step: Step, rows: Ints, crossings: Floats) -> tuple[Step, Floats]:
        """End these rows at their first crossing, and say which conditions cross at that same time."""
        part, first = step.select(rows), crossings.min(1)
        h, time = part.goal - part.t, part.time_at(first)
        slack = self.evaluator.precision.near * np.maximum(np.abs(time), np.abs(part.t))
        fires = (crossings - first[:, None]) * h[:, None] <= slack[:, None]
        landing = np.minimum(self.schedule.time[self.first_mark_from(part.indices, time - slack)], part.goal)
        snaps = np.abs(landing - time) <= slack
        root, fraction, end = step.root.copy(), step.fraction.copy(), step.end.copy()
        root[rows], end[rows] = fires.argmax(1), np.where(snaps, landing, time)
        fraction[rows] = np.where(snaps, (landing - part.t) / h, first)
        return replace(step, root=root, fraction=fraction, end=end), fires

    def first_mark_from(self, indices: Ints, t: Floats) -> Ints:
        """Each trajectory's first mark at or after its time, which is not past its end."""
        marks, time = self.agenda.cursor[indices], self.schedule.time
        for row in np.flatnonzero(time[marks] < t):
            marks[row] += np.searchsorted(time[marks[row] : self.schedule.offsets[indices[row] + 1]], t[row])
        return marks

    def accept(self, trial: _Trial) -> None:
        step, agenda, evaluator, indices = trial.step, self.agenda, self.evaluator, trial.step.indices
        after = self.motion.finish(step, trial.state, trial.stages, trial.lags)
        inside = self.read_inside(trial) if self.motion.method.adaptive else None
        self.journal.step(step, trial.state, after, trial.stages, inside)
        self.state = evaluator.put(self.state, indices, after)
        if self.motion.tableau.carried >= 0:
            self.carry = evaluator.put(self.carry, indices, trial.stages.slopes[self.motion.tableau.carried])
            self.carried[indices] = step.root == NONE
        if self.options.record is not None:
            self.options.record.record(indices, np.where(step.target == NONE, step.goal, np.inf))
        agenda.t[indices], agenda.dt[indices], agenda.held_row[indices] = (
            step.end,
            step.end - step.t,
            step.row,
        )
        agenda.counts[indices, 1] += 1
        if evaluator.timed:
            agenda.anchor[indices] = np.where(step.root == NONE, step.target, root_anchor(step.root))
        if self.steppers:
            agenda.pending[indices[:, None], self.steppers] = True

    def read_inside(self, trial: _Trial) -> tuple[Ints, Reading, Tensor] | None:
        """Interpolate the samples that the step has passed over: their rows in the step, and their states."""
        step, cursor = trial.step, self.agenda.cursor[trial.step.indices]
        counts = self.first_mark_from(step.indices, step.end) - cursor
        if not counts.any():
            return None
        rows, marks = np.repeat(np.arange(len(step)), counts), ranges(cursor, counts)
        self.agenda.cursor[step.indices] += counts
        part, t = trial.select(rows, self.evaluator.take), self.schedule.time[marks]
        states = self.motion.finish(part.step.cut_at(t), part.state, part.stages, part.lags)
        return rows, Reading(part.step.indices, self.schedule.row[marks], t, marks), states
