import numpy as np
import pytest

import node_cli
from node_cli.cli.distill import main
from node_cli.config.yaml_text import read
from node_cli.distill.subsets import Regression
from node_cli.expressions import trees
from node_cli.expressions.parser import parse
from tests.predict.runs import EQUATIONS, TABLE, moved_run, train, write_files
from tests.sampling import sampled


def distilled(run, *options):
    """The fitted values of the experiment file that is written."""
    out = run.parent / "elsewhere" / "formula.yaml"
    assert main([str(run), "--out", str(out), *options]) == 0
    model = read(out).data["model"]
    assert "networks" not in model
    return {name: p["init"] for name, p in model["parameters"].items() if isinstance(p, dict)}


def run_of(folder, text, **files):
    train(
        write_files(folder, {"run.yaml": text, **{f"{k}.csv": v for k, v in files.items()}}), folder / "run"
    )
    return folder / "run"


def table(**columns):
    rows = zip(*columns.values(), strict=True)
    return "\n".join([",".join(columns), *(",".join(map(str, row)) for row in rows)])


@pytest.mark.parametrize("seed", sampled(range(5), 3))
def test_lotka_volterra_gives_xy_and_nothing_else(seed, tmp_path, capsys):
    train(None, tmp_path / "run", "+experiment=lotka_volterra", f"seed={seed}")
    expected = {"interaction_0_x_y": -0.9, "interaction_1_x_y": 0.8}
    assert distilled(tmp_path / "run") == pytest.approx(expected, rel=0.01)
    printed = capsys.readouterr().out
    assert "x' = alpha*x - 0." in printed and "network     formula    refitted" in printed


def test_a_black_box_becomes_a_file_that_trains_from_anywhere_at_its_optimum(tmp_path, monkeypatch):
    t = np.linspace(0, 6, 40)
    noisy = 2 / (1 + 19 * np.exp(-t)) + np.random.default_rng(0).normal(0, 0.003, 40) * (t > 0)
    text = TABLE % ("mlp", "dopri5") + "dataset: {path: data.csv}\nmodel: {hidden: [6]}\n"
    values = distilled(run_of(tmp_path, text, data=table(t=t, **{"cell count": noisy})))
    assert values == pytest.approx({"rate_cell_count": 1, "rate_cell_count2": -0.5}, rel=0.01)
    monkeypatch.chdir("/")
    result = train(tmp_path / "elsewhere" / "formula.yaml", tmp_path / "again")
    assert {name: p["value"] for name, p in result.parameters.items()} == pytest.approx(values, rel=1e-6)


def test_networks_are_replaced_in_calls_defines_events_and_observables(tmp_path, capsys):
    text = """
defaults: [{override /model: equations}, {override /dataset: simulated}]
dataset:
  states: {v: 2, w: -1}
  equations: {v: -0.5*v*abs(v), w: -0.5*w*abs(w)}
  events: {push: {at: [1, 2, 3], set: {v: v + 1.5*v}}}
  observe: {v: v, w: w, light: 3*w^2}
  until: 4
  samples: 41
  noise: 0.001
model:
  states: {v: 2, w: -1}
  networks:
    drag: {inputs: [v], hidden: [6]}
    kick: {inputs: [v], hidden: [3]}
    glow: {inputs: [2*w], hidden: [4], outputs: 2}
  define: {slowing: "-drag[0]"}
  equations: {v: slowing, w: "-drag(w)[0]"}
  events: {push: {at: [1, 2, 3], set: {v: v + kick}}}
  observe: {v: v, w: w, light: "glow[1]"}
"""
    values = distilled(run_of(tmp_path, text), "--term", "v*abs(v)")
    assert values == pytest.approx({"drag_v_abs_v": 0.5, "kick_v": 1.5, "glow_1_2_w_2": 0.75}, rel=0.01)
    assert "push sets v: v + 1." in capsys.readouterr().out
    result = train(tmp_path / "elsewhere" / "formula.yaml", tmp_path / "again", "train.steps=0")
    assert max(result.metrics["train"]["rmse"].values()) < 0.0015


