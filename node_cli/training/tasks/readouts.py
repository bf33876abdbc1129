"""The modules that turn the state at a sample into its residuals, or into their cost."""

import torch
from torch import Tensor, nn

from node_cli.models.model import Model
from node_cli.ode.system import Point
from node_cli.training.losses import Loss, residuals


class Residuals(nn.Module):
    """A sample's residuals, then any jumps to the next segment. Its targets follow the model's columns."""

    def __init__(self, model: Model, loss: Loss, jumps: bool) -> None:
        super().__init__()
        self.layout, self.logarithmic = model.layout, loss.logarithmic
        self.observed, self.jumps = len(model.observation.names), len(model.states) * jumps
        self.channels = model.observation.channels_where(self.layout.row_width + self.observed)

    def forward(self, point: Point) -> Tensor:
        first = self.layout.row_width
        values, weights = point.row[:, first : first + 2 * self.observed].chunk(2, 1)
        return with_jumps(
            residuals(self.channels(point), values, weights, self.logarithmic), point, self.jumps
        )


def with_jumps(outputs: Tensor, point: Point, jumps: int) -> Tensor:
    """The table ends with their weights, and the args with the next segment's start."""
    if not jumps:
        return outputs
    return torch.cat([outputs, (point.y - point.args[:, -jumps:]) * point.row[:, -jumps:]], 1)


class Cost(nn.Module):
    def __init__(self, errors: Residuals, loss: Loss) -> None:
        super().__init__()
        self.errors, self.loss = errors, loss

    def of(self, errors: Tensor) -> Tensor:
        cost = self.loss.cost(errors[:, : self.errors.observed]).sum(1, keepdim=True)
        return (
            cost + errors[:, self.errors.observed :].square().sum(1, keepdim=True)
            if self.errors.jumps
            else cost
        )

    def forward(self, point: Point) -> Tensor:
        return self.of(self.errors(point))
