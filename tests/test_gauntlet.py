"""The gauntlet's files state the problem that SciPy solved, and its verdicts are the stated ones."""

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from benchmarks.textbook import scoring
from benchmarks.textbook.cases import BlackBox, KnownEquations
from benchmarks.textbook.fitters import Fit, SciPy
from benchmarks.textbook.reference import observed
from benchmarks.textbook.system import HALVES, evaluate, systems
from node_cli.expressions.evaluate import evaluate as evaluate_program
from node_cli.expressions.parser import parse
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Scope


def node_train_values(texts, defines, values):
    keyed = {name: (parse(text, name), name) for name, text in defines.items()}
    program = Program([(parse(text, "test"), "test") for text in texts], Scope(values, keyed, {}, {}))
    leaves = {name: torch.tensor([value], dtype=torch.float64) for name, value in values.items()}
    return evaluate_program(program, leaves, torch.zeros(1, 1, dtype=torch.float64), {})[0].numpy()


@pytest.mark.parametrize("name", systems())
def test_the_written_model_in_random_units_is_scipys_in_natural_units(name, tmp_path):
    system = systems()[name]
    case = KnownEquations(system, seed=0)
    written = yaml.safe_load(case.write(tmp_path).read_text())
    model, factors, states = written["model"], case.factors, list(system.starts)
    last_row = pd.read_csv(tmp_path / "input.csv").iloc[-1]
    given = {name: last_row[name] for name in written["dataset"]["covariates"]}
    given |= {name: entry["init"] for name, entry in model["parameters"].items()}
    natural = system.constants[-1] | case.natural(case.guess)

    # Each expression as written, as SciPy has it, and the unit of its value.
    rows = [(model["equations"][s], system.equations[s], factors[s] / factors["t"]) for s in states]
    rows += [(model["states"][s], system.starts[s], factors[s]) for s in states]
    rows += [(text, system.observe[c], factors[c]) for c, text in model.get("observe", {}).items()]
    for event in model.get("events", {}).values():
        rows += [(text, text, factors[s]) for s, text in event["set"].items()]
        rows += [(text, text, factors["t"]) for text in event.get("at", [])]
    texts, references, units = zip(*rows, strict=True)
    random = np.random.default_rng(0)
    for t in np.array([0.001, 0.26, 0.9]) * system.times[-1]:
        y = random.uniform(0.5, 2, len(states))
        point = {"t": t * factors["t"]} | {s: value * factors[s] for s, value in zip(states, y, strict=True)}
        found = node_train_values(texts, model.get("define", {}), given | point)
        assert found / units == pytest.approx(system.function(references, natural)(t, y), rel=1e-9, abs=0)


def test_the_halves_are_alike_and_large_enough():
    halves = [[system for system in systems().values() if system.half == half] for half in HALVES]
    for trait in ("name", "box", "stiff"):
        tuning, held_out = (sum(bool(getattr(system, trait)) for system in half) for half in halves)
        assert tuning == held_out >= {"name": 20, "box": 20, "stiff": 1}[trait]


def infusion(t, duration, k, V):
    return 100 / (duration * k * V) * (np.exp(-k * np.maximum(t - duration, 0)) - np.exp(-k * t))


def repeated_infusions(t, CL, V):
    return sum(2.5 * infusion(np.maximum(t - start, 0), 0.5, CL / V, V) for start in (0, 12, 24))


def bouncing_ball(t, g, e):
    landing, height = np.sqrt(20 / g), 10 - g * t**2 / 2
    speed = g * landing
    while landing < t[-1]:
        speed *= e
        height = np.where(t > landing, speed * (t - landing) - g * (t - landing) ** 2 / 2, height)
        landing += 2 * speed / g
    return height


def draining_tank(t, k, h0):
    return np.maximum(np.sqrt(h0) - k * t / 2, 0) ** 2


