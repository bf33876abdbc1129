"""A file's tables. Where it cannot be read as one plain table, this says which layout it has."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from node_cli.data.table.blocks import Block, are_runs, find_blocks, labels_of, side_by_side, with_settings
from node_cli.data.table.formats import open_sheet
from node_cli.data.table.raw import RawTable, Reading, Row, Sheet, counted, listed, listed_headers
from node_cli.data.table.time_row import times_across
from node_cli.data.table.transposed import transposed
from node_cli.diagnostic import Diagnostic, DiagnosticError, bad_config, bad_data

EVERY_BLOCK = "all"
_SURVEYED_CELLS = 300_000  # To explain an error, the top of a large file will do.


def read_tables(file: str, reading: Reading) -> tuple[RawTable, ...]:
    """One, unless every block is asked for."""
    sheet = open_sheet(file, reading)
    if isinstance(sheet, RawTable):
        if reading.transpose or reading.block not in (None, 0, EVERY_BLOCK):
            key = "dataset.transpose" if reading.transpose else "dataset.block"
            fix = "Remove it. For a file of arrays, dataset.axes says where the time runs."
            raise bad_config(key, f"This is for text and workbooks, and {file} is neither.", fix)
        tables = [sheet]
    else:
        tables = [_table(sheet, None, reading)] if reading.block is None else _chosen(sheet, reading)
    if not all(map(len, tables)):
        raise bad_data("The file has no rows of data.", "Check that the export finished.", file)
    return tuple(tables)


def _table(sheet: Sheet, lines: list[int] | None, reading: Reading) -> RawTable:
    if not reading.transpose:
        return replace(sheet.table(lines), elapsed=sheet.elapsed, merged=sheet.merged)
    rows, reading = list(sheet.rows(lines)), replace(reading, separator=sheet.separator)
    raw = transposed(rows, reading, sheet.file, sheet.merged)
    notes = [*raw.notes, *sheet.notes]
    return replace(raw, separator=sheet.separator, decimal=sheet.decimal, notes=notes, elapsed=sheet.elapsed)


def _chosen(sheet: Sheet, reading: Reading) -> list[RawTable]:
    blocks = find_blocks(list(sheet.rows(None)))
    if len(blocks) < 2:
        whole = _table(sheet, None, reading)
        tables = [whole] if reading.transpose else side_by_side(whole)
        numbers = _numbers([listed_headers(each.headers) for each in tables], reading, sheet.file)
        return [_noted(tables[n], n, len(tables), str(n), reading) for n in numbers]
    labels, tables = labels_of(blocks), []
    for number in _numbers([*map(str, blocks)], reading, sheet.file):
        raw = with_settings(
            _table(sheet, blocks[number].lines, reading), blocks[number].title, reading.settings
        )
        tables.append(_noted(raw, number, len(blocks), labels[number], reading))
    return tables


def _numbers(described: list[str], reading: Reading, file: str) -> list[int]:
    if not isinstance(reading.block, int):
        return list(range(len(described)))
    if reading.block >= len(described):
        message = f"There is no table {reading.block}: {file} has {counted(len(described), 'table')}."
        raise bad_config("dataset.block", message, f"They count from 0: {_numbered(described)}.")
    return [reading.block]


def _numbered(described: list[str]) -> str:
    return listed([f"{number} is {text}" for number, text in enumerate(described)], 6)


def _noted(raw: RawTable, number: int, count: int, label: str, reading: Reading) -> RawTable:
    if reading.block != EVERY_BLOCK:
        return replace(raw, notes=[f"table {number} of {count}, counted from 0", *raw.notes])
    if count == 1:
        return raw
    # What is said of the lines around each table would fill the screen.
    notes = [note for note in raw.notes[1:] if "above the table" not in note and "under the" not in note]
    return replace(raw, notes=[f"{count} tables, each read by itself", *notes], label=label)


class Survey:
    """A second look at a file that was refused."""

    def __init__(self, file: str, reading: Reading) -> None:
        self.file, self.reading = file, reading

    @cached_property
    def sheet(self) -> Sheet | None:
        try:
            sheet = open_sheet(self.file, self.reading)
        except DiagnosticError:
            return None
        return None if isinstance(sheet, RawTable) else sheet

    @cached_property
    def rows(self) -> list[Row]:
        return [] if self.sheet is None else list(_top(self.sheet.rows(None)))

    @cached_property
    def blocks(self) -> list[Block]:
        return find_blocks(self.rows) if self.reading.block is None else []

    @property
    def has_runs(self) -> bool:
        return are_runs(self.blocks)

    def explained(self, fault: Diagnostic, key: str) -> Diagnostic:
        """With the key that the file's layout needs, if that is the likely cause."""
        several = self._stacked(fault) or self._side_by_side(fault)
        across = None if self.reading.transpose else times_across(self.rows, self.reading)
        if several:
            message = f"{Path(self.file).name} holds {len(several)} tables: {_numbered(several)}."
            fix = f"Choose one with {key}.block=0, or make each a trajectory with {key}.block={EVERY_BLOCK}."
            fix += f" With {key}.join=true as well, they are one record."
            fix += f" The time runs along their rows, so set {key}.transpose=true too." * bool(across)
            return replace(fault, message=f"{message} As one table: {fault.message}", fix=fix)
        if across is not None:
            fix = f"The time seems to run along line {across.line}: set {key}.transpose=true."
            return replace(fault, fix=f"{fix} Otherwise: {fault.fix}")
        return fault

    def _stacked(self, fault: Diagnostic) -> list[str]:
        """Not if only empty lines part them, or if the fault is in a row of the first."""
        blocks = self.blocks
        if not any(block.above for block in blocks[1:]) and not (len(blocks) > 1 and self.reading.transpose):
            return []
        return [] if fault.line in [row.line for row in blocks[0].rows] else [*map(str, blocks)]

    def _side_by_side(self, fault: Diagnostic) -> list[str]:
        if self.sheet is None or self.reading.block is not None or fault.line is not None:
            return []
        try:
            tables = side_by_side(self.sheet.table([row.line for row in self.rows]))
        except DiagnosticError:
            return []
        headers = [set(each.headers) - {""} for each in tables]
        alike = len(tables) > 1 and set.intersection(*headers)
        return [f"({listed_headers(each.headers)})" for each in tables] if alike else []


def _top(rows: Iterator[Row]) -> Iterator[Row]:
    cells = 0
    yield from islice(rows, 3)
    for row in rows:
        if (cells := cells + len(row.cells)) > _SURVEYED_CELLS:
            return
        yield row
