"""One file's table as text cells, before any column has a role or a type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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


class Row(NamedTuple):
    line: int
    cells: list[str]
    comment: bool = False  # Then the cells are what follows the marker.


@dataclass(frozen=True)
class RawTable:
    file: str
    headers: list[str]  # Empty where a column has no name.
    # Each column's cells joined by newlines, which takes far less memory than a string a cell.
    texts: list[str]
    lines: Indices
    notes: list[str] = field(default_factory=list)
    separator: str | None = None
    decimal: str | None = None  # Set for Excel and Parquet, whose numbers we wrote out.
    no_header: str = ""  # Why the columns have no names, if they have none.

    def __len__(self) -> int:
        return len(self.lines)

    def cells(self, column: int) -> list[str]:
        return self.texts[column].split("\n")

    def title(self, column: int) -> str:
        return self.headers[column] or f"column_{column}"

    def present(self) -> list[int]:
        """The columns with a header or a cell. A trailing separator makes one with neither."""
        return [column for column, text in enumerate(self.texts) if self.headers[column] or text.strip()]

    def cut(self, first: int, end: int) -> RawTable:
        texts = ["\n".join(self.cells(column)[first:end]) for column in range(len(self.texts))]
        return replace(self, texts=texts, lines=self.lines[first:end])

    def bad_cell(self, row: int, column: int, problem: str, fix: str) -> DiagnosticError:
        """`problem` continues the sentence "Column 'x' has '12a', ..."."""
        cell = self.cells(column)[row]
        content = f"has {quoted(cell)}" if cell else "is empty"
        message = f"Column {quoted(self.title(column))} {content}, {problem}."
        return bad_data(message, fix, self.file, int(self.lines[row]))


def quoted(text: str) -> str:
    """Users' text for a message: short, and with control characters spelt out."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(items: Sequence[object], limit: int = 8) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more


def listed_headers(headers: Sequence[str]) -> str:
    return listed([quoted(header) for header in headers], 12)


def on_lines(lines: Sequence[int]) -> str:
    if len(lines) > 2 and lines[-1] - lines[0] == len(lines) - 1:
        return f"lines {lines[0]}-{lines[-1]}"
    return f"line{'s' * (len(lines) > 1)} {listed(lines, 3)}"


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
