"""The time column: plain numbers, or timestamps, clock times and durations in `dataset.time_unit`."""

import datetime
import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from node_cli.data.config import TableConfig
from node_cli.data.dataset import Floats
from node_cli.data.reading import quoted
from node_cli.data.table.cells import INFINITY_WORDS, STAMP, is_stamp, plain, plain_stamps
from node_cli.data.table.dates import day_numbers
from node_cli.data.table.days import DAY, afternoons, changes, count_days, day_column, runs_one_way
from node_cli.data.table.durations import SECONDS, is_time_span, seconds_of, unsure_dash, unsure_minutes
from node_cli.data.table.numbers import Mask, NumberReader
from node_cli.data.table.raw import Indices, RawTable
from node_cli.diagnostic import DiagnosticError, bad_config

_DATE_HEADER = re.compile(r"(?<![a-z])(?:date|datum|fecha)", re.IGNORECASE)
_ELAPSED_HEADER = re.compile(
    r"elapsed|duration|dauer|laufzeit|(?<![a-z])(?:since|after)(?![a-z])", re.IGNORECASE
)
_CLOCK_HEADER = re.compile(r"clock|uhrzeit|of[ _]?day|stamp|utc|local", re.IGNORECASE)
_EPOCH = datetime.date(1970, 1, 1).toordinal() * DAY
_SERIAL_DAYS = (25569, 73051)  # A spreadsheet's day numbers for 1970 and 2100.


Instant = tuple[float, float]  # Whole seconds, and nanoseconds.
PLAIN_NUMBERS, DURATIONS, NUMBERED_DAYS = "plain numbers", "durations", "clock times on numbered days"


