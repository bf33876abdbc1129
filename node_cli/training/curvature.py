"""The upward part of a term's Hessian, from products with vectors. See "Further terms" in docs/numerics.md.

It is given as rows R, with R'R half that Hessian, which is the form in which least squares can take it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from node_cli import interrupt
from node_cli.data.dataset import Floats
from node_cli.ode.problem import Ints

Product = Callable[[Floats], Floats]
_MOST_OWN = 32  # With more variables of its own, a trajectory's are given no curvature.


@dataclass(frozen=True)
class Rows:
    shared: Floats  # (rows, shared variables)
    own: Floats  # (rows, k): by some variables of one trajectory,
    positions: Ints  # (rows, k): and which those are; -1 for none.


def joined(parts: list[Rows]) -> Rows:
    width = max(part.own.shape[1] for part in parts)
    gaps = [((0, 0), (0, width - part.own.shape[1])) for part in parts]
    return Rows(
        np.concatenate([part.shared for part in parts]),
        np.concatenate([np.pad(part.own, gap) for part, gap in zip(parts, gaps, strict=True)]),
        np.concatenate(
            [np.pad(p.positions, gap, constant_values=-1) for p, gap in zip(parts, gaps, strict=True)]
        ),
    )


def _shared_only(rows: Floats) -> Rows:
    return Rows(rows, rows[:, :0], np.zeros((len(rows), 0), np.int64))


@dataclass(frozen=True)
class Hessian:
    product: Product  # Of the Hessian with a move of all variables.
    sizes: Floats  # Of each variable, with the sign of the way in which it has room to move.
    error: float  # Of a product, relative.
    most: int  # How many products the shared variables may take.
    # Half the Hessian of the rest of the loss, among some moves of the shared variables.
    beside: Product = lambda moves: np.zeros((len(moves), len(moves)))

    def scaled(self, direction: Floats) -> Floats:
        """Half the product, in units of the sizes."""
        interrupt.poll()
        return np.nan_to_num(self.sizes * self.product(self.sizes * direction) / 2, posinf=0, neginf=0)

    def rows(self, shared: int, first: Ints, others: Ints, own: Ints, gradient: Floats) -> Rows:
        """Among the shared variables `first` and `others`, and each trajectory's `own`, which is a table.

        If those are too many, `others` have only the directions of a Krylov space that starts at `gradient`.
        """
        own = own[:, (own >= 0).any(0)]
        own = own if own.shape[1] <= _MOST_OWN else own[:, :0]
        if not own.size and (found := self.diagonal(shared, np.append(first, others))):
            return found
        if len(first) + len(others) <= self.most:
            first, others = np.append(first, others), others[:0]
        elif len(first) > self.most // 2:
            first, others = first[:0], np.append(first, others)
        basis, images = self.explored(first, others, gradient)
        corner = basis @ images.T
        corner, parts = (corner + corner.T) / 2, []
        if own.size:
            border, values = self.blocks(own, images, corner)
            corner, positions = corner - border.T @ border, np.repeat(own, own.shape[1], 0)
            by_shared = (border @ basis / self.sizes)[:, :shared]
            parts.append(Rows(by_shared, values / self.sizes[positions], positions))
        roots = _root(corner, self.error, lambda: self.beside((basis * self.sizes)[:, :shared]))
        return joined([_shared_only((roots @ basis / self.sizes)[:, :shared]), *parts])

    def diagonal(self, shared: int, places: Ints) -> Rows | None:
        """Two products show if it is, as a ridge's is."""
        if len(places) < 4:
            return None
        ones, mixed = np.zeros((2, len(self.sizes)))
        ones[places], mixed[places] = 1, np.random.default_rng(0).uniform(0.2, 1, len(places))
        entries = self.scaled(ones) * ones
        if (np.abs(self.scaled(mixed) * ones - entries * mixed) > 10 * self.error * np.abs(entries)).any():
            return None
        places = np.flatnonzero(entries > 0)
        rows = np.zeros((len(places), shared))
        rows[np.arange(len(places)), places] = np.sqrt(entries[places]) / self.sizes[places]
        return _shared_only(rows)

    def explored(self, units: Ints, others: Ints, gradient: Floats) -> tuple[Floats, Floats]:
        """Orthonormal directions, and the Hessian's product with each."""
        count = min(self.most, len(units) + len(others))
        basis, images, inside = *np.zeros((2, count, len(self.sizes))), np.zeros(len(self.sizes))
        basis[np.arange(len(units)), units], inside[others] = 1, 1
        following, random = self.sizes * gradient, np.random.default_rng(0)
        for index in range(count):
            if index >= len(units):
                fresh = _beyond(following * inside, basis)
                if not np.linalg.norm(fresh) > self.error * np.linalg.norm(following):
                    fresh = _beyond(random.standard_normal(len(inside)) * inside, basis)
                basis[index] = fresh / np.linalg.norm(fresh)
            images[index] = self.scaled(basis[index])
            following = images[index] if index >= len(units) else following
        return basis, images

    def blocks(self, own: Ints, images: Floats, corner: Floats) -> tuple[Floats, Floats]:
        """The rows of a block Cholesky factor for the trajectories: their shared parts, and their own.

        No term joins two trajectories, so one product serves them all.
        """
        present, columns = own >= 0, []
        for places in own.T:
            direction = np.zeros(len(self.sizes))
            direction[places[places >= 0]] = 1
            columns.append(self.scaled(direction)[own] * present)
        blocks = np.stack(columns, 2)
        values, vectors = np.linalg.eigh((blocks + blocks.transpose(0, 2, 1)) / 2)
        coupling = vectors.transpose(0, 2, 1) @ (images.T[own] * present[..., None])
        # The coupling is more than the curvatures allow only at a saddle, or by rounding. It then gives way.
        largest, least = (
            _norm(corner) * (1 + 10 * self.error),
            self.error * np.abs(values).max(1, keepdims=True),
        )
        roots = np.sqrt(np.where(values > least, values, 0))[..., None]
        sound = (roots > 0) & (np.square(coupling).sum(2, keepdims=True) <= largest * roots**2)
        border = np.divide(coupling, roots, out=np.zeros_like(coupling), where=sound).reshape(own.size, -1)
        border *= min(1.0, np.sqrt(largest) / (_norm(border) or 1.0))
        return border, (roots * vectors.transpose(0, 2, 1) * present[:, None]).reshape(own.size, -1)


