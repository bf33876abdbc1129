"""A damped spring, written wrongly in several ways. Each YAML file beside this one runs one of them."""

import math

import torch
from torch import Tensor, nn


class Spring(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stiffness = nn.Parameter(torch.tensor(3.0))
        self.damping = nn.Parameter(torch.tensor(0.5))

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        x, v = y.unbind(1)
        return torch.stack([v, -self.stiffness * x - self.damping * v], 1)


class CpuTensor(Spring):
    def __init__(self) -> None:
        super().__init__()
        self.scale = torch.tensor([1.0, 1.0])

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        rates = super().forward(t, y) * self.scale
        push = torch.zeros(len(y), 2)
        return rates + push


class Float64(Spring):
    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        precise = y.double()
        return super().forward(t, precise).to(y.dtype)


class HostSync(Spring):
    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        fading = math.exp(-0.001 * t.item())
        return super().forward(t, y) * fading


class Detached(Spring):
    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        x, v = y.unbind(1)
        friction = self.damping.detach() * v
        return torch.stack([v, -self.stiffness * x - friction], 1)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx: torch.autograd.Function, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx: torch.autograd.Function, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return gradient * x**2


class WrongBackward(Spring):
    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        x, v = y.unbind(1)
        return torch.stack([v, -self.stiffness * Cube.apply(x) - self.damping * v], 1)


class Typo(Spring):
    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        x, v = y.unbind(1)
        return torch.stack([v, -self.stifness * x - self.damping * v], 1)
