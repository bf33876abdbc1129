"""A plan as C that runs one row in each vector lane. Each input and output has its rows side by side.

Rows then share each weight that is loaded, no width wastes a lane, and scalar arithmetic is vectorised too.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from node_cli.compiler.gradient_terms import Addition, OuterAddition, Term
from node_cli.compiler.graph import ZERO, Node, Slots
from node_cli.compiler.passes import Pass
from node_cli.compiler.plan import Plan, Target
from node_cli.compiler.primitives import on_vectors
from node_cli.compiler.render import Code, c_function, code_of, forward_body, kernel_table, statements
from node_cli.compiler.trace import Trace
from node_cli.compiler.unsupported import Unsupported
from node_cli.compiler.writer import Unit, Writer

_UNPACK = "UNPACK_WIDE(context);"
_MOST_OUTPUTS = 255  # More fill the vectors by themselves.
Sums = list[tuple[Term, str]]  # Each term of the gradient, and where it is summed.


def render_lanes(trace: Trace, name: str) -> Code:
    """A 0-dim input is shared by all rows, and gets no derivative."""
    grad_inputs = [
        slots[:0] if shared else slots for slots, shared in zip(trace.grad_inputs, trace.shared, strict=True)
    ]
    plan = Plan(replace(trace, grad_inputs=grad_inputs), target=Target(padding=1, loops=False))
    if plan.tilings or plan.forward.by_table or plan.vjp.by_table or len(plan.output) > _MOST_OUTPUTS:
        raise Unsupported("one row of it is work enough")
    unit = Unit(name)
    # In whole vectors: room to transpose any right vector, and then each term's sums.
    widest = max((len(term.right) for term in plan.additions if isinstance(term, OuterAddition)), default=0)
    sizes = [f"PACKED({widest})", *map(_size, plan.additions)]
    starts = "".join(
        f"#define {name}_at{i + 1} ({f'{name}_at{i} + ' * bool(i)}{size})\n" for i, size in enumerate(sizes)
    )
    sums = [(term, f"(sums + {name}_at{i + 1})") for i, term in enumerate(plan.additions)]
    forward = "const real *const *inputs, real *outputs, real *saved_values"
    vjp = "const real *saved_values, const real *cotangents, real *const *grad_inputs, real *gradient"
    lengths = (plan.saved.size, plan.scratch.size, f"{name}_at{len(sizes)}")
    return code_of(unit, [
        starts,
        c_function(f"{name}_prepare", "", statements(Writer(plan, unit), plan.prepare, "NULL, NULL, NULL")),
        c_function(f"{name}_forward", forward, _forward(_LaneWriter(plan, unit), trace), _UNPACK),
        c_function(f"{name}_flush", "real *gradient", _flush(sums), _UNPACK),
        c_function(f"{name}_vjp", vjp, _vjp(_LaneWriter(plan, unit, inputs_saved=True), sums), _UNPACK),
        kernel_table(name, plan, *(f"PADDED({length} * LANES)" for length in lengths)),
    ])  # fmt: skip


def _size(term: Term) -> str:
    return (
        str(len(term.slots))
        if isinstance(term, Addition)
        else f"{len(term.left)} * VECTORS({len(term.right)})"
    )


def _forward(writer: Writer, trace: Trace) -> Iterator[str]:
    inputs = [
        f"shared + {i}" if shared else f"(const wide *)inputs[{i}]" for i, shared in enumerate(trace.shared)
    ]
    shared_values = (
        f"splat(inputs[{i}][0])" if shared else "splat(0)" for i, shared in enumerate(trace.shared)
    )
    yield f"const wide shared[] = {{{', '.join(shared_values)}}}, *const in[] = {{{', '.join(inputs)}}};"
    yield "wide *const out = (wide *)outputs, *const saved = (wide *)saved_values;"
    yield "(void)shared, (void)in, (void)out, (void)saved;"
    yield from forward_body(writer)


def _vjp(writer: "_LaneWriter", sums: Sums) -> Iterator[str]:
    plan = writer.plan
    yield "const wide *const saved = (const wide *)saved_values, *const cotangent = (const wide *)cotangents;"
    yield "(void)saved, (void)cotangent;"
    yield from statements(writer, plan.vjp, "")
    for position, slots in enumerate(plan.grad_inputs):
        used = np.flatnonzero(slots != ZERO)
        yield from writer.copy(f"((wide *)grad_inputs[{position}])", "+=", used, slots[used])
    yield "if (!gradient) return;"
    for term, place in sums:
        if isinstance(term, Addition):
            yield from writer.copy(place, "+=", np.arange(len(term.slots)), term.slots)
        else:
            left, right = (f"{writer.varying(slots)}, {len(slots)}" for slots in (term.left, term.right))
            yield f"wide_outers({place}, sums, {left}, {right});"
    yield "context->queued = 1;"


def _flush(sums: Sums) -> Iterator[str]:
    for term, place in sums:
        if isinstance(term, OuterAddition):
            target = f"gradient + {term.base}, {term.down}, {term.across}"
            yield f"take_matrix({target}, {place}, {len(term.left)}, {len(term.right)});"
            continue
        firsts = np.flatnonzero(np.diff(term.positions, prepend=-2) != 1).tolist()
        for first, end in pairwise([*firsts, len(term.positions)]):
            yield f"take_lanes(gradient + {term.positions[first]}, {place} + {first}, {end - first});"
    yield "context->queued = 0;"


class _LaneWriter(Writer):
    number, uses_tables = "vec", False

    def element(self, slot: int) -> str:
        value = super().element(slot)
        return f"splat({value})" if self.graph.owner(slot).static else value

    def nth(self, slots: Slots, index: str) -> str:
        value = super().nth(slots, index)
        return f"splat({value})" if self.graph.is_static(slots[:1]) else value

    def varying(self, slots: Slots) -> str:
        if self.graph.is_static(slots[:1]):
            raise Unsupported("a product's vector is the same for all rows")
        return self.pointer(slots)

    def scalar(self, node: Node) -> str:
        if node.op == "total":
            return f"wide_total({self.varying(node.args[0])}, {len(node.args[0])})"
        return on_vectors(node.op, [self.element(arg[0]) for arg in node.args])

    def array(self, node: Node) -> Iterator[str]:
        if node.op in ("pack", "outer"):
            raise Unsupported("it has a matrix that differs from row to row")
        if node.op in ("lookup", "spread", "search"):
            raise Unsupported("it has positions that differ from row to row")
        yield from self.product(node) if node.op == "matvec" else super().array(node)

    def product(self, node: Node) -> Iterator[str]:
        (matrix, vector, *biases), out = node.args, self.pointer(np.array([node.start]))
        shared = [self.pointer(bias) for bias in biases if self.graph.is_static(bias)]
        operands = f"{self.pointer(matrix)}, {self.varying(vector)}, {[*shared, 'NULL'][0]}"
        yield f"wide_matvec({out}, {operands}, {len(vector)}, {node.size});"
        for bias in () if shared else biases:
            yield f"for (int i = 0; i < {node.size}; i++) ({out})[i] += {self.nth(bias, 'i')};"

    def pointwise(self, each: Pass) -> Iterator[str]:
        def operand(arg: Slots) -> str:
            return self.element(arg[0]) if len(arg) == 1 else self.nth(arg, "i")

        lines = self.on_vectors(each, operand, lambda out, value: f"({self.pointer(out)})[i] = {value};")
        yield f"for (int i = 0; i < {each.nodes[0].size}; i++) {{ {' '.join(lines)} }}"

    def run(self, target: str, assign: str, source: Slots, count: int) -> str:
        return f"for (int i = 0; i < {count}; i++) ({target})[i] {assign} {self.nth(source, 'i')};"
