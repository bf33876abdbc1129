"""Findings on rows or columns that were read as one series, but probably are not one."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import takewhile

import numpy as np
import pandas as pd

from node_cli.data.dataset import Floats
from node_cli.data.reading import quoted
from node_cli.data.table.cells import is_number
from node_cli.data.table.ids import id_cells
from node_cli.data.table.long import OF_VALUES, long_setting
from node_cli.data.table.names import fold, is_replicate, repeats_time, time_rank
from node_cli.data.table.raw import Indices, RawTable, Row, listed
from node_cli.data.table.record import Record
from node_cli.data.table.time_row import is_title, rises
from node_cli.data.table.transposed import rows_as_runs
from node_cli.diagnostic import Code, Diagnostic

_OF_NAMES = re.compile(r"name|var(?:iable)?|analyte|species|compound|observable(?:id)?|dvid|ytype|cmt")
# These may also head a measurement or a setting that the model does not need.
_MAYBE_OF_NAMES = re.compile(
    r"(?:measure(?:ment)?|quantity|parameter|metric|channel|signal|field|key|tag)(?:id|name)?"
)
_OF_UNITS = re.compile(rf"(?:{OF_VALUES.pattern})?(?:units?|uom|einheit)")
_OF_SUBJECTS = re.compile(
    r"#?id|(?:u?subj(?:ect)?|patient|participant|individual|animal|mouse|rat|run|trajectory)(?:id|no|nr)?"
)
_OF_GROUPS = re.compile(r"(?:treatment|dose)?(?:group|arm|cohort)|treatment|cage|genotype|strain|site|gruppe")
_SUMMARY_ID = re.compile(  # Not Max or SD, which may be a name and a state.
    r"(?:.*\W)?(?:(?:sub)?total|mean|average|avg|median|mittelwert|sem|st(?:d|d?\.? ?dev))(?:\W.*)?",
    re.IGNORECASE,
)
_BESIDE_A_MEAN = re.compile(r"(?:.*\W)?(?:n|sd|se|cv|min|max|range|count)\W*", re.IGNORECASE)
_MOST_COLUMNS, _MOST_ROWS = 20, 20_000  # Enough to see a pattern in.


def mixed_series(record: Record, key: str) -> Iterator[Diagnostic]:
    if record.raw.numbers is None and record.measured:
        for check in _CHECKS:
            yield from check(record, key)


def _found(record: Record, message: str, fix: str, sure: bool = True, line: int | None = None) -> Diagnostic:
    file = record.raw.file
    return Diagnostic(Code.MIXED_SERIES, message, fix, "warning" if sure else "advice", file=file, line=line)


def _across(record: Record, key: str) -> Iterator[Diagnostic]:
    """A table that is read downward, though its first row looks like the times."""
    raw, time = record.raw, record.roles.time
    if raw.cell_lines or record.long or len(raw.headers) < 4:
        return
    labels = raw.texts[0][:1000].split("\n")
    if raw.no_header:
        top = [text.partition("\n")[0] for text in raw.texts]
        odd = (is_title(top[0]) or time_rank(top[0]) is not None) and labels.count(top[0]) == 1
    else:  # Subjects that are numbered from 1, under times from 0 that are no mere count.
        top, counts = raw.headers, [str(n) for n in range(len(raw.headers))]
        odd = time == 0 and labels[:3] == ["1", "2", "3"][: len(labels)] and top[1:] != counts[:-1]
        odd = odd and top[1] in ("0", "0.0", "0,0")
    if odd and all(map(is_number, filter(None, top[1:]))) and rises(Row(0, top)):
        message = f"The first row, {listed([*map(quoted, top)], 4)}, looks like times, but is not read so."
        yield _found(record, message, f"If the time runs along it, set {key}.transpose=true.")


def _own_times(record: Record, key: str) -> Iterator[Diagnostic]:
    """Tables side by side, of which the later ones are read at the first one's times."""
    raw, time = record.raw, record.roles.time
    if time is None or record.long:
        return
    clocks = [c for c, title in enumerate(raw.headers) if repeats_time(raw.headers[time], title)]
    for name in record.columns if len(clocks) > 1 else ():
        column = record.roles.columns[name]
        own = max((c for c in clocks if c < column), default=time)
        pairs = zip(raw.cells(own), raw.cells(time), strict=True)
        if column not in clocks and any(a != b for a, b in pairs if a):
            message = (
                f"{quoted(name)} is read at the times in column {time}, "
                f"but has other times beside it, in column {own} ({quoted(raw.title(own))})."
            )
            yield _found(
                record, message, f"For tables side by side, set {key}.block=all and {key}.join=true."
            )
            return


