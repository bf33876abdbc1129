"""What a walk reports as it goes. Each sensitivity keeps as much of it as it needs."""

import torch
from torch import Tensor

from node_cli.engines.eager.entries import Move, Reading, Step
from node_cli.engines.eager.stepper import Stages
from node_cli.engines.eager.transitions import Motion
from node_cli.ode.problem import Ints
from node_cli.ode.solution import Firing

Inside = tuple[Ints, Reading, Tensor]  # Samples within a step: their rows in it, and their states.


class Journal:
    """Keeps the samples alone."""

    def __init__(self, log_events: bool = False) -> None:
        self.readings: list[Reading] = []
        self.states: list[Tensor] = []
        self.firings: list[Firing] | None = [] if log_events else None

    def move(self, move: Move, before: Tensor) -> None:
        if isinstance(move, Reading):
            self.keep(move, before)

    def step(self, step: Step, before: Tensor, after: Tensor, stages: Stages, inside: Inside | None) -> None:
        if inside is not None:
            self.keep(*inside[1:])

    def keep(self, reading: Reading, states: Tensor) -> None:
        self.readings.append(reading)
        self.states.append(states)

    def samples(self) -> tuple[Reading, Tensor]:
        return Reading.join(self.readings), torch.cat(self.states)

    def outputs(self, motion: Motion) -> Tensor:
        """Every sample's readout, in the schedule's order; NaN where a trajectory never got."""
        evaluator = motion.evaluator
        shape = (int(evaluator.schedule.samples_before[-1]), evaluator.problem.outputs)
        outputs = evaluator.zero.new_full(shape, torch.nan)
        if not self.readings:
            return outputs
        reading, states = self.samples()
        positions = evaluator.tensor(evaluator.schedule.samples_before[reading.mark])
        return outputs.index_copy(0, positions, motion.read(reading, states))
