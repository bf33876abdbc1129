"""Conditions in the equations, against closed forms and their derivatives."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from node_cli.ode.locking import locked, locking_of
from node_cli.training.simulation import simulate
from tests.engines.rig import OURS, Rig, assert_close, both_engines, central_differences, trained
from tests.problems import dataset, trajectory

TIMES = np.array([0, 0.9, 2.3, 4.1, 7.7, 10.2])
ACCURATE = {"rtol": 1e-9, "atol": 1e-11}


def overlap(t, start, end):
    return np.clip(t, start, end) - start


def train_of_pulses(t, first, width, period):
    return sum(overlap(t, start, start + width) for start in first + period * np.arange(400))


def sticking(t, v0, mu, a):
    """v' = a*t - mu*sign(v): it stops, sticks, and breaks away at t = mu/a."""
    stop = (mu - np.sqrt(mu**2 - 2 * a * v0)) / a
    return np.where(t < stop, v0 - mu * t + a * t**2 / 2, a * np.maximum(t - mu / a, 0) ** 2 / 2)


def coulomb(t, x0, mu):
    """x'' = -x - mu*sign(x'), from rest: half swings, until the spring no longer beats the friction."""
    x = np.zeros_like(t)
    for start in np.pi * np.arange(5):
        centre = mu * np.sign(x0) if abs(x0) > mu else x0
        x, x0 = np.where(t >= start, centre + (x0 - centre) * np.cos(t - start), x), 2 * centre - x0
    return x


@dataclass
class Case:
    """`exact` gives the first state."""

    equations: dict
    parameters: dict
    exact: object
    starts: dict = field(default_factory=dict)
    more: dict = field(default_factory=dict)
    data: object = None

    def rig(self, dtype=torch.float64):
        states = {name: self.starts.get(name, 0) for name in self.equations}
        config = {"states": states, "parameters": trained(**self.parameters), "equations": self.equations}
        rig = Rig.of(self.data or TIMES, dtype, **config, **self.more)
        rig.problem = locked(rig.problem)
        return rig


def with_input(values, hold):
    return dataset(trajectory(TIMES, u=values), inputs=("u",), hold=hold)


