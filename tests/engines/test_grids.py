"""Solves of models with loops, which threads share within a trajectory."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

from node_cli.models.custom import build_custom
from tests.engines.rig import Rig, assert_close, whole_gradient
from tests.problems import dataset, trajectory

RK4 = {"name": "rk4", "step": 0.05}


class Sheet(nn.Module):
    def __init__(self, shape, width):
        super().__init__()
        self.shape = shape
        self.spread = nn.Conv2d(1, width, 3, padding=1, padding_mode="circular")
        self.collect = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, t, y):
        return self.collect(self.spread(y.view(-1, 1, *self.shape)).tanh()).flatten(1) - t * y


@cache
def sheet(shape=(23, 29), width=12, dtype=torch.float64):
    torch.manual_seed(0)
    starts = np.random.default_rng(0).normal(size=(2, shape[0] * shape[1]))
    paths = [
        trajectory([0, 0.1, 0.3], str(i), **{f"y{j}": value for j, value in enumerate(start)})
        for i, start in enumerate(starts)
    ]
    data = dataset(*paths)
    return Rig(build_custom(Sheet(shape, width).to(dtype), data, data.measured), data, dtype)


def on_threads(rig, threads, **method):
    rig.engines["native"].threads = threads
    return rig.gradient("native", "backprop", rig.cotangent(), **method)


def test_threads_within_a_trajectory_give_torchs_gradient_and_change_no_bit():
    rig = sheet()
    alone, wanted = on_threads(rig, 1, **RK4), rig.gradient("torch", "backprop", rig.cotangent(), **RK4)
    assert rig.engines["native"].kernels[rig.model.system.field].table.parts >= 4
    assert_close(alone.outputs, wanted.outputs, 1e-12)
    assert_close(whole_gradient(alone), whole_gradient(wanted), 1e-11)
    for threads in (4, 6, 16):
        shared = on_threads(rig, threads, **RK4)
        assert torch.equal(shared.outputs, alone.outputs)
        assert np.array_equal(whole_gradient(shared), whole_gradient(alone))


@pytest.mark.exhaustive
def test_calls_at_once_divide_the_cores_and_agree():
    rig = sheet()
    rig.engines["native"].threads = 4
    solver = rig.solver("native", name="dopri5")

    def gradient(_):
        return whole_gradient(solver.gradient(rig.weights, rig.parameters))

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(gradient, range(24))
    assert all(np.array_equal(first, other) for other in others)
