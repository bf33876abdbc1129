"""Whole fits by `loss=likelihood`, against SciPy's densities on closed-form solutions."""

import numpy as np
import pytest
from scipy import optimize, stats

from node_cli import DiagnosticError
from tests.fitting import fit
from tests.sampling import sampled
from tests.training.test_distributions import SCIPY, minus_log

T = np.linspace(0, 8, 81)
TRUTH = 100 * np.exp(-0.6 * T)
NORMAL = np.random.default_rng(1).standard_normal(len(T))


def model(**parameters):
    parameters = {"k": {"init": 0.1}, "a": {"init": 30}, **parameters}
    return {"states": {"y": "a"}, "parameters": parameters, "equations": {"y": "-k*y"}}


def fitted(folder, y, noise="{}", *overrides, columns=(), **parameters):
    data = {"t": T, "y": y, **dict(columns)}
    return fit(folder, data, model(**parameters), "loss=likelihood", f"loss.noise.y={noise}", *overrides)


def values(run, key="value"):
    return np.array([each[key] for each in run.result.parameters.values()])


def hessian(function, x, steps):
    moves = np.diag(steps)
    corners = [(1, 1), (-1, -1), (1, -1), (-1, 1)]
    rows = [[sum(i * j * function(x + i * a + j * b) for i, j in corners) for a in moves] for b in moves]
    return np.array(rows) / np.outer(2 * steps, 2 * steps)


def assert_maximum(run, nll, prior=lambda p: 0, curvature=True):
    """No search from the fit finds a better point, and the errors are those of the observed curvature."""
    x, errors = values(run), values(run, "stderr")
    assert run.result.converged
    assert not run.warnings
    assert run.result.nll == pytest.approx(nll(x), abs=1e-3)

    def cost(p):
        return nll(p) + prior(p)

    near = {"bounds": [(-0.5, 0.5)] * len(x), "options": {"maxiter": 8}}
    best = optimize.minimize(lambda u: cost(x + u * errors), 0 * x, **near)
    assert cost(x) - best.fun < 2e-3
    if curvature:
        covariance = np.linalg.inv(hessian(cost, x, 0.01 * errors))
        decided = len(x) - np.trace(covariance @ hessian(prior, x, 0.01 * errors))  # By the data.
        expected = np.sqrt(covariance.diagonal())
        count = run.result.measurements
        widening = np.sqrt(count / (count - decided + 1)) if len(x) > 2 else 1  # The third sizes the noise.
        assert errors == pytest.approx(widening * expected, rel=0.003)


def curve(p):
    return p[1] * np.exp(-p[0] * T)


def test_a_column_with_no_entry_is_normal_with_its_own_sd(tmp_path):
    y = TRUTH + 2 * NORMAL
    run = fit(tmp_path, {"t": T, "y": y}, model(), "loss=likelihood")
    assert list(run.result.parameters) == ["k", "a", "y.sd"]
    assert_maximum(run, lambda p: -stats.norm.logpdf(y, curve(p), p[2]).sum())
    result = run.result
    assert (result.engine, result.measurements) == ("native", 81)
    assert result.loss == pytest.approx(result.nll / 81)
    assert (result.aic, result.bic) == pytest.approx((2 * result.nll + 6, 2 * result.nll + 3 * np.log(81)))


def test_a_parameter_that_the_model_does_not_use_costs_nothing_in_aic(tmp_path):
    result = fitted(tmp_path, TRUTH + 2 * NORMAL, spare={"init": 1}).result
    assert "spare" in result.parameters and result.aic == pytest.approx(2 * result.nll + 6)


CASES = [
    ("poisson", [], True),
    ("poisson", [], False),
    *(
        (name, parameters, censored)
        for name, parameters in {
            "normal": [2],
            "lognormal": [0.2],
            "laplace": [1],
            "loglaplace": [0.2],
            "student": [1, 3],
            "negative_binomial": [0.2],
        }.items()
        for censored in (False, True)
    ),
]


