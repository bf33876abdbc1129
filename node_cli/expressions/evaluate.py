"""Runs a program on tensors."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from node_cli.expressions.array_operations import aligned, features, flattened
from node_cli.expressions.builder import Instruction
from node_cli.expressions.operations import ARRAY_OPERATIONS, OPERATIONS, Value
from node_cli.expressions.program import Program
from node_cli.expressions.shapes import Table
from node_cli.ode import site

Networks = Mapping[str, Callable[[Tensor], Tensor]]
Tables = Callable[[Table], Tensor]


def as_tensor(table: Table) -> Tensor:
    return torch.from_numpy(table.values)


def evaluate(
    program: Program,
    leaves: Mapping[str, Tensor],
    like: Tensor,
    networks: Networks,
    tables: Tables = as_tensor,
) -> Tensor:
    """A column for each element of each expression, with the rows, dtype and device of `like`.

    A leaf has its own shape, with or without an axis of rows before that.
    """
    values: dict[int, Any] = {}
    now, outer = site.now, site.now.key
    try:
        for slot, step in program.live:
            now.key, operands = step.key, [values[arg] for arg in step.args]
            if step.shape and (step.op in OPERATIONS or step.op == "network"):
                operands = _aligned(operands, step, program)
            if (operation := OPERATIONS.get(step.op)) is not None:
                values[slot] = operation.compute(*operands)
            elif step.op == "leaf":
                values[slot] = leaves[step.detail]
            elif step.op == "constant":
                values[slot] = step.detail if abs(step.detail) < 1e38 else _in_range(step.detail, like)
            elif step.op == "output":
                values[slot] = operands[0][step.detail]
            elif step.op == "network":
                values[slot] = networks[step.detail](features(like, step.shape, *operands)).unbind(-1)
            elif step.op == "tensor":
                values[slot] = _as_tensor(operands[0], like)
            elif step.op == "table":
                values[slot] = _placed(tables(step.detail), like)
            else:
                options = (
                    _placed(tables(o), like) if isinstance(o, Table) else o for o in step.detail.options
                )
                values[slot] = ARRAY_OPERATIONS[step.op](*operands, *options)
    finally:
        now.key = outer
    return _columns([values[slot] for slot in program.results], program, like)


def _aligned(operands: list[Any], step: Instruction, program: Program) -> list[Any]:
    ranks = (len(program.instructions[arg].shape) for arg in step.args)
    return [aligned(x, rank, len(step.shape)) for x, rank in zip(operands, ranks, strict=True)]


def _placed(table: Tensor, like: Tensor) -> Tensor:
    dtype = like.dtype if table.is_floating_point() else table.dtype
    return table if (table.dtype, table.device) == (dtype, like.device) else table.to(like.device, dtype)


def _in_range(constant: float, like: Tensor) -> float:
    """Infinity for a constant that overflows the dtype, on which torch would raise an error."""
    return constant * math.inf if abs(constant) > torch.finfo(like.dtype).max else constant


def _as_tensor(value: Value, like: Tensor) -> Tensor:
    return value.to(like.dtype) if isinstance(value, Tensor) else like.new_full((), value)


def _columns(values: list[Value], program: Program, like: Tensor) -> Tensor:
    rows = like.shape[0]
    if not values:
        return like.new_zeros((rows, 0))
    if any(program.shapes):
        return flattened(like, program.shapes, *(_as_tensor(value, like) for value in values))
    columns = [v if isinstance(v, Tensor) and v.dim() else _as_tensor(v, like).expand(rows) for v in values]
    return torch.stack(columns, -1)
