"""New sample times for a dataset. Its own rows stay, so inputs, doses and fixed steps are as they were."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from node_cli.data.dataset import Dataset, Floats, Trajectory
from node_cli.diagnostic import bad_config
from node_cli.ode.method import Method
from node_cli.ode.rules import SLIVER

Flags = NDArray[np.bool_]
MOST_ROWS, MOST_CELLS = 20_000_000, 400_000_000


@dataclass(frozen=True)
class Sampling:
    """With nothing set, the data's own rows."""

    until: float | None = None
    step: float | None = None
    times: Sequence[float] | Floats | None = None

    def __post_init__(self) -> None:
        if self.until is not None and not math.isfinite(self.until):
            raise bad_config("--until", f"The end time is {self.until}.", "Give a finite time.")
        if self.step is not None and not 0 < self.step < math.inf:
            raise bad_config("--step", f"The step is {self.step:g}.", "Give a number above zero.")
        if self.times is not None and (self.until is not None or self.step is not None):
            raise bad_config("times", "`times` does not go with `until` or `step`.", "Keep one or the other.")
        if self.times is not None and not (np.size(self.times) and np.isfinite(self.times).all()):
            raise bad_config("times", "These are not sample times.", "List one or more finite times.")

    @property
    def is_default(self) -> bool:
        return self.until is None and self.step is None and self.times is None


def usual_gap(trajectories: Sequence[Trajectory]) -> float | None:
    """The median time between rows; where there is one row, the time that leads up to it."""
    for times in ([e.clock for e in trajectories], [np.append(e.start, e.clock) for e in trajectories]):
        gaps = np.concatenate([np.diff(np.unique(t)) for t in times])
        if len(gaps):
            gap, noise = float(np.median(gaps)), 2 * np.spacing(max(np.abs(t).max() for t in times))
            return next(short for n in range(17) if abs((short := float(f"{gap:.{n}e}")) - gap) <= noise)
    return None


def longest_gap(dataset: Dataset) -> float:
    return max(
        float(np.diff(np.sort(np.append(each.start, each.clock))).max()) for each in dataset.trajectories
    )


