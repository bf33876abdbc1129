"""The CUDA kernel against the CPU's, which the gradient matrix holds to SciPy and to finite differences."""

from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from node_cli.compiler.primitives import PRIMITIVES
from node_cli.compiler.team import WARP
from node_cli.engines.native.cuda import source, warps
from node_cli.engines.native.cuda.source import Purpose
from node_cli.ode.tableaus import TABLEAUS
from tests.cuda.emulator import Order
from tests.cuda.rig import Pair, numbers
from tests.engines import test_agreement, test_auto, test_gradient_matrix, test_grids
from tests.engines.custom_rig import Field, custom
from tests.engines.rig import DISCRETE, Rig, assert_close, firing_times, trained
from tests.engines.test_gradient_matrix import EVENTS, covering

SOLVERS, ORDERS = (*TABLEAUS, "auto"), ("FORWARD", "BACKWARD", "SHUFFLED")
LOOSE = {"step": 0.25, "rtol": 1e-4, "atol": 1e-6}


def some_by_default(cases, chosen):
    return [case if case in chosen else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]


_ALL_EVENTS = list(product(SOLVERS, DISCRETE, ORDERS))


@pytest.mark.parametrize("case", some_by_default(_ALL_EVENTS, covering(_ALL_EVENTS)), ids="-".join)
def test_a_warp_gives_the_cpus_gradient_through_every_event(device, case):
    solver, sensitivity, order = case
    device.order, device.finds_races = Order[order], True
    pair = Pair(rig := test_agreement.everything(), name=solver, sensitivity=sensitivity, **LOOSE)
    pair.assert_agree("gradient", None, rig.cotangent())
    assert pair.source.team == WARP


_MATRIX = list(product(EVENTS, SOLVERS, DISCRETE))
_BY_DEFAULT = [("when", "tsit5", "backprop"), ("when", "dopri8", "checkpoint"), ("when", "bosh3", "forward")]


@pytest.mark.parametrize("case", some_by_default(_MATRIX, _BY_DEFAULT), ids="-".join)
def test_the_gradient_matrix_by_single_threads_and_by_warps_in_each_order(device, case, monkeypatch):
    kind, solver, sensitivity = case
    rig, method = test_gradient_matrix.rig_of(kind), {"name": solver, "sensitivity": sensitivity, **LOOSE}
    device.finds_races, device.multiprocessors = True, 1
    (pair := Pair(rig, **method)).assert_agree("gradient", None, rig.cotangent())
    assert pair.source.team == 1
    monkeypatch.setattr(source, "team_size", lambda _: WARP)
    pair = Pair(rig, **method)
    for order in ORDERS:
        device.order = Order[order]
        pair.assert_agree("gradient", None, rig.cotangent())


@pytest.mark.parametrize("order", some_by_default(ORDERS, ["SHUFFLED"]))
def test_a_warp_shares_the_loops_of_a_convolution(device, order):
    device.order, device.finds_races = Order[order], True
    pair = Pair(rig := test_grids.sheet((4, 6), 3), name="rk4", step=0.2)
    pair.assert_agree("gradient", None, rig.cotangent())
    assert "take(" in pair.source.text and "add_dots(" in pair.source.text


@pytest.mark.parametrize("capability", [75, 120])
def test_it_builds_for_an_old_and_a_new_architecture(emulated, capability):
    emulated.capability, emulated.order, emulated.finds_races = capability, Order.SHUFFLED, True
    pair = Pair(rig := test_agreement.smooth(), name="rk4", **LOOSE)
    pair.assert_agree("gradient", None, rig.cotangent())
    image = pair.source.build(Purpose.REVERSE, capability)
    assert f".target sm_{capability}" in image.ptx and image.cubin.startswith(b"\x7fELF")
    assert 32 <= image.registers <= 255 and image.spills < 1024
    assert "callprototype" not in image.ptx and ".extern .func" not in image.ptx  # Pointers, or the heap.


@pytest.mark.parametrize("name", ["rk4", pytest.param("stiff", marks=pytest.mark.exhaustive)])
def test_float32_is_as_close_to_float64_as_on_the_cpu(device, name):
    events, method = (
        ("bounce", "push", "dose", "late"),
        {"name": name, "step": 0.11, "rtol": 1e-5, "atol": 1e-6},
    )
    narrow, wide = test_agreement.everything(torch.float32, events), test_agreement.everything(events=events)
    exact = wide.solver("native", **method).gradient(narrow.weights.double(), narrow.parameters.double())
    pair = Pair(narrow, **method)
    found = pair.on_gpu("gradient")
    assert found.outputs.dtype == found.grad_weights.dtype == torch.float32
    for ours, cpus, wanted in zip(*map(numbers, (found, pair.on_cpu("gradient"), exact)), strict=True):
        assert_close(ours, wanted, 1e-5 + 10 * np.abs(cpus - wanted).max() / np.abs(wanted).max())


_SHAPES = list(product((1, 2, 3), (3, 9), ("bosh3", "rk4", "stiff"), DISCRETE))


