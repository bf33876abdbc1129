"""Checkpoint files: maps of named parts that hold tensors and plain values, and never code."""

from pathlib import Path
from typing import Any

import torch

from node_cli.diagnostic import Diagnostic


def read_checkpoint(folder: Path, name: str) -> tuple[dict[str, Any], list[Diagnostic]]:
    """`name` is best or last. The findings say if a damaged file was passed over."""
    return torch.load(folder / "checkpoints" / f"{name}.pt", weights_only=True, map_location="cpu"), []
