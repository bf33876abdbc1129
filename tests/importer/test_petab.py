"""Imported problems against libroadrunner and SciPy."""

import math

import numpy as np
import pytest
import yaml

from tests.fitting import train
from tests.importer import reference
from tests.importer.writers import imported, predictions_of, run_at_start, sbml, write_problem

CONVERSION = sbml(
    compartments={"cell": 2},
    species={"A": {}, "B": {"initialAmount": 1}, "L": {"boundaryCondition": True}},
    parameters={"k1": 0.1, "k2": 0.6, "a0": 1, "dose": 1, "push": None, "until": 2},
    initial={"A": "a0", "L": "dose"},
    assign={"push": "piecewise(dose, time < until, 1)"},
    reactions={"forward": ("A", "B", "cell*k1*A*push*L"), "back": ("B", "A", "cell*k2*B")},
)
PARAMETERS = """
    parameterId | parameterScale | lowerBound | upperBound | nominalValue | estimate
    k2          | log10          | 1e-3       | 1e3        | 0.7          | 1
    fast        | log            | 1e-3       | 1e3        | 1.3          | 1
    start       | lin            | 0          | 10         | 2.5          | 1
    s1          | log10          | 1e-3       | 1e3        | 1.5          | 1
    s2          | lin            |            |            | 2.5          | 0
    sd          | log10          | 1e-3       | 1e3        | 0.4          | 1
"""
OBSERVABLES = """
    observableId | observableFormula | noiseFormula | observableTransformation | noiseDistribution
    plain  | A*offset + time/100 | noiseParameter1_plain | |
    scaled | observableParameter1_scaled*B + observableParameter2_scaled | noiseParameter1_scaled + scaled/9
    decades | observableParameter1_decades*A**2 | 0.1*observableParameter1_decades + 0.01*B | log10 | normal
    natural | pow(B, 0.5) + ln(2) + log(8, 2) | sd | log | laplace
    robust | Max(A, B)^2^0.5 | sqrt(sd^2 + (0.1*A)^2) | lin | laplace
    tens   | exp(-A) + log10(1 + push) | 0.3 | log10 | laplace
    spare  | A | 1 | |
"""
MEASURED = [
    ("plain", 0, "", "0.3"),
    ("plain", 1, "", "sd"),
    ("plain", 1, "", "0.5"),
    ("scaled", 3, "s1;0.1", "sd"),
    ("scaled", 3, "s2;0.2", "0.2"),
    ("scaled", 1, "2;s1", "s2"),
    ("decades", 2, "SCALE", ""),
    ("natural", 4, "", ""),
    ("robust", 0.5, "", ""),
    ("tens", 4, "", ""),
]


def measurements(protocols, times=None):
    random = np.random.default_rng(0)
    header = "preequilibrationConditionId|simulationConditionId|observableId|time|observableParameters"
    rows = [
        f"{before}|{during}|{name}|{(times or {}).get(t, t)}|{given.replace('SCALE', ['s1', '3'][i % 2])}|"
        f"{noise}|{random.uniform(0.5, 3)}"
        for i, (before, during) in enumerate(protocols)
        for name, t, given, noise in MEASURED[: len(MEASURED) - 3 * (i == 1)]
    ]
    return "\n".join([f"{header}|noiseParameters|measurement", *rows])


def problem(folder, conditions, protocols, times=None):
    tables = {"parameters": PARAMETERS, "observables": OBSERVABLES, "conditions": conditions}
    return write_problem(folder, CONVERSION, measurements=measurements(protocols, times), **tables)


def assert_like_the_reference(path):
    run, (paths, scored) = run_at_start(path, "solver.rtol=1e-9"), reference.Problem(path).solve()
    assert reference.state_error(paths, predictions_of(run)) < 1e-6
    np.testing.assert_allclose(
        reference.predicted(scored, predictions_of(run)), scored["simulation"], rtol=1e-6
    )
    assert run.result.nll == pytest.approx(scored["nll"].sum(), rel=1e-6)
    return run


