"""Plots of one quantity against another: the phase portrait, the path in a plane, and where paths end."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from numpy.typing import NDArray

from node_cli.data.config import SimulatedConfig
from node_cli.data.dataset import SPLITS, Floats
from node_cli.diagnostic import bad_config
from node_cli.expressions.evaluate import evaluate
from node_cli.expressions.parser import parse
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Scope
from node_cli.report import artists
from node_cli.report.canvas import COLOURS, INK, Canvas, Plot
from node_cli.report.curves import Curves, Samples
from node_cli.report.fields import drawable
from node_cli.report.series_plots import omitted

_PLANE = "dataset.plane"


def phase(curves: Curves) -> Iterator[Plot]:
    names = _moving_states(curves)[:3]
    if len(names) < 2:
        return
    pairs, smooth = list(combinations(names, 2)), curves.smooth
    canvas = Canvas(len(pairs), 3, (5.4, 4.6) if len(pairs) == 1 else (3.5, 3.3))
    for x, y in pairs:
        axes = canvas.panel(curves.state_name(x), curves.state_name(y))
        data = curves.state_data(x), curves.state_data(y)
        _data(canvas, axes, curves, *data)
        _paths(canvas, axes, curves, smooth.states[x], smooth.states[y])
        for values, across in zip(data, (True, False), strict=True):
            if values is not None:
                artists.keep_data_in_view(axes, values, across)
    total = len(curves.dataset.trajectories)
    yield canvas.finish("phase", "The phase portrait." + omitted(len(curves.shown), total, "trajectories"))


def _moving_states(curves: Curves) -> list[str]:
    """States with over three distinct values, which rules out on/off flags. Measured ones come first."""
    states = ((name, curves.smooth.states[name]) for name in curves.states)
    moving = [name for name, values in states if len(np.unique(values[np.isfinite(values)])) > 3]
    return sorted(moving, key=lambda name: curves.state_data(name) is None)


def _data(canvas: Canvas, axes: Axes, curves: Curves, x: Floats | None, y: Floats | None) -> None:
    if x is not None and y is not None:
        rows = np.isin(curves.rows.owner, curves.shown)
        artists.dots(axes, x[rows], y[rows], zorder=2.5 if rows.sum() < 1000 else 1.5)
        canvas.legend["data"] = artists.dot_handle(INK)


def _paths(canvas: Canvas, axes: Axes, curves: Curves, x: Floats, y: Floats) -> None:
    smooth = curves.smooth
    artists.trajectory_lines(canvas, axes, curves, smooth, x, y)
    offsets, shown = smooth.timeline.offsets, np.isin(smooth.indices, curves.shown)
    earlier = np.array([np.searchsorted(each.t, each.start) for each in smooth.timeline.trajectories])
    last = offsets[1:][shown] - 1
    first = np.minimum((offsets[:-1] + earlier)[shown], last)
    ring = {"markerfacecolor": "none", "markeredgewidth": 1, "markersize": 8 if len(first) < 12 else 4}
    (canvas.legend["start"],) = axes.plot(x[first], y[first], "o", color=COLOURS[3], zorder=3, **ring)  # type: ignore[arg-type]
    if not curves.measured:
        (canvas.legend["end"],) = axes.plot(x[last], y[last], "o", color=INK, markersize=3.5, zorder=3)


def plane(curves: Curves) -> Iterator[Plot]:
    source = curves.view.config.dataset
    if not isinstance(source, SimulatedConfig) or source.plane is None:
        return
    program = _plane_program(source, curves)
    observed = curves.smooth.observables if curves.observable_samples is curves.smooth else {}
    model = _in_plane(program, _given(curves.smooth) | observed | curves.smooth.states)
    data = _in_plane(program, _given(curves.rows) | curves.measured)
    if model is None and data is None:
        message = "Neither the data nor the model has every state that the plane is drawn from."
        raise bad_config(_PLANE, message, "Give the model's states the dataset's names, or set it to null.")
    canvas = Canvas(1, 1, (6.4, 6.2))
    axes = canvas.panel(*map(str, source.plane))
    axes.set_aspect("equal", adjustable="datalim")
    if data is not None:
        _data(canvas, axes, curves, *data)
    if model is not None:
        _paths(canvas, axes, curves, *model)
    yield canvas.finish("plane", "The path in the plane.")


def _plane_program(source: SimulatedConfig, curves: Curves) -> Program:
    if source.plane is None or len(source.plane) != 2:
        raise bad_config(_PLANE, "A plane needs two expressions.", "Write [X, Y].")
    sections = {"parameters": source.parameters, "define": source.define}
    keyed = (
        (name, text, f"dataset.{s}.{name}") for s, texts in sections.items() for name, text in texts.items()
    )
    defines = {name: (parse(text, key), key) for name, text, key in keyed}
    leaves = {"t", *source.states, *curves.dataset.columns} - set(defines)
    return Program([(parse(text, _PLANE), _PLANE) for text in source.plane], Scope(leaves, defines))


def _given(samples: Samples) -> dict[str, Floats]:
    """Time, inputs and covariates at every row."""
    timeline = samples.timeline
    layout, given = timeline.model.layout, {"t": samples.t}
    for name in timeline.dataset.covariates:
        given[name] = np.array([each.covariates[name] for each in timeline.trajectories])[timeline.owner]
    return given | {name: timeline.inputs[:, i * layout.terms] for i, name in enumerate(layout.inputs)}


def _in_plane(program: Program, columns: dict[str, Floats]) -> tuple[Floats, Floats] | None:
    if not set(program.uses("leaf")) <= set(columns):
        return None
    leaves = {name: torch.from_numpy(np.array(columns[name])) for name in (*program.uses("leaf"), "t")}
    x, y = drawable(evaluate(program, leaves, leaves["t"], {}).numpy()).T
    return x, y


def ends(curves: Curves) -> Iterator[Plot]:
    """The final states and times, which are what `loss=objective` depends on."""
    rows, timeline = curves.rows, curves.timeline
    last, names = timeline.offsets[1:] - 1, _moving_states(curves)[:2]
    observables = {name: y for name, y in rows.observables.items() if name in curves.unmeasured}
    finals = list((observables | {"t": rows.t}).items())[-3:]
    canvas, split = Canvas(len(finals) + (len(names) == 2), 4, (3.5, 3.3)), timeline.split[last]
    if len(names) == 2:
        axes = canvas.panel(*(f"final {name}" for name in names))
        artists.dots_by_split(canvas, axes, rows.states[names[0]][last], rows.states[names[1]][last], split)
    for name, values in finals:
        _histogram(canvas, canvas.panel(f"final {name}", "trajectories"), values[last], split)
    yield canvas.finish("ends", "Where and when every trajectory ends.")


def _histogram(canvas: Canvas, axes: Axes, values: Floats, split: NDArray[np.int8]) -> None:
    if not (known := np.isfinite(values)).any():
        return
    low, high = values[known].min(), values[known].max()
    room = 0 if high - low > 1e-9 * abs(high) else 0.5 * (abs(high) or 1)
    edges, below = np.linspace(low - room, high + room, 22), np.zeros(21)
    for index, name in enumerate(SPLITS):
        if (counts := np.histogram(values[known & (split == index)], edges)[0]).any():
            axes.stairs(below + counts, edges, baseline=below, fill=True, color=COLOURS[index])
            canvas.legend.setdefault(name, Patch(color=COLOURS[index]))
            below = below + counts
