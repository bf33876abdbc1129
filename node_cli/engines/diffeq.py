"""The torchdiffeq engine: a thin wrapper, for smooth problems, with that library's traps closed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, suggest
from node_cli.engines.autograd_solver import AutogradSolver
from node_cli.engines.diffeq_group import GaveUp, Group, named_failures
from node_cli.engines.eager.entries import Reading
from node_cli.engines.eager.forward import linearise
from node_cli.engines.eager.reverse import Gradient, weighted
from node_cli.engines.eager.transitions import Motion
from node_cli.engines.evaluator import Evaluator
from node_cli.ode.method import Method
from node_cli.ode.problem import SAMPLE, Ints, Problem, Schedule, ranges
from node_cli.ode.solution import Solution

_ADAPTIVE = ("dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun")
_FIXED = ("rk4", "heun", "heun2", "heun3", "midpoint", "euler", "explicit_adams", "implicit_adams")
METHODS = _ADAPTIVE + _FIXED
_SENSITIVITIES = ("backprop", "adjoint", "forward")


class TorchdiffeqEngine:
    name = "torchdiffeq"

    def __init__(self, land_on_samples: bool = False) -> None:
        self.land_on_samples = land_on_samples

    def refusals(self, problem: Problem, method: Method, args: Tensor) -> list[Diagnostic]:
        reasons = [
            (method.name not in METHODS, f"solver '{method.name}'", suggest(method.name, METHODS)),
            (method.sensitivity not in _SENSITIVITIES, f"sensitivity={method.sensitivity}", ""),
            (bool(problem.system.events), "events", ""),
            (problem.system.has_inputs, "inputs from data columns", ""),
        ]
        return [
            Diagnostic(Code.BAD_CONFIG, f"it has no {what}", f"Use engine=auto. {hint}".strip(), key="engine")
            for applies, what, hint in reasons
            if applies
        ]

    def bind(self, problem: Problem, method: Method, args: Tensor) -> TorchdiffeqSolver:
        return TorchdiffeqSolver(problem, method, self.land_on_samples)


@dataclass(frozen=True)
class TorchdiffeqSolver(AutogradSolver):
    land_on_samples: bool = False  # With dopri5 too: the other methods always do.

    def solve(self, weights: Tensor, args: Tensor, log_events: bool = False) -> Solution:
        with torch.no_grad():
            return self._solve(self._caller(weights, args))[0]

    def jacobian(self, weights: Tensor, args: Tensor) -> Solution:
        with torch.no_grad():
            return self._solve(self._caller(weights, args), tangents=True)[0]

    def _reverse(self, weights: Tensor, args: Tensor, cotangent: Tensor | None) -> Solution:
        evaluator = self._caller(weights, args)
        with torch.enable_grad():
            solution, groups = self._solve(evaluator)
            if not solution.failed:
                gradient = Gradient(evaluator)
                try:
                    with named_failures():
                        gradient.add(weighted(solution.outputs, cotangent))
                except GaveUp as failure:  # The backward solve ran away.
                    raise DiagnosticError(_runaway(groups)) from failure
                solution.grad_weights, solution.grad_parameters = gradient.result()
        solution.outputs = solution.outputs.detach()
        if self.method.sensitivity == "adjoint" and not solution.failed:
            solution.findings = [finding for group in groups for finding in group.drift()][:1]
        return solution

    def _caller(self, weights: Tensor, args: Tensor) -> Evaluator:
        self.problem.system.weights.load(weights)
        return Evaluator(self.problem, args)

    def _groups(self, evaluator: Evaluator, tangents: bool) -> Iterator[Group]:
        for indices in _sharing_a_grid(evaluator.schedule):
            group = Group(evaluator, self.method, indices, tangents, self.land_on_samples)
            if len(indices) == 1 or not group.gave_up:
                yield group
            else:  # They share a step size, so one failure has stopped them all.
                for alone in indices[:, None]:
                    yield Group(evaluator, self.method, alone, tangents, self.land_on_samples)

    def _solve(self, evaluator: Evaluator, tangents: bool = False) -> tuple[Solution, list[Group]]:
        schedule, groups = evaluator.schedule, list(self._groups(evaluator, tangents))
        states = torch.cat([group.samples() for group in groups])
        order = np.concatenate([group.indices for group in groups])
        counts, end = np.zeros((len(schedule), 3), np.int64), schedule.end.copy()
        for group in groups:
            counts[group.indices] = group.counts
            end[group.indices] = np.where(
                group.counts[:, 0] < 0, group.start + group.reached, end[group.indices]
            )
        positions = ranges(schedule.samples_before[schedule.offsets[order]], schedule.sample_counts[order])
        states, marks = evaluator.take(states, np.argsort(positions)), np.flatnonzero(schedule.kind == SAMPLE)
        reading = Reading(schedule.sample_owner, schedule.row[marks], schedule.time[marks], marks)
        return self._read(evaluator, reading, states, Solution(states, counts, end), tangents), groups

    def _read(
        self, evaluator: Evaluator, reading: Reading, states: Tensor, solution: Solution, tangents: bool
    ) -> Solution:
        def read(own: Evaluator, y: Tensor) -> Tensor:
            return Motion(own, self.method).read(replace(reading, indices=np.arange(len(reading))), y)

        solution.outputs = Motion(evaluator, self.method).read(reading, states[..., 0])
        if tangents:
            by_state, direct = linearise(evaluator, reading.indices, states[..., 0], read)
            whole = torch.baddbmm(direct, by_state, states[..., 1:])
            solution.grad_weights, solution.grad_parameters = whole.tensor_split(
                [evaluator.system.weights.size], 2
            )
        return solution


def _runaway(groups: list[Group]) -> Diagnostic:
    """The backward pass meets the groups from the last to the first, and ends in the one that fails."""
    group = next((group for group in groups if group.tried_back), groups[0])
    return replace(group.finding(0, np.inf, group.now), severity="error")


def _sharing_a_grid(schedule: Schedule) -> list[Ints]:
    groups: dict[bytes, list[int]] = defaultdict(list)
    for index in range(len(schedule)):
        marks = slice(*schedule.offsets[index : index + 2])
        groups[
            (schedule.time[marks] - schedule.start[index]).tobytes() + schedule.kind[marks].tobytes()
        ].append(index)
    return [np.array(indices) for indices in groups.values()]
