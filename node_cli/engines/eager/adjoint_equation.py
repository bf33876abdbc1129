"""Solves the adjoint equation backward over one stretch that has no events."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.drift import drift_finding
from node_cli.engines.eager.controller import Controller, error_norm
from node_cli.engines.eager.entries import Step
from node_cli.engines.eager.reverse import GradientSum
from node_cli.engines.eager.runge_kutta import Stages, take_step
from node_cli.engines.eager.stepper import Stepper
from node_cli.engines.jacobians import gradients, state_jacobian
from node_cli.ode.method import Sensitivity
from node_cli.ode.problem import Floats, Ints
from node_cli.ode.rules import SLIVER

_TRIES_A_FORWARD_STEP = 500


@dataclass(frozen=True, slots=True)
class Span:
    step: Step  # Several steps may be joined into one.
    before: Tensor
    after: Tensor
    slopes: Tensor | None  # For the dense output.
    samples: list[tuple[Ints, Floats, int]]  # Rows, times, and the number of the first.
    steps: int = 1


class _Jumps:
    """A span's samples, at each of which the adjoint jumps. They are met from the last to the first."""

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


class AdjointEquation:
    def __init__(self, stepper: Stepper, gradient: GradientSum, jumps: Tensor) -> None:
        self.stepper, self.evaluator, self.gradient, self.jumps = stepper, stepper.evaluator, gradient, jumps
        self.states = stepper.evaluator.states
        self.controller = (
            Controller(stepper.method, len(self.evaluator.schedule)) if stepper.method.adaptive else None
        )

    def solve(self, span: Span, adjoint: Tensor) -> tuple[Tensor, Tensor | None]:
        """The adjoint at the span's start, and the state there if it was solved backward too."""
        evaluator, step, jumps = self.evaluator, span.step, _Jumps(span)
        value = adjoint if span.slopes is not None else torch.cat([adjoint, evaluator.y_of(span.after)], 1)
        t, typical, tries = step.t_end.copy(), (step.t_end - step.t) / span.steps, 0
        while len(rows := np.flatnonzero(t > step.t)):
            interrupt.poll()
            if (tries := tries + 1) > _TRIES_A_FORWARD_STEP * span.steps + 2 * len(self.jumps):
                raise self.failure(step, rows[0], t)
            tstop = jumps.next_time()[rows]
            h = self.step_size(step.indices[rows], typical[rows], t[rows] - tstop)
            t_next = np.where(h == t[rows] - tstop, tstop, t[rows] - h)
            accepted, values = self.attempt_step(span, rows, t[rows], t_next, evaluator.take(value, rows))
            t[rows[accepted]] = t_next[accepted]
            value = evaluator.put(value, rows[accepted], values) if len(accepted) else value
            if len((met := jumps.reached(t))[0]):
                jump = torch.nn.functional.pad(
                    evaluator.take(self.jumps, met[1]), (0, value.shape[1] - self.states)
                )
                value = value.index_add(0, evaluator.tensor(met[0]), jump)
        return value[:, : self.states], value[:, self.states :] if span.slopes is None else None

    def step_size(self, indices: Ints, typical: Floats, to_tstop: Floats) -> Floats:
        if self.controller is None:
            return np.where(typical * (1 + 1e3 * SLIVER) >= to_tstop, to_tstop, typical)
        self.controller.h[indices] = np.where(
            np.isnan(self.controller.h[indices]), typical, self.controller.h[indices]
        )
        return self.controller.step_size(indices, to_tstop)

    def attempt_step(
        self, span: Span, rows: Ints, t: Floats, t_next: Floats, value: Tensor
    ) -> tuple[Ints, Tensor]:
        back = replace(span.step.select(rows), t=t, t_next=t_next)
        context = self.evaluator.context(back.indices, back.row)

        def rate(theta: float, value: Tensor) -> Tensor:
            y = self.state(span, rows, back.time_at(theta), value).detach().requires_grad_()
            with torch.enable_grad():
                slope = self.evaluator.field(context, back.time_at(theta), y)
                change = -gradients((slope * value[:, : self.states]).sum(), [y])[0]
            return change if span.slopes is not None else torch.cat([change, slope.detach()], 1)

        def jacobian(theta: float, value: Tensor) -> Tensor:
            now = back.time_at(theta)
            return -state_jacobian(
                lambda y: self.evaluator.field(context, now, y), self.state(span, rows, now, value)
            ).mT

        tableau, units = self.stepper.tableau_of(span.step), self.units(span, rows)
        newton = (
            replace(self.stepper.newton(self.tolerance_at(value, units)), jacobian=jacobian)
            if tableau.implicit
            else None
        )
        stages = take_step(tableau, rate, value, self.stepper.step_size(t_next - t), None, newton)
        accepted = np.arange(len(rows))
        if self.controller is not None:
            tolerance = torch.maximum(
                self.tolerance_at(value, units), self.tolerance_at(stages.y_next, units)
            )
            estimates = [self.controlled(each) for each in stages.error_estimates()]
            error = error_norm(estimates, tolerance, stages.y_next, stages.converged)
            accepted = np.flatnonzero(
                self.controller.accept_step(back.indices, tableau.error_order, t - t_next, error)
            )
        if len(accepted):
            self.integrate_gradient(span, rows[accepted], back.select(accepted), stages, accepted)
        return accepted, self.evaluator.take(stages.y_next, accepted)

    def units(self, span: Span, rows: Ints) -> Tensor:
        """Numbers in proportion to the sizes of the states."""
        return self.stepper.tolerance.at(*(self.evaluator.take(y, rows) for y in (span.before, span.after)))

    def controlled(self, value: Tensor) -> Tensor:
        """The adjoints of the states whose error is controlled, then any states."""
        count = len(self.stepper.tolerance.atol)
        return value if count == self.states else torch.cat([value[:, :count], value[:, self.states :]], 1)

    def tolerance_at(self, value: Tensor, units: Tensor) -> Tensor:
        """An adjoint times its state has the loss's unit, so its atol follows the largest such product."""
        adjoint, rtol = value[:, : units.shape[1]].abs(), max(self.stepper.method.rtol, 1e-13)
        floor = 0.01 * (adjoint * units).amax(1, keepdim=True) / units
        scale, y = rtol * (adjoint + floor) + torch.finfo(value.dtype).tiny ** 0.75, value[:, self.states :]
        return torch.cat([scale, self.stepper.tolerance.at(y)], 1) if y.shape[1] else scale

    def state(self, span: Span, rows: Ints, t: Floats, value: Tensor) -> Tensor:
        if span.slopes is None:
            return value[:, self.states :]
        evaluator, start, h = self.evaluator, span.step.t[rows], (span.step.t_next - span.step.t)[rows]
        weights = evaluator.tensor(
            h[:, None] * self.stepper.tableau_of(span.step).weights_at((t - start) / h)
        )
        return evaluator.y_of(evaluator.take(span.before, rows)) + (
            evaluator.take(span.slopes, rows) * weights[..., None]
        ).sum(1)

    def integrate_gradient(self, span: Span, rows: Ints, back: Step, stages: Stages, accepted: Ints) -> None:
        """The method's own quadrature of adjoint · d field / d parameters, with all stages as one batch."""
        evaluator, tableau = self.evaluator, stages.tableau
        used = np.flatnonzero(tableau.b)
        values = torch.cat([evaluator.take(stages.states[stage], accepted) for stage in used])
        t = np.concatenate([back.time_at(float(tableau.c[stage])) for stage in used])
        weights = evaluator.tensor(np.outer(tableau.b[used], back.t - back.t_next).reshape(-1, 1))
        y = self.state(span, np.tile(rows, len(used)), t, values)
        with torch.enable_grad():
            slopes = evaluator.field(
                evaluator.context(np.tile(back.indices, len(used)), np.tile(back.row, len(used))), t, y
            )
            self.gradient.add((slopes * (weights * values[:, : self.states])).sum())

    def failure(self, step: Step, row: int, t: Floats) -> DiagnosticError:
        schedule, index = self.evaluator.schedule, step.indices[row]
        finding = drift_finding(np.inf, t[row] + schedule.origin[index], schedule.names[index], "error")
        if self.stepper.method.sensitivity == Sensitivity.ADJOINT:
            return DiagnosticError(finding)
        message, fix = "The adjoint equation could not be solved backward.", "Use sensitivity=checkpoint."
        return DiagnosticError(
            Diagnostic(Code.SOLVER_FAILED, message, fix, t=finding.t, trajectory=finding.trajectory)
        )
