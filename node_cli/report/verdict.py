"""Whether a result can be trusted, in the words that the terminal and the page both show."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from node_cli.diagnostic import Code, Diagnostic
from node_cli.runs.result import Result
from node_cli.training.config import LOSSES_WITH_ERRORS

# Warnings about speed, other devices or the run's files. Any other warning puts the result in doubt, so a new
# code does unless it is listed here.
LEAVE_RESULT_SOUND = frozenset(
    {
        Code.STIFF,
        Code.TOLERANCE_TOO_FINE,
        Code.ENGINE_FALLBACK,
        Code.HOST_SYNC,
        Code.TOO_SMALL_FOR_GPU,
        Code.DEVICE_MISMATCH,
        Code.UNSUPPORTED_DTYPE,
        Code.BATCH_METRIC,
        Code.CHECK_SKIPPED,
        Code.DAMAGED_CHECKPOINT,
        Code.WRITE_FAILED,
        Code.INTERNAL_ERROR,
    }
)
_STOP_REASONS = {
    "converged": "it reached a minimum",
    "noise-level": "the residuals are negligible, or only noise",
    "validation": "the validation loss stopped falling",
    "steps": "it ran out of steps",
    "failed-solves": "the solves failed at the points that it tried next",
    "stalled": "no step lowered the loss",
}
_NO_ERROR_FOR = {
    Code.AT_BOUND: "is on a bound",
    Code.NOT_IDENTIFIABLE: "is not determined by the data",
    Code.NO_GRADIENT: "has no gradient",
}


@dataclass(frozen=True)
class Doubt:
    code: Code
    why: str
    fix: str


@dataclass(frozen=True)
class Verdict:
    doubts: Sequence[Doubt] = ()
    ending: str = ""  # Why training stopped.
    error_notes: Sequence[str] = ()  # Why standard errors are missing, or need caution.


def judge(result: Result, findings: Sequence[Diagnostic], loss: str) -> Verdict:
    """`loss` is the name of the run's loss."""
    doubts = doubts_from(findings)
    return Verdict(doubts, _ending(result), list(_error_notes(result, findings, loss, bool(doubts))))


def doubts_from(findings: Iterable[Diagnostic]) -> list[Doubt]:
    """One for each code, with errors first."""
    by_code: dict[Code, list[Diagnostic]] = {}
    for finding in sorted(findings, key=lambda each: each.severity != "error"):
        if finding.severity == "error" or (
            finding.severity == "warning" and finding.code not in LEAVE_RESULT_SOUND
        ):
            by_code.setdefault(finding.code, []).append(finding)
    return [
        Doubt(code, first.message + f" (And {len(rest)} more of this kind.)" * bool(rest), first.fix)
        for code, (first, *rest) in by_code.items()
    ]


def _ending(result: Result) -> str:
    if result.stop_reason is None:
        return ""
    if result.stop_reason == "nothing-to-train":
        return "There was nothing to train."
    why = _STOP_REASONS.get(result.stop_reason, result.stop_reason)
    ending = f"Training {'converged' if result.converged else 'did not converge'}: {why}."
    if (result.starts or 1) == 1 or not result.starts_at_best:
        return ending
    return f"{ending} {result.starts_at_best} of {result.starts} starts reached the lowest loss."


def _error_notes(result: Result, findings: Sequence[Diagnostic], loss: str, in_doubt: bool) -> Iterator[str]:
    codes = {finding.code for finding in findings}
    given = [entry["stderr"] is not None for entry in result.parameters.values()]
    if not all(given):
        yield _why_missing(result, codes, loss, some_given=any(given))
    if any(given) and Code.CORRELATED_RESIDUALS in codes:
        yield "Caution: the residuals are correlated, so the standard errors are probably too small."
    if any(given) and in_doubt:
        yield "Caution: the standard errors do not allow for the doubts about this result."


def _why_missing(result: Result, codes: set[Code], loss: str, some_given: bool) -> str:
    if loss not in LOSSES_WITH_ERRORS:
        return f"Standard errors are given for the losses mse, log and likelihood, and this one is {loss}."
    if not some_given and (
        result.status == "failed" or result.converged is False or Code.NOT_CONVERGED in codes
    ):
        return "Standard errors are withheld, since training did not end at a minimum."
    if Code.NOT_CHECKED in codes:
        return "There are no standard errors, since the fit could not be linearised (not-checked)."
    if causes := [f"{text} ({code.value})" for code, text in _NO_ERROR_FOR.items() if code in codes]:
        return f"A parameter has no standard error if it {' or '.join(causes)}."
    if not some_given and Code.POOR_FIT in codes:
        return "Standard errors are withheld, since the model does not fit the data."
    if some_given:
        return "A parameter has no standard error if the data do not determine it."
    return (
        "There are no standard errors. They need a minimum, parameters that change the fit, more "
        "measurements than trained values, and a Jacobian that fits in memory."
    )
