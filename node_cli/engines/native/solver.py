"""Turns a solver's methods into calls of the compiled core. A driver runs them, on threads or on a GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from node_cli.engines.native.abi import Call, Mode
from node_cli.ode.jacobian_cost import SWEEPS_A_COLUMN, check_room, columns_pay, warn_if_slow
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.problem import Floats, Ints, Problem
from node_cli.ode.solution import Firing, Gradient, Solution
from node_cli.ode.solver import Solver

Tapes = TypeVar("Tapes")


@dataclass(slots=True)
class Inputs:
    weights: Tensor
    args: Tensor
    indices: Ints | None
    count: int
    shape: tuple[int, int]  # Of the outputs.


class Driver(ABC, Generic[Tapes]):
    """Completes a Call with what depends on the device, and runs it. `gradient` is by the weights."""

    @abstractmethod
    def new_tapes(self, count: int) -> Tapes:
        """Room for a RECORD to keep a tape for each trajectory, for as long as the result lives."""

    @abstractmethod
    def solve(
        self, call: Call, inputs: Inputs, tapes: Tapes | None = None, gradient: Tensor | None = None
    ) -> tuple[Ints, Floats]:
        """Each trajectory's counts, as a Solution has them; and its end beside its longest step."""

    @abstractmethod
    def run(self, call: Call, inputs: Inputs, tapes: Tapes | None, gradient: Tensor | None) -> object:
        """For a call that has no counts."""


