"""The three functions mean what torchdiffeq's do."""

import math
import random
import subprocess
import sys
from functools import partial

import pytest
import torch
import torchdiffeq
from scipy.integrate import solve_ivp

import node_cli
from tests.dropin.rig import TIGHT, Counted, T, assert_like_torchdiffeq, native, network, randn
from tests.sampling import sampled

FIXED, ADAPTIVE = ["euler", "midpoint", "heun2", "rk4"], ["dopri5", "dopri8", "bosh3"]
SHAPES = [(), (1,), (3,), (1, 3), (9, 3), (3, 3), (4, 1, 3), (1, 5, 3), (2, 2, 3)]


def problem(seed):
    pick = random.Random(seed).choice
    dtype, shape, kind = pick([torch.float32, torch.float64]), pick(SHAPES), pick(["tensor", "tuple", "odd"])
    width = shape[-1] if shape else 1
    net, rate, y = network(width, width).to(dtype), randn(dtype=dtype), randn(*shape, dtype=dtype)

    def slope(t, y):
        return net(y.reshape(-1, width)).view_as(y) * (1 + t).sin() - rate.exp() * y

    def slopes(t, state):
        change = slope(t, state[0])
        return change, (change**2).sum(-1) if kind == "tuple" and shape else change.mean() * state[1]

    other = randn(*(shape[:-1] if kind == "tuple" else (2,)), dtype=dtype)
    times = torch.rand(pick([1, 2, 6]), dtype=pick([dtype, torch.float64])).add(0.1).cumsum(0) / 3 - 0.4
    t = (times if pick([True, False]) else times.flip(0)).requires_grad_(pick([True, False]))
    by = [y, other, rate, *net.parameters(), *[t] * t.requires_grad]
    return (slope, y, by, t) if kind == "tensor" else (slopes, (y, other), by, t), dtype, pick


@pytest.mark.parametrize("seed", sampled(range(60), 5))
def test_any_problem_agrees_to_rounding_on_fixed_steps_and_to_the_tolerance_on_adaptive_ones(seed):
    arguments, dtype, pick = problem(seed)
    single = dtype == torch.float32
    options = pick([{}, {"step_size": 0.07}, {"step_size": 5.0}])
    assert_like_torchdiffeq(*arguments, 2e-5 if single else 1e-12, method=pick(FIXED), options=options)
    tolerances = {"rtol": 1e-6, "atol": 1e-7} if single else {"rtol": 1e-8, "atol": 1e-10}
    if len(arguments[3]) > 1:
        ours = partial(
            native, by=pick([node_cli.odeint, partial(node_cli.odeint_adjoint, adjoint_params=arguments[2])])
        )
        method = pick(ADAPTIVE)

        def theirs(*given, method, **_):
            return torchdiffeq.odeint(*given, **({"rtol": 1e-7, "atol": 1e-8} if single else TIGHT))

        assert_like_torchdiffeq(
            *arguments, 2e-4 if single else 2e-6, ours, theirs, method=method, **tolerances
        )


def test_the_result_is_a_tensor_of_its_own_that_begins_with_the_start():
    y0 = randn(5, 2)
    found = native(Counted(), y0)
    assert found.is_contiguous() and torch.equal(found[0], y0)
    found[1:] *= 0
    assert torch.equal(*torch.autograd.grad(found.sum(), y0), torch.ones_like(y0))


@pytest.mark.parametrize("angles", [[0.0], [0.0, 0.0], [1e-8], [0.0, 0.5, 1.0], [1e-12, 1e-8, 1.0]])
def test_a_pendulum_at_rest_has_the_gradient_of_its_linearisation(angles):
    torque, y0 = torch.zeros(()).double().requires_grad_(), torch.tensor([[x, 0] for x in angles]).double()
    found = native(lambda t, y: torch.stack([y[:, 1], torque - y[:, 0].sin()], 1), y0, 20 * T)
    assert torch.autograd.grad(found[-1, 0, 0], torque)[0] == pytest.approx(1 - math.cos(20), rel=1e-4)


def test_a_fast_state_at_rest_beside_a_moving_one_has_its_gradient():
    drive, y0 = torch.zeros(()).double().requires_grad_(), torch.tensor([0.0, 1]).double()
    found = native(lambda t, y: torch.stack([drive - 1000 * y[0], -0.1 * y[1]]), y0, 10 * T)
    assert torch.autograd.grad(found[-1].sum(), drive)[0] == pytest.approx(1e-3, rel=1e-4)


def test_a_row_at_rest_meets_the_pulse_that_the_others_meet():
    y0, t = torch.tensor([[1.0], [0], [2]]).double(), 6 * T[[0, 3]]
    found = native(lambda t, y: (t > 5) * (t < 5.9) * 1.0 - y, y0, t)
    assert found[1, 1, 0] == pytest.approx((1 - math.exp(-0.9)) * math.exp(-0.1), rel=1e-4)


def test_a_grid_constructor_gives_the_steps():
    f, options = Counted(), {"grid_constructor": lambda f, y, t: torch.linspace(t[0], t[-1], 8).double()}
    assert_like_torchdiffeq(
        f, randn(5, 2), [*f.parameters()], T.flip(0), 1e-12, method="rk4", options=options
    )


def test_each_part_of_a_tuple_meets_its_own_tolerance():
    y0, t = (torch.ones(4000).double(), torch.tensor([1e-8, 0]).double()), T * 20

    def func(t, y):
        return 0 * y[0], torch.stack([-y[1][1], y[1][0]])

    found = native(func, y0, t, rtol=(1e-3, 1e-7), atol=(1.0, 1e-16))[1]
    torch.testing.assert_close(found[:, 0], 1e-8 * t.cos(), rtol=0, atol=2e-14)


