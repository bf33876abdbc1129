"""The calendar's periods as the ordinals of their days, which are NaN where there is no such day."""

import datetime
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from node_cli.data.dataset import Floats


def month_starts(years: Floats, months: Floats) -> Floats:
    return _each(lambda year, month: datetime.date(year, month, 1).toordinal(), years, months)


def calendar_days(years: Floats, months: Floats | None, days: Floats) -> Floats:
    """With no months, the days are those of the year. They may have fractions."""
    ones = np.ones_like(years)
    first, last = (ones, 12 * ones) if months is None else (months, months)
    numbers = month_starts(years, first) + days - 1
    return np.where(
        (days >= 1) & (numbers < month_starts(years + last // 12, last % 12 + 1)), numbers, np.nan
    )


def week_starts(years: Floats, weeks: Floats) -> list[Floats]:
    """By ISO's count, and by that of American epidemiology (MMWR). They give a 53rd to different years."""
    return [_each(way, years, weeks) for way in (_iso_week, _mmwr_week)]


def _each(day_of: Callable[[int, int], int], years: Floats, periods: Floats) -> Floats:
    whole = np.nan_to_num([years, periods]).clip(0, 10_000).astype(np.int64)
    pairs, places = np.unique(whole, axis=1, return_inverse=True)
    days = np.full(pairs.shape[1], np.nan)
    for i, (year, period) in enumerate(pairs.T.tolist()):
        with suppress(ValueError):
            days[i] = day_of(year, period)
    return days[places.ravel()]


def _iso_week(year: int, week: int) -> int:
    return datetime.date.fromisocalendar(year, week, 1).toordinal()


def _mmwr_week(year: int, week: int) -> int:
    """They begin on Sunday, and the first holds the 4th of January."""
    first, following = (datetime.date(each, 1, 4).toordinal() // 7 * 7 for each in (year, year + 1))
    if not first <= (day := first + 7 * (week - 1)) < following:
        raise ValueError(week)
    return day
