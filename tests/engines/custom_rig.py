import torch
from torch import nn

from node_cli.models.custom import build_custom
from tests.engines.rig import Rig
from tests.problems import dataset, trajectory

GRIDS = ([0, 0.1, 1], [0.5, 0.7, 2], [0.25, 1.5])
STARTS = (1.0, 2.0, 0.5)


class Field(nn.Module):
    """A module with one trained number, `k`, around function(module, t, y)."""

    def __init__(self, function, events=None, **attributes):
        super().__init__()
        self.k, self.function = nn.Parameter(torch.tensor(0.7, dtype=torch.float64)), function
        for name, value in attributes.items():
            setattr(self, name, value)
        self.events = events(self) if events else {}

    def forward(self, t, y):
        return self.function(self, t, y)


def staggered(**columns):
    """Two states, and rows that are never at one time."""
    pairs = enumerate(zip(GRIDS, STARTS, strict=True))
    return [trajectory(t, str(i), a=start, b=2 * start, **columns) for i, (t, start) in pairs]


def custom(module, data=None):
    data = data or dataset(*staggered())
    return Rig(build_custom(module.double(), data, data.measured), data)
