"""The step size controller: where each trajectory's next step ends, and whether a step is accepted.

It sees error estimates, but no model and no stages. See "Step control" in docs/numerics.md.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.ode.method import Method
from node_cli.ode.problem import Floats, Ints
from node_cli.ode.rules import MAX_FACTOR, MIN_FACTOR, SAFETY, SLIVER, UNDERFLOW_RATIO
from node_cli.tensors import to_host


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: Tensor  # For each of the leading states, whose error is controlled.

    def at(self, y: Tensor, y_next: Tensor | None = None) -> Tensor:
        size = y.abs() if y_next is None else torch.maximum(y.abs(), y_next.abs())
        return self.atol + self.rtol * size.detach()[:, : len(self.atol)]


def scaled_mean_square(x: Tensor, tolerance: Tensor) -> Tensor:
    """Of the leading columns, as many as have a tolerance."""
    return (x[:, : tolerance.shape[1]] / tolerance).square().mean(1)


def shortest_step(t: Floats, span: Floats) -> Floats:
    return UNDERFLOW_RATIO * np.maximum(np.abs(t), 1e-20 * span)


def blended(fine: Tensor, coarse: Tensor | None = None) -> Tensor:
    """DOP853's blend of the squares of its fifth- and third-order estimates."""
    if coarse is None:
        return fine
    both = fine + 0.01 * coarse
    return torch.where(both > 0, fine * (fine / both), both)


def error_norm(
    estimates: list[Tensor], tolerance: Tensor, y_next: Tensor, converged: Tensor | None
) -> Floats:
    """In units of the tolerance. NaN where the step is not finite, and inf where Newton's method failed."""
    error = blended(*(scaled_mean_square(estimate, tolerance) for estimate in estimates))
    error = torch.where(y_next.isfinite().all(1), error.sqrt(), torch.nan)
    return to_host(error if converged is None else torch.where(converged | error.isnan(), error, torch.inf))


class Controller:
    """An integral controller, with a step size for each trajectory."""

    def __init__(self, method: Method, count: int) -> None:
        self.max_step = method.max_step
        self.h = np.full(count, np.nan)  # NaN until a first step is chosen.
        self.after_rejection = np.zeros(count, bool)

    def step_size(self, indices: Ints, to_tstop: Floats) -> Floats:
        h = np.minimum(self.h[indices], self.max_step)
        return np.where(h * (1 + SLIVER) >= to_tstop, to_tstop, h)

    def accept_step(self, indices: Ints, error_order: int, h: Floats, error: Floats) -> NDArray[np.bool_]:
        accepted = error <= 1
        with np.errstate(divide="ignore"):
            factor = np.nan_to_num(SAFETY * error ** (-1 / error_order), nan=0.0)
        growth = np.where(self.after_rejection[indices], 1.0, MAX_FACTOR)
        proposed = h * np.clip(factor, MIN_FACTOR, growth)
        # A step that was shortened to reach a tstop is no reason to shorten the next.
        keep = accepted & (factor >= 1) & (h < self.h[indices])
        self.h[indices] = np.where(keep, np.maximum(proposed, self.h[indices]), proposed)
        self.after_rejection[indices] = ~accepted
        return accepted

    def shorten_after_event(self, indices: Ints, theta: Floats) -> None:
        """After an event at a fraction theta of a step, the next is at most MAX_FACTOR times what was taken.

        A root is only found to the rounding of the step that holds it.
        """
        self.h[indices] *= np.clip(MAX_FACTOR * theta, MIN_FACTOR / MAX_FACTOR, 1)

    def step_underflows(self, indices: Ints, t: Floats, span: Floats) -> NDArray[np.bool_]:
        return ~(self.h[indices] > shortest_step(t, span))


def initial_step_size(
    method: Method,
    tolerance: Tensor,
    y: Tensor,
    slope: Tensor,
    to_tstop: Floats,
    slope_after: Callable[[Floats], Tensor],
) -> Floats:
    """The starting step of Hairer, Nørsett and Wanner (section II.4).

    `slope_after` takes an Euler step. That ends by the next tstop, past which the model may be undefined.
    """
    unit = method.time_scale

    def norm(values: Tensor) -> Floats:
        # Squares may overflow float32.
        scaled = to_host(values[:, : tolerance.shape[1]]) / to_host(tolerance)
        return np.asarray(np.sqrt(np.square(scaled).mean(1)))

    with np.errstate(all="ignore"):
        y_norm, slope_norm = norm(y), norm(slope)
        usable = (y_norm > 1e-5) & (slope_norm * unit > 1e-5) & np.isfinite(slope_norm)
        trial = np.minimum(np.where(usable, 0.01 * y_norm / slope_norm, 1e-6 * to_tstop), to_tstop)
        rate = unit * np.maximum(slope_norm, unit * norm(slope_after(trial) - slope) / trial)
        h = np.minimum(100 * trial, unit * (0.01 / rate) ** (1 / method.tableau.error_order))
    return np.where(h > 0, h, trial)


def fixed_t_next(step: float, first: Floats, last: Floats, t: Floats, tstop: Floats) -> Floats:
    """The next point of the even grid from `first` to `last`. A tstop only cuts one step in two."""
    count = np.maximum(np.ceil((last - first) / step * (1 - SLIVER)), 1)
    h = (last - first) / count
    index = np.floor((t - first) / h + 1e3 * SLIVER) + 1
    t_next = np.where(index >= count, last, first + index * h)
    return np.where(tstop - t_next <= SLIVER * (t_next - t), tstop, t_next)


class RecordedGrid:
    """Where the accepted steps of a solve aimed, so that finite differences can take the same steps."""

    def __init__(self, count: int) -> None:
        self.steps: list[list[tuple[float, int]]] = [[] for _ in range(count)]

    def record(self, indices: Ints, t_next: Floats, stiff: Ints) -> None:
        for index, *step in zip(indices.tolist(), t_next.tolist(), stiff.tolist(), strict=True):
            self.steps[index].append(tuple(step))

    def next_steps(self, indices: Ints, steps_taken: Ints) -> tuple[Floats, Ints]:
        """Where each aimed, and whether by the stiff method."""
        pairs = zip(indices.tolist(), steps_taken.tolist(), strict=True)
        steps = np.array([self.steps[i][k] if k < len(self.steps[i]) else (np.inf, 0) for i, k in pairs])
        return steps[:, 0], steps[:, 1].astype(np.int64)
