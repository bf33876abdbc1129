"""The files of a PEtab problem, as text that knows its line.

The petab library supplies the schema and the tables' columns. Its readers would take the id `NA` for a
missing value and fetch addresses, and its checks pass formulas to `eval`, so neither is used.
"""

import csv
import difflib
import io
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jsonschema
import petab

from node_cli.config import yaml_text
from node_cli.diagnostic import suggest
from node_cli.importer.source import Source

_BLANK = ("", "nan", "NaN", "NAN")
_MISSING = ("NA", "N/A", "#N/A", "null", "NULL", "None")  # As pandas reads them, unless they are ids.
# Further columns are allowed and must not change the problem, but these of pyPESTO's do.
_EXTENSIONS = ("measurementType", "measurementCategory", "censoringBounds")
_FOR_PLOTS = (petab.DATASET_ID, petab.REPLICATE_ID, petab.PARAMETER_NAME, petab.OBSERVABLE_NAME)


@dataclass(frozen=True)
class Row:
    cells: dict[str, str]
    file: str
    line: int

    def at(self, column: str) -> Source:
        return Source(f"The column '{column}'", self.file, self.line)

    def text(self, column: str, ids: Collection[str] = ()) -> str:
        """Empty for a missing value. A word among `ids` is never one."""
        cell = self.cells.get(column, "")
        return "" if cell in (*_BLANK, *_MISSING) and cell not in ids else cell

    def identifier(self, column: str) -> str:
        if not petab.is_valid_identifier(cell := self.cells[column]) or not cell.isascii():
            raise self.at(column).invalid(f"has '{cell}', which is no id", "Use letters, digits and _.")
        return cell

    def among(self, column: str, choices: Collection[str], default: str = "") -> str:
        if (cell := self.text(column, choices) or default) not in choices:
            problem = f"has the unknown value '{cell}'" if cell else "is empty"
            raise self.at(column).invalid(problem, suggest(cell, choices))
        return cell

    def number(self, column: str, default: float | None = None, infinite: bool = False) -> float:
        if not (cell := self.text(column)) and default is not None:
            return default
        value = as_number(cell)
        if value is None or not (math.isfinite(value) or (infinite and math.isinf(value))):
            raise self.at(column).invalid(
                f"has '{cell}', which is not a finite number" if cell else "is empty"
            )
        return value


def as_number(cell: str) -> float | None:
    try:
        return None if "_" in cell else float(cell)
    except ValueError:
        return None


