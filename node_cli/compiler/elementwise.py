"""A primitive on arrays of slots: as scalars, or as one array whose rows suit where its operands lie."""

import math
from collections.abc import Iterator

import numpy as np

from node_cli.compiler.graph import FEW, ONE, ZERO, Graph, Slots
from node_cli.compiler.primitives import PRIMITIVES

SHORTEST_ROW = 8
_FEWEST_LANES, _FEWEST_COSTLY_LANES = 5, 3
_NEUTRAL = {"add": ZERO, "sub": ZERO, "mul": ONE, "div": ONE}


def apply(graph: Graph, op: str, *operands: Slots) -> Slots:
    if all(slots.size == 1 for slots in operands):
        shape = (1,) * max(slots.ndim for slots in operands)
        return np.full(shape, _scalar(graph, op, [slots.item() for slots in operands]))
    arrays = np.broadcast_arrays(*operands)
    shape, flat = arrays[0].shape, [array.flatten() for array in arrays]
    result = _identities(op, flat)
    rest = np.flatnonzero(result < 0)
    if len(rest) and all(map(_is_splat, flat)):
        result[:] = _scalar(graph, op, [slots[0] for slots in flat])
    elif len(rest) > len(result) // 2 and _suits_vectors(graph, op, flat):
        order = _layout(graph, flat, shape)
        args = tuple(_operand(graph, slots[order]) for slots in flat)
        result[order] = graph.add(op, args, width=order.shape[1], rows=order.shape[0])
    elif len(rest) > FEW:
        result[rest] = apply(graph, op, *(slots[rest] for slots in flat))
    else:
        result[rest] = [_scalar(graph, op, [slots[i] for slots in flat]) for i in rest]
    return result.reshape(shape)


def _scalar(graph: Graph, op: str, operands: list[int]) -> int:
    args = [np.array([slot], np.int64) for slot in operands]
    may_be_identity = op == "where" or ZERO in operands or ONE in operands
    if may_be_identity and (same := int(_identities(op, args)[0])) >= 0:
        return same
    return int(graph.add(op, tuple(args))[0])


def _suits_vectors(graph: Graph, op: str, operands: list[Slots]) -> bool:
    size, costly = len(operands[0]), PRIMITIVES[op].costly
    if size < (_FEWEST_COSTLY_LANES if costly else _FEWEST_LANES):
        return False
    cheap_to_load = (_is_splat(slots) or graph.is_run(slots) or graph.is_static(slots) for slots in operands)
    return costly or size > FEW or all(cheap_to_load)


def _layout(graph: Graph, operands: list[Slots], shape: tuple[int, ...]) -> Slots:
    """Which element goes in each row and column, so that the operands need the least gathering."""

    def cost(order: Slots) -> float:
        gathering = sum(_gathering(graph, slots[order]) for slots in operands)
        # With the rows that an operand has already, this can join that operand's loop.
        return gathering / 2 if order.shape[1] in widths else gathering + 2 * (len(order) - 1)

    best = np.arange(len(operands[0]))[None]
    if best.size <= FEW:
        return best
    widths = {node.width for slots in operands for node in graph.distinct_owners(slots) if node.rows > 1}
    least = cost(best)
    # A layout that follows a shifted operand would shift all that reads it, so it must be much better.
    for handicap, orders in ((1, _by_axes(shape)), (4, _as_in_memory(operands))):
        for order in orders if least else ():
            if (found := handicap * cost(order)) < least:
                best, least = order, found
    return best


def _by_axes(shape: tuple[int, ...]) -> Iterator[Slots]:
    """With the trailing axes along the rows, or the leading ones."""
    for rows in dict.fromkeys(math.prod(shape[:axis]) for axis in range(1, len(shape))):
        order = np.arange(math.prod(shape)).reshape(rows, -1)
        yield from (each for each in (order, order.T) if len(each) > 1 and each.shape[1] >= SHORTEST_ROW)


def _as_in_memory(operands: list[Slots]) -> Iterator[Slots]:
    for slots in operands:
        order = np.argsort(slots, kind="stable")
        breaks = np.flatnonzero(np.diff(slots[order]) != 1)
        width = int(breaks[0]) + 1 if len(breaks) else len(slots)
        if width >= SHORTEST_ROW and len(slots) % width == 0:
            yield order.reshape(-1, width)


def _gathering(graph: Graph, matrix: Slots) -> float:
    """Roughly the cost of bringing an operand into rows: a little for each number, and more for each jump."""
    matrix = _unrepeated(matrix)
    if matrix.size == 1 or matrix.shape[1] == 1 or graph.is_block(matrix):
        return 0
    cost = matrix.size / 16 + np.count_nonzero(np.diff(matrix) != 1)
    return cost / 100 if graph.is_static(matrix) else cost


def _operand(graph: Graph, matrix: Slots) -> Slots:
    """One number, a number for each row, one row for all, or all of the rows."""
    matrix = _unrepeated(matrix)
    if matrix.size == 1:
        return matrix.ravel()
    if matrix.shape[1] == 1:
        return matrix if graph.strides(matrix) else graph.run(matrix[:, 0])[:, None]
    return graph.run(matrix if len(matrix) > 1 else matrix[0])


def _unrepeated(matrix: Slots) -> Slots:
    matrix = matrix[:1] if (matrix == matrix[:1]).all() else matrix
    return matrix[:, :1] if (matrix == matrix[:, :1]).all() else matrix


def _is_splat(slots: Slots) -> bool:
    return bool((slots == slots[0]).all())


def _identities(op: str, operands: list[Slots]) -> Slots:
    """The result wherever it is one of the operands, else -1. x * 0 is not among them: x may be NaN."""
    if op == "where":
        condition, a, b = operands
        return np.where(condition == ZERO, b, np.where((condition == ONE) | (a == b), a, -1))
    if op not in _NEUTRAL:
        return np.full(len(operands[0]), -1)
    (a, b), neutral = operands, _NEUTRAL[op]
    return np.where(b == neutral, a, np.where(a == neutral, b, -1) if op in ("add", "mul") else -1)
