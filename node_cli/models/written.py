"""An equations config, parsed, with the shape of each array. It needs no data."""

from dataclasses import dataclass, replace
from functools import cached_property

from node_cli.data.dataset import Wanted
from node_cli.expressions.arrays import EDGES
from node_cli.expressions.parser import Node, parse
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Keyed, Scope, Signature, leaf_of_first
from node_cli.expressions.shapes import Shape, element_names
from node_cli.models.config import EquationsConfig, ParameterConfig
from node_cli.models.names import check_equations, declared, first_columns, row_names
from node_cli.models.values import Files, declared_shapes, initial_of, node_of

ORDERS = {"diff": 1, "diff2": 2}


def keyed(text: object, key: str) -> Keyed:
    return parse(text, key), key


@dataclass(frozen=True)
class Written:
    config: EquationsConfig
    root: str  # The config key under which the equations were written.
    files: Files

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return declared_shapes(self.config, self.root, self.files)

    def elements(self, name: str) -> list[str]:
        return element_names(name, self.shapes.get(name, ()))

    def value(self, value: object, key: str) -> Keyed:
        return node_of(value, key, self.files), key

    @cached_property
    def defines(self) -> dict[str, Keyed]:
        constants = {n: p for n, p in self.config.parameters.items() if not isinstance(p, ParameterConfig)}
        return {
            **{n: self.value(value, f"{self.root}.parameters.{n}") for n, value in constants.items()},
            **{n: self.formula(text, f"{self.root}.define.{n}") for n, text in self.config.define.items()},
        }

    def formula(self, text: object, key: str) -> Keyed:
        """Unquoted, a list of numbers reaches here as YAML's own list."""
        return self.value(text, key) if isinstance(text, list) else keyed(text, key)

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        return {
            name: Signature(
                [keyed(text, f"{self.root}.networks.{name}.inputs") for text in n.inputs], n.outputs
            )
            for name, n in self.config.networks.items()
        }

    @cached_property
    def observe(self) -> dict[str, Keyed]:
        return {
            name: keyed(text, f"{self.root}.observe.{name}") for name, text in self.config.observe.items()
        }

    def is_difference(self, node: Node) -> bool:
        named = node.op == "call" and node.name in ORDERS and node.name not in self.signatures
        return named and len(node.args) == 1

    @cached_property
    def column_shapes(self) -> dict[str, Shape]:
        """Of the arrays that the data may measure: the states, and what is observed."""
        observed = [(self._undifferenced(node), key) for node, key in self.observe.values()]
        inputs = [each for signature in self.signatures.values() for each in signature.inputs]
        used = {n for node, _ in (*observed, *self.defines.values(), *inputs) for n in node.names()}
        # Whether an unknown name is a column of the data is checked later. If so, it is a single number.
        leaves = {*used, *self.config.states, *self.config.parameters} - {*self.defines, *self.signatures}
        leaves -= {*EDGES, "None", "pi"} - {name for name, _ in declared(self.config)}
        leaves |= set(map(leaf_of_first, first_columns(self.config, self.root)))
        program = Program(observed, Scope(leaves, self.defines, self.signatures, shapes=self.shapes))
        shapes = {name: self.shapes.get(name, ()) for name in self.config.states}
        shapes |= dict(zip(self.observe, program.shapes, strict=True))
        return {name: shape for name, shape in shapes.items() if shape}

    def _undifferenced(self, node: Node) -> Node:
        if not any(map(self.is_difference, node.walk())):
            return node
        parts = tuple(map(self._undifferenced, node.args))
        return parts[0] if self.is_difference(node) else replace(node, args=parts)

    def columns(self, name: str) -> list[str]:
        return element_names(name, self.column_shapes.get(name, ()))


def wanted_columns(config: EquationsConfig, files: Files) -> Wanted:
    """Any element of an array may go unmeasured."""
    check_equations(config, "model")
    written = Written(config, "model", files)
    arrays = written.column_shapes
    required = {name: f"model.observe.{name}" for name in config.observe if name not in arrays}
    required |= {
        c: key for name, key in first_columns(config, "model").items() for c in written.columns(name)
    }
    required |= {
        str(e.rows): f"model.events.{name}.rows" for name, e in config.events.items() if e.rows is not None
    }
    states = [
        name for name, state in config.states.items() if initial_of(state) is None or not config.observe
    ]
    measurable = [*states, *(name for name in config.observe if name in arrays)]
    optional = (
        *(column for name in measurable for column in written.columns(name)),
        *row_names(config, "model"),
    )
    named = {*measurable, *first_columns(config, "model")}
    return Wanted(required, optional, arrays={name: shape for name, shape in arrays.items() if name in named})
