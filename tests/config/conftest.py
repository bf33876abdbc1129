from textwrap import dedent

import pytest

from node_cli.config.compose import compose_job
from node_cli.diagnostic import DiagnosticError

DECAY = """\
defaults:
  - override /model: equations
  - override /dataset: table
  - override /solver: rk4
dataset:
  path: data.csv
solver:
  step: 0.5
model:
  states: {x: 1}
  parameters:
    alpha: {init: 1}
    g: 9.81
  networks:
    n: {inputs: [x]}
  equations:
    x: -alpha*x + g*n[0]
"""


@pytest.fixture(autouse=True)
def cwd(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    return tmp_path / "cwd"


@pytest.fixture
def write(tmp_path):
    """Writes a file, by default in a folder that is not the working directory."""

    def write(text, name="study/model.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text), encoding="utf-8")
        return path

    return write


@pytest.fixture
def decay(write):
    write("t,x\n0,1\n1,0.5\n", "study/data.csv")
    return write(DECAY)


@pytest.fixture
def refusal(cwd):
    """The finding that refuses a command. Asserts that it counts as bad input and that no folder is left."""

    def refusal(file, *overrides):
        before = set(cwd.rglob("*"))
        with pytest.raises(DiagnosticError) as caught:
            compose_job(file, overrides)
        assert caught.value.exit_status == 2
        assert set(cwd.rglob("*")) == before
        assert len(str(caught.value.diagnostic).splitlines()) <= 3
        return caught.value.diagnostic

    return refusal
