"""What the two solvers that run on torch's autograd have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from node_cli.ode.method import Method
from node_cli.ode.problem import Ints, Problem
from node_cli.ode.solution import Solution, contracted


@dataclass(frozen=True)
class AutogradSolver(ABC):
    problem: Problem
    method: Method

    def gradient(
        self, weights: Tensor, args: Tensor, indices: Ints | None = None, cotangent: Tensor | None = None
    ) -> Solution:
        if indices is not None:
            problem = replace(self.problem, schedule=self.problem.schedule.select(indices))
            part = replace(self, problem=problem)
            return part.gradient(weights, args[torch.from_numpy(indices)], None, cotangent)
        if self.method.sensitivity == "forward":
            return contracted(self.jacobian(weights, args), self.problem.schedule, cotangent)
        return self._reverse(weights, args.detach().requires_grad_(), cotangent)

    @abstractmethod
    def jacobian(self, weights: Tensor, args: Tensor) -> Solution: ...

    @abstractmethod
    def _reverse(self, weights: Tensor, args: Tensor, cotangent: Tensor | None) -> Solution:
        """The gradient over all trajectories, by a sensitivity that runs backward."""
