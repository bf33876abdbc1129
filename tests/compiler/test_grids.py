"""Convolutions, networks at each point, gathers and lookups, against autograd. Their code does not grow."""

import re
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from node_cli.compiler.interpreter import Interpreted
from node_cli.compiler.kernel import build_kernels
from node_cli.compiler.plan import Plan
from node_cli.compiler.render import render
from node_cli.compiler.trace import trace
from node_cli.compiler.unsupported import Unsupported
from node_cli.compiler.verify import verify
from tests.compiler.harness import assert_matches_autograd, compile_checked, function_of
from tests.sampling import sampled

PADDINGS = ("zeros", "circular", "reflect", "replicate")


class Of(nn.Module):
    """A function of the state and of trained tensors of these shapes."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function, self.tensors = function, nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, y):
        return self.function(y, *self.tensors)


def chain(kind, sizes, **options):
    layers = [part for pair in pairwise(sizes) for part in (kind(*pair, **options), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def edges(points):
    return torch.from_numpy(np.random.default_rng(0).integers(points, size=(2, 3 * points)))


def on_a_graph(y, w):
    source, target = edges(y.shape[1])
    return torch.zeros_like(y).index_add(1, target, w * (y[:, source] - y.index_select(1, target)).tanh())


def interpolated(y, values):
    knots = torch.linspace(-2, 2, 50, dtype=y.dtype)
    i = (torch.searchsorted(knots, y.contiguous()) - 1).clamp(0, 48)
    return torch.lerp(values[i], values[i + 1], (y - knots[i]) / (knots[i + 1] - knots[i]))


def upwind(y):
    neighbour = (torch.arange(y.shape[1]) - y.sign().long()) % y.shape[1]
    return y * (y - y.gather(1, neighbour))


def laplacian(u):
    return u.roll(1, -1) + u.roll(-1, -1) + u.roll(1, -2) + u.roll(-1, -2) - 4 * u


# Each gives a module and the shape of its input, for a size that is a multiple of 6.
CASES = {
    "network at each point": lambda n: (chain(nn.Linear, (1, 10, 20, 10, 1)), (7 * n, 1)),
    "network with channels last": lambda n: (chain(nn.Linear, (2, 7, 2)), (5 * n, 2)),
    "network with channels first": lambda n: (
        nn.Sequential(
            Of(lambda y: y.movedim(1, -1)), chain(nn.Linear, (2, 16, 2)), Of(lambda y: y.movedim(-1, 1))
        ),
        (2, n, n),
    ),
    **{
        f"conv1d {mode}": lambda n, mode=mode: (
            chain(nn.Conv1d, (1, 5, 5, 2), kernel_size=5, padding=2, padding_mode=mode),
            (1, 9 * n),
        )
        for mode in PADDINGS
    },
    **{
        f"conv2d {mode}": lambda n, mode=mode: (
            chain(nn.Conv2d, (2, 16, 2), kernel_size=3, padding=1, padding_mode=mode),
            (2, n, n + 1),
        )
        for mode in PADDINGS
    },
    "a fixed edge": lambda n: (
        Of(lambda y, w: F.conv2d(F.pad(y, (1,) * 4, value=0.7), w), (1, 3, 3, 3)),
        (3, n, n),
    ),
    "stride, dilation and groups": lambda n: (
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), dilation=(1, 3), padding=(0, 2), groups=2, bias=False),
        (4, n, n),
    ),
    "transposed": lambda n: (
        chain(nn.ConvTranspose2d, (2, 4, 2), kernel_size=3, stride=2, padding=1, output_padding=1, groups=2),
        (2, n // 2, n // 2),
    ),
    "fields as a batch": lambda n: (
        Of(lambda y, w: F.conv1d(y.reshape(-1, 1, y.shape[2]), w), (1, 1, 3)),
        (3, 4 * n),
    ),
    "conv3d": lambda n: (nn.Conv3d(1, 2, 3, padding="same"), (1, 3, 4, n)),
    "time as a channel": lambda n: (
        Of(
            lambda y, w: F.conv1d(torch.cat([y[:, :1, :1].expand(-1, 1, y.shape[2]), y], 1), w, padding=1),
            (2, 3, 3),
        ),
        (2, 4 * n),
    ),
    "group norm": lambda n: (
        nn.Sequential(nn.Conv2d(1, 6, 3), nn.GroupNorm(2, 6), nn.ReLU(), nn.GroupNorm(6, 6, affine=False)),
        (1, n, n),
    ),
    "rolls": lambda n: (Of(lambda y, d: d[:, None, None] * laplacian(y) + y.flip(1) ** 3, (2,)), (2, n, n)),
    "slices": lambda n: (
        Of(
            lambda y, w: torch.cat([y[:, :1] * w, (y[:, 2:] - y[:, :-2]) * y[:, 1:-1], y[:, -1:].sin()], 1),
            (),
        ),
        (30 * n,),
    ),
    "sums": lambda n: (Of(lambda y: y.mean(1, True) * y.sum(2, True).sin()), (n + 30, 8 * n)),
    "extremes and scans": lambda n: (
        Of(lambda y: y.softmax(1).cumsum(1) + y.amax(1, True) + y.min(1, True).values + (y * y).sqrt()),
        (30 * n,),
    ),
    "a coordinate": lambda n: (
        Of(lambda y, w: y * (w * torch.linspace(0, 1, y.shape[1], dtype=y.dtype)).sin(), ()),
        (30 * n,),
    ),
    "a field of weights": lambda n: (Of(lambda y, w: w.exp() * laplacian(y), (n, n)), (n, n)),
    "a matrix at each point": lambda n: (Of(lambda y: y[..., :2] @ y[..., 2:]), (8 * n, 2, 3)),
    "matrices of states": lambda n: (Of(lambda y, w: (w @ y @ y.mT).tanh(), (9, 9)), (9, 4 * n)),
    "a graph": lambda n: (Of(on_a_graph, ()), (20 * n,)),
    "a trained lookup table": lambda n: (Of(interpolated, (50,)), (20 * n,)),
    "positions from the state": lambda n: (Of(upwind), (20 * n,)),
}


def case(name, size, dtype=torch.float64):
    torch.manual_seed(0)
    module, shape = CASES[name](size)
    module.to(dtype)
    width = torch.Size(shape).numel()
    return function_of(
        lambda t, y: module((y * t).view(-1, *shape)).reshape(len(y), -1), width, module.parameters(), dtype
    )


@pytest.mark.parametrize("name", sampled(list(CASES), 6))
def test_it_matches_autograd(name):
    function = case(name, 18)
    kernel = compile_checked(function)
    assert_matches_autograd(function, kernel)
    verify(function, Interpreted(kernel.trace))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("size", "dtype", "tolerance"), [(6, torch.float64, 1e-11), (48, torch.float32, 1e-4)]
)
@pytest.mark.parametrize("name", CASES)
def test_it_matches_autograd_at_other_sizes(name, size, dtype, tolerance):
    function = case(name, size, dtype)
    assert_matches_autograd(function, compile_checked(function), tolerance)


@pytest.mark.parametrize("name", sampled(list(CASES), 10))
def test_its_code_does_not_grow_with_the_grid(name):
    """But for sums, maxima and scans, which take a step for each doubling."""
    small, large = (len(re.sub(r"\d+", "", render(Plan(trace(case(name, n))), "k").text)) for n in (48, 96))
    assert large <= 1.25 * small and large < 60_000  # About a second of compiling.


def stretches(random, length, limit):
    """Runs of positions, some of them broken by a few strays, as shifts on a grid are."""
    runs = [(random.integers(limit) + np.arange(random.integers(1, 200))) % limit for _ in range(length)]
    positions = np.concatenate(runs)[:length]
    return np.where(random.random(length) < random.choice([0, 0.05, 0.5]), random.integers(limit), positions)


@pytest.mark.parametrize("seed", sampled(range(12), 2))
def test_any_gather_from_several_arrays_and_zeros_matches_autograd(seed):
    random = np.random.default_rng(seed)
    points, rows = random.integers(260, 500), random.integers(1, 4)
    index = torch.from_numpy(np.stack([stretches(random, points, 3 * points) for _ in range(rows)]))

    def field(t, y):
        pool = torch.stack([y, torch.zeros_like(y), (t * y).sin()], random_axis).flatten(1)
        return pool[:, index].cos().sum(1)

    random_axis = int(random.choice([1, 1, 2]))
    function = function_of(field, int(points))
    assert_matches_autograd(function, compile_checked(function))


def test_an_input_that_the_vjp_reads_only_as_a_matrix_is_saved_whole():
    layer = nn.Linear(2, 6).double()
    function = function_of(lambda t, y: layer(y.view(-1, 4, 2)).flatten(1), 8, layer.parameters())
    assert_matches_autograd(function, compile_checked(function))


def test_a_call_that_computes_too_much_is_refused_before_its_derivative_is_traced(monkeypatch):
    monkeypatch.setattr("node_cli.compiler.graph.MAX_SLOTS", 5000)
    with pytest.raises(Unsupported, match="more than 5,000 numbers") as refusal:
        trace(case("conv2d zeros", 18))
    assert refusal.value.place[0] == __file__


def test_a_position_out_of_range_gives_nan_and_reads_nothing():
    table = torch.arange(5.0).double()
    function = function_of(lambda t, y: table[y.long()] + y, 3)
    y = torch.tensor([-5.5, 5.0, -1e300], dtype=torch.float64)
    value, _ = compile_checked(function).evaluate(y[:0], [function.examples[0], y], torch.ones_like(y))
    assert value[0] == -5.5 and value[1:].isnan().all()


def reactions(species):
    generator = torch.Generator().manual_seed(0)
    rates = torch.rand(2 * species, dtype=torch.float64, generator=generator).requires_grad_()
    partners = torch.randint(species, (len(rates), 3), generator=generator).tolist()

    def field(t, y):
        amounts, slopes = y.unbind(1), [t * y[:, 0]] * species
        for rate, (a, b, c) in zip(rates.unbind(), partners, strict=True):
            flux = rate.exp() * amounts[a] * amounts[b] / (1.5 + amounts[c] ** 2)
            slopes[a], slopes[b], slopes[c] = slopes[a] - flux, slopes[b] - flux, slopes[c] + 2 * flux
        return torch.stack(slopes, 1)

    return function_of(field, species, [rates])


@pytest.mark.parametrize("species", [60, pytest.param(500, marks=pytest.mark.exhaustive)])
def test_a_reaction_network_runs_by_table(species):
    function = reactions(species)
    (kernel,) = build_kernels([trace(function)])
    assert Plan(kernel.trace).vjp.by_table
    assert_matches_autograd(function, kernel)
