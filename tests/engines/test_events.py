"""Events against closed forms."""

from functools import cache
from itertools import product

import numpy as np
import pytest
import torch

from tests.engines.rig import TIGHT, Rig, assert_close, both_engines, firing_times, our_ways, trained
from tests.problems import dataset, tasks, trajectory

METHODS = {"dopri5": {}, "rk4": {"name": "rk4", "step": 0.3}, "stiff": {"name": "stiff"}}
some_methods = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


@our_ways
def test_a_stop_has_the_events_name_time_and_derivatives(engine, sensitivity):
    rig = decay()
    solution = rig.solve(engine, **TIGHT)
    assert rig.statuses(solution) == ["half"] and solution.end[0] == pytest.approx(np.log(2), rel=1e-9)
    assert_close(solution.outputs[2:], [[0.5, np.log(2)]] * 2, 1e-9)  # Later samples hold the final state.
    assert_close(rig.derivative(engine, sensitivity, -1, 1, **TIGHT), [-np.log(2), -2], 1e-7)
    assert_close(rig.derivative(engine, sensitivity, -1, 0, **TIGHT), [0, 1], 1e-7)


@cache
def decay():
    return Rig.of(
        [0, 0.5, 1, 5],
        states={"y": 1},
        parameters=trained(k=1, c=0.5),
        equations={"y": "-k*y"},
        observe={"time": "t"},
        events={"half": {"when": "y - c", "stop": True}},
    )


@cache
def switch(trigger):
    event = {"at": {"at": ["tau"]}, "when": {"when": "t - tau"}}[trigger] | {"set": {"on": 0}}
    config = {"states": {"y": 0, "on": 1}, "equations": {"y": "on", "on": 0}, "events": {"off": event}}
    return Rig.of([0, 1, 2], parameters=trained(tau=0.7), **config)


@our_ways
@pytest.mark.parametrize("trigger", ["at", "when"])
def test_a_mode_that_ends_at_a_trained_time(engine, sensitivity, trigger):
    for method in (METHODS["dopri5"], METHODS["rk4"]):
        assert switch(trigger).derivative(engine, sensitivity, -1, 0, **method) == pytest.approx([1])


@our_ways
@pytest.mark.parametrize("trigger", ["at", "when"])
@pytest.mark.parametrize("times", [[0, 0.7, 2], [0, 0.7]], ids=["inside", "last"])
def test_an_observation_at_an_event_sees_the_state_after_it(engine, sensitivity, trigger, times):
    """Its derivative is then that of an event that comes a little earlier."""
    rig = switch(trigger).on(dataset(trajectory(times)))
    for method in (METHODS["dopri5"], METHODS["rk4"]):
        solution = rig.solve(engine, **method)
        assert firing_times(solution) == [0.7] and solution.outputs[1].tolist() == pytest.approx([0.7, 0])
        assert rig.derivative(engine, sensitivity, 1, 0, **method) == pytest.approx([1])


@cache
def together():
    events = {
        "double": {"at": ["a"], "set": {"y": "2*y"}},
        "add": {"when": "t - b", "set": {"y": "y + 1"}},
        "dose": {"rows": "amount", "set": {"y": "y*amount"}},
        "square": {"when": "clock - c", "set": {"y": "y^2"}},
    }
    return Rig.of(
        dataset(trajectory([0, 1, 2], amount=[0, 3, np.nan])),
        states={"y": 0, "clock": 0},
        parameters=trained(a=1, b=1, c=1),
        equations={"y": 1, "clock": 1},
        events=events,
    )


@our_ways
def test_events_at_one_time_apply_once_each_in_the_order_written(engine, sensitivity):
    # With that order held, y(2) = (3 (2a + (b - a) + 1 + (1 - b)) + (c - 1))^2 + (2 - c).
    for method in (METHODS["dopri5"], METHODS["rk4"]):
        solution = together().solve(engine, **method)
        assert [(firing.event, firing.t) for firing in solution.firings] == [(i, 1.0) for i in range(4)]
        assert_close(solution.outputs[:, 0], [0, 81, 82], 1e-12)
        assert_close(together().derivative(engine, sensitivity, -1, 0, **method), [54, 0, 17], 1e-9)


@both_engines
@some_methods
@pytest.mark.parametrize(("direction", "times"), [("both", [2.5, 5]), ("down", [2.5]), ("up", [5])])
def test_crossings_that_one_step_spans_are_both_found(engine, method, direction, times):
    event = {"when": "(y - 2.5)*(y - 5)", "direction": direction, "set": {"n": "n + 1"}}
    rig = Rig.of([0, 100], states={"y": 0, "n": 0}, equations={"y": 1, "n": 0}, events={"count": event})
    solution = rig.solve(engine, **method | {"step": np.inf})
    assert firing_times(solution) == pytest.approx(times, rel=1e-12)
    assert float(solution.outputs[-1, 1]) == len(times)


