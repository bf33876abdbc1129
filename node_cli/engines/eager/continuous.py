"""Continuous adjoints. Between events they solve the adjoint equation backward, with their own steps.

`interpolating` reads the state from the forward solution's interpolant. `adjoint` solves it backward
too, from a checkpoint every few steps, and measures how far it has drifted when it reaches the next.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from node_cli.diagnostic import Diagnostic
from node_cli.engines.drift import drift_finding, drift_limit
from node_cli.engines.eager.adjoint_equation import BackwardFlow, Span
from node_cli.engines.eager.entries import NONE, Move, Reading, Step
from node_cli.engines.eager.recorder import Inside, Journal
from node_cli.engines.eager.reverse import Gradient, samples_total
from node_cli.engines.eager.stepper import Stages
from node_cli.engines.eager.transitions import Lags, Motion
from node_cli.tensors import to_host

_STEPS_BETWEEN_CHECKPOINTS = 16  # At first. A long solve spaces them as the square root of its steps.


@dataclass(frozen=True, slots=True)
class _Discrete:
    move: Move
    before: Tensor
    first_sample: int


class Tape(Journal):
    def __init__(self, motion: Motion) -> None:
        super().__init__()
        self.motion, self.evaluator = motion, motion.evaluator
        self.interpolating = motion.method.sensitivity == "interpolating"
        self.entries: list[_Discrete | Span] = []
        self.sample_count = self.step_count = 0

    def keep(self, reading: Reading, states: Tensor) -> None:
        super().keep(reading, states)
        self.sample_count += len(reading)

    def move(self, move: Move, before: Tensor) -> None:
        self.entries.append(_Discrete(move, before, self.sample_count))
        super().move(move, before)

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

    def vjp(self, final: Tensor, cotangent: Tensor | None) -> tuple[Tensor, Tensor, list[Diagnostic]]:
        gradient, evaluator = Gradient(self.evaluator), self.evaluator
        with torch.enable_grad():
            states = torch.cat(self.states).requires_grad_()
            (jumps,) = gradient.add(samples_total(self.motion, self, cotangent, states), states)
        flow, adjoint = BackwardFlow(self.motion, gradient, evaluator.y_of(jumps)), torch.zeros_like(final)
        findings: list[Diagnostic] = []
        while self.entries:
            entry = self.entries.pop()
            if isinstance(entry, _Discrete) and isinstance(entry.move, Reading):
                own = jumps[entry.first_sample : entry.first_sample + len(entry.move)]
                adjoint = adjoint.index_add(0, evaluator.tensor(entry.move.indices), own)
                continue
            indices = (entry.step if isinstance(entry, Span) else entry.move).indices
            after = evaluator.take(adjoint, indices)
            if isinstance(entry, Span):
                before = self.through_span(entry, after, flow, findings)
            else:
                before = self.through_move(entry, after, gradient)
            adjoint = evaluator.put(adjoint, indices, before)
        gradient.add_start(adjoint)
        return *gradient.result(), findings

    def through_move(self, entry: _Discrete, adjoint: Tensor, gradient: Gradient) -> Tensor:
        with torch.enable_grad():
            before = entry.before.detach().requires_grad_()
            return gradient.add((self.motion.apply(entry.move, before) * adjoint).sum(), before)[0]

    def through_span(
        self, span: Span, adjoint: Tensor, flow: BackwardFlow, findings: list[Diagnostic]
    ) -> Tensor:
        step, evaluator = span.step, self.evaluator
        by_clock = torch.zeros_like(adjoint[:, evaluator.states :])
        if evaluator.timed and (step.live.any() or (step.root != NONE).any() or (step.target != NONE).any()):
            adjoint, by_clock = self.through_end(span, adjoint, flow.gradient)
        adjoint, y = flow.solve(span, evaluator.y_of(adjoint))
        if y is not None and not findings:
            findings += self.drift(span, y)
        if step.live.any():  # A later start leaves less time to flow.
            slope = evaluator.field(
                evaluator.frame(step.indices, step.row), step.t, evaluator.y_of(span.before)
            )
            by_start = torch.where(evaluator.tensor(step.live != 0), -(adjoint * slope).sum(1), 0)
            by_clock = by_clock + torch.stack([by_start, torch.zeros_like(by_start)], 1)
        return torch.cat([adjoint, by_clock], 1)

    def through_end(self, span: Span, adjoint: Tensor, gradient: Gradient) -> list[Tensor]:
        """From the state at a moving end to the state at that fixed time, and to the clock at the start."""
        step, evaluator, motion = span.step, self.evaluator, self.motion
        y = evaluator.y_of(span.after).detach().requires_grad_()
        before = span.before.detach().requires_grad_()
        slope = evaluator.field(evaluator.frame(step.indices, step.row), step.end, y).detach()
        with torch.enable_grad():
            lags = motion.lags(step, before) or Lags(*y.new_zeros((2, len(y))))
            lag = motion.end_lag(step, lags)
            after = motion.with_clock(
                step, before, *motion.follow_root(step, y + slope * lag[:, None], slope, lag), lags
            )
            by_y, by_before = gradient.add((after * adjoint).sum(), y, before)
        return [by_y, by_before[:, evaluator.states :]]

    def drift(self, span: Span, found: Tensor) -> list[Diagnostic]:
        method, y = self.motion.method, self.evaluator.y_of(span.before)
        size = torch.maximum(y.abs().amax(1), self.evaluator.y_of(span.after).abs().amax(1))
        distance, size = to_host(torch.stack([(found - y).abs().amax(1), size]))
        drifted = np.flatnonzero(~(distance <= drift_limit(method, size)))
        schedule, step = self.evaluator.schedule, span.step
        return [
            drift_finding(
                distance[row],
                step.t[row] + schedule.origin[step.indices[row]],
                schedule.names[step.indices[row]],
            )
            for row in drifted[:1]
        ]


def _continues(span: Span, step: Step) -> bool:
    last = span.step
    plain = not (last.live.any() or (last.root != NONE).any() or (last.target != NONE).any())
    same = np.array_equal(last.indices, step.indices) and np.array_equal(last.row, step.row)
    return plain and same
