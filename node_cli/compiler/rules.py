"""A rule for each ATen operation that computes. Arguments are as in its schema, with tensors as Syms.

A reduction's result may keep its reduced axes: the tracer reshapes it to match torch's result.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from node_cli.compiler.convolution import convolution, convolution_backward
from node_cli.compiler.elementwise import SHORTEST_ROW
from node_cli.compiler.primitives import UNARY
from node_cli.compiler.symbolic import Dims, Sym
from node_cli.compiler.unsupported import Unsupported

Rule = Callable[..., Any]
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _unary(op: str, x: Sym) -> Sym:
    return x.apply(op)


exp, log, sqrt, tanh = (partial(_unary, name) for name in ("exp", "log", "sqrt", "tanh"))


def _sigmoid(x: Sym) -> Sym:
    return 1 / (1 + exp(-x))


def _sign(x: Sym) -> Sym:
    return (x > 0) - (x < 0)


def _power(x: Any, exponent: Any) -> Sym:
    if not isinstance(x, Sym):
        return exponent.lift(x).apply("pow", exponent)  # type: ignore[no-any-return]
    if isinstance(exponent, Sym) or not (exponent in (0.5, -0.5) or exponent in range(-4, 9)):
        return x.apply("pow", exponent)
    if exponent < 0:
        return 1 / _power(x, -exponent)
    return sqrt(x) if exponent == 0.5 else reduce(operator.mul, [x] * int(exponent), x.lift(1))


def _lifted(a: Any, b: Any) -> tuple[Sym, Sym]:
    """Either may be a plain number."""
    return (a, a.lift(b)) if isinstance(a, Sym) else (b.lift(a), b)


def _divide(dividend: Any, divisor: Any, rounding_mode: str | None = None) -> Sym:
    a, b = _lifted(dividend, divisor)
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    quotient = a.apply("div", b)
    return quotient if rounding_mode is None else quotient.apply(rounding_mode)


def _floor_divide(a: Sym, b: Sym) -> Sym:
    """Python's `//`, which floors the exact quotient: 1 // 0.1 is 9, though 1 / 0.1 rounds to 10."""
    rest = a.apply("fmod", b)
    quotient = (a - rest) / b - _differ_in_sign(rest, b)
    whole = quotient.apply("floor")
    return b.eq(0).choose(a / b, whole + (quotient - whole > 0.5))


def _remainder(dividend: Any, divisor: Any) -> Sym:
    a, b = _lifted(dividend, divisor)
    rest = a.apply("fmod", b)
    return _differ_in_sign(rest, b).choose(rest + b, rest)


def _differ_in_sign(rest: Sym, divisor: Sym) -> Sym:
    """Not by their product, which may underflow."""
    return (divisor < 0).choose(rest > 0, rest < 0)


def _hypot(a: Sym, b: Sym) -> Sym:
    """Scaled, so that the squares neither overflow nor underflow."""
    size = a.apply("abs").maximum(b.apply("abs"))
    return size.eq(0).choose(0, size * sqrt((a / size) * (a / size) + (b / size) * (b / size)))


def _clamp(x: Sym, min: Any = None, max: Any = None) -> Sym:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _softplus(x: Sym, beta: float = 1, threshold: float = 20) -> Sym:
    return (x * beta > threshold).choose(x, exp(x * beta).apply("log1p") / beta)


def _normal_cdf(x: Sym) -> Sym:
    return 0.5 + 0.5 * (x * math.sqrt(0.5)).apply("erf")


def _gelu_tanh(x: Sym) -> Sym:
    return tanh(_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x))


def _gelu(x: Sym, approximate: str = "none") -> Sym:
    return x * (_normal_cdf(x) if approximate == "none" else 0.5 + 0.5 * _gelu_tanh(x))


def _gelu_backward(g: Sym, x: Sym, approximate: str = "none") -> Sym:
    if approximate == "none":
        return g * (_normal_cdf(x) + x * exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))
    inner = _gelu_tanh(x)
    return g * 0.5 * (1 + inner + x * (1 - inner * inner) * _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x * x))


