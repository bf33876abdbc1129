"""An array is one quantity in one unit, so its elements share a scale and are judged together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from node_cli.data.dataset import Dataset, Floats
from node_cli.data.elements import find_arrays
from node_cli.models.model import Model
from node_cli.ode.problem import Ints
from node_cli.training.cost import FEW_STATES

_UNLIKE = 2  # A ratio of two neighbours' largest values.


class Quantity(NamedTuple):
    name: str
    columns: Ints
    grid: Ints | None = None  # The columns in the array's shape, with -1 for an element that has none.

    def of(self, table: Floats) -> Floats:
        """Its cells, one element after the other."""
        return table[:, self.columns].T.ravel()


def observed_quantities(model: Model) -> list[Quantity]:
    return _quantities(model, model.observation.names, "output")


def state_quantities(model: Model) -> list[Quantity]:
    return _quantities(model, model.states, "state")


def unlike_columns(dataset: Dataset) -> frozenset[str]:
    """Neighbouring points of a field are of much the same size. Numbered species are not."""
    stems = set()
    for array in find_arrays(dataset.measured, FEW_STATES + 1):
        cells = np.hstack([[each.columns[name] for name in array.elements] for each in dataset.trajectories])
        sizes = np.abs(np.nan_to_num(cells)).max(1)
        low, high = np.sort([sizes[:-1], sizes[1:]], 0)
        if np.mean(high > _UNLIKE * low) > 0.25:
            stems.add(array.name)
    return frozenset(stems)


def singles(names: Sequence[str]) -> list[Quantity]:
    return [Quantity(name, np.array([i])) for i, name in enumerate(names)]


def _quantities(model: Model, names: Sequence[str], kind: str) -> list[Quantity]:
    """Equations declare their arrays. In other models, many numbered columns are taken for one."""
    grids = {each.name: each.positions for each in model.arrays if each.kind == kind}
    if not model.written and len(names) > FEW_STATES:
        places, found = {name: i for i, name in enumerate(names)}, find_arrays(names, FEW_STATES + 1)
        found = [each for each in found if each.name not in model.unlike]
        grids = {
            each.name: np.reshape([places[name] for name in each.elements], each.shape) for each in found
        }
    arrays = [Quantity(name, grid[grid >= 0], grid) for name, grid in grids.items()]
    alone = np.ones(len(names), bool)
    for each in arrays:
        alone[each.columns] = False
    others = [Quantity(names[i], np.array([i])) for i in np.flatnonzero(alone).tolist()]
    return sorted([*arrays, *others], key=lambda each: each.columns[0])
