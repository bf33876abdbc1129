"""Convolutions in any number of dimensions, as matrix products and shifts.

Of the input and the output, the one with fewer channels is shifted, once for each tap of the kernel. So a
wide hidden layer is only ever read point by point.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from node_cli.compiler.graph import ZERO, Slots
from node_cli.compiler.sums import scatter_add
from node_cli.compiler.symbolic import Sym

Sizes = Sequence[int]


@dataclass(frozen=True)
class _Taps:
    """Output point p reads the input point `index[tap, p]`, or zero if that is -1.

    Inputs and outputs are (channels, points), and a kernel is (outputs, inputs, taps).
    """

    index: Slots
    points: int  # Of the input.

    def shifts_input(self, inputs: int, outputs: int) -> bool:
        return inputs * len(self.index.T) <= outputs * self.points

    def shifted(self, x: Sym) -> Sym:
        """(channels x taps, output points)"""
        return x.like(np.where(self.index < 0, ZERO, x.slots[:, self.index])).reshape(-1, self.index.shape[1])

    def shifted_back(self, by_tap: Sym) -> Sym:
        """From (channels, taps, output points) to (channels, taps, input points)."""
        channels, taps = len(by_tap.slots), len(self.index)
        positions = np.where(self.index < 0, -1, self.index + self.points * np.arange(taps)[:, None])
        terms = np.broadcast_to(by_tap.slots, (channels, *self.index.shape)).reshape(channels, -1)
        sums = scatter_add(by_tap.graph, taps * self.points, positions.ravel(), terms)
        return by_tap.like(sums).reshape(channels, taps, -1)

    def forward(self, kernel: Sym, x: Sym, bias: Any = 0) -> Sym:
        outputs, inputs, taps = kernel.shape
        if self.shifts_input(inputs, outputs):
            return kernel.reshape(outputs, -1).matmul(self.shifted(x), bias)
        terms = kernel.transpose(0, 2, 1).reshape(-1, inputs).matmul(x).reshape(outputs, taps, -1)
        picked = np.where(self.index < 0, ZERO, np.take_along_axis(terms.slots, self.index[None], 2))
        return x.like(picked).sum(1)[:, 0].apply("add", bias)

    def by_input(self, kernel: Sym, g: Sym) -> Sym:
        outputs, inputs, taps = kernel.shape
        if not self.shifts_input(inputs, outputs):
            shifted = self.shifted_back(g[:, None]).reshape(-1, self.points)
            return kernel.transpose(1, 0, 2).reshape(inputs, -1).matmul(shifted)
        terms = kernel.reshape(outputs, -1).transpose(1, 0).matmul(g)
        return self.shifted_back(terms.reshape(inputs, taps, -1)).sum(1)[:, 0]

    def by_kernel(self, x: Sym, g: Sym) -> Sym:
        inputs, outputs = len(x.slots), len(g.slots)
        if self.shifts_input(inputs, outputs):
            return g.matmul(self.shifted(x).transpose(1, 0)).reshape(outputs, inputs, -1)
        shifted = self.shifted_back(g[:, None]).reshape(-1, self.points)
        return shifted.matmul(x.transpose(1, 0)).reshape(outputs, -1, inputs).transpose(0, 2, 1)


def _taps(shape: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> tuple[_Taps, Sizes]:
    """For an input of (batch, channels, ...). Also the output's sizes after its channels."""
    batch, _, *sizes = shape
    axes, points = tuple(range(1, len(sizes) + 1)), batch * math.prod(sizes)
    stride, padding, dilation = (np.broadcast_to(each, len(sizes)) for each in (stride, padding, dilation))  # type: ignore[assignment]
    index = np.arange(points).reshape(batch, *sizes)
    index = np.pad(index, [(0, 0), *((each, each) for each in padding)], constant_values=-1)
    spans = tuple(gap * (size - 1) + 1 for gap, size in zip(dilation, kernel, strict=True))
    windows = np.lib.stride_tricks.sliding_window_view(index, spans, axes)
    windows = windows[tuple(slice(None, None, step) for step in (1, *stride, *dilation))]
    return _Taps(windows.reshape(-1, math.prod(kernel)).T, points), windows.shape[1 : len(sizes) + 1]


