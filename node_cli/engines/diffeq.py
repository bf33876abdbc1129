"""The torchdiffeq engine: a thin wrapper, for smooth problems, with that library's traps closed."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.diagnostic import Code, Diagnostic, suggest
from node_cli.engines.drift import drift_finding, drift_limit
from node_cli.engines.eager.caller import Caller, to_host
from node_cli.engines.eager.forward import linearise
from node_cli.engines.eager.motion import Motion
from node_cli.engines.eager.moves import Reading
from node_cli.engines.eager.reverse import Gradient, weighted
from node_cli.ode.method import Method
from node_cli.ode.problem import SAMPLE, Floats, Ints, Problem, Schedule, ranges
from node_cli.ode.rules import SLIVER
from node_cli.ode.solution import Solution, Status, contracted

METHODS = (
    "dopri5",
    "dopri8",
    "bosh3",
    "fehlberg2",
    "adaptive_heun",
    "rk4",
    "heun",
    "heun2",
    "heun3",
    "midpoint",
    "euler",
    "explicit_adams",
    "implicit_adams",
)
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
class TorchdiffeqSolver:
    problem: Problem
    method: Method
    land_on_samples: bool = False  # Its interpolants are of lower order than its best methods.

    def solve(self, weights: Tensor, local: Tensor, log_events: bool = False) -> Solution:
        with torch.no_grad():
            return self._solve(self._caller(weights, local))[0]

    def jacobian(self, weights: Tensor, local: Tensor) -> Solution:
        with torch.no_grad():
            return self._solve(self._caller(weights, local), tangents=True)[0]

    def gradient(
        self, weights: Tensor, local: Tensor, members: Ints | None = None, cotangent: Tensor | None = None
    ) -> Solution:
        if members is not None:
            part = replace(
                self, problem=replace(self.problem, schedule=self.problem.schedule.select(members))
            )
            return part.gradient(weights, local[torch.from_numpy(members)], None, cotangent)
        if self.method.sensitivity == "forward":
            return contracted(self.jacobian(weights, local), self.problem.schedule, cotangent)
        caller = self._caller(weights, local.detach().requires_grad_())
        with torch.enable_grad():
            solution, groups = self._solve(caller)
            if not solution.failed:
                gradient = Gradient(caller)
                try:
                    gradient.add(weighted(solution.outputs, cotangent))
                except (AssertionError, _BudgetSpent):  # The backward solve ran away.
                    gradient.sums = [total + torch.nan for total in gradient.sums]
                solution.by_weights, solution.by_local = gradient.result()
        solution.outputs = solution.outputs.detach()
        if self.method.sensitivity == "adjoint" and not solution.failed:
            solution.findings = [finding for group in groups for finding in group.drift()][:1]
        return solution

    def _caller(self, weights: Tensor, local: Tensor) -> Caller:
        self.problem.system.weights.load(weights)
        return Caller(self.problem, local)

    def _solve(self, caller: Caller, tangents: bool = False) -> tuple[Solution, list[_Group]]:
        schedule = caller.schedule
        groups = [_Group(self, caller, members, tangents) for members in _sharing_a_grid(schedule)]
        states, order = (
            torch.cat([group.samples() for group in groups]),
            np.concatenate([g.members for g in groups]),
        )
        counts, end = np.zeros((len(schedule), 3), np.int64), schedule.end.copy()
        for group in groups:
            counts[group.members, 0], counts[group.members, 1] = group.status, group.steps
            end[group.members] = np.where(
                group.status < 0, schedule.start[group.members] + group.reached, end[group.members]
            )
        positions = ranges(schedule.samples_before[schedule.offsets[order]], schedule.sample_counts[order])
        states, marks = caller.take(states, np.argsort(positions)), np.flatnonzero(schedule.kind == SAMPLE)
        reading = Reading(schedule.sample_owner, schedule.row[marks], schedule.time[marks], marks)
        return self._read(caller, reading, states, Solution(states, counts, end)), groups

    def _read(self, caller: Caller, reading: Reading, states: Tensor, solution: Solution) -> Solution:
        def read(own: Caller, y: Tensor, members: Ints = np.arange(len(reading))) -> Tensor:  # noqa: B008
            return Motion(own, self.method).read(replace(reading, members=members), y)

        solution.outputs = read(caller, states[..., 0], reading.members)
        if states.shape[2] > 1:
            by_state, direct = linearise(caller, reading.members, states[..., 0], read)
            whole = torch.baddbmm(direct, by_state, states[..., 1:])
            solution.by_weights, solution.by_local = whole.tensor_split([caller.system.weights.size], 2)
        return solution


def _sharing_a_grid(schedule: Schedule) -> list[Ints]:
    groups: dict[bytes, list[int]] = defaultdict(list)
    for member in range(len(schedule)):
        marks = slice(*schedule.offsets[member : member + 2])
        groups[
            (schedule.time[marks] - schedule.start[member]).tobytes() + schedule.kind[marks].tobytes()
        ].append(member)
    return [np.array(members) for members in groups.values()]


class _BudgetSpent(Exception):
    pass


class _Group:
    """Trajectories on one grid, solved from zero. A state is (rows, states, 1 + tangents)."""

    def __init__(self, solver: TorchdiffeqSolver, caller: Caller, members: Ints, tangents: bool) -> None:
        self.solver, self.method, self.caller, self.members = solver, solver.method, caller, members
        schedule = caller.schedule
        marks = slice(*schedule.offsets[members[0] : members[0] + 2])
        self.start, self.rows = schedule.start[members], schedule.first_row[members]
        self.times, index = np.unique(np.append(0, schedule.time[marks] - self.start[0]), return_inverse=True)
        self.sampled = index[1:][schedule.kind[marks] == SAMPLE]
        self.adaptive, self.budget = self.method.adaptive, self.method.budget(schedule)
        self.steps, self.reached, self.status = 0, 0.0, np.zeros(len(members), np.int64)
        y = caller.start(members)[0][..., None]
        if tangents:
            y = torch.cat(
                [
                    y,
                    linearise(caller, members, y[:, :0, 0], lambda own, _: own.start(np.arange(len(y)))[0])[
                        1
                    ],
                ],
                2,
            )
        self.path = self.integrate(y, self.times)

    def samples(self) -> Tensor:
        return self.path[torch.from_numpy(self.sampled)].transpose(0, 1).flatten(0, 1)

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        # Adaptive methods evaluate past the last time, where the model may not be defined.
        now, caller = self.start + min(max(float(t.detach()), 0.0), self.times[-1]), self.caller
        caller.forget_frame()  # The adjoint differentiates each call by itself.
        slope = caller.field(caller.frame(self.members, self.rows), now, y[..., 0])[..., None]
        if y.shape[2] == 1:
            return slope
        apart = np.arange(len(y))
        by_state, direct = linearise(
            caller, self.members, y[..., 0], lambda own, y: own.field(own.frame(apart, self.rows), now, y)
        )
        return torch.cat([slope, torch.baddbmm(direct, by_state, y[..., 1:])], 2)

    def callback_step(self, t: Tensor, y: Tensor, h: Tensor) -> None:
        interrupt.poll()
        self.steps, self.reached = self.steps + 1, float(t.detach())
        if self.steps > self.budget:  # Its own max_num_steps counts for each output interval.
            raise _BudgetSpent

    callback_step_adjoint = callback_step

    def integrate(self, y: Tensor, times: Floats) -> Tensor:
        if len(times) == 1:
            return y[None]
        try:
            path = self.odeint(y, self.grid(times))
        except (AssertionError, _BudgetSpent) as error:  # Every one of its failures is a bare assert.
            self.status[:] = Status.STEP_BUDGET if isinstance(error, _BudgetSpent) else Status.STEP_UNDERFLOW
            return y.detach().expand(len(times), *y.shape) * torch.nan
        broken = to_host(~path[..., 0].isfinite().all(2)) != 0
        if broken.any():
            self.status[broken.any(0)], self.reached = (
                Status.NON_FINITE,
                times[max(broken.any(1).argmax() - 1, 0)],
            )
        return path

    def grid(self, times: Floats) -> Tensor:
        device = self.caller.zero.device
        return torch.tensor(times, dtype=torch.float32 if device.type == "mps" else torch.float64).to(device)

    def odeint(self, y: Tensor, t: Tensor) -> Tensor:
        import torchdiffeq

        method = self.method
        settings = {
            "rtol": method.rtol,
            "atol": method.atol,
            "method": "heun2" if method.name == "heun" else method.name,
        }
        options = self.options(t)
        if method.sensitivity != "adjoint" or not torch.is_grad_enabled():
            return torchdiffeq.odeint(self, y, t, options=options, **settings)  # type: ignore[no-any-return]
        # Every leaf is listed once: it gives a tensor that is only in a closure no gradient, silently.
        leaves = [leaf for leaf in (*self.caller.system.weights.tensors, self.caller.local) if leaf.numel()]
        backward = {key: value for key, value in options.items() if key not in ("norm", "step_t")}
        path: Tensor = torchdiffeq.odeint_adjoint(
            self, y, t, options=options, adjoint_options=backward, adjoint_params=leaves, **settings
        )
        return path

    def options(self, t: Tensor) -> dict[str, Any]:
        if not self.adaptive:
            return {
                "grid_constructor": lambda field, y, t: self.grid(
                    _subdivided(to_host(t), self.method.fixed_step)
                )
            }
        options: dict[str, Any] = {
            "dtype": t.dtype,
            "norm": _worst_trajectory,
            "max_step": self.method.max_step,
        }
        return options | ({"step_t": t[1:]} if self.solver.land_on_samples else {})

    def drift(self) -> list[Diagnostic]:
        """Solve the state alone backward over each interval, as the adjoint has just done."""
        schedule, path = self.caller.schedule, self.path.detach()
        self.steps, self.status = 0, self.status.copy()
        for i in range(len(self.times) - 1):
            with torch.no_grad():
                back = self.integrate(path[i + 1], self.times[[i + 1, i]])[-1]
            distance, size = to_host(
                torch.stack([(back - path[i]).abs().amax((1, 2)), path[i : i + 2].abs().amax((0, 2, 3))])
            )
            for row in np.flatnonzero(~(distance <= drift_limit(self.method, size))):
                member = self.members[row]
                return [
                    drift_finding(
                        distance[row],
                        schedule.origin[member] + self.start[row] + self.times[i],
                        schedule.names[member],
                    )
                ]
        return []


def _worst_trajectory(scaled: Tensor) -> Tensor:
    """A batch shares one step, and its own norm would let many easy trajectories hide a hard one."""
    return scaled[..., 0].square().mean(1).max().sqrt()


def _subdivided(times: Floats, step: float) -> Floats:
    """Left alone, a fixed-step method would step over the samples and interpolate them linearly."""
    counts = [max(1, math.ceil(abs(gap) / step * (1 - SLIVER))) for gap in np.diff(times)]
    pieces = [
        np.linspace(a, b, count, endpoint=False)
        for a, b, count in zip(times, times[1:], counts, strict=False)
    ]
    return np.concatenate([*pieces, times[-1:]])
