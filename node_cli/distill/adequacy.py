"""Whether the formula that was chosen fits at all. The best of a library can still be far from the truth."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from node_cli.data.dataset import SPLITS, TRAIN
from node_cli.diagnostic import Code, Diagnostic
from node_cli.distill.search import serial_correlation
from node_cli.training.quantities import observed_quantities
from node_cli.training.simulation import Simulation

_WORSE_ON_TRAINING, _WORSE_ON_HELD_OUT, _FAR_WORSE = 1.5, 2.0, 5.0  # Ratios of errors.
_NEGLIGIBLE, _MUCH = 1e-4, 0.2  # Errors, as shares of a column's standard deviation.
_SIGNIFICANT = 2.33  # Standard errors of an autocorrelation: 1%, one-sided.
_WELL_ABOVE_NOISE = 2.0
_LEAST_SHARE_OF_GAIN = 0.9
_OTHER_TERMS = (
    "Add the terms that you expect with --term, such as 'x^2/(1 + x^2)', 'exp(-x)' or 'sin(x)', or raise "
    "--degree or --size. To fit constants inside a term, write it into the equations with parameters."
)


@dataclass(frozen=True)
class Errors:
    loss: float  # On the training rows, with no penalty.
    rmse: dict[tuple[str, str], float]  # By column or array, and split.

    @classmethod
    def of(cls, loss: float, simulation: Simulation) -> "Errors":
        """Where a trajectory failed, the RMSE is NaN."""
        timeline, groups = simulation.timeline, observed_quantities(simulation.timeline.model)
        data, rmse = timeline.columns(timeline.model.observation.names), {}
        for (split, title), (name, positions, _) in product(enumerate(SPLITS), groups):
            cells = np.ix_((timeline.split == split) & ~timeline.skipped, positions)
            if len(errors := (simulation.observables[cells] - data[cells])[~np.isnan(data[cells])]):
                with np.errstate(over="ignore"):
                    rmse[name, title] = math.sqrt(np.mean(errors**2))
        return cls(loss, rmse)


@dataclass(frozen=True)
class Misfit:
    """How a formula's residuals on the training rows compare with the data."""

    spreads: dict[str, float]  # Each column's standard deviation.
    correlation: float  # Of neighbouring residuals, in the column where it is highest.
    patterned: bool  # Whether that is more than chance.

    @classmethod
    def of(cls, simulation: Simulation) -> "Misfit":
        timeline = simulation.timeline
        data = timeline.columns(timeline.model.observation.names)[~timeline.skipped]
        columns = {name: data[:, positions] for name, positions, _ in observed_quantities(timeline.model)}
        spreads = {name: float(np.nanstd(x)) for name, x in columns.items() if np.isfinite(x).any()}
        found = list(serial_correlation(simulation))
        patterned = any(r * math.sqrt(count) > _SIGNIFICANT for r, count in found)
        return cls(spreads, max((r for r, _ in found), default=0.0), patterned)

    def exceeds_noise(self, factor: float) -> bool:
        """The residuals' differences put 1 - r of their variance down to noise, at autocorrelation r."""
        return self.patterned and 1 - self.correlation < factor**-2


@dataclass(frozen=True)
class Comparison:
    """A formula against the networks that it replaces."""

    network: Errors
    formula: Errors
    losses: dict[int, float]  # The least that each number of terms reached.
    misfit: Misfit | None  # None for an objective, which has no residuals.
    power: int  # 2 if the loss is a mean of squares, 1 if of magnitudes.
    can_fit_noise: bool  # Whether the networks have so many weights that their loss may be below the noise.
    whole: bool  # Whether whole trajectories are fitted. On segments, a right formula may drift from them.

    def finding(self) -> Diagnostic | None:
        """A warning if the formula does not fit, and advice if the networks only seem to fit better."""
        if fault := next(self._faults(), None):
            better = [size for size, loss in self.losses.items() if self._is_close(loss)]
            if better and not self._is_close(self.formula.loss):
                fix = f"Use --size {better[0]}, which comes close to the network."
                return Diagnostic(Code.POOR_FIT, f"This formula does not fit: {fault}.", fix, "warning")
            message = f"No formula fits. The one written falls short: {fault}."
            return Diagnostic(Code.POOR_FIT, message, _OTHER_TERMS, "warning")
        if self.misfit and self._worse_on_training(self.misfit) and not self._held_out():
            message = (
                f"The formula has {_times(self._ratio(self.formula.loss))} the network's error, but its "
                "residuals are mostly noise, so the network has probably fitted that."
            )
            return Diagnostic(Code.POOR_FIT, message, "To tell, train with dataset.validation.", "advice")
        return None

    def _faults(self) -> Iterator[str]:
        misfit = self.misfit
        if misfit is None:
            if not self._is_close(self.formula.loss):
                yield f"its loss is {self.formula.loss:.4g}, and the network's is {self.network.loss:.4g}"
            return
        if self._worse_on_training(misfit) and not self._network_fitted_noise(misfit):
            yield f"it has {_times(self._ratio(self.formula.loss))} the network's error"
        if not self.whole:
            return
        for column, split in self._held_out():
            error, before = self.formula.rmse[column, split], self.network.rmse[column, split]
            if math.isnan(error):
                yield f"it cannot be solved on the {split} data"
            if error > max(_WORSE_ON_HELD_OUT * before, _NEGLIGIBLE * misfit.spreads.get(column, 0.0)):
                yield f"its {split} error in {column} is {error:.3g}, and the network's is {before:.3g}"
        if misfit.exceeds_noise(_WELL_ABOVE_NOISE) and (share := self._share(misfit)) > _MUCH:
            yield f"its residuals are patterned, and {share:.0%} of the data's spread"

    def _network_fitted_noise(self, misfit: Misfit) -> bool:
        """A weak pattern does not rule it out: a noisy first sample leaves one under a right formula."""
        far_worse = misfit.patterned and self._ratio(self.formula.loss) > _FAR_WORSE
        return self.can_fit_noise and not far_worse and not misfit.exceeds_noise(_WORSE_ON_TRAINING)

    def _held_out(self) -> list[tuple[str, str]]:
        scored = (key for key, error in self.network.rmse.items() if math.isfinite(error))
        return [(column, split) for column, split in scored if split != SPLITS[TRAIN]]

    def _share(self, misfit: Misfit) -> float:
        """The largest error on the training rows, as a share of its column's standard deviation."""
        errors = (
            (self.formula.rmse.get((name, SPLITS[TRAIN]), 0.0), x) for name, x in misfit.spreads.items()
        )
        return max((error / spread for error, spread in errors if spread), default=math.inf)

    def _ratio(self, loss: float) -> float:
        return float((loss / self.network.loss) ** (1 / self.power)) if self.network.loss > 0 else math.inf

    def _worse_on_training(self, misfit: Misfit) -> bool:
        return not self._is_close(self.formula.loss) and not self._share(misfit) <= _NEGLIGIBLE

    def _is_close(self, loss: float) -> bool:
        if self.misfit:
            return self._ratio(loss) <= _WORSE_ON_TRAINING
        gain = max(self.losses[min(self.losses)] - self.network.loss, 0.0)
        return loss <= self.network.loss + (1 - _LEAST_SHARE_OF_GAIN) * gain


def _times(ratio: float) -> str:
    return f"{ratio:.1f} times" if ratio < 10 else f"{ratio:,.0f} times"
