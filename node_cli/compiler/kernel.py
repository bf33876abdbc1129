"""Compiled functions, and the mirror of c/kernel.h through which Python calls them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_int, c_void_p
from dataclasses import dataclass

import torch
from torch import Tensor

from node_cli.compiler.lanes import render_lanes
from node_cli.compiler.plan import PAD, Plan
from node_cli.compiler.render import render
from node_cli.compiler.toolchain import build
from node_cli.compiler.trace import Trace

_INCLUDES = '#include "linear.h"\n#include "vector_math.h"\n\n'


class _Context(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weights", "constants", "prepared", "scratch", "queue")),
        ("queued", c_int),
    )


class _Table(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("prepared", "saved", "scratch", "queue")),
        ("prepare", CFUNCTYPE(None, c_void_p)),
        ("forward", CFUNCTYPE(None, *[c_void_p] * 4)),
        ("vjp", CFUNCTYPE(None, *[c_void_p] * 5)),
        ("flush", CFUNCTYPE(None, c_void_p, c_void_p)),
    )


@dataclass(frozen=True)
class Kernel:
    library: ctypes.CDLL
    table: _Table
    trace: Trace
    cost: int  # Roughly, the arithmetic operations of one forward call.
    lanes: int = 1  # How many rows one call takes.

    @property
    def address(self) -> int:
        return ctypes.addressof(self.table)

    def evaluate(
        self, weights: Tensor, inputs: Sequence[Tensor], cotangent: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """One call's output, and its VJP by each input and then by the flat weights."""
        table, inputs = self.table, [tensor.detach().contiguous() for tensor in inputs]
        sizes = (table.prepared, table.scratch, table.queue, table.saved + PAD, cotangent.numel())
        *buffers, saved, output = (weights.new_zeros(size) for size in sizes)
        constants = self.trace.constant_values()
        context = _Context(*(tensor.data_ptr() for tensor in (weights, constants, *buffers)))
        gradients = [torch.zeros_like(tensor) for tensor in (*inputs, weights)]
        this = ctypes.byref(context)
        table.prepare(this)
        table.forward(this, _pointers(inputs), output.data_ptr(), saved.data_ptr())
        table.vjp(
            this, saved.data_ptr(), cotangent.data_ptr(), _pointers(gradients), gradients[-1].data_ptr()
        )
        table.flush(this, gradients[-1].data_ptr())
        return output, gradients


def _pointers(tensors: Sequence[Tensor]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))


def cost(plan: Plan) -> int:
    return sum(node.size * (len(node.args[1]) if node.op == "matvec" else 1) for node in plan.forward)


def build_kernels(traces: Sequence[Trace], in_lanes: bool = False) -> list[Kernel]:
    """Compile traces of one dtype into one library."""
    named = {f"kernel{i}": (trace, Plan(trace)) for i, trace in enumerate(traces)}
    parts = [
        render_lanes(trace, name) if in_lanes else render(plan, name) for name, (trace, plan) in named.items()
    ]
    source = _INCLUDES + '#include "lanes.h"\n' * in_lanes + "\n".join(parts)
    library = build(source, 8 * traces[0].dtype.itemsize)
    lanes = c_int.in_dll(library, "lanes").value if in_lanes else 1
    return [
        Kernel(library, _Table.in_dll(library, name), trace, lanes * cost(plan), lanes)
        for name, (trace, plan) in named.items()
    ]
