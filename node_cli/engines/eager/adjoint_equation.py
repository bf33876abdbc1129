"""Solves the adjoint equation backward over one stretch that has no events."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.drift import drift_finding
from node_cli.engines.eager.controller import Adaptive
from node_cli.engines.eager.entries import Step
from node_cli.engines.eager.reverse import Gradient
from node_cli.engines.eager.stepper import Stages, take_stages
from node_cli.engines.eager.transitions import Motion
from node_cli.engines.jacobians import gradients, state_jacobian
from node_cli.ode.problem import Floats, Ints
from node_cli.ode.rules import SLIVER
from node_cli.tensors import to_host

_TRIES_A_FORWARD_STEP = 500


@dataclass(frozen=True, slots=True)
class Span:
    step: Step  # Several steps may be joined into one.
    before: Tensor
    after: Tensor
    slopes: Tensor | None  # For the interpolant.
    samples: list[tuple[Ints, Floats, int]]  # Rows, times, and the number of the first.
    steps: int = 1


class _Jumps:
    """A span's samples, to be met from the last to the first."""

    def __init__(self, span: Span) -> None:
        parts = [(rows, t, first + np.arange(len(t))) for rows, t, first in span.samples]
        empty = (np.zeros(0, np.int64), np.zeros(0), np.zeros(0, np.int64))
        self.rows, self.t, self.numbers = (
            np.concatenate(values) for values in zip(empty, *parts, strict=True)
        )
        self.start = span.step.t

    def next_time(self) -> Floats:
        latest = self.start.copy()
        np.maximum.at(latest, self.rows, self.t)
        return latest

    def reached(self, t: Floats) -> tuple[Ints, Ints]:
        now = self.t >= t[self.rows]
        rows, numbers = self.rows[now], self.numbers[now]
        self.rows, self.t, self.numbers = self.rows[~now], self.t[~now], self.numbers[~now]
        return rows, numbers


