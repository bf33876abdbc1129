"""The moments at which an SBML trigger turns from false to true, as triggers of the language.

A trigger is logic over comparisons, so it changes only where the two sides of one of them meet: on a surface.
Just before, on and just after each surface, its own comparisons have known values. What is left of the
trigger then is the guard: the condition under which the event fires there.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from node_cli.expressions.parser import COMPARISONS, Node
from node_cli.expressions.trees import number
from node_cli.importer import terms
from node_cli.importer.experiment import Experiment
from node_cli.importer.terms import FALSE, TIME, TRUE, ZERO, all_of, compared, denied, minus

BEFORE, ON, AFTER = -1, 0, 1
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_LOGIC: dict[str, Callable[..., Node]] = {"and": all_of, "or": terms.any_of, "not": denied}
# `t > T` holds only after the sample at T. The solver takes times within 1e-12 of each other as one.
_LATER, _LEAST_TIME = 1 + 1e-10, 1e-15
INSTANT = terms.plus(terms.times(number(1e-10), TIME), number(_LEAST_TIME))
_HAIR = number(1e-37)  # With it, a state that starts on a threshold crosses it by leaving.


@dataclass(frozen=True)
class Moment:
    keys: dict[str, Any]  # `at`, or `when` and `direction`.
    guard: Node


class Trigger:
    def __init__(self, condition: Node, true_before_start: bool, experiment: Experiment) -> None:
        self.experiment, self.true_before_start = experiment, true_before_start
        self.times: list[Node] = []
        self.surfaces: list[tuple[Node, ...]] = []
        self.condition = _with_comparisons(self._expanded(condition), self._standard)

    def _expanded(self, node: Node) -> Node:
        """Logic over comparisons, with none of it hidden in a definition or a `where`."""
        if node.op in _LOGIC:
            return _LOGIC[node.op](*map(self._expanded, node.args))
        if node.op == "name" and node.name in self.experiment.define:
            return self._expanded(self.experiment.define[node.name])
        if node.op == "call" and node.name == "where":
            test, a, b = map(self._expanded, node.args)
            return terms.any_of(all_of(test, a), all_of(denied(test), b))
        if node.op not in COMPARISONS:
            return (
                self._expanded(Node("!=", (node, ZERO))) if node.op != "number" else number(node.value != 0)
            )
        sides = [self._unaliased(side) for side in node.args]
        for i, side in enumerate(sides):
            if side.op not in ("number", "name") and terms.is_condition(side):
                side = terms.call("where", side, TRUE, FALSE)
            if side.op == "call" and side.name == "where":
                cases = (
                    compared(node.op, *((sides[0], case) if i else (case, sides[1])))
                    for case in side.args[1:]
                )
                return self._expanded(terms.call("where", side.args[0], *cases))
        return Node(node.op, tuple(sides))

    def _unaliased(self, node: Node) -> Node:
        value = self.experiment.define.get(node.name) if node.op == "name" else None
        if value is None or not self.experiment.varies(value):
            return node
        opens = value.op == "name" or value.name == "where" or terms.is_condition(value)
        return self._unaliased(value) if opens else node

    def _standard(self, comparison: Node) -> Node:
        """As `t op TIME` where it can be, and otherwise with its sides in the order that they first had."""
        op, (a, b) = comparison.op, comparison.args
        if not self._moves(comparison):
            return comparison
        if (timed := self._solved(op, a, b) or self._solved(_MIRRORED[op], b, a)) is not None:
            self.times += [timed.args[1]] if timed.args[1] not in self.times else []
            return timed
        if (b, a) in self.surfaces:
            return Node(_MIRRORED[op], (b, a))
        self.surfaces += [(a, b)] if (a, b) not in self.surfaces else []
        return comparison

    def _moves(self, node: Node) -> bool:
        """Between events."""
        equations = self.experiment.equations
        return any(each == "t" or equations.get(each, ZERO) != ZERO for each in self.experiment.reads(node))

    def _solved(self, op: str, a: Node, b: Node) -> Node | None:
        if self.experiment.varies(b):
            return None
        if a.op not in ("+", "-"):
            return Node(op, (TIME, b)) if self._unaliased(a) == TIME else None
        left, right = a.args
        if a.op == "+":
            return self._solved(op, left, minus(b, right)) or self._solved(op, right, minus(b, left))
        return self._solved(op, left, terms.plus(b, right)) or self._solved(
            _MIRRORED[op], right, minus(left, b)
        )

    def moments(self) -> list[Moment]:
        return [*self.timed_moments(), *(moment for moment in self._on_surfaces() if moment.guard != FALSE)]

    def timed_moments(self) -> list[Moment]:
        return [moment for moment in (*self._at_start(), *self._at_times()) if moment.guard != FALSE]

    def tests_an_instant(self) -> bool:
        return any(node.op in ("==", "!=") and node.args in self.surfaces for node in self.condition.walk())

    def _at_start(self) -> Iterator[Moment]:
        if not self.true_before_start:
            yield Moment({"at": [ZERO]}, self._near(ZERO, ON))

    def _at_times(self) -> Iterator[Moment]:
        for i, time in enumerate(self.times):
            before, on, after = (self._near(time, side) for side in (BEFORE, ON, AFTER))
            first = all_of(*(compared("!=", time, other) for other in self.times[:i]))
            yield Moment({"at": [time]}, all_of(compared(">", time, ZERO), first, on, denied(before)))
            yield Moment({"at": [_just_after(time)]}, all_of(first, after, denied(on)))

    def _near(self, time: Node, side: int) -> Node:
        def value(comparison: Node) -> Node:
            op, (a, b) = comparison.op, comparison.args
            if a != TIME or b not in self.times:
                return comparison
            if side == ON:
                return compared(op, time, b)
            if op in ("==", "!="):
                return number(op == "!=")
            return compared(op[0] + "=" * ((op[0] == ">") == (side == AFTER)), time, b)

        return _with_comparisons(self.condition, value)

    def _on_surfaces(self) -> Iterator[Moment]:
        for surface in self.surfaces:
            distance = minus(*surface)
            for direction, sign in (("up", 1), ("down", -1)):
                before, on, after = (self._beside(surface, sign * side) for side in (BEFORE, ON, AFTER))
                beyond = Node("-" if sign > 0 else "+", (distance, _HAIR))
                yield Moment({"when": distance, "direction": direction}, all_of(on, denied(before)))
                yield Moment({"when": beyond, "direction": direction}, all_of(after, denied(on)))

    def _beside(self, surface: tuple[Node, ...], distance: int) -> Node:
        def value(comparison: Node) -> Node:
            return (
                compared(comparison.op, number(distance), ZERO) if comparison.args == surface else comparison
            )

        return _with_comparisons(self.condition, value)


def _with_comparisons(condition: Node, replacement: Callable[[Node], Node]) -> Node:
    if condition.op in _LOGIC:
        return _LOGIC[condition.op](*(_with_comparisons(part, replacement) for part in condition.args))
    return replacement(condition) if condition.op in COMPARISONS else condition


def _just_after(time: Node) -> Node:
    if time.op == "number":
        return number(float(f"{time.value * _LATER or _LEAST_TIME:.15g}"))
    return terms.plus(terms.times(time, number(_LATER)), number(_LEAST_TIME))
