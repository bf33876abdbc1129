"""noisy-start: results that the noise of the samples at which solves begin has spoilt."""

import numpy as np

from node_cli.diagnostic import Code, Diagnostic, summarised
from node_cli.runner.build.assembly import Setup
from node_cli.tensors import to_host
from node_cli.training.auto.noise import noisy_states
from node_cli.training.misfit import Grade
from node_cli.training.review import Review
from node_cli.training.tasks.fit import Fit
from node_cli.training.variables import Variables

_NUDGE, _AMPLIFIES = 1e-4, 30.0  # A share of a state's size, and a factor by which it grows.


def noisy_start(setup: Setup, review: Review, horizon: int | None) -> Diagnostic | None:
    """Only named parameters have a true value to miss."""
    task = review.task
    if not (isinstance(task, Fit) and task.variables.has_parameters and (states := noisy_states(task))):
        return None
    if task.segments is not None:
        return None if task.scope.free_starts else _in_segments(setup, horizon)
    if not task.variables.estimate_start:
        return _taken_as_exact(setup, task, states) if review.near_minimum else None
    fits = review.grade < Grade.IMPERFECT and review.near_minimum
    # Standard errors allow for the noise of a fitted start, however much it grows.
    return None if fits and review.uncertainty.stderr else _amplified(task, review)


def _in_segments(setup: Setup, horizon: int | None) -> Diagnostic:
    message = (
        "Each segment starts from a noisy sample that is taken as exact. That biases the parameters, often "
        "by several standard errors, and most of all those that damp or smooth."
    )
    if horizon:
        fix = "There were too many starts to fit. Fit less of the record, with dataset.rows, and compare."
    elif setup.config.optimizer.name == "auto" and not setup.config.train.stages:
        unset = "train.segment" + " and train.batch_size" * bool(setup.config.train.batch_size)
        fix = f"Leave out {unset}. Training then ends on whole trajectories, or on chaos fits the starts."
    else:
        fix = "End with a stage on whole trajectories, or use optimizer=auto with no segment or stages."
    return Diagnostic(Code.NOISY_START, message, fix, "warning")


def _taken_as_exact(setup: Setup, task: Fit, states: list[int]) -> Diagnostic | None:
    model, given = setup.model, task.variables.index
    fitted = Variables(model, setup.dataset, task.backend.placement, estimate_start=True).index
    exact = {model.layout.initial[column - model.layout.first_initial] for _, column in fitted.keys() - given}
    if not (names := [name for state in states if (name := model.observation.states[state]) in exact]):
        return None
    message = (
        f"The first sample of {summarised(names)} is noisy, but is taken as exact. Its error passes into "
        "the parameters, and the standard errors do not allow for it."
    )
    fix = "Set train.estimate_start=true, or give the state an init if its start is known."
    return Diagnostic(Code.NOISY_START, message, fix, "warning")


def _amplified(task: Fit, review: Review) -> Diagnostic | None:
    if (growth := _growth(task, review)) < _AMPLIFIES:
        return None
    message = (
        f"The start is fitted to a noisy first sample, and the model amplifies an error in it {growth:,.0f} "
        "times. So that noise may have decided the parameters."
    )
    fix = (
        "Give the state's init as a formula with a few parameters. Or, where the state is known to be "
        "empty, as ahead of a front, set the first sample to exactly 0, which is then kept. On chaos, "
        "fit less of the record."
    )
    return Diagnostic(Code.NOISY_START, message, fix, "warning")


def _growth(task: Fit, review: Review) -> float:
    """The largest change of the residuals at a later sample, over that at the first, as the starts move."""
    nudge = _NUDGE * np.random.default_rng(0).standard_normal(len(review.x)) * task.variables.start_sizes()
    moves = (task.backend.placement.tensor(to_host(review.x) + way * nudge) for way in (1, -1))
    if review.errors is None or (moved := next(filter(None, map(task.errors, moves)), None)) is None:
        return 0.0
    changes = np.sqrt(np.nansum((moved.values - review.errors.values) ** 2, 1))
    rows = task.timeline.start_rows
    first = float(changes[np.where(rows < len(changes), rows, task.timeline.offsets[:-1])].max())
    return float(changes.max()) / first if first else 0.0
