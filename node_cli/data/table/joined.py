"""`dataset.join`: tables that each have their own columns and times, as one record."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from node_cli.data.config import Column
from node_cli.data.dataset import Floats
from node_cli.data.reading import quoted
from node_cli.data.table.days import DAY
from node_cli.data.table.headers import Headers
from node_cli.data.table.ids import table_labels
from node_cli.data.table.names import fold
from node_cli.data.table.raw import RawTable, listed_headers
from node_cli.data.table.record import Record, widened
from node_cli.data.table.roles import Request
from node_cli.data.table.series import Series
from node_cli.data.table.times import DURATIONS, PLAIN_NUMBERS, Instant
from node_cli.data.table.units import common_units
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, MissingColumn, bad_config, bad_data


def join(tables: Sequence[RawTable], request: Request) -> tuple[list[Record], list[Series], Request]:
    """Also gives the request with the names of its inputs and covariates."""
    _refuse_positions(request)
    labels = table_labels(tables)
    records = [
        Record(raw, _narrowed(request, raw, label, labels)) for raw, label in zip(tables, labels, strict=True)
    ]
    _check_names(records, request)
    _check_clocks(records, labels)
    common_units(records, None)  # Before times in different units are found to overlap.
    origins, parts = _origins(records), dict[str, dict[str, Series]]()
    for record, label in zip(records, labels, strict=True):
        for series in record.series(origins):
            parts.setdefault(series.id, {})[label] = series
    config = request.config
    inputs, covariates = (tuple(map(str, names)) for names in (config.inputs, config.covariates))
    settled = replace(request, inputs=request.inputs or inputs, covariates=request.covariates or covariates)
    return records, [_joined(each, settled) for each in parts.values()], settled


def _refuse_positions(request: Request) -> None:
    config = request.config
    for key in ("inputs", "covariates", "ignore", "columns"):
        references = config.columns.values() if key == "columns" else getattr(config, key)
        if any(isinstance(each, int) for each in references):
            message = "A position does not say which of the joined files is meant."
            fix = "Name it under dataset.columns with its file's stem, as in {x: probe/1}."
            raise bad_config(f"{request.key}.{key}", message, fix)


def _narrowed(request: Request, raw: RawTable, label: str, labels: list[str]) -> Request:
    """What this table can give. `label/header` is a column of one table alone."""
    config, headers = request.config, Headers(widened(raw, request)[1])
    columns: dict[str, Column] = {}
    for name, header in config.columns.items():
        owner = max((each for each in labels if str(header).startswith(f"{each}/")), key=len, default=None)
        if owner == label:
            columns[name] = str(header)[len(label) + 1 :]
        elif owner is None and headers.has(header):
            columns[name] = header
    headers.rename(columns, f"{request.key}.columns")
    elsewhere = {fold(name) for name in config.columns if name not in columns}

    def has(name: Column) -> bool:
        return fold(str(name)) not in elsewhere and headers.has(name)

    clocks = [each for each in config.time_columns if isinstance(each, int) or has(each)]
    has_time = clocks == config.time_columns
    own = replace(
        config,
        time=config.time if has_time else clocks if len(clocks) > 1 else None,  # Else it has one of its own.
        columns=columns,
        inputs=[*filter(has, config.inputs)],
        covariates=[*filter(has, config.covariates)],
        levels={name: words for name, words in config.levels.items() if has(name)},
    )
    names = (*request.wanted.required, *request.wanted.optional)
    wanted = replace(
        request.wanted, required={}, optional=tuple(n for n in names if fold(n) not in elsewhere)
    )
    conditions = {name: each for name, each in request.conditions.items() if has(name)}
    return replace(request, config=own, wanted=wanted, conditions=conditions, inputs=None, covariates=None)


def _check_names(records: list[Record], request: Request) -> None:
    """Each that is needed must be in some table."""
    config, key = request.config, request.key
    needed = {name: f"{key}.columns.{name}" for name in config.columns}
    needed = {n: at for n, at in needed.items() if not any(n in each.config.columns for each in records)}
    found = {name for record in records for name in record.roles.columns}
    for part in ("inputs", "covariates", "ignore"):
        needed |= {str(name): f"{key}.{part}" for name in getattr(config, part) if name not in found}
    needed |= {name: at for name, at in request.wanted.required.items() if name not in found}
    timed = {name for record in records for name in record.config.time_columns}
    needed |= {str(name): f"{key}.time" for name in config.time_columns if name not in timed}
    for name, at in needed.items():
        header = str(config.columns.get(name, name))
        message = f"None of the joined tables has a column {quoted(header)}."
        known = listed_headers([*dict.fromkeys(title for each in records for title in each.raw.headers)])
        finding = Diagnostic(
            Code.BAD_DATA, message, f"They have {known}.", key=at, cause=MissingColumn(header)
        )
        raise DiagnosticError(finding)


def _check_clocks(records: list[Record], labels: list[str]) -> None:
    kinds = [record.times.kind if record.times else PLAIN_NUMBERS for record in records]
    for label, kind, record in zip(labels, kinds, records, strict=True):
        if kind != kinds[0]:
            message = f"The times of {labels[0]} are {kinds[0]}, and those of {label} are {kind}."
            fix = "To join them, write their times in one way."
            if {kind, kinds[0]} == {DURATIONS, "clock times"}:
                fix += " If all are durations, set dataset.clock=elapsed."
            raise bad_data(message, fix, record.raw.file)
    clocks = [
        each.times.values for each in records if each.times and each.times.wraps and kinds[0] != DURATIONS
    ]
    if len(clocks) > 1 and max(map(np.nanmax, clocks)) - min(map(np.nanmin, clocks)) > DAY / 2:
        message = "These times of day lie over 12 hours apart, so nothing shows which day each is on."
        raise bad_data(message, "To join the files, add the dates.", records[0].raw.file)


def _origins(records: list[Record]) -> dict[str, Instant]:
    origins: dict[str, Instant] = {}
    for record in records:
        for name, rows in record.groups.items() if record.times else ():
            assert record.times is not None
            first = record.times.first(rows)
            origins[name] = min(first, origins.get(name, first))
    return origins


def _joined(parts: dict[str, Series], request: Request) -> Series:
    _refuse_overlaps(parts, request)
    each = list(parts.values())
    names = dict.fromkeys(name for part in each for name in part.columns)

    def cells(part: Series, name: str) -> Floats:
        return part.columns.get(name, np.full(len(part.t), np.nan))

    columns = {name: np.concatenate([cells(part, name) for part in each]) for name in names}
    whole = replace(each[0], t=np.concatenate([part.t for part in each]), columns=columns, lines=None)
    sources = np.repeat(np.arange(len(each)), [len(part.t) for part in each])
    for name in set(request.covariates or ()) & set(names):
        if len(np.unique(columns[name][~np.isnan(columns[name])])) > 1:
            return whole.in_order()  # To be refused. Merging could hide that they differ.
    return whole.merged(sources, []).in_order()


def _refuse_overlaps(parts: dict[str, Series], request: Request) -> None:
    """A column may go on in another file. At the same times, the two are more likely two sensors."""
    for (label, one), (other_label, other) in combinations(parts.items(), 2):
        for name in sorted(one.columns.keys() & other.columns.keys() - set(request.covariates or ())):
            a, b = (part.t[~np.isnan(part.columns[name])] for part in (one, other))
            if len(a) and len(b) and a[0] <= b[-1] and b[0] <= a[-1]:
                message = f"Both {label} and {other_label} have {quoted(name)}, at times that overlap."
                fix = (
                    f"Name each under {request.key}.columns, as in "
                    f"{{a: {label}/{name}, b: {other_label}/{name}}}. Separate runs need no join."
                )
                raise bad_data(message, fix, other.file)
