"""What a run reports about the point that it ended on."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from torch import Tensor

from node_cli.checks.rules.late_start import late_start
from node_cli.data.dataset import SPLITS, TRAIN
from node_cli.diagnostic import Code, Diagnostic
from node_cli.runner.build.assembly import Setup
from node_cli.runner.tables import error_metrics
from node_cli.runner.train.judgement import horizon_time, judge, lost_attractor
from node_cli.runs.result import Result
from node_cli.training.added import further_terms
from node_cli.training.config import LOSSES_WITH_ERRORS
from node_cli.training.hidden_starts import with_test_starts
from node_cli.training.loop import Trainer
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.review import Review, StopReason
from node_cli.training.simulation import Simulation, failure_finding, simulate
from node_cli.training.tasks.fit import Fit
from node_cli.training.tasks.likelihood import LikelihoodFit
from node_cli.training.tasks.task import Scope, Task
from node_cli.training.uncertainty import Uncertainty


@dataclass(frozen=True)
class Conclusion:
    task: Task
    x: Tensor
    gradient: Tensor | None
    simulation: Simulation
    scored: Simulation  # The same, unless only segments can be predicted.
    findings: list[Diagnostic]
    stuck: Stuck | None  # Set if the loss or its gradient is not finite there.


def conclude(setup: Setup, trainer: Trainer, review: Review, result: Result) -> Conclusion:
    """Fills in the result, as far as that point can be solved, and leaves the model at it."""
    variables, task, x = setup.variables, review.task, review.x
    evaluation = task.gradient(x)
    sound = (
        evaluation.finite and evaluation.gradient is not None and bool(evaluation.gradient.isfinite().all())
    )
    has_errors = sound and setup.config.loss.name in LOSSES_WITH_ERRORS
    errors = review.reported_uncertainty if has_errors else Uncertainty()
    judged = list(judge(setup, trainer, review, errors)) if sound else []
    if sound and not review.near_minimum:
        errors = Uncertainty()
    reason = review.stop_reason if sound else StopReason.FAILED_SOLVES
    result.converged, result.stop_reason = reason.converged, reason.value
    result.horizon = horizon_time(setup, trainer.horizon) if trainer.horizon else None
    result.terms = further_terms(task, x) if sound else {}
    if sound and not trainer.horizon:
        _add_likelihood(setup, x, result, errors.without_effect)
    if trainer.validation:
        result.validation_loss = trainer.validate(x)
    trainer.prime()  # A module's random draws must not depend on how much judging there was to do.
    variables.write(x)
    dataset, doubts = with_test_starts(
        setup.model, setup.dataset, setup.backend, setup.config.dataset, setup.config.loss
    )
    simulation = simulate(setup.model, dataset, setup.backend, log_events=True)
    scored = _in_segments(setup, review, simulation) if trainer.horizon and sound else simulation
    if trainer.horizon and sound and Code.POOR_FIT not in [f.code for f in judged if f.severity != "advice"]:
        judged += lost_attractor(simulation, scored)
    values, slopes = (
        x.tolist(),
        evaluation.gradient.tolist() if sound and evaluation.gradient is not None else None,
    )
    result.loss, result.outcomes = evaluation.loss, dict(Counter(simulation.outcomes()))
    result.metrics = {
        name: error_metrics(scored, split, setup.config.loss) for split, name in enumerate(SPLITS)
    }
    result.parameters = {
        name: {"value": values[i], "stderr": errors.stderr.get(name), "gradient": slopes and slopes[i]}  # type: ignore[dict-item]
        for name, i in variables.listed.items()
    }
    result.correlations = errors.correlations  # type: ignore[assignment]
    late = late_start(setup.config.model, setup.config.dataset, simulation)
    findings = [*evaluation.findings, *_with_likely_cause(judged, late), *doubts]
    if sound and simulation.schedule and simulation.solution and simulation.solution.failed:
        findings.append(
            replace(failure_finding(simulation.solution, simulation.schedule), severity="warning")
        )
    stuck = None if sound else Stuck(task, x, evaluation)
    return Conclusion(task, x, evaluation.gradient, simulation, scored, findings, stuck)


def _add_likelihood(setup: Setup, x: Tensor, result: Result, idle: list[str]) -> None:
    """Of whole trajectories. Every trained value counts as a parameter: weights and fitted starts too."""
    task, x = setup.tasks.get(), x[: setup.variables.size]
    if isinstance(task, LikelihoodFit) and math.isfinite(nll := task.nll(x)):
        count = len(x) - sum(_is_unused(task, x, setup.variables.listed[name], nll) for name in idle)
        result.nll, result.measurements = nll, task.terms
        result.counts = int((task.targets.scored & task.measurements.where("discrete")).sum())
        result.aic, result.bic = 2 * nll + 2 * count, 2 * nll + math.log(task.terms) * count


def _is_unused(task: LikelihoodFit, x: Tensor, place: int, nll: float) -> bool:
    """As when a sweep's equation leaves it out. One that is only idle here has still been chosen."""
    space, moved = task.space, x.clone()
    for factor in (1e-3, 1, 1e3):
        moved[place] = min(max(factor * space.scale[place], space.low[place]), space.high[place])
        if task.nll(moved) != nll:
            return False
    return True


def _with_likely_cause(judged: list[Diagnostic], cause: Diagnostic | None) -> list[Diagnostic]:
    """Its fix comes first in that of a poor fit, which is the one that the verdict shows."""
    if cause is None:
        return judged
    lead = f"{cause.message} {cause.fix} Otherwise:"
    return [*(replace(f, fix=f"{lead} {f.fix}") if f.code == Code.POOR_FIT else f for f in judged), cause]


def _in_segments(setup: Setup, review: Review, whole: Simulation) -> Simulation:
    """Held-out segments start on their data, since no start was fitted for them."""
    timeline, values = whole.timeline, np.column_stack([whole.states, whole.observables])
    measured = np.isfinite(timeline.columns(setup.model.observation.names)).any(1) & ~timeline.skipped
    for split in np.unique(timeline.split[measured]).tolist():
        task = review.task if split == TRAIN else setup.tasks.get(split, Scope(review.task.scope.segment))
        assert isinstance(task, Fit)
        x = review.x if split == TRAIN else task.start_from(review.x[: setup.variables.size])
        found = task.states_and_observables(x)
        values[task.sampled] = np.nan if found is None else found[task.sampled]
    states, observables = np.hsplit(values, [len(setup.model.states)])
    return replace(whole, states=states, observables=observables)


def count_starts(starts: pd.DataFrame, task: Task, result: Result) -> None:
    losses = starts["loss"].to_numpy()
    best = float(losses.min())
    result.starts = len(losses)
    result.starts_at_best = int((losses <= best + task.indifference(best)).sum()) if np.isfinite(best) else 0


def starts_frame(trainer: Trainer, failed: bool) -> pd.DataFrame:
    """The table of starts.csv. A parameter with the name of another column gets the suffix " (parameter)"."""
    finishes = [*trainer.finishes, trainer.finish(failed)[0]]
    leading = ["start", "loss", *["validation_loss"] * trainer.planner.has_validation, "steps", "stop_reason"]
    names = [f"{name} (parameter)" if name in leading else name for name in trainer.variables.listed]
    rows = [[*(getattr(each, column) for column in leading), *each.values] for each in finishes]
    return pd.DataFrame(rows, columns=[*leading, *names])
