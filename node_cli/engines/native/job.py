"""A problem and a method in the form that the C core reads."""

import ctypes
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from node_cli import interrupt
from node_cli.compiler.kernel import Kernel
from node_cli.compiler.trace import Trace
from node_cli.engines.native import abi
from node_cli.ode.method import Method
from node_cli.ode.problem import Problem, Schedule
from node_cli.ode.tableau import Tableau
from node_cli.runtime import description
from node_cli.runtime.stage_matrix import StagePlan, plan_stages


class Job:
    """Owns every array that the structure points to, on the problem's device.

    The functions are the field, the start, the readout, the conditions and the actions. `kernels` has
    their code for the CPU. With `jvps` for the same functions, a Jacobian is taken a column at a time.
    """

    def __init__(
        self,
        problem: Problem,
        method: Method,
        traces: Sequence[Trace | None],
        kernels: Sequence[Kernel | None] = (),
        jvps: Sequence[Kernel | None] = (),
    ) -> None:
        self.table = problem.table.detach().contiguous()
        self.arrays: list[Tensor] = []
        self.real = np.float64 if self.table.dtype == torch.float64 else np.float32
        plan = plan_stages(traces[0], method)
        first_jvp = len(traces) if jvps else 0
        traces, kernels = [*traces, *(each.trace if each else None for each in jvps)], [*kernels, *jvps]
        if plan and plan.sparse_field:
            traces, kernels = [*traces, plan.sparse_field], [*kernels, plan.sparse_kernel]
        parts = (
            self.model(problem, len(traces), first_jvp),
            self.method(problem, method, plan, len(traces)),
            self.schedule(problem, method),
        )
        self.structure = abi.Job(
            *parts, self.functions(traces, kernels), ctypes.addressof(interrupt.requested)
        )
        self.address = ctypes.addressof(self.structure)

    def pointer(self, values: Any, dtype: DTypeLike = np.int64) -> int | None:
        if values is None:
            return None
        content = np.array(values, dtype, order="C").reshape(-1).view(np.uint8)
        tensor = torch.from_numpy(content)
        self.arrays.append(tensor if self.table.is_cpu else tensor.to(self.table.device, non_blocking=True))
        return self.arrays[-1].data_ptr()

    def pointers(self, dtype: DTypeLike, **arrays: Any) -> dict[str, int | None]:
        return {name: self.pointer(values, dtype) for name, values in arrays.items()}

    def functions(self, traces: Sequence[Trace | None], kernels: Sequence[Kernel | None]) -> int | None:
        constants = [
            self.pointer(each.constant_values().numpy(), self.real) if each else 0 for each in traces
        ]
        rows = [
            (kernel.address, numbers, self.pointer(kernel.tables, np.int32)) if kernel else (0, numbers, 0)
            for numbers, kernel in zip_longest(constants, kernels)
        ]
        return self.pointer(rows, np.uintp)

    def model(self, problem: Problem, functions: int, first_jvp: int) -> abi.Model:
        system = problem.system
        return abi.Model(
            states=system.states,
            weights=system.weights.size,
            args=problem.args.shape[1],
            parameters=len(problem.parameter_columns),
            row_width=problem.table.shape[1],
            outputs=problem.outputs,
            functions=functions,
            first_jvp=first_jvp,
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

    def stage_matrix(self, plan: StagePlan, tableau: Tableau, functions: int) -> abi.StageMatrix:
        shape, probes = (counts | self.pointers(np.intc, **tables) for counts, tables in plan.parts())
        return abi.StageMatrix(
            **plan.numbers(),
            sparse_field=functions - 1 if plan.sparse_field else 0,
            shape=abi.Elimination(**shape),
            probes=abi.Probes(**probes),
            predictor=self.pointer(tableau.predictor, self.real),
        )

    def method(self, problem: Problem, method: Method, plan: StagePlan | None, functions: int) -> abi.Method:
        states = problem.system.states
        atol, fields = method.atols(states), description.precision_fields(method, problem.table.dtype)
        if plan and plan.kept:
            fields["matrix"] = self.stage_matrix(plan, method.stiff_tableau or method.tableau, functions)
        if plan and (stiff := method.stiff_tableau):
            fields |= {"stiff_tableau": self.tableau(stiff), "stiff_cost": plan.step_cost}
            fields |= self.pointers(self.real, **description.gap_arrays(method.tableau))
        control = abi.StepControl(
            **description.control_fields(method),
            max_steps=method.budget(problem.schedule),
            as_differentiated=method.perturbs.applies(differentiated=False),
            perturbs=method.perturbs.applies(differentiated=True),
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
            points=self.pointer(_points(s, method.adaptive).view(np.uint8), np.uint8),
            table=self.table.data_ptr(),
        )


def _points(schedule: Schedule, adaptive: bool) -> NDArray[np.void]:
    points, before = np.empty(len(schedule.time), abi.SCHEDULE_POINT), schedule.samples_before
    points["time"], points["tstop"] = schedule.time, schedule.tstops(adaptive)
    points["grid_start"], points["grid_end"] = schedule.previous_time, schedule.time
    points["kind"], points["row"] = schedule.kind, schedule.row
    points["sample"] = before[:-1] - np.repeat(before[schedule.offsets[:-1]], np.diff(schedule.offsets))
    return points
