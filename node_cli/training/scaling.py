"""Typical sizes of the states and their rates, from the data where it has them and else from a simulation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from node_cli.data.dataset import Dataset, Floats
from node_cli.engines.jacobians import gradients
from node_cli.models.model import Model
from node_cli.ode.problem import Ints
from node_cli.ode.system import Point
from node_cli.tensors import to_host
from node_cli.training.backend import Backend
from node_cli.training.config import LossConfig
from node_cli.training.cost import FEW_STATES
from node_cli.training.quantities import state_quantities
from node_cli.training.simulation import row_points, simulate
from node_cli.training.sizes import (
    ROUNDING,
    VANISHING,
    depth_of,
    explore,
    initial_states,
    not_vanishing,
    peaks,
    simulated_peaks,
    time_scale,
    tolerance_sizes,
)
from node_cli.training.terms import measure_integrals
from node_cli.training.timeline import Flags, Timeline

_FEWEST_POINTS, _MOST_POINTS, _MOST_CELLS, _SCENARIO_SAMPLES = 16, 4096, 2**18, 20
_MIXTURES, _ROUNDS = 4, 8  # With many states: backward passes a round, and rounds.
_LEAST_ELEMENT = 1e-3  # The least size of an array's element, as a share of the largest.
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
    most = int(np.clip(_MOST_CELLS // len(model.states), _FEWEST_POINTS, _MOST_POINTS))
    rows = np.unique(np.linspace(0, len(timeline) - 1, most).astype(np.int64))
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
    for array in _arrays(timeline):
        resolved[array] = np.maximum(resolved[array], _LEAST_ELEMENT * resolved[array].max())
        rates[array] = np.maximum(rates[array], _active_rate(_rates(timeline, states[:, array])))
    model.state_sizes = not_vanishing(sizes).tolist()
    model.accuracy = replace(
        model.accuracy, sizes=tuple(resolved.tolist()), time_scale=time_scale(timeline.dataset)
    )
    model.calibrate(points, backend.placement.tensor(rates) if dataset.measured else None)
    return measure_integrals(model, loss or LossConfig(), points)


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
    if hidden := [state for state in range(len(model.states)) if state not in model.observation.states]:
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
    for column in (columns[:, j] for j in np.flatnonzero(~np.isfinite(columns).all(0))):
        known = np.flatnonzero(np.isfinite(column))
        column[:] = np.interp(np.arange(len(column)), known, column[known]) if len(known) else 0
    return columns


def _arrays(timeline: Timeline) -> list[Ints]:
    return [each.columns for each in state_quantities(timeline.model) if len(each.columns) > 1]


def _spread(states: Floats) -> Floats:
    spread: Floats = np.nan_to_num(states.std(0), posinf=0)
    return np.where(spread > 1e-9 * np.abs(states.mean(0)), spread, 0)


def _rates(timeline: Timeline, states: Floats) -> Floats:
    gaps = np.diff(timeline.time)
    within = (gaps > 0) & (np.diff(timeline.owner) == 0)
    slopes = np.diff(states, axis=0)[within] / gaps[within, None]
    rates: Floats = np.nan_to_num(np.sqrt((slopes**2).sum(0) / max(1, len(slopes))), posinf=0)
    return np.where(_spread(states) > 0, rates, 0)


def _active_rate(rates: Floats) -> float:
    """Of an array where it moves. A plain mean would fall as a front's grid gains points at rest."""
    return float(np.sqrt(np.average(rates**2, weights=(rates / rates.max()) ** 2))) if rates.any() else 0.0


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
    for array in _arrays(timeline):
        sizes[array], rates[array] = (
            _spread(states[:, array].reshape(-1, 1)),
            np.sqrt(np.mean(rates[array] ** 2)),
        )
    guessed = sizes == 0
    hidden = len(measured) < len(sizes)
    # A black box's hidden states have no units of their own.
    if (model.written and guessed.any()) or (hidden and (model.written or not model.networks)):
        least = np.where(_driven_by_networks(timeline, points), _TOO_SMALL, ROUNDING)
        least[measured] = 0
        shown = _showing_sizes(timeline, points)
        explains = _explaining(model.system.field, points, len(sizes), len(sizes))
        for _ in range(
            len(sizes) if len(sizes) <= FEW_STATES else _ROUNDS
        ):  # Each reaches one state further.
            explaining = np.fmin(shown, explains(rates))
            for array in _arrays(timeline):
                found = explaining[array][explaining[array] > 0]
                explaining[array] = np.median(found) if len(found) else np.nan
            new = (sizes == 0) & (explaining > 0) | ~guessed & (sizes < least * explaining)
            if not new.any():
                break
            sizes, guessed = np.where(new, explaining, sizes), guessed | new
            rates = np.where(new, pace * sizes, rates)
    sizes = np.where(sizes > 0, sizes, np.where(states.mean(0) == 0, 1.0, np.abs(states.mean(0))))
    return sizes, np.where(rates > 0, rates, pace * sizes), guessed


def _explaining(function: nn.Module, points: Point, outputs: int, states: int) -> Callable[[Floats], Floats]:
    """From a change of each leading output, to the size at which each leading state explains one; or NaN.

    So a speed explains a position's rate. Many outputs are added with random signs, over their changes.
    """
    with torch.enable_grad():
        y = points.y.detach().requires_grad_()
        values = function(points._replace(y=y))[:, :outputs]

    def effect(weights: Floats) -> Floats:
        with torch.enable_grad():
            (slopes,) = gradients((values * values.new_tensor(weights)).sum(), [y], retain=True)
        return np.asarray(np.sqrt((np.nan_to_num(to_host(slopes), posinf=0, neginf=0) ** 2).mean(0)))[:states]

    exact = np.array(list(map(effect, np.eye(outputs)))) if outputs <= FEW_STATES else None

    def sizes(changes: Floats) -> Floats:
        units, random = (
            1 / np.where(changes > VANISHING * changes.max(initial=0), changes, np.inf),
            np.random.default_rng(0),
        )
        if exact is not None:
            strongest = (units[:, None] * exact).max(0)
        else:
            mixed = [effect(units * random.choice([-1.0, 1.0], values.shape)) for _ in range(_MIXTURES)]
            strongest = np.sqrt(np.mean(np.square(mixed), 0))
        return np.asarray(1 / np.where((strongest > 0) & (strongest < np.inf), strongest, np.nan))

    return sizes


def _showing_sizes(timeline: Timeline, points: Point) -> Floats:
    """The size at which each state explains the spread of an observable."""
    observation = timeline.model.observation
    if observation.combine is not None or not observation.names:
        return np.full(len(timeline.model.states), np.nan)
    explains = _explaining(observation.channels, points, len(observation.names), len(timeline.model.states))
    return explains(_spread(_observed(timeline)))


def _driven_by_networks(timeline: Timeline, points: Point) -> Flags:
    field, count = timeline.model.system.field, len(timeline.model.states)
    if not timeline.model.networks:
        return np.zeros(count, bool)
    with torch.no_grad():
        with _silent_networks(timeline):
            silent = to_host(field(points))
        return np.asarray((np.abs(to_host(field(points)) - silent) > 0).any(0))[:count]
