"""A solver for trajectories that start at rest or are sampled at rest, made of an engine's ordinary ones.

The samples at rest become a further piece of their trajectory, which starts at the rest and has no length.
So one solve gives all outputs, from states that are among its parameters, and the chain rule does the rest.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from node_cli.diagnostic import bad_config
from node_cli.engines.steady.modules import GIVEN, Extension, Plain, State
from node_cli.engines.steady.relaxation import Relaxation, States
from node_cli.ode.locking import locked
from node_cli.ode.method import Method
from node_cli.ode.problem import INPUT, SAMPLE, Floats, Ints, Problem, Schedule
from node_cli.ode.rules import MOST_STEADY_STATES
from node_cli.ode.solution import Gradient, Solution, Status, Tape, Unrest
from node_cli.ode.solver import Engine, Solver
from node_cli.ode.system import Point, Trigger
from node_cli.tensors import to_host


def bind(engine: Engine, problem: Problem, method: Method) -> Solver:
    """The engine's own solver, unless the problem has a steady state."""
    if problem.system.steady_start is None and not problem.schedule.rests.any():
        return engine.bind(problem, method)
    _check(engine, problem)
    return SteadySolver(engine, problem, method)


def _check(engine: Engine, problem: Problem) -> None:
    system = problem.system
    if not engine.capabilities.implicit:
        message = f"The {engine.name} engine cannot find a steady state, since it has no stiff method."
        raise bad_config("engine", message, "Use engine=auto.")
    if system.states > MOST_STEADY_STATES:
        message = f"Steady states are found for up to {MOST_STEADY_STATES:,} states, not {system.states:,}."
        raise bad_config("model.states", message, "Solve for a long time instead.")
    for index in system.triggered_by(Trigger.EVERY_STEP):
        message = f"A model with the `every_step` event '{system.events[index].name}' has no steady state."
        raise bad_config("model.events", message, "Write its effect into the equations.")


class SteadyStarts:
    """The rest before each trajectory. Those that would relax alike share one relaxation."""

    def __init__(self, engine: Engine, problem: Problem, method: Method) -> None:
        self.problem, schedule, steady = problem, problem.schedule, problem.system.steady_start
        self.rows = self.groups = self.leaders = np.zeros(0, np.int64)
        if steady is None:
            return
        t, table = schedule.origin + schedule.start, problem.table[torch.from_numpy(schedule.first_row)]
        self.rows = np.flatnonzero(schedule.resumed == 0)
        if steady.where is not None:
            zero = table.new_zeros(())
            holds = to_host(steady.where(Point(zero, zero, zero, table[:, :0], problem.args, table)))
            self.rows = self.rows[holds[self.rows, 0] != 0]
        if not len(self.rows):
            return
        own = np.arange(len(t)) * bool(steady.args & set(problem.parameter_columns))
        read = [to_host(problem.args)[:, sorted(steady.args)], to_host(table)[:, sorted(steady.cells)]]
        keys = np.column_stack([own, t * steady.reads_time, *read])[self.rows]
        _, first, self.groups = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        self.leaders, self.named = self.rows[first], steady.system.states
        relaxing = locked(replace(problem.select(self.leaders), system=steady.system))
        self.relaxation = Relaxation(
            engine, relaxing, replace(method, sizes=method.sizes[: self.named] or (1.0,) * self.named)
        )

    def __call__(self, weights: Tensor, parameters: Tensor, derivative: bool) -> States:
        """Zero for the trajectories that do not start at rest."""
        system, count = self.problem.system, len(parameters)
        shape = (count, system.states, system.weights.size + parameters.shape[1])
        states = States(
            np.zeros(shape[:2]), np.zeros(shape) if derivative else None, np.zeros((count, 2), np.int64)
        )
        if not len(self.rows):
            return states
        own = parameters[torch.from_numpy(self.leaders)]
        start = self.relaxation.starts(weights, own, derivative)
        rests = self.relaxation.settle(weights, own, start).select(self.groups)
        states.y[self.rows, : self.named], states.steps[self.rows] = rests.y[:, : self.named], rests.steps
        states.unrest = {int(self.rows[row]): why for row, why in rests.unrest.items()}
        if states.derivative is not None and rests.derivative is not None:
            states.derivative[self.rows, : self.named] = rests.derivative[:, : self.named]
        return states


