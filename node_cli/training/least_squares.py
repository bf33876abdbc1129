"""The linearised problem min |r + J d|^2, solved by Cholesky on whichever side is smaller.

Variables that belong to one trajectory make the normal equations block diagonal with a border. The blocks
are eliminated one by one, so hundreds of trajectories cost hundreds of small factorisations.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from node_cli.ode.problem import Ints
from node_cli.training.backend import Ranks, widened


@dataclass(frozen=True)
class Jacobian:
    residuals: Tensor  # (rows,)
    shared: Tensor  # (rows, shared variables)
    own: Tensor  # (rows, k): by some of the trajectories' own variables,
    positions: Ints  # (rows, k): and which those are in the flat vector; -1 for none.


class Linearisation(Protocol):
    half_gradient: Tensor  # J'r
    diagonal: Tensor  # Of J'J.

    def curvature(self, step: Tensor) -> Tensor:
        """|J step|^2"""

    def solve(self, reach: Tensor, start: Tensor) -> Tensor:
        """start + reach * z, for the z that minimises |r + J (start + reach * z)|^2 + |z|^2. NaN if singular."""


def linearisation(jacobian: Jacobian, groups: Ints, ranks: Ranks) -> Linearisation:
    """`groups` has each variable's trajectory, or -1."""
    rows, shared = jacobian.shared.shape
    if rows < shared and ranks.count == 1:
        return RowSpace(jacobian, len(groups))
    return NormalEquations(jacobian, groups, ranks)


def _factor(matrix: Tensor) -> Tensor:
    """Of the identity plus a matrix, which is overwritten."""
    matrix.diagonal(0, -2, -1).add_(1)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    return factor.fill_(torch.nan) if failed.any() else factor  # type: ignore[no-any-return]


def _gram(matrix: Tensor) -> Tensor:
    """matrix' matrix. The upper half is a copy of the lower, which saves a good part of the arithmetic."""
    half = matrix.shape[1] // 2
    if half < 128:
        return matrix.T @ matrix
    left, right = matrix[:, :half], matrix[:, half:]
    corner = right.T @ left
    return torch.cat([torch.cat([_gram(left), corner.T], 1), torch.cat([corner, _gram(right)], 1)])


class RowSpace:
    """For fewer residuals than variables."""

    def __init__(self, jacobian: Jacobian, size: int) -> None:
        self.residuals, shared, own = map(widened, (jacobian.residuals, jacobian.shared, jacobian.own))
        columns = torch.from_numpy(np.where(jacobian.positions < 0, size, jacobian.positions)).to(
            shared.device
        )
        padded = torch.nn.functional.pad(shared, (0, size + 1 - shared.shape[1]))
        self.matrix = padded.scatter_add_(1, columns, own)[:, :size]
        self.half_gradient, self.diagonal = self.residuals @ self.matrix, self.matrix.square().sum(0)

    def curvature(self, step: Tensor) -> Tensor:
        return (self.matrix @ step).square().sum()

    def solve(self, reach: Tensor, start: Tensor) -> Tensor:
        scaled, residuals = self.matrix * reach, self.residuals + self.matrix @ start
        return start - reach * (
            torch.cholesky_solve(residuals[:, None], _factor(_gram(scaled.T)))[:, 0] @ scaled
        )


