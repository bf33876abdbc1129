"""Figures of a module's own loss that are not what they seem."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from node_cli.diagnostic import Code, Diagnostic, summarised
from node_cli.training.tasks.module import Batch, ModuleTask

_BROADCAST = "Using a target size"  # Torch's losses warn so, and then compare each item with every other.


@contextmanager
def broadcast_losses() -> Iterator[list[Diagnostic]]:
    """It has the findings once the block is over. Other warnings pass on."""
    found: list[Diagnostic] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _BROADCAST)
        yield found
    for each in caught:
        if not str(each.message).startswith(_BROADCAST):
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
            continue
        message = f"A loss compares tensors of different shapes. {str(each.message).partition('. This')[0]}."
        fix = "Give both one shape, as with .squeeze(-1) or .expand_as()."
        found.append(
            Diagnostic(Code.BROADCAST_LOSS, message, fix, "warning", file=each.filename, line=each.lineno)
        )


def no_means(task: ModuleTask) -> list[Diagnostic]:
    """A split's figure is the mean of its batches', which is wrong for a maximum, an RMSE or an AUC."""
    size = min(task.own.batch_size or task.units, task.units // 2)
    if len(task.batches(task.indices)) < 2 or size < task.least_batch:
        return []
    with task.solving(), torch.set_grad_enabled(task.own.needs_autograd):
        parts = (task.indices[:size], task.indices[size : 2 * size], task.indices[: 2 * size])
        (loss_a, a), (loss_b, b), (loss, both) = (task.loss_of(Batch(each, (), False)) for each in parts)
    task.own.effects.restore()
    close = 1e3 * torch.finfo(task.backend.placement.dtype).eps + 10 * task.backend.method.rtol
    if not math.isclose(
        *(float(torch.as_tensor(x).detach()) for x in ((loss_a + loss_b) / 2, loss)), rel_tol=close
    ):
        return []  # It draws random numbers, so nothing can be told.
    names = [
        n
        for n in both
        if n in a and n in b and not math.isclose((a[n] + b[n]) / 2, both[n], rel_tol=close, abs_tol=1e-9)
    ]
    message = (
        f"These metrics are no means over the items: {summarised(names)}. "
        "What is reported is their mean over batches, which depends on train.batch_size."
    )
    fix = "Return the mean that it is made of, or compute it from predictions.csv."
    return [Diagnostic(Code.BATCH_METRIC, message, fix, "warning", key="model")] * bool(names)
