"""inaccurate-solve: a much finer solve moves the predictions by enough to matter."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from node_cli.checks.fine_solve import Discrepancy, FineSolve, applies
from node_cli.checks.groups import inward, only, random_move
from node_cli.checks.refinement import sufficient_refinement
from node_cli.checks.rules.coarse_step import rounded_down
from node_cli.data.dataset import TEST, TRAIN, VALIDATION
from node_cli.diagnostic import Code, Diagnostic
from node_cli.ode.accuracy import Refinement
from node_cli.ode.method import Method
from node_cli.tensors import to_host
from node_cli.training.losses import build_targets
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.task import WHOLE, Task


def examine(tasks: Tasks, task: Task, x: Tensor) -> tuple[Diagnostic, Refinement | None] | None:
    """The finding, if there is one, and what would cure it."""
    method = tasks.backend.method
    for check in _checks(tasks, task, x):
        if found := check.discrepancy(method):
            cure = sufficient_refinement(check, method) if method.adaptive else None
            if cure or check.split == TRAIN:  # No solver can follow chaos through a long held-out record.
                return _finding(method, found, cure), cure
    return None


def _checks(tasks: Tasks, task: Task, x: Tensor) -> Iterator[FineSolve]:
    if not applies(tasks):
        return
    yield (check := FineSolve(tasks, TRAIN, task.scope, x))
    if not check.reads_time:
        return
    if (moved := _off_zero(tasks, x)) is not None:
        yield FineSolve(tasks, TRAIN, task.scope, moved)
    for split in (VALIDATION, TEST):  # A pulse may come after the training rows.
        if tasks.dataset.has(split) and build_targets(tasks.loss, tasks.timeline, split).scored.any():
            yield FineSolve(tasks, split, WHOLE, x[: tasks.variables.size])


def _off_zero(tasks: Tasks, x: Tensor) -> Tensor | None:
    """A pulse whose height starts at zero shows in no solve, so such values are also tried elsewhere."""
    variables, values = tasks.variables, to_host(x)
    zeros = np.array(
        [i for i, scalar in variables.scalars.items() if values[i] == scalar.init == 0], np.int64
    )
    if not len(zeros):
        return None
    own = values[: variables.size]
    moved = inward(variables, own, only(zeros, random_move(variables, own, 0)))
    return tasks.backend.placement.tensor(np.append(moved, values[len(own) :]))


def _finding(method: Method, found: Discrepancy, cure: Refinement | None) -> Diagnostic:
    fine = found.fine
    how = f"at rtol {fine.rtol:.2g} and " * method.adaptive + f"in steps of at most {fine.longest_step:.2g}"
    message = (
        f"Solving again {how} moves {found.name} by {found.change:.2g} of its spread, beside residuals of "
        f"{found.residual:.2g}. The fit rests on the solver's error."
    )
    return Diagnostic(Code.INACCURATE_SOLVE, message, _fix(method, fine, cure), "warning", key="solver")


def _fix(method: Method, fine: Method, cure: Refinement | None) -> str:
    if not method.adaptive:
        return "The steps may pass over a pulse in time. Shorten solver.step, or use solver=auto."
    if cure is None:
        return (
            "No finer solve settled. If the system is chaotic, fit short stretches with train.segment; "
            f"else set solver.max_step below {fine.max_step:.2g}, or use dtype=float64."
        )
    return advice(method, cure)


def advice(method: Method, cure: Refinement) -> str:
    return f"Use {settings_of(method, cure)}" + (
        "." if method.automatic else ", or solver=auto, which adapts."
    )


def settings_of(method: Method, cure: Refinement) -> str:
    """As overrides."""
    refined, settings = method.refined(cure), []
    if cure.tightening > 1:
        settings.append(
            f"solver.rtol={refined.rtol:.2g}" + " solver.atol=null" * (method.atol > refined.rtol)
        )
    if refined.max_step < method.max_step:
        settings.append(f"solver.max_step={rounded_down(refined.max_step):g}")
    return " ".join(settings)
