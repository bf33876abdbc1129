"""Plain regression from some columns to others, with no solver."""

import numpy as np
import torch
from torch import Tensor

from node_cli.data.dataset import TRAIN
from node_cli.diagnostic import bad_config, bad_data
from node_cli.engines.jacobians import gradients, weight_jacobian
from node_cli.ode.problem import Ints
from node_cli.ode.site import calling
from node_cli.ode.system import Point
from node_cli.training.backend import Backend
from node_cli.training.config import LossConfig
from node_cli.training.least_squares import Jacobian
from node_cli.training.losses import build_loss, plain_residuals, root_weights
from node_cli.training.simulation import row_points
from node_cli.training.tasks.fit import scored_targets
from node_cli.training.tasks.readouts import Residuals
from node_cli.training.tasks.task import Evaluation, Scope, Task
from node_cli.training.timeline import Timeline
from node_cli.training.variables import Variables


class Regression(Task):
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
            raise bad_config(
                "train.segment", "This model solves nothing, so it has no segments.", "Leave it out."
            )
        super().__init__(variables, backend, variables.space, penalised=split == TRAIN)
        model, self.loss, tensor = variables.model, build_loss(config), backend.placement.tensor
        targets = scored_targets(config, timeline, split, scope.window)
        rows = np.flatnonzero(targets.scored.any(1))
        for row, cell in np.argwhere(np.isnan(timeline.columns(model.layout.cells)[rows])):
            trajectory, line = timeline.locate(rows[row])
            raise bad_data(
                f"The input '{model.layout.cells[cell]}' is empty.",
                "Fill in the cell.",
                trajectory.file,
                line,
            )
        used = targets.scored[rows]
        self.terms_of = self.loss.counts(used)
        self.units, self.terms, self.residuals = len(rows), int(self.terms_of.sum()), int(used.sum())
        if split == TRAIN and self.units >= backend.ranks.count:
            self.ranks = backend.ranks
        rows = rows[self.ranks.share(self.units)]
        table = tensor(timeline.table(targets.values, targets.weights)[rows])
        self.points = _select(row_points(timeline, backend.placement), tensor(rows))._replace(row=table)
        self.readout, self.weights = Residuals(model, self.loss, jumps=False), model.weights
        self.used = targets.scored[rows]
        self.t, self.names = (
            timeline.t[rows],
            np.array([each.id for each in timeline.trajectories])[timeline.owner[rows]],
        )

    def errors_at(self, x: Tensor, indices: Ints | None = None) -> Tensor:
        self.weights.load(x)
        rows = slice(None) if indices is None else indices
        points = (
            self.points if indices is None else _select(self.points, self.backend.placement.tensor(indices))
        )
        with calling("observe", self.t[rows], self.names[rows]) as call:
            call.result = errors = self.readout(points)
        return errors  # type: ignore[no-any-return]

    def loss_of(self, errors: Tensor) -> float:
        return self.loss.cost(errors).sum().item() / self.terms

    def _value(self, x: Tensor) -> Evaluation:
        with torch.no_grad():
            errors = self.errors_at(x)
        plain = plain_residuals(errors, self.loss, self.used, self.terms)
        return self.across_ranks(Evaluation(self.loss_of(errors), errors=plain), x)

    def _gradient(self, x: Tensor, indices: Ints | None) -> Evaluation:
        terms = self.terms if indices is None else float(self.terms_of[indices].sum())
        with torch.enable_grad():
            loss = self.loss.cost(self.errors_at(x, self.on_this_rank(indices))).sum() / terms
            gradient = self.weights.flatten(gradients(loss, self.weights.tensors), x)
        return self.across_ranks(Evaluation(loss.item(), gradient), x)

    def _jacobian(self, x: Tensor) -> Evaluation:
        with torch.no_grad():
            errors = self.errors_at(x)
        factor, used = (
            root_weights(errors, self.loss, errors.shape[1], self.terms),
            torch.from_numpy(self.used),
        )
        shared = (
            weight_jacobian(self.readout, self.points, self.weights, errors.shape[1]) * factor[..., None]
        )[used]
        jacobian = Jacobian(
            (errors * factor)[used], shared, shared[:, :0], np.zeros((len(shared), 0), np.int64)
        )
        return self.across_ranks(Evaluation(self.loss_of(errors), jacobian=jacobian), x)


def _select(points: Point, rows: Tensor) -> Point:
    return Point(*(part.index_select(0, rows) if part.dim() else part for part in points))
