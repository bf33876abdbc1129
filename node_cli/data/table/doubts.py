"""Findings on a table that was read, but perhaps not as its owner meant."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from node_cli.data.reading import quoted
from node_cli.data.table.long import long_setting
from node_cli.data.table.names import fold, without_unit
from node_cli.data.table.raw import listed
from node_cli.data.table.record import Record
from node_cli.diagnostic import Code, Diagnostic

# NONMEM's columns, and Monolix's TINF, with what a model must do about each.
_DOSING = {
    "AMT": "give the doses by an event with `rows: AMT`",
    "ADDL": "write each additional dose as a row of its own",
    "II": "write each repeated dose as a row of its own",
    "SS": "write out enough earlier doses to reach the steady state",
    "RATE": "make an infusion's rate an input, with a row that sets it to 0 at its end",
    "DUR": "make an infusion's rate an input, with a row that sets it to 0 at its end",
    "TINF": "make an infusion's rate an input, with a row that sets it to 0 at its end",
}
_OF_DOSING_TABLES = {"AMT", "AMOUNT", "DOSE", "EVID", "ADDL"}  # Beside these, II is no lead of an ECG.
_OF_NAMES = re.compile(
    r"name|variable|analyte|species|compound|observable(?:id)?|measure|quantity|dvid|ytype"
)


def doubts(record: Record, key: str) -> Iterator[Diagnostic]:
    file = record.raw.file
    yield from _similar(record.groups, "ids", "separate trajectories", file)
    yield from _similar(record.long.names if record.long else (), "names", "separate columns", file)
    yield from _unused_dosing(record)
    yield from _mixed_names(record, key)
    yield from _mixed_runs(record, key)


def _similar(names: Iterable[str], what: str, effect: str, file: str) -> Iterator[Diagnostic]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        visible = "".join(c for c in name if unicodedata.category(c) != "Cf") if not name.isascii() else name
        spellings.setdefault(" ".join(unicodedata.normalize("NFKC", visible).casefold().split()), []).append(
            name
        )
    if alike := [" and ".join(map(_spelt, group)) for group in spellings.values() if len(group) > 1]:
        message = (
            f"These {what} differ only by case, spaces or Unicode form, and are {effect}: {listed(alike, 3)}."
        )
        fix = "If they are one, spell them alike. If not, give them names that differ more."
        yield Diagnostic(Code.SIMILAR_IDS, message, fix, "warning", file=file)


def _spelt(name: str) -> str:
    """With escapes where two forms would look the same."""
    return quoted(name) if unicodedata.is_normalized("NFKC", name) else ascii(name[:60])


def _unused_dosing(record: Record) -> Iterator[Diagnostic]:
    raw = record.raw
    titles = [without_unit(header).upper() for header in raw.headers]
    if not _OF_DOSING_TABLES & set(titles):
        return
    has_dose = any(fold(name) in ("dose", "amt", "amount") for name in record.roles.columns)
    found: dict[str, int] = {}
    for column in record.unused:
        if titles[column] in _DOSING and not (titles[column] == "AMT" and has_dose):
            cells = enumerate(raw.cells(column))
            rows = (
                row for row, cell in cells if cell.lower() not in record.numbers.gaps and cell.strip("0.,")
            )
            if (row := next(rows, None)) is not None:
                found[titles[column]] = int(raw.lines[row])
    if found:
        message = f"The doses depend on {', '.join(found)}, which the model does not read."
        fix = f"In the table and the model, {'; '.join(dict.fromkeys(map(_DOSING.__getitem__, found)))}. "
        fix += "Then remove any column that is still unused."
        yield Diagnostic(Code.UNUSED_DOSING, message, fix, "warning", file=raw.file, line=min(found.values()))


def _mixed_names(record: Record, key: str) -> Iterator[Diagnostic]:
    """A long table that is read without its key."""
    raw = record.raw
    if record.long or record.times is None or not record.columns or raw.numbers is not None:
        return
    measured = [
        name for name in record.columns if name not in (*record.roles.inputs, *record.roles.covariates)
    ]
    for column in (c for c in record.unused if measured and _OF_NAMES.fullmatch(fold(raw.headers[c]))):
        cells = np.array(raw.cells(column))
        names = (set(cells[rows].tolist()) - {"", "."} for rows in record.groups.values())
        if several := next((sorted(each) for each in names if len(each) > 1), None):
            message = (
                f"The rows of {listed([*map(quoted, several)], 3)} in the unused column "
                f"{quoted(raw.title(column))} are fitted as one series."
            )
            fix = f"If they measure different things, set {long_setting(raw, column, key)}. "
            fix += f"If they are separate runs, set {key}.trajectory. For replicates, rename that column."
            yield Diagnostic(Code.MIXED_SERIES, message, fix, "warning", file=raw.file)


def _mixed_runs(record: Record, key: str) -> Iterator[Diagnostic]:
    """Runs that only a comment, a repeated header or an empty line parts."""
    if record.times is None or record.roles.trajectory is not None or record.long or record.raw.cell_lines:
        return
    (rows,) = record.groups.values()
    t, lines = record.times.of(rows, []), record.raw.lines[rows]
    falls = np.flatnonzero(t[1:] < t[:-1])
    if 0 < 2 * len(falls) < len(t) - 1 and (np.diff(lines)[falls] > 1).all() and (t[falls + 1] == t[0]).all():
        message = f"The time begins again after a break; the {len(falls) + 1} parts count as replicates."
        fix = f"If they are separate runs, set {key}.block=all; {key}.block=0 takes the first alone."
        line = int(lines[falls[0] + 1])
        yield Diagnostic(Code.MIXED_SERIES, message, fix, "advice", file=record.raw.file, line=line)
