"""What each operation on whole arrays computes. It needs only torch, so that an export can carry a copy.

A tensor has its array's shape, after an axis of rows if it differs between rows. So axes count from the end.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor


def aligned(x: Any, rank: int, target: int) -> Any:
    """With axes of length 1 after its rows, so that it broadcasts against an array of rank `target`."""
    if rank == target or not isinstance(x, Tensor) or x.dim() == rank:
        return x
    return x.reshape(x.shape[0], *[1] * (target - rank), *x.shape[1:])


def features(like: Tensor, shape: Sequence[int], *inputs: Tensor) -> Tensor:
    """A network's aligned inputs, as (rows, *shape, inputs)."""
    return torch.stack([x.expand(like.shape[0], *shape) for x in inputs], -1)


def flattened(like: Tensor, shapes: Sequence[Sequence[int]], *values: Tensor) -> Tensor:
    """A column for each element."""
    parts = [x.expand(like.shape[0], *shape) for x, shape in zip(values, shapes, strict=True)]
    return torch.cat([x.flatten(1) if x.dim() > 1 else x.unsqueeze(1) for x in parts], 1)


def reshape(x: Tensor, rank: int, shape: Sequence[int]) -> Tensor:
    return x.reshape((*x.shape[: x.dim() - rank], *shape))


def broadcast(x: Tensor, rank: int, shape: Sequence[int]) -> Tensor:
    return aligned(x, rank, len(shape)).expand(*x.shape[: x.dim() - rank], *shape)  # type: ignore[no-any-return]


def narrow(x: Tensor, axis: int, start: int, stop: int, step: int) -> Tensor:
    return x[..., start:stop:step] if axis == -1 else x[..., start:stop:step, :]


def flip(x: Tensor, axis: int) -> Tensor:
    return x.flip(axis)


def transpose(x: Tensor) -> Tensor:
    return x.transpose(-1, -2)


def roll(x: Tensor, shift: int, axis: int) -> Tensor:
    return x.roll(shift, axis)


def gather(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return x.index_select(x.dim() + axis, positions)


def scatter(x: Tensor, positions: Tensor, axis: int, length: int) -> Tensor:
    """Adds each element to its position."""
    sizes = list(x.shape)
    sizes[axis] = length
    return x.new_zeros(sizes).index_add(x.dim() + axis, positions, x)


def total(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.sum(tuple(axes))


def concat(*arguments: Any) -> Tensor:
    """Arrays of one rank, and then that rank and the axis."""
    *parts, rank, axis = arguments
    rows = max((x.shape[: x.dim() - rank] for x in parts), key=len)
    return torch.cat([x.expand(*rows, *x.shape[-rank:]) for x in parts], axis)


def matmul(a: Tensor, b: Tensor, rank_a: int, rank_b: int) -> Tensor:
    """At least one is a matrix."""
    if rank_b == 1:
        return functional.linear(b, a) if a.dim() == 2 else (a @ b.unsqueeze(-1)).squeeze(-1)
    return (a.unsqueeze(-2) @ b).squeeze(-2) if rank_a == 1 and b.dim() > 2 else a @ b


def correlate(x: Tensor, kernel: Tensor, rank: int) -> Tensor:
    """At each place where the kernel fits inside `x`."""
    if kernel.dim() > rank:  # Each row has its own kernel.
        for size in kernel.shape[1:]:
            x = x.unfold(-rank, size, 1)
        return (x * aligned(kernel, rank, 2 * rank)).sum(tuple(range(-rank, 0)))  # type: ignore[no-any-return]
    convolve = functional.conv1d if rank == 1 else functional.conv2d
    result = convolve(x.reshape(-1, 1, *x.shape[-rank:]), kernel[None, None])
    return result.reshape(*x.shape[:-rank], *result.shape[2:])


def interp(x: Tensor, ys: Tensor, xs: Tensor, rank: int) -> Tensor:
    """Linear between the points, and level beyond them."""
    x, x0, x1, y0, y1 = _bracket(x, ys, xs, rank)
    return y0 + (y1 - y0) * ((torch.where(x < x0, x0, torch.where(x > x1, x1, x)) - x0) / (x1 - x0))


def interp_slope(x: Tensor, ys: Tensor, xs: Tensor, rank: int) -> Tensor:
    x, x0, x1, y0, y1 = _bracket(x, ys, xs, rank)
    return torch.where((x < x0) | (x > x1), 0, (y1 - y0) / (x1 - x0))


def _bracket(x: Tensor, ys: Tensor, xs: Tensor, rank: int) -> tuple[Tensor, ...]:
    """x, and the points on each side of it: the first or last two, if it is outside."""
    if ys.dim() > 1:  # Each row has its own values.
        x = x.expand(len(ys), *x.shape[x.dim() - rank :])
    low = torch.searchsorted(xs[1:-1], x.detach().reshape(-1).contiguous(), right=True)

    def pick(values: Tensor) -> Tensor:
        found = values.index_select(0, low) if values.dim() == 1 else values.gather(1, low.view(len(ys), -1))
        return found.reshape(x.shape)

    return x, pick(xs[:-1]), pick(xs[1:]), pick(ys[..., :-1]), pick(ys[..., 1:])
