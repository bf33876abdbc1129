"""`dataset=table`: users' own files as a dataset."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from node_cli.data.config import Column, TableConfig
from node_cli.data.dataset import TEST, Dataset, Trajectory, Wanted, censoring_column
from node_cli.data.elements import abridged
from node_cli.data.reading import quoted
from node_cli.data.splits import check_share, hold_out
from node_cli.data.table.doubts import doubts
from node_cli.data.table.durations import SECONDS
from node_cli.data.table.files import find_files
from node_cli.data.table.ids import name_by_table, set_apart, table_labels
from node_cli.data.table.joined import join
from node_cli.data.table.long import long_keys
from node_cli.data.table.mixed import layout_doubt
from node_cli.data.table.names import fold
from node_cli.data.table.raw import RawTable, Reading, counted, listed
from node_cli.data.table.record import Record
from node_cli.data.table.roles import Request
from node_cli.data.table.series import Series, trajectory_of
from node_cli.data.table.settings import check_settings, inherit_for_test, leading_rows, reading_of
from node_cli.data.table.sheets import EVERY_BLOCK, Survey, read_tables
from node_cli.data.table.times import PLAIN_NUMBERS
from node_cli.data.table.transposed import VALUE, rows_as_runs
from node_cli.data.table.units import common_units
from node_cli.diagnostic import Code, DiagnosticError, EmptyColumn, MissingColumn, bad_data
from node_cli.expressions.shapes import element_names

if TYPE_CHECKING:
    from node_cli.expressions.conditions import RowCondition

Reader = Callable[[str, Reading], tuple[RawTable, ...]]


def load_table(config: TableConfig, wanted: Wanted, trained: Dataset | None = None) -> Dataset:
    """`trained` is the training data, if this is new data for the same model."""
    check_settings(config, "dataset")
    check_share(config.validation)
    test = inherit_for_test(config)
    read = lru_cache(maxsize=None if test else 0)(read_tables)  # A test record may be in the same file.
    asked = Reading(expected=_expected_names(config, wanted), everything=wanted.everything)
    reserved = tuple(test.columns.values()) if test and test.path == config.path else ()
    request = Request(
        config, "dataset", wanted, _conditions(config, "dataset"), reserved=reserved, trained=trained
    )
    training = _without_masked_elements(_load(request, read, asked), wanted)
    _refuse_empty_columns(training)
    training = replace(training, trajectories=hold_out(training.trajectories, config.validation))
    return _with_test(training, test, wanted, read, asked, leading_rows(config)) if test else training


def _with_test(
    training: Dataset, config: TableConfig, wanted: Wanted, read: Reader, asked: Reading, leading: int
) -> Dataset:
    same = Wanted(wanted.required, tuple(training.measured), arrays=wanted.arrays, censoring=wanted.censoring)
    conditions = _conditions(config, "dataset.test")
    request = Request(config, "dataset.test", same, conditions, training.inputs, training.covariates)
    test = _load(replace(request, estimate_start=leading, trained=training), read, asked)
    present = test.trajectories[0].columns
    scored = {name for name in training.measured if name in present and _has_values(test, name)}
    if training.measured and not scored:
        message = f"The test record has no values for {listed([*map(quoted, training.measured)])}."
        raise bad_data(message, "Name its columns under dataset.test.columns.", test.trajectories[0].file)
    notes = list(test.notes)
    if unscored := [quoted(name) for name in training.measured if name not in scored]:
        notes.append(f"no values for {listed(unscored)}")
    marks = [each for each in map(censoring_column, training.measured) if each in present]
    columns = list(dict.fromkeys([*training.columns, *marks]))
    trajectories = [
        replace(_with_columns(one, columns), split=np.full(len(one), TEST, np.int8))
        for one in set_apart(test.trajectories, training.trajectories)
    ]
    return replace(
        training,
        trajectories=[_with_columns(one, columns) for one in training.trajectories] + trajectories,
        notes=(*training.notes, *(f"test: {note}" for note in notes if note not in training.notes)),
        findings=tuple(dict.fromkeys([*training.findings, *test.findings])),
    )


def _load(request: Request, read: Reader, asked: Reading) -> Dataset:
    if request.trained and request.trained.units.elapsed and request.config.clock in (None, "hours"):
        request = replace(request, config=replace(request.config, clock="elapsed"))
    files, reading = find_files(request.config.path, f"{request.key}.path"), reading_of(request.config, asked)
    readings = dict.fromkeys(files, reading)
    while True:
        try:
            return _dataset([raw for file in files for raw in read(file, readings[file])], request, files)
        except DiagnosticError as error:
            fault = error.diagnostic
            if fault.code != Code.BAD_DATA or fault.file not in readings:
                raise
        survey = Survey(fault.file, readings[fault.file])
        if not survey.has_runs:
            raise DiagnosticError(survey.explained(fault, request.key))
        # Files of one record are alike, and each would be refused in its turn.
        surveys = (survey if file == fault.file else Survey(file, readings[file]) for file in files)
        readings |= {each.file: replace(reading, block=EVERY_BLOCK) for each in surveys if each.has_runs}


def _records(tables: list[RawTable], request: Request) -> tuple[list[Record], list[list[Series]], Request]:
    """The trajectories come in a list for each table, or in one list if the tables are joined."""
    if request.config.join and len(tables) > 1:
        joined, series, request = join(tables, request)
        return joined, [series], request
    records, groups = list[Record](), []
    for raw in tables:
        records.append(record := _record(raw, request, tables))
        groups.append(record.series())
        # Later files are matched against the column names of the earlier ones.
        optional = tuple(dict.fromkeys([*request.wanted.optional, *record.columns]))
        wanted, roles = replace(request.wanted, optional=optional), record.roles
        request = replace(request, wanted=wanted, inputs=roles.inputs, covariates=roles.covariates)
    names = dict.fromkeys(name for record in records for name in record.columns)
    for record in records:
        if absent := [quoted(name) for name in names if name not in record.columns]:
            record.notes.append(f"no column {listed(absent)}, so those cells count as missing")
    return records, groups, request


def _record(raw: RawTable, request: Request, tables: list[RawTable]) -> Record:
    """A missing column may be a name in a long table, or lie in another of the tables."""
    try:
        return Record(raw, request)
    except DiagnosticError as error:
        fault = error.diagnostic
        in_condition = any(each.key == fault.key for each in request.conditions.values())
        if not isinstance(fault.cause, MissingColumn) or request.config.long or in_condition:
            raise
        name = fault.cause.name
        if request.config.transpose and (name == VALUE or fault.key == f"{request.key}.trajectory"):
            needs_times = "Rows can be trajectories only under a row of times, with no dt."
            fix = f"{needs_times if request.config.dt else rows_as_runs(request.key)} Otherwise: {fault.fix}"
            raise DiagnosticError(replace(fault, fix=fix)) from None
        if holder := next((each for each in tables if fold(name) in map(fold, each.headers)), None):
            fix = (
                f"{Path(holder.file).name} has it: if the tables record one run, set {request.key}.join=true."
            )
            fault = replace(fault, fix=f"{fix} Otherwise: {fault.fix}")
            raise (error if holder is raw else DiagnosticError(fault)) from None
        if (advice := long_keys(raw, [name], request.key)) is None:
            raise
        raise DiagnosticError(replace(fault, fix=advice, cause=None)) from None


def _dataset(tables: list[RawTable], request: Request, files: list[str]) -> Dataset:
    config = request.config
    records, groups, request = _records(tables, request)
    names = dict.fromkeys(name for record in records for name in record.columns)
    marked = {name for group in groups for series in group for name in series.columns}
    columns = [*names, *(each for each in map(censoring_column, names) if each in marked)]
    has_ids = any(record.roles.trajectory is not None for record in records)
    labelled = zip(table_labels(tables), groups, strict=False)
    by_table = {label: [trajectory_of(each, request) for each in group] for label, group in labelled}
    trajectories = [_with_columns(one, columns) for one in name_by_table(by_table, has_ids)]
    dataset = Dataset(trajectories, request.inputs or (), config.hold, request.covariates or ())
    if not dataset.measured:
        _refuse_unmeasured(tables[0], request)
    units, clashes = common_units(records, request.trained)
    unused = {record.unused_columns for record in records}
    return replace(
        dataset,
        notes=(_summary(dataset, files), *_merged_notes(records)),
        unused_columns=unused.pop() if len(unused) == 1 else (),
        levels={name: [*map(str, config.levels[name])] for name in columns if name in config.levels},
        findings=(*clashes, *doubts(records, request.key)),
        units=units,
        layout_doubt="" if dataset.measured else layout_doubt(records[0], request.key),
        unit_doubt=_unit_doubt(records[0], dataset),
    )


def _refuse_unmeasured(raw: RawTable, request: Request) -> None:
    """Unless the model may need no measurements."""
    wanted, config = request.wanted, request.config
    if wanted.everything:
        fix = "Check the columns' cells, or name the ones to fit under dataset.columns."
        raise bad_data("The table has no column of numbers left to fit.", fix, raw.file)
    if config.long is None and (advice := long_keys(raw, wanted.optional, request.key)):
        raise bad_data("No column has the name of a state.", advice, raw.file)


def _unit_doubt(record: Record, dataset: Dataset) -> str:
    if record.times is None or record.times.kind == PLAIN_NUMBERS or record.config.time_unit is not None:
        return ""
    span = max(each.end - float(each.clock[0]) for each in dataset.trajectories)
    unit = [name for name in ("minute", "hour", "day", "year") if span >= 3 * SECONDS[name]]
    if not unit:
        return ""
    return (
        f"The {record.times.kind} are counted in seconds, so t runs over {span:.3g}. "
        f"If the model's rates are per {unit[-1]}, set dataset.time_unit={unit[-1]}."
    )


def _conditions(config: TableConfig, key: str) -> dict[Column, RowCondition]:
    if not config.ignore:
        return {}
    from node_cli.expressions.conditions import RowCondition  # Imports torch, which few tables need.

    return {column: RowCondition(text, f"{key}.ignore.{column}") for column, text in config.ignore.items()}


def _expected_names(config: TableConfig, wanted: Wanted) -> frozenset[str]:
    named = [*config.time_columns, *config.id_columns, *config.columns.values(), *config.inputs]
    named += [*config.covariates, *(config.long or {}).values()]
    return frozenset(
        fold(name) for name in (*named, *wanted.required, *wanted.optional) if isinstance(name, str)
    )


def _with_columns(trajectory: Trajectory, names: list[str]) -> Trajectory:
    present = trajectory.columns
    columns = {name: present[name] if name in present else np.full(len(trajectory), np.nan) for name in names}
    return replace(trajectory, columns=columns)


def _has_values(dataset: Dataset, name: str) -> bool:
    return any(not np.isnan(one.columns[name]).all() for one in dataset.trajectories)


def _without_masked_elements(dataset: Dataset, wanted: Wanted) -> Dataset:
    """A file of arrays cannot leave out a dead pixel's column, so one with no values counts as left out."""
    masked, measured = set[str](), set(dataset.measured)
    for name, shape in wanted.arrays.items():
        elements = [each for each in element_names(name, shape) if each in measured]
        empty = {each for each in elements if each not in wanted.required and not _has_values(dataset, each)}
        masked |= empty if len(empty) < len(elements) else set()
    if not masked:
        return dataset
    kept = [name for name in dataset.columns if name not in masked]
    note = f"never measured: {listed([name for name in dataset.columns if name in masked])}"
    trajectories = [_with_columns(one, kept) for one in dataset.trajectories]
    return replace(dataset, trajectories=trajectories, notes=(*dataset.notes, note))


