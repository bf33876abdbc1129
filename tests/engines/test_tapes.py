"""The solver interface: a solve, and then any number of vector-Jacobian products from its tape."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from node_cli.engines.native.lanes import LaneSolver
from tests.engines.rig import Rig, all_ways, assert_close, both_engines, trained, whole_gradient
from tests.engines.test_agreement import data_of, everything
from tests.problems import dataset, trajectory

T = np.linspace(0, 1, 4)
METHOD = {"name": "rk4", "step": 0.02}


def decay(count=2):
    """y = a c exp(-k t), with a weight k, a per-trajectory a and a covariate c."""
    data = dataset(*(trajectory(T, str(i), covariates={"c": 1.0 + i}) for i in range(count)))
    parameters = trained(k=0.5) | {"a": {"init": 2, "per_trajectory": True}}
    return Rig.of(data, states={"y": "a*c"}, parameters=parameters, equations={"y": "-k*y"})


def closed_form(k, parameters, cotangent):
    """The gradient by k, and then by a and c of each trajectory."""
    (a, c), shape = parameters.numpy().T, np.exp(-k * T)
    weights = cotangent.numpy().reshape(len(a), len(T))
    total = weights @ shape
    return [-(a * c) @ (weights @ (T * shape)), *np.column_stack([c * total, a * total]).flatten()]


def flat(gradient):
    return torch.cat([gradient.weights, gradient.parameters.flatten()]).numpy()


@all_ways
def test_a_tape_serves_many_cotangents_whatever_is_solved_in_between(engine, sensitivity):
    rig = decay()
    solver = rig.solver(engine, sensitivity=sensitivity, **METHOD)
    weights, parameters = rig.weights.clone(), rig.parameters.clone()
    first = solver.record(weights, parameters).tape
    second = solver.record(weights.mul_(3), parameters.mul_(2)).tape
    solver.gradient(5 * weights, parameters)
    for cotangent in (rig.cotangent(), rig.cotangent().flip(0) - 1):
        assert_close(flat(first.vjp(cotangent)), closed_form(0.5, rig.parameters, cotangent), 1e-6)
        assert_close(flat(second.vjp(cotangent)), closed_form(1.5, parameters, cotangent), 1e-6)


@pytest.mark.parametrize("sensitivity", ["backprop", "checkpoint"])
@pytest.mark.parametrize("name", ["tsit5", "stiff"])
def test_a_native_tape_gives_the_bits_of_the_fused_gradient_through_events(sensitivity, name):
    rig, indices = everything().on(data_of(9, True)), np.array([7, 2, 3])
    solver = rig.solver("native", name=name, sensitivity=sensitivity)
    recorded = solver.record(rig.weights, rig.parameters, indices)
    cotangent = recorded.outputs.cos()  # It could not have been known before the solve.
    fused = solver.gradient(rig.weights, rig.parameters, indices, cotangent)
    del solver
    gc.collect()
    assert torch.equal(recorded.outputs, fused.outputs)
    assert np.array_equal(flat(recorded.tape.vjp(cotangent)), whole_gradient(fused))


def test_trajectories_in_lanes_have_a_tape_too():
    rig = decay(11)
    solver, cotangent = rig.solver("native", **METHOD), rig.cotangent()
    assert isinstance(solver, LaneSolver)
    found = solver.record(rig.weights, rig.parameters).tape.vjp(cotangent)
    assert_close(flat(found), closed_form(0.5, rig.parameters, cotangent), 1e-8)


@all_ways
def test_only_the_parameter_columns_are_given_and_differentiated(engine, sensitivity):
    rig = decay()
    wanted = closed_form(0.5, rig.parameters * torch.tensor([1, 4]), rig.cotangent())
    rig.problem = replace(rig.problem, parameter_columns=(1,))
    solver = rig.solver(engine, sensitivity=sensitivity, **METHOD)
    found = solver.gradient(rig.weights, 4 * rig.problem.parameters, None, rig.cotangent())
    assert_close(whole_gradient(found), wanted[::2], 1e-6)
    assert solver.jacobian(rig.weights, rig.problem.parameters).grad_parameters.shape == (8, 1, 1)


@both_engines
def test_threads_may_share_a_solver_and_a_tape(engine):
    rig = decay()
    solver, cotangent = (
        rig.solver(engine, name="rk4", step=1e-4 if engine == "native" else 0.02),
        rig.cotangent(),
    )
    shared = solver.record(rig.weights, rig.parameters).tape

    def both(k):
        mine = solver.record(rig.weights.new_tensor([k]), rig.parameters).tape
        return flat(mine.vjp(cotangent)), flat(shared.vjp(cotangent))

    rates = np.linspace(0.1, 1.5, 12)
    with ThreadPoolExecutor(4) as pool:
        for k, (mine, others) in zip(rates, pool.map(both, rates), strict=True):
            assert_close(mine, closed_form(k, rig.parameters, cotangent), 1e-6)
            assert_close(others, closed_form(0.5, rig.parameters, cotangent), 1e-6)


@all_ways
def test_a_failed_solve_has_no_tape(engine, sensitivity):
    rig = decay()
    solution = rig.solver(engine, sensitivity=sensitivity, max_steps=3, **METHOD).record(
        rig.weights, rig.parameters
    )
    assert solution.failed and solution.tape is None


def test_a_new_schedule_compiles_nothing(monkeypatch):
    rig = decay()
    rig.solver("native")
    monkeypatch.setattr("node_cli.engines.native.engine.build_kernels", None)
    longer = rig.on(dataset(trajectory([0, 3], covariates={"c": 1.0})))
    assert float(longer.solve("native").outputs[-1]) == pytest.approx(2 * np.exp(-1.5), rel=1e-6)
