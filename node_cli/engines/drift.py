"""When a state that is solved backward has strayed too far for its gradient to be trusted."""

from node_cli.diagnostic import Code, Diagnostic, Severity
from node_cli.ode.method import Method
from node_cli.ode.problem import Floats

_TOLERANCES, _FIXED_STEP_SHARE = 200, 1e-3


def drift_limit(method: Method, size: Floats) -> Floats:
    return _TOLERANCES * method.atol + size * (
        _TOLERANCES * method.rtol if method.adaptive else _FIXED_STEP_SHARE
    )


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
