"""Files packed by gzip, bzip2 or xz, which are read as the file inside would be."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from node_cli.data.reading import MAX_BYTES, reading_as, too_large, unreadable

_PACKINGS: dict[str, tuple[re.Pattern[bytes], Callable[[str], Any]]] = {
    "gzip": (re.compile(rb"\x1f\x8b"), gzip.open),
    "bzip2": (re.compile(rb"BZh[1-9]1AY&SY"), bz2.open),
    "xz": (re.compile(rb"\xfd7zXZ\0"), lzma.open),
}
_CHUNK = 1 << 20


def read_bytes(file: str, most: int | None = None) -> bytes:
    """The unpacked content, or its first `most` bytes."""
    if (packing := _packing(file)) is None:
        return _as_stored(file, most)
    with reading_as(packing, file), _PACKINGS[packing][1](file) as stream:
        if most is not None:
            return bytes(stream.read(most))
        chunks = []
        while chunk := stream.read(_CHUNK):
            chunks.append(chunk)
            if len(chunks) * _CHUNK > MAX_BYTES:
                raise too_large(file, f"{MAX_BYTES // 10**6} MB, once unpacked")
    return b"".join(chunks)


def inner_path(file: str) -> Path:
    return Path(re.sub(r"(?i)(?<=[^/.])\.(?:gz|bz2|xz)$", "", file))


@contextmanager
def unpacked(file: str) -> Iterator[str]:
    """A plain file with that content, for the libraries that need to seek."""
    if _packing(file) is None:
        yield file
        return
    with TemporaryDirectory() as folder:
        copy = Path(folder, inner_path(file).name)
        copy.write_bytes(read_bytes(file))
        yield str(copy)


def _packing(file: str) -> str | None:
    head = _as_stored(file, 10)
    return next((name for name, (signature, _) in _PACKINGS.items() if signature.match(head)), None)


def _as_stored(file: str, most: int | None) -> bytes:
    try:
        with Path(file).open("rb") as stream:
            return stream.read(most)
    except OSError as error:
        raise unreadable(file, error) from None
