"""Finding the row of times in a table whose time runs along a row, and the columns that it heads."""

import re
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from node_cli.data.reading import quoted
from node_cli.data.table.cells import Kind, is_number, kind_of
from node_cli.data.table.durations import is_time_span
from node_cli.data.table.names import CALENDAR_WORD, UNIT_WORD, fold, tidy, time_rank, without_unit
from node_cli.data.table.raw import Reading, Row, listed
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError

_NO_TITLE = re.compile(r"^#|\b[0-9]")
_OF_LABELS = re.compile(
    r"(?:(?:well|sample|subject|patient|animal|series|variable|country|region|gene)s?|mouse|id|name|label)"
    r"(?:[-./]?(?:id|name|label|code|no\.?|number|#|region))?"
)


class _Visits(Row):
    """A row such as `Mouse,Day 0,Day 3`, which over a table that runs downward would be a header."""

    @cached_property
    def are_values(self) -> list[bool]:
        return [cell == "0" or is_time_span(cell) for cell in map(str.strip, self.cells)]


def with_visits(rows: list[Row], reading: Reading) -> list[Row]:
    def lists_visits(row: Row) -> bool:
        numbers = [
            cell.strip() for cell, kind in zip(row.cells, row.kinds, strict=True) if kind is Kind.VALUE
        ]
        return not reading.has_dt and numbers in ([], ["0"]) and sum(map(is_time_span, row.filled)) > 1

    kept = (row for row in rows if not row.comment)
    return [_Visits(row.line, row.cells, breaks=row.breaks) if lists_visits(row) else row for row in kept]


def times_across(rows: list[Row], reading: Reading) -> Row | None:
    """The row that would be taken for the times, if it plainly is."""
    rows = with_visits(rows, reading)
    full = [row for row in rows if row.values > 2]
    found = _labelled_time(full, reading) or next(iter(full), None)
    if found is None or found is rows[-1] or not rises(found):
        return None
    above, below = rows[max(rows.index(found) - 1, 0)], rows[rows.index(found) + 1]
    if not above.values and len(above.filled) >= found.width and not time_label(found, reading):
        return None  # It is the first row under a header, and rises by chance.
    is_labelled = Kind.TEXT in below.kinds[: first_value(found)] or any(map(is_title, leading_labels(found)))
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


def first_value(row: Row) -> int:
    return next((index for index, is_value in enumerate(row.are_values) if is_value), len(row.cells))


def leading_labels(row: Row) -> list[str]:
    return [tidy(cell) for cell in row.cells[: first_value(row)]]


def time_label(row: Row, reading: Reading) -> tuple[int, str] | None:
    """How surely one of the row's labels means the time, and that label."""
    if isinstance(reading.time, str):
        wanted = fold(reading.time)
        return next(((0, x) for x in leading_labels(row) if wanted in (fold(x), fold(without_unit(x)))), None)
    ranks = ((time_rank(label), label) for label in leading_labels(row))
    return min(((rank, label) for rank, label in ranks if rank is not None), default=None)


def _labelled_time(rows: list[Row], reading: Reading) -> Row | None:
    ranked = (
        (label[0], row.line, row) for row in rows if row.values > 1 and (label := time_label(row, reading))
    )
    return min(ranked, default=(0, 0, None))[2]


def find_clock(every: list[Row], reading: Reading, file: str) -> Row:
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
    labels = listed([quoted(joined_labels(leading_labels(row))) for row in full if any(leading_labels(row))])
    message = "No row is plainly the time." + f" The rows are {labels}." * bool(labels)
    if reading.trajectory is not None and not any(_has_ids(row, reading) for row in every):
        message += f" Nor does dataset.trajectory, {quoted(str(reading.trajectory))}, begin any row."
    fix = "Set dataset.time to its label or its position from 0, or dataset.dt to the time between columns."
    return message, fix


def with_titles_above(clock: Row, every: list[Row], reading: Reading) -> Row | None:
    """In a header of two rows, the upper may have the titles of the labels, the id's among them."""
    above = next((row for row in every if row.next_line == clock.line and not row.values), None)
    if above is None or _has_ids(clock, reading) or not _has_ids(above, reading):
        return None
    titles = [own or other for own, other in zip(leading_labels(clock), above.cells, strict=False)]
    return replace(clock, cells=[*titles, *clock.cells[len(titles) :]])


def _guessed_clock(full: list[Row], reading: Reading) -> Row | None:
    widest = max(row.width for row in full)
    index, first = next((index, row) for index, row in enumerate(full) if row.width == widest)
    heading = first if _is_heading(first, full[index + 1 :], reading) else None
    is_apart = heading and index > 0 and first.line > full[index - 1].line + 1  # From a preamble.
    labelled = _labelled_time(full[index:] if is_apart else full, reading)
    label = labelled and time_label(labelled, reading)
    under = next((row for row in full if labelled and row.line == labelled.next_line), None)
    if label and label[0] == CALENDAR_WORD and isinstance(under, _Visits) and _has_ids(under, reading):
        return under  # The dates only say when those visits were.
    if heading and labelled is not heading and label and label[0] >= UNIT_WORD:
        return None  # `T` may be a temperature, and `Day` a label.
    return labelled or heading


def _has_ids(row: Row, reading: Reading) -> bool:
    return reading.trajectory is not None and fold(str(reading.trajectory)) in map(fold, leading_labels(row))


def _is_heading(row: Row, below: list[Row], reading: Reading) -> bool:
    """Whether it begins with the titles of the labels below it, and not with the label of its own values."""
    labels = leading_labels(row)
    if not any(is_number(cell.strip()) for cell in row.cells):
        return True  # Dates or durations.
    if _has_ids(row, reading):
        return True
    recurs = any(a and a == b for other in below for a, b in zip(labels, leading_labels(other), strict=False))
    titled = any(map(is_title, labels)) or (len(labels) > 2 and not recurs)
    return bool(labels) and (titled or not labels[0]) and rises(row)


def timed_span(clock: Row | None, rows: list[Row], reading: Reading) -> range:
    """A time that is empty or misspelt stays inside, so that it is refused and not taken for a label."""
    if clock is None:
        labelled = any(row.kinds[0] is Kind.TEXT for row in rows)
        start = max(int(labelled), min(map(first_value, rows)))
        return range(start, max(row.width for row in rows))

    start, end, label = first_value(clock), clock.width, time_label(clock, reading)
    after_label = range(leading_labels(clock).index(label[1]) + 1 if label else start, start)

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


def joined_labels(labels: list[str]) -> str:
    return "/".join(label for label in labels if kind_of(label) is Kind.TEXT)
