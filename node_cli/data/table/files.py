"""Finding a table's files, and turning their bytes into text."""

import codecs
import glob
import re
from pathlib import Path

from node_cli.data.reading import MAX_BYTES, too_large
from node_cli.diagnostic import bad_config, bad_data, suggest

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x19]")


def find_files(path: str | list[str] | None, key: str) -> list[str]:
    """In natural order, whatever order they were listed in."""
    if not path:
        raise bad_config(key, "A table needs a file.", f"Set {key}=FILE.")
    patterns = [path] if isinstance(path, str) else path
    files = sorted({file for pattern in patterns for file in _matches(pattern, key)}, key=natural_order)
    total = 0
    for file in files:
        total += Path(file).stat().st_size
        if total > MAX_BYTES:
            raise too_large(file, f"{MAX_BYTES // 10**6} MB")
    return files


def natural_order(text: str) -> tuple[list[str | tuple[int, str]], str]:
    """A sort key that puts run2 before run10."""
    parts = re.split(r"([0-9]+)", text.casefold())
    numbers = [(len(part.lstrip("0")), part.lstrip("0")) for part in parts]
    return [numbers[index] if index % 2 else part for index, part in enumerate(parts)], text


def decode(content: bytes, encoding: str | None, file: str) -> tuple[str, list[str]]:
    """The text with plain line ends, and a note if the encoding is a guess."""
    stated = encoding or _evident_encoding(content)
    notes = []
    try:
        text = content.decode(stated or "utf-8")
    except UnicodeError as error:
        if stated:
            line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
            fix = "Set dataset.encoding to the one it was saved in, or save it as UTF-8."
            raise bad_data(f"The text is not valid {stated}.", fix, file, line) from None
        text = content.decode("cp1252", errors="backslashreplace")
        notes.append("not UTF-8, so read as Windows-1252 (dataset.encoding names another)")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a\0")
    return (_without_nuls(text, file, notes) if "\0" in text else text), notes


def _without_nuls(text: str, file: str, notes: list[str]) -> str:
    """Loggers leave them at the ends of lines, and as padding. Elsewhere they may stand for lost text."""
    if binary := _CONTROL.search(text):
        fix = "Give CSV, text in columns, .xlsx, Parquet, .npy, .npz, .mat or HDF5, plain or packed by gzip."
        line = text.count("\n", 0, min(binary.start(), text.index("\0"))) + 1
        raise bad_data("The file holds binary data, not text.", fix, file, line)
    for run in re.finditer("\0+", text):
        before, after = text[run.start() - 1 : run.start()] or "\n", text[run.end() : run.end() + 1] or "\n"
        pads = after in " \t,;|" and (before.isalpha() or (len(run[0]) == 1 and after in "\t;|"))
        if not (pads or "\n" in (before, after)):
            message = "This line has NUL bytes inside it, where a logger may have lost data."
            fix = "Repair or remove the line. If the file is UTF-32, set dataset.encoding."
            raise bad_data(message, fix, file, text.count("\n", 0, run.start()) + 1)
    notes.append(f"stray NUL bytes skipped: {text.count(chr(0)):,}")
    return text.replace("\0", "")


def _evident_encoding(content: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return encoding
    even, odd = content[0:2000:2], content[1:2000:2]
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    return "utf-16-be" if even.count(0) > len(even) / 2 > odd.count(0) else None


def _matches(pattern: str, key: str) -> list[str]:
    path = Path(pattern)
    if path.is_file():
        return [str(path)]
    if path.is_dir():
        raise bad_config(key, f"{pattern} is a folder.", f"Name the files in it, as in {path / '*.csv'}.")
    # An existing folder is taken literally, even if its name has glob characters.
    folder = next((parent for parent in path.parents if parent.is_dir()), Path())
    rest = str(path.relative_to(folder))
    for spelling in (rest, rest.replace("[", "[[]")):
        found = [folder / name for name in glob.glob(spelling, root_dir=folder, recursive=True)]  # noqa: PTH207
        if files := [str(file) for file in found if file.is_file() and not file.name.startswith("~$")]:
            return files  # ~$ marks Excel's lock files.
    neighbours = sorted(glob.glob("*", root_dir=folder))  # noqa: PTH207
    fix = f"In {folder}: {suggest(Path(rest).parts[0], neighbours)}"
    raise bad_config(key, f"No file matches {pattern}.", fix)
