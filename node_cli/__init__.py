"""Train neural ODEs and part-physics, part-network models. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from node_cli.diagnostic import DiagnosticError
    from node_cli.dropin.api import odeint, odeint_adjoint, odeint_event
    from node_cli.dropin.fallback import FallbackWarning
    from node_cli.runner.trained import TrainedModel
    from node_cli.runs.result import Result

__all__ = [
    "DiagnosticError", "FallbackWarning", "Result", "TrainedModel",
    "load", "odeint", "odeint_adjoint", "odeint_event", "train",
]  # fmt: skip
_HOMES = {
    **dict.fromkeys(("odeint", "odeint_adjoint", "odeint_event"), "dropin.api"),
    "FallbackWarning": "dropin.fallback",
    "DiagnosticError": "diagnostic",
    "TrainedModel": "runner.trained",
    "Result": "runs.result",
}


def __getattr__(name: str) -> Any:
    """Each is imported when it is first used, so that `odeint` needs neither Hydra nor pandas."""
    if name not in _HOMES:
        raise AttributeError(f"module 'node_cli' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"node_cli.{_HOMES[name]}"), name))


def train(
    file: str | Path | Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
    *,
    on_step: Callable[[dict[str, Any]], object] | None = None,
) -> Result:
    """Do what `node-train FILE OVERRIDES` does, and return the contents of result.json.

    `file` may be a mapping with the keys of such a file. `on_step` gets each row of loss.csv as it is made.

    Bad input raises `node_cli.diagnostic.DiagnosticError`. A run that fails later is a result
    whose `status` is "failed".
    """
    from node_cli.cli.jobs import train_in_process

    return train_in_process(file, overrides, on_step)


def load(run: str | Path, device: str = "cpu") -> TrainedModel:
    """The trained model of a run folder. For a module of yours this runs the Python that it holds."""
    from node_cli.runner.trained import TrainedModel

    return TrainedModel(Path(run), device)
