"""Reporting what the checks find, so that one fault is listed once however many of them see it."""

import traceback
from collections.abc import Iterable

from node_cli.checks.availability import Check, why_skipped
from node_cli.checks.rules.user_errors import explain
from node_cli.diagnostic import Code, Diagnostic
from node_cli.runner.session import Session

# Codes that may occur several times on one line, for different tensors.
_SEVERAL_A_LINE = (Code.DEVICE_MISMATCH, Code.UNSUPPORTED_DTYPE, Code.NO_GRADIENT)


def _repeats(new: Diagnostic, old: Diagnostic) -> bool:
    if (new.file, new.line, new.key) != (old.file, old.line, old.key):
        return False
    if new.code == Code.USER_EXCEPTION and old.severity == "error":
        return True  # The line raises outside the rehearsal for the error already reported.
    if (new.code, old.code, old.severity) == (Code.WRONG_GRADIENT, Code.NO_GRADIENT, "error"):
        return True  # One detach zeroes one gradient and makes others wrong.
    if new.code != old.code or (new.severity == "error" and old.severity != "error"):
        return False
    return new.code not in _SEVERAL_A_LINE or new.tensor in (None, old.tensor)


def report(session: Session, findings: Iterable[Diagnostic | None]) -> None:
    for finding in map(session.job.locate, filter(None, findings)):
        if not any(_repeats(finding, old) for old in session.findings):
            session.report([finding])


def can_run(session: Session, check: Check) -> bool:
    """Whether the installed torch has what the check needs. If not, that is reported."""
    if finding := why_skipped(check):
        session.report([finding])
    return finding is None


def errors(session: Session) -> list[Diagnostic]:
    return [finding for finding in session.findings if finding.severity == "error"]


def logged(session: Session, error: Exception) -> Diagnostic:
    """The finding for an exception. Its traceback is written to the log only."""
    session.log("".join(traceback.format_exception(error)))
    return explain(error)
