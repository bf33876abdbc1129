"""The integers that steer a kernel's gathers. They are passed to it, so its code does not grow with them."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from node_cli.compiler.graph import Slots

ELSEWHERE, LATER = -1, -2  # In place of a gather's source: that point has been written, or is yet to be.
_FEW_POINTS = 3  # No more than this many are quicker to copy one by one.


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

    def shifts(self, sources: Slots, stride: int, tile: int) -> int:
        """A gather into rows `stride` apart, a tile at a time. See `take` in c/kernel.h."""
        groups = defaultdict(list)
        for row, columns in enumerate(sources):
            if (wanted := columns >= 0).any():
                first = columns[wanted].min()
                groups[np.where(wanted, columns - first, columns).tobytes()].append((row * stride, first))
        table = [len(groups)]
        for pattern, rows in groups.items():
            table += [self.add(_pattern(np.frombuffer(pattern, np.int64), tile)), len(rows), *np.ravel(rows)]
        return self.add(table)


def _pattern(columns: Slots, tile: int) -> Slots:
    """Where each tile's runs and then its single points begin, and then those.

    A run goes on over a few points that are written again afterwards. So a shift along a grid's rows is one
    long aligned copy, and a single point for the end of each row.
    """
    tiles, bridged = np.arange(len(columns)) // tile, _bridged(columns, tile)
    runs = _runs(bridged, tiles)
    covered = np.zeros(len(columns) + 1, np.int64)
    covered[runs[:, 0]] += 1
    covered[runs[:, 0] + runs[:, 2]] -= 1
    single = np.flatnonzero((columns >= 0) & ((covered.cumsum()[:-1] == 0) | (bridged != columns)))
    lists = (runs, np.column_stack([single, columns[single]]))
    keys = np.concatenate([np.repeat(2 * tiles[x[:, 0]] + kind, x.shape[1]) for kind, x in enumerate(lists)])
    for each in lists:
        each[:, 0] %= tile
    order, count = np.argsort(keys, kind="stable"), 2 * (tiles[-1] + 1) + 1
    starts = count + np.searchsorted(keys[order], np.arange(count))
    return np.concatenate([starts, np.concatenate([each.ravel() for each in lists])[order]])


def _runs(columns: Slots, tiles: Slots) -> Slots:
    """(first point, first column, length) for each long run of consecutive columns in one tile."""
    joined = (np.diff(columns) == 1) & (np.diff(tiles) == 0) & (columns[:-1] >= 0)
    firsts = np.flatnonzero(np.concatenate([[True], ~joined]))
    runs = np.column_stack([firsts, columns[firsts], np.diff(firsts, append=len(columns))])
    return runs[runs[:, 2] > _FEW_POINTS]


def _bridged(columns: Slots, tile: int) -> Slots:
    runs, bridged = _runs(columns, np.arange(len(columns)) // tile).tolist(), columns.copy()
    for (point, column, length), (next_point, next_column, _) in pairwise(runs):
        gap = slice(point + length, next_point)
        in_line = next_column - column == next_point - point and point // tile == next_point // tile
        if in_line and gap.stop - gap.start <= _FEW_POINTS and ELSEWHERE not in columns[gap]:
            bridged[gap] = np.arange(column + length, next_column)
    return bridged
