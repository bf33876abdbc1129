"""torchdiffeq's meaning of a solve, from compiled runs: its grids, interpolation and gradients by time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from node_cli.compiler.unsupported import Unsupported
from node_cli.dropin.function import Reference, Run
from node_cli.dropin.program import Grid
from node_cli.dropin.request import FIXED, Request
from node_cli.dropin.sites import Prepared

Parts = Sequence[Tensor]


class Solving:
    def __init__(self, request: Request, prepared: Prepared, reference: Reference) -> None:
        self.request, self.prepared, self.reference = request, prepared, reference
        layout, like = prepared.program.layout, request.parts[0]
        self.method, self.inputs = (
            request.method(layout, prepared.recorded.recording.results),
            layout.inputs(prepared.recorded.recording.captured, like),
        )
        self.unused: list[Tensor] = []
        self.clock = _clock(request.direction, like.dtype, like.device)
        self.moving = request.t.requires_grad and torch.is_grad_enabled()

    def run(self, grid: Grid) -> Run:
        return Run(self.prepared, self.method, grid, self.request.insist, self.reference, len(self.unused))

    def through(self, times: Sequence[float], y: Parts, sampled: tuple[bool, ...] | None = None) -> Parts:
        grid = Grid(tuple(times if self.request.direction > 0 else (-t for t in times)), sampled)
        return self.run(grid)(self.clock, *y, *self.inputs, *self.unused)

    def samples(self, func: Any) -> Parts:
        request = self.request
        if request.name in FIXED:
            return self._on_fixed_grid(func)
        if not self.moving:
            return self.through(request.times, request.parts)
        # A later sample moves along the solution, and a later start moves the solution back.
        t = request.t.to(request.parts[0])
        samples = self.through(request.times, self.moved(request.parts, t[0], -1))
        by_time = [self.moved(y, time, 1) for time, y in zip(t, zip(*samples, strict=True), strict=True)]
        return [torch.stack(part) for part in zip(*by_time, strict=True)]

    def moved(self, y: Parts, t: Tensor, sign: int) -> Parts:
        """The same values, with the derivative by t that they have along the solution."""
        shift = sign * (t - t.detach())
        return [part + shift * slope for part, slope in zip(y, self.slopes(t, y), strict=True)]

    def slopes(self, t: Tensor, y: Parts) -> Parts:
        with torch.enable_grad():
            found = self.prepared.recorded.call(t.detach(), *(part.detach().requires_grad_() for part in y))
        return [shaped(slope.detach(), part) for slope, part in zip(found, y, strict=False)]

    def _on_fixed_grid(self, func: Any) -> Parts:
        request, t = self.request, self.request.t
        grid = _fixed_grid(request, func)
        if grid is t:
            return self._step_by_step(grid) if self.moving else self.through(request.times, request.parts)
        way = request.direction
        after = torch.searchsorted(way * grid.detach(), way * t.detach()).clamp(1, len(grid) - 1)
        share = ((t - grid[after - 1]) / (grid[after] - grid[after - 1])).to(request.parts[0])
        if torch.is_grad_enabled() and grid.requires_grad:
            samples = self._step_by_step(grid)
        else:
            sampled = torch.zeros_like(grid, dtype=torch.bool).index_fill(
                0, torch.cat([after - 1, after]), True
            )
            samples = self.through(grid.tolist(), request.parts, tuple(sampled.tolist()))
            after = sampled.cumsum(0)[after] - 1
        share = share.where((share != 0) & (share != 1), share.detach())  # As in torchdiffeq.
        return [x[after - 1].lerp(x[after], share.view(-1, *[1] * (x.dim() - 1))) for x in samples]

    def _step_by_step(self, grid: Tensor) -> Parts:
        """Each step on a clock of its own, which gives the exact gradient by both of its ends."""
        run, states, like = self.run(Grid((0.0, 1.0), (False, True))), [self.request.parts], self.clock
        for start, end in pairwise(grid):
            clock = torch.stack([start, end - start]).to(like)
            states.append(tuple(part[0] for part in run(clock, *states[-1], *self.inputs, *self.unused)))
            self.prepared.count(1)
        self.prepared.count(-1)
        return [torch.stack(part) for part in zip(*states, strict=True)]


def shaped(slope: Tensor, part: Tensor) -> Tensor:
    if slope.shape == part.shape and slope.dtype == part.dtype:
        return slope
    return (slope.reshape(part.shape) if slope.numel() == part.numel() else slope).to(part.dtype)


@lru_cache
def _clock(direction: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([0, direction], dtype=dtype, device=device)


def _fixed_grid(request: Request, func: Any) -> Tensor:
    t, step, constructor = (
        request.t,
        request.options.get("step_size"),
        request.options.get("grid_constructor"),
    )
    if len(t) == 1 or (step is None and constructor is None):
        return t
    if step is not None and constructor is not None:
        raise Unsupported("it has both step_size and grid_constructor")
    if constructor is not None:
        flat = (
            request.parts[0] if len(request.parts) == 1 else torch.cat([x.flatten() for x in request.parts])
        )
        grid: Tensor = constructor(func, flat, t).to(t)
    else:
        assert step is not None
        count = int(((t[-1] - t[0]).abs() / step + 1).ceil())
        grid = t[0] + request.direction * step * torch.arange(count - 1, dtype=t.dtype, device=t.device)
        grid = torch.cat([grid[request.direction * (t[-1] - grid) > 0], t[-1:]])
    if not (grid[0] == t[0] and grid[-1] == t[-1] and (request.direction * grid.diff() > 0).all()):
        raise Unsupported("its grid does not run from the first time to the last")
    return grid
