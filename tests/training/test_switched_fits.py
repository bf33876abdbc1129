"""Whole fits of models whose equations have conditions."""

from pathlib import Path

import numpy as np
import pytest

from node_cli.data.config import SimulatedConfig
from node_cli.runner.build.simulated import simulate_dataset
from tests.engines.test_switches import coulomb
from tests.fitting import assert_least_squares, fit, noisy

T = np.linspace(0, 30, 31)


def infused(t, rate, k, start, end):
    return rate / k * (np.exp(-k * np.maximum(t - end, 0)) - np.exp(-k * np.maximum(t - start, 0)))


def model(slope, y0=0, **guesses):
    parameters = {name: {"init": value, "min": 0} for name, value in guesses.items()}
    return {"states": {"y": y0}, "parameters": parameters, "equations": {"y": slope}}


def test_a_pulse_between_two_samples_is_fitted(tmp_path):
    def curve(t, a, k):
        return infused(t, a, k, 11.2, 11.3)

    y = noisy(curve(T, 30, 0.2), 0.02)
    run = fit(tmp_path, {"t": T, "y": y}, model("where(11.2 < t < 11.3, a, 0) - k*y", a=10, k=0.5))
    assert_least_squares(run, curve, T, y, a=30, k=0.2)
    assert list(run.table("predictions")) == ["trajectory", "split", "t", "y"]
    assert run.table("events").empty


def test_the_time_of_a_switch_is_fitted(tmp_path):
    def curve(t, D, k):
        return infused(t, 20 / D, k, 0, D)

    y = noisy(curve(T, 6.4, 0.15), 0.05)
    run = fit(tmp_path, {"t": T, "y": y}, model("where(t < D, 20/D, 0) - k*y", D=3, k=0.3))
    assert_least_squares(run, curve, T, y, D=6.4, k=0.15)


def test_friction_that_sticks_is_fitted(tmp_path):
    t = np.linspace(0, 14, 43)
    x = noisy(coulomb(t, 3.0, 0.46), 0.02)
    friction = {
        "states": {"x": "x0", "v": 0},
        "parameters": {"x0": {"init": 2.5}, "mu": {"init": 0.2, "min": 0}},
        "equations": {"x": "v", "v": "-x - mu*sign(v)"},
    }
    assert_least_squares(fit(tmp_path, {"t": t, "x": x}, friction), coulomb, t, x, x0=3.0, mu=0.46)


def test_a_limit_that_the_guess_never_reaches_is_fitted_without_a_warning(tmp_path):
    def curve(t, k, U):
        free = (5 - U / k) / U  # When the rate falls below its limit.
        return np.where(t < free, U * t, 5 - U / k * np.exp(-k * (t - free)))

    t = np.linspace(0, 12, 49)
    y = noisy(curve(t, 0.8, 1.2), 0.02)
    run = fit(tmp_path, {"t": t, "y": y}, model("min(k*(5 - y), U)", k=0.3, U=1.6))
    assert "withdrawn" in Path(run.result.folder, "train.log").read_text()
    assert_least_squares(run, curve, t, y, k=0.8, U=1.2)


def test_simulated_data_have_their_pulses():
    equations = {"y": "where(11.2 < t < 11.201, 3000, 0) - 0.2*y"}
    config = SimulatedConfig(states={"y": 0}, equations=equations, until=30, samples=len(T))
    (found,) = simulate_dataset(config, seed=0).trajectories
    np.testing.assert_allclose(found.columns["y"], infused(T, 3000, 0.2, 11.2, 11.201), atol=1e-8)


@pytest.mark.parametrize(
    ("changes", "engine", "key", "severity"),
    [
        ({}, "torchdiffeq", "model.equations.y", "warning"),
        (
            {"networks": {"n": {"inputs": ["y"], "hidden": [2]}}, "equations": {"y": "k*(n[0] > 9) - k*y"}},
            "torch",
            "model.equations.y",
            "warning",
        ),
        ({"observe": {"y": "where(y > 0.5, y, 0)"}}, "torch", "model.observe.y", "advice"),
    ],
    ids=["engine", "network", "observable"],
)
def test_a_jump_that_is_not_followed_is_reported(tmp_path, changes, engine, key, severity):
    written = model("(y > 2) - k*y", 1, k=0.3) | changes
    run = fit(tmp_path, {"t": T[:4], "y": np.exp(-T[:4])}, written, f"engine={engine}", "train.steps=0")
    found = [(each["key"], each["severity"]) for each in run.findings if each["code"] == "untracked-jump"]
    assert found == [(key, severity)]
