"""Follows trajectories until they come to rest, in rounds of growing length with the clock stopped."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.engines.steady.equilibrium import Flags, Linearised, matvec
from node_cli.engines.steady.modules import DURATION, SINCE, TIME, Extension, Held, State, Timed
from node_cli.ode.method import DEFAULT_TOLERANCES, Method, Perturbs, Sensitivity
from node_cli.ode.problem import SAMPLE, Floats, Ints, Problem, Schedule
from node_cli.ode.rules import PRECISIONS
from node_cli.ode.solution import Solution, Status, Unrest
from node_cli.ode.solver import Engine, Solver
from node_cli.ode.system import Trigger
from node_cli.tensors import to_host

_MOST_ROUNDS, _MOST_DRIFTS, _LEAST_STEPS = 60, 15, 8
_NEAR = 30  # Tolerances from the rest, within which Newton's method takes over.
_HOVERING = 1000  # Likewise if a round came no nearer, as explicit steps keep a weak damping's last ripple.
_NEWTON_STEPS = 5
_DECAYS = 30  # A round lasts this many times the slowest mode's time.
_FIRST_REACH, _LEAST_GROWTH, _MOST_GROWTH = 1e6, 3, 1e3  # Its limits, by the fastest mode and time so far.
_DOUBTFUL_DRIFT = 1e-3  # Of a state's size: what a slope that passes for rounding could have added by now.
_LATER = np.append(0, 10 ** np.arange(-9, 15, 1 / 8))  # In spans of the data.


@dataclass
class States:
    """A row for each trajectory. The derivative is by the weights and then by its own parameters."""

    y: Floats
    derivative: Floats | None
    steps: Ints  # Accepted and rejected.
    unrest: dict[int, Unrest] = field(default_factory=dict)  # The rows that have none, and are NaN.

    @classmethod
    def of(cls, solution: Solution) -> States:
        derivative = None if solution.grad_weights is None else joined(solution)
        return cls(to_host(solution.outputs), derivative, solution.counts[:, 1:].copy())

    def select(self, rows: Ints) -> States:
        unrest = {i: self.unrest[row] for i, row in enumerate(rows.tolist()) if row in self.unrest}
        derivative = None if self.derivative is None else self.derivative[rows]
        return States(self.y[rows], derivative, self.steps[rows], unrest)


def joined(solution: Solution) -> Floats:
    assert solution.grad_weights is not None and solution.grad_parameters is not None
    return np.concatenate([to_host(solution.grad_weights), to_host(solution.grad_parameters)], 2)


class Relaxation:
    """Each trajectory of the problem stays at its schedule's start, with that row in force."""

    def __init__(self, engine: Engine, problem: Problem, method: Method) -> None:
        self.engine, self.problem, schedule = engine, problem, problem.schedule
        self.extension = extension = Extension(problem.system, problem.args.shape[1])
        self.system, self.span = extension.held(), method.time_scale
        clock = {
            TIME: schedule.origin + schedule.start,
            SINCE: schedule.start - schedule.knot[schedule.first_row],
        }
        self.args = extension.args(problem.args, clock)
        self.method = replace(
            method,
            name="stiff" if method.name == "stiff" else "auto",
            sensitivity=Sensitivity.BACKPROP,
            force_fixed=False,
            perturbs=Perturbs.DERIVATIVES,
            max_step=np.inf,
            time_scale=1.0,
        )
        dtype = problem.table.dtype
        self.epsilon, self.rtol = PRECISIONS[dtype].epsilon, method.rtol or DEFAULT_TOLERANCES[dtype][0]
        self.least_sizes = method.atols(problem.system.states) / self.rtol
        self.named = len(self.least_sizes)  # The states that are not a switch's mode.

    def _bind(
        self, readout: nn.Module, outputs: int, schedule: Schedule, start: nn.Module | None = None
    ) -> Solver:
        """With no events, for reading a function of the state."""
        system = replace(self.system, start=start or self.system.start, events=(), conditions=None)
        return self.engine.bind(self._problem(readout, outputs, schedule, system=system), self.method)

    def _problem(self, readout: nn.Module, outputs: int, schedule: Schedule, **changes: object) -> Problem:
        columns = (*self.extension.parameter_columns(self.problem), self.extension.column(DURATION))
        problem = Problem(self.system, schedule, self.problem.table, self.args, readout, outputs, columns)
        return replace(problem, **changes)  # type: ignore[arg-type]

    def _schedule(self, times: Floats) -> Schedule:
        given, count = self.problem.schedule, len(self.problem.schedule)
        return replace(
            given,
            origin=given.origin + given.start,
            start=np.zeros(count),
            offsets=np.arange(count + 1) * len(times),
            time=np.tile(times, count),
            kind=np.full(count * len(times), SAMPLE),
            row=np.repeat(given.first_row, len(times)),
            knot=np.zeros_like(given.knot),
            at_rest=None,
        )

    @cached_property
    def rounds(self) -> Solver:
        problem = self._problem(self.extension.wrap(State), self.system.states, self._schedule(np.ones(1)))
        return self.engine.bind(problem, replace(self.method, max_step=1 / _LEAST_STEPS))

    @cached_property
    def slopes(self) -> Solver:
        return self._bind(self.system.field, self.system.states, self._schedule(np.zeros(1)))

    @cached_property
    def _starts(self) -> Solver:
        start = self.extension.wrap(Held, self.problem.system.start)
        return self._bind(self.extension.wrap(State), self.system.states, self._schedule(np.zeros(1)), start)

    @cached_property
    def _later(self) -> Solver:
        system = self.problem.system
        outputs = system.states + len(system.triggered_by(Trigger.WHEN)) + len(system.event_of_time())
        return self._bind(
            self.extension.wrap(Timed, system.start), outputs, self._schedule(self.span * _LATER)
        )

    def extended(self, parameters: Tensor, y: Floats, duration: Floats | float) -> Tensor:
        extra = np.column_stack([y, np.broadcast_to(duration, len(y))])
        return torch.cat([parameters, torch.tensor(extra, dtype=parameters.dtype).to(parameters.device)], 1)

    def starts(self, weights: Tensor, parameters: Tensor, derivative: bool) -> States:
        """As the system's own start gives them."""
        extended = self.extended(parameters, np.zeros((len(parameters), self.system.states)), 0.0)
        found = States.of((self._starts.jacobian if derivative else self._starts.solve)(weights, extended))
        if found.derivative is not None:
            found.derivative = found.derivative[..., : -self.system.states - 1]
        return found

    def changes_later(self, weights: Tensor, parameters: Tensor, y: Floats) -> Flags:
        """Whether the time would still change the slope at these states, or bring an event."""
        solution = self._later.solve(weights, self.extended(parameters, y, 0.0))
        values = to_host(solution.outputs).reshape(len(y), len(_LATER), -1)
        slopes, sides = values[..., : y.shape[1]], values[..., y.shape[1] :] > 0
        return np.asarray((slopes != slopes[:, :1]).any((1, 2)) | (sides != sides[:, :1]).any((1, 2)))

    def settle(
        self, weights: Tensor, parameters: Tensor, start: States, moving: Flags | None = None
    ) -> States:
        """The rest that each of the `moving` rows reaches. It has a derivative if the start has."""
        with np.errstate(all="ignore"):
            return _Search(self, weights, parameters, start, moving).result()


