"""Standard errors where the noise is not of one size. See "Unequal noise" in docs/numerics.md."""

import math
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from node_cli.data.dataset import Floats
from node_cli.ode.problem import Ints
from node_cli.tensors import to_host
from node_cli.training.linearisation import Linearisation
from node_cli.training.tasks.task import Task
from node_cli.training.timeline import Flags
from node_cli.training.uncertainty import Uncertainty, prior_spreads

_MATTERS = 1.25  # The least factor on a standard error that is worth a correction.
# With that factor, these let equal noise pass in over 99% of simulated fits of 15 to 200 samples.
_SIGNIFICANT, _SUSPICIOUS, _CLUSTERED = 0.01, 0.2, 0.05
_POOLED = (3, 2, 1)  # The weights of a residual itself, and of those one and two samples away.
_AT_ONCE, _FEWEST_DEGREES = 32, 10


class _Pool:
    """Each residual's neighbours in time, within its own column and trajectory."""

    def __init__(self, used: Flags, owner: Ints) -> None:
        samples, self.columns = np.nonzero(used)
        self.order = np.argsort(self.columns, kind="stable")
        self.series = (self.columns * len(owner) + owner[samples])[self.order]

    def pairs(self, lag: int) -> tuple[Ints, Ints]:
        same = self.series[lag:] == self.series[:-lag]
        return self.order[lag:][same], self.order[:-lag][same]

    def sums(self, values: Floats) -> Floats:
        total = _POOLED[0] * values
        for lag, weight in enumerate(_POOLED[1:], 1):
            later, earlier = self.pairs(lag)
            total[later] += weight * values[earlier]
            total[earlier] += weight * values[later]
        return total


class _Sandwich:
    """A variable's variance is the sum of each residual's variance times the square of its influence."""

    def __init__(self, task: Task, x: Tensor, equations: Linearisation, freedom: float, pool: _Pool) -> None:
        self.task, self.pool, self.freedom, self.like = task, pool, freedom, equations.residuals
        leverages, self.influences = equations.influences(prior_spreads(task, x, equations))
        left, squares = np.clip(1 - to_host(leverages), 1e-6, 1), to_host(equations.residuals) ** 2
        # Initial states outside a subspace have leverage too, which is shared out evenly.
        self.left = left * freedom / self.total(left.sum())
        self.variance = float(self.total(squares.sum())) / freedom
        # The jumps between segments are no measurements.
        self.measured = pool.columns < len(task.variables.model.observation.names)
        self.squares = np.where(self.measured, squares / self.variance, self.left)
        self.pooled_left = pool.sums(self.left)
        self.noise = pool.sums(self.squares) / self.pooled_left  # Over the variance.

    def total(self, part: Floats) -> Floats:
        return to_host(self.task.ranks.sum(self.like.new_tensor(part))[0])

    def weights(self, positions: Ints) -> Floats:
        return to_host(self.influences(torch.from_numpy(positions).to(self.like.device))).T ** 2

    def added(self, positions: Ints) -> Floats:
        """To these variables' variances."""
        parts = np.array_split(positions, math.ceil(len(positions) / _AT_ONCE))
        excess = np.concatenate([self.weights(each) @ (self.noise - 1) for each in parts])
        return self.variance * self.total(excess)

    def p_value(self, weights: Floats) -> float:
        """Of so much noise where the weights are, if it were equal. An F test, after Satterthwaite."""
        shares = self.pool.sums(weights / self.pooled_left) * self.left
        found, usual, square = self.total(np.array([weights @ self.noise, weights.sum(), shares @ shares]))
        if not found > usual > 0:
            return 1.0
        degrees = min(usual**2 / square, self.freedom / 2)
        others = np.clip(1 - shares * degrees / usual, 0, 1)
        squares, left = self.total(np.array([others @ self.squares, others @ self.left]))
        return _f_tail(found / usual * left / max(squares, 1e-300), degrees, max(left, 1))

    def clusters(self) -> bool:
        """Whether large residuals lie beside large ones, by the correlation of their sizes' ranks."""
        ranks = (np.argsort(np.argsort(self.squares / self.left)) + 0.5) / max(len(self.left), 1) - 0.5
        later, earlier = self.pool.pairs(1)
        products = (ranks[later] * ranks[earlier])[self.measured[later]]
        total, count = self.total(np.array([products.sum(), len(products)]))
        return bool(12 * total > -NormalDist().inv_cdf(_CLUSTERED) * math.sqrt(count))


def allowing_for_noise(task: Task, x: Tensor, equations: Linearisation, errors: Uncertainty) -> Uncertainty:
    """The same errors, unless the residuals show that some are too small. None is ever made smaller."""
    if not errors.stderr or errors.freedom < _FEWEST_DEGREES or (cells := task.cells) is None:
        return errors
    sandwich = _Sandwich(task, x, equations, errors.freedom, _Pool(*cells))
    positions = np.array([task.variables.listed[name] for name in errors.stderr])
    plain = np.array(list(errors.stderr.values())) ** 2
    tested = np.union1d(*(_spaced(each) for each in (positions < task.variables.shared, positions >= 0)))
    matter = tested[sandwich.added(positions[tested]) > (_MATTERS**2 - 1) * plain[tested]]
    if not len(matter):
        return errors
    p_value = len(tested) * min(map(sandwich.p_value, sandwich.weights(positions[matter])))
    if p_value > (_SUSPICIOUS if sandwich.clusters() else _SIGNIFICANT):
        return errors
    factors = dict(zip(errors.stderr, np.sqrt(1 + sandwich.added(positions).clip(0) / plain), strict=True))
    return replace(
        errors,
        stderr={name: float(error * factors[name]) for name, error in errors.stderr.items()},
        widened={name: float(factor) for name, factor in factors.items() if factor > 1},
    )


def _spaced(flags: Flags) -> Ints:
    """Evenly chosen ones, if there are many."""
    found = np.flatnonzero(flags)
    return found[:: max(1, math.ceil(len(found) / _AT_ONCE))]


def _f_tail(ratio: float, above: float, below: float) -> float:
    """By Paulson's (1942) approximation, since an ordinary run imports no SciPy."""
    a, b, root = 2 / (9 * above), 2 / (9 * below), ratio ** (1 / 3)
    return NormalDist().cdf(((1 - a) - (1 - b) * root) / math.sqrt(a + b * root**2))
