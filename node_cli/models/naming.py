"""Expressions for a model that was not written in them: its states, data and parameters go by their names."""

import inspect
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from node_cli.data.elements import find_arrays
from node_cli.expressions.arrays import EDGES
from node_cli.expressions.scope import Keyed
from node_cli.expressions.shapes import Shape
from node_cli.models.formulas import Formulas, Learned, SymbolTable
from node_cli.models.model import Model
from node_cli.models.user_function import UserValue, accepts, drivers_for
from node_cli.ode.system import Point

_NOT_VALUES = ("forward", "observe", "initial", "penalty", "events", "states")


class _Parameters(Learned):
    """Some of a module's tensors end to end, where an equations model has its scalars."""

    def __init__(self, owner: nn.Module, paths: list[str], like: Tensor) -> None:
        nn.Module.__init__(self)
        self.owner, self.paths, self.networks = owner, paths, nn.ModuleList()
        self.register_buffer("like", like.new_zeros(()))  # Tables go where it is.

    @property
    def scalars(self) -> Tensor | None:  # type: ignore[override]
        parts = [self.owner.get_parameter(path).reshape(-1) for path in self.paths]
        return torch.cat(parts) if parts else None


class Named(nn.Module):
    """Formulas that see the results of some of the model's functions as further states."""

    def __init__(self, formulas: Formulas, states: int, computed: list[nn.Module]) -> None:
        super().__init__()
        self.formulas, self.states, self.computed = formulas, states, nn.ModuleList(computed)

    def forward(self, point: Point) -> Tensor:
        own = point._replace(y=point.y[:, : self.states])
        y = torch.cat([point.y, *(function(own) for function in self.computed)], 1)
        return self.formulas(point._replace(y=y))  # type: ignore[no-any-return]


def formulas_in(function: nn.Module) -> Formulas:
    formulas = function.formulas if isinstance(function, Named) else function
    assert isinstance(formulas, Formulas)
    return formulas


def named_function(
    model: Model, like: Tensor, written: Sequence[Keyed], results: Sequence[Shape], more: Sequence[str] = ()
) -> Named:
    """Of a Point that has `more` states after the model's. `results` are their shapes, if those are given.

    Where two things have one name, a state comes first, then the data, a parameter and a function.
    """
    layout, used = model.layout, {name for node, _ in written for name in node.names()}
    shapes, count = _grouped([*model.states, *more], used), len(model.states) + len(more)
    taken = {"t", *shapes, *layout.inputs, *layout.covariates}
    parameters = {re.sub(r"\W", "_", path): path for path, _ in model.module.named_parameters()}
    parameters = {name: path for name, path in parameters.items() if name not in taken}
    computed, taken = list[nn.Module](), taken | parameters.keys()
    observed = _grouped(model.observation.names, used)
    methods = {name: each for name, each in _methods(model.module).items() if name not in {*taken, *observed}}
    # Only what is used is computed. But an unknown name is an error, whose suggestion needs them all.
    everything = bool(used - {*taken, *observed, *methods, *EDGES, "pi", "None"})
    if (used - taken) & observed.keys() or everything:
        computed.append(model.observation.channels)
        shapes |= {f"{name} (observed)" if name in taken else name: shape for name, shape in observed.items()}
    for name, method in methods.items():
        if name in used or (everything and accepts(method, 2)):
            computed.append(UserValue(model.module, method, drivers_for(method, name, layout)))
            shapes[name] = ()
    parameters = {name: path for name, path in parameters.items() if name in used or everything}
    sizes = {name: _shape(model.module.get_parameter(path)) for name, path in parameters.items()}
    symbols = SymbolTable(
        _Parameters(model.module, list(parameters.values()), like),
        layout,
        list(shapes),
        list(parameters),
        {},
        {},
        trajectory_parameters=layout.trajectory_parameters,
        shapes={name: shape for name, shape in (shapes | sizes).items() if shape},
    )
    formulas = symbols.function(written, "flow", results)
    needs = any(kind == "state" and place >= count for _, kind, place in formulas.leaves)
    return Named(formulas, len(model.states), computed if needs else [])


def _shape(tensor: Tensor) -> Shape:
    return tuple(tensor.shape) if tensor.numel() > 1 else ()


def _grouped(names: list[str], used: set[str]) -> dict[str, Shape]:
    """Numbered names in a row become an array, if an expression uses their stem."""
    arrays = {each.elements[0]: each for each in find_arrays(names) if each.name in used - set(names)}
    shapes, position = dict[str, Shape](), 0
    while position < len(names):
        name, shape = names[position], tuple[int, ...]()
        if (array := arrays.get(name)) and tuple(names[position:][: len(array.elements)]) == array.elements:
            name, shape = array.name, array.shape
        shapes[name] = shape
        position += math.prod(shape)
    return shapes


def _methods(module: nn.Module) -> dict[str, Any]:
    """Those that the user wrote."""
    names = (name for name in dir(type(module)) if not hasattr(nn.Module, name) and name not in _NOT_VALUES)
    return {name: getattr(module, name) for name in names if inspect.isfunction(getattr(type(module), name))}
