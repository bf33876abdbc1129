"""Imported dynamics against libroadrunner, and against closed forms where that is in doubt."""

import math

import libsbml
import numpy as np
import pytest
import yaml

import node_cli
from node_cli.config import yaml_text
from node_cli.expressions.columns import evaluate
from tests.fitting import train
from tests.importer.reference import runner, simulate_sbml
from tests.importer.writers import imported, sbml, write_sbml

TIMES = np.arange(41) / 4
AMOUNT, BOUNDARY = {"hasOnlySubstanceUnits": True}, {"boundaryCondition": True}


def simulated(folder, document, *overrides):
    path = write_sbml(folder, document)
    run = train(folder, imported(path, "--until", "10"), "solver.rtol=1e-9", *overrides)
    assert run.result.status == "completed", run.findings
    return node_cli.load(run.result.folder).simulate(times=TIMES)


def assert_like_roadrunner(folder, document, *overrides):
    ours, theirs = simulated(folder, document, *overrides), simulate_sbml(folder / "model.xml", TIMES)
    changing = [
        name
        for name in theirs
        if np.ptp(theirs[name]) > 0 and not document.getModel().getAssignmentRule(name)
    ]
    assert changing
    for name in changing:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-6, atol=1e-7, err_msg=name)


MODELS = {
    "reactions": sbml(
        compartments={"cell": 2, "core": 0.3},
        species={
            "A": {"initialAmount": 3},
            "B": {"initialConcentration": 0.5, "compartment": "core", "conversionFactor": "own"},
            "C": {"initialConcentration": 0.7, **AMOUNT},
            "D": {"initialAmount": 2, **AMOUNT},
            "E": {"initialAmount": 1.5, **BOUNDARY},
            "F": {"initialConcentration": 0.4, "constant": True, **BOUNDARY},
            "G": {},
            "H": {"initialConcentration": 1, **BOUNDARY},
        },
        parameters={"k": 0.3, "own": 2, "shared": 0.5, "total": None, "first": None, "p": 1},
        functions={"hill": "lambda(k, A, A^2/(k^2 + A^2))", "twice": "lambda(A, 2*hill(A, 1))"},
        reactions={
            "v1": ({"A": 2, "E": 1}, {"B": 1.5}, "cell*k*A*E", {"k": 0.1}),
            "v2": ("B F", {"C": "n"}, "core*k*twice(B)*F*B"),
            "v3": ("C H", {"D": "m", "C": 0.5}, "k*C*H/first"),
            "v4": ("D", "G", "piecewise(0, time < 2, k*D, time < 4, v1)"),
        },
        assign={"total": "A + B + time + v2", "m": "1 + 0.1*time"},
        initial={"first": "total + G", "G": "2*A + C", "n": "k + 2"},
        rates={"p": "rateOf(H) - p*total/10", "H": "-0.1*H"},
        conversion="shared",
    ),
    "changing compartments": sbml(
        compartments={"cell": 2, "core": None},
        species={
            "A": 1,
            "B": {"initialAmount": 1, "compartment": "core"},
            "C": {"initialConcentration": 2, **BOUNDARY},
            "D": {"initialConcentration": 1, **AMOUNT},
            "E": {},
        },
        reactions={"v1": ("A", "B", "0.2*cell*A*C"), "v2": ("B E", "D", "0.1*B*E")},
        parameters={"p": 0},
        rates={"cell": "0.1*cell*A", "p": "rateOf(A) + rateOf(D)"},
        assign={"core": "1 + 0.5*sin(time)"},
        initial={"E": "A + B"},
    ),
    "level 2": sbml(
        level=(2, 4),
        species={"A": 2, "B": 0},
        parameters={"k": 0.5},
        reactions={"v": ("A", {"B": "1 + k*A"}, "k*A", {"k": 0.2})},
        events={"dose": {"when": "time >= 3", "set": {"A": "A + 1"}}},
    ),
    "times": sbml(
        parameters={"on": 2, "span": 1.5, "flag": 0, **{f"x{i}": 1 for i in range(9)}},
        rates={f"x{i}": f"-0.1*x{i}" for i in range(9)},
        events={
            "on_a_sample": {"when": "time >= 3", "set": {"x0": "x0 + 1"}},
            "after_a_sample": {"when": "3 < time", "set": {"x1": "x1 + 1"}},
            "window": {"when": "time - on >= 0 && time < on + span", "set": {"x2": "2*x2"}},
            "outside": {"when": "!(time > 1 && time <= on + 0.1)", "set": {"x3": "time"}},
            "at_the_start": {"when": "time >= 0", "initial": False, "set": {"x4": 5}},
            "already_true": {"when": "time >= 0", "set": {"x5": 5}},
            "twice_said": {"when": "time >= on && time >= 2", "set": {"x6": "x6 + 1"}},
            "never": {"when": "time >= on && flag == 1", "set": {"x7": 9}},
            "reads_the_old_value": {"when": "time >= 3", "set": {"x8": "x0"}},
        },
    ),
    "thresholds": sbml(
        compartments={"cell": 1},
        species={"A": 2, "B": 1},
        parameters={"x": 0, "y": 0, "z": 0, "count": 0, "next": 1.1, "doses": 0, "either": 0},
        reactions={"v": ("A", "B", "0.3*cell*A")},
        rates={"x": "cos(time)", "y": 1},
        events={
            "refill": {"when": "A < 1", "set": {"A": 2, "count": "count + 1"}},
            "leaves_zero": {"when": "x > 0", "set": {"z": "z + 1"}},
            "repeated": {"when": "time >= next", "set": {"next": "next + 2.2", "doses": "doses + 1"}},
            "two_ways": {"when": "x > 0.9 || (x < -0.5 && y > 4.1)", "set": {"either": "either + y"}},
        },
    ),
    "one event sets off another": sbml(
        parameters={"x": 0, "y": 0, "z": 0, "armed": 0},
        rates={"x": "-0.1*x"},
        events={
            "third": {"when": "y >= 2 && armed == 1", "set": {"z": "z + x"}},
            "second": {"when": "x > 1.5", "set": {"y": "y + 1"}},
            "first": {"when": "time >= 1", "set": {"x": 2}},
            "again": {"when": "time >= 6", "set": {"x": 3}},
            "arm": {"when": "time >= 7", "set": {"armed": 1}},
        },
    ),
    "events set each other off in a circle": sbml(
        parameters={"x": 1, "on": 1, "count": 0, "seen": 0},
        rates={"x": "2*on - x"},
        events={
            "stop": {"when": "x > 1.5 && on == 1", "set": {"on": 0}},
            "go": {"when": "x < 0.7 && on == 0", "set": {"on": 1, "count": "count + 1"}},
            "drain": {"when": "time >= 4.1", "set": {"x": 0.1}},
            "third": {"when": "count >= 3", "set": {"seen": "time"}},
        },
    ),
    "an event resizes a compartment": sbml(
        species={"A": 2, "B": 1, "C": {"initialConcentration": 1, **BOUNDARY}},
        reactions={"v": ("A", "B", "0.3*cell*A*C")},
        events={
            "divide": {"when": "time >= 2", "set": {"cell": "cell/2"}},
            "dose": {"when": "time >= 4", "set": {"A": 3}},
        },
    ),
}
QUICK = ("reactions",)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.exhaustive) for name in MODELS]
)
def test_the_dynamics_are_libroadrunners(tmp_path, name):
    assert_like_roadrunner(tmp_path, MODELS[name])


