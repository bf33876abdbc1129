"""Matrices as images. Cells are pooled into a panel's own pixels, so that drawing drops none."""

from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.patches import Patch

from node_cli.data.dataset import Floats
from node_cli.ode.problem import Ints
from node_cli.report.canvas import INK, Canvas
from node_cli.training.timeline import Flags

_MISSING = "#a9aeb5"
_REACH = 2.0  # How many usual gaps from its own time a sample is drawn.
_MOST_MARKS = 100


@dataclass(frozen=True)
class Scale:
    colours: ScalarMappable
    signed: bool = False  # If so, zero is white, and a pixel shows its largest cell rather than the mean.
    extend: str = "neither"  # The ends beyond which there are values.

    @classmethod
    def between(cls, low: float, high: float, extend: str = "neither") -> "Scale":
        return cls(_colours(low, high, "viridis"), extend=extend)

    @classmethod
    def about_zero(cls, *sizes: float) -> "Scale":
        reach = max(map(abs, sizes))
        return cls(_colours(-reach, reach, "RdBu_r"), signed=True)

    def add_bar(self, canvas: Canvas, axes: Axes) -> None:
        canvas.colour_bar(axes, self.colours, self.extend)


def _colours(low: float, high: float, name: str) -> ScalarMappable:
    room = 0 if high - low > 1e-12 * abs(high) else 0.5 * (abs(high) or 1)
    return ScalarMappable(Normalize(low - room, high + room), colormaps[name].with_extremes(bad=_MISSING))


def known_range(*parts: Floats) -> tuple[float, float]:
    known = [part for part in parts if np.isfinite(part).any()] or [np.zeros(1)]
    return min(map(np.nanmin, known)), max(map(np.nanmax, known))


def pooled(values: Floats, rows: Ints, columns: Ints, largest: bool) -> Floats:
    """A pixel for each bin, given by its first index: its known cells' mean, or the largest in size."""

    def reduced(function: np.ufunc, cells: Floats) -> Floats:
        return np.asarray(function.reduceat(function.reduceat(cells, columns, axis=1), rows, axis=0))

    if largest:
        least, greatest = reduced(np.fmin, values), reduced(np.fmax, values)
        return np.where(greatest >= -least, greatest, least)
    return reduced(np.add, np.nan_to_num(values)) / reduced(np.add, np.isfinite(values) * 1.0)


def _bins(size: int, pixels: float) -> Ints:
    count = min(size, int(pixels))
    return np.arange(count) * size // count


def time_bins(x: Floats, pixels: int) -> tuple[Floats, Ints, Flags]:
    """The axis' ends, the sample nearest to each pixel's left edge, and which pixels are far from any."""
    distinct = np.unique(x)
    gaps = np.diff(distinct) if len(distinct) > 1 else np.ones(1)
    usual = np.median(gaps)
    # Gaps that widen steadily are usual for their place.
    shorter = np.minimum(np.append(gaps[1:2] if len(gaps) > 1 else gaps, gaps), np.append(gaps, gaps[-2:][0]))
    reach = _REACH * np.maximum(usual, shorter)[np.searchsorted(distinct, x)]
    ends = np.array([x[0] - min(gaps[0] / 2, reach[0]), x[-1] + min(gaps[-1] / 2, reach[-1])])
    edges, width = np.linspace(ends[0], ends[1], pixels, endpoint=False, retstep=True)
    first = np.searchsorted((x[1:] + x[:-1]) / 2, edges, side="right").astype(np.int64)
    crowded = np.diff(first, append=len(x)) > 1
    return ends, first, (np.abs(edges + width / 2 - x[first]) > reach[first] + width) & ~crowded


def paint_over_time(canvas: Canvas, axes: Axes, t: Floats, values: Floats, scale: Scale) -> bool:
    """`values` has a row for each time. Returns whether any cells share a pixel."""
    stretch = axes.xaxis.get_transform()
    ends, along, far = time_bins(stretch.transform(t), int(axes.bbox.width))
    across = _bins(values.shape[1], axes.bbox.height)
    pixels = np.where(far[:, None], np.nan, pooled(values, along, across, scale.signed))
    _paint(canvas, axes, pixels.T[::-1], scale)
    axes.set_xlim(*stretch.inverted().transform(ends))
    if 2 < len(t) <= _MOST_MARKS and np.ptp(np.diff(t)) > 0.01 * np.ptp(t) / len(t):
        style = {"color": INK, "markeredgewidth": 0.8, "markersize": 4, "clip_on": False, "linestyle": ""}
        above = {"transform": axes.get_xaxis_transform(), "marker": 2}
        (canvas.legend["sample times"],) = axes.plot(t, np.ones(len(t)), **style, **above)  # type: ignore[arg-type]
    return len(across) < values.shape[1] or len(t) > len(along)


def paint_matrix(canvas: Canvas, axes: Axes, values: Floats, scale: Scale) -> bool:
    """The first row is at the top. Returns whether any cells share a pixel."""
    rows, columns = values.shape
    axes.set_box_aspect(float(np.clip(rows / columns, 0.25, 4)))
    axes.apply_aspect()
    pixels = pooled(values, _bins(rows, axes.bbox.height), _bins(columns, axes.bbox.width), scale.signed)
    _paint(canvas, axes, pixels, scale)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    return pixels.size < values.size


def _paint(canvas: Canvas, axes: Axes, pixels: Floats, scale: Scale) -> None:
    """Fill the panel, whatever its axes' limits and scales."""
    look = {
        "cmap": scale.colours.cmap,
        "norm": scale.colours.norm,
        "interpolation": "nearest",
        "aspect": "auto",
    }
    axes.set_autoscale_on(False)
    axes.imshow(pixels, extent=(0, 1, 0, 1), transform=axes.transAxes, **look)  # type: ignore[arg-type]
    if np.isnan(pixels).any():
        canvas.legend["no value"] = Patch(color=_MISSING)
