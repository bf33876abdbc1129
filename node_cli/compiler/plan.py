"""Decides when each node of a trace is computed and where its numbers are kept."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from node_cli.compiler.gradient_terms import gradient_terms
from node_cli.compiler.graph import PAD, Graph, Node, Slots, padded, stride_of
from node_cli.compiler.schedule import Loop, Step, looped, needs_loop, private_nodes, schedule, work_of
from node_cli.compiler.trace import Trace

QUEUE = 16  # Outer products wait until there are this many, and are then summed as one matrix product.
TILE = 128  # Points.
MOST_PARTS = 16
MANY_SCALARS = 1500  # In one function. The C compiler takes seconds over more, so they then run by table.
_WORK_FOR_A_PART = 16_000  # About a microsecond; with less, handing it to a thread costs more than it saves.
_MOST_SAVED = 160_000  # Numbers. Computing more than this again is quicker than fetching them from the tape.


@dataclass(frozen=True)
class Target:
    """What the code is for."""

    padding: int = PAD  # Of the arrays in the tape and the scratch space.
    loops: bool = True  # Whether single rows are tiled too.
    threads: bool = False


class Region:
    """Offsets in one C array. Vector nodes come first, so that they stay aligned."""

    def __init__(self, nodes: Iterable[Node], lengths: Mapping[Node, int], padding: int = PAD) -> None:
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


class Tiling:
    """A loop's tiles are divided into parts by its size alone, so no sum depends on the number of threads.

    Each part has its own partial sums, and each thread its own tiles of the private nodes.
    """

    def __init__(self, loop: Loop, private: set[Node], threads: bool) -> None:
        self.tile = min(TILE, padded(loop.points))
        self.stride, tiles = stride_of(self.tile), -(-loop.points // self.tile)
        worthwhile = sum(map(work_of, loop.nodes)) // _WORK_FOR_A_PART
        self.parts = max(1, min(MOST_PARTS, tiles, worthwhile)) if threads else 1
        self.parts -= self.parts % 2 * (self.parts > 1)
        local = {node: node.rows * self.stride for node in loop.nodes if node in private}
        self.local = Region(local, local)
        self.sums = Region((node for node in loop.nodes if node.op == "dots" and self.parts > 1), {})
        self.size = self.parts * (self.sums.size + self.local.size)


class Routine:
    """One of a kernel's functions."""

    def __init__(self, nodes: list[Node], steps: list[Step], private: set[Node], threads: bool) -> None:
        self.nodes, self.steps = nodes, steps
        self.tilings = {step: Tiling(step, private, threads) for step in steps if isinstance(step, Loop)}
        scalars = {node for node in nodes if not node.array}
        self.by_table = len(scalars) > MANY_SCALARS
        read_in_loops = {read for loop in self.tilings for node in loop.nodes for read in node.reads}
        arrays = {node for node in nodes if node.array and node not in private}
        self.in_memory = arrays | (scalars if self.by_table else scalars & read_in_loops)


class Plan:
    def __init__(self, trace: Trace, derivative: bool = True, target: Target = Target()) -> None:
        self.graph = graph = trace.graph
        self.output = trace.output
        self.grad_inputs = trace.grad_inputs if derivative else []
        self.additions = gradient_terms(graph, trace.grad_weights) if derivative else []
        results = [*self.grad_inputs, *(slots for addition in self.additions for slots in addition.reads)]
        outputs, gradients = _owners(graph, [self.output]), _owners(graph, results)

        everything = [node for node in ancestors(graph, [self.output, *results]) if _is_computed(node)]
        in_loops = looped(everything) if target.loops else set(filter(needs_loop, everything))
        prepare = [node for node in everything if node.static]
        forward = [node for node in ancestors(graph, [self.output]) if _is_computed(node) and not node.static]
        done = {*prepare, *forward}
        reverse = [node for node in everything if node not in done]

        forward_steps = schedule(graph, forward, in_loops)
        again = _recomputed(private_nodes(forward_steps, outputs), _reads(reverse) | gradients)
        reverse = sorted([*again, *reverse], key=lambda node: node.start)
        needed = (_reads(reverse) | gradients) - again
        self.saved_inputs = _inputs_read(needed, [*results, *(arg for node in reverse for arg in node.args)])
        self.saved = Region(
            [*needed.intersection(forward), *self.saved_inputs], self.saved_inputs, target.padding
        )
        self.prepared = Region(prepare, {})

        reverse_steps = schedule(graph, reverse, in_loops)
        self.prepare = Routine(prepare, schedule(graph, prepare, in_loops), set(), threads=False)
        self.forward = Routine(
            forward, forward_steps, private_nodes(forward_steps, outputs | needed), target.threads
        )
        self.vjp = Routine(reverse, reverse_steps, private_nodes(reverse_steps, gradients), target.threads)
        temporary = (self.forward.in_memory | self.vjp.in_memory).difference(self.saved.offsets)
        self.scratch = Region(temporary, {}, target.padding)
        self.tilings = self.forward.tilings | self.vjp.tilings
        # The loops work after the scratch space's arrays, one loop at a time.
        self.scratch_size = self.scratch.size + max((each.size for each in self.tilings.values()), default=0)


def ancestors(graph: Graph, roots: list[Slots]) -> list[Node]:
    """The nodes that these slots depend on, in an order in which they can be computed."""
    live = _owners(graph, roots)
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.reads)
    return [node for node in graph.nodes if node in live]


def _owners(graph: Graph, arrays: list[Slots]) -> set[Node]:
    return {node for slots in arrays for node in graph.distinct_owners(slots)}


def _reads(nodes: Iterable[Node]) -> set[Node]:
    return {read for node in nodes for read in node.reads}


def _is_computed(node: Node) -> bool:
    return node.op not in ("literal", "source")


def _recomputed(private: set[Node], wanted: set[Node]) -> set[Node]:
    """What the VJP computes again rather than reads from the tape: shifted copies, and all that is large."""
    if sum(node.size for node in private & wanted if node.op != "gather") <= _MOST_SAVED:
        return {node for node in private & wanted if node.op == "gather" and private.isdisjoint(node.reads)}
    again, found = set[Node](), private & wanted
    while found:
        again |= found
        found = (private & _reads(found)) - again
    return again


def _inputs_read(nodes: set[Node], arrays: list[Slots]) -> dict[Node, int]:
    """How much of each input is read. Only that is saved, so the code does not depend on the input's width."""
    slots = np.concatenate([np.zeros(0, np.int64), *(each.ravel() for each in arrays)])
    inputs = (node for node in nodes if node.op == "source" and node.detail[0].startswith("in"))
    return {
        node: int(slots[slots < node.start + node.size].max()) - node.start + 1
        for node in sorted(inputs, key=lambda node: node.start)
    }
