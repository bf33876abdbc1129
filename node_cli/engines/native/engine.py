"""Compiles a problem's modules, or says why it cannot."""

import ctypes
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from node_cli.compiler.kernel import Kernel, build_kernels
from node_cli.compiler.toolchain import ToolchainError
from node_cli.compiler.trace import Trace, trace
from node_cli.compiler.unsupported import Unsupported
from node_cli.compiler.verify import verify
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.eager.engine import TorchEngine
from node_cli.engines.native.abi import load_loop
from node_cli.engines.native.examples import as_function, definition_of, example_point
from node_cli.engines.native.job import Job
from node_cli.engines.native.lanes import LaneSolver, bundled_problem, can_use_lanes
from node_cli.engines.native.solver import NativeSolver
from node_cli.ode.method import Method
from node_cli.ode.problem import Problem

_SENSITIVITIES = ("backprop", "checkpoint", "forward")


class NativeEngine:
    """Remembers the modules that it has compiled. A solver sees their buffers as they were at binding."""

    name = "native"

    def __init__(self) -> None:
        self.threads = torch.get_num_threads()
        self.kernels: dict[nn.Module, Kernel] = {}
        self.lane_kernels: dict[nn.Module, Kernel] = {}
        self.loops: dict[int, ctypes.CDLL] = {}

    def refusals(self, problem: Problem, method: Method, args: Tensor) -> list[Diagnostic]:
        if unknown := TorchEngine().refusals(problem, method, args):
            return unknown
        if problem.table.device.type != "cpu":
            return [Diagnostic(Code.BAD_CONFIG, "it runs on the CPU only", "Use engine=torch.", key="engine")]
        if method.sensitivity not in _SENSITIVITIES:
            fix = f"Use engine=torch, or one of the sensitivities {', '.join(_SENSITIVITIES)}."
            return [
                Diagnostic(Code.BAD_CONFIG, f"it has no sensitivity={method.sensitivity}", fix, key="engine")
            ]
        try:
            self.compile(problem, args)
        except Unsupported as objection:
            return [_finding(objection)]
        return []

    def bind(self, problem: Problem, method: Method, args: Tensor) -> NativeSolver | LaneSolver:
        try:
            self.compile(problem, args)
        except Unsupported as objection:
            raise DiagnosticError(_finding(objection)) from None
        kernels = [None if module is None else self.kernels[module] for module in _modules(problem)]
        loop, width = self.loops[8 * args.element_size()], args.shape[1]
        single = NativeSolver(loop, Job(problem, method, kernels, width), problem, method, self.threads)
        if not can_use_lanes(problem, method) or not (wide := self.in_lanes(_modules(problem))):
            return single
        lanes = wide[0].lanes
        bundles = bundled_problem(problem, lanes)
        job = Job(bundles, method, [*wide, None], width * lanes)
        return LaneSolver(single, NativeSolver(loop, job, bundles, method, self.threads), lanes)

    def in_lanes(self, modules: list[nn.Module | None]) -> list[Kernel]:
        """None, if a module multiplies by a matrix that differs between trajectories."""
        present = [module for module in modules if module is not None]
        missing = [module for module in dict.fromkeys(present) if module not in self.lane_kernels]
        try:
            kernels = (
                build_kernels([self.kernels[m].trace for m in missing], in_lanes=True) if missing else []
            )
        except ToolchainError as error:
            raise DiagnosticError(_finding(error)) from None
        except Unsupported:
            return []
        self.lane_kernels.update(zip(missing, kernels, strict=True))
        return [self.lane_kernels[module] for module in present]

    def compile(self, problem: Problem, args: Tensor) -> None:
        missing = [m for m in dict.fromkeys(_modules(problem)) if m is not None and m not in self.kernels]
        if not missing:
            return
        bits, point = 8 * args.element_size(), example_point(problem, args)
        functions = {module: as_function(module, point, problem.system.weights) for module in missing}
        # The readout is a library of its own, since a run has several for one model.
        groups = [
            [m for m in missing if m is not problem.readout],
            [m for m in missing if m is problem.readout],
        ]
        with ThreadPoolExecutor() as pool:
            loop = None if bits in self.loops else pool.submit(load_loop, bits)
            traces: dict[nn.Module, Trace] = {}
            for module in missing:
                with _blaming(module):
                    traces[module] = trace(functions[module])
            built = [
                (group, pool.submit(build_kernels, [traces[m] for m in group])) for group in groups if group
            ]
            if loop is not None:
                self.loops[bits] = loop.result()
            for group, kernels in built:
                for module, kernel in zip(group, kernels.result(), strict=True):
                    with _blaming(module):
                        verify(functions[module], kernel)
                    self.kernels[module] = kernel


def _finding(objection: Unsupported) -> Diagnostic:
    if isinstance(objection, ToolchainError):
        fix = "Install gcc or clang, or this package's `zig` extra, and leave $CC unset or correct."
        return Diagnostic(Code.ENGINE_FALLBACK, objection.reason, fix)
    file, line = objection.place or (None, None)
    fix = "Write it with tensor operations alone (torch.where for an `if`), or choose engine=torch."
    message = f"the model cannot be compiled: {objection.reason}"
    return Diagnostic(Code.ENGINE_FALLBACK, message, fix, file=file, line=line)


def _modules(problem: Problem) -> list[nn.Module | None]:
    system = problem.system
    return [
        system.field,
        system.start,
        problem.readout,
        system.conditions,
        *(e.action for e in system.events),
    ]


@contextmanager
def _blaming(module: nn.Module) -> Iterator[None]:
    """Every failure here is an objection. If the model itself is at fault, another engine will show how."""
    try:
        yield
    except Unsupported as objection:
        objection.place = objection.place or definition_of(module)
        raise
    except Exception as error:
        reason = f"tracing it on one row raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise Unsupported(reason, definition_of(module)) from error
