"""A solver for trajectories with samples before their start, made of two of an engine's ordinary ones.

One solves what follows the start. The other solves dy/ds = -f(-s, y) for what precedes it. Both begin from
the model's own start, so their outputs only have to be put in order, and their gradients added.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.ode.method import Method
from node_cli.ode.problem import INPUT, SAMPLE, Ints, Problem, Schedule, ranges
from node_cli.ode.solution import Gradient, Solution, Tape
from node_cli.ode.solver import Solver
from node_cli.ode.system import Point, System

Binder = Callable[[Problem], Solver]


def goes_backward(schedule: Schedule) -> bool:
    return bool((schedule.earliest < schedule.start).any())


class Mirrored(nn.Module):
    """A model function, for a solver whose clock runs the other way."""

    def __init__(self, inner: nn.Module, sign: float) -> None:
        super().__init__()
        self.inner, self.sign = inner, sign

    def forward(self, point: Point) -> Tensor:
        values: Tensor = self.inner(point._replace(t=-point.t, since=-point.since))
        return values if self.sign > 0 else -values


def _mirrored(system: System, inner: nn.Module, sign: float = 1.0) -> nn.Module:
    """One module for each, since the native engine compiles each module that it has not seen."""
    return system.wrappers.setdefault((Mirrored, inner, sign), Mirrored(inner, sign))


def _backward(problem: Problem) -> Problem:
    system = problem.system
    mirrored = replace(
        system,
        field=_mirrored(system, system.field, -1.0),
        start=_mirrored(system, system.start),
        events=tuple(replace(e, action=e.action and _mirrored(system, e.action)) for e in system.events),
        conditions=system.conditions and _mirrored(system, system.conditions),
    )
    return replace(problem, system=mirrored, readout=_mirrored(system, problem.readout))


def _reversed(schedule: Schedule, early: Ints, parents: Ints) -> tuple[Schedule, Ints]:
    """From each start down to its earliest sample. Also gives the points that its samples stand for.

    `early` are the points before the start. Going down, a row's inputs give way to those of the row above.
    """
    parts, sampled = [], []
    for parent, points in zip(
        parents, np.split(early, np.searchsorted(early, schedule.offsets[parents[1:]])), strict=True
    ):
        is_sample = schedule.kind[points] == SAMPLE
        earliest = schedule.row[points[is_sample][0]]
        changes = points[~is_sample & (schedule.row[points] > earliest)]
        both = np.concatenate([points[is_sample], changes])
        both = both[np.argsort(-schedule.row[both], kind="stable")]
        kind = np.where(schedule.kind[both] == SAMPLE, SAMPLE, INPUT)
        time, row = -schedule.time[both], schedule.row[both] - (kind == INPUT)
        lead = (-schedule.start[parent], INPUT, schedule.row[points[-1]])
        parts.append([np.append(first, rest) for first, rest in zip(lead, (time, kind, row), strict=True)])
        sampled.append(both[kind == SAMPLE])
    time, kind, row = map(np.concatenate, zip(*parts, strict=True))
    whole, offsets = schedule.repeated(parents), np.cumsum([0, *(len(part[0]) for part in parts)])
    mirrored = replace(whole, origin=-whole.origin, start=-whole.start, knot=-whole.knot, at_rest=None)
    return replace(mirrored, offsets=offsets, time=time, kind=kind, row=row), np.concatenate(sampled)


@dataclass(frozen=True)
class _Part:
    solver: Solver
    parents: Ints  # The trajectories that have one.
    samples: Ints  # The place of each of its samples among all.
    is_backward: bool

    def of(self, parameters: Tensor) -> Tensor:
        return parameters[torch.from_numpy(self.parents)]


class BothWays(Solver):
    def __init__(self, bind: Binder, problem: Problem, method: Method) -> None:
        self.bind, self.problem, self.method = bind, problem, method
        schedule = problem.schedule
        owner = np.repeat(np.arange(len(schedule)), np.diff(schedule.offsets))
        is_early, is_sample = schedule.time < schedule.start[owner], schedule.kind == SAMPLE
        self.parts: list[_Part] = []
        if len(parents := np.unique(owner[~is_early & is_sample])):
            later = replace(problem, schedule=schedule.thinned(~is_early)).select(parents)
            samples = schedule.samples_before[np.flatnonzero(~is_early & is_sample)]
            self.parts.append(_Part(bind(later), parents, samples, is_backward=False))
        if len(parents := np.unique(owner[is_early & is_sample])):
            points = ranges(schedule.offsets[parents], np.diff(schedule.offsets)[parents])
            way, sampled = _reversed(schedule, points[is_early[points]], parents)
            earlier = replace(_backward(problem.select(parents)), schedule=way)
            self.parts.append(
                _Part(bind(earlier), parents, schedule.samples_before[sampled], is_backward=True)
            )
        self.order = torch.from_numpy(np.argsort(np.concatenate([part.samples for part in self.parts])))

    def solve(self, weights: Tensor, parameters: Tensor, log_events: bool = False) -> Solution:
        return self._whole(
            [part.solver.solve(weights, part.of(parameters), log_events) for part in self.parts]
        )

    def jacobian(self, weights: Tensor, parameters: Tensor, indices: Ints | None = None) -> Solution:
        if indices is not None:
            return self._of(indices).jacobian(weights, parameters[torch.from_numpy(indices)])
        found = [part.solver.jacobian(weights, part.of(parameters)) for part in self.parts]
        by_weights = self._in_order([each.grad_weights for each in found])
        by_parameters = self._in_order([each.grad_parameters for each in found])
        return replace(self._whole(found), grad_weights=by_weights, grad_parameters=by_parameters)

    def _record_for_reverse(self, weights: Tensor, parameters: Tensor, indices: Ints | None) -> Solution:
        if indices is not None:
            return self._of(indices).record(weights, parameters[torch.from_numpy(indices)])
        found = [part.solver.record(weights, part.of(parameters)) for part in self.parts]
        tapes, solution = [each.tape for each in found if each.tape is not None], self._whole(found)
        solution.tape = _BothTapes(self, tapes) if len(tapes) == len(found) else None
        return solution

    def _of(self, indices: Ints) -> Solver:
        return BothWays(self.bind, self.problem.select(indices), self.method)

    def _in_order(self, by_part: list[Tensor | None]) -> Tensor:
        joined = torch.cat([each for each in by_part if each is not None])
        return joined.index_select(0, self.order.to(joined.device))

    def _whole(self, found: list[Solution]) -> Solution:
        """A trajectory ends where its later part does, unless only the earlier one fails."""
        schedule = self.problem.schedule
        counts, end = np.zeros((len(schedule), 3), np.int64), schedule.end.copy()
        firings, unrest = [], {}
        for part, each in zip(self.parts, found, strict=True):
            counts[part.parents, 1:] += each.counts[:, 1:]
            decides = (each.status < 0) & (counts[part.parents, 0] >= 0) | (not part.is_backward)
            counts[part.parents[decides], 0] = each.status[decides]
            end[part.parents[decides]] = each.end[decides] * (-1 if part.is_backward else 1)
            if not part.is_backward:
                firings = [replace(firing, index=int(part.parents[firing.index])) for firing in each.firings]
                unrest = {int(part.parents[row]): why for row, why in (each.unrest or {}).items()}
        return Solution(
            self._in_order([each.outputs for each in found]),
            counts,
            end,
            firings,
            findings=[finding for each in found for finding in each.findings],
            stiff_steps=sum(each.stiff_steps for each in found),
            unrest=unrest or None,
        )


@dataclass(frozen=True)
class _BothTapes:
    solver: BothWays
    tapes: list[Tape]

    def vjp(self, cotangent: Tensor | None = None) -> Gradient:
        parts = self.solver.parts
        shares = [None if cotangent is None else cotangent[torch.from_numpy(part.samples)] for part in parts]
        found = [tape.vjp(share) for tape, share in zip(self.tapes, shares, strict=True)]
        own = torch.cat([each.parameters for each in found])
        parents = torch.from_numpy(np.concatenate([part.parents for part in parts])).to(own.device)
        summed = own.new_zeros((len(self.solver.problem.schedule), own.shape[1])).index_add(0, parents, own)
        findings = [finding for each in found for finding in each.findings]
        return Gradient(torch.stack([each.weights for each in found]).sum(0), summed, findings)
