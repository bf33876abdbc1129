"""Keeps a trajectory from sinking through a surface that an event has turned it back from.

A bounce that is too low to resolve, or has no height at all, shows no crossing. So each firing notes the
side that it was heading for, until the trajectory has left the surface or has carried on that way.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from node_cli.engines.eager.entries import Step
from node_cli.engines.eager.root_finding import Crossings
from node_cli.engines.eager.state import Agenda
from node_cli.engines.eager.stepper import Stages
from node_cli.engines.eager.transitions import Motion
from node_cli.ode.problem import Floats, Ints
from node_cli.tensors import to_host


def note_far_sides(
    motion: Motion, agenda: Agenda, cut: Step, stages: Stages, rows: Ints, fired: Ints
) -> None:
    rates = _rates(motion, cut, stages, rows, fired, cut.fraction[rows])
    agenda.far_side[cut.indices[rows], fired] = 1.0 * (rates > 0) - (rates < 0)


def breached(
    motion: Motion, agenda: Agenda, step: Step, stages: Stages, found: Crossings
) -> NDArray[np.bool_]:
    """Which rows of the step have sunk through."""
    side = np.where(np.isnan(found.departure), 0.0, agenda.far_side[step.indices])
    just_fired = agenda.history[0, step.indices] == step.t[:, None]
    rows, fired = np.nonzero((side != 0) & just_fired)
    if len(rows):
        side[rows, fired] *= (
            _rates(motion, step, stages, rows, fired, np.zeros(len(rows))) * side[rows, fired] <= 0
        )
    rows, fired = np.nonzero((side != 0) & (found.swing == 0))
    if len(rows):  # A mode that holds it still may let it go either way.
        side[rows, fired] *= _rates(motion, step, stages, rows, fired, np.ones(len(rows))) != 0
    agenda.far_side[step.indices] = side
    sinks = (found.departure == side) & np.isinf(found.fraction)
    within_rounding = just_fired & (found.fraction <= motion.evaluator.precision.epsilon**0.5)
    return np.asarray(((side != 0) & (sinks | within_rounding)).any(1))


def _rates(motion: Motion, step: Step, stages: Stages, rows: Ints, conditions: Ints, at: Floats) -> Floats:
    """How fast each row's condition changes, at a fraction of its step."""
    evaluator, step = motion.evaluator, step.select(rows)
    with torch.no_grad():
        stages = stages.select(lambda tensor: evaluator.take(tensor, rows))
        y, slope = (
            motion.interpolate(stages, at),
            stages.weighted(evaluator.tensor(motion.tableau.slopes_at(at))),
        )
        if not at.any():
            slope = stages.slopes[0].detach()  # Exactly, as a halt must give zero.
    there = replace(step, end=step.time_at(at), root=conditions)
    with torch.enable_grad():
        return to_host(motion.condition_rate(there, evaluator.frame(step.indices, step.row), y, slope))
