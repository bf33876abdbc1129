"""Levenberg-Marquardt on the exact Jacobian, with bounds."""

import math

import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.ode.problem import Ints
from node_cli.training.backend import widened
from node_cli.training.least_squares import Linearisation, linearisation
from node_cli.training.optimizers.optimizer import Optimizer, Progress, Stuck
from node_cli.training.tasks.task import Task

_FIRST_DAMPING, _LEAST_DAMPING, _TRIALS = 1e-2, 1e-14, 12
_APPROACH, _NEAR_BOUND = 0.9, 1e-3


class LevenbergMarquardt(Optimizer):
    saved = ("damping", "metric")

    def __init__(self, task: Task, x: Tensor, tolerance: float) -> None:
        """It has converged when an almost undamped step would lower the loss by less than this share."""
        super().__init__(task, x)
        self.tolerance = max(tolerance, 4 * torch.finfo(x.dtype).eps)
        self.damping, self.metric = _FIRST_DAMPING, torch.zeros_like(widened(x))
        device, space = self.metric.device, task.space
        self.named, self.scale, self.ridge, self.wide_low, self.wide_high = (
            torch.from_numpy(values).to(device)
            for values in (space.named, space.scale, space.ridge, space.low, space.high)
        )

    def step(self, members: Ints | None) -> Progress:
        here, x = self.task.jacobian(self.x), widened(self.x)
        if here.jacobian is None:
            raise Stuck(self.task, self.x, here)
        model = linearisation(here.jacobian, self.task.space.group, self.task.ranks)
        here.jacobian, gradient = None, 2 * (model.half_gradient + self.ridge * x)
        if not math.isfinite(here.loss + (norm := gradient.norm().item())):
            raise Stuck(self.task, self.x, here)
        metric, free = self.new_metric(model.diagonal), ~self.held(self.x, gradient).to(x.device)
        damping, growth, refused = self.damping, 2.0, 0
        for _ in range(_TRIALS):
            interrupt.poll()
            trial = self.project(
                self.proposal(model, x, damping * metric, free).to(self.x.dtype).to(self.x.device)
            )
            step = widened(trial) - x
            promised = -float(gradient @ step + model.curvature(step) + self.ridge @ step.square())
            if torch.equal(trial, self.x):
                break
            if promised > 0:
                gained = here.loss - self.task.value(trial).loss
                refused += not math.isfinite(gained)
                if gained > 0:
                    self.x, self.metric, self.refused = trial, metric, self.refused + refused
                    self.accept(damping, gained, promised, here.loss)
                    return Progress(here, norm)
                if promised <= self.tolerance * here.loss:
                    break
            damping, growth = damping * growth, 2 * growth
        self.converged, self.refused = True, self.refused + refused
        return Progress(here, norm)

    def accept(self, damping: float, gained: float, promised: float, loss: float) -> None:
        """Nielsen's rule, but quicker to trust a step that gave what it promised."""
        self.damping = max(_LEAST_DAMPING, damping * max(0.1, 1 - (2 * min(gained / promised, 1) - 1) ** 3))
        self.converged = max(gained, promised) * (1 + damping) <= self.tolerance * loss

    def new_metric(self, diagonal: Tensor) -> Tensor:
        """Each named variable has its own curvature. Network weights share one, which keeps them small."""
        weights = ~self.named
        shared = (diagonal * weights).sum() / weights.sum().clamp(min=1)
        floor = 1e-12 * (diagonal * self.scale**2).max() / self.scale**2 + 1e-200
        return torch.maximum(0.5 * self.metric, torch.where(self.named, diagonal, shared)).maximum(floor)

    def proposal(self, model: Linearisation, x: Tensor, damping: Tensor, free: Tensor) -> Tensor:
        stiffness = damping + self.ridge
        reach, start = free * stiffness.rsqrt(), free * -self.ridge * x / stiffness
        target = x + model.solve(reach, start)
        if not self.bounded or not (blocked := (target < self.wide_low) | (target > self.wide_high)).any():
            return target
        # On a bound, a rate of zero can hide other variables for good. So go there by stages, and refit the rest.
        bound = target.clamp(self.wide_low, self.wide_high)
        stop = torch.where(
            (bound - x).abs() <= _NEAR_BOUND * self.scale, bound, torch.lerp(x, bound, _APPROACH)
        )
        return torch.where(
            blocked, stop, x + model.solve(reach * ~blocked, torch.where(blocked, stop - x, start))
        )
