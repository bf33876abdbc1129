"""One node type. A node owns a run of slots, one for each number that it computes.

A traced tensor is an array of slots, so views, indexing and concatenation cost nothing: they only
rearrange slots. Small operations become scalars, and large ones arrays. An array has one row or several,
and vectors run along its rows: a network on a grid has a row for each unit and a column for each point.
"""

from __future__ import annotations

import hashlib
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.compiler.unsupported import Unsupported

Slots = NDArray[np.int64]
ZERO, ONE = 0, 1  # Slot 0 is zero, so that operations that pad with zeros also work on arrays of slots.
# Tracing takes about 60 bytes and 0.2 microseconds for each slot.
MAX_NODES, MAX_SLOTS = 200_000, 20_000_000
PAD = 16  # Arrays take whole multiples of this many numbers: one vector, on the widest machine.
FEW = 32  # Up to this many numbers may have a statement each.


@dataclass(frozen=True, eq=False)
class Node:
    """`op` is a primitive, whose arguments broadcast to the node's shape, or one of these.

    literal, source     a number; an array that the caller provides
    gather(x)           a copy, side by side in memory
    total(x)            the sum of a vector
    outer(x, y)         x[i] y[j]
    pack(first)         a copy of a matrix, for matvec
    matvec(pack, x, b)  x matrix + b
    product(x, m, b)    m x + b[:, None], along the rows of x
    dots(x, y)          x y', or the sums of x's rows if there is no y
    lookup(i, table)    table[i]
    spread(i, x)        zeros, with x added at i
    search(x, edges)    how many edges are below each x
    """

    op: str
    args: tuple[Slots, ...]
    detail: Any
    start: int
    rows: int
    width: int
    array: bool  # In memory, rather than in a C variable.
    static: bool  # Depends on weights alone, so it is computed once a solve.
    reads: tuple[Node, ...]

    @property
    def stride(self) -> int:
        return stride_of(self.width) if self.rows > 1 else self.width

    @property
    def size(self) -> int:
        """With the gaps between its rows, so that slots lie as the numbers do in memory."""
        return self.rows * self.stride

    @property
    def slots(self) -> Slots:
        first = np.arange(self.start, self.start + self.width)
        return first + self.stride * np.arange(self.rows)[:, None] if self.rows > 1 else first

    def __repr__(self) -> str:
        return f"{self.op}@{self.start}[{self.rows}x{self.width}]"


