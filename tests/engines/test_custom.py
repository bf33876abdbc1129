"""`model=custom`: modules as people write them for torchdiffeq, and events declared in Python."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from node_cli.diagnostic import DiagnosticError
from tests.engines.custom_rig import GRIDS, STARTS, Field, custom, staggered
from tests.engines.rig import OURS, WAYS, Rig, assert_close, firing_times, trained, whole_gradient
from tests.problems import dataset

RK4 = {"name": "rk4", "step": 0.1}
SOME_WAYS = [
    ("torch", "backprop"),
    ("torch", "forward"),
    ("torch", "interpolating"),
    ("torchdiffeq", "adjoint"),
]


def in_place(self, t, y):
    y *= -self.k
    t += 1
    y[:, 0] = y[:, 0] * 1.0
    return y * (t - 1)


def into_a_buffer(self, t, y):
    return self.out[: len(y)].detach().copy_(-self.k * t * y)


def with_enable_grad(self, t, y):
    with torch.enable_grad():
        y = y.requires_grad_()
        return -torch.autograd.grad((self.k * t * y * y / 2).sum(), y, create_graph=True)[0]


def without_enable_grad(self, t, y):
    return -torch.autograd.grad((self.k * t * y * y / 2).sum(), y, create_graph=True)[0]


def branching(self, t, y):
    if t > 100 or y.abs().max() > 100:
        return y
    return -self.k * t * y


# Each is y' = -k t y. A time for each row would broadcast against the wrong axis, or be refused.
COMPILED = {
    "broadcast": lambda self, t, y: -self.k * t * y,
    "expanded": lambda self, t, y: -self.k * torch.cat([y, t.expand(len(y), 1)], 1)[:, 2:] * y,
    "enable_grad": with_enable_grad,
    "no_enable_grad": without_enable_grad,
    "in_place": in_place,
    "closure": lambda self, t, y: -self.hidden() * t * y,
}
INTERPRETED = {
    "branching": branching,
    "float": lambda self, t, y: -self.k * math.sqrt(t.detach() ** 2) * y,
    "full": lambda self, t, y: -self.k * torch.full(y.shape, t, dtype=y.dtype) * y,
    "list": lambda self, t, y: -self.k * torch.tensor([t, t], dtype=y.dtype) * y,
    "new_tensor": lambda self, t, y: -self.k * y.new_full((2,), t) * y,
    "as_tensor": lambda self, t, y: -self.k * torch.as_tensor(t).item() * y,
    "numpy": lambda self, t, y: -self.k * float(np.asarray(t)) * y,
    "buffer": into_a_buffer,
}


def gaussian(function):
    module = Field(function, out=torch.zeros(3, 2, dtype=torch.float64))
    module.hidden = lambda k=module.k: k  # Reached by a closure, not by the module's attribute.
    return custom(module)


def assert_is_gaussian(solution):
    spent = np.concatenate([(np.square(t) - t[0] ** 2) / 2 for t in GRIDS])[:, None]
    y = np.repeat(STARTS, list(map(len, GRIDS)))[:, None] * [1, 2] * np.exp(-0.7 * spent)
    assert_close(solution.outputs[:, :2], y, 1e-5)
    assert_close(solution.grad_weights, [-2 * (spent * y).sum()], 2e-5)


@pytest.mark.parametrize("name", [*COMPILED, *INTERPRETED])
def test_a_field_written_for_one_time_is_right_with_rows_at_different_times(name):
    rig = gaussian((COMPILED | INTERPRETED)[name])
    for engine, sensitivity in SOME_WAYS if name in (*COMPILED, "branching") else SOME_WAYS[:1]:
        assert_is_gaussian(rig.gradient(engine, sensitivity, **RK4))
    assert_close(rig.solve("torch", **RK4).outputs, rig.gradient("torch", "backprop", **RK4).outputs, 1e-14)


@pytest.mark.parametrize("name", COMPILED)
def test_such_a_field_compiles(name):
    assert_is_gaussian(gaussian(COMPILED[name]).gradient("native", "backprop", **RK4))


@pytest.mark.parametrize("name", ["no_enable_grad", "branching"])
def test_such_a_field_has_a_jacobian_for_the_stiff_solver(name):
    rig = gaussian((COMPILED | INTERPRETED)[name])
    assert_is_gaussian(rig.gradient("torch", "backprop", name="stiff", rtol=1e-6))


@pytest.mark.parametrize(("engine", "sensitivity"), WAYS)
def test_a_frozen_parameter_and_one_used_through_exp(engine, sensitivity):
    frozen = nn.Parameter(torch.tensor(0.5), requires_grad=False)
    module = Field(lambda self, t, y: -self.frozen * self.k.exp() * y, frozen=frozen)
    solution, rate = custom(module).gradient(engine, sensitivity, rtol=1e-9), 0.5 * np.exp(0.7)
    spent = np.concatenate([np.array(t) - t[0] for t in GRIDS])
    total = 6 * np.repeat(STARTS, list(map(len, GRIDS))) * np.exp(-rate * spent)
    assert_close(solution.grad_weights, [-(rate * spent * total).sum()], 1e-6)


@pytest.mark.parametrize(("engine", "sensitivity"), WAYS)
def test_a_module_with_nothing_to_train_still_has_a_gradient_by_its_start(engine, sensitivity):
    rig = custom(Field(lambda self, t, y: torch.ones_like(y)).requires_grad_(False))
    solution = rig.gradient(engine, sensitivity)
    assert solution.grad_weights.shape == (0,)
    assert_close(solution.grad_parameters, [[2 * len(t)] * 2 for t in GRIDS], 1e-12)


class Driven(Field):
    def forward(self, t, y, u):
        return -self.k * t * y + u


def python_events(module):
    def halve(t, y):
        y[:, 0] = y[:, 0] * 0.5 + t
        return y

    return {
        "low": {"when": lambda t, y: y[:, 1] - module.k - 3 + 2 * t, "direction": "up", "set": halve},
        "timed": {"at": lambda: [1.2 * module.k, 0.3], "set": lambda t, y: y + module.k * t},
        "own": {"at": [module.k], "set": lambda t, y: y * 1.1},
        "dose": {"rows": "amount", "set": lambda t, y, amount: y + amount.mul_(2) * module.k},
        "kick": {"every_step": True, "set": lambda t, y, dt, u: y + dt * u * module.k},
        "late": {"when": lambda t, y: t - 2.4 * module.k, "stop": True},
    }


YAML_EVENTS = {
    "low": {"when": "b - k - 3 + 2*t", "direction": "up", "set": {"a": "a/2 + t"}},
    "timed": {"at": ["1.2*k", 0.3], "set": {"a": "a + k*t", "b": "b + k*t"}},
    "own": {"at": ["k"], "set": {"a": "1.1*a", "b": "1.1*b"}},
    "dose": {"rows": "amount", "set": {"a": "a + 2*amount*k", "b": "b + 2*amount*k"}},
    "kick": {"every_step": True, "set": {"a": "a + dt*u*k", "b": "b + dt*u*k"}},
    "late": {"when": "t - 2.4*k", "stop": True},
}


@pytest.mark.parametrize(("engine", "sensitivity"), OURS)
def test_python_events_of_every_trigger_equal_their_yaml_form(engine, sensitivity):
    data, method = dataset(*staggered(u=0.4, amount=0.1), inputs=("u",)), {"name": "rk4", "step": 0.23}
    equations = {"a": "u - k*t*a", "b": "u - k*t*b"}
    states = {"a": None, "b": None}
    twin = Rig.of(data, states=states, parameters=trained(k=0.7), equations=equations, events=YAML_EVENTS)
    rig = custom(Driven(None, python_events), data)
    found, wanted = (each.gradient(engine, sensitivity, **method) for each in (rig, twin))
    assert {firing.event for firing in twin.solve("native", **method).firings} == set(range(6))
    assert found.counts.tolist() == wanted.counts.tolist() and rig.statuses(found)[1] == "late"
    assert_close(found.outputs, wanted.outputs, 1e-12)
    assert_close(whole_gradient(found), whole_gradient(wanted), 1e-11)


@pytest.mark.parametrize(
    "times", [[], 0.6, np.array([0.6, 0.9]), torch.tensor([0.625]), range(1, 2)], ids=str
)
def test_event_times_may_be_written_in_any_usual_way(times):
    module = Field(lambda self, t, y: -y, lambda _: {"double": {"at": times, "set": lambda t, y: 2 * y}})
    found = firing_times(custom(module, dataset(staggered()[0])).solve("torch", name="euler"))
    assert found == np.ravel(times).tolist()


def keep(t, y):
    return y


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (lambda m: {"wen": keep, "stop": True}, "Did you mean 'when'"),
        (lambda m: {"when": "y - 1", "stop": True}, "not a function"),
        (lambda m: {"when": keep, "stop": "no"}, "True or False"),
        (lambda m: {"when": lambda y: y, "stop": True}, r"function of \(t, y\)"),
        (lambda m: {"every_step": True, "set": keep}, r"function of \(t, y, dt\)"),
        (lambda m: {"at": [2 * m.k], "set": keep}, "would not follow the training"),
        (lambda m: {"at": ["noon"], "set": keep}, "Give numbers"),
        (lambda m: {"at": [1]}, "no action"),
        (lambda m: {"when": keep, "stop": True}, r"returned shape \(\d+, 2\)"),
        (lambda m: {"when": lambda t, y: y[:, 0] < 1, "stop": True}, "crosses zero"),
        (lambda m: {"at": [0.6], "set": lambda t, y: None}, "returned None"),
    ],
)
def test_a_badly_declared_event_is_refused_with_its_fix(event, message):
    with pytest.raises(DiagnosticError, match=message):
        custom(Field(lambda self, t, y: -y, lambda module: {"bad": event(module)})).solve("torch")


@pytest.mark.parametrize("engine", ["torch", "torchdiffeq"])
def test_an_assertion_in_the_users_field_is_not_taken_for_a_solver_failure(engine):
    def field(self, t, y):
        assert t < 0.8, "mine"
        return -y

    with pytest.raises(AssertionError, match="mine"):
        custom(Field(field)).solve(engine)
