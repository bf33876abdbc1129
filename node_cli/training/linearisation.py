"""A Jacobian, made ready for damped steps and for standard errors. See "Low rank" in docs/numerics.md."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from node_cli.ode.problem import Ints
from node_cli.tensors import widened
from node_cli.training.backend import Ranks
from node_cli.training.least_squares import (
    Damped,
    Influences,
    Jacobian,
    NormalEquations,
    RowSpace,
    dense_columns,
)
from node_cli.training.timeline import Flags
from node_cli.training.variables import ParameterSpace

_SKETCH_WIDTHS, _PROBES, _WORTHWHILE = (56, 224), 8, 5
_ROUNDING = 1e-17  # Of J'J. It is less than forming that matrix would lose.


class Linearisation:
    """The model |r + J d|^2 + |R d|^2 + d'S d + 2 o'd of a loss: R is its `curvature`, S its `stiffness`."""

    def __init__(
        self, jacobian: Jacobian, space: ParameterSpace, ranks: Ranks, for_steps: bool = True
    ) -> None:
        """Standard errors need the normal equations themselves, and steps take whatever is cheapest."""
        self.jacobian, self.error, self.residuals = jacobian, jacobian.error, widened(jacobian.residuals)
        self.subspace, groups, named = jacobian.subspace, space.group, space.named
        if subspace := jacobian.subspace:
            named = np.append(named[subspace.kept.cpu().numpy()], np.ones(len(subspace.axes), bool))
            groups = np.full(len(named), -1)
        self.range: Tensor | None = None  # Orthonormal columns that span the Jacobian's, if few do.
        if jacobian.basis is not None or (for_steps and ranks.count == 1):
            jacobian, self.range = _compressed(jacobian, groups, named)
        # Every rank has the same curvature, and the normal equations are summed over the ranks.
        self.roots = None if ranks.rank else jacobian.curvature
        if self.roots is not None:
            self.roots = torch.nn.functional.pad(
                self.roots, (0, jacobian.shared.shape[1] - self.roots.shape[1])
            )
            none = self.roots[:, :0], np.zeros((len(self.roots), 0), np.int64)
            self.own_roots, places = none if subspace else self.jacobian.own_curvature or none
            self.own_places = torch.from_numpy(places).to(self.roots.device)
            jacobian = _with_rows(jacobian, self.roots, self.own_roots, places)
        rows, columns = jacobian.shared.shape
        self.inner: RowSpace | NormalEquations
        if for_steps and ranks.count == 1 and (rows < columns or self.range is not None):
            self.inner = RowSpace(jacobian, len(groups))
        else:
            self.inner = NormalEquations(jacobian, groups, ranks)
        self.diagonal = subspace.diagonal_out(self.inner.diagonal) if subspace else self.inner.diagonal
        self.stiffness = self.jacobian.stiffness
        if self.stiffness is not None:
            self.diagonal = self.diagonal + self.stiffness
        self.half_gradient, self.offset = self.gradient_and_offset()

    def gradient_and_offset(self) -> tuple[Tensor, Tensor | None]:
        exact, added, own = self.jacobian.gradient, self.jacobian.offset, self.inner.half_gradient
        gradient = exact if exact is not None else self.subspace.gradient_out(own) if self.subspace else own
        if exact is None and added is None:
            return gradient, None
        gradient = gradient if added is None else gradient + added
        return gradient, (self.subspace.gradient_in(gradient) if self.subspace else gradient) - own

    def step_in(self, step: Tensor) -> Tensor:
        return self.subspace.step_in(step) if self.subspace else step

    def scale_in(self, scale: Tensor) -> Tensor:
        """The stiffness adds to the damping."""
        if self.stiffness is not None:
            scale = scale * (1 + scale**2 * self.stiffness).rsqrt()
        return self.subspace.scale_in(scale) if self.subspace else scale

    def curvature(self, step: Tensor) -> Tensor:
        own = self.inner.curvature(self.step_in(step))
        return own if self.stiffness is None else own + self.stiffness @ step.square()

    def damped(self, scale: Tensor) -> Damped:
        """Factorises once, for any number of solves. They give NaN if the system is singular."""
        shrinkage = 1 if self.stiffness is None else 1 + scale**2 * self.stiffness
        inner = self.inner.damped(scale := self.scale_in(scale))

        def solve(residuals: Tensor, taken: Tensor, start: Tensor) -> Tensor:
            taken, start = self.step_in(taken), self.step_in(start / shrinkage)
            if self.range is not None:
                residuals = residuals @ self.range
            if self.roots is not None:
                own = (self.own_roots * taken[self.own_places]).sum(1)
                residuals = torch.cat([residuals, self.roots @ taken[: self.roots.shape[1]] + own])
            # Completing the square moves a linear term into the start.
            step = inner(residuals, taken, start if self.offset is None else start - scale**2 * self.offset)
            return self.subspace.step_out(step) if self.subspace else step

        return solve

    def column(self, position: int) -> Tensor:
        """Of a named shared variable, on this rank."""
        shared, basis = widened(self.jacobian.shared), self.jacobian.basis
        return shared[:, position] if basis is None else shared @ widened(basis[:, position])

    def variances(self, scale: Tensor) -> Tensor:
        """The diagonal of the inverse of J'J + 1/scale^2. It is zero for the starts in a subspace."""
        assert isinstance(self.inner, NormalEquations)
        variances, subspace = self.inner.variances(self.scale_in(scale)), self.subspace
        return subspace.flat(subspace.parts(variances)[0], 0 * subspace.sizes) if subspace else variances

    def covariances(self, scale: Tensor, chosen: Tensor) -> Tensor:
        """That inverse, among a few listed variables."""
        assert isinstance(self.inner, NormalEquations)
        return self.inner.covariances(self.scale_in(scale), self.chosen_in(chosen))

    def influences(self, scale: Tensor) -> Influences:
        """Of this rank's residuals, on listed variables."""
        assert isinstance(self.inner, NormalEquations)
        (leverages, on), rows = self.inner.influences(self.scale_in(scale)), len(self.residuals)
        if (basis := self.range) is not None:  # The leverages then leave out the cross terms of its columns.
            rows = basis.shape[1]
            return basis.square() @ leverages[:rows], lambda chosen: basis @ on(self.chosen_in(chosen))[:rows]
        return leverages[:rows], lambda chosen: on(self.chosen_in(chosen))[:rows]

    def chosen_in(self, chosen: Tensor) -> Tensor:
        return torch.searchsorted(self.subspace.kept, chosen) if self.subspace else chosen


