"""Expression trees: building them, replacing their parts, and writing them as text that parses back."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce

from node_cli.expressions.parser import COMPARISONS, Node

_BINDING = {"or": 1, "and": 2, **dict.fromkeys(COMPARISONS, 4), "+": 5, "-": 5, "*": 6, "/": 6, "^": 8}
_NOT, _SIGN, _ATOM = 3, 7, 9
ONE = Node("number", value=1.0)


def name(text: str) -> Node:
    return Node("name", name=text)


def number(value: float) -> Node:
    return Node("number", value=float(value))


def product(factors: list[Node]) -> Node:
    """With no brackets around factors that are products themselves."""
    flat = [part for factor in factors for part in _factors(factor)]
    return reduce(lambda a, b: Node("*", (a, b)), flat) if flat else ONE


def _factors(node: Node) -> list[Node]:
    if node.op == "*":
        return [*_factors(node.args[0]), *_factors(node.args[1])]
    return [] if node == ONE else [node]


def total(terms: list[Node]) -> Node:
    return reduce(lambda a, b: Node("+", (a, b)), terms) if terms else number(0)


def rewritten(node: Node, rule: Callable[[Node], Node | None]) -> Node:
    """Replaces the outermost parts for which the rule gives something."""
    return rule(node) or replace(node, args=tuple(rewritten(argument, rule) for argument in node.args))


def substituted(node: Node, parts: Mapping[Node, Node]) -> Node:
    return rewritten(node, parts.get)


def text(node: Node, digits: int | None = None) -> str:
    """With `digits` it is for reading: numbers are rounded, and signs tidied."""
    return _written(_tidied(node) if digits else node, digits)[0]


def _tidied(node: Node) -> Node:
    node = replace(node, args=tuple(map(_tidied, node.args)))
    if node.op not in ("+", "-"):
        return node
    left, right = node.args
    if right == number(0):
        return left
    if node.op == "+" and right.op in ("+", "-"):
        return _tidied(Node(right.op, (Node("+", (left, right.args[0])), right.args[1])))
    first, *others = _factors(right) or [ONE]
    if first.op == "number" and first.value < 0:
        return Node("-" if node.op == "+" else "+", (left, product([number(-first.value), *others])))
    return node


def _operand(node: Node, digits: int | None, least: int = 0) -> str:
    inner, binding = _written(node, digits)
    return inner if binding >= least else f"({inner})"


def _written(node: Node, digits: int | None) -> tuple[str, int]:
    """The text, and the precedence of its outermost operator."""
    match node.op:
        case "number":
            figures = f"{node.value:.{digits}g}" if digits else repr(node.value).removesuffix(".0")
            return figures, _SIGN if figures.startswith("-") else _ATOM
        case "neg":
            return f"-{_operand(node.args[0], digits, _SIGN + 1)}", _SIGN
        case "not":
            return f"not {_operand(node.args[0], digits, _NOT + 1)}", _NOT
    if node.op not in _BINDING:
        return _atom(node, digits), _ATOM
    binding = _BINDING[node.op]
    left = _operand(node.args[0], digits, binding + (node.op == "^" or node.op in COMPARISONS))
    gap = " " * (binding < _BINDING["*"])
    return f"{left}{gap}{node.op}{gap}{_operand(node.args[1], digits, binding + 1)}", binding


def _atom(node: Node, digits: int | None) -> str:
    if node.op in ("index", "subscript"):
        target, *items = node.args
        inside = ", ".join(_operand(item, digits) for item in items) if items else int(node.value)
        return f"{_operand(target, digits, _ATOM)}[{inside}]"
    parts = [_operand(argument, digits) for argument in node.args]
    if node.op == "slice":
        return ":".join(parts).removesuffix(":")
    listed = ", ".join(parts)
    return {"call": f"{node.name}({listed})", "list": f"[{listed}]"}.get(node.op, node.name)
