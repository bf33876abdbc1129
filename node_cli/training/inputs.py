"""An input column as a polynomial for each row, in the time since that row, valid until the next."""

import numpy as np

from node_cli.data.dataset import Floats
from node_cli.models.layout import TERMS


def polynomials(t: Floats, values: Floats, hold: str) -> Floats:
    """Empty cells are passed over. Before the first value and after the last, the input holds still."""
    known = np.flatnonzero(~np.isnan(values))
    latest = np.searchsorted(known, np.arange(len(t)), side="right") - 1
    coefficients = np.zeros((len(t), TERMS[hold]))
    coefficients[:, 0] = values[known[np.maximum(latest, 0)]]
    if hold == "previous":
        return coefficients
    # Two values at one time are a jump, so each stretch between jumps is interpolated by itself.
    for stretch in np.split(known, np.flatnonzero(np.diff(t[known]) == 0) + 1):
        if len(stretch) > 1:
            rows = np.arange(stretch[0], stretch[-1])
            coefficients[rows] = (_linear if hold == "linear" else _cubic)(
                t[stretch], values[stretch], t[rows]
            )
    return coefficients


def _linear(t: Floats, values: Floats, at: Floats) -> Floats:
    interval = np.minimum(np.searchsorted(t, at, side="right"), len(t) - 1) - 1
    return np.column_stack([np.interp(at, t, values), (np.diff(values) / np.diff(t))[interval]])


def _cubic(t: Floats, values: Floats, at: Floats) -> Floats:
    from scipy.interpolate import CubicSpline

    spline = CubicSpline(t, values)
    return np.column_stack([spline(at, order) / factorial for order, factorial in enumerate((1, 1, 2, 6))])
