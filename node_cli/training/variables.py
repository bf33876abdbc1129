"""Everything that is trained, as one flat vector: the shared weights, then the per-trajectory values."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from node_cli.compiler.snapshot import Snapshot
from node_cli.data.dataset import TRAIN, Dataset, Floats, Trajectory, censoring_column
from node_cli.models.model import Model, Scalar
from node_cli.models.network import Network
from node_cli.ode.problem import Ints
from node_cli.training.backend import Placement


@dataclass(frozen=True)
class ParameterSpace:
    """What an optimiser knows of each variable."""

    low: Floats
    high: Floats
    scale: Floats  # A typical magnitude.
    ridge: Floats  # The loss has this times the variable's square.
    named: NDArray[np.bool_]  # False for a network's weights, which share one scale.
    group: Ints  # The trajectory that it belongs to, or -1 if it is shared.
    unsized: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # Those whose scale is a mere guess.
    logarithmic: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # Those that move by factors.

    def __len__(self) -> int:
        return len(self.low)

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    def extended(self, scale: Floats, group: Ints) -> ParameterSpace:
        """With more variables, unbounded and unpenalised."""
        ones = np.ones(len(scale))
        more = (-np.inf * ones, np.inf * ones, scale, 0 * ones, ones > 0, group, group[:0], group[:0])
        return ParameterSpace(*(np.concatenate(pair) for pair in zip(vars(self).values(), more, strict=True)))  # type: ignore[arg-type]


@dataclass(frozen=True)
class TrajectoryVariable:
    trajectory: str
    group: int
    column: int  # Of the args.
    scalar: Scalar


class Variables:
    def __init__(
        self, model: Model, dataset: Dataset, placement: Placement, estimate_start: bool = False
    ) -> None:
        """With `estimate_start`, a first sample is taken for a measurement with noise, like any other."""
        self.model, self.placement, self.shared = model, placement, model.weights.size
        self.estimate_start = estimate_start
        self.per_trajectory = [
            variable
            for group in range(len(dataset.trajectories))
            for variable in self._variables_of(dataset, group)
        ]
        spans = dict(model.weights.spans())
        self.scalars = {spans[scalar.tensor].start + scalar.element: scalar for scalar in model.scalars}
        self.scalars |= {self.shared + i: variable.scalar for i, variable in enumerate(self.per_trajectory)}
        self.index = {
            (variable.trajectory, variable.column): self.shared + i
            for i, variable in enumerate(self.per_trajectory)
        }
        self.size = self.shared + len(self.per_trajectory)

    def _variables_of(self, dataset: Dataset, group: int) -> list[TrajectoryVariable]:
        model, trajectory = self.model, dataset.trajectories[group]
        if trajectory.split[0] != TRAIN:
            return []
        scalars = [
            (i, replace(s, name=f"{s.name}[{trajectory.id}]"))
            for i, s in enumerate(model.trajectory_parameters)
        ]
        starts = sorted({*model.unknown_starts(trajectory), *self._censored_starts(trajectory)})
        starts = sorted({*starts, *self._measured_starts(trajectory)}) if self.estimate_start else starts
        scalars += [(column, Scalar("", model.first_value(trajectory, column))) for column in starts]
        return [TrajectoryVariable(trajectory.id, group, column, scalar) for column, scalar in scalars]

    def _censored_starts(self, trajectory: Trajectory) -> list[int]:
        """A first sample such as <0.5 is only a guess."""
        layout, cells = self.model.layout, trajectory.columns
        marks = (cells.get(censoring_column(name)) for name in layout.initial)
        firsts = (
            0 if each is None else each[np.isnan(cells[name]).argmin()]
            for name, each in zip(layout.initial, marks, strict=True)
        )
        return [column for column, mark in enumerate(firsts, layout.first_initial) if abs(mark) > 0]

    def _measured_starts(self, trajectory: Trajectory) -> list[int]:
        """Those whose first sample is fitted too. An exact zero is no measurement, but an empty state."""
        model, fitted = self.model, set(self.model.observation.states.values())
        columns = enumerate(model.layout.initial, start=model.layout.first_initial)
        scored = [column for column, name in columns if name in fitted and not trajectory.skip]
        return [column for column in scored if model.first_value(trajectory, column) != 0]

    def start_sizes(self) -> Floats:
        """For each variable that is the start of a measured state, how much that state varies; else zero."""
        model, sizes = self.model, np.zeros(self.size)
        if model.state_sizes:
            by_name = {name: model.state_sizes[state] for state, name in model.observation.states.items()}
            by_column = dict(enumerate(map(by_name.get, model.layout.initial), model.layout.first_initial))
            sizes[self.shared :] = [by_column.get(each.column) or 0.0 for each in self.per_trajectory]
        return sizes

    @cached_property
    def listed(self) -> dict[str, int]:
        """The position of each scalar that the user named."""
        return {scalar.name: position for position, scalar in self.scalars.items() if scalar.name}

    @property
    def has_parameters(self) -> bool:
        """Whether anything is listed but a likelihood's estimated noise."""
        return any(not self.scalars[position].of_noise for position in self.listed.values())

    @cached_property
    def space(self) -> ParameterSpace:
        size = self.size
        low, high, scale, named = (
            np.full(size, -np.inf),
            np.full(size, np.inf),
            np.ones(size),
            np.zeros(size, bool),
        )
        for i, scalar in self.scalars.items():
            width = scalar.high - scalar.low
            low[i], high[i], named[i] = scalar.low, scalar.high, True
            scale[i] = abs(scalar.init) or (width if math.isfinite(width) else 1.0)
        group = np.array(
            [*[-1] * self.shared, *(variable.group for variable in self.per_trajectory)], np.int64
        )
        unsized = [
            i
            for i, each in self.scalars.items()
            if not (each.name and (each.init or np.isfinite(high[i] - low[i])))
        ]
        ridge = np.nan_to_num(self._penalties)
        logarithmic = np.array([i for i, each in self.scalars.items() if each.logarithmic], np.int64)
        return ParameterSpace(low, high, scale, ridge, named, group, np.array(unsized, np.int64), logarithmic)

    @cached_property
    def _penalties(self) -> Floats:
        """NaN for the weights of a network that leaves its penalty to `auto`."""
        penalties: dict[int, float | None] = {}
        for network in self.model.networks.values():
            penalties |= {id(layer.weight): network.penalty for layer in network.linear}
            if network.penalty is None:  # Free hidden biases would leave the evidence nothing to weigh.
                penalties |= {id(layer.bias): None for layer in network.linear[:-1]}
        weights = self.model.weights
        each = np.array([penalties.get(id(tensor), 0.0) for tensor in weights.tensors], np.float64)
        return np.concatenate([np.repeat(each, weights.sizes), np.zeros(len(self.per_trajectory))])

    @property
    def unpenalised(self) -> Ints:
        return np.flatnonzero(np.isnan(self._penalties))

    def read(self) -> Tensor:
        """The model's present values."""
        model = self.model
        known = [
            model.learned.get(each.trajectory, {}).get(each.column, self._default(each))
            for each in self.per_trajectory
        ]
        values = self.placement.tensor(np.array(known, np.float64))
        return torch.cat([model.weights.flatten(model.weights.tensors, values), values])

    def _default(self, variable: TrajectoryVariable) -> float:
        return (
            self.model.mean_of(variable.column)
            if variable.column < len(self.model.trajectory_parameters)
            else variable.scalar.init
        )

    def write(self, x: Tensor) -> None:
        self.model.weights.load(x)
        learned: dict[str, dict[int, float]] = {}
        for variable, value in zip(self.per_trajectory, x[self.shared : self.size].tolist(), strict=True):
            learned.setdefault(variable.trajectory, {})[variable.column] = value
        self.model.learned = learned

    def project(self, x: Tensor) -> Tensor:
        return x.clamp(self.placement.tensor(self.space.low), self.placement.tensor(self.space.high))

    def scattered(self, seed: int, start: int) -> Tensor:
        """Another place to start from: new network weights, and each named scalar some way from its guess."""
        random = np.random.default_rng([seed, start])
        tensors = self.model.module.state_dict(keep_vars=True)
        fixed = {name: tensor.cpu().clone() for name, tensor in tensors.items() if not tensor.requires_grad}
        self.model.module.to("cpu")  # The CPU's generator, so that every device has the same starts.
        # Whatever is not trained stays as it is, also in a plain attribute, which no checkpoint would hold.
        untrained = Snapshot([self.model.module], self.model.weights.tensors)
        with torch.random.fork_rng(devices=[]), untrained.restored():
            torch.manual_seed(int(random.integers(2**31)))
            _reset(self.model.module)
        self.model.module.load_state_dict(fixed, strict=False)  # A frozen layer is the same in every start.
        self.placement.module(self.model.module)
        x = self.read()
        values = np.array([scatter(scalar, random) for scalar in self.scalars.values()], np.float64)
        return x.index_copy(
            0, self.placement.tensor(np.array(list(self.scalars), np.int64)), self.placement.tensor(values)
        )


def _reset(module: nn.Module) -> None:
    for child in () if isinstance(module, Network) else module.children():
        _reset(child)
    if callable(reset := getattr(module, "reset_parameters", None)):
        reset()


def scatter(scalar: Scalar, random: np.random.Generator) -> float:
    low, high = scalar.low, scalar.high
    if not scalar.name:
        return scalar.init
    if scalar.logarithmic and not (low > 0 and high < math.inf):
        value = scalar.init * 10 ** random.standard_normal()
        return value if low <= value <= high else (low if value < low else high) ** 2 / value
    if math.isfinite(high - low):
        wide = scalar.logarithmic or (low > 0 and high > 100 * low)
        return math.exp(random.uniform(math.log(low), math.log(high))) if wide else random.uniform(low, high)
    value = scalar.init * math.exp(random.standard_normal()) if scalar.init else random.standard_normal()
    return value if low <= value <= high else 2 * (low if value < low else high) - value
