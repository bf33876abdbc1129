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
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from node_cli.cache import cache_folder, cache_root
from node_cli.compiler.children import ToolchainError as ToolchainError
from node_cli.compiler.children import run_compiler
from node_cli.diagnostic import lack_of_room
from node_cli.phases import phase

HEADERS = Path(__file__).parent / "c"
# Never -ffast-math: NaN checks must hold.
FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-shared", "-pthread", "-fno-math-errno", "-ffp-contract=fast")
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_STUBS = Path("/usr/bin")
_PROBE = "#include <math.h>\n#include <pthread.h>\ndouble probe(double x) { return exp(x); }\n"


class _CompilerFailedError(ToolchainError):
    """As opposed to a time limit or a full disk, which another compiler would meet too."""


def find_compilers() -> list[tuple[str, ...]]:
    """$CC alone, which may carry flags and is never passed over, or else cc, gcc, clang and zig."""
    try:
        command = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise ToolchainError(f"$CC cannot be read as a command: {error}") from None
    if command:
        if (path := shutil.which(command[0])) is None:
            raise ToolchainError(f"the C compiler that $CC names, {command[0]}, was not found")
        return [(path, *command[1:])]
    paths = [path for name in ("cc", "gcc", "clang") if (path := shutil.which(name))]
    found: list[tuple[str, ...]] = [(path,) for path in paths if not _is_apples_stub(path)]
    if importlib.util.find_spec("ziglang"):
        found.append((sys.executable, "-m", "ziglang", "cc"))
    if not found:
        fix = "Run xcode-select --install, or install this package's `zig` extra." if paths else None
        raise ToolchainError("there is no C compiler", fix=fix)
    return found


def _is_apples_stub(path: str) -> bool:
    """Every Mac has a /usr/bin/cc. Without the developer tools, running it opens a dialog."""
    return sys.platform == "darwin" and Path(path).resolve().parent == _STUBS and not _has_developer_tools()


@cache
def _has_developer_tools() -> bool:
    try:
        asked = run_compiler("xcode-select", [str(_STUBS / "xcode-select"), "--print-path"], {})
    except OSError:
        return False
    folder = os.fsdecode(asked.stdout.strip())
    return asked.returncode == 0 and Path(folder).is_dir()  # An upgrade of macOS may have removed it.


def has_compiler() -> bool:
    try:
        return bool(build(_PROBE, 64))
    except ToolchainError:
        return False


def _command(compiler: Sequence[str], bits: int) -> list[str]:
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
    """By the first compiler that works. Only one that has failed is tested on a trivial file."""
    commands, includes = [_command(each, bits) for each in find_compilers()], (HEADERS, *includes)
    with reporting("compiled code could not be built or loaded"):
        for command in commands:
            if read_sealed(path := _cached_path(source, command, includes)):
                return ctypes.CDLL(str(path))
        failures: list[ToolchainError] = []
        for command in commands:
            path = _cached_path(source, command, includes)
            try:
                return _compile(source, [*command, *(f"-I{folder}" for folder in includes)], path)
            except _CompilerFailedError as failure:
                if len(commands) == 1 or _works(command):
                    raise
                failures.append(failure)
    raise failures[0]


def _works(command: list[str]) -> bool:
    try:
        return bool(_compile(_PROBE, command, _cached_path(_PROBE, command, (HEADERS,))))
    except _CompilerFailedError:
        return False


@contextmanager
def reporting(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        check_room(error)
        raise ToolchainError(f"{what}: {error}") from error


def check_room(failure: OSError | str) -> None:
    """A full disk must not pass for a broken compiler. `failure` may be a compiler's output."""
    if words := lack_of_room(failure):
        fix = f"Free some space for {cache_root()}, or set XDG_CACHE_HOME to a folder on another disk."
        raise ToolchainError(f"there is no room for compiled code ({words})", fix=fix) from None


def seal(content: bytes) -> bytes:
    """Cached code ends with its own checksum, since loading a truncated library would crash the process."""
    return content + hashlib.sha256(content).digest()


def read_sealed(path: Path) -> bytes:
    """Empty if the file is absent or damaged."""
    sealed = path.read_bytes() if path.exists() else b""
    return sealed[:-32] if seal(sealed[:-32]) == sealed else b""


def _compile(source: str, command: list[str], path: Path) -> ctypes.CDLL:
    name = f"the C compiler {'zig' if 'ziglang' in command else Path(command[0]).name}"
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        code, library = Path(folder, "code.c"), Path(folder, "code.so")
        code.write_text(source, "utf-8", "backslashreplace")
        with phase("Compiling C, which later runs will reuse"):
            command = [*command, str(code), "-o", str(library), "-lm"]
            try:
                # Its own temporary files go with ours, also if it is killed. Its messages must be in English.
                done = run_compiler("the C compiler", command, {"TMPDIR": folder, "LANGUAGE": "C"})
            except OSError as error:
                raise _CompilerFailedError(f"{name} cannot be run: {error.strerror}") from None
        if done.returncode or not library.exists():
            check_room(output := done.stderr.decode(errors="replace"))
            lines = [line for line in output.splitlines() if line.strip()]
            complaint = [
                *(line for line in lines if "error" in line),
                *lines,
                f"exit status {done.returncode}",
            ]
            raise _CompilerFailedError(f"{name} failed: {complaint[0][:200]}")
        library.write_bytes(seal(library.read_bytes()))
        library.replace(path)
    return ctypes.CDLL(str(path))
