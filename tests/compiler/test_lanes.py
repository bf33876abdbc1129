from itertools import pairwise

import pytest
import torch
from torch import nn

from node_cli.compiler.kernel import build_kernels
from node_cli.compiler.trace import trace
from node_cli.compiler.unsupported import Unsupported
from tests.compiler.harness import assert_lanes_match_autograd, function_of
from tests.compiler.test_operations import POINTWISE, STRUCTURAL

ROW_MATRICES = ("bmm", "einsum")


@pytest.mark.parametrize("cases", [POINTWISE, STRUCTURAL], ids=["pointwise", "structural"])
def test_every_operation_matches_autograd_in_each_lane(cases):
    cases = {name: f for name, f in cases.items() if name not in ROW_MATRICES}
    functions = {name: function_of(lambda t, y, f=f: f(y * t), 10) for name, f in cases.items()}
    kernels = build_kernels([trace(function) for function in functions.values()], in_lanes=True)
    for (name, function), kernel in zip(functions.items(), kernels, strict=True):
        assert_lanes_match_autograd(function, kernel, 1e-7 if name == "hardsigmoid" else 1e-11, name)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_a_network_of_odd_widths_matches_autograd_in_each_lane(dtype, tolerance):
    torch.manual_seed(0)
    layers = [
        m for a, b in pairwise((7, 19, 70, 3, 7)) for m in (nn.Linear(a, b), nn.LayerNorm(b), nn.Tanh())
    ]
    network = nn.Sequential(*layers[:-2]).to(dtype)

    def field(t, y):
        return torch.addmm(network(y)[:, :1].expand(-1, 19), network(y * t), layers[0].weight.T)

    function = function_of(field, 7, network.parameters(), dtype)
    assert_lanes_match_autograd(function, *build_kernels([trace(function)], in_lanes=True), tolerance)


def test_a_matrix_for_each_row_is_refused():
    with pytest.raises(Unsupported, match="differs from row to row"):
        build_kernels([trace(function_of(lambda t, y: STRUCTURAL["bmm"](y), 14))], in_lanes=True)
