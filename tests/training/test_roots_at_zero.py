"""Roots and powers of a state that starts at zero or reaches it."""

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import lambertw

import node_cli
from node_cli.diagnostic import Code, DiagnosticError
from tests.engines.rig import CONTINUOUS, OURS, TIGHT, Rig, assert_close, central_differences, trained
from tests.fitting import assert_least_squares, fit, noisy
from tests.training.test_switched_fits import model

T = np.linspace(0, 12, 13)


def draining(t, k):
    return np.maximum(3 - k * t / 2, 0) ** 2


def filling(t, q, k):
    return (q / k * (1 + np.nan_to_num(lambertw(-np.exp(-1 - k * k * t / (2 * q))).real, nan=-1))) ** 2


def hill(t, a, n):
    return np.array([quad(lambda s: (a * s) ** n / (1 + (a * s) ** n), 0, end)[0] for end in t])


def advice(run):
    return [(each["key"], each["t"]) for each in run.findings if each["code"] == "root-at-zero"]


def test_a_tank_that_runs_empty_is_fitted(tmp_path):
    y = noisy(draining(T, 0.7), 0.05)
    run = fit(tmp_path, {"t": T, "y": y}, model("-k*sqrt(y)", 9, k=0.2))
    assert_least_squares(run, draining, T, y, k=0.7)
    assert advice(run) == [("model.equations.y", 9)]
    with pytest.raises(DiagnosticError, match="root is -4 at t = 0"):
        node_cli.load(run.result.folder).predict(initial={"y": -4})


def test_a_tank_that_starts_empty_is_fitted(tmp_path):
    y = noisy(filling(T, 2, 0.8), 0.02)
    run = fit(tmp_path, {"t": T, "y": y}, model("q - k*y^0.5", q=1, k=0.2))
    assert_least_squares(run, filling, T, y, q=2, k=0.8)
    assert advice(run) == [("model.equations.y", 0)]


def test_an_exponent_is_fitted_from_above_one_to_below(tmp_path):
    y, written = noisy(hill(T, 0.5, 0.7), 0.002), model("x^n/(1 + x^n)", a=0.3, n=2)
    written["states"]["x"], written["equations"]["x"] = 0, "a"
    assert_least_squares(fit(tmp_path, {"t": T, "y": y}, written), hill, T, y, a=0.5, n=0.7)


def used_up(t, k, n):
    return np.maximum(2 ** (1 - n) - (1 - n) * k * t, 0) ** (1 / (1 - n))


@pytest.mark.parametrize("power", ["y^n", pytest.param("max(y, 0)^n", marks=pytest.mark.exhaustive)])
def test_a_reaction_of_low_order_has_the_right_standard_errors(tmp_path, power):
    t = np.linspace(0, 20, 41)
    y = noisy(used_up(t, 0.4, 0.08), 0.01)
    run = fit(tmp_path, {"t": t, "y": y}, model(f"-k*{power}", 2, k=0.2, n=1))
    assert_least_squares(run, used_up, t, y, k=0.4, n=0.08)


@pytest.mark.parametrize("slope", ["1/(1 + (1/x)^n)", "1/(1 + x^-n)"])
def test_a_hill_term_may_divide_by_its_state(slope):
    equations = {"y": slope, "x": "a"}
    rig = Rig.of(T, states={"y": 0, "x": 0}, parameters=trained(a=0.5, n=0.7), equations=equations)
    cotangent = rig.blank()
    cotangent[:, 0] = 1
    solution = rig.gradient("torch", "backprop", cotangent)
    assert_close(solution.outputs[:, 0], hill(T, 0.5, 0.7), 1e-6)
    wanted = central_differences(lambda x: hill(T, *x.tolist()).sum(), rig.weights)
    assert_close(solution.grad_weights, wanted, 1e-4)


