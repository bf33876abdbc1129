"""Plots of models with nothing to solve: outputs against inputs, and pictures."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import NDArray
from PIL import Image

from node_cli.data.dataset import SPLITS, TRAIN, Floats
from node_cli.data.image import CHANNELS
from node_cli.expressions.columns import evaluate
from node_cli.models.config import CoordinateMlpConfig
from node_cli.report import artists
from node_cli.report.canvas import COLOURS, INK, Canvas, Plot, png_of
from node_cli.report.curves import Curves
from node_cli.report.fields import drawable
from node_cli.report.series_plots import omitted

_MOST_ACROSS, _MOST_PIXELS_ACROSS = 3, 900


def regression(curves: Curves) -> Iterator[Plot]:
    spec, timeline = curves.view.config.model, curves.timeline
    assert isinstance(spec, CoordinateMlpConfig)
    columns = {name: timeline.column(name) for name in curves.model.layout.cells} | {"t": timeline.t}
    inputs = {str(x): drawable(evaluate(x, "model.inputs", columns)) for x in spec.inputs[:_MOST_ACROSS]}
    names, alone = list(curves.measured)[:4], len(spec.inputs) == 1
    canvas = (
        Canvas(len(names), 2, (4.6, 3.4))
        if alone
        else Canvas(len(names) * len(inputs), len(inputs), (3.4, 2.8))
    )
    for name in names:
        for text, x in inputs.items():
            axes, model = (
                canvas.panel(curves.with_unit(text), curves.with_unit(name)),
                curves.rows.observables[name],
            )
            _data(canvas, axes, x, curves.measured[name], timeline.split)
            if alone:
                order = np.argsort(x)
                order = order[artists.envelope(model[order])]
                axes.plot(x[order], model[order], color=COLOURS[0], linewidth=1.2)
            else:
                artists.dots(axes, x, model, COLOURS[0], zorder=2)
            canvas.legend["model"] = (
                Line2D([], [], color=COLOURS[0]) if alone else artists.dot_handle(COLOURS[0])
            )
    caption = "The outputs against the inputs." + omitted(len(inputs), len(spec.inputs), "inputs")
    yield canvas.finish("fit", caption + omitted(len(names), len(curves.measured), "outputs"))


def _data(canvas: Canvas, axes: Axes, x: Floats, y: Floats, split: NDArray[np.int8]) -> None:
    for index in np.unique(split):
        colour = INK if index == TRAIN else COLOURS[index]
        artists.dots(axes, x[split == index], y[split == index], colour, len(x))
        canvas.legend[f"data, {SPLITS[index]}" if split.any() else "data"] = artists.dot_handle(colour)


def picture(curves: Curves) -> Iterator[Plot]:
    shape = curves.dataset.image_shape
    assert shape is not None
    data, model = _colours(curves.measured, shape), _colours(curves.rows.observables, shape)
    learned = np.nan_to_num(model).clip(0, 1)
    yield Plot("image", "", png_of(Image.fromarray((learned * 255).round().astype(np.uint8))), 0)
    error = np.linalg.norm(data - model, axis=-1)
    stride = math.ceil(max(shape) / _MOST_PIXELS_ACROSS)
    height = float(np.clip(2.9 * shape[0] / shape[1], 0.8, 4.5))
    canvas = Canvas(3, 3, (3.1, height + 0.5), with_axes=False)
    for title, pixels in (("data", data), ("model", learned), ("length of the error", error)):
        axes = canvas.panel(title=title)
        drawn = axes.imshow(pixels[::stride, ::stride], cmap="magma", vmin=0)
    canvas.colour_bar(axes, drawn)
    caption = "The picture and the one that was learned, which plots/image.png holds at its own resolution."
    yield canvas.finish("fit", caption)


def _colours(columns: dict[str, Floats], shape: tuple[int, int]) -> Floats:
    """A channel that the model does not give is black."""
    absent = np.zeros(shape[0] * shape[1])
    return np.stack([columns.get(name, absent) for name in CHANNELS], -1).reshape(*shape, 3)


def pixel_residuals(curves: Curves) -> Iterator[Plot]:
    errors = np.column_stack([data - curves.rows.observables[name] for name, data in curves.measured.items()])
    if not (known := np.isfinite(errors)).any():
        return
    limit = np.quantile(np.abs(errors[known]), 0.998) or 1.0
    canvas, edges = Canvas(1, 1, (6, 3.2)), np.linspace(-limit, limit, 82)
    axes = canvas.panel("residual of a colour channel", "density")
    for index, name in enumerate(SPLITS):
        if len(in_split := errors[known & (curves.timeline.split == index)[:, None]]):
            density = np.histogram(in_split, edges)[0] / (len(in_split) * (edges[1] - edges[0]))
            canvas.legend[name] = axes.stairs(density, edges, color=COLOURS[index], linewidth=1.4)
    yield canvas.finish("residuals", "Data minus model, where a channel runs from 0 to 1.")
