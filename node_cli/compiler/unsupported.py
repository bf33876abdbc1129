"""Why a function cannot be compiled, and where."""

import sys
import sysconfig
from pathlib import Path
from types import FrameType

import numpy
import torch

_OURS = tuple(str(Path(file).parent) for file in (str(Path(__file__).parent), torch.__file__, numpy.__file__))
_JOBS = str(Path(__file__).parents[1] / "runner")
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]

DATA_DEPENDENT = "its Python code depends on a tensor's value (an `if`, .item() or float())"
LEAVES_TORCH = "it takes a tensor's values out of torch"


class Unsupported(BaseException):
    """Not an Exception, so that it passes through the traced code's own handlers."""

    def __init__(self, reason: str, place: tuple[str, int] | None = None, fix: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.place, self.fix = reason, place, fix  # A fix, where the usual one would not help.


def is_users_file(file: str) -> bool:
    """Whether it is neither this package's nor Python's, torch's or NumPy's."""
    standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
    return not (standard or file.startswith(_OURS) or file.startswith("<frozen"))


def traced_line() -> tuple[str, int] | None:
    """The innermost line of the code being traced. What called the job, such as Hydra, is not that."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "call_traced":
        if frame.f_code.co_filename.startswith(_JOBS):
            break
        if is_users_file(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None
