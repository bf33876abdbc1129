"""What a solve returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from node_cli.diagnostic import Diagnostic
from node_cli.ode.problem import Floats, Ints, Schedule
from node_cli.ode.system import Event


class Status(IntEnum):
    """How a trajectory ended. Failures are negative; STOPPED + i is a stop by event i."""

    NO_STEADY_STATE = -5
    EVENTS_PILED_UP = -4  # Zeno behaviour.
    NON_FINITE = -3
    STEP_BUDGET = -2
    STEP_UNDERFLOW = -1
    REACHED_END = 0
    STOPPED = 1


class Unrest(Enum):
    """Why a trajectory has no steady state."""

    KEEPS_MOVING = auto()
    DRIFTS = auto()
    BLOWS_UP = auto()
    UNSTABLE = auto()
    TIME_MATTERS = auto()


def status_name(status: int, events: Sequence[Event]) -> str:
    return events[status - Status.STOPPED].name if status >= Status.STOPPED else Status(status).name.lower()


@dataclass(frozen=True)
class Firing:
    index: int  # Of the trajectory.
    event: int
    t: float


class Gradient(NamedTuple):
    weights: Tensor
    parameters: Tensor  # (trajectories, parameters)
    findings: Sequence[Diagnostic] = ()


class Tape(Protocol):
    """What a solve keeps for its derivative. Later solves do not change it."""

    def vjp(self, cotangent: Tensor | None = None) -> Gradient:
        """The gradient of the sum of the outputs, each times its cotangent (by default 1).

        It may be called any number of times.
        """


@dataclass(slots=True)
class Solution:
    """Arrays follow the order of the trajectories solved. Times count from each trajectory's origin."""

    outputs: Tensor  # (samples, outputs). After a stop, samples read the final state; after a failure, NaN.
    counts: Ints  # (trajectories, 3): status, accepted steps, rejected steps.
    end: Floats
    firings: Sequence[Firing] = ()
    tape: Tape | None = None  # Where it was asked for, and no trajectory failed.
    # A gradient, or a Jacobian with two more leading axes: (samples, outputs, weights or parameters).
    grad_weights: Tensor | None = None
    grad_parameters: Tensor | None = None
    findings: Sequence[Diagnostic] = ()
    stiff_steps: int = 0  # Of all the accepted steps, those for which solver=auto took its stiff method.
    longest: Floats | None = None  # Each trajectory's longest step, from the native engine.
    unrest: Mapping[int, Unrest] | None = None  # For each trajectory that has NO_STEADY_STATE.

    @property
    def status(self) -> Ints:
        return self.counts[:, 0]

    def totals(self) -> tuple[bool, int, int]:
        """Whether any trajectory failed, and the accepted and rejected steps of all."""
        if len(self.counts) == 1:  # Reductions would be a tenth of a small model's whole step.
            status, accepted, rejected = self.counts[0].tolist()
            return status < 0, accepted, rejected
        _, accepted, rejected = self.counts.sum(0).tolist()
        return self.failed, accepted, rejected

    @property
    def failed(self) -> bool:
        return bool(np.min(self.status, initial=0) < 0)


@dataclass(frozen=True)
class JacobianTape:
    """The tape of `sensitivity=forward`: a VJP is a product with the Jacobian."""

    by_weights: Tensor
    by_parameters: Tensor
    schedule: Schedule

    def vjp(self, cotangent: Tensor | None = None) -> Gradient:
        factor = 1.0 if cotangent is None else cotangent[..., None]
        by_sample = (self.by_parameters * factor).sum(1)
        owners = torch.from_numpy(self.schedule.sample_owner).to(by_sample.device)
        summed = by_sample.new_zeros((len(self.schedule), by_sample.shape[1])).index_add(0, owners, by_sample)
        return Gradient((self.by_weights * factor).sum((0, 1)), summed)
