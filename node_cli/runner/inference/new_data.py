"""New data for a trained model: read as the run's own table was, for the columns that a simulation needs."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from torch import nn

from node_cli.config.schema import Config
from node_cli.data.compressed import read_bytes
from node_cli.data.config import Column, ScenariosConfig, SimulatedConfig, TableConfig
from node_cli.data.dataset import TEST, Dataset, Floats, Trajectory, Wanted
from node_cli.data.elements import families
from node_cli.data.table.load import load_table
from node_cli.data.table.names import fold
from node_cli.diagnostic import Diagnostic, DiagnosticError, EmptyColumn, MissingColumn, bad_data
from node_cli.models.config import EquationsConfig
from node_cli.models.formulas import Formulas
from node_cli.models.model import Model
from node_cli.models.names import first_columns
from node_cli.models.values import initial_of
from node_cli.models.written import Written
from node_cli.runner.inference.changes import Changes
from node_cli.runner.tables import LEADING
from node_cli.runs.tables import as_text

_FOR_EVENTS = "the model's events; it may be empty"
_RUN_HEADER = ",".join(LEADING).encode()


def read_new_data(
    paths: list[str], config: Config, trained: Dataset, model: Model, changes: Changes, own_file: bool = False
) -> Dataset:
    """A dataset with the trained one's columns, with zeros in those that the model does not read.

    `own_file` says that node-train wrote the file itself, as plain CSV.
    """
    needed = needed_columns(config, trained, model, changes)
    if not trained.units.recorded and isinstance(config.dataset, TableConfig):
        with suppress(DiagnosticError):  # The training files say, if they are still there.
            units = load_table(replace(config.dataset, test=None), needed).units
            trained = replace(trained, units=replace(units, elapsed=False))
    table = _settings(paths, config, trained, needed.required)
    starts_itself = model.dynamics and not (model.layout.initial or model.layout.firsts or changes.initial)
    if isinstance(config.dataset, SimulatedConfig) and starts_itself:
        table = replace(table, start=0.0)  # The model's initial values are those at t = 0.
    if own_file:
        table = replace(table, separator=",", decimal="point", encoding="utf-8", sheet=None, header=1)
        ignore = {at: text for at, text in table.ignore.items() if at != (table.long or {}).get("value")}
        table = replace(table, long=None, transpose=False, block=None, join=False, ignore=ignore)
    try:
        dataset = _read(table, needed, trained)
    except DiagnosticError as error:
        if table.time is not None or error.diagnostic.key != "dataset.time":
            raise
        dataset = _timeless(table, needed, trained, config, model, error)
    trajectories = [_completed(each, trained) for each in dataset.trajectories]
    if all(map(_has_run_header, paths)):
        trajectories = [replace(each, id=_unprotected(each.id, trained)) for each in trajectories]
    notes = (*dataset.notes, *map(str, (f for f in dataset.findings if f.severity == "warning")))
    return replace(trained, trajectories=trajectories, notes=notes, image_shape=None)


def _unprotected(written: str, trained: Dataset) -> str:
    """A run's tables have an apostrophe before an id that a spreadsheet would run."""
    is_own = any(each.id == written for each in trained.trajectories)
    return written[1:] if written and as_text(written[1:]) == written and not is_own else written