@both_engines
def test_every_crossing_of_an_oscillation_is_counted_once(engine):
    event = {"when": "x - 0.999", "set": {"n": "n + 1"}}
    equations = {"x": "v", "v": "-x", "n": 0}
    rig = Rig.of([0, 20], states={"x": 0, "v": 1, "n": 0}, equations=equations, events={"near_top": event})
    wanted = [np.pi / 2 + 2 * np.pi * k + side * np.arccos(0.999) for k in range(3) for side in (-1, 1)]
    assert firing_times(rig.solve(engine, name="dopri8", **TIGHT)) == pytest.approx(wanted, abs=1e-6)


@cache
def _ball(direction, dtype):
    sign = -1 if direction == "up" else 1  # A ceiling, under gravity that pulls up.
    return Rig.of(
        [0, 1],
        dtype,
        states={"h": f"floor + {sign}*height", "v": "speed"},
        parameters=trained(g=9.8, e=0.8, floor=0, height=9.8, speed=0),
        equations={"h": "v", "v": f"{-sign}*g"},
        events={"bounce": {"when": "h - floor", "direction": direction, "set": {"v": "-e*v"}}},
    )


def ball(times, direction="down", dtype=torch.float64):
    return _ball(direction, dtype).on(dataset(trajectory(times)))


@both_engines
@some_methods
@pytest.mark.parametrize("direction", ["down", "both"])
def test_a_ball_thrown_from_the_floor_has_no_event_at_the_start(engine, method, direction):
    solution = ball([0, 1.5], direction).solve(engine, [9.8, 0.8, 0, 0, 5], **method)
    assert firing_times(solution) == pytest.approx([10 / 9.8], rel=1e-10)


@both_engines
@some_methods
def test_bounces_come_at_their_times_and_pile_up_by_name(engine, method):
    rig = ball(np.linspace(0, 15, 31))
    solution = rig.solve(engine, **method)
    times = firing_times(solution)
    assert [times[0], times[9]] == pytest.approx([1.41421356, 11.20942181], abs=1e-8)
    assert rig.statuses(solution) == ["events_piled_up"] and solution.end[0] == pytest.approx(
        12.7279, abs=1e-4
    )
    assert (solution.outputs[:26, 0] >= 0).all() and solution.outputs[26:].isnan().all()


def assert_piles_up(engine, method, direction, dtype, restitution, floor):
    limit = np.sqrt(2) * (1 + restitution) / (1 - restitution)
    rig = ball(np.linspace(0, 1.3 * limit, 40), direction, dtype)
    tolerances = {"rtol": 1e-4, "atol": 1e-6} if dtype == torch.float32 else {}
    solution = rig.solve(engine, [9.8, restitution, floor, 9.8, 0], max_steps=3000, **method, **tolerances)
    case = f"{method}, {direction}, {dtype}, e = {restitution}, floor {floor}"
    # On a high floor, rounding can feed the last tiny bounces of a lively ball for ever.
    if not (floor >= 100 and restitution >= 0.8):
        assert rig.statuses(solution) == ["events_piled_up"], case
        assert solution.end[0] == pytest.approx(limit, rel=0.02 if dtype == torch.float32 else 1e-4), case
    depth = (floor - solution.outputs[:, 0].double()) * (-1 if direction == "up" else 1)
    assert depth.nan_to_num().max() <= 64 * torch.finfo(dtype).eps * (10 + abs(floor)), case


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("direction", ["down", "up", "both"])
def test_no_floor_or_restitution_lets_a_ball_fall_through(direction, dtype):
    methods, highest = [*METHODS.values(), {"name": "dopri8"}], 100 if dtype == torch.float32 else 1e5
    for method, restitution, floor in product(methods, (0, 1e-9, 1e-4, 0.01, 0.3, 0.97), (0, -3.7, highest)):
        assert_piles_up("native", method, direction, dtype, restitution, floor)


@some_methods
@pytest.mark.parametrize(
    ("direction", "dtype", "restitution", "floor"),
    [
        ("down", torch.float64, 0, 0),
        ("up", torch.float64, 1e-4, 1e5),
        ("both", torch.float64, 0.1, -3.7),
        ("both", torch.float32, 0.3, 100),
    ],
)
def test_nor_does_the_torch_engine(method, direction, dtype, restitution, floor):
    assert_piles_up("torch", method, direction, dtype, restitution, floor)


@both_engines
def test_one_ball_that_piles_up_leaves_the_others_bouncing(engine):
    data = dataset(*(trajectory([0, 3], str(e), covariates={"e": e}) for e in (0.9, 0.0, 1.0)))
    event = {"when": "h", "set": {"v": "-e*v"}}
    rig = Rig.of(data, states={"h": 9.8, "v": 0}, equations={"h": "v", "v": -9.8}, events={"bounce": event})
    solution = rig.solve(engine, name="rk4", step=0.4)
    assert rig.statuses(solution) == ["reached_end", "events_piled_up", "reached_end"]
    assert float(solution.outputs[-1, 0]) == pytest.approx(9.8 - 4.9 * (3 - np.sqrt(8)) ** 2)


