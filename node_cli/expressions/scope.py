"""What the names in an expression may stand for."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from node_cli.expressions.parser import Node
from node_cli.expressions.shapes import Shape

Keyed = tuple[Node, str]  # An expression and the config key that it was written under.


@dataclass(frozen=True)
class Signature:
    inputs: list[Keyed]
    outputs: int


@dataclass(frozen=True)
class Scope:
    """The names that an expression may use."""

    leaves: Collection[str]
    defines: Mapping[str, Keyed] = field(default_factory=dict)
    networks: Mapping[str, Signature] = field(default_factory=dict)
    # Name that is declared but not usable here -> the fix to suggest.
    out_of_scope: Mapping[str, str] = field(default_factory=dict)
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # Of the leaves that are arrays.
    constants: Collection[str] = ()  # The leaves that do not change with time.

    def declares(self, name: str) -> bool:
        return name in self.leaves or name in self.defines or name in self.networks


def leaf_of_first(column: str) -> str:
    return f"first({column})"
