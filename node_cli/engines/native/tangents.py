"""The kernels that carry a Jacobian forward a column at a time. core/tangent.h calls them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from node_cli.ode.problem import Problem
from node_cli.ode.rules import MOST_SMALL_STATES
from node_cli.ode.system import Point

_ROWS_A_COLUMN = 1.5  # A column's sweep costs this many of a row's, since it multiplies by two sets of weights.


def columns_pay(problem: Problem) -> bool:
    """Otherwise each step is swept backward once for each state. Few states are not worth another kernel."""
    states, columns = problem.system.states, problem.system.weights.size + len(problem.parameter_columns)
    return states > MOST_SMALL_STATES and _ROWS_A_COLUMN * columns < states


@dataclass(frozen=True)
class TangentLayout:
    """The state, the time, the last step's length, the weights and the parameters.

    What is constant is left out, since its derivative may be infinite, as that of sqrt(t) is at the start.
    """

    moving_times: bool
    parameter_columns: tuple[int, ...]

    def __call__(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        by, weights = Point(*gradients[: len(Point._fields)]), gradients[len(Point._fields) :]
        clock = [by.t + by.since, by.dt] if self.moving_times else [torch.zeros_like(by.t)] * 2
        return [by.y, *clock, *weights, by.args[:, list(self.parameter_columns)]]
