"""One call of each of a model's functions at the start of the data, with its derivative."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from node_cli.checks.probing import observing, preserved
from node_cli.checks.rehearsal.device_mismatch import DeviceMismatch
from node_cli.checks.rehearsal.diagnostic_log import DiagnosticLog
from node_cli.checks.rehearsal.host_sync import HostSync
from node_cli.checks.rehearsal.module_call import first_loss
from node_cli.checks.rehearsal.operation_mode import OperationMode
from node_cli.checks.rehearsal.unsupported_dtype import UnsupportedDtype
from node_cli.data.dataset import TRAIN, Dataset
from node_cli.diagnostic import Diagnostic
from node_cli.engines.evaluator import Evaluator
from node_cli.engines.jacobians import gradients
from node_cli.engines.overwrites import naming_overwrites
from node_cli.models.custom import in_mode
from node_cli.models.model import Model
from node_cli.ode.problem import Problem
from node_cli.training.backend import Placement
from node_cli.training.simulation import simulation_problem
from node_cli.training.timeline import Timeline

_MOST_ROWS, _LATER_CALLS = 64, 24


class FirstCall:
    def __init__(self, model: Model, dataset: Dataset, placement: Placement) -> None:
        self.model, self.placement = model, placement
        self.timeline = Timeline(model, dataset)

    @cached_property
    def problem(self) -> Problem:
        return simulation_problem(self.timeline, self.placement)

    def total(self, moved: bool = False) -> tuple[Tensor, list[Tensor]]:
        """A weighted sum of all results, and its leaves: the state, then the weights.

        `moved` goes a little way from the start, where a state of zero can hide a whole term.
        """
        if self.model.own_loss:
            return first_loss(self.model, self.timeline.dataset, self.placement), self.model.weights.tensors
        evaluator, schedule, system = (
            Evaluator(self.problem, self.problem.args),
            self.problem.schedule,
            self.problem.system,
        )
        indices = np.arange(min(len(schedule), _MOST_ROWS))
        start, times = evaluator.start(indices)
        y = evaluator.y_of(start).detach()
        y = (1.1 * y + 0.1 if moved else y.clone()).requires_grad_()
        context, t = evaluator.context(indices, schedule.first_row[indices]), schedule.start[indices]
        results = [times, evaluator.field(context, t, y)]
        if system.conditions is not None:
            results.append(evaluator.conditions(context, t, y))
        for action in (event.action for event in system.events if event.action is not None):
            with suppress(Exception):  # An action may raise at a state where it would never fire.
                results.append(evaluator.call(action, "event", context, t, y))
        results += [start, evaluator.call(self.model.observation.channels, "observe", context, t, y)]
        results += [self.model.penalty()] if self.model.penalty else []
        flat = torch.cat([result.flatten() for result in results])
        factors = self.placement.tensor(np.random.default_rng(0).uniform(0.5, 1.5, len(flat)))
        return (flat * factors).sum(), [y, *system.weights.tensors]

    @contextmanager
    def as_in_training(self) -> Iterator[None]:
        with preserved(self.model, self.placement), in_mode(self.model, training=True), torch.enable_grad():
            yield

    def derivatives(self, moved: bool = False) -> list[Tensor]:
        total = partial(self.total, moved)
        with self.as_in_training(), naming_overwrites(total):
            return gradients(*total())

    def along_data(self) -> None:
        """Differentiate the field at measured states, to run the branches that the start does not take."""
        if self.model.own_loss:
            return
        timeline, evaluator = self.timeline, Evaluator(self.problem, self.problem.args)
        states = timeline.columns(self.model.states)
        whole = np.flatnonzero(np.isfinite(states).all(1) & (timeline.split == TRAIN))
        with self.as_in_training():
            for rows in whole[:: 1 + len(whole) // _LATER_CALLS, None]:
                y = self.placement.tensor(states[rows]).requires_grad_()
                context = evaluator.context(timeline.owner[rows], rows)
                slope = partial(evaluator.field, context, timeline.time[rows], y)
                with naming_overwrites(slope):
                    gradients(slope().sum(), [y, *self.model.weights.tensors])


@contextmanager
def watching_dtypes() -> Iterator[list[Diagnostic]]:
    """Apply only the dtype rules, which hold on every device. The yielded list fills as the block runs."""
    log = DiagnosticLog("cpu")
    dtypes = UnsupportedDtype(log)
    with (
        OperationMode(log, DeviceMismatch(log), dtypes, HostSync(log)),
        observing(dtypes.finish_call),
    ):
        yield log.findings