@pytest.mark.exhaustive
def test_no_short_or_repeated_trigger_is_stepped_over(tmp_path):
    """Nothing else moves here, so the solver would take long steps."""
    triggers = {
        "window": "time > 3.1 && time < 3.1001",
        "instant": "time == 5",
        "sawtooth": "time - 0.7*floor(time/0.7) < 0.01",
        "wave": "sin(20*time) > 0.99",
        "empty": "time >= 2 && time < 2 + none",
    }
    events = {
        f"{name}_event": {"when": when, "set": {name: f"{name} + 1"}} for name, when in triggers.items()
    }
    last = simulated(tmp_path, sbml(parameters=dict.fromkeys([*triggers, "none"], 0), events=events)).iloc[-1]
    assert last[list(triggers)].tolist() == [1, 1, 14, 32, 0]


FORMULAS = [
    *(
        f"{f}(a)"
        for f in ("sin", "cos", "tan", "sec", "csc", "cot", "sinh", "cosh", "tanh", "sech", "csch", "coth")
    ),
    *(f"arc{f}(a)" for f in ("sin", "cos", "tan", "cot", "sinh", "tanh", "sech", "csch")),
    *(f"arc{f}(b)" for f in ("sec", "csc", "cosh", "coth")),
    *(
        "ln(a)",
        "log10(a)",
        "log(2, a)",
        "log(b, a)",
        "sqrt(b)",
        "root(3, b)",
        "exp(-a)",
        "exponentiale^a",
        "pi*a",
    ),
    *(
        "abs(c)",
        "floor(c)",
        "ceil(c)",
        "factorial(4)",
        "min(a, b, c)",
        "max(a)",
        "quotient(b, a)",
        "rem(b, a)",
    ),
    *(
        "-a^2",
        "(-a)^2",
        "a^-b",
        "(a^b)^c",
        "a^(b^c)",
        "a - (b - c)",
        "-(a + b)*c",
        "a/(b*c)",
        "a/b/c",
        "a - -c",
        "-(-a)",
    ),
    *("piecewise(a, a > b, b, c < 0, c)", "piecewise(a, a < b, b, a >= b)", "avogadro*1e-23", "1.5e-7*a"),
    *(
        f"piecewise(1, {test}, 2)"
        for test in ("xor(a > 0, b > 0, c > 0)", "implies(a > b, c > 0)", "lt(c, a, b)")
    ),
    *(
        f"piecewise(1, {test}, 2)"
        for test in ("(a > b) == (c > 0)", "!(a != b) || false", "and(true, a <= b)")
    ),
    " + ".join(f"{i}*a - b" for i in range(300)),
    f"piecewise({', '.join(f'{i}, b < {i / 100}' for i in range(300))}, 7)",
    "piecewise(0, b < 0, " * 120 + "a" + ")" * 120,
]


