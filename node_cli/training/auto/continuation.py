"""From short pieces of the data to the whole, in steps as long as the model so far can predict."""

import math
from dataclasses import replace

from torch import Tensor

from node_cli.data.dataset import TRAIN, Floats
from node_cli.diagnostic import FailedSolve
from node_cli.ode.solution import Status
from node_cli.tensors import widened
from node_cli.training.auto.aliasing import is_aliased
from node_cli.training.auto.chaos import amplification
from node_cli.training.auto.noise import next_penalty, noisy_states
from node_cli.training.auto.outline import Extent, settles_first
from node_cli.training.auto.plateaus import redrawn
from node_cli.training.auto.restarts import Restarts, doubt_of
from node_cli.training.cost import FEW_STATES
from node_cli.training.misfit import Grade, worst_misfit
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.planner import Finish, Iterate, Planner, Route, Signature, or_infinite
from node_cli.training.review import Review
from node_cli.training.stages import Stage
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.fit import Fit
from node_cli.training.tasks.likelihood import LikelihoodFit
from node_cli.training.tasks.task import Scope, Task

# A prediction holds while it leaves this much of the variance, plus a multiple of what the fit itself left.
_PREDICTS, _SLACK = 0.1, 3.0
_DESCRIBES = 0.3  # The most that a fit to segments may leave, for its model to be believed.
# Errors that grow by the first factor over a record rule out a whole fit. The second explains a failed one.
_HOPELESS, _CHAOTIC = math.log(1e5), math.log(1e2)
_HOPELESS_IF_MANY = math.log(1e3)  # Many noisy starts are fitted by differences, which cope with less.
_REDRAWS = 2
_PENALTY_ROUNDS, _SETTLED, _STIFFEST = 4, 2.0, 4.0


