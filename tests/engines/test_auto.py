"""solver=auto takes the stiff method where a trajectory needs it, and dopri5's own steps elsewhere."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from tests.engines.rig import Rig, assert_close, both_engines, central_differences, our_ways, trained
from tests.fitting import fit
from tests.problems import dataset, trajectory

TIMES, RATES = np.linspace(0, 2, 6), (1.0, 1e5)
AUTO = {"name": "auto", "rtol": 1e-6, "atol": 1e-8}


@cache
def exchange(*rates):
    """a and b exchange at a rate of each trajectory's own. A dose comes at a trained time."""
    return Rig.of(
        dataset(*(trajectory(TIMES, str(i), covariates={"rate": rate}) for i, rate in enumerate(rates))),
        states={"a": 1, "b": 0.5},
        parameters=trained(k=0.7, ratio=2.0, when=1.1),
        equations={"a": "rate*(ratio*b - a)", "b": "rate*(a - ratio*b) - k*b"},
        events={"dose": {"at": "when", "set": {"a": "a + 0.2*ratio", "b": "b + 0.2"}}},
    )


def exact(weights, rates=RATES):
    k, ratio, when = np.asarray(weights)
    rows = []
    for rate in rates:
        matrix = np.array([[-rate, rate * ratio], [rate, -rate * ratio - k]])
        dosed = [expm(matrix * (t - when)) @ [0.2 * ratio, 0.2] if t > when else 0 for t in TIMES]
        rows += [expm(matrix * t) @ [1, 0.5] + dose for t, dose in zip(TIMES, dosed, strict=True)]
    return np.array(rows)


@both_engines
def test_only_the_stiff_trajectory_changes_its_method(engine):
    rig = exchange(*RATES)
    solution, explicit = rig.solve(engine, **AUTO), exchange(1.0).solve(engine, **AUTO | {"name": "dopri5"})
    assert_close(solution.outputs, exact(rig.weights), 1e-5)
    assert solution.stiff_steps > 0 and solution.counts[1, 1:].sum() < 150
    assert solution.counts[0].tolist() == explicit.counts[0].tolist()
    assert_close(solution.outputs[: len(TIMES)], explicit.outputs, 1e-14)


@our_ways
def test_every_sensitivity_follows_the_change(engine, sensitivity):
    rig = exchange(*RATES)
    cotangent = rig.cotangent()
    solution = rig.gradient(engine, sensitivity, cotangent, **AUTO)
    wanted = central_differences(lambda x: (exact(x) * cotangent.numpy()).sum(), rig.weights, 1e-4)
    assert solution.stiff_steps > 0 and not solution.findings
    assert_close(solution.grad_weights, wanted, 1e-4)


def test_a_recorded_grid_keeps_each_steps_method():
    rig = exchange(*RATES)
    solver = rig.solver("torch", **AUTO)
    held = solver.on_recorded_grid(rig.weights, rig.parameters).solve(rig.weights, rig.parameters)
    assert_close(held.outputs, solver.record(rig.weights, rig.parameters).outputs, 1e-12)


def oscillator(mu, end, dtype=torch.float64):
    equations = {"x": "v", "v": "mu*(1 - x^2)*v - x"}
    return Rig.of(
        np.linspace(0, end, 21),
        dtype,
        states={"x": 2, "v": 0},
        parameters=trained(mu=mu),
        equations=equations,
    )


def test_a_long_solve_that_is_not_stiff_has_the_bits_of_dopri5():
    rig = oscillator(1.0, 300)
    ours, theirs = (rig.gradient("native", "backprop", name=name) for name in ("auto", "dopri5"))
    assert ours.counts[0, 1] > 2000
    assert torch.equal(ours.outputs, theirs.outputs) and torch.equal(ours.grad_weights, theirs.grad_weights)


@pytest.mark.parametrize(
    ("dtype", "rtol", "within"), [(torch.float64, 1e-7, 1e-4), (torch.float32, 1e-4, 2e-2)]
)
def test_a_relaxation_oscillator_changes_back_for_its_jumps(dtype, rtol, within):
    solution = oscillator(1e3, 3000, dtype).solve("native", name="auto", rtol=rtol, atol=rtol / 100)
    wanted = solve_ivp(
        lambda t, y: [y[1], 1e3 * (1 - y[0] ** 2) * y[1] - y[0]],
        (0, 3000),
        [2, 0],
        "LSODA",
        np.linspace(0, 3000, 21),
        rtol=1e-10,
        atol=1e-12,
    )
    assert_close(solution.outputs[:, 0], wanted.y[0], within)
    assert 0 < solution.stiff_steps < solution.counts[0, 1] - 100 < 3000


def test_sliding_along_a_jump_costs_little_more_than_dopri5():
    """It looks stiff, but Newton's method has no solution to find there."""
    rig = Rig.of(
        np.linspace(0, 1.2, 5), states={"v": 1}, parameters=trained(f=1.0), equations={"v": "-f*tanh(1e30*v)"}
    )
    ours, theirs = (rig.solve("native", name=name, rtol=1e-4, atol=1e-6) for name in ("auto", "dopri5"))
    assert not ours.failed and ours.counts[0, 1:].sum() < 1.1 * theirs.counts[0, 1:].sum()
    assert_close(ours.outputs[:, 0], [1, 0.7, 0.4, 0.1, 0], 1e-3)


def test_a_stiff_start_among_several_is_solved(tmp_path):
    t = np.linspace(0, 10, 30)
    model = {
        "states": {"y": 0},
        "parameters": {"k": {"init": 1e8, "min": 0.1, "max": 1e9}},
        "equations": {"y": "k*(sin(t) - y)"},
    }
    run = fit(
        tmp_path, {"t": t, "y": 2 * (2 * np.sin(t) - np.cos(t) + np.exp(-2 * t)) / 5}, model, "train.starts=4"
    )
    log = run.table("loss")
    assert run["k"] == pytest.approx(2, rel=1e-5) and not {"stiff", "solver-failed"} & run.codes
    assert {1, 2, 3, 4} <= set(log["start"]) and np.isfinite(log["loss"]).all()
