"""Expressions of a table's columns."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from node_cli.expressions import evaluate as tensors
from node_cli.expressions.parser import Node, parse
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Scope


def names_in(text: object, key: str) -> list[str]:
    return [name for name in parse(text, key).names() if name != "pi"]


def evaluate(text: object, key: str, columns: Mapping[str, NDArray[np.float64]]) -> NDArray[np.float64]:
    """A value for each row; a condition gives 1 or 0."""
    tree = text if isinstance(text, Node) else parse(text, key)
    program = Program([(tree, key)], Scope(columns), [()])
    leaves = {name: torch.from_numpy(np.array(columns[name], np.float64)) for name in program.uses("leaf")}
    like = torch.from_numpy(np.zeros(max((len(column) for column in columns.values()), default=1)))
    return tensors.evaluate(program, leaves, like, {})[:, 0].numpy()
