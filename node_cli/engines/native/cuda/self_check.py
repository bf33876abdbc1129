"""Holds a kernel to the CPU on a few trajectories, before it is trusted on hardware that it has never met."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from node_cli.engines.native.cuda.source import Purpose
from node_cli.ode.method import Method
from node_cli.ode.problem import Floats, Problem
from node_cli.ode.solution import Solution
from node_cli.ode.solver import Solver
from node_cli.tensors import to_host

Bind = Callable[[Problem, Method], Solver]
Numbers = dict[str, Floats]

_TRAJECTORIES = 3
# Samples of each trajectory, and a change of the weights: at the start a layer may be all zeros, which hides
# the ones before it. The next is tried if the CPU fails, or if its own rounding is too large to judge by.
_TRIALS = ((64, 0.01), (8, 0.01), (2, 0.0))
_TOLERANCE = {torch.float64: 1e-8, torch.float32: 1e-3}
_ROUNDINGS, _MARGIN, _TOO_LOOSE = 4, 30, 0.05


def disagreement(
    purpose: Purpose, problem: Problem, method: Method, weights: Tensor, on_gpu: Bind, reference: Bind
) -> str | None:
    """What differs, if anything does. The problem's args are those of the call that needs the kernel."""
    indices = np.unique(np.linspace(0, len(problem.schedule) - 1, _TRAJECTORIES).astype(np.int64))
    few, tolerance = problem.select(indices), _TOLERANCE[weights.dtype]
    for samples, change in _TRIALS:
        part, values = replace(few, schedule=few.schedule.leading(samples)), _nudged(weights, change, change)
        wanted = _computed(purpose, reference(part, method), values)
        last = (samples, change) == _TRIALS[-1]
        if wanted.failed and not last:
            continue
        found = _computed(purpose, on_gpu(part, method), values)
        if not np.array_equal(found.status < 0, wanted.status < 0) and last:
            return "its solves do not end as the CPU's do"
        errors = _errors(found, wanted)
        if max(errors.values()) <= tolerance:
            return None
        # Where rounding has led to other steps, the two may differ by the method's own error too.
        other = method if np.array_equal(found.counts, wanted.counts) else method.tightened(2)
        rounding = _ROUNDINGS * torch.finfo(weights.dtype).eps
        nearby = reference(replace(part, args=_nudged(part.args, rounding)), other)
        noise = _errors(_computed(purpose, nearby, _nudged(values, rounding)), wanted)
        if last or _MARGIN * max(noise.values()) <= _TOO_LOOSE:
            return _beyond(errors, noise, tolerance)
    raise AssertionError("The last trial always decides.")


def _beyond(errors: dict[str, float], noise: dict[str, float], tolerance: float) -> str | None:
    """However sensitive the problem is, a large difference is never put down to rounding."""
    for what, error in errors.items():
        if error > tolerance + min(_MARGIN * noise[what], _TOO_LOOSE):
            return f"its {what} differ from the CPU's by {error:.1e} of their size"
    return None


def _random(like: Tensor) -> Tensor:
    values = torch.rand(like.shape, generator=torch.Generator().manual_seed(0), dtype=like.dtype)
    return (0.5 + values).to(like.device)


def _nudged(values: Tensor, share: float, at_zero: float = 0.0) -> Tensor:
    values = values.detach()
    return values + _random(values) * torch.where(values == 0, at_zero, share * values)


def _computed(purpose: Purpose, solver: Solver, weights: Tensor) -> Solution:
    problem = solver.problem
    weights, parameters = weights.to(problem.table.device), problem.parameters
    if purpose is Purpose.SOLVE:
        return solver.solve(weights, parameters)
    if purpose is Purpose.JACOBIAN:
        return solver.jacobian(weights, parameters)
    cotangent = _random(weights.new_empty((int(problem.schedule.samples_before[-1]), problem.outputs)))
    return solver.gradient(weights, parameters, None, cotangent)


def _errors(found: Solution, wanted: Solution) -> dict[str, float]:
    """The largest difference in each result, as a share of its largest number. Outputs go by columns."""
    errors = {"outputs": _error(to_host(found.outputs), to_host(wanted.outputs), axis=0)}
    for name, what in (("grad_weights", "weights"), ("grad_parameters", "trajectories' parameters")):
        if getattr(wanted, name) is not None and not wanted.failed:
            pair = (to_host(getattr(each, name)) for each in (found, wanted))
            errors[f"derivatives by the {what}"] = np.inf if found.failed else _error(*pair)
    return errors


def _error(found: Floats, wanted: Floats, *, axis: int | None = None) -> float:
    finite = np.isfinite(wanted)
    sizes = np.abs(np.where(finite, wanted, 0)).max(axis, initial=0)
    sizes = np.maximum(sizes, 1e-6 * sizes.max(initial=0))  # A column may be zero but for rounding.
    with np.errstate(all="ignore"):
        errors = np.abs(found - wanted) / np.where(sizes > 0, sizes, 1)
    return float(np.where(finite, np.nan_to_num(errors, nan=np.inf, posinf=np.inf), 0).max(initial=0))
