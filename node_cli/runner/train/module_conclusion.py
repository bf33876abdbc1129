"""What a run of `model=module` reports about the point that it ended on."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.checks.rules.module_figures import no_means
from node_cli.data.dataset import SPLITS, TRAIN, VALIDATION
from node_cli.diagnostic import Code, Diagnostic
from node_cli.models.custom import named_scalars
from node_cli.runner.build.assembly import Setup
from node_cli.runner.findings import logged
from node_cli.runner.session import Session
from node_cli.runner.train.conclusion import Conclusion
from node_cli.runs.result import Result
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.review import Review, StopReason
from node_cli.training.simulation import simulate
from node_cli.training.tasks.module import ModuleTask
from node_cli.training.tasks.task import Evaluation

_MOST_COLUMNS = 1024


def module_tasks(setup: Setup) -> list[ModuleTask]:
    tasks = (setup.tasks.get(split) for split in range(len(SPLITS)) if setup.dataset.has(split))
    return [task for task in tasks if isinstance(task, ModuleTask)]


def conclude_module(setup: Setup, review: Review, result: Result) -> Conclusion:
    """Each split is scored in eval mode. It leaves the model at that point."""
    x, tasks = review.x, module_tasks(setup)
    scores = {task.split: task.value(x) for task in tasks}
    sound = scores[TRAIN].finite
    reason = review.ending if sound else StopReason.FAILED_SOLVES
    result.converged, result.stop_reason = reason.converged, reason.value
    result.loss = scores[TRAIN].loss
    result.validation_loss = scores[VALIDATION].loss if VALIDATION in scores else None
    result.metrics |= {SPLITS[split]: {"loss": each.loss, **each.metrics} for split, each in scores.items()}
    result.parameters = _parameters(tasks[TRAIN], x, sound)
    findings = [_not_scored(split, each) for split, each in scores.items() if sound and not each.finite]
    if sound and reason == StopReason.FAILED_SOLVES:
        message = "The last steps led to points at which a solve failed or the loss was not finite."
        fix = "Lower optimizer.lr, or set optimizer.clip."
        findings.append(Diagnostic(Code.NOT_CONVERGED, message, fix, "warning"))
    setup.variables.write(x)
    findings += no_means(tasks[TRAIN]) if sound and scores[TRAIN].metrics else []
    rows, stuck = simulate(setup.model, setup.dataset, setup.backend), Stuck(tasks[TRAIN], x, scores[TRAIN])
    return Conclusion(review.task, x, None, rows, rows, findings, None if sound else stuck)


def _not_scored(split: int, evaluation: Evaluation) -> Diagnostic:
    why = f" {evaluation.failure.message}" if evaluation.failure else ""
    message = f"The loss of the {SPLITS[split]} items is not finite.{why}"
    fix = "Look for such an item, or for one far from all that were trained on."
    return Diagnostic(Code.NON_FINITE, message, fix, "warning", key=f"dataset.{SPLITS[split]}")


def _parameters(task: ModuleTask, x: Tensor, sound: bool) -> dict[str, dict[str, float | None]]:
    task.weights.load(x)
    if not (scalars := list(named_scalars(task.own.module))):
        return {}
    task.own.effects.begin()
    gradient, spans = task.gradient(x).gradient if sound else None, dict(task.weights.spans())
    task.own.effects.restore()
    return {
        each.name: {
            "value": each.init,
            "stderr": None,
            "gradient": None if gradient is None else gradient[spans[each.tensor]][each.element].item(),
        }
        for each in scalars
    }


def items_frame(session: Session, setup: Setup) -> pd.DataFrame:
    """The table of predictions.csv: a row for each item, with what any `predictions(batch)` gives for it."""
    frames = []
    for task in module_tasks(setup):
        name = next(name for name, items in setup.dataset.items.items() if items is task.items)
        labels = pd.DataFrame({"trajectory": name, "split": SPLITS[task.split], "t": task.indices})
        try:
            frames.append(pd.concat([labels, *_predicted(task)], axis=1))
        except Exception as error:  # It must not cost the run its result.
            cause = logged(session, error)
            message = f"predictions.csv lacks the module's predictions. {cause.message}"
            session.report([replace(cause, code=Code.WRITE_FAILED, message=message, severity="warning")])
            frames.append(labels)
    return pd.concat(frames)


def _predicted(task: ModuleTask) -> list[pd.DataFrame]:
    if not callable(predict := getattr(task.own.module, "predictions", None)):
        return []
    size, parts = task.own.batch_size or task.units, []
    task.own.effects.begin()
    with task.solving(), torch.set_grad_enabled(task.own.needs_autograd):
        for indices in np.split(task.indices, np.arange(size, task.units, size)):
            interrupt.poll()
            parts.append(_columns(task, predict(task.batch(indices)), len(indices)))
    task.own.effects.restore()
    return [pd.concat(parts, ignore_index=True)]


def _columns(task: ModuleTask, found: Any, rows: int) -> pd.DataFrame:
    columns = {}
    for name, values in (found if isinstance(found, dict) else {"prediction": found}).items():
        if (
            not (isinstance(values, Tensor) and values.shape[:1] == (rows,))
            or values[0].numel() > _MOST_COLUMNS
        ):
            fix = f"Return a dict of tensors, each with a row of up to {_MOST_COLUMNS} numbers for each item."
            raise task.own.fault(f"gave no such rows for '{name}'", fix, "predictions")
        array = values.detach().cpu().numpy()
        for index in np.ndindex(*array.shape[1:]):
            columns[f"{name}[{','.join(map(str, index))}]" if index else str(name)] = array[:, *index]
    return pd.DataFrame(columns)
