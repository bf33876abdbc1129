"""An engine's CUDA kernels. Each is built and checked at its first use, and the torch engine stands by."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

from torch import Tensor

from node_cli import notices
from node_cli.compiler.toolchain import ToolchainError
from node_cli.compiler.trace import Trace
from node_cli.compiler.unsupported import Unsupported
from node_cli.diagnostic import Code, Diagnostic
from node_cli.engines.eager.engine import TorchEngine
from node_cli.engines.native.cuda.gpu import DriverError, gpu
from node_cli.engines.native.cuda.program import Program
from node_cli.engines.native.cuda.self_check import Bind, disagreement
from node_cli.engines.native.cuda.source import Functions, Purpose, Source
from node_cli.engines.native.cuda.warps import WarpDriver
from node_cli.engines.native.job import Job
from node_cli.engines.native.solver import NativeSolver
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.problem import Ints, Problem
from node_cli.ode.solution import Solution
from node_cli.ode.solver import Solver
from node_cli.ode.system import Weights

Traces = Sequence[Trace | None]


class CudaKernels:
    def __init__(self) -> None:
        self.functions: dict[tuple[Trace | None, ...], Functions] = {}
        self.programs: dict[tuple[int, str, Purpose], Program] = {}
        self.abandoned = False  # After one kernel has failed, none is trusted.
        self.lock = threading.RLock()

    def source(self, traces: Traces, problem: Problem, method: Method) -> Source:
        if (key := tuple(traces)) not in self.functions:
            self.functions[key] = Functions(traces)
        return Source(self.functions[key], problem, method)

    def program(self, index: int, source: Source, purpose: Purpose) -> Program:
        if (key := (index, source.text, purpose)) not in self.programs:
            self.programs[key] = Program(gpu(index), source, source.build(purpose, gpu(index).capability))
        return self.programs[key]

    def unchecked(self, traces: Traces, problem: Problem, method: Method) -> NativeSolver:
        programs = partial(self.program, problem.table.device.index, self.source(traces, problem, method))
        return NativeSolver(
            WarpDriver(programs, Job(problem, method, traces), problem, method), problem, method
        )

    def abandon(self, reason: str) -> None:
        self.abandoned = True
        message = f"The torch engine takes over from the much faster CUDA kernel: {reason}."
        fix = "The results are sound. For speed, try device=cpu."
        finding = Diagnostic(Code.ENGINE_FALLBACK, message, fix, "warning")
        notices.post(notices.EngineReplaced(TorchEngine.name, finding))


@contextmanager
def _keeping(weights: Weights) -> Iterator[None]:
    """Where the torch engine is the reference, it loads the check's weights into the model."""
    with weights.lock:
        kept = [tensor.detach().clone() for tensor in weights.tensors]
        try:
            yield
        finally:
            for tensor, values in zip(weights.tensors, kept, strict=True):
                tensor.data.copy_(values)


class CheckedSolver(Solver):
    """`reference` binds the solver that the kernels are held to."""

    def __init__(
        self, kernels: CudaKernels, traces: Traces, problem: Problem, method: Method, reference: Bind
    ) -> None:
        self.kernels, self.problem, self.method, self.reference = kernels, problem, method, reference
        self.traces, self.bind = traces, partial(kernels.unchecked, traces)
        self.ready: set[Purpose] = set()
        self.for_gradients = (
            Purpose.JACOBIAN if method.sensitivity == Sensitivity.FORWARD else Purpose.REVERSE
        )

    @cached_property
    def on_gpu(self) -> NativeSolver:
        return self.bind(self.problem, self.method)

    @cached_property
    def on_torch(self) -> Solver:
        return TorchEngine().bind(self.problem, self.method)

    def trusted(self, purpose: Purpose, weights: Tensor, parameters: Tensor) -> Solver:
        if purpose not in self.ready:
            with self.kernels.lock:
                try:
                    if not self.kernels.abandoned:
                        self.check(purpose, weights, parameters)
                except (Unsupported, DriverError) as error:
                    self.kernels.abandon(str(error))
                self.ready.add(purpose)
        return self.on_torch if self.kernels.abandoned else self.on_gpu

    def check(self, purpose: Purpose, weights: Tensor, parameters: Tensor) -> None:
        problem, method = self.problem, self.method
        program = self.kernels.program(
            problem.table.device.index, self.kernels.source(self.traces, problem, method), purpose
        )
        if program.trusted:
            return
        given = replace(problem, args=problem.args_with(parameters).detach())
        with _keeping(problem.system.weights):
            reason = disagreement(purpose, given, method, weights, self.bind, self.reference)
        if reason:
            raise ToolchainError(f"in a check before its first use, {reason}")
        program.trusted = True

    def solve(self, weights: Tensor, parameters: Tensor, log_events: bool = False) -> Solution:
        return self.trusted(Purpose.SOLVE, weights, parameters).solve(weights, parameters, log_events)

    def jacobian(self, weights: Tensor, parameters: Tensor, indices: Ints | None = None) -> Solution:
        return self.trusted(Purpose.JACOBIAN, weights, parameters).jacobian(weights, parameters, indices)

    def gradient(
        self,
        weights: Tensor,
        parameters: Tensor,
        indices: Ints | None = None,
        cotangent: Tensor | None = None,
    ) -> Solution:
        return self.trusted(self.for_gradients, weights, parameters).gradient(
            weights, parameters, indices, cotangent
        )

    def _record_for_reverse(self, weights: Tensor, parameters: Tensor, indices: Ints | None) -> Solution:
        return self.trusted(Purpose.REVERSE, weights, parameters).record(weights, parameters, indices)
