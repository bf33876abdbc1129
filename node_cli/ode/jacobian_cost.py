"""The cheaper way to a Jacobian, and when it cannot fit. See "Forward mode" in docs/numerics.md."""

import os

from node_cli import notices
from node_cli.diagnostic import bad_config
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.problem import Problem
from node_cli.ode.rules import MOST_SMALL_STATES

SWEEPS_A_COLUMN = 1.5  # A JVP multiplies by the weights and by their tangents.
_MANY_SWEEPS = 200


def columns_of(problem: Problem) -> int:
    return problem.system.weights.size + len(problem.parameter_columns)


def columns_pay(states: int, columns: int) -> bool:
    """Otherwise each step is swept backward once for each state. Few states are not worth another kernel."""
    return states > MOST_SMALL_STATES and SWEEPS_A_COLUMN * columns < states


def check_room(problem: Problem, samples: int, working: int) -> None:
    """For the Jacobian of so many samples, and `working` further numbers. A full GPU says so itself."""
    rows, columns = samples * problem.outputs, columns_of(problem)
    needed = (rows * columns + working) * problem.table.element_size()
    if needed > 2**28 and problem.table.is_cpu and needed > (whole := _memory()) / 2:
        message = (
            f"A Jacobian of {rows:,} outputs and {problem.system.states:,} states by {columns:,} unknowns "
            f"would take {needed / 2**30:,.1f} GB, over half of this machine's {whole / 2**30:,.1f}."
        )
        raise bad_config("sensitivity", message, "Use sensitivity=backprop with optimizer=adam or lbfgs.")


def warn_if_slow(method: Method, sweeps: float) -> None:
    """`sweeps` is the work of a Jacobian, in reverse sweeps."""
    if method.sensitivity == Sensitivity.FORWARD and sweeps > _MANY_SWEEPS:
        notices.post(
            f"With sensitivity=forward a gradient of this model takes the work of about {sweeps:,.0f} with "
            "sensitivity=backprop, which gives the same numbers"
        )


def _memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
