"""The hidden states of a field's switches: how long they hold, and what they become.

A guard is above zero while its switch's mode holds. See "Switches" in docs/numerics.md.
"""

from collections.abc import Collection, Mapping, Sequence

from node_cli.expressions.algebra import Term
from node_cli.expressions.rates import magnitude
from node_cli.expressions.roots import Flow, continued, with_roots_at_zero
from node_cli.expressions.sliding import LockedField
from node_cli.expressions.switches import Finder, Switch

EPSILON, TINY = "epsilon()", "tiny()"  # Leaves for the dtype's precision, and its least normal number.
Values = dict[Term, Term]  # Leaf -> what replaces it.


def leaf_of_slope(name: str) -> str:
    return f"slope({name})"


def leaf_of_coefficient(name: str, power: int) -> str:
    return f"coefficient({name}, {power})"


def leaf_before(state: str) -> str:
    """A state as it was before an event's action."""
    return f"before({state})"


def _inside(switch: Switch, value: Term, mode: Term) -> Term:
    """How far a value is inside the range that a mode stands for. A threshold's own range is one point."""
    if switch.stairs:
        low, high = mode.apply("floor"), mode.apply("ceil")
        return (value - low).apply("min", high - value)
    return mode.equals(0).select(-abs(value), mode.apply("sign") * value)


