"""Finds a C compiler, and builds and caches shared libraries."""

import ctypes
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from node_cli.cache import cache_folder
from node_cli.compiler.children import ToolchainError as ToolchainError
from node_cli.compiler.children import run_compiler
from node_cli.phases import phase

HEADERS = Path(__file__).parent / "c"
# Never -ffast-math: NaN checks must hold.
FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-shared", "-pthread", "-fno-math-errno", "-ffp-contract=fast")
_X86 = platform.machine().lower() in ("x86_64", "amd64")


def find_compiler() -> list[str]:
    """$CC, which may carry flags and is never passed over, else the first of cc, gcc, clang and zig."""
    try:
        command = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise ToolchainError(f"$CC cannot be read as a command: {error}") from None
    if command:
        if (path := shutil.which(command[0])) is None:
            raise ToolchainError(f"the C compiler that $CC names, {command[0]}, was not found")
        return [path, *command[1:]]
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return [path]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc"]
    raise ToolchainError("there is no C compiler")


def has_compiler() -> bool:
    try:
        return bool(find_compiler())
    except ToolchainError:
        return False


def _command(bits: int) -> list[str]:
    compiler = find_compiler()
    chosen = any(word.startswith(("-march=", "-mcpu=")) for word in compiler)
    machine = [] if chosen else ["-march=native" if _X86 else "-mcpu=native"]
    return [*compiler, *FLAGS, *machine, f"-DREAL_BITS={bits}"]


@cache
def _processor() -> str:
    """Machines that share a home folder must not share code built for one of them."""
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.processor()} {platform.node()}"
    return "".join(line for line in first.splitlines() if line.startswith(("flags", "Features", "CPU part")))


@cache
def contents_of(folder: Path) -> bytes:
    return b"".join(path.read_bytes() for path in sorted(folder.glob("*.[ch]")))


def _cached_path(source: str, command: list[str], includes: Sequence[Path]) -> Path:
    program = Path(command[0]).resolve().stat()
    identity = repr((source, command, program.st_size, program.st_mtime_ns, _processor()))
    digest = hashlib.sha256(identity.encode() + b"".join(map(contents_of, includes)))
    return cache_folder("compiled") / f"{digest.hexdigest()[:32]}.so"


def build(source: str, bits: int, includes: Sequence[Path] = ()) -> ctypes.CDLL:
    command, includes = _command(bits), (HEADERS, *includes)
    path = _cached_path(source, command, includes)
    try:
        if not read_sealed(path):
            _compile(source, [*command, *(f"-I{folder}" for folder in includes)], path)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise ToolchainError(f"compiled code could not be built or loaded: {error}") from error


def seal(content: bytes) -> bytes:
    """Cached code ends with its own checksum, since loading a truncated library would crash the process."""
    return content + hashlib.sha256(content).digest()


def read_sealed(path: Path) -> bytes:
    """Empty if the file is absent or damaged."""
    sealed = path.read_bytes() if path.exists() else b""
    return sealed[:-32] if seal(sealed[:-32]) == sealed else b""


def _compile(source: str, command: list[str], path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        code, library = Path(folder, "code.c"), Path(folder, "code.so")
        code.write_text(source)
        with phase("Compiling C, which later runs will reuse"):
            # Its own temporary files go with ours, also if it is killed.
            command = [*command, str(code), "-o", str(library), "-lm"]
            done = run_compiler("the C compiler", command, {"TMPDIR": folder})
        if done.returncode or not library.exists():
            lines = done.stderr.decode(errors="replace").splitlines()
            complaint = next((line for line in lines if "error" in line), f"exit status {done.returncode}")
            raise ToolchainError(f"the C compiler {Path(command[0]).name} failed: {complaint[:200]}")
        library.write_bytes(seal(library.read_bytes()))
        library.replace(path)
