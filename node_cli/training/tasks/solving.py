"""What the tasks that solve trajectories have in common: parameters, minibatches and ranks."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.data.dataset import Floats
from node_cli.ode.problem import SAMPLE, Ints, Problem, Schedule
from node_cli.ode.solution import Solution
from node_cli.ode.solver import Solver
from node_cli.tensors import to_host, widened
from node_cli.training.backend import Backend
from node_cli.training.cost import Way, Workload
from node_cli.training.simulation import as_solved, failure_finding
from node_cli.training.tasks.columns import Columns
from node_cli.training.tasks.task import Evaluation, Task
from node_cli.training.timeline import Timeline
from node_cli.training.variables import ParameterSpace, Variables

_LEAST_TRIAL_STEPS, _DEARER = 2000, 20
_NOMINAL_STEPS, _WORK_A_STATE = 50, 20  # Of an adaptive solve; and of a stage, beside its field.


@dataclass(frozen=True)
class TrajectorySet:
    """The trajectories or segments of a task. An arg is x[position], or its base where that is -1."""

    schedule: Schedule
    base: Floats
    positions: Ints

    def select(self, indices: Ints) -> TrajectorySet:
        return TrajectorySet(self.schedule.select(indices), self.base[indices], self.positions[indices])


def whole_trajectories(
    timeline: Timeline, variables: Variables, schedule: Schedule, indices: Ints
) -> TrajectorySet:
    base = timeline.args()[indices]
    positions = [
        [variables.index.get((name, j), -1) for j in range(base.shape[1])] for name in schedule.names.tolist()
    ]
    return TrajectorySet(schedule, base, np.array(positions, np.int64).reshape(base.shape))


class SolvingTask(Task):
    """Subclasses give a readout whose sum over all samples, over the number of terms, is the loss."""

    def __init__(
        self,
        variables: Variables,
        backend: Backend,
        space: ParameterSpace,
        trajectories: TrajectorySet,
        table: Floats,
        terms: Floats,
        training: bool,
    ) -> None:
        """`terms` has each trajectory's number. Only training is penalised, and shared among ranks."""
        super().__init__(variables, backend, space, training)
        self.units, self.terms_of, self.terms = len(trajectories.schedule), terms, int(terms.sum())
        self.on_all_ranks = trajectories
        if training and self.units >= backend.ranks.count:
            self.ranks = backend.ranks
        self.trajectories = trajectories = (
            trajectories if self.ranks.count == 1 else trajectories.select(self.ranks.share(self.units))
        )
        tensor = backend.placement.tensor
        self.table, self.base = tensor(table), tensor(trajectories.base)
        # A held-out trajectory's parameters are the means over the training trajectories.
        count = len(variables.model.trajectory_parameters)
        sources = [[i for (_, column), i in variables.index.items() if column == j] for j in range(count)]
        averages = bool((trajectories.positions[:, :count] < 0).any())
        self.averaged = tensor(np.array(sources, np.int64)) if averages else None
        self.columns = np.union1d(np.arange(count), np.flatnonzero((trajectories.positions >= 0).any(0)))
        positions = trajectories.positions[:, self.columns]
        self.is_trained, self.positions = tensor(positions >= 0), tensor(np.maximum(positions, 0))
        self.untrained = tensor(trajectories.base[:, self.columns])
        self.solvers: dict[tuple[nn.Module, int | None], Solver] = {}

    def problem(self, readout: nn.Module, outputs: int) -> Problem:
        system, schedule = self.variables.model.system, self.trajectories.schedule
        return Problem(
            system, schedule, self.table, self.base, readout, outputs, tuple(self.columns.tolist())
        )

    def solver(self, readout: nn.Module, outputs: int) -> Solver:
        if (key := (readout, self.backend.method.max_steps)) not in self.solvers:
            self.solvers[key] = self.backend.bind(as_solved(self.problem(readout, outputs), self.backend))
        return self.solvers[key]

    @property
    def differentiated(self) -> tuple[nn.Module, int]:
        """The readout that a Jacobian is taken of, and its width."""
        raise TypeError(f"{type(self).__name__} has no residuals")

    def linearised(self, solution: Solution, x: Tensor) -> Evaluation:
        """From a solution with the Jacobian of that readout."""
        raise NotImplementedError

    @cached_property
    def workload(self) -> Workload:
        trajectories, method, (readout, outputs) = self.on_all_ranks, self.backend.method, self.differentiated
        schedule, shared, states = (
            trajectories.schedule,
            self.variables.shared,
            len(self.variables.model.states),
        )
        gaps = schedule.time - schedule.previous_time
        steps = int(np.maximum(np.ceil(gaps / method.longest_step), gaps > 0).sum())
        if method.adaptive:
            steps = max(steps, _NOMINAL_STEPS * len(np.unique(schedule.names)))
        field = self.backend.engine.field_cost(replace(self.problem(readout, outputs), schedule=schedule))
        return Workload(
            self.residuals,
            shared,
            named=int(self.space.named[:shared].sum()),
            own=int((trajectories.positions >= 0).any(0).sum()),
            block=int(np.bincount(self.space.group[shared:], minlength=1).max()),
            states=states,
            outputs=int(schedule.samples_before[-1]) * outputs,
            steps=steps,
            step_work=(method.tableau.stages if method.has_tableau else 2) * (field + _WORK_A_STATE * states),
        )

    def _jacobian(self, x: Tensor) -> Evaluation:
        if self.workload.whole_way == Way.EXACT:
            return self.linearised(self.solver(*self.differentiated).jacobian(x, self.parameters(x)), x)
        if not (here := self._value(x)).finite:
            return here
        solution, error = Columns(self, x).whole(precise=True)
        evaluation = self.linearised(solution, x)
        errors = self.ranks.sum(widened(x).new_tensor(error))[0]
        evaluation.jacobian = evaluation.jacobian and replace(evaluation.jacobian, error=float(errors))
        return evaluation

    def _for_step(self, x: Tensor, damping: float) -> Evaluation:
        """The gradient stays exact, so a rough Jacobian changes the way to a minimum but not the minimum."""
        if (way := self.workload.way) == Way.EXACT:
            return self._jacobian(x)
        here = self._gradient(x, None)
        if here.gradient is None or not (here.finite and here.gradient.isfinite().all()):
            return here
        columns, basis = Columns(self, x), None
        if way == Way.SKETCH:
            solution, basis = columns.sketched(here.gradient, damping)
        else:
            solution, _ = columns.whole(precise=False)
        evaluation = self.linearised(solution, x)
        if evaluation.jacobian is not None:
            rough = replace(evaluation.jacobian, basis=basis)
            offset = widened(here.gradient) / 2 - self.ranks.sum(rough.transposed(len(x)))[0]
            evaluation.jacobian = replace(rough, offset=offset)
        return evaluation

    def for_trials(self, here: Evaluation) -> Self:
        """A power of ten times the least budget, so that few solvers are ever bound."""
        method, budget = self.backend.method, _LEAST_TRIAL_STEPS
        while budget < _DEARER * here.most_steps:
            budget *= 10
        if not method.adaptive or budget >= method.budget(self.trajectories.schedule):
            return self
        task = copy.copy(self)
        task.backend = replace(self.backend, method=replace(method, max_steps=budget))
        return task

    def parameters(self, x: Tensor) -> Tensor:
        """The columns of the args that depend on the variables."""
        untrained = self.untrained
        if not len(self.columns):
            return untrained
        if self.averaged is not None:
            means = x[self.averaged].mean(1)
            untrained = torch.cat([means.expand(len(untrained), -1), untrained[:, len(means) :]], 1)
        return torch.where(self.is_trained, x[self.positions], untrained)

    def by_row(self, solution: Solution, rows: int) -> Floats | None:
        """The outputs of all ranks at each data row, zero where there is none. None if any solve failed."""
        schedule, outputs = self.trajectories.schedule, widened(solution.outputs)
        table = outputs.new_zeros((rows, outputs.shape[1]))
        table[torch.from_numpy(schedule.row[schedule.kind == SAMPLE])] = outputs
        values = to_host(self.ranks.sum(table.fill_(math.nan) if solution.failed else table)[0])
        return values if np.isfinite(values).all() else None

    def summed_gradient(self, solver: Solver, x: Tensor, indices: Ints | None) -> Evaluation:
        on_this_rank = self.on_this_rank(indices)
        if on_this_rank is not None and not len(on_this_rank):
            return self.across_ranks(Evaluation(0.0, torch.zeros_like(x)), x)
        solution = solver.gradient(x, self.parameters(x), on_this_rank)
        terms = self.terms if indices is None else float(self.terms_of[indices].sum())
        return self.evaluation(solution, solution.outputs.sum(), terms, x, on_this_rank, with_gradient=True)

    def evaluation(
        self,
        solution: Solution,
        total: Tensor,
        terms: float,
        x: Tensor,
        indices: Ints | None = None,
        with_gradient: bool = False,
    ) -> Evaluation:
        failed, accepted, rejected = solution.totals()
        result = Evaluation(math.inf, None, None, accepted, rejected, None, solution.findings)
        if failed:
            result.failure = failure_finding(
                solution,
                self.trajectories.schedule
                if indices is None
                else self.trajectories.schedule.repeated(indices),
            )
        else:
            result.loss = total.item() / terms
        if not with_gradient:
            result.most_steps = int(solution.counts[:, 1:].sum(1).max(initial=0))
        else:
            result.gradient = (
                torch.zeros_like(x) if failed else self.flat_gradient(solution, x, indices).mul_(1 / terms)
            )
        return result if self.ranks.count == 1 else self.across_ranks(result, x)

    def flat_gradient(self, solution: Solution, x: Tensor, indices: Ints | None) -> Tensor:
        assert solution.grad_weights is not None and solution.grad_parameters is not None
        if len(self.space) == self.variables.shared:
            return solution.grad_weights
        rows = slice(None) if indices is None else torch.from_numpy(indices)
        grad_parameters = torch.where(self.is_trained[rows], solution.grad_parameters, 0)
        gradient = torch.nn.functional.pad(solution.grad_weights, (0, len(x) - self.variables.shared))
        return gradient.index_add_(0, self.positions[rows].flatten(), grad_parameters.flatten())
