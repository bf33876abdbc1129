"""One file's table as text cells, before any column has a role or a type."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, overload

import numpy as np
from numpy.typing import NDArray

from node_cli.data.dataset import Floats
from node_cli.data.elements import abridged
from node_cli.data.reading import quoted
from node_cli.data.table.cells import MISSING_WORDS, Kind, kind_of
from node_cli.data.table.durations import is_duration
from node_cli.data.table.names import fold, time_unit_of, without_unit
from node_cli.diagnostic import Diagnostic, DiagnosticError, bad_data

Indices = NDArray[np.int64]
Merged = Mapping[int, Collection[int]]  # By column, the lines where a workbook merges it with the cell above.
_OF_UNITS = re.compile(r"(.*?)[-.]?(?:units?|uom|einheit)|units?(?:of)?(.+)")


@dataclass(frozen=True)
class Reading:
    """The settings that decide how a file is cut into cells. None means: work it out."""

    separator: str | None = None
    decimal: str | None = None  # "." or ",".
    encoding: str | None = None
    sheet: str | int | None = None
    header: int | None = None
    missing: frozenset[str] = frozenset()  # The user's words for a gap, in lower case.
    expected: frozenset[str] = frozenset()  # Folded names from the config, which help to spot the header.
    transpose: bool = False
    block: int | str | None = None
    settings: frozenset[str] = frozenset()  # The inputs and covariates, which a block's title may give.
    trajectory: str | int | None = None  # In a transposed table, it may title a column of labels.
    has_rows: bool = False
    # The rest is for a file of arrays, whose rows and columns depend on what is asked of it.
    axes: tuple[tuple[str | None, tuple[str, ...]], ...] = ()  # By an array's name, or None for any.
    time: str | int | None = None
    has_dt: bool = False
    renamed: tuple[tuple[str, str], ...] = ()  # A name in the file, and the model's name for it.
    everything: bool = False


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]
    comment: bool = False  # Then the cells are what follows the marker.
    breaks: int = 0  # Line breaks inside its quoted cells.

    @property
    def next_line(self) -> int:
        return self.line + self.breaks + 1

    @cached_property
    def kinds(self) -> list[Kind]:
        return [*map(kind_of, self.cells)]

    @cached_property
    def are_values(self) -> list[bool]:
        """With durations, which have the kind of text because a header or an id may look like one."""
        pairs = zip(self.cells, self.kinds, strict=True)
        return [
            kind is Kind.VALUE or (kind is Kind.TEXT and is_duration(cell.strip())) for cell, kind in pairs
        ]

    @cached_property
    def values(self) -> int:
        return sum(self.are_values)

    @cached_property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @cached_property
    def width(self) -> int:
        """As far as the last cell that is not empty."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell.strip()), default=0)


class Sheet(Protocol):
    """A text file or a worksheet. `lines` are those to look at, or None for all."""

    file: str
    notes: list[str]

    @property
    def elapsed(self) -> frozenset[str]: ...

    @property
    def merged(self) -> Merged: ...

    @property
    def separator(self) -> str | None: ...

    @property
    def decimal(self) -> str | None: ...

    def rows(self, lines: list[int] | None) -> Iterator[Row]:
        """Those that are not blank."""

    def table(self, lines: list[int] | None) -> RawTable: ...


class NumberTexts(Sequence[str]):
    """Columns of numbers as a raw table's texts, written out only if an id or a message needs one."""

    def __init__(self, values: Floats) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    @overload
    def __getitem__(self, column: int) -> str: ...
    @overload
    def __getitem__(self, column: slice) -> Sequence[str]: ...
    def __getitem__(self, column: int | slice) -> str | Sequence[str]:
        if isinstance(column, slice):
            return NumberTexts(self.values[column])
        return "\n".join("" if math.isnan(x) else repr(x) for x in self.values[column].tolist())


