"""Runs of a user's module: every engine, resume and prediction has the same model."""

import linecache
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import node_cli
from node_cli.cli.export import main as export
from node_cli.compiler import rules
from node_cli.diagnostic import DiagnosticError
from node_cli.models.user_call import ScalarTimeCall
from tests.runs.problems import findings_of, log_of
from tests.runs.test_resuming import files_of

T, STARTS, RATE = np.linspace(0, 4, 9), (1.0, 2.0), 0.5
FIELD = """
import os
from pathlib import Path

import numpy as np
import torch
{top}


class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.k = torch.nn.Parameter(torch.tensor(0.2))
        {init}

    def forward(self, t, y):
        {forward}
"""
EXPERIMENT = """
defaults:
  - override /model: custom
  - override /dataset: table
dataset: {path: data.csv, trajectory: id}
model: {_target_: field.Field}
"""
ADAM = ("solver=rk4", "optimizer=adam", "train.steps=2")


@pytest.fixture
def write(tmp_path):
    """Writes exact data of y' = -y / 2, and a module."""
    rows = [{"id": i, "t": t, "y": y0 * np.exp(-RATE * t)} for i, y0 in enumerate(STARTS) for t in T]
    pd.DataFrame(rows).to_csv(tmp_path / "data.csv", index=False)
    (tmp_path / "fit.yaml").write_text(EXPERIMENT)

    def write(forward="return -self.k * y", init="", top=""):
        (tmp_path / "field.py").write_text(FIELD.format(forward=forward, init=init, top=top))
        return tmp_path / "fit.yaml"

    return write


def decay(rate):
    return np.outer(STARTS, np.exp(-rate * T)).ravel()


def k_of(result):
    return result.parameters["k"]["value"]


def predicted(run):
    return pd.read_csv(run / "predictions.csv")["y"].to_numpy()


def finding(run, code):
    (found,) = [each for each in findings_of(run) if each["code"] == code]
    linecache.clearcache()
    return found | {"source": linecache.getline(found["file"] or "", found["line"] or 0)}


def test_a_mask_from_another_run_replaces_the_compiled_one(write, train, tmp_path):
    mask = "self.register_buffer('mask', torch.arange(4) <= torch.initial_seed())"
    file = write("return -self.k * self.mask.sum() * y", mask)
    first = train(file, "first", "seed=1")
    assert k_of(first) == pytest.approx(RATE / 2, rel=1e-5)
    second = train(file, "second", "seed=3", f"train.init_from={tmp_path / 'first'}", "train.steps=0")
    assert second.engine == "native"
    for found in (predicted(tmp_path / "second"), node_cli.load(tmp_path / "second").simulate()["y"]):
        assert list(found) == pytest.approx(decay(RATE), rel=1e-5)


def test_a_tensor_from_a_list_runs_on_torch_or_is_refused(write, train, tmp_path):
    file = write("return -self.k * y * (1 + torch.Tensor([t > 2.9]))")
    assert train(file, "run", "train.steps=0", "solver=euler").engine == "torch"
    steps = np.cumprod([1, *(1 - 0.1 * (1 + (T[:-1] > 2.9)))])
    assert predicted(tmp_path / "run") == pytest.approx(np.outer(STARTS, steps).ravel())
    assert "torch.Tensor" in finding(tmp_path / "run", "engine-fallback")["source"]
    with pytest.raises(DiagnosticError, match="native engine cannot"):
        train(file, "native", "engine=native")


