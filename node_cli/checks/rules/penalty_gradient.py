"""A module's penalty whose gradient is not that of its value, as after torch.tensor([...]) or .item()."""

from dataclasses import replace

import numpy as np
import torch

from node_cli.diagnostic import Code, Diagnostic
from node_cli.engines.jacobians import gradients
from node_cli.models.model import Model
from node_cli.models.user_function import fault_in

_NUDGE, _MISMATCH = 0.05, 0.02  # Off any kink at the start; and a share of the slope.


def cut_penalty(model: Model) -> Diagnostic | None:
    """By a central difference for each tensor, along a random direction. It leaves the weights moved."""
    if (penalty := model.penalty) is None:
        return None
    random, tensors = np.random.default_rng(0), model.weights.tensors
    moves = [
        each.new_tensor(random.uniform(0.5, 1, each.shape)) * (each.detach().abs() + 1e-3) for each in tensors
    ]
    for each, move in zip(tensors, moves, strict=True):
        each.data.add_(move, alpha=_NUDGE)
    with torch.enable_grad():
        slopes = gradients(value := penalty(), list(tensors))
    rounding = torch.finfo(value.dtype).eps
    step, names = rounding ** (1 / 3), {id(each): name for name, each in model.module.named_parameters()}
    for each, move, slope in zip(tensors, moves, slopes, strict=True):
        here, ends = each.detach().clone(), []
        for way in (1, -1, 1):
            each.data.copy_(here + way * step * move)
            ends.append(penalty().item())
        each.data.copy_(here)
        wanted, found = (ends[0] - ends[1]) / (2 * step), (slope * move).sum().item()
        allowed = (
            _MISMATCH * (abs(wanted) + (slope * move).abs().sum().item())
            + 100 * rounding * abs(ends[0]) / step
        )
        if ends[0] == ends[2] and abs(found - wanted) > allowed:
            message = f"The gradient of `penalty` by {names[id(each)]} is not that of its value."
            fix = "Use torch.stack for torch.tensor([...]), and no .item(), float() or .detach()."
            finding = fault_in(model.module.penalty, message, fix).diagnostic
            return replace(finding, code=Code.WRONG_GRADIENT, severity="warning")
    return None
