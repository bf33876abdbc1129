"""stiff: an explicit method that takes far more steps than `solver=stiff` does in a trial."""

import math
from dataclasses import replace

import numpy as np

from node_cli.checks.probing import at_most, on_torch, with_method
from node_cli.data.dataset import Dataset
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.ode.method import Sensitivity
from node_cli.ode.solution import Solution
from node_cli.training.simulation import simulate
from node_cli.training.tasks.factory import Tasks

SECONDS = 10.0
_SLOW = 2000  # A solve is slow above this many steps a trajectory, beyond those that its rows force.
_SAVING = 5  # The trial must take this many times fewer steps, since an implicit step costs more.
_MOST_TRIAL_STEPS = 20_000


def _trial(tasks: Tasks, dataset: Dataset, steps: float) -> Solution | None:
    found = _trial_or_refusal(tasks, dataset, steps)
    return None if isinstance(found, Diagnostic) else found


def _trial_or_refusal(tasks: Tasks, dataset: Dataset, steps: float) -> Solution | Diagnostic | None:
    """At the model's present values. A system that is too large for the stiff method is refused."""
    variant = with_method if tasks.backend.engine.capabilities.compiled else on_torch
    budget = max(1, int(min(steps, _MOST_TRIAL_STEPS)))
    backend = variant(
        tasks.backend, name="stiff", sensitivity=Sensitivity.BACKPROP, max_steps=budget, step=math.inf
    )
    try:
        with at_most(SECONDS):
            return simulate(tasks.variables.model, dataset, backend).solution
    except DiagnosticError as error:
        if error.diagnostic.key != "solver.name":
            raise
        return error.diagnostic
    return None


def _explicit_only(tasks: Tasks) -> bool:
    """Whether the steps are adaptive, and none can be implicit."""
    method, engine = tasks.backend.method, tasks.backend.engine.capabilities
    may_switch = engine.implicit and method.stiff_tableau
    return method.adaptive and not (may_switch if method.automatic else method.implicit)


def _steps(solution: Solution) -> int:
    return int(solution.counts[:, 1:].sum())


def _finding(tasks: Tasks, evidence: str, trajectory: str | None = None) -> Diagnostic:
    also = " sensitivity=interpolating" if tasks.backend.method.sensitivity == Sensitivity.ADJOINT else ""
    also += "" if tasks.backend.engine.capabilities.implicit else " engine=auto"
    message, fix = f"The system is stiff: {evidence}.", f"Use solver=stiff{also}."
    return Diagnostic(Code.STIFF, message, fix, "warning", key="solver.name", trajectory=trajectory)


def _as_far_as(tasks: Tasks, failure: Diagnostic) -> Dataset:
    """The trajectory that failed, up to the first row past the failure.

    It is kept whole if the observables use diff() or diff2(), which need several rows.
    """
    each = next(each for each in tasks.dataset.trajectories if each.id == failure.trajectory)
    rows = int(np.searchsorted(each.t, failure.t or 0.0, side="right")) + 1
    whole = tasks.variables.model.observation.combine is not None
    return replace(tasks.dataset, trajectories=[each if whole else each.take(slice(rows))])


def after_spent_budget(tasks: Tasks, failure: Diagnostic, budget: int) -> Diagnostic | None:
    method, dataset = tasks.backend.method, _as_far_as(tasks, failure)
    if method.automatic and isinstance(refusal := _trial_or_refusal(tasks, dataset, 1), Diagnostic):
        message = f"The system may be stiff, and solver=auto could not change method. {refusal.message}"
        fix = f"{refusal.fix} Or raise solver.max_steps above {budget}."
        return Diagnostic(Code.STIFF, message, fix, "warning", key="solver.name")
    trial = _trial(tasks, dataset, budget / _SAVING) if _explicit_only(tasks) else None
    if trial is None or failure.t is None:
        return None
    reached = float(trial.end[0]) + dataset.trajectories[0].start
    if reached <= failure.t:
        return None
    evidence = (
        f"{method.base} spent {budget:,} steps to reach t = {failure.t:.6g}, "
        f"and in a trial solver=stiff reached t = {reached:.6g} in {_steps(trial):,}"
    )
    return _finding(tasks, evidence, failure.trajectory)


def when_slow(tasks: Tasks, dataset: Dataset, steps: float) -> Diagnostic | None:
    """`steps` counts a solve's accepted and rejected steps. The trial runs only if they are many."""
    method, count = tasks.backend.method, len(dataset.trajectories)
    forced = sum(len(each) + each.span / method.max_step for each in dataset.trajectories)
    if not _explicit_only(tasks) or steps < _SAVING * forced + _SLOW * count:
        return None
    trial = _trial(tasks, dataset, steps / count / _SAVING)
    if trial is None or trial.failed:
        return None
    return _finding(
        tasks, f"{method.base} takes {steps:,.0f} steps, and in a trial solver=stiff took {_steps(trial):,}"
    )


def after_unstable_steps(tasks: Tasks, failure: Diagnostic) -> Diagnostic | None:
    """coarse-step, if an implicit method gets past the time at which fixed steps failed."""
    trial = _trial(tasks, _as_far_as(tasks, failure), _SLOW)
    if trial is None or trial.failed:
        return None
    message = "The fixed step is too long to be stable: in a trial, solver=stiff got past that time."
    fix = "Shorten solver.step, or let the solver choose its steps with solver=stiff."
    return Diagnostic(Code.COARSE_STEP, message, fix, "warning", key="solver.step")
