"""How far residuals are from being noise. See "Judging a fit" in docs/numerics.md."""

from dataclasses import dataclass, replace
from enum import IntEnum
from statistics import NormalDist

import numpy as np
import torch

from node_cli.data.dataset import Floats
from node_cli.ode.problem import Ints
from node_cli.training.quantities import Quantity, singles

_LAGS, _SAMPLES_A_LAG = 8, 12
_ENOUGH_SAMPLES, _FEWEST_IN_TIME = 15, 6
# An array counts as no more samples than this, or the faintest pattern in it would be significant.
_MOST_EVIDENCE = 400
_SIGNIFICANT, _SUSPICIOUS = 1e-3, 0.05
NEGLIGIBLE = 1e-6  # A share of the variance: residuals of a thousandth of the data's spread.
SOLVER_ERROR = 1e-10  # Likewise: what solves at the default tolerances may leave of exact data.


@dataclass(frozen=True)
class Errors:
    """Scaled residuals, with a row for each of the data's. They are NaN where a cell is not scored."""

    values: Floats
    trajectory: Ints  # Of each row.
    variances: Floats  # Of each column's data, in the same scale.
    names: list[str]
    # The residuals' variance over the noise's, if the model is right. A noisy start adds its own error.
    inflation: float = 1.0
    quantities: list[Quantity] | None = None  # By default, each column is one.

    @property
    def unexplained(self) -> float:
        """The share of the data's variance that is left in the residuals."""
        return float(np.nansum(self.values**2) / (np.isfinite(self.values).sum(0) @ self.variances))


class Grade(IntEnum):
    GOOD = 0
    SUSPECT = 1  # Not enough evidence to report, but enough to look for a better fit.
    IMPERFECT = 2  # A pattern above the noise, which is little of the data.
    POOR = 3


@dataclass(frozen=True)
class Misfit:
    """Of one column or array. Variances are shares of the data's."""

    column: str
    samples: int
    unexplained: float
    noise: float
    correlation: float  # Of neighbouring residuals.
    p_value: float  # Of so much pattern, if the residuals were independent.
    hopeless: bool = False  # The data's mean is significantly nearer to the data.
    minor: bool = False  # The loss gives this column almost no weight, so a good fit may neglect it.

    @property
    def ratio(self) -> float:
        return self.unexplained / max(self.noise, 1e-30)

    @property
    def missed(self) -> float:
        """The share of the signal, which is the data less its noise, that the model misses."""
        return max(self.unexplained - self.noise, 0) / max(1 - self.noise, 0.01)

    @property
    def patterned(self) -> bool:
        return self.p_value < _SIGNIFICANT and self.unexplained > NEGLIGIBLE

    @property
    def untestable(self) -> bool:
        """Whether enough is left to matter, in a record too short to show a pattern in it."""
        return self.samples < _ENOUGH_SAMPLES and self.unexplained > 0.01

    @property
    def grade(self) -> Grade:
        if self.unexplained <= NEGLIGIBLE:
            return Grade.GOOD
        # A few samples can never be very significant, and too few show no pattern at all.
        gross = self.hopeless or (self.missed > 0.3 and self.ratio > 4 and self.p_value < 0.02)
        gross |= self.missed > 0.01 and self.ratio > 6 and self.p_value < 0.005
        if gross or (self.patterned and self.missed > (0.01 if self.ratio > 3 else 0.1)):
            return Grade.IMPERFECT if self.minor else Grade.POOR
        if self.patterned and self.ratio > 2:
            return Grade.IMPERFECT
        return Grade.SUSPECT if self.p_value < _SUSPICIOUS or self.unexplained > 0.2 else Grade.GOOD


def worst_misfit(errors: Errors) -> Misfit | None:
    counts, squares = np.isfinite(errors.values).sum(0), np.nansum(errors.values**2, 0)
    quantities = [each for each in errors.quantities or singles(errors.names) if counts[each.columns].any()]
    variances, misfits = counts * errors.variances, []
    usual, total = variances.mean(), squares.sum()
    for each in quantities:
        minor = variances[each.columns].mean() < 0.01 * usual and squares[each.columns].sum() < total / 2
        misfits.append(replace(_misfit(errors, each, len(quantities)), minor=bool(minor)))
    return max(misfits, key=lambda each: (each.grade, each.patterned, each.unexplained), default=None)


