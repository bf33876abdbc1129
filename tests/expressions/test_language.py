"""The language of equations, against Python's own reading of the same text."""

import math
import random

import numpy as np
import pytest
import torch

from node_cli.diagnostic import DiagnosticError
from node_cli.expressions.columns import evaluate as on_columns
from node_cli.expressions.evaluate import evaluate
from node_cli.expressions.parser import MAX_DEPTH, MAX_NESTING, parse
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Scope, Signature
from tests.engines.rig import Rig, both_engines, central_differences, trained

VALUES = {"x": 0.7, "χ": -1.3, "e": 2.0}
FUNCTIONS = ("sin", "cos", "tanh", "atan", "asinh", "erf", "sqrt", "exp", "log", "floor", "arctan")
PYTHON = {
    **vars(math),
    **VALUES,
    "abs": math.fabs,
    "arctan": math.atan,
    "where": lambda condition, a, b: a if condition else b,
}


def value_of(text, **defines):
    scope = Scope(VALUES, {name: (parse(body, name), name) for name, body in defines.items()})
    leaves = {name: torch.tensor([value], dtype=torch.float64) for name, value in VALUES.items()}
    return float(evaluate(Program([(parse(text, "key"), "key")], scope), leaves, leaves["x"], {}))


def arithmetic(rng, depth):
    """Mostly without brackets, so that precedence decides what it means."""
    if depth == 0:
        return rng.choice([*VALUES, "pi", "2.0", ".5", "3.", "1e-1"])
    a, b = arithmetic(rng, depth - 1), arithmetic(rng, rng.randrange(depth))
    forms = [
        *(f"{a} {op} {b}" for op in ("+", "-", "*", "/", "^", "**")),
        *(f"-{a}", f"({a})", f"abs({a})", f"{rng.choice(FUNCTIONS)}({a})", f"atan2({a}, 1 + abs({b}))"),
        *(f"min({a}, {b})", f"max({a}, x, {b})", f"where({logic(rng, a, b)}, {a}, {b})"),
        f"({logic(rng, a, b)})*{a}",
    ]
    return rng.choice(forms)


def logic(rng, a, b):
    tests = [
        f"{a} {rng.choice(['<', '<=', '>', '>='])} {b} + 0.0123",
        f"0.11 < {a} < 1.9",
        "x != 1",
        "e == 2",
    ]
    p, q, r = (rng.choice(["", "not "]) + rng.choice(tests) for _ in range(3))
    return rng.choice([p, f"{p} and {q}", f"{p} or {q} and {r}"])


def test_random_expressions_mean_what_they_do_in_python():
    rng, compared = random.Random(0), 0
    for _ in range(600):
        text = arithmetic(rng, 4)
        try:
            wanted = eval(text.replace("^", "**"), PYTHON)
        except (ArithmeticError, ValueError, TypeError):
            continue
        if not isinstance(wanted, complex) and abs(wanted) < 1e6:
            assert value_of(text) == pytest.approx(wanted, rel=1e-9, abs=1e-12), text
            compared += 1
    assert compared > 350


def test_garbage_gives_a_diagnostic_or_a_value_and_nothing_else():
    tokens = [
        *"+-*/^()[],<>=!&|.'\"\\#$ \n\0",
        "**",
        "==",
        "and",
        "or",
        "not",
        "x",
        "n",
        "n",
        "t",
        "0",
        "1",
        "2.5",
    ]
    tokens += [
        "1e999",
        "9" * 400,
        "where(",
        "min(",
        "first(",
        "diff(",
        "sin(",
        "n(",
        "[0]",
        "[7]",
        "²",
        "٣",
        "−",
    ]
    rng, like, refused = random.Random(0), torch.ones(2, dtype=torch.float32), 0
    scope = Scope(["x"], networks={"n": Signature([(parse("x", "in"), "in")], 2)})
    for _ in range(6000):
        text = "".join(rng.choices(tokens, k=rng.randrange(1, 7)))
        try:
            program = Program([(parse(text, "key"), "key")], scope)
        except DiagnosticError as error:
            refused += 1
            assert error.diagnostic.key == "key" and error.diagnostic.fix, text
        else:
            assert evaluate(program, {"x": like}, like, {"n": lambda x: x.repeat(1, 2)}).shape == (2, 1), text
    assert 4000 < refused < 6000


@pytest.mark.parametrize(
    "value",
    [None, [], {"a": 1}, "", " ", math.nan, math.inf, 10**400, "x[" + "9" * 400 + "]"],
    ids=lambda value: str(value)[:8],
)
def test_what_is_not_an_expression_is_refused(value):
    with pytest.raises(DiagnosticError):
        parse(value, "key")


