"""Whose code a stack frame is, and so which line a finding belongs to."""

from __future__ import annotations

import inspect
import sys
import sysconfig
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from node_cli.ode.site import current_key

_CHECKS = Path(__file__).resolve().parent
_TORCH_COMPAT = _CHECKS.parent / "torch_compat.py"
_INSTALLED = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "scripts")]
# Modules whose hooks run between an operation and its caller. They count as library code, never blamed.
_WATCHERS = {
    *("device_mismatch", "stack", "host_sync", "diagnostic_log", "non_finite", "operation_mode"),
    *("python_mode", "rehearse", "tags", "tensor_names", "unsupported_dtype", "gradient_cuts", "poles"),
    *("operand_names", "launches"),
}
_model_files: set[Path] = set()


class Owner(Enum):
    USER = auto()
    OURS = auto()
    LIBRARY = auto()


class Place(NamedTuple):
    file: str | None = None
    line: int | None = None
    key: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else self.key or ""


def register_model(model: object) -> None:
    """Count the file that defines this class, instance or module as the user's, even if it is installed."""
    defined = model if inspect.isclass(model) or inspect.ismodule(model) else type(model)
    module = inspect.getmodule(defined)
    if module and module.__name__.partition(".")[0] != "torch" and getattr(module, "__file__", None):
        _model_files.add(Path(str(module.__file__)).resolve())
        owner.cache_clear()


@cache
def owner(filename: str) -> Owner:
    if filename.startswith("<"):
        return Owner.USER if filename.startswith(("<stdin", "<ipython", "<python-input")) else Owner.LIBRARY
    if filename.endswith((".pyx", ".pxi", ".pxd")) and not Path(filename).exists():
        return Owner.LIBRARY  # Cython records the path from the folder where the library was built.
    path = Path(filename).resolve()
    if path.is_relative_to(_CHECKS.parent):
        is_watcher = path == _TORCH_COMPAT or (path.is_relative_to(_CHECKS) and path.stem in _WATCHERS)
        return Owner.LIBRARY if is_watcher else Owner.OURS
    if path in _model_files:
        return Owner.USER
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return Owner.LIBRARY if installed or any(map(path.is_relative_to, _INSTALLED)) else Owner.USER


def is_users(frame: FrameType | None) -> bool:
    return frame is not None and owner(frame.f_code.co_filename) is Owner.USER


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def nearest_frame() -> FrameType | None:
    """The innermost frame that is the user's or ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and owner(frame.f_code.co_filename) is Owner.LIBRARY:
        frame = frame.f_back
    return frame


def blamed_frame() -> FrameType | None:
    """The frame that a finding points at: the user's innermost, or else ours.

    A user's frame counts only if node-train called it, which excludes a script that calls node-train.
    """
    nearest = nearest_frame()
    if is_users(nearest) or current_key():
        return nearest
    users = next(filter(is_users, outward(nearest)), None)
    called_by_us = any(owner(frame.f_code.co_filename) is Owner.OURS for frame in outward(users))
    return users if called_by_us else nearest


def place_of(frame: FrameType | None) -> Place:
    """The frame's line; or, for our code that is evaluating an expression, that expression's config key."""
    if not is_users(frame) and (key := current_key()):
        return Place(key=key)
    return Place(frame.f_code.co_filename, frame.f_lineno) if frame else Place()


def here() -> Place:
    return place_of(blamed_frame())


def short_path(file: str) -> str:
    """The path from the working directory, where it lies below it."""
    path = Path(file)
    try:
        return str(path.relative_to(Path.cwd()))
    except (ValueError, OSError):
        return file
