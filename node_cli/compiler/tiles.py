"""A loop as C: a function that takes one part of its points through all of its nodes, a tile at a time."""

from collections.abc import Iterator

import numpy as np

from node_cli.compiler.graph import ZERO, Node, Slots
from node_cli.compiler.passes import Pass
from node_cli.compiler.plan import Tiling
from node_cli.compiler.tables import ELSEWHERE, LATER
from node_cli.compiler.writer import Writer, literal


def run_loop(writer: Writer, tiling: Tiling, frame: str) -> Iterator[str]:
    """Defines the loop's function, and gives the statements that call it and add up its parts' sums."""
    name, plan = f"{writer.unit.name}_loop{len(writer.unit.definitions)}", writer.plan
    lines = "".join(f"    {line}\n" for line in _Tiles(writer, tiling).body())
    signature = f"{writer.linkage} void {name}(const Frame *frame, int part, int rank)"
    writer.unit.definitions[name] = f"{signature} {{\n{lines}}}\n"
    call = f"share({name}, &frame, {tiling.parts})" if tiling.parts > 1 else f"{name}(&frame, 0, 0)"
    yield f"{{ const Frame frame = {{context, {frame}}}; {call}; }}"
    for node, offset in tiling.sums.offsets.items():
        parts = f"scratch + {plan.scratch.size + offset}, {plan.sums_each}, {tiling.parts}"
        yield f"sum_parts({writer.pointer(node.slots)}, {parts}, {node.size});"


class _Tiles:
    """In its C, the tile has the n points from p on."""

    def __init__(self, writer: Writer, tiling: Tiling) -> None:
        self.writer, self.graph, self.tiling, self.local = writer, writer.graph, tiling, tiling.local.offsets

    def body(self) -> Iterator[str]:
        tiling, plan = self.tiling, self.writer.plan
        yield "UNPACK_FRAME(frame);"
        if tiling.sums.size:
            yield f"real *const sums = scratch + {plan.scratch.size} + part * {plan.sums_each};"
        if tiling.local.size:
            yield f"real *const local = scratch + {plan.local_start} + rank * {plan.local_each};"
        for node in (node for node in tiling.nodes if node.op == "dots"):
            yield f"{self.writer.each.format(node.size)} ({self.sums(node)})[i] = 0;"
        yield f"EACH_TILE(p, {tiling.points}, {tiling.tile}, part, {tiling.parts}) {{"
        if any(node.op != "gather" for node in tiling.nodes):
            yield f"    const int n = TILE_LENGTH(p, {tiling.points}, {tiling.tile});"
        for each in tiling.passes:
            yield from (f"    {line}" for line in (*self.statements(each), *self.writer.barrier))
        yield "}"

    def statements(self, each: Pass) -> Iterator[str]:
        node, points = each.nodes[0], self.tiling.points
        if node.op == "gather":
            yield from self.gather(node)
        elif node.op == "product":
            x, matrix, *bias = node.args
            weights = [self.writer.pointer(matrix), *(self.graph.strides(matrix) or ())]
            start = self.writer.pointer(bias[0]) if bias else "NULL"
            yield _call(
                "product", *self.rows(node.slots), *self.rows(x), *weights, start, *matrix.shape, n=points
            )
        elif node.op == "dots":
            operands = [(*self.rows(arg), len(arg)) for arg in node.args]
            yield _call("add_dots", self.sums(node), *operands[0], *[*operands, ("NULL", 0, 0)][1], n=points)
        else:
            yield from self.pointwise(each)

    def sums(self, node: Node) -> str:
        offset = self.tiling.sums.offsets.get(node)
        return self.writer.pointer(node.slots) if offset is None else f"sums + {offset}"

    def rows(self, slots: Slots) -> tuple[str, int]:
        """Where the tile of the first row is, and how far apart the rows are."""
        matrix = np.atleast_2d(slots)
        node, down = (
            self.graph.owner(matrix[0, 0]),
            int(matrix[1, 0] - matrix[0, 0]) if len(matrix) > 1 else 0,
        )
        if node not in self.local:
            return f"{self.writer.pointer(matrix)} + p", down
        first = self.local[node] + (matrix[0, 0] - node.start) // node.stride * self.tiling.stride
        return f"local + {first}", down // node.stride * self.tiling.stride

    def gather(self, node: Node) -> Iterator[str]:
        """A call for each array that it reads, and the last for zeros. A private node has only this tile."""
        slots, (out, stride), tile = np.atleast_2d(node.args[0]), self.rows(node.slots), self.tiling.tile
        others = np.full(slots.shape, LATER)
        for read in sorted(node.reads, key=lambda read: -read.start):
            mine, offsets = (slots >= read.start) & (slots < read.start + read.size), slots - read.start
            if read.start == ZERO:
                source, offsets = "NULL, 0", np.broadcast_to(np.arange(node.width), slots.shape)
            elif read in self.local:
                source = f"local + {self.local[read]}, p"
                offsets = offsets // read.stride * self.tiling.stride + offsets % read.stride
            else:
                source = f"{self.writer.pointer(np.array([read.start]))}, 0"
            table = self.writer.unit.tables.shifts(np.where(mine, offsets, others), stride, tile)
            others[mine] = ELSEWHERE
            yield f"take({out}, {source}, tables, {table}, p / {tile});"

    def pointwise(self, each: Pass) -> Iterator[str]:
        numbers = dict[str, str]()  # What is the same along a row is read before it: a store might alias it.

        def operand(arg: Slots) -> str:
            if arg.shape[-1] == 1:
                return numbers.setdefault(self.number(arg), f"c{len(numbers)}")
            return f"load({self.in_row(arg)})"

        def store(out: Slots, value: str) -> str:
            return f"store({self.in_row(out)}, {value});"

        lines = list(self.writer.on_vectors(each, operand, store))
        yield f"for (int r = 0; r < {rows}; r++) {{" if (rows := each.nodes[0].rows) > 1 else "{"
        yield from (f"    const vec {name} = splat({value});" for value, name in numbers.items())
        yield "    EACH_VECTOR(i, n) {"
        yield from (f"        {line}" for line in lines)
        yield from ("    }", "}")

    def in_row(self, slots: Slots) -> str:
        first, stride = self.rows(slots)
        return f"{first} + r * {stride} + i" if stride else f"{first} + i"

    def number(self, slots: Slots) -> str:
        if (node := self.graph.owner(slots.flat[0])).op == "literal":
            return literal(node.detail)
        return self.writer.nth(slots, f"r * {slots[1, 0] - slots[0, 0]}" if len(slots) > 1 else "0")


def _call(function: str, *arguments: object, n: int) -> str:
    return f"{function}({', '.join(map(str, arguments))}, n, {n});"
