"""Starts that run in other processes give what they give in turn."""

import os
import sys

import numpy as np
import pandas as pd
import pytest

import node_cli
from node_cli import interrupt
from node_cli.training import side_by_side
from node_cli.training.loop import Trainer
from tests.fitting import Run, fit, noisy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
T = np.linspace(0, 10, 30)
DATA = {"t": T, "x": noisy(np.cos(2 * T), 0.02)}
# The frequency has many minima, and a start with much growth cannot be solved.
MODEL = {
    "states": {"x": 1, "v": 0},
    "parameters": {"w": {"init": 1, "min": 0.8, "max": 3}, "g": {"init": 0, "min": -0.3, "max": 0.03}},
    "equations": {"x": "v", "v": "-w^2*x + g*v^3"},
}
NETWORK = {
    "states": {"x": 1},
    "networks": {"f": {"inputs": ["t"], "hidden": [3]}},
    "equations": {"x": "f[0]"},
}


@pytest.fixture
def own_steps(monkeypatch):
    """The start of each step that this process takes."""
    starts, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self: (step(self), starts.append(self.at.start))[0])
    return starts


def assert_same(run, wanted):
    for name in ("starts", "loss", "predictions"):
        tables = (each.table(name).drop(columns="seconds", errors="ignore") for each in (run, wanted))
        pd.testing.assert_frame_equal(*tables, check_exact=True)
    assert (run.result.parameters, run.findings) == (wanted.result.parameters, wanted.findings)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (MODEL, ["optimizer=lm"]),
        pytest.param(MODEL, [], marks=pytest.mark.exhaustive),
        pytest.param(MODEL, ["optimizer=adam", "train.steps=400"], marks=pytest.mark.exhaustive),
        pytest.param(MODEL, ["optimizer=lbfgs", "train.steps=60"], marks=pytest.mark.exhaustive),
        pytest.param(NETWORK, ["dataset.validation=0.2"], marks=pytest.mark.exhaustive),
    ],
)
def test_no_number_depends_on_the_cores(tmp_path, own_steps, monkeypatch, model, settings):
    monkeypatch.setattr(side_by_side, "_SECONDS_BETWEEN_REPORTS", 0.01)
    wanted = fit(tmp_path, DATA, model, "train.starts=8", "threads=1", *settings)
    own_steps.clear()
    assert_same(fit(tmp_path, DATA, model, "train.starts=8", "threads=3", *settings), wanted)
    assert set(own_steps) & set(range(8)) == {0}


@pytest.mark.exhaustive
def test_the_work_of_a_copy_that_dies_is_done_here(tmp_path, own_steps, monkeypatch):
    job = ("train.starts=8", "optimizer=lm")
    wanted, state = fit(tmp_path, DATA, MODEL, *job, "threads=1"), Trainer.state
    monkeypatch.setattr(side_by_side, "_SECONDS_BETWEEN_REPORTS", 0)
    monkeypatch.setattr(
        side_by_side._OneStart, "state", lambda self: os._exit(1) if self.at.step > 2 else state(self)
    )
    own_steps.clear()
    assert_same(fit(tmp_path, DATA, MODEL, *job, "threads=2"), wanted)
    assert len(set(own_steps)) > 2


@pytest.mark.exhaustive
def test_a_run_that_is_stopped_among_its_starts_resumes_exactly(tmp_path, monkeypatch):
    job = ("train.starts=8", "optimizer=lm", "threads=2")
    wanted, rows = fit(tmp_path, DATA, MODEL, *job), side_by_side._Ahead.rows

    def stopping(self):
        yield from rows(self)
        if self.trainer.at.start >= 3:
            raise interrupt.Interrupted(2)

    with monkeypatch.context() as patch:
        patch.setattr(side_by_side._Ahead, "rows", stopping)
        stopped = fit(tmp_path, DATA, MODEL, *job).result
    assert stopped.status == "interrupted" and stopped.steps < wanted.result.steps
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
    assert_same(Run(node_cli.train(None, [f"resume={stopped.folder}"])), wanted)


def test_the_starts_at_the_best_are_counted(tmp_path):
    run = fit(tmp_path, DATA, MODEL, "train.starts=12", "optimizer=lm")
    right = (run.table("starts")["w"] - 2).abs() < 0.02
    assert run.result.starts == 12 and 1 < run.result.starts_at_best == right.sum() < 12
