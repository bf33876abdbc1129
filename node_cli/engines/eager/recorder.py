"""What the integrator reports as it goes. Each sensitivity keeps as much of it as it needs."""

import torch
from torch import Tensor

from node_cli.engines.eager.entries import Samples, Step, TapeEntry
from node_cli.engines.eager.runge_kutta import Stages
from node_cli.engines.eager.stepper import Stepper
from node_cli.ode.problem import Ints
from node_cli.ode.solution import Firing

Inside = tuple[Ints, Samples, Tensor]  # Samples within a step: their rows in it, and their states.


class Recorder:
    """Keeps the samples alone."""

    def __init__(self, log_events: bool = False) -> None:
        self.sample_entries: list[Samples] = []
        self.states: list[Tensor] = []
        self.firings: list[Firing] | None = [] if log_events else None

    def entry(self, entry: TapeEntry, before: Tensor) -> None:
        if isinstance(entry, Samples):
            self.keep(entry, before)

    def step(self, step: Step, before: Tensor, after: Tensor, stages: Stages, inside: Inside | None) -> None:
        if inside is not None:
            self.keep(*inside[1:])

    def keep(self, samples: Samples, states: Tensor) -> None:
        self.sample_entries.append(samples)
        self.states.append(states)

    def samples(self) -> tuple[Samples, Tensor]:
        return Samples.join(self.sample_entries), torch.cat(self.states)

    def outputs(self, stepper: Stepper) -> Tensor:
        """Every sample's readout, in the schedule's order; NaN past a failure."""
        evaluator = stepper.evaluator
        shape = (int(evaluator.schedule.samples_before[-1]), evaluator.problem.outputs)
        outputs = evaluator.zero.new_full(shape, torch.nan)
        if not self.sample_entries:
            return outputs
        samples, states = self.samples()
        positions = evaluator.tensor(evaluator.schedule.samples_before[samples.point])
        return outputs.index_copy(0, positions, stepper.read(samples, states))
