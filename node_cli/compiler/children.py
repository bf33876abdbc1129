"""Runs a compiler as a child process that has a time limit, and that never outlives this process."""

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from node_cli import interrupt
from node_cli.compiler.unsupported import Unsupported

LIMIT_VARIABLE, _DEFAULT_LIMIT, _POLL = "NODE_TRAIN_COMPILE_SECONDS", 300.0, 0.05
# Its input closes however this process ends, also by SIGKILL. It then kills its own process group.
_GUARD = ("/bin/sh", "-c", "read _; kill -s KILL 0")
_thread = threading.local()


class ToolchainError(Unsupported):
    """No compiler, or one that failed: nothing about the model is at fault."""


def run_compiler(
    name: str, command: Sequence[str], variables: Mapping[str, str]
) -> subprocess.CompletedProcess[bytes]:
    """`variables` are added to its environment."""
    limit, pipe = _limit(), subprocess.PIPE
    with _process_group() as group:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            env={**os.environ, **variables},
            process_group=group,
        )
        with child:
            try:
                output = _output_within(child, limit)
            finally:
                child.kill()
    if output is None:
        fix = f"Write the model with arrays, which compile as loops, or set {LIMIT_VARIABLE} higher."
        raise ToolchainError(f"{name} did not finish in {limit:g} s", fix=fix)
    return subprocess.CompletedProcess(command, child.returncode, *output)


@contextmanager
def compiler_threads() -> Iterator[ThreadPoolExecutor]:
    """Only the main thread gets a KeyboardInterrupt, so it ends the others' compilers instead of waiting."""
    abandoned = threading.Event()
    with ThreadPoolExecutor(initializer=setattr, initargs=(_thread, "abandoned", abandoned)) as pool:
        try:
            yield pool
        except KeyboardInterrupt:
            abandoned.set()
            raise


def _limit() -> float:
    with suppress(ValueError):
        if (seconds := float(os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT)) > 0:
            return seconds
    fix = "Give it in seconds, or unset it."
    raise ToolchainError(f"${LIMIT_VARIABLE} is not a number above zero", fix=fix)


@contextmanager
def _process_group() -> Iterator[int]:
    """All that is in it dies with the block or with this process.

    Ctrl-C does not reach it: that is for the run to answer, and must not look like a broken compiler.
    """
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        _GUARD, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
    ) as guard:
        try:
            yield guard.pid
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a dead group.
                os.killpg(guard.pid, signal.SIGKILL)


def _output_within(child: subprocess.Popen[bytes], seconds: float) -> tuple[bytes, bytes] | None:
    """Counted in polls, so that the time for which the job is suspended is not held against it."""
    waited, abandoned = 0.0, getattr(_thread, "abandoned", threading.Event())
    while waited < seconds:
        interrupt.poll()
        if abandoned.is_set():
            raise KeyboardInterrupt
        with suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=_POLL)
        waited += _POLL
    return None
