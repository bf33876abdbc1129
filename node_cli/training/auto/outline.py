"""The first and the last stage of `optimizer=auto`, which follow from the problem's sizes alone."""

import math
from dataclasses import replace

import numpy as np

from node_cli import notices
from node_cli.data.dataset import TRAIN
from node_cli.training.auto.noise import first_penalty
from node_cli.training.config import TrainConfig
from node_cli.training.cost import FEW_STATES, HEAVY_ALGEBRA
from node_cli.training.stages import DEFAULT_STEPS, Stage
from node_cli.training.tasks.differenced import DifferencedFit
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.fit import Fit
from node_cli.training.tasks.task import Scope, Task

_SHORTEST_SEGMENT, _MOST_UNKNOWN_STARTS = 4, 400


def outline(tasks: Tasks, train: TrainConfig, rate: float) -> list[Stage]:
    task = tasks.get(TRAIN, Scope(train.segment))
    if train.batch_size:
        return [annealed_adam(train, rate)]
    length, penalty = None if train.segment else shortest_segment(tasks), first_penalty(task)
    squares = tasks.loss.name == "likelihood"
    first = Stage("lm", 0, warm_up=True, squares=squares)
    first = replace(first, penalty=first_penalty(tasks.get(TRAIN, Scope(train.segment), squares)))
    if _suits_lm(task):
        # A network can go on improving for ever, so it gets fewer steps, and fewer still if they are dear.
        brief, full = (
            (30, 200)
            if task.space.named.all()
            else (20, 100)
            if task.workload.algebra < HEAVY_ALGEBRA
            else (10, 25)
        )
        if length and tasks.get(TRAIN, Scope(length)).workload.why_not_lm():
            length = None  # The unmeasured states at the start of each segment are too many.
        warm_up = (
            [replace(first, steps=brief, segment=length or train.segment)]
            if length or settles_first(tasks, "lm")
            else []
        )
        return [*warm_up, Stage("lm", full, train.segment, penalty=penalty)]
    first = replace(
        first, optimizer="adam", steps=500, segment=length or train.segment, lr=rate, final_lr=rate / 10
    )
    first = replace(first, warm_up=bool(length) or squares)
    return [first, Stage("lbfgs", DEFAULT_STEPS["lbfgs"], train.segment, penalty=penalty)]


def annealed_adam(train: TrainConfig, rate: float) -> Stage:
    return Stage("adam", 2 * DEFAULT_STEPS["adam"], train.segment, rate, rate / 100)


def settles_first(tasks: Tasks, optimizer: str) -> bool:
    """Whether the last warm-up has the goal's scope: to approach a likelihood, or to leave plateaus."""
    space = tasks.variables.space
    on_log_scale = optimizer == "lm" and len(space.logarithmic) > 0 and bool(space.named.all())
    return on_log_scale or tasks.loss.name == "likelihood"


def _suits_lm(task: Task) -> bool:
    if not task.residuals or task.hooks:
        return False
    if reason := task.workload.why_not_lm():
        notices.post(f"Levenberg-Marquardt is passed over, since {reason}.")
    return reason is None


def most_samples(tasks: Tasks) -> int:
    """In one trajectory, where a rest is no more than one. It is zero unless measurements are solved for."""
    task = tasks.get()
    if not isinstance(task, Fit | DifferencedFit):
        return 0
    in_time = task.targets.scored.any(1) & ~tasks.timeline.at_rest
    return int(np.bincount(tasks.timeline.owner[in_time]).max(initial=1))


def shortest_segment(tasks: Tasks) -> int | None:
    """Segments help only where the data gives them somewhere to start."""
    model, samples = tasks.variables.model, most_samples(tasks)
    if not isinstance(tasks.get(), Fit) or not model.observation.states:
        return None
    hidden = len(model.states) - len(model.observation.states)
    length = max(_SHORTEST_SEGMENT * (1 + (hidden > 0)), math.ceil(samples * hidden / _MOST_UNKNOWN_STARTS))
    return length if 2 * length <= samples else None


def shortest_window(tasks: Tasks) -> float | None:
    """It has a few values for each of a trajectory's parameters."""
    model, samples = tasks.variables.model, most_samples(tasks)
    unknowns = len(model.scalars) + len(model.trajectory_parameters)
    needed = max(2 * unknowns / max(len(model.observation.names), 1) + 3, samples / 32)
    return needed / samples if 1.5 * needed <= samples else None


class Extent:
    """The segments and windows that lie between the shortest and a goal."""

    def __init__(self, tasks: Tasks, goal: Stage) -> None:
        self.samples, self.states = most_samples(tasks), len(tasks.variables.model.states)
        self.longest = goal.segment or self.samples

    def doubled(self, scope: Scope) -> Scope | None:
        """None if that would be about as long as the goal. A window grows only by half."""
        if scope.window:
            return Scope(window=1.5 * scope.window) if 1.5 * scope.window < 0.9 else None
        assert scope.segment is not None
        return Scope(2 * scope.segment) if 2 * scope.segment < 0.8 * self.longest else None

    def freed(self, scope: Scope, stage: Stage) -> Scope:
        """A measured start passes its noise to the whole segment, so starts are fitted if that is cheap."""
        if not scope.segment or stage.optimizer != "lm":
            return scope
        few = self.samples * self.states <= 2 * _MOST_UNKNOWN_STARTS * scope.segment
        return scope._replace(free_starts=few and self.states <= FEW_STATES)
