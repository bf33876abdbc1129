"""Compares a task's residuals with those of a much finer solve. See "The fine solve" in docs/numerics.md."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from node_cli.checks.probing import tasks_on
from node_cli.checks.rules.coarse_step import OF_NOISE, OF_SPREAD, noise_level, rms
from node_cli.data.dataset import TRAIN, Floats
from node_cli.models.formulas import Formulas
from node_cli.models.paths import PathExpressions
from node_cli.models.user_function import UserFunction
from node_cli.ode.accuracy import Refinement
from node_cli.ode.method import Method, Perturbs
from node_cli.ode.system import Point, Trigger
from node_cli.tensors import to_host
from node_cli.training.backend import Ranks
from node_cli.training.cost import FEW_STATES
from node_cli.training.losses import build_targets
from node_cli.training.quantities import Quantity, observed_quantities
from node_cli.training.simulation import row_points, simulation_problem
from node_cli.training.sizes import initial_states, time_scale
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.task import Scope
from node_cli.training.terms import integral_sizes, path_texts

TIGHTENING = 100
_FINEST_RTOL = {torch.float64: 1e-13, torch.float32: 2e-6}
_OF_SPREAD = {torch.float64: OF_SPREAD, torch.float32: 10 * OF_SPREAD}
_OF_RESIDUAL = 0.02
# Compiled code takes as many steps as this many operations allow. A field that reads the time gets more,
# since nothing in the state announces a pulse.
_WORK, _WORK_FOR_PULSES, _OPERATIONS_A_STEP, _OPERATIONS_A_WEIGHT = 1e7, 1e8, 1000, 14
_FEWEST_FOR_PULSES = 2000
_OTHER_GRIDS = (1.13, 1.29, 1.41)  # Shorter steps by these factors, which only serves to move them.


@dataclass(frozen=True)
class Residuals:
    # Weighted, as the loss has them. An array is one. An objective is one column with one value.
    columns: list[Floats]
    steps: int
    rounding: float  # The share of a value that it may have cost: up to half an epsilon a step.


@dataclass(frozen=True)
class Discrepancy:
    """In the column where it is largest beside what is allowed."""

    name: str
    change: float  # The root mean square, as a share of the column's spread.
    residual: float  # Likewise.
    fine: Method


def applies(tasks: Tasks) -> bool:
    """An `every_step` event makes the solution depend on the steps by design."""
    model = tasks.variables.model
    return model.dynamics is not None and not model.system.triggered_by(Trigger.EVERY_STEP)


def tightest(method: Method, dtype: torch.dtype) -> Refinement:
    """By the fine solve's factor, or as far as rounding allows."""
    return Refinement(float(np.clip((method.rtol + method.atol) / _FINEST_RTOL[dtype], 1, TIGHTENING)))


def reads_time(tasks: Tasks) -> bool:
    """Whether the field does."""
    field = tasks.variables.model.system.field
    if not isinstance(field, UserFunction):
        return any("t" in part.kinds for part in field.modules() if isinstance(part, Formulas))
    if not field.call.uses_time:  # It finds out when it is given two rows at once.
        points = _at_initial_states(tasks)
        with torch.no_grad():
            field(Point(*(part[[0, -1]] if part.dim() else part for part in points)))
    return field.call.uses_time


def _at_initial_states(tasks: Tasks, shift: Floats | float = 0.0) -> Point:
    timeline, backend = tasks.timeline, tasks.backend
    return row_points(timeline, backend.placement, initial_states(timeline, backend)[timeline.owner] + shift)


