"""Initial values, parameters and covariates that replace those of the trained model."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.config.schema import Config
from node_cli.data.dataset import Dataset, Floats
from node_cli.data.elements import abridged, find_arrays
from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.shapes import Shape, described
from node_cli.models.config import EquationsConfig, ParameterConfig
from node_cli.models.model import Model, Scalar
from node_cli.models.values import is_file, numbers_of
from node_cli.ode.system import Point

Given = Mapping[str, Any]  # By name: a number, an array, or the name of a file that holds one.


def constants_of(config: Config, dataset: Dataset) -> dict[str, Floats]:
    written = config.model.parameters if isinstance(config.model, EquationsConfig) else {}
    return {
        name: numbers_of(value, f"model.parameters.{name}", dataset.arrays)
        for name, value in written.items()
        if not isinstance(value, ParameterConfig)
    }


def _holders(model: Model, scalars: list[Scalar]) -> dict[str, Tensor]:
    names = dict.fromkeys(scalar.tensor for scalar in scalars)
    return {name: model.module.get_parameter(name).detach() for name in names}


def trained_values(model: Model) -> dict[str, float]:
    """Named as in result.json."""
    numbers = {name: tensor.flatten().tolist() for name, tensor in _holders(model, model.scalars).items()}
    return {scalar.name: numbers[scalar.tensor][scalar.element] for scalar in model.scalars} | {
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


def _numbers(name: str, value: Any, shape: Shape, key: str) -> Floats:
    """One number stands for every element. Any other broadcasting might hide a transposed array."""
    value = str(value) if isinstance(value, PurePath) else value
    if isinstance(value, Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, str) and not is_file(value):
        raise bad_config(key, f"'{name}' is given as {value!r}.", "Give numbers, or a file of arrays.")
    if isinstance(value, float) and not math.isfinite(value):
        raise bad_config(key, f"'{name}' is given as {value}.", "Give a finite number.")
    if isinstance(value, np.ndarray) and value.dtype.kind == "c":
        raise bad_config(key, f"'{name}' is given complex numbers.", "Give real ones.")
    values = numbers_of(value, key, {})
    if values.shape not in ((), shape):
        message = f"'{name}' has {described(shape)}, and is given {described(values.shape)}."
        raise bad_config(key, message, "Give that shape, or one number." if shape else "Give one number.")
    return np.broadcast_to(values, shape)


def _by_element(given: Given, names: Collection[str], key: str) -> tuple[dict[str, float], list[str]]:
    """Also gives the names that are unknown. An element that is named wins over its whole array."""
    arrays = {array.name: array for array in find_arrays(names)} if given.keys() - names else {}
    wholes: dict[str, float] = {}
    for name in (name for name in given if name not in names and name in arrays):
        values = _numbers(name, given[name], arrays[name].shape, key)
        wholes |= zip(arrays[name].elements, values.ravel().tolist(), strict=True)
    singles = {name: float(_numbers(name, value, (), key)) for name, value in given.items() if name in names}
    return wholes | singles, [name for name in given if name not in names and name not in arrays]


@dataclass(frozen=True)
class Changes:
    initial: Mapping[str, float] = field(default_factory=dict)  # By state.
    values: Mapping[str, float] = field(default_factory=dict)  # By trained parameter, covariate or input.
    constants: Mapping[str, Any] = field(default_factory=dict)  # As a config has them: numbers or lists.

    @classmethod
    def of(cls, initial: Given, values: Given, model: Model, constants: Mapping[str, Floats]) -> "Changes":
        layout = model.layout
        starts, unknown = _by_element(initial, dict.fromkeys(model.states), "--initial")
        for name in unknown:
            fix = suggest(name, abridged(model.states))
            raise bad_config("--initial", f"The model has no state '{name}'.", fix)
        fixed = {n: _numbers(n, values[n], x.shape, "--set") for n, x in constants.items() if n in values}
        settable = [*trained_values(model), *layout.trajectory_parameters, *layout.covariates, *layout.inputs]
        rest = {name: value for name, value in values.items() if name not in fixed}
        others, unknown = _by_element(rest, dict.fromkeys(settable), "--set")
        for name in unknown:
            fix = suggest(name, abridged([*settable, *constants]))
            if name in (*model.states, *(array.name for array in find_arrays(model.states))):
                fix = "It is a state: use --initial."
            elif name.partition("[")[0] in constants:
                fix = "An array of constants is set as a whole."
            raise bad_config("--set", f"The model has no parameter, covariate or input '{name}'.", fix)
        return cls(starts, others, {name: value.tolist() for name, value in fixed.items()})

    def in_data(self, dataset: Dataset) -> Dataset:
        drivers = (*dataset.inputs, *dataset.covariates)
        given = {name: self.values[name] for name in drivers if name in self.values}
        trajectories = [
            replace(
                each,
                columns=each.columns | {name: np.full(len(each), value) for name, value in given.items()},
                covariates={name: given.get(name, value) for name, value in each.covariates.items()},
            )
            for each in dataset.trajectories
        ]
        return replace(dataset, trajectories=trajectories)

    def in_starts(self, dataset: Dataset, model: Model) -> Dataset:
        """A given initial value also replaces one that was estimated for a test record."""
        given = [state in self.initial for state in model.states]
        trajectories = [
            each if each.state is None else replace(each, state=np.where(given, np.nan, each.state))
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
        changed = [scalar for scalar in model.scalars if scalar.name in self.values]
        holders = _holders(model, changed)
        before = {name: tensor.clone() for name, tensor in holders.items()}
        try:
            for name, tensor in holders.items():
                flat, own = before[name].flatten().clone(), [s for s in changed if s.tensor == name]
                flat[[s.element for s in own]] = flat.new_tensor([self.values[s.name] for s in own])
                tensor.copy_(flat.view(tensor.shape))
            yield
        finally:
            for name, tensor in holders.items():
                tensor.copy_(before[name])
