"""Calls the C loop. A small model's whole step takes microseconds, so this path stays short."""

import ctypes
import weakref

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.native.abi import MAX_THREADS, Call, Mode, Outcome
from node_cli.engines.native.job import Job
from node_cli.ode.method import Method
from node_cli.ode.problem import Ints, Problem
from node_cli.ode.solution import Firing, Solution, contracted

_WORK_FOR_A_THREAD = 1e6  # Arithmetic operations; less is done before a thread has started.
_STAGE_OVERHEAD = 500
_PARTIAL_SUMS = 2**21


class NativeSolver:
    def __init__(self, loop: ctypes.CDLL, job: Job, problem: Problem, method: Method, threads: int) -> None:
        self.loop, self.job, self.problem, self.schedule = loop, job, problem, problem.schedule
        self.sensitivity, self.dtype, self.threads = method.sensitivity, problem.table.dtype, threads
        self.reverse = Mode.CHECKPOINT if method.sensitivity == "checkpoint" else Mode.BACKPROP
        self.weights, self.locals = problem.system.weights.size, job.structure.model.locals
        self.samples = int(self.schedule.samples_before[-1])
        self.most_chunks = min(MAX_THREADS, max(8, _PARTIAL_SUMS // max(1, self.weights)))
        field = job.kernels[0]
        assert field is not None
        self.step_cost = method.tableau.stages * (field.cost + _STAGE_OVERHEAD)
        # As last seen. It decides how many threads run, which cannot change a result.
        self.steps_each = np.inf
        self.workers = (ctypes.c_void_p * MAX_THREADS)()
        self.call = Call()
        self.addresses = ctypes.addressof(self.workers), ctypes.addressof(self.call)
        weakref.finalize(self, _free, loop, self.workers)

    def solve(self, weights: Tensor, local: Tensor, log_events: bool = False) -> Solution:
        if not (log_events and self.problem.system.events):
            return self._run(Mode.SOLVE, weights, local)
        call, counts = self.call, np.zeros(len(self.schedule), np.int64)
        try:  # Once to count the firings, and once to write them down.
            call.firings = counts.ctypes.data
            self._run(Mode.SOLVE, weights, local)
            positions, log = np.cumsum(counts) - counts, np.zeros((counts.sum(), 2))
            call.firing_positions, call.firing_log = positions.ctypes.data, log.ctypes.data
            solution = self._run(Mode.SOLVE, weights, local)
        finally:
            call.firings = call.firing_positions = call.firing_log = None
        members = np.repeat(np.arange(len(counts)), counts).tolist()
        solution.firings = [
            Firing(m, int(event), t) for m, (event, t) in zip(members, log.tolist(), strict=True)
        ]
        return solution

    def gradient(
        self, weights: Tensor, local: Tensor, members: Ints | None = None, cotangent: Tensor | None = None
    ) -> Solution:
        if self.sensitivity == "forward":
            schedule = self.schedule if members is None else self.schedule.select(members)
            return contracted(self._run(Mode.JACOBIAN, weights, local, members), schedule, cotangent)
        return self._run(self.reverse, weights, local, members, cotangent)

    def jacobian(self, weights: Tensor, local: Tensor) -> Solution:
        return self._run(Mode.JACOBIAN, weights, local)

    def _run(
        self,
        mode: Mode,
        weights: Tensor,
        local: Tensor,
        members: Ints | None = None,
        cotangent: Tensor | None = None,
    ) -> Solution:
        call, count, samples, dtype = self.call, len(self.schedule), self.samples, self.dtype
        weights, local = weights.contiguous(), local.contiguous()
        assert weights.dtype == local.dtype == dtype and weights.numel() >= self.weights
        assert local.shape == (count, self.locals)
        if members is not None:
            members = np.ascontiguousarray(members, np.int64)
            count, samples = len(members), int(self.schedule.sample_counts[members].sum())
        outputs = torch.empty(samples, self.problem.outputs, dtype=dtype)
        if cotangent is not None:
            cotangent = cotangent.to(dtype).expand_as(outputs).contiguous()
        solution = Solution(outputs, np.empty((count, 3), np.int64), np.empty(count))
        self._give_room_for_derivatives(mode, solution, count)
        call.mode, call.count, call.weights, call.local = mode, count, weights.data_ptr(), local.data_ptr()
        call.members = None if members is None else members.ctypes.data
        call.cotangent = None if cotangent is None else cotangent.data_ptr()
        call.outputs, call.counts, call.end = (
            outputs.data_ptr(),
            solution.counts.ctypes.data,
            solution.end.ctypes.data,
        )
        self._share_out(count)
        if outcome := self.loop.solve_batch(*self.addresses):
            interrupt.poll()
            assert outcome == Outcome.OUT_OF_MEMORY
            raise _out_of_memory()
        if count > 1:
            self.steps_each = solution.counts[:, 1].sum() / count
        return solution

    def _give_room_for_derivatives(self, mode: Mode, solution: Solution, count: int) -> None:
        call = self.call
        call.by_weights = call.by_local = None
        if mode == Mode.JACOBIAN:
            whole = torch.empty(*solution.outputs.shape, self.weights + self.locals, dtype=self.dtype)
            solution.by_weights, solution.by_local = whole.tensor_split([self.weights], 2)
            call.by_weights = whole.data_ptr()
        elif mode != Mode.SOLVE:
            solution.by_weights = torch.empty(self.weights, dtype=self.dtype)
            solution.by_local = torch.empty(count, self.locals, dtype=self.dtype)
            call.by_weights, call.by_local = solution.by_weights.data_ptr(), solution.by_local.data_ptr()

    def _share_out(self, count: int) -> None:
        chunks = threads = min(count, self.most_chunks)
        if threads > 1:
            worthwhile = count * self.steps_each * self.step_cost / _WORK_FOR_A_THREAD
            threads = max(1, int(min(chunks, self.threads, worthwhile)))
        for i in range(threads):
            if not self.workers[i]:
                self.workers[i] = self.loop.worker_new(ctypes.addressof(self.job.structure))
                if not self.workers[i]:
                    raise _out_of_memory()
        self.call.chunks, self.call.threads = chunks, threads


def _free(loop: ctypes.CDLL, workers: "ctypes.Array[ctypes.c_void_p]") -> None:
    for i in range(len(workers)):
        loop.worker_free(workers[i])


def _out_of_memory() -> DiagnosticError:
    fix = "Use sensitivity=checkpoint, whose memory grows as the square root of the steps."
    return DiagnosticError(Diagnostic(Code.SOLVER_FAILED, "There is not enough memory for this solve.", fix))
