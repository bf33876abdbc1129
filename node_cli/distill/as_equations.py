"""A trained model's config as equations, with each parameter's `init` at its fitted value."""

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from node_cli.diagnostic import bad_config
from node_cli.expressions.parser import NAME, RESERVED, Node
from node_cli.expressions.program import Program
from node_cli.expressions.shapes import Shape, element_names
from node_cli.models.config import EquationsConfig, MlpConfig, ModelConfig, NetworkConfig, ParameterConfig
from node_cli.models.formulas import Formulas
from node_cli.models.model import Model

_REFUSALS = {
    "custom": "its networks are inside Python code, which has no equations to rewrite",
    "hamiltonian": "its network is an energy, and equations cannot differentiate one",
    "coordinate_mlp": "it has no differential equation",
}


def fresh_name(preferred: str, taken: Collection[str]) -> str:
    stem = re.sub(r"[\W_]+", "_", preferred).strip("_")
    stem = stem if NAME.fullmatch(stem) else f"x_{stem}"
    names = (stem if n == 1 else f"{stem}_{n}" for n in count(1))
    return next(name for name in names if name not in taken and name not in RESERVED)


def as_equations(spec: ModelConfig, model: Model) -> EquationsConfig:
    if isinstance(spec, MlpConfig):
        return _of_black_box(model)
    if not isinstance(spec, EquationsConfig):
        message = f"model={spec.kind} cannot be distilled: {_REFUSALS[spec.kind]}."
        raise bad_config("model", message, "Train it as model=equations with a network, or as model=mlp.")
    if not spec.networks:
        raise bad_config("model.networks", "The model has no network to replace.", "It is a formula already.")
    return started_at(spec, model)


def started_at(spec: EquationsConfig, model: Model) -> EquationsConfig:
    """A per-trajectory parameter has one `init`, which becomes the mean of its values."""
    scalars = [scalar for scalar in model.scalars if not scalar.of_noise]
    shared = model.module.get_parameter("scalars").tolist() if scalars else []
    values = {scalar.name: shared[scalar.element] for scalar in scalars}
    values |= {
        scalar.name: model.mean_of(column) for column, scalar in enumerate(model.trajectory_parameters)
    }
    shapes = {array.name: array.shape for array in model.arrays if array.kind.endswith("parameter")}
    parameters = dict(spec.parameters)
    for name, parameter in spec.parameters.items():
        elements = element_names(name, shape := shapes.get(name, ()))
        if isinstance(parameter, ParameterConfig) and elements[0] in values:
            parameters[name] = _with_init(parameter, np.reshape([values[each] for each in elements], shape))
    return replace(spec, parameters=parameters)


def _with_init(parameter: ParameterConfig, values: Any) -> ParameterConfig:
    """Rounding may have carried a value just past a bound."""
    low, high = (
        far if end is None else end for end, far in ((parameter.min, -np.inf), (parameter.max, np.inf))
    )
    return replace(parameter, init=np.clip(values, low, high).tolist(), shape=None)


def shape_in(model: Model, expression: Node) -> Shape:
    if not isinstance(field := model.system.field, Formulas):
        return ()
    return Program([(expression, "model")], field.symbols.scope("any")).shapes[0]


def _of_black_box(model: Model) -> EquationsConfig:
    drivers, measured = [*model.layout.inputs, *model.layout.covariates], model.layout.initial
    for column in drivers:
        if fresh_name(column, ()) != column and (not NAME.fullmatch(column) or column in RESERVED):
            fix = "Give it a plain name under dataset.columns, and train again."
            raise bad_config("dataset", f"The column '{column}' cannot be a name in equations.", fix)
    states: list[str] = []
    for state in model.states:
        states.append(fresh_name(state, [*drivers, *states]))
    network, hidden = fresh_name("rate", [*drivers, *states]), states[len(measured) :]
    starts = {state: fresh_name(f"{state}_start", [*drivers, *states]) for state in hidden}
    values = model.module.get_parameter("start.hidden").tolist() if hidden else []
    return EquationsConfig(
        states={state: starts.get(state) for state in states},
        parameters={
            name: ParameterConfig(value) for name, value in zip(starts.values(), values, strict=True)
        },
        networks={network: NetworkConfig([*states, *drivers], outputs=len(states))},
        equations={state: f"{network}[{index}]" for index, state in enumerate(states)},
        observe=dict(zip(measured, states, strict=False)),
    )