CASES = {
    "pulse": Case(
        {"y": "where(a < t < a + w, q, 0)"},
        {"a": 3.0, "w": 1e-3, "q": 2.0},
        lambda t, a, w, q: overlap(t, a, a + w) * q,
    ),
    "infusion": Case(
        {"y": "rate - k*y"},
        {"D": 3.3, "k": 0.4},
        lambda t, D, k: (1 - np.exp(-k * np.minimum(t, D))) / (k * D) * np.exp(-k * np.maximum(t - D, 0)),
        more={"define": {"on": "not t >= D", "rate": "on/D"}},
    ),
    "narrow_abs": Case(
        {"y": "abs(t - a) < w"}, {"a": 5.0, "w": 0.01}, lambda t, a, w: overlap(t, a - w, a + w)
    ),
    "narrow_bell": Case(
        {"y": "exp(-((t - a)/w)^2) > exp(-1)"},
        {"a": 5.0, "w": 0.01},
        lambda t, a, w: overlap(t, a - w, a + w),
    ),
    "triangle": Case({"y": "max(0, w - abs(t - a))"}, {"a": 5.0, "w": 0.02}, lambda t, a, w: (t > a) * w**2),
    "modulo": Case(
        {"y": "mod(t, T) < w"}, {"T": 1.6, "w": 0.01}, lambda t, T, w: train_of_pulses(t, 0, w, T)
    ),
    "crests": Case(
        {"y": "sin(w*t) > c"},
        {"w": 3.0, "c": 0.999},
        lambda t, w, c: train_of_pulses(t, np.arcsin(c) / w, 2 * np.arccos(c) / w, 2 * np.pi / w),
    ),
    "square_wave": Case({"y": "sign(sin(w*t))"}, {"w": 2.0}, lambda t, w: np.arccos(np.cos(w * t)) / w),
    "stairs": Case(
        {"y": "ceil(t/T) + (floor(t/T) == 2)"},
        {"T": 1.9},
        lambda t, T: sum(np.maximum(t - n * T, 0) for n in range(9)) + overlap(t, 2 * T, 3 * T),
    ),
    "branch_with_a_domain": Case(
        {"y": "where(t < D, 1 + (D - t)^2.5, 0)"},
        {"D": 3.0},
        lambda t, D: np.minimum(t, D) + (D**3.5 - np.maximum(D - t, 0) ** 3.5) / 3.5,
    ),
    "state_crosses": Case(
        {"y": "where(y < c, a, b)"},
        {"c": 3.0, "a": 2.0, "b": 0.5},
        lambda t, c, a, b: np.minimum(a * t, c + b * (t - c / a)),
    ),
    "stairs_of_a_state": Case(
        {"y": "a/(1 + floor(y))"},
        {"a": 1.1},
        lambda t, a: np.interp(a * t, np.cumsum(np.arange(9)), np.arange(9)),
    ),
    "leaves_with_no_speed": Case(
        {"y": "x > 0", "x": "max(t - a, 0)"}, {"a": 2.0}, lambda t, a: np.maximum(t - a, 0)
    ),
    "sticks_and_breaks_away": Case(
        {"v": "a*t - mu*sign(v)"}, {"v0": 1.0, "mu": 1.5, "a": 0.25}, sticking, {"v": "v0"}
    ),
    "coulomb": Case({"x": "v", "v": "-x - mu*sign(v)"}, {"x0": 2.0, "mu": 0.45}, coulomb, {"x": "x0"}),
    "sign_as_a_quotient": Case(
        {"x": "v", "v": "-x - mu*v/abs(v)"}, {"x0": 2.0, "mu": 0.45}, coulomb, {"x": "x0"}
    ),
    "two_slide_together": Case(
        {"y": "u + v", "u": "-a*sign(u) - sign(v)/4", "v": "-b*(v > 0) + b*(v < 0)"},
        {"a": 1.0, "b": 0.5},
        lambda t, a, b: sum(np.minimum(t, 1 / r) - r * np.minimum(t, 1 / r) ** 2 / 2 for r in (a + 0.25, b)),
        {"u": 1, "v": 1},
    ),
    "dose_lifts_it_off": Case(
        {"y": "where(y > 0, -k, 0)"},
        {"k": 0.7, "d": 2.0},
        lambda t, k, d: np.maximum(1 - k * t, 0) + (t > 3) * np.maximum(d - k * (t - 3), 0),
        {"y": 1},
        {"events": {"dose": {"at": [3], "set": {"y": "y + d"}}}},
    ),
    "coinciding": Case(
        {"y": "(t < a) + 3*(t > b) + 5*(t > 3)"},
        {"a": 3.0, "b": 3.0},
        lambda t, a, b: np.minimum(t, a) + 3 * np.maximum(t - b, 0) + 5 * np.maximum(t - 3, 0) + (t > 3),
        more={"events": {"dose": {"at": [3], "set": {"y": "y + 1"}}}},
    ),
    "input_rests_on_the_threshold": Case(
        {"y": "a*sign(u)"},
        {"a": 2.0},
        lambda t, a: a * (np.minimum(t, 0.9) - overlap(t, 2.3, 7.7)),
        data=with_input([0.7, 0, 0, -0.3, 0, 0], "linear"),
    ),
    "input_frees_it": Case(
        {"v": "u + a*t - mu*sign(v)"},
        {"a": 0.1, "mu": 1.0},
        lambda t, a, mu: (3 - mu) * np.maximum(t - 4.1, 0) + a / 2 * np.maximum(t**2 - 4.1**2, 0),
        data=with_input([0, 0.5, 0, 3, 3, 3], "previous"),
    ),
    "held_set_point": Case(
        {"y": "a*sign(u - y)"},
        {"a": 0.8},
        lambda t, a: np.where(t <= 4.1, np.minimum(a * t, 1), np.maximum(1 - a * (t - 4.1), -3)),
        data=with_input([1, 1, 1, -3, -3, -3], "previous"),
    ),
    "moving_set_point": Case(
        {"y": "a*sign(u - y)"},
        {"a": 0.8},
        lambda t, a: np.minimum(a * t, 1 + 0.3 * t),
        data=with_input(1 + 0.3 * TIMES, "linear"),
    ),
}


