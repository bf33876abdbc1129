"""Continuous adjoints. Between events they solve the adjoint equation backward, with their own steps.

`interpolating` reads the state from the forward solution's dense output. `adjoint` solves it backward
too, from a checkpoint every few steps, and measures how far it has drifted when it reaches the next.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from node_cli.diagnostic import Diagnostic
from node_cli.engines.drift import drift_finding, drifted
from node_cli.engines.eager.adjoint_equation import AdjointEquation, Span
from node_cli.engines.eager.entries import Samples, Step, TapeEntry
from node_cli.engines.eager.recorder import Inside, Recorder
from node_cli.engines.eager.reverse import GradientSum, samples_total
from node_cli.engines.eager.runge_kutta import Stages
from node_cli.engines.eager.stepper import Stepper, TimeTangents
from node_cli.ode.solution import Gradient
from node_cli.tensors import to_host

_STEPS_BETWEEN_CHECKPOINTS = 16  # At first. A long solve spaces them as the square root of its steps.


@dataclass(frozen=True, slots=True)
class _Discrete:
    entry: TapeEntry
    before: Tensor
    first_sample: int


class ContinuousTape(Recorder):
    def __init__(self, stepper: Stepper, interpolating: bool) -> None:
        super().__init__()
        self.stepper, self.evaluator, self.interpolating = stepper, stepper.evaluator, interpolating
        self.entries: list[_Discrete | Span] = []
        self.sample_count = self.step_count = 0

    def keep(self, samples: Samples, states: Tensor) -> None:
        super().keep(samples, states)
        self.sample_count += len(samples)

    def entry(self, entry: TapeEntry, before: Tensor) -> None:
        self.entries.append(_Discrete(entry, before, self.sample_count))
        super().entry(entry, before)

    def step(self, step: Step, before: Tensor, after: Tensor, stages: Stages, inside: Inside | None) -> None:
        samples = [] if inside is None else [(inside[0], inside[1].t, self.sample_count)]
        super().step(step, before, after, stages, inside)
        last = self.entries[-1] if self.entries else None
        self.step_count += 1
        spacing = max(_STEPS_BETWEEN_CHECKPOINTS, math.isqrt(self.step_count) // 2)
        if (
            not self.interpolating
            and isinstance(last, Span)
            and last.steps < spacing
            and _continues(last, step)
        ):
            joined = replace(step, t=last.step.t)
            self.entries[-1] = Span(joined, last.before, after, None, last.samples + samples, last.steps + 1)
        else:
            slopes = torch.stack(stages.slopes, 1) if self.interpolating else None
            self.entries.append(Span(step, before, after, slopes, samples))

    def vjp(self, cotangent: Tensor | None = None) -> Gradient:
        gradient, evaluator = GradientSum(self.evaluator), self.evaluator
        with torch.enable_grad():
            states = torch.cat(self.states).requires_grad_()
            (jumps,) = gradient.add(samples_total(self.stepper, self, cotangent, states), states)
        equation = AdjointEquation(self.stepper, gradient, evaluator.y_of(jumps))
        adjoint = jumps.new_zeros((len(evaluator.schedule), jumps.shape[1]))
        findings: list[Diagnostic] = []
        for each in reversed(self.entries):
            if isinstance(each, _Discrete) and isinstance(each.entry, Samples):
                jump = jumps[each.first_sample : each.first_sample + len(each.entry)]
                adjoint = adjoint.index_add(0, evaluator.tensor(each.entry.indices), jump)
                continue
            indices = (each.step if isinstance(each, Span) else each.entry).indices
            after = evaluator.take(adjoint, indices)
            if isinstance(each, Span):
                before = self.span_vjp(each, after, equation, findings)
            else:
                before = self.entry_vjp(each, after, gradient)
            adjoint = evaluator.put(adjoint, indices, before)
        gradient.add_start(adjoint)
        return gradient.result()._replace(findings=findings)

    def entry_vjp(self, discrete: _Discrete, adjoint: Tensor, gradient: GradientSum) -> Tensor:
        with torch.enable_grad():
            before = discrete.before.detach().requires_grad_()
            return gradient.add((self.stepper.apply(discrete.entry, before) * adjoint).sum(), before)[0]

    def span_vjp(
        self, span: Span, adjoint: Tensor, equation: AdjointEquation, findings: list[Diagnostic]
    ) -> Tensor:
        step, evaluator = span.step, self.evaluator
        grad_clock = torch.zeros_like(adjoint[:, evaluator.states :])
        if evaluator.moving_times and step.ends_move:
            adjoint, grad_clock = self.end_vjp(span, adjoint, equation.gradient)
        adjoint, y = equation.solve(span, evaluator.y_of(adjoint))
        if y is not None and not findings:
            findings += self.drift(span, y)
        if step.t_moves.any():  # A later start shortens the span: d loss / d t = -adjoint . f
            slope = evaluator.field(
                evaluator.context(step.indices, step.row), step.t, evaluator.y_of(span.before)
            )
            grad_start = torch.where(evaluator.tensor(step.t_moves != 0), -(adjoint * slope).sum(1), 0)
            grad_clock = grad_clock + torch.stack([grad_start, torch.zeros_like(grad_start)], 1)
        return torch.cat([adjoint, grad_clock], 1)

    def end_vjp(self, span: Span, adjoint: Tensor, gradient: GradientSum) -> list[Tensor]:
        """From the adjoint at an end that moves, to those of the state at that time and of the clock."""
        step, evaluator, stepper = span.step, self.evaluator, self.stepper
        y = evaluator.y_of(span.after).detach().requires_grad_()
        before = span.before.detach().requires_grad_()
        slope = evaluator.field(evaluator.context(step.indices, step.row), step.t_end, y).detach()
        with torch.enable_grad():
            tangents = stepper.time_tangents(step, before) or TimeTangents(*y.new_zeros((2, len(y))))
            tangent = stepper.end_tangent(step, tangents)
            after = stepper.with_clock(
                step,
                before,
                *stepper.follow_root(step, y + slope * tangent[:, None], slope, tangent),
                tangents,
            )
            grad_y, grad_before = gradient.add((after * adjoint).sum(), y, before)
        return [grad_y, grad_before[:, evaluator.states :]]

    def drift(self, span: Span, found: Tensor) -> list[Diagnostic]:
        method, y = self.stepper.method, self.evaluator.y_of(span.before)
        size = torch.maximum(y.abs(), self.evaluator.y_of(span.after).abs())
        distances, sizes = to_host(torch.stack([(found - y).abs(), size]))
        schedule, step = self.evaluator.schedule, span.step
        return [
            drift_finding(
                distance,
                step.t[row] + schedule.origin[step.indices[row]],
                schedule.names[step.indices[row]],
            )
            for row, distance in drifted(method, distances, sizes)
        ]


def _continues(span: Span, step: Step) -> bool:
    last = span.step
    same = np.array_equal(last.indices, step.indices) and np.array_equal(last.row, step.row)
    return same and not last.ends_move
