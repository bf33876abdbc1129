"""Datasets simulated from equations, at a tolerance far below that of training."""

import hashlib
import math
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.cache import cache_folder
from node_cli.checks.rules.root_at_zero import refuse_negative_bases
from node_cli.config.build import build
from node_cli.data.config import SimulatedConfig
from node_cli.data.dataset import TEST, TRAIN, Dataset, Floats, Trajectory
from node_cli.data.elements import abridged
from node_cli.data.scenarios import draw_covariates
from node_cli.data.splits import hold_out
from node_cli.diagnostic import DiagnosticError, bad_config
from node_cli.engines.diffeq import TorchdiffeqEngine
from node_cli.engines.eager.engine import TorchEngine
from node_cli.engines.native.engine import NativeEngine
from node_cli.expressions.parser import NAME
from node_cli.models.config import EquationsConfig, EventConfig
from node_cli.models.equations import build_equations
from node_cli.models.names import check_equations
from node_cli.models.values import read_files
from node_cli.models.written import Written
from node_cli.ode.locking import locked
from node_cli.ode.method import Method
from node_cli.ode.solver import Engine
from node_cli.ode.system import Point
from node_cli.runner.build.devices import default_dtype
from node_cli.runs.files import replacing
from node_cli.training.backend import Backend, Placement
from node_cli.training.simulation import failure_finding, simulate, simulation_problem
from node_cli.training.sizes import simulated_sizes, time_scale
from node_cli.training.timeline import Timeline

_TOLERANCE = 1e-11
_RECIPE = 3  # Raise this when the same config would give other data, so that cached sets are made again.


def simulate_dataset(config: SimulatedConfig, seed: int, used: Collection[str] = ()) -> Dataset:
    """`used` has the names that the model or the loss expects of the data."""
    times = _sample_times(config)
    blank = _blank_dataset(config, times, seed)
    equations = _equations(config)
    blank = replace(blank, arrays=read_files(equations, "dataset"))
    written = Written(equations, "dataset", blank.arrays)
    columns_of = [written.columns(name) for name in equations.observe]
    names = [name for columns in columns_of for name in columns]
    values = _noisy(config, _cached_truth(config, written, blank, seed), [*map(len, columns_of)], seed)
    kept, trajectories = _needed_covariates(config, blank, used), []
    for each, sampled in zip(blank.trajectories, np.split(values, len(blank.trajectories)), strict=True):
        measured = np.where(np.isin(each.t, times)[:, None], sampled, np.nan)
        columns = dict(zip(names, measured.T, strict=True))
        columns |= {name: each.columns[name] for name in (*blank.inputs, *kept)}
        trajectories.append(replace(each, columns=columns, covariates={n: each.covariates[n] for n in kept}))
    note = f"Simulated {len(trajectories)} x {len(times)} samples of {', '.join(abridged(names))}."
    return Dataset(_with_splits(config, trajectories, times), blank.inputs, blank.hold, kept, (note,))


def _needed_covariates(config: SimulatedConfig, blank: Dataset, used: Collection[str]) -> tuple[str, ...]:
    """The covariates to keep in the dataset.

    One that only sets a measured initial state is dropped unless it is `used`: the data hold it already, and
    a black-box model would take it as an input.
    """
    elsewhere = {*used, *NAME.findall(repr((config.define, config.equations, config.events)))}
    return tuple(name for name in blank.covariates if config.observe or name in elsewhere)


def _sample_times(config: SimulatedConfig) -> Floats:
    if config.times is not None:
        times = np.array(config.times, np.float64)
        if len(times) < 2 or times[0] < 0 or not (np.diff(times) > 0).all() or config.forecast:
            raise bad_config(
                "dataset.times",
                "These are not sample times.",
                "List two or more, rising from 0 up, with no forecast.",
            )
        return times
    if config.until is None or not 0 < config.until < math.inf:
        raise bad_config("dataset.until", "The simulation has no end time.", "Give a number above zero.")
    if config.samples < 2 or config.forecast < 0:
        raise bad_config(
            "dataset.samples", "Too few samples.", "Give 2 or more, and a forecast of 0 or more."
        )
    times = np.linspace(0, config.until, config.samples)
    return np.append(times, config.until + times[1] * np.arange(1, config.forecast + 1))


