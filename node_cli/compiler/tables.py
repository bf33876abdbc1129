"""The integers that steer a kernel's gathers. They are passed to it, so its code does not grow with them."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from node_cli.compiler.graph import Slots


class Tables:
    def __init__(self) -> None:
        self._offsets: dict[bytes, int] = {}
        self._size = 0

    def add(self, numbers: Any) -> int:
        """Where these numbers begin. Equal tables are kept once."""
        content = np.asarray(numbers, np.int32).tobytes()
        if content not in self._offsets:
            self._offsets[content] = self._size
            self._size += len(content) // 4
        return self._offsets[content]

    def values(self) -> NDArray[np.int32]:
        return np.frombuffer(b"".join(self._offsets), np.int32).copy()

    def stretches(self, targets: Slots, sources: Slots) -> tuple[int, int]:
        """A copy as (target, source, length) for each run. Returns where they begin, and their count."""
        firsts = np.flatnonzero((np.diff(targets, prepend=-2) != 1) | (np.diff(sources, prepend=-2) != 1))
        lengths = np.diff(firsts, append=len(targets))
        return self.add(np.column_stack([targets[firsts], sources[firsts], lengths])), len(firsts)

    def shifts(self, sources: Slots, stride: int) -> int:
        """A gather into rows `stride` apart, which leaves alone where a source is -1. See c/kernel.h."""
        groups = defaultdict(list)
        for row, columns in enumerate(sources):
            if (wanted := columns >= 0).any():
                first = columns[wanted].min()
                groups[np.where(wanted, columns - first, -1).tobytes()].append((row * stride, first))
        table = [len(groups)]
        for pattern, rows in groups.items():
            table += [self.add(_with_runs(np.frombuffer(pattern, np.int64))), len(rows), *np.ravel(rows)]
        return self.add(table)


def _with_runs(columns: Slots) -> Slots:
    """Beside each column, how many from there on are consecutive, or all left alone."""
    same_run = np.where(columns[:-1] < 0, columns[1:] < 0, np.diff(columns) == 1)
    ends = np.append(np.flatnonzero(~same_run) + 1, len(columns))
    points = np.arange(len(columns))
    return np.column_stack([columns, ends[np.searchsorted(ends, points, "right")] - points])
