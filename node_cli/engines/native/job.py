"""A problem and a method in the form that the C loop reads."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from node_cli import interrupt
from node_cli.compiler.kernel import Kernel
from node_cli.engines.native import abi
from node_cli.ode import rules
from node_cli.ode.method import Method
from node_cli.ode.problem import Problem
from node_cli.ode.system import Trigger

_FIRST_ACTION = 4


class Job:
    """Owns every array that the structure points to. Kernels: field, start, readout, conditions, actions."""

    def __init__(
        self, problem: Problem, method: Method, kernels: Sequence[Kernel | None], locals_: int
    ) -> None:
        self.kernels = kernels
        self.arrays: list[NDArray[Any]] = []
        self.real = problem.table.numpy().dtype
        model, schedule = self.model(problem, locals_), self.schedule(problem, method)
        self.structure = abi.Job(
            model, schedule, self.method(problem, method), ctypes.addressof(interrupt.requested)
        )

    def pointer(self, values: Any, dtype: DTypeLike = np.int64) -> int | None:
        if values is None:
            return None
        self.arrays.append(np.ascontiguousarray(values, dtype))
        return int(self.arrays[-1].ctypes.data)

    def model(self, problem: Problem, locals_: int) -> abi.Model:
        system = problem.system
        crossers, timed = system.triggered_by(Trigger.WHEN), system.timed_events()
        functions = [
            (kernel.address, self.pointer(kernel.trace.fixed_values().numpy(), self.real))
            if kernel
            else (0, 0)
            for kernel in self.kernels
        ]
        events = [
            (
                event.trigger,
                event.stop,
                event.direction,
                crossers.index(i) if i in crossers else -1,
                -1 if event.action is None else _FIRST_ACTION + i,
            )
            for i, event in enumerate(system.events)
        ]
        moves = [system.events[event].moving for event in timed]
        sizes = (system.states, system.weights.size, locals_, problem.table.shape[1], problem.outputs)
        counts = (len(functions), len(events), len(crossers), len(timed), system.timed)
        tables = (self.pointer(table) for table in (events, timed, moves, crossers))
        return abi.Model(*sizes, *counts, self.pointer(functions, np.uintp), *tables)

    def schedule(self, problem: Problem, method: Method) -> abi.Schedule:
        s = problem.schedule
        times = (
            self.pointer(x, np.float64) for x in (s.origin, s.start, s.time, s.knot, s.stops(method.adaptive))
        )
        indices = (
            self.pointer(x) for x in (s.first_row, s.resumed, s.offsets, s.kind, s.row, s.samples_before)
        )
        return abi.Schedule(*times, *indices, self.pointer(problem.table.numpy(), self.real))

    def method(self, problem: Problem, method: Method) -> abi.Method:
        tableau, precision = method.tableau, rules.PRECISIONS[problem.table.dtype]
        return abi.Method(
            *(tableau.stages, tableau.carried, tableau.implicit, method.adaptive, tableau.dense.shape[1]),
            *(tableau.error_order, method.budget(problem.schedule)),
            *(
                method.rtol,
                method.atol,
                method.fixed_step,
                method.max_step,
                precision.newton_tolerance(method.rtol),
            ),
            *(precision.epsilon, precision.near, precision.pile_up),
            *(
                self.pointer(x, self.real)
                for x in (tableau.a, tableau.b, tableau.error, tableau.coarse_error)
            ),
            *(self.pointer(x, np.float64) for x in (tableau.c, tableau.dense)),
            *(self.pointer(x, np.float64) for x in (rules.NODES, rules.TO_CHEBYSHEV, rules.TO_POWERS)),
        )
