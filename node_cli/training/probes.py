"""Points along the trajectories, at which checks call a model's functions."""

import numpy as np

from node_cli.data.dataset import Floats
from node_cli.ode.system import Point
from node_cli.training.backend import Placement
from node_cli.training.timeline import Timeline

_SHIFT = 1e-3


def points_along(
    timeline: Timeline, states: Floats, placement: Placement, most: int, draw: int = 0
) -> Point | None:
    """Near up to `most` evenly spread rows whose `states` are finite; None if there is no such row.

    Data rows often lie exactly on a switch or at rest, where rounding decides. So each point is moved a
    little, towards the next row in time and at random in its state; each `draw` moves it differently.
    """
    rows = np.flatnonzero(np.isfinite(states).all(1))
    if not len(rows):
        return None
    rows = rows[np.unique(np.linspace(0, len(rows) - 1, most).astype(np.int64))]
    following = np.minimum(rows + 1, timeline.offsets[timeline.owner[rows] + 1] - 1)
    gaps, random = timeline.clock[following] - timeline.clock[rows], np.random.default_rng(draw)
    since = gaps * random.uniform(0.01, 0.1, len(rows))
    y = states[rows] * (1 - _SHIFT * random.uniform(0.1, 1, states[rows].shape))
    parts = (
        timeline.clock[rows] + since,
        since,
        since,
        y,
        timeline.args()[timeline.owner[rows]],
        timeline.table()[rows],
    )
    return Point(*map(placement.tensor, parts))


def measured_states(timeline: Timeline) -> Floats:
    """Of a model whose states are columns of the data. An empty cell takes the value of its neighbours."""
    states = timeline.columns(timeline.model.states)
    for column in states.T:
        known = np.flatnonzero(np.isfinite(column))
        column[:] = np.interp(np.arange(len(column)), known, column[known]) if len(known) else 0
    return states
