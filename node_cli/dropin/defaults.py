"""A job's solver, sensitivity and engine, as defaults for the solves that its module makes."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, ClassVar

import torch
from torch import nn

from node_cli.diagnostic import Diagnostic
from node_cli.dropin.request import ADAPTIVE
from node_cli.ode.method import Method, Sensitivity

_THEIR_NAMES = {"heun": "heun2"}
_THEIR_ADAPTIVE = ("fehlberg2", "adaptive_heun")
_ATTRIBUTE = "_odeint_defaults"


class _Unwritten(float):
    """A signature's default, which can be told from the same number written in a call."""


RTOL, ATOL = _Unwritten(1e-7), _Unwritten(1e-9)


@dataclass(frozen=True)
class Defaults:
    method: Method
    engine: str
    only_float32: bool = False  # Of the device. torchdiffeq keeps its clock in float64 unless told.
    any_attached: ClassVar[bool] = False

    @property
    def checkpoints(self) -> bool:
        return self.method.sensitivity != Sensitivity.BACKPROP

    def filled(
        self, rtol: Any, atol: Any, name: str | None, written: Mapping[str, Any]
    ) -> tuple[Any, Any, str, dict[str, Any]]:
        """The same arguments. An option is added only if the call's own method takes it."""
        method, name = self.method, name or _THEIR_NAMES.get(self.method.name, self.method.name)
        options: dict[str, Any] = {"engine": self.engine}
        if name in ADAPTIVE or name in _THEIR_ADAPTIVE:
            options |= {"max_step": method.max_step} if method.max_step < math.inf else {}
            options |= {"max_num_steps": method.max_steps} if method.max_steps else {}
            options |= {"dtype": torch.float32} if self.only_float32 else {}
        elif method.fixed_step < math.inf and name != "scipy_solver" and "grid_constructor" not in written:
            options["step_size"] = method.fixed_step
        tolerances = method.rtol if rtol is RTOL else rtol, method.atol if atol is ATOL else atol
        return *tolerances, name, {**options, **written}

    def attach(self, module: nn.Module) -> None:
        """They then hold in all methods of the module and its parts, whoever calls those."""
        Defaults.any_attached = True
        for part in module.modules():
            vars(part)[_ATTRIBUTE] = self


@dataclass
class Solves:
    """Those of one block: their defaults, and what came of them."""

    defaults: Defaults
    accepted: int = 0  # Steps of the compiled solver, over all rows.
    rejected: int = 0
    fallbacks: list[Diagnostic] = field(default_factory=list)  # In place of warnings.


# Solves in place of odeint, given the function, y0, t, and the other arguments by name.
StandIn = Callable[..., Any]
running = ContextVar[Solves | None]("running", default=None)
stand_in = ContextVar[StandIn | None]("stand_in", default=None)


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def in_force() -> Defaults | None:
    """The running job's, or else those attached to the nearest module whose method is being called."""
    if (solves := running.get()) is not None:
        return solves.defaults
    frame: FrameType | None = sys._getframe(1) if Defaults.any_attached else None
    while frame is not None:
        code = frame.f_code
        owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, nn.Module) and _ATTRIBUTE in vars(owner):
            return vars(owner)[_ATTRIBUTE]  # type: ignore[no-any-return]
        frame = frame.f_back
    return None
