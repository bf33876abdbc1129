"""Filippov's sliding motion: the mixture of both sides' fields that keeps a trajectory on a threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from node_cli.expressions.algebra import Term
from node_cli.expressions.rates import rate
from node_cli.expressions.roots import Flow
from node_cli.expressions.switches import Switch


@dataclass(frozen=True)
class Mixture:
    slopes: list[Term]
    shares: dict[Switch, Term]  # Of the field above each threshold.
    attracts: dict[Switch, Term]  # Whether more of that field makes the argument fall faster.


@dataclass(frozen=True)
class LockedField:
    flow: Flow
    slopes: Sequence[Term]  # They read the modes.
    clock_rates: Mapping[str, Term]

    def rate(self, argument: Term, slopes: Sequence[Term]) -> Term:
        return rate(argument, self.flow.rates(slopes) | dict(self.clock_rates))

    def at(self, modes: Mapping[Term, Term]) -> list[Term]:
        return self.flow.graph.rewritten(self.slopes, lambda term, _: modes.get(term))

    def can_slide(self, switch: Switch) -> bool:
        """Only a condition that changes its own rate can hold a trajectory."""
        return switch.mode.step.detail in self.flow.graph.leaves(self.rate(switch.argument, self.slopes))

    def mixture(self, sliding: Mapping[Switch, Term]) -> Mixture:
        """`sliding` is 1 or 0 for each switch that can. The shares make the rates of those that do zero."""
        graph, switches = self.flow.graph, list(sliding)
        lower = {switch.mode: switch.mode - flag * 0.5 for switch, flag in sliding.items()}
        below = self.at(lower)
        jumps = []
        for switch, flag in sliding.items():
            above = self.at(lower | {switch.mode: switch.mode + flag * 0.5})
            jumps.append([high - low for high, low in zip(above, below, strict=True)])
        along = [dict(zip(self.flow.slopes, jump, strict=True)) for jump in jumps]
        matrix = [[rate(switch.argument, rates) for rates in along] for switch in switches]
        shares = _solve(matrix, [-self.rate(switch.argument, below) for switch in switches])
        slides = graph.any(flag > 0.5 for flag in sliding.values())
        used = [slides.choose(share, 0) for share in shares]
        slopes = [
            slope + graph.total(share * jump[state] for share, jump in zip(used, jumps, strict=True))
            for state, slope in enumerate(below)
        ]
        attracts = {switch: matrix[i][i] < 0 for i, switch in enumerate(switches)}
        return Mixture(slopes, dict(zip(switches, shares, strict=True)), attracts)


def _solve(matrix: list[list[Term]], right: list[Term]) -> list[Term]:
    """Gaussian elimination. A switch that does not slide has a column of zeros, and gets a share of zero."""
    rows, inverses = [[*row, value] for row, value in zip(matrix, right, strict=True)], []
    for i, row in enumerate(rows):
        idle = row[i].equals(0)
        inverses.append(idle.select(0, 1 / idle.select(1, row[i])))
        for other in rows[i + 1 :]:
            factor = other[i] * inverses[i]
            other[:] = [mine - factor * its for mine, its in zip(other, row, strict=True)]
    shares: list[Term] = []
    for i, row in reversed(list(enumerate(rows))):
        known = row[i].graph.total(a * share for a, share in zip(row[i + 1 : -1], shares, strict=True))
        shares.insert(0, (row[-1] - known) * inverses[i])
    return shares
