"""The measurements at a steady state, which have no place on an axis of time."""

from collections.abc import Iterator

import numpy as np

from node_cli.report import artists
from node_cli.report.canvas import COLOURS, Canvas, Plot
from node_cli.report.curves import Curves
from node_cli.report.residual_plots import against_model, measured_pairs, observed
from node_cli.report.series_plots import MOST_PANELS, measurements, omitted
from node_cli.training.timeline import Flags

_DECADES = 100  # The range from which an axis is logarithmic.


def steady_states(curves: Curves) -> Iterator[Plot]:
    """As a dose-response curve, if one condition tells the trajectories apart; else against the model."""
    timeline, rows = curves.timeline, curves.timeline.at_rest
    if not (pairs := measured_pairs(curves, rows)):
        return
    condition, caption = _condition(curves, rows), "The data at t = inf, and the model's steady state."
    if condition is None or not pairs.keys() <= curves.measured.keys():
        # All in one panel, since each column may have a single value.
        yield against_model(curves, pairs, apart=False).finish("steady", caption)
        return
    canvas, x = Canvas.for_series(min(len(pairs), MOST_PANELS)), timeline.column(condition)
    order = np.flatnonzero(rows)[np.argsort(x[rows], kind="stable")]
    doses = x[order]
    for name in list(pairs)[:MOST_PANELS]:
        axes = canvas.panel(curves.with_unit(condition), curves.with_unit(name, f"{name} at rest"))
        measurements(canvas, axes, curves, name, x, order)
        model = curves.rows.observables[name][order]
        (canvas.legend["model"],) = axes.plot(doses, model, ".-", color=COLOURS[0], linewidth=1.2)
        if doses[0] >= 0 and doses[-1] > _DECADES * doses[doses > 0].min():
            artists.log_axis(axes, "x", doses)
    yield canvas.finish("steady", caption + omitted(MOST_PANELS, len(pairs), "columns"))
    if not curves.in_time:
        yield from observed(curves)


def _condition(curves: Curves, rows: Flags) -> str | None:
    """The only covariate or input that differs between these rows."""
    columns = {
        n: curves.timeline.column(n)[rows] for n in (*curves.dataset.covariates, *curves.dataset.inputs)
    }
    varied = [name for name, values in columns.items() if (values != values[0]).any()]
    return varied[0] if len(varied) == 1 and np.isfinite(columns[varied[0]]).all() else None
