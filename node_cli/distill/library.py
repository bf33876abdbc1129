"""The terms that a formula may have, and a model's equations with formulas in place of its networks."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any

from node_cli.diagnostic import bad_config
from node_cli.distill.as_equations import fresh_name
from node_cli.expressions import trees
from node_cli.expressions.arrays import FUNCTIONS
from node_cli.expressions.parser import Node, parse
from node_cli.expressions.shapes import Shape, joint_shape
from node_cli.models.config import EquationsConfig, ParameterConfig
from node_cli.models.names import declared
from node_cli.models.values import is_file

# Terms for each output. The hard limit keeps their sum within the parser's MAX_DEPTH.
_DEFAULT_DEGREE, _DEFAULT_MOST_TERMS, _MOST_TERMS = 3, 40, 150
Output = tuple[str, int]  # A network, and one of its outputs.


@dataclass(frozen=True)
class Term:
    output: Output
    basis: Node  # A function of the network's arguments, which are named "0", "1", ...
    coefficient: str


def argument(position: int) -> Node:
    return trees.name(str(position))


class Library:
    """`taken` are the dataset's names, and `objective` is `loss.minimize`, which may use a network too.

    `shape_of` gives the shape of an expression of the model.
    """

    def __init__(
        self,
        spec: EquationsConfig,
        objective: Any,
        taken: Collection[str],
        degree: int | None,
        extra: Sequence[str],
        shape_of: Callable[[Node], Shape] = lambda node: (),
    ) -> None:
        self.spec, self.objective, self.shape_of = spec, objective, shape_of
        self.constants = {n: float(p) for n, p in spec.parameters.items() if isinstance(p, int | float)}
        self.taken = {*taken, *(name for name, section in declared(spec) if section != "networks")}
        self.inputs = {
            name: [parse(text, f"model.networks.{name}.inputs") for text in network.inputs]
            for name, network in spec.networks.items()
        }
        self.degrees = {name: _degree(len(inputs), degree) for name, inputs in self.inputs.items()}
        bases = self._bases(extra)
        outputs = [(name, i) for name, network in spec.networks.items() for i in range(network.outputs)]
        self.names = {output: self._new_name(self._label(output)) for output in outputs}
        self.terms = [self._term(output, basis) for output in outputs for basis in bases[output[0]]]

    def _bases(self, extra: Sequence[str]) -> dict[str, list[Node]]:
        bases = {name: list(_monomials(len(self.inputs[name]), n)) for name, n in self.degrees.items()}
        for text in extra:
            if not (found := dict(self._in_arguments(parse(text, "--term")))):
                known = "; ".join(f"{n}: {', '.join(map(trees.text, i))}" for n, i in self.inputs.items())
                fix = f"Write it in the inputs of one network ({known}), element by element."
                raise bad_config("--term", f"`{text}` is not a function of a network's inputs.", fix)
            for name, basis in found.items():
                bases[name] += [basis] * (basis not in bases[name])
        return bases

    def _in_arguments(self, term: Node) -> Iterator[tuple[str, Node]]:
        for name, inputs in self.inputs.items():
            basis = trees.substituted(term, {node: argument(i) for i, node in enumerate(inputs)})
            known = all(leaf.isdigit() or leaf in self.constants or leaf == "pi" for leaf in basis.names())
            if known and not any(map(_joins_elements, basis.walk())):
                yield name, basis

    def _label(self, output: Output) -> str:
        return output[0] if self.spec.networks[output[0]].outputs == 1 else f"{output[0]}_{output[1]}"

    def _new_name(self, preferred: str) -> str:
        name = fresh_name(preferred, self.taken)
        self.taken.add(name)
        return name

    def _term(self, output: Output, basis: Node) -> Term:
        written = trees.text(_applied(basis, self.inputs[output[0]])).replace("^", "")
        return Term(output, basis, self._new_name(f"{self.names[output]}_{written}"))

    def with_formulas(self, values: Mapping[Term, float]) -> tuple[EquationsConfig, Any]:
        """The equations and the objective with these terms alone, each with a trained coefficient."""
        writer = _Writer(self, {term: trees.name(term.coefficient) for term in values}, inline=False)
        spec, objective = writer.equations(), writer.text(self.objective)
        used = {
            term.coefficient: ParameterConfig(values[term]) for term in values if term.output in writer.used
        }
        return replace(
            spec, define=spec.define | writer.defines, parameters=spec.parameters | used
        ), objective

    def readable(self, values: Mapping[Term, float], digits: int) -> EquationsConfig:
        """The same, with rounded numbers in place of the coefficients."""
        numbers = {term: trees.number(value) for term, value in values.items()}
        return _Writer(self, numbers, inline=True, digits=digits).equations()

    def formula(
        self, output: Output, coefficients: Mapping[Term, Node], arguments: Sequence[Node] = ()
    ) -> Node:
        given = arguments or self.inputs[output[0]]
        chosen = [term for term in self.terms if term.output == output and term in coefficients]
        return trees.total([trees.product([coefficients[t], _applied(t.basis, given)]) for t in chosen])


def _joins_elements(node: Node) -> bool:
    """A network sees one element of an array at a time, and so must its formula."""
    return node.op in ("index", "subscript") or (node.op == "call" and node.name in {*FUNCTIONS} - {"interp"})


def _applied(basis: Node, arguments: Sequence[Node]) -> Node:
    return trees.substituted(basis, {argument(i): node for i, node in enumerate(arguments)})


def _degree(inputs: int, asked: int | None) -> int:
    """By default the highest degree, from 1 to 3, that gives at most `_DEFAULT_MOST_TERMS` monomials."""
    default = max(
        n for n in range(1, _DEFAULT_DEGREE + 1) if n == 1 or math.comb(inputs + n, n) <= _DEFAULT_MOST_TERMS
    )
    degree = default if asked is None else asked
    if degree < 0 or math.comb(inputs + degree, degree) > _MOST_TERMS:
        message = f"Degree {degree} in {inputs} inputs does not make a library of 1 to {_MOST_TERMS} terms."
        raise bad_config("--degree", message, "Give a low degree, and add single terms with --term.")
    return degree


def _monomials(inputs: int, degree: int) -> Iterator[Node]:
    for order in range(degree + 1):
        for factors in combinations_with_replacement(range(inputs), order):
            powers = Counter(factors).items()
            yield trees.product(
                [argument(i) if n == 1 else Node("^", (argument(i), trees.number(n))) for i, n in powers]
            )


class _Writer:
    """Replaces network calls by formulas: a `define` for the declared inputs, inline for other arguments."""

    def __init__(
        self, library: Library, coefficients: Mapping[Term, Node], inline: bool, digits: int | None = None
    ) -> None:
        self.library, self.coefficients, self.inline, self.digits = library, coefficients, inline, digits
        self.defines: dict[str, str] = {}
        self.used: set[Output] = set()

    def equations(self) -> EquationsConfig:
        spec = self.library.spec
        events = {
            name: replace(
                e, when=self.text(e.when), at=e.at and [*map(self.text, e.at)], set=self.texts(e.set)
            )
            for name, e in spec.events.items()
        }
        sections: dict[str, Any] = {
            name: self.texts(getattr(spec, name)) for name in ("states", "define", "equations", "observe")
        }
        return replace(spec, networks={}, events=events, **sections)

    def texts(self, expressions: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.text(expression) for name, expression in expressions.items()}

    def text(self, expression: Any) -> Any:
        """What has no network in it stays as the user wrote it."""
        if isinstance(expression, Mapping):  # An array state's `shape` and `init`.
            return self.texts(expression)
        if not isinstance(expression, str) or is_file(expression):
            return expression
        old = parse(expression, "model")
        new = trees.rewritten(old, self.replacement)
        return expression if not any(map(self.output_of, old.walk())) else trees.text(new, self.digits)

    def output_of(self, node: Node) -> tuple[Output, tuple[Node, ...]] | None:
        target, index = (node.args[0], int(node.value)) if node.op == "index" else (node, 0)
        is_network = target.op in ("name", "call") and target.name in self.library.inputs
        return ((target.name, index), target.args) if is_network else None

    def replacement(self, node: Node) -> Node | None:
        if (found := self.output_of(node)) is None:
            return None
        output, given = found
        self.used.add(output)
        written = given or self.library.inputs[output[0]]
        arguments = [trees.rewritten(each, self.replacement) for each in written]
        formula = self.library.formula(output, self.coefficients, arguments)
        for position in self.lost_axes(output, written):
            formula = Node("+", (formula, trees.product([trees.number(0), arguments[position]])))
        if given or self.inline:
            return formula
        self.defines[self.library.names[output]] = trees.text(formula)
        return trees.name(self.library.names[output])

    def lost_axes(self, output: Output, arguments: Sequence[Node]) -> Iterator[int]:
        """Unused arguments that the formula needs for the network's shape, or a sum over it would change."""
        shapes = [*map(self.library.shape_of, arguments)]
        used = {name for term in self.coefficients if term.output == output for name in term.basis.names()}
        shape = joint_shape(*(each for position, each in enumerate(shapes) if str(position) in used)) or ()
        for position, each in enumerate(shapes):
            if (wider := joint_shape(shape, each) or ()) != shape:
                shape = wider
                yield position