class Modes:
    def __init__(self, flow: Flow, inputs: Sequence[str], terms: int) -> None:
        """Between two rows of the data, each input is a polynomial with this many `terms`."""
        self.flow, self.graph = flow, flow.graph
        graph, interpolated = flow.graph, inputs if terms > 1 else ()
        finder = Finder(flow, ["t", *interpolated])
        slopes = finder.locked(list(flow.slopes.values()))
        finder.note_exhaustion(list(flow.slopes.values()))
        self.untracked, self.keys, found = finder.untracked, finder.keys, finder.switches
        read = graph.leaves(*(each.argument for each in found))
        self.inputs = [name for name in inputs if name in read]
        # Copies of their coefficients show when a new row has changed them.
        coefficients = [leaf_of_coefficient(name, power) for name in self.inputs for power in range(terms)]
        self.copies = {graph.leaf(name): graph.leaf(f"copy({name})") for name in coefficients}
        # A step goes past a switch before it is cut there, and its branch may have no value on that side.
        beyond = graph.any(_inside(each, each.argument, each.mode) < 0 for each in found)
        locked = Flow(graph, dict(zip(flow.slopes, slopes, strict=True)), flow.trained)
        parts = with_roots_at_zero(locked, [*slopes, *(each.argument for each in found)])
        parts = continued(flow, parts, beyond)
        self.switches = [
            Switch(argument, each.mode, each.stairs)
            for argument, each in zip(parts[len(slopes) :], found, strict=True)
        ]
        clock_rates = {name: graph.leaf(leaf_of_slope(name)) for name in interpolated}
        self.locked = LockedField(flow, parts[: len(slopes)], clock_rates)
        numbered = list(enumerate(self.switches))
        self.slack = {each: graph.leaf(f"slack({i})") for i, each in numbered}
        self.sliding = {
            each: graph.leaf(f"sliding({i})") for i, each in numbered if self.locked.can_slide(each)
        }
        self.mixture = self.locked.mixture(self.sliding)
        self.hidden = [
            *self.copies.values(),
            *(each.mode for each in self.switches),
            *self.slack.values(),
            *self.sliding.values(),
        ]

    @property
    def leeway(self) -> Term:
        """By which a share may pass 0 or 1, so that one that rests there does not end the slide."""
        return self.graph.leaf(EPSILON).apply("sqrt")

    def field(self) -> list[Term]:
        return [*self.mixture.slopes, *[self.graph.term(0)] * len(self.hidden)]

    @property
    def inputs_changed(self) -> Term:
        return self.graph.any(~source.equals(copy) for source, copy in self.copies.items())

    def guards(self) -> list[Term]:
        """That of the inputs comes first, and has no slope: a row's time has no derivative."""
        return [
            *([self.inputs_changed.select(-1, 1)] if self.copies else []),
            *map(self.guard, self.switches),
        ]

    def actions(self) -> list[list[Term]]:
        """For each guard. Switches that coincide go one at a time, so that each gets its own derivative."""
        of_inputs = [self.after([], {}, new_row=True)] if self.copies else []
        return [*of_inputs, *(self.after([switch], {}) for switch in self.switches)]

    def distance(self, switch: Switch) -> Term:
        return _inside(switch, switch.argument, switch.mode) + self.slack[switch]

    def guard(self, switch: Switch) -> Term:
        distance = self.distance(switch)
        # An argument that rested on its threshold leaves with no speed, so that time gets no slope.
        guard = switch.mode.equals(switch.nearest(switch.mode)).select((distance > 0).select(1, -1), distance)
        if switch in self.sliding:  # Nor does the end of a slide, where the field is continuous.
            slides = self.sliding[switch] > 0.5
            room = (~slides).apply("gate", self.room(self.mixture.shares[switch]) + self.leeway)
            guard = slides.choose(self.mixture.attracts[switch].choose(room, -1), guard)
        return (abs(guard) < 1 / self.graph.leaf(TINY)).choose(guard, 1) if guard.step.singular else guard

    @staticmethod
    def room(share: Term) -> Term:
        return share.apply("min", 1 - share)

    def initial(self) -> list[Term]:
        no = self.graph.term(0)
        values = dict.fromkeys(self.hidden, no) | {copy: source for source, copy in self.copies.items()}
        for switch in self.switches:
            # It starts on the side that it is leaving, so that the time of a switch at the start has a slope.
            early = not self.flow.moves(switch.argument) and self.flow.is_trained(switch.argument)
            values |= self.decision(switch, values, no, no, -1 if early else 1)
        return [values[leaf] for leaf in self.hidden]

    def after_action(self) -> list[Term]:
        """Of one of the user's events."""
        return self.after([], {self.graph.leaf(n): self.graph.leaf(leaf_before(n)) for n in self.flow.slopes})

    def after(self, fired: Collection[Switch], before: Values, new_row: bool = False) -> list[Term]:
        """Each switch in turn is decided again if it fired, if it slides, or if its argument has jumped."""
        graph, no = self.graph, self.graph.term(0)
        values = {copy: source for source, copy in self.copies.items() if new_row}
        for switch in self.switches:
            (value,) = self.given([switch.argument], values)
            earlier, distance = self.given([switch.argument, self.distance(switch)], before)
            jumped = no if earlier == value else ~earlier.equals(value)
            if new_row and not graph.leaves(switch.argument).isdisjoint(self.inputs):
                jumped |= self.inputs_changed
            slid = self.sliding.get(switch, no) > 0.5
            if (due := jumped | slid | float(switch in fired)) != no:
                crossed = (distance <= 0) & float(switch in fired)
                decided = self.decision(switch, values, crossed & ~jumped, slid & ~jumped)
                values |= {leaf: due.select(new, leaf) for leaf, new in decided.items()}
        return [values.get(leaf, leaf) for leaf in self.hidden]

    def decision(self, switch: Switch, values: Values, crossed: Term, slid: Term, sense: int = 1) -> Values:
        """Its hidden states. Off the threshold the argument's side decides, and on it the argument's rate."""
        graph, tiny = self.graph, self.graph.leaf(TINY)
        value, size = self.given([switch.argument, magnitude(switch.argument)], values)
        rounding = (size < 1 / tiny).select(size, 0) * graph.leaf(EPSILON) * 2
        threshold = switch.nearest(value)
        there, on = values | {switch.mode: threshold}, (abs(value - threshold) <= rounding) | slid
        heading, new = self.heading(switch, there) * sense, {}
        if switch in self.sliding:
            holds, heading = self.slide(switch, there, heading)
            slides = holds & (on | crossed)
            on, heading = on | slides, slides.select(0, heading)
            new[self.sliding[switch]] = slides.select(1, 0)
        new[switch.mode] = mode = on.select(threshold + heading * 0.5, switch.side_of(value))
        outside = (-_inside(switch, value, mode)).apply("max", 0)
        return new | {self.slack[switch]: on.select(outside + rounding * 2, 0) + tiny}

    def heading(self, switch: Switch, values: Values) -> Term:
        """The sign of the argument's rate, with the equations as they are written on the threshold."""
        flags = self.sliding | ({switch: self.graph.term(0)} if switch in self.sliding else {})
        (rate,) = self.given([self.locked.rate(switch.argument, self.locked.mixture(flags).slopes)], values)
        return (rate > 0) - (rate < 0)

    def slide(self, switch: Switch, values: Values, heading: Term) -> tuple[Term, Term]:
        """Whether both sides push toward the threshold, and else the side to which the trajectory leaves."""
        mixture = self.locked.mixture(self.sliding | {switch: self.graph.term(1)})
        share, attracts = self.given([mixture.shares[switch], mixture.attracts[switch]], values)
        holds = attracts & (self.room(share) + self.leeway * 0.5 >= 0)
        return holds, (attracts & (self.room(share) < 0)).select((share > 0.5).select(1, -1), heading)

    def given(self, terms: Sequence[Term], values: Mapping[Term, Term]) -> list[Term]:
        return self.graph.rewritten(terms, lambda term, _: values.get(term))
