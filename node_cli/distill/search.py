"""Finds the formula of least loss for each number of terms, and chooses among those sizes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from node_cli.distill.refit import Candidate, Refitter
from node_cli.distill.subsets import Regression, Subset
from node_cli.phases import phase
from node_cli.training.quantities import observed_quantities
from node_cli.training.simulation import Simulation

_IMPROVEMENT_RATIO, _IMITATION_TOLERANCE, _SIZES_AHEAD = 0.999, 1e-3, 3
_FEWEST_INDEPENDENT, _LEAST_ODDS, _SHARE_OF_GAIN = 30, 20, 0.01
Front = dict[int, Candidate]  # By the number of terms.
Chooser = Callable[[Front], Candidate]


class Search:
    """Stepwise selection of terms, scored by the loss through the solver.

    Each size starts from the subset that best fits the networks' outputs (`imitation`). Terms are then added,
    dropped and swapped as the Gauss-Newton model suggests, and a change is kept if its refit lowers the loss.
    """

    def __init__(self, refitter: Refitter, imitation: Regression, trained: Tensor) -> None:
        self.refitter, self.imitation, self.trained = refitter, imitation, trained
        self.front: Front = {}
        self.tried: dict[Subset, float] = {}
        self.unexplored: set[int] = set()

    def run(self, largest: int, choose: Chooser | None) -> Front:
        """Try each size up to `largest`.

        With `choose`, stop once the subset reproduces the networks and is `_SIZES_AHEAD` terms larger than
        the chosen formula.
        """
        subset: Subset = frozenset()
        for size in range(largest + 1):
            with phase(f"Fitting formulas of {size} terms, of at most {largest}"):
                self.consider(subset)
                self.unexplored |= {size - 1} & set(self.front)
                while self.unexplored:
                    self.explore(self.front[min(self.unexplored)], size)
            imitated = self.imitation.error(subset) <= _IMITATION_TOLERANCE * self.imitation.error(
                frozenset()
            )
            if choose and self.front and imitated and size >= len(choose(self.front).terms) + _SIZES_AHEAD:
                break
            subset = self.imitation.swap_while_better(self.imitation.add_best(subset))
        return dict(sorted(self.front.items()))

    def explore(self, current: Candidate, largest: int) -> None:
        self.unexplored.discard(len(current.terms))
        if (model := self.refitter.linearised(current)) is None:
            return
        neighbours = [current.terms, *([model.drop_worst(current.terms)] if current.terms else [])]
        neighbours += [model.add_best(current.terms)] if len(current.terms) < largest else []
        for subset in dict.fromkeys([*neighbours[1:], *map(model.swap_while_better, neighbours)]):
            if subset != current.terms:
                self.consider(subset, self.refitter.placed(subset, current.x, model.coefficients(subset)))

    def consider(self, subset: Subset, *others: Candidate) -> None:
        imitating = self.refitter.placed(subset, self.trained, self.imitation.coefficients(subset))
        start = min((imitating, *others), key=lambda each: each.loss)
        if not start.loss < self.tried.get(subset, math.inf):
            return
        fitted, known = self.refitter.refitted(start), self.front.get(len(subset))
        self.tried[subset] = fitted.loss
        if known is None or fitted.loss < known.loss - (1 - _IMPROVEMENT_RATIO) * abs(known.loss):
            self.front[len(subset)] = fitted
            self.unexplored.add(len(subset))


@dataclass(frozen=True)
class Evidence:
    """The Bayesian information criterion, with prior odds of 1 in max(`library`, 20) for each term."""

    samples: float  # The effective sample size: see `independent_samples`.
    library: int
    power: float  # 2 if the loss is a mean of squares, 1 if of magnitudes.
    floor: float  # A loss below this is the solver's error, which a term gets no credit for fitting.

    def cost(self, candidate: Candidate) -> float:
        misfit = 2 / self.power * self.samples * math.log(max(candidate.loss, self.floor, 1e-300))
        return misfit + len(candidate.terms) * math.log(self.samples * max(self.library, _LEAST_ODDS) ** 2)


def independent_samples(simulation: Simulation, scored: int) -> float:
    """The effective sample size n (1 - r) / (1 + r) of residuals with lag-1 autocorrelation r.

    A wrong model has correlated residuals, and counting them as independent would favour too many terms.
    """
    r = max(0.0, float(np.mean([r for r, _ in serial_correlation(simulation)] or [0])))
    return max(scored * (1 - r) / (1 + r), min(scored, _FEWEST_INDEPENDENT))


def serial_correlation(simulation: Simulation) -> Iterator[tuple[float, int]]:
    """For each column or array, the lag-1 autocorrelation in time of its residuals, and their number."""
    timeline = simulation.timeline
    errors = simulation.observables - timeline.columns(timeline.model.observation.names)
    for _, positions, _ in observed_quantities(timeline.model):
        lagged, size, count = 0.0, 0.0, 0
        for column in errors.T[positions]:
            known = np.isfinite(column) & ~timeline.skipped
            values, together = column[known], np.diff(timeline.owner[known]) == 0
            lagged += (values[1:] * values[:-1])[together].sum()
            size, count = size + values @ values, count + len(values)
        if size > 0:
            yield float(lagged / size), count


def nearly_as_good(front: Front, network_loss: float) -> Candidate:
    """The smallest formula with 99% of the possible improvement. An objective has no likelihood for BIC."""
    losses = [each.loss for each in front.values()]
    best = max(min(losses), network_loss)
    enough = best + _SHARE_OF_GAIN * max(front[min(front)].loss - best, 0)
    return next(front[size] for size in sorted(front) if front[size].loss <= enough)
