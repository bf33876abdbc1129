"""The compiled step loop, and the mirror of the structures in c/job.h."""

import ctypes
from ctypes import Structure, c_double, c_int64, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

from node_cli.compiler.toolchain import build
from node_cli.ode import rules
from node_cli.ode.problem import INPUT, SAMPLE
from node_cli.ode.solution import Status
from node_cli.ode.system import Trigger

SOURCES = Path(__file__).parent / "c"
_PARTS = ("memory", "stages", "control", "crossing", "walk", "pullback", "sensitivity", "batch")
_RULES = ("SAFETY", "MOST_SHRINK", "MOST_GROWTH", "UNDERFLOW", "SLIVER")
_COUNTS = ("NEWTON_ITERATIONS", "CROSSING_NODES", "ROOT_ITERATIONS")
MAX_THREADS = 64


class Mode(IntEnum):
    SOLVE, BACKPROP, CHECKPOINT, JACOBIAN = range(4)


class Outcome(IntEnum):
    DONE, INTERRUPTED, OUT_OF_MEMORY = range(3)


def _fields(counts: str = "", numbers: str = "", pointers: str = "") -> list[tuple[str, Any]]:
    groups = ((counts, c_int64), (numbers, c_double), (pointers, c_void_p))
    return [(name, kind) for names, kind in groups for name in names.split()]


class Model(Structure):
    _fields_ = _fields(
        counts="states weights locals row_width outputs functions events conditions times timed",
        pointers="function event event_of_time time_moves event_of_condition",
    )


class Schedule(Structure):
    _fields_ = _fields(
        pointers="origin start time knot stops first_row resumed offsets kind row samples_before table"
    )


class Method(Structure):
    _fields_ = _fields(
        counts="stages carried implicit adaptive dense_terms error_order budget",
        numbers="rtol atol step max_step newton_tolerance epsilon near pile_up",
        pointers="a b error coarse_error c dense nodes to_chebyshev to_powers",
    )


class Job(Structure):
    _fields_ = (("model", Model), ("schedule", Schedule), ("method", Method), ("interrupt", c_void_p))


class Call(Structure):
    _fields_ = _fields(
        counts="mode count chunks threads",
        pointers="indices weights args cotangent outputs grad_weights grad_parameters counts end "
        "firings firing_positions firing_log",
    )


def loop_source() -> str:
    """The parts as one unit, so that they inline into each other, with the constants that Python owns."""
    constants: dict[str, float] = {name: getattr(rules, name) for name in (*_RULES, *_COUNTS)}
    constants |= {index.name: index.value for index in (*Status, *Trigger)} | {
        "SAMPLE": SAMPLE,
        "INPUT": INPUT,
    }
    defines = "".join(f"#define {name} ({value!r})\n" for name, value in constants.items())
    return defines + "".join(f'#include "{part}.c"\n' for part in _PARTS)


def load_loop(bits: int) -> ctypes.CDLL:
    """It knows no model and no tableau, so it is compiled once for each dtype."""
    library = build(loop_source(), bits, [SOURCES])
    assert list((ctypes.c_size_t * 2).in_dll(library, "structure_sizes")) == list(
        map(ctypes.sizeof, (Job, Call))
    )
    library.worker_new.argtypes, library.worker_new.restype = [c_void_p], c_void_p
    library.worker_free.argtypes, library.worker_free.restype = [c_void_p], None
    library.solve_batch.argtypes = [c_void_p, c_void_p]
    return library
