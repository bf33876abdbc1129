"""`model=module`: any torch module with a method `loss(batch)`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor, nn

from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, bad_config
from node_cli.models.effects import ModuleEffects, Numbers
from node_cli.models.modes import Modes
from node_cli.ode.site import calling
from node_cli.target import TARGET

_NAME = re.compile(r"\w[\w ./@%()\[\]-]*")
_RETURN = 'Return a number, or a mapping such as {"loss": loss, "accuracy": accuracy}.'
_NO_TIMES = np.zeros(0)


@dataclass
class OwnLoss:
    module: nn.Module
    modes: Modes
    numbers: Numbers
    effects: ModuleEffects
    engine: str  # As in the config.
    batch_size: int | None
    reported: set[Diagnostic] = field(default_factory=set)  # The fallbacks of its solves.
    needs_true_solves: bool = False  # Even in the checks, which otherwise only sketch them.
    needs_autograd: bool = False  # Even to give a value, as a loss on a derivative does.

    def __call__(self, batch: Any) -> tuple[Tensor | float, dict[str, float]]:
        """The loss and the metrics."""
        with calling("loss", _NO_TIMES, ()) as call:
            result = self.module.loss(batch)  # type: ignore[operator]
            parts = dict(result) if isinstance(result, Mapping) else {"loss": result}
            call.result = parts.get("loss")
        if "loss" not in parts:
            raise self.fault(
                f"returned a mapping with no 'loss', only: {', '.join(map(str, parts))}", _RETURN
            )
        for name, value in parts.items():
            self._check(name, value)
        loss = parts.pop("loss")
        metrics = {name: float(x.detach() if isinstance(x, Tensor) else x) for name, x in parts.items()}
        return loss.reshape(()) if isinstance(loss, Tensor) else float(loss), metrics

    def _check(self, name: object, value: object) -> None:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise self.fault(f"gave a metric the name {name!r}", "Use a name of letters, digits and _.")
        if isinstance(value, Tensor) and value.numel() != 1:
            fix = "Return its mean over the batch, with .mean()."
            raise self.fault(f"gave a tensor of shape {list(value.shape)} for '{name}'", fix)
        if not (isinstance(value, Real) or (isinstance(value, Tensor) and not value.is_complex())):
            raise self.fault(f"gave a {type(value).__name__} for '{name}', not a real number", _RETURN)

    def fault(self, what: str, fix: str, method: str = "loss") -> DiagnosticError:
        code = getattr(inspect.unwrap(getattr(self.module, method)), "__code__", None)
        file, line = (code.co_filename, code.co_firstlineno) if code else (None, None)
        message = f"{type(self.module).__name__}.{method} {what}."
        return DiagnosticError(Diagnostic(Code.BAD_CONFIG, message, fix, file=file, line=line))


def check_module(module: nn.Module) -> None:
    name, key = type(module).__name__, f"model.{TARGET}"
    if not _takes_one_argument(getattr(module, "loss", None)):
        fix = "Add `def loss(self, batch)`. For a module that is the field of an ODE, use model=custom."
        raise bad_config(key, f"{name} has no method loss(batch).", fix)
    for path, value in module.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            message = f"{name} has state that is no tensor, and cannot be saved: {path}."
            raise bad_config(key, message, "Keep it in a buffer, in place of get_extra_state.")
        if value.requires_grad and value.is_complex():
            fix = "Keep it real, with a last axis of 2, and use torch.view_as_complex."
            raise bad_config(key, f"The parameter {path} is complex, and only real ones are trained.", fix)


def _takes_one_argument(method: Any) -> bool:
    try:
        inspect.signature(method.forward if isinstance(method, nn.Module) else method).bind(None)
    except (TypeError, ValueError):
        return False
    return True
