"""Confidence bands by the delta method: g'Cg, for a prediction's gradient g and the fit's covariance C."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from node_cli.data.dataset import Floats, Trajectory
from node_cli.diagnostic import bad_config
from node_cli.engines.jacobians import row_jacobians, weight_jacobian
from node_cli.models.model import Model
from node_cli.models.observation import Differences
from node_cli.ode.problem import Ints, Problem
from node_cli.phases import tracked
from node_cli.runner.inference.changes import Changes
from node_cli.runner.inference.prediction import Prediction
from node_cli.runner.tables import LEADING, predictions_frame
from node_cli.tensors import to_host
from node_cli.training.backend import Backend
from node_cli.training.estimate import Estimate, no_intervals
from node_cli.training.simulation import Simulation, as_solved, row_points
from node_cli.training.uncertainty import FIRMER, RIDGE, ROUGHEST, held_by_ridge, on_bounds

_ROUGH = 0.5  # A standard error, as a share of the value.


class Bands:
    def __init__(self, fit: Estimate, level: float, changes: Changes) -> None:
        if fit.equations.subspace or not fit.equations.error <= ROUGHEST:
            message = "This model is too large for the covariance of all its trained values."
            raise no_intervals(message, "Train a sweep of seeds, and give its folder.")
        self.fit, self.variables, self.x = fit, fit.task.variables, to_host(fit.x)
        self.reach, everything = fit.reach(level), np.arange(self.variables.size)
        self.loose, self.firm = (fit.covariances(everything, ridge) for ridge in (RIDGE, FIRMER))
        self.given = [place for name, place in self.variables.listed.items() if name in changes.values]
        self.notes: dict[str, None] = {}
        self.rough = self._roughly_known()
        if not fit.task.space.named.all():
            self.notes[_OF_A_NETWORK] = None

    def _roughly_known(self) -> dict[str, int]:
        """Parameters that may be anywhere, or positive ones that may be off by a large factor."""
        space, loose, firm = self.fit.task.space, self.loose.diagonal(), np.abs(self.firm.diagonal())
        positive = (space.low >= 0) | np.isin(np.arange(len(space.low)), space.logarithmic)
        wide = firm > (_ROUGH * self.x[: len(firm)]) ** 2
        rough = held_by_ridge(loose, firm) | (positive[: len(firm)] & wide)
        return {name: place for name, place in self.variables.listed.items() if rough[place]}

    def added_to(
        self,
        prediction: Prediction,
        simulation: Simulation,
        problem: Problem | None,
        backend: Backend,
        notes: list[str],
    ) -> Prediction:
        """With NAME_low and NAME_high after each NAME. A model with no equations has no problem."""
        spreads = self.spreads(simulation, problem, backend)
        values, states = np.hstack([simulation.states, simulation.observables]), simulation.states.shape[1]
        ends = (np.hsplit(values + way * self.reach * spreads, [states]) for way in (-1, 1))
        low, high = (predictions_frame(replace(simulation, states=y, observables=seen)) for y, seen in ends)
        if np.isinf(spreads).any():
            self.notes["Some bands are infinite: the data do not determine those predictions."] = None
        table = with_bands(prediction.table, low, high)
        return replace(prediction, table=table, notes=(*prediction.notes, *notes, *self.notes))

    def spreads(self, simulation: Simulation, problem: Problem | None, backend: Backend) -> Floats:
        """The standard error of each state and observable, at each row."""
        timeline, model = simulation.timeline, simulation.timeline.model
        if problem is None:
            points, channels = row_points(timeline, backend.placement), model.observation.channels
            slopes = weight_jacobian(channels, points, model.weights, model.observation.width)
            return self.spread(to_host(slopes), np.arange(model.weights.size))
        return np.concatenate(list(self.by_trajectory(simulation, problem, backend)))

    def by_trajectory(self, simulation: Simulation, problem: Problem, backend: Backend) -> Iterator[Floats]:
        timeline, model = simulation.timeline, simulation.timeline.model
        columns = tuple(sorted({each.column for each in self.variables.per_trajectory}))
        problem = replace(problem, parameter_columns=columns)
        solver, args = backend.bind(as_solved(problem, backend)), to_host(problem.parameters)
        weights = model.weights.flatten(model.weights.tensors, problem.args)
        for i in tracked("Taking the bands", range(len(timeline.trajectories))):
            trajectory, times = (
                timeline.trajectories[i],
                timeline.time[timeline.offsets[i] : timeline.offsets[i + 1]],
            )
            found = solver.jacobian(weights, problem.parameters, np.array([i]))
            if found.failed or found.grad_weights is None or found.grad_parameters is None:
                yield np.full((len(times), len(model.states) + len(model.observation.names)), np.nan)
                continue
            own, shares = self.sources(trajectory, dict(zip(columns, args[i].tolist(), strict=True)))
            slopes = torch.cat([found.grad_weights, found.grad_parameters @ weights.new_tensor(shares)], 2)
            slopes = _observed(model, times, found.outputs, slopes)
            yield self.spread(to_host(slopes), np.concatenate([np.arange(len(weights)), own]))

    def sources(self, trajectory: Trajectory, args: dict[int, float]) -> tuple[Ints, Floats]:
        """The variables that these args come from, and each one's share in each: its own, or a mean."""
        variables, shares = self.variables, dict[int, Floats]()
        for row, (column, value) in zip(np.eye(len(args)), args.items(), strict=True):
            own = variables.index.get((trajectory.id, column))
            if own is not None and value == self.x[own]:
                shares[own] = row
            elif column < len(variables.model.trajectory_parameters) and np.isclose(
                value, variables.model.mean_of(column), 1e-6, 0
            ):
                places = [place for (_, each), place in variables.index.items() if each == column]
                shares |= dict.fromkeys(places, row / len(places))
                self.notes[_OF_THE_MEAN] = None
        return np.array(list(shares), np.int64), np.reshape(list(shares.values()), (len(shares), len(args))).T

    def spread(self, slopes: Floats, places: Ints) -> Floats:
        slopes = np.where(np.isin(places, self.given), 0.0, slopes)
        loose, firm = (
            ((slopes @ each[np.ix_(places, places)]) * slopes).sum(-1) for each in (self.loose, self.firm)
        )
        unknown = (slopes[..., np.isin(places, self.fit.without_effect)] != 0).any(-1)
        if (slopes[..., on_bounds(self.fit.task, self.fit.x)[places]] != 0).any():
            self.notes["Parameters that are on a bound are taken as exact, so the bands are too narrow."] = (
                None
            )
        felt = places[slopes.any(tuple(range(slopes.ndim - 1)))]
        if rough := [name for name, place in self.rough.items() if place in felt]:
            self.notes[_NOT_LINEAR.format(", ".join(rough[:3]))] = None
        return np.where(unknown | held_by_ridge(loose, firm), np.inf, np.sqrt(np.abs(firm)))