def check(case, engine, sensitivity, tolerance=2e-6, dtype=torch.float64, **method):
    rig = case.rig(dtype)
    weights = rig.weights.double()
    cotangent = rig.blank()
    cotangent[:, 0] = factors = torch.linspace(1, 2, len(TIMES))
    solution = rig.gradient(engine, sensitivity, cotangent, **(method or ACCURATE))
    assert rig.statuses(solution) == ["reached_end"]
    assert_close(solution.outputs[:, 0], case.exact(TIMES, *weights.tolist()), tolerance)
    wanted = central_differences(lambda x: case.exact(TIMES, *x.tolist()) @ factors.numpy(), weights, 1e-7)
    assert_close(solution.grad_weights, wanted, 10 * tolerance)
    return solution


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_the_closed_forms(name):
    check(CASES[name], "torch", "backprop")


@pytest.mark.parametrize("name", ["crests", "sticks_and_breaks_away", "held_set_point"])
def test_compiled_values_and_gradients_are_the_closed_forms(name):
    check(CASES[name], "native", "backprop")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("engine", "sensitivity"), OURS)
@pytest.mark.parametrize("name", CASES)
def test_every_sensitivity_agrees(name, engine, sensitivity):
    check(CASES[name], engine, sensitivity)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "method",
    [
        {"name": "stiff", **ACCURATE},
        {"name": "dopri8", **ACCURATE},
        {"name": "rk4", "step": 0.01},
        {"dtype": torch.float32, "rtol": 1e-5, "atol": 1e-7, "tolerance": 2e-3},
    ],
    ids=lambda method: method.get("name", "float32"),
)
@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_method_agrees(name, method):
    if name == "leaves_with_no_speed" and method.get("name") == "stiff":
        pytest.xfail("It grazes: rounding in the dense output crosses the threshold again, with no speed.")
    check(CASES[name], "native", "backprop", **{"tolerance": 1e-5} | method)


@both_engines
def test_a_switch_at_the_start_can_move_later(engine):
    rig = Case({"y": "t >= lag"}, {"lag": 0.0}, None).rig()
    assert rig.derivative(engine, "backprop", -1, 0) == pytest.approx([-1])


def test_switches_on_many_samples_are_not_taken_for_a_pile_up():
    times = np.arange(301) * 0.1
    case = Case(
        {"y": "a*(mod(t, 0.2) < 0.1) + floor(10*t)"}, {"a": 1.0}, None, data=dataset(trajectory(times))
    )
    steps = np.arange(301)
    assert_close(
        case.rig().solve("native").outputs[:, 0], 0.1 * ((steps + 1) // 2 + steps * (steps - 1) / 2), 1e-9
    )


def test_each_trajectory_switches_at_its_own_covariate():
    data = dataset(*(trajectory(TIMES, str(end), covariates={"end": end}) for end in (0.0, 0.9, 3.0, 50.0)))
    rig = Case({"y": "a*(t < end)"}, {"a": 2.0}, None, data=data).rig()
    wanted = np.concatenate([2 * np.minimum(TIMES, end) for end in (0, 0.9, 3, 50)])
    assert_close(rig.solve("torch").outputs[:, 0], wanted, 1e-12)


def test_modes_and_their_events_stay_hidden():
    rig = CASES["dose_lifts_it_off"].rig()
    simulation = simulate(rig.model, rig.data, rig.backend("torch"), log_events=True)
    assert simulation.states.shape == (len(TIMES), 1)
    assert [(firing.event, firing.t) for firing in simulation.solution.firings] == [(0, 3)]


@pytest.mark.parametrize(
    "slope",
    [
        "-abs(y)*y",
        "max(y, 0)",
        "where(y > a, a*(y - a), 0)",
        "where(y > 0, sqrt(y), 0)",
        "where(a > 1, y, -y)",
    ],
)
def test_a_field_that_cannot_jump_has_no_switch(slope):
    rig = Rig.of(TIMES, states={"y": 1}, parameters=trained(a=2), equations={"y": slope})
    assert locking_of(rig.model.system) is None
