import numpy as np
import pytest
from scipy.optimize import curve_fit, minimize_scalar
from scipy.special import huber

from node_cli.diagnostic import DiagnosticError
from tests.fitting import decay, fit

T = np.linspace(0, 4, 21)
NOISE = np.random.default_rng(0).standard_normal((2, len(T)))
Y, Z = np.exp(-0.8 * T) * (1 + 0.1 * NOISE[0]), 50 * np.exp(-0.8 * T) * (1 + 0.1 * NOISE[1])
EXACT = ("solver.rtol=1e-11", "solver.atol=1e-12")


def errors(k):
    return np.array([np.exp(-k * T) - Y, 50 * np.exp(-k * T) - Z])


SPREAD = np.array([[Y.std()], [Z.std()]])
LOSSES = {
    "loss=mse": lambda k: np.mean((errors(k) / SPREAD) ** 2),
    "loss.scale=none": lambda k: np.mean(errors(k) ** 2),
    "loss=log": lambda k: np.mean(np.log(1 + errors(k) / [Y, Z]) ** 2),
    "loss=mae": lambda k: np.mean(np.abs(errors(k) / SPREAD)),
    "loss=huber loss.delta=0.05": lambda k: np.mean(huber(0.05, errors(k) / SPREAD)),
    "loss=norm": lambda k: np.mean(np.hypot(*errors(k))),
    "loss.sigma.z=0.1*z+0.2*t": lambda k: np.mean((errors(k) / [Y.std() + 0 * T, 0.1 * Z + 0.2 * T]) ** 2),
}


@pytest.mark.parametrize("setting", LOSSES)
def test_each_loss_has_its_stated_value_gradient_and_minimum(tmp_path, setting):
    loss, model = LOSSES[setting], decay() | {"observe": {"y": "y", "z": "50*y"}}
    start, end = (
        fit(tmp_path, {"t": T, "y": Y, "z": Z}, model, *setting.split(), *EXACT, *more)
        for more in (["train.steps=0"], [])
    )
    assert start.result.loss == pytest.approx(loss(0.3), rel=1e-8)
    assert start.result.parameters["k"]["gradient"] == pytest.approx(
        (loss(0.300001) - loss(0.299999)) / 2e-6, rel=1e-6
    )
    assert end.result.loss == pytest.approx(minimize_scalar(loss, (0.5, 1), tol=1e-12).fun, rel=1e-5)
    assert end.result.metrics["train"]["sse"] == pytest.approx((errors(end["k"]) ** 2).sum(), rel=1e-6)


def test_the_log_loss_refuses_a_zero_by_its_line(tmp_path):
    with pytest.raises(DiagnosticError) as refusal:
        fit(tmp_path, {"t": [0, 1, 2], "y": [1, 0.5, 0]}, decay(), "loss=log")
    assert refusal.value.diagnostic.line == 4


@pytest.mark.parametrize("optimizer", ["lm", "lbfgs"])
def test_finite_differences_are_exact_for_a_parabola_on_uneven_times(tmp_path, optimizer):
    t = np.array([0, 0.1, 0.5, 0.6, 1.3, 2])
    model = {
        "states": {"x": 0, "v": "v0"},
        "parameters": {"a": {"init": 1}, "v0": {"init": 1}},
        "equations": {"x": "v", "v": "a"},
        "observe": {"speed": "diff(x)", "force": "2*diff2(x) + v"},
    }
    run = fit(tmp_path, {"t": t, "speed": 2 + 3 * t, "force": 8 + 3 * t}, model, f"optimizer={optimizer}")
    assert (run["a"], run["v0"]) == pytest.approx((3, 2), rel=1e-7)


def test_standard_errors_and_correlations_are_those_of_scipy(tmp_path):
    model = decay(y0="y0")
    model["parameters"]["y0"] = {"init": 2}
    run = fit(tmp_path, {"t": T, "y": Y}, model, *EXACT)
    _, covariance = curve_fit(lambda t, k, y0: y0 * np.exp(-k * t), T, Y, xtol=1e-14, ftol=1e-14)
    spread = np.sqrt(np.diag(covariance))
    assert [run.result.parameters[name]["stderr"] for name in ("k", "y0")] == pytest.approx(spread, rel=1e-5)
    assert run.result.correlations["k"]["y0"] == pytest.approx(covariance[0, 1] / spread.prod(), rel=1e-5)
    assert not run.codes


def test_parameters_that_appear_only_as_a_product_cannot_be_told_apart(tmp_path):
    model = {
        "states": {"y": "y0"},
        "parameters": {"a": {"init": 1}, "b": {"init": 2}, "y0": {"init": 2}},
        "equations": {"y": "-a*b*y"},
    }
    run = fit(tmp_path, {"t": T, "y": Y}, model)
    (finding,) = (finding for finding in run.findings if finding["code"] == "not-identifiable")
    assert finding["message"].endswith("a, b.") and "network" not in finding["fix"]
    assert [each["stderr"] is None for each in run.result.parameters.values()] == [True, True, False]
    assert not fit(tmp_path, {"t": T, "y": Y}, model, "model.parameters.b=2").codes
