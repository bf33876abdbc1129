"""Each distribution against SciPy, and its Gauss-Newton model against differences and simulation."""

import numpy as np
import pytest
import torch
from scipy import stats

from node_cli.training.likelihood.density import Group
from node_cli.training.likelihood.distributions import DISTRIBUTIONS

# From the prediction and the distribution's own parameters.
SCIPY = {
    "normal": lambda m, s: stats.norm(m, s),
    "lognormal": lambda m, s: stats.lognorm(s, scale=m),
    "laplace": lambda m, s: stats.laplace(m, s),
    "loglaplace": lambda m, s: stats.loglaplace(1 / s, scale=m),
    "student": lambda m, s, df: stats.t(df, m, s),
    "poisson": stats.poisson,
    "negative_binomial": lambda m, a: stats.nbinom(1 / a, 1 / (1 + a * m)),
}


def minus_log(name, raw, y, side):
    frozen, discrete = SCIPY[name](*raw.T), DISTRIBUTIONS[name].discrete
    if side:
        return -(frozen.logcdf(y) if side < 0 else frozen.logsf(y - discrete))
    return -(frozen.logpmf(y) if discrete else frozen.logpdf(y))


def cells(name, raw, y, side=0):
    distribution, zeros = DISTRIBUTIONS[name], np.zeros(len(y), np.int64)
    working = torch.tensor(np.log(y) if distribution.logarithmic else y, dtype=torch.float64)
    group = Group(distribution, side, working, torch.zeros(0), zeros, zeros, torch.from_numpy(zeros))
    return group, *group.coordinates(torch.from_numpy(raw))


def drawn(name, count=200):
    """Parameters over decades, and values from a wider distribution than they give."""
    random, distribution = np.random.default_rng(0), DISTRIBUTIONS[name]
    raw = 10 ** random.uniform([-1, -2, -0.3], [3, 0, 3.5], (count, 3))[:, : 1 + len(distribution.keys)]
    raw[::7, 2:] = 4  # A whole df ends a continued fraction early.
    y = SCIPY[name](*(raw * [1, 2, 1][: raw.shape[1]]).T).rvs(random_state=random)
    return raw, np.maximum(y, 1.0) if distribution.discrete else y


@pytest.mark.parametrize("side", [0, -1, 1])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_density_and_its_gradient_are_scipys(name, side):
    raw, y = drawn(name)
    group, theta, slopes = cells(name, raw, y, side)
    digits = 1e-8 if name == "poisson" and side else 1e-9  # torch's incomplete gamma function has nine.
    assert group.costs(theta, exact=True).numpy() == pytest.approx(
        minus_log(name, raw, y, side), digits, 1e-11
    )
    found = (group.scores(theta)[1] * slopes).numpy() * raw
    for index, nudge in enumerate(np.eye(raw.shape[1])):
        step = 1e-5 * (np.minimum(1, raw[:, 1:2] / raw[:, :1]) if index == 0 and raw.shape[1] > 1 else 1)
        step = np.maximum(step, 1e-5 * DISTRIBUTIONS[name].discrete)
        up, down = (minus_log(name, raw * np.exp(k * step * nudge), y, side) for k in (1, -1))
        expected = (up - down) / (2 * np.ravel(step))
        assert found[:, index] == pytest.approx(
            expected, rel=1e-4, abs=1e-5 * max(1, np.abs(expected).max() / 1e3)
        )


@pytest.mark.parametrize(
    ("name", "raw", "y", "side"),
    [("poisson", [5e3], 4, -1), ("poisson", [1e-9], 60, 1), ("negative_binomial", [5e3, 1e-6], 4, -1)],
)
def test_a_tail_that_underflows_keeps_its_logarithm(name, raw, y, side):
    counts = np.arange(y + 1) if side < 0 else y + np.arange(50)
    group, theta, _ = cells(name, np.array([raw]), np.array([y], float), side)
    expected = -np.logaddexp.reduce(SCIPY[name](*raw).logpmf(counts))
    assert float(group.costs(theta)) == pytest.approx(expected, rel=1e-8)
    assert group.scores(theta)[1].isfinite().all()


def simulated(name, count):
    raw = np.tile([6.0, 0.4, 3.0][: 1 + len(DISTRIBUTIONS[name].keys)], (count, 1))
    return raw, SCIPY[name](*raw[0]).rvs(count, np.random.default_rng(1)).astype(float)


def split(name, raw, y, limit):
    """Into the exact cells, and any that are censored below the limit."""
    low = y <= limit
    parts = [cells(name, raw[~low], y[~low]), cells(name, raw[low], 0 * y[low] + limit, -1)]
    return parts[: 1 + low.any()]


@pytest.mark.exhaustive
@pytest.mark.parametrize("limit", [-np.inf, 5])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_information_is_the_variance_of_the_score(name, limit):
    """The limit censors up to half. Some families then keep the weights of uncensored data, as documented."""
    information, variance = 0, 0
    for group, theta, _ in split(name, *simulated(name, 20_000), limit):
        scores = group.scores(theta)[1]
        variance += scores.T @ scores
        for for_steps in (True, False):
            roots, residuals = group.roots(theta, for_steps, by_factors=True)
            torch.testing.assert_close((roots * residuals[..., None]).sum(1), scores)
        information += (roots.mT @ roots).sum(0)
    found, expected = (each.inverse().diagonal().sqrt().numpy() for each in (information, variance))
    approximate = limit > 0 and name in ("laplace", "loglaplace", "student", "negative_binomial")
    assert found[0] == pytest.approx(expected[0], rel=0.1 if approximate else 0.03)
    assert found == pytest.approx(expected, rel=0.2 if approximate else 0.03)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_quantile_residuals_are_standard_normal(name):
    random = torch.Generator().manual_seed(0)
    parts = split(name, *simulated(name, 3000), limit=4 if name != "normal" else 5.8)
    found = [
        g.quantile_residuals(theta, torch.rand(len(g.y), generator=random).double()) for g, theta, _ in parts
    ]
    assert stats.kstest(torch.cat(found), "norm").pvalue > 0.01
