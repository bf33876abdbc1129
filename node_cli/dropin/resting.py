"""torchdiffeq's rows share their steps, so one at rest meets a pulse in time that the others meet.

Here each row has its own, and those of a row at rest grow without limit.
"""

import math

from node_cli.ode.solution import Solution

_UNEVEN = 3  # Between two rows' longest steps. At fifth order, that is 243 times the error.


def step_limit(found: Solution) -> float | None:
    """The longest step of the busiest row; None if no other's is much longer."""
    assert found.longest is not None
    longest = found.longest.tolist()
    if max(longest) <= _UNEVEN * (limit := min(longest)):
        return None
    return float(2 ** (math.ceil(2 * math.log2(limit)) / 2))  # Rounded up, so that its solver is used again.
