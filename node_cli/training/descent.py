"""One start: its stages, their steps, and the point that validates best."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache

import numpy as np
from torch import Tensor

from node_cli.data.dataset import TRAIN, VALIDATION
from node_cli.diagnostic import Diagnostic
from node_cli.models.custom import in_mode
from node_cli.models.effects import ModuleEffects
from node_cli.ode.problem import Ints
from node_cli.runs.loss_log import VALIDATION_PREFIX
from node_cli.tensors import widened
from node_cli.training.config import TrainConfig
from node_cli.training.optimizers.optimizer import Optimizer
from node_cli.training.planner import Planner, Route, or_infinite
from node_cli.training.position import Position, Row
from node_cli.training.review import Review, StopReason
from node_cli.training.stages import Stage
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.task import Evaluation, Scope, Task

_FIRST_ORDER_VALIDATION_GAP, _PATIENCE = 10, 30
_FALLING = 0.7  # The share of pairs whose later loss is lower. By Mann-Whitney's test, 3% pass by chance.
_LATELY = 3  # Steps.


class Descent:
    def __init__(self, planner: Planner, config: TrainConfig, seed: int, automatic: bool) -> None:
        self.planner, self.config, self.seed, self.automatic = planner, config, seed, automatic
        self.variables, self.at = planner.tasks.variables, Position()
        self.effects: ModuleEffects | None = None
        self.findings: dict[str, Diagnostic] = {}
        self.on_stage: Callable[[], None] = lambda: None  # Called when another stage has begun.
        self.reviewed: Review | None = None
        self.guess = self.variables.read()
        self.route = Route(planner.outline, self.guess)
        self.best: Tensor | None = None
        self.optimizer = self.begin(self.stage, self.guess)

    @property
    def tasks(self) -> Tasks:
        return self.planner.tasks

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.route.stages

    @property
    def stage(self) -> Stage:
        return self.stages[self.at.stage]

    @property
    def values(self) -> Tensor:
        return self.optimizer.x[: self.variables.size]

    @property
    def horizon(self) -> int | None:
        """The samples in a segment, if `auto` found that no more can be predicted."""
        segment = self.stages[-1].segment
        return None if segment == self.planner.outline[-1].segment else segment

    @property
    def validation(self) -> Task | None:
        return self.tasks.get(VALIDATION, Scope(self.horizon)) if self.planner.has_validation else None

    def begin(self, stage: Stage, values: Tensor) -> Optimizer:
        task = self.planner.task(stage)
        return stage.build(task, task.start_from(values))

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
        if self.at.further:  # It has what the others left.
            return self.config.steps is not None and self.at.step >= self.config.steps
        return self.at.start_step >= self.allowance(self.at.start)

    def stage_is_over(self) -> bool:
        open_ended = self.config.steps is not None and self.at.stage + 1 == len(self.stages)
        spent = self.out_of_steps() or (not open_ended and self.at.stage_step >= self.stage.steps)
        dear = self.at.stage_solver_steps >= (self.stage.solver_steps or math.inf)
        return spent or dear or self.has_settled()

    def has_settled(self) -> bool:
        """Whether this stage would end here however many steps it had."""
        at = self.at
        is_stale = at.stale > 0 and at.stale >= self.patience() and not self.still_falls()
        return self.optimizer.converged or at.abandoned or is_stale

    def still_falls(self) -> bool:
        """On minibatches one lucky point can stay the best for long, while the trend goes on down."""
        if self.config.patience or not self.stage.first_order or len(self.at.recent) < _PATIENCE:
            return False
        earlier, later = np.array_split(np.array(self.at.recent), 2)
        return bool(np.less.outer(later, earlier).mean() > _FALLING)

    def patience(self) -> float:
        """By default, steps of Adam or SGD that the user asked for are all taken."""
        return self.config.patience or (
            _PATIENCE if self.automatic or not self.stage.first_order else math.inf
        )

    def step(self) -> Row:
        at, stage, optimizer, held_out = self.at, self.stage, self.optimizer, None
        before, refused = optimizer.x, optimizer.refused
        if self.effects is not None:
            self.prime(optimizer.task.ranks.rank)
        if (validation := self.validation) and at.stage_step % self.validation_gap(validation) == 0:
            held_out = self.validated(before)
        progress = optimizer.step(self.minibatch() if stage.batch_size else None)
        at.step, at.start_step, at.stage_step = at.step + 1, at.start_step + 1, at.stage_step + 1
        done, was_refused = progress.evaluation, optimizer.refused > refused
        solver_steps = done.accepted + done.rejected + progress.trial_steps
        at.start_solver_steps += solver_steps
        at.stage_solver_steps += solver_steps
        at.refused_at = at.stage_step if was_refused else at.refused_at
        # Adam and SGD find out a step late that a point cannot be solved, so its validation does not count.
        if held_out is not None and self.planner.selects and not (stage.first_order and was_refused):
            self.note_validation(held_out.loss, before[: self.variables.size])
        if self.effects is not None:  # Only now, since the buffers that were validated are those from before.
            self.effects.keep()
        metrics = done.metrics
        if held_out is not None and held_out.metrics:
            metrics = {**metrics, **{VALIDATION_PREFIX + name: x for name, x in held_out.metrics.items()}}
        for finding in done.findings:
            self.findings.setdefault(finding.code, finding)
        return Row(
            at.step,
            at.stage + 1,
            done.loss,
            None if held_out is None else held_out.loss,
            progress.gradient_norm,
            done.accepted,
            done.rejected,
            at.start + 1,
            metrics,
        )

    def validation_gap(self, validation: Task) -> int:
        """Steps between validations, so that they never cost more than the steps do."""
        if not self.stage.first_order:
            return 1
        return max(
            _FIRST_ORDER_VALIDATION_GAP, validation.units // (self.stage.batch_size or validation.units)
        )

    def validate(self, x: Tensor) -> float:
        return self.validated(x).loss

    def validated(self, x: Tensor) -> Evaluation:
        """The first rank answers for all, which must agree to the last bit on when to stop."""
        task, ranks = self.validation, self.tasks.backend.ranks
        assert task is not None
        with in_mode(self.variables.model, training=False):
            found = (
                task.value(task.start_from(x[: self.variables.size])) if ranks.rank == 0 else Evaluation(0.0)
            )
        if ranks.count > 1:
            found.loss = ranks.sum(widened(x[:0]).new_tensor(found.loss))[0].item()
        return found

    def note_validation(self, loss: float, values: Tensor) -> None:
        at = self.at
        at.recent = (*at.recent, loss)[-_PATIENCE:]
        if loss < at.start_best:
            at.stale, at.start_best = 0, loss
        elif at.start_best < math.inf:  # Until the held-out data can be solved at all, nothing is overfitted.
            at.stale += 1
        if loss < at.best:
            self.keep_as_best(loss, values)

    def keep_as_best(self, score: float, x: Tensor) -> None:
        self.at.best, self.at.best_start, self.best = score, self.at.start, x
        if self.effects is not None:
            self.effects.best = self.effects.kept

    def with_buffers_of(self, x: Tensor) -> AbstractContextManager[None]:
        """Those that the module had at this point, which is the best or else the latest."""
        size, best = self.variables.size, self.best
        if self.effects is None or best is None or not best[:size].equal(x[:size]):
            return nullcontext()
        return self.effects.as_at_best()

    def minibatch(self) -> Ints | None:
        """A function of the position alone, so that a resumed run draws the same ones."""
        size, units, at = self.stage.batch_size, self.optimizer.task.units, self.at
        if size is None or size >= units:
            return None
        batches = max(1, math.ceil((units - self.optimizer.task.least_batch + 1) / size))
        epoch, batch = divmod(at.stage_step, batches)
        end = (batch + 1) * size if batch + 1 < batches else units
        return np.sort(_shuffled(units, self.seed, at.start, at.stage, epoch)[batch * size : end])

    def next_stage(self) -> bool:
        if self.out_of_steps() or self.at.abandoned:
            return False
        if self.at.stage + 1 == len(self.stages) and not self.planner.adapts:
            return False
        self.prime()
        if following := self.planner.after(self.route, self.at.stage, self.optimizer.final()):
            self.follow(*following, self.at.stage + 1)
        return following is not None

    def follow(self, route: Route, x: Tensor, index: int) -> None:
        """Begins a stage. Nothing changes until all that could be interrupted is done."""
        stage, goal = route.stages[index], route.stages[-1].scope
        optimizer, rescored = stage.build(self.planner.task(stage), x), goal != self.stages[-1].scope
        before, self.route = self.route, route
        try:
            if rescored:
                self.score_again()
        except BaseException:
            self.route = before
            raise
        at = self.at
        at.refused += self.optimizer.refused
        self.optimizer, at.stage = optimizer, index
        at.stage_step = at.stage_solver_steps = at.stale = at.refused_at = 0
        self.on_stage()

    @property
    def final_task(self) -> Task:
        return self.tasks.get(TRAIN, self.stages[-1].scope)

    def completed(self, x: Tensor) -> Tensor:
        """The variables' values, with whatever the last stage's task adds to them."""
        return x if len(x) == len(self.final_task.space) else self.final_task.start_from(x)

    def score(self, x: Tensor) -> float:
        """The validation loss, or else the last stage's loss, whichever stage a start got to."""
        by_validation = self.planner.has_validation and self.planner.selects
        return or_infinite(
            self.validate(x) if by_validation else self.final_task.value(self.completed(x)).loss
        )

    def ending(self) -> StopReason:
        """Why this start's optimiser believes that it stopped."""
        at = self.at
        if not self.variables.size:
            return StopReason.NOTHING_TO_TRAIN
        # A second-order step gets past a refused trial, so it is held up only if it cannot go on.
        cut_short = self.out_of_steps() and not (self.stage.first_order or self.has_settled())
        if at.abandoned or (0 < at.refused_at > at.stage_step - _LATELY and not cut_short):
            return StopReason.FAILED_SOLVES
        if not self.has_settled() or (at.stage + 1 < len(self.stages) and self.out_of_steps()):
            return StopReason.STEPS
        return StopReason.CONVERGED if self.optimizer.converged else StopReason.VALIDATION

    def end_point(self) -> Tensor:
        self.prime()
        x = self.optimizer.final()
        return self.completed(x if self.stage.scope == self.stages[-1].scope else x[: self.variables.size])

    def review(self, x: Tensor, ending: StopReason) -> Review:
        """It costs a Jacobian, and a run asks several times about the point that it ends on."""
        last, task = self.reviewed, self.final_task
        if last is None or last.task is not task or last.ending != ending or not last.x.equal(x):
            self.reviewed = last = Review(task, x, ending)
        return last

    def score_again(self) -> None:
        """A score by one loss says nothing of another."""
        if self.best is not None:
            self.prime()
            best = self.best[: self.variables.size]
            with self.with_buffers_of(best):
                self.at.best, self.best = self.score(best), best
        self.at.start_best = math.inf


@lru_cache(maxsize=1)
def _shuffled(count: int, *seed: int) -> Ints:
    return np.random.default_rng(seed).permutation(count)
