"""A matrix product, as the kind of node that suits its shape."""

import numpy as np

from node_cli.compiler.elementwise import SHORTEST_ROW, apply
from node_cli.compiler.graph import Graph, Slots
from node_cli.compiler.sums import total

_SMALL_PRODUCT = 16


def matmul(graph: Graph, a: Slots, b: Slots, bias: Slots) -> Slots:
    (rows, inner), columns = a.shape, b.shape[1]
    bias = np.broadcast_to(bias, (rows, columns))
    fixed_a, fixed_b = graph.is_static(a), graph.is_static(b)
    if rows * inner * columns <= _SMALL_PRODUCT or rows == columns == 1:
        return _by_elements(graph, a, b, bias)
    if inner >= SHORTEST_ROW and not (
        fixed_a or fixed_b
    ):  # As for the gradient of weights that a grid shares.
        dots = graph.add("dots", (graph.run(a), graph.run(b.T)), width=rows * columns)
        return apply(graph, "add", dots.reshape(rows, columns), bias)
    if inner == 1 and min(rows, columns) == 1:
        return _by_elements(graph, a, b, bias)
    if inner == 1 and (fixed_a == fixed_b or (columns if fixed_a else rows) < SHORTEST_ROW):
        return apply(graph, "add", _outer(graph, a[:, 0], b[0]), bias)
    if (fixed_b, rows) > (fixed_a, columns):  # The matrix is the one that stays the same, or the smaller.
        return _transform(graph, b.T, a.T, bias.T).T
    return _transform(graph, a, b, bias)


def _transform(graph: Graph, matrix: Slots, x: Slots, bias: Slots) -> Slots:
    return (_along_rows if x.shape[1] >= SHORTEST_ROW else _by_vectors)(graph, matrix, x, bias)


def _by_elements(graph: Graph, a: Slots, b: Slots, bias: Slots) -> Slots:
    return apply(graph, "add", total(graph, apply(graph, "mul", a[:, None, :], b.T[None])), bias)


def _outer(graph: Graph, left: Slots, right: Slots) -> Slots:
    outer = graph.add("outer", (graph.run(left), graph.run(right)), width=len(left) * len(right))
    return outer.reshape(len(left), -1)


def _along_rows(graph: Graph, matrix: Slots, x: Slots, bias: Slots) -> Slots:
    shared = bias.any() and (bias == bias[:, :1]).all()
    args = (graph.run(x), _even(graph, matrix), *([graph.run(bias[:, 0], padded=False)] if shared else []))
    product = graph.add("product", args, width=x.shape[1], rows=len(matrix)).reshape(bias.shape)
    return product if shared else apply(graph, "add", product, bias)


def _by_vectors(graph: Graph, matrix: Slots, vectors: Slots, bias: Slots) -> Slots:
    packed, products = _pack(graph, matrix.T), []
    for vector, start in zip(vectors.T, bias.T, strict=True):
        args = (packed, graph.run(vector, padded=False), *([graph.run(start)] if start.any() else []))
        products.append(graph.add("matvec", args, width=len(matrix)))
    return np.stack(products, 1)


def _even(graph: Graph, matrix: Slots) -> Slots:
    """The same matrix, in one array and with two strides."""
    return matrix if graph.strides(matrix) else graph.run(matrix.flatten()).reshape(matrix.shape)


def _pack(graph: Graph, matrix: Slots) -> Slots:
    """A copy with each row padded to whole vectors. Only matvec reads it, so one slot stands for it."""
    matrix = _even(graph, matrix)
    ends = np.array([matrix[0, 0], matrix.max()])  # The last says how much of an input the tape must keep.
    return graph.add("pack", (ends,), (*matrix.shape, *(graph.strides(matrix) or ())), width=1)
