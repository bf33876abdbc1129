"""The discrete adjoint, by autograd: of a whole solve at once, or of a block of steps at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from node_cli.engines.eager.integrator import BLOCK, Integrator, Options
from node_cli.engines.eager.recorder import Recorder
from node_cli.engines.eager.stepper import Stepper
from node_cli.engines.evaluator import Evaluator
from node_cli.engines.jacobians import gradients
from node_cli.ode.solution import Gradient


class GradientSum:
    """Adds up VJPs by the weights and the args, and hands back those by the states."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.leaves = [*evaluator.system.weights.tensors, evaluator.args]
        self.sums = [torch.zeros_like(leaf) for leaf in self.leaves]

    def add(self, total: Tensor, *states: Tensor) -> list[Tensor]:
        """The graph is retained: a tape serves many VJPs, and calls share their context's nodes."""
        found = gradients(total, [*states, *self.leaves], retain=True)
        self.sums = [a + b for a, b in zip(self.sums, found[len(states) :], strict=True)]
        return found[: len(states)]

    def add_start(self, cotangent: Tensor) -> None:
        with torch.enable_grad():
            self.add((self.evaluator.start(np.arange(len(cotangent)))[0] * cotangent).sum())

    def result(self) -> Gradient:
        evaluator = self.evaluator
        by_weights = evaluator.system.weights.flatten(self.sums[:-1], evaluator.zero)
        return Gradient(by_weights, evaluator.problem.parameters_of(self.sums[-1]))


def weighted(outputs: Tensor, cotangent: Tensor | None) -> Tensor:
    return outputs.sum() if cotangent is None else (outputs * cotangent).sum()


def samples_total(stepper: Stepper, recorder: Recorder, cotangent: Tensor | None, states: Tensor) -> Tensor:
    """The weighted sum of the outputs of a recorder's samples, at these states."""
    samples, evaluator = recorder.samples()[0], stepper.evaluator
    positions = evaluator.schedule.samples_before[samples.point]
    return weighted(
        stepper.read(samples, states), None if cotangent is None else evaluator.take(cotangent, positions)
    )


@dataclass(frozen=True)
class AutogradTape:
    """The tape of `sensitivity=backprop` is the graph behind the outputs."""

    evaluator: Evaluator
    outputs: Tensor

    def vjp(self, cotangent: Tensor | None = None) -> Gradient:
        gradient = GradientSum(self.evaluator)
        with torch.enable_grad():
            gradient.add(weighted(self.outputs, cotangent))
        return gradient.result()


class CheckpointTape:
    """Checkpoints are thinned as a solve grows, so their number and spacing go as the root of its steps."""

    def __init__(self, stepper: Stepper, options: Options) -> None:
        self.stepper, self.spacing = stepper, BLOCK
        self.checkpoints: list[Integrator] = []
        self.integrator = integrator = Integrator(stepper, Recorder(), options)
        while integrator.progress.running.any():
            if integrator.passes % self.spacing == 0:
                self.checkpoints.append(integrator.checkpoint())
            integrator.integrate(BLOCK)
            if len(self.checkpoints) > 8 * self.spacing:  # A checkpoint is far smaller than a step's graph.
                self.checkpoints, self.spacing = self.checkpoints[::2], 2 * self.spacing

    def vjp(self, cotangent: Tensor | None = None) -> Gradient:
        gradient, adjoint = GradientSum(self.stepper.evaluator), torch.zeros_like(self.integrator.state)
        for checkpoint in reversed(self.checkpoints):
            adjoint = self.block_vjp(checkpoint.checkpoint(), adjoint, cotangent, gradient)
        gradient.add_start(adjoint)
        return gradient.result()

    def block_vjp(
        self, integrator: Integrator, adjoint: Tensor, cotangent: Tensor | None, gradient: GradientSum
    ) -> Tensor:
        integrator.recorder = recorder = Recorder()
        integrator.state = start = integrator.state.detach().requires_grad_()
        with torch.enable_grad():
            integrator.integrate(self.spacing)
            total = (integrator.state * adjoint).sum()
            if recorder.states:
                total = total + samples_total(self.stepper, recorder, cotangent, torch.cat(recorder.states))
            return gradient.add(total, start)[0]
