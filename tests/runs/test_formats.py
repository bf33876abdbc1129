"""Run folders that earlier versions wrote must go on working."""

import io
import json
import shutil
import subprocess

import pandas as pd
import pytest

import node_cli
from node_cli.cli.export import main as export
from node_cli.cli.predict import main as predict
from node_cli.runs.files import FORMAT
from tests.runs.make_fixture import KINDS, unpack
from tests.runs.problems import log_of, result_of

finished = pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "starts"])
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(params=range(1, FORMAT + 1))
def run(request, kind, tmp_path):
    return unpack(request.param, tmp_path / "run", kind)


def predicted(run):
    return pd.read_csv(next(run.glob("predict*.csv")))


@finished
def test_a_kept_run_opens_with_its_parameters(run):
    wanted = {name: each["value"] for name, each in result_of(run)["parameters"].items()}
    assert node_cli.load(run).parameters == wanted


@every_kind
def test_a_kept_run_predicts_what_it_did(run, tmp_path):
    for source in (run / "measured.csv", *run.glob("*.py")):
        source.unlink()
    assert predict([str(run), "--out", str(tmp_path / "now.csv")]) == 0
    now, then = pd.read_csv(tmp_path / "now.csv"), predicted(run)
    pd.testing.assert_frame_equal(now, then, rtol=1e-6)


@finished
def test_a_kept_run_fires_the_events_that_it_did(run):
    now, then = node_cli.load(run).predict().events, pd.read_csv(run / "events.csv")
    assert list(now["event"]) == list(then["event"])
    assert list(now["t"]) == pytest.approx(list(then["t"]), rel=1e-6)


@every_kind
@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_kept_run_exports_to_c_with_the_released_compile_line(run, tmp_path):
    assert export([str(run), "--format", "c", "--out", str(tmp_path / "c")]) == 0
    line = "cc -std=c99 -O2 *.c -lm -o predict && ./predict"
    printed = subprocess.check_output(line, shell=True, cwd=tmp_path / "c", text=True)
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(printed)), predicted(run), rtol=1e-6)


@every_kind
def test_a_kept_run_exports_to_torch(run, tmp_path):
    assert export([str(run), "--format", "torch", "--without-events", "--out", str(tmp_path / "py")]) == 0
    assert (tmp_path / "py" / "weights.pt").stat().st_size


@finished
def test_a_kept_run_resumes_from_where_it_ended(run, resume):
    before, rows = result_of(run), log_of(run)
    after = resume("run", "train.steps=9")
    assert log_of(run)[:6] == rows
    assert float(log_of(run)[6]["loss"]) == pytest.approx(before["loss"], rel=1e-6)
    assert (after.steps, after.loss < before["loss"]) == (9, True)


@pytest.mark.parametrize("kind", ["starts"])
def test_a_run_stopped_among_its_starts_ends_as_the_unbroken_one_did(run, resume):
    rows, unbroken = log_of(run), json.loads((run / "unbroken.json").read_text())
    after = resume("run")
    assert log_of(run)[: len(rows)] == rows
    assert [row["start"] for row in log_of(run)[len(rows) :: len(log_of(run)) - len(rows) - 1]] == ["2", "3"]
    # The solver's error shows in the loss's sixth digit, so the point that it reached is solved finely.
    finely = ["resume=null", f"train.init_from={run}", "train.steps=0", "train.starts=1", "solver.rtol=1e-11"]
    loss = node_cli.train(run / ".hydra/config.yaml", [*finely, f"hydra.run.dir={run.parent / 'fine'}"]).loss
    assert (after.status, loss) == ("completed", pytest.approx(unbroken["loss"], rel=1e-6))
    for name, then in unbroken["parameters"].items():
        assert after.parameters[name]["value"] == pytest.approx(then["value"], abs=0.01 * then["stderr"])


def test_the_released_python_names_are_importable():
    from node_cli.data.table import load_table
    from node_cli.diagnostic import DiagnosticError
    from node_cli.runner.trained import TrainedModel
    from node_cli.runs.result import Result

    assert all(map(callable, (load_table, DiagnosticError, TrainedModel, Result, node_cli.train)))
