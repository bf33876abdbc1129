"""The training loop: starts, their stages, and their steps. Between steps its state is whole."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from node_cli import interrupt
from node_cli.data.dataset import TRAIN, VALIDATION
from node_cli.diagnostic import Diagnostic
from node_cli.ode.problem import Ints
from node_cli.tensors import widened
from node_cli.training.config import TrainConfig
from node_cli.training.optimizers.optimizer import Optimizer, Stuck
from node_cli.training.stages import Stage
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.task import Task

_FIRST_ORDER_VALIDATION_GAP, _PATIENCE = 10, 30

# The trainer and its optimiser change their state only after these have returned.
interrupt.breakable_modules(
    "node_cli.training.tasks", "node_cli.training.least_squares", "node_cli.training.variables"
)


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
    abandoned: bool = False  # This start failed, and an earlier one stands in for it.


class Effects(Protocol):
    """What evaluating a model changes beside its result: random generators, and buffers."""

    def begin(self, *position: int) -> None:
        """Undo all since the last `keep`, and draw from here on as this position always does."""

    def keep(self) -> None: ...


class Trainer:
    def __init__(
        self, tasks: Tasks, stages: list[Stage], config: TrainConfig, seed: int, automatic: bool
    ) -> None:
        self.tasks, self.stages, self.config, self.seed = tasks, stages, config, seed
        self.variables, self.at = tasks.variables, Position()
        self.validation = tasks.get(VALIDATION) if tasks.dataset.has(VALIDATION) else None
        self.automatic = automatic
        self.effects: Effects | None = None
        self.findings: dict[str, Diagnostic] = {}
        self.first = self.variables.read()  # Where this start began.
        self.best: Tensor | None = None
        # The state when train.steps first cut a start short. A run with more steps would go on from there.
        self.fork: dict[str, Any] | None = None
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

    @interrupt.unbroken
    def run(self) -> Generator[Row, None, None]:
        while self.variables.size:
            try:
                if not self.stage_is_over():
                    with self.tasks.backend.torch_threads_for(self.stage.optimizer != "lm"):
                        while not self.stage_is_over():
                            yield self.step()
                elif self.has_next_stage():
                    self.next_stage()
                elif self.at.start + 1 < self.config.starts and self.config.steps != 0:
                    self.next_start(self.candidate())
                else:
                    return
            except Stuck:
                if not self.recover():
                    raise

    def prime(self, rank: int = 0) -> None:
        if self.effects is not None:
            self.effects.begin(self.at.step, self.at.start, self.at.stage, rank)

    def allowance(self, start: int) -> float:
        """A start's share of train.steps."""
        if self.config.steps is None:
            return math.inf
        each, spare = divmod(self.config.steps, self.config.starts)
        return each + (start < spare)

    def out_of_steps(self) -> bool:
        return self.at.start_step >= self.allowance(self.at.start)

    def has_next_stage(self) -> bool:
        return self.at.stage + 1 < len(self.stages) and not (self.out_of_steps() or self.at.abandoned)

    def stage_is_over(self) -> bool:
        open_ended = self.config.steps is not None and self.at.stage + 1 == len(self.stages)
        spent = self.out_of_steps() or (not open_ended and self.at.stage_step >= self.stage.steps)
        return spent or self.has_settled()

    def has_settled(self) -> bool:
        """Whether this stage would end here however many steps it had."""
        at = self.at
        return self.optimizer.converged or at.abandoned or (at.stale > 0 and at.stale >= self.patience())

    def patience(self) -> float:
        """By default, steps of Adam or SGD that the user asked for are all taken."""
        return self.config.patience or (
            _PATIENCE if self.automatic or not self.stage.first_order else math.inf
        )

    def step(self) -> Row:
        at, stage, optimizer, validation_loss = self.at, self.stage, self.optimizer, None
        before, refused = optimizer.x, optimizer.refused
        if self.effects is not None:
            self.prime(optimizer.task.ranks.rank)
        if self.validation and at.stage_step % self.validation_gap(self.validation) == 0:
            validation_loss = self.validate(before)
        progress = optimizer.step(self.minibatch() if stage.batch_size else None)
        if self.effects is not None:
            self.effects.keep()
        at.step, at.start_step, at.stage_step = at.step + 1, at.start_step + 1, at.stage_step + 1
        # Adam and SGD find out a step late that a point cannot be solved, so its validation does not count.
        if validation_loss is not None and not (stage.first_order and optimizer.refused > refused):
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

    def validation_gap(self, validation: Task) -> int:
        """Steps between validations, so that they never cost more than the steps do."""
        if not self.stage.first_order:
            return 1
        return max(
            _FIRST_ORDER_VALIDATION_GAP, validation.units // (self.stage.batch_size or validation.units)
        )

    def validate(self, x: Tensor) -> float:
        """The first rank answers for all, which must agree to the last bit on when to stop."""
        assert self.validation is not None
        ranks = self.tasks.backend.ranks
        loss = self.validation.value(x[: self.variables.size]).loss if ranks.rank == 0 else 0.0
        return loss if ranks.count == 1 else ranks.sum(widened(x[:0]).new_tensor(loss))[0].item()

    def note_validation(self, loss: float, values: Tensor) -> None:
        at = self.at
        if loss < at.start_best:
            at.stale, at.start_best = 0, loss
        elif at.start_best < math.inf:  # Until the held-out data can be solved at all, nothing is overfitted.
            at.stale += 1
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
        self.prime()
        index, values = self.at.stage + 1, self.optimizer.final()[: self.variables.size]
        if self.stage.warm_up and not self.stages[index].warm_up:
            task = self.tasks.get(TRAIN, self.stages[index].segment)
            warm, cold = (_or_infinite(task.value(task.start_from(x)).loss) for x in (values, self.first))
            # Undo only a warm-up that did clear harm: on chaos, even the true model has a high loss.
            values = self.first if warm > 4 * cold else values
        self.enter(self.begin(index, values), index)

    def enter(self, optimizer: Optimizer, index: int) -> None:
        self.at.refused += self.optimizer.refused
        self.optimizer, self.at.stage, self.at.stage_step, self.at.stale = optimizer, index, 0, 0

    def next_start(self, candidate: tuple[float, Tensor] | None) -> None:
        at, is_last_stage = self.at, self.at.stage + 1 == len(self.stages)
        cut_short = candidate is not None and not (at.abandoned or (is_last_stage and self.has_settled()))
        fork = self.fork or (self.state() if cut_short else None)
        self.prime()
        self.variables.write(self.first)  # What cannot be drawn anew starts where it did before.
        first = self.variables.scattered(self.seed, at.start + 1)
        self.enter(self.begin(0, first), 0)
        if candidate is not None and candidate[0] < at.best:
            at.best, self.best = candidate
        self.first, self.fork = first, fork
        at.start, at.start_step, at.start_best, at.abandoned = at.start + 1, 0, math.inf, False

    def recover(self) -> bool:
        """A warm-up that cannot be solved is skipped, and so is one start among several."""
        if self.stage.warm_up:
            self.next_stage()
            return True
        if self.at.start + 1 < self.config.starts:
            self.next_start(None)
        elif self.config.starts > 1 and self.best is not None:
            self.at.abandoned = True
        else:
            return False
        self.at.failed_starts += 1
        return True

    @property
    def final_task(self) -> Task:
        return self.tasks.get(TRAIN, self.stages[-1].segment)

    def completed(self, x: Tensor) -> Tensor:
        """The variables' values, with whatever the last stage's task adds to them."""
        return x if len(x) == len(self.final_task.space) else self.final_task.start_from(x)

    def score(self, x: Tensor) -> float:
        """The validation loss, or else the last stage's loss, whichever stage a start got to."""
        loss = self.validate(x) if self.validation else self.final_task.value(self.completed(x)).loss
        return _or_infinite(loss)

    def candidate(self) -> tuple[float, Tensor]:
        """The present point, with its score if there is anything to compare it with."""
        if self.at.abandoned:
            return math.inf, self.values
        self.prime()
        x = self.optimizer.final()
        if self.optimizer.task is not self.final_task:
            x = x[: self.variables.size]
        return self.score(x) if self.config.starts > 1 or self.best is not None else math.inf, x

    def outcome(self) -> tuple[Task, Tensor]:
        """The point to report, in the terms of the last stage's task. It changes no state."""
        score, x = self.candidate()
        x = self.best if self.best is not None and self.at.best <= score else x
        return self.final_task, self.completed(x)

    def plan(self) -> list[tuple[str, int | None]]:
        return [(stage.optimizer, stage.segment) for stage in self.stages]

    def state(self) -> dict[str, Any]:
        return {
            "position": dict(vars(self.at)),
            "stages": self.plan(),
            "steps": self.config.steps,
            "optimizer": self.optimizer.state(),
            "first": self.first.cpu().clone(),
            "best": None if self.best is None else self.best.cpu().clone(),
            "fork": self.fork,
            "findings": [finding.as_json() for finding in self.findings.values()],
        }

    def load_state(self, state: dict[str, Any], same_loss: bool = True) -> list[str]:
        """Returns a note on each way in which the run does not simply carry on."""
        notes, fork, steps = [], state["fork"], self.config.steps
        unchanged = same_loss and state["stages"] == self.plan()
        if (
            fork
            and unchanged
            and steps not in (None, state["steps"])
            and self.allowance(fork["position"]["start"]) > fork["position"]["start_step"]
        ):
            state = fork
            notes.append(
                f"Each start has more steps now, so start {fork['position']['start'] + 1} goes on first."
            )
        self.at, like, saved = Position(**state["position"]), self.first, state["optimizer"]
        self.first, self.fork = state["first"].to(like), state["fork"] if unchanged else None
        self.best = None if state["best"] is None else state["best"].to(like)
        self.findings = {each["code"]: Diagnostic.from_json(each) for each in state["findings"] if same_loss}
        reached, values = self.at.stage + 1, saved["x"][: self.variables.size].to(like)
        if state["stages"][:reached] != self.plan()[:reached]:
            self.begin_again(0, values)
            notes.append("The stages have changed, so the new ones begin from the saved values.")
        elif not same_loss:
            self.begin_again(self.at.stage, values)
            notes.append(f"Stage {reached} begins again from the saved values.")
        else:
            self.optimizer = self.stage.build(self.tasks.get(TRAIN, self.stage.segment), saved["x"].to(like))
            self.optimizer.load_state(saved)
        if not same_loss or state["stages"][-1][1] != self.stages[-1].segment:
            self.score_again()
        return notes

    def begin_again(self, index: int, values: Tensor) -> None:
        """With none of the optimiser's memory, which includes that it had converged."""
        self.prime()
        self.enter(self.begin(index, values), index)
        self.first, self.at.abandoned = values, False

    def carry_on_with(self, tasks: Tasks, values: Tensor) -> None:
        """The last stage begins again from these values, on tasks that are solved another way."""
        self.tasks, self.validation = tasks, tasks.get(VALIDATION) if self.validation else None
        self.begin_again(len(self.stages) - 1, values[: self.variables.size])
        self.score_again()

    def score_again(self) -> None:
        """A score by one loss says nothing of another."""
        self.at.start_best = math.inf
        if self.best is not None:
            self.prime()
            self.best = self.best[: self.variables.size]
            self.at.best = self.score(self.best)


@lru_cache(maxsize=1)
def _shuffled(count: int, *seed: int) -> Ints:
    return np.random.default_rng(seed).permutation(count)


def _or_infinite(loss: float) -> float:
    return loss if math.isfinite(loss) else math.inf