@pytest.mark.parametrize("case", sampled(CASES, every=20), ids=str)
def test_each_distribution_reaches_the_maximum(tmp_path, case):
    name, parameters, censored = case
    y = SCIPY[name](TRUTH, *parameters).rvs(random_state=4).astype(float)
    low, high = (3, 80) if censored else (-np.inf, np.inf)
    limits = ", censored_below: 3, censored_above: 80" * censored
    run = fitted(tmp_path, y, f"{{distribution: {name}{limits}}}")
    sides = {0: (low < y) & (y < high), -1: y <= low, 1: y >= high}

    def nll(p):
        raw = np.column_stack(np.broadcast_arrays(curve(p), *p[2:]))
        return sum(minus_log(name, raw[at], y.clip(low, high)[at], side).sum() for side, at in sides.items())

    assert_maximum(run, nll, curvature="laplace" not in name)  # That has no observed information.


def test_noise_sees_parameters_predictions_and_columns_with_priors_and_limits(tmp_path):
    weight = 1 + T % 1
    y = TRUTH + weight * np.hypot(0.5, 0.1 * TRUTH) * NORMAL
    cells = [f"{value}" if value > 1.5 else "<1.5" for value in y]
    cells[5], weight[5] = "", np.nan
    run = fitted(
        tmp_path,
        cells,
        '{sd: "w*sqrt(s^2 + (b*y)^2)"}',
        columns={"w": weight},
        k={"init": 0.1, "scale": "log", "prior": "lognormal(log(0.55), 0.03)"},
        a={"init": 30, "prior": "normal(100, 5)"},
        s={"init": 100, "scale": "log", "prior": "normal(0, 0.2)", "prior_scale": "log10"},
        b={"init": 0.5, "prior": "uniform(0, 2)"},
    )

    def nll(p):
        noise = stats.norm(curve(p), weight * np.hypot(p[2], p[3] * curve(p)))
        return -np.nansum(np.where(y > 1.5, noise.logpdf(y), noise.logcdf(1.5)))

    def prior(p):
        normals = stats.norm.logpdf([p[1], np.log10(p[2])], [100, 0], [5, 0.2]).sum()
        return np.log(2) - stats.lognorm.logpdf(p[0], 0.03, scale=0.55) - normals

    assert_maximum(run, nll, prior)
    assert run.result.loss == pytest.approx((run.result.nll + prior(values(run))) / 80)
    assert run.table("data")["y"].iloc[-1] == "<1.5"
    exact = (y > 1.5) & np.isfinite(weight)
    assert run.result.metrics["train"]["sse"] == pytest.approx(
        np.sum((y - curve(values(run)))[exact] ** 2), 1e-4
    )


