"""News from code that does not know the job that it works for, such as a solver that must compile first."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from node_cli.diagnostic import Diagnostic


@dataclass(frozen=True)
class KernelBuilt:
    computes: str
    architecture: str
    registers: int | None  # Of a thread. None if the driver compiles the last stage itself.
    spills: int | None  # Bytes of registers that are stored to memory.
    compile_seconds: float
    cached: bool  # Then an earlier run spent those seconds.


@dataclass(frozen=True)
class EngineReplaced:
    engine: str  # The one that goes on.
    finding: Diagnostic


Notice = str | KernelBuilt | EngineReplaced  # A string is a line of progress.
_listeners: list[Callable[[Notice], None]] = []


def post(notice: Notice) -> None:
    """To the innermost listener. With none, only a finding is shown, as a warning."""
    if _listeners:
        _listeners[-1](notice)
    elif isinstance(notice, EngineReplaced):
        warnings.warn(notice.finding.message, RuntimeWarning, stacklevel=2)


@contextmanager
def listening(listener: Callable[[Notice], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
