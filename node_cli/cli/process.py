"""Process-wide settings, applied when we run as a command and never when called as a library."""

import atexit
import gc
import io
import os
import sys


def begin_command() -> None:
    _leave_ascii()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As standard error is.
    _reduce_gc()


def _leave_ascii() -> None:
    """Start again in UTF-8 mode: with ASCII file names, Python can neither open `é.csv` nor read `χ=1`."""
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        # The terminal still gets ASCII. Workers inherit both.
        variables = {"PYTHONIOENCODING": "ascii", **os.environ, "PYTHONUTF8": "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


def _reduce_gc() -> None:
    """Collect garbage less often, and not at exit: each pass would scan torch's million lasting objects."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def write_data(text: str) -> None:
    """Standard output as a file that we would write: UTF-8, whatever the locale."""
    sys.stdout.flush()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
    else:
        sys.stdout.write(text)
    sys.stdout.flush()


def discard_output() -> None:
    """Or Python's flush at exit would fail again, and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
