"""Which model function and which equation are being evaluated, for checks that watch single operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True)
class Call:
    role: str  # field, start, observe or event; or loss, of model=module
    t: NDArray[np.float64]
    trajectories: Sequence[str] | NDArray[np.str_]
    result: Any = None
    outer: Call | None = None

    def __enter__(self) -> Call:
        self.outer, now.call = now.call, self
        return self

    def __exit__(self, *exception: object) -> None:
        now.call = self.outer
        for observer in observers:
            observer(self)


@dataclass(slots=True)
class Site:
    call: Call | None = None
    key: str | None = None


now = Site()
observers: list[Callable[[Call], None]] = []
calling = Call


def current_call() -> Call | None:
    return now.call


def current_key() -> str | None:
    return now.key


@contextmanager
def at_key(key: str | None) -> Iterator[None]:
    outer, now.key = now.key, key
    try:
        yield
    finally:
        now.key = outer


@contextmanager
def outside_calls() -> Iterator[None]:
    outer, now.call = now.call, None
    try:
        yield
    finally:
        now.call = outer
