"""Lays PEtab's measurements out as one wide table, and turns values that differ along it into columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import petab

from node_cli.expressions.parser import Node
from node_cli.expressions.trees import name, number, text
from node_cli.importer.experiment import Cell, Experiment, Table
from node_cli.importer.tables import ProblemFiles, Row
from node_cli.importer.terms import call

_MOST_LISTED = 3  # Beside parameters' names, more numbers than these get a column of their own.


@dataclass(frozen=True)
class Protocol:
    """The conditions of one trajectory."""

    before: str  # Of its pre-equilibration, or empty.
    during: str


@dataclass
class Line:
    protocol: Protocol
    time: float
    measurements: dict[str, Row] = field(default_factory=dict)  # By observable.


@dataclass
class Coded:
    expression: Node  # Gives each value back from the columns.
    columns: dict[str, list[Cell]]


class Layout:
    """A line for each trajectory and time, and further lines for replicates."""

    def __init__(self, files: ProblemFiles, experiment: Experiment) -> None:
        self.names = experiment.names
        self.lines = _lines(files)
        self.first_lines = _first_lines(self.lines)
        self.protocols = list(dict.fromkeys(line.protocol for line in self.lines))
        self.table = experiment.table = Table(trajectory=self.names.fresh("condition"))
        self.table.columns[self.table.trajectory] = self._titles()
        self.table.columns[self.table.time] = [line.time for line in self.lines]

    def _titles(self) -> list[Cell]:
        """The id of each line's trajectory: its condition's, unless that has several pre-equilibrations."""
        uses = Counter(each.during for each in self.protocols)
        protocols = (line.protocol for line in self.lines)
        return [f"{p.during}/{p.before}" if p.before and uses[p.during] > 1 else p.during for p in protocols]

    def coded(self, values: Sequence[Node], stem: str, numeric: str | None = None) -> Coded:
        """`numeric` names the column if all values are numbers."""
        distinct = list(dict.fromkeys(values))
        numbers = [each for each in distinct if each.op == "number"]
        if len(distinct) == 1:
            return Coded(values[0], {})
        if numbers == distinct:
            column = numeric or self.names.fresh(stem)
            return Coded(name(column), {column: [each.value for each in values]})
        column, columns = self.names.fresh(stem), dict[str, list[Cell]]()
        if len(numbers) > _MOST_LISTED:
            apart = self.names.fresh(f"{stem}_value")
            columns[apart] = [each.value if each.op == "number" else 0.0 for each in values]
            values = [name(apart) if each.op == "number" else each for each in values]
        labels = {each: _label(each, i) for i, each in enumerate(dict.fromkeys(values))}
        self.table.levels[column] = list(labels.values())
        return Coded(call("choose", name(column), *labels), {column: [labels[v] for v in values], **columns})

    def covariate(self, column: str, cells: Sequence[Cell]) -> Node:
        """With a cell for each trajectory. It stands in the first line alone, so that one edit changes it."""
        by_line = {self.first_lines[each]: cell for each, cell in zip(self.protocols, cells, strict=True)}
        self.column(column, by_line)
        self.table.covariates.append(column)
        return name(column)

    def column(self, column: str, cells: Mapping[int, Cell]) -> None:
        self.table.columns[column] = [cells.get(i) for i in range(len(self.lines))]

    def insert_empty(self, index: int, time: float) -> None:
        """Before a line of its trajectory. In place of the first, it takes the covariates and inputs."""
        table, is_first = self.table, index in self.first_lines.values()
        for column, cells in table.columns.items():
            cells.insert(index, None)
            if column == table.trajectory or (is_first and column in (*table.covariates, *table.inputs)):
                cells[index] = cells[index + 1]
        table.columns[table.time][index] = time
        self.lines.insert(index, Line(self.lines[index].protocol, time))
        self.first_lines = _first_lines(self.lines)

    def by_trajectory(self, values: Sequence[Node], stem: str, numeric: str | None = None) -> Node:
        coded = self.coded(values, stem, numeric)
        for column, cells in coded.columns.items():
            self.covariate(column, cells)
        return coded.expression

    def in_two_phases(
        self, before: Sequence[Node], during: Sequence[Node], stem: str, numeric: str
    ) -> tuple[Node, dict[str, Node]]:
        """Also gives the values that its covariates have during pre-equilibration."""
        coded, count, changes = self.coded([*during, *before], stem, numeric), len(during), {}
        for column, cells in coded.columns.items():
            self.covariate(column, cells[:count])
            if (earlier := cells[count:]) == cells[:count]:
                continue
            relaxed = {cell for each, cell in zip(self.protocols, earlier, strict=True) if each.before}
            if len(relaxed) == 1 and isinstance(only := relaxed.pop(), float):
                changes[column] = number(only)
                continue
            changes[column] = self.covariate(twin := self.names.fresh(f"{column}_before"), earlier)
            self.table.levels |= {twin: self.table.levels[column]} if column in self.table.levels else {}
        return coded.expression, changes

    def by_line(self, values: Mapping[int, Node], stem: str, observed: bool) -> Node:
        """`observe` needs a value between the lines too, so what it reads is a covariate or an input."""
        first, each = next(iter(values.values())), dict[Protocol, Node]()
        changes = [each.setdefault(self.lines[i].protocol, value) != value for i, value in values.items()]
        if observed and not any(changes):
            return self.by_trajectory([each.get(protocol, first) for protocol in self.protocols], stem)
        if observed:
            values = {i: each.get(protocol, first) for protocol, i in self.first_lines.items()} | dict(values)
        coded = self.coded(list(values.values()), stem)
        for column, cells in coded.columns.items():
            self.column(column, dict(zip(values, cells, strict=True)))
            self.table.inputs += [column] if observed else []
        return coded.expression


def _first_lines(lines: Sequence[Line]) -> dict[Protocol, int]:
    return {line.protocol: i for i, line in reversed(list(enumerate(lines)))}


def _label(value: Node, position: int) -> str:
    return text(value) if value.op in ("name", "number") else f"formula {position}"


def _lines(files: ProblemFiles) -> list[Line]:
    grouped: dict[Protocol, dict[float, list[Line]]] = {}
    for row in files.measurements:
        column = petab.PREEQUILIBRATION_CONDITION_ID
        before = row.text(column, files.conditions) and row.among(column, files.conditions)
        protocol = Protocol(before, row.among(petab.SIMULATION_CONDITION_ID, files.conditions))
        observable, time = (
            row.among(petab.OBSERVABLE_ID, files.observables),
            row.number(petab.TIME, infinite=True),
        )
        if time < 0:
            raise row.at(petab.TIME).invalid(f"has {time:g}, which is before the start at 0")
        lines = grouped.setdefault(protocol, {}).setdefault(time, [])
        if not lines or observable in lines[-1].measurements:
            lines.append(Line(protocol, time))
        next(line for line in lines if observable not in line.measurements).measurements[observable] = row
    return [line for times in grouped.values() for time in sorted(times) for line in times[time]]
