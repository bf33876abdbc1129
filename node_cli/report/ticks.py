"""An axis' ticks as one line and plain texts. Matplotlib's own, of five artists each, cost most of a plot."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.markers import TICKDOWN, TICKLEFT
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation, Transform

from node_cli.report.labels import log_tick_labels

SOFT, TICK_FONT = "#5b636d", 8.5
_GAP = 0.097  # From the axis to a tick's label, in inches.


def shifted(axes: Axes, transform: Transform, right: float, up: float) -> Transform:
    """By inches."""
    return transform + ScaledTranslation(right, up, axes.figure.dpi_scale_trans)


def set_ticks(axes: Axes, axis: Axis, most: int) -> int:
    """Returns the length of the longest label. Ticks that a plot has placed itself are left to matplotlib."""
    if isinstance(axis.get_major_locator(), FixedLocator):
        axis.set_minor_locator(NullLocator())
        return 4
    ticks, formatter = _places(axis, most), axis.get_major_formatter()
    if axis.get_scale() != "linear":
        labels, offset = log_tick_labels(ticks), ""
    else:
        labels, offset = formatter.format_ticks(ticks), formatter.get_offset()
    axis.set_visible(False)
    (_along_x if axis is axes.xaxis else _along_y)(axes, ticks, labels, offset)
    axes.figure.add_artist(axis.label)
    return max(map(len, labels), default=0)


def _places(axis: Axis, most: int) -> list[float]:
    low, high = sorted(axis.get_view_interval())
    if axis.get_scale() == "log" and high > 6 * low:
        locator: Any = LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5), numticks=most + 2)
    elif axis.get_scale() == "symlog":
        return _about_zero(axis, most)
    else:
        locator = MaxNLocator(most, steps=[1, 2, 5, 10], min_n_ticks=3)
    return [float(x) for x in locator.tick_values(low, high) if low <= x <= high]


def _about_zero(axis: Axis, most: int) -> list[float]:
    """Of a logarithmic axis with a linear stretch: zero, and the powers of ten that keep clear of it."""
    locator: Any = axis.get_major_locator()
    locator.set_params(numticks=max(most, 3))
    (low, high), stretch = sorted(axis.get_view_interval()), axis.get_transform()
    powers = np.array([x for x in locator.tick_values(low, high) if x and low <= x <= high])
    clear = np.abs(stretch.transform(powers)) > 0.55 / most * np.ptp(stretch.transform(np.array([low, high])))
    return sorted([*powers[clear].tolist(), *[0.0] * int(low <= 0 <= high)])


def _along_x(axes: Axes, ticks: list[float], labels: list[str], offset: str) -> None:
    along = axes.get_xaxis_transform()
    _marks(axes, along, ticks, [0.0] * len(ticks), TICKDOWN)
    for tick, words in zip(ticks, labels, strict=True):
        _label(axes, shifted(axes, along, 0, -_GAP), (tick, 0), words, "center", "top")
    _label(axes, shifted(axes, axes.transAxes, 0, -0.28), (1, 0), offset, "right", "top")


def _along_y(axes: Axes, ticks: list[float], labels: list[str], offset: str) -> None:
    along = axes.get_yaxis_transform()
    _marks(axes, along, [0.0] * len(ticks), ticks, TICKLEFT)
    for tick, words in zip(ticks, labels, strict=True):
        _label(axes, shifted(axes, along, -_GAP, 0), (0, tick), words, "right", "center_baseline")
    _label(axes, shifted(axes, axes.transAxes, 0, 0.04), (0, 1), offset, "left", "baseline")


def _marks(axes: Axes, along: Transform, x: list[float], y: list[float], marker: int) -> None:
    look: Any = {"linestyle": "", "marker": marker, "markersize": 3.5, "markeredgewidth": 0.8, "color": SOFT}
    axes.figure.add_artist(Line2D(x, y, transform=along, **look))


def _label(axes: Axes, along: Transform, at: tuple[float, float], words: str, across: str, up: str) -> None:
    if words:
        look: Any = {"horizontalalignment": across, "verticalalignment": up, "fontsize": TICK_FONT}
        axes.figure.add_artist(Text(*at, words, color=SOFT, transform=along, **look))
