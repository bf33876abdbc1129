"""Trajectories that take exactly the same steps, solved in bundles with one in each vector lane.

To the step loop a bundle is one trajectory of a larger system, so it needs no code of its own.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from node_cli.engines.native.solver import NativeSolver
from node_cli.ode.method import Method
from node_cli.ode.problem import Ints, Problem
from node_cli.ode.solution import Solution

_FEWEST = 8


def can_use_lanes(problem: Problem, method: Method) -> bool:
    schedule, count = problem.schedule, len(problem.schedule)
    if method.adaptive or method.tableau.implicit or method.sensitivity == "forward" or problem.system.events:
        return False
    if count < _FEWEST or np.ptp(np.diff(schedule.offsets)):
        return False
    knots = schedule.knot[schedule.row], schedule.knot[schedule.first_row]
    arrays = (schedule.origin, schedule.start, schedule.time, schedule.kind, *knots)
    return not any(np.ptp(values.reshape(count, -1), axis=0).any() for values in arrays)


def _lane_members(count: int, lanes: int) -> Ints:
    """(bundles, lanes). Spare lanes repeat the last trajectory, and count for nothing."""
    return np.minimum(np.arange(-(-count // lanes) * lanes), count - 1).reshape(-1, lanes)


def bundled_problem(problem: Problem, lanes: int) -> Problem:
    schedule, indices = problem.schedule, _lane_members(len(problem.schedule), lanes)
    # Each bundle has a table row for its start, and one for each mark.
    rows = np.column_stack([schedule.first_row, schedule.row.reshape(len(schedule), -1)])[indices]
    table = problem.table[torch.from_numpy(rows)].permute(0, 2, 3, 1).flatten(2).flatten(0, 1)
    numbers = np.arange(len(table)).reshape(len(indices), -1)
    knot = schedule.knot[rows[:, 0]].flatten()
    leaders = replace(
        schedule.select(indices[:, 0]), first_row=numbers[:, 0], row=numbers[:, 1:].flatten(), knot=knot
    )
    system = replace(problem.system, states=problem.system.states * lanes)
    return Problem(system, leaders, table.contiguous(), problem.readout, problem.outputs * lanes)


class LaneSolver:
    """Minibatches, Jacobians and failures go to the solver that takes trajectories one by one."""

    def __init__(self, single: NativeSolver, bundled: NativeSolver, lanes: int) -> None:
        self.single, self.bundled, self.lanes = single, bundled, lanes
        self.count = len(single.schedule)
        self.indices = _lane_members(self.count, lanes)
        self.leader = np.arange(self.count) // lanes
        self.ones = self.interleaved(single.problem.table.new_ones(single.samples, single.problem.outputs))

    def solve(self, weights: Tensor, args: Tensor, log_events: bool = False) -> Solution:
        found = self.bundled.solve(weights, self.side_by_side(args))
        return self.single.solve(weights, args) if found.failed else self.apart(found)

    def gradient(
        self, weights: Tensor, args: Tensor, indices: Ints | None = None, cotangent: Tensor | None = None
    ) -> Solution:
        if indices is None:
            seeds = self.ones if cotangent is None else self.interleaved(cotangent)
            found = self.bundled.gradient(weights, self.side_by_side(args), None, seeds)
            if not found.failed:
                return self.apart(found)
        return self.single.gradient(weights, args, indices, cotangent)

    def jacobian(self, weights: Tensor, args: Tensor) -> Solution:
        return self.single.jacobian(weights, args)

    def side_by_side(self, args: Tensor) -> Tensor:
        return torch.from_numpy(args.numpy()[self.indices].swapaxes(1, 2).reshape(len(self.indices), -1))

    def interleaved(self, by_sample: Tensor) -> Tensor:
        by_member = by_sample.numpy().reshape(self.count, -1)
        whole = np.pad(by_member, ((0, self.indices.size - self.count), (0, 0)))
        by_bundle = whole.reshape(*self.indices.shape, -1).swapaxes(1, 2)
        return torch.from_numpy(by_bundle.reshape(-1, by_sample.shape[1] * self.lanes))

    def by_member(self, values: Tensor, width: int) -> Tensor:
        by_lane = values.numpy().reshape(len(self.indices), width, self.lanes).swapaxes(1, 2)
        return torch.from_numpy(by_lane.reshape(self.indices.size, width)[: self.count])

    def apart(self, found: Solution) -> Solution:
        samples, outputs = self.single.samples, self.single.problem.outputs
        found.outputs = self.by_member(found.outputs, samples // self.count * outputs).reshape(-1, outputs)
        found.counts, found.end = found.counts[self.leader], found.end[self.leader]
        if found.grad_parameters is not None:
            found.grad_parameters = self.by_member(found.grad_parameters, self.single.locals)
        return found