class AutoPlanner(Planner):
    adapts = True

    def __init__(self, tasks: Tasks, stages: list[Stage], selects: bool, seed: int) -> None:
        # Only a network can overfit in a way that stopping early cures.
        super().__init__(tasks, stages, selects and not tasks.variables.space.named.all())
        self.seed = seed

    def resumed(self, saved: Signature, route: Route | None, index: int, first: Tensor) -> Route | None:
        mine = self.signature()
        if route is not None:
            return replace(route, first=first) if saved == mine else None
        if (saved[0], saved[-1]) != (mine[0], mine[-1]):
            return None
        # Format 1 kept no route, as its warm-ups were planned in advance.
        warm_ups = [replace(self.outline[0], segment=segment) for _, segment in saved[:-1]]
        return Route((*warm_ups, self.outline[-1]), first)

    def doubt(self, review: Review, guess: Tensor) -> int:
        return int(doubt_of(review, guess))

    def may_rescue(self, stuck: Stuck) -> bool:
        """Not from a NaN, which is more likely a mistake in the equations than a poor guess."""
        failure = stuck.evaluation.failure
        blew_up = failure is not None and failure.cause != FailedSolve(Status.NON_FINITE)
        votes = stuck.task.ranks.sum(widened(stuck.x).new_tensor(float(blew_up)))
        return bool(votes[0] > 0) and bool(self.tasks.variables.space.named.all())

    def further(
        self, finishes: list[Finish], goal: Stage, guess: Tensor, best: Tensor | None
    ) -> Route | None:
        return Restarts(self.tasks, self.outline, self.seed).route(finishes, goal, guess, best)

    def after(self, route: Route, index: int, x: Tensor) -> tuple[Route, Tensor] | None:
        done, goal = Iterate(route.stages[index], x), route.stages[-1]
        taken = replace(route, stages=route.stages[: index + 1])
        if index + 1 == len(route.stages):
            following = self.at_horizon_instead(taken, done) or self.with_next_penalty(taken, done)
        elif done.stage.scope != goal.scope:
            if self.describes(done):
                taken = replace(taken, fallback=done)
            following = self.longer(taken, done, goal)
        elif self.is_settling(done.stage):
            taken, following = self.settled(taken, done, goal)
        else:  # Only the last stage's precision is missing.
            following = None if self.is_beaten(route, x) else Iterate(goal, x)
        if following is None:
            return None
        expected = (goal,) if following.stage.warm_up else ()
        return replace(taken, stages=(*taken.stages, following.stage, *expected)), following.x

    def is_settling(self, stage: Stage) -> bool:
        """Whether it is a warm-up that goes on to the goal's scope. Further starts have their own."""
        return stage.warm_up and not stage.logarithmic and settles_first(self.tasks, stage.optimizer)

    def settled(self, route: Route, done: Iterate, goal: Stage) -> tuple[Route, Iterate]:
        """The warm-up again, with idle values drawn anew; or else the goal, from the best of those."""
        stage, task = done.stage, self.task(done.stage)
        if route.kept and not or_infinite(task.value(done.x).loss) < task.value(route.kept.x).loss:
            done = route.kept
        rounds = route.stages.count(stage)
        if rounds <= _REDRAWS and stage.optimizer == "lm" and task.space.named.all():
            whole = self.tasks.get()
            of_noise = whole.noise.trained if isinstance(whole, LikelihoodFit) else set()
            x = redrawn(task, done.x, of_noise, self.seed + rounds) if len(task.space.logarithmic) else None
            if x is not None and task.value(x).finite:
                return replace(route, kept=done), Iterate(stage, x)
        x = done.x if goal.segment else self.unless_harmed(goal, done.x, route.first)
        return replace(route, kept=None), Iterate(goal, x)

    def skipped(self, route: Route, index: int, x: Tensor) -> tuple[Route, Tensor]:
        return super().skipped(replace(route, kept=None), index, route.kept.x if route.kept else x)

    def is_beaten(self, route: Route, x: Tensor) -> bool:
        if route.to_beat < math.inf and not self.task(route.stages[-1]).value(x).loss < route.to_beat:
            return True
        return route.shuns_aliases and is_aliased(self.tasks, x)

    def longer(self, route: Route, done: Iterate, goal: Stage) -> Iterate:
        """At least twice as long as the last, and as much longer as the model predicts."""
        stage, extent = done.stage, Extent(self.tasks, goal)
        limit = _PREDICTS + _SLACK * self.unexplained(self.task(stage), done.x)
        if not goal.segment and self.predicts(goal.scope, done, None, limit):
            return self.whole(route, done, goal)
        path, reach = self.hidden_path(done), stage.scope
        while (scope := extent.doubled(reach)) is not None and self.predicts(scope, done, path, limit):
            reach = scope
        # Once there is a horizon it stays, or later starts would win by shortening it.
        may_stop = goal.segment == self.outline[-1].segment and (scope is not None or not goal.segment)
        stuck = may_stop and reach == stage.scope and route.fallback is done
        if stuck and self.amplification(done) > _HOPELESS:
            return self.at_horizon(done, goal)
        if may_stop and route.fallback is done and not stuck and self.is_large_and_chaotic(done):
            return self.at_horizon(done, goal, reach)
        if scope is not None and reach == stage.scope:
            reach = scope
        elif scope is None and (reach == stage.scope or stage.first_order):
            return self.whole(route, done, goal)
        return self.begun(stage.on(extent.freed(reach, stage)), done, path)

    def is_large_and_chaotic(self, done: Iterate) -> bool:
        """Longer warm-ups would not tell, as their starts are too many to fit and so are noise."""
        if len(self.tasks.variables.model.states) <= FEW_STATES:
            return False
        return self.amplification(done) > (_HOPELESS_IF_MANY if noisy_states(self.tasks.get()) else _HOPELESS)

    def whole(self, route: Route, done: Iterate, goal: Stage) -> Iterate:
        # A further start has to earn its last stage, so it first fits everything as a warm-up.
        # And a model of short pieces may predict what a likelihood finds impossible: a negative count.
        stage = done.stage.on(goal.scope) if done.stage.logarithmic or self.is_settling(done.stage) else goal
        stage = replace(stage, squares=False) if stage.logarithmic else stage
        if goal.segment:
            return self.begun(stage, done)
        values = self.unless_harmed(stage, done.x[: self.tasks.variables.size], route.first)
        return Iterate(stage, values)

    def unless_harmed(self, stage: Stage, warmed: Tensor, first: Tensor) -> Tensor:
        """A model that predicts the data from the outset is never exchanged for a worse one."""
        warm, cold = self.loss(stage, warmed), self.loss(stage, first)
        good = cold < warm and self.unexplained(self.task(stage), first) < _PREDICTS
        return first if good or self.is_far_worse(stage, warm, cold) else warmed

    def at_horizon(self, done: Iterate, goal: Stage, reach: Scope | None = None) -> Iterate:
        scope = Extent(self.tasks, goal).freed(reach or done.stage.scope, goal)
        if goal.optimizer == "lm" and self.needs_free_starts(free := scope._replace(free_starts=True)):
            scope = free
        return self.begun(goal.on(scope), done)

    def needs_free_starts(self, free: Scope) -> bool:
        """Noisy starts would bias the parameters that are reported, so they are fitted within any limit."""
        if not (self.tasks.variables.has_parameters and noisy_states(self.tasks.get())):
            return False
        workload = self.tasks.get(TRAIN, free).workload
        return not (workload.why_not_lm() or workload.why_no_equations())

    def at_horizon_instead(self, route: Route, done: Iterate) -> Iterate | None:
        """Goes back to the segments that fitted, if it was chaos that spoilt the fit to the whole."""
        if route.fallback is None or done.stage.segment:
            return None
        errors = self.task(done.stage).errors(done.x)
        if errors is not None and (misfit := worst_misfit(errors)) and misfit.grade < Grade.POOR:
            return None
        return (
            self.at_horizon(route.fallback, done.stage)
            if self.amplification(route.fallback) > _CHAOTIC
            else None
        )

    def with_next_penalty(self, route: Route, done: Iterate) -> Iterate | None:
        stage = done.stage
        rounds = sum(each.scope == stage.scope for each in route.stages)
        if not stage.penalty or rounds >= _PENALTY_ROUNDS or stage.optimizer != "lm":
            return None
        penalty = next_penalty(self.task(stage), done.x) or stage.penalty
        penalty = min(penalty, _STIFFEST * self.outline[-1].penalty)  # Or a weak signal could be shrunk away.
        if 1 / _SETTLED < penalty / stage.penalty < _SETTLED:
            return None
        return Iterate(replace(stage, penalty=penalty), done.x)

    def begun(self, stage: Stage, done: Iterate, path: Floats | None = None) -> Iterate:
        if stage.scope == done.stage.scope:
            return Iterate(stage, done.x)
        path = self.hidden_path(done) if path is None and stage.segment else path
        return Iterate(stage, self.task(stage).start_from(done.x[: self.tasks.variables.size], path))

    def hidden_path(self, done: Iterate) -> Floats | None:
        """Hidden states keep their phase only if longer segments take them over from the shorter."""
        task, model = self.task(done.stage), self.tasks.variables.model
        hidden = len(model.states) > len(model.observation.states)
        return task.path(done.x) if hidden and isinstance(task, Fit) and done.stage.segment else None

    def unexplained(self, task: Task, x: Tensor) -> float:
        errors = task.errors(x)
        return math.inf if errors is None else errors.unexplained

    def predicts(self, scope: Scope, done: Iterate, path: Floats | None, limit: float) -> bool:
        task = self.tasks.get(TRAIN, scope, squares=True)
        return self.unexplained(task, task.start_from(done.x[: self.tasks.variables.size], path)) < limit

    def describes(self, done: Iterate) -> bool:
        errors = self.task(done.stage).errors(done.x) if done.stage.segment else None
        misfit = None if errors is None or errors.unexplained > _DESCRIBES else worst_misfit(errors)
        return misfit is not None and misfit.grade < Grade.POOR

    def amplification(self, done: Iterate) -> float:
        if self.tasks.needs_whole:  # So it may not stay on segments, chaos or not.
            return 0.0
        free = self.begun(replace(done.stage, free_starts=True, squares=True), done)
        task = self.task(free.stage)
        return amplification(task, free.x) if isinstance(task, Fit) else 0.0
