"""Sums of slots, in a number of nodes that grows at most as the logarithm of their length."""

import numpy as np

from node_cli.compiler.elementwise import SHORTEST_ROW, apply
from node_cli.compiler.graph import FEW, ZERO, Graph, Slots

_FEW_ROWS = 4


def total(graph: Graph, slots: Slots) -> Slots:
    """Sums over the last axis."""
    *shape, length = slots.shape
    if not slots.size:
        return np.zeros(shape, np.int64)
    if length == 1:
        return slots[..., 0]
    if length > SHORTEST_ROW and (sums := _along_rows(graph, slots.reshape(-1, length))) is not None:
        return sums.reshape(shape)
    half = length // 2
    if length <= FEW:
        return apply(graph, "add", total(graph, slots[..., :half]), total(graph, slots[..., half:]))
    pairs = apply(graph, "add", slots[..., :half], slots[..., half : 2 * half])
    return apply(graph, "add", total(graph, pairs), total(graph, slots[..., 2 * half :]))


def _along_rows(graph: Graph, terms: Slots) -> Slots | None:
    """None if vectors should rather run across the sums."""
    count, length = terms.shape
    ordered = np.sort(terms)
    last = graph.owner(ordered[0, -1])
    if last.rows > 1 and length % last.width == 0 and graph.is_block(rows := ordered.reshape(-1, last.width)):
        return total(graph, graph.add("dots", (rows,), width=len(rows)).reshape(count, -1))
    if not (all(map(graph.is_run, ordered)) or length > max(FEW, count)):
        return None
    if count > _FEW_ROWS:
        return graph.add("dots", (graph.run(ordered),), width=count)
    return np.concatenate([graph.add("total", (graph.run(row, padded=False),)) for row in ordered])


def scatter_add(graph: Graph, size: int, positions: Slots, slots: Slots) -> Slots:
    """Sums `slots[..., i]` into `positions[i]` of a new last axis, or nowhere if that is -1."""
    wanted = np.flatnonzero((positions >= 0) & (slots != ZERO).any(tuple(range(slots.ndim - 1))))
    order = wanted[np.argsort(positions[wanted], kind="stable")]
    positions, slots = positions[order], slots[..., order]
    while (repeated := positions[1:] == positions[:-1]).any():  # Each round halves every position's terms.
        rank = np.arange(len(positions)) - np.searchsorted(positions, positions)
        left = np.flatnonzero(repeated & (rank[:-1] % 2 == 0))
        slots[..., left] = apply(graph, "add", slots[..., left], slots[..., left + 1])
        positions, slots = np.delete(positions, left + 1), np.delete(slots, left + 1, -1)
    result = np.zeros((*slots.shape[:-1], size), np.int64)
    result[..., positions] = slots
    return result
