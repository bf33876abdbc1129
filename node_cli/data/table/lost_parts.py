"""Findings on a time that is read without some of its parts, such as an hour without its day."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from node_cli.data.dataset import Floats
from node_cli.data.reading import quoted
from node_cli.data.table.days import DAY, MOST_COLUMNS
from node_cli.data.table.names import fold
from node_cli.data.table.parts import (
    ORDER,
    Parts,
    glance_at,
    is_hhmm,
    likely_parts,
    own_parts,
    part_of,
    setting,
)
from node_cli.data.table.raw import Indices, listed
from node_cli.data.table.record import Record
from node_cli.data.table.times import PLAIN_NUMBERS, read_stamps
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError

# The values after which each part begins again.
_CYCLES = {
    "quarter": (4,),
    "month": (12,),
    "week": (52, 53),
    "day": (28, 29, 30, 31, 365, 366),
    "clock": (3600, DAY),
    "hhmm": (2400,),
    "hour": (12, 24),
    "minute": (60,),
    "second": (60,),
}
_OF_PERIODS = re.compile(r"period|season|(?:water|fiscal|academic)year")
_SAME_DAYS = ((1, 0), (1, 1), (7, 0))  # Times that say the same as the days: their unit, and the first day.
Doubt = tuple[str, str]  # A message and its fix.


def lost_parts(record: Record, key: str) -> Iterator[Diagnostic]:
    if record.times is None or record.roles.time is None or record.raw.cell_lines:
        return
    clock = _Clock(record, key)
    if doubt := clock.unlisted() or clock.packed() or clock.wrapping() or clock.told_apart():
        yield Diagnostic(Code.AMBIGUOUS_TIME, *doubt, "warning", file=record.raw.file)


class _Clock:
    def __init__(self, record: Record, key: str) -> None:
        assert record.times is not None and record.roles.time is not None
        self.record, self.raw, self.numbers, self.key = record, record.raw, record.numbers, key
        self.column, self.groups = record.roles.time, [*record.groups.values()]
        self.t = np.where(np.isinf(record.t), np.nan, record.t)  # Without rows at rest.
        self.of_day = record.times.values % DAY if record.times.nanoseconds is not None else self.t * np.nan
        self.is_plain = record.times.kind == PLAIN_NUMBERS
        self.own: Parts = record.roles.time_parts or own_parts(self.numbers, self.column)
        self.unnamed = None  # What plain numbers under a header such as `Time` would be, as times of day.
        if self.is_plain and not (self.own or self.raw.time_units(self.column)):
            is_hour = not ((self.t < 0) | (self.t > 24)).any()
            self.unnamed = "hour" if is_hour else "hhmm" if is_hhmm(self.t).all() else None
            self.own = {self.unnamed: self.column} if self.unnamed else {}
        states = [record.roles.columns[name] for name in record.measured if record.request.wanted.everything]
        self.others = sorted({*record.unused, *states})[:MOST_COLUMNS]
        self.otherwise = f"If it tells runs apart, set {key}.trajectory; if it does not matter, rename it."

    def leaves_out(self, columns: list[int]) -> str:
        return f"The times leave out {listed([quoted(self.raw.shown(column)) for column in columns])}."

    def unlisted(self) -> Doubt | None:
        """Shorter parts that vary, and longer ones that are no mere labels of the time."""
        if not self.own:
            return None
        parts = likely_parts(self.numbers, self.others, self.own)
        order, has_days = [*parts], "clock" in self.own and not self.record.roles.time_parts
        if not parts or (self.unnamed and order[-1] != self.unnamed):
            return None
        longer, shorter = (
            order[: order.index(next(iter(self.own)))],
            order[order.index([*self.own][-1]) + 1 :],
        )
        lost = [parts[part] for part in longer if not (has_days or self.is_label(part, parts[part]))]
        lost += [parts[part] for part in shorter if self.varies(parts[part])]
        if not lost:
            return None
        days = {part: column for part, column in self.days().items() if has_days and part not in parts}
        fix = (
            f"If that is a part of them, set {setting(self.raw, {**days, **parts}, self.key, self.unnamed)}."
        )
        return self.leaves_out([*dict.fromkeys(lost)]), f"{fix} {self.otherwise}"

    def days(self) -> Parts:
        """The column that gives times of day their days with no key."""
        return {} if self.record.dates is None else own_parts(self.numbers, self.record.dates)

    def varies(self, column: int) -> bool:
        cells = np.array(self.raw.cells(column), object)
        return any(len(set(cells[rows]) - {""}) > 1 for rows in self.groups)

    def is_label(self, part: str, column: int) -> bool:
        """Whether it only names stretches of the time, which lies within one period, and so meets two."""
        if part != "date":
            values = glance_at(self.numbers, part, column)
        else:
            try:
                values = read_stamps(self.numbers, column, self.record.config, noted=False).values
            except DiagnosticError:
                return not self.varies(column)
        if part == "day" and any(np.allclose(size * self.t, values - first) for size, first in _SAME_DAYS):
            return True
        spans = (pd.Series(self.t[rows]).groupby(values[rows]).agg(["min", "max"]) for rows in self.groups)
        return all(len(x) < 2 or (len(x) == 2 and x["max"].iloc[0] <= x["min"].iloc[1]) for x in spans)

    def packed(self) -> Doubt | None:
        """Two parts in one number, whose steps are uneven if it is read as it stands."""
        if not self.is_plain:
            return None
        if len(self.own) > 1 and len(np.unique(self.t[np.isfinite(self.t)] // 100)) > 1:
            example = "202401"
        elif "hhmm" in self.own and _looks_like_hhmm(self.t, self.raw.cells(self.column)):
            example = "0830"
        else:
            return None
        title = quoted(self.raw.shown(self.column))
        message = f"Column {title} is read as plain numbers, but looks like times such as {example}."
        fix = f"If so, set {setting(self.raw, self.own, self.key, self.unnamed)}."
        return message, f"{fix} If not, give it a header with their unit, such as `t (s)`."

    def wrapping(self) -> Doubt | None:
        """Rows that seem out of order, since a part has come to its end and begun again."""
        for part in (part for part in self.own if part in _CYCLES):
            values = self.of_day if part == "clock" else glance_at(self.numbers, part, self.own[part])
            cycles = (7,) if part == "day" and "week" in self.own else _CYCLES[part]
            for rows in self.groups:
                if (row := _first_wrap(self.t[rows], values[rows], cycles, rows)) is not None:
                    title, line = quoted(self.raw.shown(self.own[part])), self.raw.lines[row]
                    message = f"{title} seems to begin again on line {line}, but the rows are sorted by it."
                    longer = f"add a longer part to {self.key}.time"
                    longer = "give those rows the year that has begun" if "year" in self.own else longer
                    fix = (
                        f"If the time goes on there, give dates, or {longer}. "
                        f"If not, sort the rows, or set {self.key}.trajectory."
                    )
                    return message, fix
        return None

    def told_apart(self) -> Doubt | None:
        """A column whose header speaks of time, and that parts rows at one time or changes where it falls."""
        owner = np.full(len(self.raw), -1)
        for number, rows in enumerate(self.groups):
            owner[rows] = number
        moments = pd.DataFrame({"owner": owner, "t": self.t})[owner >= 0]
        repeats = moments.duplicated().sum() if self.own else 0
        falls = [(a, b) for rows in self.groups for a, b in _falls_below_the_first(self.t, rows)]
        if not (repeats or falls):
            return None
        for column in self.record.unused[:MOST_COLUMNS]:
            part = part_of(self.numbers, column)
            if not (part or _OF_PERIODS.fullmatch(fold(self.raw.headers[column]))):
                continue
            cells = np.array(self.raw.cells(column), object)
            # A longer part, as a date beside minutes, may well name a replicate.
            is_shorter = part is None or any(ORDER.index(part) > ORDER.index(own) for own in self.own)
            splits = is_shorter and 2 * moments.assign(cell=cells[owner >= 0]).duplicated().sum() < repeats
            if splits or (falls and all(cells[a] != cells[b] for a, b in falls)):
                fix = f"If that is a part of them, give dates, or list the parts under {self.key}.time."
                return self.leaves_out([column]), f"{fix} {self.otherwise}"
        return None


def _looks_like_hhmm(values: Floats, cells: list[str]) -> bool:
    """By zeros in front, by steps that are even only so, or by missing 60 to 99 too often for chance."""
    values = np.unique(values[np.isfinite(values)])
    if len(np.unique(values // 100)) < 2 or not (values % 50).any():
        return False
    is_padded = any(re.fullmatch("0[0-9]{3}", cell) for cell in cells)
    is_even = len(values) > 3 and len(np.unique(np.diff(values // 100 * 60 + values % 100))) == 1
    later = values[values > 100]
    is_unlikely = np.count_nonzero(later % 50) >= 8 and len(np.unique(later // 100)) > 2
    return bool(is_padded or is_even or is_unlikely)


def _falls_below_the_first(t: Floats, rows: Indices) -> list[tuple[int, int]]:
    """The rows on either side, if the time otherwise rises."""
    falls = np.flatnonzero(np.diff(t[rows]) < 0)
    if 2 * len(falls) >= len(rows) - 1 or not (t[rows[falls + 1]] < t[rows[0]]).all():
        return []
    return [*zip(rows[falls].tolist(), rows[falls + 1].tolist(), strict=True)]


def _first_wrap(t: Floats, values: Floats, cycles: tuple[int, ...], rows: Indices) -> int | None:
    """A row where the time falls, though it would take an ordinary step if the part had come round."""
    steps, falls = np.diff(values), np.diff(t) < 0
    if not falls.any() or 2 * falls.sum() > len(falls) or t[1:][falls].min() == t[0] == 0:
        return None
    usual = max(1.0, float(steps[~falls].max(initial=0)))
    for cycle in (cycle for cycle in cycles if not (values > cycle).any()):
        if (wraps := falls & (cycle + steps > 0) & (cycle + steps <= usual)).any():
            return int(rows[1:][wraps][0])
    return None