def needed_columns(config: Config, trained: Dataset, model: Model, changes: Changes) -> Wanted:
    """The columns that a simulation reads, each with its purpose in words."""
    layout, spec = model.layout, config.model
    drivers, shapes = [*layout.inputs, *layout.covariates], dict[str, tuple[int, ...]]()
    measures = {column: model.states[state] for state, column in model.observation.states.items()}
    started = [measures.get(column, column) for column in layout.initial]
    firsts = list(layout.firsts) if set(model.states) - set(changes.initial) else []
    if isinstance(spec, EquationsConfig):
        written = Written(spec, "model", trained.arrays)
        drivers = [name for name in drivers if name in _names_read(model)]
        started = [
            e for n, state in spec.states.items() if initial_of(state) is None for e in written.elements(n)
        ]
        left = {
            n: state for n, state in spec.states.items() if set(written.elements(n)) - set(changes.initial)
        }
        firsts = [c for n in first_columns(replace(spec, states=left), "model") for c in written.columns(n)]
        shapes = written.column_shapes
    events = model.dynamics.row_events.values() if model.dynamics else ()
    cells = [cell for event in events for cell in (event.column, *event.cells)]
    wholes = {element: title for title, each in families(started).items() for element in each}
    needed = {
        **(
            dict.fromkeys(cells, _FOR_EVENTS) if model.dynamics else dict.fromkeys(layout.cells, "the inputs")
        ),
        **{
            column: _for_initial_value(state, wholes[state])
            for state, column in zip(started, layout.initial, strict=True)
            if state not in changes.initial
        },
        **dict.fromkeys(firsts, "an initial value, which uses its first observation"),
        **{n: f"the model's inputs; or give --set {n}=VALUE" for n in drivers if n not in changes.values},
    }
    stems = set(map(_stem, needed))
    return Wanted(needed, arrays={name: shape for name, shape in shapes.items() if name in stems})


def _stem(column: str) -> str:
    return column.partition("[")[0]


def _for_initial_value(state: str, family: str) -> str:
    given = f"{state}=VALUE" if state == family else f"{family.rstrip('[.]_')}=FILE.npy"
    return f"the initial value of {state}; or give --initial {given}"


def _names_read(model: Model) -> set[str]:
    functions: list[nn.Module | None] = [model.observation.channels]
    steady = model.system.steady_start
    for system in (model.system, *([steady.system] if steady else [])):
        functions += [system.field, system.start, system.conditions, *(each.action for each in system.events)]
    parts = (part for function in functions if function is not None for part in function.modules())
    return {name for part in parts if isinstance(part, Formulas) for name, _, _ in part.leaves}


def _settings(paths: list[str], config: Config, trained: Dataset, needed: dict[str, str]) -> TableConfig:
    inputs: list[Column] = [name for name in trained.inputs if name in needed]
    covariates: list[Column] = [name for name in trained.covariates if name in needed]
    plain = TableConfig(path=paths, trajectory="trajectory", inputs=inputs, covariates=covariates)
    table = config.dataset
    if not isinstance(table, TableConfig):
        return replace(plain, start=0.0 if isinstance(table, ScenariosConfig) else None)
    levels = {name: words for name, words in table.levels.items() if name in needed}
    if all(map(_has_run_header, paths)):
        protected: dict[str, Column] = {n: str(as_text(n)) for n in needed if as_text(n) != n}
        return replace(plain, time="t", start=table.start, levels=levels, columns=protected)
    # An input or a covariate that was listed by position is found there again, under the model's name.
    listed = zip((*trained.inputs, *trained.covariates), (*table.inputs, *table.covariates), strict=True)
    placed = {name: at for name, at in listed if name != at and name not in table.columns}
    ignore = {
        at: condition
        for at, condition in table.ignore.items()
        if str(at).isdigit() or at == (table.long or {}).get("value") or fold(str(at)) in map(fold, needed)
    }
    read = {*needed, *(name for text in ignore.values() for name in trained.columns if name in str(text))}
    unread = {*trained.columns, *map(_stem, trained.columns)} - {*read, *map(_stem, read)}
    columns = {name: at for name, at in (table.columns | placed).items() if name not in unread}
    whole = replace(table, rows=None, skip=0, validation=0.0, test=None, levels=levels)
    return replace(whole, path=paths, columns=columns, ignore=ignore, inputs=inputs, covariates=covariates)


def _has_run_header(path: str) -> bool:
    """Whether the file starts with the columns of a run's data.csv."""
    try:
        return read_bytes(path, len(_RUN_HEADER) + 1).rstrip(b",\r\n") == _RUN_HEADER
    except DiagnosticError:
        return False  # It is a glob, or the reader will report the error.


