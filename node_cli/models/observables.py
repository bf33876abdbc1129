"""The `observe` section of an equations model."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from node_cli.data.dataset import Dataset
from node_cli.expressions.algebra import Graph
from node_cli.expressions.evaluate import evaluate
from node_cli.expressions.parser import Node, parse
from node_cli.expressions.program import Keyed, Program, Scope
from node_cli.models.config import EquationsConfig
from node_cli.models.formulas import SymbolTable
from node_cli.models.observation import Observation

_ORDERS = {"diff": 1, "diff2": 2}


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


def observed_expressions(config: EquationsConfig, dataset: Dataset, root: str) -> dict[str, Keyed]:
    texts = config.observe or {name: name for name in config.states if name in dataset.measured}
    return {
        name: (parse(text, f"{root}.observe.{name}"), f"{root}.observe.{name}")
        for name, text in texts.items()
    }


def state_columns(observed: dict[str, Keyed], states: list[str]) -> dict[int, str]:
    plain = [(column, node.name) for column, (node, _) in observed.items() if node.op == "name"]
    return {states.index(name): column for column, name in reversed(plain) if name in states}


def build_observation(observed: dict[str, Keyed], symbols: SymbolTable) -> Observation:
    names, states = list(observed), state_columns(observed, symbols.states)
    if not any(_has_difference(node, symbols) for node, _ in observed.values()):
        return Observation(names, symbols.function(observed.values()), states)
    channels: list[tuple[Keyed, int]] = []
    outer = [(_split(node, key, symbols, channels), key) for node, key in observed.values()]
    scope = Scope([str(position) for position in range(len(channels))])
    combine = Combination(Program(outer, scope), outer, scope)
    inner = symbols.function(keyed for keyed, _ in channels)
    return Observation(names, inner, states, [order for _, order in channels], combine)


def _is_difference(node: Node, symbols: SymbolTable) -> bool:
    return (
        node.op == "call"
        and node.name in _ORDERS
        and node.name not in symbols.networks
        and len(node.args) == 1
    )


def _has_difference(node: Node, symbols: SymbolTable) -> bool:
    return any(_is_difference(part, symbols) for part in node.walk())


def _split(node: Node, key: str, symbols: SymbolTable, channels: list[tuple[Keyed, int]]) -> Node:
    """Replace each finite difference, and each part that has none, by a numbered channel."""
    if node.op == "number":
        return node
    if _is_difference(node, symbols):
        channels.append(((node.args[0], key), _ORDERS[node.name]))
    elif node.op == "index" or node.name in symbols.networks or not _has_difference(node, symbols):
        channels.append(((node, key), 0))
    else:
        return replace(node, args=tuple(_split(argument, key, symbols, channels) for argument in node.args))
    return Node("name", name=str(len(channels) - 1))
