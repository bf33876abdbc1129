"""Columns of text as numbers, under the decimal mark that the file's cells show."""

import copy
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from node_cli.data.dataset import CENSORING_MARKS, Floats
from node_cli.data.reading import quoted
from node_cli.data.table.cells import CENSORED, MISSING_WORDS, is_limit, is_number, plain
from node_cli.data.table.raw import RawTable, counted, listed

Mask = NDArray[np.bool_]
_OTHER_MARK = {".": ",", ",": "."}
_TRUTH = {"true": 1.0, "false": 0.0}
_EITHER = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"  # Such as 1,234: a fraction, or grouped thousands.
_AMBIGUOUS = re.compile(rf"^{_EITHER}$", re.MULTILINE)


def _grouped(mark: str) -> str:
    return rf"[+-]?[1-9]\d{{0,2}}(?:[{_OTHER_MARK[mark]} ']\d{{3}})+(?:[{mark}]\d*)?"


_GROUPED = {mark: re.compile(rf"^{_grouped(mark)}$", re.MULTILINE) for mark in ".,"}
_EVIDENCE = {
    mark: re.compile(
        rf"^(?!{_EITHER}$)(?=.*[.,])(?:[+-]?\d*[{mark}]\d+(?:[eEdD][+-]?\d+)?|{_grouped(mark)})$",
        re.MULTILINE,
    )
    for mark in ".,"
}


def evident_mark(text: str) -> str | None:
    """The decimal mark of a column's cells, one on each line; the commoner where they disagree."""
    marks = [mark for mark in ".," if _shows(text, mark)]
    if len(marks) == 2:
        return max(marks, key=lambda mark: len(_EVIDENCE[mark].findall(text)))
    return marks[0] if marks else None


def _shows(text: str, mark: str) -> bool:
    possible = mark in text or re.search(rf"[{_OTHER_MARK[mark]}]\d{{3}}[{_OTHER_MARK[mark]}]", text)
    return bool(possible and _EVIDENCE[mark].search(text))


@dataclass(frozen=True)
class Parsed:
    values: Floats  # NaN where a cell is missing or bad.
    bad: Mask
    mark: str
    censoring: Floats | None = None  # Each cell's code for a sign such as <, if any cell has one.