def _read(table: TableConfig, needed: Wanted, trained: Dataset) -> Dataset:
    """If the id column is missing, read the file as one trajectory, provided that its times are in order."""
    try:
        return _load(table, needed, trained)
    except DiagnosticError as error:
        key = error.diagnostic.key
        if key not in ("dataset.trajectory", *(f"dataset.columns.{name}" for name in table.id_columns)):
            raise
        columns = {name: at for name, at in table.columns.items() if name not in table.id_columns}
        dataset = _load(replace(table, trajectory=None, columns=columns), needed, trained)
        if any(each.lines is not None and (np.diff(each.lines) < 0).any() for each in dataset.trajectories):
            raise
        return dataset


def _load(table: TableConfig, needed: Wanted, trained: Dataset) -> Dataset:
    try:
        return load_table(table, needed, trained)
    except DiagnosticError as error:
        finding, cause, purposes = error.diagnostic, error.diagnostic.cause, needed.required
        if isinstance(cause, EmptyColumn) and purposes.get(cause.name) == _FOR_EVENTS:  # No event fires.
            others = {name: why for name, why in purposes.items() if name != cause.name}
            dataset = _load(table, replace(needed, required=others), trained)
            trajectories = [_with_empty(each, cause.name) for each in dataset.trajectories]
            return replace(dataset, trajectories=trajectories)
        if purpose := _purpose_of_missing(finding, purposes):
            fix = f"Add it: it is needed for {purpose}."
            raise DiagnosticError(replace(finding, fix=fix, key=None)) from None
        raise


def _purpose_of_missing(finding: Diagnostic, needed: dict[str, str]) -> str | None:
    """What the missing column is needed for, whether it is read by its name or through `dataset.columns`."""
    if isinstance(finding.cause, MissingColumn):
        for name, purpose in needed.items():
            if name == finding.cause.name or finding.key == f"dataset.columns.{name}":
                return purpose
    return None


def _with_empty(trajectory: Trajectory, column: str) -> Trajectory:
    return replace(trajectory, columns=trajectory.columns | {column: np.full(len(trajectory), np.nan)})


def _timeless(
    table: TableConfig, needed: Wanted, trained: Dataset, config: Config, model: Model, error: DiagnosticError
) -> Dataset:
    """Scenarios and coordinates need no time column: each row is a case of its own."""
    rows = replace(table, dt=1.0, trajectory=None, covariates=[], start=None)
    if isinstance(config.dataset, ScenariosConfig):
        dataset, until = _load(rows, needed, trained), np.array([config.dataset.until], np.float64)
        cases = [each.take(slice(i, i + 1)) for each in dataset.trajectories for i in range(len(each))]
        return replace(
            dataset, trajectories=[_scenario(str(i), c, until) for i, c in enumerate(cases)], notes=()
        )
    uses_time = any(isinstance(m, Formulas) and "t" in m.kinds for m in model.module.modules())
    if model.dynamics is None and not uses_time:
        return _load(rows, needed, trained)
    raise DiagnosticError(replace(error.diagnostic, fix="Give the file one time column, called t.", key=None))


def _scenario(name: str, row: Trajectory, until: Floats) -> Trajectory:
    covariates = {column: float(values[0]) for column, values in row.columns.items()}
    for column in (column for column, value in covariates.items() if np.isnan(value)):
        raise bad_data(f"This scenario has no value of '{column}'.", "Fill it in.", row.file, row.line(0))
    return replace(row, id=name, start=0.0, t=until, covariates=covariates)


def _completed(trajectory: Trajectory, trained: Dataset) -> Trajectory:
    zeros = np.zeros(len(trajectory))
    return replace(
        trajectory,
        split=np.full(len(trajectory), TEST, np.int8),
        columns={name: trajectory.columns.get(name, zeros) for name in trained.columns},
        covariates={name: trajectory.covariates.get(name, 0.0) for name in trained.covariates},
    )
