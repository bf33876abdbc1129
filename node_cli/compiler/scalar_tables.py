"""Thousands of scalars, as in a reaction network, run by table: a call for each operation at each depth."""

from collections import defaultdict
from collections.abc import Iterator

from node_cli.compiler.graph import Node
from node_cli.compiler.passes import Pass
from node_cli.compiler.primitives import PRIMITIVES
from node_cli.compiler.writer import Writer, literal

_FEWEST = 3  # For a call.


def compute_by_table(writer: Writer, nodes: list[Node]) -> Iterator[str]:
    """Every scalar among the nodes must have a place in memory."""
    literals = {read: None for node in nodes if not node.array for read in node.reads if read.op == "literal"}
    name = f"{writer.unit.name}_literals{len(writer.unit.definitions)}"
    places = {node.start: (name, position) for position, node in enumerate(literals)}
    for level in _levels(nodes):
        batches = defaultdict(list)
        for node in level:
            if node.array or node.op not in PRIMITIVES:
                yield from writer.compute([Pass.of(node)]) if node.array else writer.stored_scalar(node)
                continue
            slots = [node.start, *(arg.item() for arg in node.args)]
            arrays, offsets = zip(*(places.get(slot) or writer.address(slot) for slot in slots), strict=True)
            batches[node.op, arrays].append((node, offsets))
        for (op, arrays), batch in batches.items():
            if len(batch) < _FEWEST:
                yield from (line for node, _ in batch for line in writer.stored_scalar(node))
                continue
            if name in arrays and name not in writer.unit.definitions:
                values = ", ".join(literal(node.detail) for node in literals)
                writer.unit.definitions[name] = f"static const real {name}[] = {{{values}}};\n"
            table = writer.unit.tables.add([offsets for _, offsets in batch])
            function = _function(writer, op, len(arrays) - 1)
            yield f"{function}({', '.join(arrays)}, tables + {table}, {len(batch)});"


def _levels(nodes: list[Node]) -> list[list[Node]]:
    """Those of one level do not depend on each other."""
    depths, levels = dict[Node, int](), defaultdict(list)
    for node in nodes:
        depths[node] = 1 + max((depths.get(read, 0) for read in node.reads), default=0)
        levels[depths[node]].append(node)
    return [levels[depth] for depth in sorted(levels)]


def _function(writer: Writer, op: str, arity: int) -> str:
    name, operands = f"{writer.unit.name}_each_{op}", range(1, arity + 1)
    parameters = "".join(f"const real *x{i}, " for i in operands)
    value = PRIMITIVES[op].scalar.format(*(f"x{i}[at[{i}]]" for i in operands))
    writer.unit.definitions[name] = (
        f"OUT_OF_LINE void {name}(real *out, {parameters}const int *at, int n) {{\n"
        f"    for (; n--; at += {arity + 1}) out[at[0]] = {value};\n}}\n"
    )
    return name
