"""A recorded function as the modules of a System. Time runs on a clock: t = origin + scale s."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from node_cli.compiler.unsupported import Unsupported
from node_cli.dropin.layout import Layout
from node_cli.dropin.recording import CHANGES, Call, Recording, Replay
from node_cli.ode.system import DIRECTIONS, Event, Point, System, Trigger, Weights


@dataclass(frozen=True)
class Recorded:
    """A function as it was at one call. It gives each part's slope, and then any event's condition."""

    call: Call
    recording: Recording

    def replayed(
        self, layout: Layout, t: Tensor, y: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        replay = Replay(self.recording, layout.captured_from(self.recording.captured, inputs))
        results = replay.run(self.call, t, *y)
        same_shapes = [part.shape for part in y] == list(layout.states)
        if replay.pending or (same_shapes and replay.signature != self.recording.signature):
            raise Unsupported(CHANGES)
        return results


class Field(nn.Module):
    """It holds the user's function only while it is compiled, so that none of their tensors is kept alive."""

    def __init__(self, layout: Layout, recorded: Recorded, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.layout, self.tensors = layout, nn.ParameterList(each.detach().clone() for each in weights)
        self.recorded: Recorded | None = recorded

    def forward(self, point: Point) -> Tensor:
        return self.results(point, slice(len(self.layout.states))).mul(self.tensors[0][1])

    def results(self, point: Point, wanted: slice) -> Tensor:
        clock = self.tensors[0]
        t = clock[0] + clock[1] * point.t
        if self.layout.batch:
            return self.of_rows(t, point.y, point.args, wanted)
        rows = zip(point.y.split(1), point.args.split(1), strict=True)
        return torch.cat([self.of_rows(t, y, args, wanted) for y, args in rows])

    def of_rows(self, t: Tensor, y: Tensor, args: Tensor, wanted: slice) -> Tensor:
        assert self.recorded is not None
        layout, shapes = self.layout, [shape for shape, _ in self.layout.by_row.values()]
        parts, own = layout.parted(y, layout.states), layout.parted(args[:, y.shape[1] :], shapes)
        results = self.recorded.replayed(layout, t, parts, [*own, *list(self.tensors)[1:]])
        # torchdiffeq flattens the slopes of a tuple, and broadcasts that of a tensor.
        results[0] = results[0].expand_as(parts[0]) if len(parts) == 1 else results[0]
        if any(slope.numel() != part.numel() for slope, part in zip(results, parts, strict=False)):
            raise Unsupported("a slope has another size than its state")
        return layout.joined(results[wanted], len(y)).to(y.dtype)


class _Condition(nn.Module):
    def __init__(self, field: Field) -> None:
        super().__init__()
        self.field = field

    def forward(self, point: Point) -> Tensor:
        return self.field.results(point, slice(-1, None))


class _Start(nn.Module):
    def forward(self, point: Point) -> Tensor:
        return point.args[:, : point.y.shape[1]]


class State(nn.Module):
    def forward(self, point: Point) -> Tensor:
        return point.y


def system_of(field: Field, has_event: bool) -> System:
    events = (Event("event_fn", Trigger.WHEN, stop=True, direction=DIRECTIONS["down"]),) * has_event
    conditions = _Condition(field) if has_event else None
    return System(sum(field.layout.state_widths), Weights(field), field, _Start(), events, conditions)
