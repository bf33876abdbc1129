"""Which part of a time a column holds, such as the month, and which columns make a time together."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

import numpy as np

from node_cli.data.config import Column
from node_cli.data.dataset import Floats
from node_cli.data.reading import quoted
from node_cli.data.table.cells import STAMP, plain_stamps
from node_cli.data.table.dates import MONTHS
from node_cli.data.table.days import DAY, MOST_COLUMNS, OF_DAYS, holds_visits
from node_cli.data.table.durations import SECONDS, is_duration, is_numbered, seconds_of
from node_cli.data.table.names import fold, without_unit
from node_cli.data.table.numbers import Mask, NumberReader
from node_cli.data.table.raw import RawTable
from node_cli.data.table.times import holds_stamps
from node_cli.diagnostic import bad_config

Parts = Mapping[str, int]  # Each part's column, the longest part first.
_TITLES = {
    "year": r"years?|yrs?|yy|yyyy|jahr",
    "quarter": r"quarters?|qtr|quartal",
    "month": r"months?|mo|mon|monat|mm|yyyymm|yearmonth",
    "week": r"(?:iso|epi|mmwr|year)?weeks?|wk|woche|kw|yyyyww",
    "date": r"date|datum|fecha",
    "day": rf"{OF_DAYS.pattern}|dy|dd|da",
    "clock": r"(?!)",  # It is known by its cells alone.
    "hhmm": r"hhmm|hhmn|hrmn|hourminute",
    "hour": r"hours?(?:ofday)?|hrs?|hh|h|stunde",
    "minute": r"minutes?|mins?|mn|mi",
    "second": r"seconds?|secs?|ss",
    "millisecond": r"milliseconds?|millis|msecs?|ms",
    "microsecond": r"microseconds?|micros|usecs?",
    "nanosecond": r"nanoseconds?|nanosec|nsecs?",
}
ORDER = tuple(_TITLES)
_OF_A_DAY = {"clock": DAY, "hhmm": 2400, "hour": 24}
OF_A_SECOND = {"millisecond": 10**3, "microsecond": 10**6, "nanosecond": 10**9}
# For each part, those that may come next, the likeliest first, and the largest value that each can then have.
FINER: dict[str, dict[str, int]] = {
    "year": {"month": 12, "day": 366, "week": 53, "quarter": 4},
    "month": {"day": 31},
    "week": {"day": 7},
    "date": _OF_A_DAY,
    "day": _OF_A_DAY,
    "clock": OF_A_SECOND,
    "hour": {"minute": 60},
    "hhmm": {"second": 60},
    "minute": {"second": 60},
    "second": OF_A_SECOND,
}
_NAMES = {"month": MONTHS, "quarter": ("q1", "q2", "q3", "q4")}
_WEEK_DATE = re.compile(
    r"(?P<year>[0-9]{4})(?:[-/ ]?(?P<mark>W)|[-/])(?P<week>[0-9]{1,2})(?(mark)(?:-?(?P<day>[1-7]))?)",
    re.IGNORECASE,
)
_OF_WEEKS = re.compile(r"week|woche|semaine|wk|^kw$")
_SYMBOLS = {"d": "day", "s": "second"}


def part_of(numbers: NumberReader, column: int, name: str = "") -> str | None:
    """What the column counts, by its cells, the name that it was given, or its header."""
    if holds_stamps(numbers, column):
        cells = plain_stamps(numbers.raw.texts[column][:20000]).split("\n")
        stamps = [*filter(None, map(STAMP.fullmatch, filter(None, cells)))]
        if not any(each["date"] for each in stamps):
            return "clock"
        return None if any(int(each["hour"] or 0) or int(each["minute"] or 0) for each in stamps) else "date"
    part = _by_title(numbers.raw, column, name) or ("day" if holds_visits(numbers.raw, column) else None)
    if part in ("date", "hour"):
        values = numbers.glance(column)
        if part == "date" and _is_within(values, 31):
            return "day"
        if part == "hour" and is_hhmm(values).all() and (values >= 100).mean() > 0.5:
            return "hhmm"
    return part


def _by_title(raw: RawTable, column: int, name: str) -> str | None:
    header, aliases = raw.headers[column], (alias for alias, other in raw.aliases if other == column)
    unit = "" if is_duration(header) else next(iter(raw.time_units(column)), "")
    for word in map(fold, (name, *aliases, without_unit(header), _SYMBOLS.get(unit, unit))):
        if word == "mm" and column and _by_title(raw, column - 1, "") == "hour":
            return "minute"
        if parts := [part for part, title in _TITLES.items() if re.fullmatch(title, word)]:
            return parts[0]
    return None


def own_parts(numbers: NumberReader, column: int, name: str = "") -> Parts:
    """A column has one part or none, or several as in 202401."""
    if weeks := week_date_parts(numbers.raw, column, name):
        return weeks
    part = part_of(numbers, column, name)
    if part in ("month", "week") and _is_packed(numbers.glance(column)):
        return {"year": column, part: column}
    return {part: column} if part else {}


def week_date_parts(raw: RawTable, column: int, name: str = "") -> Parts:
    """Of cells such as 2024-W05-3. With no W, only the header tells a week from a month."""
    cells = raw.first_cells(column)
    dates = [*filter(None, map(_WEEK_DATE.fullmatch, cells))]
    if 2 * len(dates) <= len(cells):
        return {}
    if not (dates[0]["mark"] or any(_OF_WEEKS.search(fold(each)) for each in (name, raw.headers[column]))):
        return {}
    return {part: column for part in ("year", "week", "day") if dates[0][part]}


def _is_packed(values: Floats) -> bool:
    return _is_within(values - 150_001, 100_000)


def listed_parts(numbers: NumberReader, columns: Mapping[Column, int], key: str) -> Parts:
    """Of the columns that `time` lists. Empty if one column can be read as it stands."""
    found = {column: own_parts(numbers, column, str(name)) for name, column in columns.items()}
    parts = sorted((p for each in found.values() for p in each.items()), key=lambda p: ORDER.index(p[0]))
    if len(found) < 2 and len(parts) < 2 and "hhmm" not in dict(parts):
        return {}
    for column in (column for column, each in found.items() if not each):
        title = numbers.raw.title(column)
        if holds_stamps(numbers, column):
            raise bad_config(f"{key}.time", f"{quoted(title)} has both dates and times.", "Give it alone.")
        message = f"Nothing shows which part of the time {quoted(title)} is."
        names = ", ".join(part for part in _TITLES if part != "clock")
        fix = f"Name it with {key}.columns.PART={title}, and list that name. PART is one of {names}."
        raise bad_config(f"{key}.time", message, fix)
    for (longer, _), (shorter, _) in pairwise(parts):
        if shorter not in FINER.get(longer, ()):
            message = f"The parts {longer} and {shorter} do not make a time."
            fix = "List each part once and leave none out between them, as in [Year, Month, Day, Hour]."
            raise bad_config(f"{key}.time", message, fix)
    if parts[0][0] == "month":
        raise bad_config(f"{key}.time", "A month's length depends on its year.", "List the year too.")
    return dict(parts)


def values_of(numbers: NumberReader, part: str, column: int) -> Floats:
    """NaN where a cell is no number, and no name such as `March`, `Q3` or `Day 3`."""
    return _counts(numbers.parse(column, placeholders=False).values, numbers.raw, part, column)


def glance_at(numbers: NumberReader, part: str, column: int) -> Floats:
    return _counts(numbers.glance(column), numbers.raw, part, column)


def _counts(values: Floats, raw: RawTable, part: str, column: int) -> Floats:
    if part in ("year", "month", "week") and _is_packed(values):
        return values // 100 if part == "year" else values % 100
    if not np.isnan(values).any():
        return values
    cells = raw.cells(column)
    named = {cell: _named_count(part, cell) for cell in set(cells)}
    return np.where(np.isnan(values), [named[cell] for cell in cells], values)


def _named_count(part: str, cell: str) -> float:
    if date := _WEEK_DATE.fullmatch(cell):
        return float(date.groupdict().get(part) or np.nan)
    if part in SECONDS and is_numbered(cell) and (seconds := seconds_of(cell)) is not None:
        return float(seconds / SECONDS[part])
    words, word = _NAMES.get(part, ()), cell.lower()[:3]
    return words.index(word) + 1 if word in words else np.nan


def is_hhmm(values: Floats) -> Mask:
    """An empty cell passes."""
    return ~((values < 0) | (values > 2400) | (values % 100 >= 60) | (values % 1 > 0))


def likely_parts(numbers: NumberReader, columns: Iterable[int], known: Parts | None = None) -> Parts:
    """The longest chain of parts among these columns that has all the `known` ones."""
    found: dict[str, int] = {}
    for column in [*columns][:MOST_COLUMNS]:
        found = {**own_parts(numbers, column), **found}
    found |= known or {}
    chains = (chain for part in found if part != "month" for chain in _chains(numbers, [part], found))
    whole = (chain for chain in chains if set(chain) >= set(known or ()))
    return {part: found[part] for part in max(whole, key=len, default=[])}


def _chains(numbers: NumberReader, chain: list[str], found: Parts) -> Iterator[list[str]]:
    yield chain
    if not _is_count(numbers, chain[-1], found[chain[-1]]):
        return
    for part, most in FINER.get(chain[-1], {}).items():
        if part in found and (part == "clock" or _is_within(glance_at(numbers, part, found[part]), most)):
            yield from _chains(numbers, [*chain, part], found)


def _is_count(numbers: NumberReader, part: str, column: int) -> bool:
    return part in ("date", "clock") or not (glance_at(numbers, part, column) % 1 > 0).any()


def _is_within(values: Floats, most: int) -> bool:
    return bool(not np.isnan(values).all() and np.nanmin(values) >= 0 and np.nanmax(values) <= most)


def setting(raw: RawTable, parts: Parts, key: str, unnamed: str | None = None) -> str:
    """The override that reads them as one time. `unnamed` is a part that its header does not show."""
    names = {part: raw.shown(c) if raw.shown(c).isidentifier() else c for part, c in parts.items()}
    listing = ",".join(dict.fromkeys(str(part if part == unnamed else name) for part, name in names.items()))
    renaming = f" and {key}.columns.{unnamed}={names[unnamed]}" if unnamed else ""
    return f"'{key}.time=[{listing}]'{renaming}"
