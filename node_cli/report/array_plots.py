"""Arrays of states or observables: space-time images and profiles in one dimension, snapshots in two."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from node_cli.data.dataset import SPLITS, Floats
from node_cli.data.elements import shape_text
from node_cli.ode.problem import Ints
from node_cli.report import artists
from node_cli.report.canvas import COLOURS, INK, Canvas, Plot, file_stem
from node_cli.report.curves import Curves
from node_cli.report.fields import Field
from node_cli.report.images import Scale, known_range, paint_matrix, paint_over_time
from node_cli.report.labels import label
from node_cli.report.series_plots import omitted

_MOST_ARRAYS, _MOST_TRAJECTORIES, _SNAPSHOTS = 6, 3, 5
_UNLIKE = 2.0  # The median ratio of neighbours' sizes, above which elements are no points of a grid.
_DATA, _RESIDUAL = "data", "data − model"


@dataclass(frozen=True)
class Record:
    """An array along one trajectory. Each layer has a row for each time."""

    title: str
    t: Floats
    split: Ints
    layers: dict[str, Floats]

    def at(self, rows: Ints) -> "Record":
        return Record(
            self.title, self.t[rows], self.split[rows], {n: x[rows] for n, x in self.layers.items()}
        )

    @property
    def model(self) -> Floats:
        return next(values for name, values in self.layers.items() if name not in (_DATA, _RESIDUAL))

    @property
    def seen(self) -> Ints:
        """The rows that have data, or else a solution, or else all."""
        rows = np.flatnonzero(np.isfinite(self.layers.get(_DATA, self.model)).any(1))
        return rows if len(rows) else np.arange(len(self.t))

    def snapshots(self) -> "Record":
        seen = self.seen
        return self.at(seen[np.unique(np.linspace(0, len(seen) - 1, _SNAPSHOTS).round().astype(int))])


def measured_arrays(curves: Curves) -> Iterator[Plot]:
    yield from _plots(curves, measured=True, is_fit=not curves.columns)


def hidden_arrays(curves: Curves) -> Iterator[Plot]:
    yield from _plots(curves, measured=False, is_fit=not (curves.measured or curves.unmeasured))


def _plots(curves: Curves, measured: bool, is_fit: bool) -> Iterator[Plot]:
    """With `is_fit`, no other plot is fit.png, so the first of these is."""
    fields = [pair for pair in enumerate(curves.fields, 1) if (pair[1].data is not None) == measured]
    more = omitted(min(len(fields), _MOST_ARRAYS), len(fields), "arrays")
    for position, field in fields[:_MOST_ARRAYS]:
        records = [record_of(curves, field, index) for index in np.sort(curves.shown[:_MOST_TRAJECTORIES])]
        if len(field.shape) == 1:
            pictures = [_space_time(curves, field, records)]
        else:  # One trajectory of each split.
            records = list({each.split[-1]: each for each in reversed(records)}.values())[::-1]
            pictures = [_snapshots(field, each.snapshots()) for each in records]
        left_out = omitted(len(records), len(curves.dataset.trajectories), "trajectories") + more
        for number, (canvas, caption) in enumerate(pictures, 1):
            name = file_stem(f"array{position}", field.name) + f"-{number}" * (number > 1)
            yield canvas.finish("fit" if is_fit else name, caption + left_out)
            is_fit = False


def record_of(curves: Curves, field: Field, index: int) -> Record:
    samples = curves.rows
    if field.data is None:
        samples = curves.smooth if field.is_state else curves.observable_samples
    rows, timeline = samples.owner == index, samples.timeline
    layers = {samples.label: field.model(samples.simulation, rows)}
    if field.data is not None:
        residual = np.where(timeline.skipped[rows, None], np.nan, field.data[rows] - layers[samples.label])
        layers = {_DATA: field.data[rows], **layers, _RESIDUAL: residual}
    trajectories, split = curves.dataset.trajectories, timeline.split[rows].astype(np.int64)
    held_out = f" ({SPLITS[split[0]]})" if split[0] else ""
    title = f"trajectory {trajectories[index].id}{held_out}" if len(trajectories) > 1 else ""
    record = Record(title, samples.t[rows], split, layers)
    # Where most rows are those of other columns, the array's own would be thin stripes.
    return record.at(record.seen) if _DATA in layers and 2 * len(record.seen) < len(record.t) else record


def scales_of(records: list[Record]) -> dict[str, Scale]:
    """One for data and model, which a diverging model cannot stretch far, and one for the residuals."""
    names = list(records[0].layers)
    lowest, highest = known_range(*(each.model for each in records))
    if _DATA not in names:
        return dict.fromkeys(names, Scale.between(lowest, highest))
    least, greatest = known_range(*(each.layers[_DATA] for each in records))
    room = 0.25 * (greatest - least)
    low, high = np.clip(lowest, least - room, least), np.clip(highest, greatest, greatest + room)
    extend = ("neither", "min", "max", "both")[int(lowest < low) + 2 * int(highest > high)]
    residual = Scale.about_zero(*known_range(*(each.layers[_RESIDUAL] for each in records)))
    return dict.fromkeys(names, Scale.between(low, high, extend)) | {_RESIDUAL: residual}


def _own_sizes(records: list[Record]) -> Floats | None:
    """Each element's, if they differ as species do: one colour scale would then show only the largest."""
    values = np.concatenate([each.layers.get(_DATA, each.model) for each in records])
    sizes: Floats = np.fmax.reduce(np.abs(values))
    steps = np.abs(np.diff(np.log(sizes[sizes > 0])))
    unlike = len(steps) and np.median(steps) > np.log(_UNLIKE)
    return np.where(sizes > 0, sizes, np.nanmax(sizes)) if unlike else None


