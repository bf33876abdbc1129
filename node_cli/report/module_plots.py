"""What a user's module learned: its field, and each network inside it, where the trajectories went."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.data.dataset import Floats
from node_cli.models.custom import UserField
from node_cli.ode.system import Point
from node_cli.report.canvas import Plot, file_stem
from node_cli.report.curves import Curves
from node_cli.report.network_plots import Learned, drawn, visited_points
from node_cli.tensors import to_host

_MOST_NETWORKS, _MOST_CALLS, _MOST_FEATURES = 4, 300, 2048
Calls = list[tuple[Floats, Floats, int]]  # The module's own arguments, a network's inputs, and its outputs.


def learned(curves: Curves) -> Iterator[Plot]:
    if not isinstance(field := curves.model.system.field, UserField):
        return
    model, points = curves.model, visited_points(curves)
    points = Point(*(x[points.y.isfinite().all(1)] if x.dim() else x for x in points))
    if not len(points.y) or len(model.states) > _MOST_FEATURES:
        return
    names = [*model.states, *model.layout.inputs, *model.layout.covariates]
    with torch.no_grad():
        field(points)  # It finds out whether it reads the time.
        features = torch.cat([points.y, *field.extra(points)], 1)
    names, features = [*names[: features.shape[1]], "t"], torch.cat([features, points.t[:, None]], 1)
    yield from _field(curves, field, names, to_host(features))
    yield from _networks(curves, field, points, names, to_host(features))


def _field(curves: Curves, field: UserField, names: list[str], features: Floats) -> Iterator[Plot]:
    """Over the states, and whatever else it reads that varies."""
    states, placement = curves.model.states, curves.view.backend.placement
    varies = np.ptp(features, axis=0) > 0
    varies[: len(states)], varies[-1] = True, varies[-1] and field.call.uses_time

    def slopes(inputs: Tensor) -> Tensor:
        whole = np.tile(features[0], (len(inputs), 1))
        whole[:, varies] = to_host(inputs)
        y, u, t = placement.tensor(whole).tensor_split([len(states), len(names) - 1], 1)
        return field.call(t[:, 0], y, *[u] * bool(u.shape[1]))

    inputs, outputs = [name for name, used in zip(names, varies, strict=True) if used], states
    shown = Learned(slopes, placement, inputs, [f"d{name}/dt" for name in outputs], features[:, varies])
    yield from drawn(shown, "field", "The field that the module learned")


def _networks(
    curves: Curves, field: UserField, points: Point, names: list[str], features: Floats
) -> Iterator[Plot]:
    networks, placement = dict(_networks_in(field.owner)), curves.view.backend.placement
    recorded = [each for each in _calls(curves, networks, points, features).items() if each[1]]
    for position, (name, calls) in enumerate(recorded[:_MOST_NETWORKS], start=1):
        visited = np.concatenate([call[1] for call in calls])
        inputs = [_name_of(i, calls, names) or f"input {i}" for i in range(visited.shape[1])]
        outputs = [f"{name}[{i}]" for i in range(calls[0][2])]
        shown = Learned(networks[name], placement, inputs, outputs, visited)
        yield from drawn(shown, file_stem(f"network{position}", name), f"What the network '{name}' learned")


def _networks_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost parts that have two or more linear layers."""
    for name, part in module.named_children():
        if isinstance(part, nn.ModuleList | nn.ModuleDict):
            yield from _networks_in(part, f"{prefix}{name}.")
        elif sum(isinstance(each, nn.Linear) for each in part.modules()) > 1:
            yield prefix + name, part


def _calls(
    curves: Curves, networks: dict[str, nn.Module], points: Point, features: Floats
) -> dict[str, Calls]:
    """A row at a time, since under vmap a hook would get no numbers."""
    calls: dict[str, Calls] = {name: [] for name in networks}
    rows = np.unique(np.linspace(0, len(features) - 1, _MOST_CALLS).astype(int)) if networks else ()
    for row in rows:
        with ExitStack() as hooks, torch.no_grad():
            for name, network in networks.items():
                note = partial(_note, calls[name], features[row])
                hooks.enter_context(network.register_forward_hook(note, with_kwargs=True))
            point = Point(*(x[row : row + 1] if x.dim() else x for x in points))
            curves.model.system.field(point)
            curves.model.observation.channels(point)
    return calls


def _note(calls: Calls, known: Floats, network: nn.Module, args: Any, named: Any, result: Any) -> None:
    """Only a call from a table of inputs to a table of outputs can be drawn."""
    if named or len(args) != 1 or not all(isinstance(x, Tensor) and x.dim() > 1 for x in (args[0], result)):
        return
    if args[0].shape[:-1] == result.shape[:-1]:
        with suppress(RuntimeError):  # Inside one of torch.func's transforms, a tensor has no numbers.
            inputs = to_host(args[0]).reshape(-1, args[0].shape[-1])
            calls.append((known, inputs.copy(), result.shape[-1]))


def _name_of(column: int, calls: Calls, names: list[str]) -> str | None:
    """The module's argument that this input was in every call."""
    same = np.all([(inputs[:, column, None] == known).all(0) for known, inputs, _ in calls], 0)
    return names[same.argmax()] if same.any() else None
