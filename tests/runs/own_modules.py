"""A user's file for `model=module`. The tests copy it beside an experiment."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from node_cli import odeint


class Pairs(Dataset):
    """x in float32 and y = x exp(-rate), in one of the forms that an item may have."""

    def __init__(self, count=11, form="tuple", shift=0.0, jitter=0.0, nan_at=None, rate=0.7):
        self.x = torch.linspace(0.5, 2, count, dtype=torch.float32)[:, None] + shift
        self.form, self.jitter, self.rng = form, jitter, np.random.default_rng(1)
        self.rate = rate
        if nan_at is not None:
            self.x[nan_at] = torch.nan

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index] + self.jitter * (self.rng.normal() + np.random.rand() + random.random())
        y = x.double() * np.exp(-self.rate)
        forms = {"tensor": torch.cat([x, y]), "tuple": (x, y), "ragged": x.repeat(index + 1)}
        return forms.get(self.form, {"x": x.numpy(), "more": {"y": y, "index": index, "name": "a"}})


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


class Decay(nn.Module):
    def __init__(self, fault="", **written):
        super().__init__()
        self.k, self.fault, self.written = nn.Parameter(torch.tensor(0.3)), fault, written
        self.plain = torch.ones(1) if fault == "cpu" else None
        self.gain = self.k.exp() if fault == "kept graph" else 1

    def field(self, t, y):
        if self.fault == "branch" and y.sum() > 1e9:  # branch
            return y
        if self.fault == "nan in field":
            return -self.k * (y - 1).sqrt()  # nan in field
        if self.fault == "cpu":
            return -self.k * y * self.plain  # cpu
        return -self.k * y + (9 * y**2 if self.fault == "blow-up" else 0)

    def forward(self, x):
        return odeint(self.field, x, x.new_tensor([0, 1]), **self.written)[-1]  # blow-up

    def loss(self, batch):
        if isinstance(batch, dict):
            assert batch["more"]["index"].dtype == torch.int64 and batch["more"]["name"][0] == "a"
            batch = batch["x"], batch["more"]["y"]
        x, y = batch.chunk(2, 1) if isinstance(batch, torch.Tensor) else batch
        assert x.dtype == y.dtype == self.k.dtype and x.device == self.k.device
        if self.fault == "clamp":
            self.k.data.clamp_(min=0.5)
        error = (self(x) - y) * self.gain
        if self.fault == "broadcast":
            return nn.functional.mse_loss(self(x)[:, 0], y)  # broadcast
        if self.fault == "maximum":
            return {"loss": error.square().mean(), "worst": error.abs().max(), "bias": error.mean()}
        if self.fault == "needs the solution":
            torch.distributions.Exponential(x - self(x) - 0.01)
        if self.fault == "float64":
            error = error * torch.from_numpy(np.full(1, 0.3)).to(x.device)  # float64
        if self.fault == "nan" and self.k > 0.32:
            error = error + (-self.k).log()  # nan
        if self.fault == "nan slope":
            error = error + (0 * self.k).sqrt()  # nan slope
        if self.fault == "detached":
            error = error.detach()  # detached
        results = {"loss": error.square().mean(), "size": x.mean().item()}
        odd = {"vector": error, "no loss": {"cost": 1}, "clash": results | {"step": 1}, "none": None}
        return odd.get(self.fault, results)

    def predictions(self, batch):
        return {"y": self(batch[0])} if isinstance(batch, list) else {}

    def plot(self, figure, batch):
        """Its <own> caption."""
        figure.subplots().plot(*batch, colour="red") if self.fault == "plot" else figure.subplots().plot(
            *batch
        )


class Mixed(nn.Module):
    """With batch norm, a counter, and parameters that are frozen, tied, unused and seldom used."""

    def __init__(self, noise=0.0, norm=True):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(1, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.tied, self.frozen = self.second, nn.Linear(3, 3).requires_grad_(False)
        self.unused, self.seldom = nn.Linear(1, 1), nn.Parameter(torch.ones(1))
        self.norm, self.dropout = nn.BatchNorm1d(3) if norm else nn.Identity(), nn.Dropout(noise)
        self.noise, self.steps = noise, 0

    def loss(self, batch):
        x, y = batch
        self.steps += self.training
        h = self.dropout(self.norm(self.first(x).tanh())) + self.noise * torch.randn(len(x), 3)
        h = odeint(lambda t, h: self.frozen(self.tied(self.second(h).tanh())), h, x.new_tensor([0, 1]))[-1]
        error = self.last(h) * (self.seldom if self.steps % 3 == 0 else 1) - y
        return {"loss": error.square().mean(), "training": self.training}


class Slope(nn.Module):
    """A lazy layer, and a loss that needs autograd even in validation."""

    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(1)

    def loss(self, batch):
        x = batch[0].requires_grad_()
        return (torch.autograd.grad(self.layer(x).sum(), x, create_graph=True)[0] - 2).square().mean()
