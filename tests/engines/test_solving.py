"""Smooth problems against closed forms and SciPy, and the ways in which a solve can fail."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline

from node_cli.ode.tableaus import TABLEAUS
from node_cli.training.simulation import failure_finding
from tests.engines.rig import (
    OURS,
    TIGHT,
    Rig,
    all_engines,
    all_ways,
    assert_close,
    both_engines,
    our_ways,
    trained,
)
from tests.problems import dataset, trajectory


def starts(*values, t=(0, 2)):
    return dataset(*(trajectory(t, str(i), covariates={"y0": y0}) for i, y0 in enumerate(values)))


@cache
def riccati():
    """y = 1 / (1/y0 - a t - b (sin t - sin t0)), which depends on the state and the time together."""
    equation = "(a + b*cos(t))*y^2"
    return Rig.of(starts(1.0), states={"y": "y0"}, parameters=trained(a=-1, b=0.7), equations={"y": equation})


def riccati_solution(t, y0=1.0):
    t = np.asarray(t, float)
    return 1 / (1 / y0 + (t - t[0]) - 0.7 * (np.sin(t) - np.sin(t[0])))


@both_engines
@pytest.mark.parametrize("name", TABLEAUS)
def test_the_error_falls_at_the_methods_order(name, engine):
    order, truth = TABLEAUS[name]().order, riccati_solution([0, 2])[-1]
    steps = (4, 8) if order == 8 else (32, 64)
    coarse, fine = (
        abs(
            float(riccati().solve(engine, name=name, step=2 / n, force_fixed=True, **TIGHT).outputs[-1])
            - truth
        )
        for n in steps
    )
    assert order - 0.3 < np.log2(coarse / fine) < order + 1


@both_engines
@pytest.mark.parametrize("name", ["dopri5", "tsit5", "bosh3", "dopri8", "stiff"])
def test_interpolated_samples_follow_the_tolerance(name, engine):
    t = np.linspace(0, 5, 41)
    for tolerance in (1e-4, 1e-7):
        solution = riccati().on(starts(1.0, t=t)).solve(engine, name=name, rtol=tolerance, atol=tolerance)
        assert_close(solution.outputs[:, 0], riccati_solution(t), 30 * tolerance)


@all_ways
def test_the_gradient_matches_the_closed_form(engine, sensitivity):
    y = riccati_solution([0, 2])[-1]
    found = riccati().derivative(engine, sensitivity, -1, 0, **TIGHT)
    assert_close(found, [2 * y**2, np.sin(2) * y**2], 1e-7)


@all_engines
@pytest.mark.parametrize("method", [{"name": "dopri5"}, {"name": "rk4", "step": 0.07}], ids=["dopri5", "rk4"])
def test_different_grids_in_one_batch_each_equal_their_solo_run(engine, method):
    grids = [[0, 0.1, 1], [0.5, 0.7, 2, 3]]
    each = [trajectory(t, str(i), covariates={"y0": 1.0}) for i, t in enumerate(grids)]
    together = riccati().on(dataset(*each)).solve(engine, **method)
    alone = [riccati().on(dataset(one)).solve(engine, **method) for one in each]
    assert_close(together.outputs, torch.cat([solution.outputs for solution in alone]), 1e-13)
    assert together.counts.tolist() == [solution.counts[0].tolist() for solution in alone]
    assert_close(together.outputs[:, 0], np.concatenate(list(map(riccati_solution, grids))), 1e-5)


@all_ways
@pytest.mark.parametrize("t", [[0, 0, 1, 1, 1, 2, 2], [1], [1, 1]], ids=["repeated", "one", "no_span"])
def test_every_replicate_is_read_and_differentiated(engine, sensitivity, t):
    solution, y = riccati().on(starts(1.0, t=t)).gradient(engine, sensitivity, **TIGHT), riccati_solution(t)
    assert_close(solution.outputs[:, 0], y, 1e-8)
    assert_close(solution.grad_weights[0], ((np.array(t) - t[0]) * y**2).sum(), 1e-7)
    assert_close(solution.grad_parameters[0, 0], (y**2).sum(), 1e-7)


@all_engines
def test_times_near_1_7e9_in_float32_give_the_result_of_times_from_zero(engine):
    t = np.array([0, 0.25, 0.25, 1.5, 3])
    rig = Rig.of(t, torch.float32, states={"y": 1}, parameters=trained(k=0.8), equations={"y": "-k*y"})
    near, far = (
        rig.on(dataset(trajectory(t + origin))).gradient(engine, "backprop", rtol=1e-5, atol=1e-7)
        for origin in (0, 1.7e9)
    )
    assert torch.equal(near.outputs, far.outputs) and torch.equal(near.grad_weights, far.grad_weights)
    assert_close(far.outputs[:, 0], np.exp(-0.8 * t), 1e-4)


@all_engines
def test_a_blow_up_fails_by_name_at_its_time_and_the_others_finish(engine):
    rig = riccati().on(starts(1.0, 0.25, -1.0))
    solution = rig.solve(engine, [1, 0], rtol=1e-5)
    assert rig.statuses(solution) == ["step_underflow", "reached_end", "reached_end"]
    assert solution.end[0] == pytest.approx(1, abs=1e-4) and solution.counts[0, 1:].sum() < 1000
    assert solution.outputs[1].isnan().all()
    assert_close(solution.outputs[[3, 5], 0], [0.5, -1 / 3], 1e-3)


@all_engines
def test_a_blow_up_on_fixed_steps_is_non_finite(engine):
    rig = riccati().on(starts(1.0, 0.25, t=np.linspace(0, 2, 21)))
    solution = rig.solve(engine, [1, 0], name="rk4", step=0.05)
    assert rig.statuses(solution) == ["non_finite", "reached_end"]
    assert 0.95 <= solution.end[0] <= 1.2


@our_ways
@pytest.mark.parametrize("name", ["dopri5", "euler"])
def test_a_failure_is_a_status_under_every_sensitivity(engine, sensitivity, name):
    rig = riccati().on(starts(1.0, np.nan, -1e6))
    solution = rig.gradient(engine, sensitivity, name=name, step=0.1, rtol=1e-3, max_steps=25)
    assert rig.statuses(solution)[:2] == ["reached_end", "non_finite"] and solution.status[2] < 0


@cache
def root():
    return Rig.of([0, 1], states={"y": 0}, parameters=trained(a=1), equations={"y": "a*sqrt(1 - t)"})


@all_ways
def test_nothing_is_evaluated_past_the_end(engine, sensitivity):
    assert float(root().solve(engine).outputs[-1]) == pytest.approx(2 / 3, abs=1e-5)
    assert root().derivative(engine, sensitivity, -1, 0, **TIGHT) == pytest.approx([2 / 3], abs=1e-6)


@all_engines
def test_leaving_the_equations_domain_is_non_finite(engine):
    rig = root().on(dataset(trajectory([0, 2])))
    solution = rig.solve(engine)
    assert rig.statuses(solution) == ["non_finite"] and solution.end[0] == pytest.approx(1, abs=0.05)


@all_engines
def test_max_step_and_max_steps_are_kept(engine):
    assert riccati().solve(engine, max_step=0.02, rtol=1e-3).counts[0, 1] in range(100, 105)
    spent = riccati().solve(engine, max_step=0.02, max_steps=30)
    assert riccati().statuses(spent) == ["step_budget"] and spent.counts[0, 1:].sum() == 30


@both_engines
def test_van_der_pol_spends_the_budget_of_dopri5_and_stiff_solves_it(engine):
    end, budget = {"native": (3000, None), "torch": (500, 300)}[engine]
    rig = Rig.of([0, end], states={"x": 2, "v": 0}, equations={"x": "v", "v": "1000*(1 - x^2)*v - x"})
    spent = rig.solve(engine, max_steps=budget)
    assert rig.statuses(spent) == ["step_budget"]
    assert "solver=stiff" in failure_finding(spent, rig.problem.schedule).fix

    def field(t, y):
        return [y[1], 1000 * (1 - y[0] ** 2) * y[1] - y[0]]

    wanted = solve_ivp(field, (0, end), [2, 0], "LSODA", rtol=1e-10, atol=1e-12).y[:, -1]
    assert_close(rig.solve(engine, name="stiff", max_steps=budget).outputs[-1], wanted, 1e-4)


@cache
def robertson():
    return Rig.of(
        [0, 40],
        states={"a": 1, "b": 0, "c": 0},
        parameters=trained(k1=0.04, k2=1e4, k3=3e7),
        equations={"a": "-k1*a + k2*b*c", "b": "k1*a - k2*b*c - k3*b^2", "c": "k3*b^2"},
    )


@pytest.mark.parametrize(("engine", "sensitivity"), [way for way in OURS if way[1] != "adjoint"])
def test_robertson_has_its_published_state_and_sensitivity(engine, sensitivity):
    cotangent = robertson().blank()
    cotangent[-1, 0] = 1
    solution = robertson().gradient(engine, sensitivity, cotangent, name="stiff")
    np.testing.assert_allclose(solution.outputs[-1], [0.7158271, 9.185535e-6, 0.2841637], rtol=1e-5)
    assert float(solution.grad_weights[0]) == pytest.approx(-4.24756, rel=1e-5)
    assert solution.counts[0, 1:].sum() < 200


@both_engines
def test_stiff_interpolates_a_very_stiff_solution_between_long_steps(engine):
    t = np.linspace(0, 3, 61)
    rig = Rig.of(t, states={"y": 1, "z": 1}, equations={"y": "-1e8*(y - cos(t)) - sin(t)", "z": "-1e8*z"})
    solution = rig.solve(engine, name="stiff", rtol=1e-5, atol=1e-7)
    assert_close(solution.outputs[1:], np.column_stack([np.cos(t), 0 * t])[1:], 1e-3)


RELAXATION_BY_K = (100 * np.cos(2) + (1 - 50**2) * np.sin(2)) / (1 + 50**2) ** 2


@cache
def relaxation():
    return Rig.of([0, 2], states={"y": 0}, parameters=trained(k=50), equations={"y": "-k*(y - cos(t))"})


@pytest.mark.parametrize("engine", ["torch", "torchdiffeq"])
@pytest.mark.parametrize("method", [{"rtol": 1e-4}, {"name": "rk4", "step": 0.02}], ids=str)
def test_an_unstable_backward_solve_is_right_or_says_that_it_drifted(engine, method):
    cotangent = torch.tensor([[0], [1.0]]).double()
    solution = relaxation().gradient(engine, "adjoint", cotangent, **method)
    right = float(solution.grad_weights) == pytest.approx(RELAXATION_BY_K, rel=1e-4)
    assert right or [finding.code for finding in solution.findings] == ["adjoint-drift"]


def test_interpolating_is_right_where_the_backward_solve_is_unstable():
    found = relaxation().derivative("torch", "interpolating", -1, 0, name="rk4", step=0.01)
    assert found == pytest.approx([RELAXATION_BY_K], rel=1e-3)


@cache
def integrator(hold):
    data = dataset(trajectory([0, 1], u=0), inputs=("u",), hold=hold)
    return Rig.of(data, states={"y": 0}, parameters=trained(a=1), equations={"y": "a*u"})


@both_engines
@pytest.mark.parametrize("name", TABLEAUS)
def test_a_narrow_pulse_is_integrated_exactly(engine, name):
    rig = integrator("previous").on(dataset(trajectory([0, 5, 5.01, 10], u=[0, 1, 0, 0]), inputs=("u",)))
    assert float(rig.solve(engine, name=name).outputs[-1]) == pytest.approx(0.01, rel=1e-10)


@our_ways
@pytest.mark.parametrize("hold", ["previous", "linear", "cubic"])
def test_each_hold_integrates_its_own_interpolant(engine, sensitivity, hold):
    t, u = 100 + np.array([0, 0.3, 1, 1.2, 2.5, 3]), np.array([1, -2, 0.5, 0.5, 3, 1])
    wanted = {
        "previous": u[:-1] @ np.diff(t),
        "linear": (u[1:] + u[:-1]) @ np.diff(t) / 2,
        "cubic": float(CubicSpline(t, u).integrate(t[0], t[-1])),
    }[hold]
    rig = integrator(hold).on(dataset(trajectory(t, u=u), inputs=("u",), hold=hold))
    assert rig.derivative(engine, sensitivity, -1, 0) == pytest.approx([wanted], rel=1e-10)
