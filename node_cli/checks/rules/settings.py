"""tolerance-too-fine and too-small-for-gpu: what the settings show without any evaluation."""

import numpy as np
import torch

from node_cli.diagnostic import Code, Diagnostic
from node_cli.training.stages import Stage
from node_cli.training.tasks.task import Task

_ROUNDINGS = 4
# Multiplications in one call. Below this, kernel launches take longer than a CPU core would.
_WORTH_A_GPU = 2e6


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


def too_small_for_gpu(task: Task, stage: Stage) -> Diagnostic | None:
    device, model = task.backend.placement.device.type, task.variables.model
    rows, width = min(task.units, stage.batch_size or task.units), task.variables.shared + len(model.states)
    if device == "cpu" or rows * width >= _WORTH_A_GPU:
        return None
    message = (
        f"One call of the model is about {rows * width:,} multiplications ({rows:,} "
        f"{'row' if rows == 1 else 'rows'} at a time). That is too little to keep {device} busy, "
        "so it will probably be slower than the CPU."
    )
    more = "a larger train.batch_size" if rows < task.units else "many more trajectories or a wider network"
    fix = f"Use device=cpu. A GPU needs {more}."
    return Diagnostic(Code.TOO_SMALL_FOR_GPU, message, fix, "advice", key="device")
