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
from node_cli.engines.eager.caller import Caller
from node_cli.engines.eager.forward import linearise
from node_cli.engines.eager.motion import Motion
from node_cli.engines.eager.moves import Reading
from node_cli.engines.eager.reverse import Gradient, weighted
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

    def objections(self, problem: Problem, method: Method, local: Tensor) -> list[Diagnostic]:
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

    def bind(self, problem: Problem, method: Method, local: Tensor) -> TorchdiffeqSolver:
        return TorchdiffeqSolver(problem, method, self.land_on_samples)


@dataclass(frozen=True)
class TorchdiffeqSolver(AutogradSolver):
    land_on_samples: bool = False  # With dopri5 too: the other methods always do.

    def solve(self, weights: Tensor, local: Tensor, log_events: bool = False) -> Solution:
        with torch.no_grad():
            return self._solve(self._caller(weights, local))[0]

    def jacobian(self, weights: Tensor, local: Tensor) -> Solution:
        with torch.no_grad():
            return self._solve(self._caller(weights, local), tangents=True)[0]

    def _reverse(self, weights: Tensor, local: Tensor, cotangent: Tensor | None) -> Solution:
        caller = self._caller(weights, local)
        with torch.enable_grad():
            solution, groups = self._solve(caller)
            if not solution.failed:
                gradient = Gradient(caller)
                try:
                    with named_failures():
                        gradient.add(weighted(solution.outputs, cotangent))
                except GaveUp as failure:  # The backward solve ran away.
                    raise DiagnosticError(_runaway(groups)) from failure
                solution.by_weights, solution.by_local = gradient.result()
        solution.outputs = solution.outputs.detach()
        if self.method.sensitivity == "adjoint" and not solution.failed:
            solution.findings = [finding for group in groups for finding in group.drift()][:1]
        return solution

    def _caller(self, weights: Tensor, local: Tensor) -> Caller:
        self.problem.system.weights.load(weights)
        return Caller(self.problem, local)

    def _groups(self, caller: Caller, tangents: bool) -> Iterator[Group]:
        for members in _sharing_a_grid(caller.schedule):
            group = Group(caller, self.method, members, tangents, self.land_on_samples)
            if len(members) == 1 or not group.gave_up:
                yield group
            else:  # They share a step size, so one failure has stopped them all.
                for alone in members[:, None]:
                    yield Group(caller, self.method, alone, tangents, self.land_on_samples)

    def _solve(self, caller: Caller, tangents: bool = False) -> tuple[Solution, list[Group]]:
        schedule, groups = caller.schedule, list(self._groups(caller, tangents))
        states = torch.cat([group.samples() for group in groups])
        order = np.concatenate([group.members for group in groups])
        counts, end = np.zeros((len(schedule), 3), np.int64), schedule.end.copy()
        for group in groups:
            counts[group.members] = group.counts
            end[group.members] = np.where(
                group.counts[:, 0] < 0, group.start + group.reached, end[group.members]
            )
        positions = ranges(schedule.samples_before[schedule.offsets[order]], schedule.sample_counts[order])
        states, marks = caller.take(states, np.argsort(positions)), np.flatnonzero(schedule.kind == SAMPLE)
        reading = Reading(schedule.sample_owner, schedule.row[marks], schedule.time[marks], marks)
        return self._read(caller, reading, states, Solution(states, counts, end), tangents), groups

    def _read(
        self, caller: Caller, reading: Reading, states: Tensor, solution: Solution, tangents: bool
    ) -> Solution:
        def read(own: Caller, y: Tensor) -> Tensor:
            return Motion(own, self.method).read(replace(reading, members=np.arange(len(reading))), y)

        solution.outputs = Motion(caller, self.method).read(reading, states[..., 0])
        if tangents:
            by_state, direct = linearise(caller, reading.members, states[..., 0], read)
            whole = torch.baddbmm(direct, by_state, states[..., 1:])
            solution.by_weights, solution.by_local = whole.tensor_split([caller.system.weights.size], 2)
        return solution


def _runaway(groups: list[Group]) -> Diagnostic:
    """The backward pass meets the groups from the last to the first, and ends in the one that fails."""
    group = next((group for group in groups if group.tried_back), groups[0])
    return replace(group.finding(0, np.inf, group.now), severity="error")


def _sharing_a_grid(schedule: Schedule) -> list[Ints]:
    groups: dict[bytes, list[int]] = defaultdict(list)
    for member in range(len(schedule)):
        marks = slice(*schedule.offsets[member : member + 2])
        groups[
            (schedule.time[marks] - schedule.start[member]).tobytes() + schedule.kind[marks].tobytes()
        ].append(member)
    return [np.array(members) for members in groups.values()]
