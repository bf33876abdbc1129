"""Operations on constants, done in float64 as a program is built."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.expressions.operations import ARRAY_OPERATIONS, OPERATIONS, Form
from node_cli.expressions.shapes import Table


def _tensor(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def fold(op: str, constants: Sequence[Any]) -> NDArray[np.float64]:
    """An elementwise operation. A NaN stays one, where a comparison would turn it into false."""
    operands, count = [*map(_tensor, constants)], OPERATIONS[op].logical_operands
    result = OPERATIONS[op].compute(*(operand != 0 for operand in operands[:count]), *operands[count:])
    values = np.array(result.numpy(), np.float64)
    for operand in constants[:1] if op == "where" else constants:
        values = np.where(np.isnan(operand), np.nan, values)
    return values


def fold_array(op: str, constants: Sequence[Any], form: Form) -> NDArray[np.float64]:
    options = [torch.from_numpy(each.values) if isinstance(each, Table) else each for each in form.options]
    return np.array(ARRAY_OPERATIONS[op](*map(_tensor, constants), *options).numpy(), np.float64)
