"""What cannot be imported is named, with its place, and nothing is written."""

import libsbml
import pytest

from node_cli.cli import import_
from tests.importer.writers import fill, imported, sbml, write_problem, write_sbml

MATHML = '<math xmlns="http://www.w3.org/1998/Math/MathML">{}</math>'
EVENT = {"when": "time >= 1", "set": {"x": 2}}


@pytest.fixture
def refusal(tmp_path, capsys):
    def refusal(path, *options):
        assert import_.main([str(path), "--out", str(tmp_path / "out"), *options]) == 2
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    return refusal


def with_rate(formula, **more):
    return sbml(parameters={"x": 1, "y": 1, "unset": None}, rates={"x": formula}, **more)


def changed(document, change):
    change(document.getModel())
    return document


def decay(level=(3, 1), **species):
    return sbml(level, species={"A": {"initialAmount": 1, **species}}, reactions={"v": ("A", "", "A")})


def with_package(name):
    declaration = (
        f'xmlns:{name}="http://www.sbml.org/sbml/level3/version1/{name}/version1" {name}:required="true"'
    )
    return libsbml.writeSBMLToString(decay()).replace("<sbml ", f"<sbml {declaration} ")


UNSUPPORTED = {
    "The rule for 'x' has a delay": with_rate("delay(x, 1)"),
    "an algebraic rule": changed(with_rate(1), lambda model: fill(model.createAlgebraicRule(), math="y - x")),
    "The reaction 'v' has fast=true": changed(decay(), lambda model: model.getReaction(0).setFast(True)),
    "The event 'e' has a delay": with_rate(1, events={"e": EVENT | {"delay": 1}}),
    "The event 'e' has a priority": with_rate(1, events={"e": EVENT | {"priority": 1}}),
    "the SBML package 'comp'": with_package("comp"),
    "the SBML package 'distrib'": with_package("distrib"),
    "version1/novel/version1": with_package("novel"),
    "a factorial": with_rate("factorial(x)"),
    "the number inf": with_rate("min(x, INF)"),
    "each sets what the other reads": with_rate(
        1, events={"a": {"when": "time > 1", "set": {"x": "y"}}, "b": {"when": "time > 1", "set": {"y": "x"}}}
    ),
    "== or !=": with_rate(1, events={"e": {"when": "rem(time, 2) == 0", "set": {"x": 0}}}),
}
INVALID = {
    "uses 'z', which is not defined": with_rate("z"),
    "calls 'f', which the model does not define": with_rate("f(x)"),
    "calls 'f', which calls itself": with_rate("f(x)", functions={"f": "lambda(a, f(a))"}),
    "The parameter 'unset' has no value": with_rate("unset"),
    "The species 'A' has no value": sbml(species={"A": {}}, reactions={"v": ("A", "", "A")}),
    "defines a value by itself": with_rate("y", assign={"y": "unset", "unset": "y"}),
    "sets 'x' a second time": with_rate(1, assign={"x": 1}),
    "changes 'A', which is constant": decay(constant=True),
    "has no kinetic law": changed(decay(), lambda model: model.getReaction(0).unsetKineticLaw()),
    "is not valid SBML": libsbml.writeSBMLToString(with_rate("sin(x)")).replace("<sin/>", "<gcd/>"),
    "not valid SBML": "<sbml",
}


@pytest.mark.parametrize("words", [*UNSUPPORTED, *INVALID])
def test_a_model(tmp_path, refusal, words):
    said = refusal(write_sbml(tmp_path, (UNSUPPORTED | INVALID)[words]))
    assert said.startswith("error[unsupported-import]" if words in UNSUPPORTED else "error[bad-data]")
    assert words in said
    assert "model.xml" in said


TABLES = {
    "conditions": "conditionId|y\nc|1",
    "observables": "observableId|observableFormula|noiseFormula\no|x|1",
    "measurements": "observableId|simulationConditionId|time|measurement\no|c|1|1",
    "parameters": "parameterId|parameterScale|lowerBound|upperBound|nominalValue|estimate\np|lin|0|1|1|1",
}


def edited(table, old, new):
    assert old in TABLES[table]
    return {table: TABLES[table].replace(old, new)}


def further(table, columns, cells):
    header, row = TABLES[table].splitlines()
    return {table: f"{header}|{columns}\n{row}|{cells}"}


