"""A culprit is the operation that made a NaN or an infinity from finite operands.

This file words its finding.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.checks.rehearsal.tags import has_values
from node_cli.checks.stack import Place
from node_cli.diagnostic import Code, Diagnostic, Phase
from node_cli.ode.site import Call
from node_cli.torch_compat import saved_operand

DIVISION = "Keep the divisor away from zero: add a small constant, or bound the parameter that sets it."
_ROOT = "Keep the argument above zero: add a small constant under the root, or bound it from below."
_LOGARITHM = "Keep the argument above zero: bound it from below, or model its logarithm as the state."
_ARC = "Keep the argument strictly between -1 and 1."
_OVERFLOW = (
    "The values have overflowed: start nearer the solution, bound the parameters, or shorten the step."
)
_SLOPE = "Keep the argument away from the point where this function has no finite slope."
_UNTAKEN = "A discarded branch is still differentiated: make its argument safe first, with an inner where."
_FIXES = {
    **dict.fromkeys(("div", "reciprocal", "remainder", "fmod", "atan2"), DIVISION),
    **dict.fromkeys(("sqrt", "rsqrt"), _ROOT),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "xlogy"), _LOGARITHM),
    **dict.fromkeys(("acos", "asin", "atanh"), _ARC),
    "pow": "Keep the base above zero: a fractional power needs that, and so does a negative one.",
}


@dataclass(frozen=True, slots=True)
class Site:
    place: Place
    operation: str
    times: NDArray[np.float64] | None  # Of the model function's call, if there was one.
    trajectories: Sequence[str] | NDArray[np.str_]
    derivative: bool = False


@dataclass(slots=True)
class Culprit:
    site: Site
    phase: Phase
    operands: str
    made: str
    overflowed: bool
    row: int | None
    reported: bool = False
    discarded: bool = False  # The forward pass dropped the value, but a derivative has read it.

    @classmethod
    def of(
        cls,
        site: Site,
        phase: Phase,
        operands: Mapping[Any, Any],
        result: Tensor,
        element: tuple[int, ...],
        pointwise: bool,
    ) -> Culprit:
        values = {
            name: value_at(operand, result, element) if pointwise else _largest(torch.as_tensor(operand))
            for name, operand in operands.items()
            if isinstance(operand, (Tensor, int, float)) and not isinstance(operand, bool)
            if pointwise or (isinstance(operand, Tensor) and operand.numel())
        }
        shown = [f"{name} {x:.6g}" if isinstance(name, str) else f"{x:.6g}" for name, x in values.items()]
        text = ("" if pointwise else "up to ") + ", ".join(shown) if shown else ""
        made = "NaN" if math.isnan(abs(value_at(result, result, element))) else "an infinity"
        overflowed = made != "NaN" and 0 not in values.values() and not site.derivative
        rows = len(site.trajectories)
        row = 0 if rows == 1 else element[0] if element and len(result) == rows else None
        return cls(site, phase, text, made, overflowed and any(abs(x) > 10 for x in values.values()), row)

    def read_by_derivative(self) -> Culprit:
        """An unreported forward culprit becomes a backward one when a derivative reads its value."""
        if self.phase == "backward" or self.reported:
            return self
        return replace(self, phase="backward", discarded=True)

    def seen_in(self, result: Tensor, call: Call | None) -> Culprit:
        """The culprit with its trajectory taken from a model function's result.

        That result has a row for each trajectory, which the culprit's operands need not have.
        """
        if call is None or not result.dim() or len(result) != len(call.trajectories):
            return self
        bad_rows = (~result.isfinite()).nonzero()[:, 0].tolist()
        site = self.site
        if site.times is None:  # The solver made it, and the model only passed it on.
            site = replace(site, times=call.t.reshape(-1), trajectories=call.trajectories)
        elif self.row in bad_rows or site.trajectories is not call.trajectories:
            return self
        return replace(self, site=site, row=bad_rows[0])


def value_at(operand: Any, result: Tensor, element: tuple[int, ...]) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    if not has_values(operand):
        return 0.0
    try:
        return operand.detach().expand(result.shape)[element].item()
    except RuntimeError:  # A saved operand need not have the shape of this step of a derivative.
        return _largest(operand)


def _largest(tensor: Tensor) -> float:
    if not has_values(tensor) or not tensor.numel():
        return 0.0
    values = tensor.detach().cpu()  # MPS has no float64.
    return float((values if values.is_complex() else values.double()).abs().max())


def saved_operands(node: Any) -> dict[str, Any]:
    """What an autograd node kept of its forward operation."""
    labels = {"self": "argument", "other": "with", "exponent": "exponent", "result": "result"}
    saved = {label: saved_operand(node, name) for name, label in labels.items()}
    return {label: value for label, value in saved.items() if value is not None}


def explain_culprit(culprit: Culprit) -> Diagnostic:
    site, row = culprit.site, culprit.row
    fix = _FIXES.get(site.operation, _SLOPE if site.derivative else _OVERFLOW)
    if site.derivative:
        operands = f" ({culprit.operands})" if culprit.operands else ""
        message = f"the derivative of {site.operation} makes {culprit.made}{operands}"
    else:
        message = f"{site.operation}({culprit.operands}) makes {culprit.made}"
    if culprit.overflowed:
        fix = _OVERFLOW
    if culprit.discarded:
        message, fix = f"{message}, which is discarded but spoils the gradient", _UNTAKEN
    has_time = site.times is not None and site.times.size > 0
    return Diagnostic(
        Code.NON_FINITE,
        message,
        fix,
        file=site.place.file,
        line=site.place.line,
        key=site.place.key,
        operation=site.operation,
        phase=culprit.phase,
        t=float(site.times[(row or 0) % site.times.size]) if has_time and site.times is not None else None,
        trajectory=None if row is None else str(site.trajectories[row]),
    )