def test_a_bare_except_hides_no_use_of_the_time(write, train, tmp_path):
    late = "def late(t):\n    try:\n        return float(t > 2.9)\n    except:\n        return 0.0"
    file = write("return -self.k * y * (1 + late(t))", top=late)
    assert train(file, "run", "train.steps=0", "solver=euler").engine == "torch"
    assert "float(t" in finding(tmp_path / "run", "engine-fallback")["source"]
    whole = np.cumprod([1, *(1 - 0.1 * (1 + (T[:-1] > 2.9)))])
    assert predicted(tmp_path / "run") == pytest.approx(np.outer(STARTS, whole).ravel())
    exec(late, names := {})
    call = ScalarTimeCall(lambda t, y: y * names["late"](t))  # Rows at different times, as on segments.
    assert call(torch.tensor([1.0, 3.0]), torch.ones(2, 1)).tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("init", "codes"), [("self.c = torch.rand(())", 1), ("self.register_buffer('c', torch.rand(()))", 0)]
)
def test_weights_from_another_run_warn_of_state_that_was_not_saved(init, codes, write, train, tmp_path):
    file = write("return -self.k * self.c * y", init)
    train(file, "first", *ADAM)
    train(file, "second", *ADAM, "seed=1", f"train.init_from={tmp_path / 'first'}")
    assert [each["code"] for each in findings_of(tmp_path / "second")].count("bad-run") == codes


@pytest.fixture
def faulty_compiler(monkeypatch):
    """As if it had a bug that shows only away from the example rows: it takes relu for zero."""
    monkeypatch.setitem(rules.RULES, "relu", lambda x: x * 0)
    monkeypatch.setitem(rules.RULES, "threshold_backward", lambda g, x, threshold: g * 0)


def test_values_that_depart_on_the_first_paths_move_the_run_to_torch(write, train, faulty_compiler, tmp_path):
    file = write("return -self.k * y * (1 + torch.relu(t - 3))")
    assert train(file, "run", "train.steps=0", "solver=rk4", "solver.step=0.25").engine == "torch"
    late = np.tile(np.exp(-0.1 * np.maximum(T - 3, 0) ** 2), 2)
    assert predicted(tmp_path / "run") == pytest.approx(decay(0.2) * late, rel=1e-5)
    assert "values differ from its own at t = 3." in finding(tmp_path / "run", "engine-fallback")["message"]
    with pytest.raises(DiagnosticError, match="values differ"):
        train(file, "native", "engine=native")
    assert export([str(tmp_path / "run"), "--format", "c", "--out", str(tmp_path / "c")]) == 2


def test_a_derivative_that_departs_moves_the_run_to_torch(write, train, monkeypatch, tmp_path):
    monkeypatch.setitem(rules.RULES, "threshold_backward", lambda g, x, threshold: g * 0)
    file = write("return -self.k * y - torch.relu(0.8 - y)")
    assert train(file, "run", "train.steps=0", "solver=rk4").engine == "torch"
    assert "derivative differs" in finding(tmp_path / "run", "engine-fallback")["message"]


def test_values_that_depart_only_when_trained_are_trained_on(write, train, faulty_compiler, tmp_path):
    file = write("return -(self.k + torch.relu(self.k - 0.4)) * y")
    result = train(file, "run", "solver=rk4", "optimizer=lm")
    assert (result.engine, k_of(result)) == ("torch", pytest.approx(0.45, rel=1e-3))
    assert node_cli.load(tmp_path / "run").config.engine == "torch"


def test_a_forecast_is_compared_on_its_own_paths(write, train, faulty_compiler, tmp_path):
    file = write("return -self.k * y * (1 + torch.relu(t - 5))")
    assert train(file, "run", "train.steps=0", "solver=rk4").engine == "native"
    forecast = node_cli.load(tmp_path / "run").predict(until=7, trajectories=[0])
    assert forecast.table["y"].iloc[-1] == pytest.approx(np.exp(-1.4 - 0.4), rel=1e-4)
    assert "torch engine" in forecast.notes[-1]


def test_a_further_start_draws_only_what_is_trained(write, train, tmp_path):
    init = """self.reset_parameters()

    def reset_parameters(self):
        self.scale = 1 + torch.rand(())"""
    train(write("return -self.k * self.scale * y", init), "run", "train.starts=2", "optimizer=lm")
    for found in (predicted(tmp_path / "run"), node_cli.load(tmp_path / "run").simulate()["y"]):
        assert list(found) == pytest.approx(decay(RATE), rel=1e-5)


