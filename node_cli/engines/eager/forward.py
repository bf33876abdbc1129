"""Forward sensitivities. The Jacobians of many steps are taken as one batch, and then chained."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.engines.eager.entries import NONE, Action, Samples, Step, TapeEntry
from node_cli.engines.eager.recorder import Inside, Recorder
from node_cli.engines.eager.runge_kutta import Stages
from node_cli.engines.eager.stepper import Stepper
from node_cli.engines.evaluator import Evaluator, LoggedCall
from node_cli.engines.jacobians import row_jacobians, weight_jacobian
from node_cli.ode.jacobian_cost import check_room, columns_of
from node_cli.ode.problem import Ints

_BATCH_NUMBERS, _BATCH_ROWS = 2**22, 2048
_COPIES = 12  # Of a step's Jacobians, while its stages are differentiated.
Linear = tuple[Tensor, Tensor]  # An entry's Jacobians: by the state, and by the weights and parameters.


@dataclass(frozen=True)
class _Pending:
    entry: TapeEntry
    before: Tensor
    branch: bool = False  # It leads to samples inside a step, and does not advance the trajectory.


class TangentRecorder(Recorder):
    """Carries d state / d (weights, parameters) along a solve, up to a batch of entries behind it."""

    def __init__(self, stepper: Stepper) -> None:
        super().__init__()
        self.stepper, self.evaluator = stepper, stepper.evaluator
        evaluator, indices = stepper.evaluator, np.arange(len(stepper.evaluator.schedule))
        samples, states = int(evaluator.schedule.samples_before[-1]), evaluator.states
        for_each = states * (states + columns_of(evaluator.problem))  # A step's Jacobians.
        check_room(evaluator.problem, samples, _COPIES * len(indices) * for_each)
        blank = evaluator.zero.new_zeros((len(indices), 0))
        self.tangents = linearise(evaluator, indices, blank, lambda rows, _: rows.start(indices)[0])[1]
        self.jacobian = evaluator.zero.new_zeros((samples, evaluator.problem.outputs, self.tangents.shape[2]))
        self.batch_rows = max(1, min(_BATCH_ROWS, _BATCH_NUMBERS // max(1, for_each)))
        self.pending: list[_Pending] = []
        self.waiting = 0

    def entry(self, entry: TapeEntry, before: Tensor) -> None:
        super().entry(entry, before)
        self.add(_Pending(entry, before))

    def step(self, step: Step, before: Tensor, after: Tensor, stages: Stages, inside: Inside | None) -> None:
        super().step(step, before, after, stages, inside)
        if inside is None:
            return self.add(_Pending(step, before))
        rows, samples, states = inside
        to_samples = _Pending(
            step.select(rows).cut_at(samples.t), self.evaluator.take(before, rows), branch=True
        )
        return self.add(to_samples, _Pending(samples, states, branch=True), _Pending(step, before))

    def add(self, *pending: _Pending) -> None:
        self.pending += pending
        self.waiting += sum(len(each.entry) for each in pending)
        if self.waiting >= self.batch_rows:
            self.propagate()

    def propagate(self) -> None:
        """The chain rule through the pending entries, in order."""
        evaluator, branch = self.evaluator, self.tangents
        for pending, (by_state, direct) in zip(self.pending, self.linearise_pending(), strict=True):
            entry = pending.entry
            on_branch = pending.branch and isinstance(entry, Samples)
            after = torch.baddbmm(
                direct, by_state, branch if on_branch else evaluator.take(self.tangents, entry.indices)
            )
            if isinstance(entry, Samples):
                self.jacobian.index_copy_(
                    0, evaluator.tensor(evaluator.schedule.samples_before[entry.point]), after
                )
            elif pending.branch:
                branch = after
            else:
                self.tangents = evaluator.put(self.tangents, entry.indices, after)
        self.pending, self.waiting = [], 0

    def linearise_pending(self) -> list[Linear]:
        """All steps go as one batch, as do all samples, and each event's actions."""
        groups: dict[int | type[TapeEntry], list[int]] = defaultdict(list)
        for position, entry in enumerate(each.entry for each in self.pending):
            groups[int(entry.event[0]) if isinstance(entry, Action) else type(entry)].append(position)
        found: dict[int, Linear] = {}
        for positions in groups.values():
            entries = [self.pending[position].entry for position in positions]
            before = torch.cat([self.pending[position].before for position in positions])
            whole = self.linearise_entry(entries[0].join(entries), before)
            parts = (jacobian.split([len(entry) for entry in entries]) for jacobian in whole)
            found.update(zip(positions, zip(*parts, strict=True), strict=True))
        return [found[position] for position in range(len(self.pending))]

    def linearise_entry(self, entry: TapeEntry, before: Tensor) -> Linear:
        pieces = list(self.pieces(entry))
        parts = [
            self.linearise_piece(entry.select(rows), self.evaluator.take(before, rows)) for rows in pieces
        ]
        order = np.argsort(np.concatenate(pieces))
        by_state, direct = (
            self.evaluator.take(torch.cat(jacobians), order) for jacobians in zip(*parts, strict=True)
        )
        return by_state, direct

    def pieces(self, entry: TapeEntry) -> Iterator[Ints]:
        """Rows that all make the same calls, in batches of a bounded size."""
        kinds = (entry.root == NONE) + 2 * entry.stiff if isinstance(entry, Step) else np.zeros(len(entry))
        for rows in (np.flatnonzero(kinds == kind) for kind in np.unique(kinds)):
            yield from (rows[i : i + 2 * self.batch_rows] for i in range(0, len(rows), 2 * self.batch_rows))

    def linearise_piece(self, entry: TapeEntry, before: Tensor) -> Linear:
        apart, method = replace(entry, indices=np.arange(len(entry))), self.stepper.method
        return linearise(
            self.evaluator,
            entry.indices,
            before,
            lambda rows, state: Stepper(rows, method).apply(apart, state),
        )


def linearise(
    evaluator: Evaluator, indices: Ints, before: Tensor, apply: Callable[[Evaluator, Tensor], Tensor]
) -> Linear:
    """`apply` gets an evaluator in which each row is a trajectory, with a separate copy of its args."""
    interrupt.poll()
    problem, weights = evaluator.problem, evaluator.system.weights
    args = evaluator.take(evaluator.args, indices).detach().requires_grad_(bool(problem.parameter_columns))
    rows = Evaluator(replace(problem, schedule=problem.schedule.repeated(indices)), args)
    calls: list[LoggedCall] = []
    rows.calls = calls
    with torch.enable_grad():
        state = before.detach().requires_grad_()
        after = apply(rows, state)
        by_state, by_args, *by_calls = row_jacobians(after, [state, args, *(call.output for call in calls)])
    by_weights = after.new_zeros((*after.shape, weights.size))
    for call, by_call in zip(calls, by_calls, strict=True):
        if by_call.any():
            by_weights.baddbmm_(
                by_call, weight_jacobian(call.module, call.point, weights, call.output.shape[1])
            )
    return by_state, torch.cat([by_weights, problem.parameters_of(by_args)], 2)