@pytest.mark.parametrize(
    "form", ["({})", "-{}", "not {}", "sin({})", "x^{}", "x * {}", "where(x, sqrt({}), 1)"]
)
def test_nesting_of_any_depth_is_evaluated_or_refused_by_name(form):
    before, after = form.split("{}")
    assert math.isfinite(value_of(before * 45 + "x" + after * 45))
    with pytest.raises(DiagnosticError, match="operations deep"):
        value_of(before * 5000 + "x" + after * 5000)


def test_the_deepest_expressions_allowed_fit_on_the_stack():
    assert value_of("abs(" * (MAX_NESTING - 1) + "x" + ")" * (MAX_NESTING - 1)) == 0.7
    assert value_of("*".join(["x"] * MAX_DEPTH)) == pytest.approx(0.7**MAX_DEPTH, rel=1e-12, abs=0)


@pytest.mark.parametrize("count", [100, 101, 201, 5000])
def test_a_flat_sum_may_have_any_number_of_terms(count):
    factors = np.random.default_rng(count).integers(-9, 10, count)
    text = " ".join(f"{factor:+d}*x" for factor in factors)
    assert value_of(text) == pytest.approx(0.7 * factors.sum(), abs=1e-10)


def test_nested_chains_of_comparisons_take_no_exponential_time():
    text = "0 < (" * 40 + "x" + ") < 2" * 40
    assert parse(text, "key").names() == ["x"] and value_of(text) == 1


def test_a_long_chain_of_defines_is_expanded_also_inside_a_branch():
    defines = {f"d{i}": f"d{i - 1} + x/e" for i in range(1, 2001)}
    assert value_of("where(x > 0, d2000, 0)", d0="sqrt(e*2)", **defines) == pytest.approx(2 + 2000 * 0.35)


def test_a_cycle_of_defines_is_named():
    with pytest.raises(DiagnosticError, match="a -> b -> a"):
        value_of("a", a="b + 1", b="2*a")


@pytest.mark.parametrize(
    "text",
    [
        "x + 1/zero",
        "x*log(zero)",
        "sqrt(-1)",
        "x*(sqrt(-1) > 0)",
        "where(0/0, x, 1)",
        "x + 10^400",
        "(-8)^(1/3)",
    ],
)
def test_a_constant_that_is_not_finite_is_refused(text):
    with pytest.raises(DiagnosticError, match="constant part"):
        value_of(text, zero=0)


@pytest.mark.parametrize(
    "text", ["where(zero > 0, 1/zero, x)", "where(x < 0, x/zero + log(zero), x)", "x + 1/(1/0)"]
)
def test_an_unused_non_finite_constant_is_accepted(text):
    assert value_of(text, zero=0) == 0.7


def test_a_constant_beyond_float32_acts_as_an_infinity():
    program = Program([(parse("where(x < 0, 1e300, min(x, 1e200))", "key"), "key")], Scope(["x"]))
    x = torch.tensor([-1.0, 2.0], dtype=torch.float32)
    assert evaluate(program, {"x": x}, x, {}).flatten().tolist() == [math.inf, 2]


def test_columns_may_have_the_names_of_pythons_keywords():
    columns = {"lambda": np.array([1.0, 2]), "in": np.array([3.0, 0])}
    assert on_columns("lambda^2 * (in != 0)", "key", columns).tolist() == [1, 0]


BRANCHES = [
    "where(y > 0, sqrt(a*y), a*y)",
    "where(y <= 0, a, root + log(y)/root)",
    "where(y > 0, n(root)[0]*y^a, n[0])",
    "where(y > 0, where(y > 1, log(y - 1), 1/root), where(y < 0, sqrt(-a*y), a))",
    "where(y > 0, sqrt(n[0]^2*y), 0)",
    "where(t > 5, sqrt(a - 9)*y + y*(1/0), y*a)",
    "where(y > 1e3, exp(1e4*a), a) + where(y > 0, atan2(a*y, y) + asin(a*y/9), 0)",
    "where(y > 0 and root > 1, root^2, a)",
    "sqrt(max(a*y, 0))",
]


@both_engines
@pytest.mark.parametrize("y0", [-20.0, 0.0, 0.5, 2.0])
def test_the_branch_that_is_not_taken_never_spoils_a_gradient(engine, y0):
    rig = Rig.of(
        [0, 1],
        states={"y": "y0", "z": 0},
        parameters=trained(a=1.3, y0=y0),
        networks={"n": {"inputs": ["y"], "hidden": [6]}},
        define={"root": "sqrt(a*y)"},
        equations={"y": 0, "z": " + ".join(BRANCHES)},
    )
    found, solver = (
        rig.gradient(engine, "backprop", name="euler").grad_weights,
        rig.solver("native", name="euler"),
    )
    wanted = central_differences(lambda x: float(solver.solve(x, rig.parameters).outputs.sum()), rig.weights)
    smooth = np.arange(len(wanted)) != (1 if y0 == 0 else -1)  # At zero, a change of y0 changes the branch.
    assert found.isfinite().all()
    np.testing.assert_allclose(found[smooth], wanted[smooth], rtol=1e-6, atol=1e-8)
