"""Splits a Jacobian into a sparse part and one of low rank.

A mean, a total or a narrow layer joins many inputs to many outputs through a few numbers. That fills the
pattern, but adds no more to the rank than there are such numbers. A VJP with them held at zero leaves it out.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from node_cli.compiler.graph import Node, Slots
from node_cli.compiler.sparsity import reads_matrix
from node_cli.compiler.trace import Trace

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def without_bottlenecks(trace: Trace, position: int, most_rank: int) -> tuple[Trace, int] | None:
    """For the input at that position: the trace of the sparse part, and a bound on the rank of the rest.

    None if there is no bottleneck, or if they are too wide.
    """
    graph, gradient = trace.graph, trace.grad_inputs[position]
    reads, cotangent = reads_matrix(trace, position)
    reads, many = reads.astype(float), min(4 * np.sqrt(len(gradient)), len(gradient) / 2)
    narrow, held = np.zeros(reads.shape[0], bool), list[Node]()
    for node in graph.nodes:
        narrow[node.start : node.start + node.size] = node.rows * node.width <= most_rank
    gathering, passes = narrow & (_paths(reads, cotangent, 1.0) >= many), np.ones(len(narrow))
    while gathering.any():
        found = np.flatnonzero(gathering & (passes * _paths(reads.T, gradient, passes) >= many))
        if not len(found):
            break
        held.append(node := graph.owner(found[-1]))
        passes[node.slots] = 0
        if _rank(held) > most_rank:
            return None
    if not held:
        return None
    grad_inputs = [slots * (i == position) for i, slots in enumerate(trace.grad_inputs)]
    sparse = replace(trace, graph=graph.with_zeros(held), grad_inputs=grad_inputs, grad_weights=gradient[:0])
    return sparse, _rank(held)


def _rank(nodes: list[Node]) -> int:
    return sum(node.rows * node.width for node in nodes)


def _paths(step: csr_array, starts: Slots, passes: NDArray[np.float64] | float) -> NDArray[np.float64]:
    """How many lead to each slot, along slots that pass them on."""
    total = front = np.bincount(starts, minlength=step.shape[0]).astype(float)
    while front.any():
        front = np.minimum(step @ (front * passes), len(starts))
        total = total + front
    return total
