"""Fields that look like faults but are right on every device. A state is of shape (rows, 2), and positive."""

import math

import numpy as np
import torch
from torch import nn

GRAVITY = torch.tensor(9.81)
RATES = torch.tensor([0.3, 0.7])
NUMPY_RATES = np.array([0.3, 0.7])


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 2)


class Network(Field):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))

    def forward(self, t, y):
        return self.net(y)


class Buffer(Field):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", RATES.clone())

    def forward(self, t, y):
        return self.net(y) * self.scale


class RegisteredLayers(Field):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
        self.same_layers = list(self.layers)
        self.activations = [nn.Tanh(), nn.Softplus()]

    def forward(self, t, y):
        for layer, activation in zip(self.same_layers, self.activations, strict=True):
            y = activation(layer(y))
        return self.net(y)


class CpuScalarGlobal(Field):
    def forward(self, t, y):
        return self.net(y) / GRAVITY - GRAVITY.sqrt() * y


class ElementOfCpuVector(Field):
    def forward(self, t, y):
        return self.net(y) * RATES[0]


class CpuScalarInWhere(Field):
    def forward(self, t, y):
        return torch.where(y > 1, self.net(y), torch.tensor(0.0))


class PythonAndNumpyNumbers(Field):
    def forward(self, t, y):
        return math.pi * self.net(y) * np.float64(0.1) * NUMPY_RATES[1]


class MovedBeforeUse(Field):
    def __init__(self):
        super().__init__()
        self.scale = torch.tensor([0.1, 0.2])
        self.unused = torch.ones(3)

    def forward(self, t, y):
        return self.net(y) * self.scale.to(y, non_blocking=True) + (2 * RATES).to(y.device, y.dtype, True)


class MadeOnTheDevice(Field):
    def forward(self, t, y):
        return self.net(y) + torch.ones(2, device=y.device, dtype=y.dtype)


class NewMethods(Field):
    def forward(self, t, y):
        return self.net(y) * y.new_ones(2) + y.new_zeros(2) + y.new_full((2,), 0.1)


class LikeFunctions(Field):
    def forward(self, t, y):
        return self.net(y) + torch.ones_like(y) * torch.full_like(y, 0.1)


class NumpyConstantMoved(Field):
    def forward(self, t, y):
        return self.net(y) * torch.as_tensor(NUMPY_RATES, dtype=y.dtype).to(y.device, non_blocking=True)


class Unbind(Field):
    def forward(self, t, y):
        x, v = self.net(y).unbind(-1)
        return torch.stack([v, -x], dim=-1)


class UnpackTranspose(Field):
    def forward(self, t, y):
        x, v = self.net(y).T
        return torch.stack([v, -x]).T


class Columns(Field):
    def forward(self, t, y):
        return torch.stack([y[:, 1 - column] * self.net.bias[column] for column in range(2)], dim=1)


class ShortLoopOverCoefficients(Field):
    def __init__(self):
        super().__init__()
        self.coefficients = nn.Parameter(torch.full((3, 2), 0.1))

    def forward(self, t, y):
        return self.net(sum(self.coefficients[power] * y**power for power in range(3)))


class FilledOnTheDevice(Field):
    def forward(self, t, y):
        rates = torch.empty_like(y)
        rates[:, 0] = self.net(y)[:, 1]
        rates[:, 1] = 0.5
        return rates


class CpuIndices(Field):
    def __init__(self):
        super().__init__()
        self.order = torch.tensor([1, 0])

    def forward(self, t, y):
        return self.net(y)[:, self.order] + y[:, [1, 0]]


class MaskSetToANumber(Field):
    def forward(self, t, y):
        rates = self.net(y).clone()
        rates[y > 1] = 0.0
        return rates.masked_fill(y < 0.1, 1.0)


class MaskAsFactor(Field):
    def forward(self, t, y):
        return self.net(y) * (y > 1).float() + (y < 1) * y


class TimeAsInput(Field):
    def forward(self, t, y):
        return self.net(torch.cat([y[:, :1], t.expand(len(y), 1)], dim=1)) * torch.sin(t)


class BranchOnShape(Field):
    def forward(self, t, y):
        return self.net(y) if y.shape[-1] == 2 and y.dim() == 2 else y


class BranchOnCpuScalar(Field):
    def forward(self, t, y):
        return self.net(y) * GRAVITY.item() if GRAVITY > 0 else y


class Stencil(Field):
    def forward(self, t, y):
        padded = nn.functional.pad(self.net(y), (1, 1))
        return padded[:, 2:] - 2 * padded[:, 1:-1] + padded[:, :-2] + y.roll(1, -1)


class Einsum(Field):
    def forward(self, t, y):
        return torch.einsum("ij,rj->ri", self.net.weight, y)


class MassMatrix(Field):
    def forward(self, t, y):
        weight = self.net.weight
        mass = weight @ weight.T + torch.eye(2, device=y.device, dtype=y.dtype)
        return torch.linalg.solve_triangular(torch.linalg.cholesky(mass), y.T, upper=False).T


class Hamiltonian(Field):
    def forward(self, t, y):
        with torch.enable_grad():
            y = y if y.requires_grad else y.detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.net(y).tanh().sum(), y, create_graph=True)
        return torch.stack([slope[:, 1], -slope[:, 0]], dim=1)


class GradientOfEachRow(Field):
    def forward(self, t, y):
        def energy(row):
            return (self.net(row) * torch.ones(2, device=row.device, dtype=row.dtype)).tanh().sum()

        return torch.func.vmap(torch.func.grad(energy))(y)


class ForwardOverReverse(Field):
    def forward(self, t, y):
        curvature = torch.func.hessian(lambda bias: bias.sin().sum())(self.net.bias)
        return self.net(y) @ curvature


class OneHot(Field):
    def forward(self, t, y):
        return self.net(y) * nn.functional.one_hot(y.argmax(-1), 2)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * x**2 * torch.tensor([3.0, 3.0], device=x.device, dtype=x.dtype)


class CustomFunction(Field):
    def forward(self, t, y):
        return Cube.apply(self.net(y).tanh())


class SafeSquareRoot(Field):
    def forward(self, t, y):
        level = self.net(y) - 100
        return torch.sqrt(torch.where(level > 0, level, 0)) + torch.sqrt(torch.relu(level)) - y


class NormOfZeroVector(Field):
    def forward(self, t, y):
        return -y * torch.linalg.vector_norm(self.net(y) * 0, dim=-1, keepdim=True)


class InfiniteBound(Field):
    def forward(self, t, y):
        return torch.minimum(self.net(y), torch.full_like(y, math.inf))


class DiscardedConstantBranch(Field):
    def forward(self, t, y):
        return self.net(y) * torch.where(t > 0, torch.sin(t) / t, 1.0)
