"""Fits that leave a run as it is: from any start, with any variables held."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from torch import Tensor

from node_cli import interrupt
from node_cli.training.optimizers.levenberg import LevenbergMarquardt
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.stages import DEFAULT_STEPS
from node_cli.training.tasks.task import Task

_LEAST_GAIN = 1e-5  # Of a step, in residual variances.


def refitted(task: Task, x: Tensor, noise: float, held: Sequence[int] = ()) -> tuple[float, Tensor]:
    """The lowest loss that is reached from x, and where. `noise` is a residual's variance."""
    if not math.isfinite(loss := task.value(x).loss):
        return math.inf, x
    tolerance = _LEAST_GAIN * noise / (abs(task.magnitude(loss)) or 1.0)
    optimizer = LevenbergMarquardt(task.holding(held, x), x, tolerance)
    with suppress(Stuck):  # Its last point is still its best.
        for _ in range(DEFAULT_STEPS["lm"]):
            interrupt.poll()
            optimizer.step(None)
            if optimizer.converged:
                break
    return task.value(optimizer.x).loss, optimizer.x


@contextmanager
def weights_kept(task: Task, like: Tensor) -> Iterator[None]:
    """An engine that calls the model's modules loads each point into them."""
    weights = task.variables.model.weights
    before = weights.flatten(weights.tensors, like)
    try:
        yield
    finally:
        with weights.lock:
            weights.load(before)