@dataclass(frozen=True)
class Times:
    values: Floats  # NaN where the cell is empty.
    nanoseconds: Floats | None = None  # Of timestamps, whose `values` are then whole seconds.
    wraps: bool = False  # Times of day with no date.
    kind: str = PLAIN_NUMBERS  # In words. Only times of one kind can be compared.
    unit: int = 1  # In seconds: what timestamps are counted in.
    may_be_durations: bool = False  # Read as times of day, though nothing shows that they are.

    def of(self, rows: Indices, notes: list[str], origin: Instant | None = None) -> Floats:
        """The times of one trajectory, whose rows are given in file order."""
        if self.nanoseconds is None:
            return self.values[rows]
        seconds = _past_midnight(self.values[rows], notes) if self.wraps else self.values[rows]
        if self.kind == DURATIONS:
            origin = float(min(seconds.min(), 0) // DAY * DAY), 0.0
        second, nanosecond = origin or _earliest(seconds, self.nanoseconds[rows])
        ticks = (seconds - second) * 1e9 + (self.nanoseconds[rows] - nanosecond)  # Whole, so 0.1 s is 0.1.
        return np.asarray(ticks / (1e9 * self.unit))

    @property
    def longest_clock(self) -> float:
        """In seconds, of durations that are written as 0:30:00; NaN for any other times."""
        is_such = self.kind == DURATIONS and self.nanoseconds is not None
        return float(np.fmax.reduce(self.values)) if is_such else np.nan

    def midnights(self, rows: Indices) -> int:
        """How many of them times of day are taken to pass."""
        return int(np.ptp(_past_midnight(self.values[rows], []) // DAY))

    def first(self, rows: Indices) -> Instant:
        return (
            (0.0, 0.0) if self.nanoseconds is None else _earliest(self.values[rows], self.nanoseconds[rows])
        )


def _earliest(seconds: Floats, nanoseconds: Floats) -> Instant:
    return float(seconds.min()), float(nanoseconds[seconds == seconds.min()].min())


def read_times(numbers: NumberReader, column: int, config: TableConfig) -> tuple[Times, int | None]:
    """The times, and the column of dates that went with them if they are times of day."""
    raw, notes = numbers.raw, numbers.notes
    if column in raw.durations | raw.instants:
        return _from_seconds(numbers, column, config), None
    if _holds(numbers, column, is_time_span, zeros=True):
        return _from_durations(numbers, column, config), None
    if not holds_stamps(numbers, column):
        parsed = numbers.parse(column, placeholders=False)
        at_rest = _infinite(raw, column, parsed.bad)
        numbers.refuse_bad(column, parsed, excused=at_rest)
        times = _from_numbers(parsed.values, numbers, column, config)
        if config.time_unit is not None and times.kind == PLAIN_NUMBERS:
            _refuse_other_unit(raw, column, config)
            notes.append(f"the times are plain numbers, so they are taken to be {unit_of(config)[0]} already")
        if not at_rest.any():
            return times, None
        if times.nanoseconds is not None:
            raise raw.bad_cell(int(at_rest.argmax()), column, "which is not a date", "Give times as numbers.")
        notes.append("rows whose time is inf measure the steady state")
        return Times(np.where(at_rest, np.inf, times.values)), None
    cells = _stamp_cells(numbers, column)
    dates = _date_column(numbers, column)
    if dates is not None:
        days = (re.sub(r"[T ]00:00:00$", "", day) for day in raw.cells(dates))  # As Excel has them.
        cells = [f"{day} {cell}".strip() if cell else "" for day, cell in zip(days, cells, strict=True)]
        notes.append(f"dates are taken from column {quoted(raw.title(dates))}")
    return _Stamps(numbers, column, config).read(cells), dates


def _stamp_cells(numbers: NumberReader, column: int) -> list[str]:
    cells = plain_stamps(numbers.raw.texts[column]).split("\n")
    if (halves := afternoons(numbers.raw, column)) is None:
        return cells
    numbers.notes.append(f"AM and PM are taken from column {quoted(numbers.raw.title(column + 1))}")
    pairs = zip(cells, halves.tolist(), strict=True)
    return [f"{cell} {'PM' if late else 'AM'}" if cell[-1:].isdigit() else cell for cell, late in pairs]


def read_stamps(numbers: NumberReader, column: int, config: TableConfig, noted: bool = True) -> Times:
    """One column's dates or times of day, as a part of a longer time."""
    quiet = numbers.quiet()
    if holds_stamps(numbers, column):
        times = _Stamps(quiet, column, config).read(_stamp_cells(numbers, column))
    elif (times := read_times(quiet, column, config)[0]).nanoseconds is None:
        raise numbers.raw.bad_cell(0, column, "which is not a date", "Write it as 2024-01-31.")
    numbers.notes += [note for note in quiet.notes if noted and note.startswith("dates are read")]
    return times


def with_days(
    times: Times, numbers: NumberReader, clock: int, groups: list[Indices], config: TableConfig
) -> tuple[Times, int | None]:
    """Times of day on the days that another column numbers, and that column."""
    raw = numbers.raw
    # A day's last hour may be written 24:00.
    ends_days = times.longest_clock == DAY and config.clock != "elapsed"
    is_of_day = ends_days or (times.wraps and times.kind != DURATIONS)
    if not is_of_day or (column := day_column(raw, clock)) is None:
        return times, None
    cells, days = raw.cells(column), count_days(raw, column)
    if days is None or not (config.join or any(np.ptp(days[rows]) for rows in groups)):
        return times, None
    values = days * DAY + times.values
    in_order = not ends_days and all(runs_one_way(values[rows]) for rows in groups)
    if not in_order and all(changes(cells, rows) == times.midnights(rows) for rows in groups):
        return times, None  # The count begins again, as at a month's end, and the clock alone shows the days.
    numbers.notes.append(f"days are taken from column {quoted(raw.title(column))}")
    return replace(times, values=values, wraps=False, kind=NUMBERED_DAYS, may_be_durations=False), column


def _refuse_other_unit(raw: RawTable, column: int, config: TableConfig) -> None:
    name, size = unit_of(config)
    if other := [unit for unit in raw.time_units(column) if seconds_of(f"1 {unit}") not in (None, size)]:
        message = (
            f"Column {quoted(raw.title(column))} has plain numbers in {quoted(other[0])}, "
            f"which are not converted to {name}."
        )
        fix = "Remove it, and give the model's rates in the column's unit; or convert the column."
        raise bad_config("dataset.time_unit", message, fix)


def _infinite(raw: RawTable, column: int, bad: Mask) -> Mask:
    if raw.numbers is not None:
        return np.asarray(raw.numbers[column] == np.inf)
    return np.isin(np.char.lower(raw.cells(column)), list(INFINITY_WORDS)) if bad.any() else bad


def holds_stamps(numbers: NumberReader, column: int) -> bool:
    return _holds(numbers, column, is_stamp)


def _holds(numbers: NumberReader, column: int, is_such: Callable[[str], bool], zeros: bool = False) -> bool:
    """Whether most of its first cells are. With `zeros`, a plain 0 counts neither way."""
    if numbers.raw.numbers is not None:
        return False
    cells = numbers.raw.texts[column][:20000].split("\n")
    sample = [cell for cell in cells if cell.lower() not in numbers.gaps and not (zeros and cell == "0")]
    return 2 * sum(map(is_such, sample)) > len(sample)


def unit_of(config: TableConfig) -> tuple[str, int]:
    """Its name in the plural, and its length in seconds."""
    name = (config.time_unit or "second").removesuffix("s")
    return f"{name}s", SECONDS[name]


def counted_in(config: TableConfig, from_first_row: bool = False) -> str:
    """For a note."""
    origin = " since each trajectory's first row" * from_first_row
    return unit_of(config)[0] + origin + " (dataset.time_unit sets another unit)" * (config.time_unit is None)


def _from_seconds(numbers: NumberReader, column: int, config: TableConfig) -> Times:
    """Of a column whose type is durations or dates."""
    values, unit = numbers.parse(column, placeholders=False).values, unit_of(config)[1]
    if column in numbers.raw.durations:
        numbers.notes.append(f"durations are counted in {counted_in(config)}")
        return Times(values / unit, kind=DURATIONS)
    numbers.notes.append(f"timestamps become {counted_in(config, from_first_row=True)}")
    return Times(values // 1 + _EPOCH, np.round(values % 1 * 1e6) * 1e3, kind="timestamps", unit=unit)


def _from_durations(numbers: NumberReader, column: int, config: TableConfig) -> Times:
    """They keep their origin, as plain numbers do."""
    raw, unit = numbers.raw, unit_of(config)[1]
    text = plain(raw.texts[column])
    grouped = {".": r"[1-9]\d{0,2},\d{3}", ",": r"[1-9]\d{0,2}\.\d{3}"}[numbers.decimal or "."]
    doubts = (
        (unsure_minutes(text), "whose m may be minutes or months", "Write min or months."),
        (unsure_dash(text), "whose dash may be a hyphen or a minus", "Write Day 3 or Day -3."),
        (re.search(rf"(?<![\d:]){grouped}(?!\d)", text), "which may be thousands", "Set dataset.decimal."),
    )
    for doubt, problem, fix in doubts:
        if doubt:
            raise raw.bad_cell(text.count("\n", 0, doubt.start()), column, problem, fix)
    cells, values = text.split("\n"), dict[str, float]()
    for cell in dict.fromkeys(cells):
        if (seconds := seconds_of(cell)) is None and cell.lower() not in numbers.gaps:
            fix = "Correct it; a full form is 2d 1h 30min 5.5s."
            raise raw.bad_cell(cells.index(cell), column, "which is not a duration with its unit", fix)
        values[cell] = np.nan if seconds is None else float(seconds / unit)
    numbers.notes.append(f"durations are counted in {counted_in(config)}")
    return Times(np.array([values[cell] for cell in cells]), kind=DURATIONS)


def _date_column(numbers: NumberReader, clock: int) -> int | None:
    def first(column: int) -> re.Match[str] | None:
        return next(filter(None, map(STAMP.fullmatch, filter(None, numbers.raw.cells(column)))), None)

    def has_date(column: int) -> bool:
        return bool((stamp := first(column)) and stamp["date"])

    if has_date(clock):
        return None
    headers = numbers.raw.headers
    named = [index for index, name in enumerate(headers) if _DATE_HEADER.match(name) or name.lower() == "day"]
    beside = [clock - 1] if clock and not headers[clock - 1] else []
    return next((index for index in named + beside if holds_stamps(numbers, index) and has_date(index)), None)


def _from_numbers(values: Floats, numbers: NumberReader, column: int, config: TableConfig) -> Times:
    known = values[~np.isnan(values)]
    dated = bool(_DATE_HEADER.search(numbers.raw.headers[column]))
    if dated and len(known) and ((known % 1 == 0) & (known > 10_000_000) & (known < 30_000_000)).all():
        cells = [re.sub(r"^(\d{4})(\d\d)(\d\d).*", r"\1-\2-\3", str(value)) for value in values.tolist()]
        return _Stamps(numbers, column, config).read(cells)
    if len(known) and _SERIAL_DAYS[0] <= known.min() and known.max() < _SERIAL_DAYS[1]:
        if dated:
            name, unit = unit_of(config)
            numbers.notes.append(f"spreadsheet day numbers become {name} since each trajectory's first row")
            seconds, milliseconds = np.divmod(np.round(values * DAY * 1000), 1000)
            return Times(seconds, milliseconds * 1e6, kind="spreadsheet day numbers", unit=unit)
        numbers.notes.append("times are used as written: if they are spreadsheet dates, their unit is days")
    return Times(values)


class _Stamps:
    def __init__(self, numbers: NumberReader, column: int, config: TableConfig) -> None:
        self.raw: RawTable = numbers.raw
        self.numbers, self.column, self.config = numbers, column, config
        self.forms: dict[tuple[bool, str], int] = {}  # Whether dated, and the kind of zone -> first row.
        self.short: dict[bool, int] = {}  # Times like 12:30, by whether they pass 23:59 -> first row.
        self.has_halves = False  # AM or PM.

    def read(self, cells: list[str]) -> Times:
        dates: dict[str, int] = {"": 0}
        codes, seconds, nanoseconds = array("q"), array("d"), array("d")
        for row, cell in enumerate(cells):
            date, second, nanosecond = self._parts(row, cell)
            codes.append(dates.setdefault(date, len(dates)))
            seconds.append(second)
            nanoseconds.append(nanosecond)
        self._refuse_mixed_forms()
        self._settle_short_times()
        values = self._days([*dates][1:], cells)[np.array(codes)] * DAY + np.array(seconds)
        unit = unit_of(self.config)[1]
        of_day = len(dates) == 1 and self.config.clock != "minutes" and not (values >= DAY).any()
        dated, zone = next(iter(self.forms), (False, ""))
        counts_from_first = self.config.clock == "of_day" or self.config.from_first_row
        is_bare = not (dated or zone or self.has_halves or counts_from_first)
        header = self.raw.shown(self.column)
        is_typed = not self.raw.elapsed.isdisjoint(cells) or self.config.clock == "elapsed"
        if is_bare and (is_typed or not of_day or _ELAPSED_HEADER.search(header)):
            self.numbers.notes.append(f"durations are counted in {counted_in(self.config)}")
            return Times(values, np.array(nanoseconds), of_day and not is_typed, DURATIONS, unit)
        self.numbers.notes.append(f"timestamps become {counted_in(self.config, from_first_row=True)}")
        kind = ("timestamps" if dated else "clock times") + {"": "", "offset": " with a zone"}.get(
            zone, f" in {zone}"
        )
        return Times(
            values, np.array(nanoseconds), of_day, kind, unit, is_bare and not _CLOCK_HEADER.search(header)
        )

    def _parts(self, row: int, cell: str) -> tuple[str, float, float]:
        stamp = STAMP.fullmatch(cell) if cell else None
        if stamp is None:
            if cell.lower() in self.numbers.gaps:
                return "", np.nan, 0.0
            fix = "Correct it; a full form is 2024-01-31 14:05:09."
            raise self.raw.bad_cell(row, self.column, "which is not a date or a time", fix)
        date, hour, minute, second, fraction, half, zone = stamp.groups("")
        zone_kind, offset = _zone(zone)
        self.forms.setdefault((bool(date), zone_kind), row)
        self.has_halves |= bool(half)
        if not hour:
            return date, 0.0, 0.0
        if not (second or date or half):
            if fraction or self.config.clock == "minutes":
                hour, minute, second = "0", hour, minute
            else:
                self.short.setdefault(int(hour) > 24, row)
        hours = int(hour) % 12 + 12 * (half in "pP") if half else int(hour)
        if date and hours > 24:
            raise self.raw.bad_cell(row, self.column, "whose hour is past the end of the day", "Correct it.")
        whole = hours * 3600 + int(minute) * 60 + int(second or 0) - offset
        return date, whole, int(fraction[:9].ljust(9, "0")) if fraction else 0

    def _refuse_mixed_forms(self) -> None:
        if len(self.forms) > 1:
            first, second, *_ = self.forms.values()
            problem = f"which differs from line {self.raw.lines[first]} in having a date or in its time zone"
            fix = "Give every row a date or none, and an offset such as +01:00 or none. "
            fix += "If a column has each date only once, list it with the clock: 'dataset.time=[Date,Time]'."
            raise self.raw.bad_cell(second, self.column, problem, fix)

    def _settle_short_times(self) -> None:
        if self.config.clock is None and True in self.short:
            problem = "which may be hours and minutes, or minutes and seconds"
            raise self.raw.bad_cell(
                self.short[True], self.column, problem, "Set dataset.clock to hours or minutes."
            )
        if self.config.clock is None and self.short:
            self.numbers.notes.append(
                "times like 12:30 are hours and minutes (else set dataset.clock=minutes)"
            )

    def _days(self, dates: list[str], cells: list[str]) -> Floats:
        """The day of each code."""

        def refuse(date: str, problem: str, fix: str) -> DiagnosticError:
            row = next((row for row, cell in enumerate(cells) if cell.startswith(date)), 0)
            return self.raw.bad_cell(row, self.column, problem, fix)

        days, order = day_numbers(dates, self.config.day_first, refuse)
        if order and len(dates) > 1:
            self.numbers.notes.append(f"dates are read {order}")
        return np.array([0, *days], dtype=np.float64)


@cache
def _zone(zone: str) -> tuple[str, int]:
    """The kind of zone, and its offset in seconds.

    A name such as CET counts as offset 0 and as a kind of its own, so all rows must share it.
    """
    if offset := re.search(r"([+-])(\d\d):?(\d\d)?", zone):
        return "offset", int(f"{offset[1]}1") * (int(offset[2]) * 3600 + int(offset[3] or 0) * 60)
    return ("offset" if zone.upper() in ("Z", "UTC", "GMT") else zone.upper()), 0


def _past_midnight(seconds: Floats, notes: list[str]) -> Floats:
    """Unwrap times of day across midnight, if they run one way in steps of at most 12 hours."""
    steps = np.diff(seconds)
    for direction in (1, -1):
        onward = direction * steps
        if (steps < 0).any() and (onward < 0).any() and (onward % DAY <= DAY / 2).all():
            notes.append("the clock passes midnight, and the count of seconds carries on")
            return np.asarray(seconds + direction * DAY * np.concatenate([[0], np.cumsum(onward < 0)]))
    if (steps < 0).any() and (steps > 0).any():
        notes.append("times of day are out of order and have no date, so all are taken to be on one day")
    return seconds
