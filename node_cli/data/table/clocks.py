"""Findings on times such as 08:30, whose day, zone or origin may be lost."""

import re
from collections.abc import Iterator, Sequence

from node_cli.data.reading import quoted
from node_cli.data.table.days import DAY, changes, day_column, runs_one_way
from node_cli.data.table.lost_parts import lost_parts
from node_cli.data.table.names import fold, without_unit
from node_cli.data.table.raw import listed
from node_cli.data.table.record import Record
from node_cli.data.table.times import DURATIONS, NUMBERED_DAYS
from node_cli.diagnostic import Code, Diagnostic, Severity

_OF_ZONES = re.compile(r"(?:tz|timezone|zeitzone)(?:cd|code|name|offset)?|(?:utc|gmt)offset|(?:is)?dst")
_IN_UTC = re.compile(r"utc|gmt", re.IGNORECASE)


def ambiguous_times(records: Sequence[Record], key: str) -> Iterator[Diagnostic]:
    beside_durations = any(each.times and each.times.kind == DURATIONS for each in records)
    yield from _lost_zones(records)
    for record in records:
        yield from _lost_days(record, key)
        yield from lost_parts(record, key)
        yield from _lost_origin(record, key, beside_durations)


def _lost_zones(records: Sequence[Record]) -> Iterator[Diagnostic]:
    """A column of time zones that changes within a trajectory, as from EST to EDT."""
    zones: dict[tuple[int, str, str], dict[str, None]] = {}  # By table, trajectory and header.
    for number, record in enumerate(records):
        raw, table = record.raw, 0 if record.config.join else number
        for column in _zone_columns(record):
            cells, title = raw.cells(column), raw.headers[column]
            for name, rows in record.groups.items():
                seen = zones.setdefault((table, name, fold(title)), {})
                seen |= dict.fromkeys(filter(None, (cells[row] for row in rows.tolist())))
                if len(seen) > 1:
                    message = (
                        f"The times leave out {quoted(title)}, which has {listed([*map(quoted, seen)], 3)}."
                    )
                    fix = "Write each time with its offset, as in 2024-03-10 03:00-04:00. If they are in one "
                    fix += "zone already, remove the column."
                    yield Diagnostic(Code.AMBIGUOUS_TIME, message, fix, "warning", file=raw.file)
                    return


def _zone_columns(record: Record) -> list[int]:
    """The unused ones, unless the times say which zone they are in."""
    raw, times, clock = record.raw, record.times, record.roles.time
    if times is None or clock is None or times.kind not in ("timestamps", "clock times", NUMBERED_DAYS):
        return []
    if _IN_UTC.search(raw.headers[clock]):
        return []
    return [c for c in record.unused if _OF_ZONES.fullmatch(fold(without_unit(raw.headers[c])))]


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
