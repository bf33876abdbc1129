"""A traced function's Jacobian pattern is that of autograd's Jacobians at random points."""

import numpy as np
import pytest
import torch
from torch import nn

from node_cli.compiler.sparsity import jacobian_pattern
from node_cli.compiler.trace import trace
from tests.compiler.harness import function_of

WIDTH = 48
RANDOM = torch.Generator().manual_seed(0)
STOICHIOMETRY = (torch.rand(WIDTH, WIDTH, generator=RANDOM) < 0.05).double()
NETWORK = nn.Sequential(nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, 2)).double()
CROSS = torch.tensor([[[[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]]]).double()
CONVOLUTIONS = nn.Sequential(
    nn.Conv1d(2, 5, 3, padding=1, padding_mode="reflect"), nn.Tanh(), nn.Conv1d(5, 2, 3, padding=1)
).double()
FIELDS = {
    "periodic": lambda t, y: y.roll(1, 1) - 2 * y + y.roll(-1, 1) + y.sin(),
    "both branches": lambda t, y: torch.where(y.flip(1) > y, y.roll(2, 1), y.roll(-5, 1) ** 2),
    "a mean and a global state": lambda t, y: torch.cat([y[:, 1:] * y[:, :1], y.mean(1, keepdim=True)], 1),
    "a constant matrix": lambda t, y: (y * y.roll(1, 1)) @ STOICHIOMETRY,
    "a constant mask": lambda t, y: y.flip(1) * STOICHIOMETRY[3] + y,
    "a network at each point": lambda t, y: NETWORK(y.view(len(y), 2, -1).mT).mT.flatten(1),
    "a product of states": lambda t, y: (y[:, :36].view(-1, 6, 6) @ y[:, 36:42, None]).flatten(1),
    "an outer product": lambda t, y: (y[:, :6, None] @ y[:, None, 6:14]).flatten(1),
    "a stencil": lambda t, y: nn.functional.conv2d(y.view(-1, 1, 6, 8), CROSS, padding=1).flatten(1),
    "channels": lambda t, y: CONVOLUTIONS(y.view(-1, 2, 24)).flatten(1),
    "sums of rows": lambda t, y: (y.view(-1, 4, 12).mT @ NETWORK[2].weight[:, :4].T).tanh().sum(1),
    "a table": lambda t, y: y * NETWORK[0].bias[y.roll(1, 1).abs().long()],
    "detached": lambda t, y: y * y.roll(1, 1).detach(),
    "no state": lambda t, y: torch.ones_like(y) * t,
}


@pytest.mark.parametrize("name", FIELDS)
def test_the_pattern_is_where_autograd_finds_entries(name):
    function = function_of(FIELDS[name], WIDTH, NETWORK.parameters(), torch.float64)
    t, points = function.examples[0], torch.randn(30, WIDTH, generator=RANDOM).double()
    jacobians = torch.autograd.functional.jacobian(lambda y: FIELDS[name](t, y).sum(0), points)
    np.testing.assert_array_equal(jacobian_pattern(trace(function), 1).toarray(), (jacobians != 0).any(1))


def test_a_mean_in_every_equation_of_many_is_full_without_listing_the_entries():
    function = function_of(lambda t, y: y - y.mean(1, keepdim=True), 10_000, [], torch.float64)
    assert jacobian_pattern(trace(function), 1) is None
