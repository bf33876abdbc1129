"""Where the table lies among a file's rows: preamble, header, units, data and footer."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import takewhile

from node_cli.data.reading import quoted
from node_cli.data.table.cells import MISSING_WORDS, Kind, kind_of
from node_cli.data.table.durations import is_time_span
from node_cli.data.table.names import (
    CALENDAR_WORD,
    PLAINEST,
    as_unit,
    fold,
    is_unit,
    tidy,
    time_rank,
    without_unit,
)
from node_cli.data.table.raw import Reading, Row, on_lines
from node_cli.diagnostic import bad_data

HEAD_ROWS = 400
TAIL_ROWS = 30
_MOST_HEADER_ROWS = 5  # Rows above the data searched for the header, which units and remarks may follow.
_MOST_PREAMBLE_TABLES = 8
_WELL = re.compile(r"[A-Z][0-9]")  # Or a channel. It only looks like a unit with a power.
SUMMARY = re.compile(
    r"(?:grand |sub)?totals?|sum(?:me)?|gesamt|mean|average|avg|mittelwert|median|min(?:imum)?|max(?:imum)?"
    r"|std(?:\.? ?dev)?|stdev|sd|count|rows",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Shape:
    """What the commonest kind of data row looks like."""

    width: int
    values: frozenset[int]  # The columns that hold numbers or times.
    missing: frozenset[str]
    durations: frozenset[int]  # The columns of cells such as `5 min`, whose kind is text.

    def count(self, row: Row, kind: Kind) -> int:
        return sum(index in self.values for index, found in enumerate(row.kinds) if found is kind)

    def is_text(self, row: Row) -> bool:
        """Words, units or dashes, with no value where the data has them."""
        if self.count(row, Kind.VALUE) or row.cells == [""]:  # The latter is a lone missing value.
            return False
        if any(_is_elapsed(row, column) for column in self.durations):
            return False
        if any(cell.strip().lower() in self.missing for cell in row.cells):
            return False
        return (
            bool(self.count(row, Kind.TEXT))
            or not _has_missing_word(row)
            or len(row.cells) <= min(self.values)
        )

    def is_typical(self, row: Row) -> bool:
        return not self.count(row, Kind.TEXT) and self.count(row, Kind.VALUE) >= min(2, len(self.values))

    def is_named_by(self, row: Row) -> bool:
        """Whether the row has a name over every value column. The first, often row labels, may lack one."""
        named = {index for index, cell in enumerate(row.cells) if cell.strip()}
        return self.values - {0} <= named and len(named) >= min(2, len(self.values))


@dataclass(frozen=True)
class Layout:
    header: Row | None
    first: int  # The first and last lines of the data.
    last: int
    shape: Shape
    above: list[Row] = field(default_factory=list)  # Every row before the data, comments too.
    notes: list[str] = field(default_factory=list)

    def aliases(self) -> list[tuple[str, int]]:
        """Where names are spread over two rows: those of the other row, and each under its group's name."""
        header = self.header
        beside = [row for row in self.above if header and _adjoin(row, header)]
        pairs = [sorted([row, header], key=lambda row: row.line) for row in beside if header]
        return [name for upper, lower in pairs for name in self._names_of(upper, lower)]

    def units(self) -> dict[int, str]:
        """From the rows between the header and the data."""
        under = [row for row in self.above if self.header and row.line > self.header.line]
        rows = [row for row in under if not row.comment or len(row.cells) == self.shape.width]
        cells = ((column, cell.strip()) for row in reversed(rows) for column, cell in enumerate(row.cells))
        return {c: unit for c, cell in cells if (unit := as_unit(cell)) and not _WELL.fullmatch(unit)}

    def _names_of(self, upper: Row, lower: Row) -> list[tuple[str, int]]:
        width, rows = max(self.shape.values) + 1, (upper, lower)
        groups, members = ([*map(tidy, (row.cells + [""] * width)[:width])] for row in rows)
        over = [[names[c] for c in range(width) if groups[c] or members[c]] for names in (groups, members)]
        is_spread = any(not all(names) or len(set(names)) < len(names) for names in over)
        if not is_spread or any(row.comment or row.values or row.width < 2 for row in rows):
            return []
        found, group = list[tuple[str, int]](), ""
        for column, (name, member) in enumerate(zip(groups, members, strict=True)):
            group = name or group
            other = member if self.header is upper else name
            found += [(other, column)] * (not is_unit(other) or bool(_WELL.fullmatch(other)))
            found += [(f"{group} {member}", column)] * bool(group and member)
        return found


def _adjoin(one: Row, other: Row) -> bool:
    return one.next_line == other.line or other.next_line == one.line


