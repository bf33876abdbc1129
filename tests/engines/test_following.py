"""Compiled code equals the module: when the module changes, and whatever it takes out of torch."""

import linecache
import math
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import dlpack

from node_cli.diagnostic import DiagnosticError
from node_cli.engines.native import engine as native
from tests.engines.custom_rig import GRIDS, STARTS, Field, custom
from tests.engines.rig import assert_close

RK4 = {"name": "rk4", "step": 0.02}
SPENT = np.concatenate([np.array(t) - t[0] for t in GRIDS])[:, None]
FIRST = np.repeat(STARTS, list(map(len, GRIDS)))[:, None] * [1, 2]
FACTOR = 1


def holding(value, read):
    """A module with y' = -k y read(value)."""
    module = Field(lambda self, t, y: -self.k * y * read(self.value))
    if isinstance(value, torch.Tensor):
        module.register_buffer("value", value)
    else:
        module.value = value
    return module


def replacing(old, new, read=lambda value: value):
    module = holding(old, read)
    return module, lambda: setattr(module, "value", new)


def changing(value, read, change):
    return holding(value, read), lambda: change(value)


def in_a_closure():
    factor = 1

    def double():
        nonlocal factor
        factor = 2

    return Field(lambda self, t, y: -self.k * y * factor), double


def in_a_class():
    class Settings:
        factor = 1

    return holding(Settings(), lambda value: value.factor), lambda: setattr(Settings, "factor", 2)


def in_a_global():
    return holding(None, lambda _: FACTOR), lambda: setattr(sys.modules[__name__], "FACTOR", 2)


def in_the_mode():
    module = Field(lambda self, t, y: -self.k * y * (2 if self.training else 1))
    return module, module.train


def in_a_forward_hook():
    module = holding(nn.Identity(), lambda layer: layer(torch.ones((), dtype=torch.float64)))
    return module, lambda: module.value.register_forward_hook(lambda layer, given, result: 2 * result)


