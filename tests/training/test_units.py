"""The units of the states, the parameters and the time change no fit."""

import json

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import node_cli
from node_cli.cli.check import main as check
from node_cli.diagnostic import DiagnosticError
from tests.fitting import fit

# Each has its equations, starts, true parameters, measured states and times, in natural units.
SYSTEMS = {
    "chain": ({"a": "-p*a", "b": "p*a - q*b"}, [2, 0], {"p": 0.9, "q": 0.25}, "b", np.linspace(0, 20, 25)),
    "spring": ({"a": "b", "b": "-p*a - q*b"}, [1, 0], {"p": 4, "q": 0.3}, "a", np.linspace(0, 12, 60)),
    "epidemic": (
        {"a": "-p*a*b", "b": "p*a*b - q*b"},
        [1, 1e-6],
        {"p": 1.2, "q": 0.3},
        "b",
        np.linspace(0, 40, 40),
    ),
    "fast_binding": (
        {"a": "-1e6*a + 2e6*b + p", "b": "1e6*a - 2e6*b - q*b"},
        [0, 0],
        {"p": 1.5, "q": 0.8},
        "a",
        np.linspace(0, 15, 30),
    ),
}


def measurements(name, random):
    equations, start, truth, seen, t = SYSTEMS[name]

    def solved(values):
        def field(t, y):
            names = dict(zip([*equations, *truth], [*y, *values], strict=True))
            return [eval(text, names) for text in equations.values()]

        path = solve_ivp(field, t[[0, -1]], start, "LSODA", t, rtol=1e-10, atol=1e-16).y
        return path[list(equations).index(seen)]

    clean = solved(truth.values())
    data = clean + 0.02 * clean.std() * random.standard_normal(len(t))
    return data, least_squares(lambda x: solved(x) - data, [*truth.values()], diff_step=1e-5).x


def fit_in_units(folder, name, data, units, *overrides):
    """A quantity in these units is its natural value times its entry."""
    equations, start, truth, seen, t = SYSTEMS[name]
    natural = {f"{each}": f"{each.upper()} / {units[each]!r}" for each in (*equations, *truth)}
    model = {
        "states": {s.upper(): value * units[s] for s, value in zip(equations, start, strict=True)},
        "parameters": {p.upper(): {"init": 1.3 * value * units[p], "min": 0} for p, value in truth.items()},
        "define": natural,
        "equations": {s.upper(): f"({text}) * {units[s] / units['t']!r}" for s, text in equations.items()},
    }
    return fit(folder, {"t": t * units["t"], seen.upper(): data * units[seen]}, model, *overrides)


def estimates(run, units):
    """The values and the standard errors, in natural units."""
    return [[run.result.parameters[p.upper()][key] / units[p] for p in "pq"] for key in ("value", "stderr")]


def random_units(random):
    """Some are at the very ends of the range."""
    return {name: float(10 ** np.clip(random.uniform(-16, 16), -12, 12)) for name in "abpqt"}


@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.exhaustive) for s in range(1, 8))])
def test_any_units_give_the_same_fit(name, seed, tmp_path):
    random = np.random.default_rng([seed, len(name)])
    data, optimum = measurements(name, random)
    natural, units = dict.fromkeys("abpqt", 1.0), random_units(random)
    plain, run = (fit_in_units(tmp_path, name, data, each) for each in (natural, units))
    (values, errors), (scaled_values, scaled_errors) = estimates(plain, natural), estimates(run, units)
    assert values == pytest.approx(optimum, abs=0.02 * min(errors))
    assert scaled_values == pytest.approx(values, abs=0.02 * min(errors))
    assert scaled_errors == pytest.approx(errors, rel=1e-3)
    assert (run.result.loss, run.codes) == (pytest.approx(plain.result.loss, rel=1e-4), plain.codes)
    steps = [each.table("loss")["solver_steps"][0] for each in (plain, run)]
    assert steps[1] == pytest.approx(steps[0], rel=0.2)


@pytest.mark.parametrize("engine", ["torch", "torchdiffeq"])
@pytest.mark.exhaustive
def test_the_other_engines_solve_alike_in_any_units(engine, tmp_path):
    data, _ = measurements("chain", np.random.default_rng(0))
    overrides = (f"engine={engine}", "train.steps=0", "solver=dopri5", "solver.rtol=1e-5", "loss=mae")
    plain, scaled = (
        fit_in_units(tmp_path, "chain", data, dict(zip("abpqt", units, strict=True)), *overrides)
        for units in ([1.0] * 5, [1e12, 1e-12, 1.0, 1.0, 1e-12])
    )
    assert scaled.result.loss == pytest.approx(plain.result.loss, rel=1e-5)


