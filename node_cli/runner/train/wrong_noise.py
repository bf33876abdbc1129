"""wrong-noise: residuals that a likelihood's noise, or `loss.sigma`, does not describe."""

import math
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from node_cli.data.dataset import Floats
from node_cli.diagnostic import Code, Diagnostic, Severity
from node_cli.training.config import LOSSES_WITH_ERRORS, LossConfig
from node_cli.training.likelihood.entries import Entry
from node_cli.training.misfit import Grade
from node_cli.training.quantities import singles
from node_cli.training.review import Review
from node_cli.training.tasks.likelihood import LikelihoodFit
from node_cli.training.uncertainty import Uncertainty, on_bounds

_SIGNIFICANT = 1e-3  # Over all columns, for each of the two tests.
# Factors on the size of the residuals that matter: over the stated noise, under it, and across predictions.
_TOO_LARGE, _TOO_SMALL, _UNEVEN = 1.25, 0.5, 2.0
_FEWEST_IN_A_THIRD = 6
_UNDETERMINED = 10.0  # A standard error over its value, which is then as good as on a bound.
_OVERFITTED, _BADLY_OVERFITTED = 1.1, 1.25  # Factors on a standard error.


def judge_noise(review: Review, errors: Uncertainty, loss: LossConfig) -> Iterator[Diagnostic]:
    if loss.name == "likelihood":
        yield from _of_likelihood(review, errors)
    elif loss.sigma and loss.name in LOSSES_WITH_ERRORS:
        yield from _of_sigma(review, errors, loss)


def _of_sigma(review: Review, errors: Uncertainty, loss: LossConfig) -> Iterator[Diagnostic]:
    """Where the residuals have a pattern, the model is at fault and poor-fit says so."""
    task, found = review.task, review.errors
    if (
        found is None
        or found.inflation != 1
        or review.exact
        or review.grade >= Grade.IMPERFECT
        or not review.near_minimum
    ):
        return
    fitted = task.residuals - errors.freedom if errors.freedom else len(review.x)
    quantities = {each.name: each for each in (*singles(found.names), *(found.quantities or ()))}
    for name in loss.sigma:
        cells = quantities[name].of(found.values)
        if len(cells := cells[np.isfinite(cells)]):
            left = 1 - fitted / len(cells)  # At worst, every trained value goes to fit this column.
            if (factor := _wrong_factor(cells, left, _SIGNIFICANT / len(loss.sigma))) is not None:
                yield _wrong_sigma(name, factor, bool(errors.stderr))


def _wrong_sigma(name: str, factor: float, has_errors: bool) -> Diagnostic:
    """Only advice, since a sigma may be meant as a weight."""
    times = "only " * (factor < 1) + f"{float(f'{factor:.2g}'):g} times"
    message = f"The residuals of {name} are {times} as large as its sigma. That acts as a relative weight"
    message += ", so the standard errors use the observed scatter." if has_errors else "."
    fix = "If it is the noise's sd, check its units and see plots/residuals.png. As a weight it may stay."
    return Diagnostic(Code.WRONG_NOISE, message, fix, "advice", key=f"loss.sigma.{name}")


def _of_likelihood(review: Review, errors: Uncertainty) -> Iterator[Diagnostic]:
    task = review.task
    if (
        not (isinstance(task, LikelihoodFit) and review.near_minimum)
        or (found := task.standardised(review.x)) is None
    ):
        return
    entries, bound = task.measurements.entries, on_bounds(task, review.x)
    fitted = min(task.residuals - errors.freedom if errors.freedom else 0, task.terms)
    left = 1 - fitted / task.terms  # The share of the noise that the fit cannot absorb.
    for entry, estimated in zip(entries, task.noise.is_estimated, strict=True):
        names = {key: task.variables.listed[entry.name_of(key)] for key in entry.estimated}
        for key, i in names.items():
            if bound[i] or errors.stderr.get(entry.name_of(key), 0) > _UNDETERMINED * float(review.x[i]):
                yield _on_bound(entry, key, float(review.x[i]))
        quantiles, predictions = map(entry.quantity.of, (found.quantiles, found.predictions))
        known = np.isfinite(quantiles)
        if entry.distribution.discrete and (least := predictions[known].min(initial=0)) < -0.01:
            message = (
                f"The model gives {entry.quantity.name} a mean of {least:.3g}, and no count can have that."
            )
            fix = "Keep it from falling below zero, with bounds or in its equation."
            yield Diagnostic(Code.POOR_FIT, message, fix, "warning", key=entry.key)
        elif known.any() and review.grade < Grade.POOR and not review.exact and task.inflation == 1:
            level = _SIGNIFICANT / len(entries)
            size = _wrong_size(entry, quantiles[known], left, level, estimated)
            yield from filter(None, [size or _uneven(entry, quantiles[known], predictions[known], level)])
    if (factor := math.sqrt(errors.absorbed)) > _OVERFITTED:
        yield _overfitted(task.terms, factor)