class NormalEquations:
    def __init__(self, jacobian: Jacobian, groups: Ints, ranks: Ranks) -> None:
        residuals, shared, own = map(widened, (jacobian.residuals, jacobian.shared, jacobian.own))
        self.split = shared.shape[1]
        cells, self.shape = _cells(groups[self.split :])
        self.cells = torch.from_numpy(cells).to(shared.device)
        spare, width = (
            self.shape[0] * self.shape[1],
            self.shape[1],
        )  # Entries for no variable go to a spare cell.
        index = torch.from_numpy(
            np.concatenate([np.zeros(self.split, np.int64), cells, [spare]])[jacobian.positions]
        )
        index, own = (
            index.to(shared.device),
            own.masked_fill(torch.from_numpy(jacobian.positions < 0).to(own.device), 0),
        )
        border, blocks = shared.new_zeros((spare + 1, self.split)), shared.new_zeros((spare + 1) * width)
        for column in range(own.shape[1]):
            border.index_add_(0, index[:, column], own[:, column, None] * shared)
            blocks.index_add_(
                0,
                (index[:, column, None] * width + index % width).flatten(),
                (own[:, column, None] * own).flatten(),
            )
        by_own = shared.new_zeros(spare + 1).index_add_(
            0, index.flatten(), (own * residuals[:, None]).flatten()
        )
        self.corner, border, blocks, by_shared, by_own = ranks.sum(
            _gram(shared), border, blocks, residuals @ shared, by_own
        )
        self.border, self.blocks = (
            border[:-1].view(*self.shape, self.split),
            blocks[: spare * width].view(*self.shape, width),
        )
        self.half_gradient = self.join(by_shared, by_own)
        self.diagonal = self.join(self.corner.diagonal(), self.blocks.diagonal(0, 1, 2))

    def join(self, shared: Tensor, by_block: Tensor) -> Tensor:
        return torch.cat([shared, by_block.flatten()[self.cells]])

    def parts(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        by_block = vector.new_zeros(self.shape[0] * self.shape[1]).index_copy_(
            0, self.cells, vector[self.split :]
        )
        return vector[: self.split], by_block.view(self.shape)

    def times(self, vector: Tensor) -> Tensor:
        shared, own = self.parts(vector)
        by_shared = self.corner @ shared + own.flatten() @ self.border.flatten(0, 1)
        return self.join(by_shared, self.border @ shared + (self.blocks @ own[..., None])[..., 0])

    def curvature(self, step: Tensor) -> Tensor:
        return step @ self.times(step)

    def eliminate(self, reach: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The factors of the blocks and of their Schur complement, and the blocks' inverses times the border."""
        shared, own = self.parts(reach)
        border, blocks = (
            self.border * own[..., None] * shared,
            _factor(self.blocks * own[..., None] * own[:, None]),
        )
        coupling = torch.cholesky_solve(border, blocks)
        corner = (self.corner * shared[:, None]).mul_(shared)
        return (
            blocks,
            _factor(corner.addmm_(border.flatten(0, 1).T, coupling.flatten(0, 1), alpha=-1)),
            coupling,
        )

    def solve(self, reach: Tensor, start: Tensor) -> Tensor:
        blocks, corner, coupling = self.eliminate(reach)
        shared, own = self.parts(-reach * (self.half_gradient + self.times(start)))
        shared = torch.cholesky_solve((shared - own.flatten() @ coupling.flatten(0, 1))[:, None], corner)[
            :, 0
        ]
        own = torch.cholesky_solve(own[..., None], blocks)[..., 0] - coupling @ shared
        return start + reach * self.join(shared, own)

    def variances(self, reach: Tensor) -> Tensor:
        """The diagonal of the inverse of J'J + 1/reach^2."""
        blocks, corner, coupling = self.eliminate(reach)
        shared = torch.cholesky_inverse(corner)
        own = torch.cholesky_inverse(blocks).diagonal(0, 1, 2) + ((coupling @ shared) * coupling).sum(2)
        return reach * reach * self.join(shared.diagonal(), own)

    def covariances(self, reach: Tensor, chosen: Tensor) -> Tensor:
        """That inverse, among a few chosen variables."""
        blocks, corner, coupling = self.eliminate(reach)
        units = [self.parts(torch.zeros_like(reach).index_fill_(0, i, 1) * reach) for i in chosen[:, None]]
        shared, own = (torch.stack(parts, -1) for parts in zip(*units, strict=True))
        shared = shared - coupling.flatten(0, 1).T @ own.flatten(0, 1)
        within = own.flatten(0, 1).T @ torch.cholesky_solve(own, blocks).flatten(0, 1)
        return shared.T @ torch.cholesky_solve(shared, corner) + within


def _cells(groups: Ints) -> tuple[Ints, tuple[int, int]]:
    """Each own variable's place in a (blocks, widest block) array, and that shape."""
    _, block, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order, within = np.argsort(block, kind="stable"), np.zeros(len(block), np.int64)
    within[order] = np.arange(len(block)) - (np.cumsum(sizes) - sizes)[block[order]]
    width = int(sizes.max(initial=1))
    return block * width + within, (len(sizes), width)
