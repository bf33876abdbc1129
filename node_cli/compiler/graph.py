"""One node type. A node owns a run of slots, one for each number that it computes.

A traced tensor is an array of slots, so views, indexing and concatenation cost nothing: they only
rearrange slots. Small operations become scalars and large ones vectors.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from node_cli.compiler.primitives import PRIMITIVES
from node_cli.compiler.unsupported import Unsupported

Slots = NDArray[np.int64]
ZERO, ONE = 0, 1  # Slot 0 is zero, so that operations that pad with zeros also work on arrays of slots.
MAX_NODES = 60_000
_FEWEST_LANES, _FEWEST_COSTLY_LANES, _MOST_SCALARS = 5, 3, 32
_SMALL_PRODUCT = 16


@dataclass(frozen=True, eq=False)
class Node:
    op: str  # A primitive, or one of literal, source, gather, pack, matvec, outer, total.
    args: tuple[Slots, ...]
    detail: Any
    start: int
    size: int
    array: bool  # In memory, rather than in a C variable.
    static: bool  # Depends on weights alone, so it is computed once a solve.


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.size = 0
        self._owner = np.zeros(1024, np.int64)
        self._static = np.zeros(1024, bool)
        self._known: dict[tuple[Any, ...], Node] = {}
        self.literal(0.0)
        self.literal(1.0)

    def owner(self, slot: int | np.int64) -> Node:
        return self.nodes[int(self._owner[slot])]

    def owners(self, slots: Slots) -> Slots:
        return self._owner[slots]

    def is_static(self, slots: Slots) -> bool:
        return bool(self._static[slots].all())

    def add(self, op: str, args: tuple[Slots, ...], detail: Any = None, size: int | None = None) -> Slots:
        """The slots of a node, which is a scalar unless it has a size. Equal nodes are made once."""
        key = (op, repr(detail), size, *(arg.tobytes() for arg in args))
        if key not in self._known:
            static = detail[1] if op == "source" else all(map(self.is_static, args))
            self._known[key] = self._append(
                Node(op, args, detail, self.size, size or 1, size is not None, static)
            )
        node = self._known[key]
        return np.arange(node.start, node.start + node.size)

    def _append(self, node: Node) -> Node:
        if len(self.nodes) >= MAX_NODES:
            raise Unsupported(f"it has more than {MAX_NODES:,} separate operations")
        self.size += node.size
        if self.size > len(self._owner):
            self._owner = np.resize(self._owner, 2 * self.size)
            self._static = np.resize(self._static, 2 * self.size)
        self._owner[node.start : self.size] = len(self.nodes)
        self._static[node.start : self.size] = node.static
        self.nodes.append(node)
        return node

    def literal(self, value: float) -> int:
        return int(self.add("literal", (), float(value))[0])

    def literals(self, values: NDArray[Any]) -> Slots:
        distinct, inverse = np.unique(values.astype(np.float64), return_inverse=True)
        return np.array([self.literal(value) for value in distinct], np.int64)[inverse].reshape(values.shape)

    def values(self, slots: Slots) -> NDArray[np.float64] | None:
        """The numbers in these slots, if all are literals."""
        if not self.is_static(slots):
            return None
        owners, inverse = np.unique(self.owners(slots), return_inverse=True)
        if any(self.nodes[owner].op != "literal" for owner in owners):
            return None
        return np.array([self.nodes[owner].detail for owner in owners])[inverse].reshape(slots.shape)

    def source(self, name: str, size: int, static: bool, offset: int = 0) -> Slots:
        """Numbers that the caller provides, in the C array of that name."""
        return self.add("source", (), (name, static, offset), size) if size else np.zeros(0, np.int64)

    def is_run(self, slots: Slots) -> bool:
        first = self.owner(slots[0])
        return first.array and first is self.owner(slots[-1]) and bool((np.diff(slots) == 1).all())

    def run(self, slots: Slots, padded: bool = True) -> Slots:
        """The same numbers side by side in memory; if padded, safe to read past their end."""
        if self.is_run(slots) and not (padded and self.owner(slots[0]).op == "source"):
            return slots
        return self.add("gather", (slots,), size=len(slots))

    def apply(self, op: str, *operands: Slots) -> Slots:
        arrays = np.broadcast_arrays(*operands)
        flat = [array.flatten() for array in arrays]
        result = _identities(op, flat)
        rest = np.flatnonzero(result < 0)
        if len(rest) > len(result) // 2 and self._suits_vectors(op, flat):
            args = tuple(slots[:1] if _is_splat(slots) else self.run(slots) for slots in flat)
            result = self.add(op, args, size=len(result))
        else:
            for i in rest:
                result[i] = self.add(op, tuple(slots[i : i + 1] for slots in flat))[0]
        return result.reshape(arrays[0].shape)

    def _suits_vectors(self, op: str, operands: list[Slots]) -> bool:
        size, costly = len(operands[0]), PRIMITIVES[op].costly
        if size < (_FEWEST_COSTLY_LANES if costly else _FEWEST_LANES) or all(map(_is_splat, operands)):
            return False
        cheap_to_load = (
            _is_splat(slots) or self.is_run(slots) or self.is_static(slots) for slots in operands
        )
        return costly or size > _MOST_SCALARS or all(cheap_to_load)

    def total(self, slots: Slots) -> Slots:
        """Sums over the last axis."""
        length = slots.shape[-1]
        if length == 0:
            return np.zeros(slots.shape[:-1], np.int64)
        if length == 1:
            return slots[..., 0]
        rows = slots.reshape(-1, length)
        if length > 8 and all(map(self.is_run, rows)):
            return np.array([self.add("total", (row,))[0] for row in rows], np.int64).reshape(
                slots.shape[:-1]
            )
        return self.apply("add", self.total(slots[..., : length // 2]), self.total(slots[..., length // 2 :]))

    def matmul(self, a: Slots, b: Slots, bias: Slots) -> Slots:
        (rows, inner), columns = a.shape, b.shape[1]
        bias = np.broadcast_to(bias, (rows, columns))
        if inner == 1 and min(rows, columns) > 1 and rows * columns > _SMALL_PRODUCT:
            outer = self.add("outer", (self.run(a[:, 0]), self.run(b[0])), size=rows * columns)
            return self.apply("add", outer.reshape(rows, columns), bias)
        if inner == 1 or rows * inner * columns <= _SMALL_PRODUCT or rows == columns == 1:
            return self.apply("add", self.total(self.apply("mul", a[:, None, :], b.T[None])), bias)
        if (self.is_static(a), a.size) > (self.is_static(b), b.size):
            return self._by_rows(b.T, a.T, bias.T).T
        return self._by_rows(a, b, bias)

    def _by_rows(self, vectors: Slots, matrix: Slots, bias: Slots) -> Slots:
        packed, columns = self._pack(matrix), matrix.shape[1]
        products = []
        for vector, start in zip(vectors, bias, strict=True):
            args = (packed, self.run(vector, padded=False), *([self.run(start)] if start.any() else []))
            products.append(self.add("matvec", args, size=columns))
        return np.stack(products)

    def _pack(self, matrix: Slots) -> Slots:
        """A copy with each row padded to whole vectors. Only matvec reads it, so one slot stands for it."""
        strides = affine(matrix)
        if (
            strides is None
            or self.owner(matrix.min()) is not self.owner(matrix.max())
            or matrix.min() == matrix.max()
        ):
            matrix, strides = self.run(matrix.flatten()).reshape(matrix.shape), (len(matrix.T), 1)
        return self.add("pack", (matrix[0, :1],), (*matrix.shape, *strides), size=1)


def affine(index: Slots) -> tuple[int, int] | None:
    """The two strides of a matrix of positions, if it has them."""
    rows, columns = np.indices(index.shape)
    down = int(index[1, 0] - index[0, 0]) if index.shape[0] > 1 else 0
    across = int(index[0, 1] - index[0, 0]) if index.shape[1] > 1 else 0
    return (down, across) if np.array_equal(index, index[0, 0] + down * rows + across * columns) else None


def _is_splat(slots: Slots) -> bool:
    return bool((slots == slots[0]).all())


def _identities(op: str, operands: list[Slots]) -> Slots:
    """The result wherever it is one of the operands, else -1. x * 0 is not among them: x may be NaN."""
    if op == "where":
        condition, a, b = operands
        return np.select([condition == ONE, condition == ZERO, a == b], [a, b, a], -1)
    if op not in ("add", "sub", "mul", "div"):
        return np.full(len(operands[0]), -1)
    (a, b), neutral = operands, ZERO if op in ("add", "sub") else ONE
    return np.select([b == neutral, (a == neutral) & (op in ("add", "mul"))], [a, b], -1)
