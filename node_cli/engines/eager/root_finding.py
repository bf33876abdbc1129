"""Event location: the first zero of each condition on a step's dense output.

A change of sign is looked for among the nodes and the extrema of the polynomial through them, always in the
condition's own values. See "Finding events" in docs/numerics.md.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.polynomial import chebyshev

from node_cli.ode.problem import Floats, Ints
from node_cli.ode.rules import NODES, ROOT_ITERATIONS, TO_CHEBYSHEV, Precision
from node_cli.ode.system import GUARD

# Rows and fractions of their steps -> a column for each condition.
Conditions = Callable[[Ints, Floats], Floats]


@dataclass(frozen=True)
class Roots:
    theta: Floats  # (rows, conditions); inf where there is none.
    amplitude: Floats  # Each condition's largest magnitude in the step.
    surface_band: Floats  # As given, but zero where the trajectory has left the surface.
    departure: Floats  # From its surface: 1 or -1 if monotonic, else 0. NaN if it was not on it.


def find_roots(conditions: Conditions, directions: Ints, surface_band: Floats, precision: Precision) -> Roots:
    """A long step can hide a guard's root among many, so the part before the first root is searched again."""
    found = _search(conditions, directions, surface_band, precision)
    first = found.theta.min(1)
    later = (directions == GUARD) & (found.theta > first[:, None])
    if len(cut := np.flatnonzero(later.any(1) & (first > 0))):

        def before_first(rows: Ints, theta: Floats) -> Floats:
            return np.where(later[cut[rows]], conditions(cut[rows], theta * first[cut[rows]]), 1.0)

        again = _search(before_first, directions, np.zeros((len(cut), len(directions))), precision)
        found.theta[cut] = np.minimum(found.theta[cut], again.theta * first[cut, None])
    return found


def _search(conditions: Conditions, directions: Ints, surface_band: Floats, precision: Precision) -> Roots:
    """A condition that starts on its surface is measured from there, so leaving it is no crossing."""
    count, width = surface_band.shape
    samples = conditions(np.repeat(np.arange(count), len(NODES)), np.tile(NODES, count))
    samples = samples.reshape(count, len(NODES), width).transpose(0, 2, 1)
    on_surface = np.abs(samples[..., 0]) <= surface_band
    on_surface &= directions != GUARD
    broken = (directions == GUARD) & (samples[..., 0] <= 0)
    level = np.where(on_surface, samples[..., 0], 0.0)
    samples = samples - level[..., None]
    amplitude = np.abs(samples).max(-1)
    samples[..., -1] = np.where(
        np.abs(samples[..., -1]) <= precision.same_time * amplitude, 0.0, samples[..., -1]
    )
    series = samples @ TO_CHEBYSHEV.T
    # A Chebyshev series has no zero if its constant term outweighs the rest; 1.5 allows for its own error.
    may_cross = np.abs(series[..., 0]) <= 1.5 * np.abs(series[..., 1:]).sum(-1)
    theta = np.where(broken, 0.0, np.inf)
    rows, which = np.nonzero(may_cross & ~broken & (amplitude > 0) & np.isfinite(amplitude))
    if len(rows):

        def value(pairs: Ints, at: Floats) -> Floats:
            all_conditions = conditions(rows[pairs], at)
            return all_conditions[np.arange(len(pairs)), which[pairs]] - level[rows[pairs], which[pairs]]

        brackets = _brackets(value, samples[rows, which], series[rows, which], directions[which])
        theta[rows, which] = _refine_roots(value, brackets, precision)
    changes = np.diff(samples)
    departure = 1.0 * (changes >= 0).all(-1) - (changes <= 0).all(-1)
    departure = np.where(on_surface, departure, np.nan)
    return Roots(theta, amplitude, np.where(on_surface, surface_band, 0.0), departure)


def _extrema(series: Floats) -> Floats:
    slope = chebyshev.chebder(series)
    roots = chebyshev.chebroots(chebyshev.chebtrim(slope, 1e-13 * np.abs(slope).max()))
    real = (roots.real[roots.imag == 0] + 1) / 2
    return real[(real > 0) & (real < 1)]  # type: ignore[no-any-return]


def _brackets(value: Conditions, samples: Floats, series: Floats, directions: Ints) -> Floats:
    """For each pair: fractions a and b around its first crossing, and the values there. Else infinities."""
    turns = [_extrema(coefficients) for coefficients in series]
    owners = np.repeat(np.arange(len(turns)), [len(points) for points in turns])
    at_turns = value(owners, np.concatenate(turns)) if len(owners) else np.zeros(0)
    brackets = np.full((len(turns), 4), np.inf)
    for pair, direction in enumerate(directions):
        points = sorted(zip([*NODES, *turns[pair]], [*samples[pair], *at_turns[owners == pair]], strict=True))
        for (a, before), (b, after) in pairwise(points):
            if (before < 0 <= after and direction >= 0) or (before > 0 >= after and direction <= 0):
                brackets[pair] = a, b, before, after
                break
    return brackets


def _refine_roots(value: Conditions, brackets: Floats, precision: Precision) -> Floats:
    """The Illinois method. It returns the later end of the bracket, where the sign has already changed."""
    a, b, at_a, at_b = brackets.T
    side = np.zeros(len(a))
    for _ in range(ROOT_ITERATIONS):
        open_ = np.flatnonzero((at_b != 0) & (a < b * (1 - 4 * precision.epsilon)))
        if not len(open_):
            break
        guess = b[open_] - at_b[open_] * (b[open_] - a[open_]) / (at_b[open_] - at_a[open_])
        guess = np.where((guess > a[open_]) & (guess < b[open_]), guess, (a[open_] + b[open_]) / 2)
        found = value(open_, guess)
        before = np.sign(found) == np.sign(at_a[open_])
        left, right = open_[before], open_[~before]
        a[left], at_a[left], b[right], at_b[right] = (
            guess[before],
            found[before],
            guess[~before],
            found[~before],
        )
        at_b[left[side[left] < 0]] /= 2
        at_a[right[side[right] > 0]] /= 2
        side[left], side[right] = -1, 1
    return b  # type: ignore[no-any-return]