def _on_bound(entry: Entry, key: str, value: float) -> Diagnostic:
    name = entry.quantity.name
    simpler = {"df": ("normal", value > 1), "dispersion": ("poisson", value < 1)}
    severity: Severity = "warning"
    if key in simpler and simpler[key][1]:
        message = (
            f"{entry.name_of(key)} runs to its bound: the noise of {name} is as good as {simpler[key][0]}."
        )
        fix, severity = f"Set {entry.key}.distribution={simpler[key][0]}.", "advice"
    elif key in simpler:
        message = f"{entry.name_of(key)} is on its bound, since {name} has very wild values."
        fix = "See plots/residuals.png, and check the model and the data."
    else:
        message = (
            f"The model fits {name} exactly, so its noise is on a floor and the likelihood has no maximum."
        )
        fix = f"Set {entry.key}.{key} to the noise that you expect, or use loss=mse."
    return Diagnostic(Code.AT_BOUND, message, fix, severity, key=entry.key)


def _wrong_factor(quantiles: Floats, left: float, level: float) -> float | None:
    """Their root mean square, if it is far from 1: by a chi-square test, in Wilson and Hilferty's form."""
    count, square = len(quantiles), float(np.mean(quantiles**2))

    def deviate(ratio: float, degrees: float) -> float:
        return (math.cbrt(ratio) - 1 + 2 / (9 * degrees)) / math.sqrt(2 / (9 * degrees))

    critical, factor = -NormalDist().inv_cdf(level), math.sqrt(square)
    large = factor > _TOO_LARGE and deviate(square, count) > critical
    small = (
        count * left >= 1
        and square / left < _TOO_SMALL**2
        and deviate(square / left, count * left) < -critical
    )
    return factor if large or small else None


def _wrong_size(
    entry: Entry, quantiles: Floats, left: float, level: float, estimated: bool
) -> Diagnostic | None:
    if (factor := _wrong_factor(quantiles, left, level)) is None:
        return None
    name = entry.quantity.name
    if entry.config.distribution == "poisson":
        fix = f"Set {entry.key}.distribution=negative_binomial, or see plots/residuals.png."
    else:
        fix = f"Leave out {entry.key}.{entry.parameter_keys[0]}, so that it is estimated."
        fix = "Widen the bounds of its parameters, or give this column its own." if estimated else fix
    if factor > 1:
        message = (
            f"The residuals of {name} are {factor:.2g} times as large as its noise allows, so the standard "
            "errors are too small."
        )
        return Diagnostic(Code.WRONG_NOISE, message, fix, "warning", key=entry.key)
    message = (
        f"The residuals of {name} are only {factor:.2g} times as large as its noise would make them, so "
        "the standard errors are too large."
    )
    fix = "Check that these are raw counts, and not smoothed." if entry.distribution.discrete else fix
    return Diagnostic(Code.WRONG_NOISE, message, fix, "advice", key=entry.key)


def _uneven(entry: Entry, quantiles: Floats, predictions: Floats, level: float) -> Diagnostic | None:
    """The lowest third of the predictions against the highest, by a rank-sum test of the residuals' sizes."""
    name, third = entry.quantity.name, len(quantiles) // 3
    if third < _FEWEST_IN_A_THIRD:
        return None
    sizes = np.abs(quantiles[np.argsort(np.abs(predictions), kind="stable")])
    low, high = sizes[:third], sizes[-third:]
    wins = np.searchsorted(np.sort(low), high).sum() - third**2 / 2
    factor = float(high.mean() / max(low.mean(), 1e-300))
    significant = abs(wins) > -NormalDist().inv_cdf(level / 2) * third * math.sqrt((2 * third + 1) / 12)
    if not significant or 1 / _UNEVEN < factor < _UNEVEN:
        return None
    times = f"{max(factor, 1 / factor):.2g}" if 0.01 < factor < 100 else "over 100"
    message = (
        f"Beside its stated noise, the residuals of {name} are {times} times larger where it is "
        f"{'high' if factor > 1 else 'low'} than elsewhere. The standard errors do not allow for that."
    )
    fix = f'Use normal noise with a fixed and a proportional part, as in sd: "sqrt(a^2 + (b*{name})^2)".'
    fix = (
        "Try negative_binomial, or add a background to the prediction."
        if entry.distribution.discrete
        else fix
    )
    return Diagnostic(Code.WRONG_NOISE, message, fix, "warning", key=entry.key)


def _overfitted(measurements: int, factor: float) -> Diagnostic:
    """Maximum likelihood divides by n where an unbiased estimate would divide by n - p."""
    message = f"With so many trained values for {measurements} measurements, the fit absorbs " + (
        f"some of the noise. So its estimate is about {factor:.2g} times too small. The standard errors "
        "allow for that, but they are rough."
        if factor < math.inf
        else "all of the noise. So there are no standard errors."
    )
    fix = "Add data, or give the noise's size under loss.noise if it is known."
    return Diagnostic(Code.FEW_SAMPLES, message, fix, "warning" if factor > _BADLY_OVERFITTED else "advice")
