"""The torch engine's face: one walk, with the journal that the sensitivity needs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.diagnostic import Code, Diagnostic, suggest
from node_cli.engines.autograd_solver import AutogradSolver
from node_cli.engines.eager.continuous import Tape
from node_cli.engines.eager.controller import RecordedGrid
from node_cli.engines.eager.forward import Sensitivities
from node_cli.engines.eager.integrator import Options, Walk
from node_cli.engines.eager.recorder import Journal
from node_cli.engines.eager.reverse import Checkpoints, Gradient, weighted
from node_cli.engines.eager.transitions import Motion
from node_cli.engines.evaluator import Evaluator
from node_cli.ode.method import Method
from node_cli.ode.problem import Problem
from node_cli.ode.solution import Solution, Status
from node_cli.ode.tableaus import TABLEAUS
from node_cli.tensors import to_host


class TorchEngine:
    name = "torch"

    def refusals(self, problem: Problem, method: Method, args: Tensor) -> list[Diagnostic]:
        if method.name in TABLEAUS:
            return []
        fix = f"{suggest(method.name, TABLEAUS)} For torchdiffeq's other methods, add engine=torchdiffeq."
        return [Diagnostic(Code.BAD_CONFIG, f"it has no solver '{method.name}'", fix, key="solver.name")]

    def bind(self, problem: Problem, method: Method, args: Tensor) -> TorchSolver:
        return TorchSolver(problem, method)


@dataclass(frozen=True)
class TorchSolver(AutogradSolver):
    options: Options = field(default_factory=Options)

    def solve(self, weights: Tensor, args: Tensor, log_events: bool = False) -> Solution:
        with torch.no_grad():
            return self._ended(self._walked(self._motion(weights, args), Journal(log_events)))

    def jacobian(self, weights: Tensor, args: Tensor) -> Solution:
        with torch.no_grad():
            motion = self._motion(weights, args)
            journal = Sensitivities(motion)
            solution = self._ended(self._walked(motion, journal))
            journal.catch_up()
        solution.grad_weights, solution.grad_parameters = journal.jacobian.tensor_split(
            [self.problem.system.weights.size], 2
        )
        return solution

    def _reverse(self, weights: Tensor, args: Tensor, cotangent: Tensor | None) -> Solution:
        motion = self._motion(weights, args)
        if self.method.sensitivity == "backprop":
            return self._backprop(motion, cotangent)
        with torch.no_grad():
            if self.method.sensitivity == "checkpoint":
                return self._checkpoint(motion, cotangent)
            return self._continuous(motion, cotangent)

    def on_recorded_grid(self, weights: Tensor, args: Tensor) -> TorchSolver:
        """A solver held to the steps taken at these values, which is what the gradient differentiates."""
        grid = RecordedGrid(len(self.problem.schedule))
        replace(self, options=Options(record=grid)).solve(weights, args)
        return replace(self, options=Options(replay=grid))

    def _backprop(self, motion: Motion, cotangent: Tensor | None) -> Solution:
        with torch.enable_grad():
            solution = self._ended(self._walked(motion, Journal()))
            if not solution.failed:
                gradient = Gradient(motion.evaluator)
                gradient.add(weighted(solution.outputs, cotangent))
                solution.grad_weights, solution.grad_parameters = gradient.result()
        solution.outputs = solution.outputs.detach()
        return solution

    def _checkpoint(self, motion: Motion, cotangent: Tensor | None) -> Solution:
        checkpoints = Checkpoints(motion, self.options)
        solution = self._ended(checkpoints.walk)
        if not solution.failed:
            solution.grad_weights, solution.grad_parameters = checkpoints.vjp(cotangent)
        return solution

    def _continuous(self, motion: Motion, cotangent: Tensor | None) -> Solution:
        tape = Tape(motion)
        solution = self._ended(walk := self._walked(motion, tape))
        if not solution.failed:
            solution.grad_weights, solution.grad_parameters, solution.findings = tape.vjp(
                walk.state, cotangent
            )
        return solution

    def _motion(self, weights: Tensor, args: Tensor) -> Motion:
        self.problem.system.weights.load(weights)
        return Motion(Evaluator(self.problem, args), self.method)

    def _walked(self, motion: Motion, journal: Journal) -> Walk:
        walk = Walk(motion, journal, self.options)
        walk.run()
        return walk

    def _ended(self, walk: Walk) -> Solution:
        # Fixed steps run without looking at their results. If one went wrong, go again to learn when.
        unseen = walk.control is None and not walk.options.careful and not walk.crossers
        broken = _broken(walk)
        if unseen and broken.any():
            careful = replace(self, options=replace(self.options, careful=True))
            with torch.no_grad():
                walk = careful._walked(walk.motion, Journal(walk.journal.firings is not None))
            broken = _broken(walk)
        # No step follows an action at the very end, to notice what that did.
        walk.agenda.end(np.flatnonzero(broken & (walk.agenda.counts[:, 0] >= 0)), Status.NON_FINITE)
        return Solution(
            walk.journal.outputs(walk.motion), walk.agenda.counts, walk.agenda.t, walk.journal.firings or ()
        )


def _broken(walk: Walk) -> NDArray[np.bool_]:
    return np.asarray(to_host(walk.evaluator.y_of(walk.state).isfinite().all(1)) == 0)
