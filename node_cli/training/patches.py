"""An array's residuals in space. See "Residuals in space" in docs/numerics.md."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from node_cli.data.dataset import Floats
from node_cli.data.elements import LARGE
from node_cli.ode.problem import Ints
from node_cli.training.misfit import NEGLIGIBLE, Errors
from node_cli.training.quantities import Quantity

_SIGNIFICANT = 1e-4
_MATERIAL = 0.03  # Of the data's spread.
_FAINT, _MOST_LAGS, _FEWEST_CELLS = 0.05, 32, 16


@dataclass(frozen=True)
class Patch:
    """A block of elements and samples over which the model is to one side of the data."""

    array: str
    spans: tuple[tuple[int, int], ...]  # Along each axis, the first element and the one after the last.
    rows: tuple[int, int]  # The first and the last of the data's.
    mean: float  # Of the residuals, as a share of the data's spread.
    score: float  # That mean, in its standard errors.

    @property
    def material(self) -> bool:
        return abs(self.mean) > _MATERIAL


@dataclass(frozen=True)
class Correlation:
    array: str
    neighbours: float  # Along the axis where it is highest.
    factor: float  # On the standard error of a mean over many elements.


class _Field:
    """Residuals over the data's spread, with an axis for time and then the array's. NaN where not scored."""

    def __init__(self, errors: Errors, quantity: Quantity) -> None:
        grid = quantity.columns if quantity.grid is None else quantity.grid
        self.name, self.rows = (
            quantity.name,
            np.flatnonzero(np.isfinite(errors.values[:, grid[grid >= 0]]).any(1)),
        )
        self.values = np.where(
            grid >= 0, errors.values[self.rows][:, grid] / np.sqrt(errors.variances[grid]), np.nan
        )
        self.trajectory = errors.trajectory[self.rows]

    def correlation(self) -> Correlation | None:
        known, sums = np.isfinite(self.values), list[float]()
        values, neighbours = np.nan_to_num(self.values), 0.0
        for axis in range(1, values.ndim):
            along, present, found = np.moveaxis(values, axis, 0), np.moveaxis(known, axis, 0), list[float]()
            for lag in range(1, min(_MOST_LAGS, len(along) // 2) + 1):
                ahead, behind = along[lag:] * present[:-lag], along[:-lag] * present[lag:]
                products = ahead * behind
                # The products' own spread holds also for noise of unequal size.
                least = -NormalDist().inv_cdf(_SIGNIFICANT) * np.linalg.norm(products) if lag == 1 else 0
                size = np.linalg.norm(ahead) * np.linalg.norm(behind)
                if products.sum() <= max(least, _FAINT * size):
                    break
                found.append(float(products.sum() / size))
            sums.append(1 + 2 * sum(found))
            neighbours = max([neighbours, *found[:1]])
        return Correlation(self.name, neighbours, math.sqrt(math.prod(sums))) if neighbours else None

    def patches(self) -> Iterator[tuple[Patch, int]]:
        """The most telling block of each size, and how many blocks have that size.

        A misfit is smooth in both space and time. So changes in time show the noise's correlation in space,
        and changes in space its correlation in time.
        """
        known, values = np.isfinite(self.values), np.nan_to_num(self.values)
        in_time = np.diff(self.values, axis=0)[np.diff(self.trajectory) == 0] / math.sqrt(2)
        in_space = np.diff(self.values, axis=1 + int(np.argmax(values.shape[1:]))) / math.sqrt(2)
        if not np.isfinite(in_time).any():
            return
        noise, in_time, in_space = _loudest(in_time), np.nan_to_num(in_time), np.nan_to_num(in_space)
        spans = [self.spans(length) for length in _sizes(int(np.bincount(self.trajectory).max()))]
        slow = [_inflation(in_space, [span]) for span in spans]
        for width in _sizes(max(values.shape[1:])):
            boxes = [_spans(0, size, width) for size in values.shape[1:]]
            blur = _inflation(in_time, boxes, 1)
            parts = [_block_sums(each, boxes, 1) for each in (values, values**2, known)]
            for span, drift in zip(spans, slow, strict=True):
                sums, squares, counts = (_block_sums(each, [span]) for each in parts)
                spread = np.sqrt(blur * drift * np.maximum(squares, noise * counts))
                scores = np.where(counts >= _FEWEST_CELLS, sums / np.maximum(spread, 1e-300), 0)
                at = np.unravel_index(np.abs(scores).argmax(), scores.shape)
                (first, end), *box = (each[i].tolist() for each, i in zip([span, *boxes], at, strict=True))
                rows, mean = (int(self.rows[first]), int(self.rows[end - 1])), sums[at] / max(counts[at], 1)
                patch = Patch(self.name, tuple(map(tuple, box)), rows, float(mean), abs(float(scores[at])))
                yield patch, scores.size

    def spans(self, length: int) -> Ints:
        """Of samples, each within one trajectory."""
        ends = [*(np.flatnonzero(np.diff(self.trajectory)) + 1).tolist(), len(self.trajectory)]
        return np.concatenate([_spans(*each, length) for each in zip([0, *ends], ends, strict=False)])


def _fields(errors: Errors) -> Iterator[_Field]:
    for quantity in errors.quantities or ():
        if len(quantity.columns) >= LARGE:
            field = _Field(errors, quantity)
            if len(field.rows) and np.nanmean(field.values**2) > NEGLIGIBLE:
                yield field


def correlation_in_space(errors: Errors) -> Correlation | None:
    found = filter(None, (field.correlation() for field in _fields(errors)))
    return max(found, key=lambda each: each.factor, default=None)


def worst_patch(errors: Errors) -> Patch | None:
    """None if noise could explain them all. So it could where segments start on noisy samples."""
    found = [each for field in _fields(errors) for each in field.patches()] if errors.inflation == 1 else []
    least = -NormalDist().inv_cdf(_SIGNIFICANT / 2 / max(1, sum(count for _, count in found)))
    patches = (patch for patch, _ in found if patch.score > least)
    return max(patches, key=lambda each: (each.material, each.score), default=None)


def _loudest(noise: Floats) -> float:
    """The variance, or if that is unequal, nearly its largest: a fit spreads that noise to other places."""
    squares = noise[np.isfinite(noise)] ** 2
    return float(max(squares.mean(), squares @ squares / (3 * squares.sum() or 1)))


def _sizes(most: int) -> list[int]:
    return [2**power for power in range(math.ceil(math.log2(most)) + 1)]


def _spans(first: int, end: int, width: int) -> Ints:
    """A row for each block, with its start and its end. They overlap by half."""
    last = max(first, end - width)
    starts = np.append(np.arange(first, last, max(1, width // 2)), last)
    return np.column_stack([starts, np.minimum(starts + width, end)])


def _block_sums(values: Floats, spans: list[Ints], first_axis: int = 0) -> Floats:
    for axis, span in enumerate(spans, first_axis):
        totals = np.insert(np.cumsum(values, axis, np.float64), 0, 0, axis)
        values = totals.take(span[:, 1], axis) - totals.take(span[:, 0], axis)
    return values


def _inflation(noise: Floats, spans: list[Ints], first_axis: int = 0) -> float:
    """The variance of these blocks' sums, over what it would be for independent noise."""
    sums, squares = (_block_sums(each, spans, first_axis) for each in (noise, noise**2))
    return max(1.0, float(np.sum(sums**2) / (squares.sum() or 1)))
