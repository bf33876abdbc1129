"""The stages of one Runge-Kutta step, explicit or diagonally implicit, for any right-hand side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from node_cli.engines.jacobians import state_jacobian
from node_cli.ode.problem import Floats
from node_cli.ode.rules import NEWTON_ITERATIONS
from node_cli.ode.tableau import Tableau

Rate = Callable[[float, Tensor], Tensor]  # Of a fraction of the step, and a state.
Length = float | Tensor  # One for all rows, or a column.


@dataclass(frozen=True)
class Newton:
    scale: Tensor  # The iteration has converged when its correction is below this, in the mean square.
    jacobian: Rate | None = None  # By default, autograd's.


@dataclass
class Stages:
    tableau: Tableau
    start: Tensor
    h: Length
    slopes: list[Tensor]
    states: list[Tensor]
    converged: Tensor | None = None
    end: Tensor = field(init=False)

    def advance(self, weights: Floats) -> Tensor:
        change = _combination(weights, self.slopes)
        if change is None:
            return self.start
        if isinstance(self.h, Tensor):
            return torch.addcmul(self.start, change[0], self.h, value=change[1])
        return torch.add(self.start, change[0], alpha=self.h * change[1])

    def error(self, scale: Tensor) -> Tensor:
        """Each row's error as a share of the tolerance; NaN if the step is not finite, inf if unsolved."""
        assert self.tableau.error is not None
        error = self._mean_square(self.tableau.error, scale)
        if self.tableau.coarse_error is not None:
            both = error + 0.01 * self._mean_square(self.tableau.coarse_error, scale)
            error = torch.where(both > 0, error * (error / both), both)
        error = torch.where(self.end.isfinite().all(1), error.sqrt(), torch.nan)
        return (
            error if self.converged is None else torch.where(self.converged | error.isnan(), error, torch.inf)
        )

    def _mean_square(self, weights: Floats, scale: Tensor) -> Tensor:
        total, factor = _combination(weights, self.slopes) or (self.slopes[0], 0.0)
        return (total * (self.h * factor) / scale).square().mean(1)

    def select(self, take: Callable[[Tensor], Tensor]) -> Stages:
        h = take(self.h) if isinstance(self.h, Tensor) else self.h
        chosen = Stages(self.tableau, take(self.start), h, [take(slope) for slope in self.slopes], [])
        chosen.end = take(self.end)
        return chosen

    def weighted(self, weights: Tensor) -> Tensor:
        """The slopes summed with each row's own weights."""
        return (torch.stack(self.slopes, 1) * weights[:, :, None]).sum(1)


def _combination(weights: Floats, slopes: Sequence[Tensor]) -> tuple[Tensor, float] | None:
    """The weighted sum, as a tensor and a factor still to be applied: that saves an operation."""
    terms = [(slope, weight) for slope, weight in zip(slopes, weights.tolist(), strict=False) if weight]
    if not terms:
        return None
    total, factor = terms[0]
    for slope, weight in terms[1:]:
        total = torch.add(total, slope, alpha=weight / factor)
    return total, factor


def take_stages(
    tableau: Tableau,
    rate: Rate,
    y: Tensor,
    h: Length,
    first: Tensor | None = None,
    newton: Newton | None = None,
) -> Stages:
    stages = Stages(tableau, y, h, [rate(0.0, y) if first is None else first], [y])
    if tableau.implicit:
        assert newton is not None
        _ImplicitStages(stages, rate, newton).solve()
    else:
        for weights, fraction in zip(tableau.a[1:], tableau.c[1:].tolist(), strict=True):
            stages.states.append(stages.advance(weights))
            stages.slopes.append(rate(fraction, stages.states[-1]))
    stages.end = stages.states[tableau.carried] if tableau.carried >= 0 else stages.advance(tableau.b)
    return stages


class _ImplicitStages:
    """Solves k = f(base + h gamma k) for each stage, with the Jacobian of the step's start."""

    def __init__(self, stages: Stages, rate: Rate, newton: Newton) -> None:
        self.stages, self.rate, self.newton = stages, rate, newton
        like = stages.start
        h = stages.h if isinstance(stages.h, Tensor) else like.new_full((len(like), 1), stages.h)
        self.reach = h * float(stages.tableau.a[1, 1])
        self.identity = torch.eye(like.shape[1], dtype=like.dtype, device=like.device)

    def solve(self) -> None:
        stages, tableau = self.stages, self.stages.tableau
        inverse = self.inverse(0.0, stages.start)
        for weights, fraction in zip(np.tril(tableau.a, -1)[1:], tableau.c[1:].tolist(), strict=True):
            base = stages.advance(weights)
            with torch.no_grad():
                slope, converged = self.iterate(fraction, base, inverse)
            if torch.is_grad_enabled():
                slope = self.with_derivative(fraction, base, slope)
            stages.converged = converged if stages.converged is None else stages.converged & converged
            stages.slopes.append(slope)
            stages.states.append(base + self.reach * slope)

    def inverse(self, fraction: float, y: Tensor) -> Tensor:
        with torch.no_grad():
            given = self.newton.jacobian
            jacobian = given(fraction, y) if given else state_jacobian(lambda y: self.rate(fraction, y), y)
            matrix = self.identity - self.reach[:, :, None] * jacobian
            inverse: Tensor = torch.linalg.solve_ex(matrix, self.identity.expand_as(matrix))[0]
            return inverse

    def iterate(self, fraction: float, base: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
        stages, reach = self.stages, self.reach
        slope = torch.where(reach == 0, stages.slopes[-1], (stages.states[-1] - base) / reach)
        converged = torch.zeros_like(base[:, 0], dtype=torch.bool)
        for _ in range(NEWTON_ITERATIONS):
            correction = _times(inverse, self.rate(fraction, base + reach * slope) - slope)
            slope = torch.where(converged[:, None], slope, slope + correction)
            size = (reach * correction / self.newton.scale).square().mean(1)
            converged = converged | (size <= 1)
            if (converged | ~size.isfinite()).all():
                break
        return slope, converged

    def with_derivative(self, fraction: float, base: Tensor, slope: Tensor) -> Tensor:
        """The same value, with the derivative that the implicit function theorem gives it."""
        state = base + self.reach * slope
        rate = self.rate(fraction, state)
        return slope + _times(self.inverse(fraction, state), rate - rate.detach())


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector[:, None, :]).sum(2)
