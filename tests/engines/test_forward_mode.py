"""Jacobians that are carried forward by JVPs, a column at a time, against those from a VJP for each state."""

from itertools import product

import numpy as np
import pytest
import torch

from node_cli import notices
from node_cli.compiler.kernel import build_kernels
from node_cli.compiler.tangent import trace_tangent, verify_tangent
from node_cli.compiler.trace import trace
from node_cli.diagnostic import DiagnosticError
from node_cli.engines.native import solver as native
from node_cli.ode import jacobian_cost
from tests.compiler import test_grids
from tests.compiler.harness import function_of
from tests.compiler.test_operations import POINTWISE, STRUCTURAL
from tests.engines import test_gradient_matrix as matrix
from tests.engines.rig import assert_close
from tests.engines.stiff_fields import bend, named, rig_of, with_known_start
from tests.engines.test_agreement import everything
from tests.sampling import sampled

slow = pytest.mark.exhaustive
METHODS = {"rtol": 1e-5, "atol": 1e-7, "step": 0.1}


def jacobian(rig, monkeypatch, by_columns, **method):
    monkeypatch.setattr(native, "columns_pay", lambda *sizes: by_columns)
    with notices.listening((heard := []).append):
        found = rig.solver("native", **method).jacobian(rig.weights, rig.parameters)
    assert not found.failed and not heard
    return torch.cat([found.grad_weights, found.grad_parameters], 2), found.outputs


def assert_both_ways_agree(rig, monkeypatch, tolerance=1e-11, **method):
    (rows, outputs), (columns, same) = (jacobian(rig, monkeypatch, each, **method) for each in (False, True))
    assert torch.equal(outputs, same) and all(
        each[0].jvps for each in rig.engines["native"].versions.values()
    )
    assert_close(columns, rows, tolerance)


@pytest.mark.parametrize(
    "case", sampled(product(["when", "at", "stop", "rows", "every_step"], [0, 1]), 10), ids=str
)
def test_through_each_event(case, monkeypatch):
    for name in (("dopri5", "stiff"), ("rk4", "dopri8"))[case[1]]:
        assert_both_ways_agree(matrix.rig_of(case[0]), monkeypatch, name=name, **METHODS)


@slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-4)])
def test_with_a_network_inputs_and_coinciding_events(dtype, tolerance, monkeypatch):
    for name in ("rk4", "auto", "stiff"):
        assert_both_ways_agree(
            everything(dtype), monkeypatch, tolerance, name=name, **METHODS | {"rtol": 1e-4}
        )


@pytest.mark.parametrize("name", sampled(["herd", "hub", "full"], 3))
def test_through_large_stiff_steps(name, monkeypatch):
    assert_both_ways_agree(with_known_start(named(name)), monkeypatch, 1e-9, name="stiff", **METHODS)


@slow
@pytest.mark.parametrize("name", ["operations", *list(test_grids.CASES)[::9]])
def test_the_jvp_of_each_operation_passes_the_dot_product_test(name):
    # Torch has no forward derivative for hardsigmoid.
    cases = [f for key, f in (POINTWISE | STRUCTURAL).items() if key != "hardsigmoid"]
    together = function_of(lambda t, y: torch.cat([f(y * t).flatten(1) for f in cases], 1), 18)
    function = together if name == "operations" else test_grids.case(name, 18)
    verify_tangent(function, list, *build_kernels([trace(function), trace_tangent(function, list)]))


class Doubled(torch.autograd.Function):
    """Its backward pass is right, but autograd cannot see that it depends on the cotangent."""

    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, cotangent):
        return 2 * cotangent.detach()


@slow
def test_a_backward_pass_with_no_derivative_is_noticed_and_swept_instead():
    rig = with_known_start(rig_of(lambda k, y: k[0] * bend(y) - k[1] * Doubled.apply(y).sin(), 20))
    with notices.listening((heard := []).append):
        found = rig.gradient("native", "forward", name="dopri5")
    assert len(heard) == 1 and "a sweep for each of the 20 states" in heard[0]
    assert_close(found.grad_weights, rig.gradient("native", "backprop", name="dopri5").grad_weights, 1e-11)


@slow
def test_an_infinite_rate_by_a_constant_time_is_left_out():
    rig = with_known_start(rig_of(lambda k, y: k[0] * bend(y) - k[1] * y, 20))
    rig.model.system.field.register_forward_hook(
        lambda _, inputs, slope: slope + inputs[0].t.sqrt().view(-1, 1)
    )
    forward, backward = (rig.gradient("native", each, name="rk4") for each in ("forward", "backprop"))
    assert_close(forward.grad_weights, backward.grad_weights, 1e-11)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_jacobian_beyond_the_memory_is_refused_and_a_slow_one_is_announced(engine, monkeypatch):
    rig = with_known_start(named("ring"))
    monkeypatch.setattr(jacobian_cost, "_MANY_SWEEPS", 2)
    with notices.listening((heard := []).append):
        solver = rig.solver(engine, sensitivity="forward", name="euler")
        assert engine == "torch" or solver.gradient(rig.weights, rig.parameters).grad_weights is not None
    assert f"about {3 if engine == 'native' else 80} with sensitivity=backprop" in heard[0]
    monkeypatch.setattr(jacobian_cost, "_memory", lambda: 2**30)
    with pytest.raises(DiagnosticError, match="over half of this machine's 1"):
        rig.solver(engine).jacobian(rig.weights, rig.parameters, np.zeros(200_000, np.int64))
