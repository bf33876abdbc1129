"""Standard errors and correlations of the named parameters, from the Jacobian at the fit."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.data.dataset import Floats
from node_cli.phases import phase
from node_cli.tensors import to_host, widened
from node_cli.training.linearisation import Linearisation
from node_cli.training.tasks.task import Task
from node_cli.training.timeline import Flags

# A little ridge, on a unit diagonal, turns a direction that the data cannot see into a huge, finite variance.
RIDGE, _MOST_INFLATION = 1e-12, 1e8
FIRMER = 100 * RIDGE
_MOST_CORRELATED = 60
ROUGHEST = 1e-3  # The error of a Jacobian that standard errors are still taken from.


@dataclass(frozen=True)
class Uncertainty:
    stderr: dict[str, float] = field(default_factory=dict)  # Only where it is defined.
    correlations: dict[str, dict[str, float]] | None = None
    # Other variables can make up for any change in these.
    inseparable: list[str] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)
    withheld: str | None = None  # Why there are no errors, if it is for their cost or their accuracy.
    freedom: float = 0.0  # The residuals' degrees of freedom.
    absorbed: float = 1.0  # The factor on a likelihood's variances, for the noise that the fit took up.
    widened: dict[str, float] = field(default_factory=dict)  # By what factor, for noise of unequal size.


def on_bounds(task: Task, x: Tensor) -> Flags:
    tensor = task.backend.placement.tensor
    return to_host((x <= tensor(task.space.low)) | (x >= tensor(task.space.high))).astype(bool)


def normal_equations(task: Task, x: Tensor) -> Linearisation | None:
    """None if the task has no residuals, if the equations would be too large, or if they are not finite."""
    if not task.residuals or not len(x) or task.workload.why_no_equations():
        return None
    with phase("Linearising the fit"):
        if (jacobian := task.jacobian(x).jacobian) is None:
            return None
        equations = Linearisation(jacobian, task.space, task.ranks, for_steps=False)
    return equations if equations.diagonal.isfinite().all() else None


def prior_spreads(task: Task, x: Tensor, equations: Linearisation, least: float = RIDGE) -> Tensor:
    """One over the root of each variable's ridge. It is zero for one that is held, or that has no effect."""
    diagonal, ridge = to_host(equations.diagonal), task.space.ridge
    free = ~on_bounds(task, x) & (diagonal + ridge > 0)
    spreads = free / np.sqrt(np.where(free, ridge + least * diagonal, 1))
    return torch.from_numpy(spreads).to(equations.diagonal.device)


def held_by_ridge(variances: Floats, firmer: Floats) -> NDArray[np.bool_]:
    """A variance that the FIRMER ridge cuts tenfold is held by the ridge alone, and so is infinite."""
    return variances > 10 * np.abs(firmer)


def residual_variance(
    task: Task, equations: Linearisation, spreads: Tensor, variances: Floats
) -> tuple[float | None, float]:
    """That, if it can be told, and the residuals' degrees of freedom. `variances` are the variables'."""
    # A penalised weight is only partly free: it counts by the share of it that the data decides.
    freedom = float(task.residuals - ((to_host(spreads) > 0) * (1 - task.space.ridge * variances)).sum())
    (squares,) = task.ranks.sum(equations.residuals.square().sum())
    return task.residual_variance or (float(squares) / freedom if freedom > 0 else None), freedom


class Allowance(NamedTuple):
    """For a likelihood's noise being estimated from the same data."""

    factor: float = 1.0  # On variances. It is infinite if no residual is left to tell the noise by.
    freedom: float = math.inf


def allowance(task: Task, equations: Linearisation, spreads: Tensor, variances: Floats) -> Allowance:
    """As least squares divides by n - p. Of the noise's own values, all but one count among the p."""
    if not (share := task.share_of_trained_noise):
        return Allowance()
    # Each value counts by the share of it that the data decide, rather than a prior, a penalty or the ridge.
    free, priors = to_host(spreads) > 0, 0 if equations.stiffness is None else to_host(equations.stiffness)
    decided = free * (1 - variances * (priors + np.where(free, to_host(spreads), 1) ** -2))
    left = task.terms - max(float(decided[: task.variables.size].clip(0, 1).sum()) - 1, 0)
    if not left > 0.5:
        return Allowance(math.inf, 0.0)
    return Allowance(1 + share * (task.terms / left - 1), left / share)  # Satterthwaite's, for the rest.


def uncertainty(task: Task, x: Tensor, equations: Linearisation) -> Uncertainty:
    """Network weights count as unknowns too, with their penalty as a prior."""
    if not equations.error <= ROUGHEST:
        return Uncertainty(withheld="its Jacobian could not be taken accurately enough from differences")
    listed, shared = task.variables.listed, task.variables.shared
    wide = prior_spreads(task, x, equations)
    diagonal, free = to_host(equations.diagonal), to_host(wide) > 0
    variances = to_host(equations.variances(wide))
    inseparable = variances * diagonal > _MOST_INFLATION
    if inseparable[list(listed.values())].any():  # The ridge on those may be all that holds another one.
        firmer = to_host(equations.variances(prior_spreads(task, x, equations, FIRMER)))
        inseparable |= held_by_ridge(variances, firmer)
    # Errors in the columns make them look independent, so a variance that they could explain is not given.
    blurred = variances * diagonal * (10 * equations.error) ** 2 > 1
    variance, freedom = residual_variance(task, equations, wide, variances)
    absorbed = allowance(task, equations, wide, variances).factor
    variance = None if variance is None or absorbed == math.inf else variance * absorbed
    known = {
        name: i
        for name, i in listed.items()
        if free[i] and not (inseparable[i] or blurred[i]) and np.isfinite(variances[i])
    }
    stderr = {
        name: float(np.sqrt(variances[i] * variance)) for name, i in known.items() if variance is not None
    }
    return Uncertainty(
        stderr,
        _correlations(equations, wide, {name: i for name, i in listed.items() if free[i]}, shared),
        [name for name, i in listed.items() if free[i] and inseparable[i]],
        [name for name, i in listed.items() if diagonal[i] == 0],
        freedom=freedom,
        absorbed=absorbed,
    )


def shifts(task: Task, x: Tensor, equations: Linearisation) -> dict[str, float]:
    """How far a Gauss-Newton step would move each listed variable."""
    wide, here = prior_spreads(task, x, equations), widened(x)
    start = -here.new_tensor(task.space.ridge) * here * wide**2
    step = to_host(equations.damped(wide)(equations.residuals, torch.zeros_like(here), start))
    return {name: abs(float(step[i])) for name, i in task.variables.listed.items()}


def _correlations(
    equations: Linearisation, inverse_root: Tensor, listed: dict[str, int], shared: int
) -> dict[str, dict[str, float]] | None:
    if len(listed) > _MOST_CORRELATED:
        listed = {name: i for name, i in listed.items() if i < shared}
    if not 0 < len(listed) <= _MOST_CORRELATED:
        return None
    places = torch.tensor(list(listed.values())).to(inverse_root.device)
    return correlation_table(list(listed), to_host(equations.covariances(inverse_root, places)))


def correlation_table(names: list[str], covariance: Floats) -> dict[str, dict[str, float]]:
    spread = np.sqrt(covariance.diagonal())
    rows = np.clip(covariance / np.outer(spread, spread), -1, 1).tolist()
    return {name: dict(zip(names, row, strict=True)) for name, row in zip(names, rows, strict=True)}
