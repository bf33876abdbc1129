"""The experiment that an import fills in, with expressions as trees."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from node_cli.diagnostic import DiagnosticError
from node_cli.expressions.parser import RESERVED, Node
from node_cli.expressions.trees import name
from node_cli.importer.source import Source

Cell = float | str | None


class Names:
    """An id keeps its spelling unless the language reserves it. Names made up here yield to all ids."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.taken = {*ids, *RESERVED}
        self.renamed: dict[str, str] = {}

    def of(self, identifier: str) -> str:
        if identifier in RESERVED and identifier not in self.renamed:
            self.renamed[identifier] = self.fresh(identifier)
        return self.renamed.get(identifier, identifier)

    def fresh(self, stem: str) -> str:
        chosen, count = stem, 1
        while chosen in self.taken:
            chosen, count = f"{stem}_{count if count > 1 else ''}", count + 1
        self.taken.add(chosen)
        return chosen


@dataclass
class Table:
    """The columns of the data file, and the part that each plays."""

    time: str = "t"
    trajectory: str = "condition"
    columns: dict[str, list[Cell]] = field(default_factory=dict)
    covariates: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    levels: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class Experiment:
    source: Source
    names: Names
    states: dict[str, Node] = field(default_factory=dict)
    parameters: dict[str, float | dict[str, Any]] = field(default_factory=dict)
    define: dict[str, Node] = field(default_factory=dict)
    equations: dict[str, Node] = field(default_factory=dict)
    events: dict[str, dict[str, Any]] = field(default_factory=dict)
    steady_state: dict[str, Node] | None = None
    steady_state_where: Node | None = None
    observe: dict[str, Node] = field(default_factory=dict)
    noise: dict[str, dict[str, Any]] = field(default_factory=dict)
    table: Table | None = None
    comments: dict[str, str] = field(default_factory=dict)  # By name, for the line that declares it.
    notes: list[str] = field(default_factory=list)  # What the user should know of the translation.
    # Names that have no usable value. That is an error only if something reads them.
    undefined: dict[str, DiagnosticError] = field(default_factory=dict)

    def declare(self, new: str, value: Node) -> Node:
        if value.op == "number":
            self.parameters[new] = value.value
        elif value != name(new):  # A parameter or a covariate may already have that name.
            self.define[new] = value
        return name(new)

    def hoist(self, value: Node) -> Node:
        return self.declare(self.names.fresh("part"), value)

    def reads(self, value: Node) -> frozenset[str]:
        """The names in it, and in the definitions that it uses."""
        found: dict[str, None] = {}
        pending = value.names()
        while pending:
            if (each := pending.pop()) not in found:
                found[each] = None
                pending += self.define[each].names() if each in self.define else []
        return frozenset(found)

    def varies(self, value: Node) -> bool:
        return any(each == "t" or each in self.states for each in self.reads(value))

    def expressions(self) -> Iterator[Node]:
        pending: list[Any] = [self.states, self.define, self.equations, self.events, self.observe, self.noise]
        pending += [self.steady_state, self.steady_state_where]
        while pending:
            each = pending.pop()
            if isinstance(each, Node):
                yield each
            elif isinstance(each, dict | list):
                pending += each.values() if isinstance(each, dict) else each

    def used(self) -> set[str]:
        return {each for value in self.expressions() for each in value.names()}
