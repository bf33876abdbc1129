"""Replays a failed evaluation on the torch engine, to find the call and the operation at fault.

NonFiniteWatch is slow. So the replay only records each call's arguments, and then repeats under the watch the
one call that turned finite arguments into a non-finite result or derivative.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.checks.probing import at_most, is_sound, on_torch, tasks_on
from node_cli.checks.rules.non_finite import NonFiniteWatch, unobserved
from node_cli.checks.rules.poles import vanishing_divisor
from node_cli.data.dataset import TRAIN
from node_cli.diagnostic import Diagnostic
from node_cli.engines.eager.engine import TorchEngine, TorchSolver
from node_cli.engines.jacobians import gradients
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.problem import Ints, Problem
from node_cli.ode.site import Call, calling, current_call
from node_cli.ode.system import Point
from node_cli.tensors import to_host
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.solving import SolvingTask
from node_cli.training.tasks.task import Scope, Task

SECONDS = 20.0
_RECENT_CALLS = 200  # Enough for a few steps of any method.
_BLOWN_UP = 1e6


@dataclass
class _Record:
    module: nn.Module
    point: Point
    call: Call
    non_finite: bool
    cotangent: Tensor | None = None

    def again(self, everything: bool = False) -> tuple[Tensor, list[Tensor]]:
        """Repeat the call, and return its result and its autograd leaves.

        With `everything`, the state requires a gradient even if it did not in the recorded call.
        """
        parts = [part.detach().requires_grad_(part.requires_grad) for part in self.point]
        point = Point(*parts)
        point.y.requires_grad_(everything or point.y.requires_grad)
        with calling(self.call.role, self.call.t, self.call.trajectories) as call:
            call.result = result = self.module(point)
        return result, [*parts, *self.module.parameters()]

    def has_finite_derivative(self, everything: bool) -> bool:
        with torch.enable_grad():
            result, leaves = self.again(everything)
            factor = 1.0 if self.cotangent is None else self.cotangent
            return all(part.isfinite().all() for part in gradients((result * factor).sum(), leaves))

    def watched(self, everything: bool = False) -> Diagnostic | None:
        with NonFiniteWatch() as watch:
            self.has_finite_derivative(everything)
        return next(iter(watch.findings), None)


class _Recorder(TorchEngine):
    """An engine whose model functions note their calls."""

    def __init__(self, sizes: list[float]) -> None:
        self.sizes = np.array(sizes)  # Of the leading states.
        self.first: _Record | None = None  # Of the field.
        self.recent: deque[_Record] = deque(maxlen=_RECENT_CALLS)  # Those with a finite state.
        self.differentiated: list[_Record] = []  # Those with a finite cotangent, in the backward order.

    def bind(self, problem: Problem, method: Method) -> TorchSolver:
        system = problem.system
        events = tuple(replace(e, action=e.action and _Noting(e.action, self)) for e in system.events)
        system = replace(
            system,
            field=_Noting(system.field, self),
            start=_Noting(system.start, self),
            conditions=None if system.conditions is None else _Noting(system.conditions, self),
            events=events,
        )
        return TorchSolver(replace(problem, system=system, readout=_Noting(problem.readout, self)), method)

    def note(self, module: nn.Module, point: Point, result: Tensor) -> None:
        call = current_call()
        with unobserved():  # Otherwise a rehearsal would report these reads as the model's host syncs.
            if call is None or not point.y.isfinite().all():
                return
            record = _Record(module, point, replace(call, outer=None), not result.isfinite().all())
        self.recent.append(record)
        if self.first is None and call.role == "field":
            self.first = record
        if result.requires_grad:
            result.register_hook(lambda cotangent: self.note_cotangent(record, cotangent))

    def note_cotangent(self, record: _Record, cotangent: Tensor | None) -> None:
        if cotangent is not None and cotangent.isfinite().all():
            self.differentiated.append(replace(record, cotangent=cotangent))

    def has_blown_up(self, record: _Record) -> bool:
        start, now = (
            np.abs(to_host(each.point.y)).max(0)[: len(self.sizes)] for each in (self.first or record, record)
        )
        return bool((now > _BLOWN_UP * (self.sizes + start)).any())


class _Noting(nn.Module):
    def __init__(self, module: nn.Module, recorder: _Recorder) -> None:
        super().__init__()
        self.module, self.recorder = module, recorder

    def forward(self, point: Point) -> Tensor:
        # The result may alias an argument, which must not get the hook.
        result: Tensor = self.module(point).clone()
        self.recorder.note(self.module, point, result)
        return result


@dataclass
class Replay:
    finished: bool = False  # False if the time limit ended it.
    finding: Diagnostic | None = None


def replay(tasks: Tasks, scope: Scope, x: Tensor, indices: Ints | None, failure: Diagnostic | None) -> Replay:
    """`failure` is the failed solve's finding, if there is one.

    A solution that grows without bound has no operation at fault, and gets no finding here.
    """
    model = tasks.variables.model
    outcome, recorder = Replay(), _Recorder(model.state_sizes or [1.0] * len(model.states))
    task = tasks_on(tasks, on_torch(tasks.backend, recorder, sensitivity=Sensitivity.BACKPROP)).get(
        TRAIN, scope
    )
    with at_most(SECONDS):
        if failure is not None:
            outcome.finding = _in_failed_solve(task, x, _failed_indices(task, failure), recorder)
        elif isinstance(task, SolvingTask):
            outcome.finding = _in_loss_or_gradient(task, x, indices, recorder)
        if failure is None and outcome.finding is None:  # The fault is outside the model functions.
            with NonFiniteWatch() as watch:
                task.gradient(x, indices)
            outcome.finding = next(reversed(watch.findings), None)
        outcome.finished = True
    return outcome


def _failed_indices(task: Task, failure: Diagnostic) -> Ints | None:
    """The index of the trajectory that failed, or of its segments that contain the time of failure."""
    assert isinstance(task, SolvingTask) and failure.t is not None
    schedule = task.trajectories.schedule
    t, slack = failure.t - schedule.origin, 1e-12 * abs(failure.t)
    spans = (schedule.earliest <= t + slack) & (t - slack <= np.maximum(schedule.start, schedule.end))
    indices = np.flatnonzero((schedule.names == failure.trajectory) & spans)
    return indices if len(indices) else None


def _in_failed_solve(task: Task, x: Tensor, indices: Ints | None, recorder: _Recorder) -> Diagnostic | None:
    task.gradient(x, indices)
    records = [record for record in recorder.recent if record.call.role != "observe"]
    non_finite = [record for record in records if record.non_finite]
    if not records or recorder.has_blown_up((non_finite or records)[-1]):
        return None
    if non_finite:
        # An adaptive method retries with shorter steps, so its last bad call is the nearest to the fault.
        return non_finite[-1 if task.backend.method.adaptive else 0].watched()
    fields = [record for record in records if record.call.role == "field"]
    if not fields or recorder.first is None:
        return None
    if task.backend.method.tableau.implicit and (found := _first_bad_derivative(iter(fields), True)):
        return found
    return vanishing_divisor(recorder.first.again, fields[-1].again)


def _in_loss_or_gradient(
    task: Task, x: Tensor, indices: Ints | None, recorder: _Recorder
) -> Diagnostic | None:
    evaluation = task.gradient(x, indices)
    if not evaluation.finite:
        non_finite = [
            record for record in recorder.recent if record.non_finite and record.call.role == "observe"
        ]
        return non_finite[-1].watched() if non_finite else None
    if not is_sound(evaluation):
        return _first_bad_derivative(reversed(recorder.differentiated), everything=False)
    # Backprop is finite, so the run's sensitivity method failed on a derivative that backprop does not take.
    calls = [recorder.first, *reversed(recorder.differentiated)]
    return _first_bad_derivative((replace(call, cotangent=None) for call in calls if call), everything=True)


def _first_bad_derivative(records: Iterator[_Record], everything: bool) -> Diagnostic | None:
    bad = next((record for record in records if not record.has_finite_derivative(everything)), None)
    return bad.watched(everything) if bad else None
