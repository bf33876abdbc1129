"""Why a function cannot be compiled, and where."""

import sys
import sysconfig
from pathlib import Path
from types import FrameType

import numpy
import torch

_OURS = tuple(str(Path(file).parent) for file in (str(Path(__file__).parent), torch.__file__, numpy.__file__))
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]


class Unsupported(BaseException):
    """Not an Exception, so that it passes through the traced code's own handlers."""

    def __init__(self, reason: str, place: tuple[str, int] | None = None) -> None:
        super().__init__(reason)
        self.reason, self.place = reason, place


def traced_line() -> tuple[str, int] | None:
    """The innermost line of the code being traced."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "call_traced":
        file = frame.f_code.co_filename
        standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
        if not (standard or file.startswith(_OURS) or file.startswith("<frozen")):
            return file, frame.f_lineno
        frame = frame.f_back
    return None
