"""libsbml's trees of MathML as expression trees. Function definitions are written out where they are used."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import libsbml

from node_cli.expressions.parser import Node
from node_cli.expressions.trees import ONE, name, number
from node_cli.importer import terms
from node_cli.importer.functions import MOST_NESTING, Hoist, applied
from node_cli.importer.source import Source

Ast = Any  # A libsbml.ASTNode. That library has no types.
_CONSTANTS = {
    libsbml.AST_NAME_TIME: terms.TIME,
    libsbml.AST_NAME_AVOGADRO: number(6.02214179e23),  # As SBML Level 3 fixes it.
    libsbml.AST_CONSTANT_E: terms.call("exp", ONE),
    libsbml.AST_CONSTANT_PI: name("pi"),
    libsbml.AST_CONSTANT_TRUE: terms.TRUE,
    libsbml.AST_CONSTANT_FALSE: terms.FALSE,
}
_OPERATORS = {libsbml.AST_TIMES: "times", libsbml.AST_DIVIDE: "divide", libsbml.AST_POWER: "power"}
_NAMES = _OPERATORS | {
    code: constant.removeprefix(prefix).lower()
    for prefix in ("AST_FUNCTION_", "AST_LOGICAL_", "AST_RELATIONAL_")
    for constant, code in vars(libsbml).items()
    if constant.startswith(prefix)
}


@dataclass(frozen=True)
class MathReader:
    source: Source
    symbol: Callable[[str, Source], Node]
    rate_of: Callable[[str, Source], Node]
    hoist: Hoist
    functions: Mapping[str, Any]
    local: Mapping[str, Node] = field(default_factory=dict)  # A reaction's parameters, or a call's arguments.
    calling: tuple[str, ...] = ()

    def read(self, ast: Ast, depth: int = 1) -> Node:
        node = self._translated(ast, depth)
        return self.hoist(node) if node.args and not depth % MOST_NESTING else node

    def _translated(self, ast: Ast, depth: int) -> Node:
        kind = ast.getType()
        if kind == libsbml.AST_NAME:
            return self.local.get(ast.getName()) or self.symbol(ast.getName(), self.source)
        if kind in _CONSTANTS:
            return _CONSTANTS[kind]
        if ast.isNumber():
            return self._number(ast)
        if kind in (libsbml.AST_PLUS, libsbml.AST_MINUS):
            return terms.summed((sign, self.read(term, depth + 1)) for sign, term in self._terms(ast))
        if kind == libsbml.AST_FUNCTION_DELAY:
            raise self.source.unsupported("a delay", "Replace the delay by a chain of states.")
        if kind == libsbml.AST_FUNCTION_RATE_OF:
            return self._rate(ast)
        arguments = [self.read(child, depth + 1) for child in _children(ast)]
        if kind == libsbml.AST_FUNCTION:
            return self._called(ast.getName(), arguments, depth)
        return applied(_NAMES.get(kind) or str(ast.getName()), arguments, self.source, self.hoist)

    def _number(self, ast: Ast) -> Node:
        value = ast.getValue()
        if ast.getType() == libsbml.AST_REAL_E and math.isfinite(
            value
        ):  # libsbml's product is rounded twice.
            value = (
                float(f"{ast.getMantissa():.17f}e{ast.getExponent()}") if ast.getMantissa() >= 1 else value
            )
        if not math.isfinite(value):
            raise self.source.unsupported(f"the number {value}", "Write a finite number.")
        return number(value)

    def _terms(self, ast: Ast) -> list[tuple[str, Ast]]:
        """libsbml nests a long sum to the left, deeper than Python would recurse."""
        found: list[tuple[str, Ast]] = []
        while ast.getType() in (libsbml.AST_PLUS, libsbml.AST_MINUS):
            children, sign = _children(ast), "+" if ast.getType() == libsbml.AST_PLUS else "-"
            if sign == "-" and len(children) not in (1, 2):
                raise self.source.invalid(f"gives 'minus' {len(children)} argument(s)")
            if len(children) < 2:
                return [*((sign, child) for child in children), *reversed(found)]
            ast = children[0]
            found += [(sign, child) for child in reversed(children[1:])]
        return [("+", ast), *reversed(found)]

    def _rate(self, ast: Ast) -> Node:
        if [child.getType() for child in _children(ast)] != [libsbml.AST_NAME]:
            raise self.source.invalid("takes rateOf of something other than one symbol")
        if self.calling:
            raise self.source.unsupported(
                "rateOf inside a function definition", "Pass the rate as an argument."
            )
        target = ast.getChild(0).getName()
        return terms.ZERO if target in self.local else self.rate_of(target, self.source)

    def _called(self, function: str, arguments: list[Node], depth: int) -> Node:
        definition = self.functions.get(function)
        if definition is None or definition.getBody() is None:
            raise self.source.invalid(f"calls '{function}', which the model does not define")
        if function in self.calling:
            raise self.source.invalid(f"calls '{function}', which calls itself")
        if "sbml.org/annotations/distribution" in (definition.getAnnotationString() or ""):
            raise self.source.unsupported(f"a random draw, '{function}'", "Use a parameter in its place.")
        names = [definition.getArgument(i).getName() for i in range(definition.getNumArguments())]
        if len(names) != len(arguments):
            raise self.source.invalid(f"gives '{function}' {len(arguments)} argument(s), not {len(names)}")
        inside = replace(
            self, local=dict(zip(names, arguments, strict=True)), calling=(*self.calling, function)
        )
        return inside.read(definition.getBody(), depth + 1)


def _children(ast: Ast) -> list[Ast]:
    return [ast.getChild(i) for i in range(ast.getNumChildren())]
