"""Compiles a problem's modules, or says why it cannot."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

from node_cli import notices
from node_cli.compiler import nvrtc
from node_cli.compiler.children import compiler_threads
from node_cli.compiler.interpreter import Interpreted
from node_cli.compiler.kernel import Kernel, build_kernels
from node_cli.compiler.snapshot import Snapshot
from node_cli.compiler.tangent import trace_tangent, verify_tangent
from node_cli.compiler.toolchain import ToolchainError, has_compiler
from node_cli.compiler.trace import Function, Trace, trace
from node_cli.compiler.unsupported import Unsupported
from node_cli.compiler.verify import Evaluable, difference, verify, verify_linearity
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.eager.engine import TorchEngine
from node_cli.engines.native.abi import load_driver
from node_cli.engines.native.cuda import gpu
from node_cli.engines.native.cuda.kernels import CheckedSolver, CudaKernels
from node_cli.engines.native.cuda.source import Purpose, TooLarge
from node_cli.engines.native.examples import as_function, definition_of, example_point, users_parts
from node_cli.engines.native.following import Binding, FollowingSolver
from node_cli.engines.native.job import Job
from node_cli.engines.native.lanes import LaneSolver, can_use_lanes, grouped_problem
from node_cli.engines.native.solver import NativeSolver
from node_cli.engines.native.tangents import TangentLayout
from node_cli.engines.native.threads import ThreadDriver
from node_cli.ode.jacobian_cost import columns_of
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.problem import Problem
from node_cli.ode.solver import Capabilities, Engine, Solver
from node_cli.ode.system import Point
from node_cli.phases import phase
from node_cli.tensors import is_out_of_memory

_KEPT = 2  # Versions of a user's module: one for training mode, and one for eval mode.
_MANY_CALLS = 10**9


@dataclass
class _Compiled:
    kernel: Evaluable  # Only interpreted on a GPU's host that has no C compiler.
    snapshot: Snapshot | None  # What the trace took for granted, if it ran the user's Python.
    in_lanes: Kernel | None = None
    jvps: dict[TangentLayout, Kernel | None] = field(default_factory=dict)  # None if it cannot be had.

    @property
    def may_depart(self) -> bool:
        """Not if it is one of this package's modules and only copies numbers."""
        graph, output = self.kernel.trace.graph, self.kernel.trace.output
        return bool(self.snapshot) or any(
            graph.owner(slot).op not in ("source", "literal") for slot in output
        )