class SteadySolver(Solver):
    def __init__(self, engine: Engine, problem: Problem, method: Method) -> None:
        self.engine, self.problem, self.method = engine, problem, method
        self.extension = Extension(problem.system, problem.args.shape[1])
        self.weights, self.parameters = problem.system.weights.size, len(problem.parameter_columns)
        self.starts = SteadyStarts(engine.for_searching(), problem, method)
        # A trajectory's samples at rest are its last points. The first of them also ends the way there.
        schedule, rests = problem.schedule, problem.schedule.rests
        owner = np.repeat(np.arange(len(schedule)), np.diff(schedule.offsets))
        self.ending, first = np.unique(owner[rests], return_index=True)
        self.first_rests = np.flatnonzero(rests)[first]
        self.pieces, self.parents = _pieces(schedule, self.first_rests)
        self.ends = np.flatnonzero(np.isin(self.pieces.offsets[:-1], self.first_rests))
        readout = self.extension.wrap(Plain, problem.readout)
        given = np.isin(np.arange(len(self.pieces)), self.ends)
        self.inner = self._bind(self.pieces, self.parents, given.astype(np.float64), readout, problem.outputs)

    def _bind(
        self, schedule: Schedule, parents: Ints, given: Floats, readout: torch.nn.Module, outputs: int
    ) -> Solver:
        extension, problem = self.extension, self.problem
        args = extension.args(problem.args[torch.from_numpy(parents)], {GIVEN: given})
        columns = extension.parameter_columns(problem)
        extended = Problem(extension.started(), schedule, problem.table, args, readout, outputs, columns)
        return self.engine.bind(extended, self.method)

    @cached_property
    def approach(self) -> Solver:
        """As far as the last finite time, where it reads the state."""
        schedule = self.problem.schedule
        kind = np.where(schedule.kind == SAMPLE, INPUT, schedule.kind)  # Fixed steps still end on them.
        kind[self.first_rests] = SAMPLE
        keep = (schedule.kind != SAMPLE) | (kind == SAMPLE) | (not self.method.adaptive)
        way = replace(schedule, kind=kind, at_rest=None).thinned(keep).select(self.ending)
        states, given = self.problem.system.states, np.zeros(len(self.ending))
        return self._bind(way, self.ending, given, self.extension.wrap(State), states)

    @cached_property
    def relaxation(self) -> Relaxation:
        problem = replace(self.problem.select(self.ending), schedule=self.pieces.select(self.ends))
        return Relaxation(self.engine.for_searching(), problem, self.method)

    def _extended(self, parameters: Tensor, rows: Ints, y: Floats) -> Tensor:
        given = torch.tensor(y, dtype=parameters.dtype).to(parameters.device)
        return torch.cat([parameters[torch.from_numpy(rows)], given], 1)

    def _ends(self, weights: Tensor, parameters: Tensor, starts: States) -> tuple[States, Solution]:
        """The rests that the trajectories with samples there come to, and the solves that lead up to them."""
        extended, own = (
            self._extended(parameters, self.ending, starts.y),
            parameters[torch.from_numpy(self.ending)],
        )
        way = (self.approach.solve if starts.derivative is None else self.approach.jacobian)(
            weights, extended
        )
        last = States.of(way)
        if last.derivative is not None and starts.derivative is not None:
            direct, by_start = np.split(last.derivative, [self.weights + self.parameters], 2)
            last.derivative = direct + by_start @ starts.derivative
        moving = way.status == Status.REACHED_END
        timed = moving & self.relaxation.changes_later(weights, own, last.y)
        rests = self.relaxation.settle(weights, own, last, moving & ~timed)
        timed |= moving & np.isfinite(rests.y).all(1) & self.relaxation.changes_later(weights, own, rests.y)
        rests.unrest |= dict.fromkeys(np.flatnonzero(timed).tolist(), Unrest.TIME_MATTERS)
        rests.y[timed], rests.steps = np.nan, rests.steps - last.steps
        return rests, way

    def _prepared(self, weights: Tensor, parameters: Tensor, derivative: bool) -> _Prepared:
        weights, parameters = weights.detach(), parameters.detach()
        starts = self.starts(weights, parameters, derivative)
        given, way = starts.select(self.parents), None
        given.steps[1:][np.diff(self.parents) == 0] = 0
        if len(self.ending):
            rests, way = self._ends(weights, parameters, starts.select(self.ending))
            given.y[self.ends] = rests.y
            given.steps[self.ends] += rests.steps
            given.unrest = {int(self.ends[row]): why for row, why in rests.unrest.items()} | given.unrest
            if given.derivative is not None and rests.derivative is not None:
                given.derivative[self.ends] = rests.derivative
        return _Prepared(self, self._extended(parameters, self.parents, given.y), given, way)

    def _of(self, indices: Ints) -> Solver:
        return bind(self.engine, self.problem.select(indices), self.method)

    def solve(self, weights: Tensor, parameters: Tensor, log_events: bool = False) -> Solution:
        prepared = self._prepared(weights, parameters, derivative=False)
        return prepared.whole(self.inner.solve(weights, prepared.parameters, log_events))

    def jacobian(self, weights: Tensor, parameters: Tensor, indices: Ints | None = None) -> Solution:
        if indices is not None:
            return self._of(indices).jacobian(weights, parameters[torch.from_numpy(indices)])
        prepared = self._prepared(weights, parameters, derivative=True)
        found = self.inner.jacobian(weights, prepared.parameters)
        assert found.grad_weights is not None and found.grad_parameters is not None
        direct, by_given = found.grad_parameters.tensor_split([self.parameters], 2)
        bounds = self.pieces.samples_before[self.pieces.offsets].tolist()
        for piece, derivative in enumerate(prepared.derivative):
            samples = slice(bounds[piece], bounds[piece + 1])
            by_weights, by_own = (by_given[samples] @ derivative).tensor_split([self.weights], 2)
            found.grad_weights[samples] += by_weights
            direct[samples] += by_own
        return replace(prepared.whole(found), grad_weights=found.grad_weights, grad_parameters=direct)

    def _record_for_reverse(self, weights: Tensor, parameters: Tensor, indices: Ints | None) -> Solution:
        if indices is not None:
            return self._of(indices).record(weights, parameters[torch.from_numpy(indices)])
        prepared = self._prepared(weights, parameters, derivative=True)
        found = self.inner.record(weights, prepared.parameters)
        solution = prepared.whole(found)
        solution.tape = None if solution.failed or found.tape is None else _SteadyTape(prepared, found.tape)
        return solution


