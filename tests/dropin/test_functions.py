"""Whatever a function closes over or becomes, a solve is of the function as it then is."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchdiffeq
from torch import nn

import node_cli
from tests.dropin.rig import Counted, T, assert_like_torchdiffeq, batch_of, native, network, randn
from tests.sampling import sampled

slow = pytest.mark.exhaustive
RK4 = {"method": "rk4", "tolerance": 1e-12}


def test_an_encoders_output_is_an_input_for_each_row_and_nothing_is_compiled_again(sources):
    encoder, net, compiled = nn.Linear(4, 3).double(), network(5), []
    for rows, samples in ((5, 4), (5, 4), (2, 7), (8, 2), (3, 4)):
        context, y0, t = encoder(randn(rows, 4)), randn(rows, 2), torch.rand(samples).double().cumsum(0)

        def func(t, y, context=context, y0=y0):
            return net(torch.cat([y - y0, context], 1)) * context[:, :1].sigmoid()

        assert_like_torchdiffeq(func, y0, [y0, *encoder.parameters(), *net.parameters()], t)
        assert_like_torchdiffeq(func, y0, [y0, *encoder.parameters()], t, **RK4)
        assert batch_of(func) == rows
        compiled.append(len(sources))
    assert len(set(compiled)) == 1


class Changing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.activation = nn.Linear(2, 4), nn.Linear(4, 2), torch.tanh
        self.gain, self.order = 1.0, torch.tensor([0, 1])
        self.register_buffer("shift", torch.zeros(2))

    def forward(self, t, y):
        slope = self.second(self.activation(self.first(y[:, self.order] + self.shift))) * self.gain
        return slope if self.training else -slope


CHANGES = {
    "weights": lambda f: f.first.weight.data.mul_(2),
    "buffer": lambda f: f.shift.add_(0.3),
    "number": lambda f: setattr(f, "gain", f.gain * 0.7),
    "indices": lambda f: f.order.copy_(f.order.flip(0)),
    "function": lambda f: setattr(f, "activation", torch.sin if f.activation is torch.tanh else torch.tanh),
    "mode": lambda f: f.train(not f.training),
    "layer": lambda f: setattr(f, "second", nn.Linear(4, 2).double()),
    "freezing": lambda f: f.first.requires_grad_(not f.first.bias.requires_grad),
}


@pytest.mark.parametrize("name", sampled(list(CHANGES), 2))
def test_a_change_shows_in_the_next_solve_and_is_compiled_at_most_once(name, sources):
    f, y0, compiled = Changing().double(), randn(3, 2), []
    for _ in range(4):
        assert_like_torchdiffeq(f, y0, [y0, *(x for x in f.parameters() if x.requires_grad)], **RK4)
        compiled.append(len(sources))
        CHANGES[name](f)
    assert compiled[1] == compiled[3]


COUPLED = {
    "a mean": lambda y: -y.mean(0) * y,
    "a detached mean": lambda y: y.detach().mean(0) - y,
    "a force that is off at first": lambda y: 1 - (y.roll(1, 0) - 1.5).relu(),
    "a threshold for each half": lambda y: 1 - torch.cat([(y[:2] - 1.2).relu(), (y[2:] - 1.5).relu()]),
    "one row apart": lambda y: torch.cat([y[:-1], 2 * y[-1:]]),
    "components": lambda y: torch.stack([y[1], -y[0], y[2], y[4], y[3]]),
}


@pytest.mark.parametrize("name", sampled(list(COUPLED), 2))
def test_rows_that_depend_on_each_other_or_differ_are_one_trajectory(name):
    def func(t, y):
        return COUPLED[name](y)

    y0 = torch.rand(5, 2).double().requires_grad_()
    assert_like_torchdiffeq(func, y0, [y0], 3 * T, **RK4)
    assert batch_of(func) is None


@slow
def test_a_layer_as_wide_as_the_batch_is_not_taken_for_rows():
    weight, bias, y0 = randn(4, 4), randn(4), randn(4, 4)

    def func(t, y):
        return (y @ weight.T + 2 * bias).tanh()

    assert_like_torchdiffeq(func, y0, [y0, weight, bias])
    assert batch_of(func) == 4


@slow
def test_work_that_needs_no_state_may_use_any_operation():
    a, y0, labels, table = randn(2, 2), randn(6, 2), torch.randint(3, (6,)), nn.Embedding(3, 2).double()
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2).double())

    def func(t, y):
        slope = torch.zeros(len(y), 2, dtype=y.dtype)
        slope[:, 0] = layer(y @ torch.linalg.matrix_exp(a))[:, 1] * float(a.detach().sum())
        return slope - y * table(labels).exp()

    assert_like_torchdiffeq(func, y0, [y0, a, table.weight, *layer.parameters()])
    assert batch_of(func) == 6


@slow
def test_a_gated_cell_with_an_input_that_is_looked_up_by_time():
    cell, knots, inputs, y0 = nn.GRUCell(3, 2).double(), T[1:3], randn(4, 3, 3), randn(4, 2)

    def func(t, y):
        return cell(inputs[:, torch.searchsorted(knots, t)], y) - y * (1 + t // 0.4)

    assert_like_torchdiffeq(func, y0, [y0, inputs, *cell.parameters()], **RK4)


def test_a_counter_is_found_again_in_a_new_dictionary():
    def func(t, y):
        stats["calls"] += 1
        return -y

    for _ in range(3):
        stats = {"calls": 0}
        native(func, randn(2), method="rk4")
        assert stats["calls"] == 12


class Flow(nn.Module):
    """With Hutchinson's estimate of the divergence, whose noise is drawn at a solve's first call."""

    def __init__(self):
        super().__init__()
        self.net, self.noise = network(), None
        self.register_buffer("calls", torch.tensor(0.0))

    def forward(self, t, state):
        self.calls += 1
        if self.noise is None:
            self.noise = torch.randn_like(state[0])
        with torch.enable_grad():
            slope = self.net(z := state[0].requires_grad_())
            (product,) = torch.autograd.grad(slope, z, self.noise, create_graph=True)
        return slope, -(product * self.noise).sum(1, keepdim=True)


def test_a_flow_that_draws_its_noise_once_and_counts_in_a_buffer():
    f, y0 = Flow(), (randn(5, 2), torch.zeros(5, 1).double())
    for _ in range(2):
        f.noise, f.calls = None, torch.tensor(0.0)
        assert_like_torchdiffeq(f, y0, [y0[0], *f.parameters()], **RK4)
        assert batch_of(f) == 5 and f.calls == 2 * 12
    with torch.no_grad():
        torch.testing.assert_close(*(solve(f, y0, T, method="rk4") for solve in (native, torchdiffeq.odeint)))


def test_counters_count_the_calls_of_each_solve():
    y0, calls, seen = randn(3, 2), [0], 0
    for f in (Counted(), Counted()):
        for solves in (1, 2):
            native(f, y0, method="rk4")
            assert f.nfe == 12 * solves
    for solves in (1, 2):

        def wrapper(t, y):
            nonlocal seen
            calls[0], seen = calls[0] + 1, seen + 2
            return f(t, y)

        native(wrapper, y0, method="midpoint")
        assert (calls[0], seen, f.nfe) == (6 * solves, 12 * solves, 24 + 6 * solves)


def test_several_solves_in_one_graph_keep_their_own_values():
    f, y0 = Counted(), randn(3, 2)

    def twice(solve):
        return lambda f, y0, t, **given: solve(f, 2 * solve(f, y0, t, **given)[-1], t.flip(0), **given)

    assert_like_torchdiffeq(
        f, y0, [y0, *f.parameters()], ours=twice(native), theirs=twice(torchdiffeq.odeint)
    )
    loss = native(f, y0).sum()
    first, second = (torch.autograd.grad(loss, y0, retain_graph=keep) for keep in (True, False))
    assert torch.equal(*first, *second)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_first_solve_without_gradients_serves_later_ones_with_them(mode):
    f = Counted()
    with mode():
        found = native(f, y0 := torch.ones(3, 2).double())
    assert not found.requires_grad
    assert torch.equal(found, native(f, y0.clone()))
    assert_like_torchdiffeq(f, y0.clone(), [*f.parameters()])


def test_threads_share_the_compiled_code():
    net, starts = network(), [randn(3, 2) for _ in range(12)]

    def gradient(y0):
        return torch.autograd.grad(native(lambda t, y: net(y) * y0, y0).sum(), y0)

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(
            list(pool.map(gradient, starts)), list(map(gradient, starts)), rtol=0, atol=0
        )


def test_nothing_of_the_callers_is_kept_alive():
    f, y0 = Counted(), randn(3, 2)
    loss = node_cli.odeint(f, y0 * 1, T).sum()
    loss.backward()
    watched = [weakref.ref(f), weakref.ref(f.net[0].weight)]
    del f, loss
    gc.collect()
    assert [each() for each in watched] == [None, None]


def test_rows_stay_independent_under_autograd_but_not_under_a_table_of_unequal_numbers():
    net, y0 = network(), randn(40, 2)

    def divergence(t, state):
        with torch.enable_grad():
            v = net(z := state[0].requires_grad_())
            return v, sum(torch.autograd.grad(v[:, i].sum(), z, create_graph=True)[0][:, i] for i in range(2))

    def graded(t, y):
        return net(y) * torch.ones_like(y).cumsum(0) / 40

    assert_like_torchdiffeq(divergence, (y0, randn(40)), [y0, *net.parameters()])
    assert_like_torchdiffeq(graded, y0, [y0, *net.parameters()], method="rk4")
    assert (batch_of(divergence), batch_of(graded)) == (40, None)
