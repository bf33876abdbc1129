"""inaccurate-solve, at the end of a fit: the standard errors rest on the error of the solver's derivative.

Across the jumps of a relaxation oscillator, a solution can be right and its derivative wrong many times over.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from node_cli.checks.fine_solve import TIGHTENING, applies, tightest
from node_cli.checks.groups import is_custom
from node_cli.checks.probing import tasks_on
from node_cli.checks.rules.inaccurate_solve import advice
from node_cli.data.dataset import TRAIN, Floats
from node_cli.diagnostic import Code, Diagnostic
from node_cli.ode.accuracy import Refinement
from node_cli.ode.method import Method
from node_cli.tensors import to_host
from node_cli.training.config import LOSSES_WITH_ERRORS
from node_cli.training.cost import FEW_STATES, Way
from node_cli.training.linearisation import Linearisation
from node_cli.training.review import Review
from node_cli.training.tasks.factory import Tasks
from node_cli.training.uncertainty import normal_equations, prior_spreads

_MATTERS = 1.1  # A factor on a standard error.
_UNDETERMINED = 0.5  # A standard error, as a share of the value's size. A larger one's digits mean little.
_MOST_CELLS = 1e6  # Of the Jacobian of a model with a network.
_LOOSER = Refinement(1 / 3)  # To compare with, where rounding allows nothing tighter.


def rough_derivative(tasks: Tasks, review: Review) -> tuple[Diagnostic, Refinement | None] | None:
    """The finding, if there is one, and what may cure it. Every rank must call it."""
    if not _is_worth_checking(tasks, review) or review.equations is None:
        return None
    method, cure = tasks.backend.method, tightest(tasks.backend.method, tasks.backend.placement.dtype)
    other = replace(method.refined(cure if cure.tightening >= 2 else _LOOSER), max_steps=None)
    task = tasks_on(tasks, replace(tasks.backend, method=other)).get(TRAIN, review.task.scope)
    if (equations := normal_equations(task, review.x)) is None:
        return None
    own, others = (_spreads(review, each) for each in (review.equations, equations))
    sizes = np.maximum(np.abs(to_host(review.x)), review.task.space.scale)
    factor, name = 1.0, ""
    for each, error in review.uncertainty.stderr.items():
        place = task.variables.listed[each]
        ratio = float(others[place] / own[place]) if own[place] else math.nan
        if ratio > 0 and min(1, ratio) * error < _UNDETERMINED * sizes[place]:
            factor, name = max((factor, name), (max(ratio, 1 / ratio), each))
    if factor < _MATTERS:
        return None
    message = (
        f"Solving again at rtol {other.rtol:.2g} changes the standard error of {name} by a factor of "
        f"{factor:.3g}. The derivatives rest on the solver's error, so the values may be off too."
    )
    fix = _advice(method, cure, tasks.backend.placement.dtype)
    finding = Diagnostic(Code.INACCURATE_SOLVE, message, fix, "warning", key="solver")
    return finding, cure if cure.tightening >= 2 else None


def _advice(method: Method, cure: Refinement, dtype: torch.dtype) -> str:
    if dtype != torch.float64 and cure.tightening < TIGHTENING:
        return "Use dtype=float64, with a solver.rtol of 1e-9 or so."
    if cure.tightening < 2:
        return (
            "Rounding allows no tighter tolerance. Try another solver, or fit a shorter stretch of the data."
        )
    return advice(method, cure)


def _is_worth_checking(tasks: Tasks, review: Review) -> bool:
    """It costs one more Jacobian. One that is taken from differences has its error measured already."""
    task = review.task
    if not (applies(tasks) and tasks.backend.method.adaptive and tasks.loss.name in LOSSES_WITH_ERRORS):
        return False
    # A module's network may have buffers, which are those of the latest point until the fit is judged.
    small = task.residuals * len(task.space) <= _MOST_CELLS and not is_custom(task.variables.model)
    if not (
        (small or task.space.named.all()) and task.variables.listed and task.workload.states <= FEW_STATES
    ):
        return False
    is_exact = task.workload.way == Way.EXACT
    return is_exact and review.near_minimum and not review.exact and bool(review.uncertainty.stderr)


def _spreads(review: Review, equations: Linearisation) -> Floats:
    """The standard errors, but for the size of the noise."""
    return np.sqrt(np.abs(to_host(equations.variances(prior_spreads(review.task, review.x, equations)))))
