"""Rows before `dataset.start` are solved backward, and a test record's hidden start is estimated."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline
from scipy.optimize import curve_fit

import node_cli
from tests.fitting import assert_least_squares, decay, fit, noisy

T = np.linspace(0, 5, 11)


def test_a_value_known_at_the_last_time(tmp_path):
    y = noisy(2 * np.exp(-0.4 * (T - 5)), 0.02)
    run = fit(tmp_path, {"t": T[::-1], "y": y[::-1]}, decay(0.1, 2), start=5)
    assert_least_squares(run, lambda t, k: 2 * np.exp(-k * (t - 5)), T, y, k=0.4)
    table = node_cli.load(run.result.folder).simulate(until=7, step=0.7)
    assert table.t.tolist() == pytest.approx(np.arange(11) * 0.7)
    assert table.y.to_numpy() == pytest.approx(2 * np.exp(-run["k"] * (table.t.to_numpy() - 5)), rel=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("start", [2.2, 3, 6])
def test_a_state_with_no_init_is_fitted_at_the_start(tmp_path, start):
    y = noisy(5 * np.exp(-0.4 * T), 0.02)
    run = fit(tmp_path, {"t": T, "y": y}, decay(0.1, None), start=start)
    (k, _), covariance = curve_fit(lambda t, k, a: a * np.exp(-k * t), T, y, [0.4, 5])
    assert run["k"] == pytest.approx(k, abs=0.02 * covariance[0, 0] ** 0.5)
    assert run.result.parameters["k"]["stderr"] == pytest.approx(covariance[0, 0] ** 0.5, rel=0.02)


U = np.array([1, 1, 0, 2, 2, 2, -1, 0, 0, 3, 1.0])
HOLDS = {
    "previous": lambda t: U[np.clip(np.searchsorted(T, t, side="right") - 1, 0, None)],
    "linear": lambda t: np.interp(t, T, U),
    "cubic": CubicSpline(T, U),
}


def driven(hold, start, k):
    """By SciPy, a stretch between two breaks at a time, outward from y(start) = 1."""
    found, breaks = {start: 1.0}, np.union1d(T, [1.2, start])
    for way in (breaks[breaks >= start], breaks[breaks <= start][::-1]):
        for a, b in pairwise(way):

            def slope(t, y, middle=(a + b) / 2):
                return -k * y + HOLDS[hold](middle if hold == "previous" else t) + np.sin(t) + (middle < 1.2)

            found[b] = solve_ivp(slope, (a, b), [found[a]], rtol=1e-11, atol=1e-12).y[0, -1]
    return np.array([found[t] for t in T])


@pytest.mark.parametrize(
    ("hold", "start", "overrides"),
    [
        ("previous", 3.2, []),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("previous", 3.0, ["engine=torch", "solver=rk4", "solver.step=0.1"]),
                ("linear", 3.2, ["solver=rk4", "solver.step=0.02"]),
                ("cubic", 5.0, ["solver=stiff"]),
                ("previous", 3.5, ["sensitivity=adjoint"]),
            ]
        ),
    ],
)
def test_inputs_switches_and_gradients_hold_on_both_sides_of_the_start(tmp_path, hold, start, overrides):
    model = {**decay(0.5), "equations": {"y": "-k*y + u + sin(t) + (t < 1.2)"}}
    y, keys = driven(hold, start, 0.3), {"inputs": ["u"], "hold": hold, "start": start}
    y[[2, 6, 7]] = np.nan
    run = fit(
        tmp_path, {"t": T, "y": y, "u": U}, model, "train.steps=0", "loss.scale=none", *overrides, **keys
    )

    def loss(k):
        return np.nanmean((driven(hold, start, k) - y) ** 2)

    assert run.table("predictions").y.to_numpy() == pytest.approx(driven(hold, start, 0.5), abs=1e-4)
    assert run.result.loss == pytest.approx(loss(0.5), rel=1e-4)
    assert run.result.parameters["k"]["gradient"] == pytest.approx(
        (loss(0.5001) - loss(0.4999)) / 2e-4, rel=1e-3
    )


@pytest.mark.parametrize(
    "event", [{"when": "y - 3", "set": {"y": 1}}, {"rows": "dose", "set": {"y": "y + dose"}}]
)
def test_an_event_is_not_solved_backward(tmp_path, event):
    columns, model = {"t": T, "y": T, "dose": (T == 1) * 1.0}, {**decay(), "events": {"e": event}}
    with pytest.raises(node_cli.DiagnosticError, match="backward"):
        fit(tmp_path, columns, model, start=2)


SPRING = {
    "states": {"x": None, "v": 0},
    "parameters": {"w": {"init": 1.2}},
    "equations": {"x": "v", "v": "-w^2*x"},
}


def swing(folder, model, rows):
    pd.DataFrame({"t": T, "x": np.cos(1.3 * T) + 2 * np.sin(1.3 * T)}).to_csv(
        folder / "test.csv", index=False
    )
    return fit(
        folder, {"t": T, "x": np.cos(1.3 * T)}, model, test={"path": "test.csv", "estimate_start": rows}
    )


def test_a_test_records_hidden_start_is_fitted_on_rows_that_are_not_scored(tmp_path):
    run = swing(tmp_path, SPRING, 4)
    table, trained = run.table("predictions"), node_cli.load(run.result.folder)
    assert table[table.split == "test"].v.iloc[0] == pytest.approx(2.6, abs=1e-4)
    assert run.result.metrics["test"]["rmse"]["x"] < 1e-4
    assert not run.warnings
    assert [each.skip for each in trained.dataset.trajectories] == [0, 4]
    assert trained.simulate().v.to_numpy() == pytest.approx(table.v.to_numpy(), abs=1e-9)
    assert trained.simulate(initial={"v": 7}).query("t == 0").v.tolist() == [7, 7]


@pytest.mark.exhaustive
def test_too_few_rows_for_a_hidden_start_are_a_warning(tmp_path):
    (found,) = swing(tmp_path, SPRING, 1).warnings
    assert (found["key"], "initial v" in found["message"]) == ("dataset.test.estimate_start", True)
