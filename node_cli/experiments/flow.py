"""A continuous normalising flow (Chen et al., 2018) that learns the density of two rings."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from node_cli import odeint

_SHARPNESS = 3  # The rings are far thinner than the bends of a tanh at its usual initial weights.


class Rings(Dataset[Tensor]):
    def __init__(
        self, count: int = 20_000, radii: tuple[float, ...] = (0.5, 1.0), noise: float = 0.06
    ) -> None:
        angle, radius = 2 * math.pi * torch.rand(count), torch.tensor(radii)[torch.arange(count) % len(radii)]
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1) + noise * torch.randn(
            count, 2
        )

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> Tensor:
        return self.points[index]


class Flow(nn.Module):
    """It carries the data at t = 0 to a standard normal at t = 1."""

    def __init__(self, hidden: int = 32) -> None:
        super().__init__()
        self.velocity = nn.Sequential(
            nn.Linear(3, hidden), nn.Tanh(), nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, 2)
        )

    def field(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """The velocity, and its divergence: the rate at which the log of a small area grows."""
        with torch.enable_grad():
            z = state[0].requires_grad_()
            velocity = self.velocity(torch.cat([z, t * torch.ones_like(z[:, :1])], 1) * _SHARPNESS)
            rows = [torch.autograd.grad(velocity[:, i].sum(), z, create_graph=True)[0] for i in range(2)]
        return velocity, rows[0][:, 0] + rows[1][:, 1]

    def log_density(self, x: Tensor) -> Tensor:
        z, growth = odeint(self.field, (x, x.new_zeros(len(x))), x.new_tensor([0, 1]))
        return growth[-1] - z[-1].square().sum(1) / 2 - math.log(2 * math.pi)  # type: ignore[no-any-return]

    def sample(self, count: int) -> Tensor:
        z = torch.randn(count, 2).to(next(self.parameters()))
        return odeint(self.field, (z, z.new_zeros(count)), z.new_tensor([1, 0]))[0][-1]  # type: ignore[no-any-return]

    def loss(self, batch: Tensor) -> Tensor:
        return -self.log_density(batch).mean()

    def predictions(self, batch: Tensor) -> dict[str, Tensor]:
        return {"x": batch, "log_density": self.log_density(batch)}

    def plot(self, figure: Any, batch: Tensor) -> None:
        """The data, the learned density, and as many samples from the flow."""
        data, density, samples = figure.subplots(1, 3, sharex=True, sharey=True)
        figure.set_size_inches(10, 3.4)
        side = torch.linspace(-1.4, 1.4, 120).to(batch)
        values = self.log_density(torch.cartesian_prod(side, side)).exp().view(120, 120).T
        figure.colorbar(
            density.imshow(values.cpu().numpy(), origin="lower", extent=(-1.4, 1.4, -1.4, 1.4)), shrink=0.8
        )
        data.scatter(*batch.T.cpu(), s=4)
        samples.scatter(*self.sample(len(batch)).T.cpu(), s=4)
        for axes, title in ((data, "data"), (density, "learned density"), (samples, "samples")):
            axes.set(title=title, aspect="equal", xlim=(-1.4, 1.4), ylim=(-1.4, 1.4))
