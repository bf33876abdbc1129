"""A variational latent ODE (Chen et al., 2018) on noisy spirals of both hands, sampled irregularly."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from node_cli import odeint

Batch = dict[str, Tensor]


class Spirals(Dataset[Batch]):
    """Each has its own hand, phase and radius, and is seen at its own random choice of the `grid` times.

    `truth` is the clean path at all of them. It is for scoring and drawing, and is no part of the loss.
    """

    def __init__(self, count: int = 1000, samples: int = 30, grid: int = 100, noise: float = 0.1) -> None:
        self.times, hand = torch.linspace(0, 1, grid), 1 - 2 * (torch.arange(count)[:, None] % 2)
        angle = 2 * math.pi * (torch.rand(count, 1) + 1.5 * hand * self.times)
        radius = 0.4 + 0.4 * torch.rand(count, 1) + self.times
        self.truth = radius[..., None] * torch.stack([angle.cos(), angle.sin()], -1)
        self.seen = torch.rand(count, grid).argsort(1)[:, :samples].sort(1).values
        self.x = self.truth.take_along_dim(self.seen[..., None], 1) + noise * torch.randn(count, samples, 2)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> Batch:
        return {"times": self.times, "seen": self.seen[index], "x": self.x[index], "truth": self.truth[index]}


class LatentOde(nn.Module):
    def __init__(self, states: int = 6, hidden: int = 32, noise: float = 0.1) -> None:
        super().__init__()
        self.noise = noise
        self.encoder, self.posterior = nn.GRU(3, hidden, batch_first=True), nn.Linear(hidden, 2 * states)
        self.field = nn.Sequential(nn.Linear(states, hidden), nn.Tanh(), nn.Linear(hidden, states))
        self.decoder = nn.Linear(states, 2)

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation of the state at t = 0, from the samples read backward."""
        t = batch["times"].gather(1, batch["seen"])
        _, last = self.encoder(torch.cat([batch["x"], 4 * t[..., None]], -1).flip(1))
        mean, log_sd = self.posterior(last[0]).chunk(2, 1)
        return mean, log_sd - 2

    def decode(self, start: Tensor, times: Tensor) -> Tensor:
        """Of shape (paths, times, 2)."""
        return self.decoder(odeint(lambda t, z: 5 * self.field(z), start, times)).transpose(0, 1)  # type: ignore[no-any-return]

    def forward(self, batch: Batch) -> Tensor:
        """The most likely path behind each item's samples."""
        return self.decode(self.encode(batch)[0], batch["times"][0])

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Minus the evidence lower bound of an item. `error` is the RMS distance of a path from the truth."""
        mean, log_sd = self.encode(batch)
        paths = self.decode(mean + log_sd.exp() * torch.randn_like(mean), batch["times"][0])
        misfit = (paths.take_along_dim(batch["seen"][..., None], 1) - batch["x"]) / self.noise
        likelihood = (misfit.square() / 2 + math.log(self.noise * math.sqrt(2 * math.pi))).sum((1, 2)).mean()
        kl = ((mean.square() + (2 * log_sd).exp() - 1) / 2 - log_sd).sum(1).mean()
        error = _distance(paths if self.training else self(batch), batch["truth"])
        return {"loss": likelihood + kl, "kl": kl, "error": error.mean()}

    def predictions(self, batch: Batch) -> dict[str, Tensor]:
        return {"start": self.encode(batch)[0], "error": _distance(self(batch), batch["truth"])}

    def plot(self, figure: Any, batch: Batch) -> None:
        """Four spirals: the samples, the truth, and the path that the model infers from those samples."""
        figure.set_size_inches(10, 3)
        shown = (each[:4].cpu() for each in (batch["x"], batch["truth"], self(batch)))
        for axes, x, truth, path in zip(
            figure.subplots(1, 4, sharex=True, sharey=True), *shown, strict=False
        ):
            axes.plot(*x.T, "o", markersize=3.5, color="0.25", label="samples")
            axes.plot(*truth.T, color="0.75", linewidth=3.5, label="truth", zorder=1)
            axes.plot(*path.T, color="#0072b2", linewidth=1.2, label="model")
            axes.set(aspect="equal")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)


def _distance(paths: Tensor, truth: Tensor) -> Tensor:
    """The RMS over times and coordinates, which for the samples themselves is the noise."""
    return (paths - truth).square().mean((1, 2)).sqrt()
