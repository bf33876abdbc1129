"""non-finite: the first operation whose NaN or infinity reached a result, a loss or a gradient.

A storage that holds such a value carries a Culprit, and passes it to each non-finite result computed from it.
It is reported only on reaching a model function's result, a loss or a gradient, so a value that `where` or a
mask discards is not reported.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from node_cli.checks.rehearsal.backward import current_phase
from node_cli.checks.rehearsal.operations import Operation, describe
from node_cli.checks.rehearsal.tags import has_values, storage_of, tensors_in, unwrap
from node_cli.checks.rules.culprit import Culprit, Site, explain_culprit, saved_operands, value_at
from node_cli.checks.stack import blamed_frame, outward, place_of
from node_cli.diagnostic import Diagnostic
from node_cli.ode import site
from node_cli.torch_compat import BACKWARD_ENTRY, DispatchMode, internals

_UNINITIALISED = ("empty", "new_empty")


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the block's operations from all modes and from torch.func transforms."""
    with internals.disable_dispatch(), internals.disable_torch_function(), internals.disable_functorch():
        yield


def _is_non_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()) or not has_values(tensor):
        return False
    values = tensor.detach()
    # A sum is the quicker test, but it can overflow by itself.
    return not math.isfinite(abs(values.sum().item())) and not bool(values.isfinite().all())


def _culprit_of(tensor: Tensor) -> Culprit | None:
    return getattr(storage_of(tensor), "non_finite_culprit", None)


class NonFiniteWatch(DispatchMode):
    """Traces non-finite values through every operation. It is slow, so it is used only in a replay.

    An adaptive solver's rejected steps may overflow harmlessly, so `findings` holds both the first culprit
    and the last one at another place.
    """

    def __init__(self) -> None:
        super().__init__()
        self.findings: list[Diagnostic] = []
        self._sites: dict[int, Site] = {}  # By the sequence number of the autograd node made there.
        self._entries: list[ExitStack] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(internals.intercept_backward(self._run_backward))
            # A GPU's own thread for the backward pass has neither the caller's frames nor its nodes' numbers.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            site.observers.append(self._finish_call)
            stack.callback(site.observers.remove, self._finish_call)
            super().__enter__()
            self._entries.append(stack.pop_all())
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._entries.pop().close()
        if not self._entries:
            self._sites.clear()

    def blame(self, *results: Any, call: site.Call | None = None) -> None:
        """Report the culprits of those of these tensors that are not finite."""
        with unobserved():
            for tensor in map(unwrap, tensors_in(results)):
                if _is_non_finite(tensor) and (culprit := _culprit_of(tensor)) and not culprit.reported:
                    culprit.reported = True
                    self._keep(explain_culprit(culprit.seen_in(tensor, call)))

    def _keep(self, finding: Diagnostic) -> None:
        if not self.findings:
            self.findings.append(finding)
        elif (finding.place, finding.operation) != (self.findings[0].place, self.findings[0].operation):
            self.findings[1:] = [finding]

    def _finish_call(self, call: site.Call) -> None:
        self.blame(call.result, call=call)

    def _run_backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        # A gradient taken inside a model function is checked through that function's result.
        outermost = site.current_call() is None
        if outermost:
            self.blame(roots)
        gradients = run(roots, *args, **kwargs)
        if outermost:
            self.blame(gradients)
        return gradients

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operation, kwargs = describe(func), kwargs or {}
        node = internals.current_node()
        if node is not None and node.name().endswith("AccumulateGrad"):
            self.blame(args)
        self._note_site(operation, node)
        with internals.disable_torch_function():
            if operation.is_view or operation.name.startswith(_UNINITIALISED):
                return operation.run(*args, **kwargs)
            operands = list(args)
            if operation.writes_first and isinstance(args[0], Tensor):
                operands[0] = self._snapshot(args[0])
            result = operation.run(*args, **kwargs)
        with unobserved():
            for tensor in filter(_is_non_finite, tensors_in((result,))):
                storage_of(tensor).non_finite_culprit = self._trace(operation, operands, tensor, node)
        return result

    def _snapshot(self, tensor: Tensor) -> Tensor:
        with unobserved():
            copy = tensor.detach().clone()
            storage_of(copy).non_finite_culprit = _culprit_of(tensor)
            return copy

    def _note_site(self, operation: Operation, node: Any) -> None:
        """Record the site under the newest autograd node, which is this operation's if it has one."""
        number = internals.next_sequence_number() - 1
        if number not in self._sites:
            self._sites[number] = self._site(operation, node)

    def _site(self, operation: Operation, node: Any) -> Site:
        """Where an operation is in the source. A derivative takes the place of its forward operation."""
        frame = blamed_frame()
        forward = self._sites.get(internals.sequence_number_of(node)) if node is not None else None
        if forward and _called_by_autograd(frame):
            return replace(forward, derivative=True)
        call = site.current_call()
        if call is None and forward:  # The `backward` of a custom Function, or a hook.
            return replace(forward, place=place_of(frame), operation=operation.name)
        times, names = (call.t.reshape(-1), call.trajectories) if call else (None, ())
        return Site(place_of(frame), operation.name, times, names)

    def _trace(self, operation: Operation, operands: list[Any], result: Tensor, node: Any) -> Culprit | None:
        """The culprit of a non-finite result: that of a non-finite operand, or else this operation."""
        if operation.name in ("copy", "fill"):
            operands = operands[1:]
        element = tuple((~result.isfinite()).nonzero()[0].tolist())
        if operation.name == "where":
            operands = [operands[1] if value_at(operands[0], result, element) else operands[2]]
        tensors = tensors_in(operands)
        if operation.is_pointwise:
            non_finite = [x for x in tensors if not math.isfinite(abs(value_at(x, result, element)))]
        else:
            non_finite = list(filter(_is_non_finite, tensors))
        if non_finite:
            inherited = next(filter(None, map(_culprit_of, non_finite)), None)
            return inherited.read_by_derivative() if inherited and node is not None else inherited
        if not tensors or any(isinstance(x, float) and not math.isfinite(x) for x in operands):
            return None  # The caller supplied the value, as in torch.full(..., inf).
        where = self._site(operation, node)
        values = saved_operands(node) if where.derivative else dict(enumerate(operands))
        return Culprit.of(where, current_phase(), values, result, element, operation.is_pointwise)


def _called_by_autograd(blamed: Any) -> bool:
    """Whether the running operation was called by autograd's engine rather than by the `blamed` frame."""
    for frame in outward(sys._getframe()):
        if frame is blamed:
            return False
        if frame.f_code.co_name == BACKWARD_ENTRY:
            return True
    return False
