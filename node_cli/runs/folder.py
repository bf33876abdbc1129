"""Claiming a run folder, so that two runs never write to one and no run's work is overwritten."""

import atexit
import fcntl
import itertools
import json
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, lack_of_room
from node_cli.runs.files import write_failed

SETTINGS = ".hydra"
LOCK = "lock"

# What a run or a sweep writes beside .hydra/. A folder of the user's may hold anything else.
_RECORDS = ("result.json", "diagnostics.json", "diagnostics.md", "loss.csv", "train.log")
_OUTPUTS = (
    *_RECORDS,
    "data.csv",
    "predictions.csv",
    "events.csv",
    "starts.csv",
    "report.html",
    "plots",
    "checkpoints",
)
_SWEEP_OUTPUTS = ("summary.csv", "multirun.yaml")

_held: dict[Path, tuple[IO[bytes], int]] = {}  # Each claimed folder's open lock, and the claiming thread.


def claim_fresh(folder: Path) -> Path:
    """Create and lock a new folder: this one or, if it exists, NAME-2, NAME-3, ..."""
    folder = folder.resolve()
    with _reporting(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        for count in itertools.count(1):
            candidate = folder if count == 1 else folder.with_name(f"{folder.name}-{count}")
            try:
                candidate.mkdir()
            except FileExistsError:
                continue
            break
    return _acquire(candidate)


def claim(folder: Path) -> Path:
    """Lock the folder that the user named. A run there with no checkpoint is replaced unless it completed."""
    folder = folder.resolve()
    taken = [name for name in _OUTPUTS if (folder / name).exists()]
    if taken and not (folder / SETTINGS).is_dir():
        raise _refusal(f"{folder} holds a {taken[0]} that a run would overwrite.", "Name another folder.")
    _acquire(folder)
    if any((folder / name).exists() for name in _SWEEP_OUTPUTS):
        release(folder)
        raise _refusal(f"{folder} already holds a sweep.", "Name another folder.")
    if _has_results(folder):
        release(folder)
        fix = f"Name another folder, or carry on with resume={folder}"
        raise _refusal(f"{folder} already holds a run.", fix)
    with _reporting(folder):
        for name in _RECORDS:
            (folder / name).unlink(missing_ok=True)
    return folder


def claim_again(folder: Path, *, wait: bool = False) -> Path:
    """Lock the folder of a run that is being resumed."""
    folder = folder.resolve()
    if folder in _held and _held[folder][1] == threading.get_ident():
        release(folder)  # A thread runs one job at a time, so a lock that it still holds is stale.
    return _acquire(folder, wait)


def release(folder: Path) -> None:
    if held := _held.pop(folder, None):
        held[0].close()


def has_other_ranks() -> bool:
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def is_first_rank() -> bool:
    """True for rank 0, which writes the run folder, and outside torchrun."""
    return not has_other_ranks() or os.environ["RANK"] == "0"


def private_folder() -> Path:
    """A temporary run folder, removed when the process exits."""
    folder = Path(tempfile.mkdtemp(prefix="node-train-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / SETTINGS).mkdir()
    return folder


def _lock(path: Path, wait: bool) -> IO[bytes]:
    """An open file that holds the lock. The system drops it when the process ends, however that is."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        if _has_locks(path.parent):
            file.close()
            raise BlockingIOError from None
        # The text is the same for every folder, so that a sweep says it once.
        warnings.warn("This file system has no locks: do not start two runs in one folder.", stacklevel=1)
    return file


def _has_locks(folder: Path) -> bool:
    """Tried on a file that nobody holds, since file systems agree on no errno for "held" or "no locks"."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


def _acquire(folder: Path, wait: bool = False) -> Path:
    with _reporting(folder):
        (folder / SETTINGS).mkdir(parents=True, exist_ok=True)
        try:
            _held[folder] = _lock(folder / SETTINGS / LOCK, wait), threading.get_ident()
        except BlockingIOError:
            message = f"Another run is writing to {folder}."
            raise _refusal(message, "Wait for it to end, or name another folder.") from None
    return folder


def _has_results(folder: Path) -> bool:
    if any(folder.glob("checkpoints/*.pt")):
        return True
    try:
        return bool(json.loads((folder / "result.json").read_bytes())["status"] == "completed")
    except FileNotFoundError:
        return False
    except (OSError, ValueError, LookupError, TypeError):
        return True  # It may be a completed run's, so do not overwrite it.


def _refusal(message: str, fix: str) -> DiagnosticError:
    return DiagnosticError(Diagnostic(Code.BAD_RUN, message, fix))


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if lack_of_room(error):
            raise write_failed(path, error) from None
        fix = "Name a folder that you can write to, as in hydra.run.dir=/tmp/run"
        raise _refusal(f"{path} cannot be a run folder: {error.strerror}.", fix) from None