class NativeEngine(Engine):
    """Remembers the modules that it has compiled, and compiles a user's module again when it has changed.

    A solver sees the buffers of this package's own modules as they were at binding.
    """

    name = "native"
    capabilities = Capabilities(
        (Sensitivity.BACKPROP, Sensitivity.CHECKPOINT, Sensitivity.FORWARD), compiled=True
    )

    def __init__(self) -> None:
        self.threads = torch.get_num_threads()
        self.versions: dict[nn.Module, list[_Compiled]] = {}  # The one in use comes first.
        self.drivers: dict[int, ctypes.CDLL] = {}
        self.cuda = CudaKernels()

    @property
    def kernels(self) -> dict[nn.Module, Evaluable]:
        return {module: versions[0].kernel for module, versions in self.versions.items()}

    def field_cost(self, problem: Problem) -> tuple[float, int]:
        kernel = self.kernels.get(problem.system.field)
        return (
            (kernel.cost, kernel.table.saved) if isinstance(kernel, Kernel) else super().field_cost(problem)
        )

    def refusals(self, problem: Problem, method: Method) -> list[Diagnostic]:
        if unknown := TorchEngine().refusals(problem, method):
            return unknown
        if not runs_on(problem.table):
            message = "it runs on the CPU and on CUDA, but not on mps or in a rehearsal"
            return [Diagnostic(Code.BAD_CONFIG, message, "Use engine=torch.", key="engine")]
        if method.sensitivity not in (offered := self.capabilities.sensitivities):
            fix = f"Use engine=torch, or one of the sensitivities {', '.join(offered)}."
            return [
                Diagnostic(Code.BAD_CONFIG, f"it has no sensitivity={method.sensitivity}", fix, key="engine")
            ]
        try:
            if problem.table.is_cuda:
                nvrtc.target(gpu.gpu(problem.table.device.index).capability)
        except (ToolchainError, gpu.DriverError) as error:
            return [_without_cuda(error)]
        try:
            self.compile(problem)
            if problem.table.is_cuda:
                self.cuda.source(self.traces(problem), problem, method)
        except Unsupported as unsupported:
            return [_finding(unsupported)]
        return []

    def build_for_cuda(
        self, problem: Problem, method: Method, purpose: Purpose, capability: int
    ) -> list[Diagnostic]:
        """Builds a kernel for a problem on any device, and does not load it. Returns why it cannot."""
        try:
            self.compile(problem)
            self.cuda.source(self.traces(problem), problem, method).build(purpose, capability)
        except Unsupported as unsupported:
            return [
                _without_cuda(unsupported)
                if isinstance(unsupported, ToolchainError)
                else _finding(unsupported)
            ]
        return []

    def departures(self, problem: Problem, visits: Sequence[Point]) -> list[Diagnostic]:
        try:
            self.compile(problem)
            for module in _present(problem):
                if self.versions[module][0].may_depart:
                    self.compare(module, problem, visits)
        except Unsupported as unsupported:
            return [_finding(unsupported)]
        return []

    def compare(self, module: nn.Module, problem: Problem, visits: Sequence[Point]) -> None:
        compiled, first, found = self.versions[module][0], visits[0], None
        # A slope matters by how far it moves its state in the time that is solved.
        span = float((problem.schedule.end - problem.schedule.start).max()) or 1.0
        least = first.y.abs().amax(0) / span if module is problem.system.field else 0.0
        function = as_function(module, first, problem.system.weights)
        with _blaming(module), _leaving_no_mark(compiled.snapshot):
            for points in reversed(visits):
                if not (found := difference(function, compiled.kernel, points, least)):
                    return
            assert found is not None
            what = "derivative differs from autograd's" if found.derivative else "values differ from its own"
            where = "on the solved paths" if found.row is None else f"at t = {float(first.t[found.row]):.6g}"
            raise Unsupported(f"its compiled {what} {where}")

    def bind(self, problem: Problem, method: Method) -> Solver:
        solver, snapshots = first = self.binding(problem, method)
        return FollowingSolver(first, partial(self.binding, problem, method)) if snapshots else solver

    def binding(self, problem: Problem, method: Method) -> Binding:
        try:
            self.compile(problem)
        except Unsupported as unsupported:
            raise DiagnosticError(_finding(unsupported)) from None
        compiled = [self.versions[module][0] for module in _present(problem)]
        snapshots = [each.snapshot for each in compiled if each.snapshot]
        kernels = self.kernels_of(problem)
        if problem.table.is_cuda:
            reference = partial(self.reference, kernels)
            return CheckedSolver(self.cuda, self.traces(problem), problem, method, reference), snapshots
        constants = [each.kernel.trace.constant_values() for each in compiled]
        single = self.solver(problem, method, kernels)
        single.by_columns = partial(self.column_driver, problem, method, compiled, constants)
        if not can_use_lanes(problem, method) or not (wide := _in_lanes(compiled)):
            return single, snapshots
        lanes = wide[0].lanes
        grouped = self.solver(grouped_problem(problem, lanes), method, [*wide, None])
        return LaneSolver(single, grouped, lanes), snapshots

    def compile_lanes(self, problem: Problem) -> None:
        """Ahead of a binding that needs them. The problem must be compiled."""
        _in_lanes([self.versions[module][0] for module in _present(problem)])

    def kernels_of(self, problem: Problem) -> list[Evaluable | None]:
        return [None if module is None else self.versions[module][0].kernel for module in _modules(problem)]

    def traces(self, problem: Problem) -> list[Trace | None]:
        return _traces(self.kernels_of(problem))

    def solver(self, problem: Problem, method: Method, kernels: Sequence[Evaluable | None]) -> NativeSolver:
        return NativeSolver(self.driver(problem, method, kernels), problem, method)

    def driver(
        self,
        problem: Problem,
        method: Method,
        kernels: Sequence[Evaluable | None],
        jvps: Sequence[Kernel | None] = (),
    ) -> ThreadDriver:
        first = kernels[0]
        assert isinstance(first, Kernel)
        compiled = [each if isinstance(each, Kernel) else None for each in kernels]
        job, library = (
            Job(problem, method, _traces(kernels), compiled, jvps),
            self.drivers[8 * problem.table.element_size()],
        )
        return ThreadDriver(library, job, self.threads, first.cost * (columns_of(problem) if jvps else 1))

    def column_driver(
        self, problem: Problem, method: Method, compiled: list[_Compiled], constants: list[torch.Tensor]
    ) -> ThreadDriver | None:
        """None if a module has no JVP, or its buffers are no longer the `constants` that were bound."""
        layout = TangentLayout(problem.system.moving_times, problem.parameter_columns)
        present, now = (
            dict(zip(_present(problem), compiled, strict=True)),
            (each.kernel.trace.constant_values() for each in compiled),
        )
        if any(a.numpy().tobytes() != b.numpy().tobytes() for a, b in zip(constants, now, strict=True)):
            return None
        with problem.system.weights.lock:
            for module, each in present.items():
                if layout not in each.jvps:
                    each.jvps[layout] = _jvp(module, each, problem, layout)
                if each.jvps[layout] is None:
                    return None
        parts = [None if module is None else present[module] for module in _modules(problem)]
        kernels = [each.kernel if each else None for each in parts]
        return self.driver(problem, method, kernels, [each.jvps[layout] if each else None for each in parts])

    def reference(self, kernels: Sequence[Evaluable | None], problem: Problem, method: Method) -> Solver:
        """What a CUDA kernel is held to: the same traces on the CPU, or with no C compiler, torch."""
        if isinstance(kernels[0], Interpreted):
            return TorchEngine().bind(problem, method)
        return self.solver(
            replace(problem, table=problem.table.cpu(), args=problem.args.cpu()), method, kernels
        )

    def is_compiled(self, module: nn.Module) -> bool:
        """Whether a version was traced from the module as it is now. That one is moved to the front."""
        versions = self.versions.get(module, [])
        for position, compiled in enumerate(versions):
            if compiled.snapshot is None or compiled.snapshot.holds():
                versions.insert(0, versions.pop(position))
                return True
        return False

    def compile(self, problem: Problem) -> None:
        missing = [module for module in dict.fromkeys(_present(problem)) if not self.is_compiled(module)]
        if not missing:
            return
        bits, point = 8 * problem.table.element_size(), example_point(problem)
        functions = {module: as_function(module, point, problem.system.weights) for module in missing}
        snapshots = {
            module: Snapshot(parts, problem.system.weights.tensors)
            for module in missing
            if (parts := users_parts(module))
        }
        # Libraries are cached whole. The field is traced again in each mode, and a run has several readouts.
        apart = (problem.system.field, problem.readout)
        groups = [*([m] for m in missing if m in apart), [m for m in missing if m not in apart]]
        in_c = not problem.table.is_cuda or has_compiler()
        with compiler_threads() as pool, phase("Tracing, compiling and verifying the model"):
            driver = None if bits in self.drivers or not in_c else pool.submit(load_driver, bits)
            traces: dict[nn.Module, Trace] = {}
            for module in missing:
                with _blaming(module), _leaving_no_mark(snapshots.get(module)):
                    traces[module] = trace(functions[module])
            built = [
                (group, pool.submit(_built, [traces[m] for m in group], in_c)) for group in groups if group
            ]
            if driver is not None:
                self.drivers[bits] = driver.result()
            for group, kernels in built:
                for module, kernel in zip(group, kernels.result(), strict=True):
                    with _blaming(module):
                        compiled = _verified(functions[module], kernel, snapshots.get(module))
                    self.versions[module] = [compiled, *self.versions.get(module, [])][:_KEPT]


