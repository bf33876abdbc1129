"""The field of an equations model, which can lock its switches."""

from functools import cached_property
from itertools import product

from node_cli.expressions.algebra import Term
from node_cli.expressions.modes import EPSILON, TINY, Modes, leaf_before, leaf_of_coefficient, leaf_of_slope
from node_cli.expressions.roots import may_be_steep
from node_cli.expressions.switches import JUMPS, KINKS
from node_cli.models.formulas import Formulas, Source, SymbolTable
from node_cli.ode.locking import Locking


class Field(Formulas):
    """As a module, it computes the equations as they are written."""

    def __init__(self, symbols: SymbolTable) -> None:
        written = list(symbols.equations.values())
        super().__init__(symbols.program(written, "flow"), symbols.sources("flow"), symbols, written)

    @cached_property
    def modes(self) -> Modes | None:
        steps = [step for _, step in self.program.live]
        exponents = [self.program.instructions[step.args[1]] for step in steps if step.op == "^"]
        steep = any(may_be_steep(each.detail if each.op == "constant" else None) for each in exponents)
        if not steep and not any(step.op in JUMPS or step.op in KINKS for step in steps):
            return None
        return Modes(self.symbols.flow(), self.layout.inputs, self.layout.terms)

    def locking(self) -> Locking | None:
        return self._locking

    @cached_property
    def _locking(self) -> Locking | None:
        modes, symbols = self.modes, self.symbols
        if modes is None or not modes.switches:
            return None
        states = [
            *symbols.states,
            *(leaf.step.detail for leaf in modes.hidden),
            *map(leaf_before, symbols.states),
        ]
        coefficients = product(self.layout.inputs, range(self.layout.terms))
        sources: dict[str, Source] = {
            **symbols.sources("flow"),
            **{name: ("state", i) for i, name in enumerate(states)},
            **{leaf_of_slope(name): ("slope", i) for i, name in enumerate(self.layout.inputs)},
            **{leaf_of_coefficient(*each): ("coefficient", i) for i, each in enumerate(coefficients)},
            EPSILON: ("eps", 0),
            TINY: ("tiny", 0),
        }

        def function(terms: list[Term]) -> Formulas:
            return Formulas(modes.graph.program(terms), sources, symbols)

        return Locking(
            states=len(symbols.states),
            hidden=len(modes.hidden),
            field=function(modes.field()),
            guards=function(modes.guards()),
            actions=tuple(map(function, modes.actions())),
            initial=function(modes.initial()),
            after_action=function(modes.after_action()),
            after_any=function(modes.after(modes.switches, {}, new_row=True)),
        )
