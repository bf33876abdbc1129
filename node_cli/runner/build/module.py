"""The model of `model=module`, and the settings that do not go with it."""

from dataclasses import fields

import torch
from torch import Tensor, nn

from node_cli.config.schema import Config
from node_cli.data.config import CustomDatasetConfig
from node_cli.data.dataset import TRAIN, Dataset
from node_cli.diagnostic import bad_config
from node_cli.dropin.request import ADAPTIVE, FIXED
from node_cli.models.config import ModuleConfig
from node_cli.models.effects import ModuleEffects, Numbers
from node_cli.models.layout import Layout
from node_cli.models.model import Model
from node_cli.models.modes import Modes
from node_cli.models.observation import Observation
from node_cli.models.own_loss import OwnLoss, check_module
from node_cli.ode.system import Point
from node_cli.training.backend import Placement
from node_cli.training.config import LossConfig
from node_cli.training.tasks.module import items_of, placed


class _NoColumns(nn.Module):
    def forward(self, point: Point) -> Tensor:
        return point.y


def check_settings(config: Config) -> None:
    is_module, has_items = (
        isinstance(config.model, ModuleConfig),
        isinstance(config.dataset, CustomDatasetConfig),
    )
    if has_items and not is_module:
        message = f"model={config.model.kind} is fitted to a table, and dataset=custom gives batches."
        raise bad_config("dataset", message, "Use model=module, or dataset=table.")
    if not is_module:
        return
    if not has_items:
        fix = "Use dataset=custom with a `_target_`. To fit the field of an ODE to a table, use model=custom."
        raise bad_config("dataset", "model=module takes its batches from a torch.utils.data.Dataset.", fix)
    for name in (each.name for each in fields(LossConfig)):
        if getattr(config.loss, name) != getattr(LossConfig(), name):
            fix = "Leave it out, and put it in the module's loss(batch)."
            raise bad_config(f"loss.{name}", "model=module has a loss of its own.", fix)
    _check_solver(config)


def _check_solver(config: Config) -> None:
    name = config.solver.name
    if config.sensitivity.name == "forward":
        message = "odeint is a part of the module's backward pass, so it has no forward sensitivities."
        raise bad_config("sensitivity", message, "Use sensitivity=backprop, or checkpoint to save memory.")
    if config.solver.atol and not isinstance(config.solver.atol, float):
        fix = "Give one number, or pass a tensor as odeint's own atol."
        raise bad_config("solver.atol", "A module's states are not known beforehand.", fix)
    if name in ("tsit5", "stiff") and config.engine in ("torch", "torchdiffeq"):
        message = f"With engine={config.engine}, odeint solves by torchdiffeq, which has no {name}."
        raise bad_config("engine", message, "Use engine=auto, or solver=dopri5.")
    if name not in (*ADAPTIVE, *FIXED.values()) and config.engine not in ("torch", "torchdiffeq"):
        raise bad_config("solver.name", f"The compiled solver has no {name}.", "Add engine=torchdiffeq.")


def build_module(config: Config, dataset: Dataset, module: nn.Module, placement: Placement) -> Model:
    check_module(module)
    placement.module(module)
    modes, numbers = Modes(module), Numbers(module)
    if dataset.items and any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        items, indices = items_of(dataset, TRAIN)
        with torch.enable_grad():  # A lazy layer takes its size from its first input.
            module.loss(placed(items.batch(indices[:2].tolist()), placement))  # type: ignore[operator]
        numbers = Numbers(module)
    sources = [each.source for each in dataset.items.values()]
    effects = ModuleEffects(module, config.seed, placement.device, numbers, sources)
    own = OwnLoss(module, modes, numbers, effects, config.engine, config.train.batch_size)
    return Model(module, [], Layout(), Observation([], _NoColumns()), None, own_loss=own)