@dataclass(frozen=True)
class _Prepared:
    """What one call has found out before it solves the pieces."""

    solver: SteadySolver
    parameters: Tensor
    given: States
    way: Solution | None

    @cached_property
    def derivative(self) -> Tensor:
        return torch.tensor(self.given.derivative, dtype=self.parameters.dtype).to(self.parameters.device)

    def whole(self, found: Solution) -> Solution:
        """With each trajectory's pieces joined."""
        solver, parents = self.solver, self.solver.parents
        firsts = np.flatnonzero(np.diff(parents, prepend=-1))
        counts, end = np.add.reduceat(found.counts, firsts), found.end[firsts]
        counts[:, 0] = found.status[firsts]
        counts[:, 1:] += np.add.reduceat(self.given.steps, firsts)
        if self.way is not None:
            status = np.where(
                self.way.status == Status.REACHED_END, found.status[solver.ends], self.way.status
            )
            unfailed = counts[solver.ending, 0] >= 0
            lone = unfailed | np.isin(solver.ends, firsts)
            counts[solver.ending[lone], 0], end[solver.ending[lone]] = status[lone], self.way.end[lone]
        unrest = {int(parents[piece]): why for piece, why in self.given.unrest.items()}
        counts[list(unrest), 0] = Status.NO_STEADY_STATE
        firings = [replace(each, index=int(parents[each.index])) for each in found.firings]
        return replace(found, counts=counts, end=end, firings=firings, unrest=unrest, longest=None)


@dataclass(frozen=True)
class _SteadyTape:
    prepared: _Prepared
    inner: Tape

    def vjp(self, cotangent: Tensor | None = None) -> Gradient:
        solver, (by_weights, by_pieces, findings) = self.prepared.solver, self.inner.vjp(cotangent)
        direct, by_given = by_pieces.tensor_split([solver.parameters], 1)
        shared, own = (by_given[:, None] @ self.prepared.derivative)[:, 0].tensor_split([solver.weights], 1)
        parents = torch.from_numpy(solver.parents).to(direct.device)
        summed = direct.new_zeros((len(solver.problem.schedule), solver.parameters))
        return Gradient(by_weights + shared.sum(0), summed.index_add(0, parents, direct + own), findings)


def _pieces(schedule: Schedule, first_rests: Ints) -> tuple[Schedule, Ints]:
    """With a new trajectory from each of these points on. Also gives the one that each is a piece of."""
    offsets = np.union1d(schedule.offsets, first_rests)
    firsts = offsets[:-1]
    parents, rests = np.searchsorted(schedule.offsets, firsts, side="right") - 1, np.isin(firsts, first_rests)
    whole = schedule.repeated(parents)
    pieces = replace(
        whole,
        offsets=offsets,
        start=np.where(rests, schedule.time[firsts], whole.start),
        first_row=np.where(rests, schedule.row[firsts], whole.first_row),
        resumed=whole.resumed | rests,
        at_rest=None,
    )
    return pieces, parents
