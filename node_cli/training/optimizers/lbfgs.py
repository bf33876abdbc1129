"""L-BFGS, projected onto the bounds."""

import math
from typing import Any

import torch
from torch import Tensor

from node_cli.diagnostic import Diagnostic
from node_cli.ode.problem import Ints
from node_cli.training.optimizers.optimizer import Optimizer, Progress, Stuck
from node_cli.training.tasks.task import Evaluation, Task

_MEMORY, _TRIALS = 30, 30
_DECREASE, _CURVATURE = 1e-4, 0.9


class Lbfgs(Optimizer):
    saved = ("moves", "changes")

    def __init__(self, task: Task, x: Tensor) -> None:
        super().__init__(task, x)
        self.metric = task.backend.placement.tensor(task.space.scale**2)
        self.moves: list[Tensor] = []
        self.changes: list[Tensor] = []  # Of the gradient, over those moves.
        self.here: Evaluation | None = None

    def step(self, indices: Ints | None) -> Progress:
        here = self.here or self.task.gradient(self.x)
        assert here.gradient is not None
        norm = here.gradient.norm().item()
        if not math.isfinite(here.loss + norm):
            raise Stuck(self.task, self.x, here)
        free = ~self.held(self.x, here.gradient)
        found, refused = self.search(here, self.direction(here.gradient * free, free))
        self.here, self.refused = here, self.refused + refused
        if found is None:  # Try once more along the gradient itself.
            self.converged, self.moves, self.changes = not self.moves, [], []
        else:
            self.remember(*found)
        return Progress(here, norm)

    def state(self) -> dict[str, Any]:
        """With the evaluation in hand: a model that draws random numbers would not give it again."""
        here = self.here
        if here is None or here.gradient is None:
            return super().state()
        findings = [finding.as_json() for finding in here.findings]
        kept = (here.loss, here.gradient.cpu().clone(), here.accepted, here.rejected, findings)
        return {**super().state(), "here": kept}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state({name: value for name, value in state.items() if name != "here"})
        if "here" in state:
            loss, gradient, accepted, rejected, found = state["here"]
            findings = [Diagnostic.from_json(each) for each in found]
            self.here = Evaluation(loss, gradient.to(self.x), None, accepted, rejected, None, findings)

    def remember(self, x: Tensor, there: Evaluation) -> None:
        assert self.here is not None and self.here.gradient is not None and there.gradient is not None
        move, change = x - self.x, there.gradient - self.here.gradient
        if move @ change > 0:
            self.moves, self.changes = [*self.moves, move][-_MEMORY:], [*self.changes, change][-_MEMORY:]
        self.converged = self.here.loss - there.loss <= 10 * torch.finfo(x.dtype).eps * abs(there.loss)
        self.x, self.here = x, there

    def direction(self, gradient: Tensor, free: Tensor) -> Tensor:
        """The two-loop recursion, among the variables that are free to move."""
        pairs = [
            (s * free, y * free) if self.bounded else (s, y)
            for s, y in zip(self.moves, self.changes, strict=True)
        ]
        curvatures = torch.stack([s @ y for s, y in pairs]).tolist() if pairs else []
        usable = [
            (s, y, 1 / curvature)
            for (s, y), curvature in zip(pairs, curvatures, strict=True)
            if curvature > 0
        ]
        if not usable:
            return torch.div(self.metric * gradient, -10 * (gradient @ (self.metric * gradient)).sqrt())
        direction = -gradient
        shares = []
        for s, y, inverse in reversed(usable):
            shares.append(inverse * (s @ direction))
            direction = direction - shares[-1] * y
        _, y, inverse = usable[-1]
        direction = direction * self.metric / (inverse * (y @ (self.metric * y)))
        for (s, y, inverse), share in zip(usable, reversed(shares), strict=True):
            direction = direction + (share - inverse * (y @ direction)) * s
        return torch.as_tensor(direction)

    def search(self, here: Evaluation, direction: Tensor) -> tuple[tuple[Tensor, Evaluation] | None, int]:
        """Brackets a point that meets the weak Wolfe conditions. Also counts the points that failed."""
        longest = self.task.longest_move(direction)
        best, refused, length, short, long = None, 0, min(1.0, longest), 0.0, math.inf
        for _ in range(_TRIALS):
            x = self.project(self.x + length * direction)
            slope = float(here.gradient @ (x - self.x))  # type: ignore[operator]
            if not slope < 0 or (best is not None and torch.equal(x, best[0])):
                break
            there = self.task.gradient(x)
            new_slope = float(there.gradient @ (x - self.x))  # type: ignore[operator]
            refused += not math.isfinite(there.loss + new_slope)
            if math.isfinite(new_slope) and there.loss < here.loss + _DECREASE * slope:
                best, short = (x, there), length
                if new_slope >= _CURVATURE * slope or long < math.inf:
                    break
            else:
                long = length
            length = (
                min(4 * length, longest)
                if long == math.inf
                else short + (long - short) * _shrink(here.loss, there.loss, slope)
            )
        return best, refused


def _shrink(here: float, there: float, slope: float) -> float:
    """Where the parabola through both losses has its least, kept away from either end."""
    excess = there - here - slope
    return min(0.5, max(0.1, -slope / (2 * excess))) if excess > 0 else 0.1