def _blank_dataset(config: SimulatedConfig, times: Floats, seed: int) -> Dataset:
    """Times, covariates and inputs. An input that changes between samples has rows of its own."""
    for name, spec in config.inputs.items():
        if not spec.every > 0 or len(spec.uniform) != 2:
            raise bad_config(
                f"dataset.inputs.{name}",
                "This is not a random input.",
                "Write {every: 20, uniform: [-1, 1]}.",
            )
    changes = {name: np.arange(0, times[-1], spec.every) for name, spec in config.inputs.items()}
    t, random = np.unique(np.concatenate([times, *changes.values()])), np.random.default_rng([seed, 1])
    trajectories = []
    for number, covariates in enumerate(draw_covariates(config.each, config.count, config.uniform, seed)):
        columns = {name: np.full(len(t), value) for name, value in covariates.items()}
        for name, at in changes.items():
            low, high = config.inputs[name].uniform
            columns[name] = random.uniform(low, high, len(at))[np.searchsorted(at, t, side="right") - 1]
        trajectories.append(
            Trajectory(str(number), 0.0, t, np.full(len(t), TRAIN, np.int8), columns, covariates)
        )
    return Dataset(trajectories, tuple(config.inputs), "previous", tuple(trajectories[0].covariates))


def _with_splits(config: SimulatedConfig, trajectories: list[Trajectory], times: Floats) -> list[Trajectory]:
    last = times[len(times) - config.forecast - 1]
    known = hold_out([each.take(each.t <= last) for each in trajectories], config.validation)
    splits = [
        np.pad(part.split, (0, len(each) - len(part)), constant_values=TEST)
        for each, part in zip(trajectories, known, strict=True)
    ]
    return [replace(each, split=split) for each, split in zip(trajectories, splits, strict=True)]


def _noisy(config: SimulatedConfig, values: Floats, sizes: list[int], seed: int) -> Floats:
    """`sizes` says how many columns each observable has: those of an array get one level of noise."""
    if min(config.noise, config.relative_noise) < 0:
        raise bad_config("dataset.noise", "The noise is negative.", "Give 0 or more.")
    means = [part.mean() for part in np.split(np.abs(values).mean(0), np.cumsum(sizes)[:-1])]
    spread = np.hypot(config.noise, config.relative_noise * np.repeat(means, sizes))
    return values + spread * np.random.default_rng([seed, 2]).standard_normal(values.shape)  # type: ignore[no-any-return]


def _cached_truth(config: SimulatedConfig, written: Written, blank: Dataset, seed: int) -> Floats:
    blank = _with_start_noise(config, written, blank, seed)
    offsets = [
        np.array(list(each.covariates.values())) for each in blank.trajectories if _start_noises(config)
    ]
    drawn = b"".join(
        x.tobytes() for x in (*map(blank.stacked, blank.columns), *offsets, *blank.arrays.values())
    )
    physics = replace(config, noise=0, relative_noise=0, validation=0)
    digest = hashlib.sha256(
        repr((_RECIPE, version("torchdiffeq"), torch.__version__, physics)).encode() + drawn
    )
    path = cache_folder("simulated") / f"{digest.hexdigest()[:32]}.npz"
    try:
        with np.load(path) as stored:
            return stored["values"]  # type: ignore[no-any-return]
    except Exception:  # The cache file is absent, or fails the archive's checksum.
        pass
    with default_dtype(torch.float64):
        values = _truth(config, written.config, blank)
    with suppress(DiagnosticError), replacing(path.with_suffix(f".{os.getpid()}")) as file:
        np.savez(file, values=values)
    with suppress(OSError):
        path.with_suffix(f".{os.getpid()}").replace(path)
    return values


