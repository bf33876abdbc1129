"""node_cli.train with a mapping, and with on_step."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import node_cli
from node_cli.runs.loss_log import LossLog
from node_cli.training.position import Row

T = np.linspace(0, 4, 21)


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"t": T, "y": np.exp(-0.8 * T)}).to_csv("decay.csv", index=False)
    return {
        "defaults": [{"override /model": "equations"}, {"override /dataset": "table"}],
        "dataset": {"path": Path("decay.csv"), "validation": np.float64(0.2)},
        "model": {"states": {"y": 1}, "parameters": {"k": {"init": 0.3}}, "equations": {"y": "-k*y"}},
    }


def test_a_mapping_is_a_file_in_the_working_directory(experiment, train):
    assert train(experiment, "run").parameters["k"]["value"] == pytest.approx(0.8, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"trian": {}}, "Did you mean 'train'"),
        ({"seed": object()}, "'seed' holds a object"),
        ({"defaults": [{"override /model": "equation"}]}, "Did you mean 'equations'"),
    ],
)
def test_a_bad_mapping_is_refused_by_key(experiment, train, change, words):
    with pytest.raises(node_cli.DiagnosticError, match=words):
        train(experiment | change, "run")


def test_on_step_gets_the_rows_of_the_log_also_after_it_has_raised(experiment):
    rows = []

    def log(row):
        rows.append(row)
        if row["step"] == 5:
            raise ConnectionError("the logger is down")

    failed = node_cli.train(
        experiment, ["optimizer=adam", "train.steps=12", "hydra.run.dir=run"], on_step=log
    )
    assert (failed.status, failed.steps) == ("failed", 5)
    assert "the logger is down" in failed.reason
    assert node_cli.train(None, ["resume=run"], on_step=log).status == "completed"
    written = pd.read_csv("run/loss.csv")
    pd.testing.assert_frame_equal(pd.DataFrame(rows), written, rtol=1e-13, atol=0)
    assert rows[1]["validation_loss"] is None


def test_the_log_gains_a_column_for_a_late_metric_and_keeps_it_in_a_resume(tmp_path):
    def add(log, step, **metrics):
        log.add(Row(step, 1, 0.5, None, 1.0, 2, 0, 1, metrics), 0.1)
        log.flush()

    log = LossLog(tmp_path / "loss.csv")
    add(log, 1, a=1.0), add(log, 2, **{"b, c": 2.0}), add(log, 3, a=9.0)
    add(LossLog(log.path, 2), 3, a=3.0, d=4.0)
    expected = {"a": [1, None, 3], "b, c": [None, 2, None], "d": [None, None, 4]}
    pd.testing.assert_frame_equal(pd.read_csv(log.path).iloc[:, 9:], pd.DataFrame(expected))