class NumberReader:
    """Reads columns of `raw`, which is some rows of `whole`, and appends its decisions to `notes`."""

    def __init__(
        self, raw: RawTable, whole: RawTable, decimal: str | None, missing: Sequence[Any], notes: list[str]
    ) -> None:
        self.raw, self.whole, self.notes = raw, whole, notes
        self.decimal = decimal or raw.decimal
        self.gaps = MISSING_WORDS | {str(word).strip().lower() for word in missing}
        self.placeholders = [_number(str(word)) for word in missing]
        self._glances: dict[int, Floats] = {}

    def quiet(self) -> "NumberReader":
        """The same, with notes of its own."""
        other = copy.copy(self)
        other.notes = []
        return other

    def glance(self, column: int) -> Floats:
        """The numbers of a column that may not be in use. It notes and refuses nothing."""
        if column not in self._glances:
            reader = self.quiet()
            reader.decimal = self.decimal or evident_mark(plain(self.raw.texts[column])) or "."
            self._glances[column] = reader.parse(column, placeholders=False).values
        return self._glances[column]

    def is_numeric(self, column: int) -> bool:
        """Whether it is mostly numbers, so that one bad cell is reported and does not drop its column."""
        if self.raw.numbers is not None:
            return not np.isnan(self.raw.numbers[column]).all()
        filled = self.filled(column)
        sample = filled[:: len(filled) // 1000 + 1]
        return bool(sample) and 2 * sum(is_number(cell) or is_limit(cell) for cell in sample) >= len(sample)

    def filled(self, column: int) -> list[str]:
        return [cell for cell in self.raw.cells(column) if cell.lower() not in self.gaps]

    def parse(self, column: int, placeholders: bool = True, limits: bool = False) -> Parsed:
        """Unless `limits` are allowed, a cell such as <0.5 is bad."""
        if self.raw.numbers is None:
            parsed = self._from_text(column, limits)
        else:
            infinite = np.isinf(self.raw.numbers[column])
            parsed = Parsed(np.where(infinite, np.nan, self.raw.numbers[column]), infinite, ".")
        if placeholders and self.placeholders and (held := np.isin(parsed.values, self.placeholders)).any():
            parsed.values[held] = math.nan
            self._note(column, f"{counted(int(held.sum()), 'placeholder')} read as missing")
        return parsed

    def _from_text(self, column: int, limits: bool) -> Parsed:
        text, censoring = plain(self.raw.texts[column]), None
        if limits and CENSORED.search(text):
            text, censoring = self._without_signs(text, column)
        mark = self.decimal or evident_mark(text) or self._borrowed_mark(column, text)
        values = np.array([*map(_number, self._in_python_form(text, mark, column).split("\n"))])
        bad = np.zeros(len(values), np.bool_)
        if len(odd := np.flatnonzero(~np.isfinite(values))):
            cells = self.raw.cells(column)
            words = [cells[row].lower() for row in odd.tolist()]
            truths = len(odd) == len(values) and not set(words) - self.gaps - set(_TRUTH)
            values[odd] = [_TRUTH.get(word, math.nan) for word in words] if truths else math.nan
            bad[odd] = [not truths and word not in self.gaps for word in words]
            self._note_words(column, [cells[row] for row in odd[~bad[odd]].tolist() if cells[row]], truths)
        return Parsed(values, bad, mark, censoring)

    def _without_signs(self, text: str, column: int) -> tuple[str, Floats | None]:
        """A limit that is listed under dataset.missing stays text."""
        cells, censoring = text.split("\n"), np.zeros(len(self.raw))
        for row, cell in enumerate(cells):
            if (sign := CENSORED.match(cell)) and cell.lower() not in self.gaps:
                cells[row] = cell[sign.end() :]
                censoring[row] = CENSORING_MARKS[sign[1].replace("≤", "<=").replace("≥", ">=")]
        if not censoring.any():
            return text, None
        self._note(column, f"{counted(int(np.count_nonzero(censoring)), 'cell')} read as censored")
        return "\n".join(cells), censoring

    def refuse_bad(self, column: int, parsed: Parsed, excused: Mask | None = None) -> None:
        rows = np.flatnonzero(parsed.bad if excused is None else parsed.bad & ~excused)
        if not len(rows):
            return
        cell = self.raw.cells(column)[rows[0]]
        problem = "which is not a finite number"
        fix = "Correct the cell, or list it under dataset.missing if it means no value."
        if is_number(cell) and _OTHER_MARK[parsed.mark] in cell:
            problem = f"but its decimal mark is taken to be '{parsed.mark}'"
            fix = "Use one mark throughout, or set dataset.decimal to point or comma."
        elif is_limit(cell) and parsed.censoring is None:
            problem = "which is a limit and not a value"
            fix = "loss=likelihood fits it as a censored measurement. Or list it under dataset.missing."
        elif cell.startswith("#"):
            problem = "which is a spreadsheet's error"
        more = f" ({counted(len(rows) - 1, 'more bad cell')} below)" if len(rows) > 1 else ""
        raise self.raw.bad_cell(int(rows[0]), column, problem + more, fix)

    @cached_property
    def _file_marks(self) -> set[str]:
        return {mark for text in self.whole.texts if (mark := evident_mark(plain(text)))}

    def _borrowed_mark(self, column: int, text: str) -> str:
        """The decimal mark of a column whose own cells do not show it, from the file's other columns."""
        unsure = _AMBIGUOUS.search(text) if "." in text or "," in text else None
        if unsure is None:
            return "."
        if len(self._file_marks) == 1:
            return next(iter(self._file_marks))
        # With semicolons, 1.234 beside 987 may well be grouped thousands, so it is refused as ambiguous.
        semicolons = self.raw.separator == ";"
        if (
            "," not in text
            and not self._file_marks
            and not (semicolons and re.search(r"(?m)^-?\d{3}$", text))
        ):
            if semicolons:
                self._note(column, f"{unsure[0]} is read as a fraction (else set dataset.decimal=comma)")
            return "."
        problem = "which may be a fraction or a number of thousands, and no other cell settles it"
        fix = "Set dataset.decimal to the decimal mark: point or comma."
        raise self.raw.bad_cell(text.count("\n", 0, unsure.start()), column, problem, fix)

    def _in_python_form(self, text: str, mark: str, column: int) -> str:
        other = _OTHER_MARK[mark]
        if any(sign in text for sign in (other, " ", "'")) and (example := _GROUPED[mark].search(text)):
            self._note(column, f"digits are grouped in thousands, as in {example[0]}")
            signs = str.maketrans("", "", f"{other} '")
            text = _GROUPED[mark].sub(lambda number: number[0].translate(signs), text)
        if mark == "," and "," in text:
            self.notes.append("decimal commas")
        # float() would take 1_000, and a point where the mark is a comma. Fortran writes D for E.
        return text.translate(str.maketrans(f"_{other}{mark}dD", "!!.ee"))

    def _note_words(self, column: int, words: list[str], truths: bool) -> None:
        if truths and set(map(str.lower, words)) & set(_TRUTH):
            self._note(column, "true and false are read as 1 and 0")
        elif words:
            self._note(column, f"{listed(sorted(map(quoted, set(words))), 3)} read as missing")

    def _note(self, column: int, note: str) -> None:
        self.notes.append(f"column {quoted(self.raw.title(column))}: {note}")


def _number(cell: str) -> float:
    try:
        return float(cell) if cell else math.nan
    except ValueError:
        return math.nan
