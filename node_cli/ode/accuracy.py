"""What a run has measured about how finely its model must be solved. It is saved with the model."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Refinement:
    """A finer way to solve than the config's."""

    tightening: float = 1.0  # Both tolerances are divided by this.
    max_step: float = math.inf

    def then(self, other: Refinement) -> Refinement:
        return Refinement(self.tightening * other.tightening, min(self.max_step, other.max_step))


@dataclass(frozen=True)
class Accuracy:
    """The default stands for nothing measured: every state and the time are taken to be of size 1."""

    sizes: tuple[float, ...] = ()  # For each state, the size of which its absolute tolerance is a share.
    time_scale: float = 1.0
    refinement: Refinement = Refinement()  # What solver=auto has found that it needs.
    stiff: bool = False  # Whether solver=auto took its stiff method, when the solve was last checked.
    integrals: dict[str, float] = field(default_factory=dict)  # The sizes of those in the loss.

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Accuracy:
        return replace(cls(**fields), refinement=Refinement(**fields.get("refinement", {})))
