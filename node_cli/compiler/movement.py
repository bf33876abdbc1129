"""Operations that only rearrange elements. Torch itself runs them, on tensors of slot numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from node_cli.compiler import lookups
from node_cli.compiler.nested import map_instances
from node_cli.compiler.sums import scatter_add
from node_cli.compiler.symbolic import Sym
from node_cli.compiler.unsupported import Unsupported

aten = torch.ops.aten
_PADS = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)]
MOVES = frozenset({
    "cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", *_PADS,
    "select_backward", "slice_backward", "diagonal_backward", "select_scatter", "slice_scatter",
})  # fmt: skip
Indices = list[Tensor | Sym | None]  # A Sym changes from call to call.


def move(operation: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Sym:
    first = args[0][0] if isinstance(args[0], list) else args[0]
    args, kwargs = map_instances(
        Sym, lambda sym: torch.from_numpy(sym.slots.astype(np.float64)), (args, kwargs)
    )
    return first.like(operation(*args, **kwargs).numpy().astype(np.int64))  # type: ignore[no-any-return]


def _fixed(positions: Sym) -> Tensor | Sym:
    values = positions.graph.values(positions.slots)
    return positions if values is None else torch.from_numpy(np.array(values, np.int64))


def _numbered(x: Sym) -> Tensor:
    return torch.arange(x.slots.size, dtype=torch.float64, device="cpu").view(x.shape)


def _read(x: Sym, positions: Tensor | Sym) -> Sym:
    """Positions count through x as if it were flat."""
    if isinstance(positions, Sym):
        return lookups.lookup(x, positions)
    return x.like(x.slots.flatten()[positions.long().numpy()])


def _add_at(x: Sym, positions: Tensor | Sym, values: Sym) -> Sym:
    """An element that is named twice gets both values."""
    terms = np.broadcast_to(values.slots, positions.shape).flatten()
    if isinstance(positions, Sym):
        return x + lookups.spread(x.slots.size, positions, x.like(terms)).reshape(*x.shape)
    sums = scatter_add(x.graph, x.slots.size, positions.long().numpy().flatten(), terms)
    return x + x.like(sums).reshape(*x.shape)


def _indexed(x: Sym, indices: Indices) -> Tensor | Sym:
    if any(isinstance(index, Sym) for index in indices):
        return lookups.indexed(x, indices)
    return aten.index(_numbered(x), indices)  # type: ignore[no-any-return]


def _selected(x: Sym, dim: int, index: Sym) -> Tensor | Sym:
    x = x if x.shape else x.reshape(1)
    return _indexed(x, [*[None] * (dim % len(x.shape)), _fixed(index.reshape(-1))])


def _gathered(x: Sym, dim: int, index: Sym) -> Tensor | Sym:
    if isinstance(fixed := _fixed(index), Tensor):
        return _numbered(x).gather(dim, fixed)
    others = np.indices(index.shape, sparse=True)
    return lookups.indexed(
        x, [index if i == dim % len(x.shape) else x.lift(each) for i, each in enumerate(others)]
    )


def _index_put(x: Sym, indices: Indices, values: Sym, accumulate: bool = False, *_: Any) -> Sym:
    if accumulate:
        return _add_at(x, _indexed(x, indices), values)
    return move(aten.index_put, x, list(map(_written_at, indices)), values)


def _written_at(index: Tensor | Sym | None) -> Tensor | None:
    if isinstance(index, Sym):
        raise Unsupported("it writes at positions that change from call to call")
    return index


def _scatter(x: Sym, dim: int, index: Sym, source: Any, **reduction: Any) -> Sym:
    if reduction:
        raise Unsupported("it scatters with a reduction")
    source = (
        x.like(np.broadcast_to(x.lift(source).slots, index.shape)) if not isinstance(source, Sym) else source
    )
    if not index.graph.is_literal(index.slots) and index.shape[dim] == 1:  # The derivative of max(dim).
        return index.eq(x.positions(dim)).choose(source, x)
    return move(aten.scatter, x, dim, _written_at(_fixed(index)), source)


def _scatter_add(x: Sym, dim: int, index: Sym, source: Sym) -> Sym:
    return _add_at(x, _gathered(x, dim, index), source[tuple(map(slice, index.shape))])


def _pad(x: Sym, widths: list[int], value: float = 0) -> Sym:
    return move(aten.constant_pad_nd, x, widths, float(x.lift(value).slots))


def _transpose_of(operation: Callable[..., Tensor], g: Sym, x: Sym, *args: Any) -> Sym:
    """The derivative of an operation that may copy an element of x more than once."""
    return _add_at(x.like(np.zeros_like(x.slots)), operation(_numbered(x), *args), g)


INDEXING: dict[str, Callable[..., Sym]] = {
    "clone": lambda x, **_: x,
    "copy": lambda _, source, *__: source,
    "constant_pad_nd": _pad,
    **{f"{name}_backward": partial(_transpose_of, getattr(aten, name)) for name in _PADS},
    "unfold_backward": lambda g, sizes, *args: _transpose_of(
        aten.unfold, g, g.like(np.zeros(sizes, np.int64)), *args
    ),
    "index": lambda x, indices: _read(x, _indexed(x, indices)),
    "index_select": lambda x, dim, index: _read(x, _selected(x, dim, index)),
    "gather": lambda x, dim, index, **_: _read(x, _gathered(x, dim, index)),
    "take": lambda x, index: _read(x, _indexed(x.reshape(-1), [_fixed(index)])),
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "index_add": lambda x, dim, index, source, alpha=1: _add_at(x, _selected(x, dim, index), source * alpha),
    "searchsorted": lookups.search,
    "bucketize": lambda x, edges, **options: lookups.search(edges, x, **options),
}
# These take a list of index tensors or masks. Those that never change are passed on as tensors.
TAKES_INDEX_LIST = frozenset({"index", "index_put", "_index_put_impl"})
