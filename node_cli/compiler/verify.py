"""Holds compiled code to its module before it is trusted: a trace cannot see what Python did around torch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from node_cli.compiler.kernel import Kernel
from node_cli.compiler.recorder import Watcher
from node_cli.compiler.trace import Function, call_traced, row_of
from node_cli.compiler.unsupported import Unsupported, traced_line

_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-3}


def verify(function: Function, kernel: Kernel) -> None:
    """Compare values and derivatives on all the example rows, at other weights and times than were traced."""
    generator = torch.Generator().manual_seed(0)
    inputs = function.leaves([x if x.dim() else x * 1.01 + 0.003 for x in function.examples])
    with _perturbed(function.weights, generator), torch.enable_grad():
        output = function.call(*inputs)
        cotangent = torch.randn(output.shape, generator=generator, dtype=output.dtype)
        gradients = function.vjp(inputs, output, cotangent)
        weights = torch.cat(
            [output.new_zeros(0), *(tensor.detach().flatten() for tensor in function.weights)]
        )
    rows = [kernel.evaluate(weights, row_of(inputs, row), cotangent[row]) for row in range(len(output))]
    if not _agree(torch.stack([value for value, _ in rows]), output.detach()):
        raise _disagreement(function)
    tensors = [*inputs, *function.weights]
    expected = [
        torch.zeros_like(x) if gradient is None else gradient
        for x, gradient in zip(tensors, gradients, strict=True)
    ]
    grad_weights = torch.cat([weights[:0], *(gradient.flatten() for gradient in expected[len(inputs) :])])
    for position, wanted in enumerate([*expected[: len(inputs)], grad_weights]):
        parts = torch.stack([grads[position] for _, grads in rows])
        shared = position == len(inputs) or not wanted.dim()
        if not _agree(parts.sum(0) if shared else parts[:, 0], wanted, parts.abs()):
            raise Unsupported("its compiled derivative differs from autograd's")


@contextmanager
def _perturbed(weights: Sequence[Tensor], generator: torch.Generator) -> Iterator[None]:
    originals = [tensor.detach().clone() for tensor in weights]
    with torch.no_grad():
        for tensor in weights:
            # A scalar keeps its sign and size, and so stays in its model's domain.
            spread = torch.where(tensor == 0, 1.0, tensor.abs()) if tensor.numel() == 1 else 1.0
            tensor += 0.05 * spread * torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype)
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, original in zip(weights, originals, strict=True):
                tensor.copy_(original)


def _agree(found: Tensor, wanted: Tensor, terms: Tensor | None = None) -> bool:
    finite = wanted.isfinite()
    if not finite.any():
        return True
    sizes = wanted.abs() if terms is None else terms
    floor = sizes.nan_to_num(0, 0).max() + 1e-3
    return bool(((found - wanted).abs() <= _TOLERANCE[wanted.dtype] * (floor + wanted.abs()))[finite].all())


def _disagreement(function: Function) -> Unsupported:
    with torch.no_grad():
        together = function.call(*function.leaves(function.examples))
        again = function.call(*function.leaves(function.examples))
        alone = [
            function.call(*function.leaves(row_of(function.examples, row))) for row in range(len(together))
        ]
    if not torch.equal(again.nan_to_num(), together.nan_to_num()):
        return Unsupported("it gives another result each time that it is called", _changing_line(function))
    if not _agree(torch.cat(alone), together):
        return Unsupported(
            "its rows depend on each other, though each is a separate trajectory", _mixing_line(function)
        )
    return Unsupported("its compiled values differ from its own, so it computes something outside torch")


class _Logger(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.results: list[tuple[tuple[str, int] | None, Tensor]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and "empty" not in func.__name__:
            self.results.append((traced_line(), result.detach().nan_to_num()))
        return result


def _changing_line(function: Function) -> tuple[str, int] | None:
    """Where two calls on the same rows first part."""
    first, second = _Logger(), _Logger()
    for logger in (first, second):
        inputs = function.leaves(function.examples)
        with logger:
            call_traced(function, inputs)
    pairs = zip(first.results, second.results, strict=False)
    return next((place for (place, a), (_, b) in pairs if not torch.equal(a, b)), None)


class _MixingWatcher(Watcher):
    """With NaN in one row of several, the first result that is all NaN has mixed the rows."""

    place: tuple[str, int] | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.place is None and isinstance(result, Tensor) and result.numel() and result.isnan().all():
            self.place = traced_line()
        return result


def _mixing_line(function: Function) -> tuple[str, int] | None:
    inputs = [x.index_fill(0, torch.tensor(0), torch.nan) if x.dim() else x for x in function.examples]
    inputs = function.leaves(inputs)
    watcher = _MixingWatcher()
    with watcher:
        call_traced(function, inputs)
    return watcher.place
