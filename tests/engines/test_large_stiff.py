"""Coloured Jacobians, sparse factors and factors that are kept, against SciPy and the torch engine."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from node_cli.diagnostic import DiagnosticError
from node_cli.ode.method import Method, Perturbs
from node_cli.runtime.stage_matrix import plan_stages
from tests.engines.rig import DISCRETE, assert_close, central_differences, whole_gradient
from tests.engines.stiff_fields import FIELDS, TIMES, bend, named, rig_of, ring, starts, with_known_start
from tests.sampling import sampled

slow = pytest.mark.exhaustive
STIFF = {"name": "stiff", "rtol": 1e-7, "atol": 1e-9}
EVEN = {"name": "stiff", "force_fixed": True, "step": 0.05, "rtol": 1e-11, "atol": 1e-11}


def plan_of(rig):
    rig.solver("native", name="stiff")
    return plan_stages(rig.engines["native"].traces(rig.problem)[0], Method("stiff"))


def scipys(name, k):
    function, states = FIELDS[name]

    def field(t, y):
        return function(k, torch.tensor(y[None]))[0].numpy()

    return solve_ivp(field, (0, 1), starts(states)[0], "LSODA", TIMES, rtol=1e-11, atol=1e-12).y.T


@pytest.mark.parametrize("name", sampled(FIELDS, 6))
def test_a_solve_is_scipys_and_takes_the_way_that_suits_it(name):
    rig, states = named(name), FIELDS[name][1]
    plan = plan_of(rig)
    assert (plan.elimination is None) == (name == "full")
    assert name == "full" or (plan.probes.colours < 15 and plan.probes.differences == (name == "hub"))
    assert plan.rank == {"herd": 2, "narrow": 6}.get(name, 0)
    assert_close(rig.solve("native", **STIFF).outputs[:, :states], scipys(name, rig.weights), 3e-6)


@slow
@pytest.mark.parametrize("name", ["grid", "network", "waves", "narrow"])
def test_a_gradient_is_that_of_scipys_solution(name):
    rig, states = named(name), FIELDS[name][1]
    cotangent = rig.cotangent()
    cotangent[:, states:] = 0
    wanted = central_differences(
        lambda k: (scipys(name, k) * cotangent[:, :states].numpy()).sum(), rig.weights, 1e-4
    )
    assert_close(rig.gradient("native", "backprop", cotangent, **STIFF).grad_weights, wanted, 1e-5)


@pytest.mark.parametrize("name", sampled(["herd", "ring", "hub"], 3))
def test_a_gradient_is_that_of_the_steps_taken(name):
    rig = with_known_start(named(name))
    cotangent = rig.cotangent()
    wanted = rig.differences(rig.solver("native", **EVEN), cotangent, 1e-4)
    for sensitivity in DISCRETE:
        assert_close(whole_gradient(rig.gradient("native", sensitivity, cotangent, **EVEN)), wanted, 1e-7)


@slow
@pytest.mark.parametrize("name", ["ring", "network", "hub", "full"])
def test_the_torch_engine_agrees(name):
    rig = named(name)
    cotangent, method = rig.cotangent(), EVEN | {"step": 0.125}
    if name == "network":  # Newton's method needs short steps for its fast start.
        method = STIFF | {"rtol": 1e-4, "atol": 1e-6}
    wanted = rig.gradient("torch", "backprop", cotangent, **method)
    for sensitivity in DISCRETE:
        found = rig.gradient("native", sensitivity, cotangent, **method)
        assert_close(found.outputs, wanted.outputs, method["rtol"])
        assert_close(whole_gradient(found), whole_gradient(wanted), 10 * method["rtol"])


@pytest.mark.parametrize("name", sampled(["ring", "hub", "herd"], 3))
@pytest.mark.parametrize("solver", ["stiff", "auto"])
def test_checkpoints_give_the_same_bits_and_forward_the_same_gradient(name, solver):
    rig, method = named(name), STIFF | {"name": solver}
    whole, pieces, forward = (rig.gradient("native", each, rig.cotangent(), **method) for each in DISCRETE)
    assert whole.counts[0, 1] > 40 and torch.equal(whole.grad_weights, pieces.grad_weights)
    assert torch.equal(whole.outputs, rig.solve("native", perturbs=Perturbs.ALWAYS, **method).outputs)
    assert_close(forward.grad_weights, whole.grad_weights, 1e-10)


def test_auto_goes_stiff_by_itself():
    rig = named("ring")
    auto, explicit = (rig.solve("native", **STIFF | {"name": name}) for name in ("auto", "dopri5"))
    assert auto.stiff_steps and 5 * auto.counts[0, 1] < explicit.counts[0, 1]
    assert_close(auto.outputs, explicit.outputs, 3e-6)


@slow
def test_events_and_threads():
    def events(module):
        return {
            "dose": {"at": lambda: module.k[1:] * 0.6, "set": lambda t, y: 1.5 * y},
            "cut": {"when": lambda t, y: y[:, 0] - 0.7, "direction": "down", "set": lambda t, y: 1.2 * y},
        }

    rig = with_known_start(rig_of(ring, 40, 5, events))
    cotangent, method = rig.cotangent(), STIFF | {"rtol": 1e-9, "atol": 1e-11}
    assert {firing.event for firing in rig.solve("native", **method).firings} == {0, 1}
    wanted = rig.differences(rig.solver("native", **method | {"name": "dopri5", "rtol": 1e-11}), cotangent)
    found = []
    for rig.engines["native"].threads in (1, 2):
        found += [whole_gradient(rig.gradient("native", each, cotangent, **method)) for each in DISCRETE]
    assert_close(found, [wanted] * 6, 1e-5)
    np.testing.assert_array_equal([found[1], *found[3:]], [found[0], *found[:3]])


@slow
def test_float32():
    rig, wanted = rig_of(ring, 80, dtype=torch.float32), named("ring").gradient("native", "backprop", **STIFF)
    for sensitivity in DISCRETE:
        found = rig.gradient("native", sensitivity, name="stiff", rtol=1e-4, atol=1e-6)
        assert_close(found.outputs, wanted.outputs, 1e-3)
        assert_close(found.grad_weights, wanted.grad_weights, 1e-2)


@slow
def test_pivots_that_vanish_cost_no_accuracy():
    """With h gamma = 1/32, every diagonal entry of I - h gamma J is zero."""

    def spirals(k, y):
        u, v = y.chunk(2, 1)
        return torch.cat([32 * u - 50 * k[0] * v, 32 * v + 200 * k[1] * u], 1)

    rig, method = rig_of(spirals, 60), EVEN | {"step": 0.125}
    wanted = rig.gradient("torch", "backprop", **method)
    assert plan_of(rig).elimination
    for sensitivity in DISCRETE:
        assert_close(rig.gradient("native", sensitivity, **method).grad_weights, wanted.grad_weights, 1e-10)


@slow
def test_a_low_rank_term_is_differenced_without_leaving_the_domain():
    """Half of the states stay just above zero, below which their power is NaN."""
    kept, signs = torch.arange(120) % 2, torch.arange(120).double().cos() + 0.5

    def field(k, y):
        return 1e4 * kept * (k[0] - (y * signs).mean(1, keepdim=True) - y) - k[1] * y**1.5

    rig = rig_of(field, 120)
    rig.parameters = rig.parameters * kept + 1e-11
    assert plan_of(rig).rank == 1
    assert_close(
        rig.solve("native", **STIFF).outputs, rig.solve("native", **STIFF | {"name": "dopri5"}).outputs, 3e-6
    )


@slow
def test_too_many_dense_states_are_refused_and_auto_stays_explicit():
    wide = torch.full((4000, 100), 1e-3, dtype=torch.float64)
    rig = rig_of(lambda k, y: k[0] * bend(y) - (y @ wide).tanh() @ wide.T, 4000)
    for engine, words in (("native", "depend on each other"), ("torch", "up to 1,000 states")):
        with pytest.raises(DiagnosticError, match=words):
            rig.solve(engine, name="stiff")
        assert not rig.solve(engine, name="auto").failed
