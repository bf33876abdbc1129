"""One table's cells as the rows of its trajectories."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from node_cli.data.dataset import Floats, censoring_column
from node_cli.data.elements import families
from node_cli.data.reading import MAX_CELLS, quoted, too_large
from node_cli.data.table.days import helper_columns
from node_cli.data.table.from_parts import read_parts
from node_cli.data.table.ids import group_rows
from node_cli.data.table.levels import read_levels
from node_cli.data.table.long import Long
from node_cli.data.table.names import is_replicate
from node_cli.data.table.numbers import Mask, NumberReader, Parsed
from node_cli.data.table.raw import Indices, RawTable, counted, listed, listed_headers, on_lines
from node_cli.data.table.roles import Request, assign_roles
from node_cli.data.table.series import Series
from node_cli.data.table.settings import DECIMAL_MARKS
from node_cli.data.table.times import NUMBERED_DAYS, PLAIN_NUMBERS, Instant, Times, read_times, with_days
from node_cli.diagnostic import bad_config, suggest


def widened(whole: RawTable, request: Request) -> tuple[RawTable, RawTable, Long | None]:
    """All its rows and the chosen ones, with a column for each name if it is a long table."""
    config, raw = request.config, _chosen_rows(whole, request)
    if config.long is None:
        return whole, raw, None
    long = Long.of(whole, config, request.key)
    spread = long.spread(raw)
    return spread if raw is whole else long.spread(whole), spread, long


def _chosen_rows(raw: RawTable, request: Request) -> RawTable:
    if request.config.rows is None:
        return raw
    first, end = request.config.rows
    first, end = first or 0, len(raw) if end is None else end
    if not first < end <= len(raw):
        message = f"Rows {first} to {end} are asked for, but {raw.file} has {counted(len(raw), 'data row')}."
        raise bad_config(f"{request.key}.rows", message, "Write null as the end to read to the last row.")
    return replace(raw.cut(first, end), notes=[*raw.notes, f"rows [{first}, {end}) of {len(raw):,} are used"])


class Record:
    """Reads every cell in use, and refuses a bad one in `series`."""

    def __init__(self, whole: RawTable, request: Request) -> None:
        whole, self.raw, self.long = widened(whole, request)
        self.config = config = self.long.by_name(request.config) if self.long else request.config
        self.request, self.notes = replace(request, config=config), list(self.raw.notes)
        mark = DECIMAL_MARKS.get(config.decimal or "")
        self.numbers = NumberReader(self.raw, whole, mark, config.missing, self.notes)
        self.roles = roles = assign_roles(self.numbers, self.request)
        if self.raw.merged:  # A merged time or covariate holds for each of its rows.
            shared = [*roles.clocks, *(roles.columns[name] for name in roles.covariates)]
            self.raw = self.raw.unmerged(shared)
            self.numbers = NumberReader(self.raw, whole, mark, config.missing, self.notes)
        self.times: Times | None = None
        dates = None
        if roles.time_parts:
            self.times = read_parts(self.numbers, roles.time_parts, config, roles.ids)
        elif roles.time is not None:
            self.times, dates = read_times(self.numbers, roles.time, config)
        self._check_levels()
        if self.long:
            self.long.refuse_nameless(self.raw, self.numbers.gaps)
        if len(self.raw) * len(roles.columns) > MAX_CELLS:
            raise too_large(self.raw.file, f"{MAX_CELLS:,} cells")
        self.parsed = {name: self._parsed(name, column) for name, column in roles.columns.items()}
        clock = None if self.times is None else self.times.values
        self.groups = group_rows(self.raw, roles.ids, self._timed_rows(), clock, self.notes)
        if self.times is not None and roles.time is not None and dates is None and not roles.time_parts:
            self.times, dates = with_days(
                self.times, self.numbers, roles.time, [*self.groups.values()], config
            )
        self.t = np.full(len(self.raw), np.nan)  # Each row's time, once `series` has counted them.
        self.dates = dates  # The column that gives the times their days, unless `time` lists it.
        used = {*roles.axes, self.raw.ids, dates, *roles.columns.values()}
        used |= {*roles.texts.values(), *((self.long.name, self.long.value) if self.long else ())}
        self.unused = [column for column in self.raw.present() if column not in used]

    @property
    def columns(self) -> list[str]:
        """The names that it gives to the dataset. A long table's values have gone to their own names."""
        return [n for n, column in self.roles.columns.items() if not self.long or column != self.long.value]

    @property
    def measured(self) -> list[str]:
        return [name for name in self.columns if name not in (*self.roles.inputs, *self.roles.covariates)]

    @property
    def has_replicates(self) -> bool:
        """Whether a column says that times recur by design."""
        return any(is_replicate(self.raw.headers[column]) for column in self.unused)

    @property
    def unused_columns(self) -> tuple[str, ...]:
        clock = max(self.roles.clocks, default=0)
        kind = PLAIN_NUMBERS if self.times is None else self.times.kind
        helpers = set() if kind == PLAIN_NUMBERS else helper_columns(self.raw, clock, kind == NUMBERED_DAYS)
        return tuple(self.raw.shown(column) for column in self.unused if column not in helpers)

    def series(self, origins: Mapping[str, Instant] | None = None) -> list[Series]:
        """In order of time. Timestamps count from each trajectory's origin, by default its first."""
        t = self.t
        for name, rows in self.groups.items():
            if self.times is None:
                t[rows] = np.arange(len(rows)) * (self.config.dt or 0)
            else:
                t[rows] = self.times.of(rows, self.notes, origins[name] if origins else None)
        values = self._values(t)
        codes = self.long.codes(self.raw) if self.long else None
        series = [self._series(name, rows, t, values, codes) for name, rows in self.groups.items()]
        self.notes[:] = dict.fromkeys(self.notes + self._role_notes())
        return series

    def _values(self, t: Floats) -> dict[str, Floats]:
        values = {name: each.values for name, each in self.parsed.items()}
        ignored = self._ignored({"t": t, **values})
        for name in self.columns:
            self.numbers.refuse_bad(self.roles.columns[name], self.parsed[name], ignored.get(name))
        for name, cells in ignored.items():
            self.notes.append(f"{counted(int(cells.sum()), 'cell')} of {quoted(name)} ignored")
            values[name][cells] = np.nan
        marks = ((name, self.parsed[name].censoring) for name in self.columns)
        kept = {name: values[name] for name in self.columns}
        return kept | {censoring_column(name): each for name, each in marks if each is not None}

    def _check_levels(self) -> None:
        known = [*self.roles.columns, *self.raw.headers]
        for name in (name for name in self.config.levels if name not in known):
            message = f"{self.raw.file} has no column {quoted(name)}."
            raise bad_config(f"dataset.levels.{name}", message, suggest(name, known))

    def _parsed(self, name: str, column: int) -> Parsed:
        measured = name not in (*self.roles.inputs, *self.roles.covariates)
        if self.long and column == self.long.value and not measured:
            message = f"{quoted(name)} holds the values of every name, so it is no input or covariate."
            raise bad_config(f"{self.request.key}.long.value", message, "List one of the names instead.")
        if name not in self.config.levels:
            return self.numbers.parse(column, limits=measured and self.request.wanted.censoring)
        values = read_levels(self.numbers, column, self.config.levels[name], f"dataset.levels.{name}")
        return Parsed(values, np.zeros(len(values), np.bool_), ".")

    def _timed_rows(self) -> Indices:
        """The rows that have a time.

        A row without one is skipped if it has no values, and refused otherwise.
        """
        if self.times is None or self.roles.time is None:
            return np.arange(len(self.raw))
        timeless = np.isnan(self.times.values)
        lost = timeless & (
            timeless.all() or np.any([~np.isnan(each.values) for each in self.parsed.values()], axis=0)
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
        masks: dict[str, Mask] = {}
        texts = {name: self.raw.cells(column) for name, column in self.roles.texts.items()}
        for name, reference in self.roles.ignore.items():
            holds = self.request.conditions[reference].holds(values, texts, self.notes)
            if self.long and self.roles.columns[name] == self.long.value:
                for each in self._spread_names:
                    cells = np.array(self.raw.cells(self.roles.columns[each])) != ""
                    masks[each] = masks.get(each, False) | (holds & cells)
            else:
                masks[name] = masks.get(name, False) | holds
        return masks

    @property
    def _spread_names(self) -> list[str]:
        return [
            name for name, column in self.roles.columns.items() if self.long and column in self.long.columns
        ]

    def _series(
        self, name: str, rows: Indices, t: Floats, values: dict[str, Floats], codes: Indices | None
    ) -> Series:
        who = "the record" if self.roles.trajectory is None else f"trajectory {quoted(name)}"
        series = Series(name, who, t, values, self.raw.file, self.raw.lines).take(rows)
        if codes is not None:
            return self._merged(series, codes[rows]).in_order()
        if (ordered := series.in_order()) is not series:
            self.notes.append("rows were out of order, and are put in order of time")
            if self.roles.trajectory is None and (ordered.t[1:] == ordered.t[:-1]).any():
                self.notes.append(
                    "repeated times count as replicates; for separate runs, set dataset.trajectory"
                )
        return ordered

    def _merged(self, series: Series, codes: Indices) -> Series:
        """A long table's rows at one time as one, so that a dose that each of them repeats is given once."""
        marks = set(map(censoring_column, self._spread_names)) & set(series.columns)
        for name in marks:
            series.columns[name][series.columns[name] == 0] = np.nan
        own = {*self._spread_names, *marks}
        merged = series.merged(codes, [name for name in series.columns if name not in own])
        return replace(merged, columns=merged.columns | {n: np.nan_to_num(merged.columns[n]) for n in marks})

    def _role_notes(self) -> list[str]:
        raw, roles, dt = self.raw, self.roles, self.config.dt
        time, ids = (" and ".join(quoted(raw.shown(c)) for c in each) for each in (roles.clocks, roles.ids))
        notes = [
            (f"time is {time}" if time else f"rows are {dt} apart") + f", trajectories by {ids}" * bool(ids)
        ]
        titles = {name: raw.shown(column) for name, column in roles.columns.items()}
        renamed = families(name for name, title in titles.items() if name != title).values()
        ends = [dict.fromkeys([names[0], names[-1]]) for names in renamed]
        if aliases := [f"{' to '.join(e)} from {' to '.join(quoted(titles[n]) for n in e)}" for e in ends]:
            notes.append(f"reading {listed(aliases)}")
        if unused := self.unused_columns:
            notes.append(f"not used: {listed_headers(unused)}")
        return notes
