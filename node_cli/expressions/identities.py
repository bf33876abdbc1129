"""Other ways to write a sign or a power, in the form that has a value and a slope where a state is zero."""

import math
from collections.abc import Sequence

from node_cli.expressions.algebra import Term
from node_cli.expressions.roots import Flow

_MOST_FACTORS = 32  # Names that are defined as squares of each other could have billions.


def standard_form(flow: Flow, terms: Sequence[Term]) -> list[Term]:
    def rule(term: Term, args: list[Term]) -> Term | None:
        if term.op == "/":
            return _as_sign(flow, *args)
        return _as_reciprocal(flow, *args) if term.op == "^" else None

    return flow.graph.rewritten(terms, rule)


def _factors(term: Term) -> list[Term]:
    factors, pending = list[Term](), [term]
    while pending:
        part = pending.pop()
        if part.op == "*" and len(factors) + len(pending) < _MOST_FACTORS:
            pending += reversed(part.args)
        elif part.op == "neg":
            pending += [part.args[0], part.graph.term(-1)]
        else:
            factors.append(part)
    return factors


def _inside_magnitude(term: Term) -> Term | None:
    """x, for `abs(x)` and `sqrt(x^2)`."""
    if term.op == "sqrt" and (square := term.args[0]).op == "^" and square.args[1].constant == 2:
        return square.args[0]
    return term.args[0] if term.op == "abs" else None


def _as_sign(flow: Flow, numerator: Term, divisor: Term) -> Term | None:
    """`a*v/abs(v)` is `a*sign(v)`, which is a switch."""
    above, below = _factors(numerator), _factors(divisor)
    for ones, others in ((above, below), (below, above)):
        for factor in ones:
            if (inner := _inside_magnitude(factor)) is not None and inner in others and flow.varies(inner):
                ones.remove(factor)
                others.remove(inner)
                return math.prod(above, start=inner.apply("sign")) / math.prod(
                    below, start=flow.graph.term(1)
                )
    return None


def _as_reciprocal(flow: Flow, base: Term, exponent: Term) -> Term | None:
    """`(K/x)^n` and `x^-n` are one over a power of x. At zero they are infinite, and pass no gradient."""
    if base.op == "/" and flow.varies(base.args[1]) and not flow.varies(base.args[0]):
        power = (base.args[1] / base.args[0]).apply("^", exponent)
    elif exponent.op == "neg" and flow.varies(base):
        power = base.apply("^", exponent.args[0])
    else:
        return None
    return 1 / (~power.equals(0)).apply("gate", power)
