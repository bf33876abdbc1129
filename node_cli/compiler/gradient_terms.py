"""The gradient by the weights as a sum of terms, so that an outer product is never formed on its own."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from node_cli.compiler.graph import PAD, ZERO, Graph, Node, Slots, affine


@dataclass(frozen=True)
class Addition:
    """gradient[positions] += slots"""

    positions: Slots
    slots: Slots

    @property
    def reads(self) -> tuple[Slots, ...]:
        return (self.slots,)


@dataclass(frozen=True)
class OuterAddition:
    """gradient[base + i*down + j*across] += left[i] * right[j], with vectors along j."""

    left: Slots
    right: Slots
    base: int
    down: int
    across: int

    @property
    def reads(self) -> tuple[Slots, ...]:
        return self.left, self.right


Term = Addition | OuterAddition


def gradient_terms(graph: Graph, slots: Slots) -> list[Term]:
    """The scalars make one term, since no two of them are for the same weight."""
    scalars = np.isin(slots, [node.start for node in graph.distinct_owners(slots) if not node.array])
    alone, others = np.flatnonzero(scalars & (slots != ZERO)), np.flatnonzero(~scalars)
    return [*([Addition(alone, slots[alone])] if len(alone) else []), *_terms(graph, others, slots[others])]


def _terms(graph: Graph, positions: Slots, slots: Slots) -> Iterator[Term]:
    owners = graph.owners(slots)
    for index in np.unique(owners[slots != ZERO]):
        node, mine = graph.nodes[index], owners == index
        elements = slots[mine] - node.start
        if node.op in ("add", "gather") and _hides_outer(node):
            row, column = np.divmod(elements, node.stride)
            for arg in node.args:
                yield from _terms(
                    graph, positions[mine], np.broadcast_to(arg, (node.rows, node.width))[row, column]
                )
        elif node.op == "outer" and (outer := _outer_addition(node, positions[mine], elements)):
            yield outer
        else:
            yield Addition(positions[mine], slots[mine])


def _hides_outer(node: Node) -> bool:
    pending, seen = [node], {node}
    while pending and (node := pending.pop()).op != "outer":
        if node.array and node.op in ("add", "gather"):
            pending += [read for read in node.reads if read not in seen]
            seen.update(node.reads)
    return node.op == "outer"


def _outer_addition(node: Node, positions: Slots, elements: Slots) -> OuterAddition | None:
    left, right = node.args
    if not np.array_equal(np.sort(elements), np.arange(node.size)):
        return None
    matrix = positions[np.argsort(elements)].reshape(len(left), len(right))
    if (strides := affine(matrix)) is None:
        return None
    down, across = strides
    if (min(len(left), PAD), down == 1) > (min(len(right), PAD), across == 1):
        left, right, down, across = right, left, across, down
    return OuterAddition(left, right, int(matrix[0, 0]), down, across)
