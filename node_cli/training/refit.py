"""Fits that leave a run as it is, for profiles and bands: from any start, with any variables held."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.data.dataset import Floats
from node_cli.tensors import to_host
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.planner import or_infinite
from node_cli.training.stages import DEFAULT_STEPS, Stage
from node_cli.training.tasks.task import Task
from node_cli.training.uncertainty import normal_equations, prior_spreads, residual_variance


@dataclass(frozen=True)
class Fitted:
    x: Tensor
    loss: float  # Infinite if the start cannot be solved.
    steps: int
    converged: bool


def fit(task: Task, start: Tensor, held: Sequence[int] = (), steps: int | None = None) -> Fitted:
    """The variables at the `held` positions stay as they are in `start`."""
    name = "lm" if task.residuals and not task.hooks and not task.workload.why_not_lm() else "lbfgs"
    stage, taken = Stage(name, DEFAULT_STEPS[name] if steps is None else steps), 0
    optimizer = stage.build(task.holding(held, start), start.clone())
    with _weights_kept(task, start):
        try:
            while taken < stage.steps and not optimizer.converged:
                interrupt.poll()
                optimizer.step(None)
                taken += 1
        except Stuck:
            pass  # It has not converged, and its last point is still its best.
        x = optimizer.final()
        return Fitted(x, or_infinite(task.value(x).loss), taken, optimizer.converged)


def covariance(task: Task, x: Tensor, positions: Sequence[int]) -> Floats | None:
    """Among these variables at a minimum, and of the logarithm of each that has a log scale.

    One that is on a bound or has no effect has a row of zeros. None if the fit cannot be linearised.
    """
    with _weights_kept(task, x):
        if (equations := normal_equations(task, x)) is None:
            return None
    spreads, places = prior_spreads(task, x, equations), np.array(positions, np.int64)
    variance, _ = residual_variance(task, equations, spreads, to_host(equations.variances(spreads)))
    natural = to_host(equations.covariances(spreads, torch.from_numpy(places).to(spreads.device)))
    units = np.where(np.isin(places, task.space.logarithmic), to_host(x)[places], 1)
    return None if variance is None else variance * natural / np.outer(units, units)


@contextmanager
def _weights_kept(task: Task, like: Tensor) -> Iterator[None]:
    """An engine that calls the model's modules loads each point into them."""
    weights = task.variables.model.weights
    before = weights.flatten(weights.tensors, like)
    try:
        yield
    finally:
        with weights.lock:
            weights.load(before)
