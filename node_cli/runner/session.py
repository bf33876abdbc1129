"""One job's result, findings and log. However the job ends, they are written down and no traceback is shown."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

from node_cli import interrupt
from node_cli.checks.sheet import write_diagnostics
from node_cli.checks.user_errors import explain
from node_cli.config.job import Job
from node_cli.diagnostic import Diagnostic, DiagnosticError
from node_cli.report.terminal import Terminal
from node_cli.runs.files import FORMAT, write_json
from node_cli.runs.result import Result


class Session:
    def __init__(self, job: Job) -> None:
        self.job, self.config, self.folder = job, job.config, job.folder
        self.result = Result("completed", str(job.folder))
        self.terminal = Terminal()
        self.findings: list[Diagnostic] = []
        self.tensors: list[dict[str, Any]] = []
        self.device: dict[str, Any] = {"requested": job.config.device.name, "used": None, "rehearsed": False}
        self.stack = ExitStack()  # Unwound when the work ends.
        self.began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def log(self, text: str) -> None:
        with (
            suppress(OSError),
            (self.folder / "train.log").open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.write(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}\n")

    def say(self, line: str) -> None:
        self.log(line)
        self.terminal.say(line)

    def report(self, findings: Iterable[Diagnostic]) -> None:
        for finding in map(self.job.locate, findings):
            if finding not in self.findings:
                self.findings.append(finding)
                self.log(str(finding))
                self.terminal.finding(finding)

    def fail(self, *findings: Diagnostic) -> None:
        """The first finding is the reason, and decides the exit status."""
        self.report(findings)
        if self.result.status != "failed":
            self.result.status, self.result.reason = "failed", findings[0].message
            self.result.exit_status = DiagnosticError(findings[0]).exit_status

    def run(self, work: Callable[[Session], None]) -> Result:
        with interrupt.deferred():
            try:
                with self.stack:
                    work(self)
            except interrupt.Interrupted as signal:
                self.result.status, self.result.reason = "interrupted", f"Stopped by {signal}."
                self.result.exit_status = signal.exit_status
            except Exception as error:
                self.log(traceback.format_exc())
                self.fail(explain(error))
            self.write()
        self.terminal.summary(self.result)
        return self.result

    def write(self) -> None:
        self.result.seconds = self.seconds
        try:
            write_diagnostics(self.folder, self.device, self.tensors, self.findings)
            write_json(self.folder / "result.json", {"format": FORMAT, **asdict(self.result)})
        except DiagnosticError as error:
            self.fail(error.diagnostic)
