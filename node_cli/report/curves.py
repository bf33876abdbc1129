"""A simulation as arrays to draw, and a second one on a denser grid for smooth curves."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np

from node_cli.data.dataset import SPLITS, Floats, Trajectory
from node_cli.ode.problem import Ints, ranges
from node_cli.ode.solution import Status
from node_cli.ode.system import Trigger
from node_cli.report.view import View
from node_cli.training.simulation import Simulation, simulate
from node_cli.training.timeline import Flags, Timeline

MOST_CURVES = 48
_POINTS_IN_ALL, _FEWEST_POINTS = 6000, 200
_INTERPRETED_POINTS, _MOST_INTERPRETED_STEPS = 160, 300  # In Python, each costs about a millisecond.
_AGREEMENT = 0.005  # Of a state's range, which is about a line's width.
_HUGE = 1e150  # Beyond this, arithmetic on an axis overflows.


def drawable(values: Floats) -> Floats:
    return np.where(np.abs(values) < _HUGE, values, np.nan)


@dataclass(frozen=True)
class Samples:
    """The rows of one simulation, which may be of some of the dataset's trajectories only."""

    simulation: Simulation
    members: Ints  # Their positions in the dataset.

    @property
    def timeline(self) -> Timeline:
        return self.simulation.timeline

    @cached_property
    def owner(self) -> Ints:
        return self.members[self.timeline.owner]

    @cached_property
    def t(self) -> Floats:
        """Rows after a stop are moved back to it, since they hold the state of that time."""
        timeline, solution = self.timeline, self.simulation.solution
        if solution is None:
            return timeline.t
        stop = np.where(solution.status >= Status.STOPPED, solution.end + timeline.origin, np.inf)
        return np.minimum(timeline.t, stop[timeline.owner])

    @cached_property
    def states(self) -> dict[str, Floats]:
        return dict(zip(self.timeline.model.states, drawable(self.simulation.states).T, strict=True))

    @cached_property
    def observables(self) -> dict[str, Floats]:
        names = self.timeline.model.observation.names
        return dict(zip(names, drawable(self.simulation.observables).T, strict=True))


