"""A cell with no measurement stays out of the gradient, even where its prediction is not finite."""

import numpy as np
import pytest
import torch

from node_cli.data.dataset import TRAIN
from tests.engines.rig import WAYS, assert_close, central_differences, trained
from tests.fitting import fit
from tests.problems import backend, dataset, equations, tasks, trajectory

T = np.linspace(0, 3, 7)
RISEN = 1 - np.exp(-0.8 * T)
MODEL = {"states": {"x": 0}, "parameters": trained(k=0.5, s=1.3), "equations": {"x": "k*(1 - x)"}}


def check(observed, loss, engine, sensitivity):
    """The first two rows have no y."""
    data = dataset(trajectory(T, y=np.where(T > 0.6, 1 + T, np.nan), z=1 - RISEN))
    model = equations(data, **MODEL, observe={"y": observed, "z": "1 - x"})
    task = tasks(model, data, backend(engine, sensitivity=sensitivity, rtol=1e-9, atol=1e-11), name=loss).get(
        TRAIN
    )
    x = torch.tensor([0.5, 1.3], dtype=torch.float64)
    wanted = central_differences(lambda x: task.value(x).loss, x)
    assert_close(task.gradient(x).gradient, wanted, 1e-5)
    assert task.jacobian(x).jacobian.shared.isfinite().all()


@pytest.mark.parametrize("loss", ["mse", "log", "mae", "huber", "norm"])
def test_in_every_loss(loss):
    check("5 + log(s*x)", loss, "torch", "backprop")


@pytest.mark.parametrize("observed", ["s/x + diff(x)", "diff(log(s*x))", "sqrt(s*diff(x^2) - 0.1)"])
def test_beside_finite_differences(observed):
    check(observed, "mse", "torch", "backprop")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("engine", "sensitivity"), WAYS)
@pytest.mark.parametrize("observed", ["log(s*x)", "sqrt(s*x - 0.4)", "s/x + diff(x)"])
def test_on_every_engine_and_sensitivity(observed, engine, sensitivity):
    check(observed, "mse", engine, sensitivity)


def test_a_fit_finds_the_truth(tmp_path):
    columns = {"t": T, "y": np.append(np.nan, np.log(2 * RISEN[1:])), "z": 1 - RISEN}
    run = fit(tmp_path, columns, MODEL | {"observe": {"y": "log(s*x)", "z": "1 - x"}})
    assert (run["k"], run["s"]) == pytest.approx((0.8, 2), rel=1e-5)
