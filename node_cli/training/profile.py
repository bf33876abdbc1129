"""Profile likelihood: one parameter is moved, and all the others are fitted again. See docs/numerics.md."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from torch import Tensor

from node_cli.data.dataset import Floats
from node_cli.tensors import to_host
from node_cli.training.estimate import Estimate
from node_cli.training.refit import refitted

# Heights are roots of the deviance, which count standard errors where the model is linear.
_RISE, _STEEPEST, _PRECISION = 0.4, 1.2, 1e-3
_GROWTH, _MOST_POINTS, _FURTHEST = 3.0, 80, 1e6
_SHORTEST = 1e-4  # Of a stride, as a share of the way so far. If the loss still leaps, it has a jump.
BETTER = 0.05  # In deviance: a fit that is lower by this much is another fit.


class Ending(StrEnum):
    CLOSED = "closed"
    BOUND = "bound"  # The parameter's own came first.
    OPEN = "open"
    UNSOLVED = "unsolved"  # The model cannot be solved, or fitted, further out.


class Point(NamedTuple):
    value: float
    deviance: float
    x: Floats

    @property
    def height(self) -> float:
        return math.sqrt(max(self.deviance, 0))


@dataclass
class Side:
    points: list[Point] = field(default_factory=list)  # Outward from the fit, which is the first.
    ending: Ending = Ending.OPEN
    end: float | None = None


class Walk:
    """Along one side of one parameter's profile. `rivals` are other places to refit from."""

    def __init__(self, fit: Estimate, place: int, way: int, level: float, rivals: Sequence[Floats]) -> None:
        self.fit, self.place, self.way, self.goal = fit, place, way, math.sqrt(fit.threshold(level))
        space, x = fit.task.space, to_host(fit.x)
        self.rivals, self.by_factors = [x, *rivals], np.isin(np.arange(len(x)), space.logarithmic)
        self.logarithmic, self.origin = bool(self.by_factors[place]), Point(float(x[place]), 0.0, x)
        self.bound = float((space.high if way > 0 else space.low)[place])
        self.size = 1.0 if self.logarithmic else max(abs(x[place]), space.scale[place])

    def distance(self, value: float) -> float:
        if not self.logarithmic:
            return self.way * (value - self.origin.value)
        return self.way * math.log(value / self.origin.value) if value > 0 else math.inf

    def value_at(self, distance: float) -> float:
        if distance >= self.distance(self.bound):
            return self.bound
        shift = self.way * distance
        return self.origin.value * math.exp(shift) if self.logarithmic else self.origin.value + shift

    def side(self) -> Side:
        side, stride = Side([self.origin]), self.first_stride()
        furthest = self.furthest()
        for _ in range(_MOST_POINTS):
            last = side.points[-1]
            gone = self.distance(last.value)
            if last.value == self.bound or gone >= furthest or last.deviance < -BETTER:
                side.ending = Ending.BOUND if last.value == self.bound else Ending.OPEN
                return side
            point = self.point(self.value_at(gone + stride), side.points[-2:])
            rise, stride = point.height - last.height, self.distance(point.value) - gone
            if rise > _STEEPEST and stride > _SHORTEST * (gone or _SHORTEST * self.size):
                stride *= max(_RISE / rise, 0.1)
                continue
            if not math.isfinite(point.deviance):
                break
            side.points.append(point := self.challenged(point) if point.height >= self.goal else point)
            if point.height >= self.goal:
                return self.closed(side)
            stride *= min(_GROWTH, _RISE / rise if rise > 0 else _GROWTH)
        side.ending = Ending.UNSOLVED
        return side

    def furthest(self) -> float:
        """Well past the guess too: on a log scale, a fit may have run many decades out along a plateau."""
        if not self.logarithmic:
            return float(_FURTHEST * self.size)
        return math.log(_FURTHEST) + max(self.distance(self.fit.task.space.scale[self.place]), 0)

    def first_stride(self) -> float:
        error = math.sqrt(max(self.fit.variances[self.place], 0)) / (
            self.origin.value if self.logarithmic else 1
        )
        return min(_RISE * error or 1e-3 * self.size, 0.1 * self.size)

    def closed(self, side: Side) -> Side:
        """Finds the crossing by false position, between the last two points."""
        inside, outside = side.points[-2:]
        for _ in range(8):
            near, far = self.distance(inside.value), self.distance(outside.value)
            share = (self.goal - inside.height) / (outside.height - inside.height)
            side.end = self.value_at(near + share * (far - near))
            point = self.point(side.end, [inside, outside])
            if abs(point.height - self.goal) < _PRECISION or not math.isfinite(point.deviance):
                break
            inside, outside = (point, outside) if point.height < self.goal else (inside, point)
        side.ending = Ending.CLOSED
        return side

    def point(self, value: float, known: Sequence[Point]) -> Point:
        """From the line through the known points, unless the last of them is a better place to start."""
        starts = [self.placed(known[-1].x, value)]
        if len(known) > 1:
            starts += [self.placed(x, value) for x in self.extrapolated(known[0], known[1], value)]
        losses = np.nan_to_num([self.fit.task.value(x).loss for x in starts], nan=math.inf)
        return self.refit(starts[int(losses.argmin())], value)

    def extrapolated(self, first: Point, last: Point, value: float) -> list[Floats]:
        """Along a straight line; and along a power law, which most valleys of products and ratios follow."""
        with np.errstate(all="ignore"):
            ahead = (self.distance(value) - self.distance(last.value)) / np.float64(
                self.distance(last.value) - self.distance(first.value)
            )
            ratios = last.x / first.x
            line = np.where(self.by_factors, last.x * ratios**ahead, last.x + ahead * (last.x - first.x))
            power = last.x * ratios ** (np.log(np.float64(value) / last.value) / np.log(ratios[self.place]))
        return [np.where(np.isfinite(x), x, last.x) for x in (line, power)]

    def challenged(self, point: Point) -> Point:
        """A refit that follows a local minimum would end the interval too soon, so others are tried."""
        for rival in self.rivals:
            found = self.refit(self.placed(rival, point.value), point.value)
            point = found if found.deviance < point.deviance else point
        return point

    def placed(self, x: Floats, value: float) -> Tensor:
        task = self.fit.task
        moved = np.clip(x, task.space.low, task.space.high)
        moved[self.place] = value
        return task.backend.placement.tensor(moved)

    def refit(self, x: Tensor, value: float) -> Point:
        fit = self.fit
        loss, x = refitted(fit.task, x, fit.noise, [self.place])
        return Point(value, (loss - fit.loss) / fit.noise, to_host(x))
