"""The constants of step control and event location. The torch and native engines must share them to agree."""

from dataclasses import dataclass

import numpy as np
import torch

SAFETY, MOST_SHRINK, MOST_GROWTH = 0.9, 0.2, 10.0
UNDERFLOW = 8 * float(np.finfo(np.float64).eps)  # Of the time reached; times are always float64.
SLIVER = 1e-9  # A step is stretched by this share of itself rather than leave a sliver before a stop.
NEWTON_ITERATIONS = 10
CROSSING_NODES = 7  # Chebyshev points at which each step's conditions are sampled.
ROOT_ITERATIONS = 60
NODES = (1 - np.cos(np.linspace(0, np.pi, CROSSING_NODES))) / 2
# From samples at the nodes to the coefficients of the polynomial through them, on [-1, 1].
TO_CHEBYSHEV = np.linalg.inv(
    np.cos(np.outer(np.linspace(np.pi, 0, CROSSING_NODES), np.arange(CROSSING_NODES)))
)
TO_POWERS = np.linalg.inv(np.vander(2 * NODES - 1, increasing=True))


@dataclass(frozen=True)
class Precision:
    epsilon: float
    near: float  # Times that differ by less than this share are one time.
    pile_up: float  # Events pile up when their gap is about to fall below this share of the longest.

    def newton_tolerance(self, rtol: float) -> float:
        """As a share of the error tolerance, but never below rounding."""
        return min(0.1, max(0.003, 10 * self.epsilon / max(rtol, self.epsilon)))


PRECISIONS = {
    torch.float64: Precision(2.0**-52, 1e-12, 1e-6),
    torch.float32: Precision(2.0**-23, 1e-6, 2e-3),
}
