"""Arrays of states or observables: space-time images in one dimension, and snapshots in more."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from node_cli.data.dataset import SPLITS, Floats
from node_cli.data.elements import shape_text
from node_cli.ode.problem import Ints
from node_cli.report import artists
from node_cli.report.canvas import COLOURS, Canvas, Plot, file_stem
from node_cli.report.curves import Curves, Samples
from node_cli.report.fields import Field
from node_cli.report.series_plots import omitted

_MOST_ARRAYS, _MOST_TRAJECTORIES, _SNAPSHOTS = 6, 3, 5
_PIXELS = 280  # No more than a panel has each way, so that drawing drops no cell.
_MISSING = "#a9aeb5"
_RESIDUAL = "data − model"


@dataclass(frozen=True)
class _Record:
    """An array along one trajectory. Each layer has a row for each time."""

    title: str
    t: Floats
    split: Ints
    layers: dict[str, Floats]


def measured_arrays(curves: Curves) -> Iterator[Plot]:
    yield from _plots(curves, measured=True, is_fit=not curves.columns)


def hidden_arrays(curves: Curves) -> Iterator[Plot]:
    yield from _plots(curves, measured=False, is_fit=not (curves.measured or curves.unmeasured))


def _plots(curves: Curves, measured: bool, is_fit: bool) -> Iterator[Plot]:
    """With `is_fit`, no other plot is fit.png, so the first of these is."""
    fields = [pair for pair in enumerate(curves.fields, 1) if (pair[1].data is not None) == measured]
    for count, (position, field) in enumerate(fields[:_MOST_ARRAYS]):
        is_line = len(field.shape) == 1
        indices = curves.shown[: _MOST_TRAJECTORIES if is_line else 1]
        records = [_record(curves, field, index) for index in np.sort(indices)]
        canvas, caption = _space_time(curves, field, records) if is_line else _snapshots(field, records[0])
        caption += omitted(len(indices), len(curves.dataset.trajectories), "trajectories")
        caption += omitted(min(len(fields), _MOST_ARRAYS), len(fields), "arrays")
        name = "fit" if is_fit and not count else file_stem(f"array{position}", field.name)
        yield canvas.finish(name, caption)


def _record(curves: Curves, field: Field, index: int) -> _Record:
    samples: Samples = curves.rows
    if field.data is None:
        samples = curves.smooth if field.is_state else curves.observable_samples
    rows, timeline = samples.owner == index, samples.timeline
    layers = {samples.label: field.model(samples.simulation, rows)}
    if field.data is not None:
        residual = np.where(timeline.skipped[rows, None], np.nan, field.data[rows] - layers[samples.label])
        layers = {"data": field.data[rows], **layers, _RESIDUAL: residual}
    trajectories, split = curves.dataset.trajectories, timeline.split[rows].astype(np.int64)
    held_out = f" ({SPLITS[split[0]]})" if split[0] else ""
    title = f"trajectory {trajectories[index].id}{held_out}" if len(trajectories) > 1 else ""
    return _Record(title, samples.t[rows], split, layers)


def _scales(records: list[_Record]) -> dict[str, ScalarMappable]:
    """One for data and model, which a diverging model cannot stretch far, and one about zero for residuals."""
    ranges = {name: _range([each.layers[name] for each in records]) for name in records[0].layers}
    low, high = next(ranges[name] for name in ranges if name not in ("data", _RESIDUAL))
    if "data" in ranges:
        least, greatest = ranges["data"]
        room = 0.25 * (greatest - least)
        low, high = np.clip(low, least - room, least), np.clip(high, greatest, greatest + room)
    scales = dict.fromkeys(ranges, colour_scale(low, high))
    if _RESIDUAL in ranges:
        reach = max(map(abs, ranges[_RESIDUAL]))
        scales[_RESIDUAL] = colour_scale(-reach, reach, "RdBu_r")
    return scales


def _range(parts: list[Floats]) -> tuple[float, float]:
    known = [part for part in parts if np.isfinite(part).any()] or [np.zeros(1)]
    return min(map(np.nanmin, known)), max(map(np.nanmax, known))


def colour_scale(low: float, high: float, colours: str = "viridis") -> ScalarMappable:
    room = 0 if high - low > 1e-12 * abs(high) else 0.5 * (abs(high) or 1)
    return ScalarMappable(Normalize(low - room, high + room), colormaps[colours].with_extremes(bad=_MISSING))


def _space_time(curves: Curves, field: Field, records: list[_Record]) -> tuple[Canvas, str]:
    scales, (size,) = _scales(records), field.shape
    across = len(scales) if len(scales) > 1 else len(records)
    panel = (4.0, 3.4 if len(records) == 1 else 2.8) if across > 1 else (7.5, 3.6)
    canvas = Canvas(len(records) * len(scales), across, panel, bars=True)
    for record in records:
        for name, values in record.layers.items():
            title = ", ".join(filter(None, [name, record.title]))
            axes = artists.time_panel(canvas, curves, f"element of {field.name}", title)
            along = _time_bins(axes, record.t)
            pixels = pooled(values, along, _bins(size), name == _RESIDUAL)
            paint(canvas, axes, pixels.T[::-1], scales[name])
            axes.set_ylim(field.first - 0.5, field.first + size - 0.5)
            _mark_splits(canvas, axes, record)
            canvas.colour_bar(axes, scales[name])
    canvas.drop_repeated_labels()
    crowded = max(size, *(len(each.t) for each in records)) > _PIXELS
    return canvas, f"{_subject(field)} over time." + _explanation(field, crowded)


def _time_bins(axes: Axes, t: Floats) -> Ints:
    """Set the time axis, and give the sample at the left edge of each pixel: the nearest on that axis."""
    logarithmic = axes.get_xscale() == "log" and t[-1] > 0
    first = int(np.argmax(t > 0)) if logarithmic else 0
    x = np.log(t[first:]) if logarithmic else t
    before, after = (np.diff(x)[[0, -1]] / 2) if x[-1] > x[0] else (0.5, 0.5)
    ends = np.array([x[0] - before, x[-1] + after])
    axes.set_xlim(*(np.exp(ends) if logarithmic else ends))
    edges = np.linspace(*ends, _PIXELS, endpoint=False)
    return first + np.searchsorted((x[1:] + x[:-1]) / 2, edges, side="right")


def _bins(size: int) -> Ints:
    return np.arange(size) if size <= _PIXELS else np.arange(_PIXELS) * size // _PIXELS


def pooled(values: Floats, rows: Ints, columns: Ints, largest: bool) -> Floats:
    """A pixel for each bin, given by its first index: its known cells' mean, or the largest in size."""

    def reduced(function: np.ufunc, cells: Floats) -> Floats:
        return np.asarray(function.reduceat(function.reduceat(cells, columns, axis=1), rows, axis=0))

    if largest:
        least, greatest = reduced(np.fmin, values), reduced(np.fmax, values)
        return np.where(greatest >= -least, greatest, least)
    return reduced(np.add, np.nan_to_num(values)) / reduced(np.add, np.isfinite(values) * 1.0)


