"""Train neural ODEs and part-physics, part-network models. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from node_cli.runner.trained import TrainedModel
    from node_cli.runs.result import Result

__all__ = ["load", "train"]


def train(file: str | Path | None = None, overrides: Sequence[str] = ()) -> Result:
    """Do what `node-train FILE OVERRIDES` does, and return the contents of result.json.

    Bad input raises `node_cli.diagnostic.DiagnosticError`. A run that fails later is a result
    whose `status` is "failed".
    """
    from node_cli.cli.jobs import train_in_process

    return train_in_process(file, overrides)


def load(run: str | Path, device: str = "cpu") -> TrainedModel:
    """The trained model of a run folder. For `model=custom` this runs the Python that the folder holds."""
    from node_cli.runner.trained import TrainedModel

    return TrainedModel(Path(run), device)
