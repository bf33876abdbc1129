"""coarse-step: a fixed step's error is large enough to be fitted. Step halving estimates the error."""

import math
from typing import NamedTuple

import numpy as np
import torch

from node_cli.checks.probing import longest_step, with_method
from node_cli.data.dataset import TRAIN, Floats
from node_cli.diagnostic import Code, Diagnostic
from node_cli.ode.system import Trigger
from node_cli.training.quantities import observed_quantities, state_quantities
from node_cli.training.simulation import Simulation, simulate
from node_cli.training.tasks.factory import Tasks
from node_cli.training.timeline import Flags

# An error counts if it exceeds these fractions of both the column's spread and its noise.
OF_SPREAD, OF_NOISE = 3e-4, 0.2
_OF_SIZE = 1e-2  # The fraction of the states' size that is allowed when there are no data.


def applies(tasks: Tasks) -> bool:
    """To fixed-step solves, unless an `every_step` event makes the solution depend on the steps by design."""
    model = tasks.variables.model
    solved = model.dynamics is not None and not tasks.backend.method.adaptive
    return solved and not model.system.triggered_by(Trigger.EVERY_STEP)


class _Change(NamedTuple):
    """What halving the step does to one column."""

    name: str
    size: float  # The root mean square of the change.
    allowed: float  # The largest error that is not reported.
    magnitude: float  # The root mean square of the column.


def coarse_step(tasks: Tasks, simulation: Simulation, segment: int | None) -> Diagnostic | None:
    """`simulation` is of the whole dataset, at the model's present values."""
    method, timeline, step = tasks.backend.method, simulation.timeline, longest_step(tasks)
    if not step > 0:
        return None
    order = method.tableau.order if method.has_tableau else 2
    rows = timeline.split == TRAIN
    if segment:  # Training solves only this far, and beyond it a chaotic system diverges at any step.
        rows &= np.arange(len(timeline)) - timeline.offsets[timeline.owner] < segment
    finer = simulate(timeline.model, tasks.dataset, with_method(tasks.backend, step=step / 2, max_steps=None))
    assert finer.solution is not None
    # Ignore changes that rounding could explain: up to eps/2 a step, which a shorter step cannot reduce.
    rounding = 0.5 * torch.finfo(tasks.backend.placement.dtype).eps * finer.solution.counts[:, 1].max()
    share = 1 - 0.5**order  # Richardson: change = error * (1 - 2**-order).
    changes = [each for each in _changes(simulation, finer, rows) if each.size > rounding * each.magnitude]
    large = [each for each in changes if 0 < each.allowed < each.size / share]
    if not large:
        return None
    name, size, allowed, _ = max(large, key=lambda each: each.size / each.allowed)
    error = size / share
    message = (
        f"In steps of {step:.6g}, the error of {method.name} in {name} is about {error:.2g}, "
        f"where the data call for less than {allowed:.2g}. Training would learn that error as physics."
    )
    shorter = rounded_down(step * min(0.5, (0.25 * allowed / error) ** (1 / order)))
    fix = f"Use solver.step={shorter:g}, or an adaptive solver such as solver=auto."
    return Diagnostic(Code.COARSE_STEP, message, fix, "warning", key="solver.step")


def _changes(coarse: Simulation, fine: Simulation, rows: Flags) -> list[_Change]:
    timeline, model = coarse.timeline, coarse.timeline.model
    if not timeline.dataset.measured:
        pairs = (
            (q.name, q.of(coarse.states[rows]), q.of(fine.states[rows])) for q in state_quantities(model)
        )
        size = rms(fine.states[rows])
        return [_Change(name, rms(a - b), _OF_SIZE * max(size, rms(b)), rms(b)) for name, a, b in pairs]
    changes = []
    tables = [
        each[rows]
        for each in (coarse.observables, fine.observables, timeline.columns(model.observation.names))
    ]
    for quantity in observed_quantities(model):
        name, (a, b, data) = quantity.name, map(quantity.of, tables)
        if (known := ~np.isnan(data)).any():
            a, b, data = a[known], b[known], data[known]
            allowed = max(OF_SPREAD * (data.std() or np.abs(data).max()), OF_NOISE * noise_level(a - data))
            changes.append(_Change(name, rms(a - b), float(allowed), rms(b)))
    return changes


def noise_level(residuals: Floats) -> float:
    """The standard deviation of the residuals' white noise, from their second differences.

    Their smooth part is left out, since training may yet remove it.
    """
    residuals = residuals[np.isfinite(residuals)]
    if len(residuals) < 5:
        return 0.0
    # A second difference of white noise has deviation sqrt(6) sigma, and median size 0.6745 times that.
    return min(rms(residuals), float(np.median(np.abs(np.diff(residuals, 2)))) / (0.6745 * math.sqrt(6)))


def rms(values: Floats) -> float:
    finite = values[np.isfinite(values)]
    return float(np.hypot.reduce(finite) / math.sqrt(len(finite))) if len(finite) else 0.0


def rounded_down(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return math.floor(value / power) * power
