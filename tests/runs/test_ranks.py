"""Two processes under torchrun. One launch trains every job, since starting it takes most of the time."""

import json
import subprocess
from pathlib import Path

import pytest

from benchmarks.ranks import loopback_environment, torchrun
from node_cli.diagnostic import DiagnosticError
from node_cli.runs.checkpoint import read_checkpoint
from tests.runs import problems
from tests.runs.problems import findings_of, log_of, record_of, result_of

# x' = r x^2 blows up at t = 1/(r x0). Only s1, which rank 1 holds, starts high enough for that.
BLOW_UP = "model:\n  states: {x: null}\n  parameters: {r: {init: 0.05}}\n  equations: {x: r*x^2}\n"
BLOW_UP_DATA = "id,t,x\ns0,0,0.1\ns0,1,0.11\ns1,0,1\ns1,1,40\n"
REGRESSION = """
defaults:
  - override /model: coordinate_mlp
  - override /dataset: table
dataset: {path: measured.csv, time: t, trajectory: id}
model: {inputs: [t], outputs: [x], hidden: [4], output: linear, fourier_features: 0}
"""
# It misbehaves once, on rank 1, when training has moved its rate for three steps.
MISBEHAVING = """
import os
import signal

import torch


class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, t, y):
        is_due = os.environ.get("RANK") == "1" and abs(self.rate.item() - 0.5) > 0.025
        if is_due and not os.path.exists(__file__ + ".done"):
            open(__file__ + ".done", "w").close()
            FAULT
        return -self.rate * y
"""
FAULTS = {
    "unharmed": "pass",
    "signal": "signal.raise_signal(signal.SIGINT)",
    "error": "raise ValueError('only here')",
    "killed": "os.kill(os.getpid(), signal.SIGKILL)",
}
SAME = {
    "adam": ("spring", "optimizer=adam", "train.steps=21", "train.batch_size=2", "dataset.validation=0.2"),
    "lbfgs": ("spring", "optimizer=lbfgs", "train.steps=8"),
    "lm": ("spring", "optimizer=lm", "train.steps=5", "train.starts=2"),
    "segments": ("spring", "optimizer=lm", "train.steps=4", "train.segment=8"),
    "one trajectory": ("spring", "optimizer=lm", "train.steps=4", "dataset.rows=[0,16]"),
    "failed trial": ("blow-up", "optimizer=lm", "train.steps=6"),
    "rows, adam": ("regression", "optimizer=adam", "train.steps=12", "train.batch_size=2"),
    "rows, lm": ("regression", "optimizer=lm", "train.steps=4"),
}
ADAM = ["optimizer=adam", "train.steps=8", "engine=torch"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("problems")
    made = {name: problems.spring(folder / name) for name in ("spring", "regression")}
    made["regression"].write_text(REGRESSION)
    made["blow-up"] = problems.spring(folder / "blow-up", model=BLOW_UP)
    made["blow-up"].with_name("measured.csv").write_text(BLOW_UP_DATA)
    for name, fault in FAULTS.items():
        made[name] = problems.custom(folder / name, MISBEHAVING.replace("FAULT", fault))
    return {name: str(path) for name, path in made.items()}


@pytest.fixture(scope="module")
def pair(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")

    def job(name, problem, *overrides):
        return {name: (files[problem], [*overrides, f"hydra.run.dir={folder / name}"])}

    jobs = {}
    for name, arguments in SAME.items():
        jobs |= job(name, *arguments)
    jobs |= job("stuck", "blow-up", "model.parameters.r.init=2", "optimizer=lm")
    jobs |= job("rescued", "blow-up", "model.parameters.r.init=2")
    jobs |= job("differing", "spring", "train.steps=1RANK")
    for name in FAULTS:
        jobs |= job(name, name, *ADAM)
        if name in ("signal", "error"):
            jobs[f"{name} resumed"] = (None, [f"resume={folder / name}"])
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = [*torchrun(2), str(Path(__file__).with_name("rank_jobs.py")), str(folder / "jobs.json")]
    done = subprocess.run(command, env=loopback_environment(), capture_output=True, text=True, timeout=500)
    assert (folder / "killed" / "result.json").exists(), done.stderr
    (folder / "said").write_text(done.stdout)
    return folder


def endings(pair, name):
    return [json.loads((pair / f"{name}.{rank}.json").read_text()) for rank in (0, 1)]


def numbers(run):
    result, model = result_of(run), read_checkpoint(run, "best")[0]["model"]
    found = {
        f"{row['step']} {key}": float(row[key] or 0) for row in log_of(run) for key in row if key != "seconds"
    }
    for name, parameter in result["parameters"].items():
        found |= {name: parameter["value"], f"{name} stderr": parameter["stderr"]}
    for name, tensor in model["tensors"].items():
        found |= {f"{name} {i}": value for i, value in enumerate(tensor.flatten().tolist())}
    return {key: value for key, value in found.items() if value is not None} | {"loss": result["loss"]}


@pytest.mark.parametrize("name", SAME)
def test_two_processes_give_one_processs_result_to_rounding(name, pair, files, train, tmp_path):
    problem, *overrides = SAME[name]
    train(files[problem], "alone", *overrides)
    assert endings(pair, name) == [[0, None]] * 2
    alone, shared = numbers(tmp_path / "alone"), numbers(pair / name)
    # A standard error comes from an inverse, which magnifies rounding.
    for is_error, tolerance in ((False, 1e-8), (True, 1e-5)):
        one, two = (
            {k: v for k, v in each.items() if k.endswith("stderr") == is_error} for each in (alone, shared)
        )
        assert two == pytest.approx(one, rel=tolerance, abs=1e-12)


def test_a_trial_did_fail_on_the_second_rank(pair):
    assert "refused, since the solve failed" in (pair / "failed trial" / "train.log").read_text()


def test_only_the_first_rank_prints_and_writes(pair):
    assert (pair / "said").read_text().count("Resuming after") == 2
    assert (pair / "signal" / "train.log").read_text().count("Resuming after") == 1


def test_a_trajectory_that_is_stuck_on_another_rank_is_named(pair):
    assert [status for status, _ in endings(pair, "stuck")] == [1, 1]
    assert findings_of(pair / "stuck")[0]["trajectory"] == "s1"


def test_auto_rescues_a_guess_that_is_stuck_on_another_rank(pair):
    assert endings(pair, "rescued") == [[0, None]] * 2
    assert result_of(pair / "rescued")["parameters"]["r"]["value"] == pytest.approx(0.975, rel=0.02)


def test_ranks_with_different_configs_are_refused(pair):
    assert endings(pair, "differing") == [[2, "Ranks 0 and 1 differ in their config."]] * 2


def test_a_signal_to_one_rank_stops_both(pair):
    assert endings(pair, "signal") == [[130, "Stopped by SIGINT."]] * 2


def test_an_error_on_one_rank_ends_both_and_is_reported_by_the_first(pair):
    assert endings(pair, "error") == [[1, "On rank 1: ValueError: only here"], [1, "ValueError: only here"]]
    assert "raise ValueError('only here')" in (pair / "error" / "train.log").read_text()


@pytest.mark.parametrize("name", ["signal", "error"])
def test_a_resume_under_torchrun_ends_as_an_unbroken_run(name, pair):

    assert record_of(pair / name) == record_of(pair / "unharmed")


def test_the_first_rank_saves_when_another_is_killed_and_one_process_can_carry_on(pair, resume):
    assert (result_of(pair / "killed")["status"], result_of(pair / "killed")["steps"]) == ("interrupted", 3)
    assert resume(pair / "killed").loss == pytest.approx(result_of(pair / "unharmed")["loss"], rel=1e-12)


def test_rank_variables_without_a_launcher_are_refused(spring, train, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(DiagnosticError, match="cannot be joined"):
        train(spring, "run")
