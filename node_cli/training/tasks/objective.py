"""Minimises an expression of the final state and time, with no data to fit."""

import numpy as np
from torch import Tensor

from node_cli.data.dataset import TRAIN
from node_cli.diagnostic import bad_config
from node_cli.ode.problem import Ints
from node_cli.training.backend import Backend
from node_cli.training.config import LossConfig
from node_cli.training.tasks.solving import SolvingTask, whole_trajectories
from node_cli.training.tasks.task import Evaluation, Scope
from node_cli.training.timeline import Timeline
from node_cli.training.variables import Variables


class Objective(SolvingTask):
    def __init__(
        self,
        variables: Variables,
        timeline: Timeline,
        backend: Backend,
        config: LossConfig,
        split: int,
        scope: Scope,
    ) -> None:
        model, function_of = variables.model, variables.model.function_of
        if config.minimize is None:
            raise bad_config(
                "loss.minimize",
                "loss=objective has nothing to minimise.",
                "Set it to an expression of the final state and t.",
            )
        if function_of is None:
            raise bad_config("loss", "loss=objective needs named states.", "Use model=equations.")
        if scope.segment:
            raise bad_config(
                "train.segment", "An objective has no data for segments to start from.", "Leave it out."
            )
        if scope.window:
            raise bad_config("train.stages", "An objective has no samples for a window.", "Leave it out.")
        self.readout = model.readout(
            ("objective", str(config.minimize)), lambda: function_of([(config.minimize, "loss.minimize")])
        )
        ends = (np.diff(timeline.owner, append=-1) != 0) | (np.diff(timeline.split, append=-1) != 0)
        final = ends & (timeline.split == split)
        schedule, indices = timeline.schedule(final, not backend.method.adaptive)
        trajectories = whole_trajectories(timeline, variables, schedule, indices)
        super().__init__(
            variables,
            backend,
            variables.space,
            trajectories,
            timeline.table(),
            np.ones(len(indices)),
            split == TRAIN,
        )

    def _value(self, x: Tensor) -> Evaluation:
        solution = self.solver(self.readout, 1).solve(x, self.parameters(x))
        return self.evaluation(solution, solution.outputs.sum(), self.terms, x)

    def _gradient(self, x: Tensor, indices: Ints | None) -> Evaluation:
        return self.summed_gradient(self.solver(self.readout, 1), x, indices)
