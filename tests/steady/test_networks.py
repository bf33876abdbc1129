"""Random closed reaction networks, most of whose reactions die out, against a long solve by SciPy."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from tests.engines.rig import trained
from tests.sampling import sampled
from tests.steady.test_rests import at_rest, rest_of

SPECIES = "ABCDEF"
# From, to, and the rate over its constant.
REACTIONS = [
    ("A", "B", "A"),
    ("A", "C", "A**2"),
    ("A", "D", "A**4/(1 + A**4)"),
    ("B", "A", "B"),
    ("B", "C", "A*B"),
    ("B", "E", "B/(1 + B)"),
    ("C", "D", "C**2"),
    ("C", "B", "C"),
    ("E", "F", "E**2"),
    ("D", "F", "A*D"),
    ("F", "E", "F"),
    ("D", "C", "D"),
]
EQUATIONS = {
    name: " + ".join(
        f"{(to == name) - (of == name)}*k{i}*{rate}" for i, (of, to, rate) in enumerate(REACTIONS)
    )
    for name in SPECIES
}
START = [1, 0.5, 0.2, 0, 0.7, 0]
SLOPES = compile(f"[{', '.join(EQUATIONS.values())}]", "slopes", "eval")


@pytest.fixture(scope="module")
def network():
    rates = trained(**{f"k{i}": 1 for i in range(len(REACTIONS))})
    return at_rest(dict(zip(SPECIES, START, strict=True)), EQUATIONS, parameters=rates)


def long_after(rates, end=1e8):
    names = {f"k{i}": rate for i, rate in enumerate(rates)}

    def slope(_, y):
        return eval(SLOPES, names | dict(zip(SPECIES, y.clip(min=0), strict=True)))

    return solve_ivp(slope, (0, end), START, "LSODA", rtol=1e-11, atol=1e-15).y[:, -1]


def settling_rates(random):
    """Not those with a tail that falls more slowly than 1/t, which outlasts the long solve."""
    while True:
        rates = 10 ** random.uniform(-1, 1, len(REACTIONS)) * (random.random(len(REACTIONS)) < 0.4)
        if np.abs(long_after(rates) - long_after(rates, 1e7)).max() < 1e-5:
            return rates


@pytest.mark.parametrize(
    "case", sampled([(seed, ("auto", "stiff")[seed % 2]) for seed in range(40)], every=8), ids=str
)
def test_the_rest_and_its_derivative(network, case):
    seed, solver = case
    random = np.random.default_rng(seed)
    rates = settling_rates(random)
    move = rates * random.standard_normal(len(rates))
    y, derivative = rest_of(network, weights=rates.tolist(), name=solver)
    np.testing.assert_allclose(y, long_after(rates), atol=2e-5)
    wanted = (long_after(rates + 1e-3 * move) - long_after(rates - 1e-3 * move)) / 2e-3
    np.testing.assert_allclose(derivative @ move, wanted, atol=2e-4)
