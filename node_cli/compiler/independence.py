"""Whether a trace on several rows computes each from its own inputs alone, and all of them alike.

Both are read from the graph's structure, so they hold for all values and for both branches of every `where`.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from node_cli.compiler.graph import Graph, Node, Slots
from node_cli.compiler.plan import ancestors
from node_cli.compiler.sparsity import READS
from node_cli.compiler.trace import Trace

Hashes = NDArray[np.uint64]


def rows_are_independent(trace: Trace, position: int, rows: int) -> bool:
    """The input at that position and the output each have this many rows, end to end."""
    graph, output = trace.graph, trace.output.reshape(rows, -1)
    nodes = ancestors(graph, [trace.output])
    marks = _Marks(graph, rows)
    for node in nodes:
        # A table of literals too, such as the unit cotangents by which a function takes a Jacobian's trace.
        if node.op in ("literal", "source") and (values := graph.values(node.slots)) is not None:
            marks.hashes[node.slots] = _mixed(~values.view(np.uint64))
        elif node.op == "source" and node.detail[0] == f"in[{position}]":
            marks.label(node.slots.reshape(rows, -1))
        elif node.op in READS:
            marks.follow(node)
    own = np.arange(rows)[:, None]
    alone = (marks.first[output] >= own) & (marks.last[output] <= own)
    return bool(alone.all() and (marks.hashes[output] == marks.hashes[output[0]]).all())


class _Marks:
    """For each slot: the first and last row that it reads, and a hash of its formula in a row's columns."""

    def __init__(self, graph: Graph, rows: int) -> None:
        self.graph, self.no_zeros = graph, np.zeros(graph.size, bool)
        self.first, self.last = np.full(graph.size, rows), np.full(graph.size, -1)
        self.hashes = _mixed(np.arange(graph.size, dtype=np.uint64))

    def label(self, rows: Slots) -> None:
        self.first[rows] = self.last[rows] = np.arange(len(rows))[:, None]
        self.hashes[rows] = self.hashes[rows[0]]

    def follow(self, node: Node) -> None:
        mine = slice(node.start, node.start + node.size)
        first, last, hashes = self.first[mine], self.last[mine], np.zeros(node.size, np.uint64)
        for argument, (elements, slots) in enumerate(READS[node.op](self.graph, node, self.no_zeros)):
            elements, slots = (each.reshape(len(each), -1) for each in (elements, slots))
            read = self.hashes[slots]
            terms = read if node.op == "gather" else _mixed(read + np.uint64(argument + 1))
            for combine, target, values in (
                (np.minimum, first, self.first[slots]),
                (np.maximum, last, self.last[slots]),
                (np.add, hashes, terms),
            ):
                combine.at(target, elements.ravel(), combine.reduce(values, 1).repeat(elements.shape[1]))
        name = np.uint64(zlib.crc32(node.op.encode()))
        self.hashes[mine] = hashes if node.op == "gather" else _mixed(hashes ^ name)


def _mixed(x: Hashes) -> Hashes:
    """Multiplying by an odd number and folding the high bits down, twice."""
    for _ in range(2):
        x = (x + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        x ^= x >> np.uint64(32)
    return x
