"""Holds compiled code to its modules where it was used: along the solved trajectories."""

from node_cli.diagnostic import Diagnostic
from node_cli.training.backend import Backend
from node_cli.training.probes import points_along
from node_cli.training.simulation import Simulation, simulation_problem

_FEWEST_POINTS, _MOST_POINTS, _MOST_CELLS, _DRAWS = 8, 256, 2**15, 2


def departures(simulation: Simulation, backend: Backend) -> list[Diagnostic]:
    """The model must still have the values at which it was simulated."""
    if not backend.engine.capabilities.compiled:
        return []
    timeline, placement = simulation.timeline, backend.placement
    most = min(max(_FEWEST_POINTS, _MOST_CELLS // simulation.states.shape[1]), _MOST_POINTS)
    visits = [points_along(timeline, simulation.states, placement, most, draw) for draw in range(_DRAWS)]
    if visits[0] is None:
        return []
    return backend.engine.departures(simulation_problem(timeline, placement), list(filter(None, visits)))
