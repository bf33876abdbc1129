"""`dataset.transpose`: tables whose time runs along a row."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from node_cli.data.reading import MAX_CELLS, quoted, too_large
from node_cli.data.table.cells import Kind, is_number, kind_of
from node_cli.data.table.durations import is_time_span
from node_cli.data.table.layout import SUMMARY
from node_cli.data.table.names import CALENDAR_WORD, UNIT_WORD, fold, tidy, time_rank, unit_in, without_unit
from node_cli.data.table.raw import Merged, RawTable, Reading, Row, listed, on_lines
from node_cli.data.table.visits import repeated_times, untimed_visits
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, bad_config, bad_data

TIME, VALUE = "time", "value"  # The names of the columns that the file does not name.
_NO_TITLE = re.compile(r"^#|\b[0-9]")
_OF_CONDITIONS = re.compile(r"temp(?:\.|eratur|erature)?|t°.*|cycle(?:nr|no)?\.?|(?:study)?(?:day|week)s?")
_OF_LABELS = re.compile(
    r"(?:(?:well|sample|subject|patient|animal|series|variable|country|region|gene)s?|mouse|id|name|label)"
    r"(?:[-./]?(?:id|name|label|code|no\.?|number|#|region))?"
)


def transposed(rows: list[Row], reading: Reading, file: str, merged: Merged) -> RawTable:
    """`rows` are all that are not blank."""
    table = _Across.of(_to_read(rows, reading), reading, file)
    titles = [fold(title) for title in table.titles]
    by_row = reading.trajectory is not None and fold(str(reading.trajectory)) in titles
    by_row = by_row or table.has_labels_at(reading.trajectory)
    if by_row:
        of_labels = {column: lines for column, lines in merged.items() if column < len(titles)}
        raw = replace(table.as_trajectories(), merged=of_labels)
    else:
        raw = table.as_columns()
    if table.clock is None:
        return raw
    findings = [*untimed_visits(table.clock, table.rows, table.span, reading, file)]
    if reading.trajectory is None or by_row:  # Otherwise a row of ids tells equal times apart.
        findings += repeated_times(table.clock, rows, table.span, file)
    return replace(raw, findings=findings)


class _Visits(Row):
    """A row such as `Mouse,Day 0,Day 3`, which over a table that runs downward would be a header."""

    @cached_property
    def are_values(self) -> list[bool]:
        return [cell == "0" or is_time_span(cell) for cell in map(str.strip, self.cells)]


def _to_read(rows: list[Row], reading: Reading) -> list[Row]:
    def lists_visits(row: Row) -> bool:
        numbers = [
            cell.strip() for cell, kind in zip(row.cells, row.kinds, strict=True) if kind is Kind.VALUE
        ]
        return not reading.has_dt and numbers in ([], ["0"]) and sum(map(is_time_span, row.filled)) > 1

    kept = (row for row in rows if not row.comment)
    return [_Visits(row.line, row.cells, breaks=row.breaks) if lists_visits(row) else row for row in kept]


def rows_as_runs(key: str) -> str:
    return f"To make each row a trajectory, with its numbers in the column '{VALUE}', set {key}.trajectory=0."


def times_across(rows: list[Row], reading: Reading) -> Row | None:
    """The row that would be taken for the times, if it plainly is."""
    rows = _to_read(rows, reading)
    full = [row for row in rows if row.values > 2]
    found = _labelled_time(full, reading) or next(iter(full), None)
    if found is None or found is rows[-1] or not rises(found):
        return None
    above, below = rows[max(rows.index(found) - 1, 0)], rows[rows.index(found) + 1]
    if not above.values and len(above.filled) >= found.width and not _time_label(found, reading):
        return None  # It is the first row under a header, and rises by chance.
    is_labelled = Kind.TEXT in below.kinds[: _first_value(found)] or any(map(is_title, _labels(found)))
    return found if is_labelled or not any(map(is_number, found.filled)) else None


def is_title(label: str) -> bool:
    """Whether it heads a column of labels, as `Well` does, and is not one of them, as `Well 1` is."""
    return _OF_LABELS.fullmatch(fold(label)) is not None


def rises(row: Row) -> bool:
    """Whether its numbers do. Dates and durations are taken to."""
    cells = [cell.strip().replace(",", ".") for cell in row.cells if is_number(cell.strip())]
    numbers = [
        float(cell) for cell in cells if re.fullmatch(r"[-+]?[0-9]*\.?[0-9]*(?:[eE][-+]?[0-9]+)?", cell)
    ]
    return all(a < b for a, b in pairwise(numbers))


def _first_value(row: Row) -> int:
    return next((index for index, is_value in enumerate(row.are_values) if is_value), len(row.cells))


def _labels(row: Row) -> list[str]:
    return [tidy(cell) for cell in row.cells[: _first_value(row)]]


def _time_label(row: Row, reading: Reading) -> tuple[int, str] | None:
    """How surely one of the row's labels means the time, and that label."""
    if isinstance(reading.time, str):
        wanted = fold(reading.time)
        return next(((0, x) for x in _labels(row) if wanted in (fold(x), fold(without_unit(x)))), None)
    ranks = ((time_rank(label), label) for label in _labels(row))
    return min(((rank, label) for rank, label in ranks if rank is not None), default=None)


