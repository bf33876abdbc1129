"""A finding on times with no offset from UTC, which a header or a column shows to be in several zones."""

import datetime
import re
from collections.abc import Iterator, Sequence
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from node_cli.data.dataset import Floats
from node_cli.data.reading import quoted
from node_cli.data.table.days import DAY
from node_cli.data.table.names import fold, without_unit
from node_cli.data.table.raw import listed
from node_cli.data.table.record import Record
from node_cli.data.table.times import NUMBERED_DAYS
from node_cli.diagnostic import Code, Diagnostic

_OF_ZONES = re.compile(r"(?:tz|timezone|zeitzone)(?:cd|code|name|offset)?|(?:utc|gmt)offset|(?:is)?dst")
_MAYBE_OF_ZONES = ("zone", "offset")
_PLACE = r"[A-Z][a-z]+(?:/[A-Z][A-Za-z_-]+){1,2}"
_ZONE = r"(?:UTC|GMT) ?(?:[+-][0-9]{1,2}(?::?[0-9]{2})?)?|[A-Z]{1,2}[SDE]T|[+-][0-9]{2}:[0-9]{2}"
_IN_HEADER = re.compile(rf"(?<![A-Za-z])(?:{_ZONE}|utc|gmt)(?![A-Za-z])")


def lost_zones(records: Sequence[Record]) -> Iterator[Diagnostic]:
    """Within a trajectory, headers are compared with headers and columns with columns."""
    zones: dict[tuple[int, str, str], dict[str, str]] = {}
    for number, record in enumerate(records):
        for name, source, zone in _stated(record):
            seen = zones.setdefault((0 if record.config.join else number, name, source), {})
            seen.setdefault(_plain(zone), zone)
            if len(seen) > 1:
                message = (
                    f"The times are read as of one zone, but are in {listed([*map(quoted, seen.values())])}."
                )
                fix = "Write each with its offset, as in 2024-03-10 03:00-04:00. "
                fix += f"If they are in one zone already, remove {source}."
                yield Diagnostic(Code.AMBIGUOUS_TIME, message, fix, "warning", file=record.raw.file)
                return


def _stated(record: Record) -> Iterator[tuple[str, str, str]]:
    """A trajectory, where its zone stands, and the zone."""
    raw, times, clock = record.raw, record.times, record.roles.time
    if times is None or clock is None or times.kind not in ("timestamps", "clock times", NUMBERED_DAYS):
        return
    if header := _IN_HEADER.search(raw.headers[clock]):
        yield from ((name, "it from the headers", header[0].strip()) for name in record.groups)
        return
    for column in record.unused:
        title = fold(without_unit(raw.headers[column]))
        if not (_OF_ZONES.fullmatch(title) or title in _MAYBE_OF_ZONES):
            continue
        cells, source = np.array(raw.cells(column), object), f"the column {quoted(title)}"
        for name, rows in record.groups.items():
            for zone in filter(None, dict.fromkeys(cells[rows])):
                if times.kind == "timestamps" and re.fullmatch(_PLACE, zone):
                    yield from ((name, source, each) for each in _seasons(zone, times.values[rows]))
                elif title not in _MAYBE_OF_ZONES or re.fullmatch(_ZONE, zone):
                    yield name, source, zone


def _seasons(place: str, seconds: Floats) -> list[str]:
    """The zones that a place such as Europe/Berlin is in at these times."""
    try:
        zone = ZoneInfo(place)
    except (ZoneInfoNotFoundError, OSError):
        return [place]
    hours = np.unique(seconds.clip(2 * DAY, 3_650_000 * DAY) // 3600).tolist()
    moments = (datetime.datetime.min + datetime.timedelta(days=-1, hours=hour) for hour in hours)
    return [*dict.fromkeys(str(zone.tzname(moment)) for moment in moments)]


def _plain(zone: str) -> str:
    """The same for GMT-05:00 and UTC-5."""
    offset = re.fullmatch(r"(?:UTC|GMT) ?(?:([+-][0-9]{1,2}):?([0-9]{2})?)?", zone.upper())
    return f"{int(offset[1] or 0)}:{int(offset[2] or 0)}" if offset else zone
