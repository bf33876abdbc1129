"""Where a trajectory comes to rest, and the derivative of that, against closed forms and SciPy."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

from node_cli.ode.locking import locked
from node_cli.ode.solution import Unrest
from tests.engines.rig import OURS, TIGHT, Rig, assert_close, trained, whole_gradient
from tests.problems import dataset, trajectory
from tests.sampling import sampled

exhaustive = pytest.mark.exhaustive
engines = pytest.mark.parametrize("engine", ["native", pytest.param("torch", marks=exhaustive)])
INF = np.inf


def at_rest(states, equations, dtype=torch.float64, **config):
    """One sample, at t = inf."""
    rig = Rig.of(dataset(trajectory([INF], start=0)), dtype, states=states, equations=equations, **config)
    rig.problem = locked(rig.problem)
    return rig


def rest_of(rig, engine="native", weights=None, **method):
    """The states, and their derivative by the weights."""
    weights = rig.weights if weights is None else torch.tensor(weights, dtype=rig.dtype)
    found, count = rig.solver(engine, **method).jacobian(weights, rig.parameters), len(rig.model.states)
    assert rig.statuses(found) == ["reached_end"], found.unrest
    return found.outputs[-1, :count].numpy(), found.grad_weights[-1, :count].numpy()


@pytest.fixture(scope="module")
def exchange():
    """a + v b is conserved, so the total depends on the parameters and on the start."""
    flux = "k*a - j*b"
    equations = {"a": f"-({flux})", "b": f"({flux})/v"}
    return at_rest({"a": "a0", "b": 1}, equations, parameters=trained(k=2, j=0.5, v=3, a0=4))


def exchanged(p):
    k, j, v, a0 = p
    return torch.stack([j, k]) * (a0 + v) / (j + v * k)


@engines
def test_a_conserved_total_that_depends_on_the_parameters(exchange, engine):
    y, derivative = rest_of(exchange, engine)
    assert_close(y, exchanged(exchange.weights), 1e-12)
    assert_close(derivative, torch.func.jacrev(exchanged)(exchange.weights), 1e-7)


@pytest.mark.parametrize("rate", [1e-15, 1e-6, 1e12])
@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_no_unit_of_time_or_state_matters(exchange, rate, size):
    weights = torch.tensor([2 * rate, 0.5 * rate, 3 * size, 4 * size], dtype=torch.float64)
    weights[1] *= size
    y, derivative = rest_of(exchange, weights=weights.tolist(), sizes=(size, 1.0))
    np.testing.assert_allclose(y, exchanged(weights), rtol=1e-10)
    np.testing.assert_allclose(derivative, torch.func.jacrev(exchanged)(weights), rtol=1e-6)


@exhaustive
@engines
def test_a_final_size_depends_on_the_whole_way_there(engine):
    """S0 exp(-b/g (S0 + I0 - S)) = S: the epidemic's conserved quantity is not linear."""
    equations = {"S": "-b*S*I", "I": "b*S*I - g*I"}
    rig = at_rest({"S": 1, "I": "I0"}, equations, parameters=trained(b=2, g=1, I0=1e-3))

    def final(b, g, I0):
        return brentq(lambda S: np.exp(-b / g * (1 + I0 - S)) - S, 0, g / b, xtol=1e-15)

    p, h = rig.weights.numpy(), 1e-6 * np.eye(3)
    y, derivative = rest_of(rig, engine, rtol=1e-8, atol=1e-10)
    assert y.tolist() == pytest.approx([final(*p), 0], rel=1e-6, abs=1e-20)
    assert_close(derivative[0], [(final(*(p + d)) - final(*(p - d))) / 2e-6 for d in h], 1e-5)


@pytest.fixture(scope="module")
def bistable():
    return at_rest({"x": "x0"}, {"x": "k*(x - c)*(1 - (x - c)^2)"}, parameters=trained(x0=0.1, k=1, c=0))


@pytest.mark.parametrize("x0", [0.1, -0.5, 0.57, -0.58, 30, 1e-13, -1e-40])
@pytest.mark.parametrize("solver", ["auto", "stiff"])
def test_it_is_the_stable_rest_on_the_start_s_own_side(bistable, x0, solver):
    """From 0.57 Newton's method goes to the other side, and from 0.1 to the unstable root."""
    y, derivative = rest_of(bistable, weights=[x0, 1, 0], name=solver)
    assert y[0] == pytest.approx(np.sign(x0), abs=1e-14)
    assert derivative[0].tolist() == pytest.approx([0, 0, 1], abs=1e-13)


