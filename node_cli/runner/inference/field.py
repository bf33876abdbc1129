"""A trained model's field in the form that torchdiffeq takes."""

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.ode.system import Point
from node_cli.training.backend import Backend
from node_cli.training.simulation import rests_before
from node_cli.training.timeline import Timeline


class TrajectoryField(nn.Module):
    """dy/dt as forward(t, y), with one trajectory's inputs, covariates and parameters, and no events."""

    knots: Tensor
    table: Tensor
    args: Tensor
    y0: Tensor

    def __init__(self, timeline: Timeline, backend: Backend) -> None:
        super().__init__()
        model, (trajectory,), placement = timeline.model, timeline.trajectories, backend.placement
        self.tensors, self.function, self.t0 = model.module, model.system.field, trajectory.start
        # The table's last row holds the inputs before the first sample, so it is rolled to the front.
        self.register_buffer("knots", placement.tensor(np.append(trajectory.begin, trajectory.t)))
        self.register_buffer("table", placement.tensor(np.roll(timeline.table(), 1, 0)))
        self.register_buffer("args", placement.tensor(timeline.args()))
        with torch.no_grad():
            start = model.system.start(
                self.point(placement.tensor(self.t0), placement.tensor(rests_before(timeline, backend)))
            )
        self.register_buffer("y0", start[0, : len(model.states)].clone())

    def point(self, t: Tensor, y: Tensor) -> Point:
        row = (torch.searchsorted(self.knots, t.detach().reshape(1), right=True) - 1).clamp(min=0)
        args, cells = self.args.expand(len(y), -1), self.table[row].expand(len(y), -1)
        return Point(t, t - self.knots[row][0], torch.zeros_like(t), y, args, cells)

    def forward(self, t: Tensor | float, y: Tensor) -> Tensor:
        time = torch.as_tensor(t, dtype=y.dtype, device=y.device)
        slopes: Tensor = self.function(self.point(time, y.reshape(-1, y.shape[-1])))
        return slopes.reshape(y.shape)
