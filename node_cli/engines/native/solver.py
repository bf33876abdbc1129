"""Calls the C driver. A small model's whole step takes microseconds, so this path stays short."""

from __future__ import annotations

import ctypes
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.native import abi
from node_cli.engines.native.abi import MAX_THREADS, Call, Mode, Outcome
from node_cli.engines.native.job import Job
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.problem import Ints, Problem
from node_cli.ode.solution import Firing, Gradient, Solution
from node_cli.ode.solver import Solver

_WORK_FOR_A_THREAD = 1e6  # Arithmetic operations; less is done before a thread has started.
_STAGE_OVERHEAD = 500
_PARTIAL_SUMS = 2**21  # Numbers, in the chunks' gradients together.


class NativeSolver(Solver):
    def __init__(self, driver: ctypes.CDLL, job: Job, problem: Problem, method: Method, threads: int) -> None:
        self.driver, self.job, self.problem, self.method, self.threads = driver, job, problem, method, threads
        self.schedule, self.dtype = problem.schedule, problem.table.dtype
        self.weights, self.parameters = problem.system.weights.size, len(problem.parameter_columns)
        self.count, self.samples = len(self.schedule), int(self.schedule.samples_before[-1])
        self.checkpoints = method.sensitivity == Sensitivity.CHECKPOINT
        self.reverse = method.sensitivity != Sensitivity.FORWARD
        self.most_chunks = min(MAX_THREADS, max(8, _PARTIAL_SUMS // max(1, self.weights)))
        field = job.kernels[0]
        assert field is not None
        self.step_cost = method.tableau.stages * (field.cost + _STAGE_OVERHEAD)
        self.steps_each = np.inf  # In the last solve. It only decides how many threads run.
        self.threads_used = 0
        self.idle: list[_Workers] = []  # A call takes one set for itself, and puts it back.

    def solve(self, weights: Tensor, parameters: Tensor, log_events: bool = False) -> Solution:
        inputs = self._inputs(weights, parameters, None)
        if not (log_events and self.problem.system.events):
            return self._solve(Call(Mode.SOLVE), inputs)
        counts = np.zeros(self.count, np.int64)  # One solve counts the firings, and a second logs them.
        self._solve(Call(Mode.SOLVE, firings=counts.ctypes.data), inputs)
        offsets, log = np.cumsum(counts) - counts, np.zeros((counts.sum(), 2))
        call = Call(Mode.SOLVE, event_log_offsets=offsets.ctypes.data, event_log=log.ctypes.data)
        solution, owners = self._solve(call, inputs), np.repeat(np.arange(self.count), counts).tolist()
        solution.firings = [
            Firing(i, int(event), t) for i, (event, t) in zip(owners, log.tolist(), strict=True)
        ]
        return solution

    def jacobian(self, weights: Tensor, parameters: Tensor, indices: Ints | None = None) -> Solution:
        inputs = self._inputs(weights, parameters, indices)
        whole = torch.empty(*inputs.shape, self.weights + self.parameters, dtype=self.dtype)
        solution = self._solve(Call(Mode.JACOBIAN, jacobian=whole.data_ptr()), inputs)
        solution.grad_weights, solution.grad_parameters = whole.tensor_split([self.weights], 2)
        return solution

    def gradient(
        self,
        weights: Tensor,
        parameters: Tensor,
        indices: Ints | None = None,
        cotangent: Tensor | None = None,
    ) -> Solution:
        if not self.reverse:
            return super().gradient(weights, parameters, indices, cotangent)
        inputs, call = self._inputs(weights, parameters, indices), Call(Mode.GRADIENT, self.checkpoints)
        cotangent = _dense(cotangent, inputs)
        gradient = self._room_for_gradient(call, inputs, cotangent)
        solution = self._solve(call, inputs)
        solution.grad_weights, solution.grad_parameters = gradient
        return solution

    def _record_for_reverse(self, weights: Tensor, parameters: Tensor, indices: Ints | None) -> Solution:
        indices = None if indices is None else indices.copy()
        tape = _NativeTape(self, self._inputs(weights.detach().clone(), parameters, indices))
        solution = self._solve(Call(Mode.RECORD, self.checkpoints, tapes=tape.address), tape.inputs)
        solution.tape = None if solution.failed else tape
        return solution

    def vjp(self, tape: _NativeTape, cotangent: Tensor | None) -> Gradient:
        call, cotangent = Call(Mode.VJP, tapes=tape.address), _dense(cotangent, tape.inputs)
        gradient = self._room_for_gradient(call, tape.inputs, cotangent)
        self._run(call, tape.inputs)
        return Gradient(*gradient)

    def _inputs(self, weights: Tensor, parameters: Tensor, indices: Ints | None) -> _Inputs:
        assert weights.dtype == self.dtype and weights.numel() >= self.weights
        count, samples = self.count, self.samples
        if indices is not None:
            indices = np.ascontiguousarray(indices, np.int64)
            count, samples = len(indices), int(self.schedule.sample_counts[indices].sum())
        args = self.problem.args_with(parameters).contiguous()
        return _Inputs(weights.contiguous(), args, indices, count, (samples, self.problem.outputs))

    def _room_for_gradient(
        self, call: Call, inputs: _Inputs, cotangent: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        weights = torch.empty(self.weights, dtype=self.dtype)
        parameters = torch.empty(inputs.count, self.parameters, dtype=self.dtype)
        call.grad_weights, call.grad_parameters = weights.data_ptr(), parameters.data_ptr()
        call.cotangent = None if cotangent is None else cotangent.data_ptr()
        return weights, parameters

    def _solve(self, call: Call, inputs: _Inputs) -> Solution:
        outputs, count = torch.empty(*inputs.shape, dtype=self.dtype), inputs.count
        counts, end = np.empty((count, 3), np.int64), np.empty(count)
        call.outputs, call.counts, call.end = outputs.data_ptr(), counts.ctypes.data, end.ctypes.data
        self._run(call, inputs)
        if count > 1:
            self.steps_each = counts[:, 1].sum() / count
        return Solution(outputs, counts, end, stiff_steps=call.stiff_steps)

    def _run(self, call: Call, inputs: _Inputs) -> None:
        call.count, call.weights, call.args = inputs.count, inputs.weights.data_ptr(), inputs.args.data_ptr()
        if inputs.indices is not None:
            call.indices = inputs.indices.ctypes.data
        call.chunks = threads = min(inputs.count, self.most_chunks)
        if threads > 1:
            worthwhile = inputs.count * self.steps_each * self.step_cost / _WORK_FOR_A_THREAD
            threads = int(min(threads, self.threads, worthwhile))
        call.teams = self.threads_used = max(1, threads)
        try:
            workers = self.idle.pop()
        except IndexError:
            workers = _Workers(self.driver, self.job)
        outcome = self.driver.run_batch(self.job.address, workers.first(call.teams), ctypes.addressof(call))
        self.idle.append(workers)
        if outcome:
            interrupt.poll()
            assert outcome == Outcome.OUT_OF_MEMORY
            raise _out_of_memory()


@dataclass(slots=True)
class _Inputs:
    weights: Tensor
    args: Tensor
    indices: Ints | None
    count: int
    shape: tuple[int, int]  # Of the outputs.


def _dense(cotangent: Tensor | None, inputs: _Inputs) -> Tensor | None:
    return None if cotangent is None else cotangent.to(inputs.weights.dtype).expand(inputs.shape).contiguous()


class _NativeTape:
    """Owns a C tape for each trajectory, and the values that they were recorded at."""

    def __init__(self, solver: NativeSolver, inputs: _Inputs) -> None:
        self.solver, self.inputs = solver, inputs
        tapes = (abi.Tape * inputs.count)()
        self.address = ctypes.addressof(tapes)
        weakref.finalize(self, solver.driver.tapes_free, tapes, inputs.count)

    def vjp(self, cotangent: Tensor | None = None) -> Gradient:
        return self.solver.vjp(self, cotangent)


class _Workers:
    """The working memory of one call's threads, made as it is needed."""

    def __init__(self, driver: ctypes.CDLL, job: Job) -> None:
        self.driver, self.job, self.made = driver, job, 0
        self.pointers = (ctypes.c_void_p * MAX_THREADS)()
        self.address = ctypes.addressof(self.pointers)
        weakref.finalize(self, _free, driver, self.pointers)

    def first(self, count: int) -> int:
        """The address of an array of at least this many."""
        while self.made < count:
            self.pointers[self.made] = worker = self.driver.worker_new(self.job.address)
            if not worker:
                raise _out_of_memory()
            self.made += 1
        return self.address


def _free(driver: ctypes.CDLL, workers: ctypes.Array[ctypes.c_void_p]) -> None:
    for i in range(len(workers)):
        driver.worker_free(workers[i])


def _out_of_memory() -> DiagnosticError:
    fix = "Use sensitivity=checkpoint, whose memory grows as the square root of the steps."
    return DiagnosticError(Diagnostic(Code.SOLVER_FAILED, "There is not enough memory for this solve.", fix))