CASES = {
    "draining": ("-k*sqrt(y)", 9, {"k": 0.7}, draining),
    "filling": ("q - k*sqrt(y)", 0, {"q": 2, "k": 0.8}, filling),
    "of_time": ("(t/a)^n", 0, {"a": 4, "n": 0.6}, lambda t, a, n: a * (t / a) ** (n + 1) / (n + 1)),
    "speed": ("g - sqrt(y^2)*y", 0, {"g": 0.1}, lambda t, g: g**0.5 * np.tanh(g**0.5 * t)),
}
WAYS = [
    way if way == ("torch", "backprop") else pytest.param(*way, marks=pytest.mark.exhaustive) for way in OURS
]


@pytest.mark.parametrize(("engine", "sensitivity"), WAYS)
@pytest.mark.parametrize("name", CASES)
def test_gradients_are_those_of_the_closed_forms(name, engine, sensitivity):
    if name == "draining" and sensitivity in CONTINUOUS:
        pytest.skip("The adjoint equation is singular where the tank runs empty; see the next test.")
    slope, start, parameters, exact = CASES[name]
    rig = Rig.of(T, states={"y": start}, parameters=trained(**parameters), equations={"y": slope})
    # Past an empty tank, the gradient's error goes as the square root of the tolerance.
    solution = rig.gradient(engine, sensitivity, **(TIGHT if name == "draining" else {}))
    assert_close(solution.outputs[:, 0], exact(T, *parameters.values()), 1e-6)
    wanted = central_differences(lambda x: exact(T, *x.tolist()).sum(), rig.weights)
    assert_close(solution.grad_weights, wanted, 1e-4)


@pytest.mark.exhaustive
def test_the_continuous_adjoints_are_never_silently_wrong_past_an_empty_tank():
    rig = Rig.of(T, states={"y": 9}, parameters=trained(k=0.7), equations={"y": "-k*sqrt(y)"})
    assert [each.code for each in rig.gradient("torch", "adjoint").findings] == [Code.ADJOINT_DRIFT]
    try:  # Rounding decides whether a step gets across.
        found = rig.gradient("torch", "interpolating").grad_weights
    except DiagnosticError as error:
        assert "could not be solved backward" in str(error)
    else:
        assert_close(found, central_differences(lambda k: draining(T, k.item()).sum(), rig.weights), 1e-4)


def test_an_observed_root_of_an_empty_tank_is_zero():
    rig = Rig.of(
        T,
        states={"y": 9},
        parameters=trained(k=0.7),
        equations={"y": "-k*sqrt(y)"},
        observe={"flow": "sqrt(y)"},
    )
    solution = rig.gradient("torch", "backprop")
    assert_close(solution.outputs[:, 1], draining(T, 0.7) ** 0.5, 1e-5)
    wanted = central_differences(
        lambda k: (draining(T, k.item()) + draining(T, k.item()) ** 0.5).sum(), rig.weights
    )
    assert_close(solution.grad_weights, wanted, 1e-3)


@pytest.mark.parametrize(
    ("root", "slope", "operation"),
    [
        ("sqrt(y)", "-k*root - 1", "sqrt"),
        ("sqrt(y - 10)", "-k*root", "sqrt"),
        ("(y - 10)^1.5", "k*root", "pow"),
        ("log(y - 10)", "-k*root", "log"),
    ],
    ids=["driven_below", "starts_below", "power", "logarithm"],
)
def test_a_real_nan_is_named_at_its_line(tmp_path, root, slope, operation):
    written = model(slope, 9, k=0.7) | {"define": {"root": root}}
    run = fit(tmp_path, {"t": T, "y": draining(T, 0.7)}, written, "engine=torch", "optimizer=lm")
    (finding,) = [each for each in run.findings if each["severity"] == "error"]
    assert run.result.exit_status == 1 and finding["line"]
    assert (finding["code"], finding["key"], finding["operation"]) == (
        "non-finite",
        "model.define.root",
        operation,
    )
