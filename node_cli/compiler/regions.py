"""Where nodes lie in a C array."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from node_cli.compiler.graph import PAD, Node, padded
from node_cli.compiler.passes import Pass


@dataclass(frozen=True)
class Region:
    offsets: dict[Node, int]
    size: int


def end_to_end(nodes: Iterable[Node], lengths: Mapping[Node, int], padding: int = PAD) -> Region:
    """Arrays come first, so that they stay aligned."""
    offsets, end = {}, 0
    for node in sorted(nodes, key=lambda node: (not node.array, node.start)):
        offsets[node] = end
        end += padded(lengths.get(node) or _length(node), padding) if node.array else 1
    return Region(offsets, padded(end, padding))


def _length(node: Node) -> int:
    if node.op == "pack":
        return int(node.detail[0]) * padded(node.detail[1])
    return node.size


def overlaid(passes: Sequence[Pass], lengths: Mapping[Node, int]) -> Region:
    """Each array takes the first room that no later pass reads, so that a tile stays in the cache."""
    last_read = {read: i for i, each in enumerate(passes) for node in each.nodes for read in node.reads}
    offsets, live = dict[Node, int](), list[Node]()
    for i, each in enumerate(passes):
        live = [node for node in live if last_read.get(node, -1) >= i]
        for node in (node for node in each.stored if node in lengths):
            offsets[node] = 0
            for other in sorted(live, key=offsets.__getitem__):
                if offsets[node] + lengths[node] > offsets[other]:
                    offsets[node] = offsets[other] + lengths[other]
            live.append(node)
    return Region(offsets, max((start + lengths[node] for node, start in offsets.items()), default=0))
