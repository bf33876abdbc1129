import numpy as np
import pytest
import torch

from node_cli.engines.native.lanes import LaneSolver
from tests.problems import backend, dataset, equations, tasks, trajectory

T = np.array([1, 1.5, 1.5, 2.25, 3])
MODEL = {
    "states": {"x": "x0", "v": None},
    "parameters": {"k": {"init": 0.7}, "x0": {"init": 0.5, "per_trajectory": True}},
    "networks": {"n": {"inputs": ["x", "u", "m"], "hidden": [9]}},
    "equations": {"x": "v + u*sin(t)", "v": "-k*x/m + 50*n[0] + where(m > 2, log(2 - t), 0)"},
    "observe": {"y": "x*v", "v": "v"},
}


def batch(masses, times=lambda i: T):
    random = np.random.default_rng(0)
    rows = ({name: random.uniform(0.5, 1, len(T)) for name in "yvu"} for _ in masses)
    each = enumerate(zip(masses, rows, strict=True))
    parts = (trajectory(times(i), str(i), 0.5, {"m": m}, **columns) for i, (m, columns) in each)
    return dataset(*parts, inputs=("u",), hold="linear")


def both(data, sensitivity="backprop"):
    model = equations(data, **MODEL)
    method = {"name": "rk4", "step": 0.2, "sensitivity": sensitivity}
    found = [tasks(model, data, backend(engine, **method)).get() for engine in ("native", "torch")]
    x = found[0].variables.read()
    return *found, x + 0.1 * torch.linspace(0, 1, len(x), dtype=x.dtype)


def uses_lanes(task):
    return all(isinstance(solver, LaneSolver) for solver in task.solvers.values())


@pytest.mark.parametrize("sensitivity", ["backprop", "checkpoint"])
def test_lane_groups_with_spare_lanes_agree_with_the_torch_engine(sensitivity):
    native, reference, x = both(batch(np.linspace(1, 2, 19)), sensitivity)
    for indices in (None, np.array([2, 17])):
        ours, theirs = native.gradient(x, indices), reference.gradient(x, indices)
        assert (ours.loss, ours.accepted) == (pytest.approx(theirs.loss, rel=1e-12), theirs.accepted)
        torch.testing.assert_close(ours.gradient, theirs.gradient, rtol=1e-9, atol=1e-12)
    torch.testing.assert_close(native.value(x).errors, reference.value(x).errors, rtol=1e-10, atol=1e-12)
    assert uses_lanes(native)


def test_a_failure_in_one_lane_is_named_by_its_own_trajectory():
    native, reference, x = both(batch([1, 1, 1, 1, 1, 3, 1, 1, 1]))
    assert native.gradient(x).failure == reference.gradient(x).failure
    assert native.value(x).failure.trajectory == "5"
    assert uses_lanes(native)


def test_trajectories_on_different_grids_do_not_use_lanes():
    native, reference, x = both(batch([1] * 9, lambda i: T + 0.01 * (i == 4)))
    assert native.value(x).loss == pytest.approx(reference.value(x).loss, rel=1e-12)
    assert not uses_lanes(native)
