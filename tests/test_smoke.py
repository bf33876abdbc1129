"""Every built-in experiment trains for a few steps and writes a whole run folder."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import node_cli

EXPERIMENTS = sorted(path.stem for path in (Path(__file__).parents[1] / "conf" / "experiment").glob("*.yaml"))


def strict(path):
    return json.loads(path.read_bytes(), parse_constant=lambda word: pytest.fail(f"{word} in {path.name}"))


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_experiment_trains_and_writes_every_output(name, tmp_path):
    result = node_cli.train(None, [f"+experiment={name}", "train.steps=3", f"hydra.run.dir={tmp_path}"])
    assert (result.status, result.steps) == ("completed", 3)
    assert strict(tmp_path / "result.json")["loss"] == result.loss
    assert all(
        finding["severity"] == "advice" for finding in strict(tmp_path / "diagnostics.json")["findings"]
    )
    losses = pd.read_csv(tmp_path / "loss.csv")
    assert list(losses["step"]) == [1, 2, 3]
    assert np.isfinite(losses["loss"]).all()
    for table in ("data", "predictions"):
        assert list(pd.read_csv(tmp_path / f"{table}.csv").columns[:3]) == ["trajectory", "split", "t"]
    for checkpoint in ("last", "best"):
        assert torch.load(tmp_path / "checkpoints" / f"{checkpoint}.pt", weights_only=True)["format"] == 1
    for file in (
        "train.log",
        "diagnostics.md",
        "events.csv",
        "report.html",
        "plots/loss.png",
        ".hydra/config.yaml",
    ):
        assert (tmp_path / file).stat().st_size
