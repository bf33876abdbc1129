"""Random expressions must have the value that Python gives them. Damaged ones may be refused."""

import ast
import math

import numpy as np

from node_cli.diagnostic import DiagnosticError
from node_cli.expressions.columns import evaluate
from node_cli.expressions.conditions import RowCondition

VALUES = {"x": 0.75, "y": -1.5, "lambda": 2.0, "θ_1": 0.25}
FUNCTIONS = {
    "sin": math.sin,
    "cos": math.cos,
    "tanh": math.tanh,
    "exp": math.exp,
    "abs": abs,
    "sqrt": math.sqrt,
}
NUMBERS = ["2", "3.", ".5", "0.25", "1e1", "2.5E-1", "0"]
PIECES = [
    *"()[],:+-*/^<>=!\"'. \n\0é²٣",
    "**",
    "==",
    " and ",
    " not ",
    " or ",
    "1e999",
    "9" * 400,
    "x",
    "pi",
    "0",
]
PIECES += [
    f"{name}(" for name in ("sum", "where", "min", "roll", "conv", "matmul", "choose", "mod", "laplacian")
]
PIECES += ["[1, 2]", "[0]", "[::0]", "[1e18]", '== "a"', "periodic"]
ATOMS = [
    "x",
    "y",
    "0",
    "1",
    "2",
    "-1",
    "0.5",
    "1e18",
    "[1, 2, 1]",
    "[x, y, 2]",
    "[[1, x], [y, 0]]",
    "periodic",
]
CALLED = ["sum", "mean", "roll", "matmul", "conv", "laplacian", "where", "choose", "min", "max", "mod", "exp"]


def arithmetic(random, depth):
    """Tokens with brackets only here and there, so that precedence decides."""
    if depth == 0 or random.random() < 0.2:
        return [random.choice([*VALUES, *NUMBERS])]
    left, right, kind = arithmetic(random, depth - 1), arithmetic(random, depth - 1), random.randrange(9)
    if kind < 5:
        return [*left, random.choice(["+", "-", "*", "/", "^", "**", "+", "-", "*"]), *right]
    if kind == 8:
        return ["(", *condition(random, depth - 1), ")"]
    return [
        [random.choice("-+"), *left],
        ["(", *left, ")"],
        [random.choice(list(FUNCTIONS)), "(", *left, ")"],
    ][kind - 5]


def condition(random, depth):
    kind = random.randrange(5) if depth else 0
    if kind == 3:
        return ["not", *condition(random, depth - 1)]
    if kind == 4:
        return [*condition(random, depth - 1), random.choice(["and", "or"]), *condition(random, depth - 1)]
    tokens = arithmetic(random, depth)
    for _ in range(random.choice([1, 1, 2])):
        tokens += [random.choice(["<", "<=", ">", ">=", "==", "!="]), *arithmetic(random, depth)]
    return tokens


def by_python(tokens, nudge=1.0, every_part=False):
    """None where Python has no real value. The text that it evaluates is made above.

    Python skips what `and` and `or` do not need, and compares complex numbers; `every_part` looks there too.
    """
    words = {"^": "**", **{name: f"({value * nudge})" for name, value in VALUES.items()}}
    words |= {number: repr(float(number)) for number in NUMBERS}
    checked = {name: lambda x, f=f: float(f(float(x))) for name, f in FUNCTIONS.items()}
    whole = ast.parse(" ".join(words.get(token, token) for token in tokens), mode="eval").body
    parts = [part for part in ast.walk(whole) if isinstance(part, ast.BinOp | ast.Call)] if every_part else []
    try:
        values = [eval(compile(ast.Expression(part), "", "eval"), checked) for part in (whole, *parts)]
    except (ArithmeticError, ValueError, TypeError):
        return None
    return None if any(isinstance(x, complex) or not abs(x) < 1e30 for x in values) else float(values[0])


def of_arrays(random, depth):
    """Well formed, but with any arguments, shapes and subscripts."""
    if depth == 0:
        return random.choice(ATOMS)
    parts = [of_arrays(random, random.randrange(depth)) for _ in range(random.randint(1, 4))]
    kind = random.randrange(5)
    if kind < 2:
        return f"{random.choice(CALLED)}({', '.join(parts)})"
    if kind == 2:
        return f"({parts[0]})[{random.choice(',:').join(parts[1:]) or ':'}]"
    return f"[{', '.join(parts)}]" if kind == 3 else f" {random.choice('+-*/^<')} ".join(parts)


def damaged(random, tokens):
    tokens = list(tokens)
    for _ in range(random.randint(1, 3)):
        place = random.randrange(len(tokens) + 1)
        tokens[place : place + random.randrange(3)] = [random.choice(PIECES)]
    if random.random() < 0.03:
        before, after = random.choice(
            [("(", ")"), ("-", ""), ("x^", ""), ("", "<x"), ("", "*x"), ("[", "]"), ("", "[0]")]
        )
        count = random.choice([90, 190, 3000])
        return before * count + "x" + after * count
    return " ".join(tokens)


def case(random, folder):
    tokens = random.choice([arithmetic, arithmetic, condition])(random, random.randint(1, 4))
    columns = {name: np.array([value]) for name, value in VALUES.items()}
    if random.random() < 0.5:
        text = damaged(random, tokens) if random.random() < 0.5 else of_arrays(random, random.randint(1, 3))
        try:
            if random.random() < 0.5:
                evaluate(text, "key", columns)
            else:
                row = RowCondition(text, "key")
                row.holds(columns, {name: ["a"] for name in row.texts}, [])
        except DiagnosticError:
            return "damaged: refused"
        return "damaged: evaluated"
    text = "".join(f" {t} " if t in ("and", "or", "not") else t + " " * random.randrange(2) for t in tokens)
    right = by_python(tokens)
    try:
        found = float(evaluate(text, "key", columns)[0])
    except DiagnosticError:
        assert by_python(tokens, every_part=True) is None, text
        return "intact: refused, and Python has no value"
    near = [by_python(tokens, 1 + way * 1e-13) for way in (1, -1)]
    if right is None or any(each is None or abs(each - right) > 1e-8 * abs(right) for each in near):
        return "intact: no value in Python, or one that rounding decides"
    if not math.isclose(found, right, rel_tol=1e-7, abs_tol=1e-12):
        assert by_python(tokens, every_part=True) is None, (text, found, right)
        return "intact: no value in Python, or one that rounding decides"
    return "intact: right"
