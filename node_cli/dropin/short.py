"""A solve of so few calls that recording the function would cost more than they do, as in an ODE-RNN."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from node_cli.dropin.request import FIXED, Request
from node_cli.dropin.solving import Parts, shaped
from node_cli.ode.tableau import Floats, Tableau

MOST_CALLS = 4


def is_short(request: Request) -> bool:
    if request.name not in FIXED or request.insist or request.checkpoints or request.options:
        return False
    return 0 < (len(request.times) - 1) * request.fixed_method().tableau.stages <= MOST_CALLS


def stepped(request: Request, slopes: Callable[..., Parts]) -> Parts | None:
    """By plain torch. None if the result is not finite, for the compiled solver to say where and why."""
    tableau, states = request.fixed_method().tableau, [request.parts]
    for start, end in pairwise(request.t.to(request.parts[0].device)):
        states.append(_step(tableau, slopes, start, end - start, states[-1]))
    finite = all(part.detach().mul(0).sum().item() == 0 for part in states[-1])
    return [torch.stack(part) for part in zip(*states, strict=True)] if finite else None


def _step(
    tableau: Tableau, slopes: Callable[..., Parts], t: Tensor, h: Tensor, y: Parts
) -> tuple[Tensor, ...]:
    stages: list[Parts] = []
    t, h = t.to(y[0].dtype), h.to(y[0].dtype)
    for c, row in zip(tableau.c.tolist(), tableau.a, strict=True):
        found = slopes(t.add(h, alpha=c) if c else t, *_advanced(y, h, row, stages))
        stages.append([shaped(slope, part) for slope, part in zip(found, y, strict=True)])
    return _advanced(y, h, tableau.b, stages)


def _advanced(y: Parts, h: Tensor, weights: Floats, stages: Sequence[Parts]) -> tuple[Tensor, ...]:
    for weight, stage in zip(weights.tolist(), stages, strict=False):
        if weight:
            y = [part.addcmul(slope, h, value=weight) for part, slope in zip(y, stage, strict=True)]
    return tuple(y)
