"""The few directions in which many initial states matter. See "Large models" in docs/numerics.md."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.phases import phase
from node_cli.tensors import to_host, widened
from node_cli.training.least_squares import Jacobian, dense_columns
from node_cli.training.misfit import SOLVER_ERROR
from node_cli.training.subspace import Subspace
from node_cli.training.tasks.columns import Columns

_MOST_FOR_A_STEP, _LATELY = 40, 3
# A search ends when its last few axes have added this share: of a step's gain, and of a variance.
_OF_GAIN, _OF_VARIANCE = 0.02, 0.002
_OF_NOISE = 0.01  # In residual variances: a gain that is not worth having.
_RIDGE, _HELD = 1e-11, 1e12  # On a unit diagonal.


class StartSearch:
    """Adds columns to a Jacobian that has none for the initial states, for a VJP and a solve each.

    Each is along the gradient that the best step so far leaves. So they span a Krylov space of the starts'
    normal equations, with the other variables eliminated.
    """

    def __init__(self, columns: Columns, jacobian: Jacobian, factors: Tensor, damping: float | None) -> None:
        """`factors` turn the readout into residuals, and are zero where it is not scored."""
        task, x = columns.task, widened(columns.x)
        assert jacobian.gradient is not None
        self.columns, self.task, self.jacobian, self.damping = columns, task, jacobian, damping
        self.factors, self.used = widened(factors).flatten(), factors.flatten().nonzero()[:, 0].to(x.device)
        self.ridge, self.shared = x.new_tensor(task.space.ridge), task.variables.shared
        self.gradient = (
            jacobian.gradient + self.ridge * x + (0 if jacobian.offset is None else jacobian.offset)
        )
        listed = np.fromiter(task.variables.listed.values(), np.int64)
        kept = np.union1d(np.arange(self.shared), listed)
        starts = np.setdiff1d(np.arange(len(x)), kept)
        self.kept, self.starts = (torch.from_numpy(each).to(x.device) for each in (kept, starts))
        self.sizes, self.count, self.tape = x.new_tensor(columns.sizes[starts]), 0, columns.tape
        places = np.where(
            jacobian.positions < 0, -1, np.searchsorted(kept[self.shared :], jacobian.positions)
        )
        own = dense_columns(widened(jacobian.per_trajectory), places, len(kept) - self.shared)
        self.basis = None if jacobian.basis is None else _with_units(widened(jacobian.basis), own.shape[1])
        self.first = jacobian.shared.shape[1] + own.shape[1]
        most = task.workload.most_axes if damping is None else min(_MOST_FOR_A_STEP, task.workload.most_axes)
        self.axes = x.new_empty((min(most, len(starts)), len(starts)))
        self.images = x.new_empty((self.first + len(self.axes), len(self.used)))  # The Jacobian, transposed.
        self.images[: self.first] = torch.cat([widened(jacobian.shared), own], 1).T
        self.factor = x.new_zeros((len(self.images),) * 2)  # Cholesky's, of the damped normal equations.
        self.factor[: self.first, : self.first] = torch.linalg.cholesky_ex(self.normal_equations(x)).L

    def normal_equations(self, x: Tensor) -> Tensor:
        """Of the first columns, with the penalties, bounds and damping that a step would have."""
        images, space, roots = self.images[: self.first], self.task.space, self.jacobian.curvature
        (gram,) = self.task.ranks.sum(images @ images.T)
        basis = torch.eye(self.first).to(x) if self.basis is None else self.basis
        if roots is not None:
            roots = widened(roots) @ basis[:, : self.shared].T
            gram = gram + roots.T @ roots
        diagonal, named = (basis * (gram @ basis)).sum(0), x.new_tensor(space.named)[self.kept] > 0
        diagonal = torch.where(named, diagonal, diagonal[~named].mean()).clamp(min=1e-200)
        low, high = x <= x.new_tensor(space.low), x >= x.new_tensor(space.high)
        held = (low & (self.gradient > 0) | high & (self.gradient < 0))[self.kept]
        stiffness = self.ridge[self.kept] + diagonal * (_HELD * held + max(self.damping or 0, _RIDGE))
        return gram + basis * stiffness @ basis.T

    def result(self) -> Jacobian:
        """For a step, or with no damping, for standard errors too. It says if the axes were too few."""
        (squares,) = self.task.ranks.sum(widened(self.jacobian.residuals).square().sum())
        least = max(_OF_NOISE * float(squares) / self.task.residuals, SOLVER_ERROR / 10 * self.task.variance)
        with phase("Fitting the initial states"):
            settled = self.search(self.gradient, _OF_GAIN, least)
            for place in self.task.variables.listed.values() if self.damping is None else ():
                unit = torch.zeros_like(self.gradient)
                unit[place] = 1
                settled = settled and self.search(unit, _OF_VARIANCE, 0.0)
        shared = self.images[: self.first + self.count].T
        return replace(
            self.jacobian,
            shared=shared,
            per_trajectory=shared[:, :0],
            positions=np.zeros((len(shared), 0), np.int64),
            basis=None if self.basis is None else _with_units(self.basis, self.count),
            subspace=Subspace(self.kept, self.starts, self.sizes, self.axes[: self.count]),
            error=self.jacobian.error if settled else math.inf,
        )

    def search(self, gradient: Tensor, share: float, least: float) -> bool:
        """Adds axes until the minimum of |J d|^2 + 2 gradient'd stops falling. False if it has not."""
        by_kept, by_starts = gradient[self.kept], gradient[self.starts] * self.sizes
        by_kept, gains = by_kept if self.basis is None else self.basis @ by_kept, list[float]()
        while True:
            interrupt.poll()
            size, axes = self.first + self.count, self.axes[: self.count]
            factor, right = self.factor[:size, :size], torch.cat([by_kept, axes @ by_starts])[:, None]
            half = torch.linalg.solve_triangular(factor, right, upper=False)
            gains.append(float(half.square().sum()))
            if len(gains) > _LATELY and gains[-1] - gains[-1 - _LATELY] <= max(share * gains[-1], least):
                return True
            if self.count == len(self.axes) or not math.isfinite(gains[-1]):
                return self.count == len(self.starts)
            step = -torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0]
            axis = by_starts + self.pulled_back(step @ self.images[:size])
            for _ in range(2):  # Once is not enough against rounding.
                axis = axis - (axes @ axis) @ axes
            if not (length := float(axis.norm())) > 0:
                return length == 0
            self.add(axis / length)

    def pulled_back(self, residuals: Tensor) -> Tensor:
        """J' residuals, for the starts in units of their sizes."""
        task, columns = self.task, self.columns
        cotangent = torch.zeros_like(self.factors).index_copy_(0, self.used, residuals).mul_(self.factors)
        found = self.tape.vjp(cotangent.to(columns.x).view(columns.solution.outputs.shape))
        (gradient,) = task.ranks.sum(widened(task.flat_gradient(found.weights, found.parameters, None)))
        return gradient[self.starts] * self.sizes

    def add(self, axis: Tensor) -> None:
        size, direction, length = self.first + self.count, np.zeros(len(self.gradient)), 1 / axis.abs().max()
        direction[self.starts.cpu().numpy()] = to_host(length * axis * self.sizes)
        image = (widened(self.columns.slope(direction)).flatten() * self.factors)[self.used] / length
        self.axes[self.count], self.images[size] = axis, image
        (products,) = self.task.ranks.sum(self.images[: size + 1] @ image)
        row = torch.linalg.solve_triangular(self.factor[:size, :size], products[:size, None], upper=False)[
            :, 0
        ]
        pivot = (products[size] - row @ row).clamp(min=0) + max(self.damping or 0, _RIDGE) * products[size]
        self.factor[size, :size], self.factor[size, size] = row, pivot.sqrt().clamp(min=1e-100)
        self.count += 1


def _with_units(basis: Tensor, count: int) -> Tensor:
    """For further variables, which are their own axes."""
    return torch.block_diag(basis, torch.eye(count).to(basis))  # type: ignore[no-any-return]
