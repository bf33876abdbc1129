"""Levenberg-Marquardt with bounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.ode.problem import Ints
from node_cli.tensors import widened
from node_cli.training.cost import Way
from node_cli.training.linearisation import Linearisation
from node_cli.training.misfit import NEGLIGIBLE, SOLVER_ERROR
from node_cli.training.optimizers.optimizer import Optimizer, Progress, Stuck
from node_cli.training.tasks.task import Task

_FIRST_DAMPING, _LEAST_DAMPING, _TRIALS, _RETREAT = 1e-2, 1e-15, 12, 100
_LONGEST_STEP, _LONGEST_LEAP, _APPROACH, _NEAR_BOUND = 3.0, 2.0, 0.9, 1e-3
_GOOD_ENOUGH, _LARGEST_CORRECTION = 0.9, 0.5
_EASE, _TIGHTEN, _MOST_EASING = 0.5, 4.0, 1e-4
_AT_REST, _LEAST_CURVATURE = 1e-4, 1e-4
# The least factor on the damping, after each number of corrections that a step may have. A network's valleys
# are more curved, and its Jacobian is dearer beside a solve.
_FALLS, _NETWORK_FALLS = (0.03, 0.3, 0.7, 1.0, 1.0), (0.03, 0.2, 0.3, 0.5, 0.7, 0.7, 1.0, 1.0, 1.0)
# From the residuals at a step already taken, to a point and the step to it.
Proposer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class _Point:
    x: Tensor
    model: Linearisation
    gradient: Tensor
    loss: float
    trials: Task


@dataclass(frozen=True)
class _Trial:
    x: Tensor
    promised: float  # By the linear model.
    gained: float = 0.0  # Not finite if the point cannot be solved.
    corrections: int = 0


class LevenbergMarquardt(Optimizer):
    saved = ("damping", "metric", "previous", "easing", "slopes")

    def __init__(self, task: Task, x: Tensor, tolerance: float, logarithmic: bool = False) -> None:
        """It has converged when an almost undamped step lowers the loss by less than this share.

        If `logarithmic`, it steps in the logarithms of the parameters that have a size, with equal damping.
        It always does for those with `scale: log`.
        """
        super().__init__(task, x)
        self.tolerance = max(tolerance, 4 * torch.finfo(x.dtype).eps)
        self.damping, self.metric = _FIRST_DAMPING, torch.zeros_like(widened(x))
        self.previous: Tensor | None = None  # The last point that had a Jacobian.
        space, device, listed = task.space, self.metric.device, np.zeros(len(x), bool)
        sized = ~np.isin(np.arange(len(x)), space.unsized)
        listed[list(task.variables.listed.values()) if logarithmic else space.logarithmic] = True
        arrays = (space.named, sized, listed & sized, space.scale, space.ridge, space.low, space.high)
        self.named, self.sized, self.logarithmic, self.guessed, self.ridge, *self.bounds = (
            torch.from_numpy(array).to(device) for array in arrays
        )
        self.any_logarithmic, self.in_network = bool(listed.any()), (~self.named).nonzero()[:, 0]
        # For `scale: log`: a factor on each one's damping, and the last gradient.
        self.easing, self.slopes = torch.ones_like(self.metric), torch.zeros_like(self.metric)
        self.eased = torch.from_numpy(space.logarithmic).to(device)
        self.falls = _NETWORK_FALLS if len(self.in_network) else _FALLS
        self.sound: Tensor | None = None  # The last point whose gradient was found finite.
        # A large model's steps are too dear to spend on the solver's error, or on a network for ever.
        self.is_rough = task.workload.way != Way.EXACT
        self.good_as_exact = NEGLIGIBLE / 10 if len(self.in_network) else SOLVER_ERROR
        # Of the step in hand:
        self.scale, self.by_factors, self.trial_steps = self.guessed, self.logarithmic, 0

    def step(self, indices: Ints | None) -> Progress:
        self.trial_steps = 0
        try:
            return self.step_from(self.x, self.damping)
        except Stuck:  # A loss can be finite where its derivative is not. That step is taken back.
            if self.previous is None:
                raise
        progress = self.step_from(self.previous, _RETREAT * max(self.damping, _FIRST_DAMPING))
        self.refused += 1
        return progress

    def final(self) -> Tensor:
        if self.previous is None or self.converged or self.sound is self.x:
            return self.x
        if (gradient := self.task.gradient(self.x).gradient) is None or not gradient.isfinite().all():
            return self.previous
        self.sound = self.x
        return self.x

    def step_from(self, x: Tensor, damping: float) -> Progress:
        here = self.task.jacobian(x, damping)
        if here.jacobian is None:
            raise Stuck(self.task, x, here)
        model = Linearisation(here.jacobian, self.task.space, self.task.ranks)
        here.jacobian, gradient = None, 2 * (model.half_gradient + self.ridge * widened(x))
        if not math.isfinite(here.loss + (norm := gradient.norm().item())):
            raise Stuck(self.task, x, here)
        self.measure(widened(x), model.diagonal, self.task.magnitude(here.loss))
        self.descend(_Point(x, model, gradient, here.loss, self.task.for_trials(here)), damping)
        return Progress(here, norm, self.trial_steps)

    def measure(self, x: Tensor, diagonal: Tensor, loss: float) -> None:
        """A guess of zero says nothing of units. The change that could remove the loss does."""
        self.scale = self.guessed
        if len(self.task.space.unsized):
            telling = torch.maximum((loss / diagonal).sqrt(), x.abs())
            self.scale = torch.where(self.sized | ~telling.isfinite() | (telling == 0), self.scale, telling)
        if self.any_logarithmic:
            self.by_factors = self.logarithmic & (x != 0)
            self.scale = torch.where(self.by_factors, x.abs(), self.scale)

    def descend(self, point: _Point, damping: float) -> None:
        """Raise the damping until a step lowers the loss. If none does, this is the minimum."""
        metric, loss = self.new_metric(point.model.diagonal), self.task.magnitude(point.loss)
        free = ~self.held(point.x, point.gradient).to(point.gradient.device)
        growth, refused, easing = 3.0, 0, self.new_easing(point.gradient)
        for _ in range(_TRIALS):
            interrupt.poll()
            trial = self.attempt(point, self.proposer(point, damping * metric * easing, free))
            refused += not math.isfinite(trial.gained)
            if trial.gained > 0 or 0 <= trial.promised <= self.tolerance * loss:
                break
            damping, growth = damping * growth, 2 * growth
        self.x = self.previous = point.x
        self.easing, self.slopes = easing, point.gradient
        self.refused, self.converged = self.refused + refused, not trial.gained > 0
        if trial.gained > 0:
            # Nielsen's rule, but the fewer corrections a step needed, the further the damping may fall.
            change = 1 - (2 * min(trial.gained / trial.promised, 1) - 1) ** 3
            change = max(change, self.falls[trial.corrections])
            self.x, self.metric, self.damping = trial.x, metric, max(_LEAST_DAMPING, damping * change)
            undamped = max(trial.gained, trial.promised) * self.shortening(damping, metric)
            self.converged = undamped <= self.tolerance * loss
            if self.is_rough and abs(point.loss - trial.gained) <= self.good_as_exact * self.task.variance:
                move = self.largest_move(point.x, trial.x) * (1 + damping / _LEAST_CURVATURE)
                self.converged |= move < _AT_REST

    def largest_move(self, before: Tensor, after: Tensor) -> float:
        """Of a listed parameter, as a share of its value."""
        places = list(self.task.variables.listed.values())
        return max(((after - before) / before)[places].abs().nan_to_num().tolist(), default=0.0)

    def shortening(self, damping: float, metric: Tensor) -> float:
        """By how much the damping may cut a step's gain. Some weights feel no curvature but their penalty."""
        if self.is_rough and len(self.in_network):
            return 1 + damping / _LEAST_CURVATURE
        if self.task.ridge is None:
            return 1 + damping
        return 1 + damping * max(1, float((metric / self.ridge)[self.ridge > 0].max()))

    def attempt(self, point: _Point, propose: Proposer) -> _Trial:
        """A step that gains less than promised is solved for again, from the residuals at its end.

        That is a second-order correction: it follows a curved valley for the price of a solve, with no
        Jacobian and no factorisation. See "Levenberg-Marquardt" in docs/numerics.md.
        """
        x, step = propose(point.model.residuals, torch.zeros_like(point.gradient))
        promised = -float(point.gradient @ step + point.model.curvature(step) + self.ridge @ step.square())
        if len(self.in_network) and self.is_leap(point.x, step):
            return _Trial(x, math.inf)
        best, taken = _Trial(x, promised), step
        for correction in range(len(self.falls) if promised > 0 else 0):
            there = point.trials.value(x)
            self.trial_steps += there.accepted + there.rejected
            if correction and not point.loss - there.loss > best.gained:
                break
            best = _Trial(x, promised, point.loss - there.loss, correction)
            if there.errors is None or not there.finite or best.gained >= _GOOD_ENOUGH * promised:
                break
            x, taken = propose(point.model.jacobian.residuals_at(there.errors), taken)
            if not ((taken - step) / self.scale).norm() <= _LARGEST_CORRECTION * (step / self.scale).norm():
                break
        return best

    def is_leap(self, x: Tensor, step: Tensor) -> bool:
        """A step far longer than the weights may lower the loss, but it saturates a network for good."""
        weights = self.in_network
        return bool(step[weights].norm() > _LONGEST_LEAP * widened(x)[weights].norm().clamp(min=1))

    def new_metric(self, diagonal: Tensor) -> Tensor:
        """Marquardt's scaling by the diagonal of J'J. Network weights share its mean, so they stay small."""
        weights, effects = ~self.named, diagonal * self.scale**2
        shared = (diagonal * weights).sum() / weights.sum().clamp(min=1)
        floor = 1e-12 * effects.max() / self.scale**2 + 1e-200
        metric = torch.maximum(0.5 * self.metric, torch.where(self.named, diagonal, shared))
        if self.any_logarithmic:  # Marquardt's would let a parameter with little effect run off to infinity.
            mean = (effects * self.by_factors).sum() / self.by_factors.sum().clamp(min=1)
            metric = torch.where(self.by_factors, mean / self.scale**2, metric)
        return metric.maximum(floor)

    def new_easing(self, gradient: Tensor) -> Tensor:
        """As in Rprop: less damping while a slope keeps its sign, or one that overshoots holds all back."""
        if not len(self.eased):
            return self.easing
        signs = (gradient * self.slopes)[self.eased].sign()
        eased = self.easing[self.eased] * torch.where(signs < 0, _TIGHTEN, torch.where(signs > 0, _EASE, 1))
        return self.easing.index_copy(0, self.eased, eased.clamp(_MOST_EASING, 1))

    def proposer(self, point: _Point, damping: Tensor, free: Tensor) -> Proposer:
        model, x, stiffness = point.model, widened(point.x), damping + self.ridge
        inverse_root, start = free * stiffness.rsqrt(), free * -self.ridge * x / stiffness
        solve, blocked, stop = model.damped(inverse_root), torch.zeros_like(free), x
        if self.task.space.named.any():
            target = x + solve(model.residuals, torch.zeros_like(x), start)
            stop = self.limited(x, target)
            if (blocked := (target - stop).abs() > 0).any():  # The others are fitted again around these.
                solve, start = model.damped(inverse_root * ~blocked), torch.where(blocked, stop - x, start)

        def propose(residuals: Tensor, taken: Tensor) -> tuple[Tensor, Tensor]:
            target = torch.where(blocked, stop, x + solve(residuals, taken, start))
            return self.reached(x, target)

        return propose

    def reached(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The point for a target of the linear model, and the step to it in that model's terms."""
        if self.any_logarithmic:
            target = torch.where(self.by_factors, x * (target / x - 1).exp(), target)
        point = self.project(target.to(self.x.dtype).to(self.x.device))
        return point, self.linearised(x, widened(point)) - x

    def linearised(self, x: Tensor, values: Tensor) -> Tensor:
        """Where the linear model has these values. On a log scale, zero and beyond are infinitely far."""
        if not self.any_logarithmic:
            return values
        return torch.where(self.by_factors, x + x * (values / x).clamp(min=0).log(), values)

    def limited(self, x: Tensor, target: Tensor) -> Tensor:
        """Limits long steps and approaches bounds gradually: a parameter may have no effect out there."""
        longest = torch.where(self.named, _LONGEST_STEP * x.abs().maximum(self.scale), torch.inf)
        target = target.clamp(x - longest, x + longest)
        inside = target.clamp(*(self.linearised(x, bound) for bound in self.bounds))
        by_stages = (inside != target) & ((inside - x).abs() > _NEAR_BOUND * self.scale)
        return torch.where(by_stages, x.lerp(inside, _APPROACH), inside)
