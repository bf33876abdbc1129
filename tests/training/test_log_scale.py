"""`scale: log` changes the way to a minimum, and not the minimum."""

import numpy as np
import pytest
from scipy import stats

import node_cli
from node_cli import DiagnosticError
from node_cli.models.model import Scalar
from node_cli.training.variables import scatter
from tests.fitting import assert_least_squares, decay, fit, noisy

T = np.linspace(0, 5, 21)
DATA = {"t": T, "y": noisy(np.exp(-0.7 * T), 0.02)}


@pytest.mark.parametrize("optimizer", ["lm", "lbfgs"])
def test_a_guess_that_is_decades_off_gives_the_least_squares_fit(tmp_path, optimizer):
    run = fit(tmp_path, DATA, decay(1e-5, scale="log"), f"optimizer={optimizer}")
    assert_least_squares(run, lambda t, k: np.exp(-k * t), T, DATA["y"], k=0.7)


def test_adam_steps_by_a_factor_and_resumes_exactly(tmp_path):
    model, adam = decay(3e-4, scale="log"), ("optimizer=adam", "optimizer.lr=0.5")
    first = fit(tmp_path, DATA, model, *adam, "train.steps=1")
    assert first["k"] == pytest.approx(3e-4 * np.exp(0.5), rel=1e-4)
    resumed = node_cli.train(None, [f"resume={first.result.folder}", "train.steps=4"])
    assert resumed.parameters["k"]["value"] == fit(tmp_path, DATA, model, *adam, "train.steps=4")["k"]


@pytest.mark.parametrize("optimizer", ["lm", "lbfgs"])
def test_a_bound_is_met_exactly(tmp_path, optimizer):
    run = fit(tmp_path, DATA, decay(0.01, max=0.3, scale="log"), f"optimizer={optimizer}")
    assert run["k"] == 0.3
    assert "at-bound" in run.codes


def test_a_value_that_runs_to_zero_is_named(tmp_path):
    run = fit(tmp_path, {"t": T, "y": noisy(1 + 0.003 * T, 0.02)}, decay(scale="log"), "optimizer=lm")
    assert 0 < run["k"] < 1e-5
    assert run.result.converged
    assert [each["code"] for each in run.warnings] == ["not-identifiable"]


def test_arrays_and_trajectories_have_their_own_values(tmp_path):
    rates, t = np.array([1e-3, 2.0]), np.tile(T, 2)
    starts = np.repeat([1e-2, 50.0], len(T))
    data = {"t": t, "id": starts, **{f"y{i}": starts * np.exp(-k * t) for i, k in enumerate(rates)}}
    model = {
        "states": {"y": {"shape": [2], "init": "a"}},
        "parameters": {
            "k": {"init": [0.1, 0.1], "scale": "log"},
            "a": {"init": 1, "scale": "log", "per_trajectory": True},
        },
        "equations": {"y": "-k*y"},
    }
    run = fit(tmp_path, data, model, "optimizer=lm", trajectory="id")
    assert [each["value"] for each in run.result.parameters.values()] == pytest.approx(
        [*rates, 1e-2, 50], 1e-4
    )


def test_starts_are_log_uniform_between_the_bounds():
    scalar, random = Scalar("k", 2, 1, 50, logarithmic=True), np.random.default_rng(0)
    draws = np.log([scatter(scalar, random) for _ in range(2000)])
    assert stats.kstest(draws, stats.uniform(0, np.log(50)).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("parameter", "message"),
    [({"k": -2}, "starts at -2"), ({"min": -5}, "min is -5"), ({"scale": "log10"}, "Unknown scale")],
)
def test_logarithms_in_the_config_are_refused(tmp_path, parameter, message):
    with pytest.raises(DiagnosticError, match=message):
        fit(tmp_path, DATA, decay(**{"scale": "log", **parameter}))
