"""A compiled solver that follows a user's module: it is bound again when anything compiled in has changed."""

from collections.abc import Callable

from torch import Tensor

from node_cli.compiler.snapshot import Snapshot
from node_cli.ode.problem import Ints
from node_cli.ode.solution import Solution
from node_cli.ode.solver import Solver

Binding = tuple[Solver, list[Snapshot]]
_KEPT = 2  # One for training mode, and one for eval mode.


class FollowingSolver(Solver):
    def __init__(self, first: Binding, bind: Callable[[], Binding]) -> None:
        self.bindings, self.bind = [first], bind
        self.problem, self.method = first[0].problem, first[0].method

    def current(self) -> Solver:
        with self.problem.system.weights.lock:  # Whoever holds it may be calling the module.
            for solver, snapshots in self.bindings:
                if all(map(Snapshot.holds, snapshots)):
                    return solver
            self.bindings = [self.bind(), *self.bindings][:_KEPT]
            return self.bindings[0][0]

    def solve(self, weights: Tensor, parameters: Tensor, log_events: bool = False) -> Solution:
        return self.current().solve(weights, parameters, log_events)

    def jacobian(self, weights: Tensor, parameters: Tensor, indices: Ints | None = None) -> Solution:
        return self.current().jacobian(weights, parameters, indices)

    def gradient(
        self,
        weights: Tensor,
        parameters: Tensor,
        indices: Ints | None = None,
        cotangent: Tensor | None = None,
    ) -> Solution:
        return self.current().gradient(weights, parameters, indices, cotangent)

    def _record_for_reverse(self, weights: Tensor, parameters: Tensor, indices: Ints | None) -> Solution:
        return self.current().record(weights, parameters, indices)
