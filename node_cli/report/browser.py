"""The numbers from which the page draws any trajectory, where fit.png has no room for them all.

browser.js reads them. A panel is one column of one trajectory, and its rows lie end to end with the others'.
"""

import base64
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from node_cli.checks.render import printable
from node_cli.data.dataset import SPLITS, Floats
from node_cli.ode.problem import Ints
from node_cli.report import artists
from node_cli.report.canvas import COLOURS
from node_cli.report.curves import Curves, Samples
from node_cli.report.markup import Html, tag
from node_cli.report.noise import SIGMA_BARS, has_log_noise
from node_cli.report.series_plots import fit_panels, omitted

_MOST_POINTS, _FEWEST, _MOST = 120_000, 12, 2000  # In all, and for a panel; of data and model each.
_MOST_PANELS, _MOST_HIDDEN, _PROBES = 30_000, 6, 4
_MOST_SMOOTH = 300  # Trajectories, beyond which a denser solve would be much of the report's time.
_SKIPPED = 3  # In place of a split.
_SYMBOLS = {"^": "▲", "D": "◆", "s": "■", "v": "▼"}  # For matplotlib's markers.


@dataclass(frozen=True)
class Series:
    name: str
    model: Floats  # At the rows of the samples that are drawn.
    data: Floats | None = None  # At the data's rows.


