"""Further sample times between a trajectory's own, for drawing smooth curves."""

from collections.abc import Iterator

import numpy as np

from node_cli.data.dataset import Floats, Trajectory
from node_cli.ode.problem import Ints, ranges
from node_cli.ode.system import Trigger
from node_cli.report.view import View

Firings = dict[str, tuple[Ints, Floats]]  # For each event, the trajectories and the times.

_POINTS_IN_ALL, _FEWEST_POINTS = 6000, 160
# Off the native engine, a dense solve is skipped if it takes over 300 solver steps and training took under 20
# optimiser steps: it would be a noticeable part of the run.
_SHORT_SOLVE, _LONG_TRAINING = 300, 20


def grids(
    view: View, indices: Ints, logarithmic: bool, firings: Firings, most_rows: int
) -> Iterator[list[Floats]]:
    """Candidate grids, finest first, each with an array of times for each trajectory.

    Extra samples shorten fixed steps and may change the solution, so the solver's own grid is the fallback.
    """
    timeline, solution, method = view.simulation.timeline, view.simulation.solution, view.backend.method
    if solution is None:
        return
    compiled, steps = (
        view.backend.engine.capabilities.compiled,
        int(solution.counts[indices, 1:].sum(1).max()),
    )
    expensive = not compiled and steps > _SHORT_SOLVE and view.result.steps < _LONG_TRAINING
    if expensive and timeline.dataset.measured:
        return
    points = _POINTS_IN_ALL // len(indices)
    points = max(_FEWEST_POINTS, points if compiled else min(points, steps))
    points = min(points, most_rows // len(indices))
    chosen = [timeline.trajectories[index] for index in indices]
    if method.adaptive or not timeline.model.system.triggered_by(Trigger.EVERY_STEP):
        fired = [[t[owners == index][:points] for owners, t in firings.values()] for index in indices]
        parts = zip(chosen, solution.end[indices], fired, strict=True)
        yield [
            _fine(each, each.start + end, points, logarithmic, event_times)
            for each, end, event_times in parts
        ]
    if not method.adaptive and points:
        yield [_solver_grid(each, method.fixed_step, points) for each in chosen]


def _fine(each: Trajectory, end: float, points: int, logarithmic: bool, fired: list[Floats]) -> Floats:
    end = max(min(end, each.end), each.start)
    knots = np.unique(np.concatenate([[each.start, end], each.t[each.t < end]]))
    weights = np.ones(len(knots) - 1) if logarithmic else np.diff(knots)
    times = [_divided(knots, np.round(points * weights / weights.sum())), np.array([end])]
    # A corner or a jump needs a point on each side.
    times += [t + side * 1e-6 * (end - each.begin) for t in fired for side in (-1, 1)]
    joined: Floats = np.concatenate(times)
    return joined[(joined >= each.begin) & (joined <= end)]


def _solver_grid(each: Trajectory, step: float, points: int) -> Floats:
    knots = np.unique(np.append(each.clock, each.start))
    pieces = np.ceil(np.diff(knots) / step - 1e-9)
    return _divided(knots, pieces)[:: max(1, int(pieces.sum()) // (2 * points))]


def _divided(knots: Floats, pieces: Floats) -> Floats:
    counts = np.maximum(pieces, 1).astype(np.int64)
    gap = np.repeat(np.arange(len(counts)), counts)
    times: Floats = knots[gap] + np.diff(knots)[gap] * ranges(np.zeros_like(counts), counts) / counts[gap]
    return times
