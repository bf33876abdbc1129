"""A fit as a statistical estimate: what profiles and bands start from."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from node_cli.data.dataset import Floats
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, bad_config
from node_cli.ode.problem import Ints
from node_cli.tensors import to_host
from node_cli.training.linearisation import Linearisation
from node_cli.training.observed import observed_covariance
from node_cli.training.refit import weights_kept
from node_cli.training.tasks.task import Task
from node_cli.training.uncertainty import (
    Allowance,
    allowance,
    normal_equations,
    prior_spreads,
    residual_variance,
)


@dataclass(frozen=True)
class Estimate:
    task: Task
    x: Tensor
    loss: float
    equations: Linearisation
    variances: Floats  # Of each variable, by the curvature. Zero on a bound, or without effect.
    noise: float  # A residual's variance, as a share of the loss: the unit of a chi-squared.
    allowance: Allowance  # Least squares has its factor in `noise` already.

    @classmethod
    def at(cls, task: Task, x: Tensor) -> Estimate:
        if (equations := normal_equations(task, x)) is None:
            why = task.workload.why_no_equations() or "its derivatives are not finite"
            raise no_intervals(f"The fit's curvature cannot be had: {why}.", "Use an ensemble of seeds.")
        spreads = prior_spreads(task, x, equations)
        variances = to_host(equations.variances(spreads))
        noise, freedom = residual_variance(task, equations, spreads, variances)
        allowed = (
            allowance(task, equations, spreads, variances)
            if task.residual_variance
            else Allowance(1, freedom)
        )
        if not noise or not allowed.freedom:
            message = "The fit leaves no residuals from which to tell the noise."
            raise no_intervals(
                message, "Add data, or state the noise under loss.noise, with loss=likelihood."
            )
        return cls(task, x, task.value(x).loss, equations, allowed.factor * noise * variances, noise, allowed)

    def reach(self, level: float) -> float:
        """In standard errors either way: Student's t, or the normal quantile if the noise is known."""
        tail, freedom = (1 + level) / 2, self.allowance.freedom
        return float(stdtrit(freedom, tail) if freedom < math.inf else ndtri(tail))

    def threshold(self, level: float) -> float:
        """The deviance at an interval's ends. Estimated noise grows with the misfit, whence the logarithm."""
        square, (factor, freedom) = self.reach(level) ** 2, self.allowance
        if not self.task.share_of_trained_noise:
            return square
        return factor * freedom * math.log1p(square / freedom)

    def covariances(self, chosen: Ints, ridge: float) -> Floats:
        """With this ridge on a unit diagonal, which keeps it finite where the data see nothing."""
        if self._observed is not None:
            return self.allowance.factor * self._observed[np.ix_(chosen, chosen)]
        spreads = prior_spreads(self.task, self.x, self.equations, ridge)
        found = self.equations.covariances(spreads, torch.from_numpy(chosen).to(spreads.device))
        return self.allowance.factor * self.noise * to_host(found)

    @cached_property
    def _observed(self) -> Floats | None:
        with weights_kept(self.task, self.x):
            return observed_covariance(self.task, self.x, self.equations)

    @property
    def without_effect(self) -> Ints:
        return np.flatnonzero(to_host(self.equations.diagonal) + self.task.space.ridge == 0)


def check_level(level: float, key: str) -> None:
    if not 0 < level < 1:
        raise bad_config(key, f"The level is {level:g}.", "Give a share between 0 and 1, such as 0.95.")


def no_intervals(message: str, fix: str) -> DiagnosticError:
    return DiagnosticError(Diagnostic(Code.BAD_RUN, message, fix))
