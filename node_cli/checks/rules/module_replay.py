"""Repeats the batch at which a module's loss or gradient was not finite, to find the operation at fault."""

from dataclasses import replace

import torch
from torch import Tensor

from node_cli.checks.probing import at_most
from node_cli.checks.rehearsal.module_call import watched_solves
from node_cli.checks.rules.non_finite import NonFiniteWatch
from node_cli.checks.rules.replay import SECONDS
from node_cli.data.items import tensors_of
from node_cli.diagnostic import Code, Diagnostic, FailedSolve
from node_cli.engines.jacobians import gradients
from node_cli.ode.solution import Status
from node_cli.training.tasks.module import Batch, ModuleTask


def replay_batch(task: ModuleTask) -> Diagnostic | None:
    """None if this rank has had no such batch, or if no operation is at fault."""
    unsound = task.unsound
    if unsound is None or (unsound.failure and unsound.failure.cause == FailedSolve(Status.STEP_BUDGET)):
        return None
    batch, watch, sound = unsound.batch, NonFiniteWatch(), False
    task.weights.load(unsound.x)
    task.own.effects.restore()
    with task.own.modes.using(batch.training), task.solving(), watched_solves(), torch.enable_grad():
        try:
            with at_most(SECONDS), watch:
                if isinstance(loss := task.loss_of(batch)[0], Tensor):
                    parts = [loss, *gradients(loss, task.weights.tensors)]
                    sound = all(part.isfinite().all() for part in parts)
        except (AssertionError, ValueError):  # The solver, or a distribution, has met the value too.
            pass
    if sound:
        return None
    found = watch.findings[-1] if watch.findings else None
    return _bad_item(task, batch) if found is None else replace(found, trajectory=None)


def _bad_item(task: ModuleTask, batch: Batch) -> Diagnostic | None:
    for position, index in enumerate(batch.indices):
        if not all(each.isfinite().all() for each in tensors_of(task.batch(batch.indices[position, None]))):
            message = f"Item {index} of {type(task.items.source).__name__} holds a NaN or an infinity."
            fix = "Leave it out, or replace the value before the module computes with it."
            return Diagnostic(Code.NON_FINITE, message, fix, key=task.items.key)
    return None
