"""Handing a solve to torchdiffeq, and saying so once."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from node_cli.compiler.unsupported import Unsupported, is_users_file
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.dropin.defaults import running
from node_cli.dropin.function import Run
from node_cli.dropin.request import FIXED, NEAREST_OF_THEIRS, Request
from node_cli.dropin.sites import Site

Place = tuple[str, int]


class FallbackWarning(UserWarning):
    """A solve is done by torchdiffeq: rightly, but at its speed."""


def refusal(unsupported: Unsupported, fix: str) -> DiagnosticError:
    file, line = unsupported.place or calling_line()
    message = f"This solve cannot be compiled: {unsupported.reason}."
    return DiagnosticError(
        Diagnostic(Code.ENGINE_FALLBACK, message, unsupported.fix or fix, file=file, line=line)
    )


def their_method(name: str | None, unsupported: Unsupported) -> str | None:
    if name == "stiff":
        raise refusal(unsupported, 'torchdiffeq has no method="stiff". Change the function, or the method.')
    return NEAREST_OF_THEIRS.get(name or "", name)


def warn(site: Site, unsupported: Unsupported, method: str | None) -> None:
    """In a job it is a finding instead."""
    place, solves = unsupported.place or calling_line(), running.get()
    if solves is None and (place, unsupported.reason) in site.warned:
        return
    by = f", by {NEAREST_OF_THEIRS[method]}," if method in NEAREST_OF_THEIRS else ""
    message = f"torchdiffeq takes this solve{by} since it cannot be compiled: {unsupported.reason}."
    if solves is not None:
        fix = unsupported.fix or "Change that to solve many times faster, or set engine=torchdiffeq."
        solves.fallbacks.append(Diagnostic(Code.ENGINE_FALLBACK, message, fix, "warning", *place))
        return
    site.warned.add((place, unsupported.reason))
    warnings.warn_explicit(" ".join(filter(None, [message, unsupported.fix])), FallbackWarning, *place)


def note_backprop() -> None:
    """torchdiffeq's adjoint would leave out the tensors that the function closes over."""
    if (solves := running.get()) is not None and solves.defaults.checkpoints:
        sensitivity = solves.defaults.method.sensitivity
        message = f"torchdiffeq backpropagates through this solve, in spite of sensitivity={sensitivity}."
        fix = "The gradient is right. To save memory, call odeint_adjoint here."
        solves.fallbacks.append(Diagnostic(Code.ENGINE_FALLBACK, message, fix, "advice", *calling_line()))


def calling_line() -> Place:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_back is not None and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    assert frame is not None
    return frame.f_code.co_filename, frame.f_lineno


class SecondDerivative:
    """A run again, by torchdiffeq, on the function as it was then."""

    def __init__(self, site: Site, request: Request) -> None:
        self.site, self.request = site, request

    def __call__(
        self, run: Run, clock: Tensor, y: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        import torchdiffeq

        unsupported, name = Unsupported("its gradient is differentiated again, or batched"), self.request.name
        if self.request.insist:
            raise refusal(unsupported, "Leave out the option engine.")
        method, recorded, layout = (
            their_method(name, unsupported),
            run.prepared.recorded,
            run.prepared.program.layout,
        )
        warn(self.site, unsupported, name)

        def slopes(s: Tensor, y: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            found = recorded.replayed(layout, clock[0] + clock[1] * s, y, inputs)
            return tuple(clock[1] * (slope.expand_as(y[0]) if len(y) == 1 else slope) for slope in found)

        times = clock.new_tensor(run.grid.times, dtype=torch.float64)
        options: dict[str, Any] = {} if name in FIXED else {"max_step": run.method.max_step}
        tolerances = {"rtol": run.method.rtol, "atol": run.method.atols(1).min()}
        try:
            samples = torchdiffeq.odeint(
                slopes, tuple(y), times, method=method, options=options, **tolerances
            )
        except Unsupported as changed:
            raise refusal(changed, "Take a second derivative before the function is changed.") from None
        return [part if run.grid.sampled is None else part[list(run.grid.sampled)] for part in samples]
