import csv
import sys
from dataclasses import asdict, dataclass, field
from types import SimpleNamespace

import pytest

from node_cli.runs.files import write_json
from node_cli.runs.result import Result


@pytest.fixture(autouse=True)
def cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@dataclass
class ScriptedRunner:
    """Stands in for training. `script` gives the fields of each job's result."""

    jobs: list = field(default_factory=list)
    script: object = lambda job: {"loss": 1.0}

    def run(self, job, on_step=None):
        self.jobs.append(job)
        result = Result(**{"status": "completed", "folder": str(job.folder), **self.script(job)})
        write_json(job.folder / "result.json", asdict(result))
        return result


@pytest.fixture
def runner(monkeypatch):
    scripted = ScriptedRunner()
    for name in ("train", "check"):
        monkeypatch.setitem(sys.modules, f"node_cli.runner.{name}.run", SimpleNamespace(run=scripted.run))
    return scripted


@pytest.fixture
def summary(cwd):
    """The rows of the one sweep that a test ran."""

    def summary():
        (path,) = cwd.rglob("summary.csv")
        with path.open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return summary
