"""Sym: an array of graph slots with arithmetic operators, so that a rule is written as its formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from node_cli.compiler.elementwise import apply
from node_cli.compiler.graph import FEW, Graph, Slots
from node_cli.compiler.products import matmul
from node_cli.compiler.sums import total

Dims = int | Sequence[int] | None


def _binary(op: str, swapped: bool = False) -> Callable[[Sym, Any], Sym]:
    def method(self: Sym, other: Any) -> Sym:
        return self.lift(other).apply(op, self) if swapped else self.apply(op, other)

    return method


@dataclass(frozen=True, eq=False)
class Sym:
    graph: Graph
    slots: Slots

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", swapped=True)
    eq, ne = _binary("eq"), _binary("ne")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slots.shape

    def like(self, slots: Any) -> Sym:
        return Sym(self.graph, np.asarray(slots))

    def lift(self, value: Any) -> Sym:
        return value if isinstance(value, Sym) else self.like(self.graph.literals(np.asarray(value)))

    def apply(self, op: str, *others: Any) -> Sym:
        return self.like(apply(self.graph, op, self.slots, *(self.lift(other).slots for other in others)))

    def __neg__(self) -> Sym:
        return self.apply("neg")

    def __getitem__(self, index: Any) -> Sym:
        return self.like(self.slots[index])

    def reshape(self, *shape: int) -> Sym:
        return self.like(self.slots.reshape(shape))

    def transpose(self, *axes: int) -> Sym:
        return self.like(self.slots.transpose(axes))

    def choose(self, if_true: Any, if_false: Any) -> Sym:
        return self.apply("where", if_true, if_false)

    def maximum(self, other: Any) -> Sym:
        return self.apply("le", other).choose(other, self._or_nan(other))

    def minimum(self, other: Any) -> Sym:
        return self.lift(other).apply("le", self).choose(other, self._or_nan(other))

    def _or_nan(self, other: Any) -> Sym:
        return other.ne(other).choose(other, self) if isinstance(other, Sym) else self

    def axes(self, dims: Dims) -> tuple[int, ...]:
        rank = len(self.shape)
        listed = [dims] if isinstance(dims, int) else dims or range(rank)
        return tuple(dim % rank for dim in listed) if rank else ()

    def count(self, dims: Dims) -> int:
        return math.prod(self.shape[axis] for axis in self.axes(dims))

    def reduced(self, dims: Dims, over_last: Callable[[Sym], Sym]) -> Sym:
        """Reduce these axes to length 1, by a function that reduces the last one."""
        axes = self.axes(dims)
        moved = np.moveaxis(self.slots, axes, range(-len(axes), 0))
        kept = moved.shape[: moved.ndim - len(axes)]
        result = over_last(self.like(moved.reshape(*kept, self.count(dims))))
        return result.reshape(*(1 if axis in axes else size for axis, size in enumerate(self.shape)))

    def sum(self, dims: Dims) -> Sym:
        return self.reduced(dims, lambda rows: self.like(total(self.graph, rows.slots)))

    def mean(self, dims: Dims) -> Sym:
        return self.sum(dims) / self.count(dims)

    def fold(self, dims: Dims, combine: Callable[[Sym, Sym], Sym]) -> Sym:
        def over_last(rows: Sym) -> Sym:
            while (length := rows.shape[-1]) > FEW:
                half = length // 2
                rows = combine(rows[..., :half], rows[..., half : 2 * half]).join(rows[..., 2 * half :])
            return reduce(combine, rows.unbind(-1))

        return self.reduced(dims, over_last)

    def scan(self, dim: int, combine: Callable[[Sym, Sym], Sym]) -> Sym:
        """Running results along an axis. A long one takes a pass for each doubling (Hillis and Steele)."""
        if self.count(dim) <= FEW:
            return self.stack(list(accumulate(self.unbind(dim), combine)), dim)
        rows, gap = self.like(np.moveaxis(self.slots, dim, -1)), 1
        while gap < rows.shape[-1]:
            rows, gap = rows[..., :gap].join(combine(rows[..., :-gap], rows[..., gap:])), 2 * gap
        return self.like(np.moveaxis(rows.slots, -1, dim))

    def positions(self, dim: int) -> NDArray[np.int64]:
        """Each element's position along an axis, to broadcast with this."""
        return np.indices(self.shape, sparse=True)[dim] if self.shape else np.zeros((), np.int64)

    def join(self, other: Sym) -> Sym:
        return self.like(np.concatenate([self.slots, other.slots], -1))

    def unbind(self, dim: int) -> list[Sym]:
        return [self.like(part) for part in np.moveaxis(np.atleast_1d(self.slots), dim, 0)]

    def stack(self, parts: Sequence[Sym], dim: int) -> Sym:
        return self.like(np.stack([part.slots for part in parts], dim))

    def matmul(self, other: Sym, bias: Any = 0) -> Sym:
        return self.like(matmul(self.graph, self.slots, other.slots, self.lift(bias).slots))
