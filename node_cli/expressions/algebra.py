"""Programs as terms that can be combined and rewritten, to make new programs of the user's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

from node_cli.expressions.builder import Builder, Instruction
from node_cli.expressions.operations import ARRAY_OPERATIONS, OPERATIONS
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Keyed, Scope
from node_cli.expressions.shapes import Shape
from node_cli.expressions.trampoline import Call, run_trampoline

Operand: TypeAlias = "Term | float"
# From a term and its rewritten operands to what replaces it; None keeps its operation.
Rule = Callable[["Term", list["Term"]], "Term | None"]
_UNGATED = "ungated"  # The detail of a `where` whose branches need no protection.


@dataclass(frozen=True)
class Term:
    """A slot of a graph. Its operators drop zeros and ones, so that what does not matter leaves no trace.

    So it may lose axes, as 0*u does: a term stands for its value, broadcast to whatever shape is needed.
    """

    graph: Graph
    slot: int

    @property
    def step(self) -> Instruction:
        return self.graph.instructions[self.slot]

    @property
    def op(self) -> str:
        return self.step.op

    @property
    def args(self) -> list[Term]:
        return [Term(self.graph, slot) for slot in self.step.args]

    @property
    def constant(self) -> float | None:
        return self.graph.constant(self.slot)

    @property
    def shape(self) -> Shape:
        return self.step.shape

    def on(self, *operands: Term, op: str = "") -> Term:
        """Its array operation, or another of the same form, on other operands."""
        slots = [each.slot for each in operands]
        return Term(self.graph, self.graph.transform(op or self.op, slots, self.step.detail))

    def apply(self, op: str, *others: Operand) -> Term:
        return self.graph.simplified(op, [self, *map(self.graph.term, others)])

    def choose(self, a: Operand, b: Operand) -> Term:
        """`where`, as users have it: no gradient leaves the branch that is not taken."""
        return self.apply("where", a, b)

    def select(self, a: Operand, b: Operand) -> Term:
        """A cheaper `where`, for branches whose slopes are finite or never taken."""
        chosen = self.choose(a, b)
        if self.constant is not None or chosen.op == "table" or self.graph.term(a) == self.graph.term(b):
            return chosen
        return Term(self.graph, self.graph.emit("where", chosen.step.args, _UNGATED))

    def equals(self, other: Operand) -> Term:
        return self.apply("==", other)

    def __add__(self, other: Operand) -> Term:
        return self.apply("+", other)

    def __sub__(self, other: Operand) -> Term:
        return self.apply("-", other)

    def __rsub__(self, other: float) -> Term:
        return self.graph.term(other) - self

    def __mul__(self, other: Operand) -> Term:
        return self.apply("*", other)

    def __truediv__(self, other: Operand) -> Term:
        return self.apply("/", other)

    def __rtruediv__(self, other: float) -> Term:
        return self.graph.term(other) / self

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __abs__(self) -> Term:
        return self.apply("abs")

    def __lt__(self, other: Operand) -> Term:
        return self.apply("<", other)

    def __le__(self, other: Operand) -> Term:
        return self.apply("<=", other)

    def __gt__(self, other: Operand) -> Term:
        return self.apply(">", other)

    def __ge__(self, other: Operand) -> Term:
        return self.apply(">=", other)

    def __and__(self, other: Operand) -> Term:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Term:
        return self.apply("or", other)

    def __invert__(self) -> Term:
        return self.apply("not")


class Graph(Builder):
    """Its `where`s have no gates, which would hide equal terms. `program` adds them."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.keys = [""]

    def gate_branch(self, slot: int, taken: int) -> Call[int]:
        yield from ()
        return slot

    def written(self, expressions: Iterable[Keyed]) -> list[Term]:
        self.keys = []
        terms = [Term(self, run_trampoline(self.add(node, key))) for node, key in expressions]
        self.keys = [""]
        return terms

    def term(self, value: Operand) -> Term:
        return value if isinstance(value, Term) else Term(self, self.emit("constant", detail=float(value)))

    def leaf(self, name: str) -> Term:
        return Term(self, self.emit("leaf", detail=name))

    def total(self, terms: Iterable[Term]) -> Term:
        return reduce(Term.__add__, terms, self.term(0))

    def any(self, terms: Iterable[Term]) -> Term:
        return reduce(Term.__or__, terms, self.term(0))

    def simplified(self, op: str, args: Sequence[Term]) -> Term:
        a, b = args[0], args[-1]
        match op, a.constant, b.constant:
            case ("+" | "or", 0, _) | ("*" | "and", 1, _) | ("*" | "and", _, 0) | ("or", _, 1):
                return b
            case (
                ("+" | "-" | "or", _, 0)
                | ("*" | "/" | "and", _, 1)
                | ("*" | "/" | "and", 0, _)
                | ("or", 1, _)
            ):
                return a
            case "-", 0, None:
                return -b
            case "-", _, _ if a == b:
                return self.term(0)
            case "where", _, _ if args[1] == b:
                return b
        return Term(self, copy_step(self, op, [arg.slot for arg in args]))

    def below(self, terms: Iterable[Term]) -> Iterator[Term]:
        """These and all that they are made of, operands first."""
        needed = {term.slot for term in terms}
        pending = list(needed)
        while pending:
            new = set(self.instructions[pending.pop()].args) - needed
            needed |= new
            pending += new
        return (Term(self, slot) for slot in sorted(needed))

    def leaves(self, *terms: Term) -> set[str]:
        return {term.step.detail for term in self.below(terms) if term.op == "leaf"}

    def rewritten(self, terms: Sequence[Term], rule: Rule) -> list[Term]:
        """From the leaves up. What a rule makes takes the config key of the term that it replaces."""
        new: dict[int, Term] = {}
        for term in self.below(terms):
            step, args = term.step, [new[slot] for slot in term.step.args]
            self.keys.append(step.key)
            if (made := rule(term, args)) is None:
                slots = [arg.slot for arg in args]
                same = tuple(slots) == step.args
                made = term if same else Term(self, copy_step(self, step.op, slots, step.detail))
            new[term.slot] = made
            self.keys.pop()
        return [new[term.slot] for term in terms]

    def substituted(self, terms: Sequence[Term], given: Mapping[Term, Term]) -> list[Term]:
        """With whatever that makes simpler, such as a product with zero."""

        def rule(term: Term, args: list[Term]) -> Term | None:
            if term in given:
                return given[term]
            simple = term.op in OPERATIONS and term.step.detail is None and args != term.args
            return self.simplified(term.op, args) if simple else None

        return self.rewritten(terms, rule)

    def masked(self, terms: Sequence[Term], masks: Sequence[str]) -> Program:
        """Each term where its mask's leaf is not zero. Elsewhere it is 1, and passes no gradient."""
        chosen = [self.leaf(mask).choose(term, 1) for mask, term in zip(masks, terms, strict=True)]
        return self.program(chosen, [self.leaf(mask).shape for mask in masks])

    def program(self, terms: Sequence[Term], shapes: Sequence[Shape] = ()) -> Program:
        """The leading results are broadcast to `shapes`."""
        builder, new = Builder(self.scope), dict[int, int]()
        for term in self.below(terms):
            step, builder.keys = term.step, [term.step.key]
            new[term.slot] = copy_step(builder, step.op, [new[slot] for slot in step.args], step.detail)
        results = [builder.as_number(new[term.slot]) for term in terms]
        for i, shape in enumerate(shapes):
            results[i] = builder.fitted(results[i], shape, terms[i].step.key)
        return Program.of(builder, results)


def copy_step(builder: Builder, op: str, slots: Sequence[int], detail: Any = None) -> int:
    """An instruction on other operands, which may now be constants."""
    if op == "tensor":
        return builder.as_number(slots[0])
    if op == "network":
        return builder.emit(op, tuple(builder.tensor(builder.as_number(slot)) for slot in slots), detail)
    if op in ARRAY_OPERATIONS:
        return builder.transform(op, slots, detail)
    if op not in OPERATIONS:
        return builder.emit(op, tuple(slots), detail)
    if op != "where":
        return builder.apply(op, *slots)
    if detail != _UNGATED or builder.constant(slots[0]) is not None:
        return run_trampoline(builder.where(*slots))
    condition, a, b = builder.as_logical(slots[0]), *map(builder.as_number, slots[1:])
    return builder.emit(op, (condition, a if builder.constant(b) is None else builder.tensor(a), b), detail)
