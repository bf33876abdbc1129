"""tolerance-too-fine: what the settings show without any evaluation."""

import numpy as np
import torch

from node_cli.diagnostic import Code, Diagnostic
from node_cli.training.tasks.task import Task

_ROUNDINGS = 4


def tolerance_too_fine(task: Task) -> Diagnostic | None:
    method, dtype, model = task.backend.method, task.backend.placement.dtype, task.variables.model
    finest, name = _ROUNDINGS * torch.finfo(dtype).eps, str(dtype).removeprefix("torch.")
    if model.dynamics is None or not method.adaptive:
        return None
    sizes = np.array(model.accuracy.sizes or 1.0)
    if method.rtol + (method.atols(len(model.states)) / sizes).min() >= finest:
        return None
    message = (
        f"{method.tolerances()} ask for more than {name} holds: it rounds each "
        f"number by {torch.finfo(dtype).eps:.0e} of its size. The extra steps gain nothing, and can fail."
    )
    wider = " or dtype=float64" + " device=cpu" * (task.backend.placement.device.type == "mps")
    fix = "Use solver.rtol=1e-13." if dtype == torch.float64 else f"Use solver.rtol=1e-5,{wider}."
    return Diagnostic(Code.TOLERANCE_TOO_FINE, message, fix, "warning", key="solver.rtol")
