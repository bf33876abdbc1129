"""The training loop: one start after another, and the best of them. Between steps its state is whole."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from dataclasses import asdict, replace
from typing import Any, Protocol

from torch import Tensor

from node_cli import interrupt
from node_cli.models.custom import in_mode
from node_cli.training.config import TrainConfig
from node_cli.training.descent import Descent
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.planner import Finish, Iterate, Planner, Route, or_infinite
from node_cli.training.position import Row
from node_cli.training.review import Review, StopReason
from node_cli.training.stages import Stage
from node_cli.training.tasks.factory import Tasks

# The trainer and its optimiser change their state only after these have returned.
interrupt.breakable_modules(
    "node_cli.training.tasks", "node_cli.training.least_squares", "node_cli.training.variables"
)


class Ahead(Protocol):
    def rows(self) -> Iterator[Row]:
        """If the present start has been taken elsewhere, moves the trainer along it and gives its rows."""


class Trainer(Descent):
    def __init__(self, planner: Planner, config: TrainConfig, seed: int, automatic: bool) -> None:
        super().__init__(planner, config, seed, automatic)
        self.ahead: Ahead | None = None
        self.holds_further_starts = False  # While set, `run` ends before the planner's first further start.
        self.finishes: list[Finish] = []  # Of the earlier starts.
        self.failure: Iterate | None = None  # Where the user's own starts failed, if all did.
        # The state when train.steps first cut a start short. A run with more steps would go on from there.
        self.fork: dict[str, Any] | None = None

    @property
    def own_stages(self) -> tuple[Stage, ...]:
        """Those of the first start."""
        return tuple(Stage(**each) for each in self.finishes[0].stages) if self.finishes else self.stages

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
        super().score_again()
        self.finishes = [replace(each, score=math.inf) for each in self.finishes]
