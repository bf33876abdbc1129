"""Findings on a table that was read, but perhaps not as its owner meant."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from node_cli.data.reading import quoted
from node_cli.data.table.clocks import ambiguous_times
from node_cli.data.table.mixed import mixed_series
from node_cli.data.table.names import fold, without_unit
from node_cli.data.table.numbers import Mask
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
_RESETS = ("3", "4", "3.0", "4.0")
_OF_DOSING_TABLES = {"AMT", "AMOUNT", "DOSE", "EVID", "ADDL"}  # Beside these, II is no lead of an ECG.


def doubts(records: Sequence[Record], key: str) -> tuple[Diagnostic, ...]:
    """The first of each kind, but a warning before advice."""
    file = records[0].raw.file
    ids = (name for record in records for name in record.groups)
    names = (name for record in records if record.long for name in record.long.names)
    found = [*_similar(ids, "ids", "trajectories", file), *_similar(names, "names", "columns", file)]
    found += [*_unjoined(records, key), *ambiguous_times(records, key)]
    for record in records:
        found += [*record.raw.findings, *_unused_dosing(record, key), *mixed_series(record, key)]
    kinds: dict[str, Diagnostic] = {}
    for each in sorted(found, key=lambda each: each.severity != "warning"):
        kinds.setdefault(each.code, each)
    return tuple(kinds.values())


def _similar(names: Iterable[str], what: str, become: str, file: str) -> Iterator[Diagnostic]:
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        spellings.setdefault(_likeness(name), []).append(name)
    if alike := [" and ".join(map(_spelt, group)) for group in spellings.values() if len(group) > 1]:
        message = f"These {what} look alike, but are separate {become}: {listed(alike, 3)}."
        fix = "If they are one, spell them alike. If not, give them names that differ more."
        yield Diagnostic(Code.SIMILAR_IDS, message, fix, "warning", file=file)


def _likeness(name: str) -> str:
    """Without its case, spacing, Unicode form, leading zeros or closing full stop."""
    visible = name if name.isascii() else "".join(c for c in name if unicodedata.category(c) != "Cf")
    plain = " ".join(unicodedata.normalize("NFKC", visible).casefold().rstrip(".,").split())
    return plain.lstrip("0") if plain.isdigit() else plain


def _spelt(name: str) -> str:
    """With escapes where two forms would look the same."""
    return quoted(name) if unicodedata.is_normalized("NFKC", name) else ascii(name[:60])


def _unjoined(records: Sequence[Record], key: str) -> Iterator[Diagnostic]:
    names = [name for record in records for name in record.measured]
    if len(records) > 1 and not records[0].config.join and len(set(names)) == len(names) > 1:
        tables = listed([quoted(each.raw.label or Path(each.raw.file).name) for each in records], 3)
        message = f"{tables} share no measured column, and are fitted as separate trajectories."
        fix = f"If they record one run, set {key}.join=true."
        yield Diagnostic(Code.MIXED_SERIES, message, fix, "advice", file=records[0].raw.file)


def _unused_dosing(record: Record, key: str) -> Iterator[Diagnostic]:
    raw = record.raw
    titles = [without_unit(header).upper() for header in raw.headers]
    if not _OF_DOSING_TABLES & set(titles):
        return
    has_dose = any(fold(name) in ("dose", "amt", "amount") for name in record.roles.columns)
    unused = [c for c in record.unused if not (titles[c] == "AMT" and has_dose)]
    remedies = {c: (_is_set(record, c), _DOSING[titles[c]]) for c in unused if titles[c] in _DOSING}
    for column in (c for c in unused if titles[c] in ("EVID", "MDV")):
        remedies |= _scored_doses(record, column, key)
    for column in (c for c, title in enumerate(titles) if title == "EVID" and c not in remedies):
        if raw.headers[column] not in record.request.wanted.required:
            remedies[column] = np.isin(raw.cells(column), _RESETS), "give each reset (EVID 3 or 4) a new id"
    if found := {
        titles[c]: (int(raw.lines[rows.argmax()]), fix) for c, (rows, fix) in remedies.items() if rows.any()
    }:
        lines, fixes = zip(*found.values(), strict=True)
        message = f"The doses depend on {', '.join(found)}, which the model does not read."
        fix = f"In the table and the model, {'; '.join(dict.fromkeys(fixes))}. "
        fix += "Then remove any column that is still unused."
        yield Diagnostic(Code.UNUSED_DOSING, message, fix, "warning", file=raw.file, line=min(lines))


def _is_set(record: Record, column: int) -> Mask:
    gaps = record.numbers.gaps
    return np.array(
        [cell.lower() not in gaps and bool(cell.strip("0.,")) for cell in record.raw.cells(column)]
    )


def _scored_doses(record: Record, column: int, key: str) -> dict[int, tuple[Mask, str]]:
    """A row that is no observation often has a 0 under DV."""
    raw = record.raw
    for name in record.measured:
        if without_unit(raw.headers[record.roles.columns[name]]).upper() in ("DV", "CONC"):
            rows = _is_set(record, column) & ~np.isnan(record.parsed[name].values)
            setting = f"{key}.ignore={{{name}: '{raw.headers[column]} != 0'}}"
            fix = f'set "{setting}", or rows that are no observations are fitted'
            return {column: (rows, fix)} if rows.any() else {}
    return {}
