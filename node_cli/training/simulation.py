"""Whole trajectories at the model's present values: every state and observable, at every row."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.data.dataset import Dataset, Floats
from node_cli.diagnostic import Code, Diagnostic, FailedSolve
from node_cli.engines.steady.solver import SteadyStarts
from node_cli.models.model import Model
from node_cli.models.observation import Differences
from node_cli.ode.locking import locked
from node_cli.ode.problem import Problem, Schedule
from node_cli.ode.solution import Solution, Status, Unrest, status_name
from node_cli.ode.system import Point
from node_cli.tensors import to_host
from node_cli.training.backend import Backend, Placement
from node_cli.training.timeline import Timeline

_FAILURES = {
    Status.STEP_UNDERFLOW: (
        "its step shrank to nothing, so the solution probably blows up there",
        "Start the parameters elsewhere or bound them, or fit shorter stretches with train.segment.",
    ),
    Status.STEP_BUDGET: (
        "it spent its budget of steps",
        "If the system is stiff, use solver=stiff; else raise solver.max_steps or loosen solver.rtol.",
    ),
    Status.NON_FINITE: (
        "its state or slope is no longer finite",
        "Check the equations there; with fixed steps, try a smaller solver.step.",
    ),
    Status.EVENTS_PILED_UP: (
        "its events or the switches in its equations come ever faster, without end",
        "Add an event that stops it or switches its mode before then, such as a least bounce speed.",
    ),
}


_UNREST = {
    Unrest.KEEPS_MOVING: (
        "it was still moving when its budget of steps was spent, as an oscillation is",
        "Start the parameters where it settles, or bound them. If it is slow to, raise solver.max_steps.",
    ),
    Unrest.DRIFTS: (
        "it drifts or grows without end",
        "Give each state that accumulates a way to leave, or hold it with a value under model.steady_state.",
    ),
    Unrest.BLOWS_UP: (
        "it blows up on the way, or its slope is not finite",
        "Check the equations and the initial values, or start the parameters elsewhere.",
    ),
    Unrest.UNSTABLE: (
        "it stays at a state that is not stable, which the least push would make it leave",
        "Start the states nearer to the stable rest that you mean.",
    ),
    Unrest.TIME_MATTERS: (
        "the time still changes its equations, or brings an event, after its last finite row",
        "Add an empty row at a time when that is over.",
    ),
}


class Everything(nn.Module):
    def __init__(self, channels: nn.Module) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, point: Point) -> Tensor:
        return torch.cat([point.y, self.channels(point)], 1)


@dataclass(frozen=True)
class Simulation:
    """A row for each of the timeline's. After a stop the state holds; after a failure it is NaN."""

    timeline: Timeline
    states: Floats
    observables: Floats
    solution: Solution | None = None
    schedule: Schedule | None = None

    def outcomes(self) -> list[str]:
        statuses = [] if self.solution is None else self.solution.status.tolist()
        return [status_name(status, self.timeline.model.system.events) for status in statuses]


def everything(model: Model) -> tuple[nn.Module, int]:
    """The readout of the states and then the observation's channels, and its width."""
    readout = model.readout("everything", lambda: Everything(model.observation.channels))
    return readout, len(model.states) + model.observation.width


def simulation_problem(timeline: Timeline, placement: Placement) -> Problem:
    schedule, _ = timeline.schedule(np.ones(len(timeline), bool), land_on_all=False)
    table, args = placement.tensor(timeline.table()), placement.tensor(timeline.args())
    problem = Problem(timeline.model.system, schedule, table, args, *everything(timeline.model))
    return _with_given_states(problem, timeline)


class _GivenStates(nn.Module):
    """The args end with a flag for each state, and then its initial value where that is set."""

    def __init__(self, start: nn.Module, width: int, states: int) -> None:
        super().__init__()
        self.start, self.width, self.states = start, width, states

    def forward(self, point: Point) -> Tensor:
        usual, times = self.start(point).tensor_split([self.states], 1)
        is_given, given = point.args[:, self.width : self.width + 2 * self.states].tensor_split(2, 1)
        return torch.cat([torch.where(is_given != 0, given, usual), times], 1)


