"""A workload's field as a torch module, for node-train's `model=custom` and for the other torch libraries."""

import torch
from torch import Tensor, nn

from benchmarks.workloads import WORKLOADS, Workload, field

ACTIVATIONS = {"tanh": nn.Tanh, "gelu": nn.GELU, "silu": nn.SiLU, "relu": nn.ReLU}


def load_layers(layers: list[nn.Linear], workload: Workload) -> None:
    for layer, (weight, bias) in zip(layers, workload.layers, strict=True):
        layer.weight.data, layer.bias.data = (
            torch.tensor(x, dtype=getattr(torch, workload.dtype)).contiguous() for x in (weight, bias)
        )


class Field(nn.Module):
    def __init__(self, workload: Workload | str) -> None:
        super().__init__()
        workload = WORKLOADS[workload] if isinstance(workload, str) else workload
        layers = [nn.Linear(*weight.shape[::-1]) for weight, _ in workload.layers]
        load_layers(layers, workload)
        parts = [part for layer in layers for part in (layer, ACTIVATIONS[workload.activation]())]
        self.physics, self.network = workload.physics, nn.Sequential(*parts[:-1])

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return field(self.physics, self.network, y, torch)
