"""Counts such as `self.nfe += 1`. Compiled code does not run them, so a solve adds its calls afterwards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from node_cli.compiler.snapshot import Change, Snapshot
from node_cli.dropin.recording import Recording

_IN_PLACE = {Tensor.add_: 1, Tensor.sub_: -1}
Counter = Change


def find_counters(snapshot: Snapshot) -> list[Counter]:
    """The numbers that have changed since it was taken."""
    return [
        change for change in snapshot.changes() if {type(change.old), type(change.read())} <= {int, float}
    ]


def increments(counters: Iterable[Counter], before: Iterable[float]) -> list[tuple[Counter, float]]:
    return [(counter, counter.read() - old) for counter, old in zip(counters, before, strict=True)]


def count_calls(steps: list[tuple[Counter, float]], recording: Recording) -> Callable[[int], None]:
    """A function that counts so many further calls, in Python numbers and in buffers."""
    buffers = [
        (args[0], _IN_PLACE[func] * args[1])
        for func, args, _ in recording.static
        if func in _IN_PLACE and isinstance(args[-1], int | float)
    ]

    def count(calls: int) -> None:
        for counter, step in steps:
            counter.assign(counter.read() + calls * step)
        for buffer, step in buffers:
            with torch.no_grad():
                buffer.add_(calls * step)

    return count


@contextmanager
def uncounted(counters: list[Counter]) -> Iterator[None]:
    before = [counter.read() for counter in counters]
    try:
        yield
    finally:
        for counter, old in zip(counters, before, strict=True):
            counter.assign(old)
