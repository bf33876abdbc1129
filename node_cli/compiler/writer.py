"""The statements of one C function. Identifiers are numbered here, and never come from a user's text."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from node_cli.compiler.graph import FEW, ZERO, Node, Slots
from node_cli.compiler.passes import Pass, has_vector_form
from node_cli.compiler.plan import Plan
from node_cli.compiler.primitives import PRIMITIVES, on_vectors
from node_cli.compiler.tables import Tables

_SHORTEST_LOOP = 4


@dataclass
class Unit:
    """What a kernel's functions share."""

    name: str
    tables: Tables = field(default_factory=Tables)
    definitions: dict[str, str] = field(default_factory=dict)  # C that comes before them, by its name.


def literal(value: float) -> str:
    if math.isnan(value):
        return "(real)NAN"
    return f"((real){value!r})" if math.isfinite(value) else f"((real){'-' * (value < 0)}INFINITY)"


class Writer:
    number, linkage = "real", "static"
    # For threads that share the arrays: waiting for each other, a statement by one, and a loop among all.
    barrier: tuple[str, ...] = ()
    alone, each = "", "for (int i = 0; i < {}; i++)"
    uses_tables = True

    def __init__(self, plan: Plan, unit: Unit, inputs_saved: bool = False) -> None:
        self.plan, self.graph, self.unit, self.inputs_saved = plan, plan.graph, unit, inputs_saved
        self.regions = {"prepared": plan.prepared, "saved": plan.saved, "scratch": plan.scratch}
        self.variables: dict[Node, str] = {}

    def place(self, node: Node) -> tuple[str, int] | None:
        """The C array that holds a node, if any does, and its offset there."""
        if node.op == "source" and not (self.inputs_saved and node in self.plan.saved_inputs):
            return node.detail[0], node.detail[2]
        return next(((name, r.offsets[node]) for name, r in self.regions.items() if node in r.offsets), None)

    def address(self, slot: int) -> tuple[str, int]:
        node = self.graph.owner(slot)
        place = self.place(node)
        assert place is not None, node
        return place[0], place[1] + int(slot) - node.start

    def pointer(self, slots: Slots) -> str:
        return "{} + {}".format(*self.address(int(slots.flat[0])))

    def element(self, slot: int) -> str:
        node = self.graph.owner(slot)
        if node.op == "literal":
            return literal(node.detail)
        return self.variables.get(node) or "{}[{}]".format(*self.address(slot))

    def nth(self, slots: Slots, index: str) -> str:
        return f"({self.pointer(slots)})[{index}]"

    def compute(self, passes: Iterable[Pass]) -> Iterator[str]:
        for each in passes:
            if (node := each.nodes[0]).array:
                yield from self.pointwise(each) if node.op in PRIMITIVES else self.array(node)
                yield from self.barrier
            elif node.static:
                yield from self.stored_scalar(node)
            else:
                self.variables[node] = f"s{len(self.variables)}"
                yield f"const {self.number} {self.variables[node]} = {self.scalar(node)};"

    def store(self, nodes: Iterable[Node]) -> Iterator[str]:
        """Puts those that are in variables where the plan keeps them."""
        for node in nodes:
            if node in self.variables:
                yield "{}{}[{}] = {};".format(self.alone, *self.address(node.start), self.variables[node])
        yield from self.barrier

    def save(self, node: Node, length: int) -> str:
        return f"memcpy(saved + {self.plan.saved.offsets[node]}, {node.detail[0]}, {length} * sizeof *saved);"

    def stored_scalar(self, node: Node) -> Iterator[str]:
        yield f"{self.element(node.start)} = {self.scalar(node)};"

    def scalar(self, node: Node) -> str:
        if node.op == "total":
            return f"total({self.pointer(node.args[0])}, {len(node.args[0])})"
        return PRIMITIVES[node.op].scalar.format(*(self.element(arg[0]) for arg in node.args))

    def array(self, node: Node) -> Iterator[str]:
        array, offset = self.address(node.start)
        out, args = f"{array} + {offset}", node.args
        if node.op == "gather":
            yield from self.copy(array, "=", offset + np.arange(node.size), args[0])
        elif node.op == "pack":
            yield f"pack({out}, {self.pointer(args[0])}, {', '.join(map(str, node.detail))});"
        elif node.op == "matvec":
            matrix, vector, bias = [*map(self.pointer, args), "NULL"][:3]
            yield f"matvec({out}, {matrix}, {vector}, {bias}, {len(args[1])}, {node.size});"
        elif node.op == "outer":
            yield f"outer({out}, {', '.join(f'{self.pointer(arg)}, {len(arg)}' for arg in args)});"
        elif node.op == "spread":
            operands = f"{', '.join(map(self.pointer, args))}, {len(args[0])}"
            yield f"{self.alone}spread({out}, {node.size}, {operands});"
        else:
            operands = f"{self.pointer(args[1])}, {len(args[1])}, {self.nth(args[0], 'i')}"
            value = (
                f"lookup({operands})" if node.op == "lookup" else f"count_below({operands}, {node.detail:d})"
            )
            yield f"{self.each.format(node.size)} ({out})[i] = {value};"

    def pointwise(self, each: Pass) -> Iterator[str]:
        if not has_vector_form(node := each.nodes[0]):
            args = (self.element(arg[0]) if len(arg) == 1 else self.nth(arg, "i") for arg in node.args)
            value = PRIMITIVES[node.op].scalar.format(*args)
            yield f"{self.each.format(node.size)} {self.nth(node.slots, 'i')} = {value};"
            return

        def operand(arg: Slots) -> str:
            return f"splat({self.element(arg[0])})" if len(arg) == 1 else f"load({self.pointer(arg)} + i)"

        lines = self.on_vectors(each, operand, lambda out, value: f"store({self.pointer(out)} + i, {value});")
        yield f"EACH_VECTOR(i, {node.size}) {{ {' '.join(lines)} }}"

    def on_vectors(
        self, each: Pass, operand: Callable[[Slots], str], store: Callable[[Slots, str], str]
    ) -> Iterator[str]:
        """A pass's statements for one vector."""
        names = {node: f"v{i}" for i, node in enumerate(each.nodes)}
        for node in each.nodes:
            args = [names.get(self.graph.owner(arg.flat[0])) or operand(arg) for arg in node.args]
            yield f"const vec {names[node]} = {on_vectors(node.op, args)};"
        yield from (store(node.slots, names[node]) for node in each.stored)

    def copy(self, array: str, assign: str, positions: Slots, slots: Slots) -> Iterator[str]:
        """A statement for each stretch, or a table if there would be many."""
        left = np.ones(len(slots), bool)
        if self.uses_tables and np.count_nonzero(np.diff(slots) != 1) > FEW:
            if assign == "=" and np.count_nonzero(slots == ZERO) > FEW:  # Its targets are then consecutive.
                yield f"{self.each.format(len(slots))} ({array} + {positions[0]})[i] = 0;"
                left = slots != ZERO
            for source, (mine, offsets) in self.by_array(slots).items():
                start, count = self.unit.tables.stretches(positions[mine], offsets)
                yield f"{_verb(assign)}_stretches({array}, {source}, tables + {start}, {count});"
                left[mine] = False
        yield from self.copy_stretches(array, assign, positions[left], slots[left])

    def by_array(self, slots: Slots) -> dict[str, tuple[Slots, Slots]]:
        """Which of the slots each C array holds, and at what offsets."""
        shifts, held = np.zeros(len(self.graph.nodes), np.int64), defaultdict(list)
        for node in self.graph.distinct_owners(slots):
            if node not in self.variables and (place := self.place(node)):
                held[place[0]].append(index := self.graph.owners(np.array(node.start)))
                shifts[index] = place[1] - node.start
        owners = self.graph.owners(slots)
        found = {name: np.flatnonzero(np.isin(owners, indices)) for name, indices in held.items()}
        return {name: (mine, slots[mine] + shifts[owners[mine]]) for name, mine in found.items()}

    def copy_stretches(self, array: str, assign: str, positions: Slots, slots: Slots) -> Iterator[str]:
        for first, count, step in self.stretches(positions, slots):
            if count == 1:
                yield f"{self.alone}{array}[{positions[first]}] {assign} {self.element(slots[first])};"
                continue
            target, source = f"{array} + {positions[first]}", slots[first : first + 1]
            if step == 1:
                yield self.run(target, assign, source, count)
            else:
                value = self.nth(source, f"i * {step}") if step else self.element(source[0])
                yield f"{self.each.format(count)} ({target})[i] {assign} {value};"

    def run(self, target: str, assign: str, source: Slots, count: int) -> str:
        return f"{_verb(assign)}_run({target}, {self.pointer(source)}, {count});"

    def stretches(self, positions: Slots, slots: Slots) -> Iterator[tuple[int, int, int]]:
        """Split a copy into consecutive targets whose sources lie evenly in one node: first, count, step."""
        steps = np.diff(slots)
        joined = (np.diff(positions) == 1) & (np.diff(self.graph.owners(slots)) == 0)
        changes = np.flatnonzero(np.append(~joined[1:] | (steps[1:] != steps[:-1]), True)) + 1
        first = 0
        while first < len(slots):
            continues = first < len(steps) and joined[first]
            last = int(changes[np.searchsorted(changes, first, "right")]) if continues else first
            count = last - first + 1 if last - first + 1 >= _SHORTEST_LOOP else 1
            yield first, count, int(steps[first]) if count > 1 else 0
            first += count


def _verb(assign: str) -> str:
    return "copy" if assign == "=" else "add"
