"""Subset selection for linear least squares.

Along one orbit many terms are nearly collinear, so thresholding a full fit keeps the wrong ones. Whole
subsets are compared instead: forward selection, then swaps for as long as one lowers the error.
"""

import numpy as np

from node_cli.data.dataset import Floats

Subset = frozenset[int]
_RANK_TOLERANCE, _TIE_TOLERANCE = 1e-9, 1e-9


class Regression:
    def __init__(self, columns: Floats, target: Floats) -> None:
        norms = np.linalg.norm(columns, axis=0)
        self.norms = np.where(norms > 0, norms, 1)
        factor = np.asarray(np.linalg.qr(np.column_stack([columns / self.norms, target]), mode="r"))
        self.columns, self.target = factor[:, :-1], factor[:, -1]

    def coefficients(self, subset: Subset) -> Floats:
        chosen, values = sorted(subset), np.zeros(len(self.norms))
        values[chosen] = np.linalg.lstsq(self.columns[:, chosen], self.target, rcond=_RANK_TOLERANCE)[0]
        scaled: Floats = values / self.norms
        return scaled

    def error(self, subset: Subset) -> float:
        return float(np.sum((self.columns @ (self.coefficients(subset) * self.norms) - self.target) ** 2))

    def add_best(self, subset: Subset) -> Subset:
        """Add the column that lowers the error most. A tie goes to the first, which is the simplest term."""
        basis = np.linalg.qr(self.columns[:, sorted(subset)])[0]
        rest = self.columns - basis @ (basis.T @ self.columns)
        lengths = np.linalg.norm(rest, axis=0)
        gains = np.abs(self.target @ rest) / np.where(lengths > _RANK_TOLERANCE, lengths, np.inf)
        gains[sorted(subset)] = -1
        return subset | {int(np.argmax(gains >= gains.max() * (1 - _TIE_TOLERANCE)))}

    def drop_worst(self, subset: Subset) -> Subset:
        return min((subset - {column} for column in sorted(subset, reverse=True)), key=self.error)

    def swap_while_better(self, subset: Subset) -> Subset:
        while subset:
            best = min((self.add_best(subset - {column}) for column in sorted(subset)), key=self.error)
            if not self.error(best) < self.error(subset) * (1 - _TIE_TOLERANCE):
                break
            subset = best
        return subset
