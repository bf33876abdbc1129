"""Fits trajectories to measurements."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.data.dataset import SPLITS, TRAIN, Floats
from node_cli.diagnostic import bad_config, suggest, summarised
from node_cli.ode.problem import SAMPLE, Ints, Problem, Schedule
from node_cli.ode.solution import Solution
from node_cli.training.backend import Backend
from node_cli.training.config import LossConfig
from node_cli.training.least_squares import Jacobian
from node_cli.training.losses import (
    Loss,
    Targets,
    build_loss,
    build_targets,
    plain_residuals,
    root_weights,
)
from node_cli.training.misfit import Errors
from node_cli.training.quantities import observed_quantities
from node_cli.training.simulation import everything, simulate
from node_cli.training.sizes import plausible_rows
from node_cli.training.tasks.readouts import Cost, Residuals
from node_cli.training.tasks.shooting import SegmentStart, segments_of
from node_cli.training.tasks.solving import SolvingTask, whole_trajectories
from node_cli.training.tasks.task import Evaluation, Scope
from node_cli.training.timeline import Flags, Timeline
from node_cli.training.variables import Variables

_NOISY_STARTS = 4.0  # The error of a segment's first sample adds to each later one's, and may grow.


def terms_by_trajectory(schedule: Schedule, counts: Floats) -> Floats:
    each = counts[schedule.row[schedule.kind == SAMPLE]]
    return np.bincount(schedule.sample_owner, each, len(schedule)).astype(np.float64)


class Fit(SolvingTask):
    has_factors = True

    def __init__(
        self,
        variables: Variables,
        timeline: Timeline,
        backend: Backend,
        config: LossConfig,
        split: int,
        scope: Scope,
    ) -> None:
        self.timeline, self.loss = timeline, build_loss(config)
        self.targets = targets = scored_targets(config, timeline, split, scope.window)
        self.sampled = np.asarray(targets.scored.any(1))
        if scope.segment:  # It lies a long solve away, so it only gives the first segment its start.
            targets.weights[timeline.begins_tail] = 0
        schedule, indices = timeline.schedule(self.sampled, not backend.method.adaptive)
        trajectories, space = whole_trajectories(timeline, variables, schedule, indices), variables.space
        self.segments = segments = (
            segments_of(trajectories, indices, timeline, space, scope) if scope.segment else None
        )
        jump_weights = (
            segments.jump_weights if segments and len(segments.rows) else np.zeros((len(timeline), 0))
        )
        trajectories, space = (segments.trajectories, segments.space) if segments else (trajectories, space)
        terms = terms_by_trajectory(trajectories.schedule, self.loss.counts(targets.scored))
        self.inflation = _NOISY_STARTS if segments is not None and not scope.free_starts else 1.0
        columns, scored = self.lay_out(config, jump_weights)
        table = timeline.table(*columns)
        super().__init__(variables, backend, space, trajectories, table, terms, training=split == TRAIN)
        used = np.column_stack([scored, jump_weights != 0])
        self.used, self.residuals = (
            used[self.trajectories.schedule.row[self.trajectories.schedule.kind == SAMPLE]],
            int(used.sum()),
        )

    def lay_out(self, config: LossConfig, jump_weights: Floats) -> tuple[list[Floats], Flags]:
        """Builds the readout. Gives the table's columns that it reads, and which outputs are residuals."""
        model, jumps = self.timeline.model, bool(jump_weights.size)
        self.cost = model.readout(
            ("cost", config.name, config.delta, jumps),
            lambda: Cost(Residuals(model, self.loss, jumps), self.loss),
        )
        return [self.targets.values, self.targets.weights, jump_weights], self.targets.scored

    def problem(self, readout: nn.Module, outputs: int) -> Problem:
        problem, model = super().problem(readout, outputs), self.variables.model
        if self.segments is None:
            return problem
        start = model.readout(
            "segment", lambda: SegmentStart(model.system.start, model.layout.args_width, len(model.states))
        )
        return replace(problem, system=replace(problem.system, start=start))

    def start_from(self, values: Tensor, path: Floats | None = None) -> Tensor:
        """Hidden states begin on the path or else the model's own trajectory, and others on the data."""
        if self.segments is None or not len(self.segments.rows):
            return values
        model, starts = self.variables.model, np.zeros(len(self.segments.rows))
        if len(model.observation.states) < len(model.states):
            path = self._plausible_path(values) if path is None else path
            latest = np.maximum.accumulate(np.where(np.isfinite(path).all(1), np.arange(len(path)), 0))
            starts = np.nan_to_num(path[latest[self.segments.rows], self.segments.states])
        for state, column in model.observation.states.items():
            measured = self.timeline.column(column)
            known, mine = np.flatnonzero(~np.isnan(measured)), self.segments.states == state
            starts[mine] = (
                np.interp(self.segments.rows[mine], known, measured[known]) if len(known) else starts[mine]
            )
        return torch.cat([values, self.backend.placement.tensor(starts)])

    def _plausible_path(self, values: Tensor) -> Floats:
        self.variables.write(values)
        simulation = simulate(self.variables.model, self.timeline.dataset, self.backend)
        keep = plausible_rows(simulation) | (np.arange(len(simulation.states)) == 0)
        return np.where(keep[:, None], simulation.states, np.nan)

    def path(self, x: Tensor) -> Floats | None:
        """The states at each data row that is sampled, and NaN at the others. None if a solve fails."""
        values = self.states_and_observables(x)
        return None if values is None else values[:, : len(self.variables.model.states)]

    def states_and_observables(self, x: Tensor) -> Floats | None:
        solver = self.solver(*everything(self.variables.model))
        values = self.by_row(solver.solve(x, self.parameters(x)), len(self.timeline))
        return None if values is None else np.where(self.sampled[:, None], values, np.nan)

    @property
    def cells(self) -> tuple[Flags, Ints]:
        return self.used, self.trajectories.schedule.sample_owner

    def errors(self, x: Tensor) -> Errors | None:
        solution = self.solver(*self.differentiated).solve(x, self.parameters(x))
        if (values := self.by_row(solution, len(self.timeline))) is None:
            return None
        return errors_of(values, self.targets, self.timeline, self.inflation)

    @cached_property
    def variance(self) -> float:
        variances = errors_of(self.targets.values, self.targets, self.timeline).variances
        return 0.0 if self.loss.weight else float(self.targets.scored.sum(0) @ variances) / self.terms

    def _value(self, x: Tensor) -> Evaluation:
        solution = self.solver(*self.differentiated).solve(x, self.parameters(x))
        evaluation = self.evaluation(solution, self.cost.of(solution.outputs).sum(), self.terms, x)
        evaluation.errors = plain_residuals(solution.outputs, self.loss, self.used, self.terms)
        return evaluation

    def _gradient(self, x: Tensor, indices: Ints | None) -> Evaluation:
        return self.summed_gradient(self.solver(self.cost, 1), x, indices)

    @property
    def differentiated(self) -> tuple[nn.Module, int]:
        return self.cost.errors, self.used.shape[1]

    def linearised(self, solution: Solution, x: Tensor) -> Evaluation:
        evaluation = self.evaluation(solution, self.cost.of(solution.outputs).sum(), self.terms, x)
        if evaluation.finite:
            evaluation.jacobian = weighted_jacobian(
                self, solution, self.loss, self.used, self.cost.errors.observed
            )
        return evaluation

    def factors(self, outputs: Tensor) -> Tensor:
        used = self.backend.placement.tensor(self.used)
        return root_weights(outputs, self.loss, self.cost.errors.observed, self.terms) * used


