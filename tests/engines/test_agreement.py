"""The engines against each other and against finite differences, on a model that has every feature."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from node_cli.data.dataset import TRAIN
from node_cli.ode.tableaus import TABLEAUS
from node_cli.training.tasks.task import Scope
from tests.engines.rig import (
    CONTINUOUS,
    Rig,
    all_engines,
    all_ways,
    assert_close,
    both_engines,
    firing_times,
    our_ways,
    trained,
    whole_gradient,
)
from tests.problems import dataset, tasks, trajectory

EVENTS = {
    "bounce": {"when": "h + 0.1*sin(t)", "direction": "down", "set": {"v": "-e*v"}},
    "push": {"at": ["tau", 1.0], "set": {"v": "v + e*cos(t)"}},
    "dose": {"rows": "amount", "set": {"h": "h + e*amount"}},
    "drag": {"every_step": True, "set": {"v": "v - 0.1*e*v*dt"}},
    "late": {"when": "t - 3*tau - h/10", "stop": True},
}


def data_of(count, inputs):
    random, each = np.random.default_rng(0), []
    for i in range(count):
        t = np.linspace(0.5 * (i % 2), 2.5 - 0.5 * (i % 2), 6 + i % 2)
        columns = {"h": random.uniform(1, 2, len(t)), "u": random.normal(size=len(t))}
        each.append(trajectory(t, str(i), covariates={"w": 1 + i / count}, amount=t == t[2], **columns))
    return dataset(*each, inputs=("u",) * inputs, hold="cubic")


@cache
def everything(dtype=torch.float64, events=tuple(EVENTS)):
    return Rig.of(
        data_of(3, bool(events)),
        dtype,
        states={"h": "h0*w", "v": 0},
        parameters=trained(g=9.8, e=0.8, tau=0.7) | {"h0": {"init": 2, "per_trajectory": True}},
        networks={"n": {"inputs": ["v/5", "h"], "hidden": [9, 5]}},
        equations={"h": "v", "v": "-g + 50*n[0] - 0.1*v*cos(t)" + " + u" * bool(events)},
        events={name: EVENTS[name] for name in events},
    )


def smooth():
    return everything(events=())


def directional(function, x, step=1e-6):
    direction = torch.randn(x.shape, generator=torch.Generator().manual_seed(1), dtype=x.dtype)
    return direction, (function(x + step * direction) - function(x - step * direction)) / (2 * step)


@pytest.mark.parametrize("name", TABLEAUS)
def test_native_and_torch_take_the_same_steps_to_the_same_numbers(name):
    rig, method = everything(), {"name": name, "step": 0.11, "rtol": 1e-5, "atol": 1e-7}
    native, eager = (
        rig.gradient(engine, "backprop", rig.cotangent(), **method) for engine in ("native", "torch")
    )
    assert native.counts.tolist() == eager.counts.tolist()
    assert rig.statuses(native) == ["late", "reached_end", "late"]
    assert_close(native.outputs, eager.outputs, 1e-9)
    assert_close(whole_gradient(native), whole_gradient(eager), 1e-8)


def test_native_and_torch_log_the_same_events():
    native, eager = (everything().solve(engine, name="rk4", step=0.2) for engine in ("native", "torch"))
    eager.firings = sorted(eager.firings, key=lambda firing: firing.index)
    assert [(f.index, f.event) for f in native.firings] == [(f.index, f.event) for f in eager.firings]
    assert {firing.event for firing in native.firings} == set(range(len(EVENTS)))
    assert_close(firing_times(native), firing_times(eager), 1e-13)


@both_engines
@pytest.mark.parametrize("name", ["dopri5", "stiff", "rk4"])
def test_float32_is_close_to_float64(engine, name):
    events = ("bounce", "push", "dose", "late")  # An action after each step would depend on the steps.
    single, double = everything(torch.float32, events), everything(torch.float64, events)
    wanted = double.solver("native", name=name, step=0.1).gradient(single.weights.double(), double.parameters)
    found = single.gradient(engine, "backprop", name=name, step=0.1, rtol=1e-5, atol=1e-6)
    assert found.outputs.dtype == found.grad_weights.dtype == torch.float32
    assert_close(found.outputs, wanted.outputs, 3e-4)
    assert_close(whole_gradient(found), whole_gradient(wanted), 2e-3)


@cache
def differenced_on_the_recorded_grid(continuous):
    """An action after each step depends on the steps. A continuous adjoint takes those of a plain solve."""
    rig = everything()
    solver = rig.solver("torch", rtol=1e-8, sensitivity="adjoint" if continuous else "backprop")
    solver = solver.on_recorded_grid(rig.weights, rig.parameters)

    def total(x):
        weights, parameters = x.tensor_split([len(rig.weights)])
        return float(
            (solver.solve(weights, parameters.view_as(rig.parameters)).outputs * rig.cotangent()).sum()
        )

    return directional(total, torch.cat([rig.weights, rig.parameters.flatten()]))


@our_ways
def test_all_events_at_once_match_finite_differences_on_the_recorded_grid(engine, sensitivity):
    direction, wanted = differenced_on_the_recorded_grid(sensitivity in CONTINUOUS)
    found = whole_gradient(everything().gradient(engine, sensitivity, everything().cotangent(), rtol=1e-8))
    assert found @ direction.numpy() == pytest.approx(wanted, rel=1e-5 if sensitivity in CONTINUOUS else 1e-7)


@all_ways
def test_a_minibatch_in_any_order_gives_its_trajectories_share(engine, sensitivity):
    rig, method = smooth() if engine == "torchdiffeq" else everything(), {"name": "rk4", "step": 0.25}
    solver, indices = rig.solver(engine, sensitivity=sensitivity, **method), np.array([2, 1])
    owner, cotangent = rig.problem.schedule.sample_owner, rig.cotangent()
    samples = np.concatenate([np.flatnonzero(owner == index) for index in indices])
    cotangent[owner == 0] = 0
    whole = solver.gradient(rig.weights, rig.parameters, None, cotangent)
    part = solver.gradient(rig.weights, rig.parameters, indices, cotangent[samples])
    assert part.counts.tolist() == whole.counts[indices].tolist()
    assert_close(part.outputs, whole.outputs[samples], 1e-12)
    assert_close(part.grad_weights, whole.grad_weights, 1e-11)
    assert_close(part.grad_parameters, whole.grad_parameters[indices], 1e-11)


@all_engines
def test_a_jacobian_matches_finite_differences_of_every_output(engine):
    rig = smooth() if engine == "torchdiffeq" else everything()
    solver = rig.solver(engine, name="rk4", step=0.25)
    found = solver.jacobian(rig.weights, rig.parameters)
    direction, wanted = directional(
        lambda weights: solver.solve(weights, rig.parameters).outputs, rig.weights
    )
    assert_close(found.grad_weights @ direction, wanted, 1e-7)
    direction, wanted = directional(
        lambda parameters: solver.solve(rig.weights, parameters).outputs, rig.parameters
    )
    own = direction[rig.problem.schedule.sample_owner]
    assert_close((found.grad_parameters * own[:, None]).sum(2), wanted, 1e-7)


@both_engines
@pytest.mark.parametrize("name", ["dopri5", "rk4", "stiff"])
def test_checkpoints_give_the_gradient_of_the_whole_tape(engine, name):
    step = 0.0007 if engine == "native" else 0.12  # Native thins its snapshots twice by then.
    method = {"name": name, "max_step": step, "rtol": 1e-3, "atol": 1e-5}
    tape, checkpoints = (everything().gradient(engine, s, **method) for s in ("backprop", "checkpoint"))
    assert tape.counts.tolist() == checkpoints.counts.tolist()
    assert_close(whole_gradient(checkpoints), whole_gradient(tape), 1e-12)


@pytest.mark.parametrize("sensitivity", ["backprop", "checkpoint", "forward"])
def test_the_thread_count_changes_no_bit(sensitivity):
    rig, found = everything().on(data_of(70, True)), []
    for threads in (1, 2, 5):
        solver = rig.solver("native", sensitivity=sensitivity)
        solver.driver.threads = threads
        found.append(solver.gradient(rig.weights, rig.parameters))
        assert solver.driver.threads_used == threads
    for other in found[1:]:
        assert torch.equal(other.outputs, found[0].outputs)
        assert np.array_equal(whole_gradient(other), whole_gradient(found[0]))


@cache
def fitted_exactly():
    """Data that the model itself made, with events on the segments' boundaries."""
    rig = everything(events=("bounce", "push", "dose"))
    data = dataset(
        trajectory(np.linspace(0, 3, 13), covariates={"w": 1.0}, h=0, u=0.3, amount=np.arange(13) == 2)
    )
    data = replace(data, inputs=("u",), hold="cubic")
    data.trajectories[0].columns["h"] = (
        rig.on(data).solve("native", name="rk4", step=0.05).outputs[:, 0].numpy()
    )
    return rig, data


@our_ways
def test_segments_fire_each_event_once_and_have_the_right_gradient(engine, sensitivity):
    rig, data = fitted_exactly()
    rig.model.weights.load(rig.weights)
    rig.model.state_sizes, rig.model.learned = [1.0, 3.0], {}
    every = tasks(rig.model, data, rig.backend(engine, sensitivity=sensitivity, name="rk4", step=0.05))
    task = every.get(TRAIN, Scope(3))
    x = task.start_from(every.variables.read())
    assert task.units == 6 and task.value(x).loss < 1e-24
    x = x + 0.02 * directional(lambda x: 0, x)[0].flip(0)
    direction, wanted = directional(lambda x: task.value(x).loss, x)
    assert float(task.gradient(x).gradient @ direction) == pytest.approx(wanted, rel=1e-5)
