"""Typical sizes of the states and their rates, from the data where it has them and else from a simulation."""

from dataclasses import replace

import numpy as np
import torch

from node_cli.data.dataset import Dataset, Floats
from node_cli.engines.jacobians import state_jacobian
from node_cli.models.model import Model
from node_cli.ode.system import Point
from node_cli.tensors import to_host
from node_cli.training.backend import Backend
from node_cli.training.simulation import row_points, simulate
from node_cli.training.timeline import Flags, Timeline

_MOST_POINTS, _SCENARIO_SAMPLES = 4096, 20


def calibrate(model: Model, dataset: Dataset, backend: Backend) -> None:
    """Sets the networks' scales and the model's state sizes, from the training rows alone."""
    timeline = Timeline(model, _with_samples(dataset.training()))
    if model.dynamics is None:
        targets = backend.placement.tensor(timeline.columns(model.observation.names))
        return model.calibrate(row_points(timeline, backend.placement), targets)
    states = _typical_states(timeline, backend)
    measured = np.isin(np.arange(len(model.states)), list(model.observation.states))
    sizes, rates = _spread(states), _rates(timeline, states)
    rows = np.unique(np.linspace(0, len(timeline) - 1, _MOST_POINTS).astype(np.int64))
    points = Point(
        *(
            x[torch.from_numpy(rows)] if x.dim() else x
            for x in row_points(timeline, backend.placement, states)
        )
    )
    pace = _pace(timeline, rates, sizes, measured)
    if (still := sizes == 0).any():  # Nothing moves them yet, so their range is a guess.
        sizes = np.where(still, _guessed_sizes(model, points, rates, states), sizes)
        noise = np.random.default_rng(0).standard_normal((len(rows), len(sizes)))
        points = points._replace(y=points.y + backend.placement.tensor(noise * sizes * still))
    model.state_sizes = sizes.tolist()
    rates = np.where(rates > 0, rates, pace * sizes)
    return model.calibrate(points, backend.placement.tensor(rates) if dataset.measured else None)


def _with_samples(dataset: Dataset) -> Dataset:
    """Scenarios have one row, at their end; the states on the way are what is typical."""
    if dataset.measured:
        return dataset
    spread = [(each, each.take(np.zeros(_SCENARIO_SAMPLES, np.int64))) for each in dataset.trajectories]
    return replace(
        dataset,
        trajectories=[replace(rows, t=np.linspace(e.start, e.t[-1], len(rows))) for e, rows in spread],
    )


def _typical_states(timeline: Timeline, backend: Backend) -> Floats:
    model = timeline.model
    states = np.full((len(timeline), len(model.states)), np.nan)
    if len(model.observation.states) < len(model.states):
        silent = [network for network in model.networks.values() if timeline.dataset.measured]
        for network in silent:  # Until it is scaled, a network would only add noise to the physics.
            network.scale.zero_()
        states = simulate(model, timeline.dataset, backend).states
        for network in silent:
            network.scale.fill_(1)
    for state, column in model.observation.states.items():
        states[:, state] = timeline.column(column)
    for column in states.T:
        known = np.flatnonzero(np.isfinite(column))
        column[:] = np.interp(np.arange(len(column)), known, column[known]) if len(known) else 0
    return states


def _spread(states: Floats) -> Floats:
    spread: Floats = np.nan_to_num(states.std(0), posinf=0)
    return np.where(spread > 1e-9 * np.abs(states.mean(0)), spread, 0)


def _rates(timeline: Timeline, states: Floats) -> Floats:
    gaps = np.diff(timeline.time)
    within = (gaps > 0) & (np.diff(timeline.owner) == 0)
    slopes = np.diff(states, axis=0)[within] / gaps[within, None]
    rates: Floats = np.nan_to_num(np.sqrt((slopes**2).sum(0) / max(1, len(slopes))), posinf=0)
    return np.where(_spread(states) > 0, rates, 0)


def _pace(timeline: Timeline, rates: Floats, sizes: Floats, measured: Flags) -> float:
    """One over the time in which the measured states typically change."""
    moving = (rates > 0) & measured
    return (
        float(np.median(rates[moving] / sizes[moving]))
        if moving.any()
        else 1 / (float(timeline.time.max()) or 1.0)
    )


def _guessed_sizes(model: Model, points: Point, rates: Floats, states: Floats) -> Floats:
    """The size at which a state explains the rate of one that it drives, as a speed does a position's."""
    fallback = np.where(states.mean(0) == 0, 1.0, np.abs(states.mean(0)))
    if model.function_of is None:
        return fallback
    jacobian = to_host(state_jacobian(lambda y: model.system.field(points._replace(y=y)), points.y))
    with np.errstate(all="ignore"):
        sizes = rates[:, None] / np.sqrt((np.nan_to_num(jacobian, posinf=0, neginf=0) ** 2).mean(0))
    smallest = np.where(sizes > 0, sizes, np.inf).min(0)
    return np.where(np.isfinite(smallest), smallest, fallback)
