"""A solution at rest gives the step control nothing to measure, though its gradient follows the dynamics.

Its steps grow without limit, so the gradient is wrong and a pulse in time is stepped over. These rules find
that, and give the longest step that a solution in motion takes instead.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from node_cli.ode.method import Method
from node_cli.ode.solution import Solution

_UNEVEN = 3  # Between two rows' longest steps. At fifth order, that is 243 times the error.
_AT_REST = 0.01  # Of the motion from which the relative tolerance applies.


def step_limit(
    method: Method, found: Solution, args: Tensor, solve: Callable[[Tensor], Solution] | None
) -> float | None:
    """None if the steps taken can be trusted. `solve` takes other args, and is given for a gradient."""
    assert found.longest is not None
    longest = found.longest.tolist()
    limit, states = min(longest), found.outputs.shape[1]
    if solve is not None and limit and _is_at_rest(method, found.outputs.view(len(longest), -1, states)):
        nudged = args.clone()
        nudged[:, :states] += _AT_REST * args[:, :states].abs() + args.new_tensor(_small(method, states))
        if (moving := solve(nudged).longest) is not None and moving.all():
            limit = min(limit, moving.min())
    if max(longest) <= _UNEVEN * limit:
        return None
    return 2 ** (math.ceil(2 * math.log2(limit)) / 2)  # Rounded up, so that its solver is used again.


def _small(method: Method, states: int) -> list[float]:
    """The size of each state below which the absolute tolerance takes over."""
    return [min(1.0, atol / (method.rtol or 1.0)) for atol in method.atols(states).tolist()]


def _is_at_rest(method: Method, paths: Tensor) -> bool:
    first, last = paths[0, 0, 0].item(), paths[0, -1, 0].item()
    if abs(last - first) > _AT_REST * (1 + abs(first)):  # Nearly always, and it is quick to see.
        return False
    low, high = torch.aminmax(paths, dim=1)
    usual = high.abs() * _AT_REST + paths.new_tensor(_small(method, paths.shape[2]))
    return bool((high - low < _AT_REST * usual).all())
