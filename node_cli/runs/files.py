"""Atomic writes: a reader sees the old file or the new one, never a part."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from node_cli.diagnostic import Code, Diagnostic, DiagnosticError

FORMAT = 1


def write_failed(path: Path, error: OSError) -> DiagnosticError:
    message = f"Could not write {path.name}: {error.strerror or error}."
    fix = "Free some space or correct the folder's permissions. What was saved before is intact."
    return DiagnosticError(Diagnostic(Code.WRITE_FAILED, message, fix, file=str(path)))


@contextmanager
def replacing(path: Path, durable: bool = False, keep_as: Path | None = None) -> Iterator[IO[bytes]]:
    """A temporary file that is renamed to `path` on success; if `durable`, after an fsync.

    The file that it replaces is kept as `keep_as`.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if keep_as is not None:
            _keep(path, keep_as)
        partial.replace(path)
        if durable:
            _sync_folder(path.parent)
    except OSError as error:
        raise write_failed(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _keep(path: Path, name: Path) -> None:
    """By a hard link where the file system has them, so that `path` exists throughout."""
    if path.exists():
        name.unlink(missing_ok=True)
        try:
            name.hardlink_to(path)
        except OSError:
            path.replace(name)


def _sync_folder(folder: Path) -> None:
    """A rename outlasts a power cut only once its folder is synced, which some file systems refuse."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, data: Any) -> None:
    """Strict JSON: a number that is not finite becomes null."""
    write_text(path, json.dumps(_strict(data), indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
