"""Numbered jobs on copies of this process. Small fits spend their time in Python, so threads would not help.

A copy has the compiled model already, and nothing but its messages is pickled. It only ever saves time:
whatever it fails to deliver, the caller does itself, and meets the same error with all its context.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import signal
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Generic, NoReturn, TypeVar

import torch

from node_cli import interrupt, notices

Message = TypeVar("Message")
_TICK, _DONE, _PR_SET_PDEATHSIG = 0.05, b"", 1
thread_limit = sys.maxsize  # On the compiled solver in this process. A copy has only its share of the cores.


def most_copies(cores: int) -> int:
    """Each may need as much memory as this process has. Elsewhere than on Linux, a fork is not safe."""
    if sys.platform != "linux" or cores < 2:
        return 0
    import resource

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(cores, memory // (2 * 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


@dataclass(eq=False)
class _Copy:
    pid: int
    job: int | None = None


class Forks(Generic[Message]):
    """Jobs are begun in order. `work` does one in a copy, with torch on one thread, and yields messages."""

    def __init__(
        self, work: Callable[[int], Iterable[Message]], jobs: Iterable[int], threads: int = 1
    ) -> None:
        self.work, self.waiting, self.threads = work, deque(jobs), threads
        self.copies: dict[Connection, _Copy] = {}
        self.received = defaultdict[int, list[bytes]](list)
        self.begun = 0  # Copies. One that has died is not replaced.

    def grow_to(self, count: int) -> None:
        with suppress(OSError):  # The machine allows no more.
            while self.begun < count and self.waiting:
                self.begun += 1
                self._fork()

    def collect(self, seconds: float = 0.0) -> None:
        """Reads what has come, and gives an idle copy the next job."""
        for pipe in wait(list(self.copies), seconds):
            assert isinstance(pipe, Connection)
            try:
                if (message := pipe.recv_bytes()) == _DONE:
                    self._assign(pipe)
                else:
                    self.received[self.copies[pipe].job or 0].append(message)
            except (EOFError, OSError):
                notices.post("One of the parallel processes has ended early. Its work is done again here.")
                self._end(pipe)

    def take(self, job: int) -> list[Message]:
        """Waits for the job's next messages. There are none once it is over, or if no copy can do it."""
        self.collect()
        while not self.received[job] and self._is_coming(job):
            interrupt.poll()
            self.collect(_TICK)
        return [pickle.loads(message) for message in self.received.pop(job)]

    def close(self) -> None:
        self.waiting.clear()
        for pipe in list(self.copies):
            self._end(pipe)

    def _is_coming(self, job: int) -> bool:
        return any(copy.job == job or job in self.waiting for copy in self.copies.values())

    def _assign(self, pipe: Connection) -> None:
        if not self.waiting:
            return self._end(pipe)
        self.copies[pipe].job = job = self.waiting.popleft()
        return pipe.send(job)

    def _end(self, pipe: Connection) -> None:
        pid = self.copies.pop(pipe).pid
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        pipe.close()

    def _fork(self) -> None:
        ours, theirs = Pipe()
        with warnings.catch_warnings():  # The other threads only print and watch, and a copy does neither.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if not pid:
            self._serve(theirs, ours)
        theirs.close()
        self.copies[ours] = _Copy(pid)
        self._assign(ours)

    def _serve(self, pipe: Connection, other_end: Connection) -> NoReturn:
        try:
            for each in (other_end, *self.copies):
                each.close()
            _settle_in(self.threads)
            with notices.listening(lambda _: None):
                while True:
                    for message in self.work(pipe.recv()):
                        pipe.send_bytes(pickle.dumps(message))
                    pipe.send_bytes(_DONE)
        finally:
            os._exit(0)


def _settle_in(threads: int) -> None:
    """A copy leaves signals and the terminal to its parent, and ends with it."""
    global thread_limit
    thread_limit = threads
    signal.set_wakeup_fd(-1)
    for number in interrupt.SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115, PTH123
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
