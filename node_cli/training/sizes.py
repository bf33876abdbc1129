"""The sizes of the states and of time, which tolerances are shares of. See "Units" in docs/numerics.md."""

from dataclasses import replace

import numpy as np
import torch

from node_cli.data.dataset import TRAIN, Dataset, Floats
from node_cli.engines.evaluator import Evaluator
from node_cli.models.model import Model
from node_cli.ode.solution import Status
from node_cli.tensors import to_host
from node_cli.training.backend import Backend
from node_cli.training.config import LossConfig
from node_cli.training.likelihood.measurements import read_measurements
from node_cli.training.losses import build_targets
from node_cli.training.simulation import Simulation, simulate, simulation_problem
from node_cli.training.timeline import Flags, Timeline

ROUNDING = 1e-13  # A value below this share of its state's size is zero but for rounding.
VANISHING = 1e-30  # The least size of a state, as a share of the largest state's.
_ROUGH = 1e-5  # The rtol of a solve that only has to show sizes.
_FLOORS = 10.0 ** np.arange(-30, 16, 9)
_HEADROOM = 100  # The default rtol over the default share of a size.
_STRAYED = 10


def time_scale(dataset: Dataset) -> float:
    return float(max(each.span for each in dataset.trajectories)) or 1.0


def initial_states(timeline: Timeline, backend: Backend) -> Floats:
    """Of a start at rest, those from which it is sought."""
    problem = simulation_problem(timeline, backend.placement)
    if (steady := problem.system.steady_start) is not None:
        problem = replace(problem, system=steady.system)
    with torch.no_grad():
        y, _ = Evaluator(problem, problem.args).start(np.arange(len(problem.schedule)))
    return to_host(y)[:, : len(timeline.model.states)]


def peaks(*states: Floats) -> Floats:
    """Each column's largest finite magnitude, or zero."""
    return np.asarray(np.nan_to_num(np.abs(np.concatenate(states)), posinf=0).max(0, initial=0))


def explore(model: Model, dataset: Dataset, backend: Backend, known: Floats) -> Simulation:
    """A rough solve, for when some states have no `known` size, and so no absolute tolerance.

    Those are held to a relative one. A jump away from zero cannot meet that, so they get a floor, which rises
    until the solve gets through.
    """
    rtol = max(backend.method.rtol, _ROUGH)
    atol = rtol / _HEADROOM
    for floor in _FLOORS:
        sizes = tuple(np.where(known > floor / atol * VANISHING, known, floor / atol).tolist())
        method = replace(backend.method, rtol=rtol, atol=atol, sizes=sizes, time_scale=time_scale(dataset))
        simulation = simulate(model, dataset, replace(backend, method=method))
        assert simulation.solution is not None
        known = np.where(known > 0, known, simulated_peaks(simulation))
        if known.all() or Status.STEP_UNDERFLOW not in simulation.solution.status:
            break
    return simulation


def plausible_rows(simulation: Simulation) -> Flags:
    """Those at which the model is finite, and has not run far outside the range of the data."""
    timeline = simulation.timeline
    rows = np.isfinite(simulation.states).all(1)
    for name, predicted in zip(timeline.model.observation.names, simulation.observables.T, strict=True):
        data = timeline.column(name)
        if len(data := data[np.isfinite(data)]) and (reach := _STRAYED * np.ptp(data)):
            rows &= ~((predicted < data.min() - reach) | (predicted > data.max() + reach))
    return np.asarray(rows)


def simulated_peaks(simulation: Simulation) -> Floats:
    """A poor guess may make a state explode. One that is seen only after that has its least value."""
    sizes = np.abs(simulation.states)
    least = np.where(sizes > 0, sizes, np.inf).min(0)
    plausible = peaks(sizes[plausible_rows(simulation)])
    return np.where(plausible > 0, plausible, np.nan_to_num(least, posinf=0))


def not_vanishing(sizes: Floats) -> Floats:
    """Far down a chain of states the values underflow, and a tolerance for them would be zero."""
    return np.asarray(np.maximum(sizes, VANISHING * sizes.max(initial=0)))


def tolerance_sizes(largest: Floats, starts: Floats, depth: float = 1.0) -> Floats:
    """Each state's largest magnitude, unless it matters at a far smaller one.

    It does where it grows from a small start, or where the loss looks `depth` times closer at some rows.
    """
    seeds = np.where(np.abs(starts) > ROUNDING * largest, np.abs(starts), np.inf).min(0)
    return not_vanishing(np.minimum(largest, _HEADROOM * np.minimum(seeds, depth * largest)))


def depth_of(loss: LossConfig, timeline: Timeline) -> float:
    """The least error that costs one unit of loss, over the largest, in the column where they differ most."""
    if loss.name == "likelihood":
        return read_measurements(loss.noise, timeline).depth()
    if loss.name != "log" and not (loss.sigma and timeline.dataset.measured):
        return 1.0
    targets, depth = build_targets(loss, timeline, TRAIN), 1.0
    for values, weights, rows in zip(targets.values.T, targets.weights.T, targets.scored.T, strict=True):
        if rows.any():
            unit = (np.exp(values[rows]) if loss.name == "log" else 1) / weights[rows]
            depth = min(depth, float(unit.min() / unit.max()))
    return depth


def simulated_sizes(model: Model, dataset: Dataset, backend: Backend) -> Floats:
    """For a model with no data. A state that stays at zero needs no tolerance, so it has the size 1."""
    starts = initial_states(Timeline(model, dataset), backend)
    largest = peaks(starts)
    if not largest.all():
        largest = peaks(starts, explore(model, dataset, backend, largest).states)
    return tolerance_sizes(np.where(largest > 0, largest, 1), starts)
