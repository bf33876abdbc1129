"""A derivative is as accurate where the solution gives the step control nothing to measure."""

import numpy as np
import pytest
import torch
from scipy.linalg import expm

from node_cli.ode.method import Perturbs
from tests.engines.rig import DISCRETE, Rig, assert_close, trained
from tests.sampling import sampled

exhaustive = pytest.mark.exhaustive
TIMES = np.array([0, 0.3, 1, 4, 20, 100])
WAYS = [(engine, name) for engine in ("native", "torch") for name in DISCRETE]


@pytest.fixture(scope="module")
def spring():
    """x'' = w^2 (a - x) - c x', beside a state that moves slowly. At t = 98 it is kicked by nothing."""
    return Rig.of(
        TIMES,
        states={"x": "x0", "v": 0, "z": 1},
        parameters=trained(a=1, x0=1, w=1, c=1, r=0, kick=0),
        equations={"x": "v", "v": "w^2*(a - x) - c*v", "z": "-r*z"},
        events={"kick": {"at": [98], "set": {"x": "x + kick"}}},
    )


def wanted(w, c):
    """The derivatives of x by a and by the kick."""
    free = np.array([expm(np.array([[0, 1], [-w * w, -c]]) * t)[0, 0] for t in [*TIMES, 2]])
    return np.column_stack([1 - free[:-1], free[-1] * (TIMES > 98)])


CASES = {
    "damped": ({}, "dopri5"),
    "undamped": ({"w": 3, "c": 0}, "tsit5"),
    "nearly at rest": ({"x0": 1 + 1e-6}, "dopri5"),
    "partly at rest": ({"w": 4, "r": 0.01}, "dopri5"),
    "eighth order": ({}, "dopri8"),
    "implicit": ({}, "stiff"),
    "stiff": ({"w": 1e3, "c": 1e6}, "stiff"),
    "stiff, and found to be": ({"w": 1e3, "c": 1e6}, "auto"),
}


def with_values(rig, **changes):
    values = {"a": 1, "x0": 1, "w": 1, "c": 1, "r": 0, "kick": 0} | changes
    return torch.tensor(list(values.values()), dtype=rig.dtype), wanted(values["w"], values["c"])


@pytest.mark.parametrize("case", CASES)
def test_the_jacobian_at_rest_is_that_of_the_closed_form(spring, case):
    changes, name = CASES[case]
    weights, derivatives = with_values(spring, **changes)
    solver = spring.solver("native", name=name, rtol=1e-8)
    found = solver.jacobian(weights, spring.parameters)
    # From x = 0 the solution is that same curve, so its error is the one to match.
    moving = solver.solve(weights * (torch.arange(6) != 1), spring.parameters).outputs[:, 0]
    allowed = 3 * max(np.abs(moving.numpy() - derivatives[:, 0]).max(), 1e-8)
    assert_close(found.grad_weights[:, 0, [0, 5]], derivatives, allowed)
    assert found.counts[0, 1:].sum() < 5000


@pytest.mark.parametrize("way", sampled(WAYS, 6))
@pytest.mark.parametrize("case", sampled(["damped", "stiff, and found to be"], 2))
def test_every_way_takes_the_same_steps_to_it(spring, way, case):
    (changes, name), (engine, sensitivity) = CASES[case], way
    weights, derivatives = with_values(spring, **changes)
    cotangent, method = spring.blank(), {"name": name, "rtol": 1e-5}
    cotangent[:, 0] = 1
    solver = spring.solver(engine, sensitivity=sensitivity, **method)
    found = solver.gradient(weights, spring.parameters, None, cotangent)
    assert_close(found.grad_weights[[0, 5]], derivatives.sum(0), 1e-4)
    native = spring.solver("native", **method).jacobian(weights, spring.parameters)
    assert found.counts.tolist() == native.counts.tolist()


def test_a_solve_with_no_derivative_takes_no_more_steps_for_it(spring):
    assert spring.solve("native").counts[0, 1] < 12


@pytest.mark.parametrize("engine", ["native", pytest.param("torch", marks=exhaustive)])
@pytest.mark.parametrize("name", ["auto", "stiff"])
def test_a_trial_can_take_the_steps_of_the_derivative(spring, engine, name):
    weights, _ = with_values(spring, r=0.01)
    solver = spring.solver(engine, name=name, rtol=1e-4, perturbs=Perturbs.ALWAYS)
    plain, recorded = solver.solve(weights, spring.parameters), solver.record(weights, spring.parameters)
    assert torch.equal(plain.outputs, recorded.outputs.detach()) and plain.counts[0, 1] > 12


@exhaustive
@pytest.mark.parametrize("name", ["dopri5", "auto", "stiff"])
@pytest.mark.parametrize("points", [2, 40])
@pytest.mark.parametrize("rate", [0, 0.05])
def test_a_mode_that_symmetry_hides(name, points, rate):
    """All points move alike, so the solution never shows how fast they mix."""
    rig = Rig.of(
        [0, 10, 20],
        states={"u": {"shape": [points], "init": 1}},
        parameters={**trained(source=0), "at": [1] + [0] * (points - 1)},
        equations={"u": f"20*laplacian(u, periodic) - {rate}*u + source*at"},
    )
    unit = np.eye(points)
    matrix = 20 * (np.roll(unit, 1, 0) + np.roll(unit, -1, 0) - 2 * unit) - rate * unit
    whole = expm(20 * np.block([[matrix, unit[:, :1]], [np.zeros((1, points + 1))]]))
    found = rig.solver("native", name=name).jacobian(rig.weights, rig.parameters)
    assert_close(found.grad_weights[-1, :points, 0], whole[:-1, -1], 1e-5)


@exhaustive
@pytest.mark.parametrize("power", [0.5, 0.1])
def test_an_infinite_jacobian_does_not_stop_the_solve(power):
    rig = Rig.of([0, 1, 5], states={"x": 0}, parameters=trained(k=1), equations={"x": f"k - x^{power}"})
    solver, cotangent = rig.solver("native", rtol=1e-9), rig.cotangent()
    found = solver.gradient(rig.weights, rig.parameters, None, cotangent)
    assert_close(found.grad_weights, rig.differences(solver, cotangent, 1e-3), 1e-4)
