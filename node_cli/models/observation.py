"""From states to what is measured. Finite differences join neighbouring samples; all else is pointwise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from node_cli.data.dataset import Floats
from node_cli.diagnostic import bad_config
from node_cli.models.formulas import Formulas
from node_cli.ode.problem import Ints


@dataclass(frozen=True)
class Observation:
    names: list[str]
    channels: nn.Module  # Pointwise. Without finite differences, these are the observables themselves.
    states: dict[int, str] = field(default_factory=dict)  # A state that is measured directly -> its column.
    # With finite differences: the order of derivative to take of each channel.
    orders: list[int] = field(default_factory=list)
    combine: Callable[[Tensor], Tensor] | None = None  # From those derivatives to the observables.

    def channels_where(self, first: int) -> nn.Module:
        """The channels, each only at rows that are not zero in its column of the table, from `first` on.

        A cell with no measurement may have no finite prediction, and zero times that slope would be NaN.
        """
        return self.channels.masked(first) if isinstance(self.channels, Formulas) else self.channels

    @property
    def width(self) -> int:
        return len(self.orders or self.names)


class Differences:
    """Second-order stencils on each trajectory's own sample times, one-sided at the ends."""

    def __init__(self, orders: list[int], times: list[Floats], like: Tensor) -> None:
        starts = np.cumsum([0, *map(len, times)])
        self.orders, self.stencils, self.indices = orders, {}, {}
        for order in set(orders) - {0}:
            parts = [_stencil(t, order) for t in times]
            index = np.concatenate([start + part[0] for start, part in zip(starts, parts, strict=False)])
            weights = torch.tensor(np.concatenate([part[1] for part in parts]), dtype=like.dtype)
            self.indices[order] = index
            self.stencils[order] = torch.from_numpy(index).to(like.device), weights.to(like.device)

    def __call__(self, channels: Tensor) -> Tensor:
        """Of shape (samples, channels, ...), so that it applies to a Jacobian as well."""
        return torch.stack([self.apply(channels[:, i], order) for i, order in enumerate(self.orders)], 1)

    def reach(self, wanted: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which samples of each channel its wanted differences are made of."""
        needed = wanted.copy()
        for channel, order in enumerate(self.orders):
            if order:
                needed[self.indices[order][wanted[:, channel]], channel] = True
        return needed

    def apply(self, values: Tensor, order: int) -> Tensor:
        if not order:
            return values
        index, weights = self.stencils[order]
        return torch.einsum("sw,sw...->s...", weights, values[index])


def _stencil(t: Floats, order: int) -> tuple[Ints, Floats]:
    times, first, position = np.unique(t, return_index=True, return_inverse=True)
    count = len(times)
    if count < order + 2:
        message = (
            f"A finite difference of order {order} needs {order + 2} sample times, and there are {count}."
        )
        raise bad_config(
            "model.observe", message, "Give more samples, or observe the derivative's own expression."
        )
    centre = np.arange(count)
    # Three points are second order for the second derivative only between even gaps; four always are.
    used = order + 2
    index = np.clip(centre - 1, 0, count - used)[:, None] + np.arange(used)
    gap = (times[index[:, -1]] - times[index[:, 0]])[:, None]
    powers = ((times[index] - times[:, None]) / gap)[:, None, :] ** np.arange(used)[None, :, None]
    wanted = np.broadcast_to(order * np.eye(used)[:, order, None], (count, used, 1))
    weights = np.linalg.solve(powers, wanted)[..., 0] / gap**order
    return first[index][position], weights[position]
