"""What a single cell looks like: a value, a gap or text."""

import re
from enum import Enum

MISSING_WORDS = frozenset(
    {
        "",
        "na",
        "n/a",
        "n.a.",
        "n.a",
        "#n/a",
        "#na",
        "#nv",
        "<na>",
        "nan",
        "-nan",
        "+nan",
        "nat",
        "null",
        "none",
    }
    | {"nil", "missing", "\\n", "?", ".", "-", "--", "---", "–", "—"}
)
INFINITY_WORDS = frozenset({"inf", "+inf", "infinity", "+infinity", "∞"})  # As a time: the steady state.
# Not NFKC, which would read 10² as 102.
PLAIN_DIGITS = str.maketrans("０１２３４５６７８９．，＋－−–\u00a0\u202f\u2009’", "0123456789.,+---   '")
SPREADSHEET_ERROR = r"#(?:N/A|NA\b|NV\b|[A-Z/0]+[!?])"

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
NUMERIC_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}"
NAMED_DATE = (
    rf"{_WEEKDAY}(?:\d{{1,2}}\.?[- /]?{_MONTH}[- /,]*\d\d(?:\d\d)?"
    rf"|{_MONTH}[- ]+(?:\d{{1,2}},?[- ]+)?\d{{4}}|\d{{4}}[- ]{_MONTH}[- ]\d{{1,2}})"
)
_DATE = rf"{NUMERIC_DATE}|\d{{4}}-\d\d|{NAMED_DATE}"
STAMP = re.compile(
    rf"(?P<date>{_DATE})?(?:(?(date)(?:T|_|,? +))"
    r"(?P<hour>\d{1,6}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d|60))?(?:[.,](?P<fraction>\d+))?"
    r"(?: ?(?P<half>[ap])\.?m\.?)?(?: ?(?P<zone>Z|(?:UTC|GMT)?[+-]\d\d(?::?\d\d)?|UTC|[A-Z]{1,3}T))?)?",
    re.IGNORECASE | re.ASCII,
)
# As file names have them: 2024-05-20-10-01-00, 2024-05-20_10.01.00 or 20240520T100100.
_RUN_TOGETHER = re.compile(
    r"^((?:19|2\d)\d\d)([-_.]?)([01]\d)\2([0-3]\d)(?:[T_]|(?<=[-_.]\d\d)[- ])"
    r"([0-2]\d)([-_.]?)([0-5]\d)\6([0-5]\d)(?=$|[.,]\d|Z$)",
    re.MULTILINE | re.ASCII,
)
_NUMBER = re.compile(r"[+-]?(?:(?:\d{1,3}(?:[,. ']\d{3})+|\d+)(?:[.,]\d*)?|[.,]\d+)(?:[eEdD][+-]?\d+)?")
# The sign before a limit, as in <0.5.
CENSORED = re.compile(r"^(<=?|>=?|≤|≥) *(?=[+-]?[.,]?\d)", re.MULTILINE)


class Kind(Enum):
    VALUE = "value"  # A number, a date or a time of day.
    GAP = "gap"
    TEXT = "text"


def kind_of(cell: str) -> Kind:
    cell = cell.strip()
    if cell.lower() in MISSING_WORDS:
        return Kind.GAP
    is_value = is_number(cell) or is_limit(cell) or is_stamp(cell) or cell.lower() in INFINITY_WORDS
    return Kind.VALUE if is_value else Kind.TEXT


def is_number(cell: str) -> bool:
    """Whether it is a number with either a decimal point or a decimal comma."""
    return _NUMBER.fullmatch(plain(cell)) is not None and not cell.endswith(",")


def is_limit(cell: str) -> bool:
    return cell.startswith(("<", ">", "≤", "≥")) and is_number(CENSORED.sub("", plain(cell)))


def is_stamp(cell: str) -> bool:
    return bool(cell) and STAMP.fullmatch(plain_stamps(cell)) is not None


def plain_stamps(text: str) -> str:
    return _RUN_TOGETHER.sub(r"\1-\3-\4 \5:\7:\8", plain(text))


def plain(text: str) -> str:
    return text if text.isascii() else text.translate(PLAIN_DIGITS)