class FineSolve:
    """Evaluates on this rank alone. It may leave the model's values and the random generators changed."""

    def __init__(self, tasks: Tasks, split: int, scope: Scope, x: Tensor) -> None:
        # Only these losses give plain residuals.
        squares = tasks.loss.name in ("mse", "log", "likelihood", "objective")
        loss = tasks.loss if squares else replace(tasks.loss, name="mse")
        self.tasks = Tasks(tasks.variables, tasks.dataset, replace(tasks.backend, ranks=Ranks()), loss)
        self.split, self.scope, self.x, self.dtype = split, scope, x, tasks.backend.placement.dtype
        self.dataset = tasks.dataset.training() if split == TRAIN else tasks.dataset
        self.span, self.compiled = time_scale(self.dataset), tasks.backend.engine.capabilities.compiled
        self.reads_time, self.quantities = reads_time(tasks), observed_quantities(tasks.variables.model)
        self.solved: dict[Method, Residuals | None] = {}

    def residuals(self, method: Method) -> Residuals | None:
        """None if the solve fails."""
        if (key := replace(method, max_steps=None)) not in self.solved:
            self.solved[key] = self.solve(method)
        return self.solved[key]

    def solve(self, method: Method) -> Residuals | None:
        task = tasks_on(self.tasks, replace(self.tasks.backend, method=method)).get(
            self.split, self.scope, squares=True
        )
        found, model = task.value(self.x), task.variables.model
        if not found.finite:
            return None
        steps = found.accepted + found.rejected
        rounding = 0.5 * torch.finfo(self.dtype).eps * found.accepted / task.units
        if found.errors is None:
            return Residuals([np.array([found.loss])], steps, rounding)
        errors, used = to_host(found.errors) * math.sqrt(task.terms), task.used  # type: ignore[attr-defined]
        table = np.full(used.shape, np.nan)
        table[used] = errors
        jumps = [Quantity("", np.array([j])) for j in range(len(model.observation.names), used.shape[1])]
        if len(jumps) > FEW_STATES:
            jumps = [Quantity("", np.concatenate([each.columns for each in jumps]))]
        cells = (each.of(table) for each in (*self.quantities, *jumps))
        return Residuals([each[~np.isnan(each)] for each in cells], steps, rounding)

    def finer(self, method: Method, steps: int) -> Iterator[Method]:
        """The methods to compare with, best first. `steps` are those that `method` took."""
        count = float(self.step_count(steps))
        budget = 2 * math.ceil(max(count, 4 * self.span / method.longest_step)) + 10 * steps + 1000
        if not method.adaptive:
            yield replace(method, step=min(method.fixed_step / 2, self.span / count), max_steps=None)
            return
        longest = min(method.max_step / 4, self.span / count)
        short = replace(method, max_step=longest, max_steps=budget, perturbs=Perturbs.DERIVATIVES)
        yield short.refined(tightest(method, self.dtype))
        yield short  # Sliding along a jump, for one, takes a step for each unit of tolerance.

    def step_count(self, steps: int) -> float:
        """Over the longest trajectory."""
        spans = sum(each.span for each in self.dataset.trajectories) / self.span
        count = max(1, steps / (spans or 1), _FEWEST_FOR_PULSES * self.reads_time)
        if not self.compiled:
            return count
        cost: float = _OPERATIONS_A_STEP + _OPERATIONS_A_WEIGHT * self.tasks.variables.shared
        if len(self.tasks.variables.model.states) > FEW_STATES:
            backend, problem = (
                self.tasks.backend,
                simulation_problem(self.tasks.timeline, self.tasks.backend.placement),
            )
            cost = max(cost, backend.engine.step_work(problem, backend.method))
        return max(count, (_WORK_FOR_PULSES if self.reads_time else _WORK) / cost / (spans or 1))

    def discrepancy(self, method: Method) -> Discrepancy | None:
        """None if the method is accurate enough, or if nothing can be said."""
        if (own := self.residuals(method)) is None or not (method.adaptive or self.reads_time):
            return None
        fine = next((each for each in self.finer(method, own.steps) if self.residuals(each)), None)
        found = None if fine is None else self.beside(method, fine)
        return None if found is None or self.is_random(method) else found

    def beside(self, method: Method, fine: Method) -> Discrepancy | None:
        """Predictions take other steps than training does, so both must pass.

        Steps may hit a pulse by luck, so `auto` must pass on other grids too.
        """
        plain = (
            replace(method, perturbs=Perturbs.DERIVATIVES)
            if self.split == TRAIN and method.adaptive
            else method
        )
        cheap = self.compiled or self.span / method.max_step < _FEWEST_FOR_PULSES / 10
        lucky = method.automatic and self.reads_time and cheap
        others = (Refinement(factor**5, method.max_step / factor) for factor in _OTHER_GRIDS if lucky)
        grids = (method, plain, *map(plain.refined, others))
        return next(filter(None, (self.compare(each, fine) for each in grids)), None)

    def compare(self, method: Method, fine: Method) -> Discrepancy | None:
        own, best, worst, found = self.residuals(method), self.residuals(fine), 1.0, None
        if own is None or best is None:
            return None
        for j, (a, b) in enumerate(zip(own.columns, best.columns, strict=True)):
            name, spread, size = self.scale_of(j, b)
            residual = min(rms(a), rms(b))
            noise = OF_NOISE * min(noise_level(a), noise_level(b))
            allowed = max(
                _OF_SPREAD[self.dtype] * spread, noise, _OF_RESIDUAL * residual, best.rounding * size
            )
            if rms(a - b) > worst * allowed > 0:
                worst = rms(a - b) / allowed
                found = Discrepancy(name, rms(a - b) / spread, rms(a) / spread, fine)
        return found

    def scale_of(self, column: int, residuals: Floats) -> tuple[str, float, float]:
        """A column's name, and the spread and the size of its data in the residuals' unit."""
        if self.tasks.loss.name == "objective":  # It may be near zero, as a miss that was minimised.
            size = max(rms(residuals), self.objective_size)
            return "the objective", size, size
        if column >= len(self.quantities):
            return "the ends of the segments", 1.0, max(size / spread for spread, size in self.scales)
        return self.quantities[column].name, *self.scales[column]

    @cached_property
    def objective_size(self) -> float:
        """Its value where each state has moved from its start by its own size."""
        model = self.tasks.variables.model
        points = _at_initial_states(self.tasks, np.array(model.state_sizes or 0.0))
        expressions = PathExpressions(model, points.y, path_texts(self.tasks.loss, model))
        integrals = self.tasks.backend.placement.tensor(
            np.tile(integral_sizes(expressions), (len(points.y), 1))
        )
        with torch.no_grad():
            return rms(
                to_host(expressions.readout()(points._replace(y=torch.cat([points.y, integrals], 1)))).sum(1)
            )

    @cached_property
    def scales(self) -> list[tuple[float, float]]:
        targets, scales = build_targets(self.tasks.loss, self.tasks.timeline, TRAIN), []
        for each in self.quantities:
            values, weights = each.of(targets.values), each.of(targets.weights)
            rows = weights != 0
            data = values[rows] * np.median(weights[rows]) if rows.any() else np.ones(1)
            scales.append((float(data.std() or rms(data) or 1.0), rms(data)))
        return scales

    def is_random(self, method: Method) -> bool:
        """Then two solves differ whatever their steps."""
        first, again = self.residuals(method), self.solve(method)
        return first is None or again is None or not all(map(np.array_equal, first.columns, again.columns))
