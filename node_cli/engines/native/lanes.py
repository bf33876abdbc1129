"""Trajectories that take exactly the same steps, solved in groups with one in each SIMD lane.

To the core a group is one trajectory of a larger system, so the core needs no code for it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from node_cli.engines.native.solver import NativeSolver
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.problem import Ints, Problem
from node_cli.ode.solution import Gradient, Solution, Tape
from node_cli.ode.solver import Solver

_FEWEST = 8


def can_use_lanes(problem: Problem, method: Method) -> bool:
    schedule, count = problem.schedule, len(problem.schedule)
    if (
        method.adaptive
        or method.implicit
        or method.sensitivity == Sensitivity.FORWARD
        or problem.system.events
    ):
        return False
    if count < _FEWEST or np.ptp(np.diff(schedule.offsets)):
        return False
    knots = schedule.knot[schedule.row], schedule.knot[schedule.first_row]
    arrays = (schedule.origin, schedule.start, schedule.time, schedule.kind, *knots)
    return not any(np.ptp(values.reshape(count, -1), axis=0).any() for values in arrays)


def _lane_indices(count: int, lanes: int) -> Ints:
    """(groups, lanes). Spare lanes repeat the last trajectory, and get a cotangent of zero."""
    return np.minimum(np.arange(-(-count // lanes) * lanes), count - 1).reshape(-1, lanes)


def _side_by_side(rows: Tensor, indices: Ints) -> Tensor:
    """From a row for each trajectory to one for each group, in which each column's lanes are adjacent."""
    return torch.from_numpy(rows.detach().numpy()[indices].swapaxes(1, 2).reshape(len(indices), -1))


def grouped_problem(problem: Problem, lanes: int) -> Problem:
    schedule, indices = problem.schedule, _lane_indices(len(problem.schedule), lanes)
    # Each group has a table row for its start, and one for each schedule point.
    rows = np.column_stack([schedule.first_row, schedule.row.reshape(len(schedule), -1)])[indices]
    table = problem.table[torch.from_numpy(rows)].permute(0, 2, 3, 1).flatten(2).flatten(0, 1)
    numbers = np.arange(len(table)).reshape(len(indices), -1)
    knot = schedule.knot[rows[:, 0]].flatten()
    first_lanes = replace(
        schedule.select(indices[:, 0]), first_row=numbers[:, 0], row=numbers[:, 1:].flatten(), knot=knot
    )
    return Problem(
        replace(problem.system, states=problem.system.states * lanes),
        first_lanes,
        table.contiguous(),
        _side_by_side(problem.args, indices),
        problem.readout,
        problem.outputs * lanes,
        tuple(column * lanes + lane for column in problem.parameter_columns for lane in range(lanes)),
    )


class LaneSolver(Solver):
    """Minibatches, Jacobians and failures go to the solver that takes trajectories one by one."""

    def __init__(self, single: NativeSolver, grouped: NativeSolver, lanes: int) -> None:
        self.single, self.grouped, self.lanes = single, grouped, lanes
        self.problem, self.method, self.count = single.problem, single.method, single.count
        self.indices = _lane_indices(self.count, lanes)
        self.group_of = np.arange(self.count) // lanes
        self.ones = self.interleaved(self.problem.table.new_ones(single.samples, self.problem.outputs))

    def solve(self, weights: Tensor, parameters: Tensor, log_events: bool = False) -> Solution:
        found = self.grouped.solve(weights, _side_by_side(parameters, self.indices))
        return self.single.solve(weights, parameters) if found.failed else self.ungrouped(found)

    def jacobian(self, weights: Tensor, parameters: Tensor, indices: Ints | None = None) -> Solution:
        return self.single.jacobian(weights, parameters, indices)

    def gradient(
        self,
        weights: Tensor,
        parameters: Tensor,
        indices: Ints | None = None,
        cotangent: Tensor | None = None,
    ) -> Solution:
        if indices is None:
            grouped = _side_by_side(parameters, self.indices)
            found = self.grouped.gradient(weights, grouped, None, self.interleaved(cotangent))
            if not found.failed:
                return self.ungrouped(found)
        return self.single.gradient(weights, parameters, indices, cotangent)

    def _record_for_reverse(self, weights: Tensor, parameters: Tensor, indices: Ints | None) -> Solution:
        if indices is None:
            found = self.grouped.record(weights, _side_by_side(parameters, self.indices))
            if found.tape is not None:
                return replace(self.ungrouped(found), tape=_LaneTape(self, found.tape))
        return self.single.record(weights, parameters, indices)

    def interleaved(self, cotangent: Tensor | None) -> Tensor:
        if cotangent is None:
            return self.ones
        outputs = self.problem.outputs
        rows = cotangent.detach().expand(self.single.samples, outputs).numpy().reshape(self.count, -1)
        padded = np.pad(rows, ((0, self.indices.size - self.count), (0, 0)))
        by_group = padded.reshape(*self.indices.shape, -1).swapaxes(1, 2)
        return torch.from_numpy(by_group.reshape(-1, outputs * self.lanes))

    def by_trajectory(self, values: Tensor, width: int) -> Tensor:
        by_lane = values.numpy().reshape(len(self.indices), width, self.lanes).swapaxes(1, 2)
        return torch.from_numpy(by_lane.reshape(self.indices.size, width)[: self.count])

    def ungrouped(self, found: Solution) -> Solution:
        samples, outputs = self.single.samples, self.problem.outputs
        found.outputs = self.by_trajectory(found.outputs, samples // self.count * outputs).reshape(
            -1, outputs
        )
        found.counts, found.end = found.counts[self.group_of], found.end[self.group_of]
        found.longest = None if found.longest is None else found.longest[self.group_of]
        if found.grad_parameters is not None:
            found.grad_parameters = self.by_trajectory(found.grad_parameters, self.single.parameters)
        return found


@dataclass(frozen=True)
class _LaneTape:
    solver: LaneSolver
    grouped: Tape

    def vjp(self, cotangent: Tensor | None = None) -> Gradient:
        solver = self.solver
        found = self.grouped.vjp(solver.interleaved(cotangent))
        return Gradient(found.weights, solver.by_trajectory(found.parameters, solver.single.parameters))
