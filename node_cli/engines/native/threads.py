"""The driver for the CPU, which calls batch.c. It is short, as a small model's step takes microseconds."""

from __future__ import annotations

import ctypes
import weakref

import numpy as np
from torch import Tensor

from node_cli import forks, interrupt
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.native import abi
from node_cli.engines.native.abi import MAX_THREADS, Call, Outcome
from node_cli.engines.native.job import Job
from node_cli.engines.native.solver import Driver, Inputs
from node_cli.ode.problem import Floats, Ints

_WORK_FOR_A_THREAD = 1e6  # Arithmetic operations; less is done before a thread has started.
_STAGE_OVERHEAD = 500
_PARTIAL_SUMS = 2**21  # Numbers, in the chunks' gradients together.
_running: list[None] = []  # An item for each call in progress: a list changes atomically.


class _Tapes:
    def __init__(self, library: ctypes.CDLL, count: int) -> None:
        tapes = (abi.Tape * count)()
        self.address = ctypes.addressof(tapes)
        weakref.finalize(self, library.tapes_free, tapes, count)


class ThreadDriver(Driver[_Tapes]):
    def __init__(self, library: ctypes.CDLL, job: Job, threads: int, field_cost: int) -> None:
        self.library, self.job, self.threads = library, job, threads
        self.most_chunks = min(MAX_THREADS, max(8, _PARTIAL_SUMS // max(1, job.structure.model.weights)))
        self.step_cost = job.structure.method.tableau.stages * (field_cost + _STAGE_OVERHEAD)
        self.steps_each = np.inf  # In the last solve. It only decides how many threads run.
        self.threads_used = 0
        self.idle: list[_Workers] = []  # A call takes one set for itself, and puts it back.

    def new_tapes(self, count: int) -> _Tapes:
        return _Tapes(self.library, count)

    def solve(
        self, call: Call, inputs: Inputs, tapes: _Tapes | None = None, gradient: Tensor | None = None
    ) -> tuple[Ints, Floats]:
        counts, end = np.empty((inputs.count, 3), np.int64), np.empty((inputs.count, 2))
        call.counts, call.end = counts.ctypes.data, end.ctypes.data
        self.run(call, inputs, tapes, gradient)
        if inputs.count > 1:
            self.steps_each = counts[:, 1].sum() / inputs.count
        return counts, end

    def run(self, call: Call, inputs: Inputs, tapes: _Tapes | None, gradient: Tensor | None) -> None:
        if inputs.indices is not None:
            call.indices = inputs.indices.ctypes.data
        if tapes is not None:
            call.tapes = tapes.address
        if gradient is not None:
            call.grad_weights = gradient.data_ptr()
        call.chunks = threads = min(inputs.count, self.most_chunks)
        cores = min(self.threads, forks.thread_limit)
        if threads > 1:
            worthwhile = inputs.count * self.steps_each * self.step_cost / _WORK_FOR_A_THREAD
            threads = int(min(threads, cores, worthwhile))
        call.teams = self.threads_used = max(1, threads)
        try:
            workers = self.idle.pop()
        except IndexError:
            workers = _Workers(self.library, self.job)
        first = workers.first(call.teams)
        _running.append(None)
        try:  # Threads that help within a trajectory spin, so they take only cores that no other call has.
            each = cores // (call.teams * len(_running))
            outcome = self.library.run_batch(self.job.address, first, ctypes.addressof(call), each)
        finally:
            _running.pop()
        self.idle.append(workers)
        if outcome:
            interrupt.poll()
            assert outcome == Outcome.OUT_OF_MEMORY
            raise _out_of_memory()


class _Workers:
    """The working memory of one call's threads, made as it is needed."""

    def __init__(self, library: ctypes.CDLL, job: Job) -> None:
        self.library, self.job, self.made = library, job, 0
        self.pointers = (ctypes.c_void_p * MAX_THREADS)()
        self.address = ctypes.addressof(self.pointers)
        weakref.finalize(self, _free, library, self.pointers)

    def first(self, count: int) -> int:
        """The address of an array of at least this many."""
        while self.made < count:
            self.pointers[self.made] = worker = self.library.worker_new(self.job.address)
            if not worker:
                raise _out_of_memory()
            self.made += 1
        return self.address


def _free(library: ctypes.CDLL, workers: ctypes.Array[ctypes.c_void_p]) -> None:
    for i in range(len(workers)):
        library.worker_free(workers[i])


def _out_of_memory() -> DiagnosticError:
    fix = "Use sensitivity=checkpoint, whose memory grows as the square root of the steps."
    return DiagnosticError(Diagnostic(Code.SOLVER_FAILED, "There is not enough memory for this solve.", fix))
