"""A much finer solve is the backstop for any model: solver=auto tightens, and any other solver is told."""

import io
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from scipy.special import erfc

import node_cli
from node_cli.cli.export import main as export
from tests.fitting import fit

T = np.linspace(0, 50, 41)
NOISE = 0.005 * np.random.default_rng(0).standard_normal(len(T))
WIDTH, AT = 0.02, 21.7
MODULE = """
import torch

class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.k = (torch.nn.Parameter(torch.tensor(x)) for x in (3.0, 0.15))

    def forward(self, t, y):
        return %s - self.k * y
"""


def gaussian(folder, *overrides, height=20.0, **dataset):
    """The true height is 30, and the rate 0.2."""
    decay = np.exp(-0.2 * (T - AT) + (0.1 * WIDTH) ** 2)
    y = 30 * WIDTH * np.sqrt(np.pi) / 2 * decay * erfc(0.1 * WIDTH - (T - AT) / WIDTH)
    model = {
        "states": {"y": 0},
        "parameters": {"a": {"init": height}, "k": {"init": 0.15}},
        "equations": {"y": f"a*exp(-((t - {AT})/{WIDTH})^2) - k*y"},
    }
    return fit(folder, {"t": T, "y": y + NOISE}, model, *overrides, **dataset)


def box(folder, term, *overrides):
    """The true height is 5, and the rate 0.2."""
    (folder / "field.py").write_text(MODULE % term)
    y = np.where(T > 22, 25 * (1 - np.exp(-0.04)) * np.exp(-0.2 * (T - 21.9)), 0) + NOISE * (T > 0)
    return fit(folder, {"t": T, "y": y}, {"_target_": "field.Field"}, *overrides, kind="custom")


@pytest.mark.parametrize("height", [20.0, 0.0])
def test_auto_finds_a_narrow_gaussian(height, tmp_path):
    run = gaussian(tmp_path, height=height)
    assert (run["a"], run["k"]) == pytest.approx((30, 0.2), rel=0.02)
    assert not run.codes


@pytest.mark.parametrize(
    ("term", "engine"),
    [
        ("self.a * ((t > 21.7) & (t < 21.9))", "native"),
        pytest.param("(self.a if 21.7 < t < 21.9 else 0)", "torch", marks=pytest.mark.exhaustive),
    ],
)
def test_auto_finds_a_pulse_in_a_python_module(term, engine, tmp_path):
    run = box(tmp_path, term)
    assert (run.result.engine, run["a"], run["k"]) == (
        engine,
        *(pytest.approx(x, rel=0.02) for x in (5, 0.2)),
    )


@pytest.mark.exhaustive
def test_a_pulse_behind_python_control_flow_is_reported(tmp_path):
    run = box(tmp_path, "(self.a if 21.7 < t < 21.9 else 0)", "solver=bosh3", "train.steps=0")
    assert run.result.engine == "torch" and "inaccurate-solve" in run.codes


@pytest.mark.parametrize("overrides", [(), ("loss=huber",)])
def test_a_chosen_solver_is_told_and_the_fix_works(overrides, tmp_path):
    run = gaussian(tmp_path, "solver=dopri5", *overrides)
    (finding,) = (each for each in run.findings if each["code"] == "inaccurate-solve")
    assert finding["severity"] == "warning"
    fixed = gaussian(
        tmp_path, "solver=dopri5", *overrides, *re.findall(r"solver\.\w+=[\w.-]*\w", finding["fix"])
    )
    assert fixed["a"] == pytest.approx(30, rel=0.02) and not fixed.codes


def test_a_pulse_that_training_meets_is_not_lost_from_the_predictions(tmp_path):
    assert gaussian(tmp_path).result.metrics["train"]["rmse"]["y"] < 0.006


def test_fixed_steps_that_pass_over_a_pulse_are_reported(tmp_path):
    assert "inaccurate-solve" in gaussian(tmp_path, "solver=rk4").codes


def test_a_pulse_in_the_held_out_rows_is_predicted(tmp_path):
    run = gaussian(
        tmp_path,
        "train.steps=0",
        "model.parameters.k.init=0.2",
        height=30.0,
        test={"rows": [0, 41]},
        rows=[0, 12],
    )
    assert run.result.metrics["test"]["rmse"]["y"] < 0.01


def spring(folder, *overrides):
    t = np.linspace(0, 60, 200)
    model = {
        "states": {"x": 1, "v": 0},
        "parameters": {"w": {"init": 2.02}},
        "equations": {"x": "v", "v": "-w^2*x"},
    }
    return fit(folder, {"t": t, "x": np.cos(2 * t)}, model, *overrides)


def test_a_loose_tolerance_is_tightened_or_reported(tmp_path):
    loose = ("solver.rtol=1e-2", "solver.atol=1e-2")
    assert "inaccurate-solve" in spring(tmp_path, "solver=dopri5", "optimizer=lm", *loose).codes
    run = spring(tmp_path, *loose)
    assert run["w"] == pytest.approx(2, rel=1e-5) and "inaccurate-solve" not in run.codes
    assert len(run.table("starts")) < 10  # No search is spent on a misfit that is the solver's.


def test_auto_goes_on_when_only_the_end_is_too_coarse(tmp_path, monkeypatch):
    monkeypatch.setattr("node_cli.runner.train.run._refined_at_start", lambda session, *rest: rest)
    run = gaussian(tmp_path)
    assert run["a"] == pytest.approx(30, rel=0.02) and "inaccurate-solve" not in run.codes


def test_an_accurate_solve_is_left_alone(tmp_path):
    run = spring(tmp_path)
    method = node_cli.load(run.result.folder).method
    assert (method.rtol, method.max_step, run.codes) == (1e-7, np.inf, set())


def test_chaos_that_is_fitted_on_segments_is_no_inaccuracy(tmp_path):
    def lorenz(t, u):
        return [10 * (u[1] - u[0]), u[0] * (28 - u[2]) - u[1], u[0] * u[1] - 8 / 3 * u[2]]

    t = np.arange(1200) * 0.05
    path = solve_ivp(lorenz, (0, t[-1]), [1, 1, 20], "DOP853", t, rtol=1e-9, atol=1e-9).y
    model = {
        "states": dict.fromkeys("xyz"),
        "parameters": {"r": {"init": 27}},
        "equations": {"x": "10*(y - x)", "y": "x*(r - z) - y", "z": "x*y - 8/3*z"},
    }
    run = fit(tmp_path, {"t": t, **dict(zip("xyz", path, strict=True))}, model, "train.segment=6")
    assert run["r"] == pytest.approx(28, rel=1e-5) and "inaccurate-solve" not in run.codes
    assert node_cli.load(run.result.folder).method.rtol == 1e-7


@pytest.mark.exhaustive
def test_what_was_tightened_lasts(tmp_path):
    whole, part = gaussian(tmp_path, "train.steps=4"), gaussian(tmp_path, "train.steps=2")
    resumed = node_cli.train(None, [f"resume={part.result.folder}", "train.steps=4"])
    assert resumed.parameters == whole.result.parameters
    wanted = whole.table("predictions")["y"]
    assert wanted.max() > 0.5
    np.testing.assert_allclose(node_cli.load(resumed.folder).predict().table["y"], wanted, atol=1e-12)
    if shutil.which("cc"):
        assert export([str(resumed.folder), "--format", "c", "--out", str(tmp_path / "c")]) == 0
        printed = subprocess.check_output("cc *.c -lm -o p && ./p", shell=True, cwd=tmp_path / "c", text=True)
        np.testing.assert_allclose(pd.read_csv(io.StringIO(printed))["y"], wanted, atol=1e-7)
