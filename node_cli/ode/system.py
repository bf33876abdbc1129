"""A model as an engine sees it: plain modules that each map a Point to a row of numbers."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Point(NamedTuple):
    """The arguments of every model function. Each time is 0-dim, or has a value for each row."""

    t: Tensor  # In the data's origin and unit.
    since: Tensor  # Time since the knot of the inputs' polynomial, which float32 could not get from `t`.
    dt: Tensor  # The length of the last step.
    y: Tensor  # (rows, states)
    args: Tensor  # (rows, any): constant along a trajectory: its parameters, covariates and first values.
    row: Tensor  # (rows, any): the data row in force, never differentiated.


class Trigger(IntEnum):
    WHEN = 0
    AT = 1
    ROWS = 2
    EVERY_STEP = 3


DIRECTIONS = {"both": 0, "up": 1, "down": -1}
# The direction of a switch's condition, which is above zero after each event, and fires whenever it is not.
GUARD = -2


@dataclass(frozen=True)
class Event:
    name: str
    trigger: Trigger
    action: nn.Module | None = None  # Gives the whole new state.
    stop: bool = False
    direction: int = 0
    times: int = 0  # How many of the system's event times are this event's.
    moving: bool = False  # Whether those depend on anything trained.


class Weights:
    """The trained tensors that all trajectories share, seen as one flat vector."""

    def __init__(self, module: nn.Module) -> None:
        self.named = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        self.tensors: list[Tensor] = list(self.named.values())
        self.sizes = [tensor.numel() for tensor in self.tensors]
        self.size = sum(self.sizes)
        self.lock = threading.RLock()  # Held by whoever loads values into the tensors and computes with them.

    def spans(self) -> Iterator[tuple[str, slice]]:
        start = 0
        for name, size in zip(self.named, self.sizes, strict=True):
            yield name, slice(start, start + size)
            start += size

    def flatten(self, parts: list[Tensor | None] | list[Tensor], like: Tensor) -> Tensor:
        """Join values shaped like the tensors; None stands for zeros."""
        pairs = zip(parts, self.sizes, strict=True)
        flat = [like.new_zeros(size) if part is None else part.detach().reshape(-1) for part, size in pairs]
        return torch.cat(flat) if flat else like.new_zeros(0)

    def load(self, flat: Tensor) -> None:
        """Through `.data`, so that an autograd graph is valid again once its own weights are loaded back."""
        for tensor, part in zip(self.tensors, flat.detach()[: self.size].split(self.sizes), strict=False):
            tensor.data.copy_(part.view(tensor.shape))


@dataclass(frozen=True)
class SteadyStart:
    """Another system, whose rest is the state that a system's `start` is given as Point.y."""

    system: System
    where: nn.Module | None  # Not zero for the trajectories that start so. None stands for all.
    # What that system reads: the columns of Point.args and of Point.row, and the time.
    args: frozenset[int]
    cells: frozenset[int]
    reads_time: bool


@dataclass(frozen=True)
class System:
    states: int
    weights: Weights
    field: nn.Module
    start: nn.Module  # Gives the initial state, then the times of the `at` events in their order.
    events: tuple[Event, ...] = ()
    conditions: nn.Module | None = None  # A column for each `when` event, in their order.
    has_inputs: bool = False
    steady_start: SteadyStart | None = None  # Engines know nothing of it: engines/steady does.
    # Modules that were made around these, and are shared with every variant of the system.
    wrappers: dict[tuple[object, ...], nn.Module] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def moving_times(self) -> bool:
        """Whether any event's time can move with the parameters."""
        return any(event.moving or event.trigger == Trigger.WHEN for event in self.events)

    def triggered_by(self, trigger: Trigger) -> list[int]:
        return [index for index, event in enumerate(self.events) if event.trigger == trigger]

    def event_of_time(self) -> list[int]:
        """The event of each event time."""
        return [index for index, event in enumerate(self.events) for _ in range(event.times)]
