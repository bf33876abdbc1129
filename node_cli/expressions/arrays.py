"""Indexing and the functions of whole arrays, with their shapes checked, as a few array operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from node_cli.diagnostic import DiagnosticError, bad_config
from node_cli.expressions.operations import Form
from node_cli.expressions.shapes import Shape, Table, check_shape, described

if TYPE_CHECKING:
    from node_cli.expressions.builder import Builder

EDGES = ("periodic", "reflect", "symmetric")
# Each function's arguments, for messages, and how many it may have.
FUNCTIONS: dict[str, tuple[str, Sequence[int]]] = {
    "sum": ("sum(u) or sum(u, axis)", (1, 2)),
    "mean": ("mean(u) or mean(u, axis)", (1, 2)),
    "min": ("min(u)", (1,)),
    "max": ("max(u)", (1,)),
    "transpose": ("transpose(A)", (1,)),
    "bincount": ("bincount(positions, values, length)", (3,)),
    "roll": ("roll(u, shift) or roll(u, shift, axis)", (2, 3)),
    "matmul": ("matmul(A, u)", (2,)),
    "conv": ("conv(u, w, periodic), with one edge or one for each end", (3, 4, 6)),
    "laplacian": ("laplacian(u, periodic), with one edge or one for each end", (2, 3, 5)),
    "concat": ("concat(a, b, ...)", range(2, 2**31)),
    "interp": ("interp(x, xs, ys)", (3,)),
    "arange": ("arange(count)", (1,)),
    "linspace": ("linspace(first, last, count)", (3,)),
}
FIRST_EDGE = {"conv": 2, "laplacian": 1}  # From this argument on, each is an edge.
_SPARSE = 0.25  # A constant matrix with no more than this share of nonzeros is applied entry by entry.

Edge = str | int  # A word of EDGES, or the slot of a fixed value.
Index = int | slice | None | NDArray[Any]


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[len(shape) + axis + 1 :])


@dataclass(frozen=True)
class Arrays:
    """Arguments and results are the builder's slots. An axis is negative, unless a user wrote it."""

    builder: Builder

    def shape(self, slot: int) -> Shape:
        return self.builder.instructions[slot].shape

    def error(self, message: str, fix: str) -> DiagnosticError:
        return bad_config(self.builder.keys[-1], message, fix)

    def emit(self, op: str, slots: Sequence[int], shape: Shape, *options: Any) -> int:
        check_shape(shape, self.builder.keys[-1])
        return self.builder.transform(op, slots, Form(options, tuple(map(self.shape, slots)), shape))

    def whole(self, slot: int, what: str) -> int:
        value = self.builder.constant(slot)
        if value is None or not value.is_integer():
            found = "is not a single constant" if value is None else f"is {value:g}"
            raise self.error(f"{what} {found}.", "Give a whole number, or an expression of constants.")
        return int(value)

    def rank(self, slot: int, function: str) -> int:
        if not self.shape(slot):
            message = f"{function}() needs an array, and is given a single number."
            raise self.error(message, "Give the state or parameter a `shape`, or write a list: [a, b].")
        return len(self.shape(slot))

    def axis(self, x: int, axis: int, function: str) -> int:
        rank, number = self.rank(x, function), self.whole(axis, f"The axis of {function}()")
        if not -rank <= number < rank:
            message = f"An array of {described(self.shape(x))} has no axis {number}."
            raise self.error(message, f"Count the axes from 0 to {rank - 1}.")
        return number % rank - rank

    def reshape(self, x: int, shape: Shape) -> int:
        return x if self.shape(x) == shape else self.emit("reshape", [x], shape, len(self.shape(x)), shape)

    def broadcast(self, x: int, shape: Shape) -> int:
        return x if self.shape(x) == shape else self.emit("broadcast", [x], shape, len(self.shape(x)), shape)

    def part(self, x: int, axis: int, part: slice) -> int:
        shape = self.shape(x)
        kept = range(shape[axis])[part]
        if not kept:
            raise self.error(f"A slice of an array of {described(shape)} is empty.", "Correct its ends.")
        low, high, new = min(kept[0], kept[-1]), max(kept[0], kept[-1]), _resized(shape, axis, len(kept))
        x = x if new == shape else self.emit("narrow", [x], new, axis, low, high + 1, abs(kept.step))
        return self.emit("flip", [x], new, axis) if kept[0] > kept[-1] else x

    def gather(self, x: int, positions: NDArray[Any], axis: int) -> int:
        shape = _resized(self.shape(x), axis, len(positions))
        return self.emit("gather", [x], shape, Table.of(positions, np.int64), axis)

    def scatter(self, x: int, positions: NDArray[Any], axis: int, length: int) -> int:
        shape = _resized(self.shape(x), axis, length)
        return self.emit("scatter", [x], shape, Table.of(positions, np.int64), axis, length)

    def join(self, parts: Sequence[int], axis: int) -> int:
        first = self.shape(parts[0])
        shape = _resized(first, axis, sum(self.shape(part)[axis] for part in parts))
        return parts[0] if len(parts) == 1 else self.emit("concat", parts, shape, len(first), axis)

    def listed(self, items: Sequence[int]) -> int:
        first = self.shape(items[0])
        for shape in set(map(self.shape, items)) - {first}:
            message = f"The items of a list differ: {described(first)} and {described(shape)}."
            raise self.error(message, "Make them alike, or join arrays with concat(a, b).")
        if None not in (constants := [self.builder.constant(item) for item in items]):
            return self.builder.table(np.array(constants))
        return self.join([self.reshape(item, (1, *first)) for item in items], -1 - len(first))

    def index_of(self, slot: int) -> Index:
        step = self.builder.instructions[slot]
        if not step.shape:
            return self.whole(slot, "An index")
        if step.op != "table" or not _are_whole(step.detail.values):
            message = "An array of indices must be constant, and hold whole numbers."
            raise self.error(message, "To choose by a value, use where() or interp().")
        values: NDArray[Any] = step.detail.values
        return values != 0 if step.detail.truth else values.clip(-(2**62), 2**62).astype(np.int64)

    def indexed(self, x: int, index: tuple[Index, ...]) -> int:
        shape = self.shape(x)
        try:
            positions = np.arange(math.prod(shape)).reshape(shape)[index]
        except (IndexError, ValueError, OverflowError) as error:
            message = f"This index does not fit an array of {described(shape)}: {error}."
            raise self.error(message, "Count from 0, or back from -1.") from None
        if any(isinstance(item, np.ndarray) for item in index):
            x = self.gather(self.reshape(x, (math.prod(shape),)), positions.ravel(), -1)
        else:
            for axis, item in enumerate((item for item in index if item is not None), -len(shape)):
                x = self.part(x, axis, item if isinstance(item, slice) else slice(item, item + 1 or None))
        return self.reshape(x, positions.shape)

    def sum(self, x: int, axis: int | None = None, function: str = "sum") -> int:
        every = range(-self.rank(x, function), 0)
        axes = tuple(every) if axis is None else (self.axis(x, axis, function),)
        return self.emit("total", [x], tuple(self.shape(x)[i] for i in every if i not in axes), axes)

    def mean(self, x: int, axis: int | None = None) -> int:
        total = self.sum(x, axis, "mean")
        count = math.prod(self.shape(x)) / math.prod(self.shape(total))
        return self.builder.apply("/", total, self.builder.emit("constant", detail=count))

    def min(self, x: int) -> int:
        return self.extreme(x, "min")

    def max(self, x: int) -> int:
        return self.extreme(x, "max")

    def extreme(self, x: int, op: str) -> int:
        """Over all elements, by halves that may overlap."""
        self.rank(x, op)
        x = self.reshape(x, (math.prod(self.shape(x)),))
        while (length := self.shape(x)[0]) > 1:
            halves = slice((length + 1) // 2), slice(length // 2, None)
            x = self.builder.apply(op, *(self.part(x, -1, half) for half in halves))
        return self.reshape(x, ())

    def transpose(self, x: int) -> int:
        if self.rank(x, "transpose") != 2:
            message = f"transpose() needs two axes, and is given {described(self.shape(x))}."
            raise self.error(message, "For a column, write u[:, None].")
        return self.emit("transpose", [x], self.shape(x)[::-1])

    def bincount(self, positions: int, x: int, length: int) -> int:
        """Adds each value to its position, as along the edges of a graph."""
        (count,) = check_shape((self.whole(length, "The length of bincount()"),), self.builder.keys[-1])
        index = self.builder.values(positions)
        if index is None or index.ndim != 1 or not np.isin(index, np.arange(count)).all():
            message = f"The positions of bincount() must be a constant list of whole numbers below {count}."
            raise self.error(message, "Count them from 0.")
        if self.shape(x) not in ((), index.shape):
            message = f"bincount() has {len(index)} positions, and values of {described(self.shape(x))}."
            raise self.error(message, "Give one value for each position.")
        return self.scatter(self.broadcast(x, index.shape), index, -1, count)

    def roll(self, x: int, shift: int, axis: int | None = None) -> int:
        if axis is None and self.rank(x, "roll") > 1:
            message = f"roll() of an array of {described(self.shape(x))} needs an axis."
            raise self.error(message, "Write roll(u, shift, 0) or roll(u, shift, 1).")
        along, shape = -1 if axis is None else self.axis(x, axis, "roll"), self.shape(x)
        return self.emit("roll", [x], shape, self.whole(shift, "The shift of roll()") % shape[along], along)

    def concat(self, *parts: int) -> int:
        """Along the first axis. A single number counts as an array of one."""
        slots = [self.reshape(part, self.shape(part) or (1,)) for part in parts]
        first = self.shape(slots[0])
        for shape in (shape for shape in map(self.shape, slots) if shape[1:] != first[1:]):
            message = f"concat() cannot join {described(first)} and {described(shape)}."
            raise self.error(message, "They may differ only in the length of the first axis.")
        return self.join(slots, -len(first))

    def arange(self, count: int) -> int:
        (length,) = check_shape((self.whole(count, "The count of arange()"),), self.builder.keys[-1])
        return self.builder.table(np.arange(length))

    def linspace(self, first: int, last: int, count: int) -> int:
        (length,) = check_shape((self.whole(count, "The count of linspace()"),), self.builder.keys[-1])
        if self.shape(first) or self.shape(last):
            raise self.error("The ends of linspace() are arrays.", "Give two single numbers.")
        builder, ends = self.builder, [self.builder.constant(first), self.builder.constant(last)]
        if ends[0] is not None and ends[1] is not None:
            return builder.table(np.linspace(ends[0], ends[1], length))
        shares = builder.table(np.linspace(0, 1, length))
        return builder.apply("+", first, builder.apply("*", builder.apply("-", last, first), shares))

    def interp(self, x: int, xs: int, ys: int) -> int:
        knots = self.builder.values(xs)
        if knots is None or knots.ndim != 1 or len(knots) < 2 or not _rising(knots):
            message = "The second argument of interp() must be a constant list of two or more rising numbers."
            raise self.error(message, "Write interp(x, [0, 1, 2], ys).")
        if self.shape(ys) != knots.shape:
            message = f"interp() has xs of {described(knots.shape)}, but its ys: {described(self.shape(ys))}."
            raise self.error(message, "Give one value for each point.")
        return self.emit("interp", [x, ys], self.shape(x), Table.of(knots), len(self.shape(x)))

    def matmul(self, a: int, b: int) -> int:
        left, right, ranks = self.shape(a), self.shape(b), (self.rank(a, "matmul"), self.rank(b, "matmul"))
        if left[-1] != right[0]:
            message = f"matmul() cannot multiply {described(left)} by {described(right)}."
            raise self.error(
                message, "The last axis of the first must be as long as the first of the second."
            )
        if ranks == (1, 1):
            return self.sum(self.builder.apply("*", a, b))
        if (matrix := self.sparse(a)) is not None:
            return self.sparse_product(matrix, b, -ranks[1])
        if (matrix := self.sparse(b)) is not None:
            return self.sparse_product(matrix.T, a, -1)
        return self.emit("matmul", [a, b], (*left[:-1], *right[1:]), *ranks)

    def sparse(self, slot: int) -> NDArray[Any] | None:
        values = self.builder.values(slot)
        if values is None or values.ndim != 2 or not 0 < np.count_nonzero(values) <= _SPARSE * values.size:
            return None
        return values

    def sparse_product(self, matrix: NDArray[Any], x: int, axis: int) -> int:
        """Its zeros are left out, so that they are zeros in the Jacobian's pattern too."""
        rows, columns = np.nonzero(matrix)
        entries = self.builder.table(matrix[rows, columns].reshape(-1, *[1] * (-1 - axis)))
        terms = self.builder.apply("*", self.gather(x, columns, axis), entries)
        return self.scatter(terms, rows, axis, len(matrix))

    def conv(self, x: int, kernel: int, *edges: Edge) -> int:
        shape, sizes = self.shape(x), self.shape(kernel)
        if len(sizes) != self.rank(x, "conv") or not all(size % 2 for size in sizes):
            message = f"conv() cannot slide {described(sizes)} over {described(shape)}."
            raise self.error(message, "The stencil needs as many axes as the array, each of odd length.")
        for axis, ends in self.ends(x, edges, "conv"):
            x = self.padded(x, axis, sizes[axis] // 2, ends)
        return self.emit("correlate", [x, kernel], shape, len(shape))

    def laplacian(self, x: int, *edges: Edge) -> int:
        builder = self.builder
        result = builder.apply("*", x, builder.emit("constant", detail=-2.0 * self.rank(x, "laplacian")))
        for axis, ends in self.ends(x, edges, "laplacian"):
            padded = self.padded(x, axis, 1, ends)
            neighbours = self.part(padded, axis, slice(-2)), self.part(padded, axis, slice(2, None))
            result = builder.apply("+", result, builder.apply("+", *neighbours))
        return result

    def ends(self, x: int, edges: Sequence[Edge], function: str) -> list[tuple[int, Sequence[Edge]]]:
        """Each axis, with the edges at its low end and its high end."""
        rank = len(self.shape(x))
        if len(edges) not in (1, 2 * rank):
            message = f"{function}() is given {len(edges)} edges for an array of {described(self.shape(x))}."
            raise self.error(message, f"Give one, or {2 * rank}: the low and the high end of each axis.")
        pairs = [[*edges] * 2 if len(edges) == 1 else edges[2 * i : 2 * i + 2] for i in range(rank)]
        for axis, pair in enumerate(pairs):
            # A stencil with corners would need the values along an edge beyond its ends.
            along = (self.shape(x)[1 - axis],) if rank == 2 and function == "laplacian" else ()
            for shape in {self.shape(edge) for edge in pair if not isinstance(edge, str)} - {(), along}:
                message = f"An edge of {function}() on axis {axis} has {described(shape)}."
                fix = "Give a single number" + "".join(f", or {length} numbers" for length in along)
                raise self.error(message, f"{fix}, or one of: {', '.join(EDGES)}.")
        if any(pair.count("periodic") == 1 for pair in pairs):
            raise self.error("Only one end of an axis is periodic.", "Make both ends periodic, or neither.")
        return list(enumerate(pairs, -rank))

    def padded(self, x: int, axis: int, width: int, ends: Sequence[Edge]) -> int:
        if not width:
            return x
        low, high = (
            self.beyond(x, axis, width, edge, at_low)
            for edge, at_low in zip(ends, (True, False), strict=True)
        )
        return self.join([low, x, high], axis)

    def beyond(self, x: int, axis: int, width: int, edge: Edge, low: bool) -> int:
        """The points past one end, as numpy.pad makes them."""
        shape = self.shape(x)
        if not isinstance(edge, str):
            beyond = _resized(shape, axis, width)
            return self.reshape(edge, beyond) if self.shape(edge) else self.broadcast(edge, beyond)
        length, skipped = shape[axis], int(edge == "reflect")
        if width + skipped > length:
            message = f"An array of {described(shape)} is too short for this stencil with `{edge}` edges."
            raise self.error(message, "Use a longer array, or a shorter stencil.")
        first = skipped if low != (edge == "periodic") else length - width - skipped
        inside = self.part(x, axis, slice(first, first + width))
        return inside if edge == "periodic" else self.part(inside, axis, slice(None, None, -1))


def _rising(values: NDArray[Any]) -> bool:
    return bool(np.isfinite(values).all() and (np.diff(values) > 0).all())


def _are_whole(values: NDArray[Any]) -> bool:
    return bool(np.isfinite(values).all() and (values % 1 == 0).all())
