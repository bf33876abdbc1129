"""What a run has measured about how finely its model must be solved. It is saved with the model."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Accuracy:
    """The default stands for nothing measured: every state and the time are taken to be of size 1."""

    sizes: tuple[float, ...] = ()  # For each state, the size of which its absolute tolerance is a share.
    time_scale: float = 1.0