def _series(errors: Errors, quantity: Quantity) -> tuple[Floats, Ints]:
    """Residuals in order, and the series that each is in: one element in time, or if short, one row."""
    values = errors.values[:, quantity.columns] / np.sqrt(errors.variances[quantity.columns])
    rows, elements = values.shape
    if elements > np.bincount(errors.trajectory[np.isfinite(values).any(1)]).max() < _FEWEST_IN_TIME:
        r, series = values.ravel(), np.arange(rows).repeat(elements)
    else:
        r, series = values.T.ravel(), (np.arange(elements)[:, None] * rows + errors.trajectory).ravel()
    return r[np.isfinite(r)], series[np.isfinite(r)]


def _misfit(errors: Errors, quantity: Quantity, tests: int) -> Misfit:
    (r, trajectory), elements = _series(errors, quantity), len(quantity.columns)
    square, evidence = float(np.mean(r * r)), min(len(r), max(_MOST_EVIDENCE, len(r) / elements))
    lags = int(np.clip(min(len(r) // _SAMPLES_A_LAG, _LAGS if elements == 1 else 2), 1, _LAGS))
    products = [runs(r, trajectory, lag + 1)[:, [0, -1]].prod(1) for lag in range(1, lags + 1)]
    bends = runs(r, trajectory, 3) @ np.array([1, -2, 1]) / np.sqrt(6)
    rough = float(np.mean(bends**2)) if len(bends) else square
    noise = min(rough, _innovation(runs(r, trajectory, lags + 1)))
    p_value = min(_p_of_correlations(products, evidence / len(r)), _p_of_smoothness(r, rough, len(bends)))
    correlation = float(products[0].mean() / square) if len(products[0]) and square else 0.0
    noise = min(square, errors.inflation * noise)
    hopeless = square > min(
        2, errors.inflation * (1 + NormalDist().inv_cdf(_SIGNIFICANT / tests / 2) ** 2 / evidence)
    )
    return Misfit(quantity.name, len(r), square, noise, correlation, min(1.0, tests * p_value), hopeless)


def runs(values: Floats, trajectory: Ints, length: int) -> Floats:
    """A row for each `length` consecutive values of one trajectory."""
    first = np.arange(len(values) - length + 1)
    first = first[trajectory[first] == trajectory[first + length - 1]]
    return np.asarray(values[first[:, None] + np.arange(length)])


def _innovation(rows: Floats) -> float:
    """The variance that an autoregression leaves. Second differences take a fast oscillation for noise."""
    count, order = len(rows), rows.shape[1] - 1
    if order < 2 or count < 4 * order:
        return np.inf
    left = rows[:, -1] - rows[:, :-1] @ np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0]
    return float(left @ left / (count - order))


def _p_of_correlations(products: list[Floats], share: float) -> float:
    """Each lag's sum is divided by its own spread, so outliers and noise of changing size pass."""
    z = np.sqrt(share) * np.array([each.sum() / norm for each in products if (norm := np.linalg.norm(each))])
    return min(NormalDist().cdf(-z[0]), 4 * _chi_square_tail(len(z), z @ z)) if len(z) else 1.0


def _chi_square_tail(degrees: int, value: float) -> float:
    """By torch, which is loaded already. An ordinary run imports no SciPy."""
    return float(torch.special.gammaincc(*torch.tensor([degrees / 2, value / 2], dtype=torch.float64)))


def _p_of_smoothness(r: Floats, rough: float, bends: int) -> float:
    """For short records. White noise is q times this smooth only if `bends` of its coordinates are small.

    Where a few residuals outweigh the rest, only about that many count, as their kurtosis tells.
    """
    square = float(np.mean(r * r))
    if (q := square / max(rough, 1e-300)) <= 6:
        return 1.0
    effective = 3 * len(r) / np.mean((r * r / square) ** 2) - 2
    return float((q / 2) ** (-min(bends, effective) / 2))
