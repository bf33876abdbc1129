"""Typical sizes of the states and their rates, from the data where it has them and else from a simulation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from node_cli.data.dataset import Dataset, Floats
from node_cli.engines.jacobians import state_jacobian
from node_cli.models.model import Model
from node_cli.ode.system import Point
from node_cli.tensors import to_host
from node_cli.training.backend import Backend
from node_cli.training.config import LossConfig
from node_cli.training.simulation import row_points, simulate
from node_cli.training.sizes import (
    ROUNDING,
    depth_of,
    explore,
    initial_states,
    peaks,
    simulated_peaks,
    time_scale,
    tolerance_sizes,
)
from node_cli.training.timeline import Flags, Timeline

_MOST_POINTS, _SCENARIO_SAMPLES = 4096, 20
_TOO_SMALL = 0.1  # Of the size that would explain the data, for a state that a network is yet to drive.


def calibrate(
    model: Model, dataset: Dataset, backend: Backend, loss: LossConfig | None = None, own_atol: bool = True
) -> None:
    """Sets the networks' scales and the model's sizes, from the training rows alone.

    `own_atol` is false if the backend's atol is the user's, and not still waiting for these sizes.
    """
    timeline = Timeline(model, _with_samples(dataset.training()))
    if model.dynamics is None:
        targets = backend.placement.tensor(timeline.columns(model.observation.names))
        return model.calibrate(row_points(timeline, backend.placement), targets)
    starts = initial_states(timeline, backend)
    states, largest = _typical_states(timeline, backend, starts, own_atol)
    rows = np.unique(np.linspace(0, len(timeline) - 1, _MOST_POINTS).astype(np.int64))
    points = Point(
        *(
            x[torch.from_numpy(rows)] if x.dim() else x
            for x in row_points(timeline, backend.placement, states)
        )
    )
    sizes, rates, guessed = _sizes_and_rates(timeline, points, states)
    if guessed.any():
        noise = np.random.default_rng(0).standard_normal((len(rows), len(sizes)))
        points = points._replace(y=points.y + backend.placement.tensor(noise * sizes * guessed))
    largest = np.where(guessed | (largest == 0), np.maximum(largest, sizes), largest)
    resolved = tolerance_sizes(largest, starts, depth_of(loss or LossConfig(), timeline))
    model.state_sizes = sizes.tolist()
    model.accuracy = replace(
        model.accuracy, sizes=tuple(resolved.tolist()), time_scale=time_scale(timeline.dataset)
    )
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


@contextmanager
def _silent_networks(timeline: Timeline) -> Iterator[None]:
    """Until it is scaled, a network would only add noise to the physics."""
    silent = [network for network in timeline.model.networks.values() if timeline.dataset.measured]
    for network in silent:
        network.scale.zero_()
    yield
    for network in silent:
        network.scale.fill_(1)


def _typical_states(
    timeline: Timeline, backend: Backend, starts: Floats, own_atol: bool
) -> tuple[Floats, Floats]:
    """The states at each row, and the largest magnitude of each."""
    model, measured = timeline.model, list(timeline.model.observation.states)
    states = np.full((len(timeline), len(model.states)), np.nan)
    states[:, measured] = timeline.columns(list(model.observation.states.values()))
    largest = peaks(states, starts)
    if hidden := [state for state in range(len(model.states)) if state not in measured]:
        with _silent_networks(timeline):
            if own_atol and backend.method.adaptive:
                simulation = explore(model, timeline.dataset, backend, largest)
            else:
                simulation = simulate(model, timeline.dataset, backend)
        states[:, hidden] = simulation.states[:, hidden]
        largest[hidden] = np.maximum(largest, simulated_peaks(simulation))[hidden]
    return _bridged(states), largest


def _bridged(columns: Floats) -> Floats:
    """With their gaps filled in, in place."""
    for column in columns.T:
        known = np.flatnonzero(np.isfinite(column))
        column[:] = np.interp(np.arange(len(column)), known, column[known]) if len(known) else 0
    return columns


def _spread(states: Floats) -> Floats:
    spread: Floats = np.nan_to_num(states.std(0), posinf=0)
    return np.where(spread > 1e-9 * np.abs(states.mean(0)), spread, 0)


def _rates(timeline: Timeline, states: Floats) -> Floats:
    gaps = np.diff(timeline.time)
    within = (gaps > 0) & (np.diff(timeline.owner) == 0)
    slopes = np.diff(states, axis=0)[within] / gaps[within, None]
    rates: Floats = np.nan_to_num(np.sqrt((slopes**2).sum(0) / max(1, len(slopes))), posinf=0)
    return np.where(_spread(states) > 0, rates, 0)


def _observed(timeline: Timeline) -> Floats:
    return _bridged(timeline.columns(timeline.model.observation.names))


def _pace(timeline: Timeline, series: Floats) -> float:
    """One over the time in which these typically change."""
    rates, sizes = _rates(timeline, series), _spread(series)
    moving = rates > 0
    return (
        float(np.median(rates[moving] / sizes[moving])) if moving.any() else 1 / time_scale(timeline.dataset)
    )


def _sizes_and_rates(timeline: Timeline, points: Point, states: Floats) -> tuple[Floats, Floats, Flags]:
    """How much and how fast each state varies, and for which that is a guess, since nothing moves it yet."""
    model, measured = timeline.model, list(timeline.model.observation.states)
    sizes, rates = _spread(states), _rates(timeline, states)
    pace = _pace(timeline, states[:, measured] if measured else _observed(timeline))
    guessed = sizes == 0
    if model.function_of is not None and (guessed.any() or len(measured) < len(sizes)):
        least = np.where(_driven_by_networks(timeline, points), _TOO_SMALL, ROUNDING)
        least[measured] = 0
        shown = _showing_sizes(timeline, points)
        effects = _effects(model.system.field, points, len(sizes), len(sizes))
        for _ in sizes:  # Each round reaches one state further from the data.
            explaining = np.fmin(shown, _least_ratio(rates, effects))
            new = (sizes == 0) & (explaining > 0) | ~guessed & (sizes < least * explaining)
            if not new.any():
                break
            sizes, guessed = np.where(new, explaining, sizes), guessed | new
            rates = np.where(new, pace * sizes, rates)
    sizes = np.where(sizes > 0, sizes, np.where(states.mean(0) == 0, 1.0, np.abs(states.mean(0))))
    return sizes, np.where(rates > 0, rates, pace * sizes), guessed


def _effects(function: nn.Module, points: Point, outputs: int, states: int) -> Floats:
    """The root mean square of the derivative of each leading output by each leading state."""
    jacobian = to_host(state_jacobian(lambda y: function(points._replace(y=y))[:, :outputs], points.y))
    return np.asarray(np.sqrt((np.nan_to_num(jacobian, posinf=0, neginf=0) ** 2).mean(0)))[:, :states]


def _least_ratio(changes: Floats, effects: Floats) -> Floats:
    """The size at which each state explains one of the changes, as a speed does a position's rate; or NaN."""
    with np.errstate(all="ignore"):
        sizes = changes[:, None] / effects
    least = np.where(sizes > 0, sizes, np.inf).min(0, initial=np.inf)
    return np.where(np.isfinite(least), least, np.nan)


def _showing_sizes(timeline: Timeline, points: Point) -> Floats:
    """The size at which each state explains the spread of an observable."""
    observation = timeline.model.observation
    if observation.combine is not None or not observation.names:
        return np.full(len(timeline.model.states), np.nan)
    effects = _effects(observation.channels, points, len(observation.names), len(timeline.model.states))
    return _least_ratio(_spread(_observed(timeline)), effects)


def _driven_by_networks(timeline: Timeline, points: Point) -> Flags:
    field, count = timeline.model.system.field, len(timeline.model.states)
    if not timeline.model.networks:
        return np.zeros(count, bool)
    with torch.no_grad():
        with _silent_networks(timeline):
            silent = to_host(field(points))
        return np.asarray((np.abs(to_host(field(points)) - silent) > 0).any(0))[:count]