def test_a_state_that_nothing_moves_stays_where_it_is_unstable(bistable):
    assert rest_of(bistable, weights=[0, 1, 0])[0] == 0


@exhaustive
@engines
def test_with_no_infection_there_is_no_epidemic(engine):
    equations = {"S": "m*(n - S) - 9*S*I", "I": "9*S*I - I"}
    y, derivative = rest_of(at_rest({"S": 0.2, "I": 0}, equations, parameters=trained(m=0.1, n=2)), engine)
    assert y.tolist() == [pytest.approx(2), 0]
    assert_close(derivative, [[0, 1], [0, 0]], 1e-12)


SLOW = {
    "a second, slow scale": ({"x": 0, "y": 0}, {"x": "1 - x", "y": "1e-18*(2*x - y)"}, [1, 2]),
    "a leak": ({"x": 1, "y": 0}, {"x": "y - x", "y": "x - y + 1e-9*(3 - y)"}, [3, 3]),
    "the ghost of a rest": ({"x": -1}, {"x": "(1e-12 + x^2)*(5 - x)"}, [5]),
    "an algebraic decay": ({"x": 1, "y": 0}, {"x": "-x^2", "y": "x^2"}, [0, 1]),
    "a saturated one": ({"x": 10}, {"x": "-x/(1e-3 + x)"}, [0]),
    "a weak damping": ({"x": 0, "v": 0}, {"x": "v", "v": "2 - x - 0.02*v"}, [2, 0]),
    "friction": ({"x": 0, "v": 3}, {"x": "v", "v": "-2*sign(v)"}, [2.25, 0]),
    "an empty tank": ({"x": 4, "y": 0}, {"x": "-sqrt(x)", "y": "sqrt(x)"}, [0, 4]),
    "a switch": ({"x": 0}, {"x": "where(x < 1, 2, 3) - x"}, [3]),
}


@pytest.mark.parametrize("case", sampled(SLOW, 9))
def test_a_slow_passage_is_not_taken_for_rest(case):
    states, equations, wanted = SLOW[case]
    y, _ = rest_of(at_rest(states, equations))
    assert y.tolist() == pytest.approx(wanted, rel=1e-6, abs=1e-8)


RESTLESS = {
    "a circle": ({"x": 1, "v": 0}, {"x": "v", "v": "-x"}, Unrest.KEEPS_MOVING),
    "a cycle": ({"x": 1e-14, "v": 0}, {"x": "v", "v": "(1 - x^2)*v - x"}, Unrest.KEEPS_MOVING),
    "a faint drift": ({"x": 1, "y": 5}, {"x": "-x", "y": "1e-25"}, Unrest.DRIFTS),
    "a drift that fades": ({"x": 0}, {"x": "exp(-x)"}, Unrest.DRIFTS),
    "a total that grows": ({"x": 1, "y": 0}, {"x": "1 + y - x", "y": "x - y"}, Unrest.DRIFTS),
    "a faint inflow": ({"x": 1, "y": 0}, {"x": "1e-11 + y - x", "y": "x - y"}, Unrest.DRIFTS),
    "growth": ({"x": 1e-20}, {"x": "x"}, None),
    "a pole": ({"x": 1}, {"x": "x^2"}, Unrest.BLOWS_UP),
    "a saddle": ({"x": 1, "y": 1}, {"x": "1 - 2*y", "y": "1 - 2*x"}, Unrest.UNSTABLE),
    "a later step": ({"x": 1}, {"x": "where(t > 50, 2, 1) - x"}, Unrest.TIME_MATTERS),
    "a forcing": ({"x": 1}, {"x": "sin(t) - x"}, Unrest.TIME_MATTERS),
}


@pytest.mark.parametrize("case", sampled(RESTLESS, 6))
def test_a_system_that_does_not_come_to_rest_is_a_named_outcome(case):
    states, equations, why = RESTLESS[case]
    rig = at_rest(states, equations)
    found = rig.solve("native")
    assert rig.statuses(found) == ["no_steady_state"] and found.outputs.isnan().all()
    assert why in (None, found.unrest[0])


@exhaustive
@engines
def test_events_on_the_way_act_and_a_stop_is_a_rest(engine):
    events = {
        "spill": {"when": "x - c", "set": {"y": "y + x"}},
        "full": {"when": "x - 2*c", "stop": True},
    }
    rig = at_rest({"x": 0, "y": 0}, {"x": "5 - x", "y": 0}, parameters=trained(c=1), events=events)
    y, derivative = rest_of(rig, engine)
    assert_close([*y, *derivative[:, 0]], [2, 1, 2, 1], 1e-6)


