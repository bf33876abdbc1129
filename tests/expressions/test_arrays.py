"""Array expressions against NumPy and SciPy, as tensors and as compiled code."""

import math
import random
import re

import numpy as np
import pytest
import torch

from node_cli.compiler.plan import Plan
from node_cli.compiler.render import render
from node_cli.compiler.trace import trace
from node_cli.diagnostic import DiagnosticError
from node_cli.expressions.algebra import Graph
from node_cli.expressions.evaluate import evaluate
from node_cli.expressions.parser import Node, parse
from node_cli.expressions.program import Program
from node_cli.expressions.rates import rate
from node_cli.expressions.scope import Scope
from node_cli.expressions.shapes import Table
from tests.compiler.harness import assert_matches_autograd, compile_checked, function_of
from tests.expressions.array_texts import SHAPES, Texts, in_numpy, in_ours, name_of
from tests.sampling import sampled

LEAVES = {name_of(kind, shape): shape for kind in "up" for shape in SHAPES}
SCOPE = Scope(LEAVES, shapes=LEAVES)
SIZES = [math.prod(shape) for shape in SHAPES]
ROWS = 3  # As long as some axes, so that a row mistaken for an axis would broadcast.


def written(*texts):
    return [(parse(in_ours(text), "key"), "key") for text in texts]


def leaves_of(y, weights):
    """Each row of `y` holds the `u` names, and `weights` the `p` names."""
    return {
        name_of(kind, shape): part.reshape((*values.shape[:-1], *shape))
        for kind, values in (("u", y), ("p", weights))
        for shape, part in zip(SHAPES, values.split(SIZES, -1), strict=True)
    }


def drawn(seed):
    values = torch.from_numpy(np.random.default_rng(seed).standard_normal((ROWS + 1, sum(SIZES))))
    return values[1:], values[0]


def random_texts(seed, count, depth=3):
    texts = Texts(rng := random.Random(seed))
    return [texts.of(rng.choice(SHAPES), depth) for _ in range(count)]


def by_numpy(text, y, weights):
    rows = ({name: value.numpy() for name, value in leaves_of(row, weights).items()} for row in y)
    return np.array([in_numpy(text, row) for row in rows])


@pytest.mark.parametrize("seed", sampled(range(6), 6))
def test_random_expressions_have_numpys_shapes_and_values(seed):
    y, weights = drawn(seed)
    for text in random_texts(seed, 100):
        program, wanted = Program(written(text), SCOPE), by_numpy(text, y, weights)
        assert program.shapes == [wanted.shape[1:]], text
        found = evaluate(program, leaves_of(y, weights), y, {})
        np.testing.assert_allclose(found, wanted.reshape(ROWS, -1), rtol=1e-10, atol=1e-11, err_msg=text)


@pytest.mark.parametrize("seed", sampled(range(6), 6))
def test_compiled_they_have_numpys_values_and_autograds_gradients(seed):
    (y, weights), texts = drawn(seed), random_texts(100 + seed, 12, depth=2)
    program, trained = Program(written(*texts), SCOPE), torch.nn.Parameter(weights.clone())
    function = function_of(
        lambda t, y: evaluate(program, leaves_of(y, trained), y, {}), sum(SIZES), [trained]
    )
    kernel = compile_checked(function)
    assert_matches_autograd(function, kernel)
    wanted = np.concatenate([by_numpy(text, y[:1], weights).ravel() for text in texts])
    found, _ = kernel.evaluate(weights, [y.new_zeros(()), y[:1]], y.new_zeros(len(wanted)))
    np.testing.assert_allclose(found, wanted, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("seed", sampled(range(4), 4))
def test_their_symbolic_rates_are_the_directional_derivatives(seed):
    """Along the flow u' = p, by central differences of NumPy's values."""
    (y, weights), step = drawn(seed), 1e-6
    for text in random_texts(200 + seed, 40, depth=2):
        graph = Graph(SCOPE)
        (term,) = graph.written(written(text))
        slopes = {name_of("u", shape): graph.leaf(name_of("p", shape)) for shape in SHAPES}
        found = evaluate(graph.program([rate(term, slopes)], [term.shape]), leaves_of(y, weights), y, {})
        ahead, behind = (by_numpy(text, y + sign * step * weights, weights) for sign in (1, -1))
        wanted = (ahead - behind).reshape(ROWS, -1) / (2 * step)
        np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-6, err_msg=text)


