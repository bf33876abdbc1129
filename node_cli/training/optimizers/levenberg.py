"""Levenberg-Marquardt on the exact Jacobian, with bounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.ode.problem import Ints
from node_cli.tensors import widened
from node_cli.training.least_squares import Linearisation, linearisation
from node_cli.training.optimizers.optimizer import Optimizer, Progress, Stuck
from node_cli.training.tasks.task import Task

_FIRST_DAMPING, _LEAST_DAMPING, _TRIALS = 1e-2, 1e-15, 12
_LONGEST_STEP, _APPROACH, _NEAR_BOUND = 3.0, 0.9, 1e-3
_CORRECTIONS, _GOOD_ENOUGH, _LARGEST_CORRECTION = 4, 0.9, 0.5
_GREATEST_FALL = (0.03, 0.3, 0.7, 1.0, 1.0)
Proposer = Callable[[Tensor, Tensor], Tensor]  # From the residuals at a step already taken, to a point.


@dataclass(frozen=True)
class _Trial:
    x: Tensor
    promised: float  # By the linear model.
    gained: float = 0.0  # Not finite if the point cannot be solved.
    corrections: int = 0


class LevenbergMarquardt(Optimizer):
    saved = ("damping", "metric")

    def __init__(self, task: Task, x: Tensor, tolerance: float) -> None:
        """It has converged when an almost undamped step lowers the loss by less than this share."""
        super().__init__(task, x)
        self.tolerance = max(tolerance, 4 * torch.finfo(x.dtype).eps)
        self.damping, self.metric = _FIRST_DAMPING, torch.zeros_like(widened(x))
        space, device = task.space, self.metric.device
        arrays = (space.named, space.scale, space.ridge, space.low, space.high)
        self.named, self.scale, self.ridge, *self.bounds = (torch.from_numpy(a).to(device) for a in arrays)

    def step(self, indices: Ints | None) -> Progress:
        here = self.task.jacobian(self.x)
        if here.jacobian is None:
            raise Stuck(self.task, self.x, here)
        model = linearisation(here.jacobian, self.task.space.group, self.task.ranks)
        here.jacobian, gradient = None, 2 * (model.half_gradient + self.ridge * widened(self.x))
        if not math.isfinite(here.loss + (norm := gradient.norm().item())):
            raise Stuck(self.task, self.x, here)
        self.descend(model, gradient, here.loss)
        return Progress(here, norm)

    def descend(self, model: Linearisation, gradient: Tensor, loss: float) -> None:
        """Raise the damping until a step lowers the loss. If none does, this is the minimum."""
        metric, free = self.new_metric(model.diagonal), ~self.held(self.x, gradient).to(gradient.device)
        damping, growth, refused = self.damping, 3.0, 0
        for _ in range(_TRIALS):
            interrupt.poll()
            trial = self.attempt(model, self.proposer(model, damping * metric, free), gradient, loss)
            refused += not math.isfinite(trial.gained)
            if trial.gained > 0 or 0 <= trial.promised <= self.tolerance * loss:
                break
            damping, growth = damping * growth, 2 * growth
        self.refused, self.converged = self.refused + refused, not trial.gained > 0
        if trial.gained > 0:
            # Nielsen's rule, but the fewer corrections a step needed, the further the damping may fall.
            change = 1 - (2 * min(trial.gained / trial.promised, 1) - 1) ** 3
            change = max(change, _GREATEST_FALL[trial.corrections])
            self.x, self.metric, self.damping = trial.x, metric, max(_LEAST_DAMPING, damping * change)
            self.converged = max(trial.gained, trial.promised) * (1 + damping) <= self.tolerance * loss

    def attempt(self, model: Linearisation, propose: Proposer, gradient: Tensor, loss: float) -> _Trial:
        """A step that gains less than promised is solved for again, from the residuals at its end.

        That is a second-order correction: it follows a curved valley for the price of a solve, with no
        Jacobian and no factorisation. See "Levenberg-Marquardt" in docs/numerics.md.
        """
        here = widened(self.x)
        x = propose(model.residuals, torch.zeros_like(here))
        step = widened(x) - here
        best = _Trial(x, -float(gradient @ step + model.curvature(step) + self.ridge @ step.square()))
        for correction in range(1 + _CORRECTIONS if best.promised > 0 else 0):
            there = self.task.value(x)
            if correction and not loss - there.loss > best.gained:
                break
            best = _Trial(x, best.promised, loss - there.loss, correction)
            if there.errors is None or not there.finite or best.gained >= _GOOD_ENOUGH * best.promised:
                break
            x = propose(widened(there.errors), widened(x) - here)
            if (
                not ((widened(x) - here - step) / self.scale).norm()
                <= _LARGEST_CORRECTION * (step / self.scale).norm()
            ):
                break
        return best

    def new_metric(self, diagonal: Tensor) -> Tensor:
        """Marquardt's scaling by the diagonal of J'J. Network weights share its mean, so they stay small."""
        weights = ~self.named
        shared = (diagonal * weights).sum() / weights.sum().clamp(min=1)
        floor = 1e-12 * (diagonal * self.scale**2).max() / self.scale**2 + 1e-200
        return torch.maximum(0.5 * self.metric, torch.where(self.named, diagonal, shared)).maximum(floor)

    def proposer(self, model: Linearisation, damping: Tensor, free: Tensor) -> Proposer:
        x, stiffness = widened(self.x), damping + self.ridge
        inverse_root, start = free * stiffness.rsqrt(), free * -self.ridge * x / stiffness
        solve, blocked, stop = model.damped(inverse_root), torch.zeros_like(free), x
        if self.task.space.named.any():
            target = x + solve(model.residuals, torch.zeros_like(x), start)
            stop = self.limited(x, target)
            if (blocked := (target - stop).abs() > 0).any():  # The others are fitted again around these.
                solve, start = model.damped(inverse_root * ~blocked), torch.where(blocked, stop - x, start)

        def propose(residuals: Tensor, taken: Tensor) -> Tensor:
            point = torch.where(blocked, stop, x + solve(residuals, taken, start))
            return self.project(point.to(self.x.dtype).to(self.x.device))

        return propose

    def limited(self, x: Tensor, target: Tensor) -> Tensor:
        """Limits long steps and approaches bounds gradually: a parameter may have no effect out there."""
        longest = torch.where(self.named, _LONGEST_STEP * x.abs().maximum(self.scale), torch.inf)
        target = target.clamp(x - longest, x + longest)
        inside = target.clamp(*self.bounds)
        by_stages = (inside != target) & ((inside - x).abs() > _NEAR_BOUND * self.scale)
        return torch.where(by_stages, x.lerp(inside, _APPROACH), inside)