def _labelled_time(rows: list[Row], reading: Reading) -> Row | None:
    ranked = (
        (label[0], row.line, row) for row in rows if row.values > 1 and (label := _time_label(row, reading))
    )
    return min(ranked, default=(0, 0, None))[2]


@dataclass(frozen=True)
class _Across:
    file: str
    reading: Reading
    clock: Row | None  # The row of times.
    rows: list[Row]  # That one among them.
    span: range  # The columns with a time.
    notes: list[str]

    @classmethod
    def of(cls, every: list[Row], reading: Reading, file: str) -> "_Across":
        full = [row for row in every if row.values > 1]
        if not full:
            message = "No row has two or more values, so the time cannot run along one."
            raise bad_data(message, "Remove dataset.transpose, or set dataset.separator.", file)
        clock = None if reading.has_dt else _clock(every, reading, file)
        rows = _around(every, clock or full[0])
        if clock and (titled := _with_titles_above(clock, every, reading)):
            clock, rows = titled, [titled if row is clock else row for row in rows]
        span = _span(clock, rows, reading)
        notes = ["time runs along the rows" if clock is None else f"time runs along line {clock.line}"]
        if outside := [row.line for row in every if not rows[0].line <= row.line <= rows[-1].line]:
            notes.append(f"skipped {on_lines(outside)} around the table")
        if clock and (totals := [quoted(tidy(cell)) for cell in clock.cells[span.stop :] if cell.strip()]):
            notes.append(f"not times, and so not used: {listed(totals)}")
        table = cls(file, reading, clock, rows, span, notes)
        table.check()
        return table

    def check(self) -> None:
        if len(self.rows) * len(self.span) > MAX_CELLS:
            raise too_large(self.file, f"{MAX_CELLS:,} cells")
        width = self.span.stop if self.clock is None else self.clock.width
        for row in self.rows:
            unaligned = self.reading.separator == " " and row.width != width
            if row.width > width or unaligned:
                fix = "Give each row a cell for each time: NA for a gap, and quotes around spaces."
                message = f"This row has {row.width} cells, but the table has {width} columns."
                raise bad_data(message, fix, self.file, row.line)
            if self.clock and row is not self.clock and any(self.titles) and _labels(row) == self.titles:
                message = f"This row is labelled as the times on line {self.clock.line} are."
                raise bad_data(message, "Choose one table with dataset.block.", self.file, row.line)
        below = [row for row in self.rows if self.clock and row.line > self.clock.line]
        if (
            below
            and self.span.start
            and all(len(r.cells) < width and _first_value(r) < self.span.start for r in below)
        ):
            message = f"The rows have fewer cells than the {width} above, so their values may be shifted."
            raise bad_data(message, "Give each row a cell for each label and time.", self.file, below[0].line)

    @property
    def titles(self) -> list[str]:
        """Of the columns of labels."""
        return [] if self.clock is None else self.labels(self.clock)

    def has_labels_at(self, position: str | int | None) -> bool:
        """Whether it means that column of labels. It may also mean a row of ids, which would recur."""
        if self.clock is None or not isinstance(position, int) or position >= self.span.start:
            return False
        row = self.rows[position] if position < len(self.rows) else self.clock
        ids = self.text(row).split("\n")
        times = self.text(self.clock).split("\n")
        return len(set(times)) == len(times) or row is self.clock or len(set(ids)) == len(ids)

    def conditions(self, rows: list[Row]) -> list[Row]:
        """Those of the first rows that hold for the whole plate, as `Temp. [°C]` over its wells does."""
        names = [_joined(self.labels(row)) for row in rows]
        labels = ([*filter(None, self.labels(row))] for row in rows)
        count, has_unit = 0, [len(each) == 1 and bool(unit_in(each[0])) for each in labels]
        while count < len(rows) - 1 and (
            _OF_CONDITIONS.fullmatch(fold(without_unit(names[count])))
            or (has_unit[count] and not has_unit[-1])
        ):
            count += 1
        return rows[:count]

    def labels(self, row: Row) -> list[str]:
        return [*map(tidy, (row.cells + [""] * self.span.start)[: self.span.start])]

    def text(self, row: Row) -> str:
        cells = [cell.strip() for cell in row.cells[self.span.start : self.span.stop]]
        return "\n".join(cells + [""] * (len(self.span) - len(cells)))

    @property
    def time_name(self) -> str:
        assert self.clock is not None
        label = _time_label(self.clock, self.reading)
        return label[1] if label else TIME

    def as_columns(self) -> RawTable:
        """Each row is a column, and is known by any of its labels, or by all of them together."""
        labels = [self.labels(row) for row in self.rows]
        series = [each for each, row in zip(labels, self.rows, strict=True) if row is not self.clock]
        names = iter(_names(series))
        headers = [self.time_name if row is self.clock else next(names) for row in self.rows]
        aliases = [
            (name, column)
            for column, each in enumerate(labels)
            for name in ([*each, _joined(each)] if self.rows[column] is not self.clock else [])
            if kind_of(name) is Kind.TEXT
        ]
        lines = [np.broadcast_to(np.int64(row.line), len(self.span)) for row in self.rows]
        return RawTable(
            self.file,
            headers,
            [*map(self.text, self.rows)],
            lines[self.rows.index(self.clock) if self.clock else 0],
            self.notes,
            no_header="" if self.span.start else "The rows have no labels.",
            aliases=aliases,
            spare=frozenset([0] if self.clock is None and any(map(is_title, labels[0])) else []),
            cell_lines=dict(enumerate(lines)),
        )

    def as_trajectories(self) -> RawTable:
        """Each row is a trajectory, and its labels are columns."""
        assert self.clock is not None
        if self.reading.has_rows:
            message = "Rows cannot be chosen where each row of the file is a trajectory."
            raise bad_config("dataset.rows", message, "Remove it, and leave times out with dataset.ignore.")
        rows, notes, count = self.rows[self.rows.index(self.clock) + 1 :], list(self.notes), len(self.span)
        while rows and SUMMARY.fullmatch(_joined(self.labels(rows[-1]))):
            notes.append(f"skipped line {rows.pop().line} (a summary)")
        if headings := [row.line for row in rows if len(row.filled) == 1 and any(r.values for r in rows)]:
            notes.append(f"skipped {on_lines(headings)} (a label and no values)")
            rows = [row for row in rows if len(row.filled) > 1]
        shared = self.conditions(rows)
        rows, names = rows[len(shared) :], [_joined(self.labels(row)) for row in shared]
        if shared:
            notes.append(f"no trajectory, but a column that all share: {listed([*map(quoted, names)])}")
        labels = zip(*map(self.labels, rows), strict=True)
        texts = ["\n".join("\n".join([cell] * count) for cell in column) for column in labels]
        texts += ["\n".join([self.text(self.clock)] * len(rows)), "\n".join(map(self.text, rows))]
        texts += ["\n".join([self.text(row)] * len(rows)) for row in shared]
        lines = np.repeat(np.array([row.line for row in rows], np.int64), count)
        titles = ["" if title == self.time_name else title for title in self.titles]
        across = {len(titles): self.clock} | dict(enumerate(shared, len(titles) + 2))
        notes.append(f"each row is a trajectory, with its values in the column '{VALUE}'")
        return RawTable(
            self.file,
            [*titles, self.time_name, VALUE, *names],
            texts,
            lines,
            notes,
            cell_lines={c: np.broadcast_to(np.int64(row.line), len(lines)) for c, row in across.items()},
            spare=frozenset([*range(len(titles)), *across]),
        )