def test_shapes_fit_exactly_where_numpys_do():
    y, weights = drawn(0)
    for form in ("{} + {}", "matmul({}, {})", "where({} > 0, 1, {})", "concat({}, {})"):
        for text in (form.format(name_of("u", a), name_of("p", b)) for a in SHAPES for b in SHAPES):
            try:
                wanted = [by_numpy(text, y[:1], weights).shape[1:]]
            except ValueError:
                with pytest.raises(DiagnosticError):
                    Program(written(text), SCOPE)
            else:
                assert Program(written(text), SCOPE).shapes == wanted, text


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("u3 + u5", r"`\+` cannot combine shape \[3\] and shape \[5\]"),
        ("u5[5]", "does not fit"),
        ("u5[1, 1]", "does not fit"),
        ("u5[1.5]", "is 1.5"),
        ("u5[u]", "not a single constant"),
        ("u5[u3]", "must be constant"),
        ("u5[u5 > 0]", "must be constant"),
        ("u5[3:1]", "empty"),
        ("u5[::0]", "does not fit"),
        ("u[0]", "single number"),
        ("u3_5[None]", "one or two axes"),
        ("sum(u)", "needs an array"),
        ("max(u)", "needs an array"),
        ("sum(u5, 1)", "no axis 1"),
        ("roll(u3_5, 1)", "needs an axis"),
        ("roll(u5, u)", "not a single constant"),
        ("transpose(u5)", "two axes"),
        ("matmul(u3_5, u3)", "cannot multiply"),
        ("conv(u5, p3)", "does not take 2"),
        ("conv(u5, p3[1:], 0)", "odd length"),
        ("conv(u3_5, p3, 0)", "as many axes"),
        ("conv(u3[1:], p5, reflect)", "too short"),
        ("conv(u3_3, p3_3, p3)", "edge of conv"),
        ("laplacian(u5, periodc)", "Unknown edge"),
        ("laplacian(u5, periodic, 0)", "Only one end"),
        ("laplacian(u3_5, 0, 1)", "given 2 edges"),
        ("laplacian(u3_5, p3, 0, 0, 0)", "or 5 numbers"),
        ("interp(u5, [0, 2, 1], p3)", "rising"),
        ("interp(u5, p3, p3)", "constant list"),
        ("interp(u5, [0, 1], p3)", "one value for each point"),
        ("bincount([0, 1, 3], u3, 3)", "below 3"),
        ("bincount([0, 1, -1], u3, 3)", "below 3"),
        ("bincount([0, 1], u3, 3)", "2 positions"),
        ("[u, u3]", "items of a list differ"),
        ("arange(1e9)", "more than"),
        ("arange(9000)[:, None]*arange(9000)", "more than"),
        ("u3/arange(3) + 1/arange(3)", "constant part"),
    ],
)
def test_a_mistake_is_refused_at_its_key(text, said):
    with pytest.raises(DiagnosticError, match=said) as caught:
        Program(written(text), SCOPE)
    assert caught.value.diagnostic.key == "key"


def test_a_constant_condition_selects_as_a_mask():
    y, weights = drawn(0)
    leaves = leaves_of(y, weights)
    found = evaluate(Program(written("u5[arange(5) > 2]"), SCOPE), leaves, y, {})
    assert torch.equal(found, leaves["u5"][:, 3:])


@pytest.mark.parametrize(
    "text",
    [
        "where(u5 > 0, sqrt(u5), 0)",
        "where(u5[1:] > 0, log(u5)[1:], u5[:-1])",
        "where(roll(u5, 1) > 0, roll(p*log(u5), 1), 0)",
        "where(u > 9, sum(sqrt(u5)), u5)",
    ],
)
def test_an_element_of_the_branch_not_taken_spoils_no_gradient(text):
    y, weights = (each.requires_grad_() for each in drawn(0))
    evaluate(Program(written(text), SCOPE), leaves_of(y, weights), y, {}).sum().backward()
    assert y.grad.isfinite().all() and y.grad.any()
    assert weights.grad is None or weights.grad.isfinite().all()


def generated_code(text, shape):
    count = math.prod(shape)
    ring = np.roll(np.eye(count), 1, 0) + np.eye(count)[np.random.default_rng(0).permutation(count)]
    defines = {"A": (Node("table", table=Table.of(ring)), "A"), "n": (parse(shape[0], "n"), "n")}
    program = Program(written(text), Scope(["u", "w"], defines, shapes={"u": shape, "w": (3,)}))
    w = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
    function = function_of(
        lambda t, y: evaluate(program, {"u": y.view(-1, *shape), "w": w}, y, {}), count, [w]
    )
    return re.sub(r"\d+", "", render(Plan(trace(function)), "k").text)


@pytest.mark.parametrize(
    ("text", "rank"),
    [
        ("conv(u, w, periodic) + laplacian(u*u, w[0], reflect) - roll(u, 1)*mean(u)", 1),
        ("matmul(A, sin(u)) + interp(u, [0, 1, 2], w)*linspace(0, 1, n) + u[::-1]", 1),
        ("concat(0, where(u[1:] > 0, u[1:]^2, w[0]*u[:-1]))", 1),
        ("laplacian(u, periodic)*w[0] + conv(tanh(u), w[:, None]*w, symmetric) + roll(u, 1, 1)", 2),
        ("laplacian(u, 0, w[0], reflect, reflect) + sum(u, 0) + mean(u, 1)[:, None]*transpose(u)", 2),
    ],
)
def test_the_generated_code_does_not_grow_with_the_grid(text, rank):
    small, large = (len(generated_code(text, (n,) * rank)) for n in ((600, 1200), (32, 48))[rank - 1])
    assert large < 1.2 * small