def test_the_runs_own_parameters_are_refitted_with_the_formula(tmp_path):
    t, starts = np.tile(np.linspace(0, 3, 15), 3), np.repeat([1.0, 2, 3], 15)
    x = 1 / ((1 / starts + 0.8) * np.exp(0.5 * t) - 0.8) + np.random.default_rng(0).normal(0, 5e-4, 45)
    model = """
dataset: {path: data.csv, trajectory: id}
model:
  states: {x: x0}
  parameters: {k: {init: 1, min: 0}, x0: {init: 2, per_trajectory: true}}
  networks: {loss: {inputs: [x], hidden: [4], penalty: 1e-6}}
  equations: {x: -k*x - loss}
"""
    values = distilled(run_of(tmp_path, EQUATIONS + model, data=table(id=starts, t=t, x=x)))
    assert values == pytest.approx({"k": 0.5, "x0": 2, "loss_x2": 0.4}, rel=0.01)


def test_an_objective_keeps_the_fewest_terms_that_reach_it(tmp_path):
    text = """
defaults: [{override /model: equations}, {override /dataset: scenarios}, {override /loss: objective}]
dataset: {until: 1, each: {aim: [-1, 0.5, 1, 2]}}
loss: {minimize: (x - 3*aim)^2}
train: {steps: 150}
model: {states: {x: 0}, networks: {push: {inputs: [aim], hidden: [4]}}, equations: {x: push}}
"""
    run = run_of(tmp_path, text)
    assert distilled(run) == pytest.approx({"push_aim": 3}, rel=1e-4)
    assert len(distilled(run, "--size", "2")) == 2


def test_hidden_states_and_inputs_of_a_black_box_carry_over(capsys):
    values = distilled(moved_run("black_box"), "--degree", "1", "--size", "1")
    assert len(values) == 2 and "latent_0_start" in values
    assert "no longer at" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options", "said"),
    [
        ("custom", [], "model=custom cannot be distilled"),
        ("hamiltonian", [], "model=hamiltonian cannot be distilled"),
        ("coordinates", [], "model=coordinate_mlp cannot be distilled"),
        ("exploding", [], "no network"),
        ("differenced", ["--term", "sin(q)"], "not a function of a network's inputs"),
        ("differenced", ["--term", "log(p)"], "not finite"),
        ("differenced", ["--degree", "500"], "--degree"),
        ("differenced", ["--size", "5"], "The library has 4 terms"),
    ],
)
def test_what_cannot_be_distilled_is_refused(name, options, said, tmp_path, capsys):
    assert main([str(moved_run(name)), "--out", str(tmp_path / "out.yaml"), *options]) == 2
    assert said in capsys.readouterr().err
    assert not (tmp_path / "out.yaml").exists()


def test_the_runs_experiment_file_is_not_overwritten(capsys):
    (experiment,) = (
        file for file in node_cli.load(moved_run("differenced")).config_files if "project" in file
    )
    assert main([str(moved_run("differenced")), "--out", experiment]) == 2
    assert "in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "a - (b - c)",
        "a/(b*c)",
        "(-a)^2",
        "-a^2",
        "(a^b)^c",
        "a^-b",
        "--a",
        "(a < b) == c",
        "not (a or b)*2 < 1e-9",
    ],
)
def test_a_written_expression_parses_to_the_same_tree(text):
    tree = parse(text, "key")
    assert parse(trees.text(tree), "key") == tree


def test_a_decoy_that_the_greedy_choice_takes_is_dropped_later():
    a, b, noise = np.random.default_rng(0).standard_normal((3, 50))
    regression = Regression(np.column_stack([a + b + 0.1 * noise, a, b]), a + b)
    greedy = regression.add_best(regression.add_best(frozenset()))
    assert 0 in greedy
    assert regression.drop_worst(regression.add_best(greedy)) == {1, 2}
