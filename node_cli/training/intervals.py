"""What a profile says of each parameter, in numbers and in words."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from node_cli.tensors import to_host
from node_cli.training.estimate import Estimate
from node_cli.training.profile import BETTER, Ending, Point, Side

Stopped = Callable[[Point], list[str]]
_FLAT = 0.01  # In deviance.


@dataclass(frozen=True)
class Interval:
    value: float
    low: float | None  # None is an open end.
    high: float | None
    shape: str  # closed, open or flat.
    note: str
    curve: list[tuple[float, float]]  # Values, rising, each with its deviance.
    logarithmic: bool
    stderr: float  # By the curvature alone.

    @classmethod
    def of(
        cls, fit: Estimate, place: int, level: float, down: Side, up: Side, rivals: Sequence[Point]
    ) -> Interval:
        stopped = partial(_on_bounds, fit, place)
        flat = all(_is_flat(side, stopped) for side in (down, up))
        low, high = (None, None) if flat else (down.end, up.end)
        shape = "flat" if flat else "open" if None in (low, high) else "closed"
        held = partial(_on_bounds, fit, place, newly=False)
        notes = [*_ending(down, "below", held), *_ending(up, "above", held)]
        notes = ["Flat: the data do not determine it.", *_limits(down, up, stopped)] if flat else notes
        apart = [
            f"{each.x[place]:.4g}"
            for each in rivals
            if each.deviance < fit.threshold(level) and not _holds(low, high, each.x[place])
        ]
        notes += [f"Another fit is as good, with the value {' or '.join(apart[:3])}."] * bool(apart)
        curve = [(point.value, point.deviance) for point in (*down.points[:0:-1], *up.points)]
        logarithmic = place in fit.task.space.logarithmic
        stderr = math.sqrt(abs(fit.variances[place]) / fit.allowance.factor)
        return cls(up.points[0].value, low, high, shape, " ".join(notes), curve, logarithmic, stderr)


def _holds(low: float | None, high: float | None, value: float) -> bool:
    return (low is None or low <= value) and (high is None or value <= high)


def _on_bounds(fit: Estimate, place: int, point: Point, newly: bool = True) -> list[str]:
    """The other parameters that are on a bound there, or only those that came to it on the way."""
    space = fit.task.space
    there, before = ((x <= space.low) | (x >= space.high) for x in (point.x, to_host(fit.x)))
    return [
        name
        for name, i in fit.task.variables.listed.items()
        if i != place and there[i] and not (newly and before[i])
    ]


def _is_flat(side: Side, stopped: Stopped) -> bool:
    """A bound on another parameter is no evidence, nor is a jump where a factor would have to change sign."""
    points = [point for point in side.points if not stopped(point)]
    jumps = side.ending == Ending.CLOSED and len(points) > 3
    return max(point.deviance for point in points[: len(points) - jumps]) < _FLAT


def _limits(down: Side, up: Side, stopped: Stopped) -> Iterator[str]:
    """Of a flat profile."""
    for side, way in ((down, "above"), (up, "below")):
        if side.end is not None and (others := stopped(side.points[-1])):
            yield f"The bounds of {', '.join(others[:3])} keep it {way} {side.end:.4g}."


def _ending(side: Side, way: str, stopped: Stopped) -> Iterator[str]:
    last = f"{side.points[-1].value:.4g}"
    if side.ending == Ending.CLOSED and (others := stopped(side.points[-1])):
        yield f"The end {way} depends on the bounds of {', '.join(others[:3])}."
    elif side.ending == Ending.BOUND:
        yield f"Open {way}: the data allow its bound, {last}."
    elif side.ending == Ending.OPEN:
        yield f"Open {way}: the data still allow {last}."
    elif side.ending == Ending.UNSOLVED:
        yield f"Open {way}: the data allow {last}, and beyond that the model could not be fitted."


@dataclass(frozen=True)
class Profile:
    level: float
    threshold: float  # The deviance at an interval's ends.
    parameters: dict[str, Interval]
    gain: float  # In deviance: how much better than the run's own is the fit that the intervals are about.

    @property
    def found_better_fit(self) -> bool:
        return self.gain > BETTER

    def as_json(self) -> dict[str, Any]:
        keys = ("low", "high", "value", "shape", "note", "curve")
        parameters = {
            name: {key: getattr(each, key) for key in keys} for name, each in self.parameters.items()
        }
        return {"level": self.level, "parameters": parameters, "threshold": self.threshold, "gain": self.gain}
