"""The checks that a function is pure enough to compile. They take a second call, at another state."""

import gc
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from node_cli.compiler.unsupported import Unsupported
from node_cli.dropin.recording import CHANGES, Call, Captured, Recording, record
from node_cli.torch_compat import function_class


class SideEffect(Unsupported):
    pass


def examine(call: Call, t: Tensor, y: Sequence[Tensor], first: Recording) -> bool:
    """Whether it repeats what was recorded. If it does not, that call set something up, such as its noise."""
    random = torch.Generator().manual_seed(0)
    moved = [x.detach() * (1 + 0.01 * torch.rand(x.shape, generator=random).to(x)) + 1e-4 for x in y]
    before = [x.detach().clone() if isinstance(x, Tensor) else x for x in first.captured]
    second = record(call, t + 1e-3 * (1 + t.abs()), moved)
    settled, custom = second.key() == first.key(), _custom_function(second)
    same = settled and all(map(_are_equal, before, second.captured))
    results = [weakref.ref(tensor) for tensor in second.dynamic]
    del second
    if _any_lives(results):
        raise SideEffect(
            "it keeps a value that comes from the time or the state, as an attribute or in a list"
        )
    if custom:
        raise Unsupported(f"it has a backward pass of its own, in {custom}")
    if settled and not same:
        raise Unsupported(CHANGES)
    return settled


def _any_lives(references: list[weakref.ref[Tensor]]) -> bool:
    if any(each() is not None for each in references):
        gc.collect()
    return any(each() is not None for each in references)


def _are_equal(a: Captured, b: Captured) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return bool(a == b)
    if a.layout != torch.strided or a.is_complex():
        raise Unsupported("it uses a complex or sparse tensor")
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _custom_function(recording: Recording) -> str | None:
    """An autograd.Function between the inputs and the results. A recording cannot tell two of them apart."""
    seen = {None, *(x.grad_fn for x in recording.captured if isinstance(x, Tensor))}
    pending = [tensor.grad_fn for tensor in recording.dynamic]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        if (kind := function_class(node)) is not None:
            return str(kind.__name__)
        seen.add(node)
        pending += [before for before, _ in node.next_functions]
    return None
