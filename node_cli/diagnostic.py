"""A finding that says what is wrong, where, and how to fix it, and the one exception that carries it."""

from __future__ import annotations

import difflib
import errno
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, Literal

Severity = Literal["error", "warning", "advice"]
Phase = Literal["forward", "backward"]


class Code(StrEnum):
    """Every kind of finding. Each has an entry in docs/diagnostics.md and a test that triggers it."""

    BAD_CONFIG = "bad-config"
    BAD_DATA = "bad-data"
    BAD_RUN = "bad-run"
    UNSUPPORTED_IMPORT = "unsupported-import"
    SIMILAR_IDS = "similar-ids"
    UNUSED_DOSING = "unused-dosing"
    MIXED_SERIES = "mixed-series"
    MIXED_UNITS = "mixed-units"
    AMBIGUOUS_TIME = "ambiguous-time"
    DEVICE_UNAVAILABLE = "device-unavailable"
    DEVICE_MISMATCH = "device-mismatch"
    UNSUPPORTED_DTYPE = "unsupported-dtype"
    HOST_SYNC = "host-sync"
    NON_FINITE = "non-finite"
    NO_GRADIENT = "no-gradient"
    WRONG_GRADIENT = "wrong-gradient"
    ADJOINT_DRIFT = "adjoint-drift"
    STIFF = "stiff"
    SOLVER_FAILED = "solver-failed"
    NO_STEADY_STATE = "no-steady-state"
    COARSE_STEP = "coarse-step"
    INACCURATE_SOLVE = "inaccurate-solve"
    UNTRACKED_JUMP = "untracked-jump"
    ROOT_AT_ZERO = "root-at-zero"
    RANDOM_FIELD = "random-field"
    WRITES_TO_INPUT = "writes-to-input"
    TOLERANCE_TOO_FINE = "tolerance-too-fine"
    TOO_SMALL_FOR_GPU = "too-small-for-gpu"
    ENGINE_FALLBACK = "engine-fallback"
    CHECK_SKIPPED = "check-skipped"
    USER_EXCEPTION = "user-exception"
    POOR_FIT = "poor-fit"
    NOT_CONVERGED = "not-converged"
    CORRELATED_RESIDUALS = "correlated-residuals"
    UNEQUAL_NOISE = "unequal-noise"
    IGNORED_MEMBER = "ignored-member"
    BATCH_METRIC = "batch-metric"
    BROADCAST_LOSS = "broadcast-loss"
    WRONG_NOISE = "wrong-noise"
    SHORT_HORIZON = "short-horizon"
    FEW_SAMPLES = "few-samples"
    LATE_START = "late-start"
    NOISY_START = "noisy-start"
    NOT_IDENTIFIABLE = "not-identifiable"
    NOT_CHECKED = "not-checked"
    AT_BOUND = "at-bound"
    DAMAGED_CHECKPOINT = "damaged-checkpoint"
    OUT_OF_MEMORY = "out-of-memory"
    WRITE_FAILED = "write-failed"
    INTERNAL_ERROR = "internal-error"


# Faults in the user's input, found before anything runs. They end with exit status 2.
BAD_INPUT = frozenset(
    {Code.BAD_CONFIG, Code.BAD_DATA, Code.BAD_RUN, Code.UNSUPPORTED_IMPORT, Code.DEVICE_UNAVAILABLE}
)


# With the names that zig gives them.
_NO_ROOM = {errno.ENOSPC: ("NoSpaceLeft",), errno.EDQUOT: ("DiskQuota", "quota exceeded")}


@dataclass(frozen=True)
class FailedSolve:
    status: int  # A negative `ode.solution.Status`, which this layer cannot import.


@dataclass(frozen=True)
class MissingColumn:
    name: str  # As the config or the model refers to it.


@dataclass(frozen=True)
class EmptyColumn:
    name: str


Cause = FailedSolve | MissingColumn | EmptyColumn


@dataclass(frozen=True)
class Diagnostic:
    code: Code
    message: str
    fix: str = ""
    severity: Severity = "error"
    file: str | None = None
    line: int | None = None
    key: str | None = None  # A dotted config key; the config layer looks up its file and line.
    operation: str | None = None
    tensor: str | None = None
    created: str | None = None  # Where that tensor was made, as file:line.
    phase: Phase | None = None
    t: float | None = None
    trajectory: str | None = None
    # For code that handles the finding. It is not saved, so a finding equals its copy read from a file.
    cause: Cause | None = field(default=None, compare=False, repr=False)

    @property
    def place(self) -> str:
        location = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return ", ".join(part for part in (location, self.key) if part)

    def as_json(self) -> dict[str, Any]:
        saved = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "cause"}
        return saved | {"code": self.code.value}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Diagnostic:
        return cls(**{**data, "code": Code(data["code"])})

    def __str__(self) -> str:
        lines = [f"{self.severity}[{self.code.value}]: {self.message}"]
        if self.place:
            lines.append(f"  at: {self.place}")
        if self.fix:
            lines.append(f"  fix: {self.fix}")
        return "\n".join(lines)


class DiagnosticError(Exception):
    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.diagnostic = diagnostic

    @property
    def exit_status(self) -> int:
        return 2 if self.diagnostic.code in BAD_INPUT else 1


def bad_config(key: str | None, message: str, fix: str = "") -> DiagnosticError:
    return DiagnosticError(Diagnostic(Code.BAD_CONFIG, message, fix, key=key))


def bad_data(
    message: str, fix: str = "", file: str | None = None, line: int | None = None, cause: Cause | None = None
) -> DiagnosticError:
    return DiagnosticError(Diagnostic(Code.BAD_DATA, message, fix, file=file, line=line, cause=cause))


def lack_of_room(error: BaseException | str) -> str | None:
    """The system's words for a full disk or quota, if that is behind an exception or a program's output."""
    for number, spellings in _NO_ROOM.items():
        words = os.strerror(number)
        if isinstance(error, str) and any(each.lower() in error.lower() for each in (words, *spellings)):
            return words
        if isinstance(error, OSError) and error.errno == number:
            return words
    if isinstance(error, FileNotFoundError) and str(error.strerror).startswith("No usable temporary"):
        return "No temporary folder has room"  # `tempfile` keeps the reason to itself.
    return None


def write_failure(error: BaseException) -> Diagnostic | None:
    """The finding for a full disk or quota that a library, or standard output, ran into."""
    if not (words := lack_of_room(error)):
        return None
    file = getattr(error, "filename", None)
    fix = "Free some space where the output goes, or for temporary files set TMPDIR."
    return Diagnostic(Code.WRITE_FAILED, f"Could not write: {words}.", fix, file=file and str(file))


def closest_match(name: str, valid: Iterable[str]) -> str | None:
    """The valid name most similar to `name`, ignoring case, or None if none is similar."""
    by_lower_case = {choice.lower(): choice for choice in reversed(list(valid))}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(name: str, valid: Iterable[str]) -> str:
    """A fix for a misspelt name: the nearest valid one, or else the choices."""
    choices = list(dict.fromkeys(valid))
    if (nearest := closest_match(name, choices)) is not None:
        return f"Did you mean '{nearest}'?"
    if not choices:
        return "There is nothing to choose from here."
    return f"Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else ''}."


def summarised(names: Sequence[str], most: int = 8) -> str:
    """For a message. A model may have thousands of states or parameters."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
