"""Messages that once sent the reader the wrong way."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest

import node_cli
from node_cli.checks.rules.user_errors import explain
from node_cli.cli.train import main
from node_cli.compiler import recorder
from node_cli.compiler.unsupported import Unsupported
from node_cli.diagnostic import Code, DiagnosticError
from node_cli.report.page import write_report

DECAY = """\
defaults: [{override /model: equations}, {override /dataset: simulated}]
dataset:
  states: {x: a}
  each: {a: [1, 2]}
  equations: {x: -x/2}
  until: 1
  samples: 5
model:
  states: {x: a}
  parameters: {k: {init: 2}}
  define: {y: 2*x}
  equations: {x: -k*x}
"""


@pytest.fixture(autouse=True)
def decay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("node_cli.runner.train.run.write_report", lambda *_: None)
    Path("decay.yaml").write_text(DECAY)


def train(*overrides):
    return node_cli.train("decay.yaml", overrides)


def test_a_model_may_use_the_covariate_that_set_a_simulations_start():
    result = train()
    assert result.status == "completed" and result.loss < 1e-10


def test_a_model_may_give_that_name_to_a_parameter_of_its_own():
    assert train("model.parameters.a={init: 1}", "train.steps=0").status == "completed"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        *((text, "Delays are not supported") for text in ("x(t-17)", "y(t - k)", "x[t-1]", "delay(x, 17)")),
        ("x(t)", "Write x alone"),
        ("k(t-17)", "write *"),
        ("x(1-x)", "write *"),
    ],
)
def test_a_delay_is_not_taken_for_a_product(text, words):
    with pytest.raises(DiagnosticError) as raised:
        train(f"model.equations.x=-{text}")
    assert words in str(raised.value.diagnostic)
    assert ("*" in raised.value.diagnostic.fix) == ("*" in words)


@pytest.mark.parametrize(
    ("settings", "lines"),
    [
        (["optimizer=adam"], ["7 steps"]),
        (["optimizer=adam", "train.starts=2"], ["4 steps"]),
        (["train.stages=[{optimizer: adam, steps: 2}, {optimizer: sgd, steps: 2}]"], ["2 steps", "5 steps"]),
        (["train.stages=[{optimizer: adam, steps: 9}, {optimizer: sgd, steps: 2}]"], ["7 steps", "0 steps"]),
        (
            ["train.stages=[{optimizer: lm, steps: 2}, {optimizer: sgd, steps: 2}]"],
            ["up to 2 steps", "up to 7 steps"],
        ),
    ],
)
def test_stage_lines_allow_for_the_steps_that_were_asked_for(settings, lines):
    log = Path(train("train.steps=7", *settings).folder, "train.log").read_text().splitlines()
    assert [line.split(", ")[1].rstrip(".") for line in log if "] Stage " in line] == lines


def test_a_yaml_models_fallback_is_located_in_its_file(monkeypatch):
    train("train.steps=0")  # So that the data are simulated already.
    record = recorder.Recorder.record

    def without_derivatives(self, func, *rest):
        if "backward" in str(func):
            raise Unsupported("it is too large")
        return record(self, func, *rest)

    monkeypatch.setattr(recorder.Recorder, "record", without_derivatives)
    assert main(["decay.yaml", "model.equations.x=-k*tanh(x)", "train.steps=0", "hydra.run.dir=run"]) == 0
    findings = json.loads(Path("run/diagnostics.json").read_text())["findings"]
    (found,) = (each for each in findings if each["code"] == "engine-fallback")
    assert (Path(found["file"]).name, found["line"]) == ("decay.yaml", 8) and "torch.where" not in found[
        "fix"
    ]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_is_no_internal_error(number):
    finding = explain(OSError(number, "full", "/scratch/font.cache"))
    assert (finding.code, finding.file) == (Code.WRITE_FAILED, "/scratch/font.cache")


def test_a_librarys_compiled_code_is_not_the_users():
    with pytest.raises(ValueError) as raised:
        np.random.default_rng(-1)
    assert str(raised.traceback[-1].path).endswith(".pyx")
    assert explain(raised.value).file == __file__


def test_a_folder_whose_name_is_not_utf_8_gets_its_report(monkeypatch):
    try:
        (folder := Path(os.fsdecode(b"caf\xe9"))).mkdir()
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    monkeypatch.setattr("node_cli.runner.train.run.write_report", write_report)
    (folder / "x.csv").write_text("t,x\n0,1\n1,0.5\n2,0.3\n")
    result = train("dataset=table", f"dataset.path={folder}/x.csv", "model.states.x=1", "train.steps=0")
    assert result.status == "completed" and "caf" in Path(result.folder, "report.html").read_text("utf-8")
