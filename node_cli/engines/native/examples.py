"""Plausible arguments on which to trace a problem's modules and check their compiled code."""

import inspect

import numpy as np
import torch
from torch import nn

from node_cli.compiler.trace import Function
from node_cli.ode.problem import Problem
from node_cli.ode.system import Point, Weights

_ROWS = 4


def example_point(problem: Problem) -> Point:
    """Distinct rows near the initial states, which keeps them in the model's domain."""
    schedule, states, args = problem.schedule, problem.system.states, problem.args
    indices = np.linspace(0, len(schedule) - 1, _ROWS).astype(np.int64)
    points = np.linspace(0, len(schedule.row) - 1, _ROWS).astype(np.int64)
    span = schedule.end[0] - schedule.start[0]
    t, step = (
        args.new_tensor(schedule.origin[0] + schedule.start[0] + 0.37 * span),
        args.new_tensor(1e-3 * span),
    )
    point = Point(
        t, step, step, args.new_zeros((_ROWS, states)), args[indices], problem.table[schedule.row[points]]
    )
    with torch.no_grad():
        y = problem.system.start(point)[:, :states].nan_to_num(0, 0, 0)
    noise = 0.05 * torch.rand(y.shape, generator=torch.Generator().manual_seed(0), dtype=y.dtype)
    return point._replace(y=y + noise.to(y.device) * torch.where(y == 0, 1.0, y))


def as_function(module: nn.Module, point: Point, weights: Weights) -> Function:
    differentiated = [name != "row" for name in Point._fields]
    return Function(lambda *inputs: module(Point(*inputs)), point, differentiated, weights.tensors)


def users_parts(module: nn.Module) -> list[nn.Module]:
    """The submodules that call the user's Python."""
    return [part for part in module.modules() if hasattr(part, "user_function")]


def definition_of(module: nn.Module) -> tuple[str, int] | None:
    """Where the user's function behind a module is defined, if there is one."""
    functions = (inspect.unwrap(vars(part)["user_function"]) for part in users_parts(module))
    code = next(filter(None, (getattr(function, "__code__", None) for function in functions)), None)
    return (code.co_filename, code.co_firstlineno) if code else None
