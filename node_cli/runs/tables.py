"""CSV files that are safe to open in a spreadsheet."""

import re
from pathlib import Path

import pandas as pd

from node_cli.phases import phase
from node_cli.runs.files import write_text

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def as_text(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_START) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


@phase("Writing a table")
def csv_text(frame: pd.DataFrame) -> str:
    safe = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            column = frame.iloc[:, position].astype(object)
            safe.isetitem(position, column.map({cell: as_text(cell) for cell in column.unique()}).to_numpy())
    return safe.to_csv(
        index=False, header=[str(as_text(name)) for name in frame.columns], lineterminator="\n"
    )


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    write_text(path, csv_text(frame))
