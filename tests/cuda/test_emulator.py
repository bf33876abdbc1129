"""The emulator can fail: at what it does not know, and at what a GPU would get wrong."""

import ctypes
import gc

import numpy as np
import pytest
import torch

from node_cli.engines.native.cuda.gpu import DriverError
from tests.cuda.emulator import Fault, Module, Order
from tests.cuda.emulator.ptx import UnknownPtx
from tests.cuda.rig import Pair
from tests.engines.test_agreement import smooth

RK4 = {"name": "rk4", "step": 0.5}
KERNEL = """
.visible .entry test(.param .u64 out) {{
    .reg .b32 %r<9>;
    .reg .b64 %rd<9>;
    .reg .pred %p<2>;
    .shared .align 4 .b8 cells[128];
    ld.param.u64 %rd1, [out];
    mov.u32 %r1, %tid.x;
    mul.wide.u32 %rd2, %r1, 4;
    add.s64 %rd1, %rd1, %rd2;
    {}
    st.global.u32 [%rd1], %r2;
    ret;
}}
"""
# Each lane writes its number to its cell, and reads its neighbour's.
EXCHANGE = """
    mov.u64 %rd3, cells;
    add.s64 %rd4, %rd3, %rd2;
    st.shared.u32 [%rd4], %r1;
    {}
    xor.b64 %rd5, %rd2, 4;
    add.s64 %rd5, %rd3, %rd5;
    ld.shared.u32 %r2, [%rd5];
"""


def run(body, order=Order.LOCKSTEP, finds_races=False):
    out = np.zeros(32, np.uint32)
    memory, argument = (
        [(out.ctypes.data, out.ctypes.data + out.nbytes)],
        bytes(ctypes.c_void_p(out.ctypes.data)),
    )
    Module(KERNEL.format(body)).launch("test", 1, 32, [argument], memory, order, finds_races, 10**6)
    return out.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "popc.b32 %r2, %r1;",
        "add.sat.s32 %r2, %r1, 1;",
        "mov.u32 %r2, %laneid;",
        "bar.warp.sync 1;",
        ".tex .u64 image;",
    ],
)
def test_it_refuses_what_it_does_not_know(stand_in, text):
    with pytest.raises(UnknownPtx):
        run(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ld.global.u32 %r2, [%rd1+4];", "outside every live tensor"),
        ("ld.global.u32 %r2, [%rd1+2];", "misaligned"),
        ("ld.shared.u32 %r2, [cells+128];", "beyond shared memory"),
        ("setp.eq.s32 %p1, %r1, 0; @%p1 ret; bar.warp.sync -1;", "not all at one barrier"),
        ("$again: bra $again;", "watchdog"),
    ],
)
def test_it_stops_where_a_gpu_would_fail(stand_in, text, message):
    with pytest.raises(Fault, match=message):
        run(text)


@pytest.mark.parametrize("order", Order, ids=lambda order: order.name)
def test_lanes_exchange_values_only_across_a_barrier(stand_in, order):
    neighbours = [lane ^ 1 for lane in range(32)]
    assert run(EXCHANGE.format("bar.warp.sync -1;"), order, finds_races=True) == neighbours
    assert (run(EXCHANGE.format(""), order) == neighbours) == (order == Order.LOCKSTEP)
    for between in ("", "shfl.sync.bfly.b32 %r3, %r1, 1, 31, -1;"):  # A shuffle orders no memory access.
        with pytest.raises(Fault, match="a race"):
            run(EXCHANGE.format(between), order, finds_races=True)


def fails(pair, device):
    try:
        pair.assert_agree("gradient", np.array([0]))
    except (AssertionError, DriverError):
        device.faults.clear()
        return True
    return False


@pytest.mark.parametrize("function", ["kernel0_forward", "kernel0_vjp"])
def test_removing_a_needed_barrier_from_the_kernel_fails_the_comparison(emulated, function):
    """Some are not needed by this model, such as one between two arrays that do not depend on each other."""
    pair, emulated.watchdog = Pair(smooth(), **RK4), 10**8
    assert not fails(pair, emulated)
    (module,), exposed = emulated.modules, {}
    for order, finds_races in [*((order, False) for order in Order), (Order.LOCKSTEP, True)]:
        emulated.order, emulated.finds_races, found = order, finds_races, set()
        for position in module.barriers(function):
            module.remove(position)
            found |= {position} if fails(pair, emulated) else set()
        exposed["races" if finds_races else order] = found
    by_orders = exposed[Order.FORWARD] | exposed[Order.BACKWARD] | exposed[Order.SHUFFLED]
    assert by_orders and exposed[Order.LOCKSTEP] <= by_orders <= exposed["races"]
    # The forward function's passes are fused, which leaves no barrier that only another order exposes.
    assert function == "kernel0_forward" or exposed[Order.LOCKSTEP] < by_orders


@pytest.mark.parametrize("mistake", ["on the host", "freed"])
def test_a_pointer_to_anything_but_a_live_tensor_on_the_device_is_a_fault(emulated, mistake):
    pair = Pair(smooth(), **RK4)
    job = pair.gpu.driver.job
    table = job.table.cpu() if mistake == "on the host" else torch.cat([job.table] * 1000)
    job.structure.schedule.table = table.data_ptr()
    if mistake == "freed":
        del table
        gc.collect()
    job.structure.schedule.knots = job.structure.schedule.table
    with pytest.raises(DriverError, match="LAUNCH_FAILED"):
        pair.on_gpu("solve")
    assert "outside every live tensor" in str(emulated.faults.pop())
