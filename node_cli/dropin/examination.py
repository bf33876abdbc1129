"""The checks that a function is pure enough to compile. They take further calls, at another state."""

import gc
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from node_cli.compiler.snapshot import Snapshot
from node_cli.compiler.unsupported import Unsupported
from node_cli.dropin.counters import Counts
from node_cli.dropin.recording import CHANGES, Call, Captured, Recording, record
from node_cli.torch_compat import function_class

_LATER_CALLS = (1, 2, 3, 10**9 + 7)


class SideEffect(Unsupported):
    pass


def examine(owner: object, call: Call, t: Tensor, y: Sequence[Tensor], first: Recording) -> Counts | None:
    """What each call counts. None if the recorded call was unlike later ones, as when it drew noise."""
    random = torch.Generator().manual_seed(0)
    moved = [x.detach() * (1 + 0.01 * torch.rand(x.shape, generator=random).to(x)) + 1e-4 for x in y]
    again, key = partial(record, call, t + 1e-3 * (1 + t.abs()), moved), first.key()
    captured = [x.detach().clone() if isinstance(x, Tensor) else x for x in first.captured]

    def repeats(other: Recording) -> bool:
        return other.key() == key and all(map(_are_equal, captured, other.captured))

    snapshot = Snapshot([owner], ())
    second = again()
    counts, custom = Counts.since(snapshot, second), _custom_function(second)
    settled, same, results = second.key() == key, repeats(second), list(map(weakref.ref, second.dynamic))
    counts.add(-1)
    del second
    if _any_lives(results) or _has_accumulated(snapshot):
        snapshot.restore()
        raise SideEffect("it keeps or adds up what it computes, as an attribute or in a list")
    if custom:
        raise Unsupported(f"it has a backward pass of its own, in {custom}")
    if (counts.steps or counts.buffers) and settled and not _ignores(counts, lambda: repeats(again())):
        raise SideEffect("what it does depends on a number that changes as it is called")
    if settled and not same:
        raise Unsupported(CHANGES)
    return counts if settled else None


def _ignores(counts: Counts, repeats: Callable[[], bool]) -> bool:
    for calls in _LATER_CALLS:
        with counts.paused():
            counts.add(calls)
            try:
                if not repeats():
                    return False
            except Exception:  # Such as its own limit on calls, or an index that runs out.
                return False
    return True


def _has_accumulated(snapshot: Snapshot) -> bool:
    """A tensor may be set again to the same values, as by a weight norm."""
    pairs = ((change.old, change.read()) for change in snapshot.changes())
    tensors = ((a, b) for a, b in pairs if isinstance(a, Tensor) and isinstance(b, Tensor))
    return snapshot.has_altered_contents() or any(
        a.shape != b.shape or not _are_equal(a, b) for a, b in tensors
    )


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
