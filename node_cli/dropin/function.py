"""One compiled solve as a node of autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from node_cli.compiler.unsupported import Unsupported
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, FailedSolve
from node_cli.dropin.defaults import running
from node_cli.dropin.program import Grid
from node_cli.dropin.resting import step_limit
from node_cli.dropin.sites import Prepared
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.solution import Solution, Status
from node_cli.torch_compat import internals

# Of a Run, the clock, the state's parts and the inputs: the same samples, by plain torch operations.
Reference = Callable[["Run", Tensor, Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
_REASONS = {
    Status.STEP_UNDERFLOW: ("underflow in dt", "The solution may blow up there. Check the function near it."),
    Status.NON_FINITE: ("non-finite values in the state", "Check the function there, or take shorter steps."),
    Status.STEP_BUDGET: (
        "max_num_steps exceeded",
        'If the system is stiff, use method="stiff". Else loosen rtol, or raise the option max_num_steps.',
    ),
    Status.EVENTS_PILED_UP: ("events piled up", "Start further from the event's surface."),
}


class SolveError(DiagnosticError, AssertionError):
    """An AssertionError too, since scripts catch torchdiffeq's as that."""


@dataclass(slots=True)
class Run:
    prepared: Prepared
    method: Method
    grid: Grid
    insist: bool
    reference: Reference
    unused: int = 0  # Further tensors, last of all, whose gradient is zero.

    def solution(self, tensors: Sequence[Tensor], keep_tape: bool) -> Solution:
        """`tensors` are the clock, the state's parts, and then the layout's inputs."""
        layout = self.prepared.program.layout
        end = 1 + len(layout.arg_widths)
        shared, args = tensors[end : len(tensors) - self.unused], layout.joined(tensors[1:end])
        weights = torch.cat([tensors[0], *(tensor.reshape(-1) for tensor in shared)])
        found = self._solve(self.method, weights, args, keep_tape)
        if self.method.adaptive and not found.totals()[0] and (limit := step_limit(found)):
            del found
            found = self._solve(replace(self.method, max_step=limit), weights, args, keep_tape)
        self.prepared.count(self.calls(found) - 1)  # One call was recorded.
        if (solves := running.get()) is not None:
            _, accepted, rejected = found.totals()
            solves.accepted, solves.rejected = solves.accepted + accepted, solves.rejected + rejected
        if found.totals()[0]:
            raise self._failure(found, tensors[0])
        return found

    def _solve(self, method: Method, weights: Tensor, args: Tensor, keep_tape: bool) -> Solution:
        program = self.prepared.program
        solver = program.solver(method, self.grid, self.insist)
        found = solver.record(weights, args) if keep_tape else solver.solve(weights, args)
        if program.engine.cuda.abandoned:
            raise Unsupported("its CUDA kernel could not be built, or failed its check")
        return found

    def calls(self, found: Solution) -> int:
        """Of the function, by the row that took the most steps."""
        tableau, steps = self.method.tableau, max(map(sum, found.counts[:, 1:].tolist()))
        return int(steps * (tableau.stages - (tableau.fsal >= 0)) + 2 * self.method.adaptive)

    def _failure(self, found: Solution, clock: Tensor) -> SolveError:
        row, (origin, scale) = int((found.status < 0).argmax()), clock.tolist()
        t = origin + scale * (self.grid.origin + float(found.end[row]))
        reason, fix = _REASONS[Status(found.status[row])]
        where = f" in row {row}" * (len(found.counts) > 1)
        message, cause = f"At t = {t:.6g}{where}: {reason}.", FailedSolve(int(found.status[row]))
        return SolveError(Diagnostic(Code.SOLVER_FAILED, message, fix, t=t, cause=cause))

    def samples(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """Each part of the state, with time as its first axis."""
        layout = self.prepared.program.layout
        by_time = outputs.view(layout.rows, -1, outputs.shape[1]).transpose(0, 1)
        parts = (by_time,) if len(layout.states) == 1 else by_time.split(layout.state_widths, 2)
        # Copies, since autograd forbids changing a view that a custom function has returned.
        copies = tuple(outputs.new_empty((by_time.shape[0], *shape)) for shape in layout.states)
        for copy, part in zip(copies, parts, strict=True):
            copy.view(part.shape).copy_(part)
        return copies

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return _Solve.apply(self, *tensors)  # type: ignore[no-any-return,no-untyped-call]
        return self.samples(self.solution(tensors, keep_tape=False).outputs)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, *tensors: Tensor) -> tuple[Tensor, ...]:
        found = run.solution(tensors, keep_tape=True)
        ctx.save_for_backward(*tensors)
        ctx.work = run, found.tape, run.calls(found)
        return run.samples(found.outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        tensors, (run, tape, calls) = ctx.saved_tensors, ctx.work
        if not internals.graph_is_kept():  # A loss that outlives its backward pass must not hold the tape.
            ctx.work = None, None, None
        if torch.is_grad_enabled() or any(map(_is_batched, cotangents)):
            return None, *_vjp_by_torch(run, tensors, cotangents)
        layout = run.prepared.program.layout
        flat = [each.reshape(len(each), layout.rows, -1) for each in cotangents]
        by_row = (flat[0] if len(flat) == 1 else torch.cat(flat, 2)).transpose(0, 1)
        gradient = tape.vjp(by_row.reshape(-1, by_row.shape[2]))
        if run.method.sensitivity == Sensitivity.CHECKPOINT:  # It has solved again.
            run.prepared.count(calls)
        clock, *shared = gradient.weights.split_with_sizes(layout.weight_sizes)
        parts = [clock, *gradient.parameters.split_with_sizes(layout.arg_widths, 1), *shared]
        parts += map(torch.zeros_like, tensors[len(parts) :])
        triples = zip(parts, tensors, ctx.needs_input_grad[1:], strict=True)
        return None, *(part.reshape(x.shape) if needed else None for part, x, needed in triples)


def _is_batched(cotangent: Tensor) -> bool:
    """As under vmap, or in a vectorised Jacobian."""
    try:
        cotangent.data_ptr()
    except RuntimeError:
        return True
    return False


def _vjp_by_torch(run: Run, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor | None]:
    """Aliases keep one input's gradient from running on into another's."""
    again, states = torch.is_grad_enabled(), 1 + len(cotangents)
    with torch.enable_grad():
        aliases = [tensor.view_as(tensor) for tensor in tensors]
        samples = run.reference(
            run, aliases[0], aliases[1:states], aliases[states : len(aliases) - run.unused]
        )
    wanted = [alias for alias in aliases if alias.requires_grad]
    found = iter(torch.autograd.grad(samples, wanted, cotangents, create_graph=again, materialize_grads=True))
    return [next(found) if alias.requires_grad else None for alias in aliases]
