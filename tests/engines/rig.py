"""A model bound to an engine, with every state and observable as its output."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from node_cli.ode.solution import status_name
from node_cli.training.simulation import simulation_problem
from node_cli.training.timeline import Timeline
from tests.problems import ENGINES, backend, dataset, equations, trajectory

DISCRETE = ("backprop", "checkpoint", "forward")
CONTINUOUS = ("adjoint", "interpolating")
OURS = [("native", name) for name in DISCRETE] + [("torch", name) for name in DISCRETE + CONTINUOUS]
WAYS = [*OURS, *(("torchdiffeq", name) for name in ("backprop", "adjoint", "forward"))]
TIGHT = {"rtol": 1e-10, "atol": 1e-12}
both_engines = pytest.mark.parametrize("engine", ["native", "torch"])
all_engines = pytest.mark.parametrize("engine", list(ENGINES))
our_ways = pytest.mark.parametrize(("engine", "sensitivity"), OURS)
all_ways = pytest.mark.parametrize(("engine", "sensitivity"), WAYS)


class Rig:
    def __init__(self, model, data, dtype=torch.float64):
        self.model, self.data, self.dtype = model, data, dtype
        self.engines = {name: kind() for name, kind in ENGINES.items()}
        problem = simulation_problem(Timeline(model, data), self.backend("torch").placement)
        self.problem = replace(problem, parameter_columns=tuple(range(problem.args.shape[1])))
        self.parameters = self.problem.parameters
        self.weights = model.weights.flatten(model.weights.tensors, self.parameters)

    @classmethod
    def of(cls, data, dtype=torch.float64, **config):
        """`data` is a dataset, or one trajectory's sample times."""
        data = data if hasattr(data, "trajectories") else dataset(trajectory(data))
        return cls(equations(data, dtype, **config), data, dtype)

    def on(self, data):
        other = Rig(self.model, data, self.dtype)
        other.engines, other.weights = self.engines, self.weights
        return other

    def backend(self, engine, **method):
        return backend(self.engines[engine], self.dtype, **method)

    def refusals(self, engine, **method):
        return self.engines[engine].refusals(self.problem, self.backend(engine, **method).method)

    def solver(self, engine, **method):
        return self.backend(engine, **method).bind(self.problem)

    def solve(self, engine, weights=None, **method):
        weights = self.weights if weights is None else torch.tensor(weights, dtype=self.dtype)
        return self.solver(engine, **method).solve(weights, self.parameters, log_events=True)

    def gradient(self, engine, sensitivity, cotangent=None, **method):
        solver = self.solver(engine, sensitivity=sensitivity, **method)
        return solver.gradient(self.weights, self.parameters, None, cotangent)

    def derivative(self, engine, sensitivity, sample, output, **method):
        """Of one number of the outputs, by each weight."""
        cotangent = self.blank()
        cotangent[sample, output] = 1
        solution = self.gradient(engine, sensitivity, cotangent, **method)
        assert not solution.failed and not solution.findings
        return solution.grad_weights.numpy()

    def blank(self):
        return self.parameters.new_zeros(
            (int(self.problem.schedule.samples_before[-1]), self.problem.outputs)
        )

    def cotangent(self):
        return self.blank().uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(0))

    def statuses(self, solution):
        return [status_name(status, self.model.system.events) for status in solution.status]

    def differences(self, solver, cotangent, step=1e-5):
        """Central differences of a solver's weighted outputs, by the weights and then the parameters."""

        def total(x):
            weights, parameters = x.tensor_split([len(self.weights)])
            return float(
                (solver.solve(weights, parameters.view_as(self.parameters)).outputs * cotangent).sum()
            )

        return central_differences(total, torch.cat([self.weights, self.parameters.flatten()]), step)


def central_differences(function, x, step=1e-5):
    return np.array(
        [(function(x + d) - function(x - d)) / (2 * step) for d in step * torch.eye(len(x)).to(x)]
    )


def whole_gradient(solution):
    return torch.cat([solution.grad_weights, solution.grad_parameters.flatten()]).numpy()


def firing_times(solution):
    return [firing.t for firing in solution.firings]


def trained(**values):
    return {name: {"init": value} for name, value in values.items()}


def assert_close(found, wanted, tolerance):
    """Relative to the largest number wanted."""
    wanted = np.asarray(wanted, float)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(), equal_nan=False)