def runs_on(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or gpu.is_on_gpu(tensor)


def _built(traces: list[Trace], in_c: bool) -> Sequence[Evaluable]:
    return build_kernels(traces) if in_c else list(map(Interpreted, traces))


def _traces(kernels: Sequence[Evaluable | None]) -> list[Trace | None]:
    return [each.trace if each else None for each in kernels]


def _verified(function: Function, kernel: Evaluable, snapshot: Snapshot | None) -> _Compiled:
    if snapshot is None:
        verify(function, kernel)
        return _Compiled(kernel, None)
    snapshot.include(kernel.trace.captured)
    with snapshot.restored():
        function.call(*function.leaves(function.examples))  # What one call leaves must not change the next.
        verify(function, kernel)
        verify_linearity(function, kernel)
        _check_counters(function, kernel, snapshot)
    return _Compiled(kernel, snapshot)


def _jvp(module: nn.Module, compiled: _Compiled, problem: Problem, layout: TangentLayout) -> Kernel | None:
    assert isinstance(compiled.kernel, Kernel)
    function = as_function(module, example_point(problem), problem.system.weights)
    try:
        with (
            phase("Compiling the model's forward derivative"),
            _blaming(module),
            _leaving_no_mark(compiled.snapshot),
        ):
            (kernel,) = build_kernels([trace_tangent(function, layout)])
            verify_tangent(function, layout, compiled.kernel, kernel)
    except Unsupported as unsupported:
        states = problem.system.states
        notices.post(f"Jacobians take a sweep for each of the {states:,} states, since {unsupported.reason}")
        return None
    return kernel


def _check_counters(function: Function, kernel: Evaluable, snapshot: Snapshot) -> None:
    """Compiled code does not count its calls, so a count must not matter however high it gets."""
    for change in list(snapshot.changes()):
        if type(change.old) in (int, float):
            change.assign(change.old + _MANY_CALLS)
            if difference(function, kernel, function.examples, None):
                raise Unsupported(
                    f"its result depends on a number that changes as it is called: {change.name}"
                )


def _leaving_no_mark(snapshot: Snapshot | None) -> AbstractContextManager[None]:
    return snapshot.restored() if snapshot else nullcontext()


def _in_lanes(compiled: list[_Compiled]) -> list[Kernel]:
    """Empty if a module multiplies by a matrix that differs between trajectories."""
    missing = [each for each in compiled if each.in_lanes is None]
    try:
        kernels = build_kernels([each.kernel.trace for each in missing], in_lanes=True) if missing else []
    except ToolchainError as error:
        raise DiagnosticError(_finding(error)) from None
    except Unsupported:
        return []
    for each, kernel in zip(missing, kernels, strict=True):
        each.in_lanes = kernel
    return [each.in_lanes for each in compiled if each.in_lanes]


def _without_cuda(error: BaseException) -> Diagnostic:
    fix = "Install this package's `cuda` extra and a current driver, or use device=cpu."
    return Diagnostic(Code.ENGINE_FALLBACK, str(error), getattr(error, "fix", None) or fix)


def _finding(unsupported: Unsupported) -> Diagnostic:
    if isinstance(unsupported, TooLarge):
        return Diagnostic(
            Code.ENGINE_FALLBACK,
            unsupported.reason,
            "Use device=cpu, or an explicit solver such as dopri5, which needs less.",
        )
    if isinstance(unsupported, ToolchainError):
        fix = "Install gcc or clang, or this package's `zig` extra, and leave $CC unset or correct."
        return Diagnostic(Code.ENGINE_FALLBACK, unsupported.reason, unsupported.fix or fix)
    file, line = unsupported.place or (None, None)
    fix = "Write it with tensor operations alone (torch.where for an `if`), or choose engine=torch."
    message = f"the model cannot be compiled: {unsupported.reason}"
    if file is None:  # It has no Python of the user's.
        fix = "Choose engine=torch to run it without this warning."
        return Diagnostic(Code.ENGINE_FALLBACK, message, unsupported.fix or fix, key="model")
    return Diagnostic(Code.ENGINE_FALLBACK, message, unsupported.fix or fix, file=file, line=line)


def _modules(problem: Problem) -> list[nn.Module | None]:
    system = problem.system
    return [
        system.field,
        system.start,
        problem.readout,
        system.conditions,
        *(e.action for e in system.events),
    ]


def _present(problem: Problem) -> list[nn.Module]:
    return [module for module in _modules(problem) if module is not None]


@contextmanager
def _blaming(module: nn.Module) -> Iterator[None]:
    """Any error in tracing makes the module unsupported. If it is faulty, the torch engine will say how."""
    try:
        yield
    except Unsupported as unsupported:
        unsupported.place = unsupported.place or definition_of(module)
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = f"tracing it on one row raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise Unsupported(reason, definition_of(module)) from error
