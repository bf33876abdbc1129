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
        self, weights: Tensor, local: Tensor, members: Ints | None = None, cotangent: Tensor | None = None
    ) -> Solution:
        if members is not None:
            problem = replace(self.problem, schedule=self.problem.schedule.select(members))
            part = replace(self, problem=problem)
            return part.gradient(weights, local[torch.from_numpy(members)], None, cotangent)
        if self.method.sensitivity == "forward":
            return contracted(self.jacobian(weights, local), self.problem.schedule, cotangent)
        return self._reverse(weights, local.detach().requires_grad_(), cotangent)

    @abstractmethod
    def jacobian(self, weights: Tensor, local: Tensor) -> Solution: ...

    @abstractmethod
    def _reverse(self, weights: Tensor, local: Tensor, cotangent: Tensor | None) -> Solution:
        """The gradient over all trajectories, by a sensitivity that runs backward."""