def _clock(every: list[Row], reading: Reading, file: str) -> Row:
    """The row of times, among those with several values."""
    full = [row for row in every if row.values > 1]
    if reading.header:
        found = next((row for row in full if row.line == reading.header), None)
    elif isinstance(reading.time, int):
        found = full[reading.time] if reading.time < len(full) else None
    else:
        found = _guessed_clock(full, reading)
    if found is None:
        message, fix = _no_clock(every, full, reading)
        raise DiagnosticError(Diagnostic(Code.BAD_DATA, message, fix, file=file, key="dataset.time"))
    return found


def _no_clock(every: list[Row], full: list[Row], reading: Reading) -> tuple[str, str]:
    """A message and its fix."""
    above = (row for row in every if row.next_line == full[0].line)
    if len(visits := [quoted(x) for row in above for x in row.filled if re.search("[0-9]", x)]) > 1:
        fix = "If they are, write them as numbers or as Day 3. If not, set dataset.time to the row of times."
        return f"The headers {listed(visits, 3)} cannot be read as times.", fix
    labels = listed([quoted(_joined(_labels(row))) for row in full if any(_labels(row))])
    message = "No row is plainly the time." + f" The rows are {labels}." * bool(labels)
    if reading.trajectory is not None and not any(_has_ids(row, reading) for row in every):
        message += f" Nor does dataset.trajectory, {quoted(str(reading.trajectory))}, begin any row."
    fix = "Set dataset.time to its label or its position from 0, or dataset.dt to the time between columns."
    return message, fix


