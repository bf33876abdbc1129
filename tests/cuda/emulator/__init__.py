"""Runs a kernel's PTX on the CPU. It stops at what it does not know, and at what a GPU may get wrong."""

import ctypes
import hashlib
import shutil
import subprocess
import tempfile
from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np

from node_cli.cache import cache_folder
from node_cli.engines.native import abi
from tests.cuda.emulator.ptx import STEERING, Program

FOLDER = Path(__file__).parent
COMPILER = shutil.which("g++") or shutil.which("clang++")
# Integers wrap as in PTX, and no product is fused with a sum unless the PTX says so.
_FLAGS = (
    "-std=c++20",
    "-O2",
    "-fvect-cost-model=dynamic" if COMPILER and "clang" not in COMPILER else "-fvectorize",
    "-march=native",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fPIC",
    "-fno-semantic-interposition",
    "-shared",
)


class Order(IntEnum):
    """How a warp's lanes take turns between barriers. Lockstep is much the fastest, and hides races."""

    LOCKSTEP, FORWARD, BACKWARD, SHUFFLED = range(4)


class Fault(Exception):
    pass


class _Launch(abi.Closed):
    __slots__ = ()
    _fields_ = abi.fields(pointers="code registers parameters ranges") + abi.fields(
        counts="register_count parameter_offset parameter_bytes range_count local_bytes shared_bytes "
        "entry blocks threads order finds_races most_cycles cycles stopped_at"
    )


def built(source):
    """A shared library from a file of this folder, kept with the product's own compiled code."""
    content = b"".join(path.read_bytes() for path in [source, *sorted(FOLDER.glob("*.h"))])
    processor = subprocess.run(
        [COMPILER, "-march=native", "-dM", "-E", "-xc++", "-"], input=b"", capture_output=True
    )
    path = (
        cache_folder("compiled")
        / f"{hashlib.sha256(repr(_FLAGS).encode() + content + processor.stdout).hexdigest()[:32]}.so"
    )
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            subprocess.run([COMPILER, *_FLAGS, source, "-o", Path(folder, "new")], check=True)
            Path(folder, "new").replace(path)
    return ctypes.CDLL(str(path))


@cache
def _library():
    library = built(FOLDER / "warp.cc")
    library.instruction_names.restype = library.launch_kernel.restype = ctypes.c_char_p
    return library


class Module:
    def __init__(self, ptx):
        self.program = Program(ptx, _library().instruction_names().decode().split())
        self.code = self.program.code.copy()

    def barriers(self, function=""):
        """The positions of those in the functions whose names hold this."""
        positions = np.flatnonzero(self.program.code["opcode"] == STEERING["barrier"]).tolist()
        return [at for at in positions if function in self.program.sources[at][0]]

    def remove(self, *positions):
        """Only these instructions are left out from now on."""
        self.code = self.program.code.copy()
        for at in positions:
            self.code[at]["opcode"], self.code[at]["offset"] = STEERING["bra"], at + 1

    def parameter_sizes(self, kernel):
        return [size for _, size in self.program.functions[kernel].parameters.values()]

    def launch(self, kernel, blocks, threads, arguments, memory, order, finds_races, most_cycles):
        """`arguments` are bytes, and `memory` has the ranges of addresses that may be used.

        Returns how many instructions the longest block issued.
        """
        program, places = (
            self.program,
            [place for place, _ in self.program.functions[kernel].parameters.values()],
        )
        packed = bytearray()
        for place, argument in zip(places, arguments, strict=True):
            packed = packed.ljust(place - places[0], b"\0") + argument
        parameters = np.frombuffer(packed + bytes(-len(packed) % 8), np.uint8)
        own = [(ctypes.addressof(each), ctypes.addressof(each) + len(each)) for each in program.globals]
        ranges = np.array(sorted([*memory, *own]), np.uint64)
        launch = _Launch(
            *(array.ctypes.data for array in (self.code, program.first_values, parameters, ranges)),
            *(len(program.registers), places[0], len(parameters), len(ranges), *program.sizes.values()),
            *(program.labels[kernel], blocks, threads, order, finds_races, most_cycles),
        )
        if message := _library().launch_kernel(ctypes.byref(launch)):
            function, text = program.sources[launch.stopped_at]
            raise Fault(f"{message.decode()}, at `{text}` in {function}")
        return launch.cycles
