"""Detects a trajectory that penetrates a surface although an event reversed or stopped it there.

A bounce that is too low to resolve shows no change of sign. So each firing records the sign that the
condition was heading for, its far side. That is forgotten once the trajectory leaves the surface, or if the
event let it pass.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from node_cli.engines.eager.entries import Step
from node_cli.engines.eager.root_finding import Roots
from node_cli.engines.eager.runge_kutta import Stages
from node_cli.engines.eager.state import IntegratorState
from node_cli.engines.eager.stepper import Stepper
from node_cli.ode.problem import Floats, Ints
from node_cli.tensors import to_host


def note_far_sides(
    stepper: Stepper, progress: IntegratorState, cut: Step, stages: Stages, rows: Ints, fired: Ints
) -> None:
    rates = _rates(stepper, cut, stages, rows, fired, cut.theta[rows])
    progress.far_side[cut.indices[rows], fired] = 1.0 * (rates > 0) - (rates < 0)


def has_penetrated(
    stepper: Stepper, progress: IntegratorState, step: Step, stages: Stages, found: Roots
) -> NDArray[np.bool_]:
    """Which rows move monotonically to the far side, or cross again within the step's rounding."""
    side = np.where(np.isnan(found.departure), 0.0, progress.far_side[step.indices])
    just_fired = progress.history[0, step.indices] == step.t[:, None]
    rows, fired = np.nonzero((side != 0) & just_fired)
    if len(rows):
        side[rows, fired] *= (
            _rates(stepper, step, stages, rows, fired, np.zeros(len(rows))) * side[rows, fired] <= 0
        )
    rows, fired = np.nonzero((side != 0) & (found.amplitude == 0))
    if len(rows):  # A mode holds it still, and may release it to either side.
        side[rows, fired] *= _rates(stepper, step, stages, rows, fired, np.ones(len(rows))) != 0
    progress.far_side[step.indices] = side
    sinks = (found.departure == side) & np.isinf(found.theta)
    # A bounce's height goes as its duration squared.
    within_rounding = just_fired & (found.theta <= stepper.evaluator.precision.epsilon**0.5)
    return np.asarray(((side != 0) & (sinks | within_rounding)).any(1))


def _rates(stepper: Stepper, step: Step, stages: Stages, rows: Ints, conditions: Ints, at: Floats) -> Floats:
    """How fast each row's condition changes, at a fraction of its step."""
    evaluator, step = stepper.evaluator, step.select(rows)
    with torch.no_grad():
        stages = stages.select(lambda tensor: evaluator.take(tensor, rows))
        y, slope = stepper.dense_output(stages, at), stepper.dense_rate(stages, at)
        if not at.any():  # The first slope itself, so that a state at rest has a rate of exactly zero.
            slope = stages.slopes[0].detach()
    there = replace(step, t_end=step.time_at(at), root=conditions)
    with torch.enable_grad():
        return to_host(stepper.condition_rate(there, evaluator.context(step.indices, step.row), y, slope))