def find_shape(head: list[Row], reading: Reading, file: str) -> Shape:
    """Group the rows by which cells are text, and take the group with the most values.

    A row with one value has little weight, since it may be a setting such as `Rate,100`.
    """
    groups: dict[tuple[int, ...], list[tuple[Row, list[int]]]] = {}
    for row in head:
        kinds = [] if row.comment or row.line == reading.header else row.kinds
        if values := [index for index, kind in enumerate(kinds) if kind is Kind.VALUE]:
            text = tuple(index for index, kind in enumerate(kinds) if kind is Kind.TEXT)
            groups.setdefault(text, []).append((row, values))
    if not groups:
        fix = "Check that the export finished. If the table starts far down, set dataset.header to its line."
        if any(row.comment for row in head):
            fix += " Lines that start with # or % are comments: put quotes around an id such as #1."
        raise bad_data("The file has no rows of numbers." if head else "The file is empty.", fix, file)
    rows = max(reversed(groups.values()), key=_weight)
    widths = Counter(len(row.cells) for row, _ in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    columns = frozenset(index for _, values in rows for index in values if index < width)
    others = [column for column in range(width) if column not in columns]
    durations = (c for c in others if 2 * sum(_is_elapsed(row, c) for row, _ in rows) >= len(rows))
    return Shape(width, columns, reading.missing - MISSING_WORDS, frozenset(durations))


def _weight(group: list[tuple[Row, list[int]]]) -> float:
    """In a row or two, a duration is more likely a setting than a time."""
    return sum((row.values if len(group) > 2 else len(values)) - 0.9 for row, values in group)


def _is_elapsed(row: Row, column: int) -> bool:
    return any(cell.strip() == "0" or is_time_span(cell.strip()) for cell in row.cells[column : column + 1])


def find_layout(head: list[Row], tail: list[Row], shape: Shape, reading: Reading, file: str) -> Layout:
    """`head` and `tail` are the first and last rows that are not blank; they may overlap."""
    finder = _HeaderFinder(head, shape, reading)
    header, start = finder.guess() if reading.header is None else finder.stated(reading.header, file)
    first = head[start].line
    footer = _footer([row for row in tail if row.line > first and not row.comment], shape)
    skipped = [row.line for row in head[:start] if not row.comment and row is not header]
    preamble = [line for line in skipped if header is None or line < header.line]
    notes = [f"skipped {on_lines(preamble)} above the table"] if preamble else []
    if units := skipped[len(preamble) :]:
        notes.append(f"skipped {on_lines(units)} under the header, as units or remarks")
    if footer:
        lines = on_lines([row.line for row in footer])
        notes.append(f"skipped {lines} below the table, from {quoted(_label(footer[0])[1])}")
    return Layout(header, first, footer[0].line - 1 if footer else tail[-1].line, shape, head[:start], notes)


@dataclass(frozen=True)
class _HeaderFinder:
    """Each method that finds a header gives it with the index of the first data row."""

    head: list[Row]
    shape: Shape
    reading: Reading

    def stated(self, line: int, file: str) -> tuple[Row | None, int]:
        if line == 0:
            return None, self._headerless_start(self._anchors()[0])
        header = next((row for row in self.head if row.line == line), None)
        below = (index for index, row in enumerate(self.head) if row.line > line and self._is_data(row))
        start = next(below, None)
        if header is None or start is None:
            message = f"dataset.header is {line}, but that line is empty or has no data under it."
            raise bad_data(message, "Count the file's lines from 1; 0 means no header.", file, line)
        return header, start

    def guess(self) -> tuple[Row | None, int]:
        """Prefer a header with an expected or time-like name: an instrument may list its settings first."""
        found = [self._above(anchor) for anchor in self._anchors()]
        while later := next(
            (i for i in range(1, len(found)) if self._follows_settings(found[:i], found[i])), 0
        ):
            found = found[later:]
        return next((pair for pair in found if pair[0] and self._is_known(pair[0])), found[0])

    def _follows_settings(self, earlier: list[tuple[Row | None, int]], pair: tuple[Row | None, int]) -> bool:
        """Whether a table of its own begins here, under rows that only list settings."""
        header, start = pair
        if len(earlier) > _MOST_PREAMBLE_TABLES or header is None or header.comment:
            return False
        if not self.shape.is_named_by(header) or any(
            row and row.filled[0] == header.filled[0] for row, _ in earlier
        ):
            return False
        runs = [list(takewhile(self._is_data, self.head[first:])) for _, first in earlier]
        apart = bool(runs[-1]) and header.line > runs[-1][-1].line + 1
        named = not is_keyed(self.head[start : start + 2]) and (apart or self._is_known(header))
        return named and all(len(run) == 1 or is_keyed(run) for run in runs)

    def _is_data(self, row: Row) -> bool:
        return not row.comment and not self.shape.is_text(row)

    def _anchors(self) -> list[int]:
        """The index of the first typical data row in each block. Rows of text separate the blocks."""
        anchors, searching = [], True
        for index, row in enumerate(self.head):
            if not row.comment and searching and self.shape.is_typical(row):
                anchors.append(index)
                searching = False
            elif not searching and not row.comment and self.shape.is_text(row):
                searching = True
        return anchors or [next(index for index, row in enumerate(self.head) if self._is_data(row))]

    def _above(self, anchor: int) -> tuple[Row | None, int]:
        start = anchor
        for index in reversed(range(anchor)):
            row = self.head[index]
            if row.comment:
                continue
            if self.shape.is_text(row):
                break
            if self._is_known(row) and self._is_numbered_header(row):
                return row, start
            start = index  # A sparse row, or one with a bad cell, is data and not preamble.
        if candidates := self._candidates(start):
            return max(candidates, key=self._merit), start
        start = self._headerless_start(anchor)
        previous = self.head[start - 1]
        numbered = start > 0 and self.shape.width > 2 and self._is_numbered_header(previous)
        return previous if numbered and not previous.comment else None, start

    def _headerless_start(self, anchor: int) -> int:
        start = anchor
        for index in reversed(range(anchor)):
            row = self.head[index]
            if row.comment:
                continue
            if self.shape.is_text(row) or len(row.cells) != self.shape.width or self._is_labelled(row):
                break
            start = index
        return start

    def _is_labelled(self, row: Row) -> bool:
        cell = row.cells[min(self.shape.values)].strip()
        return kind_of(cell) is Kind.TEXT and not any(character.isdigit() for character in cell)

    def _is_numbered_header(self, row: Row) -> bool:
        """As in `time,1,2,3` over the wells of a plate."""
        return self.shape.is_named_by(row) and self._fits(row) and self._is_labelled(row)

    def _fits(self, row: Row) -> bool:
        """Whether the row could be the header.

        A comment or a space-separated row needs exactly one word a column, or any sentence would pass.
        """
        if row.comment or self.reading.separator == " ":
            return len(row.cells) == self.shape.width and self.shape.is_named_by(row)
        return self.shape.is_named_by(row) or sum(bool(cell.strip()) for cell in row.cells) >= 2

    def _candidates(self, start: int) -> list[Row]:
        rows: list[Row] = []
        for row in reversed(self.head[:start]):
            if self._is_data(row) or sum(not seen.comment for seen in rows) == _MOST_HEADER_ROWS:
                break
            rows.append(row)
        return [row for row in rows if self.shape.is_text(row) and self._fits(row)]

    def _merit(self, row: Row) -> tuple[int, ...]:
        names = [tidy(cell) for cell in row.cells if cell.strip()]
        expected = all(fold(name) in self.reading.expected for name in names)
        units = all(map(is_unit, names)) and not expected
        full, distinct = self.shape.is_named_by(row), len(set(names)) == len(names)
        return not units, full, not row.comment, self._is_known(row), distinct, row.line

    def _is_known(self, row: Row) -> bool:
        names = (tidy(cell) for cell, kind in zip(row.cells, row.kinds, strict=True) if kind is Kind.TEXT)
        return any(
            time_rank(name) in (PLAINEST, CALENDAR_WORD) or fold(without_unit(name)) in self.reading.expected
            for name in names
        )


def is_keyed(rows: list[Row]) -> bool:
    """Whether each row begins with a name of its own, as a list of settings does."""
    return all(row.kinds[0] is Kind.TEXT for row in rows) and len({row.cells[0] for row in rows}) == len(rows)


def _has_missing_word(row: Row) -> bool:
    """`NaN,NaN` is a sample that is missing; `-,-` is a row of units or a rule."""
    return any(kind_of(cell) is Kind.GAP and cell.strip(" -–—") for cell in row.cells)


def _label(row: Row) -> tuple[int, str]:
    return next(((index, cell.strip()) for index, cell in enumerate(row.cells) if cell.strip()), (0, ""))


def _footer(tail: list[Row], shape: Shape) -> list[Row]:
    labels = Counter(_label(row) for row in tail)
    end = len(tail)
    while end and _is_footer(tail[end - 1], shape, labels):
        end -= 1
    return tail[end:]


def _is_footer(row: Row, shape: Shape, labels: Counter[tuple[int, str]]) -> bool:
    column, label = _label(row)
    if kind_of(label) is not Kind.TEXT or label.lstrip("+-.,")[:1].isdigit():
        return False
    if SUMMARY.fullmatch(label.rstrip(":. ")):
        return labels[column, label] == 1  # If it repeats, it is a trajectory's id.
    if shape.width == 1:
        return False  # A remark cannot be told from a bad cell.
    return shape.is_text(row) or (column in shape.values and len(row.cells) != shape.width)