@exhaustive
def test_in_single_precision():
    equations = {"a": "j*b - k*a", "b": "k*a - j*b"}
    rig = at_rest({"a": 5, "b": 0}, equations, torch.float32, parameters=trained(k=2, j=0.5))
    y, derivative = rest_of(rig, rtol=1e-4, atol=1e-6)
    assert_close([*y, *derivative[0]], [1, 4, -0.4, 1.6], 1e-5)


@pytest.fixture(scope="module")
def signalling():
    """Starts at rest and is measured at rest, with a conserved total, a network, a dose and an input."""
    times, runs = [0, 1, 2, INF, INF], {"a": (1, 0.5), "b": (0, 0.5), "c": (1, 2.0), "d": (1, 0.5)}
    data = dataset(
        *(
            trajectory(times, id, covariates={"pre": pre, "basal": basal}, u=[1, 2 + i, 1, 3, 3])
            for i, (id, (pre, basal)) in enumerate(runs.items())
        ),
        inputs=("u",),
    )
    return Rig.of(
        data,
        states={"R": "total", "A": 0, "P": 1},
        parameters={**trained(on=1.5, off=0.7, total=2), "g": {"init": 0.4, "per_trajectory": True}},
        networks={"f": {"inputs": ["A", "u"], "hidden": [3]}},
        define={"flux": "on*u*R - off*A"},
        equations={"R": "-flux", "A": "flux", "P": "A + f[0] - g*P^3 - P"},
        events={"dose": {"at": [1.5], "set": {"R": "R + on"}}},
        steady_state={"u": "basal*off", "off": "2*off"},
        steady_state_where="pre",
    )


@pytest.mark.parametrize("way", sampled(OURS, 8))
def test_every_sensitivity_agrees_with_differences(signalling, way):
    cotangent = signalling.cotangent()
    wanted = signalling.differences(signalling.solver("native", **TIGHT), cotangent)
    found = whole_gradient(signalling.gradient(*way, cotangent, rtol=1e-8))
    # The covariate that chooses the trajectories is no number to differentiate by.
    smooth = np.append(np.ones(len(signalling.weights), bool), np.tile([True, False, True], 4))
    assert_close(found[smooth], wanted[smooth], 1e-6)


def test_a_minibatch_is_those_trajectories(signalling):
    solver, chosen = signalling.solver("native"), np.array([2, 1])
    whole = solver.jacobian(signalling.weights, signalling.parameters)
    part = solver.gradient(signalling.weights, signalling.parameters, chosen)
    assert_close(part.outputs, whole.outputs[[*range(10, 15), *range(5, 10)]], 1e-12)
    assert_close(part.grad_weights, whole.grad_weights[5:15].sum((0, 1)), 1e-10)


@exhaustive
@engines
def test_a_start_at_rest_against_scipy(engine):
    """The values in force reach definitions and initial values. A state that is given one is held."""
    runs = [trajectory([0, 1, 3], str(i), covariates={"w": w}) for i, w in enumerate([1.0, 2.0, 1.0])]
    rig = Rig.of(
        dataset(*runs),
        states={"x": "k", "y": 0, "L": 5},
        parameters={**trained(k=2), "d": 0.3},
        define={"rate": "k*L*x^2"},
        equations={"x": "d*y - rate", "y": "rate - d*y", "L": "-L"},
        steady_state={"k": "k*w", "L": "d"},
    )

    def path(w):
        def field(_, s, k, free):
            flux = k * s[2] * s[0] ** 2 - 0.3 * s[1]
            return [-flux, flux, -s[2] * free]

        rest = solve_ivp(field, (0, 200), [2 * w, 0, 0.3], "Radau", args=(2 * w, 0), **TIGHT).y[:, -1]
        return solve_ivp(field, (0, 3), [*rest[:2], 5], "Radau", [0, 1, 3], args=(2, 1), **TIGHT).y.T

    assert_close(rig.solve(engine).outputs[:, :3], np.concatenate([path(1), path(2), path(1)]), 1e-6)


@exhaustive
def test_an_array_that_diffuses_keeps_its_mass():
    rig = Rig.of(
        [0, 1],
        states={"u": {"shape": [40], "init": "m*w"}},
        parameters={**trained(m=2, D=3), "w": np.arange(40.0).tolist(), "leak": [1.0] * 40},
        equations={"u": "D*laplacian(u, periodic) - leak*u"},
        steady_state={"leak": 0},
    )
    y, derivative = rest_of(rig)
    assert_close(y, [39 / np.e] * 40, 1e-6)
    assert_close(derivative, [[19.5 / np.e, 0]] * 40, 1e-6)
