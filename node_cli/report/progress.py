"""How far training has come: as lines for a log, or as a live display."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, cast

from node_cli.phases import duration, gap_after
from node_cli.report.digest import number
from node_cli.report.streams import Stream
from node_cli.training.position import Row
from node_cli.training.stages import Stage


@dataclass
class TrainingProgress:
    """The present start's stages, and the position in them as inferred from the rows seen so far."""

    stages: Sequence[Stage]
    steps: int | None
    starts: int
    position: tuple[int, int] = (1, 1)  # The start and the stage.
    first_step: int = 0  # The steps taken before that stage began.
    first_of_start: int = 0  # The steps taken before that start began.
    validation_loss: float | None = None
    first_seen: tuple[int, float] | None = None  # The earliest step seen of this stage, and when it ended.

    def update(self, row: Row, seconds: float) -> None:
        if self.first_seen is None or (row.start, row.stage) != self.position:
            self.first_seen = row.step, seconds
        if (row.start, row.stage) != self.position:
            self.first_of_start = self.first_of_start if row.start == self.position[0] else row.step - 1
            self.position, self.first_step = (row.start, row.stage), row.step - 1
        if row.validation_loss is not None:
            self.validation_loss = row.validation_loss

    def fraction_done(self, row: Row) -> float:
        """A lower bound, since a stage may converge early."""
        if self.steps:
            within = (row.step - self.first_of_start) / self.steps
        else:
            lengths = [stage.steps for stage in self.stages]
            taken = min(row.step - self.first_step, lengths[row.stage - 1])
            within = (sum(lengths[: row.stage - 1]) + taken) / sum(lengths)
        return (row.start - 1 + min(within, 1)) / self.starts

    def time_left(self, row: Row, seconds: float) -> str:
        """If every step that is planned is taken, at this stage's pace. Empty until that is known."""
        if self.first_seen is None or row.step <= self.first_seen[0]:
            return ""
        pace = (seconds - self.first_seen[1]) / (row.step - self.first_seen[0])
        if self.steps:
            steps = self.steps - row.step
        else:
            planned = self.starts * sum(stage.steps for stage in self.stages)
            steps = round(planned * (1 - self.fraction_done(row)))
        if steps <= 0:  # It has gone beyond the plan, so nothing is known.
            return ""
        sure = all(stage.first_order for stage in self.stages[row.stage - 1 :])
        return f"{'about' if sure else 'up to'} {duration(pace * steps)} left"

    def title(self, row: Row) -> str:
        start = f"start {row.start}/{self.starts}, " if self.starts > 1 else ""
        stage = f"stage {row.stage}/{len(self.stages)} " if len(self.stages) > 1 else ""
        return f"{start}{stage}{self.stages[row.stage - 1].optimizer}"

    def figures(self, row: Row) -> str:
        validation = "" if self.validation_loss is None else f"  validation {number(self.validation_loss)}"
        return f"step {row.step}  loss {number(row.loss)}{validation}"


class Lines:
    """A line when the stage changes, and others at gaps that widen, so that a long run's log stays short."""

    def __init__(self, tracker: TrainingProgress, say: Callable[[str], None]) -> None:
        self.tracker, self.say = tracker, say
        self.shown: tuple[int, int] | None = None
        self.due = 0.0

    def show(self, row: Row, seconds: float) -> None:
        self.tracker.update(row, seconds)
        if self.tracker.position != self.shown or seconds >= self.due:
            times = ", ".join(filter(None, [duration(seconds), self.tracker.time_left(row, seconds)]))
            self.say(f"{self.tracker.title(row)}: {self.tracker.figures(row)}  ({times})")
            self.shown = self.tracker.position
            self.due = seconds + gap_after(seconds)

    def close(self) -> None:
        pass


class Bar:
    """One line that is redrawn in place. Whatever is printed meanwhile appears above it."""

    def __init__(self, tracker: TrainingProgress) -> None:
        from rich import progress
        from rich.console import Console
        from rich.constrain import Constrain
        from rich.live import Live

        console = Console(file=cast(IO[str], Stream(sys.stdout)), markup=False, emoji=False, highlight=False)
        self.tracker = tracker
        self.display = progress.Progress(
            progress.SpinnerColumn("dots" if console.encoding.startswith("utf") else "line"),
            progress.TextColumn("{task.description}", style="bold", markup=False),
            progress.BarColumn(bar_width=24),
            progress.TextColumn("{task.fields[figures]}", markup=False),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[left]}", markup=False),
            console=console,
        )
        self.task = self.display.add_task("first step", total=1, figures="", left="")
        self.live = Live(
            # The terminal echoes ^C after the line. If that wrapped, the line could not be erased.
            get_renderable=lambda: Constrain(self.display.get_renderable(), max(1, console.width - 5)),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stderr=Stream(sys.stderr).isatty(),
        )
        self.live.start()

    def show(self, row: Row, seconds: float) -> None:
        tracker = self.tracker
        tracker.update(row, seconds)
        done = min(tracker.fraction_done(row), 0.999)  # At 1, rich would stop the clock.
        figures, left = tracker.figures(row), tracker.time_left(row, seconds)
        self.display.update(
            self.task, description=tracker.title(row), completed=done, figures=figures, left=left
        )

    def close(self) -> None:
        self.live.stop()