def _space_time(curves: Curves, field: Field, records: list[Record]) -> tuple[Canvas, str]:
    if (sizes := _own_sizes(records)) is not None:
        records = [replace(each, layers={n: x / sizes for n, x in each.layers.items()}) for each in records]
    scales, crowded = scales_of(records), False
    across = len(scales) if len(scales) > 1 else len(records)
    panel = (4.0, 3.4 if len(records) == 1 else 2.8) if across > 1 else (7.5, 3.6)
    canvas = Canvas(len(records) * len(scales), across, panel, bars=True)
    for record in records:
        for name, values in record.layers.items():
            title = ", ".join(filter(None, [name + " (relative)" * (sizes is not None), record.title]))
            axes = artists.time_panel(canvas, curves, f"element of {field.name}", title)
            crowded |= paint_over_time(canvas, axes, record.t, values, scales[name])
            axes.set_ylim(field.first - 0.5, field.first + field.shape[0] - 0.5)
            _mark_splits(canvas, axes, record)
            scales[name].add_bar(canvas, axes)
    canvas.drop_repeated_labels()
    relative = " Each element is in units of its own largest size." * (sizes is not None)
    return canvas, f"{_subject(field)} over time.{relative}{_explanation(scales, crowded)}"


def _mark_splits(canvas: Canvas, axes: Axes, record: Record) -> None:
    for row in np.flatnonzero(np.diff(record.split)):
        split = record.split[row + 1]
        axes.axvline(record.t[row : row + 2].mean(), color=COLOURS[split], linestyle="--")
        canvas.legend[f"{SPLITS[split]} begins"] = Line2D([], [], color=COLOURS[split], linestyle="--")


def _snapshots(field: Field, record: Record) -> tuple[Canvas, str]:
    middle = [size // 2 for size in field.shape[:-2]]
    plane: Any = (slice(None), *middle)
    planes = {name: x.reshape(-1, *field.shape)[plane] for name, x in record.layers.items()}
    scales, crowded = scales_of([replace(record, layers=planes)]), False
    height = 1.8 * float(np.clip(field.shape[-2] / field.shape[-1], 0.5, 1.5))
    canvas = Canvas(len(planes) * len(record.t), len(record.t), (2.0, height + 0.5), with_axes=False)
    for name, frames in planes.items():
        for t, frame in zip(record.t, frames, strict=True):
            axes = canvas.panel(title=f"{name.split(' in ')[0]}, t = {t:.4g}")
            crowded |= paint_matrix(canvas, axes, frame, scales[name])
        scales[name].add_bar(canvas, axes)
    heading = label(", ".join(filter(None, [field.name, record.title])), 45)
    canvas.figure.text(0.1 / canvas.width, 1 - 0.2 / canvas.height, heading, weight="bold")
    where = f", in the plane [{', '.join(map(str, middle))}, :, :]" if middle else ""
    caption = f"{_subject(field)}{where}{record.title and ', for ' + record.title}."
    caption += " Rows run down, and columns across."
    if len(held_out := record.t[record.split != record.split[0]]):
        caption += f" Those from t = {held_out[0]:.4g} on are held out."
    return canvas, caption + _explanation(scales, crowded)


def _subject(field: Field) -> str:
    return f"The {'model’s ' * (field.data is None)}array {field.name} ({shape_text(field.shape)})"


def _explanation(scales: dict[str, Scale], crowded: bool) -> str:
    if _DATA not in scales:
        return " Cells that share a pixel are averaged." * crowded
    beyond = ", which the model goes beyond" * (scales[_DATA].extend != "neither")
    pooling = " Cells that share a pixel show their mean, and their largest residual."
    return f" Data and model share a colour scale{beyond}.{pooling * crowded}"


def profiles(curves: Curves) -> Iterator[Plot]:
    """An image shows where a fit fails, and these show by how much."""
    fields = [each for each in curves.fields if each.data is not None and len(each.shape) == 1]
    fields = [each for each in fields if _own_sizes([record_of(curves, each, curves.shown[0])]) is None]
    if not (shown := fields[:_MOST_TRAJECTORIES]):
        return
    records = [record_of(curves, field, curves.shown[0]).snapshots() for field in shown]
    canvas = Canvas(len(shown), 1, (9, 3.8 if len(shown) == 1 else 2.8))
    for field, record in zip(shown, records, strict=True):
        units = {curves.with_unit(name, field.name) for name in field.columns if name in curves.measured}
        axes = canvas.panel(
            f"element of {field.name}", units.pop() if len(units) == 1 else field.name, record.title
        )
        x, lines = field.first + np.arange(field.shape[0], dtype=np.float64), {}
        for t, data, model, colour in zip(
            record.t, record.layers[_DATA], record.model, COLOURS, strict=False
        ):
            kept, drawn = artists.envelope(data), artists.envelope(model)
            artists.dots(axes, x[kept], data[kept], colour, _SNAPSHOTS * len(x))
            (lines[f"t = {t:.4g}"],) = axes.plot(x[drawn], model[drawn], color=colour, linewidth=1.1)
        axes.legend(lines.values(), lines, loc="upper left", bbox_to_anchor=(0.995, 1), fontsize=8)
        axes.set_position(axes.get_position().shrunk(0.88, 1))
        artists.keep_data_in_view(axes, record.layers[_DATA])
    canvas.legend = {_DATA: artists.dot_handle(INK), curves.rows.label: Line2D([], [], color=INK)}
    yield canvas.finish("profiles", "The arrays at some times." + omitted(len(shown), len(fields), "arrays"))
