"""The discrete adjoint, by autograd: of the whole walk at once, or a block at a time."""

import numpy as np
import torch
from torch import Tensor

from node_cli.engines.eager.integrator import BLOCK, Options, Walk
from node_cli.engines.eager.recorder import Journal
from node_cli.engines.eager.transitions import Motion
from node_cli.engines.evaluator import Evaluator
from node_cli.engines.jacobians import gradients


class Gradient:
    """Sums pullbacks to the weights and the local values, and passes on those to the states."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.leaves = [*self.evaluator.system.weights.tensors, self.evaluator.args]
        self.sums = [torch.zeros_like(leaf) for leaf in self.leaves]

    def add(self, total: Tensor, *states: Tensor) -> list[Tensor]:
        found = gradients(
            total, [*states, *self.leaves], retain=True
        )  # Cached frames share nodes between calls.
        self.sums = [a + b for a, b in zip(self.sums, found[len(states) :], strict=True)]
        return found[: len(states)]

    def add_start(self, cotangent: Tensor) -> None:
        with torch.enable_grad():
            self.add((self.evaluator.start(np.arange(len(cotangent)))[0] * cotangent).sum())

    def result(self) -> tuple[Tensor, Tensor]:
        return self.evaluator.system.weights.flatten(self.sums[:-1], self.evaluator.zero), self.sums[-1]


def weighted(outputs: Tensor, cotangent: Tensor | None) -> Tensor:
    return outputs.sum() if cotangent is None else (outputs * cotangent).sum()


def samples_total(motion: Motion, journal: Journal, cotangent: Tensor | None, states: Tensor) -> Tensor:
    """The share of the loss that a journal's samples have, at these states."""
    reading, evaluator = journal.samples()[0], motion.evaluator
    mine = (
        None
        if cotangent is None
        else evaluator.take(cotangent, evaluator.schedule.samples_before[reading.mark])
    )
    return weighted(motion.read(reading, states), mine)


class Checkpoints:
    """Snapshots of a walk, thinned as it grows: their number and spacing both go as its square root."""

    def __init__(self, motion: Motion, options: Options) -> None:
        self.motion, self.spacing = motion, BLOCK
        self.snapshots: list[Walk] = []
        with torch.no_grad():
            self.walk = walk = Walk(motion, Journal(), options)
            while walk.agenda.running.any():
                if walk.rounds % self.spacing == 0:
                    self.snapshots.append(walk.snapshot())
                walk.run(BLOCK)
                if len(self.snapshots) > 8 * self.spacing:  # A snapshot is far smaller than a step's graph.
                    self.snapshots, self.spacing = self.snapshots[::2], 2 * self.spacing

    def vjp(self, cotangent: Tensor | None) -> tuple[Tensor, Tensor]:
        gradient, adjoint = Gradient(self.motion.evaluator), torch.zeros_like(self.walk.state)
        while self.snapshots:
            adjoint = self.through_block(self.snapshots.pop(), adjoint, cotangent, gradient)
        gradient.add_start(adjoint)
        return gradient.result()

    def through_block(
        self, walk: Walk, adjoint: Tensor, cotangent: Tensor | None, gradient: Gradient
    ) -> Tensor:
        walk.journal = journal = Journal()
        walk.state = start = walk.state.detach().requires_grad_()
        with torch.enable_grad():
            walk.run(self.spacing)
            total = (walk.state * adjoint).sum()
            if journal.readings:
                total = total + samples_total(self.motion, journal, cotangent, torch.cat(journal.states))
            return gradient.add(total, start)[0]
