"""The stages of one explicit Runge-Kutta or ESDIRK step, for any right-hand side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from node_cli.engines.eager.linear_solver import LinearSolver
from node_cli.engines.jacobians import state_jacobian
from node_cli.ode.problem import Floats
from node_cli.ode.rules import NEWTON_ITERATIONS
from node_cli.ode.tableau import Tableau

Rate = Callable[[float, Tensor], Tensor]  # Of theta, the fraction of the step, and a state.
StepSize = float | Tensor  # One for all rows, or a column.


@dataclass(frozen=True)
class Newton:
    # For the leading states. Newton has converged when its correction is below this, in the mean square.
    scale: Tensor
    jacobian: Rate | None = None  # By default, autograd's.
    free: Tensor | None = None  # If given, only these states are solved for.


@dataclass
class Stages:
    tableau: Tableau
    y: Tensor
    h: StepSize
    slopes: list[Tensor]
    states: list[Tensor]
    converged: Tensor | None = None
    y_next: Tensor = field(init=False)

    def combine(self, weights: Floats) -> Tensor:
        """y + h * the weighted sum of the slopes so far"""
        change = _weighted_sum(weights, self.slopes)
        if change is None:
            return self.y
        if isinstance(self.h, Tensor):
            return torch.addcmul(self.y, change[0], self.h, value=change[1])
        return torch.add(self.y, change[0], alpha=self.h * change[1])

    def error_estimates(self) -> list[Tensor]:
        """The embedded estimate of the local error, and the coarser one if the tableau has it."""
        rows = (self.tableau.error, self.tableau.coarse_error)
        return [self.change(weights) for weights in rows if weights is not None]

    def change(self, weights: Floats) -> Tensor:
        """h * the weighted sum of the slopes"""
        total, factor = _weighted_sum(weights, self.slopes) or (self.slopes[0], 0.0)
        return total * (self.h * factor)

    def select(self, take: Callable[[Tensor], Tensor]) -> Stages:
        h = take(self.h) if isinstance(self.h, Tensor) else self.h
        chosen = Stages(self.tableau, take(self.y), h, [take(slope) for slope in self.slopes], [])
        chosen.y_next = take(self.y_next)
        return chosen

    def weighted(self, weights: Tensor) -> Tensor:
        """The slopes, summed with different weights in each row."""
        return (torch.stack(self.slopes, 1) * weights[:, :, None]).sum(1)


def _weighted_sum(weights: Floats, slopes: Sequence[Tensor]) -> tuple[Tensor, float] | None:
    """As a tensor and a factor still to be applied, which saves an operation."""
    terms = [(slope, weight) for slope, weight in zip(slopes, weights.tolist(), strict=False) if weight]
    if not terms:
        return None
    total, factor = terms[0]
    for slope, weight in terms[1:]:
        total = torch.add(total, slope, alpha=weight / factor)
    return total, factor


def take_step(
    tableau: Tableau,
    rate: Rate,
    y: Tensor,
    h: StepSize,
    fsal: Tensor | None = None,
    newton: Newton | None = None,
) -> Stages:
    """`fsal` is the slope at `y`, if the step before ended with it. An implicit tableau needs `newton`."""
    stages = Stages(tableau, y, h, [rate(0.0, y) if fsal is None else fsal], [y])
    if newton is None:
        explicit_stages(stages, rate)
    else:
        _Esdirk(stages, rate, newton).esdirk_stages()
    stages.y_next = stages.states[tableau.fsal] if tableau.fsal >= 0 else stages.combine(tableau.b)
    return stages


def explicit_stages(stages: Stages, rate: Rate) -> None:
    tableau = stages.tableau
    assert not tableau.implicit
    for weights, theta in zip(tableau.a[1:], tableau.c[1:].tolist(), strict=True):
        stages.states.append(stages.combine(weights))
        stages.slopes.append(rate(theta, stages.states[-1]))


class _Esdirk:
    """Solves k = f(base + h gamma k) for each stage by simplified Newton, with the first stage's Jacobian."""

    def __init__(self, stages: Stages, rate: Rate, settings: Newton) -> None:
        self.stages, self.rate, self.settings = stages, rate, settings
        y = stages.y
        h = stages.h if isinstance(stages.h, Tensor) else y.new_full((len(y), 1), stages.h)
        self.h_gamma = h * float(stages.tableau.a[1, 1])
        self.identity = torch.eye(y.shape[1], dtype=y.dtype, device=y.device)

    def esdirk_stages(self) -> None:
        stages, tableau = self.stages, self.stages.tableau
        linear = self.factorise_stage(0.0, stages.y)
        for weights, theta in zip(np.tril(tableau.a, -1)[1:], tableau.c[1:].tolist(), strict=True):
            base = stages.combine(weights)
            with torch.no_grad():
                slope, converged = self.newton(theta, base, linear)
            if torch.is_grad_enabled():
                slope = self.with_derivative(theta, base, slope)
            stages.converged = converged if stages.converged is None else stages.converged & converged
            stages.slopes.append(slope)
            stages.states.append(base + self.h_gamma * slope)

    def factorise_stage(self, theta: float, y: Tensor) -> LinearSolver:
        """I - h gamma J"""
        with torch.no_grad():
            given = self.settings.jacobian
            jacobian = given(theta, y) if given else state_jacobian(lambda y: self.rate(theta, y), y)
            return LinearSolver(self.identity - self.h_gamma[:, :, None] * jacobian, self.settings.scale)

    def newton(self, theta: float, base: Tensor, linear: LinearSolver) -> tuple[Tensor, Tensor]:
        stages, h_gamma, scale = self.stages, self.h_gamma, self.settings.scale
        slope = torch.where(h_gamma == 0, stages.slopes[-1], (stages.states[-1] - base) / h_gamma)
        converged = torch.zeros_like(base[:, 0], dtype=torch.bool)
        for _ in range(NEWTON_ITERATIONS):
            correction = linear.solve(self.rate(theta, base + h_gamma * slope) - slope)
            if self.settings.free is not None:
                correction = torch.where(self.settings.free, correction, 0)
            slope = torch.where(converged[:, None], slope, slope + correction)
            size = ((h_gamma * correction)[:, : scale.shape[1]] / scale).square().mean(1)
            converged = converged | (size <= 1)
            if (converged | ~size.isfinite()).all():
                break
        return slope, converged

    def with_derivative(self, theta: float, base: Tensor, slope: Tensor) -> Tensor:
        """The same value, with the derivative that the implicit function theorem gives it.

        That by the base needs no product with J, whose rounding would grow in the explicit first stage.
        """
        state = base.detach() + self.h_gamma * slope
        rate = self.rate(theta, state)
        shift = (base - base.detach()) / torch.where(self.h_gamma == 0, 1, self.h_gamma.detach())
        return slope + (self.factorise_stage(theta, state).solve(rate - rate.detach() + shift) - shift)
