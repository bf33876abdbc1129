"""What every reader of a user's file shares: limits, optional libraries, and their errors as findings."""

import faulthandler
import importlib
import os
import resource
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

from node_cli.diagnostic import DiagnosticError, bad_data

MAX_BYTES = 500_000_000
MAX_CELLS = 50_000_000


def too_large(file: str, limit: str) -> DiagnosticError:
    return bad_data(f"The data is over the limit of {limit}.", "Keep fewer rows or columns in it.", file)


def unreadable(file: str, error: OSError) -> DiagnosticError:
    fix = "Check its permissions, and close any program that holds it."
    return bad_data(f"The file cannot be read: {error.strerror}.", fix, file)


def quoted(text: str) -> str:
    """Users' text for a message: short, and with control characters spelt out."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def need(module: str, extra: str, file: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        message = f"Reading this file needs the `{extra}` extra, which is not installed."
        raise bad_data(message, f"Run: pip install 'node-train[{extra}]'. Or save it as CSV.", file) from None


@contextmanager
def reading_as(form: str, file: str) -> Iterator[None]:
    """A damaged file makes these libraries raise nearly anything: zip, XML, key, type and Arrow errors."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # About styles and extensions, not values.
            yield
    except (DiagnosticError, MemoryError):
        raise
    except Exception as error:
        message = f"This cannot be read as {form}: {quoted(str(error))}."
        raise bad_data(message, "Save it again in that form, or as CSV.", file) from None


def refuse_crash(read: Callable[[], object]) -> None:
    """Lets a copy of the process read first, for a library that trusts a damaged file and dies of it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of threads, whose locks the copy does not need.
        if (child := os.fork()) == 0:
            try:
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                read()
            finally:
                os._exit(0)
    if os.waitpid(child, 0)[1]:
        raise OSError("it is damaged")
