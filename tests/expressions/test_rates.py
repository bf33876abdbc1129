"""Symbolic rates against autograd."""

import pytest
import torch

from node_cli.expressions.algebra import Graph
from node_cli.expressions.evaluate import evaluate
from node_cli.expressions.operations import ARITY
from node_cli.expressions.parser import parse
from node_cli.expressions.rates import rate
from node_cli.expressions.scope import Scope

CALLS = [f"{name}({', '.join(['x*y', 'y', 'x'][: count or 2])})" for name, count in ARITY.items()]
OPERATORS = ["x + y", "x - y", "-x/y", "x^y", "2^x*y^3", "(x > 0.5)*y", "where(x < 0.5, x*y, 1/y)"]


@pytest.mark.parametrize("text", [*CALLS, *OPERATORS])
def test_a_rate_is_the_derivative_along_the_flow(text):
    graph = Graph(Scope(["x", "y"]))
    (term,) = graph.written([(parse(text.replace("acosh(", "acosh(1 + "), "key"), "key")])
    program = graph.program([term, rate(term, {"x": graph.term(2), "y": graph.leaf("x")})])
    x, y = torch.tensor([[0.3, 0.7], [0.9, 0.4]], dtype=torch.float64, requires_grad=True)
    value, found = evaluate(program, {"x": x, "y": y}, x, {}).unbind(1)
    by_x, by_y = torch.autograd.grad((value + 0 * x * y).sum(), [x, y])
    torch.testing.assert_close(found, 2 * by_x + x * by_y)
