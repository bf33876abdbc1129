"""What a run reports about the point that it ended on."""

from collections import Counter
from dataclasses import dataclass, replace

import pandas as pd
from torch import Tensor

from node_cli.checks.rules.late_start import late_start
from node_cli.data.dataset import SPLITS
from node_cli.diagnostic import Diagnostic
from node_cli.runner.build.assembly import Setup
from node_cli.runner.tables import error_metrics
from node_cli.runner.train.judgement import horizon_time, judge
from node_cli.runs.result import Result
from node_cli.training.loop import Trainer
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.review import Review, StopReason
from node_cli.training.simulation import Simulation, failure_finding, simulate
from node_cli.training.tasks.task import Task
from node_cli.training.uncertainty import Uncertainty


@dataclass(frozen=True)
class Conclusion:
    task: Task
    x: Tensor
    gradient: Tensor | None
    simulation: Simulation
    findings: list[Diagnostic]
    stuck: Stuck | None  # Set if the loss or its gradient is not finite there.


def conclude(setup: Setup, trainer: Trainer, review: Review, result: Result) -> Conclusion:
    """Fills in the result, as far as that point can be solved, and leaves the model at it."""
    variables, task, x = setup.variables, review.task, review.x
    evaluation = task.gradient(x)
    sound = (
        evaluation.finite and evaluation.gradient is not None and bool(evaluation.gradient.isfinite().all())
    )
    least_squares = sound and setup.config.loss.name in ("mse", "log")
    errors = review.uncertainty if least_squares else Uncertainty()
    judged = list(judge(setup, trainer, review, errors)) if sound else []
    if sound and not review.near_minimum:
        errors = Uncertainty()
    reason = review.stop_reason if sound else StopReason.FAILED_SOLVES
    result.converged, result.stop_reason = reason.converged, reason.value
    result.horizon = horizon_time(setup, trainer.horizon) if trainer.horizon else None
    if trainer.validation:
        result.validation_loss = trainer.validate(x)
    variables.write(x)
    simulation = simulate(setup.model, setup.dataset, setup.backend, log_events=True)
    values, slopes = (
        x.tolist(),
        evaluation.gradient.tolist() if sound and evaluation.gradient is not None else None,
    )
    result.loss, result.outcomes = evaluation.loss, dict(Counter(simulation.outcomes()))
    result.metrics = {name: error_metrics(simulation, split) for split, name in enumerate(SPLITS)}
    result.parameters = {
        name: {"value": values[i], "stderr": errors.stderr.get(name), "gradient": slopes and slopes[i]}  # type: ignore[dict-item]
        for name, i in variables.listed.items()
    }
    result.correlations = errors.correlations  # type: ignore[assignment]
    findings = [*evaluation.findings, *judged, *filter(None, [late_start(setup.config, simulation)])]
    if sound and simulation.schedule and simulation.solution and simulation.solution.failed:
        findings.append(
            replace(failure_finding(simulation.solution, simulation.schedule), severity="warning")
        )
    return Conclusion(
        task, x, evaluation.gradient, simulation, findings, None if sound else Stuck(task, x, evaluation)
    )


def starts_frame(trainer: Trainer, failed: bool) -> pd.DataFrame:
    """The table of starts.csv. A parameter with the name of another column gets the suffix " (parameter)"."""
    finishes = [*trainer.finishes, trainer.finish(failed)[0]]
    leading = ["start", "loss", *["validation_loss"] * trainer.planner.has_validation, "steps", "stop_reason"]
    names = [f"{name} (parameter)" if name in leading else name for name in trainer.variables.listed]
    rows = [[*(getattr(each, column) for column in leading), *each.values] for each in finishes]
    return pd.DataFrame(rows, columns=[*leading, *names])
