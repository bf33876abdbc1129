"""Which entries of a traced function's Jacobian can be other than zero.

The pattern is read from the VJP, since that is what computes the entries: (i, j) is in it if element j of the
input's gradient reads element i of the cotangent. It is structural, so it holds for both branches of every
`where` and for all weights. Only zeros among the literals and the constants are taken as zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from node_cli.compiler.graph import Graph, Node, Slots
from node_cli.compiler.primitives import PRIMITIVES
from node_cli.compiler.trace import Trace

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Mask = NDArray[np.bool_]  # Over all slots: whether each is known to hold zero.
# Pairs of a node's elements and of slots, each with a row for each group, or flat for groups of one.
# Every element of a group reads all of that group's slots. An element may be in any number of groups.
Reads = Iterator[tuple[Slots, Slots]]
_MOST_PATHS = 30_000_000  # That are followed at once. With more, the Jacobian counts as full.


def _elements(node: Node) -> Slots:
    return node.slots - node.start


def _pointwise(graph: Graph, node: Node, zero: Mask) -> Reads:
    elements = _elements(node)
    for arg in node.args:
        yield (
            elements.ravel(),
            (arg if arg.size == elements.size else np.broadcast_to(arg, elements.shape)).ravel(),
        )


def _multiplication(graph: Graph, node: Node, zero: Mask) -> Reads:
    (elements, left), (_, right) = _pointwise(graph, node, zero)
    kept = ~(zero[left] | zero[right])
    yield elements[kept], left[kept]
    yield elements[kept], right[kept]


def _everything(graph: Graph, node: Node, zero: Mask) -> Reads:
    for arg in node.args:
        yield np.arange(node.size)[None], arg[None]


def _by_position(graph: Graph, node: Node, zero: Mask) -> Reads:
    yield np.arange(node.size), node.args[0]
    yield np.arange(node.size)[None], node.args[1][None]


def _product(graph: Graph, node: Node, zero: Mask) -> Reads:
    (x, matrix, *bias), elements = node.args, np.atleast_2d(_elements(node))
    if zero[matrix].any():  # Such as the corners of a five-point stencil.
        row, column = np.nonzero(~zero[matrix])
        yield elements[row].ravel(), x[column].ravel()
    else:
        yield elements.T, x.T
    yield elements, np.column_stack([matrix, *bias])


def _dots(graph: Graph, node: Node, zero: Mask) -> Reads:
    elements = np.arange(node.size).reshape(len(node.args[0]), -1)
    yield from zip((elements, elements.T), node.args, strict=False)


def _outer(graph: Graph, node: Node, zero: Mask) -> Reads:
    left, right = node.args
    elements = np.arange(node.size).reshape(len(left), len(right))
    yield elements, left[:, None]
    yield elements.T, right[:, None]


def _matvec(graph: Graph, node: Node, zero: Mask) -> Reads:
    pack, vector, elements = graph.owner(node.args[0][0]), node.args[1], np.arange(node.size)
    rows, columns, down, across = pack.detail
    matrix = pack.args[0][0] + down * np.arange(rows)[:, None] + across * np.arange(columns)
    if zero[matrix].any():  # Such as a stoichiometry, or a Laplacian that is written as a matrix.
        row, column = np.nonzero(~zero[matrix])
        yield column, vector[row]
    else:
        yield elements[None], vector[None]
    if not pack.static:
        yield elements[:, None], matrix.T
    for bias in node.args[2:]:
        yield elements, bias


# For each op, the slots that each element reads. Listing too many is safe, and too few is not.
READS: dict[str, Callable[[Graph, Node, Mask], Reads]] = {
    **dict.fromkeys((*PRIMITIVES, "gather"), _pointwise),
    "mul": _multiplication,
    **dict.fromkeys(("total", "spread"), _everything),
    **dict.fromkeys(("lookup", "search"), _by_position),
    "product": _product,
    "dots": _dots,
    "outer": _outer,
    "matvec": _matvec,
}


def reads_matrix(trace: Trace, position: int) -> tuple[csr_array, Slots]:
    """Which slot reads which, between the cotangent and that input's gradient; and the cotangent's slots."""
    from scipy.sparse import csr_array

    cotangent = trace.graph.source("cotangent", len(trace.output), static=False)
    readers, read, size = _edges(
        trace.graph, trace.grad_inputs[position], int(cotangent[0]), _known_zeros(trace)
    )
    return csr_array((np.ones(len(read), bool), (readers, read)), (size, size)), cotangent


def jacobian_pattern(trace: Trace, position: int) -> csr_array | None:
    """Of the output by the input at that position, as truth values. None stands for a full one."""
    from scipy.sparse import csr_array

    (edges, cotangent), gradient = reads_matrix(trace, position), trace.grad_inputs[position]
    fan_out, inputs, size = np.diff(edges.indptr), np.arange(len(gradient)), edges.shape[0]
    front = csr_array((np.ones(len(gradient), bool), (inputs, gradient)), (len(gradient), size))
    found = csr_array((len(gradient), len(cotangent)), dtype=bool)
    while front.nnz:  # Row j holds the slots that are so many reads away from element j of the gradient.
        found += front[:, cotangent[0] : cotangent[-1] + 1]
        if fan_out[front.indices].sum(dtype=np.int64) > _MOST_PATHS:
            return None
        front = front @ edges
    return csr_array(found.T)


def _known_zeros(trace: Trace) -> Mask:
    zero, constants = np.zeros(trace.graph.size, bool), trace.constant_values().numpy() == 0
    for node in trace.graph.nodes:
        if node.op == "literal":
            zero[node.start] = node.detail == 0
        elif node.op == "source" and node.detail[0] == "constants":
            zero[node.start : node.start + node.size] = constants[node.detail[2] :][: node.size]
        elif node.op == "gather" and node.static:
            zero[node.slots] = zero[node.args[0]]
    return zero


def _edges(graph: Graph, roots: Slots, first: int, zero: Mask) -> tuple[Slots, Slots, int]:
    """Readers and what they read, among the roots' ancestors from slot `first` on, and the count of slots.

    A group of many elements and many slots is joined through a further slot, which keeps the edges few.
    """
    readers, read, size = [roots[:0]], [roots[:0]], graph.size
    live = np.zeros(size, bool)
    live[roots] = True
    for node in reversed(graph.nodes):
        if node.start <= first:
            break
        if node.static or not live[node.start : node.start + node.size].any():
            continue
        for elements, slots in READS[node.op](graph, node, zero):
            live[slots] = True
            if elements.ndim == 1:
                readers.append(node.start + elements)
                read.append(slots)
                continue
            hubs = size + np.arange(len(slots))
            size += len(hubs)
            readers += [node.start + elements.ravel(), hubs.repeat(slots.shape[1])]
            read += [hubs.repeat(elements.shape[1]), slots.ravel()]
    all_readers, all_read = np.concatenate(readers), np.concatenate(read)
    return all_readers[all_read >= first], all_read[all_read >= first], size
