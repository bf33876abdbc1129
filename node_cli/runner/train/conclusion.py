"""What a run reports about the point that it ended on."""

from collections import Counter
from dataclasses import dataclass, replace

from torch import Tensor

from node_cli.data.dataset import SPLITS, VALIDATION
from node_cli.diagnostic import Code, Diagnostic
from node_cli.runner.build.assembly import Setup
from node_cli.runner.tables import error_metrics
from node_cli.runs.result import Result
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.simulation import Simulation, failure_finding, simulate
from node_cli.training.tasks.task import Task
from node_cli.training.uncertainty import Uncertainty, on_bounds, uncertainty

_MOST_NAMES, _NEARLY_ONE = 8, 0.9999


@dataclass(frozen=True)
class Conclusion:
    task: Task
    x: Tensor
    gradient: Tensor | None
    simulation: Simulation
    findings: list[Diagnostic]
    stuck: Stuck | None  # Set if the loss or its gradient is not finite there.


def conclude(setup: Setup, task: Task, x: Tensor, result: Result) -> Conclusion:
    """Fills in the result, as far as that point can be solved, and leaves the model at it."""
    variables, evaluation = setup.variables, task.gradient(x)
    sound = (
        evaluation.finite and evaluation.gradient is not None and bool(evaluation.gradient.isfinite().all())
    )
    least_squares = sound and setup.config.loss.name in ("mse", "log")
    errors = uncertainty(task, x) if least_squares else Uncertainty()
    if setup.dataset.has(VALIDATION):
        result.validation_loss = setup.tasks.get(VALIDATION).value(x[: variables.size]).loss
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
    findings = [*evaluation.findings, *_bound_findings(task, x), *_identifiability_findings(errors)]
    if sound and simulation.schedule and simulation.solution and simulation.solution.failed:
        findings.append(
            replace(failure_finding(simulation.solution, simulation.schedule), severity="warning")
        )
    return Conclusion(
        task, x, evaluation.gradient, simulation, findings, None if sound else Stuck(task, x, evaluation)
    )


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _key(name: str) -> str:
    return f"model.parameters.{name.partition('[')[0]}"


def _bound_findings(task: Task, x: Tensor) -> list[Diagnostic]:
    bound = on_bounds(task, x)
    names = [name for name, position in task.variables.listed.items() if bound[position]]
    if not names:
        return []
    message = f"On a bound, and so with no standard error: {_listing(names)}."
    fix = "Widen the bound if values beyond it are possible; if not, make the parameter a constant."
    return [Diagnostic(Code.AT_BOUND, message, fix, "warning", key=_key(names[0]))]


def _identifiability_findings(errors: Uncertainty) -> list[Diagnostic]:
    rows = (errors.correlations or {}).items()
    twins = [
        name for name, row in rows if any(other != name and abs(r) > _NEARLY_ONE for other, r in row.items())
    ]
    names = list(dict.fromkeys([*errors.inseparable, *twins]))
    if not names:
        return []
    listed = _listing(names)
    message = (
        f"Other trained values can make up for a change in these, so the data cannot fix them: {listed}."
    )
    fix = (
        "Make one of them a constant, fit their combination, measure another state, or penalise the network."
    )
    return [Diagnostic(Code.NOT_IDENTIFIABLE, message, fix, "warning", key=_key(names[0]))]
