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

    def solve(self, weights: Tensor, args: Tensor, log_events: bool = False) -> Solution:
        if not (log_events and self.problem.system.events):
            return self._run(Mode.SOLVE, weights, args)
        call, counts = self.call, np.zeros(len(self.schedule), np.int64)
        try:  # Once to count the firings, and once to write them down.
            call.firings = counts.ctypes.data
            self._run(Mode.SOLVE, weights, args)
            positions, log = np.cumsum(counts) - counts, np.zeros((counts.sum(), 2))
            call.firing_positions, call.firing_log = positions.ctypes.data, log.ctypes.data
            solution = self._run(Mode.SOLVE, weights, args)
        finally:
            call.firings = call.firing_positions = call.firing_log = None
        indices = np.repeat(np.arange(len(counts)), counts).tolist()
        solution.firings = [
            Firing(m, int(event), t) for m, (event, t) in zip(indices, log.tolist(), strict=True)
        ]
        return solution

    def gradient(
        self, weights: Tensor, args: Tensor, indices: Ints | None = None, cotangent: Tensor | None = None
    ) -> Solution:
        if self.sensitivity == "forward":
            schedule = self.schedule if indices is None else self.schedule.select(indices)
            return contracted(self._run(Mode.JACOBIAN, weights, args, indices), schedule, cotangent)
        return self._run(self.reverse, weights, args, indices, cotangent)

    def jacobian(self, weights: Tensor, args: Tensor) -> Solution:
        return self._run(Mode.JACOBIAN, weights, args)

    def _run(
        self,
        mode: Mode,
        weights: Tensor,
        args: Tensor,
        indices: Ints | None = None,
        cotangent: Tensor | None = None,
    ) -> Solution:
        call, count, samples, dtype = self.call, len(self.schedule), self.samples, self.dtype
        weights, args = weights.contiguous(), args.contiguous()
        assert weights.dtype == args.dtype == dtype and weights.numel() >= self.weights
        assert args.shape == (count, self.locals)
        if indices is not None:
            indices = np.ascontiguousarray(indices, np.int64)
            count, samples = len(indices), int(self.schedule.sample_counts[indices].sum())
        outputs = torch.empty(samples, self.problem.outputs, dtype=dtype)
        if cotangent is not None:
            cotangent = cotangent.to(dtype).expand_as(outputs).contiguous()
        solution = Solution(outputs, np.empty((count, 3), np.int64), np.empty(count))
        self._give_room_for_derivatives(mode, solution, count)
        call.mode, call.count, call.weights, call.args = mode, count, weights.data_ptr(), args.data_ptr()
        call.indices = None if indices is None else indices.ctypes.data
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
        call.grad_weights = call.grad_parameters = None
        if mode == Mode.JACOBIAN:
            whole = torch.empty(*solution.outputs.shape, self.weights + self.locals, dtype=self.dtype)
            solution.grad_weights, solution.grad_parameters = whole.tensor_split([self.weights], 2)
            call.grad_weights = whole.data_ptr()
        elif mode != Mode.SOLVE:
            solution.grad_weights = torch.empty(self.weights, dtype=self.dtype)
            solution.grad_parameters = torch.empty(count, self.locals, dtype=self.dtype)
            call.grad_weights, call.grad_parameters = (
                solution.grad_weights.data_ptr(),
                solution.grad_parameters.data_ptr(),
            )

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
