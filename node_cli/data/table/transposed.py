"""`dataset.transpose`: tables whose time runs along a row."""

import re
from dataclasses import dataclass, replace

import numpy as np

from node_cli.data.reading import MAX_CELLS, quoted, too_large
from node_cli.data.table.cells import Kind, kind_of
from node_cli.data.table.layout import SUMMARY
from node_cli.data.table.names import fold, tidy, unit_in, without_unit
from node_cli.data.table.raw import Merged, RawTable, Reading, Row, listed, on_lines
from node_cli.data.table.time_row import (
    find_clock,
    first_value,
    is_title,
    joined_labels,
    leading_labels,
    time_label,
    timed_span,
    with_titles_above,
    with_visits,
)
from node_cli.data.table.visits import repeated_times, untimed_visits
from node_cli.diagnostic import bad_config, bad_data

TIME, VALUE = "time", "value"  # The names of the columns that the file does not name.
_OF_CONDITIONS = re.compile(r"temp(?:\.|eratur|erature)?|t°.*|cycle(?:nr|no)?\.?|(?:study)?(?:day|week)s?")


def transposed(rows: list[Row], reading: Reading, file: str, merged: Merged) -> RawTable:
    """`rows` are all that are not blank."""
    table = _Across.of(with_visits(rows, reading), reading, file)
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


def rows_as_runs(key: str) -> str:
    return f"To make each row a trajectory, with its numbers in the column '{VALUE}', set {key}.trajectory=0."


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
        clock = None if reading.has_dt else find_clock(every, reading, file)
        rows = _around(every, clock or full[0])
        if clock and (titled := with_titles_above(clock, every, reading)):
            clock, rows = titled, [titled if row is clock else row for row in rows]
        span = timed_span(clock, rows, reading)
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
            if (
                self.clock
                and row is not self.clock
                and any(self.titles)
                and leading_labels(row) == self.titles
            ):
                message = f"This row is labelled as the times on line {self.clock.line} are."
                raise bad_data(message, "Choose one table with dataset.block.", self.file, row.line)
        below = [row for row in self.rows if self.clock and row.line > self.clock.line]
        if (
            below
            and self.span.start
            and all(len(r.cells) < width and first_value(r) < self.span.start for r in below)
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
        names = [joined_labels(self.labels(row)) for row in rows]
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
        label = time_label(self.clock, self.reading)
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
            for name in ([*each, joined_labels(each)] if self.rows[column] is not self.clock else [])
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
        while rows and SUMMARY.fullmatch(joined_labels(self.labels(rows[-1]))):
            notes.append(f"skipped line {rows.pop().line} (a summary)")
        headings = {row.line for row in rows if len(row.filled) == 1 and row.width <= self.span.start}
        if 0 < len(headings) < len(rows):
            notes.append(f"skipped {on_lines(sorted(headings))} (a label and no values)")
            rows = [row for row in rows if row.line not in headings]
        shared = self.conditions(rows)
        rows, names = rows[len(shared) :], [joined_labels(self.labels(row)) for row in shared]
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


def _around(every: list[Row], anchor: Row) -> list[Row]:
    """The table's rows: those as wide that lie just above this one, and all below but closing remarks."""
    first, end = every.index(anchor), len(every)
    while first and every[first - 1].line == every[first].line - 1:
        if every[first - 1].width != anchor.width or first_value(every[first - 1]) < first_value(anchor):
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


def _names(labels: list[list[str]]) -> list[str]:
    """The first column of labels that tells the rows apart, or else all the text in them."""
    for column in zip(*labels, strict=True):
        if all(column) and len(set(column)) == len(column):
            return list(column)
    return [joined_labels(each) or "".join(each[:1]) for each in labels]