@dataclass(frozen=True)
class _Look:
    """The field at the present states of some rows."""

    rows: Ints
    linear: Linearised
    by_unknowns: Floats
    finite: Flags


class _Search:
    def __init__(
        self, relaxation: Relaxation, weights: Tensor, parameters: Tensor, start: States, moving: Flags | None
    ) -> None:
        self.relaxation, self.weights, self.parameters, self.start = relaxation, weights, parameters, start
        count, shared = len(start.y), to_host(weights)[: relaxation.system.weights.size]
        self.unknowns = np.abs(np.column_stack([np.tile(shared, (count, 1)), to_host(parameters)]))
        self.named, self.y, self.steps = relaxation.named, start.y.copy(), start.steps.copy()
        self.moving = np.ones(count, bool) if moving is None else moving.copy()
        self.elapsed, self.moved = np.zeros(count), np.full((count, self.named), np.inf)
        self.unstable = np.zeros(count, bool)  # Close to a rest that does not attract.
        self.drifting = np.zeros(count, np.int64)  # How many modes have no rate, if one of those moves.
        self.drifts = np.zeros(count, np.int64)  # For how many rounds one has.
        self.still = np.zeros((count, self.named), bool)  # The states that have not moved at all.
        self.distance = np.full(count, np.inf)  # After the round before.
        self.unrest = dict(start.unrest)
        self.history: list[tuple[Floats, Floats]] = []  # Each round's states and durations.
        self.rests: list[tuple[_Look, Flags]] = []
        self.by_path = np.zeros(count, bool)  # Whether the rest depends on the way to it.

    def result(self) -> States:
        if self.moving.any():
            self.search()
        self.y[list(self.unrest)] = np.nan
        return States(self.y, self.derivative(), self.steps, self.unrest)

    def search(self) -> None:
        look = self.look(np.flatnonzero(self.moving), self.y)
        self.still[look.rows] = look.linear.slope == 0
        self.unstable[look.rows] = True
        for _ in range(_MOST_ROUNDS):
            self.advance(look)
            if self.moving.any():
                look = self.look(np.flatnonzero(self.moving), self.y)
                self.judge(look)
            if not self.moving.any():
                return
        self.fail(self.moving & self.unstable, Unrest.UNSTABLE)
        self.fail(self.moving, Unrest.DRIFTS)

    def fail(self, which: Flags | Ints, why: Unrest) -> None:
        rows = np.arange(len(self.y))[which]
        self.unrest |= dict.fromkeys(rows.tolist(), why)
        self.moving[rows] = False

    def sizes(self, y: Floats) -> Floats:
        return np.abs(y[:, : self.named]) + self.relaxation.least_sizes

    def look(self, rows: Ints, y: Floats) -> _Look:
        relaxation, named, unknowns = self.relaxation, self.named, self.unknowns.shape[1]
        extended = relaxation.extended(self.parameters, y, 1.0)
        solution = relaxation.slopes.jacobian(self.weights, extended, None if len(rows) == len(y) else rows)
        slope, whole, sizes = (
            to_host(solution.outputs)[:, :named],
            joined(solution)[:, :named],
            self.sizes(y[rows]),
        )
        by_unknowns, jacobian = whole[..., :unknowns], whole[..., unknowns : unknowns + named]
        finite = np.asarray(np.isfinite(slope + matvec(np.abs(jacobian), sizes)).all(1))
        if not finite.all():
            slope[~finite], jacobian[~finite], sizes[~finite] = 1, 0, 1
        terms = matvec(np.abs(by_unknowns), self.unknowns[rows])
        terms[~np.isfinite(terms)] = 0
        return _Look(rows, Linearised(slope, jacobian, sizes, terms, relaxation.epsilon), by_unknowns, finite)

    def durations(self, look: _Look) -> Floats:
        linear, rates, elapsed = look.linear, look.linear.rates, self.elapsed[look.rows]
        pace = (np.abs(linear.slope) / linear.units).max(1) * look.finite
        fastest = np.where(
            rates.fastest > 0, rates.fastest, np.where(pace > 0, pace, 1 / self.relaxation.span)
        )
        wanted = _DECAYS / np.where(rates.slowest_decay > 0, rates.slowest_decay, fastest)
        most = np.where(elapsed > 0, _MOST_GROWTH * elapsed, _FIRST_REACH / fastest)
        wanted = np.where(self.drifts[look.rows] > 2, most, np.clip(wanted, _LEAST_GROWTH * elapsed, most))
        # A seed below the tolerance is not seen by the step control, and long implicit steps would damp it.
        following = self.unstable[look.rows] & (rates.growth > 0)
        return np.where(following, np.minimum(most, 2 * _LEAST_STEPS / rates.growth), wanted)

    def advance(self, look: _Look) -> None:
        relaxation, durations, before = self.relaxation, np.zeros(len(self.y)), self.y.copy()
        durations[look.rows] = self.durations(look)
        durations[~self.moving] = 0
        solution = relaxation.rounds.solve(
            self.weights, relaxation.extended(self.parameters, before, durations)
        )
        moving, status = self.moving, solution.status
        self.history.append((before, durations))
        self.y[moving], self.elapsed = to_host(solution.outputs)[moving], self.elapsed + durations
        self.steps[moving] += solution.counts[moving, 1:]
        # Pivoting can leave rounding in a state that nothing moves, which would seed an unstable mode.
        named, first = self.y[:, : self.named], self.start.y[:, : self.named]
        self.still &= np.abs(named - first) <= look.linear.rounding * self.sizes(first)
        named[self.still], self.moved = first[self.still], np.abs(named - before[:, : self.named])
        spent = (self.steps - self.start.steps).sum(1) > relaxation.method.budget(
            relaxation.rounds.problem.schedule
        )
        restless = spent | (status == Status.STEP_BUDGET) | (status == Status.EVENTS_PILED_UP)
        self.fail(moving & restless, Unrest.KEEPS_MOVING)
        self.fail(self.moving & (status < 0), Unrest.BLOWS_UP)
        stopped = self.moving & (status >= Status.STOPPED)
        self.moving, self.by_path = self.moving & ~stopped, self.by_path | stopped

    def judge(self, look: _Look) -> None:
        rtol, rows, linear = self.relaxation.rtol, look.rows, look.linear
        # Over so long a time, a conserved total could have changed by rounding. And one that grows
        # without end looks conserved, once its slope is lost in the rounding of its flows.
        doubtful = linear.conserves & (
            linear.rounding * linear.rates.fastest * self.elapsed[rows] > _DOUBTFUL_DRIFT
        )
        drifts, quiet = np.isinf(linear.distance), (self.moved[rows] <= _NEAR * rtol * linear.units).all(1)
        self.fail(rows[doubtful & ~drifts & (self.drifting[rows] == linear.nullity)], Unrest.DRIFTS)
        self.drifting[rows], self.drifts[rows] = linear.nullity * drifts, (self.drifts[rows] + 1) * drifts
        self.fail(self.moving & (self.drifts > _MOST_DRIFTS), Unrest.DRIFTS)
        reach = rtol * np.where(linear.distance > self.distance[rows] / 2, _HOVERING, _NEAR)
        near = self.moving[rows] & look.finite & (linear.distance <= reach) & (quiet | ~doubtful)
        self.unstable[rows], self.distance[rows] = False, linear.distance
        if not near.any():
            return
        y, root = self.newton(look, near)
        still = self.still[root.rows] & (root.linear.slope == 0)
        attracts = root.linear.rates.attracts
        if (
            ~attracts & still.any(1)
        ).any():  # As with no infection: what could grow has nothing to grow from.
            attracts = attracts | root.linear.without(still).rates.attracts
        found = root.finite & (root.linear.distance <= rtol)
        self.unstable[root.rows] = found & ~attracts
        done = root.rows[found & attracts]
        self.y[done], self.moving[done] = y[done], False
        self.by_path[done] = root.linear.conserves[found & attracts]
        self.rests.append((root, found & attracts))

    def newton(self, look: _Look, which: Flags) -> tuple[Floats, _Look]:
        """To rounding, since a Jacobian is only singular at the rest itself."""
        y, rows, named, root = self.y.copy(), look.rows[which], self.named, np.sqrt(self.relaxation.epsilon)
        step, units, slope = (
            each[which] for each in (look.linear.step, look.linear.units, look.linear.slope)
        )
        for _ in range(_NEWTON_STEPS):
            step = np.where(self.still[rows] & (slope == 0), 0, step)
            old, new = y[rows, :named], y[rows, :named] + step
            # A state that tends to zero stops there, since below it the model may have no meaning.
            y[rows, :named] = np.where((old * new < 0) | (np.abs(new) <= root * np.abs(step)), 0, new)
            look = self.look(rows, y)
            if (np.abs(step) <= 1e-2 * root * units).all():
                break
            step, units, slope = look.linear.step, look.linear.units, look.linear.slope
        return y, look

    def derivative(self) -> Floats | None:
        """dy = P S - G df/dp, where S is the derivative of the way there."""
        if self.start.derivative is None:
            return None
        derivative, unknowns, named = self.start.derivative.copy(), self.unknowns.shape[1], self.named
        for y, durations in self.history:
            if len(rows := np.flatnonzero(self.by_path & (durations > 0))):
                extended = self.relaxation.extended(self.parameters, y, durations)
                whole = joined(self.relaxation.rounds.jacobian(self.weights, extended, rows))
                derivative[rows] = whole[..., :unknowns] + whole[..., unknowns:-1] @ derivative[rows]
        for look, which in self.rests:
            rows, linear = look.rows[which], look.linear
            path = np.where(self.by_path[rows, None, None], derivative[rows, :named], 0)
            derivative[rows, :named] = (
                linear.kept[which] @ path - linear.inverse[which] @ look.by_unknowns[which]
            )
        return derivative
