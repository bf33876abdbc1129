"""An encoder, an ODE block and a linear head, on classes that no line separates."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from node_cli import odeint


class Arms(TensorDataset):
    """Points on interleaved spiral arms, and the number of each one's arm."""

    def __init__(self, count: int = 3000, classes: int = 3, turns: float = 1.0, noise: float = 0.02) -> None:
        labels, along = torch.arange(count) % classes, torch.rand(count)
        angle, radius = 2 * math.pi * (turns * along + labels / classes), 0.2 + 0.8 * along
        points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
        super().__init__(points + noise * torch.randn(count, 2), labels)


class Classifier(nn.Module):
    """The encoder and the head are linear, so all that bends a boundary is the flow between them."""

    def __init__(self, inputs: int = 2, classes: int = 3, states: int = 4, hidden: int = 32) -> None:
        super().__init__()
        self.encoder, self.head = nn.Linear(inputs, states), nn.Linear(states, classes)
        self.field = nn.Sequential(nn.Linear(states, hidden), nn.Tanh(), nn.Linear(hidden, states))

    def path(self, x: Tensor, samples: int = 2) -> Tensor:
        t = torch.linspace(0, 1, samples, dtype=x.dtype, device=x.device)
        return odeint(lambda t, y: self.field(y), self.encoder(x), t)  # type: ignore[no-any-return]

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.path(x)[-1])  # type: ignore[no-any-return]

    def loss(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        x, labels = batch
        scores = self(x)
        return {"loss": cross_entropy(scores, labels), "accuracy": (scores.argmax(1) == labels).to(x).mean()}

    def predictions(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        x, labels = batch
        return {"label": labels, "predicted": self(x).argmax(1)}

    def plot(self, figure: Any, batch: tuple[Tensor, Tensor]) -> None:
        """The predicted class of each place, and the flow that parts the classes, as the head sees it."""
        x, labels = batch
        regions, *moments = figure.subplots(1, 4)
        figure.set_size_inches(10, 2.9)
        side = torch.linspace(-1.1, 1.1, 120).to(x)
        classes = self(torch.cartesian_prod(side, side)).argmax(1).view(120, 120).T
        colours = {"cmap": "viridis", "vmin": 0, "vmax": self.head.out_features - 1}
        regions.imshow(
            classes.cpu().numpy(), origin="lower", extent=(-1.1, 1.1, -1.1, 1.1), alpha=0.25, **colours
        )
        regions.scatter(*x.T.cpu(), c=labels.cpu(), s=5, **colours)
        regions.set(title="predicted class", xlabel="x", ylabel="y")
        plane = torch.linalg.svd((self.head.weight - self.head.weight.mean(0)).cpu()).Vh[:2]
        for axes, t, states in zip(moments, (0, 0.5, 1), self.path(x, 3).cpu(), strict=True):
            axes.scatter(*(plane @ states.T), c=labels.cpu(), s=5, **colours)
            axes.set(title=f"state at t = {t}", xticks=[], yticks=[], box_aspect=1)
