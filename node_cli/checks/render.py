"""A finding as plain text for a terminal, with the line of source that it is about."""

from __future__ import annotations

import linecache
import re
import textwrap

from node_cli.checks.stack import short_path
from node_cli.diagnostic import Diagnostic

WIDTH = 80


def render(finding: Diagnostic, width: int = WIDTH) -> str:
    lines = _wrap(f"{finding.severity}[{finding.code.value}]: ", finding.message, 2, width)
    gutter = " " * max(len(str(finding.line or "")), 2)
    if place := _place(finding):
        lines.append(f"{gutter}--> {place}")
    if source := _source(finding, width - len(gutter) - 3):
        lines.append(f"{finding.line:>{len(gutter)}} | {source}")
        if marks := _underline(source, finding.tensor):
            lines.append(f"{gutter} | {marks}")
    for label, text in (("during", _circumstances(finding)), ("made", _made(finding)), ("fix", finding.fix)):
        if text:
            lines += _wrap(f"{gutter} = {label}: ", text, len(gutter) + 3, width)
    return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Control characters in a user's text must not reach the terminal as commands."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def _wrap(label: str, text: str, indent: int, width: int) -> list[str]:
    """Words stay whole, so that a path or a command can be copied."""
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    first, *rest = (label + text).splitlines()
    return [line for part in (first, *(" " * indent + more for more in rest)) for line in wrapper.wrap(part)]


def _place(finding: Diagnostic) -> str:
    location = short_path(finding.file) if finding.file else None
    if location and finding.line:
        location += f":{finding.line}"
    return ", ".join(filter(None, (location, finding.key)))


def _source(finding: Diagnostic, width: int) -> str:
    if not (finding.file and finding.line):
        return ""
    linecache.checkcache(finding.file)
    source = printable(linecache.getline(finding.file, finding.line).strip().expandtabs(4))
    return source if len(source) <= width else source[: width - 3] + "..."


def _underline(source: str, name: str | None) -> str:
    if not name:
        return ""
    found = re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", source.partition("  #")[0])
    return " " * found.start() + "^" * len(name) if found else ""


def _circumstances(finding: Diagnostic) -> str:
    parts = (
        finding.operation,
        finding.phase and f"{finding.phase} pass",
        finding.trajectory is not None and f"trajectory {finding.trajectory}",
        finding.t is not None and f"t = {finding.t:.10g}",
    )
    return ", ".join(part for part in parts if part)


def _made(finding: Diagnostic) -> str:
    if not finding.created or finding.created == f"{finding.file}:{finding.line}":
        return ""
    return f"{finding.tensor or 'the tensor'}, at {short_path(finding.created)}"
