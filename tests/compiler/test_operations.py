from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from node_cli.compiler.kernel import build_kernels
from node_cli.compiler.trace import trace
from tests.compiler.harness import assert_matches_autograd, compile_checked, function_of

ORDER = torch.tensor([2, 0, 0, 1])


def assigned(y):
    out = torch.zeros_like(y)
    out[:, 0] = y[:, 1] * y[:, 2]
    out[:, 1:] += y[:, :-1].sin()
    out[:, [0, 2]] *= 2
    return out


def gradient_inside(y):
    with torch.enable_grad():
        return torch.autograd.grad((y.tanh() * y.roll(1, 1)).sum(), y, create_graph=True)[0]


class Clipped(torch.autograd.Function):
    """Its derivative is not that of its value."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * 3


POINTWISE = {
    **{name: getattr(torch, name) for name in ["sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh"]},
    **{name: getattr(torch, name) for name in ["exp", "expm1", "exp2"]},
    **{
        name: getattr(torch, name)
        for name in ["erf", "erfc", "abs", "sign", "floor", "ceil", "round", "trunc", "sigmoid", "square"]
    },
    **{
        name: getattr(F, name)
        for name in ["relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"]
    },
    **{
        name: getattr(F, name)
        for name in ["softsign", "hardtanh", "hardswish", "hardsigmoid", "logsigmoid", "tanhshrink"]
    },
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "in_place": lambda y: F.elu_(y * 2).clone().add_(0.2).relu_(),
    "roots": lambda y: (y * y + 1).sqrt() + (y * y + 1).rsqrt() + (y * y + 1).reciprocal(),
    "logs": lambda y: (y * y).log() + (y * y).log1p() + (y * y).log2() + (y * y).log10(),
    "arcs": lambda y: y.tanh().asin() + (y.tanh() / 2).acos() + (y.tanh() / 2).atanh() + (2 + y * y).acosh(),
    "powers": lambda y: y**3 + y**-2 + y.abs() ** 1.7 + 2**y + y.abs() ** y + y**0,
    "atan2": lambda y: torch.atan2(y, y.flip(1)) + torch.hypot(y, y.flip(1)),
    "remainders": lambda y: y % 0.7 + torch.fmod(y, 0.7) + torch.div(y, 0.3, rounding_mode="floor"),
    "clamps": lambda y: (
        y.clamp(-0.5, 0.5) + y.clamp(min=0) + torch.maximum(y, -y.flip(1)) + torch.min(y, y * y)
    ),
    "logic": lambda y: torch.where((y > 0) & ~(y > 1) | (y < -1), y, 2.0) + (y >= 0).float() * y,
    "masked": lambda y: (
        y.masked_fill(y < 0, 3.0) + torch.lerp(y, y * y, 0.3) + torch.addcmul(y, y, y, value=2)
    ),
}
STRUCTURAL = {
    "sums": lambda y: y.sum(1, keepdim=True) * y.mean(-1)[:, None] + y.cumsum(1),
    "product": lambda y: y.prod(1, keepdim=True),
    "spread": lambda y: y.var(1, keepdim=True) + y.std(1, keepdim=True, unbiased=False),
    "norms": lambda y: F.normalize(y) + y.norm(1, dim=1, keepdim=True) + torch.linalg.norm(y, dim=1)[:, None],
    "extremes": lambda y: torch.stack([y.amax(1), y.amin(1), y.max(1).values, y.min(dim=-1)[0]], 1),
    "softmax": lambda y: y.softmax(1) + y.log_softmax(-1) + y.logsumexp(1, keepdim=True),
    "layer_norm": lambda y: F.layer_norm(y, y.shape[1:]),
    "glu": F.glu,
    "columns": lambda y: torch.stack([a * b for a, b in zip(y.unbind(1), y.T.flip(0), strict=True)], -1),
    "slices": lambda y: torch.cat([y[:, ::2] * y[:, 1::2], *y.chunk(2, 1)[::-1], y[:, -1:]], 1),
    "indices": lambda y: y[:, ORDER] * y.index_select(1, ORDER) + y[:, [1, 1, 2, 3]],
    "gather": lambda y: y.gather(1, ORDER.expand(len(y), -1)),
    "stencil": lambda y: (
        y.roll(1, 1) - 2 * y + F.pad(y, (0, 1), value=1.5)[:, 1:] + y.diff(dim=1).sum(1, True)
    ),
    "repeat": lambda y: y.repeat(1, 2) * y.repeat_interleave(2, dim=1),
    "cross": lambda y: torch.linalg.cross(y[:, :3], y[:, 3:6]),
    "bmm": lambda y: (y.view(len(y), 2, -1) @ y.view(len(y), -1, 2)).flatten(1),
    "einsum": lambda y: torch.einsum("bi,bj->bij", y, y).tril().sum(1),
    "constants": lambda y: (
        y * torch.arange(y.shape[1]) + torch.tensor([2.0]) + y @ torch.eye(y.shape[1]).double()
    ),
    "assigned": assigned,
    "gradient_inside": gradient_inside,
    "custom_function": Clipped.apply,
}


@pytest.mark.parametrize("cases", [POINTWISE, STRUCTURAL], ids=["pointwise", "structural"])
@pytest.mark.parametrize("width", [2, 18], ids=["scalars", "vectors"])
def test_every_operation_matches_autograd(cases, width):
    width = max(width, 6) if cases is STRUCTURAL else width
    functions = {name: function_of(lambda t, y, f=f: f(y * t), width) for name, f in cases.items()}
    kernels = build_kernels([trace(function) for function in functions.values()])
    for (name, function), kernel in zip(functions.items(), kernels, strict=True):
        # Torch's own hardsigmoid derivative uses a float32 sixth.
        assert_matches_autograd(function, kernel, 1e-7 if name == "hardsigmoid" else 1e-11, name)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("sizes", [(1, 32, 32, 2), (2, 50, 2), (3, 3, 3), (7, 19, 150, 5, 40)])
def test_networks_of_any_shape_match_autograd(sizes, dtype, tolerance):
    torch.manual_seed(0)
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), nn.Tanh())]
    network = nn.Sequential(*layers[:-1]).to(dtype)
    function = function_of(lambda t, y: network(y), sizes[0], network.parameters(), dtype)
    assert_matches_autograd(function, compile_checked(function), tolerance)


def test_shared_derived_and_frozen_weights_match_autograd():
    torch.manual_seed(0)
    shared, norm, frozen = nn.Linear(9, 9).double(), nn.LayerNorm(9).double(), nn.Linear(9, 9).double()
    slope, rate = nn.PReLU().double(), nn.Parameter(torch.randn(9, 9).double())
    frozen.requires_grad_(False)

    def field(t, y):
        hidden = slope(norm(shared(shared(y).tanh()))) @ shared.weight
        return frozen(hidden) @ (rate.exp() - rate.T) + shared(y[:, None].expand(-1, 3, -1) * t).sum(1)

    function = function_of(field, 9, [*shared.parameters(), *norm.parameters(), slope.weight, rate])
    assert_matches_autograd(function, compile_checked(function))
