"""Builds and caches CUDA code with NVRTC, which needs no GPU, no driver and no toolkit."""

import base64
import hashlib
import json
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from node_cli import notices
from node_cli.cache import cache_folder
from node_cli.compiler.children import ToolchainError, run_compiler
from node_cli.compiler.toolchain import HEADERS, check_room, contents_of, read_sealed, reporting, seal
from node_cli.phases import phase

# Never --use_fast_math: NaN checks must hold. 177 is the warning about an unused function.
OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--diag-suppress=177")
_OLDEST = 70  # The first architecture whose threads can wait for each other within a warp.


@dataclass(frozen=True)
class Image:
    architecture: str
    ptx: str
    cubin: bytes  # Empty for a GPU that is newer than NVRTC, whose driver compiles the PTX.
    log: str
    seconds: float
    cached: bool

    @property
    def loadable(self) -> bytes:
        return self.cubin or self.ptx.encode() + b"\0"

    @property
    def registers(self) -> int | None:
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)), default=None)

    @property
    def spills(self) -> int | None:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log))) if self.cubin else None


@cache
def installed() -> tuple[str, list[int]]:
    """NVRTC's version, and the architectures that it compiles for."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
        return f"{major}.{minor}", sorted(
            each for each in nvrtc.nvrtcGetSupportedArchs()[1] if each >= _OLDEST
        )
    except (ImportError, RuntimeError, OSError) as error:
        raise ToolchainError(f"NVRTC cannot be loaded ({str(error).partition(chr(10))[0][:200]})") from None


def target(capability: int) -> str:
    """The architecture to compile for, given a GPU's compute capability such as 86."""
    version, known = installed()
    if capability < known[0]:
        raise ToolchainError(f"this GPU is sm_{capability}, and NVRTC {version} needs sm_{known[0]} or newer")
    nearest = max(each for each in known if each <= capability)
    return f"sm_{nearest}" if nearest == capability else f"compute_{nearest}"


def build_image(source: str, capability: int, includes: Sequence[Path], purpose: str) -> Image:
    architecture, includes = target(capability), (HEADERS, *includes)
    options = [*OPTIONS, f"--gpu-architecture={architecture}"]
    options += ["--ptxas-options=-v"] * architecture.startswith("sm")
    identity = repr((source, options, installed()[0])).encode() + b"".join(map(contents_of, includes))
    with reporting("the CUDA kernel could not be built"):
        path = cache_folder("compiled") / f"{hashlib.sha256(identity).hexdigest()[:32]}.cuda"
        if kept := read_sealed(path):
            built = json.loads(kept)
        else:
            name = f"CUDA kernel {path.stem[:4]}, for {purpose} on {architecture}"  # A run needs several.
            notices.post(f"Compiling {name}. Later runs will reuse it.")
            built = _compile(source, [*options, *(f"--include-path={folder}" for folder in includes)])
            _keep(built, path)
    cubin = base64.b64decode(built["cubin"])
    return Image(architecture, built["ptx"], cubin, built["log"], built["seconds"], bool(kept))


def _keep(built: dict[str, Any], path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, "new").write_bytes(seal(json.dumps(built).encode()))
        Path(folder, "new").replace(path)


def _compile(source: str, options: list[str]) -> dict[str, Any]:
    script, began = Path(__file__).with_name("nvrtc_worker.py"), time.monotonic()
    with (
        tempfile.TemporaryDirectory(dir=cache_folder("compiled")) as folder,
        phase("Compiling the CUDA kernel"),
    ):
        (request := Path(folder, "request.json")).write_text(
            json.dumps({"source": source, "options": options})
        )
        worker = run_compiler("NVRTC", [sys.executable, "-P", str(script), str(request)], {"TMPDIR": folder})
    built: dict[str, Any] = (
        {"log": worker.stderr.decode(errors="replace")} if worker.returncode else json.loads(worker.stdout)
    )
    if "ptx" not in built:
        check_room(built["log"])
        lines = (line for line in built["log"].splitlines() if "error" in line.lower())
        raise ToolchainError(f"NVRTC failed: {next(lines, f'exit status {worker.returncode}')[:200]}")
    return built | {"seconds": time.monotonic() - began}