def test_conditions_observables_and_noise(tmp_path):
    """The conditions have ids that a reader of tables might take for gaps or totals."""
    conditions = """
        conditionId | conditionName | k1   | A     | B   | cell | dose | offset
        NA          | =1+1          | 0.2  | start | NaN | 3    | 1    | 1
        total       |               | fast |       | 0.1 |      | 2    | s1
        none        |               |      | 0.5   |     | s2   | 0.5  | 0.5
        unused      |               | 9    | 9     | 9   | 9    | 9    | 9
    """
    run = assert_like_the_reference(problem(tmp_path, conditions, [("", "NA"), ("", "total"), ("", "none")]))
    assert set(run.result.parameters) == {"k2", "fast", "start", "s1", "sd"}


@pytest.mark.exhaustive
def test_pre_equilibration_and_measurements_at_rest(tmp_path):
    """One trajectory does not start at rest. Some species are set anew, and the others carry over."""
    conditions = """
        conditionId | k1   | A     | B   | dose | offset
        low         | 0.2  | start | 0.3 | 0.5  | 1
        high        | fast |       |     | 3    | 1
        washed      | 0.4  |       | 0    | 2    | 2
        fed         |      | s1    |     | 1    | 1
    """
    protocols = [("low", "washed"), ("high", "washed"), ("low", "fed"), ("", "fed"), ("high", "high")]
    assert_like_the_reference(problem(tmp_path, conditions, protocols, {3: "inf"}))


@pytest.mark.exhaustive
def test_an_event_whose_time_and_dose_are_estimated_for_each_condition(tmp_path):
    model = sbml(
        species={"A": 1},
        parameters={"lag": 1, "dose": 1, "k": 1},
        reactions={"v": ("A", "", "k*A")},
        events={"bolus": {"when": "time >= lag", "set": {"A": "A + dose"}}},
    )
    t = np.arange(0, 6, 0.5)
    truth = {"early": (1.2, 2), "late": (2.7, 3)}
    rows = [
        f"y|{name}|{time}|{math.exp(-0.5 * time) + dose * math.exp(-0.5 * (time - lag)) * (time > lag)}"
        for name, (lag, dose) in truth.items()
        for time in t
    ]
    path = write_problem(
        tmp_path,
        model,
        conditions="conditionId|lag|dose\nearly|lag1|2\nlate|2.7|dose2",
        observables="observableId|observableFormula|noiseFormula\ny|A|0.1",
        measurements="\n".join(["observableId|simulationConditionId|time|measurement", *rows]),
        parameters=f"{PARAMETERS.splitlines()[1]}\nk|log10|0.01|10|0.3|1\nlag1|lin|1.01|1.49|1.4|1\ndose2|log|0.1|10|1|1",
    )
    run = train(tmp_path, imported(path))
    assert [run[name] for name in ("k", "lag1", "dose2")] == pytest.approx([0.5, 1.2, 3], rel=1e-4)


@pytest.mark.exhaustive
def test_doses_come_after_pre_equilibration_and_the_new_condition(tmp_path):
    doses = {f"dose{t}": {"when": f"time >= {t}", "initial": False, "set": {"A": "A + 1"}} for t in (0, 1)}
    model = sbml(species={"A": 3, "B": 1}, reactions={"v": ("A", "B", "A - B")}, events=doses)
    path = write_problem(
        tmp_path,
        model,
        conditions="conditionId|A\nrest|\nc|10",
        observables="observableId|observableFormula|noiseFormula\ny|A + B|1",
        measurements="preequilibrationConditionId|simulationConditionId|observableId|time|measurement"
        + "".join(f"\nrest|c|y|{t}|1" for t in (0, 0.5, 2)),
        parameters=PARAMETERS.splitlines()[1],
    )
    assert predictions_of(run_at_start(path))["y"].tolist() == pytest.approx([13, 13, 14])


