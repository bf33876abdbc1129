"""Fits trajectories to measurements."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.data.dataset import SPLITS, TRAIN, Floats
from node_cli.diagnostic import bad_config, suggest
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
from node_cli.training.simulation import simulate
from node_cli.training.sizes import plausible_rows
from node_cli.training.tasks.readouts import Cost, Residuals
from node_cli.training.tasks.shooting import SegmentStart, segments_of
from node_cli.training.tasks.solving import SolvingTask, whole_trajectories
from node_cli.training.tasks.task import Evaluation
from node_cli.training.timeline import Flags, Timeline
from node_cli.training.variables import Variables


def terms_by_trajectory(schedule: Schedule, counts: Floats) -> Floats:
    each = counts[schedule.row[schedule.kind == SAMPLE]]
    return np.bincount(schedule.sample_owner, each, len(schedule)).astype(np.float64)


class Fit(SolvingTask):
    def __init__(
        self,
        variables: Variables,
        timeline: Timeline,
        backend: Backend,
        config: LossConfig,
        split: int,
        segment: int | None,
    ) -> None:
        model, self.timeline, self.loss = variables.model, timeline, build_loss(config)
        targets = scored_targets(config, timeline, split)
        self.sampled = np.asarray(targets.scored.any(1))
        schedule, indices = timeline.schedule(self.sampled, not backend.method.adaptive)
        trajectories, space = whole_trajectories(timeline, variables, schedule, indices), variables.space
        self.segments = segments = (
            segments_of(trajectories, indices, timeline, space, segment) if segment else None
        )
        jump_weights = (
            segments.jump_weights if segments and len(segments.rows) else np.zeros((len(timeline), 0))
        )
        trajectories, space = (segments.trajectories, segments.space) if segments else (trajectories, space)
        terms = terms_by_trajectory(trajectories.schedule, self.loss.counts(targets.scored))
        table = timeline.table(targets.values, targets.weights, jump_weights)
        super().__init__(variables, backend, space, trajectories, table, terms, training=split == TRAIN)
        jumps = bool(jump_weights.size)
        self.cost = model.readout(
            ("cost", config.name, config.delta, jumps),
            lambda: Cost(Residuals(model, self.loss, jumps), self.loss),
        )
        used = np.column_stack([targets.scored, jump_weights != 0])
        self.used, self.residuals = (
            used[self.trajectories.schedule.row[self.trajectories.schedule.kind == SAMPLE]],
            int(used.sum()),
        )

    def problem(self, readout: nn.Module, outputs: int) -> Problem:
        problem, model = super().problem(readout, outputs), self.variables.model
        if self.segments is None:
            return problem
        start = model.readout(
            "segment", lambda: SegmentStart(model.system.start, model.layout.args_width, len(model.states))
        )
        return replace(problem, system=replace(problem.system, start=start))

    def start_from(self, values: Tensor) -> Tensor:
        """Unknown starts of segments begin on the model's own trajectory, while that stays near the data."""
        if self.segments is None or not len(self.segments.rows):
            return values
        self.variables.write(values)
        simulation = simulate(self.variables.model, self.timeline.dataset, self.backend)
        states = simulation.states
        latest = np.maximum.accumulate(np.where(plausible_rows(simulation), np.arange(len(states)), 0))
        starts = np.nan_to_num(states[latest[self.segments.rows], self.segments.states])
        for state, column in self.variables.model.observation.states.items():  # A gap in a measured column.
            measured = self.timeline.column(column)
            known, mine = np.flatnonzero(~np.isnan(measured)), self.segments.states == state
            starts[mine] = (
                np.interp(self.segments.rows[mine], known, measured[known]) if len(known) else starts[mine]
            )
        return torch.cat([values, self.backend.placement.tensor(starts)])

    def _value(self, x: Tensor) -> Evaluation:
        solution = self.solver(self.cost.errors, self.used.shape[1]).solve(x, self.parameters(x))
        evaluation = self.evaluation(solution, self.cost.of(solution.outputs).sum(), self.terms, x)
        evaluation.errors = plain_residuals(solution.outputs, self.loss, self.used, self.terms)
        return evaluation

    def _gradient(self, x: Tensor, indices: Ints | None) -> Evaluation:
        return self.summed_gradient(self.solver(self.cost, 1), x, indices)

    def _jacobian(self, x: Tensor) -> Evaluation:
        solution = self.solver(self.cost.errors, self.used.shape[1]).jacobian(x, self.parameters(x))
        evaluation = self.evaluation(solution, self.cost.of(solution.outputs).sum(), self.terms, x)
        if evaluation.finite:
            evaluation.jacobian = weighted_jacobian(
                self, solution, self.loss, self.used, self.cost.errors.observed
            )
        return evaluation


def scored_targets(config: LossConfig, timeline: Timeline, split: int) -> Targets:
    model, targets = timeline.model, build_targets(config, timeline, split)
    measured = timeline.dataset.measured
    for name in model.observation.names:
        if name not in timeline.dataset.columns:
            raise bad_config(
                f"model.observe.{name}", f"The data has no column '{name}'.", suggest(name, measured)
            )
    if not model.observation.names:
        fix = "Name a state after a column, or map them under model.observe."
        if unused := timeline.dataset.unused_columns:
            from node_cli.data.table.raw import listed_headers  # Only tables need that package.

            fix += f" Columns: {listed_headers(unused)}"
        message = (
            f"No state ({', '.join(model.states)}) has the name of a column, so there is nothing to fit."
        )
        raise bad_config("model.states", message, fix)
    if not targets.scored.any():
        message = f"The {SPLITS[split]} rows have no value to fit."
        raise bad_config(
            "dataset", message, "Check dataset.skip, dataset.rows, dataset.ignore and dataset.validation."
        )
    return targets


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
    positions = task.trajectories.positions[task.trajectories.schedule.sample_owner[samples]][:, task.columns]
    return Jacobian(
        chosen(solution.outputs) * factor[:, 0],
        chosen(solution.grad_weights).mul_(factor),
        per_trajectory * factor,
        positions,
    )
