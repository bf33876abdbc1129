"""Holds compiled code to its modules where it was used: along the solved trajectories."""

import numpy as np

from node_cli.diagnostic import Diagnostic
from node_cli.ode.problem import Problem
from node_cli.training.backend import Backend
from node_cli.training.probes import points_along
from node_cli.training.simulation import Simulation, simulation_problem

_FEWEST_POINTS, _MOST_POINTS, _MOST_CELLS, _DRAWS = 8, 256, 2**15, 2


def departures(simulation: Simulation, backend: Backend, problem: Problem | None = None) -> list[Diagnostic]:
    """The model must still have the values at which it was simulated. Another `problem` may add states."""
    if not backend.engine.capabilities.compiled:
        return []
    timeline, placement = simulation.timeline, backend.placement
    most = min(max(_FEWEST_POINTS, _MOST_CELLS // simulation.states.shape[1]), _MOST_POINTS)
    problem = problem or simulation_problem(timeline, placement)
    states = np.pad(
        simulation.states,
        ((0, 0), (0, problem.system.states - simulation.states.shape[1])),
        constant_values=1,
    )
    visits = [points_along(timeline, states, placement, most, draw) for draw in range(_DRAWS)]
    return [] if visits[0] is None else backend.engine.departures(problem, list(filter(None, visits)))
