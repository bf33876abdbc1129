"""Large stiff systems, each as a torch module and, for SciPy, in NumPy with its exact sparse Jacobian."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from node_cli.ode.problem import Floats


class System(nn.Module, ABC):
    start: Floats

    def __init__(self, *rates: float) -> None:
        super().__init__()
        self.values, self.rates = rates, nn.Parameter(torch.tensor(rates, dtype=torch.float64))

    @abstractmethod
    def field(self, t: float, y: Floats) -> Floats: ...

    @abstractmethod
    def jacobian(self, t: float, y: Floats) -> sparse.csc_matrix: ...


class Brusselator(System):
    """The states are u at every point and then v."""

    def diffuse(self, laplacian: sparse.csc_matrix, ends: Floats) -> None:
        self.linear, self.ends = (
            self.values[2] * sparse.block_diag([laplacian] * 2, "csc"),
            self.values[2] * ends,
        )

    def field(self, t: float, y: Floats) -> Floats:
        (a, b, _), (u, v) = self.values, np.split(y, 2)
        reaction = u * u * v - b * u
        return np.asarray(self.linear @ y + self.ends + np.concatenate([a + reaction - u, -reaction]))

    def jacobian(self, t: float, y: Floats) -> sparse.csc_matrix:
        u, v = np.split(y, 2)
        by_u, by_v = 2 * u * v - self.values[1], u * u
        diagonals = [np.r_[by_u - 1, -by_v], by_v, -by_u]
        return self.linear + sparse.diags(diagonals, [0, len(u), -len(u)], format="csc")

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        (a, b, diffusion), (u, v) = self.rates, y.chunk(2, 1)
        reaction = u * u * v - b * u
        return torch.cat(
            [a + reaction - u + diffusion * self.bend(u, 1), diffusion * self.bend(v, 3) - reaction], 1
        )

    @abstractmethod
    def bend(self, x: Tensor, beyond: float) -> Tensor: ...


class Line(Brusselator):
    """Hairer and Wanner's (section IV.1). Beyond both ends, u = 1 and v = 3."""

    def __init__(self, states: int) -> None:
        super().__init__(1, 3, 0.02)
        points = states // 2
        self.scale, x, ends = (points + 1) ** 2, np.arange(1, points + 1) / (points + 1), np.zeros(2 * points)
        ends[[0, points - 1, points, -1]] = 1, 1, 3, 3
        self.diffuse(self.scale * sparse.diags([1.0, -2, 1], [-1, 0, 1], (points, points)), self.scale * ends)
        self.start = np.concatenate([1 + np.sin(2 * np.pi * x), np.full(points, 3.0)])

    def bend(self, x: Tensor, beyond: float) -> Tensor:
        end = torch.full_like(x[:, :1], beyond)
        return self.scale * (torch.cat([end, x[:, :-1]], 1) - 2 * x + torch.cat([x[:, 1:], end], 1))


class Plane(Brusselator):
    """On a periodic square of this side."""

    def __init__(self, side: int) -> None:
        super().__init__(1, 3.4, 0.1)
        ring = sparse.diags([1.0, 1, -2, 1, 1], [1 - side, -1, 0, 1, side - 1], (side, side))
        self.diffuse(side**2 * sparse.kronsum(ring, ring), np.zeros(1))
        x, z = np.meshgrid(*[np.arange(side) / side] * 2)
        self.side, self.start = side, np.ravel([22 * z * (1 - z) ** 1.5, 27 * x * (1 - x) ** 1.5])

    def bend(self, x: Tensor, beyond: float) -> Tensor:
        x = x.reshape(len(x), self.side, self.side)
        return self.side**2 * (x.roll(1, 1) + x.roll(-1, 1) + x.roll(1, 2) + x.roll(-1, 2) - 4 * x).flatten(1)


class Network(System):
    """A + B <-> C, twice for each species, at rates over six decades. In half, B is one of twenty hubs."""

    def __init__(self, species: int) -> None:
        super().__init__(2, 0.7)
        random, count = np.random.default_rng(0), 2 * species
        a, with_hub = random.integers(0, species, count), random.random(count) < 0.5
        b = np.where(with_hub, random.integers(0, 20, count), (a + random.integers(1, 10, count)) % species)
        c, self.speeds = (a + random.integers(10, 20, count)) % species, 10 ** random.uniform(-2, 4, count)
        self.a, self.b, self.c = (sparse.identity(species, format="csr")[each] for each in (a, b, c))
        self.changes = (sparse.diags(self.speeds) @ (self.c - self.a - self.b)).T.tocsr()
        self.start, self.tables = (
            1 + 0.5 * np.sin(np.arange(species)),
            [*map(torch.tensor, (a, b, c, self.speeds))],
        )

    def field(self, t: float, y: Floats) -> Floats:
        binding, release = self.values
        return np.asarray(self.changes @ (binding * (self.a @ y) * (self.b @ y) - release * (self.c @ y)))

    def jacobian(self, t: float, y: Floats) -> sparse.csc_matrix:
        bound = sparse.diags(self.b @ y) @ self.a + sparse.diags(self.a @ y) @ self.b
        return (self.changes @ (self.values[0] * bound - self.values[1] * self.c)).tocsc()

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        a, b, c, speeds = self.tables
        flux = speeds * (self.rates[0] * y[:, a] * y[:, b] - self.rates[1] * y[:, c])
        return torch.zeros_like(y).index_add(1, c, flux).index_add(1, a, -flux).index_add(1, b, -flux)


SYSTEMS = {"line": Line, "plane": Plane, "network": Network}
