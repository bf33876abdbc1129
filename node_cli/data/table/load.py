"""`dataset=table`: users' own files as a dataset."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from node_cli.data.config import Column, TableConfig
from node_cli.data.dataset import TEST, Dataset, Trajectory, Wanted, censoring_column
from node_cli.data.elements import abridged
from node_cli.data.reading import quoted
from node_cli.data.splits import check_share, hold_out
from node_cli.data.table.files import find_files
from node_cli.data.table.formats import read_raw_table
from node_cli.data.table.ids import name_by_file, set_apart
from node_cli.data.table.names import fold
from node_cli.data.table.raw import RawTable, Reading, counted, listed
from node_cli.data.table.record import FileRecord, read_record
from node_cli.data.table.roles import Request
from node_cli.data.table.settings import check_settings, inherit_for_test, reading_of
from node_cli.diagnostic import EmptyColumn, bad_data
from node_cli.expressions.shapes import element_names

Reader = Callable[[str, Reading], RawTable]


def load_table(config: TableConfig, wanted: Wanted) -> Dataset:
    check_settings(config, "dataset")
    check_share(config.validation)
    test = inherit_for_test(config)
    read = lru_cache(maxsize=None if test else 0)(read_raw_table)  # A test record may be in the same file.
    asked = Reading(expected=_expected_names(config, wanted), everything=wanted.everything)
    reserved = tuple(test.columns.values()) if test and test.path == config.path else ()
    request = Request(config, "dataset", wanted, _conditions(config, "dataset"), reserved=reserved)
    training = _without_masked_elements(_load(request, read, asked), wanted)
    _refuse_empty_columns(training)
    training = replace(training, trajectories=hold_out(training.trajectories, config.validation))
    return _with_test(training, test, wanted, read, asked) if test else training


def _with_test(
    training: Dataset, config: TableConfig, wanted: Wanted, read: Reader, asked: Reading
) -> Dataset:
    same = Wanted(wanted.required, tuple(training.measured), arrays=wanted.arrays, censoring=wanted.censoring)
    conditions = _conditions(config, "dataset.test")
    request = Request(config, "dataset.test", same, conditions, training.inputs, training.covariates)
    test = _load(request, read, asked)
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
    )


def _load(request: Request, read: Reader, asked: Reading) -> Dataset:
    config = request.config
    records: dict[str, FileRecord] = {}
    names: dict[str, None] = {}
    reading = reading_of(config, asked)
    for file in find_files(config.path, f"{request.key}.path"):
        record = records[file] = read_record(read(file, reading), request)
        names |= dict.fromkeys(record.roles.columns)
        # Later files are matched against the column names of the earlier ones.
        wanted = replace(request.wanted, optional=tuple(dict.fromkeys([*request.wanted.optional, *names])))
        request = replace(
            request, wanted=wanted, inputs=record.roles.inputs, covariates=record.roles.covariates
        )
    for record in records.values():
        if absent := [quoted(name) for name in names if name not in record.roles.columns]:
            record.notes.append(f"no column {listed(absent)}, so those cells count as missing")
    groups = {file: record.trajectories for file, record in records.items()}
    marked = {name for record in records.values() for name in record.trajectories[0].columns}
    columns = [*names, *(each for each in map(censoring_column, names) if each in marked)]
    has_ids = any(record.roles.trajectory is not None for record in records.values())
    trajectories = [_with_columns(one, columns) for one in name_by_file(groups, has_ids)]
    dataset = Dataset(trajectories, request.inputs or (), config.hold, request.covariates or ())
    if request.wanted.everything and not dataset.measured:
        fix = "Check the columns' cells, or name the ones to fit under dataset.columns."
        raise bad_data("The table has no column of numbers left to fit.", fix, trajectories[0].file)
    notes = (_summary(dataset, list(records)), *_merged_notes(records))
    unused = {record.unused_columns for record in records.values()}
    levels = {name: [*map(str, config.levels[name])] for name in columns if name in config.levels}
    return replace(
        dataset, notes=notes, unused_columns=unused.pop() if len(unused) == 1 else (), levels=levels
    )


def _conditions(config: TableConfig, key: str) -> dict[Column, list[str]]:
    if not config.ignore:
        return {}
    from node_cli.expressions.columns import names_in  # Imports torch, which few tables need.

    return {
        column: [name for name in names_in(str(text), f"{key}.ignore.{column}") if name != "t"]
        for column, text in config.ignore.items()
    }


def _expected_names(config: TableConfig, wanted: Wanted) -> frozenset[str]:
    named = [config.time, config.trajectory, *config.columns.values(), *config.inputs, *config.covariates]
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
    first, last = min(one.t[0] for one in trajectories), max(one.t[-1] for one in trajectories)
    span = f"t from {first:.10g} to {last:.10g}"
    marks = set(map(censoring_column, dataset.columns))
    columns = [name for name in dataset.columns if name not in marks]
    gaps = sum(int(np.isnan(dataset.stacked(name)).sum()) for name in columns)
    missing = f", {counted(gaps, 'missing cell')}" if gaps else ""
    return f"{source}: {size}, {span}; columns {listed(abridged(columns)) or 'none'}{missing}"


def _merged_notes(records: dict[str, FileRecord]) -> list[str]:
    """Each note once, with the files that it concerns unless that is all of them."""
    files: dict[str, list[str]] = {}
    for file, record in records.items():
        for note in record.notes:
            files.setdefault(note, []).append(Path(file).name)
    return [
        note if len(names) == len(records) else f"{listed(names, 2)}: {note}" for note, names in files.items()
    ]
