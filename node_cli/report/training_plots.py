"""Plots of the loss by step and by start, of the per-trajectory parameters, and of trained arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from node_cli.data.dataset import Floats
from node_cli.data.elements import Array, find_arrays
from node_cli.models.model import Scalar
from node_cli.report import artists
from node_cli.report.canvas import COLOURS, GREY, INK, Canvas, Plot
from node_cli.report.curves import Curves
from node_cli.report.digest import indexed_parameters
from node_cli.report.fields import drawable
from node_cli.report.images import Scale, known_range, paint_matrix
from node_cli.report.labels import label
from node_cli.report.series_plots import MOST_PANELS, omitted
from node_cli.report.view import View
from node_cli.runs.result import Result
from node_cli.training.review import StopReason
from node_cli.training.timeline import Flags

_COLUMNS = ("step", "stage", "start", "loss", "validation_loss")
_MOST_ARRAYS, _MOST_RESTARTS = 6, 30
_STAGE_COLOURS = (COLOURS[0], COLOURS[5], COLOURS[4], COLOURS[3])  # From the last stage back.


def loss(curves: Curves) -> Iterator[Plot]:
    """The stages that approach a likelihood by least squares have a panel of their own."""
    view = curves.view
    log = pd.read_csv(view.folder / "loss.csv", usecols=list(_COLUMNS), dtype=float)
    further = log["start"] > view.config.train.starts  # Those that `auto` added have stages of their own.
    squares = log["stage"].isin([i for i, each in enumerate(view.stages, 1) if each.squares]) & ~further
    canvas = Canvas(2, 1, (9, 2.4)) if squares.any() else Canvas(1, 1, (9, 3.4))
    if squares.any():
        axes = canvas.panel("", "loss (least squares)")
        _scale(axes, _losses(canvas, axes, view, log, squares.to_numpy()), view.result.steps)
    axes = canvas.panel("steps taken", f"loss ({view.config.loss_name})")
    losses, final = _losses(canvas, axes, view, log, ~squares.to_numpy()), np.array([view.result.loss], float)
    if np.isfinite(final := drawable(final))[0]:
        (canvas.legend["reported"],) = axes.plot([view.result.steps], final, "*", color=INK, markersize=9)
    _scale(axes, np.append(losses, final), view.result.steps)
    caption = "The loss during training. The star is that of the reported parameters, on all training data."
    plot = canvas.finish("loss", caption)
    yield plot if len(log) else replace(plot, inches=0)  # A lone star tells the page's reader nothing.


def _losses(canvas: Canvas, axes: Axes, view: View, log: pd.DataFrame, rows: Flags) -> Floats:
    """Draws those of these rows, and returns them."""
    step, stage, start, train, validation = (drawable(log[name].to_numpy()) for name in _COLUMNS)
    step = step - 1  # A row has the loss at the point where its step began.
    train, validation = np.where(rows, [train, validation], np.nan)
    further = start > view.config.train.starts
    last = int(stage[~further].max(initial=1))
    for number in np.unique(stage[rows & ~further]).astype(int):
        colour = _STAGE_COLOURS[(last - number) % len(_STAGE_COLOURS)]
        draw_by_step(axes, step, np.where((stage == number) & ~further, train, np.nan), start, colour)
        canvas.legend[_stage_name(view, number, last > 1)] = Line2D([], [], color=colour)
    if (rows & further).any():
        draw_by_step(axes, step, np.where(further, train, np.nan), start, GREY)
        canvas.legend["further starts"] = Line2D([], [], color=GREY)
    if np.isfinite(validation).any():
        draw_by_step(axes, step, validation, start, COLOURS[1])
        canvas.legend["validation"] = Line2D([], [], color=COLOURS[1])
    if 0 < len(restarts := step[1:][(np.diff(start) != 0) & ~further[1:]]) <= _MOST_RESTARTS:
        across = axes.get_xaxis_transform()
        axes.vlines(restarts - 0.5, 0, 1, transform=across, colors=GREY, linewidth=0.7, linestyles=":")
        canvas.legend["new start"] = Line2D([], [], color=GREY, linestyle=":")
    return np.append(train, validation)


def waterfall(curves: Curves) -> Iterator[Plot]:
    view, at_best = curves.view, curves.view.result.starts_at_best
    if (view.result.starts or 1) == 1 or not at_best:
        return
    starts = pd.read_csv(view.folder / "starts.csv", usecols=["loss", "stop_reason"]).sort_values("loss")
    solved = starts[np.isfinite(starts["loss"])]
    excess, rank = solved["loss"].to_numpy() - solved["loss"].min(), np.arange(1.0, len(solved) + 1)
    settled = np.array([StopReason(each).converged for each in solved["stop_reason"]])
    canvas = Canvas(1, 1, (9, 3.4))
    axes = canvas.panel("starts, from the best", "loss above the lowest")
    axes.plot(rank, excess, color=GREY, linewidth=0.7)
    for name, chosen, colour in (
        ("at the lowest loss", rank <= at_best, COLOURS[2]),
        ("at another minimum", (rank > at_best) & settled, COLOURS[0]),
        ("stopped short of one", (rank > at_best) & ~settled, COLOURS[1]),
    ):
        if chosen.any():
            (canvas.legend[name],) = axes.plot(rank[chosen], excess[chosen], "o", color=colour, markersize=5)
    _scale_of_excess(axes, excess, at_best, abs(solved["loss"].min()))
    if len(rank) < 12:
        axes.set_xticks(rank)
    caption = f"Where each start ended. {at_best} of {len(starts)} reached the lowest loss."
    caption += " It was found only once, so more starts may find a lower one." * (at_best == 1)
    caption += f" {len(starts) - len(solved)} could not be solved." * (len(solved) < len(starts))
    yield canvas.finish("starts", caption)


def _scale_of_excess(axes: Axes, excess: Floats, at_best: int, lowest: float) -> None:
    """Logarithmic, but linear near zero, so that the starts which agree lie level."""
    nearest = excess[at_best] if at_best < len(excess) else max(0.1 * lowest, 100 * excess[-1]) or 1.0
    level = 10 ** np.floor(np.log10(nearest))
    axes.set_yscale("symlog", linthresh=level, linscale=0.6)
    axes.set_ylim(-0.3 * level, 3 * max(excess[-1], level))


def _stage_name(view: View, number: int, several: bool) -> str:
    if number > len(view.stages):
        return f"stage {number}" if several else "train"
    stage = view.stages[number - 1]
    name = stage.optimizer + (f", segments of {stage.segment}" if stage.segment else "")
    name += f", first {stage.window:.0%}" if stage.window else ""
    return f"{number}: {name}" if several else f"train ({name})"


def draw_by_step(axes: Axes, step: Floats, values: Floats, start: Floats, colour: str) -> None:
    rows = np.flatnonzero(np.isfinite(values))
    rows = rows[artists.envelope(values[rows])]
    path = (artists.with_gaps(each[rows], start[rows].astype(np.int64)) for each in (step, values))
    width, marker = (1.5 if len(rows) < 300 else 0.8), ("o" if len(rows) <= 40 else "")
    axes.plot(*path, color=colour, linewidth=width, marker=marker, markersize=3.5)


def _scale(axes: Axes, losses: Floats, steps: int) -> None:
    """An objective can be negative, and a loss that hardly moves reads better on a linear axis."""
    known = losses[np.isfinite(losses)]
    positive = known[known > 0]
    if len(positive) and known.min() >= 0 and positive.max() > 5 * positive.min():
        artists.log_axis(axes, "y", known)
    elif len(positive) and known.min() < 0 and positive.max() > -20 * known.min():
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(-known.min())))
    if not len(known):
        artists.say(axes, "The loss was not finite.")
    if steps < 8:
        axes.set_xticks(range(steps + 1))
    axes.set_xlim(-0.03 * max(steps, 1), 1.03 * max(steps, 1))


def parameters(curves: Curves) -> Iterator[Plot]:
    result, model = curves.view.result, curves.model
    arrays = {array.name for array in find_arrays(_bracketed([*model.scalars, *model.trajectory_parameters]))}
    groups = {
        name: each
        for name, each in indexed_parameters(result).items()
        if len(each) > 3 and name not in arrays
    }
    if not groups or not model.trajectory_parameters:
        return
    names = list(groups)[:MOST_PANELS]
    canvas = Canvas.for_series(len(names))
    for name in names:
        values, errors = _estimates(result, groups[name])
        ids = [index[len(name) + 1 : -1] for index in groups[name]]
        named = sum(len(each) + 1 for each in ids) <= 10 * (canvas.size[0] - 0.1)
        axes = canvas.panel("trajectory" if named else "trajectory, by position", name)
        places = np.arange(len(ids), dtype=np.float64)
        _with_errors(axes, places, values, errors)
        if named:
            axes.set_xticks(places, [label(each) for each in ids], fontsize=7)
    caption = "Each trajectory's own parameters, with one standard error either side where it is defined."
    yield canvas.finish("parameters", caption + omitted(len(names), len(groups), "parameters"))


def array_parameters(curves: Curves) -> Iterator[Plot]:
    if not (arrays := _trained_arrays(curves)):
        return
    shown = arrays[:_MOST_ARRAYS]
    canvas = Canvas(len(shown), 2, (4.8, 3.4) if len(shown) > 1 else (7, 3.8), bars=True)
    for array, labels in shown:
        values, errors = _estimates(curves.view.result, array.elements)
        if len(array.shape) == 1:
            axes = canvas.panel("element", array.name)
            _with_errors(axes, np.arange(len(values), dtype=np.float64), values, errors)
            if len(values) <= 12:
                axes.set_xticks(range(len(values)))
        else:
            _matrix(canvas, canvas.panel(*labels, array.name), values.reshape(-1, array.shape[-1]))
    caption = "The trained arrays. A vector has one standard error either side, where that is defined."
    yield canvas.finish("parameters-arrays", caption + omitted(len(shown), len(arrays), "arrays"))


def _bracketed(scalars: Sequence[Scalar]) -> list[str]:
    return [each.name for each in scalars if each.name.endswith("]")]


def _trained_arrays(curves: Curves) -> list[tuple[Array, tuple[str, str]]]:
    """With the labels of a matrix' axes. A per-trajectory array has a row for each trajectory."""
    model, listed = curves.model, curves.view.result.parameters
    shared = find_arrays((name for name in _bracketed(model.scalars) if name in listed), least=3)
    found = [
        (each, ("column", "row" if len(each.shape) < 3 else "row, plane after plane")) for each in shared
    ]
    for array in find_arrays(_bracketed(model.trajectory_parameters)):
        ids = [each.id for each in curves.dataset.trajectories if f"{array.elements[0]}[{each.id}]" in listed]
        names = tuple(f"{element}[{each}]" for each in ids for element in array.elements)
        stacked = Array(array.name, (len(ids), len(array.elements)), names)
        found += [(stacked, ("element", "trajectory, by position"))] * bool(ids)
    return found


def _matrix(canvas: Canvas, axes: Axes, values: Floats) -> None:
    low, high = known_range(values)
    scale = Scale.about_zero(low, high) if low < 0 < high else Scale.between(low, high)
    paint_matrix(canvas, axes, values, scale)
    for axis, size in zip((axes.yaxis, axes.xaxis), values.shape, strict=True):
        if size <= 12:
            axis.set_ticks(range(size))
    scale.add_bar(canvas, axes)


def _estimates(result: Result, names: Sequence[str]) -> tuple[Floats, Floats]:
    entries = [result.parameters[name] for name in names]
    values, errors = (drawable(np.array([e[key] for e in entries], float)) for key in ("value", "stderr"))
    return values, errors


def _with_errors(axes: Axes, places: Floats, values: Floats, errors: Floats) -> None:
    known = np.isfinite(errors)
    ends = values[known] - errors[known], values[known] + errors[known]
    axes.vlines(places[known], *ends, colors=COLOURS[0], linewidth=0.9, alpha=0.6)
    artists.dots(axes, places, values, COLOURS[0], zorder=3)
    artists.keep_data_in_view(axes, values)