@pytest.mark.exhaustive
def test_the_gradient_follows_the_times_of_watched_and_chained_events(tmp_path):
    """Doses come at `period` and twice that. The second sets off another event, which notes its time."""
    events = {
        "dose": {"when": "time - period*floor(time/period) < 0.1", "set": {"A": "A + 1", "n": "n + 1"}},
        "note": {"when": "n >= 2", "set": {"noted": "time"}},
    }
    parameters = {"period": 1, "n": 0, "noted": 0}
    model = sbml(species={"A": 0}, parameters=parameters, reactions={"v": ("A", "", "A")}, events=events)
    path = write_problem(
        tmp_path,
        model,
        conditions="conditionId\nc",
        observables="observableId|observableFormula|noiseFormula\ny|A + noted|1",
        measurements="observableId|simulationConditionId|time|measurement\ny|c|5|0",
        parameters=f"{PARAMETERS.splitlines()[1]}\nperiod|lin|1|3|2|1",
    )
    y, slope = math.exp(-3) + math.exp(-1) + 4, math.exp(-3) + 2 * math.exp(-1) + 2
    found = run_at_start(path, "solver.rtol=1e-9").result.parameters["period"]
    assert found["gradient"] == pytest.approx(y * slope, rel=1e-5)


def small(folder, parameters, model=None, formula="A"):
    return write_problem(
        folder,
        model or sbml(species={"A": 1}),
        conditions="conditionId\nc",
        observables=f"observableId|observableFormula|noiseFormula\ny|{formula}|1",
        measurements="observableId|simulationConditionId|time|measurement\ny|c|1|1",
        parameters=f"{PARAMETERS.splitlines()[1]}|objectivePriorType|objectivePriorParameters\n{parameters}",
    )


@pytest.mark.parametrize(
    ("row", "written", "note"),
    [
        ("lin|-inf|inf|2|1", {"init": 2}, ""),
        ("log|0|5|2|1", {"init": 2, "max": 5, "scale": "log"}, ""),
        ("log10|-5|3|2|0", 2, ""),
        ("log10|1|100||1", {"init": 10, "min": 1, "max": 100, "scale": "log"}, "no nominal value"),
        ("lin|0|0.9999999999998|1|1", {"init": 0.9999999999998, "min": 0, "max": 0.9999999999998}, ""),
        ("lin|0|1|2|1", {"init": 2, "min": 0, "max": 2}, "widened"),
        ("log10|0|1|0|1", {"init": 0, "min": 0, "max": 1}, "linear scale"),
        ("lin|2|2|2|1", 2, "equal bounds"),
        ("log10|0|inf|2|1|parameterScaleUniform|0;1", {"init": 2, "min": 1, "max": 10, "scale": "log"}, ""),
        ("lin|0|9|2|1|uniform|3;4", {"init": 2, "min": 0, "max": 9}, "are not applied"),
        ("lin|-inf|inf|2|1|parameterScaleLaplace|0;1", {"init": 2, "prior": "laplace(0, 1)"}, ""),
        ("log10|0|inf|2|1|logNormal|0;1", {"init": 2, "scale": "log", "prior": "lognormal(0, 1)"}, ""),
        (
            "log10|0|inf|2|1|parameterScaleNormal|-1;0.5",
            {"init": 2, "scale": "log", "prior": "normal(-1, 0.5)", "prior_scale": "log10"},
            "",
        ),
    ],
)
def test_a_row_of_the_parameter_table(tmp_path, capsys, row, written, note):
    text = imported(small(tmp_path, f"p|{row}", formula="p*A")).read_text()
    assert yaml.safe_load(text)["model"]["parameters"]["p"] == written
    said = capsys.readouterr().err.splitlines()[:-1]
    assert [note in line and f"# {line}" in text for line in said] == [True] * bool(note)


@pytest.mark.exhaustive
def test_a_prior_moves_the_estimate_as_petab_defines_it(tmp_path):
    """With q = log10(p), the objective is (p - 1)^2/2 + (q - 1)^2/(2*0.25^2), and has no Jacobian term."""
    run = train(
        tmp_path, imported(small(tmp_path, "p|log10|0.01|100|2|1|parameterScaleNormal|1;0.25", formula="p*A"))
    )
    p = run["p"]
    assert p - 1 == pytest.approx((1 - math.log10(p)) / 0.25**2 / (p * math.log(10)), rel=1e-4)


