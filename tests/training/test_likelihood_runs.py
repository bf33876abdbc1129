"""A likelihood beside the rest of the product: other engines and models, resuming, and using the model."""

import runpy

import numpy as np
import pytest
from scipy import stats

import node_cli
from node_cli.cli.export import main as export
from tests.fitting import fit

pytestmark = pytest.mark.exhaustive

T, RANDOM = np.tile(np.linspace(0, 8, 9), 4), np.random.default_rng(0)
IDS = np.repeat(range(4), 9)
Y = RANDOM.lognormal(3, 0.3, 4)[IDS] * np.exp(-0.5 * T) * RANDOM.lognormal(0, 0.1, len(T))
OWN_STARTS = {
    "states": {"y": "a"},
    "parameters": {
        "k": {"init": 0.1, "scale": "log"},
        "a": {"init": 5, "scale": "log", "per_trajectory": True, "prior": "lognormal(3, 0.05)"},
    },
    "equations": {"y": "-k*y"},
}


def fitted(folder, *overrides, model=OWN_STARTS, noise="{distribution: lognormal}", kind="equations"):
    settings = ("loss=likelihood", f"loss.noise.y={noise}", *overrides)
    return fit(folder, {"t": T, "id": IDS, "y": Y}, model, *settings, kind=kind, trajectory="id")


@pytest.mark.parametrize("setting", ["engine=native", "engine=torch", "optimizer=lbfgs"])
def test_priors_on_each_trajectorys_value_give_the_ridge_estimate(tmp_path, setting):
    """In the logarithms it is a linear model. The density's factor of 1/a moves the prior's centre."""
    run = fitted(tmp_path, setting, noise="{distribution: lognormal, sd: 0.1}")
    design = np.vstack([np.column_stack([-T, np.eye(4)[IDS]]) / 0.1, np.eye(5)[1:] / 0.05])
    best = np.linalg.lstsq(design, np.append(np.log(Y) / 0.1, [(3 - 0.05**2) / 0.05] * 4))[0]
    found = run.result.parameters.values()
    assert [each["value"] for each in found] == pytest.approx([best[0], *np.exp(best[1:])], rel=1e-4)
    errors = np.sqrt(np.linalg.inv(design.T @ design).diagonal()) * [1, *np.exp(best[1:])]
    assert [each["stderr"] for each in found] == pytest.approx(errors, rel=1e-3)


def test_minibatches_sum_to_the_same_maximum(tmp_path):
    whole, batches = fitted(tmp_path), fitted(tmp_path, "train.batch_size=2", "train.steps=900")
    assert batches["k"] == pytest.approx(whole["k"], abs=0.5 * whole.result.parameters["k"]["stderr"])


def test_a_resume_is_exact_and_the_model_loads_and_exports(tmp_path):
    whole = fitted(tmp_path, "train.steps=50").result
    for steps in (2, whole.steps - 2):
        folder = fitted(tmp_path, f"train.steps={steps}").result.folder
        assert node_cli.train(None, [f"resume={folder}", "train.steps=50"]).parameters == whole.parameters
    assert node_cli.load(folder).parameters["y.sd"] == whole.parameters["y.sd"]["value"]
    for form in ("c", "torch"):
        assert export([folder, "--format", form, "--out", str(tmp_path / form)]) == 0


def test_a_network_learns_from_counts(tmp_path):
    t = np.linspace(0, 12, 61)
    mean = 80 / (1 + 39 * np.exp(-0.7 * t))
    model = {
        "states": {"y": 2},
        "networks": {"rate": {"inputs": ["y"], "hidden": [4]}},
        "equations": {"y": "rate*y"},
    }
    counts = {"t": t, "y": np.random.default_rng(0).poisson(mean)}
    run = fit(tmp_path, counts, model, "loss=likelihood", "loss.noise.y.distribution=poisson")
    predicted = run.table("predictions")["y"]
    assert not run.warnings
    assert np.sqrt(np.mean((predicted - mean) ** 2 / mean)) < 0.35  # The data's own is 1.
    assert run.result.nll == pytest.approx(-stats.poisson.logpmf(counts["y"], predicted).sum(), rel=1e-6)


def test_a_modules_parameter_may_size_the_noise(tmp_path):
    (tmp_path / "noisy_decay.py").write_text(
        "import torch\n"
        "class Decay(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.k, self.b = (torch.nn.Parameter(torch.tensor(x)) for x in (0.1, 0.3))\n"
        "    def forward(self, t, y):\n"
        "        return -self.k * y\n"
    )
    model, noise = {"_target_": "noisy_decay.Decay"}, "{distribution: student, scale: b*y}"
    run = fitted(tmp_path, model=model, noise=noise, kind="custom")
    predicted = run.table("predictions")["y"]
    expected = -stats.t.logpdf(Y, run["y.df"], predicted, run["b"] * predicted).sum()
    assert run.result.nll == pytest.approx(expected, abs=1e-4)
    assert export([run.result.folder, "--format", "torch", "--out", str(tmp_path / "out")]) == 0
    runpy.run_path(str(tmp_path / "out" / "node_model.py"))["Model"]()


def test_an_array_with_gaps_reads_an_array_of_columns(tmp_path):
    t, kept = T[:9], [0, 2, 3]
    mean, sd = np.exp(-0.3 * t[:, None]) * [1, 2, 3, 4], RANDOM.uniform(0.1, 0.2, (9, 4))
    y = mean + sd
    y[4, 2] = sd[4, 2] = np.nan
    data = {"t": t, **{f"{name}{i}": v[:, i] for i in kept for name, v in (("u", y), ("s", sd))}}
    model = {"states": {"u": [1, 2, 3, 4]}, "parameters": {"k": {"init": 0.3}}, "equations": {"u": "-k*u"}}
    run = fit(tmp_path, data, model, "loss=likelihood", "loss.noise.u.sd='s*sqrt(u)'", "train.steps=0")
    expected = -np.nansum(stats.norm.logpdf(y, mean, sd * np.sqrt(mean))[:, kept])
    assert run.result.nll == pytest.approx(expected, rel=1e-5)


def test_a_start_below_its_limit_is_trained_and_a_test_file_may_have_limits(tmp_path):
    t = np.linspace(0, 8, 17)
    y = 0.1 * np.exp(0.5 * t) * np.random.default_rng(0).lognormal(0, 0.02, len(t))
    cells = [f"{v}" if v > 0.5 else "<0.5" for v in y]
    (tmp_path / "test.csv").write_text("t,y\n0,0.1\n1,<1\n8,5.5\n")
    model = {"states": {"y": None}, "parameters": {"r": {"init": 0.1}}, "equations": {"y": "r*y"}}
    settings = ("loss=likelihood", "loss.noise.y.distribution=lognormal", "train.estimate_start=false")
    run = fit(tmp_path, {"t": t, "y": cells}, model, *settings, test={"path": "test.csv"})
    assert run.table("predictions")["y"][0] == pytest.approx(0.1, rel=0.1)
    assert run.result.metrics["test"]["rmse"]["y"] < 0.2


def test_a_start_on_a_plateau_is_drawn_anew(tmp_path):
    """At so high a rate the state is gone by the second sample, so the loss has no slope."""
    model = {**OWN_STARTS, "parameters": {"k": {"init": 90, "min": 0.1, "max": 100, "scale": "log"}, "a": 20}}
    run = fit(tmp_path, {"t": T[:9], "y": 20 * np.exp(-0.5 * T[:9])}, model)
    assert run.table("starts")["k"][0] == pytest.approx(0.5, rel=1e-4)
