"""Stiff systems with more states than are solved densely at every step, each with another structure."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import nn

from node_cli.models.custom import build_custom
from tests.engines.rig import Rig
from tests.problems import dataset, trajectory

TIMES = np.linspace(0, 1, 5)


def bend(x, axis=-1):
    return x.roll(1, axis) - 2 * x + x.roll(-1, axis)


def ring(k, y):
    u, v = y.chunk(2, 1)
    reaction = u * u * v - k[0] * u
    return torch.cat([1 + reaction - u + 3e3 * k[1] * bend(u), 1e3 * bend(v) - reaction], 1)


def grid(k, y):
    u = y.view(len(y), 8, 8)
    return (300 * k[1] * (bend(u, 1) + bend(u, 2)) + k[0] * u - u**3).flatten(1)


def reactions(n):
    """A + B <-> C among random species, at rates that span five decades."""
    random, species = np.random.default_rng(0), torch.eye(n, dtype=torch.float64)
    a, b, c = torch.tensor(np.array([random.choice(n, 3, replace=False) for _ in range(n // 2)])).T
    return a, b, c, torch.tensor(10 ** random.uniform(-1, 4, n // 2)), species[c] - species[a] - species[b]


REACTIONS = reactions(60)


def network(k, y, tables=REACTIONS):
    a, b, c, rates, changes = tables
    return (rates * (k[0] * y[:, a] * y[:, b] - k[1] * y[:, c])) @ changes


def hub(k, y):
    """One state follows the mean of the others, and acts on each."""
    level, u = y[:, :1], y[:, 1:]
    return torch.cat([1e3 * (u.mean(1, keepdim=True) - level), 1e3 * k[1] * bend(u) - k[0] * level**2 * u], 1)


def full(k, y):
    return 1e3 * k[1] * bend(y) - k[0] * (y @ LAYERS[0][:120].view(-1, 20)[:20]).tanh()


def herd(k, y):
    """The mean undoes the stiffness of the rest for one mode, and a total is stiff too."""
    weights = torch.linspace(0, 0.02, y.shape[1], dtype=y.dtype)
    pull = 1e5 * k[1] * (y.mean(1, keepdim=True) - y) + 1e4 * weights * (
        1 - (weights * y * y).sum(1, keepdim=True)
    )
    return pull + 100 * bend(y) - k[0] * y.sin()


LAYERS = [torch.tensor(np.random.default_rng(1).normal(size=shape)) for shape in ((200, 6), (6, 200))]


def narrow(k, y):
    return 1e3 * k[1] * bend(y) + k[0] * (y @ LAYERS[0] / 10).tanh() @ LAYERS[1]


def waves(k, y):
    """Its matrix is far from diagonally dominant."""
    u, v = y.chunk(2, 1)
    return torch.cat([v, 1e3 * k[1] * bend(u) + 30 * bend(v) - k[0] * u.sin()], 1)


FIELDS = {"ring": (ring, 80), "grid": (grid, 64), "network": (network, 60), "hub": (hub, 70)}
FIELDS |= {"full": (full, 20), "waves": (waves, 60), "herd": (herd, 120), "narrow": (narrow, 200)}


class Field(nn.Module):
    def __init__(self, function, events):
        super().__init__()
        self.k, self.function = nn.Parameter(torch.tensor([2.0, 0.7], dtype=torch.float64)), function
        self.events = events(self) if events else {}

    def forward(self, t, y):
        return self.function(self.k, y)


def starts(states, count=1):
    return 1 + 0.5 * np.sin(np.arange(states) + np.arange(count)[:, None])


def rig_of(function, states, count=1, events=None, dtype=torch.float64):
    paths = (
        trajectory(TIMES, str(i), **{f"y{j}": value for j, value in enumerate(start)})
        for i, start in enumerate(starts(states, count))
    )
    data = dataset(*paths)
    return Rig(build_custom(Field(function, events).to(dtype), data, data.measured), data, dtype)


def with_known_start(rig):
    """Its only unknowns are then the two weights."""
    rig = rig.on(rig.data)
    rig.problem = replace(rig.problem, parameter_columns=())
    rig.parameters = rig.problem.parameters
    return rig


@cache
def named(name):
    return rig_of(*FIELDS[name])
