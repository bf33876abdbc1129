"""loss.csv, written in batches, and cut back to a checkpoint's length when a run resumes."""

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


class LossLog:
    def __init__(self, path: Path, length: int = 0) -> None:
        """Keeps the first `length` bytes of what is there."""
        self.path, self.length = path, length
        self.waiting: list[tuple[Sequence[Any], float]] = []
        self.flush()

    def add(self, row: Sequence[Any], seconds: float) -> None:
        """`row` has the columns other than the seconds."""
        self.waiting.append((row, seconds))

    def flush(self, durable: bool = False) -> int:
        """Returns the file's length."""
        text = "" if self.length else ",".join(COLUMNS) + "\n"
        text += "".join(
            [
                f"{step},{stage},{loss!r},{seconds:.6f},{'' if held is None else held},{norm:.6g},{taken},{rejected},{start}\n"
                for (step, stage, loss, held, norm, taken, rejected, start), seconds in self.waiting
            ]
        )
        try:
            with self.path.open("ab") as file:
                file.truncate(self.length)
                file.write(text.encode())
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise write_failed(self.path, error) from error
        self.waiting, self.length = [], self.length + len(text)
        return self.length
