"""A simulation as the tables of a run folder."""

import math
from typing import Any

import numpy as np
import pandas as pd

from node_cli.data.dataset import SPLITS, Floats
from node_cli.data.elements import families
from node_cli.models.model import Model
from node_cli.ode.solution import Status
from node_cli.training.config import LossConfig
from node_cli.training.likelihood.measurements import censored_cells
from node_cli.training.simulation import Simulation

LEADING = ("trajectory", "split", "t")
_MOST_ELEMENTS = 100  # A larger array of the equations has its pooled error alone.


def column_positions(model: Model) -> dict[str, int]:
    """Each output column's position among the states followed by the observables.

    A state whose name clashes with another column gets the suffix " (state)".
    """
    observables = {name: len(model.states) + i for i, name in enumerate(model.observation.names)}
    states = {}
    for index, name in enumerate(model.states):
        clashes = name in LEADING or (name in observables and model.observation.states.get(index) != name)
        states[f"{name} (state)" if clashes else name] = index
    return states | {f"{name} (observed)" if name in LEADING else name: i for name, i in observables.items()}


def predictions_frame(simulation: Simulation) -> pd.DataFrame:
    """The table of predictions.csv.

    A trajectory that an event stops ends with a row at that time. One that fails has no rows after it.
    """
    timeline, solution = simulation.timeline, simulation.solution
    t, keep = timeline.t, np.ones(len(timeline), bool)
    if solution is not None:
        end, status = solution.end[timeline.owner], solution.status[timeline.owner]
        past = (timeline.time > end) & (status != Status.REACHED_END)
        lost = (status == Status.NO_STEADY_STATE) & np.isnan(simulation.states).all(1)
        lost |= (end < 0) & (status < 0) & (timeline.time < end)  # It failed on the way back.
        past &= (end >= 0) | (status >= 0)
        before = np.roll(timeline.time, 1)
        first_past = past & ((before < end) | (np.diff(timeline.owner, prepend=-1) != 0))
        keep = ~(past | lost) | (first_past & (status >= Status.STOPPED))
        t = np.where(past, end + timeline.origin[timeline.owner], t)
    ids = np.array([trajectory.id for trajectory in timeline.trajectories], object)
    leading = (ids[timeline.owner], np.array(SPLITS, object)[timeline.split], t)
    positions = column_positions(timeline.model)
    values = np.hstack([simulation.states, simulation.observables])[keep][:, [*positions.values()]]
    labels = pd.DataFrame({name: column[keep] for name, column in zip(LEADING, leading, strict=True)})
    return pd.concat([labels, pd.DataFrame(values, columns=list(positions))], axis=1)


def events_frame(simulation: Simulation) -> pd.DataFrame:
    timeline, firings = simulation.timeline, simulation.solution.firings if simulation.solution else ()
    rows = [
        (
            timeline.trajectories[f.index].id,
            timeline.model.system.events[f.event].name,
            f.t + timeline.origin[f.index],
        )
        for f in sorted(firings, key=lambda firing: firing.index)
    ]
    return pd.DataFrame(rows, columns=["trajectory", "event", "t"])


def error_metrics(simulation: Simulation, split: int, loss: LossConfig) -> dict[str, Any] | None:
    """In the data's units. Where a trajectory failed they are NaN, which the files write as null."""
    timeline, names = simulation.timeline, simulation.timeline.model.observation.names
    rows = (timeline.split == split) & ~timeline.skipped
    if not rows.any():
        return None
    measured = timeline.columns(names)[rows]
    present = ~np.isnan(measured) & ~censored_cells(loss, timeline)[rows]
    with np.errstate(over="ignore"):
        squares = np.where(present, simulation.observables[rows] - measured, 0) ** 2
    sums = dict(zip(names, np.column_stack([squares.sum(0), present.sum(0)]), strict=True))
    outputs = (each.positions[each.positions >= 0] for each in timeline.model.arrays if each.kind == "output")
    unlisted = {names[i] for positions in outputs if len(positions) > _MOST_ELEMENTS for i in positions}
    rmse = _rmse({name: each for name, each in sums.items() if name not in unlisted})
    metrics: dict[str, Any] = {"sse": float(squares.sum()) if present.any() else None, "rmse": rmse}
    if arrays := {title: each for title, each in families(names).items() if len(each) > 1}:
        metrics["array_rmse"] = _rmse({t: np.sum([sums[n] for n in each], 0) for t, each in arrays.items()})
    if timeline.dataset.image_shape:
        metrics["psnr"] = float(-10 * np.log10(max(squares.mean(), 1e-30)))
    return metrics


def _rmse(sums: dict[str, Floats]) -> dict[str, float]:
    """From each one's sum of squares and count."""
    return {name: math.sqrt(total / count) for name, (total, count) in sums.items() if count}
