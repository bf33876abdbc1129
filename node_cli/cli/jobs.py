"""Handing one job to the runner, which is where torch is first imported."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from functools import partial
from pathlib import Path

from node_cli.config.compose import Experiment, Plan, make_plan, open_job
from node_cli.config.job import Job
from node_cli.diagnostic import BAD_INPUT, Code, Diagnostic, DiagnosticError
from node_cli.phases import progress_shown
from node_cli.report.streams import Stream
from node_cli.runs import folder as folders
from node_cli.runs.files import write_text
from node_cli.runs.loss_log import OnStep
from node_cli.runs.result import Result

Runner = Callable[[Job], Result]
BAD_INPUT_STATUS = 2


def train(job: Job, on_step: OnStep | None = None) -> Result:
    with _loading():
        from node_cli.runner.train.run import run

    return run(job, on_step)


def check(job: Job) -> Result:
    with _loading():
        from node_cli.runner.check.run import run

    return run(job)


def _loading() -> AbstractContextManager[None]:
    def say(line: str) -> None:
        if folders.is_first_rank():
            Stream(sys.stdout).write(f"{line}\n")

    return progress_shown(say, "Loading PyTorch")


def run_plan(plan: Plan, runner: Runner) -> Result:
    settings = _settings_of_resumed(plan)
    job = open_job(plan)
    try:
        result = runner(job)
        if result.exit_status == BAD_INPUT_STATUS:
            # Overrides that were refused must not become the config of the next resume.
            for path, text in settings.items():
                write_text(path, text)
        return result
    finally:
        folders.release(job.folder)


def train_in_process(file: Experiment, overrides: Sequence[str], on_step: OnStep | None) -> Result:
    if on_step is not None and not callable(on_step):
        raise TypeError("on_step is a function of one row of loss.csv, as in on_step=print")
    result = run_plan(make_plan(file, overrides), partial(train, on_step=on_step))
    if result.exit_status == BAD_INPUT_STATUS:
        raise DiagnosticError(_refusal(result))
    return result


def _settings_of_resumed(plan: Plan) -> dict[Path, str]:
    if not plan.config.resume or not folders.is_first_rank():
        return {}
    paths = Path(plan.config.resume, folders.SETTINGS).glob("*.yaml")
    return {path: path.read_text(encoding="utf-8") for path in paths}


def _refusal(result: Result) -> Diagnostic:
    """The finding for which the runner refused the job."""
    path = Path(result.folder, "diagnostics.json")
    findings = json.loads(path.read_bytes())["findings"] if path.is_file() else []
    for finding in findings:
        if finding["severity"] == "error" and finding["code"] in BAD_INPUT:
            known = {each.name: finding[each.name] for each in fields(Diagnostic) if each.name in finding}
            return Diagnostic(**{**known, "code": Code(finding["code"])})
    return Diagnostic(Code.BAD_CONFIG, result.reason or "The job was refused.")
