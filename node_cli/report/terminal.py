"""A run's terminal output: messages, progress and the final summary."""

import os
import shlex
import sys
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from node_cli.checks.render import WIDTH, printable, render
from node_cli.checks.stack import short_path
from node_cli.diagnostic import Diagnostic
from node_cli.report import digest
from node_cli.report.progress import Bar, Lines, TrainingProgress
from node_cli.report.streams import Stream
from node_cli.report.verdict import Verdict
from node_cli.runs.result import Result
from node_cli.training.intervals import Profile
from node_cli.training.position import Row
from node_cli.training.stages import Stage

_MOST_ROWS, _REFUSED = 24, 2
_PLAIN, _BOLD, _RED, _GREEN, _YELLOW, _CYAN = "", "1", "1;31", "1;32", "1;33", "1;36"
_COLOURS = {"error": _RED, "warning": _YELLOW, "advice": _CYAN}

Line = tuple[str, str]  # Its text and its style.


class Terminal:
    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self._display: Bar | Lines | None = None

    def say(self, line: str) -> None:
        self._write(sys.stdout, printable(line))

    def finding(self, finding: Diagnostic) -> None:
        label, colon, rest = render(finding).partition(":")
        self._write(sys.stderr, _styled(sys.stderr, label, _COLOURS[finding.severity]) + colon + rest)

    def begin(self, stages: Sequence[Stage], steps: int | None, starts: int) -> None:
        """Training is about to start."""
        self.end()
        if not self.quiet and steps != 0:
            tracker = TrainingProgress(stages, steps, starts)
            self._display = Bar(tracker) if _interactive(sys.stdout) else Lines(tracker, self.say)

    def replan(self, stages: Sequence[Stage], starts: int) -> None:
        if self._display is not None:
            self._display.tracker.stages, self._display.tracker.starts = stages, starts

    def progress(self, row: Row, seconds: float) -> None:
        """Called a few times a second, with the latest step."""
        if self._display is not None:
            self._display.show(row, seconds)

    def end(self) -> None:
        """Training is over, for whatever reason."""
        display, self._display = self._display, None
        if display is not None:
            display.close()

    def summary(self, result: Result, verdict: Verdict | None = None) -> None:
        self.end()
        if result.exit_status != _REFUSED:
            completed = result.status == "completed"
            lines = _completed(result, verdict or Verdict()) if completed else _cut_short(result)
            styled = (_styled(sys.stdout, printable(text), style) for text, style in lines)
            self._write(sys.stdout, "\n" + "\n".join(styled))

    def _write(self, file: TextIO | None, text: str) -> None:
        if not self.quiet:
            Stream(file).write(text + "\n")


def _interactive(file: TextIO | None) -> bool:
    return Stream(file).isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def _styled(file: TextIO | None, text: str, style: str) -> str:
    coloured = style and _interactive(file) and not os.environ.get("NO_COLOR")
    return f"\x1b[{style}m{text}\x1b[0m" if coloured else text


def _completed(result: Result, verdict: Verdict) -> Iterator[Line]:
    steps = f" {digest.counted(result.steps, 'step')}" if result.steps else ""
    loss = "" if result.loss is None else f": {digest.losses(result)}"
    colour = _YELLOW if verdict.doubts or result.exit_status else _GREEN
    yield f"Completed{steps} in {digest.duration(result.seconds)}{loss}", colour
    yield from _wrapped(verdict.ending)
    yield from _wrapped(", ".join(f"{name} {text}" for name, text in digest.criteria(result).items()))
    parameters, errors = digest.parameter_tables(result), digest.error_table(result)
    for table in parameters:
        yield from _aligned(table)
    for note in verdict.error_notes:
        yield from _wrapped(note, 2)
    if errors:
        yield from _aligned(errors)
    if parameters or errors:
        yield "", _PLAIN
    if result.outcomes:
        yield f"Outcomes: {digest.outcomes(result)}", _PLAIN
    yield from _files(result, "report.html", "diagnostics.md")
    yield from _doubts(verdict)
    if result.reason:
        yield "", _PLAIN
        yield from _wrapped(f"Exit status {result.exit_status}: {result.reason}", style=_RED)


def _doubts(verdict: Verdict) -> Iterator[Line]:
    if verdict.doubts:
        yield "", _PLAIN
        yield "This result is in doubt.", _YELLOW
    for doubt in verdict.doubts:
        yield from _wrapped(f"{doubt.code.value}: {doubt.why}", 2, hanging=2)
        yield from _wrapped(doubt.fix and f"Try: {doubt.fix}", 4)


def _wrapped(text: str, indent: int = 0, hanging: int = 0, style: str = _PLAIN) -> Iterator[Line]:
    """Words stay whole, so that a key or a command can be copied."""
    wrapper = textwrap.TextWrapper(
        WIDTH, " " * indent, " " * (indent + hanging), break_long_words=False, break_on_hyphens=False
    )
    return ((line, style) for line in wrapper.wrap(text))


def profile_lines(profile: Profile) -> list[str]:
    rows = [
        [
            name,
            digest.number(each.value, 5),
            *("open" if x is None else digest.number(x, 5) for x in (each.low, each.high)),
        ]
        for name, each in profile.parameters.items()
    ]
    lines = [(f"Intervals at {100 * profile.level:g}%, from the profile likelihood:", _PLAIN)]
    lines += _aligned(digest.Table(["parameter", "value", "low", "high"], rows), most=len(rows))
    notes = [f"{name}: {each.note}" for name, each in profile.parameters.items() if each.note]
    if profile.found_better_fit:
        notes.append(
            f"These are about a better fit than the run's, by {profile.gain:.3g} in deviance. "
            "Train again from the values above."
        )
    lines += [("", _PLAIN)] * bool(notes) + [line for note in notes for line in _wrapped(note, 0, 2)]
    return [text for text, _ in lines]


def _cut_short(result: Result) -> Iterator[Line]:
    """The reason for a failure has been shown already, as a finding."""
    after = f" after {digest.counted(result.steps, 'step')}" if result.steps else ""
    interrupted = result.status == "interrupted"
    yield (f"Interrupted{after}.", _YELLOW) if interrupted else (f"Failed{after}.", _RED)
    yield from _files(result, *(() if interrupted else ("diagnostics.md",)))
    if (interrupted or result.steps) and (Path(result.folder) / "checkpoints" / "last.pt").exists():
        command = f"node-train {shlex.quote(f'resume={short_path(result.folder)}')}"
        yield f"To carry on{'' if interrupted else ' from the last checkpoint'}: {command}", _PLAIN


def _files(result: Result, *names: str) -> Iterator[Line]:
    yield f"Files are in {short_path(result.folder)}", _PLAIN
    for path in [path for name in names if (path := Path(result.folder) / name).exists()][:1]:
        yield f"Start with {short_path(str(path))}", _PLAIN


def _aligned(table: digest.Table, most: int = _MOST_ROWS) -> Iterator[Line]:
    yield "", _PLAIN
    rows = [[printable(cell) for cell in row] for row in (table.head, *table.rows[:most])]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for index, (name, *values) in enumerate(rows):
        cells = [value.rjust(width) for value, width in zip(values, widths[1:], strict=True)]
        text = "   ".join([name + " " * (widths[0] - _width(name)), *cells])
        yield f"  {text}", _PLAIN if index else _BOLD
    if len(table.rows) > most:
        yield f"  and {len(table.rows) - most:,} more, in result.json", _PLAIN


def _width(text: str) -> int:
    """In a terminal's cells."""
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))
