"""Whether the point that an optimiser ended on is a minimum, and how well it fits."""

from enum import StrEnum
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from node_cli.tensors import to_host, widened
from node_cli.training.cost import FEW_STATES, Way
from node_cli.training.linearisation import Linearisation
from node_cli.training.misfit import NEGLIGIBLE, Errors, Grade, Misfit, worst_misfit
from node_cli.training.observed import as_observed
from node_cli.training.tasks.task import Task
from node_cli.training.uncertainty import Uncertainty, normal_equations, on_bounds, uncertainty
from node_cli.training.unequal_noise import allowing_for_noise

_DAMPING = 1e-8  # On a unit diagonal. It leaves out directions that only rounding decides.
# In residual variances. A shortfall of s puts the minimum about sqrt(s) standard errors away.
_AT_MINIMUM, _NEAR_MINIMUM = 0.01, 2.0


class StopReason(StrEnum):
    CONVERGED = "converged"
    NOISE_LEVEL = "noise-level"
    VALIDATION = "validation"
    STEPS = "steps"
    FAILED_SOLVES = "failed-solves"
    STALLED = "stalled"
    NOTHING_TO_TRAIN = "nothing-to-train"

    @property
    def converged(self) -> bool:
        return self not in (StopReason.STEPS, StopReason.FAILED_SOLVES, StopReason.STALLED)


class Review:
    """`ending` is why the optimiser believes that it stopped. Each figure is computed when first read."""

    def __init__(self, task: Task, x: Tensor, ending: StopReason) -> None:
        self.task, self.x, self.ending = task, x, ending

    @cached_property
    def errors(self) -> Errors | None:
        return self.task.errors(self.x)

    @cached_property
    def misfit(self) -> Misfit | None:
        return None if self.errors is None else worst_misfit(self.errors)

    @property
    def grade(self) -> Grade:
        return Grade.GOOD if self.misfit is None else self.misfit.grade

    @property
    def exact(self) -> bool:
        return self.errors is not None and self.errors.unexplained <= NEGLIGIBLE

    @property
    def is_unfinished(self) -> bool:
        """With many states, a Jacobian is too dear to take only to learn that there is far to go."""
        many = bool(self.task.residuals) and self.task.workload.states > FEW_STATES
        return many and not self.ending.converged and self.grade == Grade.POOR

    @cached_property
    def equations(self) -> Linearisation | None:
        return None if self.is_unfinished else normal_equations(self.task, self.x)

    @cached_property
    def uncertainty(self) -> Uncertainty:
        task = self.task
        if not (task.variables.listed and task.residuals) or self.is_unfinished:
            return Uncertainty()
        if self.equations is None:
            return Uncertainty(withheld=task.workload.why_no_equations())
        return uncertainty(task, self.x, self.equations)

    @cached_property
    def reported_uncertainty(self) -> Uncertainty:
        """By a likelihood's own curvature. Least squares allows for unequal noise, if there is no pattern."""
        errors = self.uncertainty
        if not errors.stderr or self.equations is None:
            return errors
        if self.task.residual_variance:
            return as_observed(self.task, self.x, self.equations, errors) if self.near_minimum else errors
        if self.exact or self.grade >= Grade.IMPERFECT:
            return errors
        return allowing_for_noise(self.task, self.x, self.equations, errors)

    @cached_property
    def shortfall(self) -> float | None:
        """What a Gauss-Newton step would take off the sum of squares, in residual variances.

        None with a network, which can always fit a little more of the noise.
        """
        task = self.task
        if not task.space.named.all() or self.equations is None:
            return None
        (squares,) = task.ranks.sum(self.equations.residuals.square().sum())
        freedom = max(task.residuals - len(task.space), 1)
        variance = task.residual_variance or float(squares) / freedom or 1.0
        shortfall = _gauss_newton_gain(task, self.x, self.equations, variance) / variance
        # With no noise, what is left is the solver's own error, which has no smooth minimum.
        floor = max(NEGLIGIBLE / 100, (10 * task.backend.method.rtol) ** 2)
        if self.errors is not None and shortfall / freedom * self.errors.unexplained < floor:
            return 0.0
        return shortfall

    @cached_property
    def stop_reason(self) -> StopReason:
        ending = self.ending
        if ending == StopReason.NOTHING_TO_TRAIN:
            return ending
        if self.shortfall is not None:
            if self.shortfall <= (_AT_MINIMUM if ending == StopReason.STEPS else _NEAR_MINIMUM):
                return StopReason.CONVERGED
            return StopReason.STALLED if ending == StopReason.CONVERGED else ending
        if self.exact and self.task.workload.way != Way.EXACT:  # The optimiser stops there.
            return StopReason.NOISE_LEVEL
        only_noise = self.misfit is not None and self.grade <= Grade.SUSPECT and not self.misfit.patterned
        # Residuals that are noise say nothing of how far a term along the paths has yet to fall.
        only_noise &= not (self.task.added and self.task.added.along_paths)
        return StopReason.NOISE_LEVEL if only_noise and not ending.converged else ending

    @property
    def near_minimum(self) -> bool:
        """Near enough for standard errors to mean something."""
        if self.shortfall is not None:
            return self.shortfall <= _NEAR_MINIMUM
        return self.stop_reason.converged or (self.ending == StopReason.STEPS and self.grade < Grade.POOR)


def _gauss_newton_gain(task: Task, x: Tensor, equations: Linearisation, variance: float) -> float:
    """The linear model would take a value on a log scale through zero, so it is trusted for a factor of e."""
    here, slope, diagonal = (to_host(each) for each in (x, equations.half_gradient, equations.diagonal))
    outward = np.where(here - task.space.low < task.space.high - here, slope > 0, slope < 0)
    held = (on_bounds(task, x) & outward) | (diagonal == 0)
    damping, logs = _DAMPING * diagonal, task.space.logarithmic
    damping[logs] += variance / np.maximum(here[logs] ** 2, 1e-300)
    scale = torch.from_numpy(~held / np.sqrt(np.where(held, 1, damping)))
    zero = torch.zeros_like(widened(x))
    step = equations.damped(scale.to(zero.device))(equations.residuals, zero, zero)
    gain = -float(2 * equations.half_gradient @ step + equations.curvature(step))
    return gain if np.isfinite(gain) else 0.0
