"""Builds expression trees, leaving out what a person would not write: `1*x`, `x + 0`, `true and x`."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

from node_cli.expressions.parser import COMPARISONS, Node
from node_cli.expressions.trees import ONE, name, number

ZERO, TIME = number(0), name("t")
TRUE, FALSE = ONE, ZERO
UNDEFINED = Node("/", (ZERO, ZERO))
Signed = tuple[str, Node]  # A term of a sum, after its + or -.
_LONGEST_RUN = 60  # A longer sum is bracketed in groups, so that its tree stays shallow.
_COMPARE = dict(
    zip(
        COMPARISONS,
        (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
        strict=True,
    )
)


def call(function: str, *arguments: Node) -> Node:
    return Node("call", arguments, function)


def negative(x: Node) -> Node:
    if x.op in ("*", "/"):
        return Node(x.op, (negative(x.args[0]), x.args[1]))
    if x.op == "neg":
        return x.args[0]
    return number(0 - x.value) if x.op == "number" else Node("neg", (x,))


def summed(terms: Iterable[Signed]) -> Node:
    kept = [(sign, term) for sign, term in terms if term != ZERO]
    if len(kept) > _LONGEST_RUN:
        return summed(("+", summed(kept[i : i + _LONGEST_RUN])) for i in range(0, len(kept), _LONGEST_RUN))
    if not kept:
        return ZERO
    (sign, first), *others = kept
    start = first if sign == "+" else negative(first)
    return reduce(lambda left, term: Node(term[0], (left, term[1])), others, start)


def plus(*terms: Node) -> Node:
    return summed(("+", term) for term in terms)


def minus(a: Node, b: Node) -> Node:
    return summed([("+", a), ("-", b)])


def times(*factors: Node) -> Node:
    kept = [factor for factor in factors if factor != ONE]
    return reduce(lambda a, b: Node("*", (a, b)), kept) if kept else ONE


def over(a: Node, b: Node) -> Node:
    return a if b == ONE else Node("/", (a, b))


def power(a: Node, b: Node) -> Node:
    return a if b == ONE else Node("^", (a, b))


def compared(op: str, a: Node, b: Node) -> Node:
    if a == b:
        return number(_COMPARE[op](0, 0))
    return number(_COMPARE[op](a.value, b.value)) if a.op == b.op == "number" else Node(op, (a, b))


def denied(x: Node) -> Node:
    if x.op == "not" and is_condition(x.args[0]):
        return x.args[0]
    return number(not x.value) if x.op == "number" else Node("not", (x,))


def is_condition(x: Node) -> bool:
    return x.op in ("and", "or", "not", *COMPARISONS) or x in (TRUE, FALSE)


def _joined(op: str, parts: Sequence[Node], neutral: Node, decisive: Node) -> Node:
    conditions = (part if is_condition(part) else compared("!=", part, ZERO) for part in parts)
    kept = list(dict.fromkeys(part for part in conditions if part != neutral))
    if decisive in kept or any(denied(part) in kept for part in kept):
        return decisive
    return reduce(lambda a, b: Node(op, (a, b)), kept) if kept else neutral


def all_of(*parts: Node) -> Node:
    return _joined("and", parts, TRUE, FALSE)


def any_of(*parts: Node) -> Node:
    return _joined("or", parts, FALSE, TRUE)


def where(condition: Node, a: Node, b: Node) -> Node:
    if condition.op == "number":
        return a if condition.value else b
    return a if a == b else call("where", condition, a, b)
