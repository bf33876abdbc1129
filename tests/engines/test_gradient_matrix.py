"""Solver x sensitivity x event x engine, to 1e-5 in every component of the gradient.

Adaptive methods are held to finite differences of SciPy's solution. Where the solution depends on the steps
(fixed steps, or an action after every step), they are finite differences on those same steps.
"""

from functools import cache
from itertools import combinations, product

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from node_cli.engines.diffeq import METHODS
from node_cli.ode.method import ADAPTIVE
from node_cli.ode.tableaus import TABLEAUS
from tests.engines.rig import CONTINUOUS, WAYS, Rig, central_differences, trained
from tests.problems import dataset, trajectory

GRIDS = ([0, 0.25, 0.7, 1], [0, 0.45, 0.55, 0.9])  # As shares of the span.
DOSES, INPUTS = [0.5, 0, 1.5, 0], [0.3, 0.8, 0.1, 0.6]
EVENTS = {
    "none": {},
    "when": {"when": "x - 1 - c*span - t/10", "set": {"z": "e*z + t", "mode": 1.5}},
    "stop": {"when": "x - 1 - c*span - t/10", "set": {"z": "e*z + t", "x": "x + 10*t"}, "stop": True},
    "at": {"at": ["c*span/2", "0.6*span"], "set": {"z": "e*z + t", "mode": 1.5}},
    "rows": {"rows": "dose", "set": {"z": "e*z + c*dose"}},
    "every_step": {"every_step": True, "set": {"z": "z + e*c*x*dt"}},
}
# A continuous adjoint differs from the derivative of the steps by the method's own error, so a low order
# needs short steps. These are the span and the number of steps in it.
CONTINUOUS_GRIDS = {"euler": (2e-4, 250), "heun": (0.05, 80), "midpoint": (0.05, 80), "rk4": (1.0, 40)}


def data_of(kind, span):
    trajectories = [
        trajectory(span * np.array(grid), str(i), covariates={"span": span}, dose=DOSES, u=INPUTS)
        for i, grid in enumerate(GRIDS)
    ]
    return dataset(*trajectories, inputs=("u",) if kind == "rows" else ())


@cache
def rig_of(kind, span=1.0):
    if span != 1:
        return rig_of(kind).on(data_of(kind, span))
    used = {"a": 2.0, "k": 0.6} | ({} if kind == "none" else {"c": 0.7, "e": 1.3})
    return Rig.of(
        data_of(kind, span),
        states={"x": "1 + own*span", "z": 0.5, "mode": 1},
        parameters=trained(**used) | {"own": {"init": 0.1, "per_trajectory": True}},
        equations={"x": "a*mode - k*x*z/4 + sin(t)", "z": "k*x^2" + " + u" * (kind == "rows"), "mode": 0},
        observe={"later": "x*z + t"},
        events={"event": EVENTS[kind]} if EVENTS[kind] else {},
    )


def by_scipy(kind, grid, own, a, k, c=0, e=0):
    """The same model, written out by hand."""

    def field(t, y, u):
        return [a * y[2] - k * y[0] * y[1] / 4 + np.sin(t), k * y[0] ** 2 + u, 0]

    def condition(t, y, u):
        return y[0] - 1 - c - t / 10

    condition.terminal = True
    t, y, u, outputs, waiting, stopped = 0.0, [1 + own, 0.5, 1], 0.0, [], kind in ("when", "stop"), False
    for goal in sorted([*grid, *([c / 2, 0.6] if kind == "at" else [])]):
        while t < goal and not stopped:
            events = condition if waiting else None
            found = solve_ivp(field, (t, goal), y, "DOP853", events=events, args=(u,), rtol=1e-13, atol=1e-14)
            t, y = found.t[-1], found.y[:, -1]
            if found.status == 1:
                waiting, stopped = False, kind == "stop"
                y = [y[0] + 10 * t * stopped, e * y[1] + t, 1 if stopped else 1.5]
        if goal not in grid:
            y = [y[0], e * y[1] + t, 1.5]
            continue
        if kind == "rows":
            u, dose = INPUTS[grid.index(goal)], DOSES[grid.index(goal)]
            y = [y[0], e * y[1] + c * dose if dose else y[1], y[2]]
        outputs.append([*y, y[0] * y[1] + t])
    return outputs


