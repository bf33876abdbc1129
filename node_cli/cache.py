"""The per-user folder for compiled code and simulated data."""

import atexit
import os
import shutil
import stat
import tempfile
from functools import cache
from pathlib import Path


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "node-train"


def cache_folder(name: str) -> Path:
    """A folder that only this user can write to, since code is loaded from it."""
    root = cache_root()
    try:
        for folder in (root, root / name):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(root) and _is_private(root / name):
            return root / name
    except OSError:
        pass
    return _temporary(name)


def _is_private(folder: Path) -> bool:
    status = folder.stat()
    mine = not hasattr(os, "getuid") or status.st_uid == os.getuid()
    return mine and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and os.access(folder, os.W_OK)


@cache
def _temporary(name: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"node-train-{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
