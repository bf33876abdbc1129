"""A plan as the C functions of a kernel."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from node_cli.compiler.gradient_terms import Addition, OuterAddition
from node_cli.compiler.graph import PAD, ZERO, padded
from node_cli.compiler.plan import QUEUE, Plan, Routine, Tiling
from node_cli.compiler.scalar_tables import compute_by_table
from node_cli.compiler.tiles import run_loop
from node_cli.compiler.writer import Unit, Writer


@dataclass(frozen=True)
class Code:
    text: str
    tables: NDArray[np.int32]  # For its Context.


def render(plan: Plan, name: str) -> Code:
    """Defines `const Kernel <name>`, for a file that has included kernel.h and the vector headers."""
    code, queue = functions_of(plan, name, Writer)
    table = kernel_table(name, plan, plan.saved.size, plan.scratch_size + PAD, queue)
    return Code(f"{code.text}\n{table}", code.tables)


def functions_of(plan: Plan, name: str, writer: type[Writer]) -> tuple[Code, int]:
    """The four functions of a Kernel, and the length of its queue."""
    outers = [addition for addition in plan.additions if isinstance(addition, OuterAddition)]
    starts = np.cumsum([0, *(QUEUE * (padded(len(o.left)) + padded(len(o.right))) for o in outers)]).tolist()
    queued, unit = list(zip(outers, starts, strict=False)), Unit(name)
    parts = {
        "prepare": ("", statements(writer(plan, unit), plan.prepare, "NULL, NULL, NULL")),
        "forward": ("const real *const *in, real *out, real *saved", forward_body(writer(plan, unit))),
        "flush": ("real *gradient", _flush(writer(plan, unit), queued)),
        "vjp": (
            "const real *saved, const real *cotangent, real *const *grad_in, real *gradient",
            _vjp(writer(plan, unit, inputs_saved=True), queued),
        ),
    }
    functions = [
        c_function(f"{name}_{part}", parameters, [*writer.barrier, *body], linkage=writer.linkage)
        for part, (parameters, body) in parts.items()
    ]
    return code_of(unit, functions), starts[-1]


def code_of(unit: Unit, functions: list[str]) -> Code:
    return Code("\n".join([*unit.definitions.values(), *functions]), unit.tables.values())


def kernel_table(name: str, plan: Plan, *sizes: int | str) -> str:
    functions = (f"{name}_{part}" for part in ("prepare", "forward", "vjp", "flush"))
    fields = (plan.prepared.size + PAD, *sizes, *functions, plan.parts)
    return f"const Kernel {name} = {{{', '.join(map(str, fields))}}};\n"


def c_function(
    name: str, parameters: str, body: Iterable[str], unpack: str = "UNPACK(context);", linkage: str = "static"
) -> str:
    names = [parameter.rpartition("*")[2] for parameter in parameters.split(", ") if parameter]
    lines = [unpack, *(f"(void){name};" for name in names), *body]
    signature = ", ".join(filter(None, ["Context *context", parameters]))
    return f"{linkage} void {name}({signature}) {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"


def statements(writer: Writer, routine: Routine, frame: str) -> Iterator[str]:
    """`frame` has the function's own fields of a Frame."""
    for step in routine.steps:
        if isinstance(step, Tiling):
            yield from writer.store(dict.fromkeys(read for node in step.nodes for read in node.reads))
            yield from run_loop(writer, step, frame)
        elif routine.by_table and writer.uses_tables:
            yield from compute_by_table(writer, [node for each in step for node in each.nodes])
        else:
            yield from writer.compute(step)


def forward_body(writer: Writer) -> Iterator[str]:
    plan = writer.plan
    for node, length in plan.saved_inputs.items():
        yield writer.save(node, length)
    yield from statements(writer, plan.forward, "in, saved, NULL")
    yield from writer.store(plan.saved.offsets)
    yield from writer.copy("out", "=", np.arange(len(plan.output)), plan.output)


def _vjp(writer: Writer, queued: list[tuple[OuterAddition, int]]) -> Iterator[str]:
    plan = writer.plan
    yield from statements(writer, plan.vjp, "NULL, (real *)saved, cotangent")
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
        yield f"if (++context->queued == {QUEUE}) {writer.unit.name}_flush(context, gradient);"


def _flush(writer: Writer, queued: list[tuple[OuterAddition, int]]) -> Iterator[str]:
    for outer, start in queued:
        target = f"gradient + {outer.base}, {outer.down}, {outer.across}"
        shape = f"{len(outer.left)}, {len(outer.right)}"
        yield f"add_outers({target}, context->queue + {start}, context->queued, {shape});"
        yield from writer.barrier
    yield "context->queued = 0;"
