"""Findings on times such as 08:30, whose day or origin may be lost."""

from collections.abc import Iterator, Sequence

from node_cli.data.reading import quoted
from node_cli.data.table.days import DAY, changes, day_column, runs_one_way
from node_cli.data.table.lost_parts import lost_parts
from node_cli.data.table.record import Record
from node_cli.data.table.times import DURATIONS, NUMBERED_DAYS
from node_cli.data.table.zones import lost_zones
from node_cli.diagnostic import Code, Diagnostic, Severity


def ambiguous_times(records: Sequence[Record], key: str) -> Iterator[Diagnostic]:
    beside_durations = any(each.times and each.times.kind == DURATIONS for each in records)
    yield from lost_zones(records)
    for record in records:
        yield from _lost_days(record, key)
        yield from lost_parts(record, key)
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
