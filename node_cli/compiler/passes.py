"""Joins pointwise nodes that follow each other into one pass over their points."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from node_cli.compiler.graph import Graph, Node
from node_cli.compiler.primitives import PRIMITIVES


@dataclass(frozen=True, eq=False)
class Pass:
    """Pointwise nodes of one shape, or any one node. What only they read stays in registers."""

    nodes: list[Node]
    stored: list[Node]

    @classmethod
    def of(cls, node: Node) -> "Pass":
        return cls([node], [node])


class Fuser:
    """For the nodes of one function. Those that are `wanted` are read after it."""

    def __init__(self, graph: Graph, nodes: Iterable[Node], wanted: Collection[Node]) -> None:
        self.graph, self.wanted = graph, wanted
        self.readers = Counter(read for node in nodes for read in node.reads)

    def passes(self, nodes: Iterable[Node]) -> Iterator[Pass]:
        group: list[Node] = []
        for node in nodes:
            if group and not self.may_join(node, group):
                yield self.joined(group)
                group = []
            group.append(node)
        if group:
            yield self.joined(group)

    def may_join(self, node: Node, group: list[Node]) -> bool:
        first = group[0]
        if not (has_vector_form(node) and has_vector_form(first)) or node.slots.shape != first.slots.shape:
            return False
        owned = ((arg, self.graph.owner(arg.flat[0])) for arg in node.args)
        return all(owner not in group or np.array_equal(arg, owner.slots) for arg, owner in owned)

    def joined(self, group: list[Node]) -> Pass:
        inside = Counter(read for node in group for read in node.reads)
        used_up = {node for node in group if 0 < inside[node] == self.readers[node]}
        return Pass(group, [node for node in group if node in self.wanted or node not in used_up])


def has_vector_form(node: Node) -> bool:
    return node.array and node.op in PRIMITIVES and PRIMITIVES[node.op].vector is not None
