"""A plan as C. Identifiers are numbered here, and never come from a user's text."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from node_cli.compiler.graph import ZERO, Node, Slots
from node_cli.compiler.plan import PAD, QUEUE, Addition, OuterAddition, Plan, padded
from node_cli.compiler.primitives import PRIMITIVES

_SHORTEST_LOOP = 4


def render(plan: Plan, name: str) -> str:
    """Defines `const Kernel <name>`, for a file that has included kernel.h and the vector headers."""
    functions, queue = functions_of(plan, name, Writer)
    return f"{functions}\n{kernel_table(name, plan, plan.saved.size, plan.scratch.size + PAD, queue)}"


def functions_of(plan: Plan, name: str, writer: type["Writer"]) -> tuple[str, int]:
    """The four functions of a Kernel, and the length of its queue."""
    outers = [addition for addition in plan.additions if isinstance(addition, OuterAddition)]
    starts = np.cumsum([0, *(QUEUE * (padded(len(o.left)) + padded(len(o.right))) for o in outers)]).tolist()
    queued = list(zip(outers, starts, strict=False))
    parts = {
        "prepare": ("", writer(plan).compute(plan.prepare)),
        "forward": ("const real *const *in, real *out, real *saved", forward_body(plan, writer(plan))),
        "flush": ("real *gradient", _flush(writer(plan), queued)),
        "vjp": (
            "const real *saved, const real *cotangent, real *const *grad_in, real *gradient",
            _vjp(writer(plan, inputs_saved=True), queued, name),
        ),
    }
    functions = (
        c_function(f"{name}_{part}", parameters, [*writer.barrier, *body], linkage=writer.linkage)
        for part, (parameters, body) in parts.items()
    )
    return "\n".join(functions), starts[-1]


def kernel_table(name: str, plan: Plan, *sizes: int | str) -> str:
    functions = (f"{name}_{part}" for part in ("prepare", "forward", "vjp", "flush"))
    return (
        f"const Kernel {name} = {{{', '.join(map(str, (plan.prepared.size + PAD, *sizes, *functions)))}}};\n"
    )


def c_function(
    name: str, parameters: str, body: Iterable[str], unpack: str = "UNPACK(context);", linkage: str = "static"
) -> str:
    names = [parameter.rpartition("*")[2] for parameter in parameters.split(", ") if parameter]
    lines = [unpack, *(f"(void){name};" for name in names), *body]
    signature = ", ".join(filter(None, ["Context *context", parameters]))
    return f"{linkage} void {name}({signature}) {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def forward_body(plan: Plan, writer: "Writer") -> Iterator[str]:
    for node, length in plan.saved_inputs.items():
        yield writer.save(node, length)
    yield from writer.compute(plan.forward)
    for node, offset in plan.saved.offsets.items():
        if not node.array:
            yield f"{writer.alone}saved[{offset}] = {writer.variables[node]};"
    yield from writer.barrier
    yield from writer.copy("out", "=", np.arange(len(plan.output)), plan.output)


def _vjp(writer: "Writer", queued: list[tuple[OuterAddition, int]], name: str) -> Iterator[str]:
    plan = writer.plan
    yield from writer.compute(plan.vjp)
    for position, slots in enumerate(plan.grad_inputs):
        used = np.flatnonzero(slots != ZERO)
        yield from writer.copy(f"grad_in[{position}]", "+=", used, slots[used])
    yield "if (!gradient) return;"
    for addition in plan.additions:
        if isinstance(addition, Addition):
            yield from writer.copy("gradient", "+=", addition.positions, addition.slots)
            yield from writer.barrier
    for outer, start in queued:
        left, right = (f"{writer.pointer(slots)}, {len(slots)}" for slots in (outer.left, outer.right))
        yield f"enqueue(context->queue + {start}, context->queued, {left}, {right});"
    if queued:
        yield f"if (++context->queued == {QUEUE}) {name}_flush(context, gradient);"


def _flush(writer: "Writer", queued: list[tuple[OuterAddition, int]]) -> Iterator[str]:
    for outer, start in queued:
        target = f"gradient + {outer.base}, {outer.down}, {outer.across}"
        shape = f"{len(outer.left)}, {len(outer.right)}"
        yield f"add_outers({target}, context->queue + {start}, context->queued, {shape});"
        yield from writer.barrier
    yield "context->queued = 0;"


def _literal(value: float) -> str:
    if math.isnan(value):
        return "(real)NAN"
    return f"((real){value!r})" if math.isfinite(value) else f"((real){'-' * (value < 0)}INFINITY)"


class Writer:
    """The statements of one C function."""

    number, linkage = "real", "static"
    # For threads that share the arrays: waiting for each other, a statement by one, and a loop among all.
    barrier: tuple[str, ...] = ()
    alone, each = "", "for (int i = 0; i < {}; i++)"

    def __init__(self, plan: Plan, inputs_saved: bool = False) -> None:
        self.plan, self.graph, self.inputs_saved = plan, plan.graph, inputs_saved
        self.variables: dict[Node, str] = {}

    def address(self, slot: int) -> tuple[str, int]:
        node = self.graph.owner(slot)
        element = int(slot) - node.start
        if node.op == "source" and not (self.inputs_saved and node in self.plan.saved_inputs):
            return node.detail[0], node.detail[2] + element
        regions = {"prepared": self.plan.prepared, "saved": self.plan.saved, "scratch": self.plan.scratch}
        return next((name, r.offsets[node] + element) for name, r in regions.items() if node in r.offsets)

    def pointer(self, slots: Slots) -> str:
        return "{} + {}".format(*self.address(slots[0]))

    def element(self, slot: int) -> str:
        node = self.graph.owner(slot)
        if node.op == "literal":
            return _literal(node.detail)
        return self.variables.get(node) or "{}[{}]".format(*self.address(slot))

    def nth(self, slots: Slots, index: str) -> str:
        return f"({self.pointer(slots)})[{index}]"

    def compute(self, nodes: list[Node]) -> Iterator[str]:
        for node in nodes:
            if node.array:
                yield from self.array(node)
                yield from self.barrier
            elif node.static:
                yield from self.static_scalar(node)
            else:
                self.variables[node] = f"s{len(self.variables)}"
                yield f"const {self.number} {self.variables[node]} = {self.scalar(node)};"

    def save(self, node: Node, length: int) -> str:
        return f"memcpy(saved + {self.plan.saved.offsets[node]}, {node.detail[0]}, {length} * sizeof *saved);"

    def static_scalar(self, node: Node) -> Iterator[str]:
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
        else:
            yield self.pointwise(node, out)

    def pointwise(self, node: Node, out: str) -> str:
        primitive = PRIMITIVES[node.op]
        splat, load = ("splat({})", "load({} + i)") if primitive.vector else ("{}", "({})[i]")
        args = [
            splat.format(self.element(a[0])) if len(a) == 1 else load.format(self.pointer(a))
            for a in node.args
        ]
        if primitive.vector:
            return f"EACH_VECTOR(i, {node.size}) store({out} + i, {primitive.vector.format(*args)});"
        return f"{self.each.format(node.size)} ({out})[i] = {primitive.scalar.format(*args)};"

    def copy(self, array: str, assign: str, positions: Slots, slots: Slots) -> Iterator[str]:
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
        return f"{'copy' if assign == '=' else 'add'}_run({target}, {self.pointer(source)}, {count});"

    def stretches(self, positions: Slots, slots: Slots) -> Iterator[tuple[int, int, int]]:
        """Split a copy into consecutive targets whose sources lie evenly in one node: first, count, step."""
        steps = np.diff(slots).tolist()
        joined = ((np.diff(positions) == 1) & (np.diff(self.graph.owners(slots)) == 0)).tolist()
        first = 0
        while first < len(slots):
            last = first
            while last < len(steps) and joined[last] and steps[last] == steps[first]:
                last += 1
            count = last - first + 1 if last - first + 1 >= _SHORTEST_LOOP else 1
            yield first, count, steps[first] if count > 1 else 0
            first += count
