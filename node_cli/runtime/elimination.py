"""The symbolic part of a sparse LU: an order that keeps the fill small, and the entries that fill in.

core/sparse_lu.h does the arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from node_cli.ode.problem import Ints
from node_cli.ode.rules import MOST_SUPERNODE_WIDTH

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_LEAST_BLOCK = 24  # Entries. Fewer are quicker one by one than gathered into vectors.


@dataclass(frozen=True)
class Elimination:
    firsts: Ints  # Each supernode's first pivot, and then the number of pivots.
    order: Ints  # The unknown of each pivot.
    starts: Ints  # Of each pivot's part of `later`.
    later: Ints  # The unknowns that each pivot is joined to, in the order of their own pivots.

    @property
    def size(self) -> int:
        """Of a stored matrix."""
        return len(self.order) + 2 * len(self.later)

    @property
    def products(self) -> float:
        """That a factorisation takes."""
        return float(np.square(np.diff(self.starts), dtype=float).sum())

    def positions(self, rows: Ints, columns: Ints) -> Ints:
        """Where these entries are stored: the diagonal, then below it by columns, then above it by rows."""
        n, rank = len(self.order), np.argsort(self.order)
        i, j = rank[rows], rank[columns]
        keys = np.repeat(np.arange(n), np.diff(self.starts)) * n + rank[self.later]
        found = np.searchsorted(keys, np.minimum(i, j) * n + np.maximum(i, j))
        return np.where(i == j, i, n + found + (i < j) * len(self.later))


def eliminate(pattern: csr_array, most_entries: int) -> Elimination | None:
    """For the pattern and its transpose together. None if the factors would have more entries than that."""
    from scipy.sparse import triu

    joined = (pattern + pattern.T).tocsr()
    order = _minimum_degree(joined)
    upper = triu(joined[order][:, order], 1, "csr")
    starts, indices = upper.indptr.tolist(), upper.indices.tolist()
    inherited: dict[int, set[int]] = {}
    columns, entries = [], len(order)
    for k in range(len(order)):
        # A pivot joins all its neighbours, so it hands them on to the first: its parent in the tree.
        column = inherited.pop(k, set())
        column.update(indices[starts[k] : starts[k + 1]])
        columns.append(np.sort(np.fromiter(column, np.intc, len(column))))
        if (entries := entries + 2 * len(column)) > most_entries:
            return None
        if column:
            column.remove(parent := int(columns[-1][0]))
            inherited[parent] = column | inherited[parent] if parent in inherited else column
    return _in_supernodes(order, columns)


def _in_supernodes(order: Ints, columns: list[NDArray[np.intc]]) -> Elimination:
    """A pivot whose column is its parent and then its parent's column is moved to just before that parent."""
    runs: dict[int, list[int]] = {}  # By their last pivots.
    for k, column in enumerate(columns):
        run = runs.setdefault(k, [])
        run.append(k)
        if len(column) and (parent := int(column[0])) not in runs and len(columns[parent]) == len(column) - 1:
            runs[parent] = runs.pop(k)
    pivots, widths = [], []
    for last, run in sorted(runs.items()):
        pivots += run
        is_block = len(run) * (len(columns[last]) + len(run) // 2) >= _LEAST_BLOCK
        parts = -(-len(run) // MOST_SUPERNODE_WIDTH) if is_block else len(run)
        widths += [(len(run) + part) // parts for part in range(parts)]
    rank, order = np.argsort(pivots), order[pivots]
    later = np.concatenate([np.sort(rank[columns[k]]) for k in pivots])
    return Elimination(
        np.cumsum([0, *widths]), order, np.cumsum([0, *(len(columns[k]) for k in pivots)]), order[later]
    )


def _minimum_degree(joined: csr_array) -> Ints:
    """Liu's multiple minimum degree. As in AMD, unknowns that are joined to very many are simply put last."""
    from scipy.sparse import csc_matrix, identity
    from scipy.sparse.linalg import spilu

    crowded = np.diff(joined.indptr) > 10 * np.sqrt(joined.shape[0])
    rest = np.flatnonzero(~crowded)
    if len(rest):
        # SciPy orders only as a part of factorising. A factorisation that drops everything costs little more.
        matrix = csc_matrix(joined[rest][:, rest] + 1e9 * identity(len(rest)))
        matrix.indices, matrix.indptr = matrix.indices.astype(np.intc), matrix.indptr.astype(np.intc)
        options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        rest = rest[np.argsort(spilu(matrix, drop_tol=0.5, fill_factor=1, **options).perm_c)]
    return np.concatenate([rest, np.flatnonzero(crowded)])
