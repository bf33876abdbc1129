"""device=auto, and the advice to a job that is too small for its GPU."""

import re
import shlex

import numpy as np
import pytest

from node_cli.checks.rules.gpu_speed import WORTH_A_KERNEL
from node_cli.runner.build import auto_device
from tests.checks.jobs import Bench

SHORT = ("solver=euler", "optimizer=adam", "train.steps=1")


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def ensemble(bench, count, samples=3):
    t = np.tile(np.linspace(0, 1, samples), count)
    data = {"id": np.repeat(np.arange(count), samples), "t": t, "y": np.exp(-t)}
    return bench.equations(data, states={"y": 1}, parameters={"k": {"init": 0.7}}, equations={"y": "-k*y"})


def chosen(bench, monkeypatch, gpu, file, *overrides):
    """On a machine that has this GPU."""
    monkeypatch.setattr(auto_device, "device_name", lambda _: gpu)
    outcome = bench.train(file, *overrides, "device=auto", "device.rehearse=true")
    assert outcome.status == 0 and outcome.diagnostics["device"]["requested"] == "auto"
    name, reason = re.search(r"device=auto chose (\w+): (.*)", outcome.log).groups()
    assert {row["device"] for row in outcome.diagnostics["tensors"]} == {name}
    return name, reason


@pytest.mark.parametrize(
    ("gpu", "count", "overrides", "wanted", "reason"),
    [
        ("cpu", WORTH_A_KERNEL, (), "cpu", "finds no GPU"),
        ("cuda", 1, (), "cpu", "(1 row at a time)"),
        ("cuda", WORTH_A_KERNEL, (), "cuda", "(1,024 rows at a time)"),
        ("cuda", WORTH_A_KERNEL // 2, ("train.segment=2",), "cuda", "(1,024 rows at a time)"),
        ("cuda", WORTH_A_KERNEL, ("train.batch_size=64",), "cpu", "(64 rows at a time)"),
        ("cuda", WORTH_A_KERNEL, ("engine=torch",), "cpu", "from 2,000,000."),
        ("mps", WORTH_A_KERNEL, (), "cpu", "from 2,000,000."),
        ("mps", 1, ("dtype=float64",), "cpu", "no float64"),
    ],
)
def test_auto_goes_by_the_rows_of_a_step(bench, monkeypatch, gpu, count, overrides, wanted, reason):
    found = chosen(bench, monkeypatch, gpu, ensemble(bench, count), *SHORT, *overrides)
    assert found[0] == wanted and reason in found[1]


@pytest.mark.parametrize("gpu", ["cuda", "mps"])
def test_auto_takes_any_gpu_for_a_wide_network(bench, monkeypatch, gpu):
    job = ("+experiment=image", "model.hidden=[96,96]", "train.steps=1")
    assert chosen(bench, monkeypatch, gpu, None, *job)[0] == gpu


def test_measuring_a_job_does_not_change_its_numbers(bench, monkeypatch):
    file = bench.module("return self.net(y)", "self.net = nn.Linear(1, 1)")
    monkeypatch.setattr(auto_device, "device_name", lambda _: "cuda")
    losses = [bench.train(file, *SHORT, f"device={name}").result.loss for name in ("auto", "cpu")]
    assert losses[0] == losses[1]


def launches(finding):
    return int(re.search(r"about ([\d,]+) kernel launches", finding.message)[1].replace(",", ""))


@pytest.mark.parametrize("job", [("device=mps",), ("device=cuda", "engine=torch")], ids=["mps", "cuda"])
def test_the_advice_counts_launches_and_gives_a_command_that_runs(bench, job):
    file, job = ensemble(bench, 1), (*SHORT, *job, "device.rehearse=true")
    few, many = (bench.train(file, *job, f"solver.step={h}").one("too-small-for-gpu") for h in (0.1, 0.01))
    assert launches(few) >= 10 and 4 < launches(many) / launches(few) <= 10
    checked = bench.check(file, *job, "solver.step=0.01").one("too-small-for-gpu")
    assert launches(checked) == pytest.approx(launches(many), rel=0.5)
    program, *arguments = shlex.split(many.fix.partition("The faster command is: ")[2])
    faster = bench.train(*arguments)
    assert (program, faster.result.device, faster.result.engine) == ("node-train", "cpu", "native")