class Curves:
    def __init__(self, view: View) -> None:
        self.view, self.timeline = view, view.simulation.timeline
        self.model, self.dataset = self.timeline.model, self.timeline.dataset
        self.rows = Samples(view.simulation, np.arange(len(self.dataset.trajectories)))
        columns = {name: drawable(self.timeline.column(name)) for name in self.model.observation.names}
        self.measured = {name: values for name, values in columns.items() if np.isfinite(values).any()}

    @cached_property
    def shown(self) -> Ints:
        """The trajectories that get curves. Any first few of them have every split."""
        last = self.timeline.split[self.timeline.offsets[1:] - 1]
        groups = [np.flatnonzero(last == split) for split in range(len(SPLITS))]
        mixed = [member for each in zip_longest(*groups) for member in each if member is not None]
        return np.array(mixed[:MOST_CURVES])

    @cached_property
    def log_time(self) -> bool:
        """Whether the samples span decades, and most would crowd at the start of a linear axis."""
        t = self.timeline.t[self.timeline.t > 0]
        if len(t) < 4 or self.timeline.origin.min() < 0 or not self.measured:
            return False
        return bool(t.max() >= 1000 * t.min() and np.median(t) < 0.03 * t.max())

    @cached_property
    def smooth(self) -> Samples:
        """The data's own rows where more would cost much, or would give another solution."""
        if not self._can_refine():
            return self.rows
        members = np.sort(self.shown)
        refined = [self._refined(member) for member in members]
        kept = np.concatenate([original for _, original in refined])
        if kept.all():
            return self.rows
        dataset = replace(self.dataset, trajectories=[each for each, _ in refined])
        dense = simulate(self.model, dataset, self.view.backend)
        original = self.view.simulation.states[np.isin(self.rows.owner, members)]
        return Samples(dense, members) if _agree(dense.states[kept], original) else self.rows

    @cached_property
    def events(self) -> dict[str, tuple[Ints, Floats]]:
        """The trajectory and the time of each firing, but for those of every step."""
        solution, marks = self.view.simulation.solution, {}
        for index, event in enumerate(self.model.system.events if solution else ()):
            fired = [f for f in solution.firings if f.event == index] if solution else []
            if fired and event.trigger != Trigger.EVERY_STEP:
                members = np.array([firing.member for firing in fired])
                marks[event.name] = members, np.array([f.t for f in fired]) + self.timeline.origin[members]
        return marks

    def state_data(self, name: str) -> Floats | None:
        """The measurements of a state that is observed directly."""
        return self.measured.get(self.model.observation.states.get(self.model.states.index(name), ""))

    @property
    def _compiled(self) -> bool:
        return self.view.backend.engine.name == "native"

    @property
    def _on_solver_grid(self) -> bool:
        """Further samples would shorten fixed steps, which an action after every step would feel."""
        stepwise = self.model.system.triggered_by(Trigger.EVERY_STEP)
        return bool(stepwise) and not self.view.backend.method.adaptive

    def _can_refine(self) -> bool:
        solution = self.view.simulation.solution
        if solution is None or self.model.observation.combine is not None:  # Stencils depend on the samples.
            return False
        steps = int(solution.counts[self.shown, 1:].sum(1).max())
        return self._compiled or steps <= _MOST_INTERPRETED_STEPS

    def _refined(self, member: int) -> tuple[Trajectory, Flags]:
        """With empty rows between its own, and which those own rows are."""
        each, extra = self.dataset.trajectories[member], self._times_between(member)
        before = np.searchsorted(each.t, extra)
        original = np.insert(np.ones(len(each), bool), before, False)
        columns = {name: np.insert(values, before, np.nan) for name, values in each.columns.items()}
        t, split = np.insert(each.t, before, extra), np.insert(each.split, before, each.split[before])
        return replace(each, t=t, split=split, columns=columns, lines=None, skip=0), original

    def _times_between(self, member: int) -> Floats:
        each, solution = self.dataset.trajectories[member], self.view.simulation.solution
        assert solution is not None
        end = min(each.t[-1], each.start + solution.end[member])
        knots = np.unique(np.concatenate([[each.start, end], each.t[each.t < end]]))
        if len(knots) < 2:
            return knots[:0]
        gaps, points = np.diff(knots), max(_FEWEST_POINTS, _POINTS_IN_ALL // len(self.shown))
        points = points if self._compiled else _INTERPRETED_POINTS
        shares = np.full(len(gaps), 1 / len(gaps)) if self.log_time else gaps / gaps.sum()
        pieces = np.round(points * shares)
        if self._on_solver_grid:
            pieces = np.ceil(gaps / self.view.backend.method.fixed_step - 1e-9)
        times = [_divided(knots, np.maximum(pieces, 1).astype(np.int64)), np.array([end])]
        if self.view.backend.engine.name != "torchdiffeq":  # A corner or a jump needs a point on each side.
            fired = [t[members == member][:points] for members, t in self.events.values()]
            times += [t + side * 1e-6 * gaps.sum() for t in fired for side in (-1, 1)]
        extra = np.setdiff1d(np.concatenate(times), each.t)
        return extra[(extra >= each.start) & (extra <= end)]


def _divided(knots: Floats, pieces: Ints) -> Floats:
    gap = np.repeat(np.arange(len(pieces)), pieces)
    times: Floats = knots[gap] + np.diff(knots)[gap] * ranges(np.zeros_like(pieces), pieces) / pieces[gap]
    return times


def _agree(again: Floats, original: Floats) -> bool:
    for new, old in zip(drawable(again).T, drawable(original).T, strict=True):
        known = old[np.isfinite(old)]
        size = (np.ptp(known) or np.abs(known).max()) if len(known) else math.inf
        slack = _AGREEMENT * max(size, np.ptp(np.nan_to_num(new)) if len(known) == 1 else 0)
        if not (np.abs(new - old)[np.isfinite(old)] <= slack).all():
            return False
    return True
