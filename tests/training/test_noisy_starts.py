"""Solves that begin on noisy samples: the result is right, or it is said to be in doubt."""

from pathlib import Path

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from tests.fitting import decay, fit, noisy

T = np.linspace(0, 6, 80)


def measured(field, start, t, noise, seed=1):
    path = solve_ivp(lambda _, y: field(y), (t[0], t[-1]), start, "DOP853", t, rtol=1e-9, atol=1e-12).y.T
    return path + noise * np.random.default_rng(seed).standard_normal(path.shape)


def fit_array(folder, t, values, equation, *overrides, **guesses):
    model = {
        "states": {"u": {"shape": [values.shape[1]], "init": None}},
        "parameters": {name: {"init": guess, "min": 0} for name, guess in guesses.items()},
        "equations": {"u": equation},
    }
    return fit(folder, {"t": t, **{f"u{i}": each for i, each in enumerate(values.T)}}, model, *overrides)


def assert_near(run, **truth):
    for name, value in truth.items():
        assert abs(run[name] - value) < 3 * run.result.parameters[name]["stderr"] < 0.2 * value
    assert not run.warnings


@pytest.mark.parametrize(
    ("noise", "start", "override", "words"),
    [
        (0.05, 1, "train.segment=3", "Each segment"),
        (0.0, 1, "train.segment=3", None),
        (0.05, 1, "train.segment=80", None),
        (0.05, None, "train.estimate_start=false", "first sample of y"),
        (0.05, 1, "train.estimate_start=false", None),
        (0.05, None, "train.estimate_start=true", None),
    ],
)
def test_noisy_samples_that_are_taken_as_exact_put_the_result_in_doubt(
    tmp_path, noise, start, override, words
):
    run = fit(tmp_path, {"t": T, "y": noisy(np.exp(-0.5 * T), noise)}, decay(y0=start), override)
    assert run.result.doubts == ["noisy-start"] * bool(words)
    assert all(words in each["message"] for each in run.warnings)


def test_chaos_in_many_states_is_fitted_in_segments_with_fitted_starts(tmp_path):
    def field(u):
        return (np.roll(u, -1) - np.roll(u, 2)) * np.roll(u, 1) - u + 8

    t = np.linspace(0, 10, 201)
    start = measured(field, 8 + np.sin(np.arange(52.0) ** 2), t[[0, -1]], 0)[-1]
    equation = "(roll(u, -1) - roll(u, 2))*roll(u, 1) - d*u + F"
    run = fit_array(tmp_path, t, measured(field, start, t, 0.3), equation, F=6, d=0.7)
    assert_near(run, F=8, d=1)
    assert "short-horizon" in run.codes and len(run.table("starts")) == 1


FRONT, HOURS = "D*laplacian(u, symmetric) + r*u*(1 - u)", np.arange(0, 97, 6.0)


def front(seed=1):
    def field(u):
        return 1.5 * np.diff(np.pad(u, 1, "edge"), 2) + 0.15 * u * (1 - u)

    return measured(field, 0.8 / (1 + np.exp((np.arange(120) - 15) / 1.5)), HOURS, 0.03, seed)


def test_noise_that_grows_ahead_of_a_front_is_named_and_the_best_start_is_kept(tmp_path):
    run = fit_array(tmp_path, HOURS, front(seed=0), FRONT, D=1, r=0.1)
    losses = run.table("starts").loss
    assert (run.result.status, run.result.doubts[0]) == ("completed", "noisy-start")
    assert np.isinf(losses[0]) and run.result.loss == pytest.approx(losses.min())
    failed = f"{np.isinf(losses).sum()} of {len(losses)} starts failed"
    assert failed in Path(run.result.folder, "train.log").read_text()


@pytest.mark.exhaustive
def test_a_front_that_fits_but_has_no_standard_errors_is_in_doubt(tmp_path):
    assert "noisy-start" in fit_array(tmp_path, HOURS, front(seed=3), FRONT, D=1, r=0.1).result.doubts


def test_zeros_ahead_of_a_front_cure_it(tmp_path):
    values = front()
    values[0, 25:] = 0
    assert_near(fit_array(tmp_path, HOURS, values, FRONT, D=1, r=0.1), D=1.5, r=0.15)


def test_a_trained_threshold_in_equations_is_told_to_be_smooth(tmp_path):
    model = decay()
    model["parameters"]["L"] = {"init": 0.95}
    model["define"] = {"rate": "k*sum(where(arange(100)/100 < L, 0.01, 0))"}
    model["equations"] = {"y": "-rate*y"}
    run = fit(tmp_path, {"t": T, "y": np.exp(-T)}, model, "train.steps=0")
    (fix,) = (each["fix"] for each in run.findings if each["code"] == "no-gradient")
    assert "sigmoid" in fix and "detach" not in fix
