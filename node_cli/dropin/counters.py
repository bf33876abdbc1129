"""Counts such as `self.nfe += 1`. Compiled code does not run them, so a solve adds its calls afterwards."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from node_cli.compiler.snapshot import Change, Snapshot
from node_cli.dropin.recording import Recording

_IN_PLACE = {Tensor.add_: 1, Tensor.sub_: -1}
Counter = Change


def find_counters(snapshot: Snapshot) -> list[Counter]:
    """The numbers that have changed since it was taken."""
    return [each for each in snapshot.changes() if {type(each.old), type(each.read())} <= {int, float}]


class Counts:
    """What one recorded call added to Python numbers, which held `before`, and to buffers."""

    def __init__(self, counters: list[Counter], before: list[float], recording: Recording) -> None:
        self.steps = [(each, each.read() - old) for each, old in zip(counters, before, strict=True)]
        self.buffers = [
            (args[0], _IN_PLACE[func] * args[1])
            for func, args, _ in recording.static
            if func in _IN_PLACE and isinstance(args[-1], int | float)
        ]

    @classmethod
    def since(cls, snapshot: Snapshot, recording: Recording) -> Counts:
        counters = find_counters(snapshot)
        return cls(counters, [each.old for each in counters], recording)

    def add(self, calls: int) -> None:
        for counter, step in self.steps:
            counter.assign(counter.read() + calls * step)
        for buffer, step in self.buffers:
            with torch.no_grad():
                buffer.add_(calls * step)

    @contextmanager
    def paused(self) -> Iterator[None]:
        numbers = [(counter, counter.read()) for counter, _ in self.steps]
        buffers = [(buffer, buffer.detach().clone()) for buffer, _ in self.buffers]
        try:
            yield
        finally:
            for counter, old in numbers:
                counter.assign(old)
            for buffer, old in buffers:
                buffer.detach().copy_(old)
