"""A trained model's config as equations, with each parameter's `init` at its fitted value."""

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import count

from node_cli.diagnostic import bad_config
from node_cli.expressions.parser import NAME
from node_cli.models.config import EquationsConfig, MlpConfig, ModelConfig, NetworkConfig, ParameterConfig
from node_cli.models.model import Model
from node_cli.models.names import RESERVED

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
    values = {s.name: model.module.get_parameter(s.tensor).tolist()[s.element] for s in model.scalars}
    values |= {
        scalar.name: model.mean_of(column) for column, scalar in enumerate(model.trajectory_parameters)
    }
    return replace(
        spec, parameters={name: _with_init(p, values.get(name)) for name, p in spec.parameters.items()}
    )


def _with_init(parameter: float | ParameterConfig, value: float | None) -> float | ParameterConfig:
    if value is None or not isinstance(parameter, ParameterConfig):
        return parameter
    # Rounding may have carried it just past a bound.
    value = value if parameter.min is None else max(value, parameter.min)
    return replace(parameter, init=value if parameter.max is None else min(value, parameter.max))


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
