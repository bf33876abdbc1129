"""loss.csv, written in batches, and cut back to a checkpoint's step when a run resumes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from node_cli.runs.files import write_failed

COLUMNS = (
    "step",
    "stage",
    "loss",
    "seconds",
    "validation_loss",
    "gradient_norm",
    "solver_steps",
    "rejected_steps",
    "start",
)
_HEADER = ",".join(COLUMNS).encode() + b"\n"


class LossLog:
    def __init__(self, path: Path, steps: int = 0) -> None:
        """Keeps the rows of the first `steps` steps. The file is not touched before the first flush."""
        self.path = path
        self.length, self.kept = _prefix(path, steps) if steps else (0, 0)  # In bytes, and in rows.
        self.waiting: list[tuple[Any, float]] = []

    def add(self, row: Sequence[Any], seconds: float) -> None:
        """`row` has the columns other than the seconds."""
        self.waiting.append((row, seconds))

    def flush(self, durable: bool = False) -> None:
        """If this fails the rows stay in `waiting`, and the next flush overwrites any partial write."""
        lines = [
            f"{step},{stage},{loss!r},{seconds:.6f},{'' if validation is None else validation},"
            f"{norm:.6g},{taken},{rejected},{start}\n"
            for (step, stage, loss, validation, norm, taken, rejected, start), seconds in self.waiting
        ]
        text = (b"" if self.length else _HEADER) + "".join(lines).encode()
        try:
            with self.path.open("ab") as file:
                file.truncate(self.length)
                file.write(text)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise write_failed(self.path, error) from error
        self.waiting, self.length = [], self.length + len(text)


def _prefix(path: Path, steps: int) -> tuple[int, int]:
    """The length in bytes (with the header) and in rows of the file's valid part, up to step `steps`."""
    if not path.is_file():
        return 0, 0
    with path.open("rb") as file:
        header = file.readline()
        if header.rstrip() != _HEADER.rstrip() or not header.endswith(b"\n"):
            return 0, 0
        length, rows, last = len(header), 0, 0
        for line in file:
            step = line.partition(b",")[0]
            if not (line.endswith(b"\n") and step.isdigit() and last < int(step) <= steps):
                break
            length, rows, last = length + len(line), rows + 1, int(step)
    return length, rows
