"""Roots and fractional powers at the edge of their domain. See "Roots at zero" in docs/numerics.md."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from node_cli.expressions.algebra import Graph, Term
from node_cli.expressions.operations import ARRAY_OPERATIONS, LINEAR
from node_cli.expressions.rates import rate
from node_cli.expressions.shapes import joint_shape

_ARITHMETIC = ("+", "-", "*", "/", "^", "neg", "leaf", *ARRAY_OPERATIONS)
_NEVER_NEGATIVE = ("abs", "sqrt", "sigmoid")
UNKNOWN, NOT_NEGATIVE, POSITIVE = range(3)


@dataclass(frozen=True)
class Flow:
    """What moves in a model, and what is trained."""

    graph: Graph
    slopes: Mapping[str, Term]  # Of the states.
    trained: Collection[str]

    def rates(self, slopes: Sequence[Term]) -> dict[str, Term]:
        return {"t": self.graph.term(1), **dict(zip(self.slopes, slopes, strict=True))}

    def moves(self, term: Term) -> bool:
        """Whether it depends on a state that is not constant between events."""
        return any(
            name in self.slopes and self.slopes[name].constant != 0 for name in self.graph.leaves(term)
        )

    def varies(self, term: Term) -> bool:
        """Whether it depends on anything but trained values: a state, the time or the data."""
        return bool(self.graph.leaves(term).difference(self.trained))

    def is_trained(self, term: Term) -> bool:
        parts = self.graph.below([term])
        return any(p.op == "network" or (p.op == "leaf" and p.step.detail in self.trained) for p in parts)


def is_root(term: Term) -> bool:
    exponent = term.args[1].constant if term.op == "^" else 0
    return term.op == "sqrt" or exponent is None or (exponent > 0 and not float(exponent).is_integer())


def _sign(term: Term) -> int:
    signs: dict[Term, int] = {}
    for part in term.graph.below([term]):
        known = [signs[arg] for arg in part.args]
        if part.constant is not None:
            signs[part] = (part.constant >= 0) + (part.constant > 0)
        elif part.op == "table":
            signs[part] = int((least := part.step.detail.values.min()) >= 0) + int(least > 0)
        elif part.op in LINEAR:
            signs[part] = min(*known, NOT_NEGATIVE if part.op == "scatter" else POSITIVE)
        elif part.op in ("exp", "cosh"):
            signs[part] = POSITIVE
        elif part.op in ("+", "max") and (part.op == "max" or min(known)):
            signs[part] = max(known)
        elif part.op == "*" and (min(known) or part.args[0] == part.args[1]):
            signs[part] = max(min(known), NOT_NEGATIVE)
        else:
            even = part.op == "^" and (part.args[1].constant or 1) % 2 == 0
            signs[part] = int(even or part.op in _NEVER_NEGATIVE)
    return signs[term]


def reaches_zero(flow: Flow, root: Term) -> bool:
    """Whether the base may be zero somewhere on a trajectory, and the user has not provided for that."""
    base = root.args[0]
    bounded = base.op == "max" and any(arg.constant is not None and arg.constant >= 0 for arg in base.args)
    return flow.varies(base) and not bounded and _sign(base) != POSITIVE


def may_overshoot(flow: Flow, root: Term) -> bool:
    """Whether the base is plain arithmetic of the states, which a step's error can carry below zero."""
    base = root.args[0]
    plain = all(part.op in _ARITHMETIC or not flow.moves(part) for part in flow.graph.below([base]))
    return _sign(base) == UNKNOWN and flow.moves(base) and plain


def may_be_steep(exponent: float | None) -> bool:
    """Whether a power may fall to zero more abruptly than a square root."""
    return exponent is None or 0 < exponent < 0.5