HELPED = {"forward": "return -self.k * y * helper.FACTOR * self.scale", "top": "import helper"}
READS = "self.scale = float((Path(os.environ['FIELD_DATA']) / 'scale.txt').read_text())"


@pytest.fixture
def finished(write, train, monkeypatch, tmp_path):
    monkeypatch.setenv("FIELD_DATA", str(tmp_path))
    (tmp_path / "helper.py").write_text("FACTOR = 1.0\n")
    (tmp_path / "scale.txt").write_text("1.0")
    train(write(init=READS, **HELPED), "run", *ADAM)
    return tmp_path / "run"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_no_edit_lets_a_resume_overwrite_a_finished_run(finished, resume, tmp_path):
    before = files_of(finished)
    for name, old, new, message in [
        ("field.py", "-self.k", "+self.k", "field.py"),
        ("field.py", "* self.scale", "* self.scale * (t < 99)", "field.py"),
        ("field.py", "class Field", "class Field(", "field.py"),
        ("helper.py", "1.0", "2.0", "helper.py"),
        ("scale.txt", "1.0", "1.001", "no longer computes"),
        ("scale.txt", "1.0", "one", "left as it was"),
        ("data.csv", "0,0.0,1.0", "0,0.0,1.5", "data.csv has changed"),
        ("run/.hydra/config.yaml", "seed: 0", "seed: 1", "seed would change"),
    ]:
        edit(tmp_path / name, old, new)
        with pytest.raises(DiagnosticError, match=message):
            resume("run", "train.steps=4")
        edit(tmp_path / name, new, old)
        assert files_of(finished) == before
    edit(tmp_path / "field.py", "import os\n", "import os  # A comment changes nothing.\n")
    assert resume("run", "train.steps=4").steps == 4


def test_edited_equations_are_refused(spring, train, resume, tmp_path):
    train(spring, "run", "optimizer=adam", "train.steps=1")
    before = files_of(tmp_path / "run")
    edit(spring, "-k*x", "-2*k*x")
    with pytest.raises(DiagnosticError, match=r"model\.equations\.v"):
        node_cli.train(spring, [f"resume={tmp_path / 'run'}"])
    edit(tmp_path / "run" / ".hydra" / "config.yaml", "-k*x", "-2*k*x")
    with pytest.raises(DiagnosticError, match=r"model\.equations\.v"):
        resume("run")
    assert files_of(tmp_path / "run") == before


def test_loading_warns_if_a_file_that_the_module_reads_has_changed(finished, tmp_path):
    assert node_cli.load(finished).findings == []
    (tmp_path / "scale.txt").write_text("2.0")
    (found,) = node_cli.load(finished).findings
    assert (found.code, found.severity) == ("bad-run", "warning")


def test_a_failed_run_resumes_with_a_mended_module_but_not_another(write, train, resume, tmp_path):
    failing = "assert not self.training or self.k < 0.21; return -self.k * y"
    failed = train(write(failing), "run", *ADAM, "train.steps=9", "optimizer.lr=0.004")
    assert failed.status == "failed" and failed.steps > 0
    write("return -2 * self.k * y")
    with pytest.raises(DiagnosticError, match="no longer computes"):
        resume("run")
    write()
    assert resume("run").steps == 9
    assert "assert" not in (tmp_path / "run/model/python/field.py").read_text()


def exported_prediction(run, folder):
    assert export([str(run), "--format", "torch", "--out", str(folder)]) == 0
    printed = subprocess.check_output([sys.executable, folder / "node_model.py"], text=True)
    return [float(line.rpartition(",")[2]) for line in printed.splitlines()[1:]]


