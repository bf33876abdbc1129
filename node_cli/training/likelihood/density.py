"""From predictions and noise parameters to the likelihood, and to a least-squares model of it.

All of it is in float64 on the host. See "Likelihoods" in docs/numerics.md.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from node_cli.data.dataset import Floats
from node_cli.ode.problem import Ints
from node_cli.training.likelihood.distributions import Distribution
from node_cli.training.likelihood.measurements import Measurements
from node_cli.training.timeline import Flags

_TINY, _NUDGE = 1e-100, 1e-4
_LEAST_RATIO = 1e-3


@dataclass(frozen=True)
class Group:
    """Cells with one distribution, which are all exact or all censored on one side."""

    distribution: Distribution
    side: int
    y: Tensor
    sources: Tensor  # (cells, parameters): where each is among the flat outputs.
    samples: Ints
    columns: Ints
    quantities: Tensor  # The number of each one's entry.

    @cached_property
    def allows_zero(self) -> Tensor:
        """Where a prediction of zero is possible. The solver's error may then carry it just below."""
        if self.distribution.discrete and not self.side:
            return self.y == 0
        bounded = self.distribution.discrete or self.distribution.logarithmic
        return torch.full_like(self.y, bounded and self.side < 0, dtype=torch.bool)

    def coordinates(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """The distribution's, and their derivatives by the raw values. NaN where those are impossible."""
        first, distribution = raw[:, 0], self.distribution
        slopes = 1 / raw
        if distribution.discrete:
            location = torch.where(self.allows_zero, first.abs().clamp(min=_TINY), first)
            slopes[:, 0] = torch.where(first < 0, -1, 1)
        elif distribution.logarithmic:
            vanished = self.allows_zero & (first < _TINY)
            location = first.masked_fill(vanished, _TINY).log()
            slopes[:, 0].masked_fill_(vanished, 0)
        else:
            location, slopes[:, 0] = first, 1
        return torch.cat([location[:, None], raw[:, 1:].log()], 1), slopes

    def costs(self, theta: Tensor, exact: bool = False) -> Tensor:
        """A density is of the measurement as it was given, and not of its logarithm."""
        if self.side:
            return -self.distribution.log_tail(self.y, theta, self.side)
        costs = (self.distribution.nll if exact else self.distribution.cost)(self.y, theta)
        return costs + self.y if self.distribution.logarithmic else costs

    def scores(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """The costs, and their gradients."""
        with torch.enable_grad():
            costs = self.costs(theta := theta.detach().requires_grad_())
            return costs.detach(), torch.autograd.grad(costs.sum(), theta)[0]

    def roots(self, theta: Tensor, for_steps: bool, by_factors: bool) -> tuple[Tensor, Tensor]:
        """R and r for each cell, so that its cost changes as |r + R d|^2 / 2 does. R is upper triangular."""
        costs, scores = self.scores(theta)
        if self.side:  # One row, along the score.
            residuals = (2 * costs).sqrt() if for_steps else self.observed_residuals(theta, scores)
            residuals = residuals.clamp(min=_TINY)[:, None]
            return (scores / residuals)[:, None], residuals
        distribution = self.distribution
        weights = (distribution.step_weights if for_steps else distribution.information)(self.y, theta)
        if distribution.power and for_steps:
            weights[:, 1, 1] *= self.secant_factors(scores[:, 1], _LEAST_RATIO if by_factors else 1.0)
        elif distribution.discrete and distribution.keys:
            weights[:, 1, 1] *= self.observed_factors(theta, weights[:, 1, 1], for_steps)
        lower = torch.linalg.cholesky_ex(weights).L
        return lower.mT, torch.linalg.solve_triangular(lower, scores[..., None], upper=False)[..., 0]

    def pooled(self, values: Tensor) -> Tensor:
        """For each cell, the mean over its column or array."""
        return (self.quantities.bincount(values) / self.quantities.bincount())[self.quantities]

    def secant_factors(self, scores: Tensor, least: float) -> Tensor:
        """With these on the Fisher weight, one step takes a column's scale to its best, however far off."""
        ratios = (1 - self.pooled(scores)).clamp(min=least)
        return torch.where((ratios - 1).abs() < 1e-6, 1, (ratios - 1) / ratios.log())

    def observed_factors(self, theta: Tensor, weights: Tensor, for_steps: bool) -> Tensor:
        """With these, a column's weights of the dispersion sum to its observed curvature."""
        nudge = torch.zeros_like(theta).index_fill_(1, torch.ones(1, dtype=torch.int64, device="cpu"), _NUDGE)
        bends = (self.scores(theta + nudge)[1] - self.scores(theta - nudge)[1])[:, 1] / (2 * _NUDGE)
        factors = self.pooled(bends) / self.pooled(weights)
        return factors.clamp(min=0.5) if for_steps else torch.where(factors > 0, factors, 1)

    def observed_residuals(self, theta: Tensor, scores: Tensor) -> Tensor:
        """They give a censored cell its observed curvature if that is positive, or else its score squared."""
        if not self.distribution.log_concave:
            return torch.ones_like(self.y)
        nudge = torch.zeros_like(theta)
        nudge[:, 0] = _NUDGE * (
            theta[:, 0] if self.distribution.discrete else self.distribution.spread(theta)
        )
        bends = (self.scores(theta + nudge)[1] - self.scores(theta - nudge)[1])[:, 0] / (2 * nudge[:, 0])
        if self.distribution.discrete:  # In the logarithm of the mean.
            bends += scores[:, 0] / theta[:, 0]
        return torch.where(bends > 0, scores[:, 0].abs() / bends.sqrt(), 1)

    def quantile_residuals(self, theta: Tensor, uniform: Tensor) -> Tensor:
        """Standard normal if the model is right, and positive where it lies above (Dunn and Smyth, 1996).

        A count or a censored cell covers a range of probability, in which `uniform` picks a point.
        """
        distribution, step = self.distribution, float(self.distribution.discrete)
        if self.side:
            tail = distribution.log_tail(self.y, theta, self.side).exp() * uniform
            return self.side * _normal_quantile(tail)
        if distribution.power == 2:
            return (theta[:, 0] - self.y) / distribution.spread(theta)
        mass = (-distribution.nll(self.y, theta)).exp() * step
        above = distribution.log_tail(self.y + step, theta, 1).exp() + uniform * mass
        below = distribution.log_tail(self.y, theta, -1).exp() - uniform * mass
        return torch.where(above < below, _normal_quantile(above), -_normal_quantile(below))


def _normal_quantile(p: Tensor) -> Tensor:
    return torch.special.ndtri(p.clamp(1e-300, 1 - 1e-16))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Rows:
    """Of a least-squares model: each row's derivative is a mixture of those of a few outputs."""

    residuals: Tensor
    sources: Tensor  # (rows, width), among the flat outputs.
    coefficients: Tensor  # Likewise. The first is of the output in whose place the row stands.
    roots: Tensor  # The coefficients by the working coordinates, which are laid out as the outputs are.


class Density:
    """Of the scored cells in these rows. The outputs have a row for each, of raw values times `scales`."""

    def __init__(
        self, measurements: Measurements, scored: Flags, positions: Ints, scales: Floats, rows: Ints
    ) -> None:
        """`positions` has, for each column, the output of its prediction and of each further parameter."""
        self.scales = torch.from_numpy(np.where(scales[rows] == 0, 1, scales[rows]).ravel())
        self.groups = list(_groups(measurements, scored[rows], positions, rows, scales.shape[1]))
        self.width = positions.shape[1]

    def raw(self, outputs: Tensor) -> Iterator[tuple[Group, Tensor]]:
        values = outputs.flatten() / self.scales
        return ((group, values[group.sources]) for group in self.groups)

    def parts(self, outputs: Tensor) -> Iterator[tuple[Group, Tensor, Tensor]]:
        return ((group, *group.coordinates(raw)) for group, raw in self.raw(outputs))

    def total(self, outputs: Tensor, exact: bool = False) -> tuple[float, Tensor]:
        """The sum of the costs, and the outputs in working coordinates."""
        total, working = 0.0, outputs.flatten().clone()
        for group, theta, _ in self.parts(outputs):
            total += float(group.costs(theta, exact).sum()) if theta.isfinite().all() else math.inf
            working[group.sources] = theta
        return total if math.isfinite(total) else math.inf, working

    def gradient(self, outputs: Tensor) -> tuple[float, Tensor]:
        """That sum, and its gradient by the outputs."""
        total, gradient = 0.0, torch.zeros_like(self.scales)
        for group, theta, slopes in self.parts(outputs):
            costs, scores = group.scores(theta)
            total += float(costs.sum()) if theta.isfinite().all() else math.inf
            gradient[group.sources] = scores * slopes
        return total if math.isfinite(total) else math.inf, (gradient / self.scales).view_as(outputs)

    def rows(self, outputs: Tensor, used: Tensor, for_steps: bool, by_factors: bool) -> Rows:
        """A row for each output in use. One that belongs to no cell is a residual already."""
        sources = used[:, None].repeat(1, self.width)
        roots = outputs.new_zeros(sources.shape)
        roots[:, 0] = 1
        residuals, slopes = outputs.flatten()[used], torch.ones_like(self.scales)
        for group, theta, derivatives in self.parts(outputs):
            upper, own = group.roots(theta, for_steps, by_factors)
            slopes[group.sources] = derivatives / self.scales[group.sources]
            for index in range(own.shape[1]):
                rows, count = (
                    torch.searchsorted(used, group.sources[:, index].contiguous()),
                    theta.shape[1] - index,
                )
                residuals[rows] = own[:, index]
                sources[rows, :count], roots[rows, :count] = group.sources[:, index:], upper[:, index, index:]
        return Rows(residuals, sources, roots * slopes[sources], roots)


def _groups(
    measurements: Measurements, scored: Flags, positions: Ints, rows: Ints, width: int
) -> Iterator[Group]:
    values, sides = measurements.working[rows], measurements.sides[rows]
    numbers = np.zeros(scored.shape[1], np.int64)
    for number, entry in enumerate(measurements.entries):
        numbers[entry.quantity.columns] = number
    for name, distribution in {e.config.distribution: e.distribution for e in measurements.entries}.items():
        alike = np.array([entry.config.distribution == name for entry in measurements.entries])[numbers]
        for side in (0, -1, 1):
            samples, columns = np.nonzero(scored & alike & (sides == side))
            sources = samples[:, None] * width + positions[columns, : 1 + len(distribution.keys)]
            if len(samples):
                y, places, owners = map(
                    torch.from_numpy, (values[samples, columns], sources, numbers[columns])
                )
                yield Group(distribution, side, y, places, samples, columns, owners)