def variables(rig):
    return torch.cat([rig.weights, rig.parameters[:, 0]])


@cache
def exact(kind):
    def outputs(x):
        pairs = zip(GRIDS, x[-2:].tolist(), strict=True)
        return np.concatenate([by_scipy(kind, grid, own, *x[:-2].tolist()) for grid, own in pairs])

    x, cotangent = variables(rig_of(kind)), rig_of(kind).cotangent().numpy()
    return outputs(x), central_differences(lambda x: (outputs(x) * cotangent).sum(), x, 1e-4)


def on_its_own_steps(rig, engine, sensitivity, method):
    solver = rig.solver(engine, **method)
    if method["name"] in ADAPTIVE:
        # A continuous adjoint takes a plain solve's steps, and the others those that suit the derivative.
        solver = rig.solver("torch", sensitivity=sensitivity, **method)
        solver = solver.on_recorded_grid(rig.weights, rig.parameters)
    elif engine == "torch":
        solver = rig.solver("native", **method)  # The same grid, and far quicker.

    def outputs(x):
        return solver.solve(x[:-2], torch.cat([x[-2:, None], rig.parameters[:, 1:]], 1)).outputs

    x, cotangent = variables(rig), rig.cotangent()
    return outputs(x), central_differences(lambda x: float((outputs(x) * cotangent).sum()), x, 1e-4)


def relative_error(solver, sensitivity, kind, engine):
    span, steps = (CONTINUOUS_GRIDS if sensitivity in CONTINUOUS else {}).get(solver, (1.0, 12))
    tolerance = 1e-7 if kind == "every_step" else {"bosh3": 1e-8}.get(solver, 1e-9)
    rig = rig_of(kind, span)
    method = {"name": solver, "rtol": tolerance, "atol": tolerance, "step": span / steps}
    converged = solver in ADAPTIVE and kind != "every_step"
    outputs, wanted = exact(kind) if converged else on_its_own_steps(rig, engine, sensitivity, method)
    solution = rig.gradient(engine, sensitivity, rig.cotangent(), **method)
    assert rig.statuses(solution) == ["event" if kind == "stop" else "reached_end"] * 2
    assert not solution.findings
    np.testing.assert_allclose(solution.outputs, outputs, rtol=1e-6)
    return np.abs(
        torch.cat([solution.grad_weights, solution.grad_parameters[:, 0]]).numpy() / wanted - 1
    ).max()


def is_offered(solver, sensitivity, kind, engine):
    if engine == "torchdiffeq":
        return solver in METHODS and kind == "none"
    return (solver, sensitivity) != ("stiff", "adjoint")


def pairs_of(case):
    return set(combinations(enumerate(case), 2))


def covering(cases):
    """A few cases, chosen greedily, in which every pair of choices occurs."""
    missing, chosen = set().union(*map(pairs_of, cases)), []
    while missing:
        chosen.append(max(cases, key=lambda case: len(pairs_of(case) & missing)))
        missing -= pairs_of(chosen[-1])
    return chosen


_EVERY = ((solver, way[1], kind, way[0]) for way, solver, kind in product(WAYS, TABLEAUS, EVENTS))
MATRIX = [case for case in _EVERY if is_offered(*case)]
PAIRWISE = covering(MATRIX)


@pytest.mark.parametrize(
    "case",
    [case if case in PAIRWISE else pytest.param(case, marks=pytest.mark.exhaustive) for case in MATRIX],
    ids="-".join,
)
def test_every_component_of_the_gradient_is_right(case, record_property):
    error = relative_error(*case)
    record_property("relative_error", float(error))
    assert error <= 1e-5
