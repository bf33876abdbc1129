"""Columns of text, and choosing a parameter by one."""

import numpy as np
import pytest

import node_cli
from node_cli.expressions.columns import evaluate
from tests.fitting import fit

TABLE = "t,x,gel\n0,1,none\n1,2,NA\n2,3,B\n3,4,1.0\n4,5,\n"


def test_words_are_read_as_their_positions(load):
    dataset = load(TABLE, ["x", "gel"], levels={"gel": ["B", "none", 1]})
    np.testing.assert_array_equal(dataset.stacked("gel"), [1, np.nan, 0, 2, np.nan])


@pytest.mark.parametrize(
    ("levels", "words", "line"),
    [
        ({"gel": ["b", "none", 1]}, "has 'B', which is not among dataset.levels.gel", 4),
        ({"gell": ["B"]}, "no column 'gell'", None),
        ({"gel": ["B", 1, "1.0"]}, "not a valid `levels`", None),
        ({"gel": [True]}, "not a valid `levels`", None),
    ],
)
def test_a_word_or_a_list_that_does_not_fit_is_refused(refusal, levels, words, line):
    finding = refusal(TABLE, ["x", "gel"], levels=levels)
    assert words in finding.message
    assert finding.line == line


def test_choose_gives_no_option_for_an_index_that_names_none():
    columns = {"i": np.array([0, 1, 2, 3, -1, 0.5]), "x": np.arange(6.0)}
    np.testing.assert_array_equal(evaluate("choose(i, 7, x, 2*x)", "key", columns), [7, 1, 4, *[np.nan] * 3])


def test_each_row_is_fitted_with_the_parameter_that_it_names(tmp_path):
    t, gels = np.repeat([0.0, 1, 2], 2), ["=A", "B"] * 3
    model = {
        "states": {"x": 1},
        "parameters": {"a": {"init": 1}, "b": {"init": 1}},
        "equations": {"x": "-x"},
        "observe": {"y": "choose(gel, a, b)*x"},
    }
    columns = {"t": t, "gel": gels, "y": np.tile([2, 5], 3) * np.exp(-t)}
    run = fit(tmp_path, columns, model, inputs=["gel"], levels={"gel": ["=A", "B"]})
    assert (run["a"], run["b"]) == pytest.approx((2, 5), rel=1e-5)
    assert run.table("data")["gel"].tolist() == ["'=A", "B"] * 3
    again = node_cli.load(run.result.folder).simulate(f"{run.result.folder}/data.csv")
    np.testing.assert_allclose(again["y"], columns["y"], rtol=1e-5)
