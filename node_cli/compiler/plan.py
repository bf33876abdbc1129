"""Decides when each node of a trace is computed and where its numbers are kept."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from node_cli.compiler.gradient_terms import gradient_terms
from node_cli.compiler.graph import PAD, Graph, Node, Slots, padded, stride_of
from node_cli.compiler.passes import Fuser, Pass
from node_cli.compiler.regions import end_to_end, overlaid
from node_cli.compiler.schedule import Loop, Step, looped, needs_loop, private_nodes, schedule, work_of
from node_cli.compiler.trace import Trace

QUEUE = 16  # Outer products wait until there are this many, and are then summed as one matrix product.
TILE = 128  # Points.
MOST_PARTS = 16
MANY_SCALARS = 1500  # In one function. The C compiler takes seconds over more, so they then run by table.
_WORK_FOR_A_PART = 16_000  # About a microsecond; with less, handing it to a thread costs more than it saves.
_MOST_SAVED = 32_000  # Numbers. Computing more than this again is quicker than fetching them from the tape.


@dataclass(frozen=True)
class Target:
    """What the code is for."""

    padding: int = PAD  # Of the arrays in the tape and the scratch space.
    loops: bool = True  # Whether single rows are tiled too.
    threads: bool = False


class Tiling:
    """A loop's tiles are divided into parts by its size alone, so no sum depends on the number of threads.

    Each part has its own partial sums, and each thread its own tiles of the private nodes.
    """

    def __init__(self, loop: Loop, passes: list[Pass], private: set[Node], threads: bool) -> None:
        self.points, self.passes, self.tile = loop.points, passes, min(TILE, padded(loop.points))
        self.nodes, self.stride, tiles = loop.nodes, stride_of(self.tile), -(-loop.points // self.tile)
        worthwhile = sum(map(work_of, loop.nodes)) // _WORK_FOR_A_PART
        self.parts = max(1, min(MOST_PARTS, tiles, worthwhile)) if threads else 1
        self.parts -= self.parts % 2 * (self.parts > 1)
        self.local = overlaid(
            passes, {node: node.rows * self.stride for node in private.intersection(self.nodes)}
        )
        self.sums = end_to_end((node for node in loop.nodes if node.op == "dots" and self.parts > 1), {})


class Routine:
    """One of a kernel's functions. The nodes that are `wanted` are read after it."""

    def __init__(self, graph: Graph, steps: list[Step], wanted: set[Node], threads: bool) -> None:
        self.nodes = [node for step in steps for node in (step.nodes if isinstance(step, Loop) else [step])]
        scalars, private = {node for node in self.nodes if not node.array}, private_nodes(steps, wanted)
        self.by_table, fuser = len(scalars) > MANY_SCALARS, Fuser(graph, self.nodes, wanted)
        self.steps: list[list[Pass] | Tiling] = []
        for _, alike in groupby(steps, type):
            nodes: list[Node] = []
            for step in alike:
                if isinstance(step, Loop):
                    self.steps.append(Tiling(step, list(fuser.passes(step.nodes)), private, threads))
                else:
                    nodes.append(step)
            self.steps.append(list(map(Pass.of, nodes) if self.by_table else fuser.passes(nodes)))
        self.tilings = [step for step in self.steps if isinstance(step, Tiling)]
        passes = (each for step in self.steps for each in (step.passes if isinstance(step, Tiling) else step))
        arrays = {node for each in passes for node in each.stored if node.array} - private
        read_in_loops = _reads(node for tiling in self.tilings for node in tiling.nodes)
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
        kept = [*needed.intersection(forward), *self.saved_inputs]
        self.saved = end_to_end(kept, self.saved_inputs, target.padding)
        self.prepared = end_to_end(prepare, {})

        self.prepare = Routine(graph, schedule(graph, prepare, in_loops), set(prepare), threads=False)
        self.forward = Routine(graph, forward_steps, outputs | needed, target.threads)
        self.vjp = Routine(graph, schedule(graph, reverse, in_loops), gradients, target.threads)
        self.tilings = self.forward.tilings + self.vjp.tilings
        self.parts = max((tiling.parts for tiling in self.tilings), default=1)
        self._lay_out_scratch(target.padding)

    def _lay_out_scratch(self, padding: int) -> None:
        """Its arrays, the parts' sums, and each thread's tiles. Those stay that thread's in every loop."""
        temporary = (self.forward.in_memory | self.vjp.in_memory).difference(self.saved.offsets)
        self.scratch = end_to_end(temporary, {}, padding)
        self.sums_each = max((tiling.sums.size for tiling in self.tilings), default=0)
        self.local_each = max((tiling.local.size for tiling in self.tilings), default=0)
        self.local_start = self.scratch.size + self.parts * self.sums_each
        self.scratch_size = self.local_start + self.parts * self.local_each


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
    """How much of each input is read. Only that is saved, so no code depends on an input's width."""
    inputs = [node for node in nodes if node.op == "source" and node.detail[0].startswith("in")]
    last = max((node.start + node.size for node in inputs), default=0)
    slots = np.concatenate([np.zeros(0, np.int64), *(each[each < last] for each in arrays)])
    return {
        node: int(slots[slots < node.start + node.size].max()) - node.start + 1
        for node in sorted(inputs, key=lambda node: node.start)
    }
