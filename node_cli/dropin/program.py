"""A function's compiled code, and the solvers that are bound to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from node_cli.compiler.independence import rows_are_independent
from node_cli.compiler.trace import Function, trace
from node_cli.compiler.unsupported import Unsupported
from node_cli.compiler.verify import difference
from node_cli.dropin.layout import Layout, layouts
from node_cli.dropin.recording import Captured
from node_cli.dropin.system import Field, Recorded, State, system_of
from node_cli.engines.native.crossover import torch_is_faster
from node_cli.engines.native.engine import NativeEngine
from node_cli.engines.native.examples import as_function
from node_cli.ode.method import Method
from node_cli.ode.problem import INPUT, SAMPLE, Problem, Schedule
from node_cli.ode.solver import Solver
from node_cli.ode.system import Point

_KEPT_SOLVERS = 8
_SLOTS_TO_TRACE, _FEWEST_ROWS = 2_000_000, 3  # For the test of independence.


class Grid(NamedTuple):
    """Times on the clock, rising. The first is the start."""

    times: tuple[float, ...]
    sampled: tuple[bool, ...] | None = None  # None for all.

    @property
    def origin(self) -> float:
        return self.times[0]

    def schedule(self, rows: int) -> Schedule:
        count, zeros, origin = len(self.times), np.zeros(rows, np.int64), self.origin
        kinds = np.full(count, SAMPLE) if self.sampled is None else np.where(self.sampled, SAMPLE, INPUT)
        times, starts = np.subtract(self.times, origin), np.zeros(rows)
        return Schedule(
            zeros.astype(np.str_), np.full(rows, origin), starts, zeros, zeros, count * np.arange(rows + 1),
            np.tile(times, rows), np.tile(kinds, rows), np.zeros(rows * count, np.int64), np.zeros(1),
        )  # fmt: skip


class Program:
    def __init__(
        self, layout: Layout, recorded: Recorded, t: Tensor, y: Sequence[Tensor], has_event: bool
    ) -> None:
        """`t` and `y` are what the function was recorded at. A wrong layout raises Unsupported."""
        self.layout, captured = layout, recorded.recording.captured
        self.constants = {
            position: content(value)
            for position, value in enumerate(captured)
            if position not in layout.by_row and position not in layout.shared
        }
        inputs, own = layout.inputs(captured, y[0]), len(layout.by_row)
        field = Field(layout, recorded, [y[0].new_tensor([0, 1]), *inputs[own:]])
        system, args = system_of(field, has_event), layout.joined([*y, *inputs[:own]]).detach().clone()
        schedule, columns = Grid((t.item(), t.item() + 1e-3)).schedule(layout.rows), range(args.shape[1])
        self.problem = Problem(
            system, schedule, args.new_zeros(1, 1), args, State(), system.states, (*columns,)
        )
        self.engine, self.has_lanes = NativeEngine(), False
        self.solver = lru_cache(_KEPT_SOLVERS)(self._bind)
        self._compile(Point(t, t * 0, t * 0, args[:, : system.states], args, args.new_zeros(len(args), 1)))
        if args.is_cpu:  # On a GPU, the kernel's check may need the torch engine.
            field.recorded = None

    def _compile(self, point: Point) -> None:
        system = self.problem.system
        function = as_function(system.field, point, system.weights)
        if self.layout.batch:
            _check_independence(function, point)
        self.engine.compile(self.problem)
        kernel = self.engine.kernels[system.field]
        if any(tensor.is_floating_point() for tensor in kernel.trace.captured):
            raise Unsupported("it reads a tensor in code that torch cannot follow, such as TorchScript")
        if difference(function, kernel, point, None):
            raise Unsupported("its compiled values or derivatives differ from its own")

    def changed(self, captured: Sequence[Captured]) -> set[int]:
        """Which of the values that are compiled in are now others."""
        return {i for i, compiled in self.constants.items() if content(captured[i]) != compiled}

    def _bind(self, method: Method, grid: Grid, insist: bool) -> Solver:
        problem = replace(self.problem, schedule=grid.schedule(self.layout.rows))
        if not (insist or method.base == "stiff") and torch_is_faster(problem, method, None):
            weights = f"{problem.system.weights.size:,} weights and {self.layout.rows} rows"
            raise Unsupported(f"torch's own matrix products are faster with {weights}")
        if problem.table.is_cuda and (refusals := self.engine.refusals(problem, method)):
            raise Unsupported(refusals[0].message, fix=refusals[0].fix)
        self.engine.threads = torch.get_num_threads()
        if self.layout.batch and not self.has_lanes and problem.table.is_cpu and not method.adaptive:
            self.engine.compile_lanes(problem)  # Now, rather than when a larger batch comes.
            self.has_lanes = True
        return self.engine.bind(problem, method)


def content(value: Captured) -> object:
    return value.cpu().numpy().tobytes() if isinstance(value, Tensor) else value


def compiled(
    recorded: Recorded, t: Tensor, y: Sequence[Tensor], varying: set[int], has_event: bool
) -> Program:
    """Rows get steps of their own if they can. An event stops them all, so it makes them one trajectory."""
    *by_rows, whole = layouts([part.shape for part in y], recorded.recording.captured, varying)
    for layout in () if has_event else by_rows:
        try:
            return Program(layout, recorded, t, y, has_event)
        except (Unsupported, Exception):
            continue
    return Program(whole, recorded, t, y, has_event)


def _check_independence(function: Function, point: Point) -> None:
    """On all the rows, or as many as are quick to trace."""
    states, width = point.y.shape[1], point.args.shape[1]

    def traced(rows: int) -> tuple[bool, int]:
        def call(t: Tensor, everything: Tensor) -> Tensor:
            args = everything.view(rows, width)
            return function.call(t, t, t, args[:, :states], args, point.row[:1]).reshape(1, -1)

        given = point.args[torch.arange(rows) % len(point.args)].reshape(1, -1)
        found = trace(Function(call, [point.t, given], [True, True], function.weights), derivative=False)
        return rows_are_independent(found, 1, rows), found.graph.size - sum(
            map(torch.numel, function.weights)
        )

    independent, slots = traced(_FEWEST_ROWS)
    rows = min(len(point.args), _SLOTS_TO_TRACE * _FEWEST_ROWS // slots)
    if not (independent and (rows <= _FEWEST_ROWS or traced(rows)[0])):
        raise Unsupported("its rows depend on each other")
