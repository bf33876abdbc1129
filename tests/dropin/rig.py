"""The same call through node_cli and through torchdiffeq."""

from functools import partial

import torch
import torchdiffeq
from torch import nn

import node_cli
from node_cli.dropin.program import Program
from node_cli.dropin.sites import site_of

TIGHT = {"rtol": 1e-9, "atol": 1e-11}
T = torch.linspace(0, 1, 4, dtype=torch.float64)


def native(func, y0, t=T, *, options=None, by=node_cli.odeint, **arguments):
    return by(func, y0, t, options={**(options or {}), "engine": "native"}, **arguments)


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def network(inputs=2, outputs=2):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs)).double()


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.nfe = network(), 0

    def forward(self, t, y):
        self.nfe += 1
        return self.net(y) * t.cos()


def flat(value):
    if isinstance(value, torch.Tensor):
        return value.flatten()
    return torch.cat([flat(part) for part in value])


def answer(solve, by):
    """The result, and the gradient of a fixed mix of it."""
    values = flat(result := solve())
    mix = torch.arange(len(values)).to(values).sin()
    return result, torch.autograd.grad(values @ mix, by, materialize_grads=True, retain_graph=True)


def assert_like_torchdiffeq(
    func, y0, by, t=T, tolerance=1e-6, ours=native, theirs=torchdiffeq.odeint, **given
):
    given = given or TIGHT
    found, wanted = (answer(partial(solve, func, y0, t, **given), by) for solve in (ours, theirs))
    for a, b in zip(found, wanted, strict=True):
        assert type(a) is type(b)
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * float(flat(b).detach().abs().max()))


def batch_of(func):
    """The rows that had steps of their own in its latest compiled version, or None."""
    return [each for each in site_of(func).programs.values() if isinstance(each, Program)][-1].layout.batch
