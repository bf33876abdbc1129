"""Plots of profiles and of prediction bands."""

import math
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from node_cli.data.dataset import Dataset, Trajectory, Units, censoring_column
from node_cli.report import artists
from node_cli.report.canvas import COLOURS, GREY, INK, TRAJECTORY_COLOURS, Canvas, Plot, house_style
from node_cli.report.labels import in_unit, trajectory_labels
from node_cli.report.series_plots import omitted
from node_cli.training.intervals import Interval, Profile

MOST_PROFILES, MOST_BANDS = 120, 24
_MOST_COLUMNS = 12


def profile_plot(profile: Profile) -> Plot:
    shown = list(profile.parameters.items())[:MOST_PROFILES]
    with house_style():
        columns = {1: 1, 2: 2, 4: 2}.get(len(shown), 3 if len(shown) <= 12 else 6)
        canvas = Canvas(len(shown), columns, (max(3.0, 7 / columns), 2.5 if columns > 1 else 3.6))
        for name, interval in shown:
            axes = canvas.panel(name, "deviance", "" if interval.shape == "closed" else interval.shape)
            _profile(canvas, axes, interval, profile)
        return canvas.finish("profile", "")


def _profile(canvas: Canvas, axes: Axes, interval: Interval, profile: Profile) -> None:
    values, deviances = np.array(interval.curve).T
    if values.min() > 0 and (interval.logarithmic or values.max() > 100 * values.min()):
        axes.set_xscale("log" if values.max() > 10 * values.min() else "linear")
    if axes.get_xscale() == "linear":
        axes.locator_params("x", nbins=4)
    (canvas.legend["profile"],) = axes.plot(values, deviances, ".-", color=COLOURS[0], markersize=5)
    if interval.shape == "closed" and interval.stderr:
        fine = np.linspace(values.min(), values.max(), 100)
        gaps = (
            interval.value * np.log(fine / interval.value) if interval.logarithmic else fine - interval.value
        )
        line = axes.plot(fine, (gaps / interval.stderr) ** 2, color=GREY, linewidth=0.8, zorder=1)
        (canvas.legend["by the standard error"],) = line
    level = axes.axhline(profile.threshold, color=COLOURS[3], linewidth=0.9, linestyle="--")
    canvas.legend[f"{100 * profile.level:g}%"] = level
    ends = [end for end in (interval.low, interval.high) if end is not None]
    axes.vlines(ends, 0, profile.threshold, colors=COLOURS[3], linewidth=0.7)
    (canvas.legend["fit"],) = axes.plot([interval.value], [0], "*", color=INK, markersize=9)
    axes.set_ylim(-0.06 * profile.threshold, 1.5 * profile.threshold)


def bands_plot(
    table: pd.DataFrame,
    covariates: Mapping[str, Mapping[str, float]],
    observables: Sequence[str],
    data: Dataset | None,
    level: float,
    units: Units | None = None,
) -> Plot:
    """A few trajectories share a column's panel, in a colour each. More have a panel each.

    The observables come first. The caption says what is left out.
    """
    units = units or Units()
    finite = table[np.isfinite(table["t"])]
    paths = {
        str(name): rows for name, rows in (finite if len(finite) else table).groupby("trajectory", sort=False)
    }
    labels = dict(
        zip(paths, trajectory_labels({name: covariates.get(name, {}) for name in paths}), strict=True)
    )
    banded = [name for name in table.columns if f"{name}_low" in table.columns]
    names = sorted(banded, key=lambda name: name not in observables)[:_MOST_COLUMNS]
    together = len(paths) <= len(TRAJECTORY_COLOURS)
    groups = [list(paths)] if together else [[each] for each in paths][: MOST_BANDS // len(names)]
    measured, count = {each.id: each for each in data.trajectories} if data else {}, len(names) * len(groups)
    with house_style():
        canvas = Canvas.for_series(count) if together else Canvas(count, min(len(groups), 4), (3, 2.4))
        for name, group in product(names, groups):
            axes = canvas.panel(
                in_unit("t", units.time),
                in_unit(name, units.columns.get(name)),
                "" if together else labels[group[0]],
            )
            for each, colour in zip(group, TRAJECTORY_COLOURS, strict=False):
                if name in observables and each in measured:
                    _data(canvas, axes, measured[each], paths[each], name, colour if len(group) > 1 else INK)
                canvas.legend[labels[each] if len(group) > 1 else "model"] = Line2D([], [], color=colour)
            _bands(axes, [paths[each] for each in group], name, name in observables and _skewed(data, name))
        shade = GREY if len(groups[0]) > 1 else COLOURS[0]
        canvas.legend[f"{100 * level:g}% band"] = Patch(color=shade, alpha=0.25, linewidth=0)
        caption = omitted(sum(map(len, groups)), len(paths), "trajectories; --trajectory chooses")
        return canvas.finish("bands", omitted(len(names), len(banded), "columns") + caption)


def _skewed(data: Dataset | None, name: str) -> bool:
    """Whether its measurements are positive, and a linear axis would show most of them as zero."""
    columns = [each.columns[name] for each in data.trajectories if name in each.columns] if data else []
    values = np.concatenate([[], *columns])
    values = values[np.isfinite(values)]
    return bool(len(values) and values.min() > 0 and np.median(values) < 0.05 * values.max())


def _data(canvas: Canvas, axes: Axes, own: Trajectory, rows: pd.DataFrame, name: str, colour: str) -> None:
    within = (own.t >= rows["t"].min()) & (own.t <= rows["t"].max())
    if name in own.columns and np.isfinite(y := own.columns[name][within]).any():
        t = np.nan_to_num(own.t[within], posinf=0)
        sides = np.nan_to_num(own.columns.get(censoring_column(name), np.zeros(len(own)))[within])
        artists.dots(axes, t, np.where(sides == 0, y, np.nan), colour, zorder=2.5)
        artists.limit_marks(canvas, axes, t, y, np.sign(sides))
        canvas.legend["data"] = artists.dot_handle(INK)


def _bands(axes: Axes, paths: list[pd.DataFrame], name: str, logarithmic: bool) -> None:
    """An end that is infinite runs off the panel."""
    keys = ["t", name, f"{name}_low", f"{name}_high"]
    bands = [each[keys].drop_duplicates().to_numpy(float, copy=True).T for each in paths]
    if np.isinf(bands[0][0]).all():
        axes.set_xticks([0], ["∞"])
    for (t, middle, low, high), colour in zip(bands, TRAJECTORY_COLOURS, strict=False):
        t[np.isinf(t)] = 0
        axes.plot(
            t, middle, color=colour, marker="_" if len(t) == 1 else "", markersize=14, markeredgewidth=2
        )
        axes.update_datalim([(t[0], y) for each in (low, high) for y in _extremes(each)])
    axes.autoscale_view()
    middles = np.concatenate([middle for _, middle, _, _ in bands])
    if logarithmic and middles.min() > 0 and middles.max() > 100 * middles.min():
        drawn = np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])  # With the data.
        axes.set(yscale="log", ylim=(np.nanmin(drawn) / 3, 3 * np.nanmax(drawn)))
    bottom, top = axes.get_ylim()
    for (t, _, low, high), colour in zip(bands, TRAJECTORY_COLOURS, strict=False):
        ends = np.maximum(low, bottom), np.minimum(high, top)
        axes.fill_between(t, *ends, color=colour, alpha=0.25, linewidth=6 * (len(t) == 1))
    axes.set_ylim(bottom, top)


def _extremes(values: np.ndarray) -> list[float]:
    known = [value for value in values.tolist() if math.isfinite(value)]
    return [min(known), max(known)] if known else []
