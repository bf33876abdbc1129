"""`model.steady_state`: the equations with other values in force, and a start from their rest."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.parser import Node
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Keyed, Signature
from node_cli.models.config import EquationsConfig
from node_cli.models.formulas import Formulas, SymbolTable
from node_cli.models.model import Dynamics
from node_cli.models.switches import Field
from node_cli.models.written import Written
from node_cli.ode.system import Point, SteadyStart, System, Trigger, Weights

_ZERO = Node("number")


def starts_at_rest(config: EquationsConfig, state: str) -> bool:
    """One that is given a value is held at it, and then starts from its own."""
    return config.steady_state is not None and state not in config.steady_state


class RestStart(nn.Module):
    """Point.y is the rest. Each part is a state's columns, and whether they start from it."""

    def __init__(self, start: nn.Module, parts: list[tuple[slice, bool]], where: Formulas | None) -> None:
        super().__init__()
        self.start, self.parts, self.where = start, parts, where

    def forward(self, point: Point) -> Tensor:
        usual: Tensor = self.start(point)
        states = [(point.y if rests else usual)[:, columns] for columns, rests in self.parts]
        values = torch.cat([*states, usual[:, self.parts[-1][0].stop :]], 1)
        return values if self.where is None else torch.where(self.where(point) != 0, values, usual)


def with_steady_start(
    dynamics: Dynamics, written: Written, symbols: SymbolTable, initial: Sequence[Keyed]
) -> Dynamics:
    config, key = written.config, f"{written.root}.steady_state"
    if config.steady_state is None:
        if config.steady_state_where is not None:
            fix = "Add `steady_state: {}`, with any values that are in force until then."
            raise bad_config(
                f"{key}_where", "It chooses the trajectories that start at rest, but none does.", fix
            )
        return dynamics
    values = {name: _value(name, text, written, symbols) for name, text in config.steady_state.items()}
    where = None if config.steady_state_where is None else _where(written, symbols)
    parts = [
        (slice(first, first + math.prod(symbols.shapes.get(name, ()))), starts_at_rest(config, name))
        for name, first in symbols.positions(symbols.states).items()
    ]
    relaxing = _InForce(symbols, values).dynamics(dynamics, initial)
    steady_start = partial(_steady_start, relaxing, where, parts[-1][0].stop)
    return replace(dynamics, start=RestStart(dynamics.start, parts, where), steady_start=steady_start)


def _value(name: str, text: object, written: Written, symbols: SymbolTable) -> Keyed:
    key, layout = f"{written.root}.steady_state.{name}", symbols.layout
    known = [
        *written.config.parameters,
        *symbols.defines,
        *symbols.states,
        *layout.covariates,
        *layout.inputs,
    ]
    if name not in known:
        message = f"'{name}' is not a parameter, a definition, a state, a covariate or an input."
        raise bad_config(key, message, suggest(name, known))
    node, _ = value = written.formula(text, key)
    (shape,) = Program([(Node("name", name=name), key)], symbols.scope("any")).shapes
    symbols.function([value], "start", [shape])  # It checks the names and the shape.
    zeros = Node("call", (Node("number", value=1), _ZERO, Node("name", name=name)), "where")
    return (Node("+", (node, zeros)), key) if shape and name not in symbols.states else value


def _where(written: Written, symbols: SymbolTable) -> Formulas:
    key = f"{written.root}.steady_state_where"
    where = symbols.numbers([written.formula(written.config.steady_state_where, key)], "start")
    for name in (*where.program.uses("network"), *(name for name, _, _ in where.leaves)):
        if name not in symbols.layout.covariates:
            fix = "Use constants, and columns that are listed under dataset.covariates."
            raise bad_config(key, f"Which trajectories start at rest cannot depend on '{name}'.", fix)
    return where


class _InForce:
    """Each definition gets a twin that sees the new values. The values themselves see the usual ones."""

    def __init__(self, symbols: SymbolTable, values: Mapping[str, Keyed]) -> None:
        self.values = values
        self.twins = {
            name: f"at_rest({name})" for name in (*symbols.defines, *values) if name not in symbols.states
        }
        defines = {
            twin: values[name] if name in values else self.keyed(symbols.defines[name])
            for name, twin in self.twins.items()
        }
        self.symbols = replace(
            symbols,
            defines={**symbols.defines, **defines},
            networks={
                name: Signature(list(map(self.keyed, each.inputs)), each.outputs)
                for name, each in symbols.networks.items()
            },
            equations={
                name: (_ZERO, each[1]) if name in values else self.keyed(each)
                for name, each in symbols.equations.items()
            },
        )

    def keyed(self, expression: Keyed) -> Keyed:
        return self.node(expression[0]), f"{expression[1]} (under steady_state)"

    def node(self, node: Node) -> Node:
        if node.op == "name":
            return replace(node, name=self.twins.get(node.name, node.name))
        if not node.args or (node.op == "call" and node.name == "first"):
            return node
        return replace(node, args=tuple(map(self.node, node.args)))

    def module(self, formulas: nn.Module | None) -> Formulas | None:
        if formulas is None:
            return None
        assert isinstance(formulas, Formulas)
        return self.symbols.function(
            map(self.keyed, formulas.written), formulas.role, formulas.program.shapes
        )

    def dynamics(self, usual: Dynamics, initial: Sequence[Keyed]) -> Dynamics:
        """With the clock stopped, only the events on a condition can fire."""
        symbols = self.symbols
        start = [
            self.values.get(n) or self.keyed(each) for n, each in zip(symbols.states, initial, strict=True)
        ]
        events = [replace(e, action=self.module(e.action)) for e in usual.events if e.trigger == Trigger.WHEN]
        return Dynamics(
            Field(symbols),
            symbols.function(start, "start", symbols.state_shapes),
            tuple(events),
            self.module(usual.conditions),
        )


def _steady_start(dynamics: Dynamics, where: Formulas | None, states: int, weights: Weights) -> SteadyStart:
    modules = (
        dynamics.field,
        dynamics.start,
        dynamics.conditions,
        *(each.action for each in dynamics.events),
    )
    formulas = [each for each in modules if isinstance(each, Formulas)]
    layout, kinds = formulas[0].layout, {kind for each in formulas for kind in each.kinds}

    def columns(kind: str, width: int) -> frozenset[int]:
        return frozenset(
            first * width + i
            for each in formulas
            for name, its_kind, first in each.leaves
            if its_kind == kind
            for i in range(math.prod(each.shapes.get(name, ())) * width)
        )

    system = System(
        states,
        weights,
        dynamics.field,
        dynamics.start,
        dynamics.events,
        dynamics.conditions,
        bool(layout.inputs),
    )
    return SteadyStart(system, where, columns("args", 1), columns("input", layout.terms), "t" in kinds)
