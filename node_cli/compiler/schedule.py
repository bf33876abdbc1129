"""Orders a function's nodes, and joins those along the same points into loops.

A loop takes one tile of points at a time through all of its nodes, so what it keeps to itself stays in the
cache, and threads can share its tiles. A node that reads other points than its own waits for the next loop.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from node_cli.compiler.graph import ZERO, Graph, Node, Slots
from node_cli.compiler.primitives import PRIMITIVES

_LONG = 256  # A row of this many points has a loop even if nothing else would join it.
_COSTLY = 30  # Multiplications that an elementary function is worth.


@dataclass(frozen=True, eq=False)
class Loop:
    points: int
    nodes: list[Node]


Step = Node | Loop


def points_of(node: Node) -> int:
    return node.args[0].shape[1] if node.op == "dots" else node.width


def work_of(node: Node) -> int:
    """Roughly, in multiplications."""
    each = len(node.args[1]) if node.op == "matvec" else len(node.args[0]) if node.op == "product" else 1
    if node.op in PRIMITIVES and PRIMITIVES[node.op].costly:
        each = _COSTLY
    return node.rows * node.width * (points_of(node) if node.op == "dots" else each)


def needs_loop(node: Node) -> bool:
    return node.rows > 1 or node.op in ("product", "dots")


def looped(nodes: Collection[Node]) -> set[Node]:
    """Those that run in loops."""
    lengths = {points_of(node) for node in nodes if needs_loop(node)}

    def may_join(node: Node) -> bool:
        in_arrays = all(read.array or read.start == ZERO for read in node.reads)
        return node.op in PRIMITIVES or (node.op == "gather" and in_arrays)

    return {
        node
        for node in nodes
        if needs_loop(node)
        or (node.array and (node.width >= _LONG or node.width in lengths) and may_join(node))
    }


def is_in_step(graph: Graph, node: Node, read: Node) -> bool:
    """Whether each of the node's points reads only the same point of the other."""
    if read.op == "dots" or read.width != points_of(node):
        return False
    along = node.args[:1] if node.op == "product" else node.args
    if any(read in graph.distinct_owners(arg) for arg in node.args[len(along) :]):
        return False
    return all(_same_columns(arg, read) for arg in along)


def _same_columns(arg: Slots, read: Node) -> bool:
    mine = (arg >= read.start) & (arg < read.start + read.size)
    if arg.shape[-1] != read.width:
        return not mine.any()
    return bool((~mine | ((arg - read.start) % read.stride == np.arange(read.width))).all())


def schedule(graph: Graph, nodes: list[Node], in_loops: Collection[Node]) -> list[Step]:
    """Each node goes in the first stage that it can. Odd stages are loops, and even ones the code between."""
    stages: dict[Node, int] = {}
    for node in nodes:
        tiled, stage = node in in_loops, 0
        for read in node.reads:
            if stages.get(read, -1) >= stage:
                waits = tiled and read in in_loops and not is_in_step(graph, node, read)
                stage = stages[read] + waits
        stages[node] = stage + (stage % 2 != tiled)
    by_stage = defaultdict(list)
    for node in nodes:
        by_stage[stages[node]].append(node)
    return [step for stage in sorted(by_stage) for step in (_loops if stage % 2 else iter)(by_stage[stage])]


def _loops(nodes: Iterable[Node]) -> Iterator[Step]:
    by_points = defaultdict(list)
    for node in nodes:
        by_points[points_of(node)].append(node)
    return (Loop(points, members) for points, members in by_points.items())


def private_nodes(steps: list[Step], wanted: Collection[Node]) -> set[Node]:
    """Those of which only a tile need ever exist, since nothing outside their own loop reads them."""
    homes = {node: step for step in steps if isinstance(step, Loop) for node in step.nodes}
    private = {node for node in homes if node.op != "dots" and node not in wanted}
    for step in steps:
        for node in step.nodes if isinstance(step, Loop) else [step]:
            private.difference_update([read for read in node.reads if homes.get(read) is not step])
    return private
