"""One real call of a user's function, which each solve begins with. It shows what the function is now.

A value is *dynamic* if it comes from the time or the state. Torch calls on dynamic values make up the
signature, which selects the compiled code. All other work stays in eager torch and autograd, and what it
passes to a dynamic call is *captured*: an input of the compiled code. So no Python state need be followed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from node_cli.compiler.escapes import ESCAPES
from node_cli.compiler.unsupported import Unsupported, traced_line

Captured = Tensor | float | int
Call = Callable[..., Any]  # Of the time and then each part of the state.


def _named(*names: str) -> frozenset[Call]:
    return frozenset(getattr(home, name) for home in (torch, Tensor) for name in names if hasattr(home, name))


_LIKE = [f"{kind}_like" for kind in ("zeros", "ones", "empty", "full", "rand", "randn")]
_NEW = [f"{prefix}{kind}" for prefix in ("", "new_") for kind in ("zeros", "ones", "empty", "full")]
# Dynamic whatever they are given: their results are often written to, or they set autograd's mode.
_ALWAYS_DYNAMIC = _named(*_LIKE, *_NEW, "clone", "rand", "randn")
_ARITHMETIC = _named(  # A number that is given to these could as well be a tensor.
    "add", "sub", "mul", "div", "true_divide", "pow", "lt", "le", "gt", "ge", "add_", "sub_", "mul_", "div_",
    "__radd__", "__rsub__", "__rmul__", "__rdiv__", "__rtruediv__", "__pow__", "__rpow__",
)  # fmt: skip
_REFUSED = ESCAPES | dict.fromkeys(_named("register_hook", "backward"), "it sets a hook, or calls backward()")
_REFUSED[torch.nn.functional.batch_norm] = "it uses batch norm, which the compiler does not have"
_WRITES = _named("__setitem__", *(name for name in dir(Tensor) if name.endswith("_") and name[0] != "_"))
_WRITING = "it writes to a tensor that it has not just made by zeros, empty or clone"
_WITH_A_DERIVATIVE = dict.fromkeys(
    _named("floor_divide", "__floordiv__"), partial(torch.div, rounding_mode="floor")
)
_PLAIN = frozenset({int, float, bool, str, type(None), type(Ellipsis), torch.dtype, torch.device, torch.Size})


class Escape(Unsupported):
    """It ends a call midway."""


class Recording(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.signature: list[Any] = []
        self.captured: list[Captured] = []
        self.static: list[tuple[Call, Sequence[Any], Any]] = []  # Each call, its arguments and its result.
        self.arguments: tuple[Any, ...] = ()
        self.results: list[Tensor] = []
        self.refusal: Unsupported | None = None
        self.dynamic: list[Tensor] = []  # Kept alive, so that their ids stay their own.
        self._numbers: dict[int, int] = {}  # Of the dynamic tensors, by id.
        self._positions: dict[int, int] = {}  # Of the captured tensors, by id.

    def run(self, call: Call, *arguments: Tensor) -> list[Tensor]:
        self._note(arguments)
        self.arguments = tuple((x.shape, x.dtype, x.device) for x in arguments)
        with self:
            results = call_traced(call, arguments)
        if self.refusal:  # A bare `except` has swallowed it.
            raise self.refusal
        described = self._describe(results, False)
        self.signature.append(described[0])
        self.results = list(described[1])
        return self.results

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (self._is_dynamic(args) or self._is_dynamic(kwargs.values()) or func in _ALWAYS_DYNAMIC):
            self.signature.append(func)
            return self._run_static(func, args, kwargs)
        if reason := _REFUSED.get(func) or (
            func in _WRITES and id(args[0]) not in self._numbers and _WRITING
        ):
            self.refusal = Escape(reason, traced_line())
            raise self.refusal
        described, args = self._describe(args, func in _ARITHMETIC)
        if kwargs:
            options, values = self._describe(kwargs.values(), False)
            described, kwargs = (described, options, *kwargs), dict(zip(kwargs, values, strict=True))
        # The flag tells a custom autograd.Function's forward from the same arithmetic outside one.
        self.signature.append((func, described, torch.is_grad_enabled()))
        result = _WITH_A_DERIVATIVE.get(func, func)(*args, **kwargs)
        self._note(result if isinstance(result, (tuple, list)) else (result,))
        return result

    def _run_static(self, func: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*args, **kwargs)
        self.static.append((func, args, result))
        return result

    def _given(self, position: int, value: Captured) -> Captured:
        return value

    def _is_dynamic(self, values: Iterable[Any]) -> bool:
        for value in values:
            if id(value) in self._numbers or (isinstance(value, (tuple, list)) and self._is_dynamic(value)):
                return True
        return False

    def _note(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor) and id(value) not in self._numbers:
                self._numbers[id(value)] = len(self.dynamic)
                self.dynamic.append(value)

    def _describe(self, values: Iterable[Any], capture_numbers: bool) -> tuple[tuple[Any, ...], list[Any]]:
        """What the signature says of these arguments, and what to call with."""
        words: list[Any] = []
        given: list[Any] = []
        for value in values:
            word: Any = self._numbers.get(id(value))
            kind = type(value)
            if word is not None:
                pass
            elif isinstance(value, Tensor) or (capture_numbers and isinstance(value, float | int)):
                word, value = self._capture(value)
            elif kind in _PLAIN:
                word = (kind, value)
            elif isinstance(value, (tuple, list)):
                inner, items = self._describe(value, False)
                word, value = (kind, inner), items if isinstance(value, list) else tuple(items)
            else:
                word = _described(value)
            words.append(word), given.append(value)  # type: ignore[func-returns-value]
        return tuple(words), given

    def _capture(self, value: Captured) -> tuple[Any, Captured]:
        position = len(self.captured)
        if isinstance(value, Tensor):
            position = self._positions.setdefault(id(value), position)
        if position == len(self.captured):
            self.captured.append(value)
        return (position, None if isinstance(value, Tensor) else type(value)), self._given(position, value)

    def key(self) -> tuple[Any, ...]:
        """Equal for two recordings if the same code computes both, given what they captured."""
        tensors = [(x.shape, x.dtype, x.device, x.layout) for x in self.captured if isinstance(x, Tensor)]
        return tuple(self.signature), tuple(tensors), self.arguments


def _described(value: Any) -> Any:
    if isinstance(value, slice):
        ends = (value.start, value.stop, value.step)
        return slice, *(end.tolist() if isinstance(end, Tensor) else end for end in ends)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    return repr(value) if type(value).__hash__ is None else (type(value), value)


class Replay(Recording):
    """Another call of a recorded function, on other values for what it captured. No static work is redone."""

    def __init__(self, original: Recording, captured: Sequence[Captured]) -> None:
        super().__init__()
        self.pending, self.given = original.static[::-1], captured

    def _run_static(self, func: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self.pending or self.pending[-1][0] != func:
            raise Unsupported(CHANGES, traced_line())
        result = self.pending.pop()[2]
        sets_a_mode = result is None and not any(isinstance(arg, Tensor) for arg in args)
        return func(*args, **kwargs) if sets_a_mode else result

    def _given(self, position: int, value: Captured) -> Captured:
        if position >= len(self.given):
            raise Unsupported(CHANGES, traced_line())
        return self.given[position]


CHANGES = "it computes something else from one call to the next, or calls code that torch cannot follow"


def call_traced(call: Call, arguments: Sequence[Tensor]) -> Any:
    return call(*arguments)  # traced_line() looks no further out than this.


def record(call: Call, t: Tensor, y: Sequence[Tensor]) -> Recording:
    """It gets new tensors, since it may also have the initial state in a closure."""
    recording = Recording()
    with torch.enable_grad():
        parts = [part.view_as(part) if part.requires_grad else part.detach().requires_grad_() for part in y]
        recording.run(call, t.detach(), *parts)
    return recording