def browser(curves: Curves) -> Html:
    """Empty if the plots show everything."""
    if not _is_needed(curves):
        return Html()
    samples, count = _samples(curves), len(curves.dataset.trajectories)
    every = list(_series(curves, samples))
    series = every[: max(1, _MOST_PANELS // count)]
    panels = sum(len(curves.owners(each.data)) for each in series)
    most = int(np.clip(_MOST_POINTS // max(1, panels), _FEWEST, _MOST))
    arrays: list[Floats] = []
    columns = [_column(curves, samples, each, most, arrays) for each in series]
    events = list(_events(curves, most, arrays))
    note = "A panel for each trajectory and column." + omitted(len(series), len(every), "columns")
    note += " An array has a few of its elements." * bool(curves.fields)
    note += " The model is joined straight between the data's times." * (samples is curves.rows)
    if max(np.diff(curves.timeline.offsets)) > most:
        note += f" A long record is thinned to about {most:,} points, keeping its extremes."
    if any(np.bincount(owners).max() > most for owners, _ in curves.events.values()):
        note += f" At most {most:,} firings of an event are marked in a panel."
    return tag(
        "div",
        tag("p", f"{note} data.csv and predictions.csv have every number.", kind="note"),
        tag("noscript", tag("p", "These panels need JavaScript.")),
        id="browser",
        **{"data-index": json.dumps(_index(curves, columns, events)), "data-numbers": _packed(arrays)},
    )


def _is_needed(curves: Curves) -> bool:
    if curves.model.dynamics is None or curves.model.own_loss:
        return False
    count = len(curves.dataset.trajectories)
    if count > 1 and (curves.fields or curves.columns_at_rest or not curves.columns):
        return True
    return len(fit_panels(curves)) < sum(len(curves.timed[name]) for name in curves.columns)


def _samples(curves: Curves) -> Samples:
    count, compiled = len(curves.dataset.trajectories), curves.view.backend.engine.capabilities.compiled
    if count == len(curves.shown):
        return curves.observable_samples
    affordable = compiled and count <= _MOST_SMOOTH and curves.model.observation.combine is None
    return curves.denser(np.arange(count)) if affordable else curves.rows


def _series(curves: Curves, samples: Samples) -> Iterator[Series]:
    """What is measured; or if nothing is, the model's states and observables."""
    names = list(dict.fromkeys([*curves.columns, *curves.columns_at_rest]))
    for field in curves.fields:
        names += _spaced([name for name in field.observables if name in curves.measured])
    yield from (Series(name, samples.observables[name], curves.measured[name]) for name in names)
    if not names:
        hidden = curves.unmeasured | {name: True for each in curves.fields for name in _spaced(each.states)}
        for name, is_state in list(hidden.items())[:_MOST_HIDDEN]:
            yield Series(name, (samples.states if is_state else samples.observables)[name])


def _spaced(names: list[str] | tuple[str, ...]) -> list[str]:
    return list(
        dict.fromkeys(names[(2 * i + 1) * len(names) // (2 * _PROBES)] for i in range(_PROBES) if names)
    )


def _column(curves: Curves, samples: Samples, series: Series, most: int, arrays: list[Floats]) -> Any:
    """Adds its numbers to `arrays`, and returns their lengths in that order."""
    timeline, count = curves.timeline, len(curves.dataset.trajectories)
    base = _base(series.model if series.data is None else series.data)
    rows = np.flatnonzero(np.isin(samples.owner, curves.owners(series.data)))
    rows = _thinned(rows, samples.owner, series.model, most)
    t = np.where(samples.timeline.at_rest, np.inf, samples.t) - timeline.origin[samples.owner]
    parts = {
        "lineCounts": np.bincount(samples.owner[rows], minlength=count),
        "lineT": t[rows],
        "line": series.model[rows] - base,
        "lineSplit": samples.timeline.split[rows],
    }
    if series.data is not None:
        rows = _thinned(np.flatnonzero(np.isfinite(series.data)), timeline.owner, series.data, most)
        parts |= {
            "counts": np.bincount(timeline.owner[rows], minlength=count),
            "t": (timeline.t - timeline.origin[timeline.owner])[rows],
            "data": series.data[rows] - base,
            "side": curves.sides[series.name][rows],
            "split": np.where(timeline.skipped, _SKIPPED, timeline.split)[rows],
        }
        if noise := curves.noise.get(series.name):
            parts |= {"low": noise.low[rows] - base, "high": noise.high[rows] - base}
    name = series.name if series.data is None else curves.with_unit(series.name)
    return {"name": printable(name), "base": base, "lengths": _stored(parts, arrays)}


def _events(curves: Curves, most: int, arrays: list[Floats]) -> Iterator[Any]:
    """Likewise, for the times at which each event fires."""
    origin = curves.timeline.origin
    for (name, (owners, t)), (marker, colour) in zip(
        curves.events.items(), artists.EVENT_STYLES, strict=False
    ):
        rows = _thinned(np.argsort(owners, kind="stable"), owners, t, most)
        parts = {"counts": np.bincount(owners[rows], minlength=len(origin)), "t": (t - origin[owners])[rows]}
        look = {"symbol": _SYMBOLS[marker], "colour": colour}
        yield {"name": printable(name), **look, "lengths": _stored(parts, arrays)}


def _stored(parts: Mapping[str, NDArray[Any]], arrays: list[Floats]) -> dict[str, int]:
    arrays += [each.astype(np.float64) for each in parts.values()]
    return {key: len(each) for key, each in parts.items()}


def _base(values: Floats) -> float:
    """What to subtract, so that float32 keeps small changes of a large value."""
    known = values[np.isfinite(values)]
    return float(known.min()) if len(known) and np.ptp(known) < 1e-3 * np.abs(known).max() else 0.0


def _thinned(rows: Ints, owner: Ints, values: Floats, most: int) -> Ints:
    if not len(rows) or np.bincount(owner[rows]).max() <= most:
        return rows
    pieces = np.split(rows, np.flatnonzero(np.diff(owner[rows])) + 1)
    return np.concatenate([each[artists.envelope(values[each], most // 2, most)] for each in pieces])


def _index(curves: Curves, columns: list[Any], events: list[Any]) -> dict[str, Any]:
    timeline = curves.timeline
    return {
        "ids": [printable(each.id) for each in curves.dataset.trajectories],
        "origins": timeline.origin.tolist(),
        "splits": timeline.split[timeline.offsets[1:] - 1].tolist(),
        "order": np.argsort(-misfits(curves), kind="stable").tolist() if curves.measured else None,
        "columns": columns,
        "events": events,
        "splitNames": SPLITS,
        "colours": COLOURS[: len(SPLITS)],
        "time": printable(curves.time_name),
        "logTime": curves.log_time,
        "bars": curves.bars if curves.noise else None,
        "barsOnData": curves.bars == SIGMA_BARS,
    }


def misfits(curves: Curves) -> Floats:
    """Each trajectory's mean square residual, as the loss takes it; inf if the model gives none."""
    timeline, sums, counts = curves.timeline, np.zeros(len(curves.timeline)), np.zeros(len(curves.timeline))
    for name, data in curves.measured.items():
        scored, model = curves.scored(name), curves.rows.observables[name]
        failed = ~(model > 0) & (data > 0) if has_log_noise(curves.view, name) else np.isnan(model)
        squares = np.nan_to_num(curves.residuals(name) / _scale(curves, name)) ** 2
        sums += np.where(scored & failed, np.inf, squares)
        counts += scored
    return np.asarray(np.bincount(timeline.owner, sums) / np.bincount(timeline.owner, counts).clip(min=1))


def _scale(curves: Curves, name: str) -> float:
    """What makes columns comparable. Residuals over their noise already are, and so are logarithms."""
    if name in curves.noise or (curves.log_loss and curves.view.config.loss.scale in (None, "none")):
        return 1.0
    data = curves.measured[name]
    return float(np.nanstd(np.log(data[data > 0]) if curves.log_loss else data)) or 1.0


def _packed(arrays: list[Floats]) -> str:
    """float32, with all the first bytes together, then the second and so on, which compress better."""
    planes = np.concatenate(arrays).astype("<f4").view(np.uint8).reshape(-1, 4).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()
