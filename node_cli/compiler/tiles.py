"""A loop as C: a function that takes one part of its points through all of its nodes, a tile at a time."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from node_cli.compiler.graph import ZERO, Node, Slots
from node_cli.compiler.plan import Tiling
from node_cli.compiler.primitives import PRIMITIVES, on_vectors
from node_cli.compiler.schedule import Loop
from node_cli.compiler.writer import Writer, literal


def run_loop(writer: Writer, loop: Loop, tiling: Tiling, frame: str) -> Iterator[str]:
    """Defines the loop's function, and gives the statements that call it and add up its parts' sums."""
    name = f"{writer.unit.name}_loop{len(writer.unit.definitions)}"
    lines = "".join(f"    {line}\n" for line in _Tiles(writer, loop, tiling).body())
    signature = f"{writer.linkage} void {name}(const Frame *frame, int part, int rank)"
    writer.unit.definitions[name] = f"{signature} {{\n{lines}}}\n"
    call = f"share({name}, &frame, {tiling.parts})" if tiling.parts > 1 else f"{name}(&frame, 0, 0)"
    yield f"{{ const Frame frame = {{context, {frame}}}; {call}; }}"
    for node, offset in tiling.sums.offsets.items():
        parts = f"scratch + {writer.plan.scratch.size + offset}, {tiling.sums.size}, {tiling.parts}"
        yield f"sum_parts({writer.pointer(node.slots)}, {parts}, {node.size});"


class _Tiles:
    """In its C, the tile has the n points from p on."""

    def __init__(self, writer: Writer, loop: Loop, tiling: Tiling) -> None:
        self.writer, self.graph, self.loop, self.tiling = writer, writer.graph, loop, tiling
        self.local = tiling.local.offsets

    def body(self) -> Iterator[str]:
        tiling, points, first = self.tiling, self.loop.points, self.writer.plan.scratch.size
        yield "UNPACK_FRAME(frame);"
        if tiling.sums.size:
            yield f"real *const sums = scratch + {first} + part * {tiling.sums.size};"
        if tiling.local.size:
            start = first + tiling.parts * tiling.sums.size
            yield f"real *const local = scratch + {start} + rank * {tiling.local.size};"
        for node in (node for node in self.loop.nodes if node.op == "dots"):
            yield f"{self.writer.each.format(node.size)} ({self.sums(node)})[i] = 0;"
        yield f"EACH_TILE(p, {points}, {tiling.tile}, part, {tiling.parts}) {{"
        yield f"    const int n = TILE_LENGTH(p, {points}, {tiling.tile});"
        for group in self.groups():
            yield from (f"    {line}" for line in (*self.statements(group), *self.writer.barrier))
        yield "}"

    def groups(self) -> Iterator[list[Node]]:
        """Pointwise nodes that follow each other row by row share a pass, and keep values in registers."""
        for pointwise, nodes in groupby(self.loop.nodes, lambda node: node.op in PRIMITIVES):
            group: list[Node] = []
            for node in nodes:
                if group and not (pointwise and node.rows == group[0].rows and self.follows(node, group)):
                    yield group
                    group = []
                group.append(node)
            yield group

    def follows(self, node: Node, group: list[Node]) -> bool:
        owned = ((arg, self.graph.owner(arg.flat[0])) for arg in node.args)
        return all(owner not in group or np.array_equal(arg, owner.slots) for arg, owner in owned)

    def statements(self, group: list[Node]) -> Iterator[str]:
        node, points = group[0], self.loop.points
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
            yield from self.pointwise(group)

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
        """One call for each array that it reads. A private node has only this tile, from its own column 0."""
        slots, (out, stride) = np.atleast_2d(node.args[0]), self.rows(node.slots)
        for read in node.reads:
            mine, offsets = (slots >= read.start) & (slots < read.start + read.size), slots - read.start
            if read.start == ZERO:
                source, offsets = "NULL, 0", np.broadcast_to(np.arange(node.width), slots.shape)
            elif read in self.local:
                source = f"local + {self.local[read]}, p"
                offsets = offsets // read.stride * self.tiling.stride + offsets % read.stride
            else:
                source = f"{self.writer.pointer(np.array([read.start]))}, 0"
            table = self.writer.unit.tables.shifts(np.where(mine, offsets, -1), stride)
            yield f"take({out}, {source}, tables, {table}, p, n);"

    def pointwise(self, group: list[Node]) -> Iterator[str]:
        names, later = dict[Node, str](), self.loop.nodes[self.loop.nodes.index(group[-1]) + 1 :]
        numbers = dict[
            str, str
        ]()  # What is the same along a row is read before it, as a store might alias it.
        lines = []
        for node in group:
            args = []
            for arg in node.args:
                if (owner := self.graph.owner(arg.flat[0])) in names:
                    args.append(names[owner])
                elif arg.shape[-1] == 1:
                    args.append(numbers.setdefault(self.number(arg), f"c{len(numbers)}"))
                else:
                    args.append("load({} + r * {} + i)".format(*self.rows(arg)))
            names[node] = f"v{len(names)}"
            lines.append(f"const vec {names[node]} = {on_vectors(node.op, args)};")
        for node in group:
            if node not in self.local or any(node in each.reads for each in later):
                lines.append("store({} + r * {} + i, {});".format(*self.rows(node.slots), names[node]))
        yield f"for (int r = 0; r < {group[0].rows}; r++) {{"
        yield from (f"    const vec {name} = splat({value});" for value, name in numbers.items())
        yield "    EACH_VECTOR(i, n) {"
        yield from (f"        {line}" for line in lines)
        yield from ("    }", "}")

    def number(self, slots: Slots) -> str:
        if (node := self.graph.owner(slots.flat[0])).op == "literal":
            return literal(node.detail)
        return self.writer.nth(slots, f"r * {slots[1, 0] - slots[0, 0]}" if len(slots) > 1 else "0")


def _call(function: str, *arguments: object, n: int) -> str:
    return f"{function}({', '.join(map(str, arguments))}, n, {n});"
