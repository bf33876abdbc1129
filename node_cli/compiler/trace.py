"""A function and its vector-Jacobian product, traced together on one row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from node_cli.compiler.escapes import EscapeGuard
from node_cli.compiler.graph import Graph, Slots
from node_cli.compiler.memory import Memory
from node_cli.compiler.recorder import Recorder
from node_cli.compiler.unsupported import Unsupported


@dataclass(frozen=True)
class Function:
    """Maps inputs, each 0-dim or with a row for each case, to a matrix with a row for each case."""

    call: Callable[..., Tensor]
    examples: Sequence[Tensor]  # Inputs with three or more distinct rows.
    differentiated: Sequence[bool]
    weights: Sequence[Tensor]

    def leaves(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(inputs, self.differentiated, strict=True)
        return [
            x.detach().clone(memory_format=torch.contiguous_format).requires_grad_(flag) for x, flag in pairs
        ]

    def vjp(
        self, inputs: Sequence[Tensor], output: Tensor, cotangent: Tensor, create_graph: bool = False
    ) -> list[Tensor | None]:
        """Autograd's gradients for each input, then each weight: of the module, never of its graph."""
        everything = [*inputs, *self.weights]
        wanted = [tensor for tensor in everything if tensor.requires_grad]
        if not (output.requires_grad and wanted):
            return [None] * len(everything)
        found = iter(
            torch.autograd.grad(
                (output * cotangent).sum(), wanted, create_graph=create_graph, allow_unused=True
            )
        )
        return [next(found) if tensor.requires_grad else None for tensor in everything]


@dataclass(frozen=True, eq=False)
class Trace:
    graph: Graph
    output: Slots
    grad_inputs: list[Slots]  # Flat; zero where there is no gradient.
    grad_weights: Slots
    # The other tensors that it read. Those of integers or truth values became literals.
    captured: list[Tensor]
    dtype: torch.dtype
    shared: list[bool]  # Which inputs are 0-dim.

    def constant_values(self) -> Tensor:
        """The graph's constants as they are now, end to end on the CPU."""
        tensors = (tensor.to("cpu", self.dtype) for tensor in self.graph.constants)
        return torch.cat([torch.zeros(0, dtype=self.dtype), *tensors])


def row_of(inputs: Sequence[Tensor], row: int) -> list[Tensor]:
    return [tensor[row : row + 1] if tensor.dim() else tensor for tensor in inputs]


def call_traced(function: Function, inputs: Sequence[Tensor]) -> Tensor:
    return function.call(*inputs)  # traced_line() looks no further out than this saved.


def trace(function: Function, derivative: bool = True) -> Trace:
    inputs = function.leaves(row_of(function.examples, 0))
    dtype, graph = inputs[0].dtype, Graph()
    memory = provide(Memory(graph), inputs, function.weights)
    with torch.enable_grad():
        with Recorder(memory, dtype) as recorder, EscapeGuard(recorder):
            output = call_traced(function, inputs)
        if output.dtype != dtype:
            raise Unsupported(f"it returns {output.dtype} in a {dtype} run")
        cotangent = torch.ones_like(output)
        graph.most_slots *= 4  # The forward pass has the lower limit, so that a refusal comes early.
        memory.provide(cotangent, graph.source("cotangent", cotangent.numel(), static=False))
        with Recorder(memory, dtype):
            gradients = function.vjp(inputs, output if derivative else output.detach(), cotangent)
    flat = [
        np.zeros(tensor.numel(), np.int64) if gradient is None else memory.read(gradient).flatten()
        for tensor, gradient in zip([*inputs, *function.weights], gradients, strict=True)
    ]
    grad_weights = np.concatenate([np.zeros(0, np.int64), *flat[len(inputs) :]])
    return Trace(
        graph,
        memory.read(output).flatten(),
        flat[: len(inputs)],
        grad_weights,
        memory.captured,
        dtype,
        [not tensor.dim() for tensor in inputs],
    )


def provide(memory: Memory, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Memory:
    for position, tensor in enumerate(inputs):
        memory.provide(tensor, memory.graph.source(f"in[{position}]", tensor.numel(), static=False))
    offset = 0
    for tensor in weights:
        memory.provide(tensor, memory.graph.source("weights", tensor.numel(), static=True, offset=offset))
        offset += tensor.numel()
    return memory
