"""The field of an equations model, which can lock its switches."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

from node_cli.expressions.algebra import Term
from node_cli.expressions.modes import EPSILON, TINY, Modes, leaf_before, leaf_of_coefficient, leaf_of_slope
from node_cli.expressions.roots import may_be_steep
from node_cli.expressions.shapes import Shape
from node_cli.expressions.switches import JUMPS, KINKS
from node_cli.models.formulas import Formulas, Source, SymbolTable
from node_cli.ode.locking import Locking


class Field(Formulas):
    """As a module, it computes the equations as they are written."""

    def __init__(self, symbols: SymbolTable) -> None:
        written = list(symbols.equations.values())
        program = symbols.program(written, "flow", symbols.state_shapes)
        super().__init__(program, symbols.sources("flow"), symbols, written)

    @cached_property
    def modes(self) -> Modes | None:
        steps = [step for _, step in self.program.live]
        exponents = [self.program.instructions[step.args[1]] for step in steps if step.op == "^"]
        steep = any(may_be_steep(each.detail if each.op == "constant" else None) for each in exponents)
        if not steep and not any(step.op in (*JUMPS, *KINKS, "interp") for step in steps):
            return None
        shapes = self.symbols.shapes
        before = {leaf_before(name): shapes[name] for name in self.symbols.states if name in shapes}
        return Modes(
            replace(self.symbols, shapes={**shapes, **before}).flow(), self.layout.inputs, self.layout.terms
        )

    def locking(self) -> Locking | None:
        return self._locking

    @cached_property
    def _locking(self) -> Locking | None:
        modes, symbols = self.modes, self.symbols
        if modes is None or not modes.switches:
            return None
        named = symbols.positions(symbols.states)
        count = sum(map(math.prod, symbols.state_shapes))
        states = {leaf.step.detail: count + i for i, leaf in enumerate(modes.hidden)}
        states |= {leaf_before(name): count + len(modes.hidden) + i for name, i in named.items()}
        coefficients = product(self.layout.inputs, range(self.layout.terms))
        sources: dict[str, Source] = {
            **symbols.sources("flow"),
            **{name: ("state", i) for name, i in states.items()},
            **{leaf_of_slope(name): ("slope", i) for i, name in enumerate(self.layout.inputs)},
            **{leaf_of_coefficient(*each): ("coefficient", i) for i, each in enumerate(coefficients)},
            EPSILON: ("eps", 0),
            TINY: ("tiny", 0),
        }

        def function(terms: list[Term], shapes: Sequence[Shape] = ()) -> Formulas:
            return Formulas(modes.graph.program(terms, shapes), sources, symbols)

        return Locking(
            states=count,
            hidden=len(modes.hidden),
            field=function(modes.field(), symbols.state_shapes),
            guards=function(modes.guards()),
            actions=tuple(map(function, modes.actions())),
            initial=function(modes.initial()),
            after_action=function(modes.after_action()),
            after_any=function(modes.after(modes.switches, {}, new_row=True)),
        )