def drained_by(flow: Flow, term: Term) -> Term | None:
    """The x of a steep `x^n` or `max(x, 0)^n` that is part of x's own rate, and so may use it up."""
    if term.op != "^" or not may_be_steep(term.args[1].constant):
        return None
    base = term.args[0]
    if base.op == "max" and len(rest := [arg for arg in base.args if arg.constant != 0]) == 1:
        (base,) = rest
    if _sign(base) != UNKNOWN or not flow.moves(base):
        return None
    return base if term in flow.graph.below([rate(base, flow.rates(list(flow.slopes.values())))]) else None


def is_fractional(flow: Flow, root: Term) -> Term:
    """A whole power of a negative number is no root. A trained exponent does not stay whole."""
    if root.op == "sqrt" or flow.is_trained(exponent := root.args[1]):
        return flow.graph.term(1)
    return ~exponent.equals(exponent.apply("floor"))


def with_roots_at_zero(flow: Flow, terms: Sequence[Term]) -> list[Term]:
    """A root has a slope of zero at zero, and is zero below, unless the equations drive its base down."""
    graph = flow.graph

    def guarded(terms: Sequence[Term], rates: Mapping[str, Term] | None) -> list[Term]:
        def rule(root: Term, args: list[Term]) -> Term | None:
            if not (is_root(root) and reaches_zero(flow, root)):
                return None
            base = args[0]
            at_zero = base.equals(0)
            if may_overshoot(flow, root):
                falls = graph.term(0) if rates is None else rate(root.args[0], rates) < 0
                at_zero |= (base < 0) & ~falls
            base = (at_zero & is_fractional(flow, root)).select(0, base)
            return base.apply(root.op, *args[1:])

        return graph.rewritten(terms, rule)

    if not any(map(is_root, graph.below(terms))):
        return list(terms)
    return guarded(terms, flow.rates(guarded(list(flow.slopes.values()), None)))


_DOMAINS = {
    **dict.fromkeys(("sqrt", "^"), (0, math.inf)),
    **dict.fromkeys(("log", "log2", "log10"), (1e-30, math.inf)),
    **dict.fromkeys(("asin", "acos"), (-1, 1)),
    "acosh": (1, math.inf),
    "atanh": (-1 + 1e-7, 1 - 1e-7),
}


def continued(flow: Flow, terms: Sequence[Term], where: Term) -> list[Term]:
    """Each function keeps the value that it has at the edge of its domain, `where` it is called beyond."""

    def rule(term: Term, args: list[Term]) -> Term | None:
        if term.op not in _DOMAINS or (term.op == "^" and not is_root(term)):
            return None
        (low, high), x = _DOMAINS[term.op], args[0]
        allowed = where & (is_fractional(flow, term) if term.op == "^" else 1)
        x = (allowed & (x <= low)).select(low, x)
        return (x if math.isinf(high) else (allowed & (x >= high)).select(high, x)).apply(term.op, *args[1:])

    return flow.graph.rewritten(terms, rule)


def bases_in_use(flow: Flow, terms: Sequence[Term]) -> list[tuple[Term, Term]]:
    """Each root of a state, with its base, which is NaN where the root is in a branch that is not taken."""
    graph = flow.graph
    used = dict.fromkeys(terms, graph.term(1))
    for term in reversed(list(graph.below(terms))):
        cases = [graph.term(1), term.args[0], ~term.args[0]] if term.op == "where" else None
        wanted = graph.term(1) if term.op in ARRAY_OPERATIONS and used[term].shape else used[term]
        for position, arg in enumerate(term.args):
            case = wanted & (cases[position] if cases else 1)
            # A condition on more elements than the operand has counts as true.
            used[arg] = used.get(arg, graph.term(0)) | (
                case if joint_shape(case.shape, arg.shape) == arg.shape else 1
            )
    roots = [term for term in used if is_root(term) and reaches_zero(flow, term) and flow.moves(term.args[0])]
    bases = with_roots_at_zero(flow, [root.args[0] for root in roots])
    return [
        (root, (used[root] & is_fractional(flow, root)).select(base, math.nan))
        for root, base in zip(roots, bases, strict=True)
    ]
