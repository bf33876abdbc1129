"""Plain PyTorch training loops, in which only the import of `odeint` changes.

python -m benchmarks.dropin [NAME ...]

A step is the solve, the loss, the backward pass and Adam. Both libraries have torchdiffeq's default
tolerances unless a case gives others, and take turns. The learning rate is too small to change the problem.
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torchdiffeq
from torch import Tensor, nn

import node_cli
from benchmarks.contenders.torch_field import Field
from benchmarks.workloads import LEARNING_RATE, WORKLOADS

_ROUNDS, _SECONDS_A_ROUND = 7, 0.3


class Autonomous(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.nfe = network, 0

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        self.nfe += 1
        return self.network(y)


def layers(sizes: list[int], kind: Callable[[int, int], nn.Module] = nn.Linear) -> Autonomous:
    parts = [part for pair in pairwise(sizes) for part in (kind(*pair), nn.ELU())]
    return Autonomous(nn.Sequential(*parts[:-1]))


@dataclass
class Case:
    func: nn.Module
    y0: Tensor
    times: Callable[[], Tensor]
    arguments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.adam = torch.optim.Adam(self.func.parameters(), LEARNING_RATE)

    def step(self, odeint: Callable[..., Tensor]) -> None:
        self.adam.zero_grad()
        odeint(self.func, self.y0, self.times(), **self.arguments).square().mean().backward()
        self.adam.step()


def spiral() -> Case:
    work = WORKLOADS["spiral"]
    times, tolerances = torch.tensor(work.times), {"rtol": work.rtol, "atol": work.atol}
    return Case(Field(work), torch.tensor(work.start).float(), lambda: times, tolerances)


def latent(new_times: bool) -> Case:
    def times() -> Tensor:
        return (torch.rand(40) + 0.1).cumsum(0) / 4

    same = times()
    return Case(
        layers([4, 20, 20, 4]), torch.randn(24, 4).requires_grad_(), times if new_times else lambda: same
    )


def unit(func: nn.Module, *shape: int, **arguments: Any) -> Case:
    return Case(func, torch.randn(shape), lambda: torch.tensor([0.0, 1]), arguments)


LOOSE = {"rtol": 1e-3, "atol": 1e-3}
CASES: dict[str, Callable[[], Case]] = {
    "spiral": spiral,
    "latent": partial(latent, False),
    "latent-new-times": partial(latent, True),
    "wide": lambda: unit(layers([64, 256, 256, 64]), 256, 64, **LOOSE),
    "images": lambda: unit(
        layers([32, 32, 32], partial(nn.Conv2d, kernel_size=3, padding=1)), 64, 32, 6, 6, **LOOSE
    ),
    "five-euler-steps": lambda: Case(
        layers([4, 20, 4]), torch.randn(24, 4), partial(torch.arange, 6.0), {"method": "euler"}
    ),
    "one-rk4-step": lambda: unit(layers([4, 20, 4]), 24, 4, method="rk4"),
    "one-euler-step": lambda: unit(layers([4, 20, 4]), 24, 4, method="euler"),
}


def milliseconds(*calls: Callable[[], object]) -> list[float]:
    """Each one's median over its turns."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, mine in zip(calls, samples, strict=True):
            began, count = time.perf_counter(), 0
            while (spent := time.perf_counter() - began) < _SECONDS_A_ROUND:
                call()
                count += 1
            mine.append(1e3 * spent / count)
    return list(map(statistics.median, samples))


def main() -> None:
    print("| loop | node_cli, ms | torchdiffeq, ms | ratio |\n|---|---|---|---|")
    warnings.simplefilter("error", node_cli.FallbackWarning)
    ours = node_cli.odeint
    for name in sys.argv[1:] or CASES:
        torch.manual_seed(0)
        (case := CASES[name]()).step(ours)
        mine, theirs = milliseconds(partial(case.step, ours), partial(case.step, torchdiffeq.odeint))
        print(f"| {name} | {mine:.3g} | {theirs:.3g} | {theirs / mine:.1f} |", flush=True)
    case = spiral()
    with torch.no_grad():
        (call := partial(ours, case.func, case.y0, torch.zeros(1)))()
        print(f"\nA call with nothing to solve takes {milliseconds(call)[0]:.2f} ms.")


if __name__ == "__main__":
    main()
