"""Compiles a problem's modules, or says why it cannot."""

import ctypes
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import nn

from node_cli.compiler.kernel import Kernel, build_kernels
from node_cli.compiler.toolchain import ToolchainError
from node_cli.compiler.trace import Trace, trace
from node_cli.compiler.unsupported import Unsupported
from node_cli.compiler.verify import verify
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.eager.engine import TorchEngine
from node_cli.engines.native.abi import load_driver
from node_cli.engines.native.examples import as_function, definition_of, example_point
from node_cli.engines.native.job import Job
from node_cli.engines.native.lanes import LaneSolver, can_use_lanes, grouped_problem
from node_cli.engines.native.solver import NativeSolver
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.problem import Problem
from node_cli.ode.solver import Capabilities, Engine


class NativeEngine(Engine):
    """Remembers the modules that it has compiled. A solver sees their buffers as they were at binding."""

    name = "native"
    capabilities = Capabilities(
        (Sensitivity.BACKPROP, Sensitivity.CHECKPOINT, Sensitivity.FORWARD), compiled=True
    )

    def __init__(self) -> None:
        self.threads = torch.get_num_threads()
        self.kernels: dict[nn.Module, Kernel] = {}
        self.lane_kernels: dict[nn.Module, Kernel] = {}
        self.drivers: dict[int, ctypes.CDLL] = {}

    def refusals(self, problem: Problem, method: Method) -> list[Diagnostic]:
        if unknown := TorchEngine().refusals(problem, method):
            return unknown
        if problem.table.device.type != "cpu":
            return [Diagnostic(Code.BAD_CONFIG, "it runs on the CPU only", "Use engine=torch.", key="engine")]
        if method.sensitivity not in (offered := self.capabilities.sensitivities):
            fix = f"Use engine=torch, or one of the sensitivities {', '.join(offered)}."
            return [
                Diagnostic(Code.BAD_CONFIG, f"it has no sensitivity={method.sensitivity}", fix, key="engine")
            ]
        try:
            self.compile(problem)
        except Unsupported as unsupported:
            return [_finding(unsupported)]
        return []

    def bind(self, problem: Problem, method: Method) -> NativeSolver | LaneSolver:
        try:
            self.compile(problem)
        except Unsupported as unsupported:
            raise DiagnosticError(_finding(unsupported)) from None
        kernels = [None if module is None else self.kernels[module] for module in _modules(problem)]
        single = self.solver(problem, method, kernels)
        if not can_use_lanes(problem, method) or not (wide := self.in_lanes(_modules(problem))):
            return single
        lanes = wide[0].lanes
        return LaneSolver(single, self.solver(grouped_problem(problem, lanes), method, [*wide, None]), lanes)

    def solver(self, problem: Problem, method: Method, kernels: list[Kernel | None]) -> NativeSolver:
        driver = self.drivers[8 * problem.table.element_size()]
        return NativeSolver(driver, Job(problem, method, kernels), problem, method, self.threads)

    def in_lanes(self, modules: list[nn.Module | None]) -> list[Kernel]:
        """Empty if a module multiplies by a matrix that differs between trajectories."""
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

    def compile(self, problem: Problem) -> None:
        missing = [m for m in dict.fromkeys(_modules(problem)) if m is not None and m not in self.kernels]
        if not missing:
            return
        bits, point = 8 * problem.table.element_size(), example_point(problem)
        functions = {module: as_function(module, point, problem.system.weights) for module in missing}
        # The readout is a library of its own, since a run has several for one model.
        groups = [
            [m for m in missing if m is not problem.readout],
            [m for m in missing if m is problem.readout],
        ]
        with ThreadPoolExecutor() as pool:
            driver = None if bits in self.drivers else pool.submit(load_driver, bits)
            traces: dict[nn.Module, Trace] = {}
            for module in missing:
                with _blaming(module):
                    traces[module] = trace(functions[module])
            built = [
                (group, pool.submit(build_kernels, [traces[m] for m in group])) for group in groups if group
            ]
            if driver is not None:
                self.drivers[bits] = driver.result()
            for group, kernels in built:
                for module, kernel in zip(group, kernels.result(), strict=True):
                    with _blaming(module):
                        verify(functions[module], kernel)
                    self.kernels[module] = kernel


def _finding(unsupported: Unsupported) -> Diagnostic:
    if isinstance(unsupported, ToolchainError):
        fix = "Install gcc or clang, or this package's `zig` extra, and leave $CC unset or correct."
        return Diagnostic(Code.ENGINE_FALLBACK, unsupported.reason, fix)
    file, line = unsupported.place or (None, None)
    fix = "Write it with tensor operations alone (torch.where for an `if`), or choose engine=torch."
    message = f"the model cannot be compiled: {unsupported.reason}"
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
    """Any error in tracing makes the module unsupported. If it is faulty, the torch engine will say how."""
    try:
        yield
    except Unsupported as unsupported:
        unsupported.place = unsupported.place or definition_of(module)
        raise
    except Exception as error:
        reason = f"tracing it on one row raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise Unsupported(reason, definition_of(module)) from error
