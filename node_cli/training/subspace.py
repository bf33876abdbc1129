"""Coordinates for a fit with many initial states. See "Large models" in docs/numerics.md."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Subspace:
    """The variables that are `kept` as they are, and then how far the `starts` move along a few axes."""

    kept: Tensor  # Positions in the flat vector. The shared variables come first.
    starts: Tensor
    sizes: Tensor  # Of the starts.
    axes: Tensor  # Orthonormal rows, in units of those sizes.

    def flat(self, kept: Tensor, starts: Tensor) -> Tensor:
        whole = kept.new_empty(len(self.kept) + len(self.starts))
        whole[self.kept], whole[self.starts] = kept, starts
        return whole

    def parts(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        return vector[: len(self.kept)], vector[len(self.kept) :]

    def step_in(self, step: Tensor) -> Tensor:
        return torch.cat([step[self.kept], self.axes @ (step[self.starts] / self.sizes)])

    def step_out(self, step: Tensor) -> Tensor:
        kept, along = self.parts(step)
        return self.flat(kept, along @ self.axes * self.sizes)

    def gradient_in(self, gradient: Tensor) -> Tensor:
        return torch.cat([gradient[self.kept], self.axes @ (gradient[self.starts] * self.sizes)])

    def gradient_out(self, gradient: Tensor) -> Tensor:
        kept, along = self.parts(gradient)
        return self.flat(kept, along @ self.axes / self.sizes)

    def scale_in(self, scale: Tensor) -> Tensor:
        """All axes have one scale."""
        along = (scale[self.starts] / self.sizes).square().mean().sqrt()
        return torch.cat([scale[self.kept], along.expand(len(self.axes))])

    def diagonal_out(self, diagonal: Tensor) -> Tensor:
        """Of J'J. The starts share the mean of the axes."""
        kept, along = self.parts(diagonal)
        return self.flat(kept, along.sum() / max(len(along), 1) / self.sizes.square())
