"""Columns of text that stand for numbers: `dataset.levels`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from node_cli.data.dataset import Floats
from node_cli.data.table.numbers import NumberReader
from node_cli.diagnostic import suggest


def are_levels(value: Any) -> bool:
    if not isinstance(value, list) or not all(type(each) in (str, int, float) for each in value):
        return False
    return bool(value) and "" not in value and len({_key(each) for each in value}) == len(value)


def _key(level: object) -> str | float:
    """`1`, `1.0` and "1" are one level, since YAML and spreadsheets respell numbers."""
    try:
        number = float(str(level))
    except ValueError:
        return str(level)
    return number if math.isfinite(number) and "_" not in str(level) else str(level)


def read_levels(numbers: NumberReader, column: int, levels: Sequence[object], key: str) -> Floats:
    """Each cell's position among the levels. A level is never taken for a missing value."""
    raw, positions = numbers.raw, {_key(level): float(i) for i, level in enumerate(levels)}
    cells = raw.cells(column)
    values = {}
    for cell in dict.fromkeys(cells):
        # A run's data.csv has an apostrophe before text that a spreadsheet would run.
        found = positions.get(_key(cell), positions.get(cell.removeprefix("'"), math.nan))
        if math.isnan(found) and cell.lower() not in numbers.gaps:
            fix = f"{suggest(cell, map(str, levels))} Or add it to that list."
            raise raw.bad_cell(cells.index(cell), column, f"which is not among {key}", fix)
        values[cell] = found
    return np.array([values[cell] for cell in cells], np.float64)
