"""The tangents that core/tangent.h passes to a JVP, to carry a Jacobian forward a column at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from node_cli.compiler.graph import PAD
from node_cli.ode.system import Point


@dataclass(frozen=True)
class TangentLayout:
    """The state in whole vectors, the time, the last step's length, the weights and the parameters.

    What is constant is left out, since its derivative may be infinite, as that of sqrt(t) is at the start.
    """

    moving_times: bool
    parameter_columns: tuple[int, ...]

    def __call__(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        by, weights = Point(*gradients[: len(Point._fields)]), gradients[len(Point._fields) :]
        clock = [by.t + by.since, by.dt] if self.moving_times else [torch.zeros_like(by.t)] * 2
        padding = by.y.new_zeros(-by.y.numel() % PAD)
        return [by.y, padding, *clock, *weights, by.args[:, list(self.parameter_columns)]]
