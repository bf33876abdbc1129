"""Telling a file's format from its content, and reading Excel workbooks and Parquet files."""

import datetime
import io
import math
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from node_cli.data.arrays import array_format
from node_cli.data.compressed import read_bytes
from node_cli.data.reading import MAX_BYTES, MAX_CELLS, need, quoted, reading_as, too_large
from node_cli.data.table.delimited import TextSheet
from node_cli.data.table.from_arrays import read_array_table
from node_cli.data.table.layout import HEAD_ROWS, TAIL_ROWS, find_layout, find_shape
from node_cli.data.table.names import fold, tidy
from node_cli.data.table.numbers import evident_mark
from node_cli.data.table.raw import Merged, RawTable, Reading, Row, Sheet, listed
from node_cli.data.table.rows import gather
from node_cli.diagnostic import bad_config, bad_data, suggest

_MERGE = re.compile(rb'mergeCell ref="([A-Z]{1,3})([0-9]{1,7}):[A-Z]{1,3}([0-9]{1,7})"')


def open_sheet(file: str, reading: Reading) -> Sheet | RawTable:
    """A table at once, from the formats that have no layout to work out."""
    if (form := array_format(file)) is not None:
        return read_array_table(file, form, reading)
    content = read_bytes(file)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        message = "This is an old Excel workbook (.xls), or one with a password."
        raise bad_data(message, "Save it as .xlsx with no password, or as CSV.", file)
    if content.startswith(b"PAR1") and b"\0" in content[:4096]:
        return _read_parquet(content, reading, file)
    return (_Worksheet if content.startswith(b"PK\x03\x04") else TextSheet)(content, reading, file)


class _Worksheet:
    separator = None

    def __init__(self, content: bytes, reading: Reading, file: str) -> None:
        need("openpyxl", "excel", file)
        with reading_as("an Excel workbook (.xlsx)", file):
            if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_BYTES:
                raise too_large(file, f"{MAX_BYTES // 10**6} MB, once unpacked")
            with pd.ExcelFile(io.BytesIO(content), engine="openpyxl") as book:
                name = _sheet_name(book, reading.sheet, file)
                cells = _worksheet(book, name)
                self.merged = _merged(content, book.book[name], len(cells))
        # Numbers are written out with the mark that the cells typed as text use, so that both read alike.
        typed = "\n".join(cell.strip() for row in cells for cell in row if isinstance(cell, str))
        mark = reading.decimal or evident_mark(typed) or (None if re.search(r"\d,\d{3}", typed) else ".")
        rows = (Row(line, [_text(cell, mark or ".") for cell in row]) for line, row in enumerate(cells, 1))
        self.every = [replace(row, comment=bool(re.match(r"#+ ", row.cells[0]))) for row in rows]
        lengths = (cell for row in cells for cell in row if isinstance(cell, datetime.timedelta))
        self.elapsed = frozenset(_text(cell, ".") for cell in lengths)
        self.file, self.reading, self.decimal, self.notes = file, reading, mark, [f"sheet {quoted(name)}"]

    def rows(self, lines: list[int] | None) -> Iterator[Row]:
        rows = self.every if lines is None else [self.every[line - 1] for line in lines]
        return (row for row in rows if any(row.cells))

    def table(self, lines: list[int] | None) -> RawTable:
        reading, file = self.reading, self.file
        filled = [row for row in self.rows(lines) if row.line >= (reading.header or 0)]
        head = filled[:HEAD_ROWS]
        shape = find_shape(head, reading, file)
        layout = find_layout(head, filled[-TAIL_ROWS:], shape, replace(reading, separator=None), file)
        data_rows = self.every[layout.first - 1 : layout.last]
        cells = ((row.line, row.cells if any(row.cells) else []) for row in data_rows if not row.comment)
        raw = gather(cells, layout, file)
        form = f"{self.notes[0]}, " + (
            f"header in row {layout.header.line}" if layout.header else "no header"
        )
        comments = sum(row.comment for row in data_rows)
        notes = [form, *raw.notes, *([f"comment rows skipped: {comments}"] if comments else [])]
        return replace(raw, notes=notes, decimal=self.decimal)


