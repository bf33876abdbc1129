"""The `observe` section of an equations model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.data.dataset import Dataset
from node_cli.diagnostic import bad_config
from node_cli.expressions.algebra import Graph
from node_cli.expressions.evaluate import evaluate
from node_cli.expressions.parser import Node
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Keyed, Scope
from node_cli.expressions.shapes import Shape, Table
from node_cli.models.formulas import SymbolTable
from node_cli.models.observation import Observation
from node_cli.models.written import ORDERS, Written


@dataclass(frozen=True)
class Combination:
    """The observables as a function of the differenced channels, which are named "0", "1", ..."""

    program: Program
    written: list[Keyed]
    scope: Scope

    def masked(self) -> "Combination":
        """It takes one more column for each observable, and computes that one only where it is not zero."""
        graph, count = Graph(self.scope), len(self.scope.leaves)
        masks = [str(count + i) for i in range(len(self.written))]
        return replace(self, program=graph.masked(graph.written(self.written), masks))

    def uses(self) -> NDArray[np.bool_]:
        """(observables, channels)"""
        used = (self.program.uses("leaf", i) for i in range(len(self.written)))
        return np.array([[leaf in leaves for leaf in self.scope.leaves] for leaves in used])

    def __call__(self, values: Tensor) -> Tensor:
        return evaluate(
            self.program, {str(i): column for i, column in enumerate(values.unbind(1))}, values, {}
        )


@dataclass(frozen=True)
class Output:
    """An entry of `observe`, or a state that has columns of its own name."""

    name: str
    written: Keyed
    shape: Shape
    columns: list[str]
    kept: NDArray[np.int64]  # Which of its elements those columns are.

    @property
    def expression(self) -> Keyed:
        """For the elements that have a column."""
        node, key = self.written
        if len(self.kept) == math.prod(self.shape):
            return node, key
        index = (Node("table", table=Table.of(along)) for along in np.unravel_index(self.kept, self.shape))
        return Node("subscript", (node, *index)), key


def find_outputs(written: Written, dataset: Dataset) -> list[Output]:
    measured, outputs = set(dataset.measured), []
    states = {
        name: (Node("name", name=name), f"{written.root}.observe.{name}") for name in written.config.states
    }
    for name, expression in (written.observe or states).items():
        columns, shape = written.columns(name), written.column_shapes.get(name, ())
        kept = [i for i, column in enumerate(columns) if column in measured]
        if written.observe and not kept:  # Whoever fits it reports the missing column.
            kept = list(range(len(columns)))
        if kept:
            outputs.append(
                Output(name, expression, shape, [columns[i] for i in kept], np.array(kept, np.int64))
            )
    return outputs


def state_columns(outputs: list[Output], written: Written, positions: Mapping[str, int]) -> dict[int, str]:
    """The column of each state that is measured directly. `positions` has the first element of each."""
    found: dict[int, str] = {}
    for output in reversed(outputs):
        (node, key), state = output.expression, output.expression[0]
        while state.op in ("index", "subscript"):
            state = state.args[0]
        if state.op == "name" and state.name in positions:
            shape = written.shapes.get(state.name, ())
            numbers: NDArray[Any] = positions[state.name] + np.arange(math.prod(shape)).reshape(shape)
            if node is not state:  # Index the elements' numbers as the user indexes the state.
                defines = written.defines | {
                    state.name: (Node("table", table=Table.of(numbers)), f"{key}.state")
                }
                numbers = _constant(Program([(node, key)], Scope((), defines)))
            found |= zip(map(int, np.ravel(numbers)), output.columns, strict=True)
    return found


def _constant(program: Program) -> NDArray[np.float64]:
    return evaluate(program, {}, torch.from_numpy(np.zeros(1)), {}).numpy()


def build_observation(outputs: list[Output], written: Written, symbols: SymbolTable) -> Observation:
    names, expressions = [name for each in outputs for name in each.columns], [o.expression for o in outputs]
    if not any(_has_difference(node, written) for node, _ in expressions):
        pointwise = symbols.function(expressions)
        return Observation(
            names, pointwise, state_columns(outputs, written, symbols.positions(symbols.states))
        )
    channels: list[tuple[Keyed, int]] = []
    outer = [(_split(node, key, written, channels), key) for node, key in expressions]
    inner = symbols.function(keyed for keyed, _ in channels)
    for ((_, key), _), shape in zip(channels, inner.program.shapes, strict=True):
        if shape:
            message = "With diff() or diff2() in `observe`, all that is observed must be single numbers."
            raise bad_config(key, message, "Observe the rate's own expression, or one element: diff(u[3]).")
    scope = Scope([str(position) for position in range(len(channels))])
    combine = Combination(Program(outer, scope, [()] * len(outer)), outer, scope)
    states = state_columns(outputs, written, symbols.positions(symbols.states))
    return Observation(names, inner, states, [order for _, order in channels], combine)


def _has_difference(node: Node, written: Written) -> bool:
    return any(map(written.is_difference, node.walk()))


def _split(node: Node, key: str, written: Written, channels: list[tuple[Keyed, int]]) -> Node:
    """Replace each finite difference, and each part that has none, by a numbered channel."""
    if node.op == "number":
        return node
    whole = node.op in ("index", "subscript") or node.name in written.signatures
    if written.is_difference(node):
        channels.append(((node.args[0], key), ORDERS[node.name]))
    elif whole or not _has_difference(node, written):
        channels.append(((node, key), 0))
    else:
        return replace(node, args=tuple(_split(argument, key, written, channels) for argument in node.args))
    return Node("name", name=str(len(channels) - 1))
