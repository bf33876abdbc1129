"""Checkpoint files: maps of named parts that hold tensors and plain values, and never code.

`last.pt` and `best.pt` differ only in which values are under "model". Each has the other's too, so either
can stand in for the other. `previous.pt` is the `last.pt` before.
"""

import hashlib
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch

from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.runs.files import FORMAT, replacing

Checkpoint = dict[str, Any]

_FALLBACKS = {"last": ("last", "best", "previous"), "best": ("best", "last", "previous")}
# torch.load checks no checksum, so ours goes in the zip archive's comment, which it ignores.
_SEAL, _DIGEST_LENGTH = b"node-train sha256 ", 64


def checkpoint_path(folder: Path, name: str) -> Path:
    return folder / "checkpoints" / f"{name}.pt"


def has_checkpoint(folder: Path) -> bool:
    return any(checkpoint_path(folder, name).exists() for name in _FALLBACKS["last"])


def write_checkpoints(folder: Path, parts: Checkpoint, last: Checkpoint, best: Checkpoint) -> None:
    """`last` and `best` are states of the model. last.pt is written first, so it is never the older file."""
    shared = {"format": FORMAT, **parts, "models": {"last": last, "best": best}}
    path = checkpoint_path(folder, "last")
    previous = checkpoint_path(folder, "previous") if _is_intact(_contents(path)) else None
    with replacing(path, durable=True, keep_as=previous) as file:
        file.write(_sealed({**shared, "model": last}))
    with replacing(checkpoint_path(folder, "best"), durable=True) as file:
        file.write(_sealed({**shared, "model": best}))


def read_checkpoint(folder: Path, name: str) -> tuple[Checkpoint, list[Diagnostic]]:
    """`name` is best or last. The findings say if a damaged file was passed over."""
    damaged: list[Path] = []
    for path in (checkpoint_path(folder, each) for each in _FALLBACKS[name]):
        if not path.exists():
            continue
        if (checkpoint := _read(path)) is not None:
            findings = [_fallback_warning(each, path, checkpoint["step"]) for each in damaged]
            return {**checkpoint, "model": checkpoint["models"][name]}, findings
        damaged.append(path)
    raise _nothing_usable(folder, damaged)


def _sealed(checkpoint: Checkpoint) -> bytes:
    archive = io.BytesIO()  # On a full disk, torch.save would raise an error that does not say so.
    torch.save(_plain(checkpoint), archive)
    # An archive ends with the length of its comment, in two bytes.
    content = archive.getvalue()[:-2] + (len(_SEAL) + _DIGEST_LENGTH).to_bytes(2, "little") + _SEAL
    return content + _digest(content)


def _plain(value: Any) -> Any:
    """A NumPy number passes for a float everywhere, but a file that holds one cannot be loaded safely."""
    if type(value) is dict:
        return {key: _plain(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _is_intact(content: bytes) -> bool:
    return _digest(content[:-_DIGEST_LENGTH]) == content[-_DIGEST_LENGTH:]


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _read(path: Path) -> Checkpoint | None:
    """None if it is damaged. A later format is recognised even if it has another kind of checksum."""
    content = _contents(path)
    intact = _is_intact(content)
    if not intact and content[:-_DIGEST_LENGTH].endswith(_SEAL):
        return None
    try:
        checkpoint: Checkpoint = torch.load(io.BytesIO(content), weights_only=True, map_location="cpu")
        version = int(checkpoint["format"])
    except Exception:  # A broken archive or a refused pickle raises almost anything.
        return None
    if version > FORMAT:
        message = f"{path.name} has format {version}, and this node-train reads formats up to {FORMAT}."
        raise DiagnosticError(Diagnostic(Code.BAD_RUN, message, "Upgrade node-train.", file=str(path)))
    return checkpoint if intact else None


def _fallback_warning(damaged: Path, used: Path, step: int) -> Diagnostic:
    message = f"{damaged.name} is damaged or unreadable, so {used.name}, from step {step}, is used instead."
    fix = "Check the disk, or the copy that brought the folder here. Resuming the run writes it again."
    return Diagnostic(Code.DAMAGED_CHECKPOINT, message, fix, "warning", file=str(damaged))


def _nothing_usable(folder: Path, damaged: list[Path]) -> DiagnosticError:
    if damaged:
        names = ", ".join(path.name for path in damaged)
        message = f"Every checkpoint of {folder} is damaged or unreadable: {names}."
        fix = "Restore the checkpoints folder from a copy, or train a new run."
    else:
        message = f"{folder} has no checkpoint."
        fix = f"Name a run folder. If this run stopped before its first step, carry on with resume={folder}"
    return DiagnosticError(Diagnostic(Code.BAD_RUN, message, fix, file=str(folder / "checkpoints")))
