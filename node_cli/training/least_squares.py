"""The linearised problem min |r + J d|^2, solved by Cholesky on whichever side is smaller.

Variables that belong to one trajectory make the normal equations block diagonal with a border. The blocks
are eliminated one by one, which leaves their Schur complement, so hundreds of trajectories cost hundreds of
small factorisations. See "The Schur complement" in docs/numerics.md.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from node_cli.ode.problem import Ints
from node_cli.tensors import widened
from node_cli.training.backend import Ranks
from node_cli.training.subspace import Subspace

_ROWS = 4096  # At a time, to save memory.
_WIDE = 8  # With more per-trajectory columns, a matrix product for each trajectory beats a pass for each.


@dataclass(frozen=True)
class Jacobian:
    residuals: Tensor  # (rows,)
    shared: Tensor  # (rows, shared variables)
    per_trajectory: Tensor  # (rows, k): by some per-trajectory variables,
    positions: Ints  # (rows, k): and which those are in the flat vector; -1 for none.
    subspace: Subspace | None = None  # If `shared` is by these coordinates, which stand for all variables.
    basis: Tensor | None = None  # If `shared` is not by each variable, but along these orthonormal rows.
    gradient: Tensor | None = None  # The exact J'r, if J itself is rough.
    error: float = 0.0  # Relative, if it was measured. An exact Jacobian has none.
    # Of a further term of the loss: half its gradient, and rows R with R'R half its Hessian.
    offset: Tensor | None = None
    curvature: Tensor | None = None
    own_curvature: tuple[Tensor, Ints] | None = None  # R's per-trajectory columns, and their positions.
    stiffness: Tensor | None = None  # Half of a further, diagonal Hessian, for every variable.
    # From the `errors` of a value nearby to these residuals there, where they are not the same thing.
    residuals_at: Callable[[Tensor], Tensor] = widened


def dense_columns(values: Tensor, places: Ints, count: int) -> Tensor:
    """Each row's values in their places among `count` columns. A place below zero is none."""
    index = torch.from_numpy(np.where(places < 0, count, places)).to(values.device)
    return values.new_zeros((len(values), count + 1)).scatter_add_(1, index, values)[:, :count]


# Given the residuals r at a step already taken, and a start: the step d = start + scale * z that minimises
# |r + J (d - taken)|^2 + |z|^2. So `scale` is one over the root of the damping, and 0 holds a variable.
Damped = Callable[[Tensor, Tensor, Tensor], Tensor]
# With C the inverse of J'J + 1/scale^2: the diagonal of J C J', which is each residual's leverage; and the
# columns of J C for chosen variables, which say how far each residual moves them.
Influences = tuple[Tensor, Callable[[Tensor], Tensor]]


def _factor(matrix: Tensor) -> Tensor:
    """The Cholesky factor of the identity plus a matrix, which is overwritten."""
    matrix.diagonal(0, -2, -1).add_(1)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    return factor.fill_(torch.nan) if failed.any() else factor  # type: ignore[no-any-return]


def _solved(factor: Tensor, right: Tensor) -> Tensor:
    """As cholesky_solve, which would copy the factor each time."""
    half = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)  # type: ignore[no-any-return]


def _gram(matrix: Tensor) -> Tensor:
    """matrix' matrix. The upper half is a copy of the lower, which saves much of the arithmetic."""
    half = matrix.shape[1] // 2
    if half < 128:
        return matrix.T @ matrix
    left, right = matrix[:, :half], matrix[:, half:]
    corner = right.T @ left
    return torch.cat([torch.cat([_gram(left), corner.T], 1), torch.cat([corner, _gram(right)], 1)])


class RowSpace:
    """For fewer residuals than variables: factorises I + J J' in place of I + J'J."""

    def __init__(self, jacobian: Jacobian, size: int) -> None:
        self.residuals, shared, per_trajectory = map(
            widened, (jacobian.residuals, jacobian.shared, jacobian.per_trajectory)
        )
        columns = torch.from_numpy(np.where(jacobian.positions < 0, size, jacobian.positions)).to(
            shared.device
        )
        padded = torch.nn.functional.pad(shared, (0, size + 1 - shared.shape[1]))
        self.matrix = padded.scatter_add_(1, columns, per_trajectory)[:, :size]
        self.half_gradient, self.diagonal = self.residuals @ self.matrix, self.matrix.square().sum(0)

    def curvature(self, step: Tensor) -> Tensor:
        return (self.matrix @ step).square().sum()

    def damped(self, scale: Tensor) -> Damped:
        scaled = self.matrix * scale
        factor = _factor(_gram(scaled.T))

        def solve(residuals: Tensor, taken: Tensor, start: Tensor) -> Tensor:
            left = residuals + self.matrix @ (start - taken)
            return start - scale * (_solved(factor, left[:, None])[:, 0] @ scaled)

        return solve


