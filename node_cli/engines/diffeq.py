"""The torchdiffeq engine: a wrapper for problems with no events or inputs."""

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
from node_cli.engines.eager.entries import Samples
from node_cli.engines.eager.forward import linearise
from node_cli.engines.eager.reverse import AutogradTape
from node_cli.engines.eager.stepper import Stepper
from node_cli.engines.evaluator import Evaluator
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.problem import SAMPLE, Ints, Problem, Schedule, ranges
from node_cli.ode.solution import Gradient, Solution, Tape
from node_cli.ode.solver import Capabilities, Engine

_ADAPTIVE = ("dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun")
_FIXED = ("rk4", "heun", "heun2", "heun3", "midpoint", "euler", "explicit_adams", "implicit_adams")
METHODS = _ADAPTIVE + _FIXED


class TorchdiffeqEngine(Engine):
    name = "torchdiffeq"
    capabilities = Capabilities(
        (Sensitivity.BACKPROP, Sensitivity.ADJOINT, Sensitivity.FORWARD),
        implicit=False,
        classical_rk4=False,
        events=False,
    )

    def __init__(self, land_on_samples: bool = False) -> None:
        self.land_on_samples = land_on_samples

    def refusals(self, problem: Problem, method: Method) -> list[Diagnostic]:
        reasons = [
            (method.base not in METHODS, f"solver '{method.name}'", suggest(method.name, METHODS)),
            (
                method.sensitivity not in self.capabilities.sensitivities,
                f"sensitivity={method.sensitivity}",
                "",
            ),
            (bool(problem.system.events), "events", ""),
            (problem.system.has_inputs, "inputs from data columns", ""),
        ]
        return [
            Diagnostic(Code.BAD_CONFIG, f"it has no {what}", f"Use engine=auto. {hint}".strip(), key="engine")
            for applies, what, hint in reasons
            if applies
        ]

    def bind(self, problem: Problem, method: Method) -> TorchdiffeqSolver:
        return TorchdiffeqSolver(problem, method, self.land_on_samples)


@dataclass(frozen=True)
class TorchdiffeqSolver(AutogradSolver):
    land_on_samples: bool = False  # With dopri5 too: the other methods always do.

    def _solve(self, evaluator: Evaluator, log_events: bool) -> Solution:
        return self._integrate(evaluator)[0]

    def _jacobian(self, evaluator: Evaluator) -> tuple[Solution, Tensor]:
        solution, states, _ = self._integrate(evaluator, tangents=True)
        samples = _samples(evaluator.schedule)
        apart = replace(samples, indices=np.arange(len(samples)))
        by_state, direct = linearise(
            evaluator,
            samples.indices,
            states[..., 0],
            lambda rows, y: Stepper(rows, self.method).read(apart, y),
        )
        return solution, torch.baddbmm(direct, by_state, states[..., 1:])

    def _record(self, evaluator: Evaluator) -> tuple[Solution, Tape]:
        with torch.enable_grad():
            solution, _, groups = self._integrate(evaluator)
        return solution, _TorchdiffeqTape(AutogradTape(evaluator, solution.outputs), groups, self.method)

    def _groups(self, evaluator: Evaluator, tangents: bool) -> Iterator[Group]:
        for indices in _sharing_a_grid(evaluator.schedule):
            group = Group(evaluator, self.method, indices, tangents, self.land_on_samples)
            if len(indices) == 1 or not group.gave_up:
                yield group
            else:  # They share a step size, so one failure has stopped them all.
                for alone in indices[:, None]:
                    yield Group(evaluator, self.method, alone, tangents, self.land_on_samples)

    def _integrate(
        self, evaluator: Evaluator, tangents: bool = False
    ) -> tuple[Solution, Tensor, list[Group]]:
        """Also gives the states at the samples: (samples, states, 1 + tangents)."""
        schedule, groups = evaluator.schedule, list(self._groups(evaluator, tangents))
        order = np.concatenate([group.indices for group in groups])
        counts, end = np.zeros((len(schedule), 3), np.int64), schedule.end.copy()
        for group in groups:
            counts[group.indices] = group.counts
            end[group.indices] = np.where(
                group.counts[:, 0] < 0, group.start + group.reached, end[group.indices]
            )
        positions = ranges(schedule.samples_before[schedule.offsets[order]], schedule.sample_counts[order])
        states = evaluator.take(torch.cat([group.samples() for group in groups]), np.argsort(positions))
        outputs = Stepper(evaluator, self.method).read(_samples(schedule), states[..., 0])
        return Solution(outputs, counts, end), states, groups


@dataclass(frozen=True)
class _TorchdiffeqTape:
    graph: AutogradTape
    groups: list[Group]
    method: Method

    def vjp(self, cotangent: Tensor | None = None) -> Gradient:
        for group in self.groups:
            group.tried_back = 0
        try:
            with named_failures():
                gradient = self.graph.vjp(cotangent)
        except GaveUp as failure:  # The backward solve diverged.
            raise DiagnosticError(_runaway(self.groups)) from failure
        if self.method.sensitivity != Sensitivity.ADJOINT:
            return gradient
        return gradient._replace(findings=[each for group in self.groups for each in group.drift()][:1])


def _samples(schedule: Schedule) -> Samples:
    points = np.flatnonzero(schedule.kind == SAMPLE)
    return Samples(schedule.sample_owner, schedule.row[points], schedule.time[points], points)


def _runaway(groups: list[Group]) -> Diagnostic:
    """The backward pass meets the groups from the last to the first, and ends in the one that fails."""
    group = next((group for group in groups if group.tried_back), groups[0])
    return replace(group.finding(0, np.inf, group.now), severity="error")


def _sharing_a_grid(schedule: Schedule) -> list[Ints]:
    groups: dict[bytes, list[int]] = defaultdict(list)
    for index in range(len(schedule)):
        points = slice(*schedule.offsets[index : index + 2])
        groups[
            (schedule.time[points] - schedule.start[index]).tobytes() + schedule.kind[points].tobytes()
        ].append(index)
    return [np.array(indices) for indices in groups.values()]
