"""`optimizer=auto` on problems where a plain descent goes wrong."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import curve_fit

import node_cli
from node_cli.runner.train.judgement import lost_attractor
from node_cli.training.tasks.fit import Fit
from tests.fitting import assert_least_squares, decay, fit, noisy, train


def solved(field, start, t):
    return solve_ivp(field, (t[0], t[-1]), start, "DOP853", t, rtol=1e-10, atol=1e-12).y


def infected(t, b, g):
    return solved(lambda _, y: [-b * y[0] * y[1], b * y[0] * y[1] - g * y[1]], [4e4, 3], t)[1]


@pytest.mark.parametrize(("b", "g"), [(0.1, 0.1), (1e-11, 0.5), (0.864, 17280.0)], ids=str)
def test_guesses_that_are_off_by_orders_of_magnitude(tmp_path, b, g):
    t = np.linspace(0, 50, 36)
    cases = noisy(infected(t, 1.5e-5, 0.2), 200)
    model = {
        "states": {"S": 4e4, "I": 3},
        "parameters": {"b": {"init": b, "min": 0}, "g": {"init": g, "min": 0}},
        "equations": {"S": "-b*S*I", "I": "b*S*I - g*I"},
    }
    run = fit(tmp_path, {"t": t, "I": cases}, model)
    assert_least_squares(run, infected, t, cases, b=1.5e-5, g=0.2)


@pytest.mark.parametrize("guess", [0.7, 1.9, 9.0])
@pytest.mark.exhaustive
def test_a_frequency_that_is_seen_only_through_an_observable(tmp_path, guess):
    t = np.linspace(0, 40, 240)
    signal = noisy(2 * np.cos(4.2 * t), 0.1)
    model = {
        "states": {"x": 1, "v": 0},
        "parameters": {"w": {"init": guess, "min": 0}},
        "equations": {"x": "v", "v": "-w^2*x"},
        "observe": {"signal": "2*x"},
    }
    run = fit(tmp_path, {"t": t, "signal": signal}, model)
    assert_least_squares(run, lambda t, w: 2 * np.cos(w * t), t, signal, w=4.2)
    starts = run.table("starts")
    assert list(starts) == ["start", "loss", "steps", "stop_reason", "w"]
    assert starts["loss"].min() == pytest.approx(run.result.loss)
    assert starts["steps"].sum() == run.result.steps


def heights(t, g, e):
    speed, landing, h = np.sqrt(2 * g * 5), np.sqrt(10 / g), 5 - g * t**2 / 2
    while landing < t[-1]:
        speed *= e
        h = np.where(t > landing, speed * (t - landing) - g * (t - landing) ** 2 / 2, h)
        landing += 2 * speed / g
    return h


def test_a_ball_whose_guessed_bounces_match_none_of_the_measured(tmp_path):
    t = np.linspace(0, 6, 90)
    h = noisy(heights(t, 9.8, 0.85), 0.01)
    model = {
        "states": {"h": 5, "v": 0},
        "parameters": {"g": {"init": 2, "min": 0}, "e": {"init": 0.5, "min": 0.3, "max": 1}},
        "equations": {"h": "v", "v": "-g"},
        "events": {"bounce": {"when": "h", "direction": "down", "set": {"v": "-e*v"}}},
    }
    assert_least_squares(fit(tmp_path, {"t": t, "h": h}, model), heights, t, h, g=9.8, e=0.85)


def test_an_easy_fit_takes_one_start_and_further_ones_repeat_exactly(tmp_path):
    t = np.linspace(0, 5, 40)
    assert len(fit(tmp_path, {"t": t, "y": noisy(np.exp(-t), 0.01)}, decay()).table("starts")) == 1
    wrong = {"t": t, "y": noisy(np.cos(t), 0.01)}
    first, second = (fit(tmp_path, wrong, decay()).table("starts") for _ in range(2))
    assert 1 < len(first) <= 61
    assert first.equals(second)


def test_the_noise_of_the_first_sample_is_in_the_standard_error(tmp_path):
    t = np.linspace(0, 4, 25)
    y = noisy(3 * np.exp(-0.7 * t), 0.1)
    best, covariance = curve_fit(lambda t, k, y0: y0 * np.exp(-k * t), t, y, [0.7, 3])
    run = fit(tmp_path, {"t": t, "y": y}, decay(y0=None))
    assert run["k"] == pytest.approx(best[0], rel=1e-5)
    assert run.result.parameters["k"]["stderr"] == pytest.approx(np.sqrt(covariance[0, 0]), rel=1e-3)
    pinned = fit(tmp_path, {"t": t, "y": y}, decay(y0=None), "train.estimate_start=false")
    assert pinned.table("predictions")["y"][0] == pytest.approx(y[0])


def test_a_window_fits_only_the_leading_samples(tmp_path):
    t = np.linspace(0, 4, 40)
    y = np.where(t < 1.01, np.exp(-0.6 * t), 7.0)
    run = fit(tmp_path, {"t": t, "y": y}, decay(), "train.stages=[{optimizer: lm, steps: 30, window: 0.25}]")
    assert run["k"] == pytest.approx(0.6, rel=1e-6)


def test_held_out_trajectories_with_their_own_starts_do_not_choose_the_untrained_model(tmp_path):
    t, sizes = np.linspace(0, 3, 12), [1.0, 30.0, 2.0, 20.0, 0.1, 0.2]
    columns = {
        "id": np.repeat(range(6), 12),
        "t": np.tile(t, 6),
        "y": np.outer(sizes, np.exp(-0.5 * t)).ravel(),
    }
    model = decay(k=3, y0="y0")
    model["parameters"]["y0"] = {"init": 0.1, "per_trajectory": True}
    assert fit(tmp_path, columns, model, trajectory="id", validation=0.34)["k"] == pytest.approx(
        0.5, rel=1e-5
    )


@pytest.mark.parametrize(
    "field",
    [
        lambda _, y: [y[1], -np.sin(y[0]) - 0.2 * y[1]],
        pytest.param(
            lambda _, y: [y[0] * (2 - y[0] - 1.4 * y[1]), y[1] * (1.5 - y[1] - 1.1 * y[0])],
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["pendulum", "competition"],
)
def test_a_black_box_is_nearer_to_the_truth_than_its_data(tmp_path, field):
    t = np.linspace(0, 9, 50)
    clean = np.hstack([solved(field, start, t) for start in ([2.2, 0.3], [0.4, 1.5], [0.2, 0.1])])
    noise = 0.05 * clean.std(1, keepdims=True)
    a, b = clean + noise * np.random.default_rng(5).standard_normal(clean.shape)
    columns = {"id": np.repeat(range(3), 50), "t": np.tile(t, 3), "a": a, "b": b}
    run = fit(tmp_path, columns, {"hidden": [16]}, kind="mlp", trajectory="id")
    errors = (run.table("predictions")[["a", "b"]].to_numpy().T - clean) / noise
    assert np.sqrt(np.mean(errors**2)) < 0.4
    assert not run.warnings


def lorenz(_, state):
    x, y, z = state
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def fit_lorenz(folder, noise, *overrides, y="x*(r - z) - y", **dataset):
    t = np.arange(0, 25, 0.04)
    data = solved(lorenz, [1, 5, 20], t) + noise * np.random.default_rng(0).standard_normal((3, len(t)))
    model = {
        "states": dict.fromkeys("xyz"),
        "parameters": {"s": {"init": 5}, "r": {"init": 15}, "b": {"init": 1}},
        "equations": {"x": "s*(y - x)", "y": y, "z": "x*y - b*z"},
    }
    return fit(folder, {"t": t, **dict(zip("xyz", data, strict=True))}, model, *overrides, **dataset)


@pytest.mark.exhaustive
def test_short_segments_do_not_hide_wrong_equations_for_chaos(tmp_path):
    run = fit_lorenz(tmp_path, 0.1, y="x*(r - z) - 2.5*y")
    assert "poor-fit" in [finding["code"] for finding in run.warnings]


def test_a_model_that_fits_segments_but_comes_to_rest_is_a_poor_fit(tmp_path):
    with mock.patch("node_cli.runner.train.conclusion.lost_attractor", wraps=lost_attractor) as check:
        assert not fit_lorenz(tmp_path, 0.3).warnings
    whole, segments = check.call_args.args
    resting = solved(lambda t, u: lorenz(t, u) - [0, 10 * u[0], 0], [7, 7, 17], whole.timeline.t).T
    (finding,) = lost_attractor(replace(whole, observables=resting), segments)
    assert (finding.code, finding.severity) == ("poor-fit", "warning")


def test_later_starts_keep_the_horizon(tmp_path):
    one, three = (fit_lorenz(tmp_path, 0.3, f"train.starts={starts}") for starts in (1, 3))
    assert three.result.horizon == one.result.horizon
    assert three.table("starts")["loss"].tolist() == pytest.approx([one.result.loss] * 3, rel=1e-3)


def test_known_chaotic_equations_are_fitted_and_scored_in_segments(tmp_path):
    run = fit_lorenz(tmp_path, 0.3, validation=0.2)
    for name, truth in {"s": 10, "r": 28, "b": 8 / 3}.items():
        assert run[name] == pytest.approx(truth, abs=3 * run.result.parameters[name]["stderr"])
        assert run[name] == pytest.approx(truth, rel=0.01)
    assert "short-horizon" in run.codes and not run.warnings
    assert 0.1 < run.result.horizon < 5
    assert list(run.result.metrics["train"]["rmse"].values()) == pytest.approx([0.3] * 3, rel=0.15)
    assert max(run.result.metrics["validation"]["rmse"].values()) < 3  # A whole path's would be about 11.


@pytest.mark.exhaustive
def test_a_black_box_learns_a_chaotic_field_and_its_attractor(tmp_path):
    run, times = train(tmp_path, None, "+experiment=lorenz"), np.arange(0, 500, 0.02)
    model, path = node_cli.load(run.result.folder), solved(lorenz, [1, 5, 20], times)
    learned = model.field(torch.tensor(0.0), torch.from_numpy(path.T)).detach().numpy().T
    assert np.linalg.norm(learned - lorenz(0, path)) < 0.12 * np.linalg.norm(lorenz(0, path))
    spreads = model.simulate(times=times)[list("xyz")].std().to_numpy()
    assert spreads == pytest.approx(path.std(1), rel=0.03)
    assert not run.warnings


def test_a_trial_point_that_is_far_dearer_to_solve_is_given_up(tmp_path):
    t, model = np.linspace(0, 5, 30), decay(k=0.9, y0=0) | {"equations": {"y": "k*cos(k*t)"}}
    with mock.patch.object(Fit, "for_trials", autospec=True, side_effect=Fit.for_trials) as spy:
        assert fit(tmp_path, {"t": t, "y": np.sin(t)}, model, "optimizer=lm")["k"] == pytest.approx(1)
    task, here = spy.call_args.args
    fast = torch.tensor([2000.0], dtype=torch.float64)
    trial, full = task.for_trials(here).value(fast), task.value(fast)
    assert (trial.finite, full.finite) == (False, True)
    assert trial.most_steps == 2000 < full.most_steps / 5
