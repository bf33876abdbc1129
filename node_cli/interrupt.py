"""SIGINT and SIGTERM as a request to stop, honoured where the run's state is consistent and can be saved.

Our own loops, compiled or not, `poll` the request. Code that does not, such as a user's endless loop, has
`Interrupted` raised in it a moment later. Python cannot raise inside a long call into C, so there a watchdog
thread saves the run and ends the process. Both happen only in code that is marked `breakable`.
"""

import _thread
import atexit
import ctypes
import inspect
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Rescue = Callable[["Interrupted"], int]  # Saves what it can, and returns the exit status.

SIGNALS = (signal.SIGINT, signal.SIGTERM)
requested = ctypes.c_int(0)  # The signal's number. Compiled code holds its address.
# Set when the handler raises `Interrupted`, which the interrupted code may turn into another error.
forced = ctypes.c_bool(False)

# Seconds: the polling period; then the delays from the signal to raising `Interrupted`, to saving from the
# watchdog thread, and to exiting without a save.
_TICK, _RAISE_AFTER, _RESCUE_AFTER, _GIVE_UP_AFTER = 0.05, 0.2, 0.8, 30.0
_breakable_by_name: dict[str, bool] = {}  # Keyed by the dotted name of a package, module or function.
_watching = threading.Lock()


class Interrupted(BaseException):
    """Not an Exception, so that a user's `except Exception` lets it through."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


def poll() -> None:
    if requested.value:
        raise Interrupted(requested.value)


def breakable(function: Function) -> Function:
    """Allow `Interrupted` anywhere in this function and its callees.

    The innermost `breakable` or `unbroken` function on the stack decides.
    """
    _breakable_by_name[f"{function.__module__}.{function.__qualname__}"] = True
    return function


def unbroken(function: Function) -> Function:
    """Allow `Interrupted` only where this function polls or calls something breakable.

    Both decorators record a name and add no wrapper, so they cost nothing at run time.
    """
    _breakable_by_name[f"{function.__module__}.{function.__qualname__}"] = False
    return function


def breakable_modules(*names: str) -> None:
    _breakable_by_name.update(dict.fromkeys(names, True))


def _walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _may_break(innermost: FrameType | None) -> bool:
    for frame in _walk_stack(innermost):
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        while name and name not in _breakable_by_name:
            name = name.rpartition(".")[0]
        if name:
            return _breakable_by_name[name]
    return False


def _is_importing(innermost: FrameType | None) -> bool:
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in _walk_stack(innermost))


def _is_the_command() -> bool:
    """Whether this process is the node-train command. A host process, such as a notebook, is never ended."""
    main = getattr(sys.modules.get("__main__"), "main", None)
    command = Path(__file__).resolve().with_name("cli") / "train.py"
    return inspect.isfunction(main) and Path(main.__code__.co_filename).resolve() == command


class _Watchdog:
    """The signal handler, and the thread that forces a stop when nothing polls the request."""

    def __init__(self, rescue: Rescue | None) -> None:
        self.rescue, self.main = rescue, threading.get_ident()
        self.overdue = self.parked = False
        self.closed = threading.Event()

    def handle(self, number: int, frame: FrameType | None) -> None:
        requested.value = requested.value or number
        while self.parked:
            time.sleep(_TICK)
        if not self.overdue or isinstance(sys.exception(), Interrupted) or not _may_break(frame):
            return
        # An exception in an extension module's import can abort the process.
        if not (self.rescue and _is_importing(frame)):
            forced.value = True
            raise Interrupted(requested.value)

    def listen(self, reader: socket.socket) -> None:
        """Python runs no handler during a call into C, but it does write to the wakeup socket."""
        reader.settimeout(_TICK)
        while not (requested.value or self.closed.is_set()):
            with suppress(TimeoutError):
                if (received := reader.recv(1)) and received[0] in SIGNALS:
                    requested.value = received[0]
        self.escalate(requested.value)

    def escalate(self, number: int) -> None:
        began = time.monotonic()
        if self.rescue and number:
            deadline = threading.Timer(_GIVE_UP_AFTER, lambda: self.closed.is_set() or os._exit(128 + number))
            deadline.daemon = True
            deadline.start()
        while not self.closed.wait(_TICK):
            waited = time.monotonic() - began
            if self.rescue and waited >= _RESCUE_AFTER:
                self.rescue_and_exit(self.rescue, number)
            if waited >= _RAISE_AFTER:
                self.overdue = True
                signal.pthread_kill(self.main, number)  # A real signal also ends a sleep or a wait.

    def rescue_and_exit(self, rescue: Rescue, number: int) -> None:
        self.parked = True  # If its C call returns during the save, the main thread blocks in the handler.
        _thread.interrupt_main(signal.Signals(number))
        if _may_break(sys._current_frames().get(self.main)):
            status = 1
            try:
                status = rescue(Interrupted(number))
                sys.stdout.flush()
            finally:
                os._exit(status)
        self.parked = False


@contextmanager
def deferred(rescue: Rescue | None = None) -> Iterator[None]:
    """Turn signals into a request that `poll` raises. Does nothing if nested, or off the main thread."""
    if threading.current_thread() is not threading.main_thread() or _watching.locked():
        yield
        return
    watchdog = _Watchdog(rescue if _is_the_command() else None)
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    listener = threading.Thread(target=watchdog.listen, args=(reader,), daemon=True)
    with _watching, reader, writer:
        handlers = [signal.signal(number, watchdog.handle) for number in SIGNALS]
        wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        listener.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(wakeup)
            watchdog.closed.set()
            writer.shutdown(socket.SHUT_WR)
            listener.join()
            for number, handler in zip(SIGNALS, handlers, strict=True):
                signal.signal(number, handler)
            requested.value, forced.value = 0, False


def hurry_exit(status: int) -> None:
    """Exit without the interpreter's teardown, which with torch takes seconds on a busy machine."""

    def leave() -> None:
        atexit.unregister(leave)
        atexit._run_exitfuncs()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)

    if _is_the_command() and not _watching.locked():  # Inside a sweep, the exit status is the sweep's to set.
        atexit.register(leave)


def leave_at_once() -> None:
    """For start-up, when nothing needs saving and a KeyboardInterrupt could crash the import of torch."""

    def handle(number: int, _: FrameType | None) -> None:
        with suppress(OSError):
            os.write(2, b"Interrupted.\n")
        os._exit(128 + number)

    for number in SIGNALS:
        signal.signal(number, handle)
