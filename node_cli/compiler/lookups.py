"""Indexing by positions that change from call to call, as in a lookup table. One out of range gives NaN."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from node_cli.compiler.symbolic import Sym
from node_cli.compiler.unsupported import Unsupported

_LONGEST = 2**24  # Positions are computed as reals, and float32 counts exactly up to here.


def indexed(x: Sym, indices: Sequence[Tensor | Sym | None]) -> Sym:
    """Which elements of the flattened x the indices pick, shaped as x[indices] is."""
    if x.slots.size > _LONGEST or any(isinstance(i, Tensor) and i.dtype == torch.bool for i in indices):
        raise Unsupported("it indexes with positions that change, beside a mask or in a very large tensor")
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    numbers = np.moveaxis(np.arange(x.slots.size).reshape(x.shape), axes, range(len(axes)))
    first = x.lift(0)
    for axis in axes:
        index, size = indices[axis], x.shape[axis]
        position = x.lift(index.numpy() if isinstance(index, Tensor) else index)
        first = first + _checked(position, size) * math.prod(x.shape[axis + 1 :])
    rest = numbers[(0,) * len(axes)]
    positions = first.reshape(*first.shape, *[1] * np.ndim(rest)).apply("add", rest)
    if axes[-1] - axes[0] >= len(axes):  # As in NumPy, indices that are not adjacent give the leading axes.
        return positions
    picked = np.arange(len(first.shape))
    return x.like(np.moveaxis(positions.slots, picked.tolist(), (picked + axes[0]).tolist()))


def _checked(index: Sym, size: int) -> Sym:
    """From 0 up, or NaN."""
    if (values := index.graph.values(index.slots)) is not None:
        return index.lift(values % size)
    return (index < 0).choose(
        (index < -size).choose(math.nan, index + size), (index < size).choose(index, math.nan)
    )


def _node(op: str, first: Sym, second: Sym, width: int, detail: Any = None) -> Sym:
    args = tuple(first.graph.run(each.slots.flatten(), padded=False) for each in (first, second))
    return first.like(first.graph.add(op, args, detail, width))


def lookup(table: Sym, positions: Sym) -> Sym:
    return _node("lookup", positions, table, positions.slots.size).reshape(*positions.shape)


def spread(size: int, positions: Sym, values: Sym) -> Sym:
    return _node("spread", positions, values, size)


def search(
    edges: Sym, x: Any, right: bool = False, side: str | None = None, sorter: Any = None, **_: Any
) -> Sym:
    if sorter is not None:
        raise Unsupported("it calls searchsorted with a sorter")
    values, rows = edges.lift(x), edges.reshape(-1, edges.shape[-1]).unbind(0)
    pairs = zip(values.reshape(len(rows), -1).unbind(0), rows, strict=True)
    found = [_node("search", *pair, pair[0].slots.size, right or side == "right") for pair in pairs]
    return values.stack(found, 0).reshape(*values.shape)
