"""Run folders that earlier versions wrote must go on working."""

import pandas as pd
import pytest

from node_cli.cli.predict import main as predict
from node_cli.runs.files import FORMAT
from tests.runs.make_fixture import unpack
from tests.runs.problems import log_of, result_of


@pytest.fixture(params=range(1, FORMAT + 1))
def run(request, tmp_path):
    return unpack(request.param, tmp_path / "run")


def test_a_kept_run_predicts_what_it_did(run, tmp_path):
    (run / "measured.csv").unlink()
    assert predict([str(run), "--out", str(tmp_path / "now.csv")]) == 0
    now, then = pd.read_csv(tmp_path / "now.csv"), pd.read_csv(run / "predictions.csv")
    pd.testing.assert_frame_equal(now, then, rtol=1e-6)


def test_a_kept_run_resumes_from_where_it_ended(run, resume):
    before, rows = result_of(run), log_of(run)
    after = resume("run", "train.steps=9")
    assert log_of(run)[:6] == rows
    assert float(log_of(run)[6]["loss"]) == pytest.approx(before["loss"], rel=1e-6)
    assert (after.steps, after.loss < before["loss"]) == (9, True)
