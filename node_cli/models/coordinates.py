"""`model=coordinate_mlp`: a network from some columns to others, with nothing to solve."""

import math

import torch
from torch import Tensor, nn

from node_cli.data.dataset import Dataset, Wanted
from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.columns import names_in
from node_cli.expressions.parser import parse
from node_cli.models.config import CoordinateMlpConfig
from node_cli.models.formulas import Learned, SymbolTable
from node_cli.models.layout import Layout
from node_cli.models.model import Model
from node_cli.models.network import Network
from node_cli.models.observation import Observation
from node_cli.ode.system import Point

_CHOICES = {"output": ("sigmoid", "linear"), "init": ("random", "zeros")}


class CoordinateNetwork(nn.Module):
    frequencies: Tensor
    offset: Tensor

    def __init__(self, config: CoordinateMlpConfig, layout: Layout) -> None:
        super().__init__()
        symbols = SymbolTable(Learned([], []), layout, [], [], {}, {})
        self.inputs = symbols.numbers(
            [(parse(text, "model.inputs"), "model.inputs") for text in config.inputs], "rows"
        )
        sizes = [2 * config.fourier_features or len(config.inputs), *config.hidden, len(config.outputs)]
        self.network = Network(sizes, config.activation, config.penalty, "model")
        self.squashed = config.output == "sigmoid"
        cycles = config.fourier_scale * torch.randn(len(config.inputs), config.fourier_features)
        self.register_buffer("frequencies", 2 * math.pi * cycles)
        self.register_buffer("offset", torch.zeros(len(config.outputs)))
        for tensor in self.parameters() if config.init == "zeros" else ():
            nn.init.zeros_(tensor)

    def features(self, point: Point) -> Tensor:
        """Gaussian Fourier features, after Tancik et al. (2020), where they are asked for."""
        inputs: Tensor = self.inputs(point)
        if not self.frequencies.numel():
            return inputs
        phases = inputs @ self.frequencies
        return torch.cat([phases.sin(), phases.cos()], 1)

    def forward(self, point: Point) -> Tensor:
        values: Tensor = self.network(self.features(point))
        return values.sigmoid() if self.squashed else values + self.offset

    def calibrate(self, points: Point, targets: Tensor | None) -> None:
        assert targets is not None
        if not self.frequencies.numel():
            self.network.fit_inputs(self.features(points))
        if not self.squashed:
            self.offset.copy_(targets.nanmean(0))
            spread = (targets - self.offset).square().nanmean(0).sqrt()
            self.network.scale.copy_(torch.where(spread > 0, spread, 1))


def _input_columns(config: CoordinateMlpConfig) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(n for text in config.inputs for n in names_in(text, "model.inputs") if n != "t")
    )


def wanted_coordinates(config: CoordinateMlpConfig) -> Wanted:
    return Wanted(
        dict.fromkeys(_input_columns(config), "model.inputs") | dict.fromkeys(config.outputs, "model.outputs")
    )


def build_coordinates(config: CoordinateMlpConfig, dataset: Dataset) -> Model:
    for key, choices in _CHOICES.items():
        if (value := getattr(config, key)) not in choices:
            raise bad_config(f"model.{key}", f"Unknown {key} '{value}'.", suggest(value, choices))
    if config.fourier_features < 0:
        raise bad_config("model.fourier_features", "The number of features is negative.", "Give 0 or more.")
    for column, key in wanted_coordinates(config).required.items():
        if column not in dataset.columns:
            raise bad_config(key, f"The data has no column '{column}'.", suggest(column, dataset.columns))
    layout = Layout(cells=_input_columns(config))
    module = CoordinateNetwork(config, layout)
    model = Model(module, [], layout, Observation(list(config.outputs), module), None)
    model.networks, model.calibrate = {"network": module.network}, module.calibrate
    return model
