"""Across a relaxation oscillator's jumps the solution is right long before its derivative is."""

from functools import cache

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from tests.fitting import fit, noisy

TIMES = np.linspace(0, 3000, 25)
MODEL = {
    "states": {"x": 2, "v": 0},
    "parameters": {"mu": {"init": 1002}},
    "equations": {"x": "v", "v": "mu*(1 - x^2)*v - x"},
}


def path(mu):
    def field(t, y):
        return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]

    return solve_ivp(field, (0, 3000), [2, 0], "LSODA", t_eval=TIMES, rtol=1e-11, atol=1e-13).y[0]


@cache
def problem():
    """The data, and SciPy's estimate and standard error by one Gauss-Newton step from the truth."""
    truth, slope = path(1000), (path(1000.1) - path(999.9)) / 0.2
    errors = noisy(0 * truth, 0.01)
    step = slope @ errors / (slope @ slope)
    variance = ((errors - step * slope) ** 2).sum() / (len(TIMES) - 1)
    return {"t": TIMES, "x": truth + errors}, 1000 + step, np.sqrt(variance / (slope @ slope))


def assert_right(run):
    _, value, error = problem()
    assert run["mu"] == pytest.approx(value, abs=0.1 * error) and not run.warnings
    assert run.result.parameters["mu"]["stderr"] == pytest.approx(error, rel=0.1)


def test_auto_tightens_until_the_standard_error_holds(tmp_path):
    assert_right(fit(tmp_path, problem()[0], MODEL, "solver.rtol=1e-5"))


@pytest.mark.parametrize(
    "choice", ["solver=stiff", pytest.param("dtype=float32", marks=pytest.mark.exhaustive)]
)
def test_otherwise_it_is_a_warning_whose_fix_works(tmp_path, choice):
    (warning,) = fit(tmp_path, problem()[0], MODEL, choice).warnings
    assert warning["code"] == "inaccurate-solve" and "standard error of mu" in warning["message"]
    advised = warning["fix"].removeprefix("Use ").partition(",")[0].split()
    assert_right(fit(tmp_path, problem()[0], MODEL, choice, *advised))
