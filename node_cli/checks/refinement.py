"""Looks for a cheap way to solve that agrees with a much finer one."""

from node_cli.checks.fine_solve import FineSolve, tightest
from node_cli.ode.accuracy import Refinement
from node_cli.ode.method import Method

_ROUNDS = 3
_RUNG, _MARGIN = 2.0, 3.0  # Between the longest steps that are tried, and below the longest that passed.


def sufficient_refinement(check: FineSolve, method: Method) -> Refinement | None:
    """None if no solve within reach settles, as on a long stretch of chaos."""
    total = Refinement()
    for _ in range(_ROUNDS):
        refined = method.refined(total)
        if check.residuals(refined) is None:
            return None
        if (found := check.discrepancy(refined)) is None:
            return total
        if (cure := _cure(check, refined, found.fine)) is None:
            return None
        total = total.then(cure)
    return None


def _cure(check: FineSolve, method: Method, fine: Method) -> Refinement | None:
    def passes(refinement: Refinement) -> bool:
        refined = method.refined(refinement)
        return check.residuals(refined) is not None and check.beside(refined, fine) is None

    tighter = tightest(method, check.dtype)
    if tighter.tightening > 1 and passes(tighter):
        return tighter
    # From short steps to long ones, so that one that hits a pulse by luck does not end the search.
    step = fine.max_step
    if not passes(Refinement(max_step=step)):
        return None
    while step * _RUNG < min(check.span, method.max_step) and passes(Refinement(max_step=step * _RUNG)):
        step *= _RUNG
    return Refinement(max_step=step / _MARGIN)