class NormalEquations:
    def __init__(self, jacobian: Jacobian, groups: Ints, ranks: Ranks) -> None:
        self.residuals, self.shared, per_trajectory = map(
            widened, (jacobian.residuals, jacobian.shared, jacobian.per_trajectory)
        )
        self.split, self.ranks, device = self.shared.shape[1], ranks, per_trajectory.device
        cells, self.shape = _cells(groups[self.split :])
        self.cells = torch.from_numpy(cells).to(device)
        self.spare = self.shape[0] * self.shape[1]  # The cell for entries that belong to no variable.
        cell_of = np.concatenate([np.zeros(self.split, np.int64), cells, [self.spare]])
        self.index = torch.from_numpy(cell_of[jacobian.positions]).to(device)
        self.per_trajectory = per_trajectory.masked_fill(self.index == self.spare, 0)
        self.positions = jacobian.positions
        self.corner, self.border, self.blocks = ranks.sum(_gram(self.shared), *self.block_products())
        self.half_gradient = self.transposed(self.residuals)
        self.diagonal = self.join(self.corner.diagonal(), self.blocks.diagonal(0, 1, 2))

    def runs(self) -> Iterator[tuple[int, int]]:
        """Of rows that depend on the same per-trajectory variables."""
        changes = np.flatnonzero((self.positions[1:] != self.positions[:-1]).any(1)) + 1
        return pairwise(np.unique([0, *changes, len(self.positions)]).tolist())

    def block_products(self) -> tuple[Tensor, Tensor]:
        """The border and the blocks of J'J."""
        per_trajectory, index, width = self.per_trajectory, self.index, self.shape[1]
        border, blocks = (
            per_trajectory.new_zeros((self.spare + 1, self.split)),
            per_trajectory.new_zeros((self.spare + 1) * width),
        )
        if per_trajectory.shape[1] > _WIDE:
            for first, end in self.runs():
                cells, values = index[first], per_trajectory[first:end]
                border.index_add_(0, cells, values.T @ self.shared[first:end])
                blocks.index_add_(
                    0, (cells[:, None] * width + cells % width).flatten(), _gram(values).flatten()
                )
        else:
            for column in range(per_trajectory.shape[1]):
                cells, values = index[:, column], per_trajectory[:, column, None]
                border.index_add_(0, cells, values * self.shared)
                places = cells[:, None] * width + index % width
                blocks.index_add_(0, places.flatten(), (values * per_trajectory).flatten())
        return border[:-1].view(*self.shape, self.split), blocks[:-width].view(*self.shape, width)

    def transposed(self, residuals: Tensor) -> Tensor:
        """J' residuals"""
        if not len(self.cells):  # In a small fit, operations on empty blocks would take most of the time.
            return self.ranks.sum(residuals @ self.shared)[0]
        by_cell = residuals.new_zeros(self.spare + 1)
        by_cell.index_add_(0, self.index.flatten(), (self.per_trajectory * residuals[:, None]).flatten())
        return self.ranks.sum(self.join(residuals @ self.shared, by_cell))[0]

    def join(self, shared: Tensor, by_block: Tensor) -> Tensor:
        return torch.cat([shared, by_block.flatten()[self.cells]])

    def parts(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        by_block = vector.new_zeros(self.shape[0] * self.shape[1]).index_copy_(
            0, self.cells, vector[self.split :]
        )
        return vector[: self.split], by_block.view(self.shape)

    def times(self, vector: Tensor) -> Tensor:
        if not len(self.cells):
            return self.corner @ vector
        shared, per_trajectory = self.parts(vector)
        by_shared = self.corner @ shared + per_trajectory.flatten() @ self.border.flatten(0, 1)
        return self.join(by_shared, self.border @ shared + (self.blocks @ per_trajectory[..., None])[..., 0])

    def curvature(self, step: Tensor) -> Tensor:
        return step @ self.times(step)

    def eliminate(self, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The factors of the blocks and of their Schur complement, and blocks^-1 border."""
        shared, per_trajectory = self.parts(scale)
        border, blocks = (
            self.border * per_trajectory[..., None] * shared,
            _factor(self.blocks * per_trajectory[..., None] * per_trajectory[:, None]),
        )
        coupling = _solved(blocks, border)
        corner = (self.corner * shared[:, None]).mul_(shared)
        return (
            blocks,
            _factor(corner.addmm_(border.flatten(0, 1).T, coupling.flatten(0, 1), alpha=-1)),
            coupling,
        )

    def damped(self, scale: Tensor) -> Damped:
        blocks, corner, coupling = self.eliminate(scale)

        def solve(residuals: Tensor, taken: Tensor, start: Tensor) -> Tensor:
            right = -scale * (self.transposed(residuals) + self.times(start - taken))
            if not len(self.cells):
                return start + scale * _solved(corner, right[:, None])[:, 0]
            shared, per_trajectory = self.parts(right)
            shared = shared - per_trajectory.flatten() @ coupling.flatten(0, 1)
            shared = _solved(corner, shared[:, None])[:, 0]
            per_trajectory = _solved(blocks, per_trajectory[..., None])[..., 0] - coupling @ shared
            return start + scale * self.join(shared, per_trajectory)

        return solve

    def variances(self, scale: Tensor) -> Tensor:
        """The diagonal of the inverse of J'J + 1/scale^2."""
        blocks, corner, coupling = self.eliminate(scale)
        shared = torch.cholesky_inverse(corner)
        per_trajectory = torch.cholesky_inverse(blocks).diagonal(0, 1, 2) + (
            (coupling @ shared) * coupling
        ).sum(2)
        return scale * scale * self.join(shared.diagonal(), per_trajectory)

    def covariances(self, scale: Tensor, chosen: Tensor) -> Tensor:
        """That inverse, among a few chosen variables."""
        blocks, corner, coupling = self.eliminate(scale)
        shared, per_trajectory = self.units(scale, chosen, coupling)
        within = per_trajectory.flatten(0, 1).T @ _solved(blocks, per_trajectory).flatten(0, 1)
        return shared.T @ _solved(corner, shared) + within

    def units(self, scale: Tensor, chosen: Tensor, coupling: Tensor) -> tuple[Tensor, Tensor]:
        """A scaled unit vector for each chosen variable, with the blocks eliminated from its shared part."""
        units = [self.parts(torch.zeros_like(scale).index_fill_(0, i, 1) * scale) for i in chosen[:, None]]
        shared, per_trajectory = (torch.stack(parts, -1) for parts in zip(*units, strict=True))
        return shared - coupling.flatten(0, 1).T @ per_trajectory.flatten(0, 1), per_trajectory

    def influences(self, scale: Tensor) -> Influences:
        blocks, corner, coupling = self.eliminate(scale)
        by_shared, by_block = self.parts(scale)

        def own_times(matrix: Tensor) -> Tensor:
            """The scaled per-trajectory columns of J, times a matrix that is laid out in blocks."""
            matrix = torch.nn.functional.pad((matrix * by_block[..., None]).flatten(0, 1), (0, 0, 0, 1))
            product = matrix.new_zeros((len(self.index), matrix.shape[1]))
            if self.index.shape[1] > _WIDE:
                for first, end in self.runs():
                    product[first:end] = self.per_trajectory[first:end] @ matrix[self.index[first]]
            else:
                for values, cells in zip(self.per_trajectory.T, self.index.T, strict=True):
                    product.addcmul_(values[:, None], matrix[cells])
            return product

        reduced = own_times(-coupling).addcmul_(self.shared, by_shared)
        within = own_times(torch.cholesky_inverse(blocks) * by_block[:, None])
        leverages = (within.gather(1, self.index % self.shape[1]) * self.per_trajectory).sum(1)
        for rows, part in zip(reduced.split(_ROWS), leverages.split(_ROWS), strict=True):
            part += torch.linalg.solve_triangular(corner, rows.T, upper=False).square().sum(0)

        def on(chosen: Tensor) -> Tensor:
            shared, per_trajectory = self.units(scale, chosen, coupling)
            return reduced @ _solved(corner, shared) + own_times(_solved(blocks, per_trajectory))

        return leverages, on


def _cells(groups: Ints) -> tuple[Ints, tuple[int, int]]:
    """Each per-trajectory variable's place in a (blocks, widest block) array, and that shape."""
    _, block, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order, within = np.argsort(block, kind="stable"), np.zeros(len(block), np.int64)
    within[order] = np.arange(len(block)) - (np.cumsum(sizes) - sizes)[block[order]]
    width = int(sizes.max(initial=1))
    return block * width + within, (len(sizes), width)
