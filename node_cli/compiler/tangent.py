"""A function's Jacobian-vector product (JVP), traced as the VJP of its VJP.

That follows the module's own backward pass, with its conventions at kinks, and needs no rules of its own.
The result is a Trace like any other: `forward` computes the function, and `vjp` takes a tangent for a
cotangent. It adds the output's tangent to the gradient of one further input.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from node_cli.compiler.escapes import EscapeGuard
from node_cli.compiler.graph import Graph
from node_cli.compiler.kernel import Kernel
from node_cli.compiler.memory import Memory
from node_cli.compiler.recorder import Recorder
from node_cli.compiler.trace import Function, Trace, call_traced, provide, row_of
from node_cli.compiler.unsupported import Unsupported
from node_cli.compiler.verify import TOLERANCE, evaluate, perturbed

# From a row's gradients by each input and then by each weight, the parts that a tangent has, in its order.
Layout = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def trace_tangent(function: Function, layout: Layout) -> Trace:
    inputs = function.leaves(row_of(function.examples, 0))
    dtype, graph = inputs[0].dtype, Graph()
    memory, everything = provide(Memory(graph), inputs, function.weights), [*inputs, *function.weights]
    with torch.enable_grad():
        with Recorder(memory, dtype) as recorder, EscapeGuard(recorder):
            output = call_traced(function, inputs)
        seed = torch.ones_like(output, requires_grad=True)
        memory.provide(seed, graph.source(f"in[{len(inputs)}]", seed.numel(), static=False))
        with Recorder(memory, dtype):
            gradients = function.vjp(inputs, output, seed, create_graph=True)
            pairs = zip(gradients, everything, strict=True)
            parts = layout([torch.zeros_like(x) if gradient is None else gradient for gradient, x in pairs])
        slots = graph.source("cotangent", sum(part.numel() for part in parts), static=False)
        tangents = [part.new_ones(part.shape) for part in parts]
        for tangent, own in zip(
            tangents, np.split(slots, np.cumsum([x.numel() for x in parts])), strict=False
        ):
            memory.provide(tangent, own)
        live = [pair for pair in zip(parts, tangents, strict=True) if pair[0].requires_grad]
        with Recorder(memory, dtype):
            found = _gradient(live, seed)
    product = np.zeros(seed.numel(), np.int64) if found is None else memory.read(found).flatten()
    results = [*(np.zeros(x.numel(), np.int64) for x in inputs), product]
    shared = [*(not x.dim() for x in inputs), False]
    return Trace(graph, memory.read(output).flatten(), results, product[:0], memory.captured, dtype, shared)


def _gradient(pairs: list[tuple[Tensor, Tensor]], by: Tensor) -> Tensor | None:
    if not pairs:
        return None
    outputs, cotangents = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, by, cotangents, allow_unused=True)[0]


def verify_tangent(function: Function, layout: Layout, kernel: Kernel, tangent_kernel: Kernel) -> None:
    """The dot-product test on each example, c . (J v) = (J' c) . v, with all of v weighing alike."""
    generator = torch.Generator().manual_seed(0)
    with perturbed(function.weights, generator):
        weights = torch.cat(
            [function.examples[0].new_zeros(0), *(w.detach().flatten() for w in function.weights)]
        )
        for row in range(max(len(x) for x in function.examples if x.dim())):
            inputs = row_of(function.examples, row)
            cotangent = torch.randn((1, len(kernel.trace.output)), generator=generator, dtype=weights.dtype)
            *by_inputs, by_weights = evaluate(function, kernel, inputs, cotangent)[1]
            by_each = by_weights.split([w.numel() for w in function.weights]) if len(weights) else ()
            gradient = [part.flatten() for part in layout([*by_inputs, *by_each])]
            if not all(part.isfinite().all() for part in gradient):
                continue
            tangent = torch.cat([_weighing_alike(part, generator) for part in gradient])
            padded = torch.cat([tangent, cotangent[0]])  # A kernel's output is given as much room.
            product = tangent_kernel.evaluate(weights, [*inputs, 0 * cotangent], padded)[1][-2]
            ours, theirs = (product * cotangent).flatten(), tangent * torch.cat(gradient)
            allowed = TOLERANCE[weights.dtype] * (ours.norm() + theirs.norm())
            if not (ours.sum() - theirs.sum()).abs() <= allowed:
                raise Unsupported("its backward pass has no derivative that agrees with it")


def _weighing_alike(gradient: Tensor, generator: torch.Generator) -> Tensor:
    sizes = gradient.abs() + 0.01 * gradient.abs().mean()
    return torch.where(sizes > 0, torch.randn(sizes.shape, generator=generator, dtype=sizes.dtype) / sizes, 0)