def padded(size: int, padding: int = PAD) -> int:
    return -(-size // padding) * padding


def stride_of(width: int) -> int:
    """With a gap, so that no run spans two rows; and no power of two, at which rows evict each other."""
    stride = padded(width + 1)
    return stride + PAD * (stride % (4 * PAD) == 0)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.size, self.most_slots = 0, MAX_SLOTS
        self.constants: list[Tensor] = []  # Flat. They are passed to a kernel, never compiled into it.
        self._owner = np.zeros(1024, np.int32)
        self._static, self._literal = np.zeros(1024, bool), np.zeros(1024, bool)
        self._numbers: dict[Node, NDArray[np.float64]] = {}  # Of the constants that are tables of literals.
        self._known: dict[tuple[Any, ...], Node] = {}
        self.literal(0.0)
        self.literal(1.0)

    def owner(self, slot: int | np.int64) -> Node:
        return self.nodes[self._owner.item(slot)]

    def owners(self, slots: Slots) -> NDArray[np.int32]:
        return self._owner[slots]

    def distinct_owners(self, slots: Slots) -> list[Node]:
        if slots.size == 1:
            return [self.owner(slots.item())]
        if slots.size and (first := self.owner(slots.min())) is self.owner(slots.max()):
            return [first]
        return [self.nodes[index] for index in np.flatnonzero(np.bincount(self._owner[slots].ravel()))]

    def is_static(self, slots: Slots) -> bool:
        return bool(self._static[slots].all())

    def add(
        self, op: str, args: tuple[Slots, ...], detail: Any = None, width: int | None = None, rows: int = 1
    ) -> Slots:
        """The slots of a node, which is a scalar unless it has a width. Equal nodes are made once."""
        key = (op, repr(detail), width, rows, *((arg.shape, _digest(arg)) for arg in args))
        if key not in self._known:
            reads = tuple(dict.fromkeys(node for arg in args for node in self.distinct_owners(arg)))
            static = detail[1] if op == "source" else all(node.static for node in reads)
            self._known[key] = self._append(
                Node(op, args, detail, self.size, rows, width or 1, width is not None, static, reads)
            )
        return self._known[key].slots

    def _append(self, node: Node) -> Node:
        if len(self.nodes) >= MAX_NODES:
            fix = "Write like terms as one operation on an array, or choose engine=torch."
            raise Unsupported(f"it has more than {MAX_NODES:,} separate operations", fix=fix)
        if self.size + node.size > self.most_slots:
            fix = "Choose engine=torch, or use a coarser grid or a narrower network."
            raise Unsupported(f"one call of it computes more than {self.most_slots:,} numbers", fix=fix)
        self.size += node.size
        if self.size > len(self._owner):
            self._owner, self._static, self._literal = (
                np.pad(each, (0, self.size)) for each in (self._owner, self._static, self._literal)
            )
        mine = slice(node.start, self.size)
        self._owner[mine], self._static[mine] = len(self.nodes), node.static
        self._literal[mine] = node.op == "literal"
        self.nodes.append(node)
        return node

    def with_zeros(self, held: list[Node]) -> Graph:
        """A copy in which these nodes are zero. Every number keeps its slot."""
        graph, new = copy(self), dict[Node, Node]()
        graph._owner, graph._static, graph._literal = (
            self._owner.copy(),
            self._static.copy(),
            self._literal.copy(),
        )
        for node in self.nodes:
            new[node] = replace(node, reads=tuple(new[read] for read in node.reads))
            if node not in held:
                continue
            graph._static[node.slots] = True
            if node.array:
                zeros, reads = np.full_like(node.slots, ZERO), (new[self.owner(ZERO)],)
                new[node] = replace(node, op="gather", args=(zeros,), detail=None, static=True, reads=reads)
            else:
                new[node] = replace(node, op="literal", args=(), detail=0.0, static=True, reads=())
        graph.nodes, graph.constants = list(new.values()), list(self.constants)
        graph._known = {key: new[node] for key, node in self._known.items() if node not in held}
        graph._numbers = {new[node]: numbers for node, numbers in self._numbers.items()}
        return graph

    def literal(self, value: float) -> int:
        return int(self.add("literal", (), float(value))[0])

    def literals(self, values: NDArray[Any]) -> Slots:
        if values.size == 1:
            return np.full(values.shape, self.literal(values.item()))
        distinct, inverse = np.unique(values.astype(np.float64), return_inverse=True)
        if len(distinct) > FEW:
            return self._tabulated(values)
        return np.array([self.literal(value) for value in distinct], np.int64)[inverse].reshape(values.shape)

    def _tabulated(self, values: NDArray[Any]) -> Slots:
        numbers = values.astype(np.float64).flatten()
        if (key := ("table", numbers.tobytes())) not in self._known:
            slots = self.constant(torch.from_numpy(numbers))
            self._known[key] = node = self.owner(slots[0])
            self._numbers[node], self._literal[slots] = numbers, True
        return self._known[key].slots.reshape(values.shape)

    def is_literal(self, slots: Slots) -> bool:
        return bool(self._literal[slots.item()] if slots.size == 1 else self._literal[slots].all())

    def values(self, slots: Slots) -> NDArray[np.float64] | None:
        """The numbers in these slots, if all are literals."""
        if not self.is_literal(slots):
            return None
        values, owners = np.zeros(slots.shape), self.owners(slots)
        for node in self.distinct_owners(slots):
            mine = owners == self._owner[node.start]
            values[mine] = self._numbers[node][slots[mine] - node.start] if node.array else node.detail
        return values

    def source(self, name: str, size: int, static: bool, offset: int = 0) -> Slots:
        """Numbers that the caller provides, in the C array of that name."""
        return self.add("source", (), (name, static, offset), size) if size else np.zeros(0, np.int64)

    def constant(self, values: Tensor) -> Slots:
        offset = sum(each.shape[0] for each in self.constants)
        self.constants.append(values)
        return self.source("constants", values.shape[0], static=True, offset=offset)

    def is_run(self, slots: Slots) -> bool:
        first = self.owner(slots[0])
        return first.array and first is self.owner(slots[-1]) and bool((np.diff(slots) == 1).all())

    def strides(self, matrix: Slots) -> tuple[int, int] | None:
        """Those of a matrix that lies evenly in one array."""
        first = self.owner(matrix.min())
        return affine(matrix) if first.array and first is self.owner(matrix.max()) else None

    def is_block(self, matrix: Slots) -> bool:
        """Whether its rows are runs, evenly spaced."""
        return self.is_run(matrix[0]) and self.strides(matrix) is not None

    def run(self, slots: Slots, padded: bool = True) -> Slots:
        """The same vector or matrix, with each row a run; if padded, safe to read past their ends."""
        matrix = np.atleast_2d(slots)
        if self.is_block(matrix) and not (padded and self.owner(matrix[0, 0]).op == "source"):
            return slots
        rows, width = matrix.shape
        held = self._in_arrays(matrix if rows > 1 else matrix[0])
        return self.add("gather", (held,), width=width, rows=rows).reshape(slots.shape)

    def _in_arrays(self, slots: Slots) -> Slots:
        """A large gather runs by table, so the scalars that it reads are first put in an array."""
        if slots.ndim == 1 and len(slots) <= FEW:
            return slots
        if (values := self.values(slots)) is not None:
            return self._tabulated(values)
        scalars = [
            node.start for node in self.distinct_owners(slots) if not node.array and node.start != ZERO
        ]
        if not scalars or (slots.ndim == 1 and len(scalars) > len(slots) // 8):
            return slots
        held, loose = self.add("gather", (np.array(scalars),), width=len(scalars)), np.isin(slots, scalars)
        return np.where(loose, held[0] + np.searchsorted(scalars, slots), slots)


def _digest(slots: Slots) -> bytes:
    return slots.tobytes() if slots.size <= 1024 else hashlib.sha256(slots.ravel().data).digest()


def affine(index: Slots) -> tuple[int, int] | None:
    """The two strides of a matrix of positions, if it has them."""
    rows, columns = np.ogrid[: len(index), : index.shape[1]]
    down = int(index[1, 0] - index[0, 0]) if index.shape[0] > 1 else 0
    across = int(index[0, 1] - index[0, 0]) if index.shape[1] > 1 else 0
    return (down, across) if np.array_equal(index, index[0, 0] + down * rows + across * columns) else None
