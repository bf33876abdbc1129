"""Expressions of a model's names, as modules."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from node_cli.expressions.algebra import Graph, Term
from node_cli.expressions.evaluate import evaluate
from node_cli.expressions.identities import standard_form
from node_cli.expressions.program import Keyed, Program, Scope, Signature, leaf_of_first
from node_cli.expressions.roots import Flow, with_roots_at_zero
from node_cli.models.layout import Layout
from node_cli.models.network import Network
from node_cli.ode.system import Point

# Where a name's value is: its kind, as `Formulas` reads it, and its position.
Source = tuple[str, int]


class Learned(nn.Module):
    """The tensors of an equations model, by position: a user's name could clash with nn.Module's own."""

    def __init__(self, scalars: list[float], networks: Iterable[Network]) -> None:
        super().__init__()
        self.scalars = nn.Parameter(torch.tensor(scalars)) if scalars else None
        self.networks = nn.ModuleList(networks)


def initial_leaf(column: str) -> str:
    return f"initial({column})"


@dataclass(frozen=True)
class SymbolTable:
    """Resolves a model's names to the parts of a `Point` and to its trained tensors."""

    learned: Learned
    layout: Layout
    states: list[str]
    scalars: list[str]
    defines: Mapping[str, Keyed]
    networks: Mapping[str, Signature]
    equations: Mapping[str, Keyed] = field(default_factory=dict)

    def sources(self, role: str) -> dict[str, Source]:
        """`role` is start, flow, rows, every_step, or any for checking names alone."""
        layout = self.layout
        args = [*layout.trajectory_parameters, *layout.covariates]
        if role in ("start", "any"):
            args += [*map(initial_leaf, layout.initial), *map(leaf_of_first, layout.firsts)]
        groups = {
            "cell": layout.cells if role in ("rows", "any") else (),
            "dt": ["dt"] if role in ("every_step", "any") and "dt" not in self.defines else [],
            "t": ["t"],
            "state": self.states if role != "start" else [],
            "scalar": self.scalars,
            "args": args,
            "input": layout.inputs,
        }
        return {name: (kind, i) for kind, names in groups.items() for i, name in enumerate(names)}

    def scope(self, role: str) -> Scope:
        out_of_scope = {
            "dt": "It is the length of the step, in the actions of an `every_step` event.",
            **dict.fromkeys(
                self.layout.cells, "List that column under dataset.inputs or dataset.covariates."
            ),
            **dict.fromkeys(
                self.states, "Initial values and event times take parameters and covariates, not states."
            ),
        }
        return Scope(self.sources(role), self.defines, self.networks, out_of_scope)

    def flow(self, role: str = "flow") -> Flow:
        """In a new graph. At the start, nothing has a slope yet."""
        graph, equations = Graph(self.scope(role)), {} if role == "start" else self.equations
        flow = Flow(graph, {}, [*self.scalars, *self.layout.trajectory_parameters])
        slopes = standard_form(flow, graph.written(equations.values()))
        return replace(flow, slopes=dict(zip(equations, slopes, strict=True)))

    def program(self, expressions: Sequence[Keyed], role: str) -> Program:
        program = Program(expressions, self.scope(role))
        if not any(step.op in ("sqrt", "^", "abs") for _, step in program.live):
            return program
        flow = self.flow(role)
        terms = flow.graph.written(expressions)
        guarded = with_roots_at_zero(flow, standard_form(flow, terms))
        return program if guarded == terms else flow.graph.program(guarded)

    def function(self, expressions: Iterable[Keyed], role: str = "flow") -> Formulas:
        written = list(expressions)
        return Formulas(self.program(written, role), self.sources(role), self, written, role)

    def function_of_terms(self, flow: Flow, terms: Sequence[Term], role: str = "flow") -> Formulas:
        return Formulas(flow.graph.program(terms), self.sources(role), self)


class Formulas(nn.Module):
    """`written` has the user's expressions, if the program was made from those."""

    def __init__(
        self,
        program: Program,
        sources: Mapping[str, Source],
        symbols: SymbolTable,
        written: Sequence[Keyed] = (),
        role: str = "flow",
    ) -> None:
        super().__init__()
        self.symbols, self.written, self.role = symbols, written, role
        self.program, self.layout, self.learned = program, symbols.layout, symbols.learned
        self.leaves = [(name, *sources[name]) for name in program.uses("leaf")]
        self.kinds = {kind for _, kind, _ in self.leaves}
        self.networks = dict(zip(symbols.networks, symbols.learned.networks, strict=True))

    def forward(self, point: Point) -> Tensor:
        states = point.y.unbind(1) if "state" in self.kinds else ()
        scalars = self.learned.scalars.unbind() if "scalar" in self.kinds else ()  # type: ignore[union-attr]
        values = {
            name: states[i]
            if kind == "state"
            else scalars[i]
            if kind == "scalar"
            else self.read(point, kind, i)
            for name, kind, i in self.leaves
        }
        return evaluate(self.program, values, point.y, self.networks)

    def terms(self, flow: Flow) -> list[Term]:
        return standard_form(flow, flow.graph.written(self.written))

    def masked(self, first: int) -> Formulas:
        """Each result only where the row has a number other than zero, in the columns from `first` on."""
        if not any(step.singular for _, step in self.program.live):
            return self
        flow, first = self.symbols.flow(self.role), first - self.layout.first_cell
        masks = {f"mask({i})": ("cell", first + i) for i in range(len(self.written))}
        program = flow.graph.masked(with_roots_at_zero(flow, self.terms(flow)), list(masks))
        return Formulas(program, self.symbols.sources(self.role) | masks, self.symbols)

    def read(self, point: Point, kind: str, position: int) -> Tensor:
        match kind:
            case "args":
                return point.args[:, position]
            case "input":
                return self.layout.input_value(point, position)
            case "slope":
                return self.layout.input_slope(point, position)
            case "coefficient":
                return point.row[:, position]
            case "eps" | "tiny":
                return point.y.new_full((), getattr(torch.finfo(point.y.dtype), kind))
            case "cell":
                return point.row[:, self.layout.first_cell + position]
        return point.t if kind == "t" else point.dt