@both_engines
@some_methods
def test_a_mode_can_hold_a_state_on_its_surface_and_release_it(engine, method):
    events = {
        "land": {"when": "h", "direction": "down", "set": {"v": 0, "free": 0}},
        "trapdoor": {"at": [2], "set": {"free": 1}},
    }
    equations = {"h": "v", "v": "-2*free", "free": 0}
    rig = Rig.of([0, 1.5, 3], states={"h": 1, "v": 0, "free": 1}, equations=equations, events=events)
    assert_close(rig.solve(engine, **method).outputs[:, 0], [1, 0, -1], 1e-10)


@our_ways
def test_a_thermostat_switches_back_and_forth(engine, sensitivity):
    # Up at rate a to 1, then down at rate b to 0, twice and a bit: y(T) = a (T - 2/a - 2/b).
    rig = thermostat()
    assert firing_times(rig.solve(engine)) == pytest.approx([0.5, 1.5, 2, 3])
    assert_close(rig.derivative(engine, sensitivity, -1, 0), [3.2 - 2, 4], 1e-9)


@cache
def thermostat():
    return Rig.of(
        [0, 3.2],
        states={"y": 0, "on": 1},
        parameters=trained(a=2, b=1),
        equations={"y": "where(on, a, -b)", "on": 0},
        events={
            "hot": {"when": "y - 1", "direction": "up", "set": {"on": 0}},
            "cold": {"when": "y", "direction": "down", "set": {"on": 1}},
        },
    )


@our_ways
def test_doses_add_up_from_the_first_row_and_in_file_order(engine, sensitivity):
    rig = dosed()
    before, after, k = 2 * np.exp(-0.5), 2 * np.exp(-0.5) + 1 + 4, 0.5
    assert_close(rig.solve(engine, **TIGHT).outputs[:, 0], [2, before, before + 1, after, after / np.e], 1e-9)
    by_k = -(2 * 3 * np.exp(-3 * k) + 5 * 2 * np.exp(-2 * k))
    assert_close(rig.derivative(engine, sensitivity, -1, 0, **TIGHT), [by_k, after / np.e], 1e-8)


@cache
def dosed():
    return Rig.of(
        dataset(trajectory([0, 1, 1, 1, 3], amount=[2, np.nan, 1, 2, 0], share=[1, np.nan, 1, 2, np.nan])),
        states={"y": 0},
        parameters=trained(k=0.5, f=1),
        equations={"y": "-k*y"},
        events={"dose": {"rows": "amount", "set": {"y": "y + f*amount*share"}}},
    )


@both_engines
@some_methods
def test_an_action_after_each_step_sees_its_length_and_the_input_that_held(engine, method):
    data = dataset(trajectory([0, 1, 2.5, 3], u=[1, 10, 100, 1000]), inputs=("u",))
    event = {"every_step": True, "set": {"y": "y + u*dt", "n": "n + 1"}}
    rig = Rig.of(data, states={"y": 0, "n": 0}, equations={"y": 0, "n": 0}, events={"kick": event})
    solution = rig.solve(engine, **method)
    assert_close(solution.outputs[:, 0], [0, 1, 16, 66], 1e-13)
    assert float(solution.outputs[-1, 1]) == solution.counts[0, 1]


@both_engines
def test_timed_events_fire_at_the_start_and_the_end_and_not_outside(engine):
    event = {"at": [12, 9, 10, 11.5, 13], "set": {"y": "y + t"}}
    rig = Rig.of([10, 11, 12], states={"y": 0}, equations={"y": 0}, events={"add": event})
    assert rig.solve(engine).outputs[:, 0].tolist() == [10, 10, 33.5]


@both_engines
@some_methods
@pytest.mark.parametrize("time", [0.5, 1])
def test_an_action_that_is_not_finite_is_a_named_failure(engine, method, time):
    event = {"at": ["tau"], "set": {"y": "sqrt(-y)"}}
    rig = Rig.of(
        [0, 1], states={"y": 1}, parameters=trained(tau=0), equations={"y": 1}, events={"bad": event}
    )
    solution = rig.solve(engine, [time], **method)
    assert rig.statuses(solution) == ["non_finite"] and solution.end[0] == time


@our_ways
def test_the_mean_landing_time_has_its_closed_form(engine, sensitivity):
    data = dataset(*(trajectory([0, 2], str(h), covariates={"h0": h}) for h in (1.0, 5.0, 100.0)))
    rig = Rig.of(
        data,
        states={"h": "h0", "v": 0},
        parameters=trained(g=9.8),
        equations={"h": "v", "v": "-g"},
        events={"ground": {"when": "h", "direction": "down", "stop": True}},
    )
    task = tasks(
        rig.model, data, rig.backend(engine, sensitivity=sensitivity), name="objective", minimize="t"
    )
    found, landed = task.get().gradient(rig.weights), np.sqrt(2 / 9.8) + np.sqrt(10 / 9.8)
    assert found.loss == pytest.approx((landed + 2) / 3, rel=1e-10)
    assert float(found.gradient) == pytest.approx(-landed / (6 * 9.8), rel=1e-9)
