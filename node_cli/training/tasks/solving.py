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
from node_cli.ode.jacobian_cost import columns_pay
from node_cli.ode.method import Perturbs
from node_cli.ode.problem import SAMPLE, Ints, Problem, Schedule
from node_cli.ode.solution import Solution
from node_cli.ode.solver import Solver
from node_cli.tensors import to_host, widened
from node_cli.training.backend import Backend
from node_cli.training.cost import Way, Workload
from node_cli.training.simulation import as_solved, failure_finding
from node_cli.training.tasks.columns import Columns
from node_cli.training.tasks.starts import StartSearch
from node_cli.training.tasks.task import Evaluation, Task
from node_cli.training.timeline import Timeline
from node_cli.training.variables import ParameterSpace, Variables

_LEAST_TRIAL_STEPS, _DEARER = 2000, 20
_NOMINAL_STEPS = 50  # Of an adaptive solve.
_SKETCH_FOR_ERRORS = 1e-11  # The damping that standard errors amount to.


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

    has_factors = False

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
        if training and backend.method.perturbs is Perturbs.TRAINING:
            # An optimiser compares its trials with the loss that came with a derivative.
            backend = replace(backend, method=replace(backend.method, perturbs=Perturbs.ALWAYS))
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
            self.solvers[key] = self.bind(as_solved(self.problem(readout, outputs), self.backend))
        return self.solvers[key]

    def bind(self, problem: Problem) -> Solver:
        return self.backend.bind(problem)

    @property
    def differentiated(self) -> tuple[nn.Module, int]:
        """The readout that a Jacobian is taken of, and its width."""
        raise TypeError(f"{type(self).__name__} has no residuals")

    def linearised(self, solution: Solution, x: Tensor) -> Evaluation:
        """From a solution with the Jacobian of that readout."""
        raise NotImplementedError

    def factors(self, outputs: Tensor) -> Tensor:
        """If it `has_factors`, its residuals are these multiples of that readout's values, where not zero."""
        raise NotImplementedError

    @cached_property
    def workload(self) -> Workload:
        trajectories, method, (readout, outputs) = self.on_all_ranks, self.backend.method, self.differentiated
        schedule, shared, model = trajectories.schedule, self.variables.shared, self.variables.model
        gaps = schedule.time - schedule.previous_time
        steps = int(np.maximum(np.ceil(gaps / method.longest_step), gaps > 0).sum())
        if method.adaptive:
            steps = max(steps, _NOMINAL_STEPS * len(np.unique(schedule.names)))
        problem, trained = (
            replace(self.problem(readout, outputs), schedule=schedule),
            trajectories.positions >= 0,
        )
        on_cpu = self.backend.engine.capabilities.compiled and self.table.is_cpu
        return Workload(
            self.residuals,
            shared,
            named=int(self.space.named[:shared].sum()),
            own=int(trained.any(0).sum()),
            starts=int(trained[:, len(model.trajectory_parameters) :].any(0).sum()) * self.has_factors,
            listed=sum(place >= shared for place in self.variables.listed.values()),
            block=int(np.bincount(self.space.group[shared:], minlength=1).max()),
            states=len(model.states),
            outputs=int(schedule.samples_before[-1]) * outputs,
            steps=steps,
            step_work=self.backend.engine.step_work(problem, method),
            by_jvps=on_cpu and columns_pay(len(model.states), shared + int(trained.any(0).sum())),
        )

    def jacobian(self, x: Tensor, damping: float | None = None) -> Evaluation:
        """A rough one has the exact gradient, so it changes the way to a minimum but not the minimum."""
        if (way := self.workload.way) == Way.EXACT:
            return super().jacobian(x)
        here = self._gradient(x, None)
        if here.gradient is None or not (here.finite and here.gradient.isfinite().all()):
            return here
        columns, searches = Columns(self, x, precise=damping is None), self.workload.searches(way)
        rows, error = None, 0.0
        if way == Way.SKETCH:
            rows, complete = columns.row_space(to_host(here.gradient), damping or _SKETCH_FOR_ERRORS)
            if columns.precise and not complete:
                rows, error = (rows, math.inf) if self.workload.why_no_equations(Way.COLUMNS) else (None, 0.0)
        basis = columns.fill(
            rows, len(self.variables.model.trajectory_parameters if searches else self.columns)
        )
        if columns.precise:
            error += float(self.ranks.sum(widened(x).new_tensor(columns.error()))[0])
        evaluation, gradient = self.linearised(columns.solution, x), widened(here.gradient) / 2
        if evaluation.jacobian is not None:
            evaluation.jacobian = replace(evaluation.jacobian, basis=basis, gradient=gradient, error=error)
        if (jacobian := self._penalised(evaluation, x).jacobian) is not None and searches:
            factors = self.factors(columns.solution.outputs)
            evaluation.jacobian = StartSearch(columns, jacobian, factors, damping).result()
        return evaluation

    def _jacobian(self, x: Tensor) -> Evaluation:
        return self.linearised(self.solver(*self.differentiated).jacobian(x, self.parameters(x)), x)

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
        elif failed:
            result.gradient = torch.zeros_like(x)
        else:
            assert solution.grad_weights is not None and solution.grad_parameters is not None
            gradient = self.flat_gradient(solution.grad_weights, solution.grad_parameters, indices)
            result.gradient = gradient.mul_(1 / terms)
        return result if self.ranks.count == 1 else self.across_ranks(result, x)

    def flat_gradient(self, by_weights: Tensor, by_parameters: Tensor, indices: Ints | None) -> Tensor:
        if len(self.space) == self.variables.shared:
            return by_weights
        rows = slice(None) if indices is None else torch.from_numpy(indices)
        by_parameters = torch.where(self.is_trained[rows], by_parameters, 0)
        gradient = torch.nn.functional.pad(by_weights, (0, len(self.space) - self.variables.shared))
        return gradient.index_add_(0, self.positions[rows].flatten(), by_parameters.flatten())
