"""The arrays among a model's states and observables that are too large for a panel an element."""

from dataclasses import dataclass

import numpy as np

from node_cli.data.dataset import Floats
from node_cli.data.elements import LARGE, Array, large_arrays
from node_cli.expressions.shapes import Shape, element_names
from node_cli.models.model import Model
from node_cli.training.simulation import Simulation
from node_cli.training.timeline import Flags

_HUGE = 1e150  # Beyond this, arithmetic on an axis overflows.


def drawable(values: Floats) -> Floats:
    return np.where(np.abs(values) < _HUGE, values, np.nan)


@dataclass(frozen=True)
class Field:
    name: str
    shape: Shape
    first: int  # The number of its first element.
    is_state: bool
    positions: list[int]  # Among the states, or else the observables; -1 for an element that is not one.
    states: tuple[str, ...]  # The states and the observables that it stands for in the plots.
    observables: tuple[str, ...]
    columns: tuple[str, ...]  # The name of each element's, which the data may lack.
    data: Floats | None  # A column for each element, if it is measured.

    def model(self, simulation: Simulation, rows: Flags | slice = slice(None)) -> Floats:
        values = simulation.states if self.is_state else simulation.observables
        return drawable(np.where(np.array(self.positions) < 0, np.nan, values[rows][:, self.positions]))


def find_fields(model: Model, measured: dict[str, Floats]) -> list[Field]:
    """A few measured elements of an array are sensors, which keep their own panels."""

    def field(array: Array, positions: list[int], columns: list[str], is_state: bool) -> Field:
        data = None
        if len(present := [name for name in columns if name in measured]) >= LARGE:
            gap = np.full(len(measured[present[0]]), np.nan)
            data = np.column_stack([measured.get(name, gap) for name in columns])
        shown = tuple(name for name in columns if name and (data is not None or name not in measured))
        states = array.elements if is_state else ()
        return Field(
            array.name, array.shape, array.first, is_state, positions, states, shown, tuple(columns), data
        )

    fields, places = [], {name: index for index, name in enumerate(model.states)}
    for array in large_arrays(model.states):
        positions = [places[name] for name in array.elements]
        fields.append(field(array, positions, [model.observation.states.get(i, "") for i in positions], True))
    direct = set(model.observation.states.values())
    places = {name: index for index, name in enumerate(model.observation.names) if name not in direct}
    outputs = (each for each in model.arrays if each.kind == "output")
    declared = [Array(each.name, each.shape, tuple(element_names(each.name, each.shape))) for each in outputs]
    numbered = [each for each in large_arrays(places) if each.name not in {one.name for one in declared}]
    for array in (*declared, *numbered):  # A declared one may be measured only in part.
        if sum(name in places for name in array.elements) >= LARGE:
            positions = [places.get(name, -1) for name in array.elements]
            fields.append(field(array, positions, list(array.elements), False))
    return fields
