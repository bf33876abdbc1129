"""Calls model functions for any subset of the trajectories. Control stays on the host, in NumPy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from node_cli.ode.problem import Floats, Ints, Problem
from node_cli.ode.rules import PRECISIONS
from node_cli.ode.site import calling
from node_cli.ode.system import Point


@dataclass(frozen=True)
class CallContext:
    """What stays the same for some trajectories during one step."""

    indices: Ints
    rows: Ints
    args: Tensor
    row: Tensor
    names: NDArray[np.str_]
    origin: Floats
    knot: Floats


@dataclass(frozen=True)
class LoggedCall:
    """A differentiable call. Autograd sums the weights' gradient over rows, so Jacobians redo it by row."""

    module: nn.Module
    point: Point
    output: Tensor


class Evaluator:
    def __init__(self, problem: Problem, args: Tensor) -> None:
        self.problem, self.args = problem, args
        self.system, self.schedule = problem.system, problem.schedule
        self.states = self.system.states
        self.precision = PRECISIONS[problem.table.dtype]
        # With events whose times move, the state has two more columns: the tangents of the current
        # time and of the last step's length. Their values are zero.
        self.moving_times = self.system.moving_times
        self.calls: list[LoggedCall] | None = None
        self.zero = problem.table.new_zeros(())
        self._last: CallContext | None = None

    def tensor(self, values: NDArray[Any]) -> Tensor:
        dtype = self.zero.dtype if values.dtype.kind == "f" else None
        return torch.tensor(values, dtype=dtype).to(self.zero.device, non_blocking=self.zero.is_cuda)

    def per_row(self, values: Floats) -> Tensor:
        """0-dim where all rows agree, which is what a field written for a scalar `t` needs."""
        if len(values) == 1 or (values == values[0]).all():
            return self.zero.new_full((), values[0])
        return self.tensor(values)

    def take(self, tensor: Tensor, rows: Ints) -> Tensor:
        whole = len(rows) == len(tensor) and (len(rows) == 1 or (np.diff(rows) == 1).all())
        return tensor if whole else tensor.index_select(0, self.tensor(rows))

    def put(self, tensor: Tensor, rows: Ints, values: Tensor) -> Tensor:
        """`rows` are distinct and in order."""
        return values if len(rows) == len(tensor) else tensor.index_copy(0, self.tensor(rows), values)

    def context(self, indices: Ints, rows: Ints) -> CallContext:
        last, schedule = self._last, self.schedule
        if last is not None and np.array_equal(last.indices, indices) and np.array_equal(last.rows, rows):
            return last
        with torch.enable_grad():  # The context may be used again where gradients are on.
            args, row = self.take(self.args, indices), self.take(self.problem.table, rows)
        names, origin = schedule.names[indices], schedule.origin[indices]
        self._last = CallContext(indices, rows, args, row, names, origin, schedule.knot[rows])
        return self._last

    def forget_context(self) -> None:
        self._last = None

    def call(
        self, module: nn.Module, role: str, context: CallContext, t: Floats, y: Tensor,
        tangent: Tensor | None = None, dt: Tensor | None = None, input_time: Floats | None = None,
    ) -> Tensor:  # fmt: skip
        absolute = t + context.origin
        now, since = self.per_row(absolute), self.zero
        if self.system.has_inputs:
            since = self.per_row((t if input_time is None else input_time) - context.knot)
        if tangent is not None:
            now, since = now + tangent, since + tangent
        point = Point(now, since, self.zero if dt is None else dt, y, context.args, context.row)
        with calling(role, absolute, context.names) as call:
            call.result = output = module(point)
        if self.calls is not None and torch.is_grad_enabled() and output.requires_grad:
            output = output.clone()  # It could be one of its own inputs.
            self.calls.append(LoggedCall(module, point, output))
        return output  # type: ignore[no-any-return]

    def field(self, context: CallContext, t: Floats, y: Tensor, tangent: Tensor | None = None) -> Tensor:
        return self.call(self.system.field, "field", context, t, y, tangent)

    def conditions(self, context: CallContext, t: Floats, y: Tensor, tangent: Tensor | None = None) -> Tensor:
        assert self.system.conditions is not None
        return self.call(self.system.conditions, "event", context, t, y, tangent)

    def start(self, indices: Ints) -> tuple[Tensor, Tensor]:
        """The initial state, and the times of the `at` events."""
        context = self.context(indices, self.schedule.first_row[indices])
        blank = self.zero.new_zeros((len(indices), self.states))
        values = self.call(self.system.start, "start", context, self.schedule.start[indices], blank)
        y = values[:, : self.states]
        return torch.nn.functional.pad(y, (0, 2)) if self.moving_times else y, values[:, self.states :]

    def y_of(self, state: Tensor) -> Tensor:
        return state[:, : self.states] if self.moving_times else state
