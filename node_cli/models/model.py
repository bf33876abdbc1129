"""The form that every kind of model is built into: torch modules, and the names of their columns."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from node_cli.data.dataset import Floats, Trajectory
from node_cli.diagnostic import bad_data
from node_cli.models.layout import Layout
from node_cli.models.network import Network
from node_cli.models.observation import Observation
from node_cli.models.own_loss import OwnLoss
from node_cli.models.priors import Prior
from node_cli.ode.accuracy import Accuracy
from node_cli.ode.system import Event, Point, SteadyStart, System, Weights

Built = TypeVar("Built")
NOISE_TENSOR = "estimated_noise"


@dataclass(frozen=True)
class Scalar:
    """A trained number that has a name of its own."""

    name: str
    init: float
    low: float = -math.inf
    high: float = math.inf
    # If shared by all trajectories: the name of the tensor that holds it, and its flat index there.
    tensor: str = ""
    element: int = 0
    logarithmic: bool = False  # It is optimised and scattered by factors. Its tensor holds the value itself.
    prior: Prior | None = None

    @property
    def of_noise(self) -> bool:
        """Whether a likelihood added it, for a parameter of its noise that has no expression."""
        return self.tensor == NOISE_TENSOR


@dataclass(frozen=True)
class Array:
    """Elements that belong together, among the flat states, outputs or scalars."""

    name: str
    kind: Literal["state", "output", "parameter", "trajectory_parameter"]
    shape: tuple[int, ...]
    positions: NDArray[np.int64]  # In that shape. It is -1 for an element of an output that has no column.


@dataclass(frozen=True)
class RowEvent:
    column: str
    cells: tuple[str, ...] = ()  # The other columns that its action reads.


@dataclass(frozen=True)
class Dynamics:
    field: nn.Module
    start: nn.Module
    events: tuple[Event, ...] = ()
    conditions: nn.Module | None = None
    row_events: dict[int, RowEvent] = dataclasses.field(default_factory=dict)
    idle_inputs: frozenset[str] = frozenset()  # Those that are known to move no state.
    steady_start: Callable[[Weights], SteadyStart] | None = None


@dataclass
class Model:
    module: nn.Module  # Holds every tensor. The modules in `dynamics` and `observation` refer to these.
    states: list[str]
    layout: Layout
    observation: Observation
    dynamics: Dynamics | None  # None where there is nothing to solve.
    scalars: list[Scalar] = field(default_factory=list)
    # Per trajectory, in the layout's order.
    trajectory_parameters: list[Scalar] = field(default_factory=list)
    networks: dict[str, Network] = field(default_factory=dict)
    # Sets the networks' scales from typical points and, where there are data, each state's typical rate.
    calibrate: Callable[[Point, Tensor | None], None] = lambda points, rates: None
    # Makes a function of a Point from (expression, key) pairs. None if nothing is solved.
    function_of: Callable[[list[tuple[Any, str]]], nn.Module] | None = None
    written: bool = False  # Whether it is an equations model, which declares its arrays.
    penalty: Callable[[], Tensor] | None = None  # A further term of the loss, at the module's present values.
    # A network's inputs at these points, with a row for each point and element. Only for an equations model.
    network_inputs: Callable[[str, Point], Tensor] | None = None
    arrays: list[Array] = field(default_factory=list)
    unlike: frozenset[str] = frozenset()  # Stems of numbered columns that are not the points of one field.
    # Trajectory id -> column of Point.args -> fitted value.
    learned: dict[str, dict[int, float]] = field(default_factory=dict)
    state_sizes: list[float] = field(default_factory=list)  # How much each state typically varies.
    accuracy: Accuracy = field(default_factory=Accuracy)
    own_loss: OwnLoss | None = None  # Of `model=module`, which has no states, columns or dynamics here.
    _readouts: dict[Hashable, Any] = field(default_factory=dict)

    def readout(self, key: Hashable, build: Callable[[], Built]) -> Built:
        """One module for each key, since the native engine compiles each module that it has not seen."""
        if key not in self._readouts:
            self._readouts[key] = build()
        return self._readouts[key]  # type: ignore[no-any-return]

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.module)

    @cached_property
    def system(self) -> System:
        parts = self.dynamics
        assert parts is not None
        has_inputs = bool(self.layout.inputs)
        return System(
            len(self.states),
            self.weights,
            parts.field,
            parts.start,
            parts.events,
            parts.conditions,
            has_inputs,
            parts.steady_start(self.weights) if parts.steady_start else None,
        )

    def args_of(self, trajectory: Trajectory) -> Floats:
        """Its row of Point.args. An untrained trajectory takes the mean of each per-trajectory parameter."""
        layout, learned = self.layout, self.learned.get(trajectory.id, {})
        parameters = [
            learned[i] if i in learned else self.mean_of(i) for i in range(len(self.trajectory_parameters))
        ]
        covariates = [trajectory.covariates[name] for name in layout.covariates]
        starts = [_at_start(trajectory, name) for name in layout.initial]
        values = np.array(
            [*parameters, *covariates, *starts, *(_first(trajectory, c) for c in layout.firsts)]
        )
        for column in self.fitted_starts(trajectory):
            values[column] = learned[column]
        return values

    def first_value(self, trajectory: Trajectory, column: int) -> float:
        return _at_start(trajectory, self.layout.initial[column - self.layout.first_initial])

    def mean_of(self, column: int) -> float:
        values = [learned[column] for learned in self.learned.values()]
        return float(np.mean(values)) if values else self.trajectory_parameters[column].init

    def fitted_starts(self, trajectory: Trajectory) -> list[int]:
        """The columns of Point.args for the initial values that were trained under this trajectory's id."""
        return [
            column for column in self.learned.get(trajectory.id, {}) if column >= self.layout.first_initial
        ]

    def unknown_starts(self, trajectory: Trajectory) -> list[int]:
        """The columns of Point.args for initial values that the first time's rows leave empty."""
        first_time = trajectory.t == max(trajectory.t[0], trajectory.start)
        columns = enumerate(self.layout.initial, start=self.layout.first_initial)
        return [column for column, name in columns if np.isnan(trajectory.columns[name][first_time]).all()]

    def state(self) -> dict[str, Any]:
        tensors = {name: tensor.detach().cpu().clone() for name, tensor in self.module.state_dict().items()}
        measured = {"state_sizes": self.state_sizes, "accuracy": dataclasses.asdict(self.accuracy)}
        numbers = {"numbers": self.own_loss.numbers.changed()} if self.own_loss else {}
        return {"tensors": tensors, "learned": self.learned, **measured, **numbers}

    def load_state(self, state: dict[str, Any]) -> None:
        with torch.no_grad():
            self.module.load_state_dict(state["tensors"])
        if self.own_loss:
            self.own_loss.numbers.load(state["numbers"])
            self.own_loss.effects.start()
        self.learned, self.state_sizes = state["learned"], state["state_sizes"]
        self.accuracy = Accuracy.from_dict(state.get("accuracy", {}))  # An older run keeps its own atol.


def _at_start(trajectory: Trajectory, column: str) -> float:
    """The first value; or with rows before the start, the nearest to it."""
    first, values = _first(trajectory, column), trajectory.columns[column]
    if trajectory.t[0] >= trajectory.start:
        return first
    known = np.flatnonzero(~np.isnan(values))
    return float(values[known[np.abs(trajectory.t[known] - trajectory.start).argmin()]])


def _first(trajectory: Trajectory, column: str) -> float:
    values = trajectory.columns[column]
    if not math.isnan(first := float(values[0])):
        return first
    if np.isnan(values).all():
        message = (
            f"Trajectory {trajectory.id} has no value of '{column}', and the model starts from its first."
        )
        fix = "Give that state an initial value under model.states: a number or a parameter."
        raise bad_data(message, fix, trajectory.file, trajectory.line(0))
    return float(values[~np.isnan(values)][0])