def paint(canvas: Canvas, axes: Axes, pixels: Floats, scale: ScalarMappable) -> None:
    """Fill the panel, whatever its axes' limits and scales. The first row is at the top."""
    limits = axes.get_xlim()
    look = {"cmap": scale.cmap, "norm": scale.norm, "interpolation": "nearest", "aspect": "auto"}
    axes.set_autoscale_on(False)
    axes.imshow(pixels, extent=(0, 1, 0, 1), transform=axes.transAxes, **look)  # type: ignore[arg-type]
    axes.set_xlim(limits)
    if np.isnan(pixels).any():
        canvas.legend["no value"] = Patch(color=_MISSING)


def paint_matrix(canvas: Canvas, axes: Axes, values: Floats, scale: ScalarMappable, largest: bool) -> None:
    rows, columns = values.shape
    paint(canvas, axes, pooled(values, _bins(rows), _bins(columns), largest), scale)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    axes.set_box_aspect(float(np.clip(rows / columns, 0.25, 4)))


def _mark_splits(canvas: Canvas, axes: Axes, record: _Record) -> None:
    for row in np.flatnonzero(np.diff(record.split)):
        split = record.split[row + 1]
        axes.axvline(record.t[row : row + 2].mean(), color=COLOURS[split], linestyle="--")
        canvas.legend[f"{SPLITS[split]} begins"] = Line2D([], [], color=COLOURS[split], linestyle="--")


def _snapshots(field: Field, record: _Record) -> tuple[Canvas, str]:
    seen = np.flatnonzero(np.isfinite(next(iter(record.layers.values()))).any(1))
    seen = seen if len(seen) else np.arange(len(record.t))
    rows = seen[np.unique(np.linspace(0, len(seen) - 1, _SNAPSHOTS).round().astype(int))]
    middle = tuple(size // 2 for size in field.shape[:-2])
    planes = {name: x[rows].reshape(-1, *field.shape)[:, *middle] for name, x in record.layers.items()}
    scales = _scales([_Record("", record.t[rows], record.split[rows], planes)])
    height = 1.8 * float(np.clip(field.shape[-2] / field.shape[-1], 0.5, 1.5))
    canvas = Canvas(len(planes) * len(rows), len(rows), (2.0, height + 0.5), with_axes=False)
    for name, frames in planes.items():
        for row, frame in zip(rows, frames, strict=True):
            axes = canvas.panel(title=f"{name.split(' in ')[0]}, t = {record.t[row]:.4g}")
            paint_matrix(canvas, axes, frame, scales[name], name == _RESIDUAL)
        canvas.colour_bar(axes, scales[name])
    plane = f", in the plane [{', '.join(map(str, middle))}, :, :]" if middle else ""
    caption = f"{_subject(field)}{plane}{record.title and ', for ' + record.title}."
    caption += " Rows run down, and columns across."
    if len(held_out := rows[record.split[rows] != record.split[0]]):
        caption += f" Those from t = {record.t[held_out[0]]:.4g} on are held out."
    return canvas, caption + _explanation(field, max(field.shape[-2:]) > _PIXELS)


def _subject(field: Field) -> str:
    return f"The {'model’s ' * (field.data is None)}array {field.name} ({shape_text(field.shape)})"


def _explanation(field: Field, crowded: bool) -> str:
    if field.data is None:
        return " Cells that share a pixel are averaged." * crowded
    pooling = " Cells that share a pixel show their mean, and their largest residual."
    return " Data and model share a colour scale." + pooling * crowded
