"""Step control for derivatives: a perturbation p' = J' p is carried through the stages, and its error counts.

A solution at rest shows the controller nothing, though its derivative follows the dynamics. See "Steps for
the derivative" in docs/numerics.md.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.engines.eager.controller import blended
from node_cli.engines.eager.entries import Step
from node_cli.engines.eager.runge_kutta import Newton, Stages, take_step
from node_cli.engines.eager.stepper import Stepper
from node_cli.engines.jacobians import gradients, state_jacobian
from node_cli.ode import rules
from node_cli.ode.problem import Floats, Ints
from node_cli.tensors import to_host


def scrambled(index: Ints) -> Floats:
    """Evenly spread over [-1, 1), with no pattern that a model would share. The C core has the same."""
    bits = (index + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for _ in range(2):
        bits = (bits ^ bits >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray((bits >> np.uint64(40)) / (1 << 23) - 1)


class Perturbation:
    def __init__(self, count: int, atol: Floats, rtol: float) -> None:
        self.atol, self.rtol = atol, rtol
        self.values = np.zeros((count, len(atol)))  # Times a state's tolerance, that is its size there.
        self.safe_h = np.zeros(count)  # A step up to this long need not carry it.
        self.skipped, self.refusals = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self.watched = np.zeros(count, np.int64)  # The steps that are still to carry it in any case.
        self.jumped = np.ones(count, bool)

    def units(self, stepper: Stepper, y: Tensor) -> Floats:
        return self.atol + stepper.method.rtol * np.abs(to_host(y)[:, : len(self.atol)])

    def seeds(self, accepted: Ints) -> Floats:
        """Of either sign, and from a half to one in size."""
        x = scrambled(accepted[:, None] * len(self.atol) + np.arange(len(self.atol)))
        return (x + np.where(x < 0, -1, 1)) / 2

    def at_rest(self, stepper: Stepper, step: Step, stages: Stages) -> NDArray[np.bool_]:
        left = stepper.evaluator.schedule.end[step.indices] - step.t
        slope = np.abs(to_host(stages.slopes[0])[:, : len(self.atol)])
        return slope * left[:, None] * self.rtol < rules.AT_REST * self.units(stepper, stages.y)

    def seed(self, stepper: Stepper, step: Step, stages: Stages, accepted: Ints, rows: Ints) -> None:
        """In the states at rest; at an explicit start in all, as such steps may not damp what they miss."""
        indices, accepted, units = step.indices[rows], accepted[rows], self.units(stepper, stages.y)[rows]
        chosen = self.at_rest(stepper, step, stages)[rows]
        chosen[accepted == 0] |= not stages.tableau.implicit
        chosen &= np.abs(self.values[indices]) * units < 0.25
        self.values[indices] = np.where(chosen, self.seeds(accepted) / units, self.values[indices])
        self.safe_h[indices[chosen.any(1)]], self.jumped[indices] = 0, False

    def due(
        self, stepper: Stepper, step: Step, stages: Stages, accepted: Ints, sound: NDArray[np.bool_]
    ) -> Ints:
        """Among the rows whose own error is `sound`. `accepted` counts each one's steps so far.

        Implicit steps keep it to the states that are still at rest. In the others it would chase fast modes
        for nothing.
        """
        if len(rows := np.flatnonzero(sound & self.jumped[step.indices])):
            self.seed(stepper, step, stages, accepted, rows)
        safe = (step.t_next - step.t <= self.safe_h[step.indices]) & (self.watched[step.indices] == 0)
        self.skipped[step.indices[sound & safe]] += 1
        rows = np.flatnonzero(sound & (~safe | (self.skipped[step.indices] > rules.MOST_UNPERTURBED_STEPS)))
        if not (stages.tableau.implicit and self.values[step.indices[rows]].any()):
            return rows[:0] if stages.tableau.implicit else rows
        self.values[step.indices[rows]] *= self.at_rest(stepper, step, stages)[rows]
        return np.asarray(rows[self.values[step.indices[rows]].any(1)])

    @torch.no_grad()
    @np.errstate(all="ignore")
    def errors(
        self, stepper: Stepper, step: Step, stages: Stages, accepted: Ints, own: Floats, shortest: Floats
    ) -> tuple[Floats, Floats]:
        """In units of its tolerance, and Hairer's h rho. It goes on to the step's end where the error allows.

        The error is zero where the Jacobian is not finite or no step will do, as at the root of a power: the
        solve must not fail for that.
        """
        indices, h, units = step.indices, step.t_next - step.t, self.units(stepper, stages.y)
        # A push shows an explicit step any mode for which it is unstable. At that limit there is none,
        # since it could cancel the growth that the derivative has.
        pushed = (self.watched[indices, None] == 0) & (not stages.tableau.implicit)
        self.values[indices] += pushed * rules.PUSH * self.rtol * self.seeds(accepted) / units
        values, states = self.values[indices], len(self.atol)
        tolerance = self.rtol * (1 + np.abs(values) * units) / units
        found = _perturbed_stages(stepper, step, stages, values, tolerance)

        def square(change: Tensor) -> Floats:
            most = np.abs(to_host(change)[:, :states] / tolerance).max(1)
            return np.where(np.isfinite(most), most**2, np.nan)

        error = np.sqrt(to_host(blended(*(torch.from_numpy(square(x)) for x in found.error_estimates()))))
        if found.converged is not None:
            error[to_host(found.converged) == 0] = np.nan
        error[own < rules.UNSEEN * error] *= 10
        limits = (error > np.maximum(own, rules.SAFE_ERROR)) & (not found.tableau.implicit)
        self.watched[indices] = np.where(
            limits, rules.WATCHED_STEPS, np.maximum(self.watched[indices] - 1, 0)
        )
        hopeless = (self.refusals[indices] >= rules.MOST_REFUSALS) | (h < 1e3 * shortest)
        waived = np.isnan(error) | ((error > 1) & hopeless)
        room = np.minimum(
            (rules.SAFE_ERROR / error) ** (1 / found.tableau.error_order), rules.MOST_SAFE_GROWTH
        )
        self.safe_h[indices] = np.where(waived, h, np.where(error > rules.SAFE_ERROR, 0, h * room))
        self.refusals[indices] = (self.refusals[indices] + 1) * (~waived & (error > 1))
        self.skipped[indices] = 0
        after = to_host(found.y_next)[:, :states]
        most = np.abs(after * units).max(1, keepdims=True)
        self.values[indices[error <= 1]] = (after / np.where(most > rules.LARGEST_PERTURBATION, most, 1))[
            error <= 1
        ]
        slopes, gaps = (square(found.change(gap)) for gap in found.tableau.last_gaps)
        return np.where(waived, 0, error), np.sqrt(slopes / gaps)


def _perturbed_stages(
    stepper: Stepper, step: Step, stages: Stages, start: Floats, tolerance: Floats
) -> Stages:
    evaluator, tableau = stepper.evaluator, stages.tableau
    context, times = evaluator.context(step.indices, step.row), tableau.c.tolist()

    def field_at(stage: int) -> Callable[[Tensor], Tensor]:
        return lambda y: evaluator.field(context, step.time_at(times[stage]), y)

    graphs = []
    for stage, state in enumerate(stages.states):
        with torch.enable_grad():
            leaf = state.detach().requires_grad_()
            graphs.append((leaf, field_at(stage)(leaf)))
    in_turn = iter(graphs)  # Explicit stages may share a time, and implicit ones are called many times.

    def rate(theta: float, cotangent: Tensor) -> Tensor:
        leaf, slope = graphs[times.index(theta)] if tableau.implicit else next(in_turn)
        with torch.enable_grad():
            (found,) = gradients((slope * cotangent).sum(), [leaf], retain=True)
        return torch.where(y != 0, found, 0) if tableau.implicit else found

    y, newton = evaluator.tensor(np.pad(start, ((0, 0), (0, evaluator.states - start.shape[1])))), None
    if tableau.implicit:
        scale = evaluator.tensor(tolerance * evaluator.precision.newton_tolerance(stepper.method.rtol))
        newton = Newton(scale, lambda *_: state_jacobian(field_at(0), stages.y).mT, y != 0)
    return take_step(tableau, rate, y, stepper.step_size(step.t_next - step.t), None, newton)
