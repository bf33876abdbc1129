"""What an engine returns, and what every engine offers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from node_cli.diagnostic import Diagnostic
from node_cli.ode.method import Method
from node_cli.ode.problem import Floats, Ints, Problem, Schedule
from node_cli.ode.system import Event


class Status(IntEnum):
    """How a trajectory ended. Failures are negative; STOPPED + i is a stop by event i."""

    EVENTS_PILED_UP = -4
    NON_FINITE = -3
    STEP_BUDGET = -2
    STEP_UNDERFLOW = -1
    REACHED_END = 0
    STOPPED = 1


def status_name(status: int, events: Sequence[Event]) -> str:
    return events[status - Status.STOPPED].name if status >= Status.STOPPED else Status(status).name.lower()


@dataclass(frozen=True)
class Firing:
    index: int
    event: int
    t: float


@dataclass(slots=True)
class Solution:
    """Arrays follow the order of the members solved. Times count from each trajectory's origin."""

    outputs: Tensor  # (samples, outputs). After a stop, samples read the final state; after a failure, NaN.
    counts: Ints  # (members, 3): status, accepted steps, rejected steps.
    end: Floats
    firings: Sequence[Firing] = ()
    grad_weights: Tensor | None = None  # A gradient (weights,), or a Jacobian (samples, outputs, weights).
    grad_parameters: Tensor | None = (
        None  # A gradient (members, local), or a Jacobian (samples, outputs, local).
    )
    findings: Sequence[Diagnostic] = ()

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


def contracted(solution: Solution, schedule: Schedule, cotangent: Tensor | None) -> Solution:
    """Turn a solution's Jacobians into gradients."""
    assert solution.grad_weights is not None and solution.grad_parameters is not None
    factor = 1.0 if cotangent is None else cotangent[..., None]
    by_sample = (solution.grad_parameters * factor).sum(1)
    owners = torch.from_numpy(schedule.sample_owner).to(by_sample.device)
    solution.grad_parameters = by_sample.new_zeros((len(schedule), by_sample.shape[1])).index_add(
        0, owners, by_sample
    )
    solution.grad_weights = (solution.grad_weights * factor).sum((0, 1))
    return solution


class Solver(Protocol):
    """An engine bound to one problem and method. `local` has a row for each trajectory of the schedule."""

    def solve(self, weights: Tensor, args: Tensor, log_events: bool = False) -> Solution: ...

    def gradient(
        self, weights: Tensor, args: Tensor, indices: Ints | None = None, cotangent: Tensor | None = None
    ) -> Solution:
        """Of the sum of the members' outputs, each times its cotangent (by default 1)."""

    def jacobian(self, weights: Tensor, args: Tensor) -> Solution: ...


class Engine(Protocol):
    name: str

    def refusals(self, problem: Problem, method: Method, args: Tensor) -> list[Diagnostic]: ...

    def bind(self, problem: Problem, method: Method, args: Tensor) -> Solver: ...
