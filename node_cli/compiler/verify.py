"""Holds compiled code to its module before it is trusted: a trace cannot see what Python did around torch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from node_cli.compiler.interpreter import Interpreted
from node_cli.compiler.kernel import Kernel
from node_cli.compiler.recorder import Watcher, run
from node_cli.compiler.trace import Function, call_traced, row_of
from node_cli.compiler.unsupported import Unsupported, traced_line

Evaluable = Kernel | Interpreted

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-3}
# Real rows may be far worse conditioned than the examples, and there rounding must not pass for a difference.
_TOLERANCE_IN_USE = {torch.float64: 1e-6, torch.float32: 1e-2}
_COTANGENT_FACTORS = (2.0**-24, 2.0**24)


@dataclass(frozen=True)
class Difference:
    derivative: bool  # Else it is in the values.
    row: int | None  # None for a derivative that is summed over the rows.


def verify(function: Function, kernel: Evaluable) -> None:
    """Compare values and derivatives on all the example rows, at other weights and times than were traced."""
    inputs = [x if x.dim() else x * 1.01 + 0.003 for x in function.examples]
    with perturbed(function.weights, torch.Generator().manual_seed(0)):
        found = difference(function, kernel, inputs, None, TOLERANCE)
    if found and not found.derivative:
        raise _disagreement(function)
    if found:
        raise Unsupported("its compiled derivative differs from autograd's")


def difference(
    function: Function,
    kernel: Evaluable,
    inputs: Sequence[Tensor],
    least: Tensor | float | None,
    tolerances: Mapping[torch.dtype, float] = _TOLERANCE_IN_USE,
) -> Difference | None:
    """Where the kernel departs from the module on these rows.

    Each output is judged by its own size or by `least` if that is larger; with None, by the largest output.
    """
    inputs = function.leaves(inputs)
    with torch.enable_grad():
        output = function.call(*inputs)
        least = _size(output.detach()) + 1e-3 if least is None else least
        tolerance, sizes = tolerances[output.dtype], _size(output.detach(), 0).clamp(min=least)
        cotangent = _cotangent(output.shape, output) / sizes
        gradients = function.vjp(inputs, output, cotangent)
    values, (*by_inputs, by_weights) = evaluate(function, kernel, inputs, cotangent)
    if (wrong := _beyond(values, output.detach(), tolerance * sizes)).any():
        return Difference(False, _first_row(wrong))
    compiled = [*by_inputs, *by_weights.split([tensor.numel() for tensor in function.weights] or 1)]
    for position, (x, wanted) in enumerate(zip([*inputs, *function.weights], gradients, strict=True)):
        found, by_row = compiled[position], position < len(inputs) and x.dim() > 0
        if wanted is None and not found.any():
            continue
        wanted = torch.zeros_like(x) if wanted is None else wanted
        # The outputs are scaled to 1, so 1 / |x| is the size of a derivative that matters.
        allowed = tolerance * (_size(wanted, zero=0) + 1 / _size(x.detach(), 0 if by_row else None))
        if (wrong := _beyond(found.view_as(x) if x.dim() else found.sum(), wanted, allowed)).any():
            return Difference(True, _first_row(wrong) if by_row else None)
    return None


def evaluate(
    function: Function, kernel: Evaluable, inputs: Sequence[Tensor], cotangent: Tensor
) -> tuple[Tensor, list[Tensor]]:
    weights = torch.cat([cotangent.new_zeros(0), *(each.detach().flatten() for each in function.weights)])
    rows = [(x if x.dim() else x.expand(len(cotangent))).detach().cpu() for x in inputs]
    output, gradients = kernel.evaluate_rows(weights.cpu(), rows, cotangent.cpu())
    return output.to(cotangent.device), [gradient.to(cotangent.device) for gradient in gradients]


def _cotangent(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(1), dtype=like.dtype).to(
        like.device
    )


def verify_linearity(function: Function, kernel: Evaluable) -> None:
    """Engines pass cotangents of different sizes, for one row or for many. That needs a linear VJP."""
    inputs = function.examples
    cotangent = _cotangent((max(len(x) for x in inputs if x.dim()), kernel.trace.output.size), inputs[0])
    small, large = (
        torch.cat([each.flatten() for each in evaluate(function, kernel, inputs, factor * cotangent)[1]])
        / factor
        for factor in _COTANGENT_FACTORS
    )
    if _beyond(small, large, _TOLERANCE_IN_USE[large.dtype] * _size(large)).any():
        raise Unsupported("its backward pass clips or normalises, so its result depends on who calls it")


def _size(values: Tensor, dim: int | None = None, zero: float = 1) -> Tensor:
    """The largest finite magnitude, or `zero` where there is none to speak of."""
    if not values.numel():
        return values.new_ones(())
    largest = values.abs().nan_to_num(0, 0).amax(() if dim is None else dim)
    return torch.where(largest > torch.finfo(values.dtype).tiny ** 0.5, largest, zero)


def _beyond(found: Tensor, wanted: Tensor, allowed: Tensor) -> Tensor:
    return wanted.isfinite() & ~((found - wanted).abs() <= allowed)


def _first_row(wrong: Tensor) -> int:
    return int(wrong.nonzero()[0, 0])


@contextmanager
def perturbed(weights: Sequence[Tensor], generator: torch.Generator) -> Iterator[None]:
    originals = [tensor.detach().clone() for tensor in weights]
    with torch.no_grad():
        for tensor in weights:
            # A scalar keeps its sign and size, and so stays in its model's domain.
            spread = torch.where(tensor == 0, 1.0, tensor.abs()) if tensor.numel() == 1 else 1.0
            noise = torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype)
            tensor += 0.05 * spread * noise.to(tensor.device)
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, original in zip(weights, originals, strict=True):
                tensor.copy_(original)


def _disagreement(function: Function) -> Unsupported:
    with torch.no_grad():
        together = function.call(*function.leaves(function.examples))
        again = function.call(*function.leaves(function.examples))
        alone = [
            function.call(*function.leaves(row_of(function.examples, row))) for row in range(len(together))
        ]
    if not torch.equal(again.nan_to_num(), together.nan_to_num()):
        return Unsupported("it gives another result each time that it is called", changing_line(function))
    if _beyond(torch.cat(alone), together, TOLERANCE[together.dtype] * _size(together, 0)).any():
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
        result = run(func, args, kwargs)
        if isinstance(result, Tensor) and "empty" not in func.__name__:
            self.results.append((traced_line(), result.detach().nan_to_num()))
        return result


def changing_line(function: Function) -> tuple[str, int] | None:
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
        result = run(func, args, kwargs)
        if self.place is None and isinstance(result, Tensor) and result.numel() and result.isnan().all():
            self.place = traced_line()
        return result


def _mixing_line(function: Function) -> tuple[str, int] | None:
    inputs = [torch.cat([x[:1] * torch.nan, x[1:]]) if x.dim() else x for x in function.examples]
    inputs = function.leaves(inputs)
    watcher = _MixingWatcher()
    with watcher:
        call_traced(function, inputs)
    return watcher.place
