"""Lines and dots for any number of rows. One artist holds many trajectories, since artists are slow."""

import math
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from node_cli.data.dataset import SPLITS, Floats
from node_cli.ode.problem import Ints
from node_cli.report.canvas import COLOURS, GREY, INK, TRAJECTORY_COLOURS, Canvas
from node_cli.report.curves import Curves, Samples
from node_cli.report.noise import SIGMA_BARS
from node_cli.training.timeline import Flags

_MOST_DOTS, _BINS, _MOST_PATH_POINTS = 10_000, 1500, 20_000
_WASH = "#bcdcf0"
EVENT_STYLES = (("^", COLOURS[3]), ("D", COLOURS[4]), ("s", COLOURS[5]), ("v", GREY))


def dot_handle(colour: str, marker: str = "o") -> Line2D:
    return Line2D([], [], linestyle="", marker=marker, markersize=5, color=colour)


def dots(
    axes: Axes,
    x: Floats,
    y: Floats,
    colour: str = INK,
    total: int = 0,
    zorder: float = 1.5,
    marker: str = "o",
) -> None:
    """A scatter plot whose dots shrink with their number, or with `total` if that is larger."""
    known = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    count = max(total, len(known), 1)
    if count > _MOST_DOTS and len(known) > 200:  # At random: a stride could alias with a periodic signal.
        extremes = known[[y[known].argmin(), y[known].argmax()]]
        share = max(200, _MOST_DOTS * len(known) // count)
        known = np.append(np.random.default_rng(0).choice(known, share, replace=False), extremes)
    size, alpha = float(np.clip(7.2 - 1.6 * math.log10(count), 1.5, 4.8)), 0.9 if count < 400 else 0.55
    axes.plot(x[known], y[known], marker, markersize=size, color=colour, alpha=alpha, zorder=zorder)


def dots_by_split(canvas: Canvas, axes: Axes, x: Floats, y: Floats, split: NDArray[np.int8]) -> None:
    known = np.isfinite(x) & np.isfinite(y)
    for index, name in enumerate(SPLITS):
        if (rows := known & (split == index)).any():
            dots(axes, x[rows], y[rows], COLOURS[index], int(known.sum()))
            canvas.legend[name] = dot_handle(COLOURS[index])


def limit_marks(canvas: Canvas, axes: Axes, x: Floats, limits: Floats, sides: Floats) -> None:
    """A triangle at each censored value's limit, which points to where the value lies."""
    for side, marker, name in ((-1, "v", "below a limit"), (1, "^", "above a limit")):
        if (rows := sides == side).any():
            look: Any = {"color": COLOURS[3], "markerfacecolor": "white", "markeredgewidth": 1, "zorder": 2.6}
            (canvas.legend[name],) = axes.plot(x[rows], limits[rows], marker, markersize=5, **look)


def noise_bars(canvas: Canvas, axes: Axes, name: str, x: Floats, low: Floats, high: Floats) -> None:
    """Thin ones are about the data, and broad ones about the model. All are one line with gaps."""
    if (known := np.isfinite(x + low + high)).any():
        thin, crowded = name == SIGMA_BARS, known.sum() > 150
        look: Any = {"color": "#c4c9cf" if crowded else GREY, "linewidth": 0.9}
        look = look if thin else {"color": _WASH, "linewidth": 2 if crowded else 5}
        ends = np.column_stack([low, high, np.full(len(x), np.nan)])[known].ravel()
        axes.plot(np.repeat(x[known], 3), ends, zorder=1, solid_capstyle="butt", **look)
        handle = {"marker": "|", "markersize": 10, "markeredgewidth": look["linewidth"], "linestyle": ""}
        canvas.legend[name] = Line2D([], [], color=look["color"], **handle)


def say(axes: Axes, words: str) -> None:
    """In place of what cannot be drawn."""
    axes.text(0.5, 0.5, words, transform=axes.transAxes, ha="center")
    axes.set_yticks([])


def envelope(values: Floats, bins: int = _BINS, most: int = 5 * _BINS) -> Ints:
    """Min-max decimation of over `most` values: the indices of the ends, and of each bin's extremes."""
    if len(values) <= most:
        return np.arange(len(values))
    size = math.ceil(len(values) / bins)
    starts = np.arange(0, len(values), size)
    table = np.append(values, np.full(-len(values) % size, np.nan)).reshape(-1, size)
    least = np.where(np.isnan(table), np.inf, table).argmin(1)
    greatest = np.where(np.isnan(table), -np.inf, table).argmax(1)
    return np.unique(np.concatenate([[0], starts + least, starts + greatest, [len(values) - 1]]))


def with_gaps(values: Floats, owner: Ints) -> Floats:
    """With a NaN between trajectories, at which matplotlib breaks the line."""
    return np.insert(values, np.flatnonzero(np.diff(owner)) + 1, np.nan)


def model_lines(canvas: Canvas, axes: Axes, samples: Samples, x: Floats, y: Floats, rows: Flags) -> None:
    """A colour for each split. A very long line is decimated if x is time, and otherwise drawn as dots."""
    split, owner = samples.timeline.split, samples.owner
    if x is not samples.t and rows.sum() > _MOST_PATH_POINTS:
        dots_by_split(canvas, axes, x[rows], y[rows], split[rows])
        return
    many = len(np.unique(owner[rows])) > 6
    width = 0.5 if rows.sum() > 10_000 else 0.9 if many else 1.5
    for index, name in enumerate(SPLITS):
        in_split = rows & (split == index)
        if not in_split.any():
            continue
        # Include the row before each stretch, so that a held-out tail joins the training curve.
        in_split[:-1] |= in_split[1:] & rows[:-1] & (np.diff(owner) == 0)
        kept = np.flatnonzero(in_split)
        kept = kept[envelope(y[kept])] if x is samples.t else kept
        path = with_gaps(x[kept], owner[kept]), with_gaps(y[kept], owner[kept])
        axes.plot(*path, color=COLOURS[index], linewidth=width, alpha=0.75 if many else 1)
        label = f"{samples.label}, {name}" if split.any() else samples.label
        canvas.legend[label] = Line2D([], [], color=COLOURS[index])


def trajectory_lines(
    canvas: Canvas, axes: Axes, curves: Curves, samples: Samples, x: Floats, y: Floats
) -> None:
    """Those that are shown, in one panel. A few have a colour and a name each."""
    if not curves.labels or (x is not samples.t and len(x) > _MOST_PATH_POINTS):
        model_lines(canvas, axes, samples, x, y, np.isin(samples.owner, curves.shown))
        return
    rows = [np.flatnonzero(samples.owner == index) for index in range(len(curves.labels))]
    rows = [own[envelope(y[own])] for own in rows] if x is samples.t else rows
    named_lines(canvas, axes, curves, (x, y, samples.timeline.split > 0), rows)


def named_lines(
    canvas: Canvas,
    axes: Axes,
    curves: Curves,
    table: tuple[Floats, Floats, Flags],
    rows: list[Ints],
    **look: Any,
) -> None:
    """`table` has x, y and what is held out, which is dashed. `rows` has each trajectory's."""
    x, y, held_out = table
    for own, name, colour in zip(rows, curves.labels, TRAJECTORY_COLOURS, strict=False):
        trained, tail = own[~held_out[own]], own[held_out[own]]
        axes.plot(x[trained], y[trained], color=colour, **look)
        if len(tail):
            tail = np.append(trained[-1:], tail)
            axes.plot(x[tail], y[tail], color=colour, linestyle="--", **look)
        canvas.legend[name] = Line2D([], [], color=colour)
    if held_out.any():
        canvas.legend["held out"] = Line2D([], [], color=GREY, linestyle="--")


def time_panel(canvas: Canvas, curves: Curves, name: str, title: str = "") -> Axes:
    axes = canvas.panel(curves.time_name, name, title)
    if curves.log_time:
        log_axis(axes, "x", np.append(curves.timeline.clock, curves.timeline.origin))
    return axes


def log_axis(axes: Axes, which: Literal["x", "y"], values: Floats) -> None:
    """For these values, of which none is negative. Zero gets a short linear stretch, so that it is drawn."""
    set_scale, set_limits = (
        (axes.set_xscale, axes.set_xlim) if which == "x" else (axes.set_yscale, axes.set_ylim)
    )
    least, greatest = float(values[values > 0].min()), float(values.max())
    decades = math.log10(greatest) - math.log10(least)
    margin = 10 ** (0.04 * decades)
    if values.min() > 0:
        set_scale("log")
        set_limits(least / margin, greatest * margin)
    else:
        level = 10.0 ** math.floor(math.log10(least))
        set_scale("symlog", linthresh=level, linscale=max(0.5, 0.1 * decades))
        set_limits(-0.4 * level, greatest * margin)


def event_markers(canvas: Canvas, axes: Axes, curves: Curves, indices: Ints) -> None:
    for (name, (owners, t)), (marker, colour) in zip(curves.events.items(), EVENT_STYLES, strict=False):
        if len(times := t[np.isin(owners, indices)]):
            along = axes.get_xaxis_transform()
            style = {"marker": marker, "color": colour, "markersize": 5, "linestyle": "", "zorder": 3}
            line = Line2D(times, np.full(len(times), 0.015), transform=along, **style)  # type: ignore[arg-type]
            axes.add_artist(line)
            canvas.legend[f"event {name}"] = dot_handle(colour, marker)


def keep_data_in_view(axes: Axes, data: Floats, across: bool = False) -> None:
    """Limit the axis to near the data's range, so that a diverging model does not flatten the data.

    A few values, such as replicates at one time, say little of the range that a sound model covers.
    """
    low, high = axes.dataLim.intervalx if across else axes.dataLim.intervaly
    known = data[np.isfinite(data)]
    if len(known) and 0 < (5 if len(known) > 5 else 1000) * (span := np.ptp(known)) < high - low:
        low, high = max(low, known.min() - span), min(high, known.max() + span)
        (axes.set_xlim if across else axes.set_ylim)(low - 0.1 * span, high + 0.1 * span)
