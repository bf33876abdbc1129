"""Compiled functions, and the mirror of c/kernel.h through which Python calls them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_int, c_void_p
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.compiler.graph import PAD
from node_cli.compiler.lanes import render_lanes
from node_cli.compiler.plan import Plan, Target
from node_cli.compiler.render import render
from node_cli.compiler.schedule import work_of
from node_cli.compiler.toolchain import build
from node_cli.compiler.trace import Trace

_INCLUDES = '#include "loops.h"\n#include "vector_math.h"\n\n'


class _Context(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weights", "constants", "prepared", "scratch", "queue")),
        ("queued", c_int),
        ("tables", c_void_p),
        ("crew", c_void_p),
    )


class _Table(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("prepared", "saved", "scratch", "queue")),
        ("prepare", CFUNCTYPE(None, c_void_p)),
        ("forward", CFUNCTYPE(None, *[c_void_p] * 4)),
        ("vjp", CFUNCTYPE(None, *[c_void_p] * 5)),
        ("flush", CFUNCTYPE(None, c_void_p, c_void_p)),
        ("parts", c_int),
    )


@dataclass(frozen=True)
class Kernel:
    library: ctypes.CDLL
    table: _Table
    trace: Trace
    tables: NDArray[np.int32]
    cost: int  # Roughly, the arithmetic operations of one forward call.
    lanes: int = 1  # How many rows one call takes.

    @property
    def address(self) -> int:
        return ctypes.addressof(self.table)

    def evaluate(
        self, weights: Tensor, inputs: Sequence[Tensor], cotangent: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """One call's output, and its VJP by each input and then by the flat weights."""
        output, (*grad_inputs, grad_weights) = self.evaluate_rows(
            weights, [tensor[None] for tensor in inputs], cotangent.reshape(1, -1)
        )
        return output[0], [*(gradient[0] for gradient in grad_inputs), grad_weights]

    def evaluate_rows(
        self, weights: Tensor, inputs: Sequence[Tensor], cotangents: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """A call for each row of the inputs. The VJPs by the weights are summed."""
        table, inputs = self.table, [tensor.detach().contiguous() for tensor in inputs]
        sizes = (table.prepared, table.scratch, table.queue, table.saved + PAD)
        *buffers, saved = (weights.new_zeros(size) for size in sizes)
        constants, cotangents = self.trace.constant_values(), cotangents.contiguous()
        context = _Context(*(tensor.data_ptr() for tensor in (weights, constants, *buffers)))
        context.tables = self.tables.ctypes.data
        outputs, grad_weights = torch.zeros_like(cotangents), torch.zeros_like(weights)
        grad_inputs = [torch.zeros_like(tensor) for tensor in inputs]
        this, tape, total = ctypes.byref(context), saved.data_ptr(), grad_weights.data_ptr()
        given, taken = _row_pointers(inputs), _row_pointers(grad_inputs)
        rows = zip(*map(_rows, (given, outputs, cotangents, taken)), strict=True)
        table.prepare(this)
        for row, output, cotangent, grad_row in rows:
            table.forward(this, row, output, tape)
            table.vjp(this, tape, cotangent, grad_row, total)
        table.flush(this, total)
        return outputs, [*grad_inputs, grad_weights]


def _rows(tensor: Tensor) -> list[int]:
    """The address of each row of a contiguous tensor."""
    first, size = tensor.data_ptr(), tensor.nbytes // len(tensor)
    return [first + row * size for row in range(len(tensor))]


def _row_pointers(tensors: Sequence[Tensor]) -> Tensor:
    """For each row, a C array of pointers to that row of each tensor."""
    return torch.tensor(list(map(_rows, tensors))).T.contiguous()


def cost(plan: Plan) -> int:
    return sum(map(work_of, plan.forward.nodes))


def build_kernels(traces: Sequence[Trace], in_lanes: bool = False) -> list[Kernel]:
    """Compile traces of one dtype into one library."""
    names, plans = (
        [f"kernel{i}" for i in range(len(traces))],
        [Plan(t, target=Target(threads=True)) for t in traces],
    )
    codes = list(map(render_lanes, traces, names) if in_lanes else map(render, plans, names))
    source = _INCLUDES + '#include "lanes.h"\n' * in_lanes + "\n".join(code.text for code in codes)
    library = build(source, 8 * traces[0].dtype.itemsize)
    lanes = c_int.in_dll(library, "lanes").value if in_lanes else 1
    return [
        Kernel(library, _Table.in_dll(library, name), trace, code.tables, lanes * cost(plan), lanes)
        for name, trace, plan, code in zip(names, traces, plans, codes, strict=True)
    ]
