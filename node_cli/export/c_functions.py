"""A model's functions as C, by way of the compiler that the native engine uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from torch import Tensor

from node_cli.compiler.plan import Plan
from node_cli.compiler.render import render
from node_cli.compiler.toolchain import ToolchainError
from node_cli.compiler.trace import Function, Trace, trace
from node_cli.compiler.unsupported import Unsupported
from node_cli.engines.native.engine import NativeEngine
from node_cli.engines.native.examples import example_point
from node_cli.export import c_text
from node_cli.export.subject import Subject, cannot_export
from node_cli.ode.locking import locked, locking_of
from node_cli.ode.system import Point, System
from node_cli.runtime.stage_matrix import StagePlan, plan_stages
from node_cli.training.simulation import Everything, row_points, simulation_problem

Call = Callable[[Point], Tensor]


def solved_system(subject: Subject) -> System | None:
    """With the hidden states and events of its switches."""
    if subject.model.dynamics is None:
        return None
    system = subject.model.system
    return locking.system(system) if (locking := locking_of(system)) else system


@contextmanager
def _becoming_c() -> Iterator[None]:
    try:
        yield
    except Unsupported as unsupported:
        fix = "Use --format torch, or write it with tensor operations alone (torch.where for an `if`)."
        raise cannot_export(
            f"The model cannot become C: {unsupported.reason}.", fix, unsupported.place
        ) from None


def stage_plan(subject: Subject) -> StagePlan | None:
    if not subject.method.implicit or (system := solved_system(subject)) is None:
        return None
    with _becoming_c():
        return plan_stages(_traced(system.field, _checked_point(subject), True, subject), subject.method)


def functions_source(subject: Subject, plan: StagePlan | None) -> str:
    """Defines node_functions, in the order of problem.h and then of solver.h."""
    sources, kernels, names = [], dict[Call, str](), list[str | None]()
    with _becoming_c():
        for name, call, point, derivative in _functions(subject, _checked_point(subject)):
            if call is not None and call not in kernels:
                kernels[call] = f"node_{name}_kernel"
                sources.append(_source(kernels[call], _traced(call, point, derivative, subject), derivative))
            names.append(kernels[call] if call else None)
        if plan and plan.sparse_field:
            sources.append(_source("node_sparse_field_kernel", plan.sparse_field, True))
        names.append("node_sparse_field_kernel" if plan and plan.sparse_field else None)
    entries = [
        f"{{&{name}, {name}_constants, {name}_tables}}" if name else "{NULL, NULL, NULL}" for name in names
    ]
    return "\n".join([*sources, c_text.items("const FunctionSource node_functions", entries)])


def _checked_point(subject: Subject) -> Point:
    """Where this machine has a C compiler, the compiled functions are first compared with the modules."""
    if subject.model.dynamics is None:
        rows = row_points(subject.timeline, subject.placement)
        return rows._replace(t=rows.t[0])
    problem = locked(simulation_problem(subject.timeline, subject.placement))
    with suppress(ToolchainError):
        NativeEngine().compile(problem)
    return example_point(problem)


def _functions(subject: Subject, point: Point) -> Iterator[tuple[str, Call | None, Point, bool]]:
    """Each with an example, and whether the solver differentiates it."""
    model, observation = subject.model, subject.model.observation
    parts, readout = solved_system(subject), Everything(observation.channels)
    locking = locking_of(model.system) if parts else None
    combine, channels = observation.combine, point.y.new_ones((len(point.y), observation.width))
    yield "field", parts.field if parts else None, point, bool(parts) and subject.method.implicit
    yield "start", parts.start if parts else None, point, False
    yield "readout", locking.readout(readout) if locking else readout, point, False
    yield "conditions", parts.conditions if parts else None, point, True
    for index, event in enumerate(parts.events if parts else ()):
        yield f"action{index}", event.action, point, False
    yield "combine", (lambda p: combine(p.y)) if combine else None, point._replace(y=channels), False
    named = locking.named(point) if locking else point
    yield "written_field", model.system.field if parts else None, named, False
    yield "initial_modes", locking.initial if locking else None, named, False


def _traced(call: Call, point: Point, derivative: bool, subject: Subject) -> Trace:
    differentiated = [derivative and field in ("t", "since", "y") for field in Point._fields]
    weights = subject.model.weights.tensors
    return trace(Function(lambda *inputs: call(Point(*inputs)), point, differentiated, weights))


def _source(name: str, traced: Trace, derivative: bool) -> str:
    plan = Plan(replace(traced, grad_weights=np.zeros(0, np.int64)), derivative)
    code = render(plan, name)
    constants = c_text.array(f"static const real {name}_constants", traced.constant_values().numpy())
    return constants + c_text.array(f"static const int {name}_tables", code.tables) + code.text
