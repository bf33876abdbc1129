"""Times written with their units, such as `1h 30m`, `2 days 06:00:00`, `PT90S` or `Day 3`."""

import re
from fractions import Fraction

SECONDS = {
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": 86_400,
    "week": 604_800,
    "month": 2_629_800,  # A twelfth of the year,
    "year": 31_557_600,  # which has 365.25 days.
}
_UNITS: dict[str, int | Fraction] = {
    "y|yrs?|years?": SECONDS["year"],
    "mo|months?": SECONDS["month"],
    "w|wks?|weeks?": SECONDS["week"],
    "d|days?": SECONDS["day"],
    "h|hrs?|hours?": SECONDS["hour"],
    "m|mins?|minutes?": SECONDS["minute"],
    "s|secs?|seconds?": 1,
    "ms|msecs?|milliseconds?": Fraction(1, 10**3),
    "[µμu]s|microseconds?": Fraction(1, 10**6),
    "ns": Fraction(1, 10**9),
}
_AMOUNT = r"[0-9]{1,15}(?:[.,][0-9]{1,15})?"
_PARTS = "".join(rf"(?:({_AMOUNT}) ?(?:{words})(?![a-zµμ]),? ?)?" for words in _UNITS)
_CLOCK = r"(?:\+?([0-9]{1,2}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]{1,9})?))?"
_WRITTEN = re.compile(rf"(-?)(?=[0-9][0-9.,]* ?[a-zµμ]){_PARTS}{_CLOCK}", re.IGNORECASE)
_ISO_DATE, _ISO_TIME = ("".join(rf"(?:({_AMOUNT}){unit})?" for unit in units) for units in ("YMWD", "HMS"))
_ISO = re.compile(rf"(-?)P(?=T?[0-9]){_ISO_DATE}(?:T(?=[0-9]){_ISO_TIME})?")
_NUMBERED = re.compile(
    rf"(years?|months?|w|wk|weeks?|d|days?|h|hr|hours?|min|minutes?)[ _]?([+-]?)({_AMOUNT})", re.IGNORECASE
)
_DASHED = re.compile(rf"^[a-z]+-{_AMOUNT}$", re.IGNORECASE | re.MULTILINE)
_BARE_M = re.compile(r"[0-9] ?m\b", re.IGNORECASE)
_LONE_M = re.compile(rf"^{_AMOUNT} ?m$", re.IGNORECASE | re.MULTILINE)
_M_BESIDE = re.compile(r"[0-9] ?h ?[0-9.]+ ?m\b|[0-9] ?m ?[0-9.]+ ?s", re.IGNORECASE)
_DAYS_OR_MORE = re.compile(r"[0-9] ?[dwy]", re.IGNORECASE)
_HOURS_OR_SECONDS = re.compile(r"[0-9] ?(?:h|s)", re.IGNORECASE)


def is_duration(cell: str) -> bool:
    return bool(_WRITTEN.fullmatch(cell) or _ISO.fullmatch(cell))


def is_numbered(cell: str) -> bool:
    """As `Day 3` or `D3`. It may as well be a title or a well, so it is a time only where one is expected."""
    return _NUMBERED.fullmatch(cell) is not None


def is_time_span(cell: str) -> bool:
    return is_duration(cell) or is_numbered(cell)


def seconds_of(cell: str) -> Fraction | None:
    """Exact, so that `0.1 h` and `6 min` are one time. Zero needs no unit."""
    if re.fullmatch(r"0+(?:[.,]0+)?", cell):
        return Fraction(0)
    if numbered := _NUMBERED.fullmatch(cell):
        cell = f"{numbered[2].strip('+')}{numbered[3]} {numbered[1]}"
    if (match := _WRITTEN.fullmatch(cell) or _ISO.fullmatch(cell)) is None:
        return None
    sign, *amounts = match.groups("0")
    sizes = [*_UNITS.values(), SECONDS["hour"], SECONDS["minute"], 1]
    parts = [Fraction(each.replace(",", ".")) * size for each, size in zip(amounts, sizes, strict=False)]
    units, clock = sum(parts[: len(_UNITS)], Fraction(0)), sum(parts[len(_UNITS) :])
    return (-units if sign else units) + clock  # As Python writes it, `-1 day, 23:00:00` is an hour before.


def unsure_dash(text: str) -> re.Match[str] | None:
    """`Day-3` is three days before only if such cells rise to zero, and others have no dash."""
    dashed = {match[0]: match for match in reversed([*_DASHED.finditer(text)])}
    if not dashed:
        return None
    matches = sorted(dashed.values(), key=re.Match.start)
    days = [seconds_of(match[0]) or 0 for match in matches]
    has_others = any(is_numbered(cell) and cell not in dashed for cell in set(text.split("\n")))
    return None if has_others and days == sorted(days) and days[-1] < 0 else matches[0]


def unsure_minutes(text: str) -> re.Match[str] | None:
    """An `m` that may be months: no cell has hours or seconds, or it stands alone among days or years."""
    if not _HOURS_OR_SECONDS.search(text):
        return _BARE_M.search(text)
    return _LONE_M.search(text) if _DAYS_OR_MORE.search(text) and not _M_BESIDE.search(text) else None
