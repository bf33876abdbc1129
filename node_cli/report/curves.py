"""A simulation as arrays to draw, and a second one on a denser grid for smooth curves."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np

from node_cli.data.config import TableConfig
from node_cli.data.dataset import SPLITS, Floats, with_empty_rows
from node_cli.ode.problem import Ints
from node_cli.ode.solution import Status
from node_cli.ode.system import Trigger
from node_cli.report.canvas import TRAJECTORY_COLOURS
from node_cli.report.fields import Field, drawable, find_fields
from node_cli.report.grids import Firings, grids
from node_cli.report.labels import in_unit, trajectory_labels
from node_cli.report.noise import NOISE_BARS, SIGMA_BARS, Noise, known_noise, limits
from node_cli.report.view import View
from node_cli.training.simulation import Simulation, simulate
from node_cli.training.timeline import Flags, Timeline

MOST_CURVES = 48
_AGREEMENT = 0.005  # Of a state's range, which is about a line's width.
# The denser grid of a large model has fewer trajectories and rows.
_MOST_CELLS, _FEWEST_ROWS = 1_000_000, 100


@dataclass(frozen=True)
class Samples:
    """The rows of one simulation, which may be of some of the dataset's trajectories only."""

    simulation: Simulation
    indices: Ints  # Their positions in the dataset.
    label: str = "model"

    @property
    def timeline(self) -> Timeline:
        return self.simulation.timeline

    @cached_property
    def owner(self) -> Ints:
        return self.indices[self.timeline.owner]

    @cached_property
    def t(self) -> Floats:
        """Rows after a stop are moved back to it, since they hold its state. Those at rest are NaN."""
        timeline, solution = self.timeline, self.simulation.solution
        if solution is None:
            return timeline.t
        stop = np.where(solution.status >= Status.STOPPED, solution.end + timeline.origin, np.inf)
        t: Floats = np.where(timeline.at_rest, np.nan, np.minimum(timeline.t, stop[timeline.owner]))
        return t

    @cached_property
    def states(self) -> dict[str, Floats]:
        return dict(zip(self.timeline.model.states, drawable(self.simulation.states).T, strict=True))

    @cached_property
    def observables(self) -> dict[str, Floats]:
        names = self.timeline.model.observation.names
        return dict(zip(names, drawable(self.simulation.observables).T, strict=True))


