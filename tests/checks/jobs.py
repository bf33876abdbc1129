"""Whole jobs in this process, and what they wrote."""

import itertools
import json
import linecache
import textwrap
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from node_cli.cli import jobs
from node_cli.config.compose import make_plan
from node_cli.diagnostic import Diagnostic
from node_cli.runs.result import Result

BROKEN = Path(__file__).resolve().parents[2] / "examples" / "broken"
QUICK = ("engine=torch", "solver=midpoint", "optimizer=adam")
MODULE = """\
import numpy as np
import torch
from torch import nn

{before}

class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.k = nn.Parameter(torch.tensor(0.7))
{init}

    def forward(self, t, y):
{forward}
"""


@dataclass
class Outcome:
    result: Result
    diagnostics: dict

    @property
    def status(self):
        return self.result.exit_status

    @property
    def findings(self):
        """Errors and warnings."""
        return [
            Diagnostic.from_json(each)
            for each in self.diagnostics["findings"]
            if each["severity"] != "advice"
        ]

    @property
    def codes(self):
        return [finding.code.value for finding in self.findings]

    def one(self, code):
        (finding,) = [
            Diagnostic.from_json(each) for each in self.diagnostics["findings"] if each["code"] == code
        ]
        return finding

    @property
    def log(self):
        return (Path(self.result.folder) / "train.log").read_text()


def source(finding):
    linecache.checkcache(finding.file)
    return linecache.getline(finding.file, finding.line).strip()


class Bench:
    def __init__(self, folder):
        self.folder, self.numbers = folder, itertools.count()

    def run(self, runner, file, overrides):
        folder = self.folder / f"run{next(self.numbers)}"
        result = jobs.run_plan(make_plan(file, [*overrides, f"hydra.run.dir={folder}"]), runner)
        assert json.loads((folder / "result.json").read_text())["status"] == result.status
        return Outcome(result, json.loads((folder / "diagnostics.json").read_text()))

    def check(self, file, *overrides):
        return self.run(jobs.check, file, overrides)

    def train(self, file, *overrides):
        with mock.patch("node_cli.runner.train.run.write_report"):  # Plots are most of a small run's time.
            return self.run(jobs.train, file, overrides)

    def experiment(self, kind, model, data=None):
        """`data` has a column t. By default, y decays from 1 until t = 2."""
        t = np.linspace(0, 2, 5)
        data = data or {"t": t, "y": np.exp(-t)}
        rows = [",".join(data), *(",".join(map(str, row)) for row in zip(*data.values(), strict=True))]
        (self.folder / "data.csv").write_text("\n".join(rows) + "\n")
        defaults = [{"override /model": kind}, {"override /dataset": "table"}]
        dataset = {"path": "data.csv", **({"trajectory": "id"} if "id" in data else {})}
        path = self.folder / "job.yaml"
        path.write_text(json.dumps({"defaults": defaults, "dataset": dataset, "model": model}, indent=1))
        return path

    def equations(self, data=None, **model):
        return self.experiment("equations", model, data)

    def module(self, forward, init="", before="", data=None):
        """A user's module with a parameter self.k."""
        name = f"field{next(self.numbers)}"
        bodies = {"init": textwrap.indent(init, " " * 8), "forward": textwrap.indent(forward, " " * 8)}
        (self.folder / f"{name}.py").write_text(MODULE.format(before=before, **bodies))
        return self.experiment("custom", {"_target_": f"{name}.Field"}, data)
