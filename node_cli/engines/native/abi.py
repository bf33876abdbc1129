"""The compiled driver, and the mirror of the structures in runtime/core/problem.h and batch.h."""

import ctypes
from ctypes import Structure, c_double, c_int64, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from node_cli.compiler.toolchain import build
from node_cli.runtime import CORE, PLATFORM, rules_header

INCLUDES = (CORE, PLATFORM, Path(__file__).parent)
MAX_THREADS = 64
SCHEDULE_POINT = np.dtype(
    [(name, np.float64) for name in ("time", "tstop", "grid_start", "grid_end")]
    + [(name, np.int64) for name in ("kind", "row", "sample")]
)


class Mode(IntEnum):
    SOLVE, RECORD, VJP, GRADIENT, JACOBIAN = range(5)


class Outcome(IntEnum):
    DONE, INTERRUPTED, OUT_OF_MEMORY = range(3)


def fields(counts: str = "", numbers: str = "", pointers: str = "") -> list[tuple[str, Any]]:
    groups = ((counts, c_int64), (numbers, c_double), (pointers, c_void_p))
    return [(name, kind) for names, kind in groups for name in names.split()]


class Closed(Structure):
    """A misspelt field would otherwise become an attribute, and leave C a null pointer."""

    __slots__ = ()


class Model(Closed):
    __slots__ = ()
    _fields_ = fields(
        counts="parameters row_width states weights args outputs functions events conditions event_times "
        "moving_times first_jvp",
        pointers="event event_of_time time_moves event_of_condition parameter_columns",
    )


class Tableau(Closed):
    __slots__ = ()
    _fields_ = fields(
        counts="implicit stages dense_terms error_order fsal",
        pointers="a b error coarse_error c dense dense_rate",
    )


class StepControl(Closed):
    __slots__ = ()
    _fields_ = fields(
        counts="adaptive max_steps as_differentiated perturbs controlled",
        numbers="rtol max_step time_scale",
        pointers="atol",
    )


class Elimination(Closed):
    __slots__ = ()
    _fields_ = fields(counts="sparse rank supernodes", pointers="firsts order starts later")


class Probes(Closed):
    __slots__ = ()
    _fields_ = fields(
        counts="colours differences", pointers="seed_starts seeds entry_starts elements positions"
    )


class StageMatrix(Closed):
    __slots__ = ()
    _fields_ = (
        *fields(counts="kept sparse_field"),
        ("shape", Elimination),
        ("probes", Probes),
        *fields(numbers="jacobian_cost factor_cost", pointers="predictor"),
    )


class Method(Closed):
    __slots__ = ()
    _fields_ = (
        ("tableau", Tableau),
        ("stiff_tableau", Tableau),
        ("control", StepControl),
        ("matrix", StageMatrix),
        *fields(
            numbers="stiff_cost newton_tolerance perturbation_rtol epsilon same_time zeno_ratio",
            pointers="slope_gap state_gap",
        ),
    )


class Schedule(Closed):
    __slots__ = ()
    _fields_ = fields(pointers="origin start knots first_row resumed offsets sample_counts points table")


class Job(Closed):
    __slots__ = ()
    _fields_ = (
        ("model", Model),
        ("method", Method),
        ("schedule", Schedule),
        *fields(pointers="functions interrupt"),
    )


class Call(Closed):
    __slots__ = ()
    _fields_ = fields(
        counts="mode checkpoints count chunks teams stiff_steps",
        pointers="indices weights args cotangent outputs grad_weights grad_parameters jacobian counts end "
        "tapes firings event_log_offsets event_log",
    )


class Tape(Closed):
    __slots__ = ()
    _fields_ = fields(pointers="data allocation") + fields(counts="used capacity last_size spacing")


def driver_source() -> str:
    return rules_header() + '#include "batch.c"\n'


def load_driver(bits: int) -> ctypes.CDLL:
    """It knows no model and no tableau, so it is compiled once for each dtype."""
    library = build(driver_source(), bits, INCLUDES)
    sizes = [*map(ctypes.sizeof, (Job, Call, Tape)), SCHEDULE_POINT.itemsize]
    assert list((ctypes.c_size_t * len(sizes)).in_dll(library, "structure_sizes")) == sizes
    library.worker_new.argtypes, library.worker_new.restype = [c_void_p], c_void_p
    library.worker_free.argtypes, library.worker_free.restype = [c_void_p], None
    library.tapes_free.argtypes, library.tapes_free.restype = [c_void_p, c_int64], None
    library.run_batch.argtypes = [c_void_p, c_void_p, c_void_p, ctypes.c_int]
    return library
