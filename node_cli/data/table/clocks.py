"""Findings on times that may have lost their day, origin, zone or last digits."""

from collections.abc import Iterator, Sequence

import numpy as np

from node_cli.data.reading import quoted
from node_cli.data.table.days import DAY, changes, day_column, runs_one_way
from node_cli.data.table.durations import SECONDS
from node_cli.data.table.lost_parts import lost_parts
from node_cli.data.table.names import fold, without_unit
from node_cli.data.table.record import Record
from node_cli.data.table.times import DURATIONS, NUMBERED_DAYS, PLAIN_NUMBERS
from node_cli.data.table.zones import lost_zones
from node_cli.diagnostic import Code, Diagnostic, Severity


def ambiguous_times(records: Sequence[Record], key: str) -> Iterator[Diagnostic]:
    beside_durations = any(each.times and each.times.kind == DURATIONS for each in records)
    yield from lost_zones(records)
    for record in records:
        yield from _lost_days(record, key)
        yield from lost_parts(record, key)
        yield from _lost_digits(record, key)
        yield from _sample_numbers(record, key)
        yield from _lost_origin(record, key, beside_durations)


def _lost_origin(record: Record, key: str, beside_durations: bool) -> Iterator[Diagnostic]:
    """With no `start`, it is only advice, and only where durations would get `late-start`."""
    raw, times, column = record.raw, record.times, record.roles.time
    if times is None or column is None or not times.may_be_durations:
        return
    matters = record.config.start is not None or beside_durations
    for rows in record.groups.values():
        passes_midnight = times.midnights(rows) > 0
        first = int(rows[record.t[rows].argmin()])
        is_early = not passes_midnight and 2 * times.values[first] < times.values[rows].max()
        if times.values[first] > 0 and (matters or is_early):
            message = (
                f"Column {quoted(raw.shown(column))} is read as times of day, "
                f"so t = 0 is at {raw.cells(column)[first]}, not at 0:00."
            )
            fix = f"If these are durations, set {key}.clock=elapsed. If not, {key}.clock=of_day says so."
            severity: Severity = "warning" if matters else "advice"
            yield Diagnostic(Code.AMBIGUOUS_TIME, message, fix, severity, file=raw.file)
            return


def _lost_days(record: Record, key: str) -> Iterator[Diagnostic]:
    raw, times, clock = record.raw, record.times, record.roles.time
    if times is None or clock is None or record.roles.time_parts:
        return
    has_days = times.kind == NUMBERED_DAYS
    if (
        not (has_days or times.wraps or times.longest_clock < DAY)
        or (column := day_column(raw, clock)) is None
    ):
        return
    cells, groups, title = raw.cells(column), record.groups.values(), quoted(raw.title(column))
    if not has_days and any(0 < changes(cells, rows) != times.midnights(rows) for rows in groups):
        message = f"The times leave out the days in column {title}."
    elif has_days and not all(runs_one_way(times.values[rows]) for rows in groups):
        message = f"With the days in column {title}, the rows are out of order, as if that count began again."
    else:
        return
    fix = (
        "Give each row its date, or a day number that rises at midnight, and sort the rows. "
        f"If each day is a run, set {key}.trajectory; if the column does not matter, rename it."
    )
    yield Diagnostic(Code.AMBIGUOUS_TIME, message, fix, "warning", file=raw.file)


def _lost_digits(record: Record, key: str) -> Iterator[Diagnostic]:
    """Several rows in each minute or second, as where a spreadsheet saved only the digits that it showed."""
    times, clock = record.times, record.roles.time
    if times is None or clock is None or times.nanoseconds is None or times.nanoseconds.any() or record.long:
        return
    steps = np.diff(times.values[max(record.groups.values(), key=len)])
    sizes = np.unique(np.abs(steps[steps != 0])).tolist()
    first = record.raw.texts[clock][:100].partition("\n")[0]
    unit = "minute" if first.count(":") == 1 else "second"  # What its last digit counts.
    if (
        sizes == [SECONDS[unit]]
        and 3 <= np.count_nonzero(steps) <= len(steps) / 2
        and not record.has_replicates
    ):
        message = (
            f"Column {quoted(record.raw.shown(clock))} has several rows in each {unit}, taken as replicates."
        )
        fix = f"If it lost digits, export it with them, or set {key}.dt in place of the time. "
        fix += f"For several runs, set {key}.trajectory; for replicates, add a column 'replicate'."
        yield Diagnostic(Code.AMBIGUOUS_TIME, message, fix, "warning", file=record.raw.file)


def _sample_numbers(record: Record, key: str) -> Iterator[Diagnostic]:
    """An oscilloscope may number its samples, and give the time between them under a header."""
    raw, times, clock = record.raw, record.times, record.roles.time
    if times is None or clock is None or times.kind != PLAIN_NUMBERS:
        return
    if (times.values[1:] != times.values[:-1] + 1).any():
        return
    for title in (raw.headers[column] for column in record.unused if not raw.texts[column].strip()):
        if fold(without_unit(title)) in ("increment", "sampleinterval"):
            message = f"Column {quoted(raw.shown(clock))} only counts the rows, and is read as their times."
            fix = f"Set {key}.dt to the value under {quoted(title)}, in place of {key}.time."
            yield Diagnostic(Code.AMBIGUOUS_TIME, message, fix, "warning", file=raw.file)
