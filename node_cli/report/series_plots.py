"""Plots against time: the fit, and what was not measured."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from node_cli.data.dataset import Floats
from node_cli.ode.problem import Ints
from node_cli.report import artists
from node_cli.report.canvas import GREY, INK, Canvas, Plot
from node_cli.report.curves import Curves
from node_cli.report.fields import drawable

MOST_PANELS = 12
_CROWDED, _DETAIL = 3000, 300  # Rows of one trajectory.


def omitted(shown: int, total: int, what: str) -> str:
    return f" Shown: {shown} of {total:,} {what}." if shown < total else ""


def fullest_columns(curves: Curves) -> list[str]:
    """As many as there are panels, in their own order."""
    by_count = sorted(curves.columns, key=lambda name: -np.isfinite(curves.measured[name]).sum())
    return [name for name in curves.columns if name in by_count[:MOST_PANELS]]


def fit_panels(curves: Curves) -> list[tuple[str, int]]:
    """The column and the trajectory of each panel, which is only ever where there are data."""
    names = fullest_columns(curves)
    having = {name: curves.shown[np.isin(curves.shown, curves.timed[name])].tolist() for name in names}
    most = 4 if _is_crowded(curves) else MOST_PANELS
    if len({tuple(each) for each in having.values()}) == 1:  # A row for each column.
        count = max(1, most // len(names))
        having = {name: each[: count if len(names) == 1 else min(count, 4)] for name, each in having.items()}
    turns = zip_longest(*([(name, index) for index in each] for name, each in having.items()))
    chosen = [pair for turn in turns for pair in turn if pair][:most]
    return sorted(chosen, key=lambda pair: (names.index(pair[0]), pair[1]))


def _is_crowded(curves: Curves) -> bool:
    longest = max(len(curves.dataset.trajectories[index]) for index in curves.shown[:3])
    return longest > _CROWDED and len(curves.columns) <= 4


def fit(curves: Curves) -> Iterator[Plot]:
    """A long record has a close view beside it."""
    if not (panels := fit_panels(curves)):
        return
    trajectories, crowded = curves.dataset.trajectories, _is_crowded(curves)
    names, indices = (set(each) for each in zip(*panels, strict=True))
    canvas = _fit_canvas(len(panels), len(names), len(indices), crowded)
    for name, index in panels:
        axes = artists.time_panel(canvas, curves, curves.with_unit(name), _title(curves, index))
        _data_and_model(canvas, axes, curves, name, index, (-np.inf, np.inf))
        artists.event_markers(canvas, axes, curves, np.array([index]))
        if crowded:
            t = trajectories[index].clock
            first = max(0, (9 * len(t)) // 10 - _DETAIL)
            window = t[first], t[min(first + _DETAIL, len(t) - 1)]
            axes.axvspan(*window, color=GREY, alpha=0.35, linewidth=0.5, zorder=0)
            axes = canvas.panel(curves.time_name, curves.with_unit(name), "close view")
            _data_and_model(canvas, axes, curves, name, index, window)
            artists.event_markers(canvas, axes, curves, np.array([index]))
    canvas.drop_repeated_labels()
    caption = "The data, and the model simulated from the start of each trajectory."
    left_out = omitted(len(panels), sum(map(len, curves.timed.values())), "panels")
    yield canvas.finish("fit", caption + left_out + " All are under Trajectories." * bool(left_out))


def _title(curves: Curves, index: int) -> str:
    name = curves.dataset.trajectories[index].id
    return "" if len(curves.dataset.trajectories) == 1 else f"trajectory {name}" if len(name) < 9 else name


def _fit_canvas(panels: int, names: int, count: int, crowded: bool) -> Canvas:
    if crowded:
        return Canvas(2 * panels, 2, (5, 2.8))
    if names > 1 and count > 1 and panels == names * count:
        return Canvas(panels, count, (max(2.7, 9 / count), 2.4))
    return Canvas(panels, 4, (2.6, 2.2)) if panels > 9 else Canvas.for_series(panels)


def _data_and_model(
    canvas: Canvas, axes: Axes, curves: Curves, name: str, index: int, window: tuple[float, float]
) -> None:
    timeline, smooth, data = curves.timeline, curves.observable_samples, curves.measured[name]
    rows = (
        (timeline.owner == index) & (timeline.t >= window[0]) & (timeline.t <= window[1]) & ~timeline.at_rest
    )
    scored, skipped = np.flatnonzero(rows & ~timeline.skipped & np.isfinite(data)), rows & timeline.skipped
    scored = scored[artists.envelope(data[scored])]
    measurements(canvas, axes, curves, name, timeline.t, scored)
    if skipped.any():
        artists.dots(axes, timeline.t[skipped], data[skipped], GREY, int(rows.sum()))
        canvas.legend["not scored"] = artists.dot_handle(GREY)
    in_window = (smooth.owner == index) & (smooth.t >= window[0]) & (smooth.t <= window[1])
    artists.model_lines(canvas, axes, smooth, smooth.t, smooth.observables[name], in_window)
    artists.keep_data_in_view(axes, data[rows])


def measurements(canvas: Canvas, axes: Axes, curves: Curves, name: str, x: Floats, rows: Ints) -> None:
    """Those in these rows, with their noise and their limits."""
    data, sides = curves.measured[name][rows], curves.sides[name][rows]
    artists.dots(axes, x[rows], np.where(sides == 0, data, np.nan), zorder=2.5 if len(rows) < 100 else 1.5)
    canvas.legend["data"] = artists.dot_handle(INK)
    artists.limit_marks(canvas, axes, x[rows], data, sides)
    if noise := curves.noise.get(name):
        artists.noise_bars(canvas, axes, curves.bars, x[rows], noise.low[rows], noise.high[rows])


def unmeasured(curves: Curves) -> Iterator[Plot]:
    """Unmeasured states and observables, and the inputs. With no measurements, it is saved as fit.png."""
    hidden = curves.unmeasured
    names, inputs = list(hidden)[: MOST_PANELS - 3], curves.dataset.inputs[:3]
    if not names and not inputs:
        return
    canvas, indices = Canvas.for_series(len(names) + len(inputs)), curves.shown
    for name in names:
        samples = curves.smooth if hidden[name] else curves.observable_samples
        y = (samples.states if hidden[name] else samples.observables)[name]
        axes = artists.time_panel(canvas, curves, name)
        artists.trajectory_lines(canvas, axes, curves, samples, samples.t, y)
        if len(indices) <= 3:
            artists.event_markers(canvas, axes, curves, indices)
    for name in inputs:
        _input(canvas, artists.time_panel(canvas, curves, curves.with_unit(name)), curves, name)
    parts = ["the model's unmeasured states and observables"] * bool(names) + ["the inputs"] * bool(inputs)
    caption = f"Over time: {', and '.join(parts)}." + omitted(len(names), len(hidden), "of the model's")
    caption += omitted(len(indices), len(curves.dataset.trajectories), "trajectories")
    yield canvas.finish("states" if curves.measured or (curves.fields and not hidden) else "fit", caption)


def _input(canvas: Canvas, axes: Axes, curves: Curves, name: str) -> None:
    timeline = curves.timeline
    values: Floats = drawable(timeline.column(name))
    rows = np.flatnonzero(np.isin(timeline.owner, curves.shown) & np.isfinite(values))
    rows = rows[artists.envelope(values[rows])]
    style = "steps-post" if curves.dataset.hold == "previous" else "default"
    look: Any = {"linewidth": 0.9 if len(rows) < 2000 else 0.4, "drawstyle": style}
    if curves.labels:
        each = [rows[timeline.owner[rows] == index] for index in range(len(curves.labels))]
        artists.named_lines(canvas, axes, curves, (timeline.t, values, timeline.split > 0), each, **look)
        return
    path = (artists.with_gaps(each[rows], timeline.owner[rows]) for each in (timeline.t, values))
    axes.plot(*path, color=INK, alpha=0.7, **look)
    canvas.legend["input"] = Line2D([], [], color=INK, alpha=0.7)
