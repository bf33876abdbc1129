"""Standard output and error that survive a closed pipe or terminal."""

import os
from contextlib import suppress
from typing import Any, TextIO


class Stream:
    """Enough of a text file for `print` and rich. Each write is flushed, so a log is never behind."""

    def __init__(self, file: TextIO | None) -> None:
        self.file = file
        self.encoding = getattr(file, "encoding", None) or "utf-8"

    def write(self, text: str) -> int:
        if self.file is not None:
            try:
                self.file.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
                self.file.flush()
            except BrokenPipeError:
                _discard(self.file)
            except (OSError, ValueError):  # A full disk, a terminal that hung up, or a closed file.
                pass
        return len(text)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        with suppress(OSError, ValueError):
            return self.file is not None and self.file.isatty()
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)


def _discard(file: TextIO) -> None:
    """Redirect to /dev/null, or Python's flush at exit would fail too and change the exit status."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), file.fileno())
