"""The step loop. It joins the stepper, the controller and the events, for a batch of trajectories that each
have their own time, step size and status."""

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
from node_cli.engines.eager.controller import (
    Controller,
    RecordedGrid,
    error_norm,
    fixed_t_next,
    initial_step_size,
    scaled_mean_square,
    shortest_step,
)
from node_cli.engines.eager.due_events import handle_due_events
from node_cli.engines.eager.entries import NONE, Samples, Step
from node_cli.engines.eager.penetration import has_penetrated, note_far_sides
from node_cli.engines.eager.perturbation import Perturbation
from node_cli.engines.eager.recorder import Inside, Recorder
from node_cli.engines.eager.root_finding import Roots, find_roots
from node_cli.engines.eager.runge_kutta import Stages
from node_cli.engines.eager.state import CONSTANT_TIME, IntegratorState, root_source
from node_cli.engines.eager.stepper import Stepper, TimeTangents
from node_cli.engines.eager.stiffness import Stiffness
from node_cli.ode.problem import Floats, Ints, ranges
from node_cli.ode.rules import MAX_FACTOR, stiff_step_cost
from node_cli.ode.solution import Status
from node_cli.ode.system import Trigger
from node_cli.tensors import to_host

BLOCK = 16  # The FSAL slope is dropped at each multiple of this many passes, where a checkpoint can restart.


@dataclass(frozen=True)
class Options:
    check_finite: bool = False  # After each fixed step, at the price of a host sync.
    differentiated: bool = False  # Whether the steps must suit their own derivative too.
    record: RecordedGrid | None = None
    replay: RecordedGrid | None = None


@dataclass(frozen=True)
class _Trial:
    step: Step
    state: Tensor
    tangents: TimeTangents | None
    stages: Stages

    def select(self, which: Ints, take: Callable[[Tensor, Ints], Tensor]) -> _Trial:
        def part(tensor: Tensor) -> Tensor:
            return take(tensor, which)

        tangents = self.tangents and TimeTangents(part(self.tangents.t), part(self.tangents.t_next))
        return _Trial(self.step.select(which), part(self.state), tangents, self.stages.select(part))


@torch.no_grad()
def _h_rho(stages: Stages, tolerance: Tensor) -> Floats:
    """Hairer's estimate, from the last two stages, which are at the same time."""
    slopes, states = (scaled_mean_square(stages.change(gap), tolerance) for gap in stages.tableau.last_gaps)
    return to_host((slopes / states).sqrt())


