"""The modules that turn the state at a sample into what a likelihood needs of it."""

import torch
from torch import Tensor, nn

from node_cli.models.model import Model
from node_cli.ode.system import Point
from node_cli.training.likelihood.noise import NoiseParameters
from node_cli.training.tasks.readouts import Residuals, with_jumps


class Predictions(nn.Module):
    """The predictions and the noise's parameters, each times its scale, and then any jumps."""

    def __init__(self, model: Model, noise: NoiseParameters, jumps: bool) -> None:
        super().__init__()
        self.noise, self.first = noise, model.layout.row_width + len(noise.cells)
        self.measured, self.jumps = len(model.observation.names) + noise.width, len(model.states) * jumps
        self.channels = model.observation.channels_where(self.first)

    def forward(self, point: Point) -> Tensor:
        values, scales = self.channels(point), point.row[:, self.first : self.first + self.measured]
        if self.noise.width:
            values = torch.cat([values, self.noise(point, values)], 1)
        return with_jumps(torch.where(scales != 0, values, 0) * scales, point, self.jumps)


class WarmUpResiduals(Residuals):
    """The table also says which cells are censored, and which are logarithms."""

    def forward(self, point: Point) -> Tensor:
        first, predicted = self.layout.row_width, self.channels(point)
        values, weights, sides, logarithmic = point.row[:, first : first + 4 * self.observed].chunk(4, 1)
        limits = torch.where(logarithmic != 0, (values * logarithmic).exp(), values)
        weights = torch.where(sides * (predicted - limits) > 0, 0, weights)  # Beyond its limit, a cell fits.
        predicted = torch.where(weights != 0, predicted, 1)
        logarithms = torch.where(logarithmic != 0, predicted, 1).log()
        errors = (torch.where(logarithmic != 0, logarithms, predicted) - values) * weights
        return with_jumps(errors, point, self.jumps)
