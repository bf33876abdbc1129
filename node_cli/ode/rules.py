"""The constants of step control and event location, which the torch engine and the C core share.

docs/numerics.md has the equations that they appear in.
"""

from dataclasses import dataclass

import numpy as np
import torch

SAFETY, MIN_FACTOR, MAX_FACTOR = 0.9, 0.2, 10.0  # On the change of the step size.
UNDERFLOW_RATIO = 8 * float(np.finfo(np.float64).eps)  # The shortest step over the time, a float64.
SLIVER = 1e-9  # A step is stretched by up to this share of itself, rather than stop just short of a tstop.
NEWTON_ITERATIONS = 10
STIFF_H_RHO = 2.0  # dopri5 is stable up to 3.3. A mode that it resolves has less than 1.
STIFF_PATIENCE = 15  # The steps that must speak for a change of method.
STIFF_TEST_GAP = 8  # While none has, only one step in this many is tested.
STIFF_LEAST_GAIN = 50  # The explicit steps that are left must cost as much as this many stiff ones.
MOST_SMALL_STATES = 16  # Up to here, every step has a dense Jacobian of its own, on every engine alike.
MOST_TORCH_STIFF_STATES = 1000  # Its Jacobians are dense, and take a backward pass for each row.
MOST_STEADY_STATES = 2000  # The test for rest takes the singular values of a dense Jacobian.
MOST_FACTOR_ENTRIES = 10_000_000  # In L and U together.
MOST_RANK = 64  # Of a term beside a sparse Jacobian, such as a mean's or a narrow layer's.
MOST_SUPERNODE_WIDTH = 16  # Wider ones are split, since their triangles are not taken in vectors.
MOST_FACTOR_USES = 20  # Steps, or in a reverse sweep stages, that one factorisation serves.
MOST_STEP_MISMATCH = 0.25  # The share by which a step may differ from the one that its factors were made for.
LEAST_NEWTON_SHARE = 0.1  # Of its last correction, that is taken to be left however fast Newton converges.
MOST_REFINEMENTS = 20
BACKWARD_ROUNDINGS = 100  # A residual within so many roundings of its terms is as small as it can get.
# Of the perturbation that controls the steps of a derivative:
AT_REST = 1.0  # A state rests if its slope would move it by less than this many tenths of its size in all.
UNSEEN = 1e-4  # If the solution has less than this share of its error, it is held to the full tolerance.
SAFE_ERROR = 0.25  # Below this error, steps go without it,
MOST_SAFE_GROWTH, MOST_UNPERTURBED_STEPS = 4.0, 15  # until they are so much longer, or so many.
WATCHED_STEPS = 16  # All of so many carry it, after an explicit step that it has limited.
PUSH = 0.5  # In tolerances, before any other explicit step that carries it.
MOST_REFUSALS = 16  # In a row, after which it is overruled.
LARGEST_PERTURBATION = 1e8
CROSSING_NODES = 7  # Chebyshev points at which each step's conditions are sampled.
ROOT_ITERATIONS = 60
NODES = (1 - np.cos(np.linspace(0, np.pi, CROSSING_NODES))) / 2
# From values at the nodes to the coefficients of the polynomial through them, on [-1, 1].
TO_CHEBYSHEV = np.linalg.inv(
    np.cos(np.outer(np.linspace(np.pi, 0, CROSSING_NODES), np.arange(CROSSING_NODES)))
)
TO_POWERS = np.linalg.inv(np.vander(2 * NODES - 1, increasing=True))


def stiff_step_cost(states: int) -> float:
    """Roughly, in explicit steps, with a dense Jacobian: Newton, a VJP for each state, and the LU."""
    return 3 + states / 2 + states**2 / 100


@dataclass(frozen=True)
class Precision:
    epsilon: float
    same_time: float  # Times that differ by less than this share count as equal.
    zeno_ratio: float  # Events are Zeno when their next gap would be below this share of the longest.

    def newton_tolerance(self, rtol: float) -> float:
        """As a share of the error tolerance, but never below rounding."""
        return min(0.1, max(0.003, 10 * self.epsilon / max(rtol, self.epsilon)))

    def perturbation_rtol(self, rtol: float, atol: float) -> float:
        """It stands for a disturbance by a tenth of each state's size."""
        return min(0.1, 10 * max(rtol, min(atol, 1e-4), 100 * self.epsilon))


PRECISIONS = {
    torch.float64: Precision(2.0**-52, 1e-12, 1e-6),
    torch.float32: Precision(2.0**-23, 1e-6, 2e-3),
}
