"""The units that tables state, which must agree since nothing is converted."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from node_cli.data.dataset import Dataset, Units
from node_cli.data.reading import quoted
from node_cli.data.table.durations import seconds_of
from node_cli.data.table.names import fold, unit_in
from node_cli.data.table.record import Record
from node_cli.data.table.times import PLAIN_NUMBERS
from node_cli.diagnostic import Code, Diagnostic, bad_data

_TRAINING = "the training data"
Stated = tuple[str, str]  # A unit, and where it stands.


def common_units(records: Sequence[Record], trained: Dataset | None) -> tuple[Units, list[Diagnostic]]:
    """Times in several units are refused. For another column it is a warning: a model may allow for it."""
    known = trained.units if trained else Units()
    times = [(known.time, _TRAINING)] * bool(known.time)
    columns = {name: [(unit, _TRAINING)] for name, unit in known.columns.items()}
    findings: list[Diagnostic] = []
    for record in records:
        file = record.raw.file
        times += _of_times(record)
        if clash := _clash(times):
            fix = "Convert them to one unit: plain numbers are used as written."
            raise bad_data(f"The times have different units: they are {clash}.", fix, file)
        for name, stated in _of_columns(record):
            columns.setdefault(name, []).append(stated)
            if not findings and (clash := _clash([columns[name][0], stated])):
                message, fix = f"{quoted(name)} is {clash}.", "Convert the values to one unit."
                findings.append(Diagnostic(Code.MIXED_UNITS, message, fix, "warning", file=file))
    elapsed = all(each.times and each.times.longest_clock >= 0 for each in records)
    firsts = {name: stated[0][0] for name, stated in columns.items()}
    return Units(times[0][0] if times else "", firsts, elapsed), findings


def _of_times(record: Record) -> list[Stated]:
    if record.times is None or record.roles.time is None:
        return []
    units = record.raw.time_units(record.roles.time) if record.times.kind == PLAIN_NUMBERS else []
    if not units and (record.times.kind != PLAIN_NUMBERS or record.config.time_unit):
        return [(record.config.time_unit or "second", f"{_place(record)} (by dataset.time_unit)")]
    return [(unit, _place(record)) for unit in units]


def _of_columns(record: Record) -> Iterator[tuple[str, Stated]]:
    raw, place = record.raw, _place(record)
    for name in record.columns:
        column = record.roles.columns[name]
        units = [unit_in(raw.headers[column]) or raw.units.get(column, "")]
        if raw.unit_columns.get(column) in record.unused:
            units = raw.units_beside(column)
        yield from ((name, (unit, place)) for unit in units if unit)


def _place(record: Record) -> str:
    return Path(record.raw.file).name + f" ({record.raw.label})" * bool(record.raw.label)


def _clash(stated: list[Stated]) -> str:
    for unit, place in stated[1:]:
        if _meaning(unit) != _meaning(stated[0][0]):
            first = quoted(stated[0][0]) + f" in {stated[0][1]}" * (place != stated[0][1])
            return f"in {first} and in {quoted(unit)} in {place}"
    return ""


def _meaning(unit: str) -> list[object]:
    """The same for `µg/hr` and `ug/h`, and for `°C` and `degC`."""
    parts = re.sub(r"°|deg(?:rees?)?(?=[cf])|\^", "", fold(unit).replace("μ", "u")).split("/")
    return [(part != "m" and seconds_of(f"1 {part}")) or part for part in parts]
