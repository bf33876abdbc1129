"""Every measurement against the model, including those that `fit` has no panel for."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from matplotlib.axes import Axes

from node_cli.data.dataset import Floats
from node_cli.report import artists
from node_cli.report.canvas import COLOURS, GREY, Canvas, Plot
from node_cli.report.curves import Curves
from node_cli.report.digest import counted
from node_cli.report.fields import Field
from node_cli.report.labels import label
from node_cli.report.noise import has_log_noise
from node_cli.report.series_plots import fullest_columns, omitted
from node_cli.training.timeline import Flags

_MOST_FIELDS, _MOST_APART = 6, 6
_MARKERS = "osDP"
_DECADES = 100  # The range from which the axes are logarithmic.
Pairs = tuple[Floats, Floats, Floats]  # Model, data and censoring sides, with a column for each element.


def observed(curves: Curves) -> Iterator[Plot]:
    if pairs := measured_pairs(curves, ~curves.timeline.skipped):
        caption = "Observed against predicted, for every trajectory. A perfect fit lies on the line."
        yield against_model(curves, pairs, apart=len(pairs) <= _MOST_APART).finish("observed", caption)


def measured_pairs(curves: Curves, rows: Flags) -> dict[str, Pairs]:
    """For each column and array that is measured in these rows. The data are NaN in all others."""
    pairs = {
        name: (curves.rows.observables[name], curves.measured[name], curves.sides[name])
        for name in dict.fromkeys([*curves.columns, *curves.columns_at_rest])
    }
    pairs = {name: (x[:, None], y[:, None], side[:, None]) for name, (x, y, side) in pairs.items()}
    for field in curves.fields:
        if field.data is not None:
            pairs[field.name] = field.model(curves.rows.simulation), field.data, curves.sides_of(field)
    pairs = {name: (x, np.where(rows[:, None], y, np.nan), side) for name, (x, y, side) in pairs.items()}
    return {name: each for name, each in pairs.items() if np.isfinite(each[1]).any()}


def against_model(curves: Curves, pairs: dict[str, Pairs], apart: bool) -> Canvas:
    if apart or len(pairs) == 1:
        size = {1: (5.2, 4.4), 2: (4.4, 3.8)}.get(len(pairs), (3.0, 2.9))
        canvas = Canvas(len(pairs), 2 if len(pairs) == 4 else 3, size)
        for name, each in pairs.items():
            axes = canvas.panel("predicted", "observed", curves.with_unit(name))
            _by_split(canvas, axes, curves, each)
            _diagonal(canvas, axes, curves, {name: each})
        canvas.drop_repeated_labels()
    else:
        named = len(pairs) <= len(COLOURS) * len(_MARKERS)
        canvas = Canvas(1, 1, (7.6 if named else 5.6, 5.0))
        axes = canvas.panel("predicted", "observed")
        _by_column(axes, pairs) if named else _by_split(canvas, axes, curves, _pooled(pairs))
        _diagonal(canvas, axes, curves, pairs)
    if not curves.timeline.split.any():
        canvas.legend.pop("train", None)
    return canvas


def _pooled(pairs: dict[str, Pairs]) -> Pairs:
    model, data, sides = (np.hstack(parts) for parts in zip(*pairs.values(), strict=True))
    return model, data, sides


def _by_split(canvas: Canvas, axes: Axes, curves: Curves, pairs: Pairs) -> None:
    model, data, sides = pairs
    exact = np.isfinite(data) & (sides == 0)
    artists.dots_by_split(canvas, axes, model[exact], data[exact], curves.timeline.split[exact.nonzero()[0]])


def _by_column(axes: Axes, pairs: dict[str, Pairs]) -> None:
    handles, total = [], sum(int(np.isfinite(data).sum()) for _, data, _ in pairs.values())
    for (model, data, sides), (marker, colour) in zip(
        pairs.values(), product(_MARKERS, COLOURS), strict=False
    ):
        artists.dots(axes, model[sides == 0], data[sides == 0], colour, total, marker=marker)
        handles.append(artists.dot_handle(colour, marker))
    names = [f" {label(name, 26)}" for name in pairs]
    axes.legend(
        handles, names, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, handletextpad=0, labelspacing=0.3
    )
    axes.set_position(axes.get_position().shrunk(0.7, 1))


def _diagonal(canvas: Canvas, axes: Axes, curves: Curves, pairs: dict[str, Pairs]) -> None:
    """The line of a perfect fit, the censored values, and the axes' scale."""
    model, data, sides = _pooled(pairs)
    if not (known := np.isfinite(model) & np.isfinite(data)).any():
        artists.say(axes, "The model has no value here.")
        return
    model, data = model[known], data[known]
    artists.limit_marks(canvas, axes, model, data, sides[known])
    ends = np.array([min(data.min(), model.min()), max(data.max(), model.max())])
    axes.plot(ends, ends, color=GREY, linewidth=0.7, zorder=1)
    skewed = data.max() > _DECADES * data.min() and np.median(data) < 0.2 * data.max()
    if ends[0] > 0 and (skewed or all(has_log_noise(curves.view, name) for name in pairs)):
        axes.set(xscale="log", yscale="log")
    else:
        artists.keep_data_in_view(axes, data)


