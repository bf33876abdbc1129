"""The penalty that keeps a network from fitting noise. See "The automatic penalty" in docs/numerics.md."""

import math

import numpy as np
from torch import Tensor

from node_cli.data.dataset import Floats
from node_cli.ode.problem import Ints
from node_cli.tensors import to_host
from node_cli.training.cost import Way
from node_cli.training.losses import Targets
from node_cli.training.misfit import NEGLIGIBLE, runs, worst_misfit
from node_cli.training.quantities import observed_quantities
from node_cli.training.tasks.differenced import DifferencedFit
from node_cli.training.tasks.fit import Fit
from node_cli.training.tasks.task import Task
from node_cli.training.timeline import Timeline
from node_cli.training.uncertainty import normal_equations, prior_spreads

_ORDER, _PLATEAU = 8, 0.3
_MOST_ELEMENTS = 64  # Of an array, that its noise is measured in.
_LEAST_NOISE = 1e-4  # As a share of a column's spread.
# The penalty with the most evidence still fits some noise. About this multiple comes nearest the truth.
_SMOOTHER = 4.0
_MEDIAN_NORMAL = 0.6745  # Of the size of a standard normal number.


def first_penalty(task: Task) -> float:
    """From a standard normal prior on each weight and the noise of the data. Zero if it has none."""
    if not (isinstance(task, Fit | DifferencedFit) and len(task.variables.unpenalised)):
        return 0.0
    if task.residual_variance:
        return _SMOOTHER * task.residual_variance
    if task.loss.weight is not None:  # The evidence below is that of a sum of squares.
        return 0.0
    return _SMOOTHER * float(task.targets.scored.sum(0) @ column_noises(task) ** 2) / task.terms**2


def column_noises(task: Fit | DifferencedFit) -> Floats:
    """The standard deviation of each observed column's noise, in the loss's scale. Zero if none shows."""
    timeline, targets = task.timeline, task.targets
    noises = np.zeros(targets.scored.shape[1])
    for quantity in observed_quantities(timeline.model):
        columns = quantity.columns[:: math.ceil(len(quantity.columns) / _MOST_ELEMENTS)]
        noises[quantity.columns] = np.median([_column_noise(timeline, targets, each) for each in columns])
    return noises


def noisy_states(task: Task) -> list[int]:
    """Those that are measured directly, with noise."""
    if not isinstance(task, Fit | DifferencedFit):
        return []
    observation = task.variables.model.observation
    noises = dict(zip(observation.names, column_noises(task), strict=True))
    return [state for state, name in observation.states.items() if noises[name]]


def _column_noise(timeline: Timeline, targets: Targets, column: int) -> float:
    rows = np.flatnonzero(targets.weights[:, column])
    rows = rows[
        (np.diff(timeline.time[rows], prepend=-1) != 0) | (np.diff(timeline.owner[rows], prepend=-1) != 0)
    ]
    values, weights = targets.values[rows, column], targets.weights[rows, column]
    return _noise(timeline.time[rows], values, weights, timeline.owner[rows])


def _noise(t: Floats, values: Floats, weights: Floats, trajectory: Ints) -> float:
    """Differences of a smooth signal shrink as their order rises. Those of noise level off."""
    order = min(_ORDER, int(np.bincount(trajectory, minlength=1).max()) - 1)
    if order < 4:
        return 0.0
    high, lower = (_differences(t, values, weights, trajectory, each) for each in (order, order - 2))
    visible = high > _LEAST_NOISE * values.std() * np.median(weights)
    return high if visible and high**2 > _PLATEAU * lower**2 else 0.0


def _differences(t: Floats, values: Floats, weights: Floats, trajectory: Ints, order: int) -> float:
    """The typical divided difference, scaled so that it would be the standard deviation of white noise."""
    times, samples, scales = (runs(each, trajectory, order + 1) for each in (t, values, weights))
    times = (times - times[:, :1]) / (times[:, -1:] - times[:, :1])
    factors = 1 / np.column_stack([np.delete(times[:, [j]] - times, j, 1).prod(1) for j in range(order + 1)])
    differences = (factors * samples).sum(1) / np.linalg.norm(factors / scales, axis=1)
    return float(np.median(np.abs(differences))) / _MEDIAN_NORMAL


def next_penalty(task: Task, x: Tensor) -> float | None:
    """MacKay's (1992) step towards the penalty with the most evidence. None if it cannot be worked out."""
    if (errors := task.errors(x)) is None or (
        errors.unexplained <= NEGLIGIBLE and task.workload.way != Way.EXACT
    ):
        return None
    if (equations := normal_equations(task, x)) is None:
        return None
    spreads, weights = prior_spreads(task, x, equations), task.variables.unpenalised
    decided = (to_host(spreads) > 0) * (1 - task.space.ridge * to_host(equations.variances(spreads)))
    count, misfit = np.isfinite(errors.values).sum(), worst_misfit(errors)
    variance = np.nansum(errors.values**2) / max(count - decided.sum(), 0.1 * count)
    variance = task.terms * task.residual_variance if task.residual_variance else variance
    if misfit is not None and misfit.patterned:  # Taking that for noise would only make the fit stiffer.
        variance /= misfit.ratio
    penalty = decided[weights].sum() * variance / (task.terms * np.sum(to_host(x)[weights] ** 2))
    return _SMOOTHER * float(penalty) if 0 < penalty < np.inf else None
