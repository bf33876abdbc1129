"""A grid of panels with fixed margins. A layout engine would draw everything twice."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from node_cli.report.labels import font_families, label
from node_cli.report.ticks import SOFT, TICK_FONT, set_ticks, shifted

INK, GREY = "#22262b", "#8a929c"
# Okabe and Ito's colours, which colour-blind readers can tell apart. The first three are the splits'.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
TRAJECTORY_COLOURS = (*COLOURS, "#7b3294", "#8c510a")
DPI = 130
_LEFT, _RIGHT, _TOP, _BOTTOM, _LEGEND, _BAR = 0.8, 0.2, 0.3, 0.52, 0.25, 0.6  # In inches.
_DIGIT, _LEGEND_ROW = 0.075, 0.2
_STYLE = {
    "font.size": 9.5,
    "text.parse_math": False,
    "text.color": INK,
    "axes.edgecolor": SOFT,
    "axes.labelcolor": INK,
    "axes.linewidth": 0.7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,
    "axes.xmargin": 0.03,
    "axes.formatter.limits": (-3, 6),
    "xtick.labelsize": TICK_FONT,
    "ytick.labelsize": TICK_FONT,
    "xtick.color": SOFT,
    "ytick.color": SOFT,
    "lines.linewidth": 1.5,
    "lines.markeredgewidth": 0,
    "legend.handlelength": 1.5,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "agg.path.chunksize": 5000,
}


@dataclass(frozen=True)
class Plot:
    name: str  # The file's name, without .png.
    caption: str
    png: bytes
    inches: float  # Its width; 0 for one that the page does not show.


@contextmanager
def house_style() -> Iterator[None]:
    """Our style, isolated from a caller's rcParams. It skips `backend`: reading that imports pyplot."""
    now, usual = matplotlib.rcParams, matplotlib.rcParamsDefault
    changed = {key: usual[key] for key in usual if key != "backend" and now[key] != usual[key]}
    settings: Any = changed | _STYLE | {"font.family": list(font_families()), "interactive": False}
    with matplotlib.rc_context(settings), np.errstate(all="ignore"):
        yield


def file_stem(numbered: str, name: str) -> str:
    """The number in the first part keeps apart names that a file system would confuse."""
    return "-".join([numbered, *re.findall("[A-Za-z0-9_]+", name[:40])])


def png_of(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=2, dpi=(DPI, DPI))
    return file.getvalue()


def rendered(figure: Figure) -> bytes:
    surface = FigureCanvasAgg(figure)
    surface.draw()  # type: ignore[no-untyped-call]
    pixels = np.asarray(surface.buffer_rgba())  # type: ignore[no-untyped-call]
    return png_of(Image.fromarray(pixels).convert("RGB"))


class Canvas:
    def __init__(
        self, panels: int, columns: int, size: tuple[float, float], bars: bool = False, with_axes: bool = True
    ) -> None:
        """`size` is that of one panel with its margins; `bars` leaves room for a colour bar beside each.

        Panels without axes hold images, and have room for one bar after the last.
        """
        self.columns, self.size, self.with_axes = min(columns, panels), size, with_axes
        self.margins = (_LEFT, _RIGHT + _BAR * bars, _BOTTOM) if with_axes else (0.1, 0.1, 0.2)
        self.width = self.columns * size[0] + (0 if with_axes else _BAR + 0.1)
        self.height = math.ceil(panels / columns) * size[1] + _LEGEND
        self.figure = Figure((self.width, self.height), DPI)
        self.panels: list[Axes] = []
        self.legend: dict[str, Artist] = {}  # Label -> handle.

    @classmethod
    def for_series(cls, panels: int) -> Canvas:
        """A page-wide grid for plots against time."""
        columns = 1 if panels <= 3 else 2 if panels == 4 else 3
        return cls(panels, columns, (9 / columns, {1: 3.8, 3: 2.1}.get(panels, 2.6)))

    def panel(self, x: str = "", y: str = "", title: str = "") -> Axes:
        (width, height), (row, column) = self.size, divmod(len(self.panels), self.columns)
        left, right, below = self.margins
        corner = column * width + left, self.height - _LEGEND - (row + 1) * height + below
        inner = width - left - right, height - _TOP - below
        axes = self.figure.add_axes(self._box(*corner, *inner))
        axes.axison = self.with_axes
        axes.set_xlabel(label(x, round(13 * width)))
        axes.set_ylabel(label(y, round(12 * height)))
        axes.set_title(label(title, round(11 * width)))
        self.panels.append(axes)
        return axes

    def drop_repeated_labels(self) -> None:
        for index, axes in reversed(list(enumerate(self.panels))):
            if index % self.columns and axes.get_ylabel() == self.panels[index - 1].get_ylabel():
                axes.set_ylabel("")
            if index + self.columns < len(self.panels):
                axes.set_xlabel("")

    def colour_bar(self, axes: Axes, colours: ScalarMappable, extend: str = "neither") -> None:
        """`extend` gives it a point at the ends, min, max or both, beyond which there are values."""
        box = axes.get_position(original=True)
        place = (box.x1 + 0.1 / self.width, box.y0, 0.12 / self.width, box.height)
        pointed: Any = {} if extend == "neither" else {"extend": extend}
        bar = self.figure.colorbar(colours, self.figure.add_axes(place), ticks=MaxNLocator(4), **pointed)
        bar.ax.spines["outline"].set_visible(False)
        bar.ax.yaxis.set_offset_position("left")

    def finish(self, name: str, caption: str) -> Plot:
        for axes in self.panels:
            if axes.axison:
                self._format_axes(axes)
        if self.legend:
            self._add_legend()
        return Plot(name, caption, rendered(self.figure), self.width)

    def _add_legend(self) -> None:
        """The figure grows if it takes several rows."""
        handles = dict(sorted(self.legend.items(), key=lambda pair: pair[0].startswith("event")))
        names = [f" {label(name, 32)}" for name in handles]  # Matplotlib drops a name that starts with _.
        widths = sorted((0.45 + _DIGIT * len(name) for name in names), reverse=True)
        rows = math.ceil(len(names) / max(1, int((np.cumsum(widths) <= self.width).sum())))
        if rows > 1:
            share = self.height / (self.height + _LEGEND_ROW * (rows - 1))
            self.figure.set_figheight(self.height / share)
            for axes in self.figure.axes:
                box = axes.get_position(original=True)
                axes.set_position((box.x0, box.y0 * share, box.width, box.height * share))
        style: Any = {"handletextpad": 0.3, "columnspacing": 1.4, "borderaxespad": 0.2, "loc": "upper center"}
        self.figure.legend(list(handles.values()), names, ncols=math.ceil(len(names) / rows), **style)

    def _box(
        self, left: float, bottom: float, width: float, height: float
    ) -> tuple[float, float, float, float]:
        return left / self.width, bottom / self.height, width / self.width, height / self.height

    def _format_axes(self, axes: Axes) -> None:
        """Use few ticks and fixed label positions: laying out ticks is most of a plot's cost."""
        if axes.get_aspect() != "auto":
            axes.apply_aspect()
        width, height = self.size
        set_ticks(axes, axes.xaxis, min(8, round(1.4 * width)))
        digits = set_ticks(axes, axes.yaxis, min(6, round(1.7 * height)))
        beside = min(0.16 + _DIGIT * digits, _LEFT - 0.16)
        axes.yaxis.set_label_coords(0, 0.5, shifted(axes, axes.transAxes, -beside, 0))
        axes.xaxis.set_label_coords(0.5, 0, shifted(axes, axes.transAxes, 0, -0.28))
