"""One file's cells as trajectories."""

from dataclasses import dataclass

import numpy as np

from node_cli.data.dataset import TRAIN, Floats, Trajectory, censoring_column
from node_cli.data.elements import families
from node_cli.data.reading import quoted
from node_cli.data.table.ids import group_rows
from node_cli.data.table.levels import read_levels
from node_cli.data.table.numbers import Mask, NumberReader, Parsed
from node_cli.data.table.raw import Indices, RawTable, counted, listed, listed_headers, on_lines
from node_cli.data.table.roles import Request, Roles, assign_roles
from node_cli.data.table.settings import DECIMAL_MARKS
from node_cli.data.table.times import Times, read_times
from node_cli.diagnostic import bad_config, bad_data, suggest


@dataclass(frozen=True)
class FileRecord:
    trajectories: list[Trajectory]
    roles: Roles
    notes: list[str]
    unused_columns: tuple[str, ...]


def read_record(whole: RawTable, request: Request) -> FileRecord:
    config = request.config
    notes = list(whole.notes)
    raw = _chosen_rows(whole, request, notes)
    numbers = NumberReader(raw, whole, DECIMAL_MARKS.get(config.decimal or ""), config.missing, notes)
    roles = assign_roles(numbers, request)
    times, dates = (None, None) if roles.time is None else read_times(numbers, roles.time, config)
    builder = _Builder(numbers, roles, request, times)
    trajectories = builder.trajectories()
    unused = _unused_columns(raw, roles, dates)
    notes = list(dict.fromkeys(notes + _role_notes(raw, roles, request, unused)))
    return FileRecord(trajectories, roles, notes, unused)


def _chosen_rows(raw: RawTable, request: Request, notes: list[str]) -> RawTable:
    if request.config.rows is None:
        return raw
    first, end = request.config.rows
    first, end = first or 0, len(raw) if end is None else end
    if not first < end <= len(raw):
        message = f"Rows {first} to {end} are asked for, but {raw.file} has {counted(len(raw), 'data row')}."
        raise bad_config(f"{request.key}.rows", message, "Write null as the end to read to the last row.")
    notes.append(f"rows [{first}, {end}) of {len(raw):,} are used")
    return raw.cut(first, end)


