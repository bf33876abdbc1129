"""PEtab's condition table as covariates, a steady state to start from, and what is set anew after it."""

import math

import libsbml
import petab

from node_cli.diagnostic import suggest
from node_cli.expressions.parser import NAME, Node
from node_cli.expressions.trees import name, number
from node_cli.importer import terms
from node_cli.importer.layout import Layout
from node_cli.importer.sbml import SbmlModel
from node_cli.importer.tables import ProblemFiles, Row, as_number


def targets_of(files: ProblemFiles) -> dict[str, Row]:
    """The ids that conditions set, each with a row that has its column."""
    rows = reversed(files.conditions.values())
    found = {column: row for row in rows for column in row.cells}
    return {
        column: row
        for column, row in found.items()
        if column not in (petab.CONDITION_ID, petab.CONDITION_NAME)
    }


class Conditions:
    def __init__(self, files: ProblemFiles, model: SbmlModel, layout: Layout) -> None:
        self.files, self.model, self.layout, self.experiment = files, model, layout, model.experiment
        self.targets = targets_of(files)
        self.ids = {*files.parameters, *model.elements, *self.targets}
        self.given: dict[str, Node] = {}  # In place of the model's own values.
        self.resets: dict[str, Node] = {}  # The states that are set after pre-equilibration,
        self.always_reset: set[str] = set()  # and those that never keep its result.
        self._before: dict[str, Node] = {}
        self._own: dict[str, Node] = {}

    def write(self) -> None:
        for target, row in self.targets.items():
            self._check(target, row)
        for target in self.targets:
            if self.model.is_state(target):
                self._write_state(target)
            else:
                self._write_constant(target)
        if any(each.before for each in self.layout.protocols):
            self._write_steady_state()

    def _check(self, target: str, row: Row) -> None:
        if target not in self.model.elements and not self._is_output_parameter(target):
            problem = "names nothing in the model or the observables"
            raise row.at(target).invalid(problem, suggest(target, self.model.elements))
        if target in self.files.parameters:
            raise row.at(target).invalid("sets a parameter of the parameter table", "Keep one of the two.")
        if target in self.model.assigned:
            raise row.at(target).invalid(
                "sets what an assignment rule of the model gives", "Keep one of the two."
            )
        if isinstance(self.model.elements.get(target), libsbml.Reaction | libsbml.SpeciesReference):
            raise row.at(target).invalid("names no parameter, species or compartment")

    def _is_output_parameter(self, target: str) -> bool:
        columns = (
            petab.OBSERVABLE_FORMULA,
            petab.NOISE_FORMULA,
            petab.OBSERVABLE_PARAMETERS,
            petab.NOISE_PARAMETERS,
        )
        rows = (*self.files.observables.values(), *self.files.measurements)
        return any(target in NAME.findall(row.cells.get(column, "")) for row in rows for column in columns)

    def value(self, cell: str, row: Row, column: str) -> Node:
        """A cell of the condition or the measurement table: a number, or the id of a parameter."""
        if cell in self.files.parameters or (cell in self.targets and cell not in self.model.elements):
            return name(self.experiment.names.of(cell))
        if cell in self.model.elements:
            return self.model.symbol(cell, row.at(column))
        if (value := as_number(cell)) is None or not math.isfinite(value):
            problem = f"has '{cell}', which is neither a finite number nor a parameter"
            raise row.at(column).invalid(problem, suggest(cell, self.ids))
        return number(value)

    def _cell(self, condition: str, target: str, through: tuple[str, ...] = ()) -> Node | None:
        row = self.files.conditions[condition]
        if not (cell := row.text(target, self.ids)) or cell == target:
            return None
        if cell in through:
            raise row.at(target).invalid(f"refers to itself, through '{cell}'")
        if cell in self.targets:
            return self._cell(condition, cell, (*through, target)) or self._own_value(cell, condition)
        return self.model.at_start(self.value(cell, row, target))

    def _own_value(self, target: str, condition: str) -> Node:
        if target not in self.model.elements:
            raise (
                self.files.conditions[condition]
                .at(target)
                .invalid("is empty, and the model has no value for it")
            )
        if target not in self._own:
            self._own[target] = self.model.own_value(target)
        return self._own[target]

    def _values(self, target: str, conditions: list[str]) -> list[Node]:
        return [self._cell(each, target) or self._own_value(target, each) for each in conditions]

    def _write_constant(self, target: str) -> None:
        protocols, new = self.layout.protocols, self.experiment.names.of(target)
        before = self._values(target, [each.before or each.during for each in protocols])
        during = self._values(target, [each.during for each in protocols])
        value, changes = self.layout.in_two_phases(before, during, f"{target}_is", new)
        self._before |= changes
        if target in self.model.elements:
            self.given[target] = value
        else:
            self.experiment.declare(new, value)

    def _write_state(self, target: str) -> None:
        protocols, now = self.layout.protocols, name(self.model.names[target])
        starts = self._values(target, [each.before or each.during for each in protocols])
        self.given[target] = self.layout.by_trajectory(starts, f"{target}_start")
        resets = [(each.before and self._cell(each.during, target)) or now for each in protocols]
        if set(resets) != {now}:
            self.resets[target] = self.layout.by_trajectory(resets, f"{target}_reset")
        if all(value != now for each, value in zip(protocols, resets, strict=True) if each.before):
            self.always_reset.add(target)

    def _write_steady_state(self) -> None:
        experiment = self.experiment
        if any("when" in event for event in experiment.events.values()):
            feature = "both pre-equilibration and an event that is not at a set time"
            fix = (
                "PEtab 1 does not say whether it acts during pre-equilibration. Write it as a piecewise rule."
            )
            raise self.files.source.unsupported(feature, fix)
        experiment.notes += ["The events do not act during pre-equilibration."] if experiment.events else []
        experiment.steady_state = self._before
        relaxed = [number(bool(each.before)) for each in self.layout.protocols]
        if terms.FALSE in relaxed:
            experiment.steady_state_where = self.layout.by_trajectory(relaxed, "equilibrated")