def _with_rows(jacobian: Jacobian, shared: Tensor, own: Tensor, places: Ints) -> Jacobian:
    """More rows, whose residuals are zero."""
    width, pad = max(own.shape[1], jacobian.positions.shape[1]), torch.nn.functional.pad
    values, positions = (widened(jacobian.per_trajectory), own), (jacobian.positions, places)
    return Jacobian(
        pad(widened(jacobian.residuals), (0, len(shared))),
        torch.cat([widened(jacobian.shared), shared]),
        torch.cat([pad(each, (0, width - each.shape[1])) for each in values]),
        np.vstack(
            [np.pad(each, ((0, 0), (0, width - each.shape[1])), constant_values=-1) for each in positions]
        ),
    )


def _compressed(jacobian: Jacobian, groups: Ints, is_named: Flags) -> tuple[Jacobian, Tensor | None]:
    """The same problem with a row for each vector of a basis Q of the Jacobian's range; and Q, if any."""
    shared, split = widened(jacobian.shared), int((groups < 0).sum())
    size, own = min(len(shared), split), len(groups) - split
    exact = own + int(is_named[:split].sum())
    if jacobian.basis is None and _WORTHWHILE * (_SKETCH_WIDTHS[0] + exact) > size:
        return jacobian, None
    columns = dense_columns(widened(jacobian.per_trajectory), jacobian.positions - split, own)
    if jacobian.basis is not None:
        basis, reduced = torch.linalg.qr(torch.cat([shared, columns], 1))
        by_shared, by_own = reduced.tensor_split([shared.shape[1]], 1)
        by_shared = by_shared @ widened(jacobian.basis)
    else:
        named = torch.from_numpy(is_named[:split]).to(shared.device)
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


def _range_of(shared: Tensor, named: Tensor, own: Tensor, width: int) -> Tensor | None:
    """A randomised range finder (Halko et al., 2011) for the weights' columns. The others are kept whole.

    None if its last probes show that more than rounding is left outside the range.
    """
    mixtures = np.random.default_rng(0).standard_normal((shared.shape[1], width + _PROBES))
    sketch = ((torch.from_numpy(mixtures).to(shared) * ~named[:, None]).T @ shared.T).T  # For speed.
    basis, factor = torch.linalg.qr(torch.cat([shared[:, named], own, sketch], 1))
    probes = factor[:, -_PROBES:].square()
    return basis if probes[-_PROBES:].sum() <= _ROUNDING * probes.sum() else None
