"""What the two solvers that run on torch's autograd have in common.

Both call the model's own modules, which hold one set of weights at a time. So every call, a VJP included,
takes the weights' lock and loads its own values first.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from node_cli.engines.evaluator import Evaluator
from node_cli.engines.overwrites import naming_overwrites
from node_cli.ode.method import Method
from node_cli.ode.problem import Ints, Problem
from node_cli.ode.solution import Gradient, Solution, Tape
from node_cli.ode.solver import Solver
from node_cli.ode.system import Weights


@contextmanager
def _loaded(weights: Weights, values: Tensor, repeat: Callable[[], object]) -> Iterator[None]:
    with weights.lock, torch.no_grad(), naming_overwrites(repeat):
        weights.load(values)
        yield


@dataclass(frozen=True)
class _TapeAtWeights:
    tape: Tape
    weights: Weights
    values: Tensor
    repeat: Callable[[], object]

    def vjp(self, cotangent: Tensor | None = None) -> Gradient:
        with _loaded(self.weights, self.values, self.repeat):
            return self.tape.vjp(cotangent)


@dataclass(frozen=True)
class AutogradSolver(Solver):
    problem: Problem
    method: Method

    def solve(self, weights: Tensor, parameters: Tensor, log_events: bool = False) -> Solution:
        with _loaded(self.problem.system.weights, weights, partial(self._differentiate, parameters, None)):
            return self._solve(self._evaluator(parameters, None), log_events)

    def jacobian(self, weights: Tensor, parameters: Tensor, indices: Ints | None = None) -> Solution:
        repeat = partial(self._differentiate, parameters, indices)
        with _loaded(shared := self.problem.system.weights, weights, repeat):
            solution, whole = self._jacobian(self._evaluator(parameters, indices))
        solution.grad_weights, solution.grad_parameters = whole.tensor_split([shared.size], 2)
        return solution

    def _record_for_reverse(self, weights: Tensor, parameters: Tensor, indices: Ints | None) -> Solution:
        repeat = partial(self._differentiate, parameters, indices)
        with _loaded(shared := self.problem.system.weights, weights, repeat):
            solution, tape = self._recorded(parameters, indices)
        solution.outputs = solution.outputs.detach()
        solution.tape = (
            None if solution.failed else _TapeAtWeights(tape, shared, weights.detach().clone(), repeat)
        )
        return solution

    def _recorded(self, parameters: Tensor, indices: Ints | None) -> tuple[Solution, Tape]:
        evaluator = self._evaluator(parameters, indices)
        evaluator.args.requires_grad_(bool(self.problem.parameter_columns))
        return self._record(evaluator)

    def _differentiate(self, parameters: Tensor, indices: Ints | None) -> None:
        """By the weights that are loaded, and by the start, so that every state needs its gradient."""
        everything = replace(self.problem, parameter_columns=tuple(range(self.problem.args.shape[1])))
        args = self.problem.args_with(parameters)
        replace(self, problem=everything)._recorded(args, indices)[1].vjp(None)

    def _evaluator(self, parameters: Tensor, indices: Ints | None) -> Evaluator:
        args = self.problem.args_with(parameters).detach()
        if indices is None:
            return Evaluator(self.problem, args)
        return Evaluator(self.problem.select(indices), args[torch.from_numpy(indices)])

    @abstractmethod
    def _solve(self, evaluator: Evaluator, log_events: bool) -> Solution: ...

    @abstractmethod
    def _jacobian(self, evaluator: Evaluator) -> tuple[Solution, Tensor]:
        """The Jacobian is (samples, outputs, weights and then parameters)."""

    @abstractmethod
    def _record(self, evaluator: Evaluator) -> tuple[Solution, Tape]: ...
