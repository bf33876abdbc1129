import numpy as np
import pytest

from node_cli.cli.distill import main
from node_cli.config.yaml_text import read
from node_cli.diagnostic import DiagnosticError
from node_cli.distill.library import Library
from node_cli.expressions import trees
from node_cli.expressions.parser import parse
from node_cli.models.config import EquationsConfig, NetworkConfig
from tests.distill.test_distill import distilled, run_of
from tests.predict.array_runs import saved
from tests.predict.runs import train

GROWTH = """
defaults: [{override /model: equations}, {override /dataset: simulated}]
dataset:
  states: {u: {shape: [16], init: "0.05 + 0.9*exp(-(arange(16) - 6)^2/6)"}}
  equations: {u: "0.5*laplacian(u, periodic) + u*(1 - u)"}
  until: 3
  samples: 9
train: {steps: 25}
model:
  states: {u: {shape: [16], init: null}}
  parameters: {w: {init: [0.3, 0.6]}, none: zeros.npz}
  networks: {r: {inputs: [u], hidden: [6]}}
  equations: {u: "r[0] + conv(u, [w[0], -sum(w), w[1]], periodic) + none[::-1]"}
"""


@pytest.mark.exhaustive
def test_a_pointwise_network_becomes_the_logistic_term_in_a_file_that_trains(tmp_path, capsys):
    (tmp_path / "zeros.npz").write_bytes(saved(zeros=np.zeros(16)))
    values = distilled(run := run_of(tmp_path, GROWTH))
    assert values.pop("w") == pytest.approx([0.5, 0.5], abs=1e-5)
    assert values == pytest.approx({"r_u": 1, "r_u2": -1}, abs=1e-5)
    assert capsys.readouterr().out.count("RMSE of u, train") == 1
    assert train(tmp_path / "elsewhere" / "formula.yaml", tmp_path / "again", "train.steps=0").loss < 1e-10
    assert main([str(run), "--out", str(tmp_path / "none.yaml"), "--size", "0"]) == 0
    assert read(tmp_path / "none.yaml").data["model"]["define"] == {"r": "0 + 0*u"}


@pytest.mark.exhaustive
def test_on_many_points_a_term_that_loss_add_keeps_out_of_the_stencil_stays_in_the_formula(tmp_path):
    text = GROWTH.replace("[16]", "[64]").replace("(16)", "(64)").replace(", none: zeros.npz", "")
    text = text.replace("[0.3, 0.6]", "[0.4, -0.9, 0.6]").replace("[w[0], -sum(w), w[1]]", "w")
    values = distilled(run_of(tmp_path, text.replace(" + none[::-1]", "") + "loss: {add: [sum(w)^2]}\n"))
    assert values.pop("w") == pytest.approx([0.5, -1, 0.5], abs=1e-4)
    assert values == pytest.approx({"r_u": 1, "r_u2": -1}, abs=1e-4)


def library_of(equation, start=None, extra=()):
    spec = EquationsConfig(
        states={"c": 0, "u": {"shape": [5], "init": start}},
        networks={"r": NetworkConfig(["c", "u"])},
        equations={"c": equation, "u": "0"},
    )
    return Library(spec, None, (), 1, extra, lambda node: (5,) * ("u" in node.names()))


def test_a_formula_keeps_the_shape_of_its_network():
    library = library_of("sum(r[0]) + r(u, c)[0][1:3][0]", "r(1, 2)")
    constant, of_c, _ = library.terms
    spec = library.readable({constant: 2, of_c: 3}, 5)
    assert spec.equations["c"] == "sum(2 + 3*c + 0*u) + (2 + 3*u)[1:3][0]"
    assert spec.states["u"] == {"shape": [5], "init": "2 + 3"}


@pytest.mark.parametrize("term", ["sum(u)", "roll(u, 1)", "u[0]", "u[::-1]"])
def test_a_term_cannot_join_elements(term):
    with pytest.raises(DiagnosticError, match="not a function of a network's inputs"):
        library_of("r", extra=[term])


@pytest.mark.parametrize(
    "text",
    ["u[1:]", "u[:, None]", "u[::-1]", "u[1:-1:2, :3]", "(u + v)[2]", "[a, 2*b][0]", "u[[3, 1]]", "(-u)[-1]"],
)
def test_expressions_of_arrays_are_written_as_they_were_read(text):
    assert trees.text(parse(text, "key")) == text