@pytest.mark.exhaustive
def test_ids_that_mean_something_else_here(tmp_path):
    """`x` is both a state and the estimate of its start, and `t` is not the time."""
    model = sbml(parameters={"x": 1, "t": 2, "condition": 0}, rates={"x": "-t*condition*x"})
    path = write_problem(
        tmp_path,
        model,
        conditions="conditionId|t|condition\non|1|0.5\nno|2|NA",
        observables="observableId|observableFormula|noiseFormula\npi|x*t + time + and|1\ncondition|E*not|1",
        measurements="observableId|simulationConditionId|time|measurement\npi|on|1|1\npi|no|1|1\ncondition|on|1|1",
        parameters=PARAMETERS.splitlines()[1]
        + "".join(f"\n{name}|lin|0|9|{i + 3}|1" for i, name in enumerate(["x", "and", "not", "E", "NA"])),
    )
    run = run_at_start(path)
    table = predictions_of(run).set_index("trajectory")
    assert table["pi_"].tolist() == pytest.approx([6 * math.exp(-14) + 5, 3 * math.exp(-0.5) + 5], rel=1e-6)
    assert table.loc["on", "condition_observed"] == 30
    assert run["x"] == 3


@pytest.mark.exhaustive
def test_a_network_added_to_an_imported_model_learns_what_it_lacks(tmp_path):
    t = np.linspace(0, 4, 21)
    rows = "".join(f"\ny|c|{time}|{2 / (1 + 2 * time)}" for time in t)  # A' = -A^2
    path = small(
        tmp_path,
        "k|log10|0.01|100|1|0",
        sbml(species={"A": 2}, parameters={"k": 1}, reactions={"v": ("A", "", "k*A")}),
    )
    write_problem(
        tmp_path,
        (tmp_path / "model.xml").read_text(),
        measurements=f"observableId|simulationConditionId|time|measurement{rows}",
        observables="observableId|observableFormula|noiseFormula\ny|A|0.001",
    )
    (hybrid := imported(path).with_name("hybrid.yaml")).write_text(
        "defaults: [experiment]\nmodel:\n  networks:\n    extra: {inputs: [A], hidden: [8]}\n"
        "  define:\n    v: k*A*(1 + extra[0])\n"
    )
    run = train(tmp_path, hybrid)
    table = predictions_of(run)
    np.testing.assert_allclose(table["A"], 2 / (1 + 2 * t), atol=3e-3)


def predicted(folder, model, conditions, formulas, rows, parameters="k|lin|0.1|9|0.5|1"):
    """Each formula is measured in each row, which has a pre-equilibration, a condition and a time."""
    path = write_problem(
        folder,
        model,
        conditions=conditions,
        observables="observableId|observableFormula|noiseFormula"
        + "".join(f"\ny{i}|{each}|1" for i, each in enumerate(formulas)),
        measurements="preequilibrationConditionId|simulationConditionId|time|observableId|measurement"
        + "".join(f"\n{row}|y{i}|0" for row in rows for i in range(len(formulas))),
        parameters=f"{PARAMETERS.splitlines()[1]}\n{parameters}",
    )
    run = run_at_start(path)
    table = predictions_of(run).set_index(["trajectory", "t"])
    keys = [(row.split("|")[1], float(row.split("|")[2])) for row in rows]
    return table.loc[keys, [f"y{i}" for i in range(len(formulas))]].to_numpy(float), run


def test_species_keep_their_concentrations_when_a_condition_resizes_their_compartment(tmp_path, capsys):
    """The size of `cell` is a constant, that of `vesicle` a state, and `nucleus` follows both."""
    fixed = {"boundaryCondition": True, "constant": True}
    model = sbml(
        compartments={"cell": 1, "vesicle": 1, "nucleus": 1},
        species={
            "X": 1,
            "Y": 0,
            "B": {"initialAmount": 4, **fixed},
            "H": {"initialConcentration": 3, "hasOnlySubstanceUnits": True, **fixed},
            "V": {"initialConcentration": 5, "compartment": "vesicle"},
            "N": {"initialAmount": 12, "compartment": "nucleus"},
            "M": {"initialAmount": 12, "compartment": "nucleus"},
        },
        parameters={"k": 1},
        rates={"vesicle": "0"},
        assign={"nucleus": "cell*vesicle"},
        reactions={"v": ("X", "Y", "k*(X - Y)")},
    )
    conditions = "conditionId|cell|vesicle|M\nrest|2|3|\nshock|1|4|7\nswell|5||\nplain|4|1|"
    found, _ = predicted(tmp_path, model, conditions, "XBHVNM", ["rest|shock|0", "rest|swell|0", "|plain|0"])
    expected = [[0.5, 2, 6, 5, 2, 7], [0.5, 2, 6, 5, 2, 2], [1, 1, 12, 5, 3, 3]]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert "change size after pre-equilibration: cell, vesicle, nucleus." in capsys.readouterr().err