def _elu(x: Sym, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Sym:
    return (x > 0).choose(x * scale, (x * input_scale).apply("expm1") * (alpha * scale))


def _elu_backward(g: Sym, alpha: float, scale: float, input_scale: float, is_result: bool, x: Sym) -> Sym:
    below = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return g * (x > 0).choose(scale, below * input_scale)


def _mish_backward(g: Sym, x: Sym) -> Sym:
    gate = tanh(_softplus(x))
    return g * (gate + x * _sigmoid(x) * (1 - gate * gate))


def _glu_backward(g: Sym, x: Sym, dim: int) -> Sym:
    value, gate = _halves(x, dim)
    gate = _sigmoid(gate)
    return x.stack([*(g * gate).unbind(dim), *(g * value * gate * (1 - gate)).unbind(dim)], dim)


def _halves(x: Sym, dim: int) -> tuple[Sym, Sym]:
    parts = x.unbind(dim)
    return x.stack(parts[: len(parts) // 2], dim), x.stack(parts[len(parts) // 2 :], dim)


def _log_softmax(x: Sym, dim: Dims, *_: Any) -> Sym:
    shifted = x - x.fold(dim, Sym.maximum)
    return shifted - log(exp(shifted).sum(dim))


def _logsumexp(x: Sym, dim: Dims, *_: Any) -> Sym:
    largest = x.fold(dim, Sym.maximum)
    return largest + log(exp(x - largest).sum(dim))


def _variance(x: Sym, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Sym:
    centred = x - x.mean(dim)
    return (centred * centred).sum(dim) / (x.count(dim) - (1 if correction is None else correction))


def _norm(x: Sym, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Sym:
    if math.isinf(ord):
        return x.apply("abs").fold(dim, Sym.maximum if ord > 0 else Sym.minimum)
    if ord == 0:
        return x.ne(0).sum(dim)
    return _power(_power(x if ord == 2 else x.apply("abs"), ord).sum(dim), 1 / ord)


def _extreme(pick: Callable[[Sym, Sym], Sym], x: Sym, dim: Any = None, keepdim: bool = False) -> Any:
    """max and min: of two tensors, of all elements, or along an axis with the first position."""
    if isinstance(dim, Sym):
        return pick(x, dim)
    best = x.fold(dim, pick)
    if dim is None:
        return best
    last = x.count(dim) - 1
    return best, x.eq(best).choose(x.positions(dim), last).fold(dim, Sym.minimum)


def _layer_norm(x: Sym, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Sym, ...]:
    dims = range(-len(shape), 0)
    mean, inverse = x.mean(dims), 1 / sqrt(_variance(x, dims, 0) + eps)
    return (x - mean) * inverse * (1 if weight is None else weight) + (bias or 0), mean, inverse


def _layer_norm_backward(
    g: Sym, x: Sym, shape: Sequence[int], mean: Sym, inverse: Sym, weight: Any, *_: Any
) -> tuple[Sym, ...]:
    dims, leading = range(-len(shape), 0), range(len(x.shape) - len(shape))
    normal, scaled = (x - mean) * inverse, g * (1 if weight is None else weight)
    grad_x = (scaled - scaled.mean(dims) - normal * (scaled * normal).mean(dims)) * inverse
    return (grad_x, (g * normal).sum(leading), g.sum(leading)) if leading else (grad_x, g * normal, g)


def _group_norm(
    x: Sym, weight: Any, bias: Any, batch: int, channels: int, _: int, groups: int, eps: float
) -> tuple[Sym, ...]:
    normal, mean, inverse = _layer_norm(x.reshape(batch, groups, -1), [0], None, None, eps)
    scaled = normal.reshape(batch, channels, -1) * (1 if weight is None else weight[:, None])
    return scaled + (0 if bias is None else bias[:, None]), mean, inverse


def _group_norm_backward(
    g: Sym,
    x: Sym,
    mean: Sym,
    inverse: Sym,
    weight: Any,
    batch: int,
    channels: int,
    _: int,
    groups: int,
    *__: Any,
) -> tuple[Sym, ...]:
    g, x = g.reshape(batch, channels, -1), x.reshape(batch, groups, -1)
    mean, inverse = mean.reshape(batch, groups, 1), inverse.reshape(batch, groups, 1)
    scaled = (g * (1 if weight is None else weight[:, None])).reshape(*x.shape)
    normal = ((x - mean) * inverse).reshape(*g.shape)
    return (
        _layer_norm_backward(scaled, x, [0], mean, inverse, None)[0],
        (g * normal).sum([0, 2]),
        g.sum([0, 2]),
    )


def _cross(a: Sym, b: Sym, dim: int = -1) -> Sym:
    u, v = a.unbind(dim), b.unbind(dim)
    return a.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], dim)


def _addmm(bias: Sym, a: Sym, b: Sym, beta: float = 1, alpha: float = 1) -> Sym:
    start = bias * beta if beta else 0
    return a.matmul(b, start) if alpha == 1 else a.matmul(b) * alpha + start


def _bmm(a: Sym, b: Sym) -> Sym:
    if (a.slots == a.slots[:1]).all():  # One matrix for the whole batch, as matmul expands it.
        product = a[0].matmul(b.transpose(1, 0, 2).reshape(b.shape[1], -1))
        return product.reshape(a.shape[1], len(b.slots), -1).transpose(1, 0, 2)
    if (b.slots == b.slots[:1]).all():
        return a.reshape(-1, a.shape[2]).matmul(b[0]).reshape(*a.shape[:2], -1)
    if len(a.slots) >= SHORTEST_ROW:  # A small matrix at each point.
        return (a[..., None] * b[:, None]).sum(2)[:, :, 0]
    return a.stack([left.matmul(right) for left, right in zip(a.unbind(0), b.unbind(0), strict=True)], 0)


def _round(x: Sym, decimals: int = 0) -> Sym:
    if decimals:
        raise Unsupported("it rounds to decimals")
    return x.apply("round")


_ARITHMETIC: dict[str, Rule] = {
    **{name: partial(_unary, name) for name in UNARY},
    "round": _round,
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": _remainder,
    "fmod": lambda a, b: a.apply("fmod", b),
    "pow": _power,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "atan2": lambda a, b: a.apply("atan2", b),
    "hypot": _hypot,
    "sign": _sign,
    "sgn": _sign,
    "maximum": Sym.maximum,
    "minimum": Sym.minimum,
    "clamp": _clamp,
    "clamp_min": Sym.maximum,
    "clamp_max": Sym.minimum,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "heaviside": lambda x, at_zero: x.eq(0).choose(at_zero, x > 0),
    "fill": Sym.lift,
    "zero": lambda x: x.lift(0),
}

_LOGIC: dict[str, Rule] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Sym.eq,
    "ne": Sym.ne,
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: x.apply("abs").eq(math.inf),
    "where": Sym.choose,
    "masked_fill": lambda x, mask, value: mask.choose(value, x),
    "logical_not": lambda x: x.eq(0),
    "logical_and": lambda a, b: a.choose(a.lift(b).ne(0), 0),
    "logical_or": lambda a, b: a.choose(1, a.lift(b).ne(0)),
    "logical_xor": lambda a, b: a.ne(0).ne(a.lift(b).ne(0)),
}

_ACTIVATIONS: dict[str, Rule] = {
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "relu": lambda x: x.maximum(0),
    "threshold": lambda x, threshold, value: (x <= threshold).choose(value, x),
    "threshold_backward": lambda g, x, threshold: (x <= threshold).choose(0, g),
    "leaky_relu": lambda x, slope=0.01: (x > 0).choose(x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, is_result: (x > 0).choose(g, g * slope),
    "_prelu_kernel": lambda x, slope: (x > 0).choose(x, x * slope),
    "_prelu_kernel_backward": lambda g, x, slope: ((x > 0).choose(g, g * slope), (x > 0).choose(0, g * x)),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardtanh_backward": lambda g, x, low, high: (x <= low).choose(0, (x >= high).choose(0, g)),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardsigmoid_backward": lambda g, x: (x.apply("abs") < 3).choose(g / 6, 0),
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "hardswish_backward": lambda g, x: (x <= -3).choose(0, (x < 3).choose(g * (x / 3 + 0.5), g)),
    "softplus": _softplus,
    "softplus_backward": lambda g, x, beta, threshold: (x * beta > threshold).choose(
        g, g * _sigmoid(x * beta)
    ),
    "log_sigmoid_forward": lambda x: (x.minimum(0) - exp(-x.apply("abs")).apply("log1p"), x),
    "log_sigmoid_backward": lambda g, x, _: g * _sigmoid(-x),
    "silu": lambda x: x * _sigmoid(x),
    "silu_backward": lambda g, x: g * _sigmoid(x) * (1 + x * (1 - _sigmoid(x))),
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "elu_backward": _elu_backward,
    "mish": lambda x: x * tanh(_softplus(x)),
    "mish_backward": _mish_backward,
    "glu": lambda x, dim=-1: _halves(x, dim)[0] * _sigmoid(_halves(x, dim)[1]),
    "glu_backward": _glu_backward,
    "_softmax": lambda x, dim, _: exp(_log_softmax(x, dim)),
    "_softmax_backward_data": lambda g, y, dim, _: y * (g - (g * y).sum(dim)),
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda g, y, dim, _: g - exp(y) * g.sum(dim),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm_backward,
}

_REDUCTIONS: dict[str, Rule] = {
    "sum": lambda x, dim=None, *_, **__: x.sum(dim),
    "mean": lambda x, dim=None, *_, **__: x.mean(dim),
    "prod": lambda x, dim=None, *_, **__: x.fold(dim, operator.mul),
    "amax": lambda x, dim=None, *_: x.fold(dim, Sym.maximum),
    "amin": lambda x, dim=None, *_: x.fold(dim, Sym.minimum),
    "max": partial(_extreme, Sym.maximum),
    "min": partial(_extreme, Sym.minimum),
    "any": lambda x, dim=None, *_: x.ne(0).sum(dim) > 0,
    "all": lambda x, dim=None, *_: x.eq(0).sum(dim).eq(0),
    "var": _variance,
    "std": lambda *args, **kwargs: sqrt(_variance(*args, **kwargs)),
    "linalg_vector_norm": _norm,
    "logsumexp": _logsumexp,
    "cumsum": lambda x, dim, **_: x.scan(dim, operator.add),
    "cumprod": lambda x, dim, **_: x.scan(dim, operator.mul),
}

_PRODUCTS: dict[str, Rule] = {
    "mm": Sym.matmul,
    "addmm": _addmm,
    "bmm": _bmm,
    "baddbmm": lambda bias, a, b, beta=1, alpha=1: _bmm(a, b) * alpha + (bias * beta if beta else 0),
    "mv": lambda a, x: a.matmul(x[:, None]),
    "addmv": lambda bias, a, x, **factors: _addmm(bias[..., None], a, x[:, None], **factors),
    **dict.fromkeys(("dot", "vdot"), lambda a, b: (a * b).sum(0)),
    "linalg_cross": _cross,
    "convolution": convolution,
    "convolution_backward": convolution_backward,
}

RULES = _ARITHMETIC | _LOGIC | _ACTIVATIONS | _REDUCTIONS | _PRODUCTS

# Used in place of RULES when the result is boolean.
BOOLEAN_RULES: dict[str, Rule] = {
    "bitwise_not": _LOGIC["logical_not"],
    "bitwise_and": _LOGIC["logical_and"],
    "bitwise_or": _LOGIC["logical_or"],
    "bitwise_xor": _LOGIC["logical_xor"],
    "add": _LOGIC["logical_or"],
}
