"""torchdiffeq's arguments as a Method and times. What is odd is refused, for torchdiffeq to judge."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import lt
from typing import Any

import torch
from torch import Tensor

from node_cli.compiler.unsupported import Unsupported
from node_cli.dropin.layout import Layout
from node_cli.dropin.resting import rests
from node_cli.engines.native.engine import runs_on
from node_cli.ode.method import Method, Perturbs, Sensitivity
from node_cli.torch_compat import MissingTorchName, internals, require

State = Tensor | tuple[Tensor, ...]
FIXED = {"euler": "euler", "midpoint": "midpoint", "heun2": "heun", "rk4": "rk4"}
ADAPTIVE = {name: name for name in ("dopri5", "dopri8", "bosh3", "tsit5", "stiff", "auto")}
NEAREST_OF_THEIRS = {"tsit5": "dopri5", "auto": "dopri5"}
NEEDS = ("transforms_active", "dual_level", "graph_is_kept")  # Of torch's private names.
_CALLBACKS = frozenset(
    f"callback_{name}{way}" for name in ("step", "accept_step", "reject_step") for way in ("", "_adjoint")
)
# The options that the compiled solver takes, and the defaults of some others.
_FIXED_OPTIONS, _ADAPTIVE_OPTIONS = {"step_size", "grid_constructor"}, {"max_step", "max_num_steps", "dtype"}
_DEFAULTS = {
    "interp": "linear", "perturb": False, "min_step": 0, "first_step": None, "step_t": None, "jump_t": None,
    "safety": 0.9, "ifactor": 10, "dfactor": 0.2,
}  # fmt: skip


@dataclass(slots=True)
class Request:
    parts: tuple[Tensor, ...]
    t: Tensor
    times: list[float]
    name: str  # Of the method, as torchdiffeq knows it.
    rtol: Any
    atol: Any
    options: Mapping[str, Any]
    checkpoints: bool = False
    insist: bool = False  # On compiled code.

    @property
    def direction(self) -> int:
        return -1 if self.times[-1] < self.times[0] else 1

    @property
    def sensitivity(self) -> Sensitivity:
        return Sensitivity.CHECKPOINT if self.checkpoints else Sensitivity.BACKPROP

    def fixed_method(self) -> Method:
        return _method(name=FIXED[self.name], sensitivity=self.sensitivity, three_eighths=True)

    def method(self, layout: Layout, slopes: Sequence[Tensor]) -> Method:
        """`slopes` are those at the start."""
        if self.name in FIXED:
            return self.fixed_method()
        # torchdiffeq holds each part of a tuple to the tolerance. A norm over all of them needs this margin.
        margin = math.sqrt(min(layout.state_widths) / sum(layout.state_widths))
        rtols, atols = (self._by_state(tolerance, layout) for tolerance in (self.rtol, self.atol))
        steps = self.options.get("max_num_steps")  # From one time to the next.
        may_rest = self._may_rest(slopes, max(atols) / (min(rtols) or 1))
        return _method(
            name=self.name,
            sensitivity=self.sensitivity,
            rtol=margin * min(rtols),
            atol=margin * (atols[0] if len(atols) == 1 else 1.0),
            sizes=atols if len(atols) > 1 else (),
            max_step=float(self.options.get("max_step", math.inf)),
            max_steps=None if steps is None else int(steps) * max(1, len(self.times) - 1),
            perturbs=Perturbs.DERIVATIVES if may_rest else Perturbs.NEVER,
        )

    def _may_rest(self, slopes: Sequence[Tensor], least_size: float) -> bool:
        span, pairs = abs(self.times[-1] - self.times[0]), zip(self.parts, slopes, strict=False)
        return torch.is_grad_enabled() and any(rests(y, slope, span, least_size) for y, slope in pairs)

    def _by_state(self, tolerance: Any, layout: Layout) -> tuple[float, ...]:
        """One for all, or one for each of a row's states."""
        if isinstance(tolerance, float | int):
            return (tolerance,)
        each = [tolerance] * len(self.parts)
        if len(self.parts) > 1 and torch.as_tensor(tolerance).dim():
            each = list(tolerance)
        pairs = zip(each, self.parts, strict=True)
        spread = [torch.as_tensor(x, dtype=torch.float64).cpu().expand(part.shape) for x, part in pairs]
        return tuple(layout.joined(spread).amin(0).tolist())


_method = lru_cache(64)(Method)


def read_request(
    func: Any, y0: State, t: Tensor, rtol: Any, atol: Any, name: str | None, options: Mapping[str, Any]
) -> Request:
    name, parts = name or "dopri5", y0 if isinstance(y0, tuple) else (y0,)
    if name not in ADAPTIVE and name not in FIXED:
        raise Unsupported(f"the method {name} is torchdiffeq's own")
    if options:
        _check_options(options, _FIXED_OPTIONS if name in FIXED else _ADAPTIVE_OPTIONS)
    _check_state(parts), _check_context(parts[0])  # type: ignore[func-returns-value]
    if callbacks := _callbacks_of(func):
        raise Unsupported(f"it has a {min(callbacks)}")
    if any(isinstance(x, Tensor) and x.requires_grad for x in (rtol, atol)):
        raise Unsupported("a tolerance requires a gradient")
    return Request(parts, t, _times(t), name, rtol, atol, options)


def _callbacks_of(func: Any) -> frozenset[str]:
    """Without `getattr`, which is slow to fail on a module."""
    kind: Any = type(func)
    return _callbacks_of_class(kind).union(_CALLBACKS & getattr(func, "__dict__", {}).keys())


@lru_cache(256)
def _callbacks_of_class(kind: type) -> frozenset[str]:
    return frozenset(name for name in _CALLBACKS if hasattr(kind, name))


def _check_options(options: Mapping[str, Any], taken: set[str]) -> None:
    for key, value in options.items():
        is_default = key in _DEFAULTS and not isinstance(value, Tensor) and value == _DEFAULTS[key]
        if key not in taken and not is_default:
            raise Unsupported(f"the option {key} is torchdiffeq's own")


def _check_state(parts: Sequence[Tensor]) -> None:
    if not (parts and all(isinstance(part, Tensor) and part.numel() for part in parts)):
        raise Unsupported("the state is not made of tensors with elements")
    first = parts[0]
    if first.dtype not in (torch.float32, torch.float64) or any(x.dtype != first.dtype for x in parts):
        raise Unsupported("the state is not all in float32, or all in float64")
    if not runs_on(first) or first.layout != torch.strided:
        raise Unsupported("the state is not a dense tensor on the CPU or on CUDA")


def _check_context(like: Tensor) -> None:
    try:
        require(NEEDS)
    except MissingTorchName as missing:
        raise Unsupported(str(missing)) from None
    if internals.transforms_active() or internals.dual_level() >= 0:
        raise Unsupported("it is called inside vmap, forward-mode AD or another transform")
    if torch.is_autocast_enabled(like.device.type) or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise Unsupported("it is called under autocast or jit.trace")


def _times(t: Tensor) -> list[float]:
    if not (isinstance(t, Tensor) and t.dim() == 1 and t.is_floating_point() and len(t)):
        raise Unsupported("t is not a vector of reals")
    times: list[float] = t.tolist()
    rising = times if times[0] <= times[-1] else times[::-1]
    if not (all(map(lt, rising, rising[1:])) and math.isfinite(rising[-1] - rising[0])):
        raise Unsupported("t neither rises nor falls throughout")
    return times
