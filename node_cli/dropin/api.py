"""odeint, odeint_adjoint and odeint_event, with the signatures of torchdiffeq 0.2.5."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from node_cli.compiler.unsupported import Unsupported
from node_cli.diagnostic import DiagnosticError, suggest
from node_cli.dropin import events, fallback, short
from node_cli.dropin.defaults import ATOL, RTOL, in_force, stand_in
from node_cli.dropin.recording import Call
from node_cli.dropin.request import FIXED, Request, State, read_request
from node_cli.dropin.sites import Site, Subject, site_of
from node_cli.dropin.solving import Solving
from node_cli.ode.site import outside_calls
from node_cli.tensors import is_out_of_memory

Function = Callable[[Tensor, Any], Any]
Options = Mapping[str, Any] | None
_ENGINES = ("auto", "native", "torchdiffeq")


def odeint(
    func: Function,
    y0: State,
    t: Tensor,
    *,
    rtol: Any = RTOL,
    atol: Any = ATOL,
    method: str | None = None,
    options: Options = None,
    event_fn: Function | None = None,
) -> Any:
    """Solves dy/dt = func(t, y) from y(t[0]) = y0, and gives y at each time along a new first axis.

    With `event_fn`, it gives the first time at which that is zero, and y at t[0] and then. Beside
    torchdiffeq's methods it has "tsit5", "stiff" and "auto". `options={"engine": "native"}` refuses any
    fallback. In a module that node-train trains, what is not written in the call is the job's.
    """
    return _solve(func, y0, t, rtol, atol, method, options, event_fn, None)


def odeint_adjoint(
    func: Function,
    y0: State,
    t: Tensor,
    *,
    rtol: Any = RTOL,
    atol: Any = ATOL,
    method: str | None = None,
    options: Options = None,
    event_fn: Function | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: Options = None,
    adjoint_params: Iterable[Tensor] | None = None,
) -> Any:
    """`odeint` in little memory: it keeps checkpoints, and solves again from them in the backward pass."""
    adjoint = {
        "adjoint_rtol": adjoint_rtol,
        "adjoint_atol": adjoint_atol,
        "adjoint_method": adjoint_method,
        "adjoint_options": adjoint_options,
        "adjoint_params": None if adjoint_params is None else tuple(adjoint_params),
    }
    return _solve(func, y0, t, rtol, atol, method, options, event_fn, adjoint)


def odeint_event(
    func: Function,
    y0: State,
    t0: Tensor,
    *,
    event_fn: Function,
    reverse_time: bool = False,
    odeint_interface: Callable[..., Any] = odeint,
    **kwargs: Any,
) -> tuple[Tensor, State]:
    """Solves until `event_fn` is zero. The time and the state that it gives have their full gradients."""
    start, is_tuple = t0.reshape(-1), isinstance(y0, tuple)
    t = torch.cat([start, start.detach() + (-1.0 if reverse_time else 1.0)])
    time, solution = odeint_interface(func, y0, t, event_fn=event_fn, **kwargs)
    first, samples = (y0, solution) if isinstance(y0, tuple) else ((y0,), (solution,))
    condition = events.condition_of(_on_parts(event_fn, is_tuple), t[0].to(first[0]), first)
    last = [part[-1] for part in samples]
    time, state = events.following_the_event(_slopes(func, is_tuple), condition, time, last)
    parts = tuple(torch.cat([part[:-1], end[None]]) for part, end in zip(samples, state, strict=True))
    return time, parts if is_tuple else parts[0]


def _solve(
    func: Function, y0: State, t: Tensor, rtol: Any, atol: Any, method: str | None, options: Options,
    event_fn: Function | None, adjoint: dict[str, Any] | None,
) -> Any:  # fmt: skip
    defaults, solve = in_force(), stand_in.get()
    if defaults is not None:
        rtol, atol, method, options = defaults.filled(rtol, atol, method, options or {})
    elif solve is None:
        return _by_any_engine(func, y0, t, rtol, atol, method, options, event_fn, adjoint, False)
    with outside_calls():  # The checks on a module's own operations are not for the solver's.
        if solve is not None:
            return solve(func, y0, t, rtol=rtol, atol=atol, method=method, options=options, event_fn=event_fn)
        checkpoints = defaults is not None and defaults.checkpoints
        return _by_any_engine(func, y0, t, rtol, atol, method, options, event_fn, adjoint, checkpoints)


def _by_any_engine(
    func: Function, y0: State, t: Tensor, rtol: Any, atol: Any, method: str | None, options: Options,
    event_fn: Function | None, adjoint: dict[str, Any] | None, checkpoints: bool,
) -> Any:  # fmt: skip
    site, theirs = site_of(func), None if options is None else dict(options)
    if (engine := theirs.pop("engine", "auto") if theirs else "auto") not in _ENGINES:
        raise ValueError(f"Unknown engine {engine!r}. {suggest(str(engine), _ENGINES)}")
    try:
        if engine == "torchdiffeq":
            raise Unsupported("the option engine says so")
        request = read_request(func, y0, t, rtol, atol, method, theirs or {})
        request.insist, request.checkpoints = engine == "native", checkpoints
        return _compiled(site, request, func, isinstance(y0, tuple), event_fn, adjoint)
    except Unsupported as unsupported:
        reason = unsupported
    if engine == "native":
        raise fallback.refusal(reason, 'Change it, or use the engine "auto" to let torchdiffeq solve it.')
    import torchdiffeq

    solve = torchdiffeq.odeint if adjoint is None else torchdiffeq.odeint_adjoint
    arguments = {"rtol": rtol, "atol": atol, "options": theirs, "event_fn": event_fn, **(adjoint or {})}
    found = solve(func, y0, t, method=fallback.their_method(method, reason), **arguments)
    if engine == "auto":  # Only now, since bad arguments should give torchdiffeq's error and nothing else.
        fallback.warn(site, reason, method)
    if adjoint is None:
        fallback.note_backprop()
    return found


def _compiled(
    site: Site, request: Request, func: Function, is_tuple: bool, event_fn: Function | None,
    adjoint: dict[str, Any] | None,
) -> Any:  # fmt: skip
    if adjoint is not None:
        _take_adjoint_settings(request, func, adjoint)
    if event_fn is not None and (request.name in FIXED or len(request.times) != 2):
        raise Unsupported("it looks for an event with fixed steps")
    slopes = _slopes(func, is_tuple)
    if short.is_short(request) and (samples := short.stepped(request, slopes)):
        return tuple(samples) if is_tuple else samples[0]
    t = request.t[0].to(request.parts[0])
    solving = _solving(site, request, Subject(func, slopes, t, request.parts))
    if adjoint is not None:
        _take_adjoint_parameters(solving, func, adjoint["adjoint_params"])
    if event_fn is None:
        samples = solving.samples(func)
        return tuple(samples) if is_tuple else samples[0]
    condition = events.condition_of(_on_parts(event_fn, is_tuple), t, request.parts)
    both = Subject(func, lambda t, *y: [*slopes(t, *y), condition(t, *y)], t, request.parts, has_event=True)
    time, samples = events.until(solving, *events.first_event(_solving(site, request, both), condition))
    return time, tuple(samples) if is_tuple else samples[0]


def _solving(site: Site, request: Request, subject: Subject) -> Solving:
    try:
        return Solving(request, site.prepare(subject), fallback.SecondDerivative(site, request))
    except Exception as error:  # If the fault is the function's own, torchdiffeq will show it.
        if is_out_of_memory(error) or isinstance(error, DiagnosticError):
            raise
        raise Unsupported(f"tracing it raised {type(error).__name__}: {error}".splitlines()[0]) from None


def _on_parts(function: Function, is_tuple: bool) -> Call:
    return (lambda t, *y: function(t, y)) if is_tuple else function


def _slopes(func: Function, is_tuple: bool) -> Callable[..., Sequence[Tensor]]:
    return (lambda t, *y: list(func(t, y))) if is_tuple else (lambda t, y: [func(t, y)])


def _take_adjoint_settings(request: Request, func: Function, adjoint: dict[str, Any]) -> None:
    """The gradient is that of the steps taken, so they must meet the adjoint's tolerances too."""
    if adjoint["adjoint_params"] is None and not isinstance(func, nn.Module):
        raise Unsupported("it is no module, and has no adjoint_params")
    for key, value in (adjoint["adjoint_options"] or {}).items():
        own = "seminorm" if key == "norm" else request.options.get(key)
        if value is not own and (isinstance(value, Tensor) or value != own):
            raise Unsupported(f"its adjoint has an option {key} of its own")
    if adjoint["adjoint_method"] not in (None, request.name):
        raise Unsupported("its adjoint has a method of its own")
    request.checkpoints = True
    for name in ("rtol", "atol"):
        own, given = getattr(request, name), adjoint[f"adjoint_{name}"]
        if isinstance(own, float | int) and isinstance(given, float | int):
            setattr(request, name, min(own, given))


def _take_adjoint_parameters(solving: Solving, func: Any, given: Sequence[Tensor] | None) -> None:
    """As in torchdiffeq, even an unused one gets a gradient; and if they are listed, no other leaf does."""
    if given is not None:
        listed = set(map(id, given))
        solving.inputs = [x if id(x) in listed or not x.is_leaf else x.detach() for x in solving.inputs]
    used = set(map(id, solving.inputs))
    parameters = func.parameters() if given is None else given
    solving.unused = [x for x in parameters if x.requires_grad and id(x) not in used]
