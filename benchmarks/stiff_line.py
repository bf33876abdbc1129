"""Times solver=stiff on a Brusselator on a line, at several sizes, beside SciPy's BDF given the sparsity.

    python -m benchmarks.stiff_line [STATES ...]

The problem is Hairer and Wanner's (section IV.1), on [0, 10] with 11 samples. Errors are the largest over
all samples, against BDF at a tolerance of 1e-11. BDF is timed at the loosest tolerance, in steps of a half
decade, that is as accurate as solver=stiff at 1e-6, and is given the exact sparse Jacobian.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy import sparse
from scipy.integrate import solve_ivp
from torch import Tensor, nn

from node_cli.data.dataset import Dataset, Trajectory
from node_cli.engines.native.engine import NativeEngine
from node_cli.models.custom import build_custom
from node_cli.ode.method import Method
from node_cli.ode.problem import Floats
from node_cli.ode.solver import Solver
from node_cli.training.backend import Backend, Placement
from node_cli.training.simulation import simulation_problem
from node_cli.training.timeline import Timeline

TIMES, TOLERANCE = np.linspace(0, 10, 11), 1e-6
A, B, DIFFUSION = 1.0, 3.0, 0.02


class Brusselator(nn.Module):
    """The states are u at every point and then v. Beyond both ends, u = 1 and v = 3."""

    def __init__(self, points: int) -> None:
        super().__init__()
        self.points = points
        self.rates = nn.Parameter(torch.tensor([A, B, DIFFUSION], dtype=torch.float64))

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        (a, b, diffusion), u, v = self.rates, y[:, : self.points], y[:, self.points :]
        spread, reaction = diffusion * (self.points + 1) ** 2, u * u * v - b * u
        return torch.cat([a + reaction - u + spread * bend(u, 1.0), spread * bend(v, 3.0) - reaction], 1)


def bend(x: Tensor, beyond: float) -> Tensor:
    end = torch.full_like(x[:, :1], beyond)
    return torch.cat([end, x[:, :-1]], 1) - 2 * x + torch.cat([x[:, 1:], end], 1)


def start(points: int) -> Floats:
    x = np.arange(1, points + 1) / (points + 1)
    return np.concatenate([1 + np.sin(2 * np.pi * x), np.full(points, 3.0)])


def ours(points: int, name: str = "stiff") -> tuple[Solver, Tensor, Tensor]:
    """A solver, with its weights and parameters."""
    columns = {f"y{i}": np.full(len(TIMES), value) for i, value in enumerate(start(points))}
    data = Dataset([Trajectory("0", 0.0, TIMES, np.zeros(len(TIMES), np.int8), columns, {})])
    module, placement = Brusselator(points), Placement(torch.device("cpu"), torch.float64)
    problem = simulation_problem(Timeline(build_custom(module, data, list(columns)), data), placement)
    backend = Backend(placement, NativeEngine(), Method(name, rtol=TOLERANCE, atol=TOLERANCE))
    return backend.bind(problem), module.rates.detach(), problem.parameters


def bdf(points: int, tolerance: float) -> Floats:
    spread = DIFFUSION * (points + 1) ** 2
    line = sparse.diags([spread, -2 * spread, spread], [-1, 0, 1], (points, points))
    linear, ends = sparse.block_diag([line, line], "csc"), np.zeros(2 * points)
    ends[[0, points - 1, points, -1]] = spread * np.array([1, 1, 3, 3])

    def field(t: float, y: Floats) -> Floats:
        u, v = y[:points], y[points:]
        reaction = u * u * v - B * u
        return np.asarray(linear @ y + ends + np.concatenate([A + reaction - u, -reaction]))

    def jacobian(t: float, y: Floats) -> sparse.csc_matrix:
        u, v = y[:points], y[points:]
        by_u, by_v = 2 * u * v - B, u * u
        return linear + sparse.diags(
            [np.r_[by_u - 1, -by_v], by_v, -by_u], [0, points, -points], format="csc"
        )

    options = {"rtol": tolerance, "atol": tolerance, "jac": jacobian}
    return np.asarray(solve_ivp(field, TIMES[[0, -1]], start(points), "BDF", TIMES, **options).y.T)


def milliseconds(call: Callable[[], object], rounds: int = 5) -> float:
    """The least of some rounds."""
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1e3 * min(times)


def row(states: int) -> str:
    points = states // 2
    (solver, *values), exact = ours(points), bdf(points, 1e-11)
    solution = solver.solve(*values)
    error = np.abs(solution.outputs[:, :states].numpy() - exact).max()
    for tolerance in 10 ** -np.arange(5, 11, 0.5):
        if (their_error := np.abs(bdf(points, tolerance) - exact).max()) <= error:
            break
    calls = (
        partial(solver.solve, *values),
        partial(solver.gradient, *values),
        partial(bdf, points, tolerance),
    )
    solve, gradient, theirs = (f"{milliseconds(call):.1f}" for call in calls)
    cells = (
        f"{states:,}",
        solution.counts[0, 1],
        solve,
        gradient,
        f"{error:.1e}",
        theirs,
        f"{their_error:.1e}",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    print("| states | steps | solve, ms | gradient, ms | error | BDF's solve, ms | BDF's error |")
    print("|---" * 7 + "|")
    for states in map(int, sys.argv[1:] or (100, 1000, 10_000)):
        print(row(states), flush=True)


if __name__ == "__main__":
    main()
