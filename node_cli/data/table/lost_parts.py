"""Findings on a time that is read without some of its parts, such as an hour without its day."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from node_cli.data.dataset import Floats
from node_cli.data.reading import quoted
from node_cli.data.table.raw import Indices, RawTable, listed
from node_cli.data.table.record import Record
from node_cli.data.table.split_times import likely_parts, setting
from node_cli.data.table.time_parts import Parts, is_hhmm, part_of
from node_cli.data.table.times import PLAIN_NUMBERS
from node_cli.diagnostic import Code, Diagnostic


def lost_parts(record: Record, key: str) -> Iterator[Diagnostic]:
    raw, times, clock = record.raw, record.times, record.roles.time
    if times is None or clock is None or raw.cell_lines:
        return
    part, groups = part_of(record.numbers, clock), [*record.groups.values()]
    is_bare = times.kind == PLAIN_NUMBERS and not raw.time_units(clock)
    unnamed = _unnamed_part(times.values) if part is None and is_bare else None
    own = record.roles.time_parts or {str(part or unnamed): clock}
    if part == "clock" and not record.roles.time_parts:  # Its days are read with no key.
        return
    taken = [record.roles.columns[name] for name in record.measured if record.request.wanted.everything]
    parts = likely_parts(record.numbers, sorted({*record.unused, *taken}), own)
    lost = _lost(raw, parts, own, times.values, groups)
    if lost and (unnamed is None or [*parts][-1] == unnamed):
        message = f"The times leave out {listed([quoted(raw.title(column)) for column in lost])}."
        fix = (
            f"If that is a part of them, set {setting(raw, parts, key, unnamed)}. "
            f"If it tells runs apart, set {key}.trajectory; if it does not matter, rename it."
        )
        yield Diagnostic(Code.AMBIGUOUS_TIME, message, fix, "warning", file=raw.file)
    elif "hhmm" in (part, unnamed) and times.kind == PLAIN_NUMBERS and _skips_to_hundreds(times.values):
        message = f"Column {quoted(raw.shown(clock))} is read as plain numbers, but looks like times as 0830."
        fix = f"If so, set {setting(raw, own, key, unnamed)}. If not, name their unit, as in `Time (s)`."
        yield Diagnostic(Code.AMBIGUOUS_TIME, message, fix, "warning", file=raw.file)


def _unnamed_part(values: Floats) -> str | None:
    """What plain numbers under a header such as `Time` would be, as times of day."""
    if not ((values < 0) | (values > 24)).any():
        return "hour"
    return "hhmm" if is_hhmm(values).all() else None


def _skips_to_hundreds(values: Floats) -> bool:
    """Whether so many miss 60 to 99 that it is no chance. Round numbers such as 50 and 100 show nothing."""
    later = np.unique(values[values > 100])
    return bool(np.count_nonzero(later % 50) >= 8 and len(np.unique(later // 100)) > 2)


def _lost(raw: RawTable, parts: Parts, own: Parts, t: Floats, groups: Sequence[Indices]) -> list[int]:
    """The shorter parts that vary, and the longer ones that are no mere labels of the time."""
    lost, is_longer = [], True
    for part, column in parts.items():
        is_longer &= part not in own
        cells = np.array(raw.cells(column), object)
        filled = (rows[cells[rows] != ""] for rows in groups if part not in own)
        varied = [rows for rows in filled if len(set(cells[rows])) > 1]
        if any(not (is_longer and _are_stretches(cells[rows], t[rows])) for rows in varied):
            lost.append(column)
    return lost


def _are_stretches(labels: NDArray[np.object_], t: Floats) -> bool:
    """Whether each label has a stretch of time to itself, but for its ends."""
    spans = pd.Series(t).groupby(labels).agg(["min", "max"]).sort_values(["min", "max"])
    return bool((spans["min"].to_numpy()[1:] >= spans["max"].to_numpy()[:-1]).all())
