"""A problem and a method in the form that the C driver reads."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from node_cli import interrupt
from node_cli.compiler.kernel import Kernel
from node_cli.engines.native import abi
from node_cli.ode.method import Method
from node_cli.ode.problem import Problem, Schedule
from node_cli.ode.rules import stiff_step_cost
from node_cli.ode.tableau import Tableau
from node_cli.runtime import description


class Job:
    """Owns every array that the structure points to. Kernels: field, start, readout, conditions, actions."""

    def __init__(self, problem: Problem, method: Method, kernels: Sequence[Kernel | None]) -> None:
        self.kernels = kernels
        self.arrays: list[NDArray[Any]] = []
        self.real = problem.table.numpy().dtype
        parts = self.model(problem), self.method(problem, method), self.schedule(problem, method)
        self.structure = abi.Job(*parts, self.functions(), ctypes.addressof(interrupt.requested))
        self.address = ctypes.addressof(self.structure)

    def pointer(self, values: Any, dtype: DTypeLike = np.int64) -> int | None:
        if values is None:
            return None
        self.arrays.append(np.ascontiguousarray(values, dtype))
        return int(self.arrays[-1].ctypes.data)

    def pointers(self, dtype: DTypeLike, **arrays: Any) -> dict[str, int | None]:
        return {name: self.pointer(values, dtype) for name, values in arrays.items()}

    def functions(self) -> int | None:
        sources = [
            (each.address, self.pointer(each.trace.constant_values().numpy(), self.real)) if each else (0, 0)
            for each in self.kernels
        ]
        return self.pointer(sources, np.uintp)

    def model(self, problem: Problem) -> abi.Model:
        system = problem.system
        return abi.Model(
            states=system.states,
            weights=system.weights.size,
            args=problem.args.shape[1],
            parameters=len(problem.parameter_columns),
            row_width=problem.table.shape[1],
            outputs=problem.outputs,
            functions=len(self.kernels),
            moving_times=system.moving_times,
            parameter_columns=self.pointer(problem.parameter_columns),
            **description.event_counts(system.events),
            **self.pointers(np.int64, **description.event_tables(system.events)),
        )

    def tableau(self, tableau: Tableau) -> abi.Tableau:
        reals, doubles = description.tableau_arrays(tableau)
        return abi.Tableau(
            **description.tableau_counts(tableau),
            **self.pointers(self.real, **reals),
            **self.pointers(np.float64, **doubles),
        )

    def method(self, problem: Problem, method: Method) -> abi.Method:
        states = problem.system.states
        atol, fields = method.atols(states), description.precision_fields(method, problem.table.dtype)
        if stiff := method.stiff_tableau(states):
            fields |= {"stiff_tableau": self.tableau(stiff), "stiff_cost": stiff_step_cost(states)}
            fields |= self.pointers(self.real, **description.gap_arrays(method.tableau))
        control = abi.StepControl(
            **description.control_fields(method),
            max_steps=method.budget(problem.schedule),
            controlled=len(atol),
            rtol=method.rtol,
            max_step=method.longest_step,
            atol=self.pointer(atol, np.float64),
        )
        return abi.Method(tableau=self.tableau(method.tableau), control=control, **fields)

    def schedule(self, problem: Problem, method: Method) -> abi.Schedule:
        s = problem.schedule
        return abi.Schedule(
            **self.pointers(np.float64, origin=s.origin, start=s.start, knots=s.knot),
            **self.pointers(np.int64, first_row=s.first_row, resumed=s.resumed, offsets=s.offsets),
            sample_counts=self.pointer(s.sample_counts),
            points=self.pointer(_points(s, method.adaptive), abi.SCHEDULE_POINT),
            table=self.pointer(problem.table.numpy(), self.real),
        )


def _points(schedule: Schedule, adaptive: bool) -> NDArray[np.void]:
    points, before = np.empty(len(schedule.time), abi.SCHEDULE_POINT), schedule.samples_before
    points["time"], points["tstop"] = schedule.time, schedule.tstops(adaptive)
    points["grid_start"], points["grid_end"] = schedule.previous_time, schedule.time
    points["kind"], points["row"] = schedule.kind, schedule.row
    points["sample"] = before[:-1] - np.repeat(before[schedule.offsets[:-1]], np.diff(schedule.offsets))
    return points
