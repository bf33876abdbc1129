"""loss.add"""

import numpy as np
import pytest
from scipy.optimize import minimize

from node_cli.diagnostic import DiagnosticError
from tests.fitting import fit, noisy
from tests.sampling import sampled

T = np.linspace(0, 4, 30)
Y = noisy(np.exp(-0.7 * T), 0.02)
TWO_RATES = {
    "states": {"y": 1},
    "parameters": {"a": {"init": 0.2}, "b": {"init": 0.3}},
    "equations": {"y": "-(a + b)*y"},
}
TERMS = "loss.add=['0.1*(a - 2*b)^2', '1e-3*exp(a)']"


def loss(values):
    a, b = values
    return np.mean((np.exp(-(a + b) * T) - Y) ** 2) / Y.var() + 0.1 * (a - 2 * b) ** 2 + 1e-3 * np.exp(a)


@pytest.mark.parametrize("optimizer", sampled(["auto", "lbfgs", "adam"], 3))
def test_added_terms_decide_what_the_data_leave_open(tmp_path, optimizer):
    best = minimize(loss, [0.2, 0.3], method="Nelder-Mead", tol=1e-12)
    run = fit(tmp_path, {"t": T, "y": Y}, TWO_RATES, TERMS, f"optimizer={optimizer}")
    assert [run["a"], run["b"]] == pytest.approx(best.x, abs=1e-5)
    assert run.result.loss == pytest.approx(best.fun, rel=1e-5)
    assert not run.warnings


@pytest.mark.parametrize(("term", "words"), [("y^2", "'y' is not a parameter"), ("3", "trained parameters")])
def test_a_term_of_anything_else_is_refused(tmp_path, term, words):
    with pytest.raises(DiagnosticError, match=words) as refusal:
        fit(tmp_path, {"t": T, "y": Y}, TWO_RATES, f"loss.add=['a^2', '{term}']")
    assert refusal.value.diagnostic.key == "loss.add.1"
