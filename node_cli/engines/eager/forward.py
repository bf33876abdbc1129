"""Forward sensitivities. The Jacobians of many steps are taken as one batch, and then chained."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.engines.eager.entries import NONE, Action, Move, Reading, Step
from node_cli.engines.eager.recorder import Inside, Journal
from node_cli.engines.eager.stepper import Stages
from node_cli.engines.eager.transitions import Motion
from node_cli.engines.evaluator import Evaluator, Tap
from node_cli.engines.jacobians import row_jacobians, weight_jacobian
from node_cli.ode.problem import Ints

_BATCH_NUMBERS, _BATCH_ROWS = 2**22, 2048
Linear = tuple[Tensor, Tensor]  # A move's Jacobians: by the state, and by the weights and local values.


@dataclass(frozen=True)
class _Entry:
    move: Move
    before: Tensor
    aside: bool = False  # It leads to samples inside a step, and leaves the trajectory where it is.


class Sensitivities(Journal):
    """Carries d state / d (weights, local) along a walk, a batch of moves behind it."""

    def __init__(self, motion: Motion) -> None:
        super().__init__()
        self.motion, self.evaluator = motion, motion.evaluator
        evaluator, indices = motion.evaluator, np.arange(len(motion.evaluator.schedule))
        blank = evaluator.zero.new_zeros((len(indices), 0))
        self.tangents = linearise(evaluator, indices, blank, lambda own, _: own.start(indices)[0])[1]
        samples = int(evaluator.schedule.samples_before[-1])
        self.jacobian = evaluator.zero.new_zeros((samples, evaluator.problem.outputs, self.tangents.shape[2]))
        self.batch_rows = max(1, min(_BATCH_ROWS, _BATCH_NUMBERS // max(1, self.tangents[0].numel())))
        self.entries: list[_Entry] = []
        self.waiting = 0

    def move(self, move: Move, before: Tensor) -> None:
        super().move(move, before)
        self.add(_Entry(move, before))

    def step(self, step: Step, before: Tensor, after: Tensor, stages: Stages, inside: Inside | None) -> None:
        super().step(step, before, after, stages, inside)
        if inside is None:
            return self.add(_Entry(step, before))
        rows, reading, states = inside
        to_samples = _Entry(
            step.select(rows).cut_at(reading.t), self.evaluator.take(before, rows), aside=True
        )
        return self.add(to_samples, _Entry(reading, states, aside=True), _Entry(step, before))

    def add(self, *entries: _Entry) -> None:
        self.entries += entries
        self.waiting += sum(len(entry.move) for entry in entries)
        if self.waiting >= self.batch_rows:
            self.catch_up()

    def catch_up(self) -> None:
        evaluator, aside = self.evaluator, self.tangents
        for entry, (by_state, direct) in zip(self.entries, self.linearise_all(), strict=True):
            move, reads = entry.move, isinstance(entry.move, Reading)
            before = aside if entry.aside and reads else evaluator.take(self.tangents, move.indices)
            after = torch.baddbmm(direct, by_state, before)
            if isinstance(move, Reading):
                self.jacobian.index_copy_(
                    0, evaluator.tensor(evaluator.schedule.samples_before[move.mark]), after
                )
            elif entry.aside:
                aside = after
            else:
                self.tangents = evaluator.put(self.tangents, move.indices, after)
        self.entries, self.waiting = [], 0

    def linearise_all(self) -> list[Linear]:
        groups: dict[int | type[Move], list[int]] = defaultdict(list)
        for position, entry in enumerate(self.entries):
            move = entry.move
            groups[int(move.event[0]) if isinstance(move, Action) else type(move)].append(position)
        found: dict[int, Linear] = {}
        for positions in groups.values():
            moves = [self.entries[position].move for position in positions]
            whole = self.linearise_move(
                moves[0].join(moves), torch.cat([self.entries[p].before for p in positions])
            )
            parts = (jacobian.split([len(move) for move in moves]) for jacobian in whole)
            found.update(zip(positions, zip(*parts, strict=True), strict=True))
        return [found[position] for position in range(len(self.entries))]

    def linearise_move(self, move: Move, before: Tensor) -> Linear:
        pieces = list(self.pieces(move))
        parts = [
            self.linearise_piece(move.select(rows), self.evaluator.take(before, rows)) for rows in pieces
        ]
        order = np.argsort(np.concatenate(pieces))
        by_state, direct = (
            self.evaluator.take(torch.cat(jacobians), order) for jacobians in zip(*parts, strict=True)
        )
        return by_state, direct

    def pieces(self, move: Move) -> Iterator[Ints]:
        """Rows that all make the same calls, in batches of a bounded size."""
        rooted = move.root != NONE if isinstance(move, Step) else np.zeros(len(move), bool)
        for rows in (np.flatnonzero(rooted), np.flatnonzero(~rooted)):
            yield from (rows[i : i + 2 * self.batch_rows] for i in range(0, len(rows), 2 * self.batch_rows))

    def linearise_piece(self, move: Move, before: Tensor) -> Linear:
        apart = replace(move, indices=np.arange(len(move)))
        method = self.motion.method
        return linearise(
            self.evaluator, move.indices, before, lambda own, state: Motion(own, method).apply(apart, state)
        )


def linearise(
    evaluator: Evaluator, indices: Ints, before: Tensor, apply: Callable[[Evaluator, Tensor], Tensor]
) -> Linear:
    """Each row becomes a trajectory of its own, so that it has its own copy of the local values."""
    interrupt.poll()
    problem, weights = evaluator.problem, evaluator.system.weights
    args = evaluator.take(evaluator.args, indices).detach().requires_grad_()
    own = Evaluator(replace(problem, schedule=problem.schedule.repeated(indices)), args)
    taps: list[Tap] = []
    own.taps = taps
    with torch.enable_grad():
        state = before.detach().requires_grad_()
        after = apply(own, state)
        by_state, grad_parameters, *by_calls = row_jacobians(
            after, [state, args, *(tap.output for tap in taps)]
        )
    grad_weights = after.new_zeros((*after.shape, weights.size))
    for tap, by_call in zip(taps, by_calls, strict=True):
        if by_call.any():
            grad_weights.baddbmm_(
                by_call, weight_jacobian(tap.module, tap.point, weights, tap.output.shape[1])
            )
    return by_state, torch.cat([grad_weights, grad_parameters], 2)
