import numpy as np
import pytest
import torch
from scipy.optimize import least_squares

from node_cli.diagnostic import DiagnosticError
from tests.fitting import decay, fit

T = np.linspace(0, 4, 21)
DATA = {"t": T, "y": np.exp(-0.8 * T)}
EXACT = ("solver.rtol=1e-11", "solver.atol=1e-12", "loss.scale=none")


@pytest.mark.parametrize(
    ("name", "reference", "decay_rate", "clip"),
    [
        ("adam", torch.optim.Adam, None, None),
        ("sgd", torch.optim.SGD, None, None),
        ("adamw", torch.optim.AdamW, None, None),
        ("adamw", torch.optim.AdamW, 0.3, 0.1),
        ("adam", torch.optim.Adam, 0.3, 0.1),
        ("sgd", torch.optim.SGD, 0.3, 0.1),
    ],
)
def test_first_order_steps_are_those_of_torch_on_the_closed_form(tmp_path, name, reference, decay_rate, clip):
    k = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    optimizer, losses = reference([k], lr=0.05, **({"weight_decay": decay_rate} if decay_rate else {})), []
    settings = [f"optimizer.weight_decay={decay_rate or 'null'}", f"optimizer.clip={clip or 'null'}", *EXACT]
    for _ in range(25):
        optimizer.zero_grad()
        loss = (torch.exp(-k * torch.tensor(T)) - torch.tensor(DATA["y"])).square().mean()
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_([k], clip)
        optimizer.step()
        losses.append(loss.item())
    run = fit(tmp_path, DATA, decay(), f"optimizer={name}", "optimizer.lr=0.05", "train.steps=25", *settings)
    assert run["k"] == pytest.approx(k.item(), rel=1e-8)
    np.testing.assert_allclose(run.table("loss")["loss"], losses, rtol=1e-6)


@pytest.mark.parametrize("optimizer", ["auto", "lm", "lbfgs", "adam", "sgd"])
def test_a_parameter_ends_exactly_on_the_bound_that_it_presses_against(tmp_path, optimizer):
    model = decay(y0="y0", max=0.5)
    model["parameters"]["y0"] = {"init": 2, "min": 0}
    run = fit(tmp_path, DATA, model, f"optimizer={optimizer}", "optimizer.lr=0.05", *EXACT)
    shape = np.exp(-0.5 * T)
    assert run["k"] == 0.5
    assert run["y0"] == pytest.approx(shape @ DATA["y"] / (shape @ shape), rel=1e-5)
    assert run.result.parameters["k"]["stderr"] is None
    assert "at-bound" in run.codes


@pytest.mark.parametrize("optimizer", ["lm", "lbfgs", "adam"])
def test_a_trial_that_blows_up_is_rejected_and_the_fit_ends_well(tmp_path, optimizer):
    t = np.linspace(0, 1, 11)
    model = {"states": {"y": 1}, "parameters": {"a": {"init": 0.2}}, "equations": {"y": "a*y^2"}}
    run = fit(
        tmp_path, {"t": t, "y": 1 / (1 - 0.95 * t)}, model, f"optimizer={optimizer}", "optimizer.lr=0.1"
    )
    assert run.result.status == "completed"
    assert run["a"] == pytest.approx(0.95, rel=1e-5 if optimizer != "adam" else 2e-2)


@pytest.mark.parametrize("optimizer", ["lm", "lbfgs", "adam"])
def test_parameters_of_very_different_sizes_need_no_scaling(tmp_path, optimizer):
    model = decay(k=2e-6, y0="y0")
    model["parameters"]["y0"] = {"init": 3e7}
    run = fit(
        tmp_path, {"t": T * 1e5, "y": 5e7 * DATA["y"]}, model, f"optimizer={optimizer}", "optimizer.lr=0.05"
    )
    assert (run["k"], run["y0"]) == pytest.approx((8e-6, 5e7), rel=1e-3)


def test_hundreds_of_trajectories_with_their_own_parameters_match_a_dense_fit(tmp_path):
    random, count, t = np.random.default_rng(0), 200, np.linspace(0, 2, 5)
    y = random.uniform(1, 3, (count, 1)) * np.exp(-0.8 * t) + 0.02 * random.standard_normal((count, 5))
    model = decay(y0="y0")
    model["parameters"]["y0"] = {"init": 1, "per_trajectory": True}
    columns = {"id": np.repeat(np.arange(count), 5), "t": np.tile(t, count), "y": y.ravel()}
    run = fit(tmp_path, columns, model, *EXACT, trajectory="id")
    dense = least_squares(
        lambda p: (p[1:, None] * np.exp(-p[0] * t) - y).ravel(), np.ones(count + 1), xtol=1e-14
    )
    errors = np.sqrt(np.diag(np.linalg.inv(dense.jac.T @ dense.jac)) * 2 * dense.cost / (y.size - count - 1))
    found = [run.result.parameters[name] for name in ["k", *(f"y0[{i}]" for i in range(count))]]
    np.testing.assert_allclose([each["value"] for each in found], dense.x, rtol=1e-6)
    np.testing.assert_allclose([each["stderr"] for each in found], errors, rtol=1e-4)


def test_an_epoch_of_minibatches_sees_each_trajectory_once(tmp_path):
    columns = {"id": np.repeat([0, 1, 2, 3], 2), "t": [0, 1] * 4, "y": [1, 0, 1, 0.2, 1, 0.5, 1, 2]}
    settings = ("optimizer=sgd", "optimizer.lr=1e-15", "train.batch_size=1", "train.steps=4", *EXACT)
    run = fit(tmp_path, columns, decay(), *settings, trajectory="id")
    expected = (np.exp(-0.3) - np.array([0, 0.2, 0.5, 2])) ** 2 / 2
    np.testing.assert_allclose(sorted(run.table("loss")["loss"]), sorted(expected), rtol=1e-8)


def test_written_stages_run_in_order_and_a_named_optimiser_ignores_them(tmp_path):
    stages = "train.stages=[{optimizer: adam, steps: 3, segment: 5, lr: 0.1}, {optimizer: lm, steps: 2}]"
    assert list(fit(tmp_path, DATA, decay(), stages).table("loss")["stage"]) == [1, 1, 1, 2, 2]
    named = fit(tmp_path, DATA, decay(), stages, "optimizer=sgd", "train.steps=7")
    assert list(named.table("loss")["stage"]) == [1] * 7


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["optimizer=lm", "train.segment=5", "train.batch_size=1"], "train.batch_size"),
        (["train.segment=1"], "train.segment"),
        (["optimizer.lr=0"], "optimizer.lr"),
        (["optimizer.weight_decay=0.1"], "optimizer.weight_decay"),
        (["optimizer=adamw", "optimizer.weight_decay=-1"], "optimizer.weight_decay"),
        (["optimizer=lbfgs", "optimizer.clip=1"], "optimizer.clip"),
        (["optimizer=adam", "optimizer.clip=0"], "optimizer.clip"),
        (["train.stages=[{optimizer: adma, steps: 3}]"], "train.stages.0.optimizer"),
        (["solver.rtol=-1"], "solver.rtol"),
        (["solver=stiff", "sensitivity=adjoint"], "sensitivity"),
        (["loss=objective"], "loss.minimize"),
        (["engine=torchdiffeq", "solver=tsit5"], "engine"),
        (["engine=native", "sensitivity=adjoint"], "engine"),
    ],
)
def test_impossible_settings_are_refused_by_key(tmp_path, overrides, key):
    with pytest.raises(DiagnosticError) as refusal:
        fit(tmp_path, DATA, decay(), *overrides)
    assert refusal.value.diagnostic.key == key
