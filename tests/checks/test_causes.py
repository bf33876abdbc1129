"""A finding's cause is for the code that handles it, and is never saved."""

import json

from node_cli.diagnostic import Code, Diagnostic, FailedSolve, closest_match
from node_cli.ode.solution import Status

SAVED_FIELDS = "code message fix severity file line key operation tensor created phase t trajectory"
FAILURE = Diagnostic(Code.SOLVER_FAILED, "It failed.", t=1.0, cause=FailedSolve(Status.STEP_BUDGET))


def test_the_cause_is_not_among_the_saved_fields():
    assert " ".join(FAILURE.as_json()) == SAVED_FIELDS


def test_a_loaded_finding_has_no_cause_and_equals_the_one_saved():
    loaded = Diagnostic.from_json(json.loads(json.dumps(FAILURE.as_json())))
    assert loaded.cause is None and loaded == FAILURE


def test_the_closest_match_ignores_case_and_is_none_for_an_unlike_name():
    assert closest_match("SOLVR", ["model", "Solver"]) == "Solver"
    assert closest_match("xyz", ["model", "Solver"]) is None


def test_a_model_with_nothing_to_fit_is_told_the_unused_columns(bench):
    file = bench.equations(states={"x": 1}, parameters={"k": {"init": 1}}, equations={"x": "-k*x"})
    fix = bench.train(file, "engine=torch").one("bad-config").fix
    assert fix == "Name a state after a column, or map them under model.observe. Columns: 'y'"
