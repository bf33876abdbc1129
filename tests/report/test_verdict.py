"""What a user is told of a doubtful result, and what `train.strict` makes of a warning."""

import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import yaml

import node_cli
from node_cli.cli import check, predict, train
from node_cli.diagnostic import Code, Diagnostic
from node_cli.report.markup import Html
from node_cli.report.terminal import Terminal
from node_cli.report.verdict import doubts_from, judge
from node_cli.runs.result import Result

SOUND = {"k": {"init": 0.3}, "a": 1}
TWINS = {"k": {"init": 0.3}, "a": {"init": 1}}  # Only their product is in the equation.


@pytest.fixture
def job(tmp_path):
    t = np.linspace(0, 4, 30)
    noise = np.random.default_rng(0).normal(0, 0.01, len(t))
    pd.DataFrame({"t": t, "y": np.exp(-0.5 * t) + noise}).to_csv(tmp_path / "data.csv", index=False)

    def write(parameters):
        experiment = {
            "defaults": [{"override /model": "equations"}, {"override /dataset": "table"}],
            "dataset": {"path": "data.csv"},
            "model": {"states": {"y": 1}, "parameters": parameters, "equations": {"y": "-a*k*y"}},
        }
        (tmp_path / "fit.yaml").write_text(yaml.safe_dump(experiment))
        return str(tmp_path / "fit.yaml")

    with mock.patch("node_cli.report.plots.draw", return_value=([], Html())):
        yield write


def saved(folder):
    return json.loads(Path(folder, "result.json").read_bytes())


def warning(code, severity="warning"):
    return Diagnostic(code, f"Why {code.value}.", f"Fix {code.value}.", severity)


def test_a_doubt_ends_the_terminal_tops_the_page_and_follows_the_run(job, tmp_path, capsys):
    run = tmp_path / "run"
    assert train.main([job(TWINS), f"hydra.run.dir={run}"]) == 0
    assert saved(run)["doubts"] == ["not-identifiable"] and saved(run)["reason"] is None
    (finding,) = json.loads((run / "diagnostics.json").read_bytes())["findings"]
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.endswith(f"in doubt. not-identifiable: {finding['message']} Try: {finding['fix']}")
    assert "no standard error if it is not determined by the data" in printed

    body = (run / "report.html").read_text().partition("<body>")[2]
    top = re.sub("<.*?>", "", body.partition("<nav>")[0])
    assert "completed" not in top and finding["message"] in top and finding["fix"] in top
    assert "no standard error if it is not determined" in body.partition('id="model"')[2]

    assert predict.main([str(run)]) == 0
    assert "in doubt (not-identifiable)" in capsys.readouterr().err


def test_a_sound_result_passes_strict_and_nothing_is_said_of_doubt(job, tmp_path, capsys):
    run = tmp_path / "run"
    assert train.main([job(SOUND), "train.strict=true", f"hydra.run.dir={run}"]) == 0
    assert predict.main([str(run)]) == 0
    said = "".join(capsys.readouterr()) + (run / "report.html").read_text().partition("<body>")[2]
    assert not re.search("in doubt|Caution|Exit status", said) and saved(run)["doubts"] == []


def test_strict_changes_only_the_exit_status_also_on_a_resume(job, tmp_path, capsys):
    run = tmp_path / "run"
    result = node_cli.train(job(TWINS), ["train.strict=true", f"hydra.run.dir={run}"])
    assert (result.status, result.exit_status, saved(run)["exit_status"]) == ("completed", 1, 1)
    assert "not-identifiable" in result.reason
    assert " ".join(capsys.readouterr().out.split()).endswith(f"Exit status 1: {result.reason}")
    assert (run / "predictions.csv").is_file() and (run / "report.html").is_file()
    assert train.main([f"resume={run}"]) == 1
    assert train.main([f"resume={run}", "train.strict=false"]) == 0
    assert saved(run)["doubts"] == ["not-identifiable"] and saved(run)["reason"] is None


@pytest.mark.parametrize("command", [train, check])
def test_strict_counts_a_warning_that_is_no_doubt(command, job, tmp_path):
    arguments = [job(SOUND), "solver.rtol=1e-16", "solver.atol=1e-20", "train.strict=true"]
    assert command.main([*arguments, f"hydra.run.dir={tmp_path / 'run'}"]) == 1
    result = saved(tmp_path / "run")
    assert (result["status"], result["doubts"]) == ("completed", []) and "too-fine" in result["reason"]


@pytest.mark.parametrize(("strict", "status"), [("false", 0), ("true", 1)])
def test_a_sweep_ranks_a_doubtful_job_and_says_so(strict, status, job, tmp_path, capsys):
    file = job({"k": {"init": 0.3, "max": 1}, "a": 1})
    arguments = [
        "model.parameters.k.max=0.499,1",
        f"train.strict={strict}",
        f"hydra.sweep.dir={tmp_path / 'all'}",
    ]
    assert train.main([file, "--multirun", *arguments]) == status
    rows = pd.read_csv(tmp_path / "all" / "summary.csv", keep_default_na=False)
    assert list(rows["rank"]) == [2, 1] and set(rows["status"]) == {"completed"}
    assert "at-bound" in rows["doubts"][0] and not rows["doubts"][1]
    summary = capsys.readouterr().out.rpartition("validation loss")[2]
    assert "Job 0 is in doubt: " in summary and "Job 1" not in summary
    assert ("train.strict" in summary) == bool(status)


def test_advice_and_warnings_about_speed_are_no_doubt():
    harmless = [warning(Code.POOR_FIT, "advice"), warning(Code.STIFF), warning(Code.ENGINE_FALLBACK)]
    assert doubts_from(harmless) == []
    serious = [*map(warning, (Code.NO_GRADIENT, Code.INACCURATE_SOLVE, Code.NO_GRADIENT))]
    doubts = doubts_from([*harmless, *serious, warning(Code.NON_FINITE, "error")])
    assert [doubt.code for doubt in doubts] == [Code.NON_FINITE, Code.NO_GRADIENT, Code.INACCURATE_SOLVE]
    assert "1 more" in doubts[1].why


@pytest.mark.parametrize(
    ("stderr", "fields", "findings", "loss", "says"),
    [
        (0.1, {"converged": True, "stop_reason": "converged"}, [], "mse", "Training converged: it reached"),
        (None, {"converged": False, "stop_reason": "steps"}, [], "mse", "not converge: it ran out of steps"),
        (None, {"converged": False, "stop_reason": "failed-solves"}, [], "log", "did not end at a minimum"),
        (None, {"converged": False}, [], "huber", "and this one is huber"),
        (None, {"converged": True}, [warning(Code.AT_BOUND)], "mse", "is on a bound"),
        (None, {"converged": True}, [warning(Code.POOR_FIT)], "mse", "does not fit the data"),
        (0.1, {}, [warning(Code.CORRELATED_RESIDUALS, "advice")], "mse", "probably too small"),
        (0.1, {}, [warning(Code.COARSE_STEP)], "mse", "do not allow for the doubts"),
    ],
)
def test_the_summary_says_how_training_ended_and_what_the_errors_are_worth(
    stderr, fields, findings, loss, says, tmp_path, capsys
):
    result = Result("completed", str(tmp_path), parameters={"k": {"value": 1.0, "stderr": stderr}}, **fields)
    Terminal().summary(result, judge(result, findings, loss))
    assert says in " ".join(capsys.readouterr().out.split())