@pytest.mark.parametrize("closed_form", [infusion, repeated_infusions, bouncing_ball, draining_tank])
def test_the_reference_follows_jumps_events_and_roots(closed_form):
    system = systems()[closed_form.__name__]
    exact = closed_form(system.times, **system.truth)
    assert observed(system, system.truth).ravel() == pytest.approx(exact, abs=1e-7)


def test_the_reference_gives_timed_doses():
    system = systems()["saturable_elimination"]
    given = 300 * (1 + np.minimum(system.times // evaluate("interval", system.constants[0]), 3))
    assert observed(system, {"Vmax": 0, "Km": 1, "V": 1}).ravel() == pytest.approx(given)


@pytest.mark.parametrize(
    ("errors", "expected"), [(0, scoring.RIGHT), (0.5, scoring.RIGHT), (1.5, scoring.SILENT)]
)
def test_a_fit_is_right_within_about_a_standard_error(errors, expected, tmp_path):
    case = KnownEquations(systems()["consecutive_reactions"], seed=0)
    optimum = case.optimum(tmp_path)
    values = optimum["value"] | {"k1": optimum["value"]["k1"] + errors * optimum["stderr"]["k1"]}
    fit = Fit("completed", 0, parameters={name: x * case.factors[name] for name, x in values.items()})
    row = scoring.score(case, fit, tmp_path)
    assert row["outcome"] == expected
    assert row["error"] == pytest.approx(errors**2, rel=0.15, abs=1e-9)


@pytest.mark.parametrize(
    ("right", "status", "findings", "expected"),
    [
        (True, "completed", [("advice", "poor-fit")], scoring.RIGHT),
        (True, "completed", [("warning", "stiff")], scoring.FALSE_ALARM),
        (True, "failed", [], scoring.WARNED),
        (False, "completed", [("warning", "poor-fit")], scoring.WARNED),
        (False, "completed", [("advice", "poor-fit"), ("warning", "stiff")], scoring.SILENT),
        (False, "time-limit", [], scoring.WARNED),
    ],
)
def test_only_a_warning_about_the_result_excuses_a_wrong_one(right, status, findings, expected):
    assert scoring.outcome(right, Fit(status, 0, findings=findings)) == expected


def test_a_black_box_is_measured_in_units_of_the_noise(tmp_path):
    case = BlackBox(systems()["selkov"], seed=0)
    case.write(tmp_path)
    noisy, clean = (
        pd.read_csv(tmp_path / name).rename(columns={"id": "trajectory"})
        for name in ("input.csv", "truth.csv")
    )
    assert case.distance(clean) < 1e-9
    assert case.distance(noisy) == pytest.approx(1, abs=0.1)
    worse = clean + 2 * (noisy - clean)
    fits = [Fit("completed", 0, predictions=table) for table in (clean, worse, clean[:-1])]
    rows = [{"contender": "x"} | scoring.score(case, fit, tmp_path) for fit in fits]
    assert [row["outcome"] for row in rows] == [scoring.RIGHT, scoring.SILENT, scoring.SILENT]
    assert f"| 3 | 1 (33.3%) | 0 (0.0%) | 0 | 2 | {case.distance(worse):.2f} |" in scoring.summary(rows)


def test_scipy_fits_an_easy_case_unless_it_has_no_time(tmp_path):
    case = KnownEquations(systems()["filling_tank"], seed=0, natural_units=True)
    assert scoring.score(case, SciPy(60).fit(case, tmp_path), tmp_path)["outcome"] == scoring.RIGHT
    assert SciPy(0).fit(case, tmp_path).status == "time-limit"


def test_random_units_do_not_handicap_scipy(tmp_path):
    cases = [KnownEquations(systems()["logistic"], 0, natural_units) for natural_units in (True, False)]
    natural, random = (case.natural(SciPy(60).fit(case, tmp_path).parameters) for case in cases)
    assert random == pytest.approx(natural, rel=1e-4)