def residuals(curves: Curves) -> Iterator[Plot]:
    timeline, names = curves.timeline, fullest_columns(curves)
    fields = [field for field in curves.fields if field.data is not None][:_MOST_FIELDS]
    if not names and not fields:
        return
    timed, canvas = curves.model.dynamics is not None, Canvas.for_series(len(names) + len(fields))
    for field in fields:
        _array_residuals(canvas, curves, field)
    for name in names:
        y, x = _kind(curves, name), timeline.t if timed else curves.rows.observables[name]
        axes = artists.time_panel(canvas, curves, y, name) if timed else canvas.panel("model", y, name)
        for level in (0, -2, 2) if name in curves.noise else (0,):
            axes.axhline(level, color=GREY, linewidth=0.7, zorder=1, linestyle=":" if level else "-")
        artists.dots_by_split(canvas, axes, x, curves.residuals(name), timeline.split)
    if not timeline.split.any():
        canvas.legend.clear()
    canvas.drop_repeated_labels()
    caption = _caption(curves, [*names, *(name for each in fields for name in _elements(curves, each))])
    yield canvas.finish("residuals", caption + omitted(len(names), len(curves.columns), "columns"))


def _kind(curves: Curves, name: str) -> str:
    if name in curves.noise:
        return "residual / noise"
    return "log(data / model)" if curves.log_loss else curves.with_unit(name, "residual")


def _caption(curves: Curves, names: list[str]) -> str:
    scaled = not curves.noise.keys().isdisjoint(names)
    caption = "The natural logarithm of data over model" if curves.log_loss else "Data minus model"
    if scaled or not curves.log_loss:
        caption += ", over the noise's sd or scale where that is known" if scaled else ", in the data's units"
    caption += ". A pattern means that the model leaves something out."
    caption += " Censored values are left out." * any(curves.sides[name].any() for name in names)
    if lost := sum(int((curves.scored(name) & np.isnan(curves.residuals(name))).sum()) for name in names):
        caption += f" Left out: {counted(lost, 'value')} with no finite residual."
    return caption


def _elements(curves: Curves, field: Field) -> list[str]:
    return [name for name in field.columns if name in curves.measured]


def _array_residuals(canvas: Canvas, curves: Curves, field: Field) -> None:
    timeline, names = curves.timeline, _elements(curves, field)
    gaps = np.column_stack([curves.residuals(name) for name in names])
    kinds = {_kind(curves, name) for name in names}
    axes = artists.time_panel(
        canvas, curves, f"RMS {kinds.pop() if len(kinds) == 1 else 'residual'}", field.name
    )
    axes.axhline(0, color=GREY, linewidth=0.7, zorder=1)
    sizes = np.sqrt(np.nansum(gaps**2, 1) / np.isfinite(gaps).sum(1))
    artists.dots_by_split(canvas, axes, timeline.t, sizes, timeline.split)
