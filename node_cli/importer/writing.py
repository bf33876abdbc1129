"""The experiment as YAML for a person to read, and its table as CSV."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from node_cli.expressions.parser import Node
from node_cli.expressions.trees import text
from node_cli.importer.experiment import Cell, Experiment, Table

EXPERIMENT, MEASUREMENTS = "experiment.yaml", "measurements.csv"
_WIDTH = 110
# What this project's reader, or one of YAML 1.1, takes for something other than text.
_NOT_TEXT = re.compile(r"(?i)true|false|null|yes|no|on|off|[-+.0-9_e]*[0-9][-+.0-9_e]*")
_WORD = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)


def experiment_text(experiment: Experiment, until: float) -> str:
    table = experiment.table
    # Most such models are stiff, and solver=auto would find that out anew in every solve.
    options = {"model": "equations", "dataset": "table", "loss": "likelihood", "solver": "stiff"}
    if table is None:
        options |= {"dataset": "scenarios", "loss": "objective"}
    lines = [*_heading(experiment), "defaults:", *(f"  - override /{k}: {v}" for k, v in options.items())]
    sections = {
        "dataset": {"until": until} if table is None else _dataset(table),
        "model": _model(experiment),
        "loss": {"minimize": 0.0} if table is None else {"noise": experiment.noise},
    }
    for title, section in sections.items():
        lines += ["", *_block(title, section, 0, experiment.comments)]
    return "\n".join(lines) + "\n"


def _heading(experiment: Experiment) -> Iterator[str]:
    paragraphs = [f"Imported from {Path(experiment.source.file).name}.", *experiment.notes]
    for paragraph in paragraphs:
        yield from (f"# {line}" for line in textwrap.wrap(_one_line(paragraph), _WIDTH - 2))


def _dataset(table: Table) -> dict[str, Any]:
    keys = {"path": MEASUREMENTS, "time": table.time, "trajectory": table.trajectory, "start": 0.0}
    roles = {"covariates": table.covariates, "inputs": table.inputs, "levels": table.levels}
    return keys | {key: value for key, value in roles.items() if value}


def _model(experiment: Experiment) -> dict[str, Any]:
    trained_first = sorted(experiment.parameters.items(), key=lambda item: not isinstance(item[1], dict))
    sections = {
        "states": experiment.states,
        "parameters": dict(trained_first),
        "define": experiment.define,
        "equations": experiment.equations,
        "steady_state": experiment.steady_state,
        "steady_state_where": experiment.steady_state_where,
        "events": experiment.events,
        "observe": experiment.observe,
    }
    return {key: value for key, value in sections.items() if value or (key, value) == ("steady_state", {})}


def _block(key: str, value: Any, depth: int, comments: Mapping[str, str]) -> Iterator[str]:
    start = f"{'  ' * depth}{_word(key)}:"
    comment = f"  # {_one_line(comments[key])[:200]}" if depth == 2 and key in comments else ""
    if isinstance(value, Node):
        yield _wrapped(f"{start} {_expression(value)}", depth) + comment
    elif isinstance(value, list):
        yield _wrapped(f"{start} {_flow(value)}", depth)
    elif not isinstance(value, dict) or not value or (depth > 1 and len(_flow(value)) < 1.5 * _WIDTH):
        yield f"{start} {_flow(value)}{comment}"
    else:
        yield start
        kept = comments if depth == 0 or key in ("states", "parameters", "define") else {}
        for inner, item in value.items():
            yield from _block(inner, item, depth + 1, kept)


def _wrapped(line: str, depth: int) -> str:
    """YAML joins the lines with a space. Each ends with an operator, so that none starts like a list."""
    lines = [""]
    for piece in re.split(r"(?<=[-+,]) ", line):
        if lines[-1] and len(lines[-1]) + len(piece) >= _WIDTH:
            lines.append("  " * (depth + 1) + piece)
        else:
            lines[-1] += f" {piece}" if lines[-1] else piece
    return "\n".join(lines)


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_word(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, Node):
        written = _expression(value)
        return json.dumps(written) if "," in written else written
    return _word(value) if isinstance(value, str) else _number(value)


def _expression(node: Node) -> str:
    if node.op == "number":
        return _number(node.value)
    return json.dumps(written) if _NOT_TEXT.fullmatch(written := text(node)) else written


def _word(word: str) -> str:
    return word if _WORD.fullmatch(word) and not _NOT_TEXT.fullmatch(word) else json.dumps(word)


def _number(value: float) -> str:
    """YAML 1.1 needs the point in 1.0e-05."""
    return re.sub(r"^(-?\d)e", r"\1.0e", repr(float(value)).removesuffix(".0"))


def _one_line(words: str) -> str:
    """Users' text must not end a comment."""
    return " ".join("".join(c if c.isprintable() else " " for c in words).split())


def table_text(table: Table) -> str:
    """Each text in it is an id or a number, so a spreadsheet runs none."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(table.columns)
    writer.writerows(map(_cell, row) for row in zip(*table.columns.values(), strict=True))
    return buffer.getvalue()


def _cell(cell: Cell) -> str:
    return "" if cell is None else cell if isinstance(cell, str) else repr(cell).removesuffix(".0")
