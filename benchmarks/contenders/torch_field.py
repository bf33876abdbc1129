"""A workload's field as a torch module, for node-train's `model=custom` and for the other torch libraries."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.workloads import WORKLOADS, Workload, field

ACTIVATIONS = {"tanh": nn.Tanh, "gelu": nn.GELU, "silu": nn.SiLU, "relu": nn.ReLU}


def load_layers(layers: Sequence[nn.Module], workload: Workload) -> None:
    for layer, values in zip(layers, workload.layers, strict=True):
        for tensor, x in zip(layer.parameters(), values, strict=True):
            tensor.data = (
                torch.tensor(x, dtype=getattr(torch, workload.dtype)).reshape(tensor.shape).contiguous()
            )


class Field(nn.Module):
    def __init__(self, workload: Workload | str) -> None:
        super().__init__()
        workload = WORKLOADS[workload] if isinstance(workload, str) else workload
        taps = {"kernel_size": 3, "padding": 1, "padding_mode": "circular"}
        kind = partial(nn.Conv2d, **taps) if workload.physics == "plane" else nn.Linear
        layers = [kind(*pair) for pair in pairwise(workload.sizes)]
        parts = [part for layer in layers for part in (layer, ACTIVATIONS[workload.activation]())]
        self.physics, self.grid, self.network = workload.physics, workload.grid, nn.Sequential(*parts[:-1])
        if self.physics == "line":
            self.stencil = nn.Conv1d(1, 1, **taps)
            layers.append(self.stencil)
        load_layers(layers, workload)

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        if self.physics == "line":
            return self.network(y[..., None])[..., 0] + self.stencil(y[:, None])[:, 0]
        if self.physics == "plane":
            return self.network(y.view(len(y), -1, *self.grid)).flatten(1)
        return field(self.physics, self.network, y, torch)
