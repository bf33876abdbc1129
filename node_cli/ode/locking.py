"""Discontinuity locking: a field that jumps, as a smooth one with hidden states and events.

The hidden states come after the named ones, and the hidden events after the user's. Engines see an ordinary
problem, and nothing above them sees either. See "Switches" in docs/numerics.md.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from node_cli.ode.problem import Problem
from node_cli.ode.system import GUARD, Event, Point, System, Trigger


@dataclass(frozen=True)
class Locking:
    states: int  # The named ones.
    hidden: int
    field: nn.Module  # Of all states.
    guards: nn.Module  # A column for each hidden event,
    actions: tuple[nn.Module, ...]  # and the hidden states after it.
    initial: nn.Module  # The hidden states, from the named ones.
    after_action: nn.Module  # The same, from all states and then the named ones before a user's action.
    after_any: nn.Module  # For a solver that does not tell the guards apart.
    _wrapped: dict[tuple[type, nn.Module | None], nn.Module] = dataclasses.field(default_factory=dict)

    def wrap(self, kind: type[_Wrapper], inner: nn.Module | None) -> nn.Module:
        """One module for each, since the native engine compiles each module that it has not seen."""
        if (kind, inner) not in self._wrapped:
            self._wrapped[kind, inner] = kind(self, inner)
        return self._wrapped[kind, inner]

    def named(self, point: Point) -> Point:
        return point._replace(y=point.y[:, : self.states])

    def system(self, system: System) -> System:
        events = [replace(e, action=e.action and self.wrap(_Action, e.action)) for e in system.events]
        events += [
            Event("switch", Trigger.WHEN, self.wrap(_Switch, a), direction=GUARD) for a in self.actions
        ]
        return replace(
            system,
            states=self.states + self.hidden,
            field=self.field,
            start=self.wrap(_Start, system.start),
            events=tuple(events),
            conditions=self.wrap(_Conditions, system.conditions),
        )

    def readout(self, readout: nn.Module) -> nn.Module:
        return self.wrap(_Readout, readout)


@runtime_checkable
class Switched(Protocol):
    """A field that knows where it jumps."""

    def locking(self) -> Locking | None: ...


def locking_of(system: System) -> Locking | None:
    return system.field.locking() if isinstance(system.field, Switched) else None


def locked(problem: Problem) -> Problem:
    if (locking := locking_of(problem.system)) is None:
        return problem
    return replace(problem, system=locking.system(problem.system), readout=locking.readout(problem.readout))


class _Wrapper(nn.Module):
    def __init__(self, locking: Locking, inner: nn.Module | None) -> None:
        super().__init__()
        self.locking, self.inner = locking, inner
        self.tensors = locking.field  # So that `parameters()` finds them.

    def of_named(self, point: Point) -> Tensor:
        assert self.inner is not None
        return self.inner(self.locking.named(point))  # type: ignore[no-any-return]


class _Readout(_Wrapper):
    def forward(self, point: Point) -> Tensor:
        return self.of_named(point)


class _Conditions(_Wrapper):
    def forward(self, point: Point) -> Tensor:
        guards: Tensor = self.locking.guards(point)
        return guards if self.inner is None else torch.cat([self.of_named(point), guards], 1)


class _Start(_Wrapper):
    def forward(self, point: Point) -> Tensor:
        y, times = self.of_named(point).tensor_split([self.locking.states], 1)
        with torch.no_grad():
            hidden = self.locking.initial(point._replace(y=y))
        return torch.cat([y, hidden, times], 1)


class _Action(_Wrapper):
    def forward(self, point: Point) -> Tensor:
        y, (before, hidden) = self.of_named(point), point.y.tensor_split([self.locking.states], 1)
        with torch.no_grad():
            hidden = self.locking.after_action(point._replace(y=torch.cat([y, hidden, before], 1)))
        return torch.cat([y, hidden], 1)


class _Switch(_Wrapper):
    def forward(self, point: Point) -> Tensor:
        assert self.inner is not None
        with torch.no_grad():
            hidden = self.inner(point)
        return torch.cat([self.locking.named(point).y, hidden], 1)