def resample(
    dataset: Dataset, sampling: Sampling, method: Method, trained_gap: float | None, width: int = 1
) -> tuple[Dataset, Flags]:
    """The dataset with empty rows added, and which of all its rows are the samples asked for.

    `width` is the number of values in a sample.
    """
    if sampling.is_default:
        return dataset, np.ones(sum(map(len, dataset.trajectories)), bool)
    most = min(MOST_ROWS, MOST_CELLS // max(1, width)) // len(dataset.trajectories)
    grids = [
        _Grid(without_rests(each), usual_gap([each]) or trained_gap or sampling.step, most)
        for each in dataset.trajectories
    ]
    parts = [grid.resampled(sampling, method, bool(dataset.measured)) for grid in grids]
    return replace(dataset, trajectories=[part for part, _ in parts]), np.concatenate([m for _, m in parts])


def without_rests(each: Trajectory) -> Trajectory:
    """One of those rows stays, at the last finite time, if a column would otherwise have no value."""
    finite = np.isfinite(each.t)
    if finite.all():
        return each
    given = not finite.any() or any(np.isnan(values[finite]).all() for values in each.columns.values())
    return replace(each, t=each.clock).take(slice(int(finite.sum()) + given))


@dataclass(frozen=True)
class _Grid:
    data: Trajectory
    gap: float | None
    most: int

    def resampled(self, sampling: Sampling, method: Method, observed: bool) -> tuple[Trajectory, Flags]:
        end = self.end(sampling)
        data_times = np.concatenate([[self.data.start], self.data.t])
        if sampling.times is None and sampling.step is None:
            usual = np.append(self.data.t, self.continued(end))
            end = float(_snapped(np.array([end]), np.append(data_times[0], usual))[0])
            samples = np.append(usual[usual <= end], end)
        elif sampling.step is None:
            samples = np.ravel(np.asarray(sampling.times, np.float64))
        else:
            samples = self.even(self.data.begin, sampling.step, end, "--step")
            if sampling.until is not None or not observed:
                samples = np.append(samples, _snapped(np.array([end]), samples))
        tstops = (
            data_times
            if method.adaptive
            else self.step_ends(np.append(data_times, self.continued(end)), method)
        )
        samples = np.unique(_snapped(samples, tstops))
        whole = self.with_rows(np.union1d(samples, tstops[(tstops > self.data.begin) & (tstops < end)]))
        sampled = np.isin(whole.t, samples)
        if sampling.times is not None or sampling.step is not None:
            # Of rows at one time, keep the last: it follows all doses.
            sampled &= np.diff(whole.t, append=np.inf) > 0
        return whole, sampled

    def end(self, sampling: Sampling) -> float:
        last = float(self.data.t[-1]) if sampling.until is None else sampling.until
        asked = np.atleast_1d(last if sampling.times is None else sampling.times)
        if asked.min() < self.data.begin:
            message = (
                f"Trajectory {self.data.id} starts at t = {self.data.begin:.12g}, after {asked.min():.12g}."
            )
            fix = "Give a later time. Times have the data's own origin: they do not count from its first row."
            raise bad_config("--until" if sampling.times is None else "times", message, fix)
        return float(asked.max())

    def continued(self, end: float) -> Floats:
        """The data's spacing from its last row, to the end or just past it."""
        last = float(self.data.t[-1])
        if end <= last:
            return np.zeros(0)
        if self.gap is None:
            raise bad_config("--step", "The data has one time, so it has no spacing.", "Give a --step.")
        return self.even(last, self.gap, end + self.gap, "--until")[1:]

    def even(self, first: float, step: float, end: float, key: str) -> Floats:
        count = (end - first + 2 * np.spacing(abs(end))) / step + 1e3 * SLIVER
        if count >= self.most:
            message = (
                f"Samples {step:g} apart up to t = {end:g} would make over {self.most:,} rows a trajectory."
            )
            raise bad_config(key, message, "Give a longer --step or an earlier --until.")
        times = first + step * np.arange(math.floor(count) + 1)
        # 3 * 0.1 should read 0.3.
        short = np.round(times, 14 - math.floor(math.log10(max(abs(first), abs(end), step))))
        tidy = np.where(np.abs(short - times) <= 2 * np.spacing(np.abs(times)), short, times)
        tidy[0] = first
        return tidy

    def step_ends(self, points: Floats, method: Method) -> Floats:
        """The ends of a fixed-step method's steps between these schedule points.

        They become rows, so that a new sample splits a step and moves no other.
        """
        points = np.unique(points)
        gaps = np.diff(points)
        counts = np.maximum(1, np.ceil(gaps / method.fixed_step * (1 - SLIVER)))
        if counts.sum() >= self.most:
            return points  # Steps this short hardly depend on where they end.
        interval = np.repeat(np.arange(len(gaps)), counts.astype(np.int64))
        index = np.arange(len(interval)) - (np.cumsum(counts) - counts)[interval]
        return np.append(points[interval] + index * (gaps / counts)[interval], points[-1])

    def with_rows(self, times: Floats) -> Trajectory:
        data, new = self.data, np.setdiff1d(times, self.data.t)
        at = np.searchsorted(data.t, new)
        return replace(
            data,
            t=np.insert(data.t, at, new),
            split=np.insert(data.split, at, data.split[np.minimum(at, len(data) - 1)]),
            columns={name: np.insert(values, at, np.nan) for name, values in data.columns.items()},
            lines=None if data.lines is None else np.insert(data.lines, at, 0),
        )


def _snapped(times: Floats, points: Floats) -> Floats:
    """Move each time that is within rounding of a schedule point onto it.

    Otherwise a tiny step between the two would fire `every_step` events.
    """
    points = np.unique(points)
    if len(points) < 2:
        return times
    after = np.clip(np.searchsorted(points, times), 1, len(points) - 1)
    low, high = points[after - 1], points[after]
    nearest = np.where(times - low < high - times, low, high)
    near = np.abs(nearest - times) <= 10 * SLIVER * (high - low) + 4 * np.spacing(np.abs(nearest))
    return np.where(near, nearest, times)
