"""Runs node-train in this process on a table and a model given as Python values."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.optimize import curve_fit

import node_cli
from node_cli.runs.result import Result


@dataclass
class Run:
    result: Result

    def __getitem__(self, name):
        return self.result.parameters[name]["value"]

    def table(self, name):
        return pd.read_csv(Path(self.result.folder, f"{name}.csv"))

    @property
    def findings(self):
        return json.loads(Path(self.result.folder, "diagnostics.json").read_bytes())["findings"]

    @property
    def warnings(self):
        return [finding for finding in self.findings if finding["severity"] != "advice"]

    @property
    def codes(self):
        return {finding["code"] for finding in self.findings}


def train(folder, file, *overrides):
    """Without the report, which is most of a small run's time."""
    with mock.patch("node_cli.runner.train.run.write_report"):
        return Run(node_cli.train(file, [*overrides, f"hydra.run.dir={tempfile.mkdtemp(dir=folder)}"]))


def fit(folder, columns, model, /, *overrides, kind="equations", **dataset):
    pd.DataFrame(columns).to_csv(folder / "data.csv", index=False)
    experiment = {
        "defaults": [{"override /model": kind}, {"override /dataset": "table"}],
        "dataset": {"path": "data.csv", **dataset},
        "model": model,
    }
    (folder / "model.yaml").write_text(yaml.safe_dump(experiment, sort_keys=False, allow_unicode=True))
    return train(folder, folder / "model.yaml", *overrides)


def decay(k=0.3, y0=1, **parameter):
    return {"states": {"y": y0}, "parameters": {"k": {"init": k, **parameter}}, "equations": {"y": "-k*y"}}


def noisy(values, size, seed=3):
    return values + size * np.random.default_rng(seed).standard_normal(len(values))


def assert_least_squares(run, curve, t, y, **truth):
    best, covariance = curve_fit(curve, t, y, list(truth.values()))
    for name, value, error in zip(truth, best, np.sqrt(np.diag(covariance)), strict=True):
        assert run[name] == pytest.approx(value, abs=0.02 * error)
        assert run.result.parameters[name]["stderr"] == pytest.approx(error, rel=0.02)
    assert run.result.exit_status == 0
    assert not run.warnings