def _equations(config: SimulatedConfig) -> EquationsConfig:
    events = {
        name: build(EventConfig, spec, f"dataset.events.{name}") for name, spec in config.events.items()
    }
    states = {
        name: {key: value for key, value in state.items() if key != "noise"}
        if isinstance(state, dict)
        else state
        for name, state in config.states.items()
    }
    observe = config.observe or {name: name for name in states}
    equations = EquationsConfig(
        "equations", states, dict(config.parameters), {}, config.define, config.equations, observe, events
    )
    check_equations(equations, "dataset")
    return equations


def _start_noises(config: SimulatedConfig) -> dict[str, float]:
    found = {
        n: each["noise"] for n, each in config.states.items() if isinstance(each, dict) and "noise" in each
    }
    for name, spread in found.items():
        if type(spread) not in (int, float) or not 0 <= spread < math.inf:
            message = f"{spread!r} is not a standard deviation."
            raise bad_config(f"dataset.states.{name}.noise", message, "Give a number, 0 or more.")
    return found


def _with_start_noise(config: SimulatedConfig, written: Written, blank: Dataset, seed: int) -> Dataset:
    """If any state has `noise`: a further covariate for each element of the states, to add to its start."""
    if not (spreads := _start_noises(config)):
        return blank
    names, draws, count = [], [], len(blank.trajectories)
    for state in config.states:
        names += (elements := [f"noise({element})" for element in written.elements(state)])
        random = np.random.default_rng([seed, 3, *state.encode()])
        draws.append(spreads.get(state, 0) * random.standard_normal((count, len(elements))))
    trajectories = [
        replace(each, covariates=each.covariates | dict(zip(names, row.tolist(), strict=True)))
        for each, row in zip(blank.trajectories, np.hstack(draws), strict=True)
    ]
    return replace(blank, trajectories=trajectories, covariates=(*blank.covariates, *names))


class _NoisyStart(nn.Module):
    """Adds the last covariates to the initial state."""

    def __init__(self, start: nn.Module, states: int, end: int) -> None:
        super().__init__()
        self.start, self.states, self.end = start, states, end

    def forward(self, point: Point) -> Tensor:
        y, times = self.start(point).tensor_split([self.states], 1)
        return torch.cat([y + point.args[:, self.end - self.states : self.end], times], 1)


def _truth(config: SimulatedConfig, equations: EquationsConfig, blank: Dataset) -> Floats:
    model, placement = (
        build_equations(equations, blank, "dataset"),
        Placement(torch.device("cpu"), torch.float64),
    )
    if _start_noises(config):
        assert model.dynamics is not None
        start = _NoisyStart(model.dynamics.start, len(model.states), model.layout.first_initial)
        model.dynamics = replace(model.dynamics, start=start)
    if config.plane is not None:
        if len(config.plane) != 2:
            raise bad_config("dataset.plane", "A plane has two coordinates.", "Give two expressions.")
        assert model.function_of is not None
        model.function_of([(text, "dataset.plane") for text in config.plane])
    name = "rk4" if config.step else "stiff" if config.stiff else "dopri8"
    method = Method(name, rtol=_TOLERANCE, atol=_TOLERANCE / 100, step=config.step or math.inf)
    problem = locked(simulation_problem(Timeline(model, blank), placement))
    engines: list[Engine] = [TorchdiffeqEngine(land_on_samples=True)] if name == "dopri8" else []
    engine = next(e for e in (*engines, NativeEngine(), TorchEngine()) if not e.refusals(problem, method))
    backend = Backend(placement, engine, method)
    if method.adaptive:
        sizes = tuple(simulated_sizes(model, blank, backend).tolist())
        backend = replace(backend, method=replace(method, sizes=sizes, time_scale=time_scale(blank)))
    simulation = simulate(model, blank, backend)
    if simulation.solution is not None and simulation.solution.failed:
        reason = failure_finding(simulation.solution, problem.schedule).message
        raise bad_config("dataset", f"The dataset could not be simulated. {reason}", "Check its parameters.")
    refuse_negative_bases(simulation, placement)
    return simulation.observables
