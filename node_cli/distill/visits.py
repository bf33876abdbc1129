"""Each network's inputs along the trained trajectories, and the regression of its outputs on terms."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.data.dataset import Dataset, Floats
from node_cli.diagnostic import DiagnosticError, bad_config
from node_cli.distill.library import Library, Term
from node_cli.distill.subsets import Regression
from node_cli.engines.eager.engine import TorchEngine
from node_cli.expressions import trees
from node_cli.expressions.evaluate import evaluate
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Scope
from node_cli.models.formulas import Formulas
from node_cli.models.model import Model
from node_cli.ode.system import Point
from node_cli.training.backend import Backend
from node_cli.training.simulation import failure_finding, row_points, simulate

_MOST_POINTS, _MOST_CELLS, _MOST_VISITS = 5000, 1_000_000, 50_000  # Rows; with their states; for a network.
Calls = list[list[Tensor]]  # For each network, the arguments of each call.


def visited_arguments(model: Model, dataset: Dataset, backend: Backend, objective: Any) -> list[Tensor]:
    """Each network's inputs, from every call in the model. An event's action counts only where it fired."""
    simulation, system = simulate(model, dataset, backend), model.system
    timeline, solution = simulation.timeline, simulation.solution
    assert solution is not None and simulation.schedule is not None
    if solution.failed:
        finding = failure_finding(solution, simulation.schedule)
        raise DiagnosticError(replace(finding, fix="Distil a run whose training trajectories can be solved."))
    points = row_points(timeline, backend.placement, simulation.states)
    live = np.flatnonzero(timeline.time <= solution.end[timeline.owner])
    most = min(_MOST_POINTS, max(1, _MOST_CELLS // len(model.states)))
    along = _rows(points, live[:: 1 + len(live) // most])
    calls: Calls = [[] for _ in model.networks]
    with torch.no_grad(), _recording(model, calls):
        for function in filter(None, (system.field, system.conditions, model.observation.channels)):
            function(along)
        system.start(_rows(points, timeline.offsets[:-1]))
        if objective is not None and model.function_of is not None:
            model.function_of([(objective, "loss.minimize")])(_rows(points, timeline.offsets[1:] - 1))
    _record_actions(model, dataset, backend, calls)
    blank = [network.centre.new_zeros((0, len(network.centre))) for network in model.networks.values()]
    joined = [torch.cat([none, *recorded]) for none, recorded in zip(blank, calls, strict=True)]
    return [_sample(rows[rows.isfinite().all(1)]) for rows in joined]


def _sample(rows: Tensor) -> Tensor:
    """At random, since a stride could keep the same elements of an array at every time."""
    if len(rows) <= _MOST_VISITS:
        return rows
    return rows[torch.from_numpy(np.random.default_rng(0).choice(len(rows), _MOST_VISITS, replace=False))]


def _rows(points: Point, rows: Any) -> Point:
    return Point(*(x[torch.from_numpy(rows)] if x.dim() else x for x in points))


@contextmanager
def _recording(model: Model, calls: Calls) -> Iterator[None]:
    def note(recorded: list[Tensor], module: nn.Module, arguments: tuple[Tensor]) -> None:
        recorded.append(arguments[0].detach().flatten(0, -2).clone())

    with ExitStack() as stack:
        for network, recorded in zip(model.networks.values(), calls, strict=True):
            stack.enter_context(network.register_forward_pre_hook(partial(note, recorded)))
        yield


def _record_actions(model: Model, dataset: Dataset, backend: Backend, calls: Calls) -> None:
    actions = [event.action for event in model.system.events]
    acting = [each for each in actions if isinstance(each, Formulas) and each.program.uses("network")]
    firings: list[tuple[nn.Module, Point]] = []

    def note(action: nn.Module, arguments: tuple[Point]) -> None:
        firings.append((action, Point(*(x.detach().clone() for x in arguments[0]))))

    with ExitStack() as stack:
        for action in acting:
            stack.enter_context(action.register_forward_pre_hook(note))
        if acting:  # Compiled code would call no hook.
            simulate(model, dataset, replace(backend, engine=TorchEngine()))
    with torch.no_grad(), _recording(model, calls):
        for fired, point in firings:
            fired(point)


def imitation(library: Library, terms: list[Term], model: Model, arguments: list[Tensor]) -> Regression:
    """The terms against the networks' own values, each output in units of its calibrated scale."""
    blocks = []
    for name, network, points in zip(library.inputs, model.networks.values(), arguments, strict=True):
        with torch.no_grad():
            values = network(points).double().numpy()
        for index, scale in enumerate(network.scale.tolist() if len(points) else ()):
            indices = [i for i, term in enumerate(terms) if term.output == (name, index)]
            augmented = np.column_stack(
                [_values(library, [terms[i] for i in indices], points), values[:, index]]
            )
            factor = np.linalg.qr(augmented / (scale * len(points) ** 0.5), mode="r")
            blocks.append(np.zeros((len(factor), len(terms) + 1)))
            blocks[-1][:, [*indices, -1]] = factor
    whole = np.concatenate([np.zeros((1, len(terms) + 1)), *blocks])
    return Regression(whole[:, :-1], whole[:, -1])


def _values(library: Library, terms: list[Term], points: Tensor) -> Floats:
    leaves = {str(i): column for i, column in enumerate(points.double().unbind(1))}
    scope = Scope(leaves, {name: (trees.number(value), name) for name, value in library.constants.items()})
    values = evaluate(Program([(term.basis, "--term") for term in terms], scope), leaves, points.double(), {})
    for term in (term for term, column in zip(terms, values.T, strict=True) if not column.isfinite().all()):
        written = trees.text(library.formula(term.output, {term: trees.ONE}))
        message = f"`{written}` is not finite at some of the states that the run visited."
        raise bad_config("--term", message, "Leave it out, or guard it, as in sqrt(max(x, 0)).")
    return values.numpy()
