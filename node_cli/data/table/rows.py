"""Gathering the data rows of a text file or a worksheet into columns."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from node_cli.data.reading import MAX_CELLS, quoted, too_large
from node_cli.data.table.layout import Layout
from node_cli.data.table.names import tidy
from node_cli.data.table.raw import RawTable, on_lines
from node_cli.diagnostic import bad_data

_CHUNK = 500  # Rows at a time: few enough to be freed before the garbage collector scans them.


def gather(rows: Iterable[tuple[int, list[str]]], layout: Layout, file: str) -> RawTable:
    """`rows` are the line numbers and cells from the layout's first line to its last."""
    data_rows = _DataRows(layout, file)
    parts: list[list[str]] = [[] for _ in range(data_rows.width)]
    padded = data_rows.padded_rows(rows)
    while chunk := list(islice(padded, _CHUNK)):
        for part, cells in zip(parts, zip(*chunk, strict=True), strict=True):
            part.append("\n".join(map(str.strip, cells)))
        if len(data_rows.lines) * data_rows.width > MAX_CELLS:
            raise too_large(file, f"{MAX_CELLS:,} cells")
    headers = [tidy(cell) for cell in layout.header.cells] if layout.header else [""] * data_rows.width
    texts = ["\n".join(part) for part in parts]
    lines = np.array(data_rows.lines, dtype=np.int64)
    notes = [*layout.notes, *data_rows.notes()]
    aliases = [(name, column) for name, column in layout.aliases() if column < data_rows.width]
    return RawTable(
        file,
        headers,
        texts,
        lines,
        notes,
        no_header=_no_header(layout),
        aliases=aliases,
        units=layout.units(),
    )


class _DataRows:
    def __init__(self, layout: Layout, file: str) -> None:
        self.file = file
        header = layout.header
        self.width = len(header.cells) if header else layout.shape.width
        self.filled = max(_filled(header.cells) if header else 0, max(layout.shape.values) + 1)
        self.headings = [row.cells for row in layout.above if header and row.line >= header.line]
        self.lines = array("q")
        self.skipped: dict[str, list[int]] = {"empty": [], "repeated header": []}
        self.short: list[int] = []

    def padded_rows(self, rows: Iterable[tuple[int, list[str]]]) -> Iterator[list[str]]:
        for line, cells in rows:
            # A file of one column writes a missing value as "".
            if not "".join(cells).strip() and (self.width > 1 or cells != [""]):
                self.skipped["empty"].append(line)
            elif cells in self.headings:
                self.skipped["repeated header"].append(line)
            else:
                self.lines.append(line)
                yield cells if len(cells) == self.width else self._padded(line, cells)

    def notes(self) -> list[str]:
        last = self.lines[-1] if self.lines else 0
        within = {why: [line for line in lines if line < last] for why, lines in self.skipped.items()}
        notes = [f"skipped {on_lines(lines)} ({why})" for why, lines in within.items() if lines]
        if self.short:
            notes.append(f"too few cells on {on_lines(self.short)}: the last columns count as missing")
        return notes

    def _padded(self, line: int, cells: list[str]) -> list[str]:
        if _filled(cells) > self.width:
            message = f"This row has {_filled(cells)} cells, but the table has {self.width} columns."
            fix = (
                "Put quotes around a cell that holds the separator, such as a decimal comma. "
                "If the row is right, set dataset.separator or dataset.header (its line, or 0 for none)."
            )
            raise bad_data(message, fix, self.file, line)
        if len(cells) < self.filled:
            self.short.append(line)
        return (cells + [""] * self.width)[: self.width]


def _filled(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _no_header(layout: Layout) -> str:
    if layout.header:
        return ""
    if not layout.above:
        return "The file has no header."
    row = layout.above[-1]
    text = quoted(" ".join(row.cells).strip())
    return f"Line {row.line}, {text}, does not name all {layout.shape.width} columns, so it is no header."
