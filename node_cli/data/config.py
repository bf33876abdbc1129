"""The `dataset` config group. `kind` is the option's name, or `simulated` for sets made from equations."""

import re
from dataclasses import dataclass, field
from typing import Any, NewType

from node_cli.target import TargetConfig

Column = str | int  # A header, or a position from 0.
# A list of numbers or of such lists, or text that fits ARRAY_FILE.
ArrayValue = NewType("ArrayValue", object)
ESTIMATE_START = "estimate_start"
ARRAY_FILE = re.compile(r"(?P<path>.+?\.(?i:npy|npz|mat|h5|hdf5?|nc))(?::(?P<name>.+))?")


@dataclass
class TableConfig:
    kind: str = "table"
    path: str | list[str] | None = None
    time: Column | list[Column] | None = None  # A list has its parts, such as Year and Month.
    dt: float | None = None
    start: float | None = None
    trajectory: Column | list[Column] | None = None  # A list has the id's parts, such as Group and Mouse.
    columns: dict[str, Column] = field(default_factory=dict)
    long: dict[str, Column] | None = field(default=None, metadata={"omit_default": True})  # name and value.
    transpose: bool = field(default=False, metadata={"omit_default": True})
    block: int | str | None = None  # One of several tables in a file, from 0; or `all`.
    join: bool = field(default=False, metadata={"omit_default": True})
    time_unit: str | None = field(default=None, metadata={"omit_default": True})  # Unless set, the second.
    inputs: list[Column] = field(default_factory=list)
    hold: str = "previous"
    covariates: list[Column] = field(default_factory=list)
    levels: dict[str, list[Any]] = field(default_factory=dict, metadata={"omit_default": True})
    rows: list[int | None] | None = None
    skip: int = 0
    ignore: dict[Column, Any] = field(default_factory=dict)
    validation: float = 0.0
    test: str | dict[str, Any] | None = None  # A path, or any of these keys for the test record.
    states: list[str] = field(default_factory=list)  # For a black-box model; by default every other column.
    # The rest are worked out from the file, and only needed where it is ambiguous.
    separator: str | None = None  # One character, or comma, semicolon, tab, space, pipe.
    decimal: str | None = None  # point or comma.
    day_first: bool | None = None
    clock: str | None = None  # What 12:30 is: hours, minutes, elapsed or of_day.
    from_first_row: bool = field(default=False, metadata={"omit_default": True})  # Even durations as 0:30:00.
    encoding: str | None = None
    # For a file of arrays: time, trajectory or any other word for each axis; or such a list for each array.
    axes: list[str] | dict[str, list[str]] | None = None
    sheet: str | int | None = None  # A name, or a position from 0.
    header: int | None = None  # The header's line in the file, from 1; 0 where there is none.
    missing: list[Any] = field(default_factory=list)  # More words or numbers that mean "no value".

    @property
    def time_columns(self) -> list[Column]:
        return _as_list(self.time)

    @property
    def id_columns(self) -> list[Column]:
        return _as_list(self.trajectory)

    @property
    def test_start_rows(self) -> Any:
        """`test.estimate_start` as it is written; None if it is not."""
        return self.test.get(ESTIMATE_START) if isinstance(self.test, dict) else None


def _as_list(columns: Column | list[Column] | None) -> list[Column]:
    return columns if isinstance(columns, list) else [] if columns is None else [columns]


@dataclass
class ScenariosConfig:
    kind: str = "scenarios"
    until: float | None = None
    each: dict[str, list[float]] = field(default_factory=dict)
    count: int | None = None
    uniform: dict[str, list[float]] = field(default_factory=dict)
    validation: float = 0.0


@dataclass
class ImageConfig:
    kind: str = "image"
    path: str | None = None  # null draws the built-in picture.
    validation: float = 0.25


@dataclass
class RandomInputConfig:
    """An input that holds a new random value for each stretch of time."""

    every: float
    uniform: list[float]


@dataclass
class SimulatedConfig:
    kind: str = "simulated"
    states: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, float | ArrayValue] = field(default_factory=dict)
    define: dict[str, Any] = field(default_factory=dict)
    equations: dict[str, Any] = field(default_factory=dict)
    observe: dict[str, Any] = field(default_factory=dict)
    events: dict[str, dict[str, Any]] = field(default_factory=dict)  # As under `model`.
    inputs: dict[str, RandomInputConfig] = field(default_factory=dict)
    until: float | None = None
    samples: int = 50  # Evenly spaced on [0, until], unless `times` lists them.
    times: list[float] | None = None
    forecast: int = 0  # Further samples at the same spacing, as a test record.
    noise: float = 0.0  # Standard deviation, in the data's units.
    relative_noise: float = 0.0  # Standard deviation, as a fraction of each column's mean magnitude.
    each: dict[str, list[float]] = field(default_factory=dict)
    count: int | None = None
    uniform: dict[str, list[float]] = field(default_factory=dict)
    validation: float = 0.0
    stiff: bool = False
    step: float | None = None  # Solve by rk4 on this grid, for data that depends on the steps.
    plane: list[str] | None = None  # Two expressions of the states: a path to draw in the plane.


@dataclass
class CustomDatasetConfig(TargetConfig):
    kind: str = "custom"
    # Each is a share of the items, or the arguments that differ for a set of its own.
    validation: float | dict[str, Any] = 0.0
    test: float | str | dict[str, Any] | None = None  # Text is short for {path: ...}.


DatasetConfig = TableConfig | ScenariosConfig | ImageConfig | SimulatedConfig | CustomDatasetConfig
