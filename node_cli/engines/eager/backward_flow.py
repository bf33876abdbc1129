"""Solves the adjoint equation backward over one stretch that has no events."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.drift import drift_finding
from node_cli.engines.eager.caller import to_host
from node_cli.engines.eager.control import Adaptive
from node_cli.engines.eager.motion import Motion
from node_cli.engines.eager.moves import Step
from node_cli.engines.eager.reverse import Gradient
from node_cli.engines.eager.stages import Stages, take_stages
from node_cli.engines.per_row import gradients, state_jacobian
from node_cli.ode.problem import Floats, Ints
from node_cli.ode.rules import SLIVER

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
        self.motion, self.caller, self.gradient, self.jumps = motion, motion.caller, gradient, jumps
        self.states = motion.caller.states
        self.control = Adaptive(motion.method, len(self.caller.schedule)) if motion.method.adaptive else None

    def solve(self, span: Span, adjoint: Tensor) -> tuple[Tensor, Tensor | None]:
        """The adjoint at the span's start, and the state there if it was solved backward too."""
        caller, step, jumps = self.caller, span.step, _Jumps(span)
        value = adjoint if span.slopes is not None else torch.cat([adjoint, caller.y_of(span.after)], 1)
        t, typical, tries = step.end.copy(), (step.end - step.t) / span.steps, 0
        while len(rows := np.flatnonzero(t > step.t)):
            interrupt.poll()
            if (tries := tries + 1) > _TRIES_A_FORWARD_STEP * span.steps + 2 * len(self.jumps):
                raise self.failure(step, rows[0], t)
            stop = jumps.next_time()[rows]
            h = self.length(step.members[rows], typical[rows], t[rows] - stop)
            goal = np.where(h == t[rows] - stop, stop, t[rows] - h)
            accepted, values = self.attempt(span, rows, t[rows], goal, caller.take(value, rows))
            t[rows[accepted]] = goal[accepted]
            value = caller.put(value, rows[accepted], values) if len(accepted) else value
            if len((met := jumps.reached(t))[0]):
                jump = torch.nn.functional.pad(
                    caller.take(self.jumps, met[1]), (0, value.shape[1] - self.states)
                )
                value = value.index_add(0, caller.tensor(met[0]), jump)
        return value[:, : self.states], value[:, self.states :] if span.slopes is None else None

    def length(self, members: Ints, typical: Floats, room: Floats) -> Floats:
        if self.control is None:
            return np.where(typical * (1 + 1e3 * SLIVER) >= room, room, typical)
        self.control.h[members] = np.where(
            np.isnan(self.control.h[members]), typical, self.control.h[members]
        )
        return self.control.length(members, room)

    def attempt(self, span: Span, rows: Ints, t: Floats, goal: Floats, value: Tensor) -> tuple[Ints, Tensor]:
        back = replace(span.step.select(rows), t=t, goal=goal)
        frame = self.caller.frame(back.members, back.row)

        def rate(fraction: float, value: Tensor) -> Tensor:
            y = self.state(span, rows, back.time_at(fraction), value).detach().requires_grad_()
            with torch.enable_grad():
                slope = self.caller.field(frame, back.time_at(fraction), y)
                change = -gradients((slope * value[:, : self.states]).sum(), [y])[0]
            return change if span.slopes is not None else torch.cat([change, slope.detach()], 1)

        def jacobian(fraction: float, value: Tensor) -> Tensor:
            now = back.time_at(fraction)
            return -state_jacobian(
                lambda y: self.caller.field(frame, now, y), self.state(span, rows, now, value)
            ).mT

        tableau = self.motion.tableau
        newton = (
            replace(self.motion.newton(self.scale(value)), jacobian=jacobian) if tableau.implicit else None
        )
        stages = take_stages(tableau, rate, value, self.motion.length(goal - t), None, newton)
        accepted = np.arange(len(rows))
        if self.control is not None:
            error = to_host(stages.error(torch.maximum(self.scale(value), self.scale(stages.end))))
            accepted = np.flatnonzero(self.control.judge(back.members, t - goal, error))
        if len(accepted):
            self.integrate_gradient(span, rows[accepted], back.select(accepted), stages, accepted)
        return accepted, self.caller.take(stages.end, accepted)

    def scale(self, value: Tensor) -> Tensor:
        """The adjoint has no natural unit, so its absolute tolerance follows its largest component."""
        adjoint, rtol = value[:, : self.states].abs(), max(self.motion.method.rtol, 1e-13)
        scale = rtol * (adjoint + 0.01 * adjoint.amax(1, keepdim=True)) + torch.finfo(value.dtype).tiny ** 0.5
        return torch.cat([scale, self.motion.scale(value[:, self.states :])], 1)

    def state(self, span: Span, rows: Ints, t: Floats, value: Tensor) -> Tensor:
        if span.slopes is None:
            return value[:, self.states :]
        caller, start, h = self.caller, span.step.t[rows], (span.step.goal - span.step.t)[rows]
        weights = caller.tensor(h[:, None] * self.motion.tableau.weights_at((t - start) / h))
        return caller.y_of(caller.take(span.before, rows)) + (
            caller.take(span.slopes, rows) * weights[..., None]
        ).sum(1)

    def integrate_gradient(self, span: Span, rows: Ints, back: Step, stages: Stages, accepted: Ints) -> None:
        """The method's own quadrature of adjoint · d field / d parameters, with all stages as one batch."""
        caller, tableau = self.caller, stages.tableau
        used = np.flatnonzero(tableau.b)
        values = torch.cat([caller.take(stages.states[stage], accepted) for stage in used])
        t = np.concatenate([back.time_at(float(tableau.c[stage])) for stage in used])
        weights = caller.tensor(np.outer(tableau.b[used], back.t - back.goal).reshape(-1, 1))
        y = self.state(span, np.tile(rows, len(used)), t, values)
        with torch.enable_grad():
            slopes = caller.field(
                caller.frame(np.tile(back.members, len(used)), np.tile(back.row, len(used))), t, y
            )
            self.gradient.add((slopes * (weights * values[:, : self.states])).sum())

    def failure(self, step: Step, row: int, t: Floats) -> DiagnosticError:
        schedule, member = self.caller.schedule, step.members[row]
        finding = drift_finding(np.inf, t[row] + schedule.origin[member], schedule.names[member], "error")
        if self.motion.method.sensitivity == "adjoint":
            return DiagnosticError(finding)
        message, fix = "The adjoint equation could not be solved backward.", "Use sensitivity=checkpoint."
        return DiagnosticError(
            Diagnostic(Code.SOLVER_FAILED, message, fix, t=finding.t, trajectory=finding.trajectory)
        )
