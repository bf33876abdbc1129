"""wrong-gradient: the gradient against finite differences of the loss, on the steps that the solver took.

The comparison is made a little way from the start, which is often on a kink, a bound or an optimum.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from node_cli import interrupt
from node_cli.checks.groups import Group, inward, is_users_module, listing, only, place_of_group, random_move
from node_cli.checks.probing import (
    is_sound,
    longest_step,
    on_torch,
    same_random_numbers,
    tasks_on,
    with_method,
)
from node_cli.checks.rehearsal.first_call import FirstCall
from node_cli.checks.rules.gradient_cuts import find_cuts, wrong_function
from node_cli.checks.stack import Place
from node_cli.data.dataset import Floats
from node_cli.diagnostic import Code, Diagnostic, Severity
from node_cli.engines.eager.engine import TorchEngine, TorchSolver
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.problem import Ints, Problem
from node_cli.ode.solution import Solution
from node_cli.ode.solver import Solver
from node_cli.tensors import to_host
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.task import Task

TOLERANCE = 1e-3
# Difference steps, relative to each value's size, in the order tried.
_LENGTHS = (1e-6, 1e-5, 1e-4, 1e-7, 1e-3, 1e-8, 1e-2)
_OFFSETS = (1e-2, 1e-4)
_DIRECTIONS = 2
_METHODS_MAY_DIFFER, _REFINEMENT = 0.02, 4


class _HeldEngine(TorchEngine):
    def bind(self, problem: Problem, method: Method) -> _HeldSolver:
        return _HeldSolver(TorchSolver(problem, method))

    def for_searching(self) -> TorchEngine:
        return TorchEngine()


class _HeldSolver(Solver):
    """Keeps to the steps of its first solve."""

    def __init__(self, solver: TorchSolver) -> None:
        self.solver, self.problem, self.method, self.recorded = solver, solver.problem, solver.method, False

    def held(self, weights: Tensor, parameters: Tensor) -> TorchSolver:
        if not self.recorded and self.solver.method.adaptive:
            solver = self.solver.on_recorded_grid(weights, parameters)
            # Now the tolerances only end implicit stages, which are differentiated as if they were exact.
            self.solver, self.recorded = replace(solver, method=solver.method.tightened(1e3)), True
        return self.solver

    def solve(self, weights: Tensor, parameters: Tensor, log_events: bool = False) -> Solution:
        return self.held(weights, parameters).solve(weights, parameters, log_events)

    def jacobian(self, weights: Tensor, parameters: Tensor, indices: Ints | None = None) -> Solution:
        return self.held(weights, parameters).jacobian(weights, parameters, indices)

    def _record_for_reverse(self, weights: Tensor, parameters: Tensor, indices: Ints | None) -> Solution:
        return self.held(weights, parameters).record(weights, parameters, indices)


@dataclass(frozen=True)
class Mismatch:
    group: Group
    claimed: float
    measured: float


@dataclass
class Verdict:
    agreed: list[Group] = field(default_factory=list)
    undecided: list[Group] = field(default_factory=list)  # The differences did not converge.
    wrong: list[Mismatch] = field(default_factory=list)


class _Point:
    def __init__(self, task: Task, x: Floats, gradient: Floats, loss: float, seed: int) -> None:
        self.task, self.x, self.gradient, self.loss = task, x, gradient, loss
        self.move = random_move(task.variables, x, seed)

    def difference(self, direction: Floats, length: float) -> float:
        interrupt.poll()
        losses, placement = [], self.task.backend.placement
        for x in (self.x + length * direction, self.x - length * direction):
            with same_random_numbers(placement):
                losses.append(self.task.value(placement.tensor(x)).loss)
        return (losses[0] - losses[1]) / (2 * length)

    def compare(self, group: Group, direction: Floats) -> Mismatch | bool:
        """True if the central difference agrees at any step length, and False if undecided.

        A Mismatch needs three consecutive lengths whose differences agree with each other.
        """
        parts, found = self.gradient * direction, {}
        claimed, size = float(parts.sum()), float(np.linalg.norm(parts))
        rounding = 1e-9 * abs(self.loss)
        for length in _LENGTHS:
            found[length] = measured = self.difference(direction, length)
            if abs(measured - claimed) <= TOLERANCE * max(size, abs(claimed)) + rounding:
                return True
        values = np.array([found[length] for length in sorted(found)])
        for run in np.lib.stride_tricks.sliding_window_view(values, 3):
            lost_in_rounding = values.any() and not run.all()
            if np.isfinite(run).all() and not lost_in_rounding and np.ptp(run) < 0.05 * abs(run[1] - claimed):
                length = float(np.linalg.norm(direction) if len(group.positions) > 1 else direction.sum())
                return Mismatch(group, claimed / length, run[1] / length)
        return False


def _gradient_at(task: Task, x: Floats) -> tuple[Floats, float] | None:
    with same_random_numbers(task.backend.placement):
        evaluation = task.gradient(task.backend.placement.tensor(x))
    return (
        (to_host(evaluation.gradient), evaluation.loss)
        if is_sound(evaluation) and evaluation.gradient is not None
        else None
    )


class GradientCheck:
    """Compares the torch engine's backprop with differences, then the run's gradient with backprop."""

    def __init__(self, tasks: Tasks, start: Floats) -> None:
        self.tasks, self.start, self.variables = tasks, start, tasks.variables
        self.point = self._near_start(seed=1)

    def _near_start(self, seed: int) -> _Point | None:
        backend = on_torch(self.tasks.backend, _HeldEngine(), sensitivity=Sensitivity.BACKPROP)
        for offset in _OFFSETS:
            x = inward(self.variables, self.start, offset * random_move(self.variables, self.start, seed))
            task = tasks_on(self.tasks, backend).get()
            if found := _gradient_at(task, x):
                return _Point(task, x, *found, seed=seed + 100)
        return None

    def has_gradient(self, group: Group) -> bool:
        return self.point is None or bool(self.point.gradient[group.positions].any())

    def against_differences(self, groups: list[Group]) -> Verdict:
        """Compare along each group, then along all that agreed. A mismatch must recur at a second point."""
        verdict = Verdict()
        if (point := self.point) is None:
            return Verdict(undecided=groups)
        for group, outcome in self._outcomes(point, groups, verdict):
            if isinstance(outcome, Mismatch):
                verdict.wrong.append(outcome)
            elif group in groups:
                (verdict.agreed if outcome else verdict.undecided).append(group)
        if verdict.wrong and (second := self._near_start(seed=2)):
            for mismatch in list(verdict.wrong):
                direction = only(mismatch.group.positions, second.move)
                if not isinstance(second.compare(mismatch.group, direction), Mismatch):
                    verdict.wrong.remove(mismatch)
                    verdict.undecided.append(mismatch.group)
        return verdict

    def _outcomes(
        self, point: _Point, groups: list[Group], verdict: Verdict
    ) -> Iterator[tuple[Group, Mismatch | bool]]:
        for group in groups:
            yield group, point.compare(group, only(group.positions, point.move))
        if len(verdict.agreed) > 1 and not verdict.wrong:
            whole = Group("the trained values", np.concatenate([group.positions for group in verdict.agreed]))
            for seed in range(_DIRECTIONS):
                direction = only(whole.positions, random_move(self.variables, point.x, seed))
                yield whole, point.compare(whole, direction)

    def against_backprop(self) -> list[Diagnostic]:
        """A continuous adjoint, or another grid, differs by an error that shrinks with the steps."""
        backend, method = self.tasks.backend, self.tasks.backend.method
        if self.point is None or (
            backend.engine.capabilities.reference and method.sensitivity == Sensitivity.BACKPROP
        ):
            return []
        coarse = self._distance(self.point, self.tasks, self.point.gradient)
        if not coarse > _METHODS_MAY_DIFFER:
            return []
        if method.adaptive:
            finer = with_method(replace(backend, method=method.tightened(100)), max_steps=None)
        else:
            finer = with_method(backend, step=longest_step(self.tasks) / _REFINEMENT, max_steps=None)
        reference = tasks_on(self.tasks, on_torch(finer, sensitivity=Sensitivity.BACKPROP)).get()
        found = _gradient_at(reference, self.point.x)
        if not found or not self._distance(self.point, tasks_on(self.tasks, finer), found[0]) > 0.7 * coarse:
            return []
        message = (
            f"The gradient of sensitivity={method.sensitivity} on the {backend.engine.name} engine is "
            f"{coarse:.0%} away from that of backprop, and finer steps do not close the gap."
        )
        fix = "Use sensitivity=backprop engine=torch."
        return [Diagnostic(Code.WRONG_GRADIENT, message, fix, key="sensitivity", phase="backward")]

    def _distance(self, point: _Point, tasks: Tasks, reference: Floats) -> float:
        found, size = _gradient_at(tasks.get(), point.x), np.linalg.norm(reference * point.move)
        return (
            float(np.linalg.norm((found[0] - reference) * point.move) / size) if found and size else math.nan
        )


def explain_mismatches(tasks: Tasks, wrong: list[Mismatch]) -> Diagnostic:
    first, model = wrong[0], tasks.variables.model
    place, operation = place_of_group(model, first.group), None
    cause, fix = "", "Look for a step that autograd cannot follow, or a hand-written derivative."
    if is_users_module(model):
        place, operation, cause, fix = _suspect(tasks) or (place, operation, cause, fix)
    along = "" if len(first.group.positions) == 1 else " along one direction"
    message = (
        f"The gradient is wrong for {listing([each.group for each in wrong])}: for {first.group.name} it is "
        f"{first.claimed:.4g}{along}, and finite differences give {first.measured:.4g}.{cause}"
    )
    # A module's own loss may stop a gradient on purpose, as for a target network.
    severity: Severity = "warning" if model.own_loss and "backward" not in cause else "error"
    return Diagnostic(
        Code.WRONG_GRADIENT, message, fix, severity, *place, operation, first.group.name, phase="backward"
    )


def _suspect(tasks: Tasks) -> tuple[Place, str | None, str, str] | None:
    call = FirstCall(tasks.variables.model, tasks.dataset, tasks.backend.placement)
    if function := wrong_function(call):
        name, place = function
        fix = "Correct the derivative, or write the function in torch operations and leave it to autograd."
        return place, name, f" {name}.backward is not the derivative of its forward.", fix
    for cut in find_cuts(call):
        fix = "Keep the value a tensor that autograd follows, all the way to the result."
        return cut.place, cut.operation, f" {cut.operation} cuts off a part of it.", fix
    return None
