"""What each operator and function computes. An operand is a tensor or a Python float."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from node_cli.expressions import array_operations
from node_cli.expressions.shapes import Shape

Value = Tensor | float


@dataclass(frozen=True)
class Operation:
    compute: Callable[..., Any]
    singular: bool = False  # Its value or slope can be infinite at finite arguments.
    logical_operands: int = 0  # How many leading operands are truth values.
    logical: bool = False  # Whether the result is a truth value.


@dataclass(frozen=True)
class Form:
    """The detail of an array operation."""

    options: tuple[Any, ...]  # Its arguments after the operands: plain data, or tables.
    # A rewritten operand may have lost axes, as 0*u does. It is broadcast back to these shapes.
    operands: tuple[Shape, ...]
    shape: Shape


def _where(condition: Tensor, a: Value, b: Value) -> Tensor:
    return torch.where(condition, a, b)


def _extreme(both: Callable[[Tensor, Tensor], Tensor], beyond: Callable[..., Any]) -> Operation:
    def compute(a: Value, b: Value) -> Tensor:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return both(a, b)
        # A tie goes to the constant, so that sqrt(max(x, 0)) has a finite slope at x = 0.
        varying, constant = (a, b) if isinstance(a, Tensor) else (b, a)
        return torch.where(beyond(varying, constant), constant, varying)

    return Operation(compute)


def _gate(taken: Tensor, value: Tensor) -> Tensor:
    """The same value, but no gradient, not even a NaN, comes back where the branch is not taken."""
    return torch.where(taken, value, value.detach())


_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_REGULAR = ("abs", "sign", "sin", "cos", "atan", "tanh", "asinh", "floor", "ceil", "erf", "sigmoid")
_SINGULAR = ("sqrt", "exp", "log", "log10", "log2", "tan", "asin", "acos", "sinh", "cosh", "acosh", "atanh")

OPERATIONS: dict[str, Operation] = {
    "+": Operation(operator.add),
    "-": Operation(operator.sub),
    "*": Operation(operator.mul),
    "/": Operation(operator.truediv, singular=True),
    "^": Operation(operator.pow, singular=True),
    "neg": Operation(operator.neg),
    "and": Operation(operator.and_, logical_operands=2, logical=True),
    "or": Operation(operator.or_, logical_operands=2, logical=True),
    "not": Operation(operator.invert, logical_operands=1, logical=True),
    **{symbol: Operation(getattr(operator, name), logical=True) for symbol, name in _COMPARISONS.items()},
    **{name: Operation(getattr(torch, name)) for name in _REGULAR},
    **{name: Operation(getattr(torch, name), singular=True) for name in _SINGULAR},
    "atan2": Operation(torch.atan2, singular=True),
    "max": _extreme(torch.maximum, operator.le),
    "min": _extreme(torch.minimum, operator.ge),
    "where": Operation(_where, logical_operands=1),
    "gate": Operation(_gate, logical_operands=1),
}

# Each element of the result is an element of the one operand.
SELECTIONS = frozenset({"reshape", "broadcast", "narrow", "flip", "transpose", "roll", "gather"})
LINEAR = SELECTIONS | {"concat", "scatter", "total"}  # In all operands together, with no negative weight.
BILINEAR = frozenset({"matmul", "correlate"})
ARRAY_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(array_operations, name) for name in (*LINEAR, *BILINEAR, "interp", "interp_slope")
}

# The elementwise functions that users may call, and how many arguments each takes (None: two or more).
ARITY: dict[str, int | None] = {
    **dict.fromkeys((*_REGULAR, *_SINGULAR), 1),
    "atan2": 2,
    "mod": 2,
    "where": 3,
    "choose": None,
    "min": None,
    "max": None,
}
ALIASES = {f"arc{name[1:]}": name for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2")}
COMPARES = frozenset(name for name, operation in OPERATIONS.items() if operation.logical)
