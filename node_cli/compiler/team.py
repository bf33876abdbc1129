"""A plan as C for a team of GPU threads. See c/team.h."""

from collections.abc import Iterator

from node_cli.compiler.graph import Node, Slots
from node_cli.compiler.plan import Plan
from node_cli.compiler.render import functions_of
from node_cli.compiler.writer import Writer

WARP = 32
_WORTH_A_WARP = 8  # Units in the widest layer.


def team_size(plans: list[Plan]) -> int:
    """It depends on the model alone, since it decides the order of sums."""
    widths = (node.size for plan in plans for node in (*plan.forward.nodes, *plan.vjp.nodes))
    return WARP if max(widths, default=0) >= _WORTH_A_WARP else 1


def render_team(plan: Plan, name: str) -> str:
    """Defines the functions of a Kernel, and its tables and lengths, for a file that includes team.h."""
    code, queue = functions_of(plan, name, TeamWriter)
    sizes = {"prepared": plan.prepared.size, "saved": plan.saved.size, "scratch": plan.scratch_size}
    constants = ", ".join(f"{name}_{part} = {size}" for part, size in (sizes | {"queue": queue}).items())
    tables = ", ".join(map(str, code.tables.tolist() or [0]))  # Only small models fit a GPU's threads.
    return f"static const int {name}_tables[] = {{{tables}}};\n{code.text}\nenum {{ {constants} }};\n"


def _is_private(array: str) -> bool:
    return array == "out" or array.startswith("grad_in")


class TeamWriter(Writer):
    # Inlined at every call, they take minutes to compile.
    linkage = "static __noinline__"
    barrier = ("barrier();",)
    alone = "ALONE "
    each = "EACH_VECTOR(i, {})"
    uses_tables = False

    def save(self, node: Node, length: int) -> str:
        return f"copy_run(saved + {self.plan.saved.offsets[node]}, {node.detail[0]}, {length});"

    def stored_scalar(self, node: Node) -> Iterator[str]:
        """The whole team computes it, since a sum needs them all."""
        target = self.element(node.start)
        yield f"{{ const real value = {self.scalar(node)}; ALONE {target} = value; }}"
        yield from self.barrier

    def copy(self, array: str, assign: str, positions: Slots, slots: Slots) -> Iterator[str]:
        if not _is_private(array):
            yield from super().copy(array, assign, positions, slots)
            return
        for position, slot in zip(positions, slots, strict=True):
            yield f"{array}[{position}] {assign} {self.element(slot)};"
