"""A time that is spread over several columns, such as `Year`, `Month` and `Day`."""

from itertools import pairwise

import numpy as np

from node_cli.data.config import TableConfig
from node_cli.data.dataset import Floats
from node_cli.data.table.days import DAY, afternoons, filled_down
from node_cli.data.table.durations import SECONDS
from node_cli.data.table.ids import id_parts
from node_cli.data.table.numbers import Mask, NumberReader
from node_cli.data.table.parts import FINER, OF_A_SECOND, Parts, is_hhmm, values_of
from node_cli.data.table.periods import calendar_days, month_starts, week_starts
from node_cli.data.table.times import DURATIONS, Times, counted_in, read_stamps, unit_of

_KINDS = {"year": "timestamps", "date": "timestamps", "hhmm": "clock times"}  # By the longest part.
_INCOMPLETE = "so this row's time is incomplete", "Fill it in."


def read_parts(numbers: NumberReader, parts: Parts, config: TableConfig, ids: list[int]) -> Times:
    """With a year or a date they are timestamps. Counts of days or hours keep their origin."""
    reader, unit, longest = _Reader(numbers, parts, config, ids), unit_of(config)[1], next(iter(parts))
    seconds, kind = reader.seconds(), _KINDS.get(longest, DURATIONS)
    numbers.notes.append(f"the parts of the time become {counted_in(config, kind != DURATIONS)}")
    if kind == DURATIONS:
        return Times((seconds + reader.fraction) / unit, kind=kind)
    return Times(seconds, np.round(reader.fraction * 1e9), longest == "hhmm", kind, unit)


class _Reader:
    def __init__(self, numbers: NumberReader, parts: Parts, config: TableConfig, ids: list[int]) -> None:
        self.numbers, self.parts, self.config = numbers, parts, config
        self.fraction = np.zeros(len(numbers.raw))  # Of a second, which a date's seconds have no room for.
        written = {part: self._read(part) for part in parts}
        *longer, last = parts
        # A trajectory does not begin on the day that the one before it ended on, unless it says so.
        goes_on = np.array([False, *(a == b for a, b in pairwise(id_parts(numbers.raw, ids)))])
        timed = ~np.isnan(written[last]) & goes_on
        filled = {part: filled_down(written[part], goes_on) for part in longer}
        self.values = written | {part: np.where(timed, filled[part], written[part]) for part in longer}
        self.filled = {part: timed & np.isnan(written[part]) for part in longer}
        blank = np.isnan([*self.values.values()])
        for part, gaps in zip(parts, blank, strict=True):
            self._refuse(part, gaps & ~blank.all(0), *_INCOMPLETE)
        for whole, part in pairwise(parts):
            most, values = FINER[whole][part], self.values[part]
            fix = "Correct it. If one column holds the whole time, give it alone as dataset.time."
            self._refuse(part, (values < 0) | (values > most), f"which no {whole} has", fix)
            self._refuse(whole, self.values[whole] % 1 > 0, "which is not a whole number", fix)

    def _read(self, part: str) -> Floats:
        column, numbers = self.parts[part], self.numbers
        if part in ("date", "clock"):
            times = read_stamps(numbers, column, self.config)
            self.fraction += 0.0 if times.nanoseconds is None else times.nanoseconds / 1e9
            return times.values
        values = values_of(numbers, part, column)
        filled = np.array([cell.lower() not in numbers.gaps for cell in numbers.raw.cells(column)])
        self._refuse(part, np.isnan(values) & filled, f"which is no {part}", "Correct it.")
        if part == "hour" and (halves := afternoons(numbers.raw, max(self.parts.values()))) is not None:
            return values % 12 + 12 * halves
        return values

    def _refuse(self, part: str, rows: Mask, problem: str, fix: str) -> None:
        if rows.any():
            raise self.numbers.raw.bad_cell(int(rows.argmax()), self.parts[part], problem, fix)

    def seconds(self) -> Floats:
        """Whole ones. What is left over goes to `fraction`."""
        values, zero = dict(self.values), np.zeros(len(self.fraction))
        whole = DAY * self._days(values) if "year" in values else values.pop("date", zero)
        if (hhmm := values.pop("hhmm", None)) is not None:
            self._refuse("hhmm", ~is_hhmm(hhmm), "which is no time such as 0830", "Correct it.")
            values["hour"], values["minute"] = np.divmod(hhmm, 100)
        for part in OF_A_SECOND.keys() & values.keys():
            self.fraction += np.nan_to_num(values.pop(part)) / OF_A_SECOND[part]
        rest = sum((each * SECONDS.get(part, 1) for part, each in values.items()), zero)
        self.fraction += np.nan_to_num(rest % 1)
        seconds = np.asarray(whole + rest // 1)
        for part, filled in self.filled.items():  # Under a merged cell, the time goes on.
            self._refuse(part, filled & (np.diff(seconds, prepend=np.nan) < 0), *_INCOMPLETE)
        return seconds

    def _days(self, values: dict[str, Floats]) -> Floats:
        """The first day of the period that the calendar's parts give, which it takes out of `values`."""
        years = values.pop("year")
        self._refuse("year", (years < 100) | (years > 9998), "which is no year in full", "Write it as 2024.")
        part = next(each for each in ("quarter", "month", "week", "day") if each in values)
        periods = values.pop(part) if part != "day" else years * 0 + 1
        self._refuse(part, periods % 1 > 0, "which is not a whole number", "Correct it.")
        if part == "week":
            if "day" in values:  # A week's days count from 1, or from 0 as Python's do.
                values["day"] = values["day"] - (not (values["day"] < 1).any())
            return self._weeks(years, periods)
        months = 3 * periods - 2 if part == "quarter" else periods
        firsts = month_starts(years, months)
        self._refuse(part, np.isnan(firsts) & ~np.isnan(years), f"which is no {part}", "Count from 1.")
        if (days := values.pop("day", None)) is None:
            return firsts
        dates = calendar_days(years, months if part == "month" else None, days)
        self._refuse("day", np.isnan(dates) & ~np.isnan(years), "which is no date", "Correct it.")
        values["day"] = days - 1
        return firsts

    def _weeks(self, years: Floats, weeks: Floats) -> Floats:
        known, both = ~np.isnan(years), week_starts(years, weeks)
        valid = [days for days in both if not np.isnan(days[known]).any()]
        if not valid:
            self._refuse("week", np.isnan(both[0]) & known, "which that year does not have", "Give dates.")
        shift = valid[0] - valid[-1]
        problem = "and ISO's weeks and MMWR's differ on whether a week 53 is missing beside it"
        self._refuse("week", known & (shift != shift[known.argmax()]), problem, "Give each week's date.")
        return valid[0]
