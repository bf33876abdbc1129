"""Evenly spaced samples fit a frequency as well as its aliases, which a wide search can come upon."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from node_cli.data.dataset import with_empty_rows
from node_cli.training.simulation import simulate
from node_cli.training.tasks.factory import Tasks

_GAPS, _EVEN = 64, 0.05
_BETWEEN = np.sort(np.arange(1, 12) * (np.sqrt(5) - 1) / 2 % 1)  # Uneven, so they have no aliases themselves.
_AT_NYQUIST = 1.5  # A sinusoid at that frequency travels about pi/2 times as far as its samples do.


def is_aliased(tasks: Tasks, x: Tensor) -> bool:
    """Whether a prediction turns more than once in each gap of an even grid. It leaves the model at x."""
    dataset, model = tasks.dataset.training(), tasks.variables.model
    leading = max(dataset.trajectories, key=len).take(slice(_GAPS + 1))
    gaps = np.diff(leading.clock)
    if len(gaps) < 2 or np.median(np.abs(gaps - np.median(gaps))) >= _EVEN * np.median(gaps):
        return False
    dense, sampled = with_empty_rows(leading, (leading.clock[:-1, None] + gaps[:, None] * _BETWEEN).ravel())
    tasks.variables.write(x)
    simulation = simulate(model, replace(dataset, trajectories=[dense]), tasks.backend)
    paths = simulation.observables if model.observation.combine is None else simulation.states
    changes = np.diff(paths, axis=0)
    turns = (np.sign(changes[1:]) * np.sign(changes[:-1]) < 0).sum(0)
    unseen = np.abs(changes).sum(0) > _AT_NYQUIST * np.abs(np.diff(paths[sampled], axis=0)).sum(0)
    return bool((unseen & (turns > len(gaps))).any())