# Each gives a module whose rate is k, and a function that makes it 2 k.
CHANGES = {
    "mask": lambda: changing(torch.tensor([True, False]), torch.sum, lambda mask: mask.fill_(True)),
    "index": lambda: changing(torch.tensor([1]), lambda i: torch.arange(3)[i], lambda i: i.data.add_(1)),
    "real buffer": lambda: changing(torch.ones(1).double(), lambda x: x, lambda x: x.mul_(2)),
    "buffer as a list": lambda: changing(
        torch.ones(1).double(), lambda x: x.tolist()[0], lambda x: x.mul_(2)
    ),
    "large buffer": lambda: changing(torch.ones(10**5).double(), lambda x: x[-1], lambda x: x.mul_(2)),
    "new buffer": lambda: replacing(torch.ones(1), torch.full((1,), 2.0)),
    "number": lambda: replacing(1.0, 2.0),
    "text": lambda: replacing("a", "ab", len),
    "list": lambda: changing([1], sum, lambda items: items.append(1)),
    "dict": lambda: changing({"a": [{"b": 1}]}, lambda d: d["a"][0]["b"], lambda d: d["a"][0].update(b=2)),
    "array": lambda: changing(np.ones(1), torch.from_numpy, lambda array: array.fill(2)),
    "namespace": lambda: changing(SimpleNamespace(a=1), lambda n: n.a, lambda n: setattr(n, "a", 2)),
    **{
        each.__name__: each
        for each in (in_a_closure, in_a_class, in_a_global, in_the_mode, in_a_forward_hook)
    },
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_bound_solver_follows_a_change_in_the_module(name, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 1)
    module, change = CHANGES[name]()
    rig = custom(module)
    solver = rig.solver("native", **RK4)
    for factor in (1, 2):
        found, y = solver.gradient(rig.weights, rig.parameters), FIRST * np.exp(-0.7 * factor * SPENT)
        assert_close(found.outputs[:, :2], y, 1e-7)
        assert_close(found.grad_weights, [-2 * factor * (SPENT * y).sum()], 1e-7)
        change() if factor == 1 else None


def test_event_times_are_followed_too():
    times = [0.6]
    rig = custom(Field(lambda self, t, y: -y, lambda _: {"double": {"at": times, "set": lambda t, y: 2 * y}}))
    solver = rig.solver("native")
    times[0] = 0.8
    found = solver.solve(rig.weights, rig.parameters, log_events=True)
    assert [firing.t for firing in found.firings] == pytest.approx([0.8, 0.3, 0.55])


def test_a_counter_and_a_change_of_mode_cause_no_further_tracing(monkeypatch):
    class Tally:
        calls = 0

    calls, array = 0, np.zeros(1)

    def counted(self, t, y):
        nonlocal calls
        self.calls, Tally.calls, calls, array[0] = self.calls + 1, Tally.calls + 1, calls + 1, array[0] + 1
        self.times.append(t)
        return -self.k * y

    traced, trace = [], native.trace
    monkeypatch.setattr(native, "trace", lambda function: traced.append(function) or trace(function))
    module, counts = Field(counted, calls=0, times=[]), []
    rig = custom(module)
    solvers = [rig.solver("native"), rig.solver("native", **RK4)]
    for _ in range(3):
        for training in (True, False):
            module.train(training)
            assert not any(solver.solve(rig.weights, rig.parameters).failed for solver in solvers)
        counts.append(len(traced))
    assert counts == [4, 4, 4] and (module.calls, Tally.calls, calls, array[0], module.times) == (
        0,
        0,
        0,
        0,
        [],
    )


def test_a_change_that_cannot_be_compiled_is_refused_at_the_next_solve():
    module, change = replacing(torch.cos, torch.special.bessel_j0, lambda f: f(module.k))
    rig = custom(module)
    solver = rig.solver("native")
    change()
    with pytest.raises(DiagnosticError, match="bessel_j0"):
        solver.solve(rig.weights, rig.parameters)


def test_a_count_of_calls_that_matters_only_later_is_refused():
    def warming_up(self, t, y):
        self.calls += 1
        return -self.k * y * (2 if self.calls > 5000 else 1)

    (finding,) = custom(Field(warming_up, calls=0)).refusals("native")
    assert finding.message.endswith(": calls")


def test_a_backward_pass_that_clips_is_refused():
    def clipped(self, t, y):
        rate = -self.k * y
        if rate.requires_grad:
            rate.register_hook(lambda gradient: gradient.clamp(-1e3, 1e3))
        return rate

    assert "clips" in custom(Field(clipped)).refusals("native")[0].message


def assigned(late):
    values = torch.zeros(1, dtype=torch.float64)
    values.numpy()[0] = late
    return values


# Each takes a 0-dim tensor that is 0 or 1, and gives it back by way of Python.
ESCAPES = {
    "item": lambda x: x.item(),
    "float": float,
    "int": int,
    "bool": bool,
    "complex": lambda x: complex(x).real,
    "index": lambda x: [0, 1][x.long()],
    "format": lambda x: float(f"{x:.1f}"),
    "math": lambda x: math.sin(x) / math.sin(1),
    "max": lambda x: max(x, 0.5) * 2 - 1,
    "in": lambda x: 1 in x[None],
    "tolist": lambda x: x.tolist(),
    "data": lambda x: x.data.tolist(),
    "numpy": lambda x: float(x.numpy()),
    "asarray": lambda x: float(np.asarray(x)),
    "array of a list": lambda x: np.array([x]).sum(),
    "ufunc": lambda x: float(np.abs(x)),
    "into numpy": assigned,
    "tensor": lambda x: torch.tensor([x]),
    "tensor by keyword": lambda x: torch.tensor(data=[[x]]),
    "as_tensor": lambda x: torch.as_tensor((x,)),
    "torch.asarray": lambda x: torch.asarray([x]),
    "Tensor": lambda x: torch.Tensor([x]),
    "Tensor of truth": lambda x: torch.Tensor([x > 0.5]),
    "LongTensor": lambda x: torch.LongTensor([x.long()]),
    "new_tensor": lambda x: x.new_tensor([x]),
    "new": lambda x: x.new([x]),
    "full": lambda x: torch.full((1,), x),
    "list index": lambda x: torch.arange(2)[[x.long(), 0],][:1],
    "dlpack": lambda x: torch.from_dlpack(x),
    "dlpack capsule": lambda x: dlpack.from_dlpack(dlpack.to_dlpack(x)),
    "numpy dlpack": lambda x: float(np.from_dlpack(x)),
    "storage": lambda x: float(any(x.untyped_storage().tolist())),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "apply": lambda x: x.clone().apply_(lambda value: value),
}


@pytest.mark.parametrize("name", ESCAPES)
def test_a_value_that_leaves_torch_is_never_compiled_in(name):
    """It is 0 on every example row, so that comparing a few calls would not find it."""
    rig = custom(Field(lambda self, t, y: -self.k * y * ESCAPES[name]((t > 0.75).double())))
    (finding,) = rig.refusals("native")
    assert finding.file == __file__ and "tracing it" not in finding.message
    late = custom(Field(lambda self, t, y: -self.k * y * ESCAPES[name]((t > 0.05).double())))
    steps = [
        [1, 1, 1 - 0.7 * 0.9],
        [1, 1 - 0.7 * 0.2, (1 - 0.7 * 0.2) * (1 - 0.7 * 1.3)],
        [1, 1 - 0.7 * 1.25],
    ]
    assert_close(
        late.solve("torch", name="euler").outputs[:, :2], FIRST * np.concatenate(steps)[:, None], 1e-12
    )


def overwrites_the_state(self, t, y):
    rate = -self.k * y
    y[:, 0].clamp_(min=0)  # here
    return rate + y


def overwrites_the_time(self, t, y):
    rate = -self.k * t * y
    t += 1  # here
    return rate


def overwrites_a_result_late(self, t, y):
    rate = torch.tanh(self.k * y)
    if t > 0.6:
        rate *= 2  # here
    return -rate


@pytest.mark.parametrize("function", [overwrites_the_state, overwrites_the_time, overwrites_a_result_late])
@pytest.mark.parametrize(
    ("engine", "sensitivity"),
    [("torch", name) for name in ("backprop", "checkpoint", "forward", "adjoint")]
    + [("torchdiffeq", "backprop")],
)
def test_a_write_that_spoils_the_gradient_is_named_at_its_line(function, engine, sensitivity):
    with pytest.raises(DiagnosticError) as raised:
        custom(Field(function)).gradient(engine, sensitivity, name="euler")
    finding = raised.value.diagnostic
    assert (finding.code, finding.file) == ("writes-to-input", __file__)
    assert linecache.getline(__file__, finding.line).endswith("# here\n")
