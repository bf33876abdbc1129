"""Fits observables that have finite differences, which join neighbouring samples after the solve."""

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.data.dataset import TRAIN
from node_cli.diagnostic import bad_config
from node_cli.engines.jacobians import gradients, state_jacobian
from node_cli.models.observables import Combination
from node_cli.models.observation import Differences
from node_cli.ode.problem import SAMPLE, Ints, Schedule
from node_cli.ode.solution import Solution
from node_cli.ode.solver import Solver
from node_cli.training.backend import Backend
from node_cli.training.config import LossConfig
from node_cli.training.losses import build_loss, plain_residuals, residuals
from node_cli.training.misfit import Errors
from node_cli.training.tasks.fit import errors_of, scored_targets, terms_by_trajectory, weighted_jacobian
from node_cli.training.tasks.solving import SolvingTask, whole_trajectories
from node_cli.training.tasks.task import Evaluation, Scope
from node_cli.training.timeline import Flags, Timeline
from node_cli.training.variables import Variables


def _sampled(
    schedule: Schedule, timeline: Timeline, orders: list[int], like: Tensor
) -> tuple[Ints, Differences]:
    """The rows that a schedule samples, and the differences on their times."""
    rows = schedule.row[schedule.kind == SAMPLE]
    return rows, Differences(
        orders, np.split(timeline.time[rows], np.cumsum(schedule.sample_counts)[:-1]), like
    )


class DifferencedFit(SolvingTask):
    def __init__(
        self,
        variables: Variables,
        timeline: Timeline,
        backend: Backend,
        config: LossConfig,
        split: int,
        scope: Scope,
    ) -> None:
        if scope.segment:
            message = "diff() and diff2() need whole trajectories, so they cannot be fitted on segments."
            raise bad_config("train.segment", message, "Leave the segment out.")
        self.observation, self.loss = variables.model.observation, build_loss(config)
        self.timeline, self.targets = (
            timeline,
            (targets := scored_targets(config, timeline, split, scope.window)),
        )
        sampled = np.isin(timeline.owner, timeline.owner[targets.scored.any(1)])
        schedule, indices = timeline.schedule(sampled, land_on_all=False)
        trajectories, terms = (
            whole_trajectories(timeline, variables, schedule, indices),
            terms_by_trajectory(schedule, self.loss.counts(targets.scored)),
        )
        assert isinstance(self.observation.combine, Combination)
        self.combine, wanted = (
            self.observation.combine.masked(),
            targets.scored @ self.observation.combine.uses(),
        )
        rows, differences = _sampled(
            schedule, timeline, self.observation.orders, backend.placement.tensor(0.0)
        )
        wanted[rows] = differences.reach(wanted[rows])
        super().__init__(
            variables,
            backend,
            variables.space,
            trajectories,
            timeline.table(wanted.astype(float)),
            terms,
            training=split == TRAIN,
        )
        rows, self.differences = _sampled(self.trajectories.schedule, timeline, differences.orders, self.base)
        self.readout = variables.model.readout(
            "channels", lambda: self.observation.channels_where(variables.model.layout.row_width)
        )
        self.values, self.weights = (
            backend.placement.tensor(part[rows]) for part in (targets.values, targets.weights)
        )
        self.used, self.residuals = targets.scored[rows], int(targets.scored.sum())

    @property
    def channels(self) -> Solver:
        return self.solver(*self.differentiated)

    def scaled_errors(self, differenced: Tensor) -> Tensor:
        predicted = self.combine(torch.cat([differenced, self.weights], 1))
        return residuals(predicted, self.values, self.weights, self.loss.logarithmic)

    def costs(self, channels: Tensor) -> Tensor:
        return self.loss.cost(self.scaled_errors(self.differences(channels))).sum(1)

    @property
    def cells(self) -> tuple[Flags, Ints]:
        return self.used, self.trajectories.schedule.sample_owner

    def errors(self, x: Tensor) -> Errors | None:
        solution = self.channels.solve(x, self.parameters(x))
        solution.outputs = self.scaled_errors(self.differences(solution.outputs))
        values = self.by_row(solution, len(self.timeline))
        return None if values is None else errors_of(values, self.targets, self.timeline)

    def _value(self, x: Tensor) -> Evaluation:
        solution = self.channels.solve(x, self.parameters(x))
        errors = self.scaled_errors(self.differences(solution.outputs))
        evaluation = self.evaluation(solution, self.loss.cost(errors).sum(), self.terms, x)
        evaluation.errors = plain_residuals(errors, self.loss, self.used, self.terms)
        return evaluation

    def _gradient(self, x: Tensor, indices: Ints | None) -> Evaluation:
        parameters, on_this_rank, schedule = (
            self.parameters(x),
            self.on_this_rank(indices),
            self.trajectories.schedule,
        )
        chosen = self.backend.placement.tensor(
            np.isin(schedule.sample_owner, np.arange(len(schedule)) if on_this_rank is None else on_this_rank)
        )
        with torch.enable_grad():
            channels = self.channels.solve(x, parameters).outputs.requires_grad_()
            total = torch.where(chosen, self.costs(channels), 0).sum()
            (cotangent,) = gradients(total, [channels])
        terms = self.terms if indices is None else float(self.terms_of[indices].sum())
        return self.evaluation(
            self.channels.gradient(x, parameters, None, cotangent),
            total.detach(),
            terms,
            x,
            with_gradient=True,
        )

    @property
    def differentiated(self) -> tuple[nn.Module, int]:
        return self.readout, self.observation.width

    def linearised(self, solution: Solution, x: Tensor) -> Evaluation:
        evaluation = self.evaluation(solution, self.costs(solution.outputs).sum(), self.terms, x)
        if evaluation.finite:
            assert solution.grad_weights is not None and solution.grad_parameters is not None
            differenced = self.differences(solution.outputs)
            outer = state_jacobian(self.scaled_errors, differenced)
            solution.grad_weights, solution.grad_parameters = (
                outer @ self.differences(by) for by in (solution.grad_weights, solution.grad_parameters)
            )
            solution.outputs = self.scaled_errors(differenced)
            evaluation.jacobian = weighted_jacobian(self, solution, self.loss, self.used, self.used.shape[1])
        return evaluation
