"""What cannot be compiled goes to torchdiffeq, with one warning that names the line and the reason."""

import linecache
import warnings
from functools import partial

import pytest
import torch
import torchdiffeq

import node_cli
from tests.dropin.rig import Counted, T, assert_like_torchdiffeq, native, randn


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def branching(t, y):
    return y if t < 0.5 else -y


def spectral(t, y):
    return torch.fft.ifft(torch.fft.fft(y) / 2).real


def with_callback(t, y):
    return -y


with_callback.callback_step = lambda *_: None
CASES = {  # The function, other arguments, some of the reason, and some of the line.
    "branch": (branching, {}, "depends on a tensor's value", "if t < 0.5"),
    "operation": (spectral, {}, "fft", "torch.fft"),
    "numpy": (lambda t, y: y + torch.tensor(y.detach().numpy()), {}, "out of torch", "numpy()"),
    "write": (lambda t, y: torch.eye(3, 2).double().mul_(y), {}, "writes to a tensor", "mul_"),
    "backward": (lambda t, y: Reversed.apply(y), {}, "of its own, in Reversed", "solve("),
    "method": (lambda t, y: -y, {"method": "heun3"}, "heun3", "solve("),
    "option": (lambda t, y: -y, {"options": {"first_step": 0.1}}, "first_step", "solve("),
    "callback": (with_callback, {}, "callback_step", "solve("),
}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_torchdiffeqs_own_result_and_one_warning(name):
    (func, given, reason, line), y0 = CASES[name], randn(3, 2)

    def ours(*arguments, solve=node_cli.odeint, **options):
        return solve(*arguments, **options)

    with pytest.warns(node_cli.FallbackWarning, match=reason) as caught:
        for _ in range(2):
            assert_like_torchdiffeq(func, y0, [y0], tolerance=0, ours=ours, rtol=1e-4, **given)
    (warning,) = caught
    assert warning.filename == __file__ and line in linecache.getline(__file__, warning.lineno)
    with pytest.raises(node_cli.DiagnosticError, match=reason):
        native(func, y0, **given)


def test_a_function_that_accumulates_sees_only_torchdiffeqs_calls():
    def total_by(solve):
        terms = []
        for _ in range(2):
            solve(lambda t, y: terms.append(y.square().sum()) or -y, torch.ones(2), T, method="rk4")
        return torch.stack(terms)

    with pytest.warns(node_cli.FallbackWarning, match="keeps or adds up"):
        assert torch.equal(total_by(node_cli.odeint), total_by(torchdiffeq.odeint))


