"""A binding that is far faster than the steps, with conserved totals, against its closed form."""

import numpy as np
import pytest
import torch

from tests.engines.rig import Rig, trained
from tests.problems import dataset, trajectory

FLUX = "1e7*(k*A*B - C)"


def bound(p):
    total = p[1] + 2 + 1 / p[0]
    return (total - (total**2 - 8 * p[1]).sqrt()) / 2


@pytest.mark.parametrize(
    ("engine", "others"),
    [
        ("native", 1),
        *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in [("torch", 1), ("native", 30)]),
    ],
)
def test_rounding_does_not_grow_in_the_derivative(engine, others):
    """With many states and few parameters, the Jacobian is taken by columns and the factors are sparse."""
    rig = Rig.of(
        dataset(trajectory([0, 1e4, 5e4])),
        states={"A": "a", "B": 2, "C": 0, "z": [0] * others},
        equations={"A": f"-{FLUX}", "B": f"-{FLUX}", "C": FLUX, "z": "1e-4*(C - z)"},
        parameters=trained(k=1, a=1),
    )
    solver, wanted = rig.solver(engine, name="stiff", rtol=1e-7), torch.func.grad(bound)(rig.weights)
    found = solver.jacobian(rig.weights, rig.parameters)
    np.testing.assert_allclose(found.grad_weights[-1, 2], wanted, rtol=1e-3)
    cotangent = torch.zeros_like(found.outputs)
    cotangent[-1, 2] = 1
    backward = solver.gradient(rig.weights, rig.parameters, None, cotangent)
    np.testing.assert_allclose(backward.grad_weights, wanted, rtol=1e-3)