PROBLEMS = [
    ({"index": {"format_version": "2.0.0"}}, "format version 2.0.0", "problem.yaml"),
    ({"index": {"extensions": {"sciml": 1}}}, "the key 'extensions'", "problem.yaml"),
    ({"index": {"problems": [{}]}}, "does not follow PEtab's schema", "problem.yaml"),
    ({"index": {"parameter_file": "file:///p.tsv"}}, "the address", "problem.yaml"),
    ({"index": {"parameter_file": "gone.tsv"}}, "cannot be read", "gone.tsv"),
    (edited("conditions", "|y", "|yy"), "'yy' names nothing", "conditions.tsv:2"),
    (edited("conditions", "|y", "|p"), "'p' names nothing", "conditions.tsv:2"),
    (edited("conditions", "c|1", "c|2*p"), "neither a finite number nor a parameter", "conditions.tsv:2"),
    (edited("conditions", "c|1", "c|1\nc|2"), "has 'c' again", "conditions.tsv:3"),
    (edited("conditions", "c|1", "=c|1"), "which is no id", "conditions.tsv:2"),
    (edited("observables", "o|x", "o|x + z"), "uses 'z'", "observables.tsv:2"),
    (edited("observables", "o|x", "o|gamma(x)"), "the function 'gamma'", "observables.tsv:2"),
    (edited("observables", "o|x", "o|log(10, x)"), "log(a, b)", "observables.tsv:2"),
    (edited("observables", "o|x", "o|np.exp(x)"), "cannot be read as a formula", "observables.tsv:2"),
    (edited("observables", "o|x", "o|observableParameter2_o"), "does not number", "observables.tsv:2"),
    (edited("observables", "o|x", "o|observableParameter1_o"), "has 0 value(s)", "measurements.tsv:2"),
    (further("observables", "noiseDistribution", "poisson"), "unknown value 'poisson'", "observables.tsv:2"),
    (
        further("observables", "observableTransform", "log"),
        "'observableTransformation'?",
        "observables.tsv:1",
    ),
    (further("measurements", "noiseParameters", "0.1"), "has 1 value(s)", "measurements.tsv:2"),
    (further("measurements", "measurementType", "ordinal"), "'measurementType'", "measurements.tsv:1"),
    (edited("measurements", "c|1|1", "d|1|1"), "unknown value 'd'", "measurements.tsv:2"),
    (edited("measurements", "c|1|1", "c|-1|1"), "before the start", "measurements.tsv:2"),
    (edited("measurements", "c|1|1", "c|1|NaN"), "'measurement' is empty", "measurements.tsv:2"),
    (edited("measurements", "c|1|1", "c|1|1|1"), "more cells", "measurements.tsv:2"),
    (
        edited("measurements", "c|1|1", "c|1|0") | further("observables", "observableTransformation", "log"),
        "takes the logarithm",
        "measurements.tsv:2",
    ),
    (edited("parameters", "p|lin|0", "p|lin|2"), "above the upper bound", "parameters.tsv:2"),
    (edited("parameters", "p|", "y|"), "sets a parameter of the parameter table", "conditions.tsv:2"),
    (further("parameters", "objectivePriorType", "cauchy"), "unknown value 'cauchy'", "parameters.tsv:2"),
    (further("parameters", "objectivePriorType", "normal"), "two numbers of a normal", "parameters.tsv:2"),
]


@pytest.mark.parametrize(("changes", "words", "place"), PROBLEMS, ids=[each[1] for each in PROBLEMS])
def test_a_problem(tmp_path, refusal, changes, words, place):
    said = refusal(write_problem(tmp_path, with_rate("-y*x"), **TABLES | changes))
    assert words in said
    assert place in said


def test_events_with_pre_equilibration(tmp_path, refusal):
    tables = TABLES | further("measurements", "preequilibrationConditionId", "c")
    path = write_problem(tmp_path, with_rate("-y*x", events={"e": EVENT | {"when": "x < 0.5"}}), **tables)
    assert "both pre-equilibration and an event" in refusal(path)


def test_a_further_column_is_named_though_petab_allows_it(tmp_path):
    tables = TABLES | further("measurements", "operator", "Ann")
    assert "'operator'" in imported(write_problem(tmp_path, with_rate("-y*x"), **tables)).read_text()


def test_edited_files_are_kept_unless_asked(tmp_path, capsys):
    experiment = imported(path := write_sbml(tmp_path, decay()))
    experiment.write_text("mine")
    assert import_.main([str(path), "--out", str(experiment.parent)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert experiment.read_text() == "mine"


def test_the_missing_extra_is_named(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(import_, "find_spec", lambda name: None)
    assert "node-train[petab]" in refusal(tmp_path / "model.xml")