@pytest.mark.exhaustive
def test_the_stiff_method_solves_robertsons_problem():
    def func(t, y):
        net, made = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return torch.stack([-net, net - made, made])

    t, y0 = T * 3e4, torch.tensor([1.0, 0, 0]).double()
    wanted = solve_ivp(lambda t, y: func(t, torch.tensor(y)), (0, 3e4), y0, "Radau", t, rtol=1e-9, atol=1e-14)
    found = native(func, y0, t, method="stiff", atol=1e-13)
    torch.testing.assert_close(found, torch.tensor(wanted.y.T), rtol=1e-5, atol=1e-13)


@pytest.mark.parametrize("method", ["dopri5", "rk4"])
def test_gradcheck_by_the_state_and_the_times(method):
    solve = partial(native, Counted(), method=method, **TIGHT)
    assert torch.autograd.gradcheck(solve, (randn(3, 2), T.clone().requires_grad_()))


def test_the_adjoint_gives_unused_parameters_zeros_and_unlisted_ones_nothing():
    f, y0 = Counted(), randn(3, 2)
    f.spare = torch.nn.Linear(1, 1)
    native(f, y0, by=node_cli.odeint_adjoint, adjoint_options={"norm": "seminorm"}).sum().backward()
    assert not f.spare.weight.grad.any() and (wanted := f.net[0].bias.grad).all()
    f.zero_grad()
    native(f, y0, by=node_cli.odeint_adjoint, adjoint_params=[f.net[0].bias]).sum().backward()
    assert torch.equal(f.net[0].bias.grad, wanted) and f.net[0].weight.grad is None


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_an_events_time_and_state_have_their_closed_form_gradients(reverse):
    g, floor, height, t0 = given = [torch.tensor(x).double().requires_grad_() for x in (9.8, 0.5, 80.0, 0.3)]
    time, (h, v) = native(
        lambda t, y: (y[1], -g),
        (height, 0 * height),
        t0,
        by=node_cli.odeint_event,
        event_fn=lambda t, y: torch.stack([y[0] - floor, y[0] - 100]),
        reverse_time=reverse,
    )
    fall = (2 * (height - floor) / g).sqrt() * (-1 if reverse else 1)
    for found, wanted in ((time, t0 + fall), (v[1], -g * fall), (h[1], floor * 1)):
        by = [
            torch.autograd.grad(x, given, retain_graph=True, materialize_grads=True) for x in (found, wanted)
        ]
        torch.testing.assert_close((found, by[0]), (wanted, by[1]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("adjoint", [False, True])
def test_an_event_agrees_with_torchdiffeqs(adjoint):
    f, y0, t0 = Counted(), randn(3, 2), torch.tensor(0.2).double().requires_grad_()
    ours, theirs = (
        partial(module.odeint_event, odeint_interface=module.odeint_adjoint if adjoint else module.odeint)
        for module in (node_cli, torchdiffeq)
    )
    given = {"event_fn": lambda t, y: y.square().mean().tanh() + t - 2, **TIGHT}
    assert_like_torchdiffeq(f, y0, [y0, t0, *f.parameters()], t0, ours=ours, theirs=theirs, **given)


@pytest.mark.exhaustive
def test_an_event_at_the_start_is_found_there_and_a_missing_one_is_named():
    y0, decay = torch.ones(1).double(), lambda t, y: 0 * y
    assert native(decay, y0, T[:2], event_fn=lambda t, y: y - 1)[0] == 0
    with pytest.raises(node_cli.DiagnosticError, match="no event by"):
        native(decay, y0, T[:2], event_fn=lambda t, y: y + 1)


def test_a_failed_solve_names_its_time_its_row_and_its_reason():
    y0 = torch.tensor([[0.1], [-2.0]]).double()
    with pytest.raises(AssertionError, match=r"At t = 0\.5 in row 1: underflow in dt"):
        native(lambda t, y: y * y, y0, T.flip(0))
    with pytest.raises(node_cli.DiagnosticError, match="max_num_steps exceeded") as failure:
        native(lambda t, y: y * y, y0, T, options={"max_num_steps": 1, "max_step": 0.01})
    assert math.isfinite(failure.value.diagnostic.t)


@pytest.mark.exhaustive
def test_it_imports_neither_hydra_nor_pandas():
    code = "import sys, torch, node_cli; node_cli.odeint(lambda t, y: -y, torch.ones(2), torch.arange(2.))"
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; print(*sys.modules)"], text=True
    ).split()
    assert "node_cli.dropin.api" in loaded and not {"hydra", "omegaconf", "pandas", "torchdiffeq"} & set(
        loaded
    )


@pytest.mark.parametrize(("method", "times"), [("euler", 2), ("euler", 5), ("heun2", 3), ("rk4", 2)])
@pytest.mark.parametrize("way", [1, -1])
def test_a_very_short_solve_is_torchdiffeqs_and_compiles_nothing(sources, method, times, way):
    t = (way * torch.rand(times, dtype=torch.float64).cumsum(0)).requires_grad_()
    a, b, k = (torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 2), (), (2,)))

    def results(odeint):
        y = odeint(lambda t, y: (-k * y[0] * y[1] + t, (t * y[0]).sum()[None]), (a, b), t, method=method)
        return *y, *torch.autograd.grad(sum(part.sin().sum() for part in y), (a, b, k, t))

    torch.testing.assert_close(results(node_cli.odeint), results(torchdiffeq.odeint), rtol=1e-12, atol=1e-13)
    assert not sources


def test_a_very_short_solve_that_fails_says_so():
    with pytest.raises(node_cli.DiagnosticError, match="non-finite"):
        node_cli.odeint(lambda t, y: y.sqrt(), -torch.ones(2), torch.tensor([0.0, 1]), method="euler")
