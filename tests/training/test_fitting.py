"""Data as it comes: gaps, hidden states, replicates, far origins, inputs and doses."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from node_cli.diagnostic import DiagnosticError
from tests.fitting import decay, fit

T = np.linspace(0, 4, 21)
SPRING = {
    "states": {"x": "x0", "v": "v0"},
    "parameters": {"w": {"init": 1, "min": 0}, "c": {"init": 0.5}, "x0": {"init": 0.5}, "v0": {"init": 0}},
    "equations": {"x": "v", "v": "-w^2*x - c*v"},
}


def solved(field, t, start):
    return solve_ivp(field, (t[0], t[-1]), start, t_eval=t, rtol=1e-11, atol=1e-12, method="DOP853").y


@pytest.mark.parametrize("overrides", [(), ("optimizer=lm", "train.segment=8")])
@pytest.mark.parametrize("observe", ["x", "2*x"])
def test_shooting_finds_a_frequency_far_from_its_guess_with_a_hidden_speed(tmp_path, overrides, observe):
    t = np.linspace(0, 30, 301)
    x, _ = solved(lambda t, y: [y[1], -16 * y[0] - 0.1 * y[1]], t, [1, 0])
    model = SPRING | {"observe": {"y": observe}}
    run = fit(tmp_path, {"t": t, "y": x * (2 if "2" in observe else 1)}, model, *overrides)
    assert (run["w"], run["c"]) == pytest.approx((4, 0.1), rel=1e-4)


def test_a_chaotic_system_is_identified_from_noisy_data(tmp_path):
    t = np.linspace(0, 30, 1501)
    y = solved(
        lambda t, u: [10 * (u[1] - u[0]), u[0] * (28 - u[2]) - u[1], u[0] * u[1] - 8 / 3 * u[2]],
        t,
        [1, 1, 20],
    )
    y += 0.1 * np.random.default_rng(0).standard_normal(y.shape)
    model = {
        "states": dict.fromkeys("xyz"),
        "parameters": {"s": {"init": 5}, "r": {"init": 10}, "b": {"init": 1}},
        "equations": {"x": "s*(y - x)", "y": "x*(r - z) - y", "z": "x*y - b*z"},
    }
    run = fit(tmp_path, {"t": t, "x": y[0], "y": y[1], "z": y[2]}, model)
    assert (run["s"], run["r"], run["b"]) == pytest.approx((10, 28, 8 / 3), rel=0.02)


def test_a_fifth_of_the_cells_empty_some_in_the_first_row(tmp_path):
    x, v = solved(lambda t, y: [y[1], -4 * y[0] - 0.3 * y[1]], T, [1, 0.5])
    empty = np.random.default_rng(1).random((2, len(T))) < 0.2
    empty[:, 0] = [False, True]
    model = SPRING | {"states": {"x": None, "v": None}, "parameters": {"w": {"init": 1}, "c": {"init": 1}}}
    run = fit(
        tmp_path, {"t": T, "x": np.where(empty[0], np.nan, x), "v": np.where(empty[1], np.nan, v)}, model
    )
    assert (run["w"], run["c"]) == pytest.approx((2, 0.3), rel=1e-5)
    assert run.table("predictions")["v"][0] == pytest.approx(0.5, rel=1e-5)
    assert set(run.result.parameters) == {"w", "c"}


def test_replicates_are_all_fitted(tmp_path):
    run = fit(tmp_path, {"t": [0, 1, 1, 1], "y": [1, 0.4, 0.5, 0.9]}, decay())
    assert run["k"] == pytest.approx(-np.log(0.6), rel=1e-6)
    assert run.result.metrics["train"]["sse"] == pytest.approx(0.14, rel=1e-6)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_times_near_1e9_in_float32_give_the_result_of_times_from_zero(tmp_path, engine):
    t, settings = np.arange(9) / 2, ("dtype=float32", f"engine={engine}")
    near, far = (
        fit(tmp_path, {"t": t + origin, "y": np.exp(-0.8 * t)}, decay(), *settings) for origin in (0, 1.7e9)
    )
    assert far["k"] == near["k"] == pytest.approx(0.8, rel=1e-3)


@pytest.mark.parametrize("hold", ["previous", "linear", "cubic"])
def test_each_hold_integrates_an_input_exactly(tmp_path, hold):
    t = np.array([0.0, 1, 3, 4, 5])
    expected = {
        "previous": np.append(0, np.cumsum(t[:-1] ** 3 * np.diff(t))),
        "linear": np.append(0, np.cumsum((t[:-1] ** 3 + t[1:] ** 3) / 2 * np.diff(t))),
        "cubic": t**4 / 4,
    }[hold]
    model = {"states": {"y": 0}, "parameters": {"k": {"init": 3}}, "equations": {"y": "k*u"}}
    run = fit(tmp_path, {"t": t + 100, "u": t**3, "y": expected}, model, inputs=["u"], hold=hold)
    assert run["k"] == pytest.approx(1, rel=1e-9)
    assert run.result.metrics["train"]["sse"] < 1e-15


def test_a_sample_sees_a_dose_at_its_time_only_if_the_dose_comes_first_in_the_file(tmp_path):
    nan, before = np.nan, 10 * np.exp(-0.5)
    columns = {"t": [0, 1, 1, 1, 2], "dose": [10, nan, 5, nan, nan], "c": [nan, before, nan, before + 5, nan]}
    columns["c"][-1] = (before + 5) * np.exp(-0.5)
    model = decay(y0=0) | {
        "observe": {"c": "y"},
        "events": {"bolus": {"rows": "dose", "set": {"y": "y + dose"}}},
    }
    run = fit(tmp_path, columns, model)
    assert run["k"] == pytest.approx(0.5, rel=1e-6)
    assert list(run.table("events")["t"]) == [0, 1]


def test_a_held_out_trajectory_takes_the_training_mean(tmp_path):
    rates = np.array([0.2, 0.4, 0.9, 1.5])
    columns = {
        "id": np.repeat(list("abcd"), len(T)),
        "t": np.tile(T, 4),
        "y": np.exp(-rates[:, None] * T).ravel(),
    }
    run = fit(tmp_path, columns, decay(per_trajectory=True), trajectory="id", validation=0.25)
    mean = np.mean([parameter["value"] for parameter in run.result.parameters.values()])
    held = run.table("predictions").query("split == 'validation'")
    assert len(run.result.parameters) == 3
    np.testing.assert_allclose(held["y"], np.exp(-mean * T), rtol=1e-5)
    assert run.result.validation_loss <= run.table("loss")["validation_loss"].min()


@pytest.mark.exhaustive
def test_hidden_states_let_a_black_box_fit_an_oscillation(tmp_path):
    t = np.linspace(0, 12, 61)
    errors = [
        fit(tmp_path, {"t": t, "x": np.cos(t)}, {"hidden": [8], "latent": latent}, kind="mlp").result.metrics[
            "train"
        ]
        for latent in (0, 1)
    ]
    assert errors[0]["rmse"]["x"] > 0.3
    assert errors[1]["rmse"]["x"] < 0.01


def test_a_penalty_keeps_a_network_from_fitting_noise(tmp_path):
    truth = np.exp(-0.8 * T)
    columns = {"t": T, "y": truth + 0.03 * np.random.default_rng(0).standard_normal(len(T))}

    def miss(penalty):
        network = {"inputs": ["t"], "hidden": [16], "penalty": penalty}
        model = {"states": {"y": 1}, "networks": {"n": network}, "equations": {"y": "-0.8*y + n[0]"}}
        return np.abs(fit(tmp_path, columns, model).table("predictions")["y"] - truth).max()

    assert miss(1.0) < 0.02 < miss(0.0)


def test_several_starts_escape_a_local_minimum(tmp_path):
    t = np.linspace(0, 10, 101)
    model = {
        "states": {"y": 0},
        "parameters": {"w": {"init": 1, "min": 0.5, "max": 4}},
        "equations": {"y": "w*cos(w*t)"},
    }
    one, many = (
        fit(tmp_path, {"t": t, "y": np.sin(3 * t)}, model, "optimizer=lm", f"train.starts={n}")
        for n in (1, 12)
    )
    assert abs(one["w"] - 3) > 0.5
    assert many["w"] == pytest.approx(3, rel=1e-6)


def test_a_state_that_no_column_measures_leaves_nothing_to_fit(tmp_path):
    with pytest.raises(DiagnosticError, match="height"):
        fit(tmp_path, {"t": T, "height": T}, decay())


@pytest.mark.parametrize(
    ("keys", "states"),
    [({}, "xva"), ({"columns": {"b": "a", "y": "x"}}, "bvy"), ({"states": ["a", "x"]}, "ax")],
)
def test_a_black_box_takes_its_states_in_the_order_of_the_file_or_the_config(tmp_path, keys, states):
    run = fit(tmp_path, {"x": T, "t": T, "v": 2 * T, "a": 3 * T}, {}, "train.steps=0", kind="mlp", **keys)
    assert "".join(run.table("predictions").columns[3:]) == "".join(run.table("data").columns[3:]) == states


@pytest.mark.parametrize(
    ("width", "count", "engine"), [(400, 32, "torch"), (400, 2, "native"), (40, 32, "native")]
)
def test_auto_leaves_wide_networks_on_many_trajectories_to_torch(tmp_path, width, count, engine):
    columns = {"id": np.repeat(np.arange(count), 2), "t": [0, 1] * count, "y": np.arange(2.0 * count)}
    run = fit(tmp_path, columns, {"hidden": [width, width]}, "train.steps=0", kind="mlp", trajectory="id")
    assert run.result.engine == engine
