"""When a state that is solved backward has strayed too far for its gradient to be trusted."""

import numpy as np

from node_cli.diagnostic import Code, Diagnostic, Severity
from node_cli.ode.method import Method
from node_cli.ode.problem import Floats

_TOLERANCES, _FIXED_STEP_SHARE = 200, 1e-3


def drifted(method: Method, distance: Floats, size: Floats) -> list[tuple[int, float]]:
    """The first row that has strayed too far, if any, and by how much. Columns are states."""
    atol = method.atols(size.shape[1])
    distance, size = distance[:, : len(atol)], size[:, : len(atol)]
    share = _TOLERANCES * method.rtol if method.adaptive else _FIXED_STEP_SHARE
    # States are compared in units of their tolerances, since one of them may be passing through zero.
    limit = atol * (_TOLERANCES + share * (size / atol).max(1, keepdims=True))
    rows = np.flatnonzero(~(distance <= limit).all(1))
    return [(int(row), float(distance[row, np.argmax(distance[row] / atol)])) for row in rows[:1]]


def drift_finding(distance: float, t: float, trajectory: str, severity: Severity = "warning") -> Diagnostic:
    return Diagnostic(
        Code.ADJOINT_DRIFT,
        f"Solved backward, the state is {distance:.3g} away from the forward solution, "
        "so the gradient of sensitivity=adjoint may be wrong.",
        "Use sensitivity=interpolating or sensitivity=checkpoint, which never solve the state backward.",
        severity,
        phase="backward",
        t=float(t),
        trajectory=str(trajectory),
    )
