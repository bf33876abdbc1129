"""PEtab's observable table as `observe` and the noise of each column."""

from collections.abc import Mapping
from typing import Any

import petab

from node_cli.diagnostic import summarised
from node_cli.expressions.parser import Node
from node_cli.expressions.trees import name, number
from node_cli.importer import terms
from node_cli.importer.conditions import Conditions
from node_cli.importer.formulas import read_formula
from node_cli.importer.tables import Row

_OVERRIDES = {"observable": petab.OBSERVABLE_PARAMETERS, "noise": petab.NOISE_PARAMETERS}
_CONSTANTS = {
    "pi": name("pi"),
    "true": terms.TRUE,
    "false": terms.FALSE,
    "True": terms.TRUE,
    "False": terms.FALSE,
}


class Observables:
    def __init__(self, conditions: Conditions) -> None:
        self.conditions, self.files, self.model = conditions, conditions.files, conditions.model
        self.layout, self.experiment = conditions.layout, conditions.experiment

    def write(self) -> None:
        measured: dict[str, dict[int, Row]] = {each: {} for each in self.files.observables}
        for i, line in enumerate(self.layout.lines):
            for observable, row in line.measurements.items():
                measured[observable][i] = row
        for observable, rows in measured.items():
            if rows:
                self._write(observable, rows)
        if unmeasured := [each for each, rows in measured.items() if not rows]:
            self.experiment.notes.append(
                f"These have no measurements, and no column: {summarised(unmeasured)}."
            )

    def _write(self, observable: str, rows: dict[int, Row]) -> None:
        definition, names = self.files.observables[observable], self.experiment.names
        transformation = definition.among(
            petab.OBSERVABLE_TRANSFORMATION, petab.OBSERVABLE_TRANSFORMATIONS, petab.LIN
        )
        is_itself = (
            definition.cells[petab.OBSERVABLE_FORMULA] == observable and observable in self.experiment.states
        )
        clashes = observable in self.conditions.ids and not is_itself
        column = names.fresh(f"{observable}_observed") if clashes else names.of(observable)
        if clashes:
            self.experiment.notes.append(
                f"The observable '{observable}' shares its id, so its column is '{column}'."
            )
        self.layout.column(column, {i: _measurement(row, transformation) for i, row in rows.items()})
        local = self._placeholders(observable, "observable", rows)
        self.experiment.observe[column] = self._formula(
            definition, petab.OBSERVABLE_FORMULA, local, (observable,)
        )
        local |= self._placeholders(observable, "noise", rows) | (
            {} if clashes else {observable: name(column)}
        )
        width = self._formula(definition, petab.NOISE_FORMULA, local, ())
        self.experiment.noise[column] = _noise(definition, transformation, width)

    def _placeholders(self, observable: str, kind: str, rows: Mapping[int, Row]) -> dict[str, Node]:
        definition, column = self.files.observables[observable], _OVERRIDES[kind]
        formulas = " ".join(
            definition.cells[each] for each in (petab.OBSERVABLE_FORMULA, petab.NOISE_FORMULA)
        )
        try:
            placeholders = petab.get_formula_placeholders(formulas, observable, kind)
        except AssertionError:
            source = definition.at(petab.OBSERVABLE_FORMULA if kind == "observable" else petab.NOISE_FORMULA)
            raise source.invalid(f"does not number its {kind}Parameters 1, 2, 3 and so on") from None
        values = {i: self._overrides(row, column, len(placeholders)) for i, row in rows.items()}
        return {
            placeholder: self.layout.by_line(
                {i: each[n] for i, each in values.items()},
                f"{observable}_{'noise' if kind == 'noise' else 'parameter'}{n + 1}",
                observed=kind == "observable",
            )
            for n, placeholder in enumerate(placeholders)
        }

    def _overrides(self, row: Row, column: str, count: int) -> list[Node]:
        cell = row.text(column, self.conditions.ids)
        parts = [part.strip() for part in cell.split(petab.PARAMETER_SEPARATOR)] if cell else []
        if len(parts) != count:
            raise row.at(column).invalid(
                f"has {len(parts)} value(s), where the observable has {count} placeholder(s)"
            )
        return [self.conditions.value(part, row, column) for part in parts]

    def _formula(
        self, definition: Row, column: str, local: Mapping[str, Node], inside: tuple[str, ...]
    ) -> Node:
        """`inside` has the observables whose formulas are being read."""
        source = definition.at(column)

        def symbol(identifier: str) -> Node:
            if identifier in local:
                return local[identifier]
            if identifier in self.model.elements:
                return self.model.symbol(identifier, source)
            if identifier in self.conditions.ids:
                return name(self.experiment.names.of(identifier))
            if identifier in self.files.observables and identifier not in inside:
                other = self.files.observables[identifier]
                return self._formula(other, petab.OBSERVABLE_FORMULA, {}, (*inside, identifier))
            return _CONSTANTS.get(identifier) or self.model.symbol(
                "time" if identifier == "t" else identifier, source
            )

        return read_formula(definition.cells[column], source, symbol, self.experiment.hoist)


def _measurement(row: Row, transformation: str) -> float:
    if (value := row.number(petab.MEASUREMENT)) <= 0 and transformation != petab.LIN:
        raise row.at(petab.MEASUREMENT).invalid(f"has {value:g}, and its observable takes the logarithm")
    return value


def _noise(definition: Row, transformation: str, width: Node) -> dict[str, Any]:
    """The language's logarithms are natural ones. A width in decades is wider by log(10)."""
    distribution = definition.among(petab.NOISE_DISTRIBUTION, petab.NOISE_MODELS, petab.NORMAL)
    if transformation == petab.LOG10:
        width = terms.times(width, terms.call("log", number(10)))
    return {
        "distribution": distribution if transformation == petab.LIN else f"log{distribution}",
        "sd" if distribution == petab.NORMAL else "scale": width,
    }
