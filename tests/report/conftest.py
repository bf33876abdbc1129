import json

import pytest

import node_cli
from node_cli.runner.train import run as runner


@pytest.fixture
def view_of(tmp_path, monkeypatch):
    """Runs a job, given as a mapping or as overrides, and gives what the report would be made from."""

    def run(*overrides, table=None, report=False, groups=None, file=None, **config):
        views, write = [], runner.write_report
        if table is not None:
            (tmp_path / "table.csv").write_text(table, encoding="utf-8")
            config["dataset"] = {"path": "table.csv", **config.get("dataset", {})}
        if config:
            chosen = {"model": "equations", "dataset": "table", **(groups or {})}
            defaults = [{f"override /{group}": option} for group, option in chosen.items()]
            file = tmp_path / "job.yaml"
            file.write_text(json.dumps({"defaults": defaults, **config}, ensure_ascii=False), "utf-8")
        with monkeypatch.context() as patch:
            patch.setattr(runner, "write_report", lambda view: (views.append(view), report and write(view)))
            node_cli.train(file, ["train.steps=0", f"hydra.run.dir={tmp_path / 'run'}", *overrides])
        return views[0]

    return run
