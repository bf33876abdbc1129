"""A likelihood's observed information, from differences of its gradient. See docs/numerics.md."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from node_cli.data.dataset import Floats
from node_cli.ode.problem import Ints
from node_cli.phases import tracked
from node_cli.tensors import to_host
from node_cli.training.cost import FEW_STATES
from node_cli.training.linearisation import Linearisation
from node_cli.training.tasks.task import Task
from node_cli.training.uncertainty import FIRMER, RIDGE, Uncertainty, correlation_table, prior_spreads

_MOST_VARIABLES = 50  # Each takes two gradients.
_STEP = 0.02  # In standard errors.
# Beside the Gauss-Newton curvature, which is 1 in every direction:
_MOST_ASYMMETRY, _LEAST_CURVATURE = 0.02, 0.05


def observed_covariance(task: Task, x: Tensor, equations: Linearisation) -> Floats | None:
    """Of all variables. None where the Gauss-Newton curvature must serve."""
    variance = task.residual_variance
    small = len(x) <= _MOST_VARIABLES and task.workload.states <= FEW_STATES
    if not (variance and task.twice_differentiable and small and task.space.named.all()):
        return None
    if (axes := _axes(task, x, equations)) is None:
        return None
    moves = _STEP * math.sqrt(variance) * axes.T
    bends = np.array([_bend(task, x, move) for move in tracked("Taking the curvature", list(moves))])
    curvature = bends @ axes / (2 * _STEP * math.sqrt(variance))  # J'J is half of the loss's Hessian.
    if not np.abs(curvature - curvature.T).max() < _MOST_ASYMMETRY:  # The differences are noise.
        return None
    values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
    if values[0] < _LEAST_CURVATURE:
        return None
    root = axes @ vectors / np.sqrt(values)
    return np.asarray(variance * root @ root.T)


def _axes(task: Task, x: Tensor, equations: Linearisation) -> Floats | None:
    """Columns along which the Gauss-Newton curvature is the identity. None if some direction has none."""
    spreads = [prior_spreads(task, x, equations, ridge) for ridge in (RIDGE, FIRMER)]
    if not len(free := np.flatnonzero(to_host(spreads[0]))):
        return None
    chosen = torch.from_numpy(free).to(spreads[0].device)
    loose, firm = (to_host(equations.covariances(each, chosen)) for each in spreads)
    if not np.allclose(loose.diagonal(), firm.diagonal(), rtol=0.01, atol=0):
        return None
    sizes, axes = np.sqrt(loose.diagonal()), np.zeros((len(x), len(free)))
    values, vectors = np.linalg.eigh(loose / np.outer(sizes, sizes))
    axes[free] = sizes[:, None] * vectors * np.sqrt(np.abs(values))
    return axes


def _bend(task: Task, x: Tensor, move: Floats) -> Floats:
    """The Hessian times `move`, by a central difference that stays well inside the bounds."""
    here, space = to_host(x), task.space
    room = np.minimum(here - space.low, space.high - here)
    room[space.logarithmic] = np.minimum(room, here / 10)[space.logarithmic]
    share = (room[move != 0] / np.abs(move[move != 0]) / 2).min(initial=1.0)
    ends = [task.gradient(task.backend.placement.tensor(here + way * share * move)) for way in (1, -1)]
    ahead, behind = (to_host(e.gradient) if e.finite and e.gradient is not None else np.nan for e in ends)
    return np.asarray((ahead - behind) / (2 * share) + 0 * move)


def as_observed(task: Task, x: Tensor, equations: Linearisation, errors: Uncertainty) -> Uncertainty:
    """With the standard errors and correlations of the observed information, where that can be had."""
    if not errors.stderr or (covariance := observed_covariance(task, x, equations)) is None:
        return errors
    listed, sizes = task.variables.listed, np.sqrt(covariance.diagonal())
    names = list(errors.correlations or ())
    places: Ints = np.array([listed[name] for name in names], np.int64)
    correlations = correlation_table(names, covariance[np.ix_(places, places)])
    stderr = {name: math.sqrt(errors.absorbed) * float(sizes[listed[name]]) for name in errors.stderr}
    return replace(errors, stderr=stderr, correlations=correlations or None)