def _with_given_states(problem: Problem, timeline: Timeline) -> Problem:
    """Starts each trajectory that has a state of its own there. The problem has all the timeline's."""
    system, states = problem.system, [each.state for each in timeline.trajectories]
    if all(state is None for state in states):
        return problem
    given = np.array([np.full(system.states, np.nan) if state is None else state for state in states])
    extra = torch.tensor(np.hstack([~np.isnan(given), np.nan_to_num(given)]), dtype=problem.args.dtype)
    start = _GivenStates(system.start, problem.args.shape[1], system.states)
    started = replace(system, start=system.wrappers.setdefault((_GivenStates, system.start), start))
    return replace(problem, system=started, args=torch.cat([problem.args, extra.to(problem.args.device)], 1))


def as_solved(problem: Problem, backend: Backend) -> Problem:
    """With its switches locked, unless the engine cannot solve that."""
    tracked = locked(problem)
    return problem if tracked is problem or backend.engine.refusals(tracked, backend.method) else tracked


def simulate(model: Model, dataset: Dataset, backend: Backend, log_events: bool = False) -> Simulation:
    timeline, observation = Timeline(model, dataset), model.observation
    if model.dynamics is None:
        with torch.no_grad():
            values = to_host(observation.channels(row_points(timeline, backend.placement)))
        return Simulation(timeline, values[:, :0], values)
    return solve_simulation(simulation_problem(timeline, backend.placement), timeline, backend, log_events)


def solve_simulation(problem: Problem, timeline: Timeline, backend: Backend, log_events: bool) -> Simulation:
    """`timeline` has a row for each sample of the problem."""
    model, observation = timeline.model, timeline.model.observation
    weights = model.weights.flatten(model.weights.tensors, problem.args)
    solution = backend.bind(as_solved(problem, backend)).solve(weights, problem.parameters, log_events)
    solution.firings = [each for each in solution.firings if each.event < len(problem.system.events)]
    states, channels = solution.outputs.tensor_split([len(model.states)], 1)
    if observation.combine is not None:
        times = np.split(timeline.time, timeline.offsets[1:-1])
        channels = observation.combine(Differences(observation.orders, times, channels)(channels))
    return Simulation(timeline, to_host(states), to_host(channels), solution, problem.schedule)


def rests_before(timeline: Timeline, backend: Backend) -> Floats:
    """What the model's start is given: zero where it does not start at rest, and NaN if there is none."""
    problem, weights = simulation_problem(timeline, backend.placement), timeline.model.weights
    starts = SteadyStarts(backend.engine, problem, backend.method)
    return starts(weights.flatten(weights.tensors, problem.args), problem.parameters, derivative=False).y


def row_points(timeline: Timeline, placement: Placement, states: Floats | None = None) -> Point:
    """A point at each data row."""
    zero, y = placement.tensor(0.0), np.zeros((len(timeline), 0)) if states is None else states
    t, y_, args, row = map(
        placement.tensor, (timeline.clock, y, timeline.args()[timeline.owner], timeline.table()[: len(y)])
    )
    return Point(t, zero, zero, y_, args, row)


def failure_finding(solution: Solution, schedule: Schedule) -> Diagnostic:
    """About the first trajectory that failed. The schedule is that of the trajectories solved."""
    failed = np.flatnonzero(solution.status < 0)
    status, t = (
        Status(solution.status[failed[0]]),
        float(solution.end[failed[0]] + schedule.origin[failed[0]]),
    )
    name, others = str(schedule.names[failed[0]]), f" {len(failed) - 1} more failed too." * (len(failed) > 1)
    if solution.unrest and status == Status.NO_STEADY_STATE:
        reason, fix = _UNREST[solution.unrest[int(failed[0])]]
        code, message = Code.NO_STEADY_STATE, f"Trajectory {name} does not come to rest: {reason}.{others}"
    else:
        (reason, fix), code = _FAILURES[status], Code.SOLVER_FAILED
        message = f"Trajectory {name} ended with {status.name.lower()} at t = {t:.9g}: {reason}.{others}"
    return Diagnostic(code, message, fix, t=t, trajectory=name, cause=FailedSolve(status))
