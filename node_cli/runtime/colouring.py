"""Few calls of a function that together give its whole sparse Jacobian (Curtis, Powell and Reid)."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from node_cli.ode.problem import Ints

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_DIFFERENCE_COST = 2  # In VJPs. It takes less time than one, but is not exact.


@dataclass(frozen=True)
class Probes:
    """A VJP for each colour, which is a set of rows that share no column, and then a difference for each of
    the columns that have too many entries for that."""

    colours: int
    differences: int
    seed_starts: Ints
    seeds: Ints  # Each probe's rows, or its one column.
    entry_starts: Ints
    rows: Ints  # Of the entries that each probe gives.
    columns: Ints

    @property
    def elements(self) -> Ints:
        """Where in its probe's result each entry is."""
        first_difference = self.entry_starts[self.colours]
        return np.concatenate([self.columns[:first_difference], self.rows[first_difference:]])


def probes_of(pattern: csr_array, may_difference: bool = True) -> Probes:
    n, crowded = pattern.shape[0], _crowded_columns(pattern)[: None if may_difference else 0]
    colour = _colour_rows(pattern[:, np.setdiff1d(np.arange(n), crowded)])
    colours, (rows, columns) = int(colour.max()) + 1, pattern.nonzero()
    probe_of_column = np.full(n, -1)
    probe_of_column[crowded] = colours + np.arange(len(crowded))
    probe = np.where(probe_of_column[columns] < 0, colour[rows], probe_of_column[columns])
    by_probe = np.argsort(probe, kind="stable")
    return Probes(
        colours,
        len(crowded),
        np.cumsum([0, *np.bincount(colour), *[1] * len(crowded)]),
        np.concatenate([np.argsort(colour, kind="stable"), crowded]),
        np.cumsum([0, *np.bincount(probe, minlength=colours + len(crowded))]),
        rows[by_probe].astype(np.int64),
        columns[by_probe].astype(np.int64),
    )


def _crowded_columns(pattern: csr_array) -> Ints:
    """There are at least as many colours as any column has entries. These are cheaper to take apart."""
    counts = np.bincount(pattern.indices, minlength=pattern.shape[1])
    fullest = np.argsort(-counts, kind="stable")
    return fullest[: np.argmin(counts[fullest] + _DIFFERENCE_COST * np.arange(len(counts)))]


def _colour_rows(pattern: csr_array) -> Ints:
    """Greedily: each row takes the first colour that none of its columns has yet."""
    indices, taken = pattern.indices.tolist(), [0] * pattern.shape[1]  # A bit for each colour.
    colour = []
    for start, end in pairwise(pattern.indptr.tolist()):
        used = 0
        for column in indices[start:end]:
            used |= taken[column]
        free = ~used & (used + 1)
        for column in indices[start:end]:
            taken[column] |= free
        colour.append(free.bit_length() - 1)
    return np.array(colour)