def test_each_function_and_operator_has_libroadrunners_value(tmp_path):
    rules = {f"f{i}": formula for i, formula in enumerate(FORMULAS)}
    constants = {"a": 0.4, "b": 2.3, "c": -1.7}
    path = write_sbml(tmp_path, sbml(parameters=constants | dict.fromkeys(rules), assign=rules))
    theirs, values = runner(path.read_text()), {name: np.array([value]) for name, value in constants.items()}
    define = yaml_text.read(imported(path)).data["model"]["define"]
    for name, text in define.items():  # A part of a deep formula comes before its use.
        values[name] = evaluate(text, name, values)
    for name, formula in rules.items():
        assert values[name][0] == pytest.approx(theirs[name], rel=1e-12), formula[:50]


def test_quotient_and_rem_round_toward_zero(tmp_path):
    rules = {"q": "quotient(a, 2)", "r": "rem(a, 2)"}
    path = write_sbml(tmp_path, sbml(parameters={"a": 1, "q": None, "r": None}, assign=rules))
    define, a = yaml_text.read(imported(path)).data["model"]["define"], np.array([-7.0, 7])
    assert [evaluate(define[name], name, {"a": a}).tolist() for name in rules] == [[-3, 3], [-1, 1]]


@pytest.mark.exhaustive
def test_ids_and_names_stay_what_they_are(tmp_path):
    ids = [
        "t",
        "t_",
        "pi",
        "and",
        "on",
        "no",
        "null",
        "true",
        "lambda",
        "exp",
        "inf",
        "e5",
        "split",
        "_target_",
    ]
    rates = {
        name: f'<math xmlns="http://www.w3.org/1998/Math/MathML"><ci>{other}</ci></math>'
        for name, other in zip([f"x{i}" for i in range(len(ids))], ids, strict=True)
    }
    parameters = {
        name: {"value": i, "name": "a\n  evil: ${oc.env:HOME} # \u2028é"} for i, name in enumerate(ids)
    }
    ours = simulated(tmp_path, sbml(parameters=parameters | dict.fromkeys(rates, 0), rates=rates))
    np.testing.assert_allclose(ours[list(rates)].iloc[-1], 10 * np.arange(len(ids)), rtol=1e-9)
    file = tmp_path / "out/experiment.yaml"
    assert yaml.safe_load(file.read_text()) == yaml_text.read(file).data
    assert "# a evil: ${oc.env:HOME} # é\n" in file.read_text()


@pytest.mark.exhaustive
def test_level_1(tmp_path):
    document = sbml(
        (2, 1), species={"A": {"initialAmount": 2}}, parameters={"k": 0.5}, reactions={"v": ("A", "", "k*A")}
    )
    assert document.setLevelAndVersion(1, 2, False)
    assert 'level="1"' in libsbml.writeSBMLToString(document)
    assert simulated(tmp_path, document)["A"].iloc[-1] == pytest.approx(2 * math.exp(-5), rel=1e-6)
