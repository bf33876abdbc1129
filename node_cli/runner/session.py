"""One job's result, findings and log. However the job ends, they are written and no traceback is shown."""

from __future__ import annotations

import signal
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from node_cli import interrupt, notices, phases
from node_cli.checks.rules.user_errors import explain
from node_cli.checks.summary import kernel_summary, write_diagnostics
from node_cli.config.job import Job
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.report.terminal import Terminal
from node_cli.report.verdict import Verdict, judge
from node_cli.runs.earlier import EarlierResult
from node_cli.runs.files import FORMAT, write_json
from node_cli.runs.folder import is_first_rank, private_folder
from node_cli.runs.result import Result

if TYPE_CHECKING:
    from node_cli.data.dataset import Dataset

_REFUSED = 2
# What rates in another unit than the time's lead to.
_OF_WRONG_RATES = (
    *(Code.POOR_FIT, Code.NOT_CONVERGED, Code.NOT_IDENTIFIABLE, Code.AT_BOUND),
    *(Code.SOLVER_FAILED, Code.NON_FINITE, Code.NO_GRADIENT, Code.STIFF),
)


class Session:
    def __init__(self, job: Job) -> None:
        self.job, self.config, self.writes = job, job.config, is_first_rank()
        self.folder = job.folder if self.writes or not job.resuming else private_folder()
        self.result = Result("completed", str(self.folder))
        self.terminal = Terminal(quiet=not self.writes)
        self.findings: list[Diagnostic] = []
        self.unit_doubt = ""
        self.tensors: list[dict[str, Any]] = []
        self.device: dict[str, Any] = {"requested": job.config.device.name, "used": None, "rehearsed": False}
        self.kernels: list[notices.KernelBuilt] = []
        # The torch engine's, if a rehearsal has counted them.
        self.launches_a_solver_step: float | None = None
        self.stack = ExitStack()  # Unwound when the work ends.
        self.began = time.perf_counter()
        self.earlier = EarlierResult(self.folder)
        # Called from another thread to save the run, when a signal cannot stop the work and the process must
        # end.
        self.save_now: Callable[[], None] = lambda: None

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
        for finding in map(self.job.locate, map(self._with_unit_doubt, findings)):
            if finding not in self.findings:
                self.findings.append(finding)
                self.log(str(finding))
                self.terminal.finding(finding)

    def read(self, dataset: Dataset) -> None:
        """Says how the data were read."""
        for note in dataset.notes:
            self.say(note)
        self.report(dataset.findings)
        self.unit_doubt = dataset.unit_doubt

    def _with_unit_doubt(self, finding: Diagnostic) -> Diagnostic:
        if not self.unit_doubt or finding.code not in _OF_WRONG_RATES or self.unit_doubt in finding.fix:
            return finding
        return replace(finding, fix=f"{self.unit_doubt} Otherwise: {finding.fix}")

    def notice(self, notice: notices.Notice) -> None:
        if isinstance(notice, str):
            self.say(notice)
        elif isinstance(notice, notices.KernelBuilt):
            self.kernels.append(notice)
            self.device["kernel"] = kernel_summary(self.kernels)
        else:
            self.result.engine = notice.engine
            self.report([notice.finding])

    def fail(self, *findings: Diagnostic) -> None:
        """The first finding is the reason, and decides the exit status."""
        self.report(findings)
        if self.result.status != "failed":
            self.result.status, self.result.reason = "failed", findings[0].message
            self.result.exit_status = DiagnosticError(findings[0]).exit_status

    @interrupt.unbroken
    def run(self, work: Callable[[Session], None]) -> Result:
        with interrupt.deferred(self._rescue):
            if self.job.resuming:
                self.earlier.set_aside()
                self.result.steps = self.earlier.steps
                self.began -= self.earlier.seconds
            try:
                with phases.progress_shown(self.say, "Working"), notices.listening(self.notice), self.stack:
                    _attempt(work, self)
            except BaseException as error:
                self._record(error)
            self._close()
            signalled = interrupt.requested.value
        if signalled:
            interrupt.hurry_exit(self.result.exit_status)
        return self.result

    def _rescue(self, stop: interrupt.Interrupted) -> int:
        self._record(stop)
        try:
            self.save_now()
        except DiagnosticError as error:
            self.fail(error.diagnostic)
        return self._close().exit_status

    def _record(self, error: BaseException) -> None:
        self.terminal.end()
        if isinstance(error, KeyboardInterrupt):
            error = interrupt.Interrupted(signal.SIGINT)
        elif interrupt.forced.value and not isinstance(error, DiagnosticError | interrupt.Interrupted):
            error = interrupt.Interrupted(interrupt.requested.value)
        if isinstance(error, interrupt.Interrupted):
            self.result.status, self.result.reason = "interrupted", f"Stopped by {error}."
            self.result.exit_status = error.exit_status
            self.log(self.result.reason)
        else:
            self.log("".join(traceback.format_exception(error)))
            self.fail(explain(error))

    def _close(self) -> Result:
        if self.result.exit_status == _REFUSED and self.earlier.put_back():
            # A refused resume leaves the run's files unchanged, so its result goes to a temporary folder.
            self.folder = private_folder()
            self.result.folder, self.earlier = str(self.folder), EarlierResult(self.folder)
        has_fit = bool(self.result.metrics)  # Not after node-check, or a run that ended before it was scored.
        verdict = judge(self.result, self.findings, self.config.loss_name) if has_fit else Verdict()
        self.result.doubts = [doubt.code.value for doubt in verdict.doubts]
        self._apply_strict()
        self.write()
        self.terminal.summary(self.result, verdict)
        return self.result

    def _apply_strict(self) -> None:
        """The run stays completed, so that it is ranked, and protected, like any other.

        Only the writing rank exits with 1: torchrun would kill it if another did so first.
        """
        codes = dict.fromkeys(each.code.value for each in self.findings if each.severity != "advice")
        if self.config.train.strict and codes and self.writes and self.result.status == "completed":
            self.result.exit_status = 1
            self.result.reason = f"train.strict allows no warnings, and the job has: {', '.join(codes)}."
            self.log(self.result.reason)

    def write(self) -> None:
        self.result.seconds = self.seconds
        try:
            write_diagnostics(self.folder, self.device, self.tensors, self.findings)
            write_json(self.folder / "result.json", {"format": FORMAT, **asdict(self.result)})
            self.earlier.discard()
        except DiagnosticError as error:
            self.fail(error.diagnostic)


@interrupt.breakable
def _attempt(work: Callable[[Session], None], session: Session) -> None:
    interrupt.poll()
    work(session)
