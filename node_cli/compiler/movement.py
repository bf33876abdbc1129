"""Operations that only rearrange elements. Torch itself runs them, on tensors of slot numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from node_cli.compiler.nested import map_instances
from node_cli.compiler.symbolic import Sym
from node_cli.compiler.unsupported import Unsupported

aten = torch.ops.aten
MOVES = frozenset({
    "cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed",
    "reflection_pad1d", "replication_pad1d",
    "select_backward", "slice_backward", "diagonal_backward", "select_scatter", "slice_scatter",
})  # fmt: skip


def move(operation: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Sym:
    first = args[0][0] if isinstance(args[0], list) else args[0]
    args, kwargs = map_instances(
        Sym, lambda sym: torch.from_numpy(sym.slots.astype(np.float64)), (args, kwargs)
    )
    return first.like(operation(*args, **kwargs).numpy().astype(np.int64))  # type: ignore[no-any-return]


def _index(positions: Sym) -> Tensor:
    values = positions.graph.values(positions.slots)
    if values is None:
        raise Unsupported("it indexes with values that change from call to call")
    return torch.from_numpy(np.array(values, np.int64))


def _add_at(x: Sym, pick: Callable[[Tensor], Tensor], values: Sym) -> Sym:
    """Add `values` to the elements that `pick` selects. An element selected twice gets both."""
    picked = pick(torch.arange(x.slots.size).view(x.shape)).numpy()
    result = x.slots.flatten()
    for position, value in zip(picked.flat, np.broadcast_to(values.slots, picked.shape).flat, strict=True):
        result[position] = (x.like(result[position]) + x.like(value)).slots
    return x.like(result.reshape(x.shape))


def _index_put(x: Sym, indices: list[Any], values: Sym, accumulate: bool = False, *_: Any) -> Sym:
    if accumulate:
        return _add_at(x, lambda positions: aten.index(positions, indices), values)
    return move(aten.index_put, x, indices, values)


def _scatter(x: Sym, dim: int, index: Sym, source: Any, **reduction: Any) -> Sym:
    if reduction:
        raise Unsupported("it scatters with a reduction")
    source = (
        x.like(np.broadcast_to(x.lift(source).slots, index.shape)) if not isinstance(source, Sym) else source
    )
    if index.graph.values(index.slots) is None and index.shape[dim] == 1:  # The derivative of max(dim).
        chosen = [
            index.eq(i).choose(source, part.reshape(*index.shape)) for i, part in enumerate(x.unbind(dim))
        ]
        return x.stack([part.unbind(dim)[0] for part in chosen], dim)
    return move(aten.scatter, x, dim, _index(index), source)


def _pad(x: Sym, widths: list[int], value: float = 0) -> Sym:
    return move(aten.constant_pad_nd, x, widths, float(x.lift(value).slots))


INDEXING: dict[str, Callable[..., Sym]] = {
    "clone": lambda x, **_: x,
    "copy": lambda _, source, *__: source,
    "constant_pad_nd": _pad,
    "index": lambda x, indices: move(aten.index, x, indices),
    "index_select": lambda x, dim, index: move(aten.index_select, x, dim, _index(index)),
    "gather": lambda x, dim, index, **_: move(aten.gather, x, dim, _index(index)),
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, source: _add_at(x, lambda p: p.gather(dim, _index(index)), source),
    "index_add": lambda x, dim, index, source, alpha=1: _add_at(
        x, lambda p: p.index_select(dim, _index(index)), source * alpha
    ),
}
# These take a list of index tensors or masks, which are passed on as tensors and not as Syms.
TAKES_INDEX_LIST = frozenset({"index", "index_put", "_index_put_impl"})
