"""The user's starts on all the cores, with the very result of taking them in turn.

A copy of the process takes a start ahead of time, and sends its rows and its state. When the trainer comes
to that start, it takes them over as a resume would, and carries on from there by its own code.
"""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from node_cli import interrupt
from node_cli.diagnostic import Diagnostic
from node_cli.forks import Forks, most_copies
from node_cli.training.cost import HEAVY_ALGEBRA
from node_cli.training.loop import Trainer
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.planner import Route
from node_cli.training.position import Position, Row
from node_cli.training.stages import Stage

_SECONDS_BETWEEN_REPORTS, _SECONDS_BETWEEN_LOOKS = 1.0, 0.005


class _Report(NamedTuple):
    rows: list[Row]  # Since the last report. Steps count from the start's beginning.
    state: dict[str, Any]


@interrupt.unbroken
def run_starts(trainer: Trainer) -> Generator[Row, None, None]:
    """As `trainer.run()`, but the trainer may be some steps ahead of the row that has just been given."""
    if not _suits(trainer):
        yield from trainer.run()
        return
    trainer.ahead = ahead = _Ahead(trainer, torch.get_num_threads())
    try:
        # Torch's sums depend on its threads, so it has one whoever takes a step.
        with trainer.tasks.backend.torch_threads_for(light=True):
            for row in trainer.run():
                yield row
                ahead.look()
    finally:
        trainer.ahead = None
        ahead.close()


def _suits(trainer: Trainer) -> bool:
    """Heavy linear algebra uses the cores already."""
    config = trainer.config
    if config.starts < 2 or config.steps == 0 or trainer.effects or not trainer.tasks.backend.can_fork:
        return False
    return trainer.stages[-1].optimizer != "lm" or trainer.final_task.workload.algebra < HEAVY_ALGEBRA


class _Ahead:
    def __init__(self, trainer: Trainer, cores: int) -> None:
        self.trainer, self.cores, self.copies = trainer, cores, most_copies(cores)
        self.forks: Forks[_Report] | None = None
        self.stages: tuple[Stage, ...] = ()  # Those that the copies begin each start with.
        self.seen: int | None = None  # The last start that the trainer has come to.
        self.next_look = 0.0

    def rows(self) -> Iterator[Row]:
        trainer, at = self.trainer, self.trainer.at
        if at.start == self.seen or at.further or not self.copies:
            return
        self.seen = at.start
        if self.forks is None or trainer.stages != self.stages:
            self.begin()
            return
        self.forks.grow_to(self.copies)  # This process only waits from now on.
        before, best = replace(at), trainer.best
        while reports := self.forks.take(before.start):
            _take_over(trainer, reports[-1].state, before, best)
            for report in reports:
                yield from (row._replace(step=before.step + row.step) for row in report.rows)

    def begin(self) -> None:
        """The trainer takes its present start itself, while copies take the later ones."""
        self.close()
        trainer, self.stages = self.trainer, self.trainer.later_stages
        threads = max(1, self.cores // min(self.copies, trainer.config.starts))
        self.forks = Forks(self.reports, range(trainer.at.start + 1, trainer.config.starts), threads)
        self.forks.grow_to(self.copies - 1)

    def look(self) -> None:
        if self.forks is not None and (now := time.monotonic()) >= self.next_look:
            self.next_look = now + _SECONDS_BETWEEN_LOOKS
            self.forks.collect()

    def close(self) -> None:
        if self.forks is not None:
            self.forks.close()

    def reports(self, start: int) -> Iterator[_Report]:
        """In a copy. It stops at a failure or an error, which the trainer then meets for itself."""
        alone, rows = _OneStart(self.trainer, start, self.stages), []
        due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        try:
            for row in alone.run():
                rows.append(row._replace(metrics=dict(row.metrics)))  # The default does not pickle.
                if time.monotonic() >= due:
                    yield _Report(rows, alone.state())
                    rows, due = [], time.monotonic() + _SECONDS_BETWEEN_REPORTS
        except (Stuck, _ConcernsTheOthers):
            pass
        yield _Report(rows, alone.state())


class _ConcernsTheOthers(Exception):
    pass


class _OneStart(Trainer):
    """It knows nothing of the other starts, and stops short of whatever would need them."""

    def __init__(self, trainer: Trainer, start: int, stages: tuple[Stage, ...]) -> None:
        super().__init__(trainer.planner, trainer.config, trainer.seed, trainer.automatic)
        self.at, self.route = Position(start=start), Route(stages, trainer.scattered(start))
        self.optimizer = self.begin(self.stage, self.route.first)

    def next_start(self, failed: bool = False) -> bool:
        return False

    def recover(self, stuck: Stuck) -> bool:
        return self.stage.warm_up and super().recover(stuck)

    def score_again(self) -> None:
        raise _ConcernsTheOthers


def _take_over(trainer: Trainer, state: dict[str, Any], before: Position, best: torch.Tensor | None) -> None:
    """`before` and `best` are the trainer's own, from when it came to this start."""
    at, route = Position(**state["position"]), Route.from_state(state["route"], trainer.route.first)
    stage = route.stages[at.stage]
    optimizer = stage.build(trainer.planner.task(stage), state["optimizer"]["x"])
    optimizer.load_state(state["optimizer"])
    at.step, at.refused, at.failed_starts = (
        before.step + at.step,
        before.refused + at.refused,
        before.failed_starts,
    )
    if not at.best < before.best:
        at.best, at.best_start, state["best"] = before.best, before.best_start, best
    trainer.at, trainer.route, trainer.optimizer, trainer.best = at, route, optimizer, state["best"]
    for finding in state["findings"]:
        trainer.findings.setdefault(finding["code"], Diagnostic.from_json(finding))
    trainer.on_stage()