class Stateful(torch.nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope, self.calls, self.total, self.u = slope, 0, 0.0, torch.arange(12.0).double()

    def forward(self, t, y):
        self.calls += 1
        return self.slope(self, t, y)


def adding_up(f, t, y):
    f.total = f.total + f.u.sum()
    return -y


STATEFUL = {
    "an input for each step": lambda f, t, y: f.u[(f.calls - 1) // 4] - y,
    "a schedule": lambda f, t, y: y if f.calls < 6 else y / 2,
    "a penalty": adding_up,
    "a branch": lambda f, t, y: f.u[f.calls - 1] * y if t < 0.5 else y,
    "dropout": lambda f, t, y: torch.nn.functional.dropout(y),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_fallback_leaves_the_state_that_torchdiffeq_would(name):
    def after(solve):
        torch.manual_seed(0)
        found = solve(f := Stateful(STATEFUL[name]), torch.ones(9).double(), T, method="rk4")
        return found, f.calls, f.total

    with pytest.warns(node_cli.FallbackWarning):
        for _ in range(2):
            torch.testing.assert_close(after(node_cli.odeint), after(torchdiffeq.odeint), rtol=0, atol=0)


def test_a_vectorised_jacobian_is_torchdiffeqs():
    f, y0 = Counted(), randn(2)
    with pytest.warns(node_cli.FallbackWarning, match="batched"):
        found, wanted = (
            torch.autograd.functional.jacobian(partial(solve, f, t=T, method="rk4"), y0, vectorize=True)
            for solve in (node_cli.odeint, torchdiffeq.odeint)
        )
    torch.testing.assert_close(found, wanted)


def test_dropout_falls_back_only_in_training():
    f, y0 = Counted(), randn(3, 2)
    f.net.append(torch.nn.Dropout())
    with pytest.warns(node_cli.FallbackWarning, match="random"):
        node_cli.odeint(f, y0, T, method="rk4")
    assert_like_torchdiffeq(f.eval(), y0, [y0])


@pytest.mark.parametrize("unseen", ["script", "noise", "count", "buffer"])
def test_a_result_that_changes_unseen_is_not_taken_for_a_constant(unseen):
    f, y0, calls = Counted(), randn(3, 2), torch.zeros(())
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(f.net)
    func = {
        "script": lambda t, y: scripted(y) - y,
        "noise": lambda t, y: torch.empty(0).numel() + torch.randint(1000, (1,)) * y,
        "buffer": lambda t, y: y / calls.add_(1),
        "count": lambda t, y: f(t, y) / f.nfe,
    }[unseen]
    with pytest.raises(node_cli.DiagnosticError, match=r"from one call to the next|changes as it is called"):
        native(func, y0)


@pytest.mark.parametrize("given", [{"method": "rk4", "options": {"step_size": 0.3}}, {"rtol": 1e-9}])
def test_a_second_derivative_is_of_the_function_as_it_was_solved(given):
    f, y0, encoded = Counted(), randn(3, 2), randn(3, 2)

    def slope_of(solve):
        def slope(_, y0, t, **given):
            scale = encoded.exp()
            found = solve(lambda t, y: f(t, y) * scale + encoded, y0, t, **given)
            scale = torch.zeros(3, 2).double()
            return torch.autograd.grad(found.square().sum(), [y0, encoded], create_graph=True)

        return slope

    ours, theirs = slope_of(node_cli.odeint), slope_of(torchdiffeq.odeint)
    with pytest.warns(node_cli.FallbackWarning, match="differentiated again"):
        assert_like_torchdiffeq(None, y0, [y0, encoded, *f.parameters()], ours=ours, theirs=theirs, **given)


def test_transforms_of_torch_func_fall_back():
    solve = partial(node_cli.odeint, lambda t, y: -y, t=T, method="rk4")
    with pytest.warns(node_cli.FallbackWarning, match="transform"):
        found = torch.func.jacfwd(solve)(torch.tensor(2.0).double())
    torch.testing.assert_close(found, (-T).exp(), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"method": "rk5"}, ValueError),
        ({"t": T[[0, 2, 1]]}, AssertionError),
        ({"t": torch.arange(3)}, TypeError),
        ({"func": lambda t, y: y.missing}, AttributeError),
        ({"options": {"engine": "c"}}, ValueError),
        ({"func": branching, "method": "stiff"}, node_cli.DiagnosticError),
    ],
)
def test_a_mistake_gives_its_own_error_and_no_warning(changes, error):
    with pytest.raises(error):
        node_cli.odeint(**{"func": lambda t, y: -y, "y0": randn(2), "t": T} | changes)


def test_an_adjoint_with_its_own_step_takes_it():
    y0, steps = torch.ones(1).double().requires_grad_(), ({"step_size": 0.1}, {"step_size": 0.01})
    with pytest.warns(node_cli.FallbackWarning, match="step_size"):
        y = node_cli.odeint_adjoint(
            lambda t, y: y,
            y0,
            T[[0, 3]],
            method="euler",
            options=steps[0],
            adjoint_options=steps[1],
            adjoint_params=(),
        )
    assert torch.autograd.grad(y[-1], y0)[0] == pytest.approx(1.01**100)
