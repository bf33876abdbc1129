"""Initial values, parameters and covariates that replace those of the trained model."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.config.schema import Config
from node_cli.data.dataset import Dataset, Floats
from node_cli.diagnostic import bad_config, suggest
from node_cli.models.config import EquationsConfig, ParameterConfig
from node_cli.models.model import Model, Scalar
from node_cli.ode.system import Point


def constants_of(config: Config) -> dict[str, float]:
    written = config.model.parameters if isinstance(config.model, EquationsConfig) else {}
    return {name: value for name, value in written.items() if not isinstance(value, ParameterConfig)}


def _element(model: Model, scalar: Scalar) -> Tensor:
    tensor = model.module.get_parameter(scalar.tensor).detach()
    return tensor[tuple(map(int, np.unravel_index(scalar.element, tensor.shape)))]


def trained_values(model: Model) -> dict[str, float]:
    """Named as in result.json."""
    shared = {scalar.name: float(_element(model, scalar)) for scalar in model.scalars}
    return shared | {
        f"{scalar.name}[{trajectory}]": values[column]
        for column, scalar in enumerate(model.trajectory_parameters)
        for trajectory, values in model.learned.items()
    }


class GivenStart(nn.Module):
    """A model's start with some states replaced. The values are buffers, so new ones need no compiling."""

    given: Tensor
    values: Tensor

    def __init__(self, start: nn.Module, states: int) -> None:
        super().__init__()
        self.start = start
        self.register_buffer("given", torch.zeros(states))
        self.register_buffer("values", torch.zeros(states))

    def assign(self, values: list[float | None]) -> None:
        self.given.copy_(torch.tensor([value is not None for value in values]))
        self.values.copy_(torch.tensor([value or 0.0 for value in values]))

    def forward(self, point: Point) -> Tensor:
        usual, count = self.start(point), len(self.given)
        return torch.cat([torch.where(self.given != 0, self.values, usual[:, :count]), usual[:, count:]], 1)


@dataclass(frozen=True)
class Changes:
    initial: Mapping[str, float] = field(default_factory=dict)  # By state.
    values: Mapping[str, float] = field(default_factory=dict)  # By parameter, covariate or input.

    def check(self, model: Model, config: Config) -> None:
        layout = model.layout
        settable = [
            *trained_values(model),
            *layout.trajectory_parameters,
            *constants_of(config),
            *layout.covariates,
        ]
        for key, given, known, kind in (
            ("--initial", self.initial, model.states, "state"),
            ("--set", self.values, [*settable, *layout.inputs], "parameter, covariate or input"),
        ):
            for name, value in given.items():
                if name not in known:
                    fix = "It is a state: use --initial." if name in model.states else suggest(name, known)
                    raise bad_config(key, f"The model has no {kind} '{name}'.", fix)
                if not math.isfinite(value):
                    raise bad_config(key, f"'{name}' is given as {value}.", "Give a finite number.")

    def constants(self, config: Config) -> dict[str, float]:
        return {name: float(self.values[name]) for name in constants_of(config) if name in self.values}

    def in_data(self, dataset: Dataset) -> Dataset:
        given = {name: float(self.values[name]) for name in dataset.columns if name in self.values}
        given = {name: value for name, value in given.items() if name not in dataset.measured}
        trajectories = [
            replace(
                each,
                columns=each.columns | {name: np.full(len(each), value) for name, value in given.items()},
                covariates={name: given.get(name, value) for name, value in each.covariates.items()},
            )
            for each in dataset.trajectories
        ]
        return replace(dataset, trajectories=trajectories)

    def in_args(self, args: Floats, model: Model, dataset: Dataset) -> Floats:
        """`name[ID]` sets a trajectory parameter for one trajectory, and `name` sets it for all."""
        for column, name in enumerate(model.layout.trajectory_parameters):
            for row, each in enumerate(dataset.trajectories):
                usual = self.values.get(name, args[row, column])
                args[row, column] = self.values.get(f"{name}[{each.id}]", usual)
        return args

    @contextmanager
    def in_weights(self, model: Model) -> Iterator[None]:
        changed = [(_element(model, s), self.values[s.name]) for s in model.scalars if s.name in self.values]
        before = [element.clone() for element, _ in changed]
        try:
            for element, value in changed:
                element.fill_(value)
            yield
        finally:
            for (element, _), old in zip(changed, before, strict=True):
                element.copy_(old)
