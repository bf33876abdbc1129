"""What every engine offers. docs/architecture.md shows how to call it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from node_cli.diagnostic import Diagnostic
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.problem import Ints, Problem
from node_cli.ode.solution import JacobianTape, Solution
from node_cli.ode.system import Point

_EAGER_CALL, _WORK_A_STATE = 2e6, 20  # Of a call of torch's operations; and of a stage, beside its field.


class Solver(ABC):
    """An engine bound to one problem and method. It is re-entrant: no call disturbs another, or its tape.

    `weights` is the flat vector that all trajectories share; numbers after the system's own are ignored.
    `parameters` has a row for each trajectory of the schedule, and the problem's parameter columns.
    `indices` picks some of the trajectories.
    """

    problem: Problem
    method: Method

    @abstractmethod
    def solve(self, weights: Tensor, parameters: Tensor, log_events: bool = False) -> Solution: ...

    @abstractmethod
    def jacobian(self, weights: Tensor, parameters: Tensor, indices: Ints | None = None) -> Solution:
        """A solve with the derivative of every output, carried forward whatever the method's sensitivity."""

    def record(self, weights: Tensor, parameters: Tensor, indices: Ints | None = None) -> Solution:
        """A solve with a tape, from which vector-Jacobian products are taken."""
        if self.method.sensitivity != Sensitivity.FORWARD:
            return self._record_for_reverse(weights, parameters, indices)
        found, schedule = self.jacobian(weights, parameters, indices), self.problem.schedule
        assert found.grad_weights is not None and found.grad_parameters is not None
        schedule = schedule if indices is None else schedule.select(indices)
        tape = None if found.failed else JacobianTape(found.grad_weights, found.grad_parameters, schedule)
        return replace(found, tape=tape, grad_weights=None, grad_parameters=None)

    def gradient(
        self,
        weights: Tensor,
        parameters: Tensor,
        indices: Ints | None = None,
        cotangent: Tensor | None = None,
    ) -> Solution:
        """`record` and one VJP, for a cotangent that is known beforehand. An engine may fuse the two."""
        solution = self.record(weights, parameters, indices)
        if solution.tape is not None:
            solution.grad_weights, solution.grad_parameters, solution.findings = solution.tape.vjp(cotangent)
            solution.tape = None
        return solution

    @abstractmethod
    def _record_for_reverse(self, weights: Tensor, parameters: Tensor, indices: Ints | None) -> Solution: ...


@dataclass(frozen=True)
class Capabilities:
    """What callers may need to know of an engine, so that none has to test its name."""

    sensitivities: tuple[Sensitivity, ...]
    # It runs generated code on threads of its own: the model's Python is not called, and has no side effects.
    compiled: bool = False
    reference: bool = False  # Its steps and its backprop are the definition that the others are held to.
    implicit: bool = True  # It has the stiff method.
    classical_rk4: bool = True  # Else its rk4 is the 3/8 rule.
    events: bool = True  # It locates them, and so can follow switches too.

    def takes_three_eighths_rule(self, method: Method) -> bool:
        return method.name == "rk4" and not self.classical_rk4


class Engine(ABC):
    name: ClassVar[str]
    capabilities: ClassVar[Capabilities]
    threads = 1  # Of its own, beside torch's.

    def for_searching(self) -> Engine:
        """The one for the solves that look for a steady state, whose number and lengths vary."""
        return self

    def field_cost(self, problem: Problem) -> tuple[float, int]:
        """Roughly, for one trajectory's call: the arithmetic that takes as long, and the numbers it saves."""
        states, weights = problem.system.states, problem.system.weights.size
        return _EAGER_CALL / len(problem.schedule) + 100 * states + 2 * weights, 20 * states

    def step_work(self, problem: Problem, method: Method) -> float:
        return _stages(method) * (self.field_cost(problem)[0] + _WORK_A_STATE * problem.system.states)

    def tape_bytes(self, problem: Problem, method: Method, steps: int) -> int:
        """For so many steps, with no checkpoints."""
        numbers = _stages(method) * (self.field_cost(problem)[1] + problem.system.states)
        return steps * numbers * problem.table.element_size()

    @abstractmethod
    def refusals(self, problem: Problem, method: Method) -> list[Diagnostic]:
        """Why it cannot solve this problem by this method; none if it can."""

    def departures(self, problem: Problem, visits: Sequence[Point]) -> list[Diagnostic]:
        """How what it runs departs from the problem's modules, at their present weights; none if it does not.

        A departure counts only if it shows in every one of `visits`, so that rounding at a jump is none.
        """
        return []

    @abstractmethod
    def bind(self, problem: Problem, method: Method) -> Solver:
        """It compiles nothing again for a new schedule, table or args."""


def _stages(method: Method) -> int:
    return method.tableau.stages if method.has_tableau else 4
