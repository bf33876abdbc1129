"""Where a run is among its starts, stages and steps, and what it logs of each step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple


class Row(NamedTuple):
    """A step, with the losses at the point where it began."""

    step: int
    stage: int
    loss: float
    validation_loss: float | None
    gradient_norm: float
    solver_steps: int
    rejected_steps: int
    start: int
    metrics: Mapping[str, float] = MappingProxyType({})  # A module's own, by their columns in loss.csv.


@dataclass
class Position:
    start: int = 0
    stage: int = 0
    step: int = 0  # In all,
    start_step: int = 0  # in this start,
    stage_step: int = 0  # and in this stage.
    start_solver_steps: int = 0
    stage_solver_steps: int = 0
    stale: int = 0  # Validations since this start's best.
    recent: tuple[float, ...] = ()  # The last validation losses.
    start_best: float = math.inf
    best: float = math.inf  # The validation loss of the best point, or else the best finished start's loss.
    best_start: int = 0
    refused: int = 0
    refused_at: int = 0  # The last step of this stage that tried a point that could not be solved.
    failed_starts: int = 0
    abandoned: bool = False  # This start failed, and an earlier one stands in for it.
    further: bool = False  # `auto` added this start.
