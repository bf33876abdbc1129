"""Long lists of names in short: a whole array's elements, one after another, are a run."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, product

from node_cli.data.elements import LARGE
from node_cli.expressions.shapes import Shape

_INDEX = re.compile(r"(?<![0-9,])([0-9]{1,9}(?:,[0-9]{1,9})*)(?=[^0-9]*$)")  # The last in a name.


@dataclass(frozen=True)
class Run:
    """Names that differ in an index alone, which counts from `first` by rows. One name has no shape."""

    names: list[str]
    before: str = ""
    after: str = ""
    shape: Shape = ()
    first: int = 0


def runs(names: Sequence[str]) -> Iterator[Run]:
    for ends, group in groupby(map(_INDEX.split, names), lambda parts: parts[::2]):
        split = list(group)
        members = ["".join(parts) for parts in split]
        indices = [parts[1] for parts in split] if len(ends) == 2 and len(split) >= LARGE else []
        if indices and (box := _box(indices)):
            yield Run(members, ends[0], ends[1], *box)
        else:
            yield from (Run([name]) for name in members)


def _box(indices: list[str]) -> tuple[Shape, int] | None:
    first = int(indices[0].partition(",")[0])
    shape = tuple(int(last) + 1 - first for last in indices[-1].split(","))
    if math.prod(shape) != len(indices):
        return None
    expected = product(*(map(str, range(first, first + size)) for size in shape))
    return (shape, first) if [*map(",".join, expected)] == indices else None
