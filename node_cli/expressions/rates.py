"""Symbolic derivatives of terms: their rates along a flow, and how far rounding can move them."""

import math
from collections.abc import Callable, Mapping

from node_cli.expressions.algebra import Operand, Term
from node_cli.expressions.operations import ARRAY_OPERATIONS, BILINEAR, LINEAR


def _one_minus_square(x: Term) -> Term:
    return 1 - x * x


# An operation's partial derivatives, from its result and its operands. One that is not here is a step.
_PARTIALS: dict[str, Callable[..., tuple[Operand, ...]]] = {
    "+": lambda r, a, b: (1, 1),
    "-": lambda r, a, b: (1, -1),
    "*": lambda r, a, b: (b, a),
    "/": lambda r, a, b: (1 / b, -r / b),
    "^": lambda r, a, b: (b * a.apply("^", b - 1), r * a.equals(0).select(1, abs(a)).apply("log")),
    "neg": lambda r, a: (-1,),
    "abs": lambda r, a: (a.apply("sign"),),
    "sqrt": lambda r, a: (0.5 / r,),
    "exp": lambda r, a: (r,),
    "log": lambda r, a: (1 / a,),
    "log2": lambda r, a: (1 / math.log(2) / a,),
    "log10": lambda r, a: (1 / math.log(10) / a,),
    "sin": lambda r, a: (a.apply("cos"),),
    "cos": lambda r, a: (-a.apply("sin"),),
    "tan": lambda r, a: (r * r + 1,),
    "asin": lambda r, a: (1 / _one_minus_square(a).apply("sqrt"),),
    "acos": lambda r, a: (-1 / _one_minus_square(a).apply("sqrt"),),
    "atan": lambda r, a: (1 / (a * a + 1),),
    "sinh": lambda r, a: (a.apply("cosh"),),
    "cosh": lambda r, a: (a.apply("sinh"),),
    "tanh": lambda r, a: (_one_minus_square(r),),
    "asinh": lambda r, a: (1 / r.apply("cosh"),),
    "acosh": lambda r, a: (1 / r.apply("sinh"),),
    "atanh": lambda r, a: (1 / _one_minus_square(a),),
    "erf": lambda r, a: ((-a * a).apply("exp") * (2 / math.sqrt(math.pi)),),
    "sigmoid": lambda r, a: (r * (1 - r),),
    "atan2": lambda r, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "gate": lambda r, taken, a: (0, 1),
    "max": lambda r, a, b: (a > b, a <= b),
    "min": lambda r, a, b: (a < b, a >= b),
}


def _through_array(part: Term, inner: list[Term], weight: Callable[[Term], Term]) -> list[Term]:
    """What each operand's value adds to that of an array operation."""
    if part.op in LINEAR:
        return [part.on(*inner)]
    a, b = part.args
    if part.op in BILINEAR:
        shares = [(inner[0], weight(b)), (weight(a), inner[1])]
        return [part.on(*pair) for pair, own in zip(shares, inner, strict=True) if own.constant != 0]
    along = inner[0] * part.on(a, b, op="interp_slope") * float(part.op == "interp")
    return [along] if inner[1].constant == 0 else [along, part.on(a, inner[1])]


def _chain(
    term: Term,
    of_leaf: Callable[[Term], Term],
    join: Callable[[Term, list[Term]], Term],
    weight: Callable[[Term], Term] = lambda factor: factor,
) -> Term:
    """Forward mode. `join` gets a term, and its operands' values times the partial derivatives.

    `weight` applies to the factors of a sum of products, whose terms `join` does not see one by one.
    """
    graph, found = term.graph, dict[Term, Term]()
    for part in graph.below([term]):
        inner = [found[arg] for arg in part.args]
        graph.keys.append(part.step.key)
        if part.op == "leaf":
            found[part] = of_leaf(part)
        elif part.op == "where":
            found[part] = part.args[0].choose(*inner[1:])
        elif part.op in _PARTIALS and any(each.constant != 0 for each in inner):
            partials = _PARTIALS[part.op](part, *part.args)
            found[part] = join(part, [each * by for each, by in zip(inner, partials, strict=True)])
        elif part.op in ARRAY_OPERATIONS and any(each.constant != 0 for each in inner):
            found[part] = join(part, _through_array(part, inner, weight))
        else:
            found[part] = graph.term(0)
        graph.keys.pop()
    return found[term]


def rate(term: Term, rates: Mapping[str, Term]) -> Term:
    """Its time derivative, given those of the leaves that move. A network's output counts as constant."""
    graph = term.graph
    return _chain(term, lambda leaf: rates.get(leaf.step.detail, graph.term(0)), lambda _, p: graph.total(p))


def magnitude(term: Term) -> Term:
    """A running error bound: rounding moves the term by about this times the machine's epsilon."""
    return _chain(term, abs, lambda part, parts: term.graph.total(map(abs, [part, *parts])), abs)
