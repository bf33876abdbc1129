"""Evaluates a trace in NumPy, so that it can be verified where there is a GPU but no C compiler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.compiler.graph import Node
from node_cli.compiler.plan import ancestors
from node_cli.compiler.trace import Trace

Values = NDArray[Any]  # (slots, rows)
_FUNCTIONS: dict[str, Callable[..., Values]] = {  # Any other has the same name in NumPy.
    "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "pow": np.power,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal, "round": np.rint,
    "erf": lambda x: torch.tensor(x).erf().numpy(), "erfc": lambda x: torch.tensor(x).erfc().numpy(),
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
    "gather": lambda x: x,
    "total": lambda x: x.sum(0),
    "outer": lambda left, right: (left[:, None] * right).reshape(-1, left.shape[1]),
    "product": lambda x, matrix, *bias: np.einsum("jkr,kpr->jpr", matrix, x) + sum(b[:, None] for b in bias),
    "dots": lambda x, y=None: x.sum(1) if y is None else np.vstack(np.einsum("jpr,kpr->jkr", x, y)),
}  # fmt: skip


def _by_position(node: Node, at: Values, other: Values) -> Values:
    """A lookup, a spread or a search, as c/kernel.h has them."""
    if node.op == "search":
        pairs = zip(other.T, at.T, strict=True)
        return np.stack([np.searchsorted(*pair, "right" if node.detail else "left") for pair in pairs], 1)
    inside = (at >= 0) & (at < (len(other) if node.op == "lookup" else node.size))
    where = np.where(inside, at, 0).astype(np.int64), np.arange(at.shape[1])
    if node.op == "lookup":
        return np.where(inside, other[where], np.nan)
    out = np.zeros((node.size, at.shape[1]))
    np.add.at(out, where, np.where(inside, other, np.nan))
    return out


@dataclass(frozen=True)
class Interpreted:
    trace: Trace

    def evaluate_rows(
        self, weights: Tensor, inputs: Sequence[Tensor], cotangents: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """As a Kernel's."""
        trace, rows = self.trace, len(cotangents)
        given = {f"in[{i}]": x for i, x in enumerate(inputs)} | {"cotangent": cotangents}
        sources = {name: x.detach().reshape(rows, x.numel() // rows).numpy().T for name, x in given.items()}
        sources |= {
            "weights": weights.numpy()[:, None],
            "constants": trace.constant_values().numpy()[:, None],
        }
        values = np.zeros((trace.graph.size, rows), weights.numpy().dtype)
        with np.errstate(all="ignore"):
            for node in ancestors(trace.graph, [trace.output, *trace.grad_inputs, trace.grad_weights]):
                values[node.slots] = self._value(node, values, sources)
            grad_weights = torch.from_numpy(values[trace.grad_weights].sum(1))
        pairs = zip(trace.grad_inputs, inputs, strict=True)
        grad_inputs = [torch.from_numpy(values[slots].T.copy()).view(x.shape) for slots, x in pairs]
        return torch.from_numpy(values[trace.output].T.copy()), [*grad_inputs, grad_weights]

    def _value(self, node: Node, values: Values, sources: dict[str, Values]) -> Any:
        if node.op in ("literal", "pack"):  # A product reads its matrix in place.
            return node.detail if node.op == "literal" else 0
        if node.op == "source":
            name, _, offset = node.detail
            return sources[name][offset : offset + node.size]
        if node.op in ("lookup", "spread", "search"):
            return _by_position(node, *(values[arg] for arg in node.args))
        if node.op != "matvec":
            return (_FUNCTIONS.get(node.op) or getattr(np, node.op))(*(values[arg] for arg in node.args))
        pack, vector, *bias = self.trace.graph.owner(node.args[0][0]), *(values[arg] for arg in node.args[1:])
        rows, columns, down, across = pack.detail
        matrix = values[pack.args[0][0] + down * np.arange(rows)[:, None] + across * np.arange(columns)]
        return np.einsum("ir,ijr->jr", vector, matrix) + sum(bias)
