"""Parsing a header: its name without the unit, and how surely it means time."""

import re
import unicodedata

_TIME_UNIT = (
    r"[mµμun]?s|m?secs?|(?:milli|micro)?seconds?|mins?|minutes?"
    r"|h|hrs?|hours?|d|days?|weeks?|yrs?|years?"
)
_SIMPLE_UNIT = (
    rf"(?:{_TIME_UNIT}|[pnµμumcdhkMG]?(?:m|g|l|L|V|A|W|J|N|K|M|Pa|Hz|Bq|Ci|Gy|Sv|mol|bar|rad|Ω|[Oo]hm)"
    r"|°[CF]?|deg ?[CF]?|C|F|%|1|-+|a\.?u\.?|pp[mb]|rpm|psi|dB"
    r"|[Cc]ounts?|[Vv]olts?|[Ss]econds?|degrees?|met(?:er|re)s?)(?:\^?-?\d|[²³])?"
)
_UNIT = rf"{_SIMPLE_UNIT}(?:[/*· ]{_SIMPLE_UNIT})*"
_BRACKETED = r"\([^()]*(?:\([^()]*\)[^()]*)?\)|\[[^\[\]]*\]"
_UNIT_CELL = re.compile(rf"{_BRACKETED}|{_UNIT}|[-=:_+ ]*")
_TRAILING_UNIT = re.compile(rf"(?<=\S)(?: ?(?:{_BRACKETED})| / .+|(?:/|, | in ){_UNIT})$", re.IGNORECASE)

_TIME_WORD = (
    r"time|zeit|temps|tiempo|tempo|tijd|tid|czas|время|时间|時間|elapsed(?:[ _]?time)?|time[ _]?elapsed"
)
# Headers that mean time, the surest first.
_TIME_NAMES = (
    re.compile(rf"(?:t|(?i:(?:{_TIME_WORD})s?(?: t)?))(?:[ _.]+(?i:{_TIME_UNIT}))?"),
    re.compile(r"time[ _]?stamp|date[ _/]?time|date|datum|fecha|zeitstempel|uhrzeit", re.IGNORECASE),
    re.compile(r"(?:second|sec|minute|hour|day|week|month|year)s?|jahr", re.IGNORECASE),
    re.compile(rf"T(?:[ _.]+(?i:{_TIME_UNIT}))?"),
)
_REPLICATE = re.compile(r"(?:tech(?:nical)?|bio(?:logical)?)?rep(?:l|licate|eat|etition)?(?:id|no)?[0-9.#]*")
PLAINEST, CALENDAR_WORD, UNIT_WORD, CAPITAL_T = range(4)


def tidy(header: str) -> str:
    return unicodedata.normalize("NFC", " ".join(header.replace("\ufeff", "").split()))


def fold(name: str) -> str:
    """A name without its case, spaces and underscores."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split()).replace("_", "")


def without_unit(header: str) -> str:
    return _TRAILING_UNIT.sub("", header)


def is_unit(cell: str) -> bool:
    return _UNIT_CELL.fullmatch(cell) is not None


def is_replicate(header: str) -> bool:
    return _REPLICATE.fullmatch(fold(header)) is not None


def repeats_time(first: str, other: str) -> bool:
    """Whether both head the times of tables side by side: `t` again, pandas' `t.1`, or `t2` after `t1`."""
    stem, number = re.subn(r"[ _]?[0-9]+(?= ?[(\[]|$)", "", first)
    pattern = r"[ _]?[0-9]+(?= ?[(\[]|$)" if number else r"\.[0-9]+$"
    return re.sub(pattern, "", other) == stem and (time_rank(stem) is not None or stem == "X_Value")


def time_unit_of(header: str) -> str:
    """The unit in `t (min)`, `time_h` or `Days`; empty if there is none."""
    name = without_unit(header)
    unit = (header[len(name) :] or re.split("[ _.]", name)[-1]).lower().removeprefix(" in ").strip(" ()[]/,")
    return unit if re.fullmatch(_TIME_UNIT + "|months?", unit) else ""


def unit_in(header: str) -> str:
    """The unit in `y (mg/L)`; empty for a remark, as in `y (left)`."""
    return as_unit(header[len(without_unit(header)) :].removeprefix(" in ").lstrip(" /,"))


def as_unit(cell: str) -> str:
    """Without its brackets; empty if it is none."""
    unit = tidy(cell[1:-1] if re.fullmatch(_BRACKETED, cell) else cell)
    is_such = re.fullmatch(rf"{_UNIT}|months?|[^\W\d]\S*/[^\W\d]\S*", unit, re.IGNORECASE)
    return unit if is_such and unit.strip("-1") and unit.lower() != "n/a" else ""


def time_rank(header: str) -> int | None:
    """How surely a header means time, with 0 the surest; None if it does not."""
    name = without_unit(header)
    rank = next((rank for rank, pattern in enumerate(_TIME_NAMES) if pattern.fullmatch(name)), None)
    unit = header[len(name) :].lower().removeprefix(" in ").strip(" ()[]/,")
    if name in ("t", "T") and unit and not re.fullmatch(_TIME_UNIT, unit, re.IGNORECASE):
        return None if name == "T" or re.search("[°kcf]", unit) else rank  # A temperature.
    return rank
