"""Plots against time: the fit, its residuals, and what was not measured."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from node_cli.data.dataset import Floats
from node_cli.report import artists
from node_cli.report.canvas import GREY, INK, Canvas, Plot
from node_cli.report.curves import Curves
from node_cli.report.fields import Field, drawable

MOST_PANELS = 12
_MOST_FIELDS = 6
_CROWDED, _DETAIL = 3000, 300  # Rows of one trajectory.


def omitted(shown: int, total: int, what: str) -> str:
    return f" Shown: {shown} of {total:,} {what}." if shown < total else ""


def fit(curves: Curves) -> Iterator[Plot]:
    """A panel for each column and trajectory. A long record has a close view beside it."""
    names, trajectories = curves.columns[:MOST_PANELS], curves.dataset.trajectories
    if not names:
        return
    crowded = max(len(trajectories[index]) for index in curves.shown[:3]) > _CROWDED and len(names) <= 4
    most = max(1, 4 // len(names)) if crowded else MOST_PANELS // len(names)
    indices = np.sort(curves.shown[: most if len(names) == 1 else min(most, 4)])
    canvas = _fit_canvas(len(names), len(indices), crowded)
    for name in names:
        for index in indices:
            title = f"trajectory {trajectories[index].id}" if len(trajectories) > 1 else ""
            axes = artists.time_panel(canvas, curves, name, title)
            _data_and_model(canvas, axes, curves, name, index, (-np.inf, np.inf))
            artists.event_markers(canvas, axes, curves, np.array([index]))
            if crowded:
                t = trajectories[index].t
                first = max(0, (9 * len(t)) // 10 - _DETAIL)
                window = t[first], t[min(first + _DETAIL, len(t) - 1)]
                axes.axvspan(*window, color=GREY, alpha=0.35, linewidth=0.5, zorder=0)
                _data_and_model(
                    canvas, canvas.panel(curves.time_name, name, "close view"), curves, name, index, window
                )
    canvas.drop_repeated_labels()
    caption = "The data, and the model simulated from the start of each trajectory."
    caption += omitted(len(indices), len(trajectories), "trajectories")
    yield canvas.finish("fit", caption + omitted(len(names), len(curves.columns), "columns"))


def _fit_canvas(names: int, count: int, crowded: bool) -> Canvas:
    if crowded:
        return Canvas(2 * names * count, 2, (5, 2.8))
    if names > 1 and count > 1:
        return Canvas(names * count, count, (max(2.7, 9 / count), 2.4))
    return Canvas(count, 4, (2.6, 2.2)) if count > 9 else Canvas.for_series(names * count)


def _data_and_model(
    canvas: Canvas, axes: Axes, curves: Curves, name: str, index: int, window: tuple[float, float]
) -> None:
    timeline, smooth, data = curves.timeline, curves.observable_samples, curves.measured[name]
    rows = (
        (timeline.owner == index) & (timeline.t >= window[0]) & (timeline.t <= window[1]) & ~timeline.at_rest
    )
    scored, skipped = np.flatnonzero(rows & ~timeline.skipped), rows & timeline.skipped
    scored = scored[artists.envelope(data[scored])]
    artists.dots(axes, timeline.t[scored], data[scored], zorder=2.5 if rows.sum() < 100 else 1.5)
    canvas.legend["data"] = artists.dot_handle(INK)
    if skipped.any():
        artists.dots(axes, timeline.t[skipped], data[skipped], GREY, int(rows.sum()))
        canvas.legend["not scored"] = artists.dot_handle(GREY)
    in_window = (smooth.owner == index) & (smooth.t >= window[0]) & (smooth.t <= window[1])
    artists.model_lines(canvas, axes, smooth, smooth.t, smooth.observables[name], in_window)
    artists.keep_data_in_view(axes, data[rows])


def residuals(curves: Curves) -> Iterator[Plot]:
    """The residuals of every trajectory, including those that `fit` has no panel for."""
    timeline, names = curves.timeline, curves.columns[:MOST_PANELS]
    fields = [field for field in curves.fields if field.data is not None][:_MOST_FIELDS]
    timed = curves.model.dynamics is not None
    compared = len(curves.dataset.trajectories) > 1 and len(names) == 1 and not fields
    canvas = Canvas(2, 2, (4.5, 3.4)) if compared else Canvas.for_series(len(names) + len(fields))
    for field in fields:
        _array_residuals(canvas, curves, field)
    for name in names:
        data, model = np.where(timeline.skipped, np.nan, curves.measured[name]), curves.rows.observables[name]
        title = f"residual of {name}"
        axes = artists.time_panel(canvas, curves, title) if timed else canvas.panel(f"{name}, model", title)
        axes.axhline(0, color=GREY, linewidth=0.7, zorder=1)
        artists.dots_by_split(canvas, axes, timeline.t if timed else model, data - model, timeline.split)
        if compared:
            axes = canvas.panel(f"{name}, model", f"{name}, data")
            artists.dots_by_split(canvas, axes, model, data, timeline.split)
            ends = np.nanmin(curves.measured[name]), np.nanmax(curves.measured[name])
            axes.plot(ends, ends, color=GREY, linewidth=0.7, zorder=1)
    if not timeline.split.any():
        canvas.legend.clear()
    caption = "Data minus model, in the data's units. A pattern means that the model leaves something out."
    yield canvas.finish("residuals", caption + omitted(len(names), len(curves.columns), "columns"))


def _array_residuals(canvas: Canvas, curves: Curves, field: Field) -> None:
    assert field.data is not None
    timeline, known = curves.timeline, np.isfinite(field.data) & ~curves.timeline.skipped[:, None]
    squares = np.where(known, field.data - field.model(curves.rows.simulation), 0) ** 2
    axes = artists.time_panel(canvas, curves, f"RMS residual of {field.name}")
    axes.axhline(0, color=GREY, linewidth=0.7, zorder=1)
    artists.dots_by_split(canvas, axes, timeline.t, np.sqrt(squares.sum(1) / known.sum(1)), timeline.split)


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
        artists.model_lines(canvas, axes, samples, samples.t, y, np.isin(samples.owner, indices))
        if len(indices) <= 3:
            artists.event_markers(canvas, axes, curves, indices)
    for name in inputs:
        _input(canvas, artists.time_panel(canvas, curves, name), curves, name)
    parts = ["the model's unmeasured states and observables"] * bool(names) + ["the inputs"] * bool(inputs)
    caption = f"Over time: {', and '.join(parts)}." + omitted(len(names), len(hidden), "of the model's")
    caption += omitted(len(indices), len(curves.dataset.trajectories), "trajectories")
    yield canvas.finish("states" if curves.measured or (curves.fields and not hidden) else "fit", caption)


def _input(canvas: Canvas, axes: Axes, curves: Curves, name: str) -> None:
    timeline = curves.timeline
    values: Floats = drawable(timeline.column(name))
    rows = np.flatnonzero(np.isin(timeline.owner, curves.shown) & np.isfinite(values))
    rows = rows[artists.envelope(values[rows])]
    path = (artists.with_gaps(each[rows], timeline.owner[rows]) for each in (timeline.t, values))
    style = "steps-post" if curves.dataset.hold == "previous" else "default"
    axes.plot(*path, color=INK, linewidth=0.9 if len(rows) < 2000 else 0.4, alpha=0.7, drawstyle=style)
    canvas.legend["input"] = Line2D([], [], color=INK, alpha=0.7)
