"""One file's table as text cells, before any column has a role or a type."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import overload

import numpy as np
from numpy.typing import NDArray

from node_cli.data.dataset import Floats
from node_cli.data.elements import abridged
from node_cli.data.reading import quoted
from node_cli.data.table.cells import Kind, kind_of
from node_cli.diagnostic import DiagnosticError, bad_data

Indices = NDArray[np.int64]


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
    # The rest is for a file of arrays, whose rows and columns depend on what is asked of it.
    axes: tuple[
        tuple[str | None, tuple[str, ...]], ...
    ] = ()  # An array's name, or None for any, and its axes.
    time: str | int | None = None
    has_dt: bool = False
    renamed: tuple[tuple[str, str], ...] = ()  # A name in the file, and the model's name for it.
    everything: bool = False


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]
    comment: bool = False  # Then the cells are what follows the marker.

    @cached_property
    def kinds(self) -> list[Kind]:
        return [*map(kind_of, self.cells)]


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

    @property
    def numbers(self) -> Floats | None:
        """A row for each column, if the file holds numbers and not text."""
        return self.texts.values if isinstance(self.texts, NumberTexts) else None

    def __len__(self) -> int:
        return len(self.lines)

    def cells(self, column: int) -> list[str]:
        return self.texts[column].split("\n")

    def title(self, column: int) -> str:
        return self.headers[column] or f"column_{column}"

    def present(self) -> list[int]:
        """The columns with a header or a cell. A trailing separator makes one with neither."""
        return [column for column, header in enumerate(self.headers) if header or self.texts[column].strip()]

    def cut(self, first: int, end: int) -> RawTable:
        if self.numbers is not None:
            return replace(self, texts=NumberTexts(self.numbers[:, first:end]), lines=self.lines[first:end])
        texts = ["\n".join(self.cells(column)[first:end]) for column in range(len(self.texts))]
        return replace(self, texts=texts, lines=self.lines[first:end])

    def bad_cell(self, row: int, column: int, problem: str, fix: str) -> DiagnosticError:
        """`problem` continues the sentence "Column 'x' has '12a', ..."."""
        cell = self.cells(column)[row]
        content = f"has {quoted(cell)}" if cell else "is empty"
        message = f"Column {quoted(self.title(column))} {content}, {problem}."
        return bad_data(message, fix, self.file, int(self.lines[row]))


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