@dataclass(frozen=True)
class RawTable:
    file: str
    headers: list[str]  # Empty where a column has no name.
    # Each column's cells joined by newlines, which takes far less memory than a string a cell.
    texts: Sequence[str]
    lines: Indices
    notes: list[str] = field(default_factory=list)
    separator: str | None = None
    decimal: str | None = None  # Set for Excel and Parquet, whose numbers we wrote out.
    no_header: str = ""  # Why the columns have no names, if they have none.
    ids: int | None = None  # The column that numbers an axis of trajectories, in a file of arrays.
    label: str = ""  # What tells it from the other tables that are read from its file.
    aliases: Sequence[tuple[str, int]] = ()  # Further names of columns, as from a header's second row.
    spare: frozenset[int] = frozenset()  # Columns that are no measurements, even if they are numbers.
    durations: frozenset[int] = frozenset()  # Columns whose type says that their numbers are seconds.
    instants: frozenset[int] = frozenset()  # Likewise, with seconds since 1970.
    cell_lines: Mapping[int, Indices] = field(default_factory=dict)  # Where they are not their row's.
    units: Mapping[int, str] = field(default_factory=dict)  # From a row of units, or an array's attribute.
    elapsed: frozenset[str] = frozenset()  # Cells such as 0:30:00 that a workbook formats as durations.
    merged: Merged = field(default_factory=dict)
    findings: Sequence[Diagnostic] = ()  # On what was left out or pooled in making the table.

    @property
    def numbers(self) -> Floats | None:
        """A row for each column, if the file holds numbers and not text."""
        return self.texts.values if isinstance(self.texts, NumberTexts) else None

    def __len__(self) -> int:
        return len(self.lines)

    def cells(self, column: int) -> list[str]:
        return self.texts[column].split("\n")

    def first_cells(self, column: int) -> list[str]:
        """Those that are not empty, to see what a column of text holds."""
        return [] if self.numbers is not None else [*filter(None, self.texts[column][:2000].split("\n"))]

    def labels(self, column: int) -> list[str]:
        """As a workbook shows them. `cells` has a merged value once, or a dose would count twice."""
        cells, merged = self.cells(column), self.merged.get(column, ())
        for row, line in enumerate(self.lines.tolist() if merged else ()):
            if row and line in merged:
                cells[row] = cells[row - 1]
        return cells

    def unmerged(self, columns: Collection[int]) -> RawTable:
        """With the `labels` of these columns as their cells."""
        if not (chosen := self.merged.keys() & set(columns)):
            return self
        texts = ["\n".join(self.labels(c)) if c in chosen else text for c, text in enumerate(self.texts)]
        return replace(self, texts=texts)

    def title(self, column: int) -> str:
        return self.headers[column] or f"column_{column}"

    def as_key(self, column: int) -> str:
        """For a suggested override: its header if that needs no quotes, or else its position."""
        return self.headers[column] if self.headers[column].isidentifier() else str(column)

    def shown(self, column: int) -> str:
        """For a message, in which another of its names says more than its position."""
        names = (name for name, other in self.aliases if other == column)
        return self.headers[column] or next(names, self.title(column))

    @cached_property
    def unit_columns(self) -> dict[int, int]:
        """For a column such as `dose`, the one such as `dose_unit`."""
        if self.numbers is not None:
            return {}
        titles = [fold(without_unit(header)) for header in self.headers]
        matches = ((column, _OF_UNITS.fullmatch(title)) for column, title in enumerate(titles))
        owners = {match[1] or match[2]: column for column, match in matches if match}
        return {column: owners[title] for column, title in enumerate(titles) if title in owners}

    def units_beside(self, column: int) -> list[str]:
        if column not in self.unit_columns:
            return []
        pairs = zip(self.cells(self.unit_columns[column]), self.cells(column), strict=True)
        units = dict.fromkeys(unit for unit, cell in pairs if cell.lower() not in MISSING_WORDS)
        return [unit for unit in units if kind_of(unit) is Kind.TEXT]

    def time_units(self, column: int) -> list[str]:
        """All that are stated: in the header, under it, in an attribute or in a column of units."""
        others = [self.units.get(column, "").partition(" since ")[0], *self.units_beside(column)]
        titles = [self.headers[column], *(f"t ({unit})" for unit in others)]
        return [*dict.fromkeys(filter(None, map(time_unit_of, titles)))]

    def present(self) -> list[int]:
        """The columns with a header or a cell. A trailing separator makes one with neither."""
        return [column for column, header in enumerate(self.headers) if header or self.texts[column].strip()]

    def cut(self, first: int, end: int) -> RawTable:
        if self.numbers is not None:
            return replace(self, texts=NumberTexts(self.numbers[:, first:end]), lines=self.lines[first:end])
        texts = ["\n".join(self.cells(column)[first:end]) for column in range(len(self.texts))]
        cell_lines = {column: lines[first:end] for column, lines in self.cell_lines.items()}
        return replace(self, texts=texts, lines=self.lines[first:end], cell_lines=cell_lines)

    def of_columns(self, columns: list[int]) -> RawTable:
        """Without the empty rows at their end."""
        headers, texts = [self.headers[c] for c in columns], [self.texts[c] for c in columns]
        aliases = [(name, columns.index(column)) for name, column in self.aliases if column in columns]
        count = max(text.rstrip("\n").count("\n") + 1 for text in texts)
        units = {new: self.units[old] for new, old in enumerate(columns) if old in self.units}
        merged = {new: self.merged[old] for new, old in enumerate(columns) if old in self.merged}
        table = replace(self, headers=headers, texts=texts, aliases=aliases, units=units, merged=merged)
        return table.cut(0, count)

    def bad_cell(self, row: int, column: int, problem: str, fix: str) -> DiagnosticError:
        """`problem` continues the sentence "Column 'x' has '12a', ..."."""
        cell = self.cells(column)[row]
        content = f"has {quoted(cell)}" if cell else "is empty"
        message = f"Column {quoted(self.shown(column))} {content}, {problem}."
        return bad_data(message, fix, self.file, int(self.cell_lines.get(column, self.lines)[row]))


def listed(items: Sequence[object], limit: int = 8) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more


def listed_headers(headers: Sequence[str]) -> str:
    return listed([quoted(header) for header in abridged(headers)], 12)


def on_lines(lines: Sequence[int]) -> str:
    if len(lines) > 2 and lines[-1] - lines[0] == len(lines) - 1:
        return f"lines {lines[0]}-{lines[-1]}"
    return f"line{'s' * (len(lines) > 1)} {listed(lines, 3)}"


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
