"""loss.csv, written in batches, and cut back to a checkpoint's step when a run resumes."""

import csv
import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from node_cli.runs.files import replacing, write_failed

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
VALIDATION_PREFIX = "validation_"  # Of a metric on the validation items.
OnStep = Callable[[dict[str, Any]], object]


class LossLog:
    """A column is added for each metric when it first occurs."""

    def __init__(self, path: Path, steps: int = 0) -> None:
        """Keeps the rows of the first `steps` steps. The file is not touched before the first flush."""
        self.path = path
        self.length, self.kept, self.metrics = _prefix(path, steps) if steps else (0, 0, [])  # Bytes, rows.
        self.written = len(self.metrics)  # How many of them the file's header has.
        self.waiting: list[tuple[Any, float]] = []

    def add(self, row: Sequence[Any], seconds: float) -> None:
        """`row` has the columns other than the seconds, and then a mapping of metrics."""
        self.waiting.append((row, seconds))
        if row[-1]:
            self.metrics += [name for name in row[-1] if name not in self.metrics]

    def latest(self) -> dict[str, Any]:
        """The row that was last added, as the file will have it. An empty cell is None."""
        cells = self._line(*self.waiting[-1]).rstrip().split(",")
        numbers = (int(cell) if cell.isdigit() else float(cell) if cell else None for cell in cells)
        row = dict(zip((*COLUMNS, *self.metrics), numbers, strict=True))
        return row | {"gradient_norm": float(cells[COLUMNS.index("gradient_norm")])}

    def flush(self, durable: bool = False) -> None:
        """If this fails the rows stay in `waiting`, and the next flush overwrites any partial write."""
        lines = "".join([self._line(row, seconds) for row, seconds in self.waiting])
        text = (b"" if self.length else self._header()) + lines.encode()
        try:
            if self.length and self.written < len(self.metrics):
                self._widen()
            with self.path.open("ab") as file:
                file.truncate(self.length)
                file.write(text)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise write_failed(self.path, error) from error
        self.waiting, self.length, self.written = [], self.length + len(text), len(self.metrics)

    def _line(self, row: Sequence[Any], seconds: float) -> str:
        step, stage, loss, validation, norm, taken, rejected, start, metrics = row
        more = "".join([f",{metrics.get(name, '')}" for name in self.metrics])
        return (
            f"{step},{stage},{loss!r},{seconds:.6f},{'' if validation is None else validation},"
            f"{norm:.6g},{taken},{rejected},{start}{more}\n"
        )

    def _header(self) -> bytes:
        csv.writer(text := io.StringIO(), lineterminator="\n").writerow([*COLUMNS, *self.metrics])
        return text.getvalue().encode()

    def _widen(self) -> None:
        rows = self.path.read_bytes()[: self.length].partition(b"\n")[2]
        text = self._header() + rows.replace(b"\n", b"," * (len(self.metrics) - self.written) + b"\n")
        with replacing(self.path, durable=True) as file:
            file.write(text)
        self.length, self.written = len(text), len(self.metrics)


def _prefix(path: Path, steps: int) -> tuple[int, int, list[str]]:
    """The file's valid part up to step `steps`: its bytes (with the header), its rows, and its metrics."""
    if not path.is_file():
        return 0, 0, []
    with path.open("rb") as file:
        header = file.readline()
        names = next(csv.reader([header.decode(errors="replace").rstrip("\r\n")]), [])
        if tuple(names[: len(COLUMNS)]) != COLUMNS or not header.endswith(b"\n"):
            return 0, 0, []
        length, rows, last = len(header), 0, 0
        for line in file:
            step = line.partition(b",")[0]
            if not (line.endswith(b"\n") and step.isdigit() and last < int(step) <= steps):
                break
            length, rows, last = length + len(line), rows + 1, int(step)
    return length, rows, names[len(COLUMNS) :]
