"""Decides when each node of a trace is computed and where its numbers are kept."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from node_cli.compiler.graph import ZERO, Graph, Node, Slots, affine
from node_cli.compiler.trace import Trace

PAD = 16  # Arrays take whole multiples of this many numbers: one vector, on the widest machine.
QUEUE = 16  # Outer products wait until there are this many, and are then summed as one matrix product.


def padded(size: int, padding: int = PAD) -> int:
    return -(-size // padding) * padding


@dataclass(frozen=True)
class Addition:
    """gradient[positions] += slots"""

    positions: Slots
    slots: Slots


@dataclass(frozen=True)
class OuterAddition:
    """gradient[base + i*down + j*across] += left[i] * right[j], with vectors along j."""

    left: Slots
    right: Slots
    base: int
    down: int
    across: int


class Region:
    """Offsets in one C array. Vector nodes come first, so that they stay aligned."""

    def __init__(self, nodes: Iterable[Node], lengths: dict[Node, int], padding: int = PAD) -> None:
        self.offsets: dict[Node, int] = {}
        end = 0
        for node in sorted(nodes, key=lambda node: (not node.array, node.start)):
            self.offsets[node] = end
            end += padded(lengths.get(node) or _length(node), padding) if node.array else 1
        self.size = padded(end, padding)


def _length(node: Node) -> int:
    if node.op == "pack":
        return int(node.detail[0]) * padded(node.detail[1])
    return node.size


class Plan:
    def __init__(self, trace: Trace, derivative: bool = True, padding: int = PAD) -> None:
        self.graph = graph = trace.graph
        self.output = trace.output
        self.grad_inputs = trace.grad_inputs if derivative else []
        grad_weights = trace.grad_weights if derivative else trace.grad_weights[:0]
        self.additions = list(_additions(graph, np.arange(len(grad_weights)), grad_weights))
        results = [*self.grad_inputs, *(slots for addition in self.additions for slots in _reads(addition))]

        forward, everything = self.ancestors([self.output]), self.ancestors([self.output, *results])
        self.prepare = [node for node in everything if node.static and _is_computed(node)]
        self.forward = [node for node in forward if not node.static and _is_computed(node)]
        done = {*self.prepare, *self.forward}
        self.vjp = [node for node in everything if node not in done and _is_computed(node)]

        late = np.concatenate([self.output[:0], *results, *(arg for node in self.vjp for arg in node.args)])
        needed = {graph.nodes[index] for index in np.unique(graph.owners(late))}
        # Only as much of an input as is read is saved, so the code does not depend on the input's width.
        self.saved_inputs = {
            node: int(late[late < node.start + node.size].max()) - node.start + 1
            for node in sorted(needed, key=lambda node: node.start)
            if node.op == "source" and node.detail[0].startswith("in")
        }
        kept = [*(node for node in self.forward if node in needed), *self.saved_inputs]
        self.prepared = Region(self.prepare, {})
        self.saved = Region(kept, self.saved_inputs, padding)
        temporary = (*self.forward, *self.vjp)
        self.scratch = Region(
            (node for node in temporary if node.array and node not in self.saved.offsets), {}, padding
        )

    def ancestors(self, roots: list[Slots]) -> list[Node]:
        live = np.zeros(len(self.graph.nodes), bool)
        for slots in roots:
            live[self.graph.owners(slots)] = True
        for index in reversed(range(len(live))):
            if live[index]:
                for arg in self.graph.nodes[index].args:
                    live[self.graph.owners(arg)] = True
        return [self.graph.nodes[index] for index in np.flatnonzero(live)]


def _is_computed(node: Node) -> bool:
    return node.op not in ("literal", "source")


def _reads(addition: Addition | OuterAddition) -> tuple[Slots, ...]:
    return (addition.slots,) if isinstance(addition, Addition) else (addition.left, addition.right)


def _additions(graph: Graph, positions: Slots, slots: Slots) -> Iterator[Addition | OuterAddition]:
    """Take a gradient apart into its terms, so that an outer product is never formed on its own."""
    owners = graph.owners(slots)
    for index in np.unique(owners[slots != ZERO]):
        node, mine = graph.nodes[index], owners == index
        elements = slots[mine] - node.start
        if node.array and node.op in ("add", "gather"):
            for arg in node.args:
                yield from _additions(graph, positions[mine], np.broadcast_to(arg, node.size)[elements])
        elif node.op == "outer" and (outer := _outer_addition(node, positions[mine], elements)):
            yield outer
        else:
            yield Addition(positions[mine], slots[mine])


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
