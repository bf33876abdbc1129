"""Runs a program on tensors."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from node_cli.expressions.operations import OPERATIONS, Value
from node_cli.expressions.program import Program
from node_cli.ode import site

Networks = Mapping[str, Callable[[Tensor], Tensor]]


def evaluate(program: Program, leaves: Mapping[str, Tensor], like: Tensor, networks: Networks) -> Tensor:
    """A column for each expression, with the rows, dtype and device of `like`. Leaves may be 0-dim."""
    values: dict[int, Any] = {}
    now, outer = site.now, site.now.key
    try:
        for slot, step in program.live:
            now.key = step.key
            if (operation := OPERATIONS.get(step.op)) is not None:
                values[slot] = operation.compute(*[values[arg] for arg in step.args])
            elif step.op == "leaf":
                values[slot] = leaves[step.detail]
            elif step.op == "constant":
                values[slot] = step.detail if abs(step.detail) < 1e38 else _in_range(step.detail, like)
            elif step.op == "output":
                values[slot] = values[step.args[0]][step.detail]
            elif step.op == "network":
                inputs = _stack_columns([values[arg] for arg in step.args], like)
                values[slot] = networks[step.detail](inputs).unbind(-1)
            else:
                values[slot] = _as_tensor(values[step.args[0]], like)
    finally:
        now.key = outer
    return _stack_columns([values[slot] for slot in program.results], like)


def _in_range(constant: float, like: Tensor) -> float:
    """Infinity for a constant that overflows the dtype, on which torch would raise an error."""
    return constant * math.inf if abs(constant) > torch.finfo(like.dtype).max else constant


def _as_tensor(value: Value, like: Tensor) -> Tensor:
    return value.to(like.dtype) if isinstance(value, Tensor) else like.new_full((), value)


def _stack_columns(values: list[Value], like: Tensor) -> Tensor:
    rows = like.shape[0]
    if not values:
        return like.new_zeros((rows, 0))
    columns = [v if isinstance(v, Tensor) and v.dim() else _as_tensor(v, like).expand(rows) for v in values]
    return torch.stack(columns, -1)
