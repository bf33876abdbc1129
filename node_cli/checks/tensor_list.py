"""The `tensors` table of diagnostics.json: the model's tensors, the state and the data columns."""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from node_cli.checks.groups import is_custom, public_name
from node_cli.checks.tensor_names import held_by_model
from node_cli.data.dataset import TRAIN, Dataset
from node_cli.data.elements import families
from node_cli.data.items import seeded, tensors_of
from node_cli.models.formulas import Learned
from node_cli.models.model import Model
from node_cli.training.backend import Placement
from node_cli.training.tasks.module import items_of, placed

Row = dict[str, Any]
DeviceOf = Callable[[Tensor], torch.device]

its_device: DeviceOf = attrgetter("device")


def tensor_rows(model: Model, dataset: Dataset, placement: Placement) -> list[Row]:
    """Call it inside any rehearsal, so that each tensor reports the device that it would be on."""
    rows = [named for row in list_tensors(model.module, {}) for named in _named(model, row)]
    if model.own_loss:
        return rows + _batch_rows(dataset, placement)
    count, length = len(dataset.trajectories), sum(map(len, dataset.trajectories))
    like = placement.tensor(0.0)  # Has the device and dtype of the data and the state.
    rows += [
        _row(name, "parameter", like, [count, *n])
        for name, n in _whole(model, model.layout.trajectory_parameters)
    ]
    if model.dynamics is not None:
        rows.append(_row("state", "state", like, [count, len(model.states)]))
    used = [name for name in model.observation.names if name in dataset.trajectories[0].columns]
    columns = dict.fromkeys([*used, *model.layout.inputs, *model.layout.cells])
    rows += [_row(f"data.{name}", "data", like, [length, *size]) for name, size in _whole(model, columns)]
    return rows + [_row(f"data.{name}", "data", like, [count]) for name in model.layout.covariates]


def _batch_rows(dataset: Dataset, placement: Placement) -> list[Row]:
    """The tensors of a batch, in order, with the length of the whole set as their first axis."""
    items, indices = items_of(dataset, TRAIN)
    with seeded(0):
        tensors = tensors_of(placed(items.batch(indices[:1].tolist()), placement))
    return [_row(f"batch[{i}]", "data", x, [len(items), *x.shape[1:]]) for i, x in enumerate(tensors)]


def list_tensors(
    module: nn.Module, extra: Mapping[str, Tensor], device_of: DeviceOf = its_device
) -> list[Row]:
    """A row for each tensor of the model, of the globals that it uses, and of `extra`."""
    rows = [(held.name.removeprefix("self."), held.tensor, str(held.kind)) for held in held_by_model(module)]
    rows += [(name, tensor, "data") for name, tensor in extra.items()]
    return [
        {
            "name": name,
            "device": device_of(tensor).type,
            "dtype": dtype_name(tensor),
            "shape": list(tensor.shape),
            "kind": kind,
        }
        for name, tensor, kind in rows
    ]


def _named(model: Model, row: Row) -> list[Row]:
    if isinstance(model.module, Learned) and row["name"] == "scalars":
        return [
            row | {"name": name, "shape": size}
            for name, size in _whole(model, [s.name for s in model.scalars])
        ]
    prefix = "field." if is_custom(model) and row["kind"] != "global" else ""
    return [row | {"name": prefix + public_name(model, row["name"])}]


def _whole(model: Model, names: Iterable[str]) -> list[tuple[str, list[int]]]:
    """Where a model declares arrays, a large one has one row, with a further axis for its elements."""
    groups = families(names) if model.arrays else {name: [name] for name in names}
    return [(title, [len(each)] * (len(each) > 1)) for title, each in groups.items()]


def _row(name: str, kind: str, like: Tensor, shape: list[int]) -> Row:
    return {"name": name, "device": like.device.type, "dtype": dtype_name(like), "shape": shape, "kind": kind}


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
