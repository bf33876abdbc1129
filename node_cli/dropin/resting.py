"""Rows at rest, whose steps grow without limit.

torchdiffeq's rows share their steps, so one at rest meets a pulse in time that the others meet, and its
gradient is as accurate as theirs. Here each row has its own.
"""

import math

import numpy as np
from torch import Tensor

from node_cli.ode.solution import Solution
from node_cli.tensors import to_host

_UNEVEN = 3  # Between two rows' longest steps. At fifth order, that is 243 times the error.
_STILL = 1e-7  # A slope, as a share of the largest.
_SLIGHT = 0.01  # A move over the whole solve, as a share of the size.


def rests(y: Tensor, slope: Tensor, span: float, least_size: float) -> bool:
    """Whether an element is still, or a whole row nearly so. Only then is a derivative's own control worth
    its cost, which on a solve of a few steps is half as much again."""
    if slope.numel() != y.numel() or not y.numel():
        return True
    rows = next((length for length in y.shape[:-1] if length > 1), 1)
    speeds, sizes = (np.abs(to_host(each)).reshape(rows, -1) for each in (slope, y))
    moves = (speeds * span > _SLIGHT * (sizes + least_size)).any(1)
    return bool(speeds.min() <= _STILL * speeds.max() or not moves.all())


def step_limit(found: Solution) -> float | None:
    """The longest step of the busiest row; None if no other's is much longer."""
    assert found.longest is not None
    longest = found.longest.tolist()
    if max(longest) <= _UNEVEN * (limit := min(longest)):
        return None
    return float(2 ** (math.ceil(2 * math.log2(limit)) / 2))  # Rounded up, so that its solver is used again.
