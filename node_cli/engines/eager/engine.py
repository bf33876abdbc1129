"""The torch engine: one integrator, with the recorder or the tape that the sensitivity needs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.diagnostic import Code, Diagnostic, suggest
from node_cli.engines.autograd_solver import AutogradSolver
from node_cli.engines.eager.continuous import ContinuousTape
from node_cli.engines.eager.controller import RecordedGrid
from node_cli.engines.eager.forward import TangentRecorder
from node_cli.engines.eager.integrator import Integrator, Options
from node_cli.engines.eager.recorder import Recorder
from node_cli.engines.eager.reverse import AutogradTape, CheckpointTape
from node_cli.engines.eager.stepper import Stepper
from node_cli.engines.evaluator import Evaluator
from node_cli.ode.jacobian_cost import warn_if_slow
from node_cli.ode.method import Method, Sensitivity
from node_cli.ode.problem import Problem
from node_cli.ode.solution import Solution, Status, Tape
from node_cli.ode.solver import Capabilities, Engine, Solver
from node_cli.ode.tableaus import TABLEAUS
from node_cli.tensors import to_host


class TorchEngine(Engine):
    name = "torch"
    capabilities = Capabilities(tuple(Sensitivity), reference=True)

    def refusals(self, problem: Problem, method: Method) -> list[Diagnostic]:
        if method.has_tableau:
            return []
        hint = suggest(method.name, ["auto", *TABLEAUS])
        fix = f"{hint} For torchdiffeq's other methods, add engine=torchdiffeq."
        return [Diagnostic(Code.BAD_CONFIG, f"it has no solver '{method.name}'", fix, key="solver.name")]

    def bind(self, problem: Problem, method: Method) -> Solver:
        warn_if_slow(method, problem.system.states)
        return TorchSolver(problem, method)


@dataclass(frozen=True)
class TorchSolver(AutogradSolver):
    options: Options = field(default_factory=Options)

    def on_recorded_grid(self, weights: Tensor, parameters: Tensor) -> TorchSolver:
        """A solver held to the steps taken at these values, which is what the gradient differentiates."""
        grid = RecordedGrid(len(self.problem.schedule))
        discrete = self.method.sensitivity not in (Sensitivity.ADJOINT, Sensitivity.INTERPOLATING)
        replace(self, options=Options(differentiated=discrete, record=grid)).solve(weights, parameters)
        return replace(self, options=Options(replay=grid))

    @property
    def _differentiated(self) -> TorchSolver:
        """For the discrete sensitivities. A continuous adjoint has steps and a control of its own."""
        return replace(self, options=replace(self.options, differentiated=True))

    def _solve(self, evaluator: Evaluator, log_events: bool) -> Solution:
        return self._solution(self._integrated(Stepper(evaluator, self.method), Recorder(log_events)))

    def _jacobian(self, evaluator: Evaluator) -> tuple[Solution, Tensor]:
        recorder = TangentRecorder(Stepper(evaluator, self.method))
        solution = self._solution(self._differentiated._integrated(recorder.stepper, recorder))
        recorder.propagate()
        return solution, recorder.jacobian

    def _record(self, evaluator: Evaluator) -> tuple[Solution, Tape]:
        stepper = Stepper(evaluator, self.method)
        if self.method.sensitivity == Sensitivity.BACKPROP:
            with torch.enable_grad():
                solution = self._solution(self._differentiated._integrated(stepper, Recorder()))
            return solution, AutogradTape(evaluator, solution.outputs)
        if self.method.sensitivity == Sensitivity.CHECKPOINT:
            checkpoints = CheckpointTape(stepper, self._differentiated.options)
            return self._solution(checkpoints.integrator), checkpoints
        tape = ContinuousTape(stepper, self.method.sensitivity == Sensitivity.INTERPOLATING)
        solution = self._solution(self._integrated(stepper, tape))
        if solution.stiff_steps and not tape.interpolating:  # A stiff system is unstable backward.
            tape = ContinuousTape(stepper, interpolating=True)
            solution = self._solution(self._integrated(stepper, tape))
        return solution, tape

    def _integrated(self, stepper: Stepper, recorder: Recorder) -> Integrator:
        integrator = Integrator(stepper, recorder, self.options)
        integrator.integrate()
        return integrator

    def _solution(self, integrator: Integrator) -> Solution:
        non_finite = _non_finite(integrator)
        if non_finite.any() and not integrator.checks_each_step:  # Solve again, to learn at which step.
            checking = replace(self, options=replace(self.options, check_finite=True))
            with torch.no_grad():
                integrator = checking._integrated(
                    integrator.stepper, Recorder(integrator.recorder.firings is not None)
                )
            non_finite = _non_finite(integrator)
        progress, recorder = integrator.progress, integrator.recorder
        # No step follows an action at the very end, to notice that it left the state not finite.
        progress.finish(np.flatnonzero(non_finite & (progress.counts[:, 0] >= 0)), Status.NON_FINITE)
        outputs, firings = recorder.outputs(integrator.stepper), recorder.firings or ()
        return Solution(outputs, progress.counts, progress.t, firings, stiff_steps=integrator.stiff_steps)


def _non_finite(integrator: Integrator) -> NDArray[np.bool_]:
    return np.asarray(to_host(integrator.evaluator.y_of(integrator.state).isfinite().all(1)) == 0)