def test_dropout_acts_in_training_alone(write, train, tmp_path):
    init = "self.drop, self.scale = torch.nn.Dropout(0.5), 1 + 0.1 * np.random.rand()"
    file, run = write("return -self.k * self.scale * self.drop(y)", init), tmp_path / "run"
    result = train(file, "run", *ADAM, "dataset.validation=0.5")
    scale = 1 + 0.1 * np.random.RandomState(0).rand()
    untrained, trained = ((decay(scale * k) - decay(RATE)) ** 2 for k in (0.2, k_of(result)))
    assert predicted(run) == pytest.approx(decay(scale * k_of(result)), rel=1e-5)
    assert node_cli.load(run).simulate()["y"].to_numpy() == pytest.approx(predicted(run), rel=1e-12)
    assert exported_prediction(run, tmp_path / "export") == pytest.approx(predicted(run), rel=1e-9)
    first, shrunk = log_of(run)[0], trained.sum() / untrained.sum()
    assert result.validation_loss == pytest.approx(shrunk * float(first["validation_loss"]), rel=1e-3)
    assert result.loss != pytest.approx(shrunk * float(first["loss"]), rel=1e-2)


def test_a_module_that_reads_its_mode_is_compiled_for_both(write, train, tmp_path):
    file = write(
        "return -self.k * y * (2 if self.training else 1) * (3 if self.part.training else 1)",
        "self.part = torch.nn.Identity().eval()",
    )
    result = train(file, "run", "optimizer=lm", "engine=native")
    assert k_of(result) == pytest.approx(RATE / 2, rel=1e-5)
    assert predicted(tmp_path / "run") == pytest.approx(decay(RATE / 2), rel=1e-5)


@pytest.mark.parametrize(
    "noise", ["torch.nn.functional.dropout(y, 0.5, self.training)", "(y + np.random.rand())"]
)
def test_noise_under_an_adaptive_solver_is_refused_at_its_line(noise, write, train, tmp_path):
    assert train(write(f"return -self.k * {noise}"), "run").exit_status == 1
    assert noise in finding(tmp_path / "run", "random-field")["source"]


def test_slight_noise_under_an_adaptive_solver_is_a_warning(write, train, tmp_path):
    file = write("return -self.k * y + 1e-4 * self.training * torch.randn_like(y)")
    assert train(file, "run", "train.steps=0", "solver=dopri5").status == "completed"
    assert finding(tmp_path / "run", "random-field")["severity"] == "warning"


def test_a_write_to_the_state_is_named_at_its_line(write, train, tmp_path):
    file = write("rate = -self.k * y\n        y[:, 0].clamp_(min=0)\n        return rate")
    assert train(file, "run", "train.steps=0").exit_status == 1
    assert [each["code"] for each in findings_of(tmp_path / "run")] == ["writes-to-input"]
    assert "clamp_" in finding(tmp_path / "run", "writes-to-input")["source"]


HOOK = """def hook(gradient):
            Path(__file__).with_name("seen").write_text(repr(gradient.item()))
            return gradient.clamp(-0.01, 0.01)
        self.k.register_hook(hook)"""


@pytest.mark.parametrize(("engine", "sensitivity"), [("native", "backprop"), ("torch", "checkpoint")])
def test_a_gradient_hook_gets_the_gradient_of_the_loss(engine, sensitivity, write, train, tmp_path):
    plain = train(write(), "plain", "train.steps=0", "solver=rk4").parameters["k"]["gradient"]
    settings = ("solver=rk4", f"engine={engine}", f"sensitivity={sensitivity}")
    hooked = train(write(init=HOOK), "run", *settings, "train.steps=0")
    assert float((tmp_path / "seen").read_text()) == pytest.approx(plain, rel=1e-9)
    assert plain < -0.01 == hooked.parameters["k"]["gradient"]


def test_a_hook_that_freezes_a_parameter_is_obeyed_or_refused(write, train):
    file = write(
        "return -self.k * y - self.b",
        "self.b = torch.nn.Parameter(torch.zeros(())); self.b.register_hook(torch.zeros_like)",
    )
    result = train(file, "run")
    assert (result.parameters["b"]["value"], k_of(result)) == (0, pytest.approx(RATE, rel=1e-4))
    with pytest.raises(DiagnosticError, match="gradient hook on b"):
        train(file, "lm", "optimizer=lm")
