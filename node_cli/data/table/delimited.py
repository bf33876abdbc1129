"""Text files: CSV, TSV and text in columns.

Rows are cut here and not by pandas.read_csv, which neither tells a row's line nor shows that it was short.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from types import MappingProxyType

from node_cli.data.reading import MAX_CELLS, too_large
from node_cli.data.table.cells import SPREADSHEET_ERROR, is_number
from node_cli.data.table.files import decode
from node_cli.data.table.layout import HEAD_ROWS, TAIL_ROWS, Layout, Shape, find_layout, find_shape
from node_cli.data.table.raw import Merged, RawTable, Reading, Row, on_lines
from node_cli.data.table.rows import gather
from node_cli.data.table.separators import (
    SEPARATORS,
    SPACE,
    guess_separator,
    spaced_cells,
    spaced_names,
    split,
)
from node_cli.diagnostic import bad_data

_COMMENT = re.compile(rf"\s*(?!{SPREADSHEET_ERROR})(?:#+|%+|//+|```) ?")
_REMARK = re.compile(rf"(?<=[ \t])(?!{SPREADSHEET_ERROR})#")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_CLOSED_QUOTES = re.compile(r'(?:^|(?<=[,;|\t])) *"(?:[^"]|"")*"(?!")')
_OPENING_QUOTE = re.compile(r'(?:^|[,;|\t]) *"')
_LONGEST_CELL = 50  # In lines.
# In a very wide table, the layout is judged from fewer rows, and the separator from the start of each.
_HEAD_CHARACTERS, _FEWEST_HEAD_ROWS, _SEPARATOR_CHARACTERS = 1_000_000, 10, 2000


class TextSheet:
    """A file's lines, numbered from 1."""

    decimal: str | None = None
    elapsed: frozenset[str] = frozenset()
    merged: Merged = MappingProxyType({})

    def __init__(self, content: bytes, reading: Reading, file: str) -> None:
        text, self.notes = decode(content, reading.encoding, file)
        if text.count("\n") > MAX_CELLS:
            raise too_large(file, f"{MAX_CELLS:,} cells")
        self.lines = ["", *text.split("\n")]
        del text
        self.file, self.reading = file, reading
        self.comments: list[int] = []
        self.joined: set[int] = set()
        self.unclosed: set[int] = set()
        self.notes += self.join_quoted_lines()
        self.separator = self.find_separator(reading)

    def rows(self, lines: list[int] | None) -> Iterator[Row]:
        return self._rows(range(1, len(self.lines)) if lines is None else lines)

    def table(self, lines: list[int] | None) -> RawTable:
        reading = self.reading
        layout = self.find_layout(replace(reading, separator=self.separator), lines or range(len(self.lines)))
        if reading.separator is None and reading.header is None:
            _refuse_split_decimals(self, layout)
        raw = gather(self.data_rows(layout), layout, self.file)
        comments = [f"skipped {on_lines(self.comments)} (comments)"] if self.comments else []
        names = {separator: f"{name}s" for name, separator in SEPARATORS.items()}
        form = f"separated by {names.get(self.separator, repr(self.separator))}, "
        form += f"header on line {layout.header.line}" if layout.header else "no header"
        return replace(raw, notes=[form, *raw.notes, *self.notes, *comments], separator=self.separator)

    def join_quoted_lines(self) -> list[str]:
        """Bring a quoted cell that runs over several lines onto its first."""
        odd = [line for line, text in enumerate(self.lines) if '"' in text and text.count('"') % 2]
        starts = []
        for line, end in zip(odd, [*odd[1:], None], strict=False):
            text = self.lines[line]
            if _COMMENT.match(text) or not _OPENING_QUOTE.search(_CLOSED_QUOTES.sub("", text)):
                continue
            if end is None or end - line > _LONGEST_CELL:
                self.unclosed.add(line)
                continue
            self.lines[line : end + 1] = [" ".join(self.lines[line : end + 1]), *[""] * (end - line)]
            self.joined.update(range(line + 1, end + 1))
            starts.append(line)
        return [f"a quoted cell runs on from {on_lines(starts)}"] if starts else []

    def find_separator(self, reading: Reading) -> str:
        if stated := _SEPARATOR_LINE.fullmatch(self.lines[1]):
            self.lines[1] = ""
            return reading.separator or stated[1]
        head = (
            self.lines[line][:_SEPARATOR_CHARACTERS] for line in self._head(reading, range(len(self.lines)))
        )
        sample = [text for text in head if not _COMMENT.match(text)]
        return reading.separator or guess_separator(sample, reading.decimal)

    def find_layout(self, reading: Reading, lines: Sequence[int]) -> Layout:
        head = list(self._rows(self._head(reading, lines)))
        backwards = (line for line in reversed(lines) if self.lines[line].strip(" \t,;"))
        tail = list(self._rows(sorted(islice(backwards, TAIL_ROWS))))
        shape = find_shape(head, reading, self.file)
        head = [self._as_names(row, shape, head[-1]) if shape.is_text(row) else row for row in head]
        layout = find_layout(head, tail or head, shape, reading, self.file)
        self.comments = [row.line for row in layout.above if row.comment and row is not layout.header]
        return layout

    def data_rows(self, layout: Layout) -> Iterator[tuple[int, list[str]]]:
        width = len(layout.header.cells) if layout.header else layout.shape.width
        spaced = self.separator == SPACE
        lines = range(layout.first, layout.last + 1)
        full = (
            next((line for line in lines if len(self._cells(line)) == width), layout.first) if spaced else 0
        )
        headings = {self.lines[row.line]: row.cells for row in layout.above if spaced and layout.header}
        for line in lines:
            text = self.lines[line]
            if not text or text.isspace():
                yield from [] if line in self.joined else [(line, [])]
            elif _COMMENT.match(text):
                self._refuse_reordering(line, layout)
                self.comments.append(line)
            elif line in self.unclosed:
                raise bad_data("A quote opens here and never closes.", "Close or remove it.", self.file, line)
            elif len(cells := self._cells(line)) == width or not spaced:
                full = line
                yield line, cells
            else:
                yield line, headings.get(text) or self._aligned(line, full, width)

    def _refuse_reordering(self, line: int, layout: Layout) -> None:
        names, row = layout.header.filled if layout.header else [], next(self._rows([line]), None)
        if row and row.filled != names and sorted(row.filled) == sorted(names):
            message = "This comment names the columns in another order than the header does."
            raise bad_data(
                message, "Choose a table with dataset.block, or remove the comment.", self.file, line
            )

    def _head(self, reading: Reading, among: Sequence[int]) -> list[int]:
        lines: list[int] = []
        rows = characters = 0
        for line in among[bisect_left(among, reading.header or 1) :]:
            if self.lines[line].strip():
                lines.append(line)
                rows += not _COMMENT.match(self.lines[line])
                characters += len(self.lines[line])
                if rows == HEAD_ROWS or (rows >= _FEWEST_HEAD_ROWS and characters > _HEAD_CHARACTERS):
                    break
        return lines

    def _rows(self, lines: Iterable[int]) -> Iterator[Row]:
        for line in lines:
            marker = _COMMENT.match(self.lines[line])
            cells = split(self.lines[line][marker.end() :], self.separator) if marker else self._cells(line)
            if "".join(cells).strip() or self.lines[line] == '""':
                breaks = next(n for n in count() if line + n + 1 not in self.joined) if self.joined else 0
                yield Row(line, cells, marker is not None, breaks)

    def _cells(self, line: int) -> list[str]:
        text = self.lines[line]
        if "#" in text and (remark := _REMARK.search(text)):
            before = split(text[: remark.start()], self.separator)
            if before and is_number(
                before[-1].strip()
            ):  # After text, as in `Run #3`, it is part of the cell.
                return before
        return split(text, self.separator)

    def _as_names(self, row: Row, shape: Shape, sample: Row) -> Row:
        text = self.lines[row.line]
        cells = row.cells
        if len(cells) == shape.width - 1 and text[0] == '"' and re.match(r'"\d+"', self.lines[sample.line]):
            cells = ["", *cells]  # R's write.table leaves its row names out of the header.
        elif self.separator == SPACE:
            cells = spaced_names(_COMMENT.sub("", text, count=1) if row.comment else text, shape.width)
        return replace(row, cells=cells)

    def _aligned(self, line: int, full: int, width: int) -> list[str]:
        cells = spaced_cells(self.lines[line], self.lines[full], width)
        if cells is None:
            message = (
                f"This row has {len(self._cells(line))} cells between spaces for {width} columns, "
                "and they do not line up with the other rows."
            )
            raise bad_data(
                message, "Write NA for a missing cell, and quote text with spaces.", self.file, line
            )
        return cells


def _refuse_split_decimals(source: TextSheet, layout: Layout) -> None:
    """Refuse one name over rows such as 20,5: they may be two columns, or one with decimal commas."""
    titled = layout.header is None and any(not row.comment for row in layout.above)
    rows = source.lines[layout.first : min(layout.last + 1, layout.first + HEAD_ROWS)]
    if titled and source.separator == "," and all(re.fullmatch(r"(-?\d+(,\d+)?)?", row) for row in rows):
        message = f"'{rows[0]}' may be one number with a decimal comma, or two cells."
        raise bad_data(
            message, "Set dataset.decimal=comma or dataset.separator=comma.", source.file, layout.first
        )
