"""The operations that reach C, a row each. Everything else is composed from them in rules.py."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Primitive:
    scalar: str
    vector: str | None = None  # None applies the scalar form lane by lane.
    costly: bool = False  # Worth a vector even for a few elements.


def _infix(symbol: str) -> Primitive:
    return Primitive(f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}")


def _comparison(symbol: str) -> Primitive:
    return Primitive(f"(real)({{0}} {symbol} {{1}})", f"v_truth((mask)({{0}} {symbol} {{1}}))")


_POLYNOMIAL = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")
_LIBM = ("sqrt", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erfc")
_ROUNDING = ("floor", "ceil", "trunc")
UNARY = ("neg", "abs", "round", *_POLYNOMIAL, *_LIBM, *_ROUNDING)

PRIMITIVES: dict[str, Primitive] = {
    "add": _infix("+"),
    "sub": _infix("-"),
    "mul": _infix("*"),
    "div": _infix("/"),
    "neg": Primitive("-{0}", "-{0}"),
    "abs": Primitive("fabs({0})", "v_abs({0})"),
    "round": Primitive("nearbyint({0})"),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "where": Primitive("{0} != 0 ? {1} : {2}", "v_select((mask)({0} != splat(0)), {1}, {2})"),
    **{name: Primitive(f"{name}({{0}}, {{1}})") for name in ("pow", "atan2", "fmod")},
    **{name: Primitive(f"{name}({{0}})", f"v_{name}({{0}})", costly=True) for name in _POLYNOMIAL},
    **{name: Primitive(f"{name}({{0}})") for name in (*_LIBM, *_ROUNDING)},
}


def on_vectors(op: str, args: list[str]) -> str:
    primitive = PRIMITIVES[op]
    if primitive.vector:
        return primitive.vector.format(*args)
    return f"BY_LANE({primitive.scalar.format(*(f'LANE({arg})' for arg in args))})"