def _pooled(record: Record, key: str) -> Iterator[Diagnostic]:
    """Subjects in one trajectory, who then share their doses and inputs. Their times need not be the same."""
    raw, purposes = record.raw, record.request.wanted.required.values()
    is_driven = bool(record.roles.inputs) or any("events" in purpose for purpose in purposes)
    if record.times is None or not (is_driven or record.roles.trajectory is None):
        return
    rows = max(record.groups.values(), key=len)[:_MOST_ROWS]
    t = record.times.values[rows]
    for column in [c for c in record.unused if not record.long or c < record.long.first][:_MOST_COLUMNS]:
        is_id = bool(_OF_SUBJECTS.fullmatch(fold(raw.headers[column])))
        if not (is_id or (is_driven and not record.long and (t[1:] < t[:-1]).any())):
            continue
        labels = np.array(id_cells(raw, column), object)[rows]
        spans = pd.Series(t).groupby(labels).agg(["min", "max"]).drop("", errors="ignore").sort_values("min")
        spans = spans[spans["min"] < spans["max"]]  # A sample's id has one time.
        overlap = (spans["min"].to_numpy()[1:] < spans["max"].to_numpy()[:-1]).any()
        restarts = np.array_equal(labels[1:] != labels[:-1], t[1:] < t[:-1])
        if overlap and (is_id or restarts):
            which = (
                f"{listed([*map(quoted, spans.index)], 3)} in the unused column {quoted(raw.title(column))}"
            )
            message = (
                f"The rows of {which} are one trajectory" + ", with the doses and inputs of all" * is_driven
            )
            fix = f"If they are separate runs, set {key}.trajectory={raw.as_key(column)}."
            fix += " For replicates, name it 'replicate'." * (not is_driven)
            yield _found(record, f"{message}.", fix, sure=is_driven)


def layout_doubt(record: Record, key: str) -> str:
    """The key to try, for a table in which the model finds no measurement."""
    raw = record.raw
    if record.config.transpose:
        return rows_as_runs(key) if record.roles.trajectory is None else ""
    if record.times is None or record.long or raw.numbers is not None:
        return ""
    rows = max(record.groups.values(), key=len)[:_MOST_ROWS]
    t = record.times.values[rows].tolist()
    for column in record.unused[:_MOST_COLUMNS] if 3 * len(set(t)) <= 2 * len(t) else ():
        labels = np.array(raw.cells(column), object)[rows].tolist()
        names = [*dict.fromkeys(labels)]
        tells_apart = 2 * len(set(zip(t, labels, strict=True))) >= 3 * len(set(t))
        if tells_apart and 2 * len(names) <= len(t) and not any(map(is_number, names)):
            which = f"{listed([*map(quoted, names)], 3)} in column {quoted(raw.title(column))}"
            return f"If {which} are what was measured, set {long_setting(raw, column, key)}."
    return ""


def _labelled_rows(record: Record, key: str) -> Iterator[Diagnostic]:
    """An unused column that tells apart what is fitted as one series."""
    raw = record.raw
    columns = [c for c in record.unused if not record.long or c < record.long.first][:_MOST_COLUMNS]
    if record.times is None or not columns:
        return
    rows, series = _measurements(record)
    moments = pd.DataFrame({"series": series, "t": record.times.values[rows]})
    if record.times.nanoseconds is not None:
        moments["fraction"] = record.times.nanoseconds[rows]
    repeats = int(moments.duplicated().sum())
    is_generic = any(OF_VALUES.fullmatch(fold(raw.headers[record.roles.columns[n]])) for n in record.measured)
    recur = 3 * repeats > len(rows)
    for column in columns:
        title = fold(raw.headers[column])
        is_unit, is_name = bool(_OF_UNITS.fullmatch(title)), bool(_OF_NAMES.fullmatch(title))
        is_name |= bool(_MAYBE_OF_NAMES.fullmatch(title)) and (recur or is_generic)
        if not (is_unit or is_name or recur) or is_replicate(title):
            continue
        cells = id_cells(raw, column)
        labelled = moments.assign(label=[cells[row] for row in rows.tolist()])
        if not (names := _several(labelled[~labelled.label.isin(["", "."])])):
            continue
        which = f"{listed([*map(quoted, names)], 3)} in the unused column {quoted(raw.title(column))}"
        message = f"The rows of {which} are fitted as one series."
        if is_unit and not any(map(is_number, names)):  # A numbered unit is a machine or a plot.
            yield _found(record, message, "Convert the values to one unit.")
        elif 2 * labelled.label.nunique() <= len(rows) and (
            is_name or (recur and not labelled.duplicated().any())
        ):
            ids = ",".join(map(raw.as_key, (column, *record.roles.ids)))
            setting = f"'{key}.trajectory=[{ids}]'" if record.roles.ids else f"{key}.trajectory={ids}"
            fix = f"If they are separate runs, set {setting}. For replicates, name it 'replicate'."
            is_group = bool(record.roles.ids and _OF_GROUPS.fullmatch(title))
            if not (record.long or is_group):
                fix = f"If they measure different things, set {long_setting(raw, column, key)}. {fix}"
            yield _found(record, message, fix, sure=is_name or is_group)


def _measurements(record: Record) -> tuple[Indices, Indices]:
    """The first rows that have a measurement, and for each a number that its trajectory and name share."""
    series = np.full(len(record.raw), -1)
    for number, rows in enumerate(record.groups.values()):
        series[rows] = number
    kept = (series >= 0) & np.any([~np.isnan(record.parsed[n].values) for n in record.measured], axis=0)
    if record.long:
        series = series * len(record.long.names) + record.long.codes(record.raw)
    rows = np.flatnonzero(kept)[:_MOST_ROWS]
    return rows, series[rows]