def bouncing(folder, metre, second, *overrides):
    t, heights = np.linspace(0, 3, 40), []
    for now in t:
        since, speed = now + 0.5, 5.0  # As if it had been thrown up from the floor.
        while since > speed / 5:
            since, speed = since - speed / 5, 0.85 * speed
        heights.append(speed * since - 5 * since**2)
    model = {
        "states": {"h": 1.25 * metre, "v": 0},
        "parameters": {"g": {"init": 9.7 * metre / second**2}, "e": {"init": 0.83}},
        "equations": {"h": "v", "v": "-g"},
        "events": {"floor": {"when": "h", "direction": "down", "set": {"v": "-e*v"}}},
    }
    return fit(folder, {"t": t * second, "h": np.array(heights) * metre}, model, *overrides)


@pytest.mark.parametrize(("metre", "second"), [(1e-12, 1e12), (1e12, 1e-12), (1e-12, 1e-12)])
def test_events_are_found_in_any_units(metre, second, tmp_path):
    run = bouncing(tmp_path, metre, second)
    assert (run["g"] / metre * second**2, run["e"], run.codes) == (
        pytest.approx(10),
        pytest.approx(0.85),
        set(),
    )


@pytest.mark.exhaustive
def test_node_check_finds_nothing_in_extreme_units(tmp_path):
    bouncing(tmp_path, 1e-12, 1e9, "train.steps=0")
    assert check([str(tmp_path / "model.yaml"), f"hydra.run.dir={tmp_path / 'check'}"]) == 0
    assert json.loads((tmp_path / "check" / "diagnostics.json").read_bytes())["findings"] == []


def driven_spring(length, second):
    """Only the position is measured, and nothing but the network says what moves the speed."""
    t = np.arange(300) * 0.25

    def force(t):
        return np.sin(0.7 * t) + np.sin(1.3 * t + 1) + 0.5 * np.sin(2.1 * t)

    path = solve_ivp(
        lambda t, y: [y[1], force(t) - y[0] - 0.4 * y[1]], (0, t[-1]), [0, 0], t_eval=t, rtol=1e-9
    )
    model = {
        "states": {"y": None, "v": 0},
        "networks": {"f": {"inputs": ["y", "v", "u"], "hidden": [4], "outputs": 1}},
        "equations": {"y": "v", "v": "f[0]"},
    }
    return {"t": t * second, "u": force(t), "y": path.y[0] * length}, model


@pytest.mark.parametrize(("length", "second"), [(0.05, 2e-3), (1e-12, 1e9)])
def test_a_hidden_speed_that_a_network_drives_gets_a_scale(length, second, tmp_path):
    columns, model = driven_spring(length, second)
    run = fit(tmp_path, columns, model, "train.steps=60", inputs=["u"], hold="cubic")
    assert run.result.metrics["train"]["rmse"]["y"] < 0.01 * columns["y"].std()


@pytest.mark.parametrize(("kind", "model"), [("mlp", {"hidden": [6]}), ("mlp", {"hidden": [6], "latent": 1})])
def test_a_black_box_learns_the_same_in_any_units(kind, model, tmp_path):
    t = np.linspace(0, 6, 40)
    x, v = np.exp(-0.2 * t) * np.cos(t), np.exp(-0.2 * t) * np.sin(t)
    losses = [
        fit(tmp_path, {"t": t * c, "x": x * a, "v": v * b}, model, "train.steps=4", kind=kind).table("loss")[
            "loss"
        ]
        for a, b, c in [(1, 1, 1), (1e-12, 1e12, 1e-9)]
    ]
    np.testing.assert_allclose(*losses, rtol=1e-2)


def tiny_chain(folder, *overrides):
    t = np.linspace(0, 20, 25)
    model = {
        "states": {"A": 2e-12, "B": 0},
        "parameters": {"k": {"init": 0.9}},
        "equations": {"A": "-k*A", "B": "k*A - 0.25*B"},
    }
    exact = 2e-12 * 0.9 / 0.65 * (np.exp(-0.25 * t) - np.exp(-0.9 * t))
    return fit(folder, {"t": t, "B": exact}, model, "train.steps=0", *overrides), exact


def test_predictions_use_the_tolerances_of_training(tmp_path):
    run, exact = tiny_chain(tmp_path)
    predicted = node_cli.load(run.result.folder).predict().table["B"]
    np.testing.assert_allclose(predicted, run.table("predictions")["B"], rtol=1e-12)
    np.testing.assert_allclose(predicted, exact, rtol=1e-5)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [("1e-20", [1e-20, 1e-20]), ("[1e-19,1e-22]", [1e-19, 1e-22]), ("{B:1e-22}", [2e-21, 1e-22])],
)
def test_atol_is_a_number_or_a_number_for_each_state(given, wanted, tmp_path):
    run, _ = tiny_chain(tmp_path, f"solver.atol={given}")
    np.testing.assert_allclose(node_cli.load(run.result.folder).method.atols(2), wanted, rtol=1e-12)


@pytest.mark.parametrize(
    ("given", "words"),
    [("[1e-9]", "the states are: A, B"), ("{C:1e-9}", "'C' is not a state"), ("[1,0]", "is 0")],
)
def test_a_wrong_atol_is_refused(given, words, tmp_path):
    with pytest.raises(DiagnosticError, match=words):
        tiny_chain(tmp_path, f"solver.atol={given}")
