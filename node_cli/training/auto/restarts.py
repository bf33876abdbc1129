"""Further starts for a fit that is in doubt: how many, from where, and by which way."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from node_cli.data.dataset import TRAIN, Floats
from node_cli.tensors import to_host
from node_cli.training.auto.aliasing import is_aliased
from node_cli.training.auto.outline import most_samples, shortest_window
from node_cli.training.auto.survey import Survey
from node_cli.training.misfit import Grade
from node_cli.training.planner import Finish, Route
from node_cli.training.review import Review
from node_cli.training.stages import Stage
from node_cli.training.tasks.factory import Tasks
from node_cli.training.uncertainty import on_bounds

# By the doubt in the best fit: the most starts, and how many that find it again make it the best there is.
_STARTS = {Grade.GOOD: 0, Grade.SUSPECT: 8, Grade.IMPERFECT: 24, Grade.POOR: 60}
_CONFIRMATIONS = {Grade.SUSPECT: 2, Grade.IMPERFECT: 6, Grade.POOR: 20}
_NETWORK_STARTS = 2
# How far each scattered start may be from its centre, in turn. The far ones are the best of several draws.
_DECADES, _FAR, _DRAWS = (1.0, 0.3, 1.0, 2.0, 1.0, 0.5, 4.0), 2.0, 16
_VAGUE = 0.3  # A standard error of this share of its value leaves room for another minimum.
# Work is counted in solver steps of a small compiled model, so that it is the same in every run.
_BUDGET, _TIMES_THE_FIRST = 2e7, 3
_STEP_WORK, _EAGER_WORK = 3000, 500


def doubt_of(review: Review, guess: Tensor) -> Grade:
    """The grade of the residuals, or worse if the point itself is suspect."""
    task, x = review.task, review.x
    if review.exact:
        return Grade.GOOD
    if not task.space.named.all() or review.errors is None:
        return review.grade
    if not review.near_minimum:
        return max(review.grade, Grade.IMPERFECT)
    shared = {
        name: i
        for name, i in task.variables.listed.items()
        if i < task.variables.shared and not task.variables.scalars[i].of_noise
    }
    places, values = list(shared.values()), to_host(x)
    errors = np.array([review.uncertainty.stderr.get(name, math.inf) for name in shared])
    odd = on_bounds(task, x)[places] | (values[places] * to_host(guess)[places] < 0)
    vague = errors > _VAGUE * np.abs(values[places])
    return max(review.grade, Grade.SUSPECT if (odd | vague).any() else Grade.GOOD)


class Restarts:
    def __init__(self, tasks: Tasks, outline: tuple[Stage, ...], seed: int) -> None:
        self.tasks, self.variables, self.outline, self.seed = tasks, tasks.variables, outline, seed
        self.has_network = not self.variables.space.named.all()

    def route(self, finishes: list[Finish], goal: Stage, guess: Tensor, best: Tensor | None) -> Route | None:
        if goal.optimizer != "lm" or not most_samples(self.tasks):
            return None
        tried = [each for each in finishes if each.further]
        leader = min(reversed(finishes), key=lambda each: each.score)
        doubt = Grade.POOR if best is None else Grade(leader.doubt)
        allowed = max(_BUDGET, _TIMES_THE_FIRST * self.work(finishes[0]))
        if self.enough(finishes, leader, doubt) or (left := allowed - sum(map(self.work, tried))) <= 0:
            return None
        if self.has_network:
            self.variables.write(guess)
            return Route((*self.outline[:-1], goal), self.variables.scattered(self.seed, finishes[-1].start))
        solver_steps = min(left, allowed / 20) / self.solver_step_work()
        ways, survey = (
            self.ways(goal, solver_steps),
            Survey(self.tasks.get(TRAIN, goal.scope, squares=True), solver_steps),
        )
        values = self.first(len(tried) - len(ways), to_host(guess), best, survey)
        first = self.variables.placement.tensor(values)
        stages, to_beat = (ways[len(tried) % len(ways)], goal), leader.loss - self.margin(leader)
        return Route(stages, first, to_beat=to_beat, shuns_aliases=not is_aliased(self.tasks, guess))

    def margin(self, leader: Finish) -> float:
        return self.tasks.get().indifference(leader.loss) if leader.loss < math.inf else 0.0

    def enough(self, finishes: list[Finish], leader: Finish, doubt: Grade) -> bool:
        """The user's own starts confirm a fit as further ones do."""
        tried = sum(each.further for each in finishes)
        if self.has_network:
            return doubt < Grade.POOR or tried >= _NETWORK_STARTS
        again = sum(each is not leader and each.loss < leader.loss + self.margin(leader) for each in finishes)
        return tried >= _STARTS[doubt] or again >= _CONFIRMATIONS.get(doubt, math.inf)

    def solver_step_work(self) -> float:
        states, compiled = len(self.variables.model.states), self.tasks.backend.engine.capabilities.compiled
        return max(1, states / 3) ** 2 * (1 + self.variables.shared / 50) * (1 if compiled else _EAGER_WORK)

    def work(self, finish: Finish) -> float:
        return finish.steps * _STEP_WORK + finish.solver_steps * self.solver_step_work()

    def ways(self, goal: Stage, solver_steps: float) -> list[Stage]:
        """The opening stages, which starts take in turn: everything at once, windows, and segments."""
        stage = replace(goal, steps=40, warm_up=True, logarithmic=True, solver_steps=math.ceil(solver_steps))
        ways, stage = [stage], replace(stage, squares=self.tasks.loss.name == "likelihood")
        if not goal.segment and (window := shortest_window(self.tasks)):
            ways.append(replace(stage, window=window))
        return ways + [stage.on(warm_up.scope) for warm_up in self.outline[:-1]]

    @cached_property
    def groups(self) -> list[list[int]]:
        """The places of each name's values, which all move by one factor."""
        groups: dict[str, list[int]] = {}
        for name, place in self.variables.listed.items():
            if not self.variables.scalars[place].of_noise:
                groups.setdefault(name.partition("[")[0], []).append(place)
        return list(groups.values())

    def first(self, number: int, guess: Floats, best: Tensor | None, survey: Survey) -> Floats:
        """The guess by each way, then the best that a scan finds, and then draws around either."""
        if number < 0 or not self.groups:
            return guess
        if number == 0:  # A mistake in the unit of time moves all the rates together.
            return survey.scanned(guess, [*self.groups, [i for group in self.groups for i in group]])
        random, decades = np.random.default_rng([self.seed, number]), _DECADES[(number - 1) % len(_DECADES)]
        found = guess if best is None else to_host(best)[: len(guess)]
        centre = np.where((guess == 0) | (decades < 1), found, guess)
        if decades < _FAR:
            return self.drawn(guess, centre, decades, random)
        return survey.best(self.drawn(guess, centre, decades, random) for _ in range(_DRAWS))

    def drawn(self, guess: Floats, centre: Floats, decades: float, random: np.random.Generator) -> Floats:
        values, space = guess.copy(), self.variables.space
        for places in self.groups:
            share, flip, anywhere = random.random(3)
            sign = np.where((guess[places] == 0) & (flip < 0.5) | (decades > 1) & (flip < 0.1), -1, 1)
            moved = centre[places] * 10 ** (decades * (2 * share - 1))
            values[places] = _inside(
                moved, sign, space.low[places], space.high[places], anywhere, decades >= 1
            )
        return values


def _inside(moved: Floats, sign: Floats, low: Floats, high: Floats, share: float, far: bool) -> Floats:
    """A value that has two bounds is drawn between them if it leaves them, and half of the time if `far`."""
    values = np.where((low <= sign * moved) & (sign * moved <= high), sign * moved, moved)
    outside = (values <= low) | (values >= high)
    with np.errstate(all="ignore"):
        place = 2 * share % 1
        between = np.where(
            (low > 0) & (high > 100 * low), low * (high / low) ** place, low + place * (high - low)
        )
        reflected = np.where(
            values < low, 2 * low - values, np.where(values > high, 2 * high - values, values)
        )
    return np.where(np.isfinite(high - low) & (outside | (far & (share < 0.5))), between, reflected)
