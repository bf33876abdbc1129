"""root-at-zero: what was assumed of a root whose base is zero. And non-finite, if it is far below."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from node_cli.data.dataset import Floats
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.expressions.algebra import Term
from node_cli.expressions.roots import bases_in_use
from node_cli.models.formulas import Formulas
from node_cli.models.model import Model
from node_cli.ode.system import Point
from node_cli.tensors import to_host
from node_cli.training.backend import Placement
from node_cli.training.simulation import Simulation, row_points
from node_cli.training.timeline import Flags, Timeline

# As shares of the base's largest size. The second allows for a noisy first sample, and for a coarse step.
_ZERO, _FAR_BELOW = 1e-6, 0.05


def _bases(model: Model) -> Iterator[tuple[Term, Formulas, list[Any] | None]]:
    """Each root of a state, a function for its base, and the columns if only one observable has it."""
    field, observation = model.dynamics and model.dynamics.field, model.observation
    if not isinstance(field, Formulas) or not isinstance(observation.channels, Formulas):
        return
    if not any(step.singular for f in (field, observation.channels) for _, step in f.program.live):
        return
    flow = field.symbols.flow()
    channels = observation.channels.terms(flow)
    names = iter([None] * len(channels) if observation.combine else observation.names)
    columns = [[*islice(names, math.prod(shape))] for shape in observation.channels.program.shapes]
    for terms, column in [
        (list(flow.slopes.values()), None),
        *(([c], None if None in its else its) for c, its in zip(channels, columns, strict=True)),
    ]:
        for root, base in bases_in_use(flow, terms):
            yield root, field.symbols.function_of_terms(flow, [base]), column


def refuse_negative_bases(simulation: Simulation, placement: Placement, args: Floats | None = None) -> None:
    for finding in root_findings(simulation, placement, args):
        if finding.severity == "error":
            raise DiagnosticError(finding)


def root_findings(
    simulation: Simulation, placement: Placement, args: Floats | None = None
) -> list[Diagnostic]:
    """`args` are those that it was solved with, if they are not the timeline's."""
    timeline, findings = simulation.timeline, []
    for root, base, column in _bases(timeline.model):
        with torch.no_grad():
            values, measured = (
                to_host(base(_with_starts(simulation.timeline, placement, states, args)))
                for states in (simulation.states, _measured_states(simulation))
            )
        size = np.nan_to_num(np.abs([values, measured]), posinf=0).max()
        values = np.fmin.reduce(values, 1)  # The least element of an array.
        values[~_rows_used(simulation, column)] = np.nan
        if (values <= _ZERO * size).any():
            negative = values < -_FAR_BELOW * size
            row = int(np.argmax(negative if negative.any() else values <= _ZERO * size))
            findings.append(_finding(simulation, root, row, values[row] if negative.any() else None))
    return findings


def _measured_states(simulation: Simulation) -> Floats:
    states = simulation.states.copy()
    for state, column in simulation.timeline.model.observation.states.items():
        states[:, state] = simulation.timeline.column(column)
    return states


def _with_starts(timeline: Timeline, placement: Placement, states: Floats, args: Floats | None) -> Point:
    """Each trajectory's start, which need not be a row of the data, and then the rows."""
    rows, first = row_points(timeline, placement, states), torch.from_numpy(timeline.offsets[:-1])
    rows = rows if args is None else rows._replace(args=placement.tensor(args[timeline.owner]))
    starts = Point(*(x[first] if x.dim() else x for x in rows))._replace(t=placement.tensor(timeline.origin))
    starts = starts._replace(y=timeline.model.system.start(starts)[:, : states.shape[1]])
    return Point(*(torch.cat([a, b]) if b.dim() else b for a, b in zip(starts, rows, strict=True)))


def _rows_used(simulation: Simulation, column: list[str] | None) -> Flags:
    timeline = simulation.timeline
    rows = np.ones(len(timeline), bool) if column is None else ~np.isnan(timeline.columns(column)).all(1)
    return np.concatenate([np.full(len(timeline.origin), column is None), rows])


def _finding(simulation: Simulation, root: Term, row: int, negative: float | None) -> Diagnostic:
    timeline = simulation.timeline
    t = float(np.concatenate([timeline.origin, timeline.clock])[row])
    name = timeline.trajectories[np.concatenate([np.arange(len(timeline.origin)), timeline.owner])[row]].id
    key, (operation, what) = root.step.key, ("sqrt", "root") if root.op == "sqrt" else ("pow", "power")
    if negative is not None:
        message = f"The base of this {what} is {negative:.6g} at t = {t:.6g}, where the {what} is NaN."
        fix = "Keep it above zero; or write max(x, 0) for the base, if the term is meant to vanish there."
        return Diagnostic(
            Code.NON_FINITE, message, fix, key=key, operation=operation, phase="forward", t=t, trajectory=name
        )
    message = (
        f"The base of this {what} is zero at t = {t:.6g}. The {what} and its slope were taken as zero there, "
        "and also where the solver's error left the base just below zero."
    )
    fix = "Nothing, if that is what you mean. Writing max(x, 0) for the base says so."
    return Diagnostic(Code.ROOT_AT_ZERO, message, fix, "advice", key=key, t=t, trajectory=name)
