"""Measurements as the rest of the program sees them, whatever they were read from."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from node_cli.diagnostic import Diagnostic

if TYPE_CHECKING:
    from node_cli.data.items import Items

Floats = NDArray[np.float64]
SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
# A cell such as <0.5 has its limit as its value, and its sign as one of these in a column beside it.
CENSORING_MARKS = {"<": -1, "<=": -2, ">": 1, ">=": 2}
_CENSORING = "censoring of "


def censoring_column(name: str) -> str:
    return _CENSORING + name


@dataclass(frozen=True)
class Trajectory:
    """Rows in time order, and in file order within one time. A missing cell is NaN."""

    id: str
    start: float  # The time of the initial values. Rows before it are solved backward.
    t: Floats  # It is inf in the rows that measure the steady state.
    split: NDArray[np.int8]  # An index into SPLITS for each row, since a tail can be held out.
    columns: dict[str, Floats]  # Observed, input, covariate and event columns alike.
    covariates: dict[str, float] = field(default_factory=dict)
    skip: int = 0  # Leading rows that are simulated but not scored.
    file: str | None = None
    lines: NDArray[np.int64] | None = None  # Each row's line in that file.
    state: Floats | None = None  # An initial state to take in place of the model's own, where it is not NaN.

    def __len__(self) -> int:
        return len(self.t)

    @property
    def end(self) -> float:
        """The last finite time."""
        finite = int(np.searchsorted(self.t, np.inf))
        return float(self.t[finite - 1]) if finite else self.start

    @property
    def begin(self) -> float:
        """The earliest time that a solve reaches."""
        return min(self.start, float(self.t[0])) if len(self.t) else self.start

    @property
    def span(self) -> float:
        return max(self.start, self.end) - self.begin

    @property
    def clock(self) -> Floats:
        """The times, with the last finite one in place of inf."""
        return (
            np.minimum(self.t, max(self.start, self.end)) if len(self.t) and np.isinf(self.t[-1]) else self.t
        )

    def take(self, rows: NDArray[np.bool_] | NDArray[np.int64] | slice) -> Trajectory:
        return replace(
            self,
            t=self.t[rows],
            split=self.split[rows],
            columns={name: values[rows] for name, values in self.columns.items()},
            lines=None if self.lines is None else self.lines[rows],
        )

    def line(self, row: int) -> int | None:
        return None if self.lines is None else int(self.lines[row])


def with_empty_rows(each: Trajectory, times: Floats) -> tuple[Trajectory, NDArray[np.bool_]]:
    """The trajectory with NaN rows at `times`, and a mask of its original rows.

    An empty cell changes no input and fires no event.
    """
    extra = np.setdiff1d(times, each.t)
    before = np.searchsorted(each.t, extra)
    after = np.minimum(before, len(each) - 1)  # A new row takes the split of the next, or of the last.
    columns = {name: np.insert(values, before, np.nan) for name, values in each.columns.items()}
    t, split = np.insert(each.t, before, extra), np.insert(each.split, before, each.split[after])
    is_original = np.insert(np.ones(len(each), bool), before, False)
    return replace(each, t=t, split=split, columns=columns, lines=None, skip=0), is_original


@dataclass(frozen=True)
class Units:
    """What a table says of its units, so that other data for the same model can be held to it."""

    time: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    elapsed: bool = False  # Its times are durations such as 26:00:00, so 0:30:00 in other data is one too.
    recorded: bool = True  # False in a run folder that was written without them.


@dataclass(frozen=True)
class Dataset:
    trajectories: list[Trajectory]  # Ids are unique, and all have the same columns.
    inputs: tuple[str, ...] = ()
    hold: str = "previous"
    covariates: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # How the source was read, a short line each; the run prints them.
    image_shape: tuple[int, int] | None = None  # Height and width, where the rows are pixels.
    unused_columns: tuple[str, ...] = ()  # Headers that were not read, if all training files have the same.
    # What the model's config takes from files, by the text that names each. A run keeps them with its data.
    arrays: dict[str, Floats] = field(default_factory=dict)
    items: dict[str, Items] = field(default_factory=dict)  # Of `dataset=custom`, by the trajectory's id.
    levels: dict[str, list[str]] = field(default_factory=dict)  # Of each column whose numbers stand for text.
    findings: tuple[Diagnostic, ...] = ()  # Doubts about how the source was read.
    unit_doubt: str = ""  # What to try if the fit fails, where timestamps became seconds by default.
    units: Units = field(default_factory=Units)
    layout_doubt: str = ""  # The key to try if no column is found to fit.

    @property
    def columns(self) -> list[str]:
        return list(self.trajectories[0].columns)

    @property
    def measured(self) -> list[str]:
        """The columns that a model could be fitted to."""
        others = {*self.inputs, *self.covariates, *map(censoring_column, self.columns)}
        return [name for name in self.columns if name not in others]

    def has(self, split: int) -> bool:
        return any((trajectory.split == split).any() for trajectory in self.trajectories)

    def training(self) -> Dataset:
        """The training rows alone."""
        parts = (trajectory.take(trajectory.split == TRAIN) for trajectory in self.trajectories)
        return replace(self, trajectories=[part for part in parts if len(part)])

    def stacked(self, column: str) -> Floats:
        return np.concatenate([trajectory.columns[column] for trajectory in self.trajectories])


@dataclass(frozen=True)
class Wanted:
    """The columns that a model and its loss refer to, so that the others need not be numbers."""

    required: dict[str, str] = field(default_factory=dict)  # Name, or position as text -> key that names it.
    optional: tuple[str, ...] = ()  # Used where the file has them: states, and names in a `rows` action.
    everything: bool = False  # A black-box model fits every numeric column that has no other role.
    # The shape of each array among those names, whose elements a file may spell in other ways.
    arrays: dict[str, tuple[int, ...]] = field(default_factory=dict)
    censoring: bool = False  # Whether a cell may be a limit, such as <0.5.