def _distinct(taps: _Taps, x: Sym) -> tuple[_Taps, Slots]:
    """The same taps on x's distinct points, and where those are. This undoes any padding that came before.

    A copy's gradient would be added to its original's in the end, so one of them may take it all.
    """
    keys, kept, inverse = np.unique(x.slots.max(0), return_index=True, return_inverse=True)
    if len(keys) == 1 or not np.array_equal(x.slots[:, kept[inverse]], x.slots):
        return taps, np.arange(taps.points)
    if keys[0] == ZERO:
        kept, inverse = kept[1:], inverse - 1
    return _Taps(np.where(taps.index < 0, -1, inverse[taps.index]), len(kept)), kept


def _by_channel(x: Sym) -> Sym:
    return x.like(x.slots.swapaxes(0, 1)).reshape(x.shape[1], -1)


def _by_batch(x: Sym, batch: int) -> Sym:
    return x.reshape(len(x.slots), batch, -1).transpose(1, 0, 2)


def _in_groups(groups: int, function: Callable[..., Sym], *operands: Sym) -> Sym:
    parts = zip(*(np.split(each.slots, groups) for each in operands), strict=True)
    return operands[0].like(np.concatenate([function(*map(operands[0].like, part)).slots for part in parts]))


def _transposed_taps(
    x: Sym, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, extra: Sizes
) -> _Taps:
    """Those of the convolution that this one is the transpose of."""
    reach = np.multiply(dilation, np.subtract(kernel, 1)) + 1
    sizes = np.subtract(x.shape[2:], 1) * stride - np.multiply(padding, 2) + reach + extra
    taps, found = _taps((x.shape[0], 0, *sizes), kernel, stride, padding, dilation)
    index = taps.index.reshape(-1, x.shape[0], *found)[(..., *map(slice, x.shape[2:]))]  # type: ignore[arg-type]
    return _Taps(index.reshape(len(index), -1), taps.points)


def convolution(
    x: Sym, weight: Sym, bias: Sym | None, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, extra: Sizes, groups: int,
) -> Sym:  # fmt: skip
    kernel, rows = weight.reshape(*weight.shape[:2], -1), _by_channel(x)
    if transposed:
        taps = _transposed_taps(x, weight.shape[2:], stride, padding, dilation, extra)
        result = _in_groups(groups, taps.by_input, kernel, rows) + (0 if bias is None else bias[:, None])
    else:
        taps, kept = _distinct(_taps(x.shape, weight.shape[2:], stride, padding, dilation)[0], rows)
        result = _in_groups(groups, taps.forward, kernel, rows[:, kept], *([bias[:, None]] if bias else []))
    return _by_batch(result, x.shape[0])


def convolution_backward(
    g: Sym, x: Sym, weight: Sym, _: Any, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, extra: Sizes, groups: int, *__: Any,
) -> tuple[Sym, Sym, Sym]:  # fmt: skip
    kernel, rows, g = weight.reshape(*weight.shape[:2], -1), _by_channel(x), _by_channel(g)
    if transposed:
        taps = _transposed_taps(x, weight.shape[2:], stride, padding, dilation, extra)
        by_input, by_kernel = (
            _in_groups(groups, taps.forward, kernel, g),
            _in_groups(groups, taps.by_kernel, g, rows),
        )
    else:
        taps, kept = _distinct(_taps(x.shape, weight.shape[2:], stride, padding, dilation)[0], rows)
        by_input, by_kernel = (
            x.like(np.zeros_like(rows.slots)),
            _in_groups(groups, taps.by_kernel, rows[:, kept], g),
        )
        by_input.slots[:, kept] = _in_groups(groups, taps.by_input, kernel, g).slots
    return _by_batch(by_input, x.shape[0]), by_kernel, g.sum(1)