_NOT_LINEAR = (
    "The data fix {} only roughly, and a band takes the model to be linear. It may be much too narrow "
    "under other conditions than the data's: predict with --set at the ends that node-profile gives."
)
_OF_A_NETWORK = (
    "A network's band holds only near the states and inputs of its training. Further off it is too narrow: "
    "compare an ensemble of seeds."
)
_OF_THE_MEAN = (
    "A trajectory that was not trained has the band of the mean one, without their spread about it."
)


def _observed(model: Model, times: Floats, outputs: Tensor, slopes: Tensor) -> Tensor:
    """Through any finite differences, from the channels to the observables."""
    observation, states = model.observation, len(model.states)
    if observation.combine is None:
        return slopes
    differences = Differences(observation.orders, [times], outputs)
    with torch.enable_grad():
        taken = differences(outputs[:, states:]).requires_grad_()
        (outer,) = row_jacobians(observation.combine(taken), [taken])
    return torch.cat([slopes[:, :states], outer @ differences(slopes[:, states:])], 1)


def with_bands(table: pd.DataFrame, low: pd.DataFrame, high: pd.DataFrame) -> pd.DataFrame:
    columns = {name: table[name] for name in LEADING}
    for name in table.columns[len(LEADING) :]:
        for taken in sorted({f"{name}_low", f"{name}_high"} & set(table.columns)):
            message = f"The band of {name} would have the name of the model's own {taken}."
            raise bad_config("--bands", message, f"Rename {taken}, and train with train.init_from.")
        columns |= {name: table[name], f"{name}_low": low[name], f"{name}_high": high[name]}
    return pd.DataFrame(columns)
