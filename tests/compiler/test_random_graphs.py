"""Seeded random graphs of operations on shared values, against autograd."""

import random

import pytest
import torch
import torch.nn.functional as F

from node_cli.compiler.kernel import build_kernels
from node_cli.compiler.trace import trace
from tests.compiler.harness import assert_matches_autograd, function_of

WIDTHS = (1, 2, 3, 5, 8, 17, 35)


def resized(x, width):
    return x.repeat(1, -(-width // x.shape[1]))[:, :width]


def written(a, b):
    out = a.clone()
    out[:, ::2] += b[:, ::2]
    out[:, -1] = b[:, 0]
    return out.mul_(0.5)


# Each takes two values of one width and a weight of that width, and keeps its result of moderate size.
OPERATIONS = [
    *(
        lambda a, b, w, f=f: f(a)
        for f in (torch.tanh, torch.sin, torch.erf, F.gelu, F.silu, F.softplus, F.elu)
    ),
    lambda a, b, w: a + b * w,
    lambda a, b, w: a - 0.5 * b,
    lambda a, b, w: a * b.cos(),
    lambda a, b, w: a / (1 + b * b) + w.exp(),
    lambda a, b, w: (1 + a * a).log() + (2 + b.sin()).sqrt(),
    lambda a, b, w: (1.5 + a.cos()) ** b.tanh(),
    lambda a, b, w: torch.where(a > w, b, a.relu()),
    lambda a, b, w: torch.maximum(a, b + w).clamp(-2, 2),
    lambda a, b, w: torch.cat([a[:, 1:], b.flip(1)], 1)[:, :40],
    lambda a, b, w: torch.stack([a, b], -1).flatten(1)[:, 1::3],
    lambda a, b, w: a.roll(2, 1) - b.mean(1, keepdim=True),
    lambda a, b, w: (a * w).sum(1, keepdim=True).tanh(),
    lambda a, b, w: (a @ w)[:, None].sin() * b,
    lambda a, b, w: (a[:, :, None] * b[:, None, :3]).mean(1),
    lambda a, b, w: a.softmax(1) + b.detach() * 0.1,
    lambda a, b, w: F.layer_norm(a + w, a.shape[1:], w, eps=0.1),
    lambda a, b, w: written(a, b),
]


def random_function(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    weights = {}

    def weight(*key):
        """Keyed by shape, so that layers often share one."""
        if key not in weights:
            values = torch.randn(key[1:], generator=generator, dtype=torch.float64) / key[-1] ** 0.5
            weights[key] = values.requires_grad_(key[0] != "frozen")
        return weights[key]

    def call(t, y):
        rng, values = random.Random(seed), [y, y * t]
        for _ in range(12):
            a, kind = rng.choice(values[-3:]), rng.choice(["trained", "trained", "frozen"])
            width, out = a.shape[1], rng.choice(WIDTHS)
            if (choice := rng.random()) < 0.2:
                values.append(F.linear(a, weight(kind, out, width), weight(kind, out)))
            elif choice < 0.3:
                values.append(a @ weight(kind, width, out))
            else:
                values.append(
                    rng.choice(OPERATIONS)(a, resized(rng.choice(values), width), weight(kind, width))
                )
        return torch.cat(values[-3:], 1)

    unweighted = function_of(call, rng.choice(WIDTHS))
    call(*unweighted.examples)
    return function_of(
        call, unweighted.examples[1].shape[1], [w for w in weights.values() if w.requires_grad]
    )


def assert_random_graphs_match(seeds):
    functions = [random_function(seed) for seed in seeds]
    for seed, function, kernel in zip(
        seeds, functions, build_kernels(list(map(trace, functions))), strict=True
    ):
        assert_matches_autograd(function, kernel, label=f"seed {seed}")


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(5, 60, 5))]
)
def test_random_graphs_match_autograd(first):
    assert_random_graphs_match(range(first, first + 5))
