"""Solving until an event: one run finds its time, and a second one, to that time, carries the gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from node_cli.diagnostic import Code, Diagnostic
from node_cli.dropin.function import SolveError
from node_cli.dropin.program import Grid
from node_cli.dropin.solving import Parts, Solving
from node_cli.ode.solution import Status

Condition = Callable[..., Tensor]  # Of the time and the state's parts. It is above zero until the event.
_WIDENING, _FURTHEST = 1e3, 1e30  # The search begins with the request's own span.


def condition_of(event: Callable[..., Tensor], t: Tensor, y: Parts) -> Condition:
    with torch.no_grad():
        signs = event(t, *y).sign()
    return lambda t, *y: (event(t, *y) * signs).min()


def first_event(search: Solving, condition: Condition) -> tuple[float, Parts]:
    request = search.request
    with torch.no_grad():
        if condition(request.t[0].to(search.clock), *request.parts) == 0:
            return request.times[0], [part.detach() for part in request.parts]
        start, span = request.direction * request.times[0], abs(request.times[1] - request.times[0])
        while span < _FURTHEST:
            run = search.run(Grid((start, start + span)))
            found = run.solution([search.clock, *request.parts, *search.inputs], keep_tape=False)
            if found.status[0] == Status.STOPPED:
                t = request.direction * (start + float(found.end[0]))
                return t, [part[-1] for part in run.samples(found.outputs)]
            span *= _WIDENING
    fix = "Check that event_fn changes its sign along the solution, and the direction of time."
    raise SolveError(Diagnostic(Code.SOLVER_FAILED, f"There is no event by t = {start + span:.3g}.", fix))


def until(solving: Solving, t: float, state: Parts) -> tuple[Tensor, Parts]:
    """The time, and the state at the start and then. As in torchdiffeq, the gradient holds the time still."""
    request = solving.request
    start = solving.moved(request.parts, request.t[0].to(state[0]), -1) if solving.moving else request.parts
    tensors = (*start, *solving.inputs)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        samples = solving.through(sorted({request.times[0], t})[:: request.direction], start)
        state = [part + (again[-1] - again[-1].detach()) for part, again in zip(state, samples, strict=True)]
    time = request.t.new_tensor(t) + (0 * state[0].flatten()[0]).to(request.t)
    return time, [torch.stack(pair) for pair in zip(request.parts, state, strict=True)]


def following_the_event(
    slopes: Callable[..., Sequence[Tensor]], condition: Condition, t: Tensor, y: Parts
) -> tuple[Tensor, Parts]:
    """Gives both the derivative of the event's time: dt = -dg / (dg/dt), by the implicit function theorem."""
    still = t.detach().to(y[0])
    value = condition(still, *y)
    if not value.requires_grad:
        return t, y
    with torch.enable_grad():
        point = [x.detach().requires_grad_() for x in (still, *y)]
        rates = [slope.detach().reshape(part.shape) for slope, part in zip(slopes(*point), y, strict=True)]
        by_t, *by_y = torch.autograd.grad(condition(*point), point, materialize_grads=True)
    rate = by_t + sum((a * b).sum() for a, b in zip(by_y, rates, strict=True))
    shift = (value.detach() - value) / rate.where(rate != 0, torch.inf)  # A grazing event has no derivative.
    return t + shift.to(t), [part + shift * slope for part, slope in zip(y, rates, strict=True)]
