"""The distributions of noise. See "Likelihoods" in docs/numerics.md.

Each is written in working coordinates, a column of `theta` each: its location, then the logarithms of its
other parameters. The location and the measurement `y` are logarithms too if it is `logarithmic`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from node_cli.training.likelihood.special import log_beta_cdf, log_rising

KINK = 1e-3  # Within this many scales of its centre, training rounds off a Laplace density's corner.
_LEAST_MEAN = 1e-6  # Of a count, in its weight.
_UNDERFLOW = 1e-280


def diagonal(*entries: Tensor | float) -> Tensor:
    """A matrix for each element of the first."""
    return torch.stack(torch.broadcast_tensors(*map(_double, entries)), 1).diag_embed()


def _double(value: Tensor | float) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64, device="cpu")


def rounded_abs(z: Tensor) -> Tensor:
    return torch.where(z.abs() < KINK, (z * z / KINK + KINK) / 2, z.abs())


@dataclass(frozen=True)
class Distribution(ABC):
    logarithmic: bool = False
    # The config keys of each parameter after the location. Either of a pair may be given.
    keys: ClassVar[tuple[tuple[str, ...], ...]] = (("sd", "scale"),)
    discrete = False
    log_concave = True  # In its location, or for counts in the logarithm of that.
    power = 0  # If not zero: minus the slope by log(scale) is |z| to this power, less 1.

    @abstractmethod
    def nll(self, y: Tensor, theta: Tensor) -> Tensor: ...

    def cost(self, y: Tensor, theta: Tensor) -> Tensor:
        """What training minimises."""
        return self.nll(y, theta)

    @abstractmethod
    def log_tail(self, y: Tensor, theta: Tensor, side: int) -> Tensor:
        """log P(Y <= y) for a side of -1, and log P(Y >= y) for 1."""

    @abstractmethod
    def information(self, y: Tensor, theta: Tensor) -> Tensor:
        """Each measurement's positive definite share of the curvature at a maximum."""

    @abstractmethod
    def step_weights(self, y: Tensor, theta: Tensor) -> Tensor:
        """Likewise, but good for a step from anywhere."""

    def spread(self, theta: Tensor) -> Tensor:
        """The typical size of y less the location."""
        return theta[:, 1].exp()


def _z(y: Tensor, theta: Tensor) -> Tensor:
    return (y - theta[:, 0]) * (-theta[:, 1]).exp()


class Normal(Distribution):
    power = 2

    def nll(self, y: Tensor, theta: Tensor) -> Tensor:
        return _z(y, theta).square() / 2 + theta[:, 1] + math.log(2 * math.pi) / 2

    def log_tail(self, y: Tensor, theta: Tensor, side: int) -> Tensor:
        return torch.special.log_ndtr(-side * _z(y, theta))  # type: ignore[no-any-return]

    def information(self, y: Tensor, theta: Tensor) -> Tensor:
        """The observed one in (mean / sd, 1 / sd), where it is positive with censoring too (Olsen, 1978)."""
        row = torch.stack([1 / self.spread(theta), _z(y, theta)], 1)
        return row[:, :, None] * row[:, None] + diagonal(0 * y, 1)

    def step_weights(self, y: Tensor, theta: Tensor) -> Tensor:
        return diagonal(self.spread(theta) ** -2, 2)


class Laplace(Distribution):
    log_concave, power = False, 1  # It is, but all its curvature lies in one point.

    def nll(self, y: Tensor, theta: Tensor) -> Tensor:
        return _z(y, theta).abs() + theta[:, 1] + math.log(2)

    def cost(self, y: Tensor, theta: Tensor) -> Tensor:
        return rounded_abs(_z(y, theta)) + theta[:, 1] + math.log(2)

    def log_tail(self, y: Tensor, theta: Tensor, side: int) -> Tensor:
        z = -side * _z(y, theta)
        return torch.where(z < 0, z - math.log(2), (-(-z.clamp(min=0)).exp() / 2).log1p())

    def information(self, y: Tensor, theta: Tensor) -> Tensor:
        return diagonal(self.spread(theta) ** -2, 1)

    def step_weights(self, y: Tensor, theta: Tensor) -> Tensor:
        return diagonal(self.spread(theta) ** -2 / _z(y, theta).abs().clamp(min=KINK), 1)


