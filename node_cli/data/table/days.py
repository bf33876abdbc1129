"""Columns beside times of day: one that numbers the days, or one of AM and PM."""

import re
from itertools import chain

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from node_cli.data.dataset import Floats
from node_cli.data.table.durations import is_numbered
from node_cli.data.table.names import fold, without_unit
from node_cli.data.table.periods import calendar_days
from node_cli.data.table.raw import Indices, RawTable

DAY = 86400
MOST_COLUMNS = 40  # A time's parts stand near the front.
OF_DAYS = re.compile(
    r"(?:study|exp(?:eriment)?|trial|julian|week|sampl(?:e|ing))?days?(?:no\.?|nr\.?|num(?:ber)?|#|ofyear)?"
    r"|doy|(?:versuchs)?tag|jour|d[ií]a"
)
_OF_HALVES = re.compile(r"|a\.?m\.?(?:/|or|-)?p\.?m\.?|meridiem|period|half")
_DAY_NUMBER = re.compile(r"(?:day|tag|d)? ?([+-]?[0-9]{1,6})(?:[.,]0*)?", re.IGNORECASE)


def day_column(raw: RawTable, clock: int) -> int | None:
    titles = _titles(raw)
    named = (c for c, title in enumerate(titles) if c != clock and OF_DAYS.fullmatch(title))
    visits = (c for c in range(len(titles))[:MOST_COLUMNS] if holds_visits(raw, c))
    dates = [titles.index("date")] if {"date", "month"} <= set(titles) else []
    return next(chain(named, dates, visits), None)


def holds_visits(raw: RawTable, column: int) -> bool:
    """Cells such as `Day 3`. Under any other header than `Visit`, `D3` may be a well."""
    cells = raw.first_cells(column)
    is_titled = fold(raw.headers[column]) in ("visit", "timepoint")
    visits = (cell for cell in cells if is_numbered(cell) and (is_titled or cell[:2].isalpha()))
    return 2 * sum(cell[0] in "dDwW" for cell in visits) > len(cells)


def helper_columns(raw: RawTable, clock: int, has_days: bool) -> set[int]:
    """Those that are read with the times, though no key names them."""
    titles = _titles(raw)
    dated = has_days and {"year", "month"} <= set(titles)
    halves = {clock + 1} if afternoons(raw, clock) is not None else set()
    return halves | {titles.index(unit) for unit in ("year", "month") if dated}


def afternoons(raw: RawTable, clock: int) -> NDArray[np.bool_] | None:
    """Which rows say PM, if the column after the clock is one of AM and PM."""
    if raw.numbers is not None or not _OF_HALVES.fullmatch(fold([*raw.headers, "none"][clock + 1])):
        return None
    cells = np.char.replace(np.char.lower(raw.cells(clock + 1)), ".", "")
    return cells == "pm" if np.isin(cells, ["am", "pm"]).all() else None


def count_days(raw: RawTable, column: int) -> Floats | None:
    """None unless every row's day is known."""
    days, titles = _whole_numbers(raw.cells(column)), _titles(raw)
    longer = {unit: raw.cells(titles.index(unit)) for unit in ("year", "month", "week") if unit in titles}
    if {"year", "month"} <= set(longer):
        years, months = (_whole_numbers(longer[unit]) for unit in ("year", "month"))
        days = calendar_days(years + 2000 * (years < 100), months, days)
    elif any(len(set(cells)) > 1 for cells in longer.values()):
        return None
    return None if np.isnan(days).any() else days


def changes(cells: list[str], rows: Indices) -> int:
    """How often the day changes along these rows."""
    written = np.array([cells[row] for row in rows.tolist() if cells[row]])
    return int((written[1:] != written[:-1]).sum())


def runs_one_way(times: Floats) -> bool:
    """Times that recur, as those of replicates do, count once."""
    steps = np.diff(pd.unique(times))
    return bool((steps > 0).all() or (steps < 0).all())


def _titles(raw: RawTable) -> list[str]:
    return [fold(without_unit(header)) for header in raw.headers]


def _whole_numbers(cells: list[str]) -> Floats:
    known = {cell: float(match[1]) for cell in set(cells) if (match := _DAY_NUMBER.fullmatch(cell))}
    values = np.array([known.get(cell, np.nan) for cell in cells])
    return filled_down(values) if sum(map(bool, cells)) == len(known) else values


def filled_down(values: Floats, goes_on: NDArray[np.bool_] | bool = True) -> Floats:
    """A value that is written only where it changes, as in merged cells, holds for the empty cells below.

    It may be written again in a row where the trajectory does not go on.
    """
    known = ~np.isnan(values)
    repeats = (np.diff(values[known]) == 0) & (known & goes_on)[known][1:]
    return values if repeats.any() else np.asarray(pd.Series(values).ffill())
