"""How a state and the captured values are divided into the solver's rows and its shared weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Size, Tensor, nn

from node_cli.dropin.recording import Captured

Like = tuple[Size, torch.dtype]


@dataclass(frozen=True)
class Layout:
    """A row of args has its part of the state, and then of each captured tensor that has a part for each row.

    The weights are the clock's origin and scale, and then the other inputs. A captured value that is no input
    is compiled in.
    """

    states: tuple[Size, ...]
    by_row: Mapping[int, Like]  # By position among the captured values.
    shared: Mapping[int, Like]
    batch: int | None = None  # None if the whole state is one trajectory.

    @property
    def rows(self) -> int:
        return self.batch or 1

    @cached_property
    def state_widths(self) -> list[int]:
        return [shape.numel() // self.rows for shape in self.states]

    @cached_property
    def arg_widths(self) -> list[int]:
        return [*self.state_widths, *(shape.numel() // self.rows for shape, _ in self.by_row.values())]

    @cached_property
    def weight_sizes(self) -> list[int]:
        return [2, *(shape.numel() for shape, _ in self.shared.values())]

    def inputs(self, captured: Sequence[Captured], like: Tensor) -> list[Tensor]:
        """Those for each row, and then the shared ones, in the state's dtype."""
        return [_like(captured[position], like) for position in (*self.by_row, *self.shared)]

    def joined(self, tensors: Sequence[Tensor], rows: int | None = None) -> Tensor:
        flat = [tensor.reshape(rows or self.rows, -1) for tensor in tensors]
        return flat[0] if len(flat) == 1 else torch.cat(flat, 1)

    def parted(self, matrix: Tensor, shapes: Sequence[Size]) -> list[Tensor]:
        """The inverse of `joined`, for any number of rows."""
        parts = matrix.split([shape.numel() // self.rows for shape in shapes], 1)
        return [
            part.reshape(self.resized(shape, len(matrix))) for part, shape in zip(parts, shapes, strict=True)
        ]

    def resized(self, shape: Size, rows: int) -> Sequence[int]:
        axis = 0 if self.batch == 1 else _first_axis(shape)
        return shape if self.batch is None else [*shape[:axis], rows, *shape[axis + 1 :]]

    def captured_from(self, captured: Sequence[Captured], inputs: Sequence[Tensor]) -> list[Captured]:
        """The inverse of `inputs`. Integers and truth values get their own dtypes back."""
        values = list(captured)
        for (position, (_, dtype)), tensor in zip(
            {**self.by_row, **self.shared}.items(), inputs, strict=True
        ):
            values[position] = tensor if dtype.is_floating_point else tensor.to(dtype)
        return values


def _like(value: Captured, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return like.new_tensor(value)
    return value if value.dtype == like.dtype and value.device == like.device else value.to(like)


def _first_axis(shape: Size) -> int:
    """The first that is longer than 1, so that a row's numbers lie together."""
    return next((axis for axis, size in enumerate(shape) if size > 1), 0)


def layouts(states: Sequence[Size], captured: Sequence[Captured], varying: set[int]) -> Iterator[Layout]:
    """Those worth trying, best first. The last has the whole state as one trajectory, which is always right.

    Tensors of reals are always inputs; numbers and other tensors, once they have been seen `varying`.
    """
    likes = {i: (Size(), torch.tensor(x).dtype) for i, x in enumerate(captured) if not isinstance(x, Tensor)}
    likes |= {i: (x.shape, x.dtype) for i, x in enumerate(captured) if isinstance(x, Tensor) and x.numel()}
    reals = {i for i, x in enumerate(captured) if isinstance(x, Tensor) and x.is_floating_point()}
    whole = Layout(tuple(states), {}, {i: likes[i] for i in sorted(likes) if i in reals or i in varying})
    if batch := _batch_of(states):
        alike = [i for i, (shape, _) in sorted(likes.items()) if batch > 1 and _leading(shape) == batch]
        activations = [i for i in alike if not isinstance(captured[i], nn.Parameter)]
        for chosen in dict.fromkeys(map(tuple, (activations, (), alike))):
            shared = {i: like for i, like in whole.shared.items() if i not in chosen}
            yield replace(whole, by_row={i: likes[i] for i in chosen}, shared=shared, batch=batch)
    yield whole


def _leading(shape: Size) -> int | None:
    return shape[_first_axis(shape)] if shape else None


def _batch_of(states: Sequence[Size]) -> int | None:
    widest = max(states, key=len)
    batch = 1 if len(widest) > 1 and widest[:-1].numel() == 1 else _leading(widest)
    if len(widest) < 2 or any(
        len(shape) == 0 or (batch != 1 and _leading(shape) != batch) for shape in states
    ):
        return None
    return batch if batch != 1 or all(shape[0] == 1 for shape in states) else None
