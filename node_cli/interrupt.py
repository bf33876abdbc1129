"""SIGINT and SIGTERM as a request to stop, which Python loops and compiled code both poll."""

import ctypes
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)
requested = ctypes.c_int(0)  # The signal's number. Compiled code holds its address.


class Interrupted(BaseException):
    """Not an Exception, so that a user's `except Exception` lets it through."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


def poll() -> None:
    if requested.value:
        raise Interrupted(requested.value)


@contextmanager
def deferred() -> Iterator[None]:
    """Hold signals back until the next `poll`, where the state is whole and can be saved."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # Python runs no handler during a call into C, but it does write to the wakeup socket.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    listener = threading.Thread(target=_listen, args=(reader,), daemon=True)
    listener.start()
    handlers = [signal.signal(number, lambda number, _: _request(number)) for number in SIGNALS]
    wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(wakeup)
        for number, handler in zip(SIGNALS, handlers, strict=True):
            signal.signal(number, handler)
        writer.shutdown(socket.SHUT_WR)
        listener.join()
        writer.close()
        requested.value = 0


def _request(number: int) -> None:
    requested.value = number


def _listen(reader: socket.socket) -> None:
    with reader:
        while received := reader.recv(1):
            if received[0] in SIGNALS:
                _request(received[0])