class ProblemFiles:
    def __init__(self, path: Path) -> None:
        self.path, self.source, self.notes = path, Source("The problem", str(path)), list[str]()
        index = self._index()
        (problem,) = index[petab.PROBLEMS]
        (self.model,) = self._paths(problem[petab.SBML_FILES])
        self.parameters = self._keyed(
            index[petab.PARAMETER_FILE],
            [petab.PARAMETER_ID, petab.ESTIMATE],
            petab.PARAMETER_DF_COLS,
        )
        self.conditions = self._keyed(problem[petab.CONDITION_FILES], [petab.CONDITION_ID], None)
        self.observables = self._keyed(
            problem[petab.OBSERVABLE_FILES], petab.OBSERVABLE_DF_REQUIRED_COLS, petab.OBSERVABLE_DF_COLS
        )
        self.measurements = list(
            self._rows(
                problem[petab.MEASUREMENT_FILES],
                petab.MEASUREMENT_DF_REQUIRED_COLS,
                petab.MEASUREMENT_DF_COLS,
            )
        )
        if not self.measurements:
            raise self.source.invalid("has no measurements", "To import the model alone, name its SBML file.")

    def _index(self) -> dict[str, Any]:
        index = yaml_text.read(self.path).data
        if petab.FORMAT_VERSION not in index:
            raise self.source.invalid(
                "has no format_version", "Name a PEtab problem's YAML file, or an SBML file."
            )
        if str(version := index[petab.FORMAT_VERSION]).partition(".")[0] != "1":
            raise self.source.unsupported(f"PEtab's format version {version}", "Use its files of version 1.")
        try:
            petab.yaml.validate_yaml_syntax(index | {petab.FORMAT_VERSION: 1})
        except jsonschema.ValidationError as error:
            raise self.source.invalid(f"does not follow PEtab's schema: {error.message[:200]}") from None
        problems = index[petab.PROBLEMS]
        if len(problems) != 1 or len(problems[0][petab.SBML_FILES]) != 1:
            raise self.source.unsupported(
                "other than one model", "Import each model as a problem of its own."
            )
        known = {petab.FORMAT_VERSION, petab.PARAMETER_FILE, petab.PROBLEMS, petab.VISUALIZATION_FILES}
        known |= {petab.SBML_FILES, petab.CONDITION_FILES, petab.OBSERVABLE_FILES, petab.MEASUREMENT_FILES}
        for key in (key for key, value in (index | problems[0]).items() if value and key not in known):
            raise self.source.unsupported(
                f"the key '{key}'", "Remove it, if the problem is the same without."
            )
        return index

    def _paths(self, names: str | Sequence[object]) -> list[Path]:
        listed = [names] if isinstance(names, str) else list(map(str, names))
        for address in (each for each in listed if "://" in each):
            raise self.source.unsupported(f"the address {address}", "Download that file, and give its path.")
        return [self.path.parent / each for each in listed]

    def _keyed(self, names: Any, required: list[str], known: list[str] | None) -> dict[str, Row]:
        """By the first required column. Files may repeat a row, or each give some of its cells."""
        found: dict[str, Row] = {}
        for row in self._rows(names, required, known):
            earlier = found.setdefault(key := row.identifier(required[0]), row)
            clash = any(earlier.text(c) not in ("", row.text(c)) for c in row.cells if row.text(c))
            if earlier is not row and (clash or earlier.file == row.file):
                raise row.at(required[0]).invalid(f"has '{key}' again, after {earlier.file}:{earlier.line}")
            earlier.cells.update({c: cell for c, cell in row.cells.items() if not earlier.cells.get(c)})
        return found

    def _rows(self, names: Any, required: list[str], known: list[str] | None) -> Iterator[Row]:
        for path in self._paths(names):
            (first, header), *lines = _lines(path) or [(1, [])]
            source = Source("The table", str(path), first)
            for column in (each for each in header if each and header.count(each) > 1):
                raise source.invalid(f"has the column '{column}' twice")
            for column in (each for each in required if each not in header):
                raise source.invalid(f"has no column '{column}'", "Add it. Columns are separated by tabs.")
            rows = [_row(header, cells, str(path), line) for line, cells in lines]
            if known is not None:
                self._check_further_columns(header, rows, known, source)
            yield from rows

    def _check_further_columns(
        self, header: list[str], rows: list[Row], known: list[str], source: Source
    ) -> None:
        by_lower_case = {each.lower(): each for each in known if each not in (*header, *_FOR_PLOTS)}
        further = (each for each in header if each not in (*known, *_FOR_PLOTS))
        for column in (each for each in further if any(row.text(each) for row in rows)):
            if column in _EXTENSIONS:
                raise source.unsupported(
                    f"the column '{column}'", "Remove it, and the rows that it qualifies."
                )
            if meant := difflib.get_close_matches(column.lower(), by_lower_case, 1, 0.85):
                raise source.invalid(
                    f"has the column '{column}'", f"Did you mean '{by_lower_case[meant[0]]}'?"
                )
            self.notes.append(
                f"The column '{column}' of {Path(source.file).name} is not PEtab's, and is not used."
            )


def _lines(path: Path) -> list[tuple[int, list[str]]]:
    source = Source("The table", str(path))
    try:
        reader = csv.reader(io.StringIO(path.read_text("utf-8-sig")), delimiter="\t", strict=True)
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except OSError as error:
        raise source.invalid(
            f"cannot be read: {error.strerror}", "Check its path in the problem's file."
        ) from None
    except (ValueError, csv.Error) as error:
        raise source.invalid(
            f"cannot be read: {error}", "Save it as UTF-8 text, separated by tabs."
        ) from None
    return [(line, cells) for line, cells in lines if any(cells)]


def _row(header: list[str], cells: list[str], file: str, line: int) -> Row:
    if any(cells[len(header) :]):
        raise Source("This row", file, line).invalid("has more cells than the table has columns")
    padded = [*cells, *[""] * len(header)]
    return Row(
        {column: cell for column, cell in zip(header, padded, strict=False) if column or cell}, file, line
    )
