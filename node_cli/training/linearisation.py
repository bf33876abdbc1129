"""A Jacobian, made ready for damped steps. See "Low rank" in docs/numerics.md."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from node_cli.ode.problem import Ints
from node_cli.tensors import widened
from node_cli.training.backend import Ranks
from node_cli.training.least_squares import Damped, Jacobian, NormalEquations, RowSpace
from node_cli.training.variables import ParameterSpace

_SKETCH_WIDTHS, _PROBES, _WORTHWHILE = (56, 224), 8, 5
_ROUNDING = 1e-17  # Of J'J. It is less than forming that matrix would lose.


class Linearisation:
    """The model |r + J d|^2 + d'C d + 2 o'd of a loss, with the Jacobian's `curvature` C and `offset` o."""

    def __init__(
        self, jacobian: Jacobian, space: ParameterSpace, ranks: Ranks, for_steps: bool = True
    ) -> None:
        """Standard errors need the normal equations themselves, and steps take whatever is cheapest."""
        self.error, self.residuals = jacobian.error, widened(jacobian.residuals)
        self.offset = None if jacobian.offset is None else widened(jacobian.offset)
        self.range: Tensor | None = None  # Orthonormal columns that span the Jacobian's, if few do.
        if jacobian.basis is not None or (for_steps and ranks.count == 1):
            jacobian, self.range = _compressed(jacobian, space)
        # Every rank has the same curvature, and the normal equations are summed over the ranks.
        self.roots = None if jacobian.curvature is None or ranks.rank else widened(jacobian.curvature)
        if self.roots is not None:
            jacobian = _with_rows(jacobian, self.roots)
        rows, columns = jacobian.shared.shape
        self.inner: RowSpace | NormalEquations
        if for_steps and ranks.count == 1 and (rows < columns or self.range is not None):
            self.inner = RowSpace(jacobian, len(space))
        else:
            self.inner = NormalEquations(jacobian, space.group, ranks)
        self.diagonal, self.half_gradient = self.inner.diagonal, self.inner.half_gradient
        if self.offset is not None:
            self.half_gradient = self.half_gradient + self.offset

    @property
    def normal(self) -> NormalEquations:
        assert isinstance(self.inner, NormalEquations)
        return self.inner

    def curvature(self, step: Tensor) -> Tensor:
        return self.inner.curvature(step)

    def damped(self, scale: Tensor) -> Damped:
        """Factorises once, for any number of solves. They give NaN if the system is singular."""
        inner = self.inner.damped(scale)

        def solve(residuals: Tensor, taken: Tensor, start: Tensor) -> Tensor:
            if self.range is not None:
                residuals = residuals @ self.range
            if self.roots is not None:
                residuals = torch.cat([residuals, self.roots @ taken[: self.roots.shape[1]]])
            # Completing the square moves a linear term into the start.
            return inner(residuals, taken, start if self.offset is None else start - scale**2 * self.offset)

        return solve


def _with_rows(jacobian: Jacobian, rows: Tensor) -> Jacobian:
    """More rows by the shared variables, whose residuals are zero."""
    count, pad = len(rows), torch.nn.functional.pad
    return Jacobian(
        pad(widened(jacobian.residuals), (0, count)),
        torch.cat([widened(jacobian.shared), rows]),
        pad(widened(jacobian.per_trajectory), (0, 0, 0, count)),
        np.pad(jacobian.positions, ((0, count), (0, 0)), constant_values=-1),
    )


def _compressed(jacobian: Jacobian, space: ParameterSpace) -> tuple[Jacobian, Tensor | None]:
    """The same problem with a row for each vector of a basis Q of the Jacobian's range; and Q, if any."""
    shared, split = widened(jacobian.shared), int((space.group < 0).sum())
    size, own = min(len(shared), split), len(space) - split
    exact = own + int(space.named[:split].sum())
    if jacobian.basis is None and _WORTHWHILE * (_SKETCH_WIDTHS[0] + exact) > size:
        return jacobian, None
    columns = _dense(widened(jacobian.per_trajectory), jacobian.positions - split, own)
    if jacobian.basis is not None:
        basis, reduced = torch.linalg.qr(torch.cat([shared, columns], 1))
        by_shared, by_own = reduced.tensor_split([shared.shape[1]], 1)
        by_shared = by_shared @ widened(jacobian.basis)
    else:
        named = torch.from_numpy(space.named[:split]).to(shared.device)
        widths = (width for width in _SKETCH_WIDTHS if _WORTHWHILE * (width + exact) <= size)
        found = (_range_of(shared, named, columns, width) for width in widths)
        if (basis := next((each for each in found if each is not None), None)) is None:
            return jacobian, None
        by_shared, by_own = basis.T @ shared, basis.T @ columns
    positions = np.tile(split + np.arange(own), (basis.shape[1], 1))
    residuals = widened(jacobian.residuals) @ basis
    return replace(
        jacobian, residuals=residuals, shared=by_shared, per_trajectory=by_own, positions=positions
    ), basis


def _dense(values: Tensor, places: Ints, count: int) -> Tensor:
    index = torch.from_numpy(np.where(places < 0, count, places)).to(values.device)
    return values.new_zeros((len(values), count + 1)).scatter_add_(1, index, values)[:, :count]


def _range_of(shared: Tensor, named: Tensor, own: Tensor, width: int) -> Tensor | None:
    """A randomised range finder (Halko et al., 2011) for the weights' columns. The others are kept whole.

    None if its last probes show that more than rounding is left outside the range.
    """
    mixtures = np.random.default_rng(0).standard_normal((shared.shape[1], width + _PROBES))
    sketch = shared @ (torch.from_numpy(mixtures).to(shared) * ~named[:, None])
    basis, factor = torch.linalg.qr(torch.cat([shared[:, named], own, sketch], 1))
    probes = factor[:, -_PROBES:].square()
    return basis if probes[-_PROBES:].sum() <= _ROUNDING * probes.sum() else None
