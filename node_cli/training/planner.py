"""What the training loop asks at the end of a stage and of a start, and the answers of a fixed plan."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from node_cli.data.dataset import TRAIN, VALIDATION
from node_cli.training.misfit import Grade
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.review import Review, StopReason
from node_cli.training.stages import Stage
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.task import Task

Signature = list[tuple[Any, ...]]


class Iterate(NamedTuple):
    """A point in the terms of a stage's task."""

    stage: Stage
    x: Tensor

    def state(self) -> tuple[dict[str, Any], Tensor]:
        return asdict(self.stage), self.x.cpu().clone()

    @classmethod
    def from_state(cls, state: tuple[dict[str, Any], Tensor], like: Tensor) -> Iterate:
        return cls(Stage(**state[0]), state[1].to(like))


@dataclass(frozen=True)
class Route:
    """One start's way to a fit."""

    stages: tuple[Stage, ...]  # Those begun, then those expected. The last is its goal.
    first: Tensor  # The values that it began from.
    fallback: Iterate | None = None  # The longest segments that fitted well.
    to_beat: float = math.inf  # A further start is given up before its goal unless its loss is lower,
    shuns_aliases: bool = False  # and also if it oscillates between the samples, when the guess did not.
    kept: Iterate | None = None  # The best warm-up so far, while idle values are drawn anew.

    def state(self) -> dict[str, Any]:
        fallback = self.fallback and self.fallback.state()
        return {
            "stages": [asdict(each) for each in self.stages],
            "fallback": fallback,
            "to_beat": self.to_beat,
            "shuns_aliases": self.shuns_aliases,
            "kept": self.kept and self.kept.state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], first: Tensor) -> Route:
        fallback = state["fallback"] and Iterate.from_state(state["fallback"], first)
        stages = tuple(Stage(**each) for each in state["stages"])
        kept = Iterate.from_state(state["kept"], first) if state.get("kept") else None
        return cls(stages, first, fallback, state["to_beat"], state["shuns_aliases"], kept)


@dataclass(frozen=True)
class Finish:
    """How a start ended."""

    start: int  # From 1.
    loss: float
    score: float  # What starts are compared by; infinite for one that is out of the running.
    validation_loss: float | None
    stages: list[dict[str, Any]]
    steps: int
    solver_steps: int
    stop_reason: str
    values: list[float]  # Of the listed parameters.
    further: bool = False  # Added by `auto`.
    doubt: int = 0  # A `Grade`: how much reason there is to look for a better fit.


class Planner:
    """Takes the given stages in order, and adds no starts."""

    adapts = False

    def __init__(self, tasks: Tasks, stages: list[Stage], selects: bool = True) -> None:
        """If it `selects`, the validation loss chooses the point to report. If not, it is only logged."""
        self.tasks, self.outline, self.selects = tasks, tuple(stages), selects
        self.has_validation = tasks.dataset.has(VALIDATION)

    def task(self, stage: Stage) -> Task:
        return self.tasks.get(TRAIN, stage.scope, stage.squares).with_penalty(stage.penalty)

    def signature(self) -> Signature:
        return [(stage.optimizer, stage.segment, *filter(None, [stage.window])) for stage in self.outline]

    def resumed(self, saved: Signature, route: Route | None, index: int, first: Tensor) -> Route | None:
        """The route on which a saved start goes on in stage `index`, or None if its stages have changed."""
        same = saved[: index + 1] == self.signature()[: index + 1]
        taken = self.outline if route is None else route.stages
        same &= [stage.scope for stage in taken[: index + 1]] == [s.scope for s in self.outline[: index + 1]]
        return Route(self.outline, first) if same else None

    def after(self, route: Route, index: int, x: Tensor) -> tuple[Route, Tensor] | None:
        """Stage `index` has ended at x. Gives the route and the point where its next stage begins, if any."""
        return self.onward(route, index, x) if index + 1 < len(route.stages) else None

    def onward(self, route: Route, index: int, x: Tensor) -> tuple[Route, Tensor]:
        done, stage = route.stages[index : index + 2]
        values = x[: self.tasks.variables.size]
        if done.warm_up and not stage.warm_up:
            values = self.unless_harmed(stage, values, route.first)
        return route, self.task(stage).start_from(values)

    def unless_harmed(self, stage: Stage, warmed: Tensor, first: Tensor) -> Tensor:
        """Undoes only clear harm: a loss can be high because a good model is out of phase."""
        return (
            first if self.is_far_worse(stage, self.loss(stage, warmed), self.loss(stage, first)) else warmed
        )

    def is_far_worse(self, stage: Stage, loss: float, other: float) -> bool:
        return loss > other + 3 * self.task(stage).magnitude(other)

    def loss(self, stage: Stage, values: Tensor) -> float:
        task = self.task(stage)
        return or_infinite(task.value(task.start_from(values)).loss)

    def skipped(self, route: Route, index: int, x: Tensor) -> tuple[Route, Tensor]:
        """From a warm-up that cannot be solved, straight to the goal."""
        return self.onward(replace(route, stages=(*route.stages[: index + 1], route.stages[-1])), index, x)

    def may_rescue(self, stuck: Stuck) -> bool:
        """Whether to try other guesses, when the user's cannot be solved."""
        return False

    def rescued(self, finishes: list[Finish]) -> bool:
        """A poor fit counts only at a minimum. Otherwise the failure of the user's guess says more."""
        solved = [each for each in finishes if each.score < math.inf]
        return any(each.doubt < Grade.POOR or StopReason(each.stop_reason).converged for each in solved)

    def doubt(self, review: Review, guess: Tensor) -> int:
        return 0

    def further(
        self, finishes: list[Finish], goal: Stage, guess: Tensor, best: Tensor | None
    ) -> Route | None:
        """Another start, after those that the user asked for."""
        return None


def or_infinite(loss: float) -> float:
    return loss if math.isfinite(loss) else math.inf