class BackwardFlow:
    def __init__(self, motion: Motion, gradient: Gradient, jumps: Tensor) -> None:
        self.motion, self.evaluator, self.gradient, self.jumps = motion, motion.evaluator, gradient, jumps
        self.states = motion.evaluator.states
        self.control = (
            Adaptive(motion.method, len(self.evaluator.schedule)) if motion.method.adaptive else None
        )

    def solve(self, span: Span, adjoint: Tensor) -> tuple[Tensor, Tensor | None]:
        """The adjoint at the span's start, and the state there if it was solved backward too."""
        evaluator, step, jumps = self.evaluator, span.step, _Jumps(span)
        value = adjoint if span.slopes is not None else torch.cat([adjoint, evaluator.y_of(span.after)], 1)
        t, typical, tries = step.end.copy(), (step.end - step.t) / span.steps, 0
        while len(rows := np.flatnonzero(t > step.t)):
            interrupt.poll()
            if (tries := tries + 1) > _TRIES_A_FORWARD_STEP * span.steps + 2 * len(self.jumps):
                raise self.failure(step, rows[0], t)
            stop = jumps.next_time()[rows]
            h = self.length(step.indices[rows], typical[rows], t[rows] - stop)
            goal = np.where(h == t[rows] - stop, stop, t[rows] - h)
            accepted, values = self.attempt(span, rows, t[rows], goal, evaluator.take(value, rows))
            t[rows[accepted]] = goal[accepted]
            value = evaluator.put(value, rows[accepted], values) if len(accepted) else value
            if len((met := jumps.reached(t))[0]):
                jump = torch.nn.functional.pad(
                    evaluator.take(self.jumps, met[1]), (0, value.shape[1] - self.states)
                )
                value = value.index_add(0, evaluator.tensor(met[0]), jump)
        return value[:, : self.states], value[:, self.states :] if span.slopes is None else None

    def length(self, indices: Ints, typical: Floats, room: Floats) -> Floats:
        if self.control is None:
            return np.where(typical * (1 + 1e3 * SLIVER) >= room, room, typical)
        self.control.h[indices] = np.where(
            np.isnan(self.control.h[indices]), typical, self.control.h[indices]
        )
        return self.control.length(indices, room)

    def attempt(self, span: Span, rows: Ints, t: Floats, goal: Floats, value: Tensor) -> tuple[Ints, Tensor]:
        back = replace(span.step.select(rows), t=t, goal=goal)
        frame = self.evaluator.frame(back.indices, back.row)

        def rate(fraction: float, value: Tensor) -> Tensor:
            y = self.state(span, rows, back.time_at(fraction), value).detach().requires_grad_()
            with torch.enable_grad():
                slope = self.evaluator.field(frame, back.time_at(fraction), y)
                change = -gradients((slope * value[:, : self.states]).sum(), [y])[0]
            return change if span.slopes is not None else torch.cat([change, slope.detach()], 1)

        def jacobian(fraction: float, value: Tensor) -> Tensor:
            now = back.time_at(fraction)
            return -state_jacobian(
                lambda y: self.evaluator.field(frame, now, y), self.state(span, rows, now, value)
            ).mT

        tableau = self.motion.tableau
        newton = (
            replace(self.motion.newton(self.scale(value)), jacobian=jacobian) if tableau.implicit else None
        )
        stages = take_stages(tableau, rate, value, self.motion.length(goal - t), None, newton)
        accepted = np.arange(len(rows))
        if self.control is not None:
            error = to_host(stages.error(torch.maximum(self.scale(value), self.scale(stages.end))))
            accepted = np.flatnonzero(self.control.judge(back.indices, t - goal, error))
        if len(accepted):
            self.integrate_gradient(span, rows[accepted], back.select(accepted), stages, accepted)
        return accepted, self.evaluator.take(stages.end, accepted)

    def scale(self, value: Tensor) -> Tensor:
        """The adjoint has no natural unit, so its absolute tolerance follows its largest component."""
        adjoint, rtol = value[:, : self.states].abs(), max(self.motion.method.rtol, 1e-13)
        scale = rtol * (adjoint + 0.01 * adjoint.amax(1, keepdim=True)) + torch.finfo(value.dtype).tiny ** 0.5
        return torch.cat([scale, self.motion.scale(value[:, self.states :])], 1)

    def state(self, span: Span, rows: Ints, t: Floats, value: Tensor) -> Tensor:
        if span.slopes is None:
            return value[:, self.states :]
        evaluator, start, h = self.evaluator, span.step.t[rows], (span.step.goal - span.step.t)[rows]
        weights = evaluator.tensor(h[:, None] * self.motion.tableau.weights_at((t - start) / h))
        return evaluator.y_of(evaluator.take(span.before, rows)) + (
            evaluator.take(span.slopes, rows) * weights[..., None]
        ).sum(1)

    def integrate_gradient(self, span: Span, rows: Ints, back: Step, stages: Stages, accepted: Ints) -> None:
        """The method's own quadrature of adjoint · d field / d parameters, with all stages as one batch."""
        evaluator, tableau = self.evaluator, stages.tableau
        used = np.flatnonzero(tableau.b)
        values = torch.cat([evaluator.take(stages.states[stage], accepted) for stage in used])
        t = np.concatenate([back.time_at(float(tableau.c[stage])) for stage in used])
        weights = evaluator.tensor(np.outer(tableau.b[used], back.t - back.goal).reshape(-1, 1))
        y = self.state(span, np.tile(rows, len(used)), t, values)
        with torch.enable_grad():
            slopes = evaluator.field(
                evaluator.frame(np.tile(back.indices, len(used)), np.tile(back.row, len(used))), t, y
            )
            self.gradient.add((slopes * (weights * values[:, : self.states])).sum())

    def failure(self, step: Step, row: int, t: Floats) -> DiagnosticError:
        schedule, index = self.evaluator.schedule, step.indices[row]
        finding = drift_finding(np.inf, t[row] + schedule.origin[index], schedule.names[index], "error")
        if self.motion.method.sensitivity == "adjoint":
            return DiagnosticError(finding)
        message, fix = "The adjoint equation could not be solved backward.", "Use sensitivity=checkpoint."
        return DiagnosticError(
            Diagnostic(Code.SOLVER_FAILED, message, fix, t=finding.t, trajectory=finding.trajectory)
        )
