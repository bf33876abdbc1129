"""Expressions of a model's names, as modules."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from node_cli.expressions.algebra import Graph, Term
from node_cli.expressions.evaluate import as_tensor, evaluate
from node_cli.expressions.identities import standard_form
from node_cli.expressions.parser import Node
from node_cli.expressions.program import Program
from node_cli.expressions.roots import Flow, with_roots_at_zero
from node_cli.expressions.scope import Keyed, Scope, Signature
from node_cli.expressions.shapes import Shape, Table
from node_cli.models.layout import Layout
from node_cli.models.network import Network
from node_cli.ode.system import Point

# Where a name's value is: its kind, as `Formulas` reads it, and the position of its first element.
Source = tuple[str, int]


class Learned(nn.Module):
    """The tensors of an equations model, by position: a user's name could clash with nn.Module's own."""

    def __init__(self, scalars: list[float], networks: Iterable[Network]) -> None:
        super().__init__()
        self.scalars = nn.Parameter(torch.tensor(scalars)) if scalars else None
        self.networks = nn.ModuleList(networks)

    def hold(self, table: Table) -> None:
        """Keep it where the other tensors are. The config gives it, so a checkpoint leaves it out."""
        if not hasattr(self, name := f"table_{table.digest}"):
            others = (each for each in (*self.parameters(), *self.buffers()) if each.is_floating_point())
            like, values = next(others, torch.zeros(())), as_tensor(table)
            dtype = like.dtype if values.is_floating_point() else values.dtype
            self.register_buffer(name, values.to(like.device, dtype, copy=True), persistent=False)

    def table(self, table: Table) -> Tensor:
        return self.get_buffer(f"table_{table.digest}")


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
    # The leaves for the layout's per-trajectory parameters, and for its `initial` and `firsts` columns.
    trajectory_parameters: Sequence[str] = ()
    starts: Sequence[str] = ()
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # Of the leaves that are arrays.

    @property
    def state_shapes(self) -> list[Shape]:
        return [self.shapes.get(name, ()) for name in self.states]

    def positions(self, names: Iterable[str]) -> dict[str, int]:
        """Where each begins, when their elements lie end to end."""
        found, position = {}, 0
        for name in names:
            found[name] = position
            position += math.prod(self.shapes.get(name, ()))
        return found

    def sources(self, role: str) -> dict[str, Source]:
        """`role` is start, flow, rows, every_step, or any for checking names alone."""
        layout = self.layout
        args = [*self.trajectory_parameters, *layout.covariates]
        if role in ("start", "any"):
            args += self.starts
        groups = {
            "cell": layout.cells if role in ("rows", "any") else (),
            "dt": ["dt"] if role in ("every_step", "any") and "dt" not in self.defines else [],
            "t": ["t"],
            "state": self.states if role != "start" else [],
            "scalar": self.scalars,
            "args": args,
            "input": layout.inputs,
        }
        return {
            name: (kind, i) for kind, names in groups.items() for name, i in self.positions(names).items()
        }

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
        sources = self.sources(role)
        constants = {name for name, (kind, _) in sources.items() if kind in ("scalar", "args", "t", "dt")}
        return Scope(sources, self.defines, self.networks, out_of_scope, self.shapes, constants)

    def flow(self, role: str = "flow") -> Flow:
        """In a new graph. At the start, nothing has a slope yet."""
        graph, equations = Graph(self.scope(role)), {} if role == "start" else self.equations
        flow = Flow(graph, {}, [*self.scalars, *self.trajectory_parameters])
        slopes = standard_form(flow, graph.written(equations.values()))
        return replace(flow, slopes=dict(zip(equations, slopes, strict=True)))

    def program(self, expressions: Sequence[Keyed], role: str, shapes: Sequence[Shape] = ()) -> Program:
        program = Program(expressions, self.scope(role), shapes)
        if not any(step.op in ("sqrt", "^", "abs") for _, step in program.live):
            return program
        flow = self.flow(role)
        terms = flow.graph.written(expressions)
        guarded = with_roots_at_zero(flow, standard_form(flow, terms))
        return program if guarded == terms else flow.graph.program(guarded, program.shapes)

    def function(
        self, expressions: Iterable[Keyed], role: str = "flow", shapes: Sequence[Shape] = ()
    ) -> Formulas:
        written = list(expressions)
        return Formulas(self.program(written, role, shapes), self.sources(role), self, written, role)

    def numbers(self, expressions: Iterable[Keyed], role: str = "flow") -> Formulas:
        """Of expressions that must each be a single number."""
        written = list(expressions)
        return self.function(written, role, [()] * len(written))

    def network_inputs(self, name: str, points: Point) -> Tensor:
        """A row for each point and element."""
        inputs = self.networks[name].inputs
        output = Node("index", (Node("name", name=name),)), f"the network {name}"
        (shape,) = Program([output], self.scope("any")).shapes
        columns: Tensor = self.function(inputs, "any", [shape] * len(inputs))(points)
        return columns.reshape(len(columns), len(inputs), -1).transpose(1, 2).flatten(0, 1)

    def function_of_terms(self, flow: Flow, terms: Sequence[Term], role: str = "flow") -> Formulas:
        return Formulas(flow.graph.program(terms), self.sources(role), self)


def _columns(table: Tensor, first: int, shape: Shape) -> Tensor:
    if not shape:
        return table[:, first]
    return table[:, first : first + math.prod(shape)].reshape(-1, *shape)


def _parts(leaves: list[tuple[str, str, int]], kind: str, shapes: Mapping[str, Shape]) -> dict[int, Shape]:
    return {position: shapes.get(name, ()) for name, its_kind, position in leaves if its_kind == kind}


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
        self.shapes = {
            step.detail: step.shape for _, step in program.live if step.op == "leaf" and step.shape
        }
        self.networks = dict(zip(symbols.networks, symbols.learned.networks, strict=True))
        self.parts = {kind: _parts(self.leaves, kind, self.shapes) for kind in ("state", "scalar")}
        for table in program.tables:
            self.learned.hold(table)

    def forward(self, point: Point) -> Tensor:
        states, scalars = self.split(point.y, "state"), self.split(self.learned.scalars, "scalar")
        values = {
            name: states[i]
            if kind == "state"
            else scalars[i]
            if kind == "scalar"
            else self.read(point, kind, i, self.shapes.get(name, ()))
            for name, kind, i in self.leaves
        }
        return evaluate(self.program, values, point.y, self.networks, self.learned.table)

    def split(self, tensor: Tensor | None, kind: str) -> Mapping[int, Tensor] | Sequence[Tensor]:
        """The leaves of this kind by position, in one operation, whose gradient is one too."""
        if tensor is None or not (parts := self.parts[kind]):
            return ()
        if not self.symbols.shapes:
            return tensor.unbind(-1)
        ends = sorted({end for i, shape in parts.items() for end in (i, i + math.prod(shape))} - {0})
        sizes = [high - low for low, high in pairwise([0, *ends, tensor.shape[-1]])]
        pieces = dict(zip([0, *ends], tensor.split(sizes if sizes[-1] else sizes[:-1], -1), strict=False))
        return {i: pieces[i].reshape((*tensor.shape[:-1], *shape)) for i, shape in parts.items()}

    def terms(self, flow: Flow) -> list[Term]:
        return standard_form(flow, flow.graph.written(self.written))

    def masked(self, first: int) -> Formulas:
        """Each result only where the row has a number other than zero, in the columns from `first` on."""
        if not any(step.singular for _, step in self.program.live):
            return self
        shapes = {f"mask({i})": shape for i, shape in enumerate(self.program.shapes)}
        symbols, first = (
            replace(self.symbols, shapes={**self.symbols.shapes, **shapes}),
            first - self.layout.first_cell,
        )
        masks = {name: ("cell", first + i) for name, i in symbols.positions(shapes).items()}
        flow = symbols.flow(self.role)
        program = flow.graph.masked(with_roots_at_zero(flow, self.terms(flow)), list(masks))
        return Formulas(program, self.symbols.sources(self.role) | masks, self.symbols)

    def read(self, point: Point, kind: str, position: int, shape: Shape) -> Tensor:
        match kind:
            case "args":
                return _columns(point.args, position, shape)
            case "input":
                return self.layout.input_value(point, position)
            case "slope":
                return self.layout.input_slope(point, position)
            case "coefficient":
                return point.row[:, position]
            case "eps" | "tiny":
                return point.y.new_full((), getattr(torch.finfo(point.y.dtype), kind))
            case "cell":
                return _columns(point.row, self.layout.first_cell + position, shape)
        return point.t if kind == "t" else point.dt