def _worksheet(book: pd.ExcelFile, name: str, rows: int | None = None) -> list[list[Any]]:
    frame = pd.read_excel(book, sheet_name=name, header=None, dtype=object, na_filter=False, nrows=rows)
    return list(frame.to_numpy().tolist())


def _merged(content: bytes, sheet: Any, rows: int) -> Merged:
    """openpyxl lists them only if it loads every cell of the book, even the empty ones of a merged range."""
    from openpyxl.utils import column_index_from_string  # An extra, which the caller has asked for.

    text = zipfile.ZipFile(io.BytesIO(content)).read(sheet._worksheet_path)
    merged: dict[int, set[int]] = {}
    for letters, first, last in _MERGE.findall(text):
        column = column_index_from_string(letters.decode()) - 1
        if lines := range(int(first) + 1, min(int(last), rows) + 1):
            merged.setdefault(column, set()).update(lines)
    return merged


def _sheet_name(book: pd.ExcelFile, wanted: str | int | None, file: str) -> str:
    names = [str(name) for name in book.sheet_names]
    if wanted is None:
        tables = [
            name for name in names if len(names) == 1 or _has_numbers(_worksheet(book, name, HEAD_ROWS))
        ]
        if len(tables) > 1:
            message = f"The workbook has several sheets with numbers: {listed([*map(quoted, tables)])}."
            raise bad_data(message, "Choose one with dataset.sheet.", file)
        return (tables or names)[0]
    if isinstance(wanted, int) and 0 <= wanted < len(names):
        return names[wanted]
    if matches := [name for name in names if fold(name) == fold(str(wanted))]:
        return str(wanted) if wanted in matches else matches[0]
    raise bad_config("dataset.sheet", f"{file} has no sheet {wanted!r}.", suggest(str(wanted), names))


def _has_numbers(cells: list[list[Any]]) -> bool:
    """Whether two or more rows have numbers. That excludes a cover sheet with only a date."""
    return sum(any(re.fullmatch(r"[-+\d.,eE]*\d", _text(cell, ".")) for cell in row) for row in cells) > 1


def _text(cell: Any, mark: str) -> str:
    if isinstance(cell, float):
        # pandas gives NaN for every error value, and "" for an empty cell.
        return "#ERROR!" if math.isnan(cell) else repr(cell).replace(".", mark)
    if isinstance(cell, datetime.timedelta) and cell >= datetime.timedelta(0):
        minutes, seconds = divmod(cell.days * 86400 + cell.seconds, 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}.{cell.microseconds:06}"
    return str(cell).replace("\n", " ").strip()


def _read_parquet(content: bytes, reading: Reading, file: str) -> RawTable:
    parquet = need("pyarrow.parquet", "parquet", file)
    with reading_as("Parquet", file):
        metadata = parquet.read_metadata(io.BytesIO(content))
        if metadata.num_rows * metadata.num_columns > MAX_CELLS:
            raise too_large(file, f"{MAX_CELLS:,} cells")
        frame = pd.read_parquet(io.BytesIO(content), engine="pyarrow")
        if any(frame.index.names) or isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex):
            frame = frame.reset_index(allow_duplicates=True)
    mark = reading.decimal or "."
    texts = [_parquet_text(column, mark) for _, column in frame.items()]
    lines = np.arange(1, len(frame) + 1, dtype=np.int64)
    headers = [tidy(str(name)) for name in frame.columns]
    durations = frozenset(column for column, dtype in enumerate(frame.dtypes) if dtype.kind == "m")
    return RawTable(file, headers, texts, lines, ["Parquet"], decimal=mark, durations=durations)


def _parquet_text(column: "pd.Series[Any]", mark: str) -> str:
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        column = column.dt.tz_convert(None)
    cells = column.astype(str).where(column.notna(), "").tolist()
    text = "\n".join(cell.replace("\n", " ").strip() for cell in cells)
    return text.replace(".", mark) if column.dtype.kind == "f" else text
