"""Findings on a row of times: visits that have none, and times that recur."""

import re
from collections.abc import Iterator
from itertools import groupby

from node_cli.data.reading import quoted
from node_cli.data.table.durations import is_numbered
from node_cli.data.table.names import fold, is_replicate, tidy, without_unit
from node_cli.data.table.raw import Reading, Row, listed
from node_cli.diagnostic import Code, Diagnostic, Severity

_VISIT = re.compile(
    r"base(?:line)?|bl|pre-?(?:dose|op|test|treatment)?|post-?(?:dose|op|test|treatment)?|screening"
    r"|initial|start|eo[ts]|end(?:of(?:treatment|study)|point)?|final|terminal|follow-?up"
    r"|(?:visit|v|[dhmtwy]|tp|fu|mo|wk)-?[0-9]+"
)


def untimed_visits(
    clock: Row, rows: list[Row], span: range, reading: Reading, file: str
) -> Iterator[Diagnostic]:
    """Columns of numbers beside the times, with a title such as `Baseline`."""
    titles = [
        tidy(cell)
        for column, cell in enumerate(clock.cells)
        if column not in span and any(row.are_values[column : column + 1] == [True] for row in rows)
    ]
    names = {title: fold(without_unit(title)) for title in titles}
    lost = [quoted(x) for x, name in names.items() if _VISIT.fullmatch(name) and name not in reading.expected]
    if lost:
        message = f"The numbers under {listed(lost)} have no time, and so are not fitted."
        fix = "Head each with its time, as the other columns are. If it is no measurement, rename it."
        yield Diagnostic(Code.AMBIGUOUS_TIME, message, fix, "warning", file=file, line=clock.line)


def repeated_times(clock: Row, every: list[Row], span: range, file: str) -> Iterator[Diagnostic]:
    """They count as replicates, though the row above may say that they are not."""
    times = _within(clock, span)
    if copies := [x for x in times if is_numbered(x) and x.endswith(".1") and x[:-2] in times]:
        message = f"{quoted(copies[0])} is read as a later time than {quoted(copies[0][:-2])}."
        fix = "If it is a replicate that pandas renamed, take off the .1. If not, write it as .10."
        yield Diagnostic(Code.AMBIGUOUS_TIME, message, fix, "warning", file=file, line=clock.line)
    if len(set(times)) == len(times):
        return
    above = (cell for row in every if row.next_line == clock.line for cell in _within(row, span))
    groups = [*dict.fromkeys(cell for cell in above if cell)]
    if groups and all(map(is_replicate, groups)):
        return
    severity: Severity = "warning" if len(groups) > 1 else "advice"
    if len(groups) > 1 or len([*groupby(times)]) > len(set(times)):
        under = f" under {listed([*map(quoted, groups)], 3)}" * (len(groups) > 1)
        message = f"The times recur along this row, and the columns{under} are fitted as replicates."
        fix = "If they are other quantities or later times, give each its own rows or times. "
        fix += "For replicates, write Rep 1, Rep 2 and so on above them."
        yield Diagnostic(Code.MIXED_SERIES, message, fix, severity, file=file, line=clock.line)


def _within(row: Row, span: range) -> list[str]:
    return [tidy(cell) for cell in row.cells[span.start : span.stop]]
