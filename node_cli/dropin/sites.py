"""What is known of each function that has been solved: its compiled versions, or why it has none."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from node_cli.compiler.snapshot import Snapshot
from node_cli.compiler.unsupported import Unsupported
from node_cli.dropin.counters import Counter, Counts
from node_cli.dropin.examination import SideEffect, examine
from node_cli.dropin.program import Program, compiled
from node_cli.dropin.recording import Call, Escape, Recording, record
from node_cli.dropin.system import Recorded

_KEPT, _MOST_VERSIONS = 256, 12  # Signatures of one function; and versions of it for the same shapes.
_FIRST_CALL = "first call"  # In place of a program: a function that sets itself up, and is recorded again.
_compiling = threading.RLock()


@dataclass(slots=True)
class Subject:
    """What is to be solved. `owner` is the user's own function, which `call` wraps."""

    owner: Any
    call: Call
    t: Tensor
    y: Sequence[Tensor]
    has_event: bool = False


@dataclass(slots=True)
class Prepared:
    program: Program
    recorded: Recorded
    count: Callable[[int], None]  # Adds so many calls to the function's own counters.


class Site:
    """For one piece of code, whatever objects and closures it is called with."""

    def __init__(self) -> None:
        self.programs: dict[Any, Program | Unsupported | str] = {}
        self.versions = defaultdict[Any, int](int)
        self.side_effect: Unsupported | None = None  # With one, it is not even recorded again.
        self.may_count = self.has_refused = False
        self.counters = weakref.WeakKeyDictionary[Any, list[Counter]]()
        self.warned: set[Any] = set()

    def prepare(self, subject: Subject) -> Prepared:
        """If it raises Unsupported, counters and random numbers are as if the function was not called."""
        if self.side_effect:
            raise self.side_effect.with_traceback(None)
        counters = None if self.may_refuse else self._known_counters(subject.owner)
        snapshot = Snapshot([subject.owner], ()) if counters is None else None
        random = torch.get_rng_state() if self.may_refuse else None
        try:
            return self._prepare(subject, counters or [], snapshot)
        except Unsupported as unsupported:
            self.has_refused = True
            if snapshot is not None and isinstance(unsupported, SideEffect | Escape):
                snapshot.restore()
            if random is not None:
                torch.set_rng_state(random)
            raise

    @property
    def may_refuse(self) -> bool:
        return self.has_refused or not self.programs

    def _prepare(self, subject: Subject, counters: list[Counter], snapshot: Snapshot | None) -> Prepared:
        before = [counter.read() for counter in counters]
        recording = record(subject.call, subject.t, subject.y)
        counts = (
            Counts(counters, before, recording) if snapshot is None else Counts.since(snapshot, recording)
        )
        key = recording.key(), subject.has_event
        program = self.programs.get(key)
        if program is None or (isinstance(program, Program) and program.changed(recording.captured)):
            with _compiling, torch.random.fork_rng(devices=()):
                program, counts = self._learn(subject, recording, key, counts)
        if isinstance(program, Unsupported):
            counts.add(-1)
            raise program.with_traceback(None)
        if isinstance(program, str) or not all(step for _, step in counts.steps):
            self.counters.clear()  # They may be elsewhere now.
            (prepared := self.prepare(subject)).count(-1)
            return prepared
        if snapshot is not None or len(counts.steps) != len(counters):
            with suppress(TypeError):
                self.counters[subject.owner] = [counter for counter, _ in counts.steps]
        return Prepared(program, Recorded(subject.call, recording), counts.add)

    def _known_counters(self, owner: Any) -> list[Counter] | None:
        with suppress(TypeError):  # Not everything can be weakly referred to.
            return self.counters.get(owner) if self.may_count else []
        return None

    def _learn(
        self, subject: Subject, recording: Recording, key: Any, counts: Counts
    ) -> tuple[Program | Unsupported | str, Counts]:
        program: Program | Unsupported | str = _FIRST_CALL
        try:
            if examined := examine(subject.owner, subject.call, subject.t, subject.y, recording):
                self.may_count |= bool((counts := examined).steps)
                with counts.paused():
                    program = self._version(subject, recording, self.programs.get(key))
        except SideEffect as side_effect:
            program = self.side_effect = SideEffect(side_effect.reason)
        except Unsupported as unsupported:  # A copy, which holds no frames and so none of the user's tensors.
            program = Unsupported(unsupported.reason, unsupported.place, unsupported.fix)
        if len(self.programs) >= _KEPT:
            del self.programs[next(iter(self.programs))]
        self.programs[key] = program
        return program, counts

    def _version(self, subject: Subject, recording: Recording, known: object) -> Program:
        varying: set[int] = set()
        if isinstance(known, Program):
            if not (changed := known.changed(recording.captured)):  # Another thread has just made it.
                return known
            varying = changed | set(known.layout.shared)
        self.versions[shapes := recording.key()[1:]] += 1
        if self.versions[shapes] > _MOST_VERSIONS:
            raise Unsupported(f"it has changed over {_MOST_VERSIONS} times in ways that need compiling")
        with torch.inference_mode(False):
            return compiled(
                Recorded(subject.call, recording), subject.t, subject.y, varying, subject.has_event
            )


_sites = defaultdict[Any, Site](Site)


def site_of(function: Any) -> Site:
    while isinstance(function, partial):
        function = function.func
    return _sites[getattr(function, "__code__", None) or type(function)]
