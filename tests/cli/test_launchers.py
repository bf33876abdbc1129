"""Sweeps whose jobs run in other processes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import node_cli
from node_cli.config.stored import read_config

# The command with a runner that needs no torch. What a job does depends on its seed.
SCRIPTED = """
import os, time
from node_cli import interrupt
from node_cli.runs.result import Result

def run(job):
    if job.config.seed == 13:
        os._exit(1)
    (job.folder / "pid").write_text(str(os.getpid()))
    while job.config.seed >= 100 and not interrupt.requested.value:
        time.sleep(0.02)
    if number := interrupt.requested.value:
        time.sleep(0.2)
        return Result("interrupted", str(job.folder), 128 + number, "saved")
    return Result("completed", str(job.folder), loss=job.config.seed)
"""
SCRIPTED_MAIN = (
    "import sys, scripted; from node_cli.cli.command import Command;"
    "sys.exit(Command('node-train', '', scripted.run).main())"
)
DECAY = """
defaults: [{override /model: equations}, {override /dataset: table}, {override /optimizer: adam}]
dataset: {path: data.csv}
model: {states: {x: 1}, parameters: {k: {init: 0.3}}, equations: {x: -k*x}}
train: {steps: 3}
"""
# A field that sends its worker Slurm's pre-emption signal, once, in the middle of training.
PREEMPTED = """
import os, pathlib, signal, time, torch

class Decay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.k = torch.nn.Parameter(torch.tensor(0.3))

    def forward(self, t, y):
        log, copy = pathlib.Path("sweep/0/loss.csv"), pathlib.Path("before.csv")
        if not copy.exists() and log.exists() and log.read_text().count("\\n") > 1:
            copy.write_text(log.read_text())
            os.kill(os.getpid(), signal.SIGUSR2)
            time.sleep(0.5)
        return -self.k * y
"""
JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]


@pytest.fixture
def start(cwd):
    """Starts a sweep in a process group of its own, which does not outlive the test."""
    (cwd / "scripted.py").write_text(SCRIPTED)
    (cwd / "decay.yaml").write_text(DECAY)
    (cwd / "data.csv").write_text("t,x\n0,1\n1,0.5\n2,0.25\n")
    started = []

    def start(*arguments, scripted=False):
        program = ["-c", SCRIPTED_MAIN] if scripted else ["-m", "node_cli.cli.train", "decay.yaml"]
        command = [sys.executable, *program, *arguments, "--multirun", "hydra.sweep.dir=sweep"]
        started.append(subprocess.Popen(command, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wait_for(condition, sweep):
    deadline = time.monotonic() + 120
    while not condition():
        assert sweep.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def statuses(rows):
    return [row["status"] for row in rows]


def test_joblib_trains_with_a_share_of_the_cores_and_a_failed_row(start, summary):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    assert start(*JOBLIB, "model.equations.x=-k*x,-q*x,-k*x^2").wait(120) == 1
    rows = summary()
    assert statuses(rows) == ["completed", "failed", "completed"] and "'q'" in rows[1]["reason"]
    assert float(rows[0]["loss"]) == json.loads(Path(rows[0]["folder"], "result.json").read_text())["loss"]
    assert 1 <= read_config(rows[0]["folder"]).threads <= max(1, os.cpu_count() // 2)


@pytest.mark.exhaustive
def test_a_worker_that_dies_fails_only_its_own_job(start, summary):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    assert start(*JOBLIB, "seed=1,13,2,3", scripted=True).wait(120) == 1
    rows = summary()
    assert statuses(rows) == ["completed", "failed", "completed", "completed"] and "died" in rows[1]["reason"]


@pytest.mark.exhaustive
def test_a_preempted_job_saves_is_requeued_and_ends_as_an_unbroken_run(start, summary, cwd):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    (cwd / "field.py").write_text(PREEMPTED)
    custom = ["model=custom", "model._target_=field.Decay", "engine=torch", "solver=rk4", "train.steps=10"]
    assert start("hydra/launcher=submitit_local", *custom).wait(240) == 0
    (log,) = cwd.glob("sweep/.submitit/*/*.out")
    assert log.read_text().count("Requeued job") == 1
    unbroken = node_cli.train("decay.yaml", custom)
    assert float(summary()[0]["loss"]) == unbroken.loss
    losses = [pd.read_csv(Path(run, "loss.csv"))[["step", "loss"]] for run in ("sweep/0", unbroken.folder)]
    assert losses[0].equals(losses[1])
    # Starting over would have written other times into the first rows.
    assert (cwd / "sweep/0/loss.csv").read_text().startswith((cwd / "before.csv").read_text())


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
@pytest.mark.exhaustive
def test_a_signal_lets_workers_save_and_starts_no_more(start, summary, cwd, send, number):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    sweep = start(*JOBLIB, "seed=100,101,102", scripted=True)
    wait_for(lambda: len(list(cwd.glob("sweep/*/pid"))) == 2, sweep)
    send(sweep.pid, number)
    assert sweep.wait(120) == 128 + number
    assert [row["reason"] == "saved" for row in summary()] == [True, True, False]
    assert statuses(summary()) == ["interrupted"] * 3
