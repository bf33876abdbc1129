"""MathML's functions and operators, by their names there, in the language of the equations."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise

from node_cli.expressions.parser import Node
from node_cli.expressions.trees import ONE, number
from node_cli.importer import terms
from node_cli.importer.source import Source
from node_cli.importer.terms import all_of, any_of, call, compared, denied, over, times

Hoist = Callable[[Node], Node]  # Gives a part of a deep expression a name of its own.
MOST_NESTING = 30
_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_RECIPROCALS = {"csc": "sin", "sec": "cos", "cot": "tan", "csch": "sinh", "sech": "cosh", "coth": "tanh"}
_RELATIONS = {"lt": "<", "leq": "<=", "gt": ">", "geq": ">=", "eq": "==", "neq": "!="}


def _root(degree: Node, x: Node) -> Node:
    return call("sqrt", x) if degree == number(2) else terms.power(x, over(ONE, degree))


def _logarithm(base: Node, x: Node) -> Node:
    if base in (number(2), number(10)):
        return call(f"log{base.value:g}", x)
    return over(call("log", x), call("log", base))


def _power(base: Node, exponent: Node) -> Node:
    return call("exp", exponent) if base == call("exp", ONE) else terms.power(base, exponent)


def _quotient(a: Node, b: Node) -> Node:
    """Rounded toward zero."""
    ratio = over(a, b)
    return terms.where(compared("<", ratio, terms.ZERO), call("ceil", ratio), call("floor", ratio))


def _chain(op: str, *operands: Node) -> Node:
    return all_of(*(compared(op, a, b) for a, b in pairwise(operands)))


def _xor(*parts: Node) -> Node:
    return reduce(lambda a, b: any_of(all_of(a, denied(b)), all_of(denied(a), b)), parts, terms.FALSE)


def _extreme(function: str, *operands: Node) -> Node:
    return operands[0] if len(operands) == 1 else call(function, *operands)


def _reciprocal(function: str, x: Node) -> Node:
    return over(ONE, call(function, x))


def _of_reciprocal(function: str, x: Node) -> Node:
    return call(function, over(ONE, x))


# The fewest and the most arguments, and the translation.
FUNCTIONS: dict[str, tuple[int, float, Callable[..., Node]]] = {
    **{name: (1, 1, partial(call, name)) for name in ("abs", "exp", "floor", *_TRIGONOMETRIC)},
    **{f"arc{name}": (1, 1, partial(call, f"a{name}")) for name in _TRIGONOMETRIC},
    **{name: (1, 1, partial(_reciprocal, other)) for name, other in _RECIPROCALS.items()},
    **{f"arc{name}": (1, 1, partial(_of_reciprocal, f"a{other}")) for name, other in _RECIPROCALS.items()},
    **{name: (2, 2 if op == "!=" else math.inf, partial(_chain, op)) for name, op in _RELATIONS.items()},
    **{name: (1, math.inf, partial(_extreme, name)) for name in ("min", "max")},
    "ceiling": (1, 1, partial(call, "ceil")),
    "ln": (1, 1, partial(call, "log")),
    "log": (2, 2, _logarithm),
    "root": (2, 2, _root),
    "power": (2, 2, _power),
    "times": (0, math.inf, times),
    "divide": (2, 2, over),
    "quotient": (2, 2, _quotient),
    "rem": (2, 2, lambda a, b: terms.minus(a, times(b, _quotient(a, b)))),
    "and": (0, math.inf, all_of),
    "or": (0, math.inf, any_of),
    "xor": (0, math.inf, _xor),
    "not": (1, 1, denied),
    "implies": (2, 2, lambda a, b: any_of(denied(a), b)),
}


def applied(function: str, arguments: Sequence[Node], source: Source, hoist: Hoist) -> Node:
    if function == "piecewise":
        return _piecewise(arguments, hoist)
    if function == "factorial" and len(arguments) == 1:
        return _factorial(arguments[0], source)
    if function not in FUNCTIONS:
        raise source.unsupported(f"the function '{function}'", "Write it in terms of elementary functions.")
    fewest, most, translate = FUNCTIONS[function]
    if not fewest <= len(arguments) <= most:
        raise source.invalid(f"gives '{function}' {len(arguments)} argument(s)")
    return translate(*arguments)


def _piecewise(arguments: Sequence[Node], hoist: Hoist) -> Node:
    """Value, condition, value, condition, and perhaps a last value for all else."""
    result = arguments[-1] if len(arguments) % 2 else terms.UNDEFINED
    pieces = list(zip(arguments[::2], arguments[1::2], strict=False))
    for count, (value, condition) in enumerate(reversed(pieces)):
        result = terms.where(
            condition, value, hoist(result) if count and not count % MOST_NESTING else result
        )
    return result


def _factorial(x: Node, source: Source) -> Node:
    if x.op != "number" or x.value not in range(171):
        raise source.unsupported("a factorial of something other than a whole number", "Write its value.")
    return number(math.factorial(int(x.value)))
