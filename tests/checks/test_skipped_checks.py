"""Jobs on a PyTorch that has renamed one of its private names."""

import json
import subprocess
import sys

import pytest

from node_cli import torch_compat
from node_cli.checks.availability import REPLAY, rehearsal_of
from node_cli.dropin import request
from node_cli.torch_compat import internals
from tests.checks.jobs import QUICK, source
from tests.sampling import sampled

FINE = (*QUICK, "solver=rk4")
DECAY = "return -self.k * y"
LAZY = {name: lazy for name, lazy in vars(type(internals)).items() if not name.startswith("_")}


@pytest.fixture
def rename(monkeypatch):
    """Torch itself needs most of these names, so it is our path to one that is made to lead nowhere."""

    def rename(name):
        monkeypatch.setattr(LAZY[name], "path", LAZY[name].path + "_renamed")
        vars(internals).pop(name, None)
        torch_compat._with_torch_base.cache_clear()

    return rename


def test_every_name_is_declared_by_a_check():
    assert {*rehearsal_of("mps").needs, *REPLAY.needs, *request.NEEDS} == set(LAZY)


@pytest.mark.parametrize("name", sampled(LAZY, 3))
def test_no_missing_name_crashes_a_check_or_a_run(bench, rename, name):
    rename(name)
    file = bench.module("return self.k * (y - 2).log()")
    for outcome in (bench.check(file, *QUICK, "device=mps"), bench.train(file, *QUICK)):
        assert outcome.status == 1 and set(outcome.codes) <= {"check-skipped", "non-finite", "solver-failed"}
        assert "Traceback" not in outcome.log


def test_node_check_skips_the_rehearsal_and_does_the_rest(bench, rename):
    rename("parse_to")
    outcome = bench.check(bench.module(DECAY), *FINE, "device=mps")
    assert (outcome.status, outcome.codes) == (0, ["check-skipped"])
    assert outcome.findings[0].message == (
        "The rehearsal of mps was skipped: this version of PyTorch has no torch._C._nn._parse_to_renamed."
    )
    assert "agrees with finite differences" in outcome.log and "This was a rehearsal" not in outcome.log
    assert not outcome.diagnostics["device"]["rehearsed"] and outcome.diagnostics["tensors"]


def test_a_rehearsed_run_becomes_a_run_on_the_cpu(bench, rename):
    rename("parse_to")
    outcome = bench.train(bench.module(DECAY), *FINE, "train.steps=2", "device=mps", "device.rehearse=true")
    assert (outcome.status, outcome.codes, outcome.result.steps) == (0, ["check-skipped"], 2)
    assert outcome.diagnostics["device"] == {"requested": "mps", "used": "cpu", "rehearsed": False}
    assert outcome.result.dtype == "float32"


def test_a_module_that_is_not_watched_still_has_its_exception_reported(bench, rename):
    rename("function_mode_stack")
    outcome = bench.train(bench.module("return self.k * y[:, 3]"), *QUICK)
    assert outcome.codes == ["user-exception", "check-skipped"]
    assert source(outcome.findings[0]) == "return self.k * y[:, 3]"


def test_without_the_replay_the_solvers_failure_is_the_reason(bench, rename):
    rename("disable_functorch")
    outcome = bench.train(bench.module("return self.k * (y - 2).log()"), *QUICK)
    assert outcome.codes == ["solver-failed", "check-skipped"]
    assert outcome.result.reason == outcome.findings[0].message


@pytest.mark.parametrize("name", ["dispatch_mode", "schema_of"])
def test_a_name_that_the_tracer_lacks_falls_back_to_the_torch_engine(bench, rename, name):
    rename(name)
    outcome = bench.train(bench.module(DECAY), "train.steps=1")
    assert (outcome.status, outcome.result.engine) == (0, "torch")
    assert "which the tracer needs" in outcome.one("engine-fallback").message


@pytest.mark.exhaustive
def test_a_run_of_equations_needs_neither_the_rehearsal_nor_the_dispatch_mode_class(bench, tmp_path):
    """The loss is an objective: a fit is judged through torch.func, which needs the deleted names itself."""
    file = bench.equations(states={"y": 1}, parameters={"k": {"init": 0.7}}, equations={"y": "-k*y"})
    script = f"""
import sys, torch.utils._python_dispatch, node_cli
del torch.utils._python_dispatch.TorchDispatchMode, torch._C._DisableFuncTorch
job = ["train.steps=1", "optimizer=adam", "loss=objective", "loss.minimize=y", "hydra.run.dir=run"]
result = node_cli.train({str(file)!r}, job)
assert (result.status, result.engine) == ("completed", "torch")
assert not [name for name in sys.modules if name.startswith("node_cli.checks.rehearsal")]
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    findings = json.loads((tmp_path / "run" / "diagnostics.json").read_text())["findings"]
    assert [finding["code"] for finding in findings] == ["engine-fallback", "not-converged"]
