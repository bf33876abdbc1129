"""Calendar dates as day numbers, with day and month in the order that the column itself shows."""

import calendar
import datetime
import re
from collections.abc import Callable

from node_cli.diagnostic import DiagnosticError

Refusal = Callable[[str, str, str], DiagnosticError]  # From the date at fault, its problem and the fix.
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR_LAST = re.compile(r"(\d{1,2})([-/.])(\d{1,2})[-/.](\d{4}|\d\d)")


def day_numbers(dates: list[str], day_first: bool | None, refuse: Refusal) -> tuple[list[int], str]:
    """Each distinct date's day, and the order of day and month if there was a choice."""
    open_to_choice = [match for date in dates if (match := _YEAR_LAST.fullmatch(date))]
    if day_first is None and open_to_choice:
        day_first = _evident_order(open_to_choice, len(dates), refuse)
    order = ("day first" if day_first else "month first") if open_to_choice else ""
    days = []
    for date in dates:
        if (day := _day(date, bool(day_first))) is None:
            problem = f"which is not a date when read {order}" if order else "which is not a date"
            fix = "Correct the cell, or set dataset.day_first to true or false."
            if re.fullmatch(r"\d{4}-\d\d", date):
                fix = "Correct the cell. If these are years and weeks, give the column the header `week`."
            raise refuse(date, problem, fix)
        days.append(day)
    return days, order


def _evident_order(dates: list[re.Match[str]], distinct: int, refuse: Refusal) -> bool:
    firsts, lasts = {date[1] for date in dates}, {date[4] for date in dates}
    if len(dates[0][4]) == 2 and len(firsts) == 1 < len(lasts):
        fix = "Write years in full, or set dataset.day_first to true or false if the year is last."
        raise refuse(dates[0][0], "which may start or end with the year", fix)
    day_first, month_first = ([_day(date[0], order) for date in dates] for order in (True, False))
    if day_first.count(None) != month_first.count(None):
        return day_first.count(None) < month_first.count(None)
    # Day first is safe if both orders read alike, if there is one date, or for 01.02.2024, which is never
    # month first.
    if None in day_first or day_first == month_first or distinct == 1 or dates[0][2] == ".":
        return True
    unsure = next(
        date[0] for date, one, other in zip(dates, day_first, month_first, strict=True) if one != other
    )
    problem = "which may have the day or the month first, and no other row settles it"
    raise refuse(unsure, problem, "Set dataset.day_first to true or false.")


def _day(date: str, day_first: bool) -> int | None:
    fields = _fields(date, day_first)
    if fields is None:
        return None
    year, month, day = fields
    number = int(year) if len(year) == 4 else int(year) + (1900 if int(year) >= 69 else 2000)
    if number < 1 or not 1 <= month <= 12 or not 1 <= day <= calendar.monthrange(number, month)[1]:
        return None
    return datetime.date(number, month, day).toordinal()


def _fields(date: str, day_first: bool) -> tuple[str, int, int] | None:
    """The year as it is written, the month and the day."""
    numbers = re.findall(r"\d+", date)
    named = [word[:3] for word in re.findall(r"[a-z]+", date.lower()) if word[:3] in MONTHS]
    if len(numbers[0]) == 4:
        year, *rest = numbers
    elif len(numbers[-1]) in (2, 4):
        *rest, year = numbers
        rest = rest[::-1] if day_first else rest
    else:
        return None
    month, day, *_ = [*(MONTHS.index(name) + 1 for name in named), *map(int, rest), 1]
    return year, month, day