@pytest.mark.parametrize(
    ("noise", "frozen"),
    [
        ("{distribution: laplace, sd: 0.1*y}", lambda m: stats.laplace(m, 0.1 * m / np.sqrt(2))),
        pytest.param(
            "{distribution: student, sd: 3, df: 5}",
            lambda m: stats.t(5, m, 3 * np.sqrt(0.6)),
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_no_steps_give_the_likelihood_of_the_guess(tmp_path, noise, frozen):
    run = fitted(tmp_path, TRUTH, noise, "train.steps=0")
    assert run.result.nll == pytest.approx(-frozen(curve([0.1, 30])).logpdf(TRUTH).sum(), rel=1e-6)


def test_a_count_below_five_is_at_most_four(tmp_path):
    counts = np.random.default_rng(0).poisson(TRUTH)
    cells = [str(n) if 5 <= n <= 60 else "<5" if n < 5 else "> 60" for n in counts]
    run = fitted(tmp_path, cells, "{distribution: poisson}", "train.steps=0")
    noise = stats.poisson(curve([0.1, 30]))
    logs = np.where(counts < 5, noise.logcdf(4), np.where(counts > 60, noise.logsf(60), noise.logpmf(counts)))
    assert run.result.nll == pytest.approx(-logs.sum(), rel=1e-6)


@pytest.mark.parametrize(
    ("cell", "noise", "message"),
    [
        (-1, "{distribution: poisson}", "y is poisson, and cannot be -1 at t = 0.7"),
        (2.5, "{distribution: negative_binomial}", "cannot be 2.5 at t = 0.7"),
        ("<0", "{distribution: poisson}", "cannot be < 0 at t = 0.7"),
        (0, "{distribution: lognormal}", "y is lognormal, and cannot be 0 at t = 0.7"),
        (1, "{sd: w}", "needs 'w', which is empty at t = 0.7"),
    ],
)
def test_impossible_data_name_their_row(tmp_path, cell, noise, message):
    y, w = [5] * len(T), np.where(np.arange(len(T)) == 7, np.nan, 1)
    y[7] = cell
    with pytest.raises(DiagnosticError, match=message) as error:
        fitted(tmp_path, y, noise, columns={"w": w})
    assert error.value.diagnostic.line == 9


def test_an_sd_of_zero_names_its_row(tmp_path):
    run = fitted(tmp_path, TRUTH, "{sd: w}", columns={"w": np.where(np.arange(len(T)) == 7, 0, 1)})
    (finding,) = run.warnings
    assert (run.result.status, finding["line"]) == ("failed", 9)
    assert finding["message"] == "The sd of y must be above zero, and it is zero at t = 0.7."


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["loss=mse"], "has no model of the noise"),
        (
            ["loss=mse", "loss.noise=null", "model.parameters.k.prior='normal(0, 1)'"],
            "A prior needs a likelihood",
        ),
        (["loss.sigma.y=1"], "no use for loss.sigma"),
        (["loss.noise.z.sd=1"], "'z' is not a fitted column"),
        (["loss.noise.y.distribution=poison"], "Did you mean 'poisson'"),
        (["loss.noise.y.distribution=poisson"], "has no `sd`"),
        (["loss.noise.y.scale=1"], "two ways to give one value"),
        (["loss.noise.y.sd=sigma"], "sigma"),
        (["loss.noise.y.censored_below=k"], "known in advance"),
        (["model.parameters.k.prior='gamma(1, 1)'"], "Unknown prior"),
        (["model.parameters.k.prior='normal(1, 0)'"], "is no distribution"),
        (["model.parameters.k.prior='uniform(1, 2)'"], "where its prior is zero"),
    ],
)
def test_a_wrong_setting_is_refused(tmp_path, overrides, message):
    with pytest.raises(DiagnosticError, match=message):
        fitted(tmp_path, TRUTH, "{sd: 1}", *overrides)


@pytest.mark.parametrize("kind", ["equations", "mlp"])
def test_no_other_loss_reads_a_limit_as_a_number(tmp_path, kind):
    data = {"t": T[:4], "y": ["<0.5", "<0.5", "<0.5", 1], "z": T[:4]}
    with pytest.raises(DiagnosticError, match="is a limit and not a value") as error:
        fit(tmp_path, data, model() if kind == "equations" else {}, kind=kind)
    assert error.value.diagnostic.line == 2


@pytest.mark.parametrize(
    ("y", "noise", "severity"),
    [
        (SCIPY["negative_binomial"](TRUTH, 0.2).rvs(random_state=0), "{distribution: poisson}", "warning"),
        (TRUTH * (1 + 0.1 * NORMAL), "{}", "warning"),
        (TRUTH + NORMAL, "{sd: 5}", "advice"),
    ],
    ids=["overdispersed", "proportional", "too-wide"],
)
def test_noise_that_the_residuals_belie_is_reported(tmp_path, y, noise, severity):
    run = fitted(tmp_path, y, noise, "optimizer=lm")
    assert [(each["code"], each["severity"]) for each in run.findings] == [("wrong-noise", severity)]


def test_a_wrong_model_is_a_poor_fit_though_its_noise_grows_to_match(tmp_path):
    assert "poor-fit" in fitted(tmp_path, TRUTH + 20 * np.sin(T) + NORMAL, "{}", "optimizer=lm").codes
