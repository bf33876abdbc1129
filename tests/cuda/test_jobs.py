"""Whole commands on the CUDA kernel, against the same commands on the CPU."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import node_cli
from node_cli.checks.rehearsal.rehearse import Rehearsal
from node_cli.runner import trained
from node_cli.runner.build.devices import choose_placement
from tests.cuda.rig import decay
from tests.cuda.step_cost import counting
from tests.gpu.test_device_path import EVENTS, small

ROOT = Path(__file__).parents[2]


def losses(outcome):
    return pd.read_csv(Path(outcome.result.folder, "loss.csv"))["loss"].to_numpy()


def assert_on_the_kernel(outcome):
    assert (outcome.status, outcome.result.engine) == (0, "native"), outcome.findings
    assert {"engine-fallback", "device-mismatch", "host-sync"}.isdisjoint(outcome.codes)
    assert {row["device"] for row in outcome.diagnostics["tensors"]} == {"cuda"}


@pytest.mark.parametrize(
    "choice",
    [
        "optimizer=adam train.batch_size=1",
        "optimizer=lbfgs sensitivity=checkpoint",
        "optimizer=lm train.segment=2",
        "optimizer=lm dataset.validation=0.5 train.starts=2",
        pytest.param("optimizer=adam dtype=float32", marks=pytest.mark.exhaustive),
        "optimizer=lm dtype=float32",
    ],
)
def test_each_step_has_the_cpus_loss(driver, bench, on_cuda, choice):
    job = (*small(bench, EVENTS), "solver=rk4", "train.steps=3", *choice.split())
    found, wanted = on_cuda(driver, *job), bench.train(*job)
    assert_on_the_kernel(found)
    np.testing.assert_allclose(
        losses(found), losses(wanted), rtol=1e-3 if "32" in choice else 1e-7, atol=1e-14
    )


def test_a_users_module_with_a_buffer_is_compiled(driver, bench, on_cuda):
    init = "self.net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))\n"
    init += "self.register_buffer('rate', torch.tensor([0.1]))"
    file = bench.module("return self.rate * self.net(y) - self.k * y[:, [0]]", init)
    job = (file, "solver=rk4", "optimizer=adam", "train.steps=3")
    found = on_cuda(driver, *job)
    assert (found.result.engine, found.codes) == ("native", bench.train(*job).codes)
    np.testing.assert_allclose(losses(found), losses(bench.train(*job)), rtol=1e-9)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["ball", "robertson"])
def test_a_whole_experiment_ends_at_the_cpus_loss(driver, bench, on_cuda, name):
    """Each step magnifies the rounding of the one before, so only the first are held closely."""
    found, wanted = on_cuda(driver, None, f"+experiment={name}"), bench.train(None, f"+experiment={name}")
    assert_on_the_kernel(found)
    np.testing.assert_allclose(losses(found)[:20], losses(wanted)[:20], rtol=1e-6)
    assert found.result.loss == pytest.approx(wanted.result.loss, rel=0.1)


def test_a_run_predicts_on_the_gpu_as_on_the_cpu(driver, bench, monkeypatch):
    run = bench.train(*decay(bench), "train.steps=1").result.folder
    wanted = node_cli.load(run).simulate(until=3, step=0.1)
    if not driver.is_real:
        monkeypatch.setattr(trained, "choose_placement", lambda config, **_: choose_placement(config, True))
    with nullcontext() if driver.is_real else Rehearsal("cuda"):
        found = node_cli.load(run, "cuda").simulate(until=3, step=0.1)
    np.testing.assert_allclose(found["y"], wanted["y"], rtol=1e-12)
    assert driver.is_real or driver.launches["run"]


def test_the_emulators_command_trains_and_lists_its_kernels(stand_in, bench, tmp_path):
    job = (*decay(bench), "optimizer=adam", "train.steps=3")
    command = [sys.executable, "-m", "tests.cuda.train", *job, f"hydra.run.dir={tmp_path / 'emulated'}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result, diagnostics = (
        json.loads((tmp_path / "emulated" / name).read_text()) for name in ("result.json", "diagnostics.json")
    )
    assert result["engine"] == "native"
    assert result["loss"] == pytest.approx(bench.train(*job).result.loss, rel=1e-9)
    kernel = diagnostics["device"]["kernel"]
    assert kernel["architecture"] == "sm_75" and 32 <= kernel["registers"] <= 255 and kernel["spills"] >= 0
    assert kernel["compile_seconds"] == sum(each["compile_seconds"] for each in kernel["each"]) > 0


def test_node_check_builds_the_kernel(driver, bench):
    outcome = bench.check(*decay(bench), "device=cuda")
    assert (outcome.status, outcome.codes) == (0, [])
    assert outcome.diagnostics["device"]["kernel"]["compile_seconds"] > 0
    assert ("Took one step on cuda:0 itself" if driver.is_real else "Built the CUDA kernel") in outcome.log
    assert "kernel launches" not in outcome.one("too-small-for-gpu").message


def test_a_step_of_the_orbit_takes_few_launches_and_syncs(stand_in, on_cuda):
    shorter = ("dataset.samples=9", "dataset.until=200")  # The counts do not depend on the length.
    with counting(stand_in, (costs := []).append):
        assert_on_the_kernel(on_cuda(stand_in, None, "+experiment=orbit", *shorter, "train.steps=4"))
    assert len(costs) == 4 and all(0 < each.launches <= 500 and 0 < each.syncs <= 30 for each in costs[1:])