def _several(labelled: pd.DataFrame) -> list[str]:
    """The labels of the first series that has more than one."""
    pairs = labelled[["series", "label"]].drop_duplicates()
    mixed = pairs.series[pairs.series.duplicated()]
    return sorted(pairs.label[pairs.series == mixed.iloc[0]]) if len(mixed) else []


def _restarts(record: Record, key: str) -> Iterator[Diagnostic]:
    """Runs that only a comment, a repeated header or an empty line parts."""
    if record.times is None or record.roles.trajectory is not None or record.long or record.raw.cell_lines:
        return
    (rows,) = record.groups.values()
    t, lines = record.t[rows], record.raw.lines[rows]
    falls = np.flatnonzero(t[1:] < t[:-1])
    if 0 < 2 * len(falls) < len(t) - 1 and (np.diff(lines)[falls] > 1).all() and (t[falls + 1] == t[0]).all():
        message = f"The time begins again after a break; the {len(falls) + 1} parts count as replicates."
        fix = f"If they are separate runs, set {key}.block=all; {key}.block=0 takes the first alone."
        yield _found(record, message, fix, sure=False, line=int(lines[falls[0] + 1]))


def _sections(record: Record, key: str) -> Iterator[Diagnostic]:
    """Ids that are used again under another heading, as animals are numbered afresh in each group."""
    raw = record.raw
    if record.times is None or record.roles.trajectory is None or record.long or record.has_replicates:
        return
    lines = np.unique(raw.lines[np.concatenate([*record.groups.values()])])
    firsts = lines[1:][np.diff(lines) > 1]  # Of the sections after the first.
    for name, rows in record.groups.items() if len(firsts) else ():
        t, sections = record.t[rows], np.searchsorted(firsts, raw.lines[rows], "right")
        falls, parted = t[1:] < t[:-1], np.diff(sections) > 0
        if 0 < 2 * falls.sum() < len(falls) and parted[falls].all():
            message = f"The time of {quoted(name)} begins again after a break, and its parts are pooled."
            fix = f"If they are separate runs, give each group a column and list it under {key}.trajectory, "
            fix += f"or try {key}.block=all. For replicates, add a column 'replicate'."
            yield _found(record, message, fix, line=int(raw.lines[rows[1:][falls][0]]))
            return


def _summaries(record: Record, key: str) -> Iterator[Diagnostic]:
    """Rows such as a group's mean, among the trajectories that they sum up."""
    ids = [name for name in record.groups if _SUMMARY_ID.fullmatch(name)]
    if 0 < len(ids) < len(record.groups):
        ids = [name for name in record.groups if name in ids or _BESIDE_A_MEAN.fullmatch(name)]
        message = f"The rows of {listed([*map(quoted, ids)])} are fitted as runs of their own."
        fix = "If they sum up the others, remove them. If not, give them another id."
        yield _found(record, message, fix, line=int(record.raw.lines[record.groups[ids[0]][0]]))


def _replicate_columns(record: Record, key: str) -> Iterator[Diagnostic]:
    """Unused columns with much the same values, under a title that is spread over them, as GraphPad's are."""
    raw, unused = record.raw, set(record.unused)
    for name in record.measured[:_MOST_COLUMNS]:
        column, values = record.roles.columns[name], record.parsed[name].values
        following = takewhile(unused.__contains__, range(column + 1, column + _MOST_COLUMNS))
        beside = takewhile(partial(_shares_title, raw, column), following)
        if others := [c for c in beside if _are_alike(values, record.numbers.glance(c))]:
            message = f"{quoted(raw.shown(column))} seems to head {len(others) + 1} columns of replicates"
            names = ", ".join(f"{name}_{number}: {c}" for number, c in enumerate(others, 2))
            fix = f"To fit them, add {{{names}}} to {key}.columns, and list those names under model.observe "
            fix += f"as {quoted(name)} is. If they are something else, give them headers of their own."
            yield _found(record, f"{message}, but only the first is fitted.", fix)


def _shares_title(raw: RawTable, first: int, column: int) -> bool:
    """It has none, one that pandas or R made up, or one such as `Rep 2`."""
    title, copy = raw.headers[column], rf"(?:{re.escape(raw.headers[first])})?(?:\.+[0-9]+)?|Unnamed: [0-9]+"
    return not raw.no_header and bool(re.fullmatch(copy, title) or is_replicate(title))


def _are_alike(values: Floats, others: Floats) -> bool:
    """A column of standard deviations is not."""
    both = np.isfinite(values) & np.isfinite(others)
    with np.errstate(over="ignore"):
        return bool(np.abs(values[both] - others[both]).sum() < np.abs(values[both]).sum() / 2)


_CHECKS = _across, _own_times, _pooled, _labelled_rows, _restarts, _sections, _summaries, _replicate_columns