def test_initial_assignments_across_pre_equilibration(tmp_path, capsys):
    model = sbml(
        species={"L": {"boundaryCondition": True}, "X": {}, "R": {}},
        parameters={"dose": 0, "total": 1, "k": 1, "X0": None, "most": None},
        initial={"L": "dose", "most": "7*total", "X": "most", "X0": "X", "R": "dose"},
        reactions={"v": ("", "X", "1 + L - k*X")},
    )
    conditions = "conditionId|dose|total|R\nrest|0|2|\ndosed|3|6|1\nplain|4|5|"
    found, _ = predicted(tmp_path, model, conditions, ["L", "X", "X0", "most"], ["rest|dosed|0", "|plain|0"])
    np.testing.assert_allclose(found, [[0, 2, 14, 42], [4, 35, 35, 35]], rtol=1e-6)
    said = capsys.readouterr().err
    for note in ("condition table: L, X.", "before pre-equilibration: X0.", "simulation condition: most."):
        assert note in said


@pytest.mark.exhaustive
def test_time_goes_on_towards_a_measurement_at_inf(tmp_path):
    """S sums an input that fades and a late pulse, so its rest depends on the whole way there."""
    model = sbml(
        species={"X": 1, "S": 0},
        parameters={"k": 1, "u": None, "pulse": None},
        assign={"u": "exp(-k*time)", "pulse": "piecewise(1, time >= 3 && time < 50, 0)"},
        reactions={"v": ("", "X", "time/(1 + time) + u - X"), "w": ("", "S", "u + pulse")},
    )
    rows = ["|a|3", "|a|inf", "|b|inf"]
    found, run = predicted(tmp_path, model, "conditionId\na\nb", ["S", "pulse", "X*(time > 99)"], rows)
    early = 2 - 2 * math.exp(-1.5)
    np.testing.assert_allclose(found, [[early, 1, 0], [49, 0, 1], [49, 0, 1]], rtol=1e-5)
    slope = early * (6 * math.exp(-1.5) - 2 * early) - 2 * 49 * 4  # Of half the sum of squares, by k.
    assert run.result.parameters["k"]["gradient"] * found.size == pytest.approx(slope, rel=1e-4)


def test_an_input_that_fades_is_gone_at_inf(tmp_path):
    model = sbml(species={"X": 1}, reactions={"v": ("", "X", "1 + 2*exp(-time/2) - X")})
    found, _ = predicted(tmp_path, model, "conditionId\na", "X", ["|a|2", "|a|inf"], "")
    np.testing.assert_allclose(found[:, 0], [1 + 4 * (math.exp(-1) - math.exp(-2)), 1], rtol=1e-5)


@pytest.mark.exhaustive
def test_a_measurement_at_inf_waits_for_the_events(tmp_path):
    events = {"dose": {"when": "time > lag", "set": {"A": "A + 1"}}}
    model = sbml(
        species={"A": 1, "B": 0}, parameters={"lag": 1}, reactions={"v": ("A", "B", "A")}, events=events
    )
    rows = ["|a|2", "|a|inf", "|b|inf", "|c|2", "|c|inf"]
    found, _ = predicted(tmp_path, model, "conditionId|lag\na|20\nb|k\nc|1", ["A + B"], rows)
    np.testing.assert_allclose(found[:, 0], [1, 2, 2, 2, 2], rtol=1e-6)


@pytest.mark.parametrize("estimate", [0, 1])
def test_a_parameter_that_names_nothing_gets_a_note(tmp_path, capsys, estimate):
    model = sbml(species={"A": 1}, parameters={"Km": 1, "spare": 1}, reactions={"v": ("A", "", "A/(Km + A)")})
    imported(small(tmp_path, f"KM|lin|0|9|2|{estimate}\nspare|lin|0|9|2|{estimate}", model))
    assert f"nothing reads them: KM (the model has 'Km'){', spare' * estimate}." in capsys.readouterr().err
