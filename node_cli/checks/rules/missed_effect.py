"""wrong-gradient, at the end of a fit: an effect of a module's parameter that autograd does not see.

The usual cause is a jump, as of `torch.where`, whose time depends on the parameter.
"""

import math

import torch
from torch import Tensor

from node_cli.checks.groups import groups_of, is_custom, place_of_group
from node_cli.diagnostic import Code, Diagnostic
from node_cli.tensors import widened
from node_cli.training.misfit import NEGLIGIBLE
from node_cli.training.review import Review

_MOST_PARAMETERS, _MATTERS = 12, 0.1


def missed_effect(review: Review) -> Diagnostic | None:
    """Every rank must call it."""
    variables = review.task.variables
    if not is_custom(variables.model) or not variables.listed or review.equations is None:
        return None
    listed = [(name, i) for name, i in variables.listed.items() if i < variables.shared][:_MOST_PARAMETERS]
    found = ((_missed(review, i, review.equations.column(i)), name, i) for name, i in listed)
    missed, name, position = max(found, default=(0.0, "", 0))
    if missed < _MATTERS:
        return None
    message = (
        f"The gradient is off by {missed:.0%} of the effect that {name} has on the fit, so the values and "
        "their standard errors may be wrong."
    )
    fix = (
        "If the module jumps, as with torch.where or sign, make the jump an event, or use model=equations, "
        "which follows such switches. Otherwise run node-check."
    )
    group = next(each for each in groups_of(variables) if position in each.positions)
    place = place_of_group(variables.model, group)
    return Diagnostic(Code.WRONG_GRADIENT, message, fix, "warning", *place, tensor=name)


def _missed(review: Review, position: int, column: Tensor) -> float:
    """The Jacobian's column against central differences. It is zero where those cannot be trusted."""
    task, x, equations = review.task, review.x, review.equations
    assert equations is not None
    if review.errors is None or not equations.diagonal[position] > 0 or not review.errors.unexplained:
        return 0.0
    # The step moves the residuals by one standard deviation of the noise, or well above the solver's error.
    (squares,) = task.ranks.sum(equations.residuals.square().sum())
    share = max(1 / task.residuals, NEGLIGIBLE / review.errors.unexplained)
    step = torch.zeros_like(widened(x))
    step[position] = math.sqrt(share * float(squares / equations.diagonal[position]))
    above, below = (task.value(x + sign * step.to(x)) for sign in (1, -1))
    if above.errors is None or below.errors is None or not (above.finite and below.finite):
        return 0.0
    up, down = map(equations.jacobian.residuals_at, (above.errors, below.errors))
    slope, bend = (up - down) / 2, up + down - 2 * equations.residuals
    parts = torch.stack([slope, slope - column * step[position], bend]).square().sum(1)
    effect, error, roughness = task.ranks.sum(parts)[0].sqrt().tolist()
    return error / effect if error > 2 * roughness and effect > 0 else 0.0
