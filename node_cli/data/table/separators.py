"""Cutting a line of text into cells, and working out what separates them."""

import csv
import re
from collections.abc import Iterator

from node_cli.data.table.cells import NUMERIC_DATE, Kind, kind_of
from node_cli.data.table.durations import is_time_span

SPACE = " "  # Any run of spaces and tabs.
SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": SPACE}
_TOKEN = re.compile(rf'"[^"]*"|{NUMERIC_DATE} +\d+:\S+(?: [AaPp][Mm]\b)?|[^ \t]+')
_NAME = r'"[^"]*"|\S+?(?: ?\([^)]*\)| ?\[[^\]]*\]| / \S+)?(?!\S)'
_WIDE_GAP = re.compile(r"\s{2,}|\t")
_NUMBERS_RUN_TOGETHER = re.compile(r"[-+\d.,:/eE]*\d[;|,\s]+[-+.\d][-+\d.,:/eE;|\s]*")


def split(text: str, separator: str) -> list[str]:
    if separator == SPACE:
        if '"' in text or ":" in text or not text.isascii():
            return [token.strip('"') for token in _TOKEN.findall(text)]
        return text.split()
    if '"' not in text:
        return text.split(separator)
    try:
        return next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # A cell of over 128 KB. It is refused later, with its column's name.
        return text.split(separator)


def guess_separator(lines: list[str], decimal: str | None) -> str:
    """The separator that splits out the most numbers.

    Spaces also occur inside cells, so their score is halved.
    """
    scores = {}
    for separator in SEPARATORS.values():
        held = (line for line in lines if separator in line or separator == SPACE)
        if separator == decimal:
            held = (line for line in held if '"' in line)
        scores[separator] = sum(_score(split(line, separator)) for line in held)
    scores[SPACE] /= 2
    return max(scores, key=scores.__getitem__) if any(scores.values()) else SPACE


def spaced_names(text: str, width: int) -> list[str]:
    """Split a space-separated header whose names, such as `flow rate` or `t (s)`, may contain spaces."""
    return next((names for names in _name_readings(text.strip()) if len(names) == width), split(text, SPACE))


def spaced_cells(text: str, full: str, width: int) -> list[str] | None:
    """Split a space-separated row that lacks cells, by aligning it with the row `full`; None if unsure."""
    for cells in (text.split(" "), _WIDE_GAP.split(text.strip())):
        if len(cells) == width:
            return cells
    if "  " not in text + full:
        return None
    spans = [token.span() for token in _TOKEN.finditer(full)]
    cells = [""] * width
    for token in _TOKEN.finditer(text):
        under = [
            index for index, (start, end) in enumerate(spans) if token.start() < end and start < token.end()
        ]
        if len(under) != 1 or cells[under[0]]:
            return None
        if token.start() != spans[under[0]][0] and token.end() != spans[under[0]][1]:
            return None
        cells[under[0]] = token.group().strip('"')
    return cells


def _name_readings(text: str) -> Iterator[list[str]]:
    if not text.startswith(("(", "[")):
        for pattern in (_NAME, rf"(?i:date +time\b)|{_NAME}"):  # A date and its time are one cell.
            yield [name.strip('"') for name in re.findall(pattern, text)]
    yield _WIDE_GAP.split(text)


def _score(cells: list[str]) -> float:
    if len(cells) < 2:
        return 0.0
    kinds = [kind_of(cell) for cell in cells]
    text = [cell.strip() for cell, kind in zip(cells, kinds, strict=True) if kind is Kind.TEXT]
    miscut = any(len(cell) < 200 and _NUMBERS_RUN_TOGETHER.fullmatch(cell) for cell in text)
    values = kinds.count(Kind.VALUE) + any(map(is_time_span, text))
    return (0.0, 0.1, 1.0)[min(values, 2)] * (0.05 if miscut else 1.0)