class _Builder:
    def __init__(self, numbers: NumberReader, roles: Roles, request: Request, times: Times | None) -> None:
        self.numbers, self.roles, self.request, self.times = numbers, roles, request, times
        self.raw, self.notes, self.config = numbers.raw, numbers.notes, request.config

    def trajectories(self) -> list[Trajectory]:
        self._check_levels()
        parsed = {name: self._parsed(name, column) for name, column in self.roles.columns.items()}
        values = {name: column.values for name, column in parsed.items()}
        groups = group_rows(self.raw, self.roles.trajectory, self._timed_rows(values))
        t = np.full(len(self.raw), np.nan)
        for rows in groups.values():
            t[rows] = (
                self.times.of(rows, self.notes)
                if self.times
                else np.arange(len(rows)) * (self.config.dt or 0)
            )
        ignored = self._ignored({"t": t, **values})
        for name, column in self.roles.columns.items():
            self.numbers.refuse_bad(column, parsed[name], ignored.get(name))
        for name, cells in ignored.items():
            self.notes.append(f"{counted(int(cells.sum()), 'cell')} of {quoted(name)} ignored")
            values[name][cells] = np.nan
        values |= {
            censoring_column(n): each.censoring for n, each in parsed.items() if each.censoring is not None
        }
        return [self._trajectory(name, rows, t, values) for name, rows in groups.items()]

    def _check_levels(self) -> None:
        known = [*self.roles.columns, *self.raw.headers]
        for name in (name for name in self.config.levels if name not in known):
            message = f"{self.raw.file} has no column {quoted(name)}."
            raise bad_config(f"dataset.levels.{name}", message, suggest(name, known))

    def _parsed(self, name: str, column: int) -> Parsed:
        if name not in self.config.levels:
            measured = name not in (*self.roles.inputs, *self.roles.covariates)
            return self.numbers.parse(column, limits=measured and self.request.wanted.censoring)
        values = read_levels(self.numbers, column, self.config.levels[name], f"dataset.levels.{name}")
        return Parsed(values, np.zeros(len(values), np.bool_), ".")

    def _timed_rows(self, values: dict[str, Floats]) -> Indices:
        """The rows that have a time.

        A row without one is skipped if it has no values, and refused otherwise.
        """
        if self.times is None or self.roles.time is None:
            return np.arange(len(self.raw))
        timeless = np.isnan(self.times.values)
        lost = timeless & (
            timeless.all() or np.any([~np.isnan(column) for column in values.values()], axis=0)
        )
        if lost.any():
            fix = "Fill it in or remove the row; dataset.rows leaves out rows at either end."
            raise self.raw.bad_cell(int(lost.argmax()), self.roles.time, "so this row has no time", fix)
        if timeless.any():
            self.notes.append(
                f"skipped {on_lines(self.raw.lines[timeless].tolist())} (no time and no values)"
            )
        return np.flatnonzero(~timeless)

    def _ignored(self, values: dict[str, Floats]) -> dict[str, Mask]:
        """Every condition sees the cells as they were read, so the order of conditions does not matter."""
        if not self.roles.ignore:
            return {}
        from node_cli.expressions.columns import evaluate  # Imports torch, which few tables need.

        masks = {}
        for name, reference in self.roles.ignore.items():
            key = f"{self.request.key}.ignore.{reference}"
            holds = np.asarray(evaluate(str(self.config.ignore[reference]), key, values), dtype=np.float64)
            masks[name] = np.broadcast_to(np.nan_to_num(holds) != 0, len(self.raw))
        return masks

    def _trajectory(self, name: str, rows: Indices, t: Floats, values: dict[str, Floats]) -> Trajectory:
        if (t[rows[1:]] < t[rows[:-1]]).any():
            self.notes.append("rows were out of order, and are put in order of time")
            rows = rows[np.argsort(t[rows], kind="stable")]
            if self.roles.trajectory is None and (t[rows[1:]] == t[rows[:-1]]).any():
                self.notes.append(
                    "repeated times count as replicates; for separate runs, set dataset.trajectory"
                )
        who = "the record" if self.roles.trajectory is None else f"trajectory {quoted(name)}"
        columns = {column: cells[rows] for column, cells in values.items()}
        for column in (*self.roles.inputs, *self.roles.covariates):
            if np.isnan(columns[column]).all():
                message = f"Column {quoted(column)} has no value in {who}, and the equations need one."
                raise bad_data(message, "Fill in at least one.", self.raw.file, int(self.raw.lines[rows[0]]))
        covariates = {
            column: self._constant(column, columns[column], rows, who) for column in self.roles.covariates
        }
        columns |= {column: np.full(len(rows), value) for column, value in covariates.items()}
        if self.config.skip >= len(rows):
            message = f"Skipping {self.config.skip} samples leaves nothing of {who}, which has {len(rows)}."
            raise bad_config(f"{self.request.key}.skip", message, "Skip fewer.")
        start, split = self._start(float(t[rows[0]]), who), np.full(len(rows), TRAIN, np.int8)
        place = (self.raw.file, self.raw.lines[rows])
        return Trajectory(name, start, t[rows], split, columns, covariates, self.config.skip, *place)

    def _constant(self, name: str, values: Floats, rows: Indices, who: str) -> float:
        known = np.flatnonzero(~np.isnan(values))
        value = float(values[known[0]])
        if len(others := known[values[known] != value]):
            problem = f"but this covariate is {value!r} on line {self.raw.lines[rows[known[0]]]} of {who}"
            fix = (
                "List a column that changes under dataset.inputs, or set dataset.trajectory to the id column."
            )
            raise self.raw.bad_cell(int(rows[others[0]]), self.roles.columns[name], problem, fix)
        return value

    def _start(self, first: float, who: str) -> float:
        start = self.config.start
        if start is not None and start > first:
            message = f"The start is {start}, but {who} in {self.raw.file} has a row at t = {first}."
            fix = "Start at or before it, or leave out the early rows with dataset.rows."
            raise bad_config(f"{self.request.key}.start", message, fix)
        return float(start) if start is not None else first if np.isfinite(first) else 0.0


def _unused_columns(raw: RawTable, roles: Roles, dates: int | None) -> tuple[str, ...]:
    used = {roles.time, roles.trajectory, raw.ids, dates, *roles.columns.values()}
    return tuple(raw.title(column) for column in raw.present() if column not in used)


def _role_notes(raw: RawTable, roles: Roles, request: Request, unused: tuple[str, ...]) -> list[str]:
    dt = request.config.dt
    time = f"rows are {dt} apart" if roles.time is None else f"time is {quoted(raw.title(roles.time))}"
    ids = "" if roles.trajectory is None else f", trajectories by {quoted(raw.title(roles.trajectory))}"
    notes = [time + ids]
    titles = {name: raw.title(column) for name, column in roles.columns.items()}
    renamed = families(name for name, title in titles.items() if name != title).values()
    ends = [dict.fromkeys([names[0], names[-1]]) for names in renamed]
    if aliases := [f"{' to '.join(e)} from {' to '.join(quoted(titles[n]) for n in e)}" for e in ends]:
        notes.append(f"reading {listed(aliases)}")
    if unused:
        notes.append(f"not used: {listed_headers(unused)}")
    return notes
