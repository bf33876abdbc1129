"""Why a fit that stopped against points that cannot be solved could not go on."""

import torch

from node_cli.diagnostic import Diagnostic
from node_cli.training.review import Review

_SHARES = (1e-4, 1e-2, 0.1, 0.3, 1.0)  # Of its size, by which the value that moves most is moved.


def failure_ahead(review: Review) -> Diagnostic | None:
    """That of the nearest point downhill whose solve fails."""
    task, x = review.task, review.x
    if (gradient := task.gradient(x).gradient) is None:
        return None
    low, high = (task.backend.placement.tensor(each) for each in (task.space.low, task.space.high))
    sizes, is_held = torch.where(x == 0, 1, x.abs()), torch.where(gradient > 0, x <= low, x >= high)
    slopes = gradient * sizes * ~is_held
    if not (steepest := slopes.abs().max()) > 0:
        return None
    for share in _SHARES:
        if not (there := task.value((x - share * sizes * slopes / steepest).clamp(low, high))).finite:
            return there.failure
    return None
