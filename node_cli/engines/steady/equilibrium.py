"""The field linearised at some states: Newton's step, the conserved quantities, and stability.

Every array has a leading axis for the trajectories. Nothing here calls a model.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from node_cli.ode.problem import Floats, Ints
from node_cli.ode.rules import BACKWARD_ROUNDINGS

Flags = NDArray[np.bool_]
_LEAST_RESPONSE = 1e-3
_VANISHED = 1e-100  # A slope's unit below this is none, so that dividing by it cannot overflow.
_COMPARABLE = 1e-4  # Of the largest weighted entry. Among those above it, the pivot is the most accurate.


def matvec(matrices: Floats, vectors: Floats) -> Floats:
    return np.asarray(matrices @ vectors[..., None])[..., 0]


def _echelon(rows: Floats, weights: Floats, rounding: float) -> tuple[Floats, Floats]:
    """Gaussian elimination, with a 1 at each row's pivot. Rows of zeros stay.

    The columns will be multiplied by their weights. One that then dwarfs the others is cleared first, or
    every row would be lost in it. That happens to a product of a reaction that has all but stopped.
    """
    rows, pivots, each = rows.copy(), np.zeros_like(rows), np.arange(len(rows))
    left = np.asarray(rows.any(2, keepdims=True))
    for _ in range(left.sum(1).max()):
        rows[np.abs(rows) <= rounding] = 0
        sizes = np.abs(rows) * left
        weighted = sizes * weights[:, None]
        sizes *= weighted >= _COMPARABLE * weighted.max((1, 2), keepdims=True)
        row, column = np.divmod(sizes.reshape(len(rows), -1).argmax(1), rows.shape[2])
        found = sizes[each, row, column] > 0
        pivots[each[found], row[found], column[found]], left[each[found], row[found]] = 1, False
        pivot = rows[each, row] / np.where(found, rows[each, row, column], np.inf)[:, None]
        rows -= left * rows[each, :, column][..., None] * pivot[:, None]
    return rows, pivots


@dataclass(frozen=True)
class Rates:
    """Of the modes that are not conserved. They are zero where there is none."""

    fastest: Floats
    slowest_decay: Floats
    growth: Floats  # Of the mode that grows fastest.
    attracts: Flags  # Whether all decay.


@dataclass(frozen=True)
class Linearised:
    slope: Floats
    jacobian: Floats
    sizes: Floats  # Of each state.
    terms: Floats  # Of each slope: the size of what its parameters add to it, which its rounding follows.
    epsilon: float

    @property
    def rounding(self) -> float:
        return BACKWARD_ROUNDINGS * self.epsilon

    @cached_property
    def _eigenvalues(self) -> NDArray[np.complex128]:
        return np.asarray(np.linalg.eigvals(self.jacobian), np.complex128)

    @cached_property
    def _fastest(self) -> Floats:
        own = np.abs(np.diagonal(self.jacobian, axis1=1, axis2=2))
        return np.asarray(np.maximum(np.abs(self._eigenvalues), own).max(1))

    @cached_property
    def units(self) -> Floats:
        """The sizes, but none far below how much the others' could move it in the fastest mode's time."""
        units, fastest = self.sizes, np.where(self._fastest > 0, self._fastest, np.inf)
        coupling = np.abs(self.jacobian) * (_LEAST_RESPONSE / fastest)[:, None, None]
        for _ in range(units.shape[1]):
            response = (coupling * units[:, None]).max(2)
            if (response <= units).all():
                break
            units = np.maximum(units, response)
        return units

    @cached_property
    def _slope_units(self) -> Floats:
        units = matvec(np.abs(self.jacobian), self.units)
        constant = np.maximum(self.terms, np.abs(self.slope))
        return np.where(units > _VANISHED, units, np.where(constant > _VANISHED, constant, 1))

    @cached_property
    def _svd(self) -> tuple[Floats, Floats, Floats]:
        """With each state and slope in its own unit, so that a slow mode is not taken for a conserved one."""
        left, values, right = np.linalg.svd(
            self.jacobian * self.units[:, None] / self._slope_units[..., None]
        )
        return left.swapaxes(1, 2), values, right.swapaxes(1, 2)

    @cached_property
    def _null(self) -> Flags:
        return self._svd[1] <= self.rounding

    @property
    def nullity(self) -> Ints:
        return np.asarray(self._null.sum(1))

    @cached_property
    def conserves(self) -> Flags:
        """Whether the Jacobian is singular, so that the rest depends on the way to it."""
        return np.asarray(self._null.any(1))

    @cached_property
    def _modes(self) -> Floats:
        """Maps a slope to its part in each mode."""
        return self._svd[0] / self._slope_units[:, None]

    @cached_property
    def _totals(self) -> tuple[Floats, Floats]:
        """The left null vectors in echelon form, and a 1 in each at the slope that the others then imply."""
        rows = self._svd[0] * self._null[..., None]
        return _echelon(rows, self.units / self._slope_units, self.rounding)

    @cached_property
    def kept(self) -> Floats:
        """P, which projects a change of the state onto the part of it that the flow keeps for ever."""
        if not self.conserves.any():
            return np.zeros_like(self.jacobian)
        null, identity = self._null[..., None], np.eye(self.slope.shape[1])
        left = self._totals[0] * (self.units / self._slope_units)[:, None]
        left /= np.where(null, np.abs(left).max(2, keepdims=True), 1)
        right = self._svd[2] * null.swapaxes(1, 2)
        overlap = np.linalg.pinv(np.nan_to_num(left @ right) + identity * ~null, rcond=self.rounding)
        return np.asarray(right @ overlap @ left * self.units[..., None] / self.units[:, None])

    @cached_property
    def inverse(self) -> Floats:
        """G, the group inverse: J's inverse on the modes that are not conserved, and zero on the others."""
        modes, values, right = self._svd
        pseudo = self.units[..., None] * right / np.where(self._null, np.inf, values)[:, None] @ modes
        if not self.conserves.any():
            return np.asarray(pseudo / self._slope_units[:, None])
        # It does not read the implied slopes. One may have a tiny unit, which would magnify P's rounding.
        (totals, pivots), identity = self._totals, np.eye(values.shape[1])
        square = totals @ pivots.swapaxes(1, 2) + identity * ~pivots.any(2, keepdims=True)
        implied = identity - pivots.swapaxes(1, 2) @ np.linalg.solve(square, totals)
        pseudo = pseudo @ implied * ~pivots.any(1, keepdims=True) / self._slope_units[:, None]
        moving = identity - self.kept
        return np.asarray(moving @ pseudo @ moving)

    @cached_property
    def step(self) -> Floats:
        """Newton's, which leaves the conserved quantities as they are."""
        return np.asarray(-matvec(self.inverse, self.slope))

    @cached_property
    def distance(self) -> Floats:
        """To the rest, in units: 0 if the slope is only rounding, and inf if a conserved mode drifts."""
        parts = np.abs(matvec(self._modes, self.slope))
        noise = np.maximum(1, matvec(np.abs(self._modes), self.terms))
        distance = (np.abs(self.step) / self.units).max(1)
        # The null vectors are only right to first order in the distance.
        drifts = self._null & (parts > self.rounding * noise + distance[:, None] ** 2)
        settled = (parts <= 2 * self.epsilon * noise).all(1)
        return np.where(drifts.any(1), np.inf, np.where(settled, 0, distance))

    @cached_property
    def rates(self) -> Rates:
        """Eigenvalues far below a matrix's largest are noise, so the slow modes are read from the inverse."""
        root, inverse = np.sqrt(self.epsilon), np.asarray(np.linalg.eigvals(self.inverse), np.complex128)

        def trusted(values: NDArray[np.complex128]) -> Flags:
            return np.asarray(np.abs(values) > root * np.abs(values).max(1, keepdims=True))

        fast, slow = trusted(self._eigenvalues) & ~self._null.all(1, keepdims=True), trusted(inverse)
        known = np.concatenate([fast, slow], 1)
        modes = np.where(known, np.concatenate([self._eigenvalues, 1 / np.where(slow, inverse, 1)], 1), 0)
        decays = modes.real < -root * np.abs(modes)
        slowest = np.where(decays, -modes.real, np.inf).min(1)
        growth = np.where(modes.real > root * np.abs(modes), modes.real, 0).max(1)
        return Rates(self._fastest, np.nan_to_num(slowest, posinf=0), growth, (decays | ~known).all(1))

    def without(self, states: Flags) -> "Linearised":
        """As if these were constants."""
        jacobian = np.where(states[:, None] | states[..., None], 0, self.jacobian)
        return Linearised(self.slope, jacobian, self.sizes, self.terms, self.epsilon)
