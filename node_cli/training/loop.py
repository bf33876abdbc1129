"""The training loop: starts, their stages, and their steps. Between steps its state is whole and can be saved."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from node_cli.data.dataset import TRAIN, VALIDATION
from node_cli.diagnostic import Diagnostic
from node_cli.ode.problem import Ints
from node_cli.training.config import TrainConfig
from node_cli.training.optimizers.optimizer import Optimizer, Progress, Stuck
from node_cli.training.stages import Stage
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.task import Task

_FIRST_ORDER_VALIDATION_GAP, _PATIENCE = 10, 30


class Row(NamedTuple):
    """A step, with the losses at the point where it began."""

    step: int
    stage: int
    loss: float
    validation_loss: float | None
    gradient_norm: float
    solver_steps: int
    rejected_steps: int
    start: int


@dataclass
class Position:
    start: int = 0
    stage: int = 0
    step: int = 0  # In all,
    start_step: int = 0  # in this start,
    stage_step: int = 0  # and in this stage.
    stale: int = 0  # Validations since this start's best.
    start_best: float = math.inf
    best: float = math.inf  # The validation loss of the best point, or else the best finished start's loss.
    refused: int = 0
    failed_starts: int = 0


class Trainer:
    def __init__(
        self, tasks: Tasks, stages: list[Stage], config: TrainConfig, seed: int, automatic: bool
    ) -> None:
        self.tasks, self.stages, self.config, self.seed = tasks, stages, config, seed
        self.variables, self.at = tasks.variables, Position()
        self.validation = tasks.get(VALIDATION) if tasks.dataset.has(VALIDATION) else None
        self.automatic = automatic
        self.findings: dict[str, Diagnostic] = {}
        self.first = self.variables.read()  # Where this start began.
        self.best: Tensor | None = None
        self.optimizer = self.begin(0, self.first)

    @property
    def stage(self) -> Stage:
        return self.stages[self.at.stage]

    @property
    def values(self) -> Tensor:
        return self.optimizer.x[: self.variables.size]

    def begin(self, index: int, values: Tensor) -> Optimizer:
        task = self.tasks.get(TRAIN, self.stages[index].segment)
        return self.stages[index].build(task, task.start_from(values))

    def run(self) -> Iterator[Row]:
        while self.variables.size:
            try:
                if not self.stage_is_over():
                    yield self.step()
                elif self.at.stage + 1 < len(self.stages) and not self.out_of_steps():
                    self.next_stage()
                elif self.at.start + 1 < self.config.starts and self.config.steps != 0:
                    self.next_start(self.candidate())
                else:
                    return
            except Stuck:
                if not self.recover():
                    raise

    def out_of_steps(self) -> bool:
        return self.config.steps is not None and self.at.start_step >= self.config.steps

    def stage_is_over(self) -> bool:
        open_ended = self.config.steps is not None and self.at.stage + 1 == len(self.stages)
        spent = self.out_of_steps() or (not open_ended and self.at.stage_step >= self.stage.steps)
        return spent or self.optimizer.converged or self.at.stale >= self.patience()

    def patience(self) -> float:
        """By default, steps of Adam or SGD that the user asked for are all taken."""
        return self.config.patience or (
            _PATIENCE if self.automatic or not self.stage.first_order else math.inf
        )

    def step(self) -> Row:
        at, stage, validation_loss = self.at, self.stage, None
        before = self.optimizer.x
        if self.validation and not (stage.first_order and at.stage_step % _FIRST_ORDER_VALIDATION_GAP):
            validation_loss = self.validation.value(self.values).loss
        progress: Progress = self.optimizer.step(self.minibatch() if stage.batch_size else None)
        at.step, at.start_step, at.stage_step = at.step + 1, at.start_step + 1, at.stage_step + 1
        if validation_loss is not None:
            self.note_validation(validation_loss, before[: self.variables.size])
        done = progress.evaluation
        for finding in done.findings:
            self.findings.setdefault(finding.code, finding)
        return Row(
            at.step,
            at.stage + 1,
            done.loss,
            validation_loss,
            progress.gradient_norm,
            done.accepted,
            done.rejected,
            at.start + 1,
        )

    def note_validation(self, loss: float, values: Tensor) -> None:
        at = self.at
        at.stale, at.start_best = (0, loss) if loss < at.start_best else (at.stale + 1, at.start_best)
        if loss < at.best:
            at.best, self.best = loss, values

    def minibatch(self) -> Ints | None:
        """A function of the position alone, so that a resumed run draws the same ones."""
        size, units, at = self.stage.batch_size, self.optimizer.task.units, self.at
        if size is None or size >= units:
            return None
        epoch, batch = divmod(at.stage_step, math.ceil(units / size))
        return np.sort(
            _shuffled(units, self.seed, at.start, at.stage, epoch)[batch * size : (batch + 1) * size]
        )

    def next_stage(self) -> None:
        index, values = self.at.stage + 1, self.optimizer.final()[: self.variables.size]
        if self.stage.warm_up and not self.stages[index].warm_up:  # Keep the warm-up only if it helped.
            task = self.tasks.get(TRAIN, self.stages[index].segment)
            values = min(
                (values, self.first), key=lambda x: _or_infinite(task.value(task.start_from(x)).loss)
            )
        self.enter(self.begin(index, values), index)

    def enter(self, optimizer: Optimizer, index: int) -> None:
        self.at.refused += self.optimizer.refused
        self.optimizer, self.at.stage, self.at.stage_step, self.at.stale = optimizer, index, 0, 0

    def next_start(self, candidate: tuple[float, Tensor] | None) -> None:
        first = self.variables.scattered(self.seed, self.at.start + 1)
        self.enter(self.begin(0, first), 0)
        if candidate is not None and candidate[0] < self.at.best:
            self.at.best, self.best = candidate
        self.first, self.at.start, self.at.start_step, self.at.start_best = (
            first,
            self.at.start + 1,
            0,
            math.inf,
        )

    def recover(self) -> bool:
        """A warm-up that cannot be solved is skipped, and so is one start among several."""
        if self.stage.warm_up:
            self.next_stage()
        elif self.at.start + 1 < self.config.starts:
            self.next_start(None)
            self.at.failed_starts += 1
        elif self.config.starts > 1 and self.best is not None:
            self.optimizer.converged = True
            self.at.failed_starts += 1
        else:
            return False
        return True

    def candidate(self) -> tuple[float, Tensor]:
        """The present point, with its validation loss or else its loss."""
        x = self.optimizer.final()
        if self.validation is not None:
            return _or_infinite(self.validation.value(x[: self.variables.size]).loss), x[
                : self.variables.size
            ]
        return _or_infinite(self.optimizer.task.value(x).loss) if self.config.starts > 1 else math.inf, x

    def outcome(self) -> tuple[Task, Tensor]:
        """The point to report, in the terms of the last stage's task. It changes no state."""
        score, x = self.candidate()
        x = self.best if self.best is not None and self.at.best <= score else x
        task = self.tasks.get(TRAIN, self.stages[-1].segment)
        whole = len(x) == len(task.space) and (task is self.optimizer.task or len(x) == self.variables.size)
        return task, x if whole else task.start_from(x[: self.variables.size])

    def state(self) -> dict[str, Any]:
        return {
            "position": dict(vars(self.at)),
            "stages": [(stage.optimizer, stage.segment) for stage in self.stages],
            "optimizer": self.optimizer.state(),
            "first": self.first.cpu().clone(),
            "best": None if self.best is None else self.best.cpu().clone(),
            "findings": [finding.as_json() for finding in self.findings.values()],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """If the stages have been changed, the new ones begin from the saved values."""
        self.at, like = Position(**state["position"]), self.first
        self.first, self.best = (
            state["first"].to(like),
            None if state["best"] is None else state["best"].to(like),
        )
        self.findings = {each["code"]: Diagnostic.from_json(each) for each in state["findings"]}
        saved, reached = state["optimizer"], self.at.stage + 1
        if state["stages"][:reached] == self.state()["stages"][:reached] and saved["x"].dtype == like.dtype:
            self.optimizer = self.stage.build(self.tasks.get(TRAIN, self.stage.segment), saved["x"].to(like))
            self.optimizer.load_state(saved)
        else:
            self.enter(self.begin(0, saved["x"][: self.variables.size].to(like)), 0)


@lru_cache(maxsize=1)
def _shuffled(count: int, *seed: int) -> Ints:
    return np.random.default_rng(seed).permutation(count)


def _or_infinite(loss: float) -> float:
    return loss if math.isfinite(loss) else math.inf
