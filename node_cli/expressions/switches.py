"""Finds the conditions in a field, and makes each read a mode. See "Switches" in docs/numerics.md.

A mode is a number that stands in for the condition's argument: one half above or below a threshold for the
side that the argument is on, or the threshold itself. Comparisons, `sign`, `floor` and `ceil` apply to it.
Only a single number has a mode: a condition on each element of an array is reported as untracked.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from node_cli.expressions.algebra import Term
from node_cli.expressions.arrays import Arrays
from node_cli.expressions.operations import ARRAY_OPERATIONS
from node_cli.expressions.parser import COMPARISONS
from node_cli.expressions.roots import Flow, drained_by

STAIRS = ("floor", "ceil")
JUMPS = (*COMPARISONS, "sign", *STAIRS)
KINKS = ("abs", "min", "max")
_EXTREMA = {
    "sin": 0.5,
    "cos": 0.0,
    "tan": 0.25,
}  # In multiples of pi. For tan, a point between zero and pole.


@dataclass(frozen=True)
class Switch:
    argument: Term  # It may read the modes of earlier switches.
    mode: Term
    stairs: bool  # Each whole number is a threshold; else zero alone is.

    def nearest(self, value: Term) -> Term:
        """The threshold."""
        return (value + 0.5).apply("floor") if self.stairs else value.graph.term(0)

    def side_of(self, value: Term) -> Term:
        """The mode for a value that is on no threshold."""
        if self.stairs:
            return value.equals(value).select(value.apply("floor") + 0.5, 0.5)
        return (value > 0).select(0.5, -0.5)


def _argument(jump: Term) -> tuple[Term, bool]:
    """What a comparison or `sign` tests against zero, in one form for `a > b`, `b < a` and `2*(a - b) > 0`.

    Also whether that has the opposite sign.
    """
    argument, flipped = jump.args[0] if jump.op == "sign" else jump.args[0] - jump.args[1], False
    while True:
        factors = [arg.constant for arg in argument.args]
        if argument.op == "neg":
            argument, flipped = argument.args[0], not flipped
        elif argument.op in ("*", "/") and factors[1]:
            argument, flipped = argument.args[0], flipped ^ (factors[1] < 0)
        elif argument.op == "*" and factors[0]:
            argument, flipped = argument.args[1], flipped ^ (factors[0] < 0)
        elif argument.op == "-" and argument.args[0].slot > argument.args[1].slot:
            argument, flipped = argument.args[1] - argument.args[0], not flipped
        else:
            return argument, flipped


def _applied(jump: Term, value: Term) -> Term:
    return value.apply(jump.op, 0) if jump.op in COMPARISONS else value.apply(jump.op)


def is_continuous(jump: Term, terms: Sequence[Term]) -> bool:
    """Whether the terms can be seen to have one value on both sides, as `where(x > c, k*(x - c), 0)` has."""
    if jump.op in STAIRS:
        return False
    graph = jump.graph
    left, right = (*jump.args, graph.term(0))[:2]
    sides = [_applied(jump, graph.term(value)) for value in (-1, 0, 1)]
    # One element is on the threshold, not its neighbours: so look at what is between array operations.
    mixing = [term for term in graph.below(terms) if term.op in ARRAY_OPERATIONS] if jump.shape else []
    terms, kept = [*terms, *(arg for term in mixing for arg in term.args)], {term: term for term in mixing}
    for surface in ({left: right}, {right: left}):
        if next(iter(surface)).constant is None:
            found = [graph.substituted(terms, kept | surface | {jump: side}) for side in sides]
            if found[0] == found[1] == found[2]:
                return True
    return False


@dataclass
class Finder:
    """`clocks` are the leaves that change within a step but are no states."""

    flow: Flow
    clocks: Collection[str]
    switches: list[Switch] = field(default_factory=list)
    untracked: list[Term] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # Where each switch was written, if the field reads it.

    def varies(self, term: Term) -> bool:
        return self.flow.moves(term) or not self.flow.graph.leaves(term).isdisjoint(self.clocks)

    def is_of_time(self, term: Term) -> bool:
        return "t" in self.flow.graph.leaves(term) and not self.flow.moves(term)

    def matters(self, jump: Term, terms: Sequence[Term]) -> bool:
        """A kink in a state is left to the step control. One in time could hide a whole pulse from it."""
        return self.varies(jump) and not (self.flow.moves(jump) and is_continuous(jump, terms))

    def locked(self, terms: Sequence[Term]) -> list[Term]:
        graph = self.flow.graph
        jumps = {term for term in graph.below(terms) if term.op in JUMPS and self.matters(term, terms)}
        inner = set(graph.below(jumps))

        def rule(term: Term, args: list[Term]) -> Term | None:
            if term.op in KINKS and (term in inner or self.is_of_time(term)):
                return self.choice(term, args) if any(map(self.varies, args)) else None
            if term.op == "interp" and self.varies(args[0]) and (term in inner or self.is_of_time(args[0])):
                return self.segment(term, *args)
            if term in inner and args and self.varies(args[0]):
                self.pace(term, args[0])
            if term.op in JUMPS and term in inner and any(map(self.varies, args)):
                return self.lock(args[0].apply(term.op, *args[1:]), term)
            return None

        return graph.rewritten(terms, rule)

    def note_exhaustion(self, terms: Sequence[Term]) -> None:
        """A step ends where a power uses up its base, and the event's derivative clears the base's own."""
        keys, graph = list(self.keys), self.flow.graph
        for base in filter(None, [drained_by(self.flow, term) for term in graph.below(terms)]):
            if not any(part.op in JUMPS for part in graph.below([base])):
                self.lock(base > 0, None)
        self.keys[:] = keys

    def choice(self, term: Term, args: list[Term]) -> Term | None:
        """`abs`, `min` or `max` as a `where`. A tie goes to a constant, as they have it."""
        if term.op == "abs":
            test, a, b = args[0] < 0, args[0], -args[0]
        else:
            a, b = args if args[0].constant is None else args[::-1]
            test = a <= b if term.op == "max" else a >= b
        locked = self.lock(test, None)
        return None if locked is None else locked.choose(b, a)

    def pace(self, term: Term, argument: Term) -> None:
        """Steps end at the extrema of a wave or of a square inside a condition, so none spans a pulse."""
        if term.op in _EXTREMA:
            self.lock((argument / math.pi + _EXTREMA[term.op]).apply("floor"), None)
        elif term.op == "^" and (term.args[1].constant or 1) % 2 == 0 and not self.flow.moves(argument):
            self.lock(argument > 0, None)

    def segment(self, term: Term, x: Term, ys: Term) -> Term | None:
        """A lookup table as the line of one segment, whose number is a stair. The outer two are level."""
        graph, knots = self.flow.graph, term.step.detail.options[0].values
        span, count = knots[-1] - knots[0], len(knots)
        points = graph.table(np.array([knots[0] - span, *knots, knots[-1] + span]))
        numbers = graph.table(np.array([-0.5, *range(count), count - 0.5]))
        position = Term(graph, Arrays(graph).interp(x.slot, points, numbers))
        if (number := self.lock(position.apply("floor"), None)) is None:
            return None
        middle = Term(graph, Arrays(graph).interp((number + 0.5).slot, numbers, points))
        return term.on(middle, ys) + term.on(middle, ys, op="interp_slope") * (x - middle)

    def is_opaque(self, part: Term) -> bool:
        """Whether a condition that is made of it has no rate, or no single time at which it changes."""
        return (part.op == "network" or (part.op in JUMPS and bool(part.shape))) and self.varies(part)

    def lock(self, jump: Term, written: Term | None) -> Term | None:
        graph, stairs = self.flow.graph, jump.op in STAIRS
        if any(map(self.is_opaque, graph.below([jump]))):
            self.untracked += filter(None, [written])
            return None
        argument, flipped = (jump.args[0], False) if stairs else _argument(jump)
        if not self.varies(argument):
            return None
        value = self.mode_of(argument, stairs)
        if argument.step.singular:  # A NaN stays one.
            value = argument.equals(argument).select(value, math.nan)
        return _applied(jump, -value if flipped else value)

    def mode_of(self, argument: Term, stairs: bool) -> Term:
        graph = self.flow.graph
        for switch in self.switches:
            if (switch.argument, switch.stairs) == (argument, stairs):
                return switch.mode
        self.keys.append(graph.keys[-1])
        self.switches.append(Switch(argument, graph.leaf(f"mode({len(self.switches)})"), stairs))
        return self.switches[-1].mode
