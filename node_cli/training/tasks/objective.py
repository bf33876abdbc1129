"""The mean over the trajectories of expressions of their ends and integrals, with no data to fit."""

from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from node_cli.data.dataset import TRAIN, Floats
from node_cli.diagnostic import bad_config
from node_cli.models.paths import PathExpressions
from node_cli.ode.problem import Ints, Problem
from node_cli.ode.solver import Solver
from node_cli.tensors import to_host, widened
from node_cli.training.backend import Backend
from node_cli.training.config import LossConfig
from node_cli.training.tasks.solving import SolvingTask, whole_trajectories
from node_cli.training.tasks.task import Evaluation, Scope
from node_cli.training.terms import Texts, integral_sizes, path_texts
from node_cli.training.timeline import Timeline
from node_cli.training.variables import Variables


class AlongPaths(SolvingTask):
    """Each trajectory is solved whole, as far as its last row in the split."""

    def __init__(
        self, variables: Variables, timeline: Timeline, backend: Backend, texts: Texts, split: int
    ) -> None:
        model, self.texts = variables.model, texts
        expressions = PathExpressions(model, backend.placement.tensor(0.0), texts)
        self.system, self.readout = model.readout(("paths", str(texts)), expressions.build)
        self.integral_sizes = integral_sizes(expressions)
        ends = (np.diff(timeline.owner, append=-1) != 0) | (np.diff(timeline.split, append=-1) != 0)
        ends &= timeline.split == split
        for key in expressions.integrands.values() if timeline.at_rest[ends].any() else ():
            message = "A trajectory ends with a row at t = inf, so an integral along it has no end."
            raise bad_config(key, message, "Use final(...), or give those rows a finite time.")
        for key in expressions.integrands.values() if (timeline.time < 0).any() else ():
            message = "A trajectory has rows before its start, which an integral along it would leave out."
            raise bad_config(key, message, "Start at or before the first row.")
        schedule, indices = timeline.schedule(ends, not backend.method.adaptive)
        trajectories = whole_trajectories(timeline, variables, schedule, indices)
        terms, table = np.ones(len(indices)), timeline.table()
        super().__init__(variables, backend, variables.space, trajectories, table, terms, split == TRAIN)

    def problem(self, readout: nn.Module, outputs: int) -> Problem:
        return replace(super().problem(readout, outputs), system=self.system)

    def bind(self, problem: Problem) -> Solver:
        """The error of the integrals is controlled too."""
        method = self.backend.method
        method = replace(method, sizes=method.sizes and method.sizes + self.integral_sizes)
        return replace(self.backend, method=method).bind(problem)

    def each(self, x: Tensor) -> Floats:
        """The mean of each expression."""
        solution = self.solver(self.readout, len(self.texts)).solve(x, self.parameters(x))
        return to_host(self.ranks.sum(widened(solution.outputs).sum(0))[0]) / self.terms

    def _value(self, x: Tensor) -> Evaluation:
        solution = self.solver(self.readout, len(self.texts)).solve(x, self.parameters(x))
        return self.evaluation(solution, solution.outputs.sum(), self.terms, x)

    def _gradient(self, x: Tensor, indices: Ints | None) -> Evaluation:
        return self.summed_gradient(self.solver(self.readout, len(self.texts)), x, indices)


class Objective(AlongPaths):
    """`loss.minimize`, and in the same solve the terms of `loss.add` that need one."""

    def __init__(
        self,
        variables: Variables,
        timeline: Timeline,
        backend: Backend,
        config: LossConfig,
        split: int,
        scope: Scope,
    ) -> None:
        if variables.model.dynamics is None:
            raise bad_config("loss", "loss=objective needs states.", "Use model=equations or model=custom.")
        if not (texts := path_texts(config, variables.model)):
            fix = "Set it to an expression of the final state, t and integral(...)."
            raise bad_config("loss.minimize", "loss=objective has nothing to minimise.", fix)
        if scope.segment:
            raise bad_config(
                "train.segment", "An objective has no data for segments to start from.", "Leave it out."
            )
        if scope.window:
            raise bad_config("train.stages", "An objective has no samples for a window.", "Leave it out.")
        super().__init__(variables, timeline, backend, texts, split)
