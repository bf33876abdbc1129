"""A model solved on a dataset's rows, and read at some of them."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch

from node_cli.checks.groups import is_custom
from node_cli.checks.rules.compiled_code import departures
from node_cli.data.dataset import Dataset, Floats
from node_cli.data.elements import find_arrays
from node_cli.diagnostic import Diagnostic, bad_config, suggest
from node_cli.engines.eager.engine import TorchEngine
from node_cli.ode.problem import Problem
from node_cli.runner.inference.grid import Flags
from node_cli.runner.tables import events_frame, predictions_frame
from node_cli.training.backend import Backend
from node_cli.training.simulation import (
    Simulation,
    failure_finding,
    simulate,
    simulation_problem,
    solve_simulation,
)
from node_cli.training.timeline import Timeline

PAST_THE_DATA = "forecast"


@dataclass(frozen=True)
class Prediction:
    table: pd.DataFrame  # As predictions.csv.
    events: pd.DataFrame  # As events.csv.
    outcomes: dict[str, str]  # For each trajectory: reached_end, the event that stopped it, or a failure.
    failure: Diagnostic | None
    notes: tuple[str, ...]  # What was read and assumed.
    covariates: dict[str, dict[str, float]] = field(default_factory=dict)  # Of each trajectory.

    def array(self, name: str) -> Floats:
        """The table's columns of an array, such as u[0,0] to u[31,31], as (rows, *shape)."""
        arrays = {each.name: each for each in find_arrays(self.table.columns)}
        if name not in arrays:
            raise bad_config("name", f"The prediction has no whole array '{name}'.", suggest(name, arrays))
        return self.table[list(arrays[name].elements)].to_numpy(np.float64).reshape(-1, *arrays[name].shape)


def solve_faithfully(
    timeline: Timeline, sampled: Flags, args: Floats, backend: Backend
) -> tuple[Simulation, list[str]]:
    """Also gives a note, if compiled code departs from a user's module on these paths and torch took over."""
    simulation = solve_at(timeline, sampled, args, backend)
    for found in departures(simulation, backend) if is_custom(timeline.model) else ():
        note = f"The torch engine made this prediction, since {found.message}."
        return solve_at(timeline, sampled, args, replace(backend, engine=TorchEngine())), [note]
    return simulation, []


def solve_at(timeline: Timeline, sampled: Flags, args: Floats, backend: Backend) -> Simulation:
    """Solve with outputs at the `sampled` rows only.

    The other rows still supply inputs and doses, and fixed steps still end on them.
    """
    model = timeline.model
    masks = np.split(sampled, timeline.offsets[1:-1])
    kept = [each.take(mask) for each, mask in zip(timeline.trajectories, masks, strict=True)]
    samples = Timeline(model, replace(timeline.dataset, trajectories=kept))
    if model.dynamics is None:
        return simulate(model, samples.dataset, backend)
    return solve_simulation(problem_at(timeline, sampled, args, backend), samples, backend, log_events=True)


def problem_at(timeline: Timeline, sampled: Flags, args: Floats, backend: Backend) -> Problem:
    schedule, _ = timeline.schedule(sampled, land_on_all=not backend.method.adaptive)
    problem = simulation_problem(timeline, backend.placement)
    given = problem.args[:, args.shape[1] :]  # The states that trajectories bring with them.
    return replace(problem, schedule=schedule, args=torch.cat([backend.placement.tensor(args), given], 1))


def as_prediction(simulation: Simulation, data: Dataset, notes: list[str]) -> Prediction:
    """`data` is the dataset before any rows were added."""
    table, solution, schedule = predictions_frame(simulation), simulation.solution, simulation.schedule
    ends = {each.id: each.t[-1] for each in data.trajectories}
    past = table["t"] > table["trajectory"].map(ends)
    table.loc[past, "split"] = PAST_THE_DATA
    if past.any() and data.inputs:
        notes = [
            *notes,
            f"Past the end of the data, inputs are held at their last values: {', '.join(data.inputs)}.",
        ]
    failure = failure_finding(solution, schedule) if solution and schedule and solution.failed else None
    outcomes = dict(zip(ends, simulation.outcomes(), strict=False))
    covariates = {each.id: each.covariates for each in simulation.timeline.trajectories}
    return Prediction(table, events_frame(simulation), outcomes, failure, tuple(notes), covariates)