def _refuse_empty_columns(dataset: Dataset) -> None:
    for name in dataset.measured:
        if not _has_values(dataset, name):
            fix = "Fill it in or remove the column; check dataset.rows, dataset.ignore and dataset.missing."
            message, file = f"Column {quoted(name)} has no values.", dataset.trajectories[0].file
            raise bad_data(message, fix, file, cause=EmptyColumn(name))


def _summary(dataset: Dataset, files: list[str]) -> str:
    trajectories = dataset.trajectories
    source = Path(files[0]).name if len(files) == 1 else counted(len(files), "file")
    rows = counted(sum(map(len, trajectories)), "row")
    size = f"{rows} in {counted(len(trajectories), 'trajectory', 'trajectories')}"
    times = np.concatenate([one.t for one in trajectories])
    finite = times[np.isfinite(times)]
    span = f"t from {finite.min():.10g} to {finite.max():.10g}" if len(finite) else "all at t = inf"
    span += " and at inf" * (0 < len(finite) < len(times))
    marks = set(map(censoring_column, dataset.columns))
    columns = [name for name in dataset.columns if name not in marks]
    gaps = sum(int(np.isnan(dataset.stacked(name)).sum()) for name in columns)
    missing = f", {counted(gaps, 'missing cell')}" if gaps else ""
    return f"{source}: {size}, {span}; columns {listed(abridged(columns)) or 'none'}{missing}"


def _merged_notes(records: list[Record]) -> list[str]:
    """Each note once, with the tables that it concerns unless that is all of them."""
    tables: dict[str, list[str]] = {}
    for record in records:
        name = Path(record.raw.file).name + f" ({record.raw.label})" * bool(record.raw.label)
        for note in record.notes:
            tables.setdefault(note, []).append(name)
    return [
        note if len(names) == len(records) else f"{listed(names, 2)}: {note}"
        for note, names in tables.items()
    ]
