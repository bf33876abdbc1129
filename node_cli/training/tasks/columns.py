"""Jacobians from plain solves, for many states and few unknowns. See "Large models" in docs/numerics.md."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.data.dataset import Floats
from node_cli.ode.method import Sensitivity
from node_cli.ode.problem import Ints
from node_cli.ode.solution import Tape
from node_cli.ode.solver import Solver
from node_cli.phases import phase
from node_cli.tensors import to_host, widened
from node_cli.training.cost import MOST_RANK, MOST_TAPE_BYTES
from node_cli.training.simulation import as_solved
from node_cli.training.timeline import Flags

if TYPE_CHECKING:
    from node_cli.training.tasks.solving import SolvingTask

Item = TypeVar("Item")

_GRIDS = (4.0, 2.8, 2.0, 1.4, 1.0, 0.7, 0.5)  # Steps to try, as multiples of the adaptive method's mean.
_SAME_SLOPE = 2e-3
_BLOCK, _NEGLIGIBLE = 8, 0.1  # A sketch grows by blocks, until what it leaves is this share of the damping.
_RESIZINGS, _FAIR = 3, 1e3
_SHORT, _LINEAR = 1e-4, 4.0


@dataclass(frozen=True)
class _Scheme:
    solver: Solver
    step: float  # As a share of a direction.
    here: Tensor | None  # The solver's outputs at the point, or None for central differences.
    grid: float | None = None  # The solver's fixed step, if that is not the run's own method.


class Columns:
    """The derivatives of a task's readout at x. A direction has the size of the variables that it moves.

    Adaptive steps change with x, which makes differences noisy. So they are taken on a fixed grid.
    """

    def __init__(self, task: SolvingTask, x: Tensor, precise: bool) -> None:
        """If not `precise`, they are good enough for a step."""
        self.task, self.x, self.precise = task, x, precise
        self.solver = task.solver(*task.differentiated)
        self.solution = self.solver.solve(x, task.parameters(x))
        self.values, space, method = to_host(x), task.space, task.backend.method
        self.sizes, self.unsized = _sizes(task, self.values)
        self.inward = np.where(space.high - self.values < self.values - space.low, -1.0, 1.0)
        self.epsilon, self.is_smooth = torch.finfo(x.dtype).eps, not (method.adaptive or method.implicit)
        self.noise = self.epsilon if self.is_smooth else max(method.rtol, method.atol, self.epsilon)
        self.typical = math.sqrt(self.solution.outputs.numel() * (task.variance or 1.0))  # The data's norm.
        # Another seed at each point, so that what one sketch misses the next may find.
        self.seed, self.shared = zlib.crc32(self.values.tobytes()), task.variables.shared

    def error(self) -> float:
        """Relative, as a second length of the differences shows it."""
        scheme = self.scheme
        first, second = (self.along(replace(scheme, step=k * scheme.step), self.probe()) for k in (1, 2))
        return _distance(first, second)

    def slope(self, direction: Floats) -> Tensor:
        return self.along(self.scheme, direction)

    @cached_property
    def tape(self) -> Tape:
        """Never one that is carried forward, which would be the very Jacobian that is too dear."""
        backend, problem = self.task.backend, self.task.problem(*self.task.differentiated)
        size = backend.engine.tape_bytes(problem, backend.method, int(self.solution.counts[:, 1].sum()))
        chosen = backend.method.sensitivity
        if chosen in (Sensitivity.FORWARD, Sensitivity.BACKPROP):
            lean = (
                size > MOST_TAPE_BYTES and Sensitivity.CHECKPOINT in backend.engine.capabilities.sensitivities
            )
            chosen = Sensitivity.CHECKPOINT if lean else Sensitivity.BACKPROP
        solvers = (self.bound(grid, chosen) for grid in (self.scheme.grid, None))
        tapes = (each.record(self.x, self.task.parameters(self.x)).tape for each in solvers)
        return next(filter(None, tapes))

    def row_space(self, gradient: Floats, damping: float) -> tuple[Floats, bool]:
        """The directions in which the weights have an effect, from VJPs of random cotangents.

        Also whether all that they leave out is far below this share of the weights' mean effect.
        """
        task, weights, tape = self.task, ~self.task.space.named[: self.shared], self.tape
        shape, found = self.solution.outputs.shape, [gradient[: self.shared], self.values[: self.shared]]

        def row(number: int) -> Tensor:
            interrupt.poll()
            signs = np.random.default_rng([self.seed, task.ranks.rank, number]).integers(0, 2, shape, np.int8)
            return tape.vjp(task.backend.placement.tensor(2.0 * signs - 1)).weights

        complete = False
        while not complete and len(found) + _BLOCK <= MOST_RANK + 2:
            block = torch.stack(list(self.mapped(row, range(len(found), len(found) + _BLOCK))))
            found += list(to_host(task.ranks.sum(block)[0]))
            basis, factor = np.linalg.qr(np.nan_to_num(np.array(found))[:, weights].T)
            left, total = np.sum(factor[-2:, -2:] ** 2) / 2, np.mean(np.sum(factor[:, 2:] ** 2, 0))
            complete = bool(left <= _NEGLIGIBLE * damping * total / weights.sum())
        rows = np.zeros((basis.shape[1], self.shared))
        rows[:, weights] = basis.T
        return rows, complete

    def fill(self, rows: Floats | None, parameters: int) -> Tensor | None:
        """Gives the solution columns by the shared variables, and by that many leading parameters.

        With `rows`, the weights' columns are along those instead. The whole basis is then returned.
        """
        task, outputs, scheme = self.task, self.solution.outputs, self.scheme
        units = np.flatnonzero(task.space.named[: self.shared] | (rows is None))
        shared, tensor = len(units) + (0 if rows is None else len(rows)), task.backend.placement.tensor
        own = task.trajectories.positions[:, task.columns[:parameters]]
        owner = tensor(task.trajectories.schedule.sample_owner)

        def column(number: int) -> Tensor:
            if number < len(units):
                slope, sizes = self.by_each(scheme, units[number : number + 1])
                return slope.div_(float(sizes[0]))
            if rows is not None and number < shared:
                return self.slope(np.pad(rows[number - len(units)], (0, len(self.x) - self.shared)))
            places, sizes = own[:, number - shared], np.ones(len(own))  # One solve serves all trajectories.
            slope, sizes[places >= 0] = self.by_each(scheme, places[places >= 0])
            return slope.div_(tensor(sizes)[owner, None])

        whole = outputs.new_empty((shared + parameters, *outputs.shape))
        with phase("Taking the Jacobian") as progress:
            for number, found in enumerate(self.mapped(column, range(len(whole)))):
                whole[number], progress.share = found, (number + 1) / len(whole)
        parts = whole.permute(1, 2, 0).tensor_split([shared], 2)
        self.solution.grad_weights, self.solution.grad_parameters = parts
        return None if rows is None else tensor(np.vstack([units[:, None] == np.arange(self.shared), rows]))

    def by_each(self, scheme: _Scheme, places: Ints) -> tuple[Tensor, Floats]:
        """The derivative as these variables move by their sizes, and those moves.

        Where a size is a mere guess, it is corrected by the effect that it turns out to have.
        """
        direction = np.zeros(len(self.x))
        direction[places] = (self.sizes * self.inward)[places]
        slope = self.along(scheme, direction)
        for _ in range(_RESIZINGS * bool(self.unsized[places].any())):
            effect = float(slope.norm()) / self.typical
            if 1 / _FAIR**2 < effect < _FAIR:
                break
            direction[places] *= _FAIR if effect < 1 else 1 / effect if effect < math.inf else 1 / _FAIR**2
            slope = self.along(scheme, direction)
        return slope, direction[places]

    def along(self, scheme: _Scheme, direction: Floats) -> Tensor:
        """A noisy solver needs a long difference. One with a large effect is too long to be linear."""
        slope = self.difference(scheme, direction)
        if scheme.step > _SHORT and not (effect := float(slope.norm()) / self.typical) < _LINEAR:
            return self.difference(replace(scheme, step=scheme.step / min(_FAIR, effect)), direction)
        return slope

    def difference(self, scheme: _Scheme, direction: Floats) -> Tensor:
        """NaN where a solve fails. Beside a bound, a central difference gives way to a one-sided one."""
        move, space = scheme.step * direction, self.task.space
        ahead = self.outputs_at(scheme.solver, move)
        if scheme.here is not None:
            return ahead.sub_(scheme.here).div_(scheme.step)
        if ((space.low <= self.values - move) & (self.values - move <= space.high)).all():
            return ahead.sub_(self.outputs_at(scheme.solver, -move)).div_(2 * scheme.step)
        here, further = (self.outputs_at(scheme.solver, k * move) for k in (0, 2))
        return (4 * ahead - 3 * here - further).div_(2 * scheme.step)

    def outputs_at(self, solver: Solver, move: Floats) -> Tensor:
        interrupt.poll()
        x = self.task.backend.placement.tensor(self.values + move)
        return solver.solve(x, self.task.parameters(x)).outputs

    def probe(self) -> Floats:
        """A random direction. It leaves out variables of unknown size, unless there are no others."""
        sizes = np.random.default_rng(self.seed).uniform(0.5, 1, len(self.x)) * self.sizes
        signs = np.where(
            self.task.space.named, self.inward, np.random.default_rng(0).choice([-1, 1], len(sizes))
        )
        spread = np.where(self.task.space.named, 1, 1 / math.sqrt(max(1, (~self.task.space.named).sum())))
        return np.asarray(sizes * signs * spread * (self.unsized.all() | ~self.unsized))

    @cached_property
    def scheme(self) -> _Scheme:
        """On the coarsest grid that gives the slope of the run's own solves, or else by those solves."""
        own = _Scheme(self.solver, self.noise ** (1 / 3), None)
        if self.is_smooth:
            return own if self.precise else self.forward(self.solver)
        if not self.task.backend.method.adaptive or self.solution.stiff_steps:
            return own
        reference = self.along(replace(own, step=own.step / 4), probe := self.probe())
        allowed = max(_SAME_SLOPE, 10 * self.noise ** (2 / 3))
        for step in self.grids():
            coarse = replace(self.forward(self.bound(step)), grid=step)
            if _distance(self.along(coarse, probe), reference) < allowed:
                if not self.precise:
                    return coarse
                return _Scheme(self.bound(step / 2), self.epsilon ** (1 / 3), None, step / 2)
        return own

    def forward(self, solver: Solver) -> _Scheme:
        return _Scheme(solver, 4 * math.sqrt(self.epsilon), self.outputs_at(solver, 0 * self.values))

    def grids(self) -> list[float]:
        """Each step divides the usual gap between samples, at each of which a fixed step ends."""
        schedule, method = self.task.trajectories.schedule, self.task.backend.method
        if not method.has_tableau or method.tableau.implicit:
            return []
        mean = float((schedule.end - schedule.earliest).sum() / max(1, self.solution.counts[:, 1].sum()))
        gaps = schedule.time - schedule.previous_time
        if not (gaps > 0).any():
            return []
        gap = float(np.median(gaps[gaps > 0]))
        counts = dict.fromkeys(math.ceil(gap / (factor * mean)) for factor in _GRIDS)
        return [gap / count * (1 + 1e-6) for count in counts]

    def bound(self, step: float | None = None, sensitivity: Sensitivity | None = None) -> Solver:
        """With fixed steps of the classical method, which has the most stability for its work."""
        method = self.task.backend.method
        method = method if step is None else replace(method, name="rk4", step=step, max_steps=None)
        backend = replace(
            self.task.backend, method=replace(method, sensitivity=sensitivity or method.sensitivity)
        )
        return backend.bind(as_solved(self.task.problem(*self.task.differentiated), backend))

    def mapped(self, function: Callable[[Item], Tensor], items: Sequence[Item]) -> Iterator[Tensor]:
        """Compiled solves run side by side."""
        backend, threads = self.task.backend, self.task.backend.engine.threads
        if threads < 2 or not (backend.engine.capabilities.compiled and self.x.is_cpu):
            yield from map(function, items)
            return
        with backend.torch_threads_for(light=True), ThreadPoolExecutor(threads) as pool:
            yield from pool.map(function, items)


def _sizes(task: SolvingTask, values: Floats) -> tuple[Floats, Flags]:
    """Of each variable, and for which that is a mere guess. A start has the size of its state."""
    variables, sizes = task.variables, np.maximum(np.abs(values), task.space.scale)
    known = variables.start_sizes()
    sizes[variables.size :] = task.space.scale[variables.size :]
    sizes[: variables.size] = np.where(known > 0, known, sizes[: variables.size])
    return sizes, np.isin(np.arange(len(values)), np.setdiff1d(task.space.unsized, np.flatnonzero(known)))


def _distance(found: Tensor, reference: Tensor) -> float:
    """As a share of the reference. It is infinite if either is not finite."""
    error, size = float(widened(found - reference).norm()), float(widened(reference).norm())
    return error / size if 0 < size < math.inf and error < math.inf else 0.0 if error == 0 else math.inf
