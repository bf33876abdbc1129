"""A system's modules, as they are called on args that are longer by a state and a few numbers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.ode.problem import Floats, Problem
from node_cli.ode.system import Point, System, Trigger

Kind = TypeVar("Kind", bound="Wrapper")
# After the state: 1 if the solve starts exactly there, the time and Point.since at which the clock stands,
# and the time that a unit of a relaxation's own takes.
GIVEN, TIME, SINCE, DURATION = range(4)


@dataclass(frozen=True)
class Extension:
    system: System
    width: int  # Of the args as they were.

    @property
    def state(self) -> slice:
        return slice(self.width, self.width + self.system.states)

    def column(self, which: int) -> int:
        return self.width + self.system.states + which

    def args(self, args: Tensor, numbers: dict[int, Floats]) -> Tensor:
        extra = np.zeros((len(args), self.system.states + DURATION + 1))
        for which, values in numbers.items():
            extra[:, self.system.states + which] = values
        return torch.cat([args, torch.tensor(extra, dtype=args.dtype).to(args.device)], 1)

    def parameter_columns(self, problem: Problem) -> tuple[int, ...]:
        return (*problem.parameter_columns, *range(self.state.start, self.state.stop))

    def wrap(self, kind: type[Kind], inner: nn.Module | None = None) -> Kind:
        """One module for each, since the native engine compiles each module that it has not seen."""
        key, made = (kind, inner, self.system.field, self.width), self.system.wrappers
        if key not in made:
            made[key] = kind(self, inner)
        return made[key]  # type: ignore[return-value]

    def held(self) -> System:
        """With its clock stopped, so without the events that come at a time or a row."""
        system = self.system
        events = (system.events[index] for index in system.triggered_by(Trigger.WHEN))
        return replace(
            system,
            field=self.wrap(Relaxing, system.field),
            start=self.wrap(Given),
            events=tuple(replace(e, action=e.action and self.wrap(Held, e.action)) for e in events),
            conditions=system.conditions and self.wrap(Held, system.conditions),
            steady_start=None,
        )

    def started(self) -> System:
        """Its start reads the state in the args, or is that state."""
        return replace(self.system, start=self.wrap(Start, self.system.start), steady_start=None)


class Wrapper(nn.Module):
    def __init__(self, extension: Extension, inner: nn.Module | None) -> None:
        super().__init__()
        self.extension, self.inner = extension, inner

    def number(self, point: Point, which: int) -> Tensor:
        return point.args[:, self.extension.column(which)]

    def call(self, point: Point, module: nn.Module | None = None) -> Tensor:
        module = self.inner if module is None else module
        assert module is not None
        return module(point._replace(args=point.args[:, : self.extension.width]))  # type: ignore[no-any-return]


class Plain(Wrapper):
    def forward(self, point: Point) -> Tensor:
        return self.call(point)


class State(Wrapper):
    def forward(self, point: Point) -> Tensor:
        return point.y


class Given(Wrapper):
    def forward(self, point: Point) -> Tensor:
        return point.args[:, self.extension.state]


class Start(Wrapper):
    def forward(self, point: Point) -> Tensor:
        y = point.args[:, self.extension.state]
        usual, times = self.call(point._replace(y=y)).tensor_split([y.shape[1]], 1)
        return torch.cat([torch.where(self.number(point, GIVEN)[:, None] != 0, y, usual), times], 1)


class Held(Wrapper):
    def forward(self, point: Point) -> Tensor:
        return self.call(point._replace(t=self.number(point, TIME), since=self.number(point, SINCE)))


class Relaxing(Held):
    def forward(self, point: Point) -> Tensor:
        return super().forward(point) * self.number(point, DURATION)[:, None]


class Timed(Wrapper):
    """All that the time could change: the slope, then the conditions, then the time left to each event."""

    def __init__(self, extension: Extension, inner: nn.Module | None) -> None:
        super().__init__(extension, inner)
        system = extension.system
        self.parts = nn.ModuleList(part for part in (system.field, system.conditions) if part is not None)

    def forward(self, point: Point) -> Tensor:
        times = self.call(point._replace(t=self.number(point, TIME)))[:, point.y.shape[1] :]
        left = times - point.t.reshape(-1, 1)
        return torch.cat([*(self.call(point, part) for part in self.parts), left], 1)
