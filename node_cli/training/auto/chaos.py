"""How much a model amplifies small errors along the measured path. See "Chaos" in docs/numerics.md."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from node_cli.data.dataset import Floats
from node_cli.ode.problem import Ints
from node_cli.training.cost import FEW_STATES
from node_cli.training.tasks.fit import Fit

_NUDGE = 1e-3
_MOST_ROUNDS = 24  # Segments that an error is followed through, to find the direction that grows most.
_RECURRENT = 3.0  # The most that the two halves of a chaotic record differ in their spread.


def amplification(task: Fit, x: Tensor) -> float:
    """The natural logarithm of the factor, over a whole trajectory. The task's segments have free starts.

    It follows the segments, so it needs no long solve. Growth that is not kept up in both halves of a
    record, or that only comes with the growth of the states themselves, is not chaos and does not count.
    """
    if task.segments is None or (growth := _growth_over(task, x)) is None:
        return 0.0
    sizes = np.array(task.variables.model.state_sizes)
    rows, starts = task.segments.rows[:: len(sizes)], _starts(task, x) / sizes
    owner, growths = task.timeline.owner[rows], []
    for trajectory in np.unique(owner):
        halves = np.array_split(np.flatnonzero(owner == trajectory)[:-1], 2)
        if len(halves[1]) > 1:
            less, more = sorted(np.linalg.norm(starts[half].std(0)) for half in halves)
            growths.append(2 * min(map(growth, halves)) * (more < _RECURRENT * less))
    return float(np.median(growths)) if growths else 0.0


def _growth_over(task: Fit, x: Tensor) -> Callable[[Ints], float] | None:
    """The logarithm of the growth over some segments. Whole derivatives take a solve for each state."""
    if len(task.variables.model.states) <= FEW_STATES:
        transitions = _transitions(task, x)
        return None if transitions is None else lambda chosen: _growth(transitions[chosen])
    rates = _leading_growths(task, x)
    return None if rates is None else lambda chosen: float(rates[chosen].sum())


def _leading_growths(task: Fit, x: Tensor) -> Floats | None:
    """By the power method, in all segments at once: each hands its error on to the next."""
    assert task.segments is not None
    sizes = np.array(task.variables.model.state_sizes)
    if (path := task.path(x)) is None:
        return None
    rows = task.segments.rows[:: len(sizes)]
    ends, owner = np.roll(rows, -1), task.timeline.owner[rows]
    follows = np.diff(owner, prepend=-1) == 0
    first = errors = np.random.default_rng(0).standard_normal((len(rows), len(sizes)))
    for _ in range(min(_MOST_ROUNDS, int(np.bincount(owner).max()))):
        errors = errors / np.linalg.norm(errors, axis=1, keepdims=True)
        nudge = np.pad((_NUDGE * errors * sizes).ravel(), (task.variables.size, 0))
        if (moved := task.path(x + task.backend.placement.tensor(nudge))) is None:
            return None
        grown = (moved - path)[ends] / (_NUDGE * sizes)
        lengths = np.linalg.norm(grown, axis=1)
        errors = np.where((follows & np.roll(lengths > 0, 1))[:, None], np.roll(grown, 1, 0), first)
    return np.asarray(np.log(np.maximum(lengths, 1e-300)))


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