def _norm(matrix: Floats) -> float:
    return float(np.linalg.norm(matrix, 2)) if matrix.size else 0.0


def _beyond(vector: Floats, basis: Floats) -> Floats:
    for _ in range(2):  # Once is not enough against rounding.
        vector = vector - (basis @ vector) @ basis
    return vector


def _root(matrix: Floats, error: float, firmness: Callable[[], Floats]) -> Floats:
    """Of its upward part. What its error could explain is left out, or a flat direction would seem firm.

    What is "upward" depends on a metric. In that of the whole loss, leaving the rest out matters least.
    """
    scale = np.sqrt(np.abs(matrix).max(1, initial=0))
    units = np.where(scale > 0, scale, 1)
    values, vectors = np.linalg.eigh(matrix / units / units[:, None])
    kept = np.abs(values) > error
    rows, signs = (vectors[:, kept] * np.sqrt(np.abs(values[kept]))).T * scale, np.sign(values[kept])
    if (signs > 0).all():
        return np.asarray(rows)
    metric = firmness() + rows.T @ rows
    units = np.sqrt(np.where(metric.diagonal() > 0, metric.diagonal(), 1))
    factor = np.linalg.cholesky(metric / units / units[:, None] + 1e-10 * np.eye(len(units))) * units[:, None]
    white = np.linalg.solve(factor, rows.T)
    values, vectors = np.linalg.eigh(white * signs @ white.T)
    return np.asarray((factor @ vectors[:, values > 1e-14] * np.sqrt(values[values > 1e-14])).T)