class Curves:
    def __init__(self, view: View) -> None:
        self.view, self.timeline = view, view.simulation.timeline
        self.model, self.dataset = self.timeline.model, self.timeline.dataset
        label = "model in segments" if view.result.horizon else "model"
        self.rows = Samples(view.simulation, np.arange(len(self.dataset.trajectories)), label)
        (values, sides), names = limits(view), self.model.observation.names
        columns, self.sides = (dict(zip(names, each.T, strict=True)) for each in (drawable(values), sides))
        self.measured = {name: values for name, values in columns.items() if np.isfinite(values).any()}
        self.fields: list[Field] = find_fields(self.model, self.measured) if self.model.dynamics else []
        in_fields = {name for field in self.fields for name in field.observables}
        observables = [name for name in self.model.observation.names if name not in in_fields]
        in_fields = {name for field in self.fields for name in field.states}
        # What gets a panel of its own: states, measured columns, and whether each of the rest is a state.
        self.states = [name for name in self.model.states if name not in in_fields]
        rests, known = (
            self.timeline.at_rest,
            {n: np.isfinite(self.measured[n]) for n in observables if n in self.measured},
        )
        self.columns = [name for name, rows in known.items() if rows[~rests].any()]
        self.columns_at_rest = [name for name, rows in known.items() if rows[rests].any()]
        self.unmeasured = {name: True for name in self.states if self.state_data(name) is None}
        self.unmeasured |= {name: False for name in observables if name not in self.measured}
        self.most_rows = _MOST_CELLS // max(1, len(self.model.states))

    @cached_property
    def noise(self) -> dict[str, Noise]:
        return known_noise(self.view)

    @property
    def log_loss(self) -> bool:
        return self.view.config.loss.name == "log"

    def residuals(self, name: str) -> Floats:
        """As the loss takes them, but for a column's scale. NaN where a cell is not scored or has none."""
        data, model = self.measured[name], self.rows.observables[name]
        if name in self.noise:
            gaps = self.noise[name].residuals
        else:
            gaps = drawable(np.log(data) - np.log(model)) if self.log_loss else data - model
        return np.where(self.scored(name), gaps, np.nan)

    def scored(self, name: str) -> Flags:
        """The rows in which a column has an exact value that counts."""
        return np.asarray(np.isfinite(self.measured[name]) & ~self.timeline.skipped & (self.sides[name] == 0))

    @property
    def in_time(self) -> bool:
        """Whether anything is measured but steady states."""
        return bool(self.timeline.time.any() or not self.timeline.at_rest.any())

    @property
    def bars(self) -> str:
        """What the noise's bars are."""
        return NOISE_BARS if self.view.config.loss.name == "likelihood" else SIGMA_BARS

    def sides_of(self, field: Field) -> Floats:
        """The censoring of each cell of a measured array."""
        none = np.zeros(len(self.timeline))
        return np.column_stack([self.sides.get(name, none) for name in field.columns])

    def owners(self, data: Floats | None) -> Ints:
        """The trajectories in which a column has a value; all, for what is not measured."""
        return self.rows.indices if data is None else np.unique(self.timeline.owner[np.isfinite(data)])

    @cached_property
    def timed(self) -> dict[str, Ints]:
        """For each column, the trajectories in which it is measured at a finite time."""
        rests = self.timeline.at_rest
        return {name: self.owners(np.where(rests, np.nan, self.measured[name])) for name in self.columns}

    @cached_property
    def shown(self) -> Ints:
        """The trajectories to draw, with the splits interleaved so that the first few cover them all."""
        last = self.timeline.split[self.timeline.offsets[1:] - 1]
        groups = [np.flatnonzero(last == split) for split in range(len(SPLITS))]
        if len(last) > MOST_CURVES:  # Files are often sorted, so their first trajectories are not typical.
            groups = [np.random.default_rng(0).permutation(group) for group in groups]
        mixed = np.array([index for each in zip_longest(*groups) for index in each if index is not None])
        # Each column gets its turn, since most trajectories may not have it.
        turns = zip_longest(*(mixed[np.isin(mixed, each)][:MOST_CURVES] for each in self.timed.values()))
        chosen = dict.fromkeys([*(i for each in turns for i in each if i is not None), *mixed[:MOST_CURVES]])
        return np.array(list(chosen)[: min(MOST_CURVES, max(3, self.most_rows // _FEWEST_ROWS))])

    @cached_property
    def labels(self) -> list[str]:
        """Of all the trajectories, if there are so few that each can have a colour."""
        every = self.dataset.trajectories
        if self.view.result.horizon or not 1 < len(self.shown) == len(every) <= len(TRAJECTORY_COLOURS):
            return []
        return trajectory_labels({each.id: each.covariates for each in every})

    @cached_property
    def log_time(self) -> bool:
        """Whether the samples span decades, and most would crowd at the start of a linear axis."""
        clock = self.timeline.clock
        if (
            len(t := clock[clock > 0]) < 4
            or min(self.timeline.origin.min(), clock.min()) < 0
            or not self.measured
        ):
            return False
        return bool(t.max() >= 1000 * t.min() and np.median(t) < 0.03 * t.max())

    @cached_property
    def smooth(self) -> Samples:
        return self.denser(np.sort(self.shown))

    def denser(self, indices: Ints) -> Samples:
        """A simulation on a denser grid; or `rows`, if that would be slow or would change the solution."""
        if self.view.result.horizon:  # A whole solve would part from the segments.
            return self.rows
        best = self.rows
        original = self.view.simulation.states[np.isin(self.rows.owner, indices)]
        for grid in grids(self.view, indices, self.log_time, self.events, self.most_rows):
            pairs = zip(indices, grid, strict=True)
            refined = [with_empty_rows(self.dataset.trajectories[index], t) for index, t in pairs]
            if (kept := np.concatenate([is_original for _, is_original in refined])).all():
                break
            dataset = replace(self.dataset, trajectories=[each for each, _ in refined])
            dense = Samples(simulate(self.model, dataset, self.view.backend), indices)
            if _agree(drawable(dense.simulation.states), kept, drawable(original)):
                return dense
            best = best if self.measured else dense  # A scenario's single row would draw nothing.
        return best

    @property
    def observable_samples(self) -> Samples:
        """The samples to draw observables at. Finite differences are defined only on the data's times."""
        return self.smooth if self.model.observation.combine is None else self.rows

    @cached_property
    def events(self) -> Firings:
        """The trajectory and the time of each firing, for all but `every_step` events."""
        solution, firings = self.view.simulation.solution, {}
        for index, event in enumerate(self.model.system.events if solution else ()):
            fired = [f for f in solution.firings if f.event == index] if solution else []
            if fired and event.trigger != Trigger.EVERY_STEP:
                indices = np.array([firing.index for firing in fired])
                firings[event.name] = indices, np.array([f.t for f in fired]) + self.timeline.origin[indices]
        return firings

    @property
    def time_name(self) -> str:
        source = self.view.config.dataset
        column = source.time if isinstance(source, TableConfig) else None
        return in_unit(
            "t", self.dataset.units.time or (column if isinstance(column, str) and column != "t" else "")
        )

    def with_unit(self, column: str, words: str = "") -> str:
        """The words, or else the column's name, with the unit that the data state for it."""
        return in_unit(words or column, self.dataset.units.columns.get(column))

    def state_name(self, name: str) -> str:
        return self.with_unit(self._columns_of_states.get(name, ""), name)

    def state_data(self, name: str) -> Floats | None:
        """The measurements of a state that is observed directly, without those that are only limits."""
        column = self._columns_of_states.get(name, "")
        if column not in self.measured:
            return None
        return np.where(self.sides[column] == 0, self.measured[column], np.nan)

    @cached_property
    def _columns_of_states(self) -> dict[str, str]:
        return {self.model.states[index]: name for index, name in self.model.observation.states.items()}


def _agree(dense: Floats, kept: Flags, original: Floats) -> bool:
    slack = _AGREEMENT * np.nan_to_num(np.fmax.reduce(dense) - np.fmin.reduce(dense))
    return bool((np.isclose(dense[kept], original, rtol=1e-6, atol=slack) | np.isnan(original)).all())