class Integrator:
    def __init__(self, stepper: Stepper, recorder: Recorder, options: Options) -> None:
        self.stepper, self.recorder, self.options = stepper, recorder, options
        self.evaluator, self.method = evaluator, method = stepper.evaluator, stepper.method
        self.schedule = schedule = evaluator.schedule
        system, count = evaluator.system, len(schedule)
        self.state, times = evaluator.start(np.arange(count))
        event_times = to_host(times) if times.numel() else np.zeros((count, 0))
        self.progress = IntegratorState(system, schedule, event_times, evaluator.precision)
        self.controller = Controller(method, count) if method.adaptive and options.replay is None else None
        switches = self.controller is not None and stepper.tableaus[1] is not None
        self.stiffness = Stiffness(count, stiff_step_cost(evaluator.states)) if switches else None
        self.perturbation = None
        if self.controller is not None and method.perturbs.applies(options.differentiated):
            rtol = evaluator.precision.perturbation_rtol(method.rtol, method.atol)
            self.perturbation = Perturbation(count, method.atols(evaluator.states), rtol)
        self.tstops, self.span = schedule.tstops(method.adaptive), schedule.end - schedule.start
        self.budget = method.budget(schedule)
        self.root_events = system.triggered_by(Trigger.WHEN)
        self.step_events = system.triggered_by(Trigger.EVERY_STEP)
        self.directions = np.array([system.events[event].direction for event in self.root_events], np.int64)
        self.fsal, self.fsal_valid = evaluator.y_of(self.state).detach(), np.zeros(count, bool)
        self.passes = self.stiff_steps = 0

    @property
    def checks_each_step(self) -> bool:
        """Whether each step's result is read on the host."""
        return self.controller is not None or self.options.check_finite or bool(self.root_events)

    def checkpoint(self) -> Integrator:
        twin = copy.copy(self)
        twin.progress, twin.controller, twin.stiffness, twin.perturbation = copy.deepcopy(
            (self.progress, self.controller, self.stiffness, self.perturbation)
        )
        twin.fsal_valid = self.fsal_valid.copy()
        return twin

    def integrate(self, passes: float = np.inf) -> bool:
        """Each pass handles what is due and attempts a step. Says whether any trajectory is still running."""
        last, progress = self.passes + passes, self.progress
        while self.passes < last and progress.running.any():
            interrupt.poll()
            if self.passes % BLOCK == 0:
                self.fsal, self.fsal_valid[:] = self.fsal.detach(), False
            self.state, changed, jumped = handle_due_events(self.stepper, progress, self.recorder, self.state)
            self.fsal_valid[changed] = False
            if self.perturbation is not None:
                self.perturbation.jumped[jumped] = True
            spent = progress.counts[:, 1] + progress.counts[:, 2] >= self.budget
            progress.finish(np.flatnonzero(progress.running & spent), Status.STEP_BUDGET)
            if progress.running.any():
                for stiff, indices in self.by_tableau(np.flatnonzero(progress.running)):
                    self.attempt_step(indices, stiff)
            self.passes += 1
        return bool(progress.running.any())

    def by_tableau(self, indices: Ints) -> list[tuple[int, Ints]]:
        """Those whose next step is by the method's own tableau, then those that take its stiff one."""
        if self.options.replay is not None:
            stiff = self.options.replay.next_steps(indices, self.progress.counts[indices, 1])[1]
        elif self.stiffness is not None and self.stiffness.stiff.any():
            stiff = self.stiffness.stiff[indices]
        else:
            return [(0, indices)]
        return [(kind, indices[stiff == kind]) for kind in np.unique(stiff).tolist()]

    def attempt_step(self, indices: Ints, stiff: int) -> None:
        trial = self.take_step(self.propose_step(indices, stiff))
        if self.checks_each_step:
            accepted, finite = self.control_step(trial)
            if not len(accepted):
                return
            if len(accepted) < len(indices) and (finite or not torch.is_grad_enabled()):
                trial = trial.select(accepted, self.evaluator.take)
            elif len(accepted) < len(indices):  # Even unselected, an infinite row makes the gradient NaN.
                trial = self.take_step(trial.step.select(accepted))
        if self.root_events:
            self.commit_up_to_roots(trial)
        else:
            self.commit_step(trial)

    def propose_step(self, indices: Ints, stiff: int) -> Step:
        progress, t = self.progress, self.progress.t[indices]
        tstop, event_time = self.tstops[progress.cursor[indices]], np.full(len(indices), NONE)
        if progress.event_times.size:
            earliest, slot = progress.next_event_time(indices)
            t_next = self.t_next(indices, np.minimum(tstop, earliest))
            event_time = np.where(t_next == earliest, progress.source_of(slot), NONE)
        else:
            t_next = self.t_next(indices, tstop)
        t_moves = (progress.time_source[indices] != CONSTANT_TIME) * 1
        return Step.toward(indices, progress.row[indices], t, t_next, t_moves, event_time, stiff)

    def t_next(self, indices: Ints, tstop: Floats) -> Floats:
        progress, t = self.progress, self.progress.t[indices]
        if self.controller is not None:
            self.choose_initial_steps(self.controller, indices, tstop - t)
            h = self.controller.step_size(indices, tstop - t)
            return np.where(h == tstop - t, tstop, t + h)
        if self.options.replay is not None:
            return np.minimum(self.options.replay.next_steps(indices, progress.counts[indices, 1])[0], tstop)
        point = progress.cursor[indices]
        return fixed_t_next(
            self.method.fixed_step, self.schedule.previous_time[point], self.tstops[point], t, tstop
        )

    def choose_initial_steps(self, controller: Controller, indices: Ints, to_tstop: Floats) -> None:
        new = np.isnan(controller.h[indices])
        if not new.any():
            return
        indices, evaluator = indices[new], self.evaluator
        context, t = evaluator.context(indices, self.progress.row[indices]), self.progress.t[indices]
        with torch.no_grad():
            y = evaluator.y_of(evaluator.take(self.state, indices))
            slope = evaluator.field(context, t, y)

            def slope_after(h: Floats) -> Tensor:
                return evaluator.field(context, t + h, y + self.stepper.step_size(h) * slope)

            h = initial_step_size(
                self.method, self.stepper.tolerance.at(y), y, slope, to_tstop[new], slope_after
            )
        controller.h[indices] = np.maximum(h, MAX_FACTOR * shortest_step(t, self.span[indices]))

    def take_step(self, step: Step) -> _Trial:
        state = self.evaluator.take(self.state, step.indices)
        tangents = self.stepper.time_tangents(step, state)
        reusable = tangents is None and self.fsal_valid[step.indices].all()
        fsal = self.evaluator.take(self.fsal, step.indices) if reusable else None
        return _Trial(step, state, tangents, self.stepper.take_step(step, state, tangents, fsal))

    def control_step(self, trial: _Trial) -> tuple[Ints, bool]:
        """The accepted rows of a trial, and whether all of it is finite. It ends those that cannot go on."""
        step, stages, progress = trial.step, trial.stages, self.progress
        with torch.no_grad():
            if self.controller is None:
                finite = to_host(stages.y_next.isfinite().all(1)) != 0
                progress.finish(step.indices[~finite], Status.NON_FINITE)
                return np.flatnonzero(finite), bool(finite.all())
            tolerance = self.stepper.tolerance.at(stages.y, stages.y_next)
            error = error_norm(stages.error_estimates(), tolerance, stages.y_next, stages.converged)
        error, h_rho = self.with_perturbation(trial, error)
        accepted = self.controller.accept_step(
            step.indices, stages.tableau.error_order, step.t_next - step.t, error
        )
        self.choose_next_tableau(trial, accepted, tolerance, h_rho)
        progress.counts[step.indices[~accepted], 2] += 1
        stuck = self.controller.step_underflows(step.indices, step.t, self.span[step.indices])
        if np.isnan(error).any():  # The first slope does not depend on the step size.
            stuck |= to_host(stages.slopes[0].isfinite().all(1)) == 0
        status = np.where(np.isnan(error[stuck]), Status.NON_FINITE, Status.STEP_UNDERFLOW)
        progress.finish(step.indices[stuck], status)
        return np.flatnonzero(accepted & ~stuck), bool(np.isfinite(error).all())

    def with_perturbation(self, trial: _Trial, error: Floats) -> tuple[Floats, dict[int, float]]:
        """The larger of each row's two errors, and the h rho of the rows where it is the perturbation's."""
        if (perturbation := self.perturbation) is None:
            return error, {}
        accepted = self.progress.counts[trial.step.indices, 1]
        if not len(rows := perturbation.due(self.stepper, trial.step, trial.stages, accepted, error <= 1)):
            return error, {}
        step, stages = trial.step.select(rows), trial.stages.select(partial(self.evaluator.take, rows=rows))
        stages.states = [self.evaluator.take(each, rows) for each in trial.stages.states]
        shortest = shortest_step(step.t, self.span[step.indices])
        found, h_rho = perturbation.errors(self.stepper, step, stages, accepted[rows], error[rows], shortest)
        larger = found > error[rows]
        error[rows[larger]] = found[larger]
        return error, dict(zip(rows[larger].tolist(), h_rho[larger].tolist(), strict=True))

    def choose_next_tableau(
        self, trial: _Trial, accepted: NDArray[np.bool_], tolerance: Tensor, perturbed: dict[int, float]
    ) -> None:
        stiffness, step, progress = self.stiffness, trial.step, self.progress
        if stiffness is None or self.controller is None:
            return
        indices, h = step.indices, step.t_next - step.t
        if step.stiff[0]:
            stiffness.note_stiff_step(indices, self.controller, h * accepted)
            return
        room = np.minimum(self.tstops[progress.cursor[indices]] - step.t, self.method.max_step)
        tried, to_end = progress.counts[indices, 1:].sum(1), self.schedule.end[indices] - step.t
        if (due := stiffness.test_is_due(indices, tried, h, room, to_end)).any():
            h_rho = _h_rho(trial.stages, tolerance)
            h_rho[list(perturbed)] = list(perturbed.values())
            stiffness.note_explicit_step(indices[due], h[due], h_rho[due])

    def conditions_at(self, trial: _Trial, rows: Ints, theta: Floats) -> Floats:
        with torch.no_grad():
            part = trial.select(rows, self.evaluator.take)
            context = self.evaluator.context(part.step.indices, part.step.row)
            y = self.stepper.dense_output(part.stages, theta)
            return to_host(self.evaluator.conditions(context, part.step.time_at(theta), y))

    @np.errstate(invalid="ignore")
    def commit_up_to_roots(self, trial: _Trial) -> None:
        step, progress, precision = trial.step, self.progress, self.evaluator.precision
        band = progress.surface_band[step.indices]
        found = find_roots(partial(self.conditions_at, trial), self.directions, band, precision)
        penetrated = has_penetrated(self.stepper, progress, step, trial.stages, found)
        progress.finish(step.indices[penetrated], Status.EVENTS_PILED_UP)
        if not penetrated.any():
            self.commit_step(replace(trial, step=self.truncate_at_root(trial, found)))
        elif not penetrated.all():
            self.commit_up_to_roots(trial.select(np.flatnonzero(~penetrated), self.evaluator.take))

    def truncate_at_root(self, trial: _Trial, found: Roots) -> Step:
        """Ends each row at its first root, if it has one, and makes the events with a root there pending."""
        progress, rows = self.progress, np.flatnonzero(np.isfinite(found.theta).any(1))
        progress.surface_band[trial.step.indices] = found.surface_band
        if not len(rows):
            return trial.step
        step, fires = self.truncated(trial.step, rows, found.theta[rows])
        indices, values = step.indices[rows], self.conditions_at(trial, rows, step.theta[rows])
        band = 4 * np.abs(values) + 256 * self.evaluator.precision.epsilon * found.amplitude[rows]
        progress.surface_band[indices] = np.where(fires, band, progress.surface_band[indices])
        progress.pending[indices[:, None], self.root_events] = fires
        if self.controller is not None:
            self.controller.shorten_after_event(indices, step.theta[rows])
        firing, fired = np.nonzero(fires)
        note_far_sides(self.stepper, progress, step, trial.stages, rows[firing], fired)
        return step

    def truncated(self, step: Step, rows: Ints, roots: Floats) -> tuple[Step, NDArray[np.bool_]]:
        """A root within rounding of a schedule point is moved to it. Also says which conditions fire."""
        part, first = step.select(rows), roots.min(1)
        h, time = part.t_next - part.t, part.time_at(first)
        slack = self.evaluator.precision.same_time * np.maximum(np.abs(time), np.abs(part.t))
        fires = (roots - first[:, None]) * h[:, None] <= slack[:, None]
        nearby = np.minimum(
            self.schedule.time[self.first_point_from(part.indices, time - slack)], part.t_next
        )
        snaps = np.abs(nearby - time) <= slack
        root, theta, t_end = step.root.copy(), step.theta.copy(), step.t_end.copy()
        root[rows], t_end[rows] = fires.argmax(1), np.where(snaps, nearby, time)
        theta[rows] = np.where(snaps, (nearby - part.t) / h, first)
        return replace(step, root=root, theta=theta, t_end=t_end), fires

    def first_point_from(self, indices: Ints, t: Floats) -> Ints:
        """Each trajectory's first schedule point at or after its time, which is not past its end."""
        points, time, ends = (
            self.progress.cursor[indices],
            self.schedule.time,
            self.schedule.offsets[indices + 1],
        )
        for row in np.flatnonzero(time[points] < t):
            points[row] += np.searchsorted(time[points[row] : ends[row]], t[row])
        return points

    def commit_step(self, trial: _Trial) -> None:
        step, progress, evaluator, indices = trial.step, self.progress, self.evaluator, trial.step.indices
        after = self.stepper.end_state(step, trial.state, trial.stages, trial.tangents)
        inside = self.samples_inside(trial) if self.method.adaptive else None
        self.recorder.step(step, trial.state, after, trial.stages, inside)
        self.state = evaluator.put(self.state, indices, after)
        if (stage := trial.stages.tableau.fsal) >= 0:
            self.fsal = evaluator.put(self.fsal, indices, trial.stages.slopes[stage])
        self.fsal_valid[indices] = (step.root == NONE) & (stage >= 0)
        self.stiff_steps += len(step) * int(step.stiff[0])
        if self.options.record is not None:
            self.options.record.record(
                indices, np.where(step.event_time == NONE, step.t_next, np.inf), step.stiff
            )
        progress.t[indices], progress.last_dt[indices] = step.t_end, step.t_end - step.t
        progress.last_step_row[indices] = step.row
        progress.counts[indices, 1] += 1
        if evaluator.moving_times:
            progress.time_source[indices] = np.where(
                step.root == NONE, step.event_time, root_source(step.root)
            )
        if self.step_events:
            progress.pending[indices[:, None], self.step_events] = True

    def samples_inside(self, trial: _Trial) -> Inside | None:
        """The samples that the step has passed over, from its dense output."""
        step, cursor = trial.step, self.progress.cursor[trial.step.indices]
        counts = self.first_point_from(step.indices, step.t_end) - cursor
        if not counts.any():
            return None
        rows, points = np.repeat(np.arange(len(step)), counts), ranges(cursor, counts)
        self.progress.cursor[step.indices] += counts
        part, t = trial.select(rows, self.evaluator.take), self.schedule.time[points]
        states = self.stepper.end_state(part.step.cut_at(t), part.state, part.stages, part.tangents)
        return rows, Samples(part.step.indices, self.schedule.row[points], t, points), states
