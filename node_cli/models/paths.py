"""Expressions of whole trajectories: `final(EXPR)` and `integral(EXPR)`.

Each integral is one more state, which starts at zero. So it has the solver's accuracy, and the derivative
of any other state, through events and switches too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from node_cli.diagnostic import bad_config
from node_cli.expressions.arrays import EDGES
from node_cli.expressions.parser import Node, parse
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Keyed
from node_cli.expressions.switches import JUMPS
from node_cli.models.formulas import Formulas
from node_cli.models.model import Model
from node_cli.models.naming import formulas_in, named_function
from node_cli.models.switches import Field
from node_cli.ode.system import Point, System

_ALONG = ("final", "integral")
_CONSTANT_KINDS = ("scalar", "args", "eps", "tiny")


def _is_along(node: Node, model: Model) -> bool:
    return node.op == "call" and node.name in _ALONG and node.name not in model.networks


def reads_path(text: object, key: str, model: Model) -> bool:
    return any(_is_along(node, model) for node in parse(text, key).walk())


def function_with(
    model: Model, like: Tensor, written: Sequence[Keyed], more: Sequence[str] = (), numbers: bool = True
) -> nn.Module:
    """Of a Point that has `more` states after the model's. Unless `numbers`, a result may be an array."""
    shapes = [()] * (len(written) * numbers)
    if not isinstance(field := model.system.field, Field):
        return named_function(model, like, written, shapes, more)
    symbols = replace(field.symbols, states=[*field.symbols.states, *more])
    return symbols.function(written, "flow", shapes)


def check_constant_outside(text: object, key: str, model: Model, like: Tensor) -> None:
    """Outside `final` and `integral`, a term may read nothing that changes along a trajectory."""
    for node in _outer_names(parse(text, key), model):
        function = formulas_in(function_with(model, like, [(node, key)], numbers=False))
        if changing := [name for name, kind, _ in function.leaves if kind not in _CONSTANT_KINDS]:
            name = next(each.name for each in node.walk() if each.op == "name")
            why = "it" if name in changing else f"it reads '{changing[0]}', which"
            message = f"'{name}' is not a parameter: {why} changes along a trajectory."
            raise bad_config(key, message, "Put it inside final(...) or integral(...).")


def _outer_names(node: Node, model: Model) -> Iterator[Node]:
    is_output = node.op == "index" and node.args[0].op == "name" and node.args[0].name in model.networks
    if is_output or (node.op == "name" and node.name not in (*EDGES, "None")):
        yield node
    elif not _is_along(node, model):
        for argument in node.args:
            yield from _outer_names(argument, model)


class PathExpressions:
    """Texts with their config keys, as expressions of the final state and of the integrals."""

    def __init__(self, model: Model, like: Tensor, texts: Sequence[tuple[object, str]]) -> None:
        self.model, self.like = model, like
        self.integrands: dict[Node, str] = {}  # With the key that first has each.
        self.at_end = [(self.lifted(parse(text, key), key), key) for text, key in texts]

    def lifted(self, node: Node, key: str, inside: str = "") -> Node:
        if not _is_along(node, self.model):
            return replace(node, args=tuple(self.lifted(each, key, inside) for each in node.args))
        if len(node.args) != 1:
            fix = "It runs over the whole trajectory. For a part, write integral(where(t > 2, x, 0))."
            message = f"{node.name}() takes 1 argument, not {len(node.args)}."
            raise bad_config(key, message, fix if node.name == "integral" else "Correct the call.")
        if inside == "integral":
            fix = "Make the inner one a state of the model." if node.name == inside else "Move it outside."
            raise bad_config(key, f"{node.name}() cannot be used inside integral().", fix)
        argument = self.lifted(node.args[0], key, node.name)
        if node.name == "final":
            return argument
        self.integrands.setdefault(argument, key)
        return Node("name", name=self.names[list(self.integrands).index(argument)])

    @property
    def names(self) -> list[str]:
        return [f"integral({index})" for index in range(len(self.integrands))]

    def rates(self) -> nn.Module:
        """The integrands, at a point of the model itself."""
        return function_with(self.model, self.like, list(self.integrands.items()))

    def readout(self) -> nn.Module:
        """A column for each expression, at a point whose state ends with the integrals."""
        return function_with(self.model, self.like, self.at_end, self.names)

    def build(self) -> tuple[System, nn.Module]:
        return self.system() if self.integrands else self.model.system, self.readout()

    def system(self) -> System:
        system, count = self.model.system, len(self.integrands)
        events = (replace(e, action=e.action and _Action(e.action, system.states)) for e in system.events)
        return replace(
            system,
            states=system.states + count,
            field=self.field(),
            start=_Start(system.start, system.states, count),
            events=tuple(events),
            conditions=system.conditions and _OfOwnStates(system.conditions, system.states),
        )

    def field(self) -> nn.Module:
        """Equations get further equations, so that the solver lands on an integrand's switches."""
        field, rates = self.model.system.field, self.rates()
        if isinstance(field, Field):
            symbols, more = field.symbols, dict(zip(self.names, self.integrands.items(), strict=True))
            return Field(
                replace(symbols, states=[*symbols.states, *more], equations={**symbols.equations, **more})
            )
        _refuse_jumps(formulas_in(rates), len(self.model.trajectory_parameters))
        return _Field(field, len(self.model.states), rates)


def _refuse_jumps(rates: Formulas, own: int) -> None:
    """The gradient would miss a jump that moves. The first `own` args are trained."""
    program = Program(rates.written, rates.symbols.scope("flow"))  # Without the guards of its roots.
    sources = rates.symbols.sources("flow").items()
    moving = {
        name for name, (kind, i) in sources if kind in ("state", "scalar") or (kind == "args" and i < own)
    }
    for slot, step in program.live:
        if step.op in JUMPS:
            leaves = (program.instructions[each] for each in program.needed([slot]))
            if any(each.op == "leaf" and each.detail in moving for each in leaves):
                message = f"With this kind of model, the solver cannot follow `{step.op}` in an integral."
                raise bad_config(
                    step.key, message, "Use max(x, 0), or a smooth step such as sigmoid(x/0.01)."
                )


class _OfOwnStates(nn.Module):
    def __init__(self, inner: nn.Module, states: int) -> None:
        super().__init__()
        self.inner, self.states = inner, states

    def forward(self, point: Point) -> Tensor:
        return self.inner(point._replace(y=point.y[:, : self.states]))  # type: ignore[no-any-return]


class _Action(_OfOwnStates):
    def forward(self, point: Point) -> Tensor:
        return torch.cat([super().forward(point), point.y[:, self.states :]], 1)


class _Start(_OfOwnStates):
    def __init__(self, inner: nn.Module, states: int, count: int) -> None:
        super().__init__(inner, states)
        self.count = count

    def forward(self, point: Point) -> Tensor:
        y, times = super().forward(point).tensor_split([self.states], 1)
        return torch.cat([y, y.new_zeros((len(y), self.count)), times], 1)


class _Field(_OfOwnStates):
    def __init__(self, inner: nn.Module, states: int, rates: nn.Module) -> None:
        super().__init__(inner, states)
        self.rates = _OfOwnStates(rates, states)

    def forward(self, point: Point) -> Tensor:
        return torch.cat([super().forward(point), self.rates(point)], 1)