class Student(Distribution):
    keys = (("sd", "scale"), ("df",))
    log_concave = False

    def nll(self, y: Tensor, theta: Tensor) -> Tensor:
        df = theta[:, 2].exp()
        constant = math.log(2 * math.pi) / 2 - log_rising(df / 2, torch.full_like(df, 0.5))
        return (df + 1) / 2 * (_z(y, theta).square() / df).log1p() + theta[:, 1] + constant

    def log_tail(self, y: Tensor, theta: Tensor, side: int) -> Tensor:
        z, df = -side * _z(y, theta), theta[:, 2].exp()
        z = torch.where(z.abs() < 1e-12, z - z.detach() + 1e-12, z)  # At zero the odds are infinite.
        beyond = log_beta_cdf(df / 2, torch.full_like(df, 0.5), df / z.square()) - math.log(2)
        return torch.where(z < 0, beyond, (-beyond.exp()).log1p())

    def information(self, y: Tensor, theta: Tensor) -> Tensor:
        """Fisher's (Lange, Little and Taylor, 1989)."""
        df = theta[:, 2].exp()
        by_scale, across = 2 * df / (df + 3), -2 * df / ((df + 1) * (df + 3))
        trigammas = (df / 2).polygamma(1) - ((df + 1) / 2).polygamma(1)
        by_df = df**2 * trigammas / 4 - df * (df + 5) / (2 * (df + 1) * (df + 3))
        by_df = torch.where(df > 300, 1.75 * across**2 / by_scale, by_df)  # Its terms cancel there.
        weights = diagonal((df + 1) / (df + 3) / self.spread(theta) ** 2, by_scale, by_df)
        weights[:, 1, 2] = weights[:, 2, 1] = across
        return weights

    def step_weights(self, y: Tensor, theta: Tensor) -> Tensor:
        weights, df = self.information(y, theta), theta[:, 2].exp()
        weights[:, 0, 0] *= (df + 3) / (df + _z(y, theta).square())
        return weights


class Poisson(Distribution):
    keys: ClassVar[tuple[tuple[str, ...], ...]] = ()
    discrete = True

    def nll(self, y: Tensor, theta: Tensor) -> Tensor:
        return theta[:, 0] - y * theta[:, 0].log() + (y + 1).lgamma()

    def log_tail(self, y: Tensor, theta: Tensor, side: int) -> Tensor:
        """Where it underflows, the terms fall as a geometric series."""
        mean = theta[:, 0]
        tail = torch.igammac(y + 1, mean) if side < 0 else torch.igamma(y, mean)
        far = tail < _UNDERFLOW
        ratio = torch.where(far, y / mean if side < 0 else mean / (y + 1), 0)
        return torch.where(far, -self.nll(y, theta) - (-ratio).log1p(), tail.clamp(min=_UNDERFLOW).log())

    def variance(self, theta: Tensor) -> Tensor:
        return theta[:, 0].clamp(min=_LEAST_MEAN)

    def spread(self, theta: Tensor) -> Tensor:
        return (self.variance(theta) + 1).sqrt()

    def information(self, y: Tensor, theta: Tensor) -> Tensor:
        return diagonal(1 / self.variance(theta))

    def step_weights(self, y: Tensor, theta: Tensor) -> Tensor:
        """With these, the residuals are the deviance residuals, so a step never promises too much."""
        weights, mean, variance = self.information(y, theta), theta[:, 0], self.variance(theta)
        saturated = torch.cat([y[:, None].clamp(min=1e-300), theta[:, 1:]], 1)
        deviance = 2 * (self.nll(y, theta) - self.nll(y, saturated))
        slope = (mean - y) / (variance * (mean / _LEAST_MEAN).clamp(max=1))
        secant = (deviance > 1e-4) & slope.square().isfinite()
        weights[:, 0, 0] = torch.where(secant, slope.square() / deviance, 1 / variance)
        return weights


class NegativeBinomial(Poisson):
    """Its variance is mean + dispersion * mean^2."""

    keys = (("dispersion", "size"),)

    def nll(self, y: Tensor, theta: Tensor) -> Tensor:
        mean, size = theta[:, 0], (-theta[:, 1]).exp()
        return (y + size) * (mean / size).log1p() - y * mean.log() - log_rising(size, y) + (y + 1).lgamma()

    def log_tail(self, y: Tensor, theta: Tensor, side: int) -> Tensor:
        mean, size = theta[:, 0], (-theta[:, 1]).exp()
        return log_beta_cdf(size, y + 1, size / mean) if side < 0 else log_beta_cdf(y, size, mean / size)

    def variance(self, theta: Tensor) -> Tensor:
        mean = super().variance(theta)
        return mean * (1 + theta[:, 1].exp() * mean)

    def information(self, y: Tensor, theta: Tensor) -> Tensor:
        """The dispersion's has no closed form. This has its shape; the observed one gives its size."""
        excess = theta[:, 1].exp() * theta[:, 0].clamp(min=_LEAST_MEAN)
        return diagonal(1 / self.variance(theta), (excess / (1 + excess)).square() / 2)


DISTRIBUTIONS: dict[str, Distribution] = {
    "normal": Normal(),
    "lognormal": Normal(logarithmic=True),
    "laplace": Laplace(),
    "loglaplace": Laplace(logarithmic=True),
    "student": Student(),
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
}
