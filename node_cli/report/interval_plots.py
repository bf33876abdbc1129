"""Plots of profiles and of prediction bands."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from node_cli.data.dataset import Dataset
from node_cli.report import artists
from node_cli.report.canvas import COLOURS, GREY, INK, Canvas, Plot, house_style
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
        axes.set_xscale("log")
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


def bands_plot(table: pd.DataFrame, observables: Sequence[str], data: Dataset | None, level: float) -> Plot:
    """A panel for each column and trajectory, as far as there is room. The observables come first."""
    by_id, finite = (
        {each.id: each for each in data.trajectories} if data else {},
        table[np.isfinite(table["t"])],
    )
    banded = [name for name in table.columns if f"{name}_low" in table.columns]
    names = sorted(banded, key=lambda name: name not in observables)[:_MOST_COLUMNS]
    paths = list((finite if len(finite) else table).groupby("trajectory", sort=False))[
        : MOST_BANDS // len(names)
    ]
    with house_style():
        count = len(names) * len(paths)
        canvas = (
            Canvas.for_series(count)
            if len(paths) == 1 or count <= 3
            else Canvas(count, min(len(paths), 4), (3, 2.4))
        )
        for name in names:
            for trajectory, rows in paths:
                axes = canvas.panel("t", name, f"trajectory {trajectory!s}" * (len(paths) > 1))
                own = by_id.get(str(trajectory))
                if own is not None and name in observables and name in own.columns:
                    within = (own.t >= rows["t"].min()) & (own.t <= rows["t"].max())
                    artists.dots(
                        axes, np.nan_to_num(own.t[within], posinf=0), own.columns[name][within], zorder=2.5
                    )
                    canvas.legend["data"] = artists.dot_handle(INK)
                _band(axes, rows, name)
        canvas.legend["model"] = Line2D([], [], color=COLOURS[0])
        canvas.legend[f"{100 * level:g}% band"] = Patch(color=COLOURS[0], alpha=0.25, linewidth=0)
        return canvas.finish("bands", "")


def _band(axes: Axes, rows: pd.DataFrame, name: str) -> None:
    """An end that is infinite runs off the panel."""
    t, middle, low, high = (rows[key].to_numpy(float) for key in ("t", name, f"{name}_low", f"{name}_high"))
    t = np.nan_to_num(t, posinf=0)
    axes.plot(t, middle, color=COLOURS[0], marker="o" if len(t) == 1 else "")
    axes.update_datalim([(t[0], y) for each in (low, high) for y in _extremes(each)])
    axes.autoscale_view()
    bottom, top = axes.get_ylim()
    low, high = np.maximum(low, bottom), np.minimum(high, top)
    axes.fill_between(t, low, high, color=COLOURS[0], alpha=0.25, linewidth=6 * (len(t) == 1))
    axes.set_ylim(bottom, top)


def _extremes(values: np.ndarray) -> list[float]:
    known = [value for value in values.tolist() if math.isfinite(value)]
    return [min(known), max(known)] if known else []
