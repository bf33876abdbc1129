"""Fits some of a library's coefficients through the solver, with the others held at zero.

One model holds every term, so it is compiled once for the whole search.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu
from torch import Tensor

from node_cli.data.dataset import Floats
from node_cli.distill.subsets import Regression, Subset
from node_cli.training.least_squares import Jacobian
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.stages import Stage
from node_cli.training.tasks.task import Task

_QUICK_STEPS, _FULL_STEPS = 25, 200
_DAMPING = 1e-6  # With one, a large model's Jacobian may be rough, which will do for a suggestion.


@dataclass(frozen=True)
class Candidate:
    terms: Subset
    x: Tensor  # All of the task's variables.
    loss: float  # Infinite if it cannot be solved.


class Refitter:
    """`positions` has the index of each term's coefficient among the task's variables."""

    def __init__(self, task: Task, positions: list[int]) -> None:
        self.task, self.positions = task, positions

    def coefficients(self, x: Tensor) -> Floats:
        return x[self.positions].double().numpy()

    def placed(self, terms: Subset, x: Tensor, coefficients: Floats) -> Candidate:
        x = x.clone()
        x[self.positions] = torch.from_numpy(coefficients).to(x)
        return self._scored(terms, x)

    def _scored(self, terms: Subset, x: Tensor) -> Candidate:
        loss = self.task.value(x).loss
        return Candidate(terms, x, loss if math.isfinite(loss) else math.inf)

    def refitted(self, start: Candidate, fully: bool = False) -> Candidate:
        frozen = [position for term, position in enumerate(self.positions) if term not in start.terms]
        if len(frozen) == len(start.x) or math.isinf(start.loss):
            return start
        steps = _FULL_STEPS if fully else _QUICK_STEPS
        stage = Stage("lm" if self.task.residuals else "lbfgs", steps, warm_up=not fully)
        optimizer = stage.build(self.task.holding(frozen, 0 * start.x), start.x)
        try:
            while (steps := steps - 1) >= 0 and not optimizer.converged:
                optimizer.step(None)
        except Stuck:
            pass  # The gradient is not finite here, but the loss may still be the best so far.
        return min(self._scored(start.terms, optimizer.final()), start, key=lambda each: each.loss)

    def linearised(self, candidate: Candidate) -> Regression | None:
        """The Gauss-Newton problem in the coefficients, with every other trained value projected out."""
        jacobian = self.task.jacobian(candidate.x, _DAMPING).jacobian if self.task.residuals else None
        if jacobian is None or not (
            jacobian.shared.isfinite().all() and jacobian.per_trajectory.isfinite().all()
        ):
            return None
        shared, residuals = jacobian.shared.double().numpy(), jacobian.residuals.double().numpy()
        target = shared[:, self.positions] @ self.coefficients(candidate.x) - residuals
        free = np.vstack([_beyond_own(jacobian, np.column_stack([shared, target])), _added_rows(jacobian)])
        others, of_terms = np.delete(free[:, :-1], self.positions, 1), free[:, [*self.positions, -1]]
        others = others / np.maximum(np.linalg.norm(others, axis=0), np.finfo(float).tiny)
        rest = of_terms - others @ np.linalg.lstsq(others, of_terms, rcond=1e-10)[0]
        # Zero a column that lies in the span of the other parameters': what is left is rounding error.
        rest[:, :-1] *= np.linalg.norm(rest[:, :-1], axis=0) > 1e-8 * np.linalg.norm(of_terms[:, :-1], axis=0)
        return Regression(rest[:, :-1], rest[:, -1])


def _added_rows(jacobian: Jacobian) -> Floats:
    """`loss.add` as further residuals, with their targets last. It has none of the coefficients."""
    rows = np.zeros(
        (0 if jacobian.curvature is None else len(jacobian.curvature), jacobian.shared.shape[1] + 1)
    )
    if len(rows) and jacobian.curvature is not None and jacobian.offset is not None:
        roots = jacobian.curvature.double().numpy()
        rows[:, : roots.shape[1]] = roots
        rows[:, -1] = -np.linalg.lstsq(roots.T, jacobian.offset[: roots.shape[1]].double().numpy(), None)[0]
    return rows


def _beyond_own(jacobian: Jacobian, columns: Floats) -> Floats:
    """Project the columns off the span of the Jacobian's per-trajectory columns."""
    rows, slots = np.nonzero(jacobian.positions >= 0)
    if not len(rows):
        return columns
    variables, index = np.unique(jacobian.positions[rows, slots], return_inverse=True)
    values = jacobian.per_trajectory.double().numpy()[rows, slots]
    own = sparse.csc_array((values, (rows, index)), shape=(len(columns), len(variables)))
    gram = own.T @ own
    damped = gram + sparse.diags(1e-10 * gram.diagonal() + np.finfo(float).tiny)
    rest: Floats = columns - own @ splu(sparse.csc_matrix(damped)).solve(own.T @ columns)
    return rest
