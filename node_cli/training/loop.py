"""The training loop: starts, their stages, and their steps. Between steps its state is whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from node_cli import interrupt
from node_cli.data.dataset import TRAIN, VALIDATION
from node_cli.diagnostic import Diagnostic
from node_cli.models.custom import in_mode
from node_cli.models.effects import ModuleEffects
from node_cli.ode.problem import Ints
from node_cli.runs.loss_log import VALIDATION_PREFIX
from node_cli.tensors import widened
from node_cli.training.config import TrainConfig
from node_cli.training.optimizers.optimizer import Optimizer, Stuck
from node_cli.training.planner import Finish, Iterate, Planner, Route, or_infinite
from node_cli.training.position import Position, Row
from node_cli.training.review import Review, StopReason
from node_cli.training.stages import Stage
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.task import Evaluation, Scope, Task

_FIRST_ORDER_VALIDATION_GAP, _PATIENCE = 10, 30
_LATELY = 3  # Steps.

# The trainer and its optimiser change their state only after these have returned.
interrupt.breakable_modules(
    "node_cli.training.tasks", "node_cli.training.least_squares", "node_cli.training.variables"
)


class Ahead(Protocol):
    def rows(self) -> Iterator[Row]:
        """If the present start has been taken elsewhere, moves the trainer along it and gives its rows."""


class Trainer:
    def __init__(self, planner: Planner, config: TrainConfig, seed: int, automatic: bool) -> None:
        self.planner, self.config, self.seed, self.automatic = planner, config, seed, automatic
        self.variables, self.at = planner.tasks.variables, Position()
        self.effects: ModuleEffects | None = None
        self.ahead: Ahead | None = None
        self.findings: dict[str, Diagnostic] = {}
        self.on_stage: Callable[[], None] = lambda: None  # Called when another stage has begun.
        self.holds_further_starts = False  # While set, `run` ends before the planner's first further start.
        self.reviewed: Review | None = None
        self.guess = self.variables.read()
        self.route = Route(planner.outline, self.guess)
        self.finishes: list[Finish] = []  # Of the earlier starts.
        self.best: Tensor | None = None
        self.failure: Iterate | None = None  # Where the user's own starts failed, if all did.
        # The state when train.steps first cut a start short. A run with more steps would go on from there.
        self.fork: dict[str, Any] | None = None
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
    def own_stages(self) -> tuple[Stage, ...]:
        """Those of the first start."""
        return tuple(Stage(**each) for each in self.finishes[0].stages) if self.finishes else self.stages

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

    @interrupt.unbroken
    def run(self) -> Generator[Row, None, None]:
        while self.variables.size:
            if self.ahead is not None:
                yield from self.ahead.rows()
            try:
                if not self.stage_is_over():
                    with (
                        self.tasks.backend.torch_threads_for(self.stage.optimizer != "lm"),
                        in_mode(self.variables.model, training=True),
                    ):
                        while not self.stage_is_over():
                            yield self.step()
                elif not (self.next_stage() or self.next_start()):
                    break
            except Stuck as stuck:
                if not self.recover(stuck):
                    raise
        if self.failure is not None and not self.planner.rescued([*self.finishes, self.finish()[0]]):
            task, x = self.planner.task(self.failure.stage), self.failure.x
            raise Stuck(task, x, task.gradient(x))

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
        return self.optimizer.converged or at.abandoned or (at.stale > 0 and at.stale >= self.patience())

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

    def next_start(self, failed: bool = False) -> bool:
        at, config = self.at, self.config
        own = at.start + 1 < config.starts and not at.further
        cut_short = not (failed or at.abandoned or (at.stage + 1 == len(self.stages) and self.has_settled()))
        cut_short &= own or self.out_of_steps()
        held = self.holds_further_starts and not (failed or at.further)
        if config.steps == 0 or not (own or (self.planner.adapts and not (cut_short or self.fork or held))):
            return False
        finish, x = self.finish(failed)
        best = x if finish.score < at.best else self.best
        self.prime()
        if (route := self.route_for(own, [*self.finishes, finish], best)) is None:
            return False
        fork = self.fork or (self.state() if cut_short else None)
        first = self.planner.task(route.stages[0]).start_from(route.first)
        if finish.score < at.best:
            self.keep_as_best(finish.score, x)
        if self.effects is not None:
            self.effects.kept = self.effects.first
        self.finishes, self.fork = [*self.finishes, finish], fork
        at.start, at.start_best, at.abandoned, at.further = at.start + 1, math.inf, False, not own
        at.start_step = at.start_solver_steps = 0
        self.follow(route, first, 0)
        return True

    @property
    def later_stages(self) -> tuple[Stage, ...]:
        """Each of the user's starts takes the whole plan. Only a horizon carries over from the one before."""
        outline = self.planner.outline
        return outline if self.stages[-1].scope == outline[-1].scope else (*outline[:-1], self.stages[-1])

    def scattered(self, start: int) -> Tensor:
        self.variables.write(self.route.first)  # What cannot be drawn anew starts where it did before.
        return self.variables.scattered(self.seed, start)

    def route_for(self, own: bool, finishes: list[Finish], best: Tensor | None) -> Route | None:
        if own:
            return Route(self.later_stages, self.scattered(self.at.start + 1))
        if self.config.steps is not None and self.at.step >= self.config.steps:
            return None
        return self.planner.further(finishes, self.stages[-1], self.guess, best)

    def recover(self, stuck: Stuck) -> bool:
        """A warm-up that cannot be solved is skipped, and so is one start among several."""
        at = self.at
        if self.stage.warm_up and not at.further:
            self.prime()
            self.follow(*self.planner.skipped(self.route, at.stage, self.optimizer.final()), at.stage + 1)
            return True
        own, failure = not at.further, Iterate(self.stage, stuck.x)
        hopeless = (
            own and at.start + 1 >= self.config.starts and (self.best is None or self.config.starts == 1)
        )
        if hopeless and not (self.best is None and self.planner.may_rescue(stuck)):
            return False
        if not self.next_start(failed=True):
            if hopeless:
                return False
            at.abandoned = True
        at.failed_starts += own
        self.failure = failure if hopeless else self.failure
        return True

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

    def finish(self, failed: bool = False) -> tuple[Finish, Tensor]:
        """The record of this start, if it ended here, and its point."""
        at, places = self.at, list(self.variables.listed.values())
        counts = ([asdict(stage) for stage in self.stages], at.start_step, at.start_solver_steps)
        if failed or at.abandoned:
            values, reason = self.values[places].tolist(), StopReason.FAILED_SOLVES.value
            return Finish(
                at.start + 1, math.inf, math.inf, None, *counts, reason, values, at.further
            ), self.values
        x = self.end_point()
        review, loss = self.review(x, self.ending()), or_infinite(self.final_task.value(x).loss)
        held_out = self.validate(x) if self.planner.has_validation else None
        score = or_infinite(held_out) if held_out is not None and self.planner.selects else loss
        if at.further and self.stage.warm_up:  # It was no better than the best, so it was not finished.
            score, reason, doubt = math.inf, review.ending, 0
        else:
            reason, doubt = review.stop_reason, self.planner.doubt(review, self.guess)
        values = x[places].tolist()
        return Finish(
            at.start + 1, loss, score, held_out, *counts, reason.value, values, at.further, doubt
        ), x

    def outcome(self) -> Review:
        """The point to report, in the terms of the last stage's task. It changes no state."""
        at, out = self.at, self.at.abandoned or (self.at.further and self.stage.warm_up)
        if self.best is None or not (out or at.best <= self.score(self.end_point())):
            return self.review(self.end_point(), self.ending())
        endings = {each.start - 1: StopReason(each.stop_reason) for each in self.finishes}
        ending = endings.get(at.best_start, self.ending())
        if self.planner.has_validation and self.planner.selects and ending.converged:
            ending = StopReason.VALIDATION
        return self.review(self.completed(self.best), ending)

    def state(self) -> dict[str, Any]:
        return {
            "position": dict(vars(self.at)),
            "stages": self.planner.signature(),
            "route": self.route.state(),
            "finishes": [asdict(finish) for finish in self.finishes],
            "steps": self.config.steps,
            "optimizer": self.optimizer.state(),
            "guess": self.guess.cpu().clone(),
            "first": self.route.first.cpu().clone(),
            "best": None if self.best is None else self.best.cpu().clone(),
            "failure": self.failure and self.failure.state(),
            "fork": self.fork,
            "effects": self.effects and self.effects.state(),
            "findings": [finding.as_json() for finding in self.findings.values()],
        }

    def begin_again(self, route: Route, index: int, values: Tensor) -> None:
        """With none of the optimiser's memory, which includes that it had converged."""
        self.prime()
        route = replace(route, first=values, to_beat=math.inf)
        self.follow(route, self.planner.task(route.stages[index]).start_from(values), index)
        self.at.abandoned, self.failure = False, None

    def carry_on_with(self, tasks: Tasks, values: Tensor) -> None:
        """The last stage begins again from these values, on tasks that are solved another way."""
        self.planner.tasks = tasks
        self.begin_again(self.route, len(self.stages) - 1, values[: self.variables.size])
        self.score_again()

    def score_again(self) -> None:
        """A score by one loss says nothing of another."""
        if self.best is not None:
            self.prime()
            best = self.best[: self.variables.size]
            with self.with_buffers_of(best):
                self.at.best, self.best = self.score(best), best
        self.at.start_best = math.inf
        self.finishes = [replace(each, score=math.inf) for each in self.finishes]


@lru_cache(maxsize=1)
def _shuffled(count: int, *seed: int) -> Ints:
    return np.random.default_rng(seed).permutation(count)