def scored_targets(config: LossConfig, timeline: Timeline, split: int, window: float | None) -> Targets:
    model, targets = timeline.model, build_targets(config, timeline, split)
    columns = set(timeline.dataset.columns)
    for name in model.observation.names:
        if name not in columns:
            measured = timeline.dataset.measured
            raise bad_config(
                f"model.observe.{name}", f"The data has no column '{name}'.", suggest(name, measured)
            )
    if not model.observation.names:
        fix = "Name a state after a column, or map them under model.observe."
        if unused := timeline.dataset.unused_columns:
            from node_cli.data.table.raw import listed_headers  # Only tables need that package.

            fix += f" Columns: {listed_headers(unused)}"
        if doubt := timeline.dataset.layout_doubt:
            fix = f"{doubt} Otherwise: {fix}"
        message = (
            f"No state ({summarised(model.states)}) has the name of a column, so there is nothing to fit."
        )
        raise bad_config("model.states", message, fix)
    if not targets.scored.any():
        message = f"The {SPLITS[split]} rows have no value to fit."
        raise bad_config(
            "dataset", message, "Check dataset.skip, dataset.rows, dataset.ignore and dataset.validation."
        )
    return targets if window is None else _leading(targets, timeline, window)


def _leading(targets: Targets, timeline: Timeline, share: float) -> Targets:
    """Only that share of each trajectory's samples, and at least two: those nearest to its start."""
    rows = np.flatnonzero(targets.scored.any(1))
    rows = rows[np.lexsort((np.abs(timeline.time[rows]), timeline.owner[rows]))]
    owner = timeline.owner[rows]
    number, count = np.arange(len(rows)) - np.searchsorted(owner, owner), np.bincount(owner)[owner]
    weights = targets.weights.copy()
    weights[rows[number >= np.maximum(np.ceil(share * count - 1e-9), 2)]] = 0
    return replace(targets, weights=weights)


def errors_of(values: Floats, targets: Targets, timeline: Timeline, inflation: float = 1.0) -> Errors:
    """`values` has a row for each of the data's, which begins with its residuals."""
    names, quantities = timeline.model.observation.names, observed_quantities(timeline.model)
    variances = np.ones(len(names))
    for each in quantities:
        data, square = each.of(targets.values), each.of(targets.weights) ** 2
        count, total = max(int(np.count_nonzero(square)), 1), square.sum()
        mean = square @ data / (total or 1)
        variance, level = square @ (data - mean) ** 2 / count, total * mean**2 / count
        # A constant column is compared with its size.
        variances[each.columns] = variance if variance > 1e-24 * level else level or 1
    scored = np.where(targets.scored, values[:, : len(names)], np.nan)
    return Errors(scored, timeline.owner, variances, names, inflation, quantities)


def weighted_jacobian(
    task: SolvingTask, solution: Solution, loss: Loss, used: Flags, observed: int
) -> Jacobian:
    assert solution.grad_weights is not None and solution.grad_parameters is not None
    factor = root_weights(solution.outputs, loss, observed, task.terms)
    samples, outputs = np.nonzero(used)
    rows = task.backend.placement.tensor(samples * used.shape[1] + outputs)

    def chosen(values: Tensor) -> Tensor:
        values = values.flatten(0, 1)
        return values if used.all() else values.index_select(0, rows)

    factor, per_trajectory = chosen(factor)[:, None], chosen(solution.grad_parameters)
    columns = task.columns[: per_trajectory.shape[1]]
    positions = task.trajectories.positions[:, columns][task.trajectories.schedule.sample_owner[samples]]
    return Jacobian(
        chosen(solution.outputs) * factor[:, 0],
        chosen(solution.grad_weights).mul_(factor),
        per_trajectory * factor,
        positions,
    )
