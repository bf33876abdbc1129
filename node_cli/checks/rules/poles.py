"""non-finite: a divisor that tends to zero. An adaptive method fails before any value is infinite."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from node_cli.checks.rehearsal.operations import describe
from node_cli.checks.rules.culprit import DIVISION
from node_cli.checks.stack import Place, here
from node_cli.diagnostic import Code, Diagnostic
from node_cli.ode.site import Call, current_call
from node_cli.torch_compat import DispatchMode, internals

_SHRUNK = 1e-3


class _Divisor(NamedTuple):
    place: Place
    size: float
    row: int
    call: Call


class _Divisors(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[_Divisor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        operation, call = describe(func), current_call()
        inverts = operation.name == "pow" and isinstance(args[1], (int, float)) and args[1] < 0
        position = 0 if inverts else {"div": 1, "reciprocal": 0, "rsqrt": 0}.get(operation.name)
        if position is not None and call and isinstance(args[position], torch.Tensor):
            with internals.disable_dispatch(), internals.disable_torch_function():
                sizes = torch.atleast_1d(args[position].detach().abs())
                if sizes.numel():
                    row = int(sizes.argmin()) * len(call.trajectories) // sizes.numel()
                    self.found.append(_Divisor(here(), float(sizes.min()), row, call))
        return operation.run(*args, **(kwargs or {}))


def vanishing_divisor(first_call: Callable[[], object], last_call: Callable[[], object]) -> Diagnostic | None:
    """Compare each divisor of the field's first and last calls, and report one that has shrunk."""
    with _Divisors() as before:
        first_call()
    with _Divisors() as after:
        last_call()
    for early, late in zip(before.found, after.found, strict=False):
        if early.place == late.place and late.size < _SHRUNK * early.size:
            message = (
                f"a divisor has fallen from {early.size:.6g} to {late.size:.3g}, "
                "so the slope grows without bound and the solver cannot go on"
            )
            t, name = float(late.call.t.flat[late.row]), str(late.call.trajectories[late.row])
            found = Diagnostic(Code.NON_FINITE, message, DIVISION, "error", *late.place)
            return replace(found, operation="div", phase="forward", t=t, trajectory=name)
    return None