@pytest.mark.parametrize("case", some_by_default(_SHAPES, [(3, 9, "bosh3", "checkpoint")]), ids=str)
def test_float32_arrays_of_odd_lengths_do_not_overlap(device, case):
    """Nothing is padded on a GPU, so an array may end in the middle of an aligned word."""
    states, units, solver, sensitivity = case
    names = ["h", "v", "z"][:states]
    rig = Rig.of(
        test_agreement.data_of(2, False),
        torch.float32,
        states=dict.fromkeys(names, 1),
        parameters=trained(k=0.7),
        networks={"n": {"inputs": names, "hidden": [units]}},
        equations={name: f"n[0] - k*{name}^2" for name in names},
    )
    device.finds_races, method = True, {"name": solver, "sensitivity": sensitivity, "step": 0.25}
    Pair(rig, **method, rtol=0.01, atol=0.01).assert_agree("gradient", tolerance=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("call", ["gradient", "jacobian"])
def test_layers_too_wide_for_shared_memory_are_kept_in_global_memory(device, call, monkeypatch):
    device.order, device.finds_races = Order.SHUFFLED, True
    monkeypatch.setattr(source, "_SCRATCH_BYTES", {WARP: 0})
    monkeypatch.setattr(warps, "LAUNCH_CYCLES", 300_000)
    (pair := Pair(test_agreement.everything(), name="rk4", **LOOSE)).assert_agree(call)
    assert "#define SCRATCH_FITS 0" in pair.source.text


def test_it_logs_the_same_events(device):
    pair = Pair(test_agreement.everything(), name="rk4", **LOOSE)
    found, wanted = pair.assert_agree("solve", True), pair.on_cpu("solve", True)
    assert [(f.index, f.event) for f in found.firings] == [(f.index, f.event) for f in wanted.firings]
    assert_close(firing_times(found), firing_times(wanted), 1e-13)


@pytest.mark.parametrize("call", ["gradient", "jacobian"])
def test_a_minibatch_takes_its_own_trajectories_in_its_own_order(device, call):
    found = Pair(test_agreement.everything(), name="rk4", **LOOSE).assert_agree(call, np.array([2, 1]))
    assert len(found.counts) == 2


@pytest.mark.parametrize("sensitivity", ["backprop", "checkpoint"])
def test_a_tape_serves_several_cotangents_whatever_is_solved_in_between(device, sensitivity):
    device.finds_races = True
    pair = Pair(rig := test_agreement.everything(), name="rk4", sensitivity=sensitivity, **LOOSE)
    tape, wanted = pair.assert_agree("record").tape, pair.on_cpu("record").tape
    pair.gpu.record(2 * pair.values[0], pair.values[1])
    for cotangent in (rig.cotangent(), -(rig.cotangent() ** 2)):
        for ours, theirs in zip(tape.vjp(cotangent.cuda())[:2], wanted.vjp(cotangent)[:2], strict=True):
            assert_close(ours.cpu().numpy(), theirs, 1e-9)


def test_each_trajectory_goes_over_to_the_stiff_method_by_itself(device):
    pair = Pair(test_auto.exchange(*test_auto.RATES), **test_auto.AUTO)
    found, wanted = pair.on_gpu("gradient"), pair.on_cpu("gradient")
    assert found.stiff_steps > 0 and found.counts[0].tolist() == wanted.counts[0].tolist()
    for ours, theirs in zip(numbers(found), numbers(wanted), strict=True):
        assert_close(ours, theirs, 1e-5)  # At the edge of stability, rounding changes the steps.


def test_a_failed_trajectory_has_the_cpus_status_and_nan_after_it(device):
    pair = Pair(test_agreement.everything(), name="rk4", step=0.25, max_steps=7)
    found, wanted = pair.on_gpu("gradient"), pair.on_cpu("gradient")
    assert found.failed and found.counts.tolist() == wanted.counts.tolist()
    np.testing.assert_allclose(
        found.outputs.cpu().numpy(), wanted.outputs, rtol=1e-9, atol=1e-12, equal_nan=True
    )
    assert pair.on_gpu("record").tape is None


def every_operation(module, t, y):
    """Each primitive on scalars and on a layer; a sum; a matrix that is used twice, and a computed one."""
    layer = module.shared(module.shared(module.first(y)).tanh()) @ module.shared.weight.exp() / 9
    terms = []
    for x in (0.9 * layer.tanh(), 0.9 * (module.k * y).tanh()):
        unary = (torch.exp, torch.expm1, torch.log1p, torch.erf, torch.erfc, torch.sin, torch.cos, torch.tan)
        unary += (
            torch.asin,
            torch.acos,
            torch.atan,
            torch.sinh,
            torch.cosh,
            torch.asinh,
            torch.atanh,
            torch.abs,
        )
        unary += (torch.floor, torch.ceil, torch.trunc, torch.round, torch.neg)
        values = [function(x) for function in unary] + [(2 + x).log(), (2 + x).sqrt(), (2 + x).acosh()]
        values += [
            (2 + x) ** x,
            x.atan2(2 - x),
            x.fmod(0.37),
            torch.where(x < 0.1, x, x * x),
            (1e10 + 0 * x).sin(),
        ]
        values += [(x <= 0) * x, (x == 0) * x, (x != 0) * x]
        terms.append(sum(values).sum(1, keepdim=True))
    return 0.01 * torch.cat(terms, 1) - y * (module.first.weight**2).sum()


@cache
def with_every_operation(dtype):
    torch.manual_seed(0)
    rig = custom(Field(every_operation, first=nn.Linear(2, 40), shared=nn.Linear(40, 40)))
    rig.model.module.to(dtype)
    return Rig(rig.model, rig.data, dtype)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "capability"),
    [
        (torch.float64, 1e-11, 79),
        (torch.float32, 1e-4, 79),
        pytest.param(torch.float64, 1e-11, 120, marks=pytest.mark.exhaustive),
        pytest.param(torch.float32, 1e-4, 120, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_every_operation_of_the_compiler_has_the_cpus_value_and_derivative(
    device, dtype, tolerance, capability
):
    device.capability, device.order, device.finds_races = capability, Order.SHUFFLED, True
    pair = Pair(with_every_operation(dtype), name="euler")
    used = {node.op for node in pair.traces[0].graph.nodes}
    assert used >= {*PRIMITIVES, "gather", "pack", "matvec", "outer", "total"}
    pair.assert_agree("gradient", tolerance=tolerance)
