"""diagnostics.json and diagnostics.md: the device, the model's tensors, and every finding."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from node_cli.checks.render import printable, render
from node_cli.diagnostic import Diagnostic
from node_cli.notices import KernelBuilt
from node_cli.runs.files import FORMAT, write_json, write_text

SEVERITIES = ("error", "warning", "advice")
BLIND_SPOTS = (
    "the device's speed, memory and rounding, and faults in its drivers or kernels",
    "code behind a test such as `torch.cuda.is_available()`, which answers for this machine",
    "random generators on the device, pinned memory, streams and a second device",
    "sparse tensors, compiled extensions and work in other threads",
    "branches that the rehearsed steps did not take",
    "on `mps`, operations that exist but refuse some dtypes, shapes or versions of macOS",
)


def write_diagnostics(
    folder: Path,
    device: Mapping[str, Any],
    tensors: Sequence[Mapping[str, Any]],
    findings: Sequence[Diagnostic],
) -> None:
    """`device` has the keys `requested`, `used` and `rehearsed`. Errors are listed first."""
    ordered = sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
    content = {
        "format": FORMAT,
        "device": dict(device),
        "tensors": [dict(row) for row in tensors],
        "findings": [finding.as_json() for finding in ordered],
    }
    write_json(folder / "diagnostics.json", content)
    sections = ["# Diagnostics", *_device(device), *_findings(ordered), *_tensors(tensors)]
    write_text(folder / "diagnostics.md", "\n\n".join(sections) + "\n")


def kernel_summary(kernels: Sequence[KernelBuilt]) -> dict[str, Any]:
    """The most registers and spills of a job's CUDA kernels, the time to compile them all, and then each."""
    return {
        "architecture": kernels[0].architecture,
        "registers": max((each.registers for each in kernels if each.registers is not None), default=None),
        "spills": max((each.spills for each in kernels if each.spills is not None), default=None),
        "compile_seconds": sum(each.compile_seconds for each in kernels),
        "each": list(map(asdict, kernels)),
    }


def _device(device: Mapping[str, Any]) -> list[str]:
    requested, used = device.get("requested"), device.get("used")
    summary = f"Device requested: `{requested}`. Device used: `{used or 'none'}`."
    if not device.get("rehearsed") or requested == used:
        return [summary]
    caution = (
        f"**This was a rehearsal, not a run on `{requested}`.** The code ran on the CPU under that device's "
        "rules. A rehearsal cannot see:"
    )
    return [summary, caution, "\n".join(f"- {spot}" for spot in BLIND_SPOTS)]


def _findings(findings: Sequence[Diagnostic]) -> list[str]:
    counts = Counter(finding.severity for finding in findings)
    tally = f"Errors: {counts['error']}. Warnings: {counts['warning']}. Advice: {counts['advice']}."
    return ["## Findings", tally if findings else "None.", *(_block(render(found)) for found in findings)]


def _tensors(tensors: Sequence[Mapping[str, Any]]) -> list[str]:
    if not tensors:
        return []
    columns = ("name", "kind", "device", "dtype", "shape")
    rows = ([_cell(row.get(column, "")) for column in columns] for row in tensors)
    table = [columns, ["---"] * len(columns), *rows]
    return ["## Tensors", "\n".join(f"| {' | '.join(row)} |" for row in table)]


def _block(text: str) -> str:
    """A fence longer than any run of backticks in the text, which therefore cannot close it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _cell(value: object) -> str:
    return re.sub(r"[\\`*_<>|&!\[\]]", r"\\\g<0>", printable(str(value)))
