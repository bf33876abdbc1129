"""Each kind of model as the methods of the exported class `Model`, and the tensors that they read."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from node_cli.data.elements import abridged
from node_cli.export.python_text import Body, has_arrays, literal
from node_cli.export.subject import Subject
from node_cli.expressions.shapes import Shape, Table
from node_cli.models.config import CustomConfig, EquationsConfig, HamiltonianConfig, MlpConfig
from node_cli.models.coordinates import CoordinateNetwork
from node_cli.models.custom_states import Initial, UserStart
from node_cli.models.formulas import Formulas
from node_cli.models.layout import Layout
from node_cli.models.observables import Combination
from node_cli.models.user_function import UserColumns, UserFunction
from node_cli.ode.locking import locking_of
from node_cli.training.simulation import row_points

_OF_A_POINT = "self, t, state, inputs, constants"
_SIGNATURES = {"__init__": "self", "combine": "self, values"}
# Where each kind of leaf is. An array's elements lie end to end.
_LEAVES = {
    "state": "state[..., {}]",
    "scalar": "self.scalars[{}]",
    "args": "constants[..., {}]",
    "t": "t",
    "input": "inputs[..., {}]",
    "cell": "inputs[..., {}]",
    "slope": "inputs[..., len(INPUTS) + {}]",
    "coefficient": "inputs[..., 2 * len(INPUTS) + {}]",
    **{name: f"like(state, torch.finfo(state.dtype).{name})" for name in ("eps", "tiny")},
}


@dataclass
class ModelClass:
    methods: dict[str, list[str]] = field(default_factory=lambda: {"__init__": ["super().__init__()"]})
    tensors: dict[str, Any] = field(default_factory=dict)
    tables: dict[Table, str] = field(default_factory=dict)
    on_arrays: set[str] = field(default_factory=set)  # The methods that compute with arrays.

    def hold(self, name: str, tensor: Tensor, remark: str = "") -> None:
        self.methods["__init__"].append(
            f"self.{name} = nn.Parameter(torch.zeros({list(tensor.shape)})){remark}"
        )
        self.tensors[name] = tensor.detach().clone()

    def contain(self, name: str, module: nn.Module, source: str) -> None:
        self.methods["__init__"].append(f"self.{name} = {source}")
        self.tensors |= module.state_dict(prefix=f"{name}.")

    def table(self, table: Table) -> str:
        if table not in self.tables:
            name = self.tables[table] = f"table_{len(self.tables)}"
            values = self.tensors[name] = torch.tensor(table.values)
            kind = "" if values.is_floating_point() else ", dtype=torch.int64"
            zeros = f"torch.zeros({list(values.shape)}{kind})"
            self.methods["__init__"].append(f"self.register_buffer({name!r}, {zeros})")
        return f"self.{self.tables[table]}"

    def formulas(self, name: str, function: nn.Module, outputs: int, subject: Subject) -> None:
        assert isinstance(function, Formulas)
        leaves = {n: _leaf(kind, first, function.shapes.get(n, ())) for n, kind, first in function.leaves}
        networks = {n: f"self.network_{index}" for index, n in enumerate(subject.model.networks)}
        shared = {n for n, kind, _ in function.leaves if kind in ("scalar", "t", "eps", "tiny")}
        body = Body(function.program, leaves, networks, self.table, shared)
        self.methods[name] = body.returning(outputs, "state")
        self.on_arrays |= {name} if has_arrays(function.program) else set()

    def source(self) -> str:
        methods = [
            "    @by_rows\n" * (name in self.on_arrays)
            + f"    def {name}({_SIGNATURES.get(name, _OF_A_POINT)}):\n"
            + "".join(f"        {s}\n" for s in lines)
            for name, lines in self.methods.items()
        ]
        return "\n".join(methods).rstrip()


def model_class(subject: Subject) -> ModelClass:
    result, spec = ModelClass(), subject.config.model
    for index, network in enumerate(subject.model.networks.values()):
        sizes = [network.linear[0].in_features, *(layer.out_features for layer in network.linear)]
        result.contain(f"network_{index}", network, f"Network({sizes}, {network.activation!r})")
    if isinstance(spec, EquationsConfig):
        _equations(result, subject)
    elif isinstance(spec, CustomConfig):
        _custom(result, subject, spec)
    elif isinstance(spec, MlpConfig | HamiltonianConfig):
        _from_data(result, subject)
    else:
        _coordinates(result, subject)
    return result


def _leaf(kind: str, first: int, shape: Shape) -> str:
    text = _LEAVES[kind].format(f"{first}:{first + math.prod(shape)}" if shape else first)
    return f"{text}.unflatten(-1, {list(shape)})" if len(shape) > 1 else text


def _equations(result: ModelClass, subject: Subject) -> None:
    model, observation, count = subject.model, subject.model.observation, len(subject.model.states)
    if names := abridged(scalar.name for scalar in model.scalars if not scalar.of_noise):
        result.hold("scalars", model.module.get_parameter("scalars"), f"  # {names!r}")
    result.formulas("initial", model.system.start, count, subject)
    result.formulas("derivative", model.system.field, count, subject)
    if locking := locking_of(model.system):
        result.formulas("locked_derivative", locking.field, count, subject)
        result.formulas("guards", locking.guards, len(locking.actions), subject)
        result.formulas("initial_modes", locking.initial, locking.hidden, subject)
        result.formulas("next_modes", locking.after_any, locking.hidden, subject)
    result.formulas("channels", observation.channels, observation.width, subject)
    if isinstance(observation.combine, Combination):
        leaves = {str(i): f"values[..., {i}]" for i in range(observation.width)}
        body = Body(observation.combine.program, leaves, {}, result.table)
        result.methods["combine"] = body.returning(len(observation.names), "values")


def _from_data(result: ModelClass, subject: Subject) -> None:
    """The states are the measured columns, and then any hidden ones."""
    model, spec, layout = subject.model, subject.config.model, subject.model.layout
    first, count = layout.first_initial, len(layout.initial)
    observed = [f"*constants[..., {first}:{first + count}].unbind(-1)"]
    if len(model.states) > count:
        result.hold("hidden", model.module.get_parameter("start.hidden"))
        observed.append("*self.hidden")
    drivers = _drivers(layout)
    features = f"columns(state, {', '.join(['*state.unbind(-1)', *drivers])})" if drivers else "state"
    result.methods["initial"] = [f"return columns(state, {', '.join(observed)})"]
    if isinstance(spec, HamiltonianConfig):
        result.methods["derivative"] = [
            f"slope = torch.func.grad(lambda state: self.network_0({features}).sum())(state)",
            "by_position, by_momentum = slope.chunk(2, -1)",
            "return torch.cat([by_momentum, -by_position], -1)",
        ]
    else:
        result.methods["derivative"] = [f"return self.network_0({features})"]
    result.methods["channels"] = [f"return state[..., :{len(layout.initial)}]"]


def _drivers(layout: Layout) -> list[str]:
    own = len(layout.trajectory_parameters)
    covariates = (f"constants[..., {own + i}]" for i in range(len(layout.covariates)))
    return [*(f"inputs[..., {i}]" for i in range(len(layout.inputs))), *covariates]


def _custom(result: ModelClass, subject: Subject, spec: CustomConfig) -> None:
    """The user's functions get rows, as in training."""
    model, layout = subject.model, subject.model.layout
    field, channels, (start, *_) = (
        model.system.field,
        model.observation.channels,
        model.system.start.children(),
    )
    assert isinstance(field, UserFunction)
    assert isinstance(start, UserStart)
    result.contain(
        "user", model.module, f"import_and_build({literal(spec.call)}, seed={subject.config.seed})"
    )
    u, point = (
        f"columns(state, {', '.join(_drivers(layout))})",
        row_points(subject.timeline, subject.placement),
    )

    def called(function: str, like: UserFunction, shapes: object = None) -> str:
        extra = f", {u}" * len(like.extra(point))
        return f"call_user({function}, t, state{extra}{f', shapes={shapes!r}' * bool(shapes)})"

    result.methods["derivative"] = [f"return {called('self.user', field)}"]
    result.methods["initial"] = ["values = constants.expand(*state.shape[:-1], -1)"]
    if start.given is not None:
        initial = start.given.user_function
        assert isinstance(initial, Initial)
        firsts = f"values[..., {layout.args_width - len(layout.firsts)}:]"
        named = "".join(
            f", {name}={u if name == 'u' else firsts}" for name in initial.arguments if name != "t"
        )
        shapes = f", shapes={start.given.shapes!r}"
        result.methods["initial"] += [
            f"function = start_of(self.user, {initial.arguments!r})",
            f"values = torch.cat([values, call_user(function, t, state{shapes}{named})], -1)",
        ]
    result.methods["initial"].append(f"return chosen(values, {start.runs})")
    if isinstance(channels, UserColumns):
        result.methods["channels"] = [f"return {called('self.user.observe', channels, channels.shapes)}"]
    else:
        result.methods["channels"] = [f"return chosen(state, {channels.runs})"]


def _coordinates(result: ModelClass, subject: Subject) -> None:
    module = subject.model.module
    assert isinstance(module, CoordinateNetwork)
    result.formulas("features", module.inputs, len(module.inputs.program.results), subject)
    lines = ["x = self.features(t, state, inputs, constants)"]
    if module.frequencies.numel():
        result.hold("frequencies", module.frequencies)
        lines.append("x = torch.cat([(x @ self.frequencies).sin(), (x @ self.frequencies).cos()], -1)")
    if not module.squashed:
        result.hold("offset", module.offset)
    lines.append(f"return self.network_0(x){'.sigmoid()' if module.squashed else ' + self.offset'}")
    result.methods["initial"], result.methods["channels"] = ["return state"], lines