def _with_titles_above(clock: Row, every: list[Row], reading: Reading) -> Row | None:
    """In a header of two rows, the upper may have the titles of the labels, the id's among them."""
    above = next((row for row in every if row.next_line == clock.line and not row.values), None)
    if above is None or _has_ids(clock, reading) or not _has_ids(above, reading):
        return None
    titles = [own or other for own, other in zip(_labels(clock), above.cells, strict=False)]
    return replace(clock, cells=[*titles, *clock.cells[len(titles) :]])


def _guessed_clock(full: list[Row], reading: Reading) -> Row | None:
    widest = max(row.width for row in full)
    index, first = next((index, row) for index, row in enumerate(full) if row.width == widest)
    heading = first if _is_heading(first, full[index + 1 :], reading) else None
    is_apart = heading and index > 0 and first.line > full[index - 1].line + 1  # From a preamble.
    labelled = _labelled_time(full[index:] if is_apart else full, reading)
    label = labelled and _time_label(labelled, reading)
    under = next((row for row in full if labelled and row.line == labelled.next_line), None)
    if label and label[0] == CALENDAR_WORD and isinstance(under, _Visits) and _has_ids(under, reading):
        return under  # The dates only say when those visits were.
    if heading and labelled is not heading and label and label[0] >= UNIT_WORD:
        return None  # `T` may be a temperature, and `Day` a label.
    return labelled or heading


def _has_ids(row: Row, reading: Reading) -> bool:
    return reading.trajectory is not None and fold(str(reading.trajectory)) in map(fold, _labels(row))


def _is_heading(row: Row, below: list[Row], reading: Reading) -> bool:
    """Whether it begins with the titles of the labels below it, and not with the label of its own values."""
    labels = _labels(row)
    if not any(is_number(cell.strip()) for cell in row.cells):
        return True  # Dates or durations.
    if _has_ids(row, reading):
        return True
    recurs = any(a and a == b for other in below for a, b in zip(labels, _labels(other), strict=False))
    titled = any(map(is_title, labels)) or (len(labels) > 2 and not recurs)
    return bool(labels) and (titled or not labels[0]) and rises(row)


def _around(every: list[Row], anchor: Row) -> list[Row]:
    """The table's rows: those as wide that lie just above this one, and all below but closing remarks."""
    first, end = every.index(anchor), len(every)
    while first and every[first - 1].line == every[first].line - 1:
        if every[first - 1].width != anchor.width or _first_value(every[first - 1]) < _first_value(anchor):
            break
        first -= 1
    last = max(index for index, row in enumerate(every) if row.values > 1)
    while last + 1 < end and every[last + 1].line == every[last].line + 1 and _is_series(every[last + 1]):
        last += 1
    return every[first : last + 1]


def _is_series(row: Row) -> bool:
    """Even one whose few values are misspelt, which is then refused and not taken for a remark."""
    cells = row.filled[1:]
    return bool(row.values) or any(kind_of(x) is Kind.GAP or re.fullmatch(r"[#0-9]\S*", x) for x in cells)


def _span(clock: Row | None, rows: list[Row], reading: Reading) -> range:
    """A time that is empty or misspelt stays inside, so that it is refused and not taken for a label."""
    if clock is None:
        labelled = any(row.kinds[0] is Kind.TEXT for row in rows)
        start = max(int(labelled), min(map(_first_value, rows)))
        return range(start, max(row.width for row in rows))

    start, end, label = _first_value(clock), clock.width, _time_label(clock, reading)
    after_label = range(_labels(clock).index(label[1]) + 1 if label else start, start)

    def is_label(column: int) -> bool:
        cell = clock.cells[column].strip()
        doubtful = kind_of(cell) is Kind.GAP or column in after_label or _NO_TITLE.search(cell)
        has_values = any(row.are_values[column : column + 1] == [True] for row in rows)
        return not clock.are_values[column] and not (doubtful and has_values)

    while start > 1 and not is_label(start - 1):
        start -= 1
    while is_label(end - 1):
        end -= 1
    return range(start, end)


def _joined(labels: list[str]) -> str:
    return "/".join(label for label in labels if kind_of(label) is Kind.TEXT)


def _names(labels: list[list[str]]) -> list[str]:
    """The first column of labels that tells the rows apart, or else all the text in them."""
    for column in zip(*labels, strict=True):
        if all(column) and len(set(column)) == len(column):
            return list(column)
    return [_joined(each) or "".join(each[:1]) for each in labels]