class NativeSolver(Solver):
    # Makes a driver that has JVPs, if the model allows. It is called once, when one would pay.
    by_columns: Callable[[], Driver[Any] | None] | None = None

    def __init__(self, driver: Driver[Any], problem: Problem, method: Method) -> None:
        self.driver, self.problem, self.method, self.schedule = driver, problem, method, problem.schedule
        self.weights, self.parameters = problem.system.weights.size, len(problem.parameter_columns)
        self.count, self.samples = len(self.schedule), int(self.schedule.samples_before[-1])
        self.checkpoints = method.sensitivity == Sensitivity.CHECKPOINT
        self.reverse = method.sensitivity != Sensitivity.FORWARD
        self.empty, self.dtype, self.device = (
            problem.table.new_empty,
            problem.table.dtype,
            problem.table.device,
        )

    def solve(self, weights: Tensor, parameters: Tensor, log_events: bool = False) -> Solution:
        inputs = self._inputs(weights, parameters, None)
        if not (log_events and self.problem.system.events):
            return self._solve(_call(Mode.SOLVE, inputs), inputs)
        firings = self.empty(self.count, dtype=torch.int64)  # One solve counts them, and a second logs them.
        self._solve(_call(Mode.SOLVE, inputs, firings=firings.data_ptr()), inputs)
        owners = np.repeat(np.arange(self.count), firings.tolist()).tolist()
        offsets, log = firings.cumsum(0) - firings, self.empty((len(owners), 2), dtype=torch.float64)
        call = _call(Mode.SOLVE, inputs, event_log_offsets=offsets.data_ptr(), event_log=log.data_ptr())
        solution = self._solve(call, inputs)
        solution.firings = [
            Firing(i, int(event), t) for i, (event, t) in zip(owners, log.tolist(), strict=True)
        ]
        return solution

    def jacobian(self, weights: Tensor, parameters: Tensor, indices: Ints | None = None) -> Solution:
        inputs = self._inputs(weights, parameters, indices)
        columns = self.weights + self.parameters
        check_room(self.problem, inputs.shape[0], 2 * self.problem.system.states * columns)
        whole, driver = self.empty((*inputs.shape, columns)), self._jacobian_driver
        solution = self._solve(_call(Mode.JACOBIAN, inputs, jacobian=whole.data_ptr()), inputs, driver=driver)
        solution.grad_weights, solution.grad_parameters = whole.tensor_split([self.weights], 2)
        return solution

    @cached_property
    def _jacobian_driver(self) -> Driver[Any]:
        states, columns = self.problem.system.states, self.weights + self.parameters
        driver = self.by_columns() if self.by_columns and columns_pay(states, columns) else None
        warn_if_slow(self.method, SWEEPS_A_COLUMN * columns if driver else states)
        return driver or self.driver

    def gradient(
        self,
        weights: Tensor,
        parameters: Tensor,
        indices: Ints | None = None,
        cotangent: Tensor | None = None,
    ) -> Solution:
        if not self.reverse:
            return super().gradient(weights, parameters, indices, cotangent)
        inputs = self._inputs(weights, parameters, indices)
        call, cotangent = (
            _call(Mode.GRADIENT, inputs, checkpoints=self.checkpoints),
            _dense(cotangent, inputs),
        )
        gradient = self._room_for_gradient(call, inputs, cotangent)
        solution = self._solve(call, inputs, None, gradient[0])
        solution.grad_weights, solution.grad_parameters = gradient
        return solution

    def _record_for_reverse(self, weights: Tensor, parameters: Tensor, indices: Ints | None) -> Solution:
        inputs = self._inputs(
            weights.detach().clone(), parameters, None if indices is None else indices.copy()
        )
        tape = _NativeTape(self, inputs, self.driver.new_tapes(inputs.count))
        solution = self._solve(_call(Mode.RECORD, inputs, checkpoints=self.checkpoints), inputs, tape.tapes)
        solution.tape = None if solution.failed else tape
        return solution

    def vjp(self, tape: _NativeTape, cotangent: Tensor | None) -> Gradient:
        call, cotangent = _call(Mode.VJP, tape.inputs), _dense(cotangent, tape.inputs)
        gradient = self._room_for_gradient(call, tape.inputs, cotangent)
        self.driver.run(call, tape.inputs, tape.tapes, gradient[0])
        return Gradient(*gradient)

    def _inputs(self, weights: Tensor, parameters: Tensor, indices: Ints | None) -> Inputs:
        assert (
            weights.dtype == self.dtype and weights.device == self.device and weights.numel() >= self.weights
        )
        count, samples = self.count, self.samples
        if indices is not None:
            indices = np.ascontiguousarray(indices, np.int64)
            count, samples = len(indices), int(self.schedule.sample_counts[indices].sum())
        args = self.problem.args_with(parameters).contiguous()
        return Inputs(weights.contiguous(), args, indices, count, (samples, self.problem.outputs))

    def _room_for_gradient(
        self, call: Call, inputs: Inputs, cotangent: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        weights, parameters = self.empty(self.weights), self.empty((inputs.count, self.parameters))
        call.grad_parameters = parameters.data_ptr()
        call.cotangent = None if cotangent is None else cotangent.data_ptr()
        return weights, parameters

    def _solve(
        self,
        call: Call,
        inputs: Inputs,
        tapes: Any = None,
        gradient: Tensor | None = None,
        driver: Driver[Any] | None = None,
    ) -> Solution:
        outputs = self.empty(inputs.shape)
        call.outputs = outputs.data_ptr()
        counts, end = (driver or self.driver).solve(call, inputs, tapes, gradient)
        return Solution(outputs, counts, end[:, 0], stiff_steps=call.stiff_steps, longest=end[:, 1])


def _call(mode: Mode, inputs: Inputs, **fields: int) -> Call:
    return Call(
        mode, count=inputs.count, weights=inputs.weights.data_ptr(), args=inputs.args.data_ptr(), **fields
    )


def _dense(cotangent: Tensor | None, inputs: Inputs) -> Tensor | None:
    return None if cotangent is None else cotangent.to(inputs.weights).expand(inputs.shape).contiguous()


@dataclass(frozen=True)
class _NativeTape:
    """The driver's tapes, and the values that they were recorded at."""

    solver: NativeSolver
    inputs: Inputs
    tapes: Any

    def vjp(self, cotangent: Tensor | None = None) -> Gradient:
        return self.solver.vjp(self, cotangent)
