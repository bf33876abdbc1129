"""How much a model amplifies small errors along the measured path. See "Chaos" in docs/numerics.md."""

import numpy as np
import torch
from torch import Tensor

from node_cli.data.dataset import Floats
from node_cli.training.tasks.fit import Fit

_NUDGE = 1e-3
_RECURRENT = 3.0  # The most that the two halves of a chaotic record differ in their spread.


def amplification(task: Fit, x: Tensor) -> float:
    """The natural logarithm of the factor, over a whole trajectory. The task's segments have free starts.

    It follows the segments, so it needs no long solve. Growth that is not kept up in both halves of a
    record, or that only comes with the growth of the states themselves, is not chaos and does not count.
    """
    if task.segments is None or (transitions := _transitions(task, x)) is None:
        return 0.0
    sizes = np.array(task.variables.model.state_sizes)
    rows, starts = task.segments.rows[:: len(sizes)], _starts(task, x) / sizes
    owner, growths = task.timeline.owner[rows], []
    for trajectory in np.unique(owner):
        halves = np.array_split(np.flatnonzero(owner == trajectory)[:-1], 2)
        if len(halves[1]) > 1:
            less, more = sorted(np.linalg.norm(starts[half].std(0)) for half in halves)
            growths.append(
                2 * min(_growth(transitions[half]) for half in halves) * (more < _RECURRENT * less)
            )
    return float(np.median(growths)) if growths else 0.0


def _starts(task: Fit, x: Tensor) -> Floats:
    return np.asarray(x[task.variables.size :].cpu(), np.float64).reshape(
        -1, len(task.variables.model.states)
    )


def _transitions(task: Fit, x: Tensor) -> Floats | None:
    """The derivative of each later segment's end by its start, in units of the states' sizes."""
    assert task.segments is not None
    sizes = np.array(task.variables.model.state_sizes)
    if (path := task.path(x)) is None:
        return None
    ends, columns = np.roll(task.segments.rows[:: len(sizes)], -1), []
    for state, size in enumerate(sizes):
        nudge = torch.zeros_like(x)
        nudge[task.variables.size + state :: len(sizes)] = _NUDGE * size
        if (moved := task.path(x + nudge)) is None:
            return None
        columns.append((moved - path)[ends] / (_NUDGE * sizes))
    return np.stack(columns, 2)


def _growth(transitions: Floats) -> float:
    product, logarithm = np.eye(transitions.shape[1]), 0.0
    for transition in transitions:
        product = transition @ product
        if not (norm := np.linalg.norm(product, 2)):
            return 0.0
        product, logarithm = product / norm, logarithm + np.log(norm)
    return logarithm
