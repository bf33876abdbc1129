"""The measurements at a steady state, which have no place on an axis of time."""

from collections.abc import Iterator

import numpy as np

from node_cli.data.dataset import Floats
from node_cli.report import artists
from node_cli.report.canvas import COLOURS, GREY, INK, Canvas, Plot
from node_cli.report.curves import Curves
from node_cli.report.series_plots import MOST_PANELS, omitted
from node_cli.training.timeline import Flags

_DECADES = 100  # The range from which an axis is logarithmic.


def steady_states(curves: Curves) -> Iterator[Plot]:
    """As a dose-response curve, if one condition tells the trajectories apart; else against the model."""
    timeline, rows = curves.timeline, curves.timeline.at_rest
    pairs = {n: (curves.measured[n][rows], curves.rows.observables[n][rows]) for n in curves.columns_at_rest}
    for field in curves.fields:
        if field.data is not None and np.isfinite(field.data[rows]).any():
            pairs[field.name] = field.data[rows], field.model(curves.rows.simulation)[rows]
    if not pairs:
        return
    condition, caption = _condition(curves, rows), "The data at t = inf, and the model's steady state."
    if condition is None or any(data.ndim > 1 for data, _ in pairs.values()):
        yield _against_model(pairs, timeline.split[rows]).finish("steady", caption)
        return
    canvas, x = Canvas.for_series(min(len(pairs), MOST_PANELS)), timeline.column(condition)[rows]
    order = np.argsort(x, kind="stable")
    for name, (data, model) in list(pairs.items())[:MOST_PANELS]:
        axes = canvas.panel(condition, f"{name} at rest")
        artists.dots(axes, x, data)
        axes.plot(x[order], model[order], ".-", color=COLOURS[0], linewidth=1.2)
        if (x >= 0).all() and x.max() > _DECADES * (least := x[x > 0].min()):
            axes.set_xscale("log") if x.min() else axes.set_xscale("symlog", linthresh=least)
    canvas.legend |= {"data": artists.dot_handle(INK), "model": artists.dot_handle(COLOURS[0])}
    yield canvas.finish("steady", caption + omitted(MOST_PANELS, len(pairs), "columns"))


def _condition(curves: Curves, rows: Flags) -> str | None:
    """The only covariate or input that differs between these rows."""
    columns = {
        n: curves.timeline.column(n)[rows] for n in (*curves.dataset.covariates, *curves.dataset.inputs)
    }
    varied = [name for name, values in columns.items() if (values != values[0]).any()]
    return varied[0] if len(varied) == 1 and np.isfinite(columns[varied[0]]).all() else None


def _against_model(pairs: dict[str, tuple[Floats, Floats]], split: np.typing.NDArray[np.int8]) -> Canvas:
    """All columns in one panel, since each may have a single value."""
    canvas = Canvas(1, 1, (5.5, 4.5))
    data, model = (np.column_stack(parts) for parts in zip(*pairs.values(), strict=True))
    axes, known = canvas.panel("model at rest", "data"), np.isfinite(data) & np.isfinite(model)
    artists.dots_by_split(canvas, axes, model.ravel(), data.ravel(), np.repeat(split, data.shape[1]))
    if known.any():
        both = np.append(data[known], model[known])
        axes.plot(*[[both.min(), both.max()]] * 2, color=GREY, linewidth=0.7, zorder=1)
        if both.max() > _DECADES * both.min() > 0:
            axes.set(xscale="log", yscale="log")
    for name, (measured, predicted) in pairs.items() if len(pairs) <= 2 * MOST_PANELS else ():
        if len(seen := np.flatnonzero(np.isfinite(measured + predicted))):
            at = predicted.flat[seen[0]], measured.flat[seen[0]]
            axes.annotate(name, at, (6, -3), textcoords="offset points", fontsize=7, color=GREY)
    return canvas
