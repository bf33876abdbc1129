import glob
import logging
from pathlib import Path

import pytest
from hydra import compose, initialize, version
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from node_cli.config.build import build
from node_cli.config.compose import compose_config, compose_job
from node_cli.config.layers import GROUPS
from node_cli.config.sources import BUILT_IN
from node_cli.config.stored import from_plain, to_plain
from node_cli.diagnostic import DiagnosticError, bad_config
from node_cli.models.config import EventConfig, MlpConfig
from node_cli.ode.config import SolverConfig

OPTIONS = [f"{group}={path.stem}" for group in GROUPS for path in sorted((BUILT_IN / group).glob("*.yaml"))]


@pytest.mark.parametrize("option", OPTIONS)
def test_every_built_in_option_composes_and_survives_plain_form(option):
    group, _, name = option.partition("=")
    config = compose_config(None, [option, *[f"{group}._target_=a.B"] * (name in ("custom", "module"))])
    group, name = option.split("=")
    chosen = getattr(config, group)
    assert (getattr(chosen, "kind", None) or chosen.name) in (name, "simulated")
    assert from_plain(to_plain(config)) == config


@pytest.mark.parametrize("header", ["", "# @package _global_\n", "# Words first.\n# @package _global_\n"])
def test_the_package_line_is_optional(write, header):
    assert compose_config(write(f"{header}seed: 4", "my run, é [1].yml")).seed == 4


def test_empty_sections_change_nothing(write):
    assert compose_config(write("defaults:\nsolver:\ntrain:\nhydra:\nseed: 0")) == compose_config()


@pytest.mark.parametrize("text", ["", "\ufeff\n", "# To do.\n", "---\n", "{}", "defaults: []\nmodel:\n"])
def test_an_experiment_that_sets_nothing_is_refused(write, refusal, text):
    named, listed = write(text), write(text, "cwd/conf/experiment/mine.yaml")
    for finding, file in ((refusal(named), named), (refusal(None, "+experiment=mine"), listed)):
        assert "sets nothing" in finding.message and finding.file == str(file)


SEARCHING = "defaults: [{override /model: wide}]\nhydra:\n  searchpath: ['%s']\n"


@pytest.mark.parametrize("entry", ["lab", "file://lab", "${oc.env:LAB}", "pkg://lab"])
def test_an_experiment_may_name_further_folders(write, monkeypatch, entry):
    write("defaults: [mlp]\nhidden: [77]", "study/lab/model/wide.yaml")
    write("defaults: [mlp]\nhidden: [5]", "study/lab/model/narrow.yaml")
    lab = write("", "study/lab/__init__.py").parent
    monkeypatch.setenv("LAB", str(lab))
    monkeypatch.syspath_prepend(lab.parent)
    file = write(SEARCHING % entry)
    assert compose_config(file).model.hidden == [77]
    assert compose_config(file, ["model=narrow"]).model.hidden == [5]


def test_a_search_path_from_an_experiments_name_or_an_override(write, refusal):
    write("defaults: [mlp]\nhidden: [77]", "cwd/lab/model/wide.yaml")
    write("defaults: [mlp]\nhidden: [5]", "cwd/other é/model/wide.yaml")
    write(SEARCHING % "lab", "cwd/conf/experiment/mine.yaml")
    assert compose_config(None, ["+experiment=mine"]).model.hidden == [77]
    assert compose_config(None, ["+experiment=mine", "hydra.searchpath=['other é']"]).model.hidden == [5]
    assert "'wide'" in refusal(None, "+experiment=mine", "model=wid").fix


@pytest.mark.parametrize(
    ("value", "words"),
    [("[absent]", "no folder"), ("[pkg://absent]", "no package"), (".", "a list"), ("['${seed}']", "seed")],
)
def test_a_bad_search_path_is_refused(write, refusal, value, words):
    finding = refusal(write(f"hydra:\n  searchpath: {value}"))
    assert words in finding.message and finding.line == 2


def test_a_search_path_that_comes_too_late_is_refused(write, refusal):
    base = write("hydra:\n  searchpath: [.]", "study/base.yaml")
    finding = refusal(write("defaults: [base]"))
    assert (finding.file, finding.line) == (str(base), 2) and "--config-dir" in finding.fix


def test_paths_start_beside_the_file_or_if_typed_in_the_working_directory(write, cwd):
    text = """
        defaults: [{override /dataset: table}]
        dataset: {path: [a.csv, ../b*.csv], test: c.csv}
        train: {init_from: run}
    """
    file = write(text)
    config = compose_config(file, ["dataset.test.skip=1"])
    assert config.dataset.path == [str(file.parent / "a.csv"), str(file.parent.parent / "b*.csv")]
    assert config.dataset.test == {"path": str(file.parent / "c.csv"), "skip": 1}
    assert config.train.init_from == str(file.parent / "run")
    typed = compose_config(file, ["dataset.path=é, [1].csv", "dataset.test.path=2024", "train.init_from=~/r"])
    assert (typed.dataset.path, typed.dataset.test) == (str(cwd / "é, [1].csv"), {"path": str(cwd / "2024")})
    assert typed.train.init_from == str(Path.home() / "r")


def test_a_glob_works_in_a_folder_whose_name_has_brackets(write):
    data = write("t,x", "run [2]/a.csv")
    file = write("defaults: [{override /dataset: table}]\ndataset: {path: '*.csv'}", "run [2]/m.yaml")
    assert glob.glob(compose_job(file).config.dataset.path) == [str(data)]  # noqa: PTH207


def test_an_interpolated_path_is_the_same_file(write, cwd, monkeypatch):
    monkeypatch.setenv("RUNS", "/runs")
    text = """
        defaults: [{override /dataset: table}]
        dataset:
          path: ???
          test: ${dataset.path}
        train:
          init_from: ${oc.env:RUNS}/a
    """
    config = compose_config(write(text), ["dataset.path=a.csv"])
    assert (config.dataset.test, config.train.init_from) == (str(cwd / "a.csv"), "/runs/a")
    with pytest.raises(DiagnosticError, match=r"Add dataset\.path="):
        compose_config(write(text))


def test_interpolations_follow_overrides_and_see_defaults(write):
    text = """
        defaults: [{override /model: equations}]
        model:
          parameters:
            c: ${dataset.parameters.damping}
          equations:
            x: x*${dataset.parameters.damping} + ${seed}
    """
    model = compose_config(write(text), ["dataset.parameters.damping=0.25"]).model
    assert (model.parameters["c"], model.equations["x"]) == (0.25, "x*0.25 + 0")


def test_modules_are_looked_for_first_where_the_target_was_written(write, cwd):
    file = write("defaults: [{override /model: custom}]\nmodel: {_target_: field.Net, width: 3}")
    assert compose_job(file).module_path == (file.parent, cwd)
    assert compose_job(file, ["model._target_=other.Net"]).module_path == (cwd, file.parent)


def test_a_users_conf_comes_first_but_never_for_the_root(write):
    write("seed: 99\nnonsense: 1", "cwd/conf/config.yaml")
    write("step: 0.25", "cwd/conf/solver/rk4.yaml")
    write("defaults: [mlp]\nhidden: [3]", "cwd/conf/model/small.yaml")
    write("defaults: [{override /solver: rk4}, {override /model: small}]", "cwd/conf/experiment/orbit.yaml")
    config = compose_config(None, ["+experiment=orbit"])
    assert (config.seed, config.solver, config.model) == (
        0,
        SolverConfig("rk4", step=0.25),
        MlpConfig(hidden=[3]),
    )


def test_a_file_builds_on_one_beside_it_and_on_an_experiment(decay, write):
    write("seed: 5\ntrain: {steps: 1}", "cwd/conf/experiment/quick.yaml")
    file = write("defaults: [model, /experiment/quick, _self_]\ntrain: {steps: 7}", "study/longer.yaml")
    config = compose_config(file)
    assert (config.seed, config.train.steps, config.model) == (5, 7, compose_config(decay).model)


def test_a_file_and_an_experiment_combine_with_the_file_last(write):
    write("seed: 5\ntrain: {steps: 1}", "cwd/conf/experiment/quick.yaml")
    config = compose_config(write("seed: 6"), ["experiment=quick"])
    assert (config.seed, config.train.steps) == (6, 1)


def test_another_solver_keeps_only_the_settings_that_apply_to_it(decay):
    assert compose_config(decay, ["solver=dopri5"]).solver == SolverConfig("dopri5")
    assert compose_config(decay, ["solver=heun"]).solver == SolverConfig("heun", step=0.5)
    assert compose_config(decay, ["solver.step=2", "solver=rk4"]).solver == SolverConfig("rk4", step=2)


def test_another_optimizer_keeps_the_rate_only_if_it_has_one(write):
    file = write("defaults: [{override /optimizer: adam}]\noptimizer: {lr: 0.5}")
    assert [compose_config(file, [f"optimizer={name}"]).optimizer.lr for name in ("sgd", "lm")] == [0.5, None]


def test_a_loss_on_data_drops_an_objective(write):
    file = write("defaults: [{override /loss: objective}]\nloss: {minimize: t}")
    assert [compose_config(file, [f"loss={name}"]).loss.minimize for name in ("objective", "mae")] == [
        "t",
        None,
    ]


def test_another_model_or_dataset_does_not_inherit_the_old_ones_keys(decay, write):
    config = compose_config(decay, ["model=mlp", "dataset=spiral"])
    assert (config.model, config.dataset) == (MlpConfig(), compose_config().dataset)
    assert compose_config(decay, ["model=equations", "dataset=table"]) == compose_config(decay)
    child = write("defaults: [model, {override /model: mlp}]\nmodel: {latent: 1}", "study/child.yaml")
    assert compose_config(child).model == MlpConfig(latent=1)


def test_another_model_keeps_the_settings_that_both_have(write):
    file = write("model: {hidden: [5], latent: 2}")
    assert compose_config(file, ["model=hamiltonian"]).model.hidden == [5]


def test_a_file_may_leave_the_option_to_the_command_line(write):
    assert compose_config(write("model: {states: {x: 1}}"), ["model=equations"]).model.states == {"x": 1}


def test_a_file_that_states_the_kind_inherits_no_keys(write):
    assert compose_config(write("dataset: {kind: simulated, states: {u: 1}}")).dataset.states == {"u": 1}


@pytest.mark.parametrize(
    ("text", "line", "fragment"),
    [
        ("seed: 1\ntrian: {steps: 1}", 2, "'train'"),
        ("train:\n  steps: many", 2, "whole number"),
        ("train:\n  stages:\n    - {optimizer: lm, steps: 1}\n    - {optimizer: lm}", 4, "'steps'"),
        ("seed: 1\ntrain.steps: 1", 2, "indented"),
        ("seed: 1\nsolver: rk4", 2, "- override /solver: rk4"),
        ("seed: 1\nmodel: equations", 2, "- override /model: equations"),
        ("model:\n  states: {x: 1}", 2, "- override /model: equations"),
        ("model:\n  _target_: a.B", 2, "- override /model: custom"),
        ("model:\n  kind: mpl", 2, "'mlp'"),
        ("defaults:\n  - override /model: equation", 2, "'equations'"),
        ("defaults:\n  - override /loss: log\n  - override /modle: mlp", 3, "'model'"),
        ("defaults:\n  - override model: equations", 2, "- override /model:"),
        ("defaults:\n  - /model: equations", 2, "- override /model:"),
        ("defaults:\n  - model: equations", 2, "- override /model:"),
        ("defaults:\n  - absent", 2, "absent"),
        ("seed: 1\ndefaults: 3", 2, "must be a list"),
        ("defaults:\n  - override /model: custom\nmodel: {a: 1}", 3, "_target_"),
        ("defaults:\n  - override /dataset: table\ndataset:\n  path: model.yml", 4, "'model.yaml'"),
        ("seed: 1\nsolver:\n  rtol: ${solver.atoll}", 3, "'solver.atol'"),
        ("seed: 1\nhydra:\n  run:\n    dri: x", 4, "dri"),
    ],
)
def test_a_fault_in_a_file_is_named_by_line_with_its_fix(write, refusal, text, line, fragment):
    file = write(text)
    finding = refusal(file)
    assert (finding.file, finding.line) == (str(file), line)
    assert fragment in f"{finding.message} {finding.fix}"


def test_a_missing_file_suggests_its_neighbour(decay, refusal):
    assert "'model.yaml'" in refusal(decay.with_name("modle.yaml")).fix


def test_a_job_adds_file_and_line_to_any_finding(decay):
    job = compose_job(decay, ["solver.step=-1"])
    places = [
        job.locate(bad_config(key, "").diagnostic).place for key in ("model.equations.x", "solver.step")
    ]
    assert places == [f"{decay}:17, model.equations.x", "command line, solver.step"]


def test_any_config_dataclass_can_be_built_with_the_same_checks():
    assert build(EventConfig, {"at": 3, "stop": True}, "e") == EventConfig(at=[3], stop=True)
    with pytest.raises(DiagnosticError, match=r"(?s)events\.e\.stpo.*'stop'"):
        build(EventConfig, {"stpo": True}, "events.e")


def test_a_calling_programs_hydra_is_left_alone(recwarn):
    ConfigStore.instance().store(name="config", node={"theirs": 1})
    handlers = list(logging.getLogger().handlers)
    try:
        with initialize(version_base="1.2"):
            OmegaConf.register_new_resolver("now", lambda _: "theirs", replace=True)
            assert "theirs" not in str(compose_job().folder.relative_to(Path.cwd()))
            assert compose("config", ["+when=${now:x}"]) == {"theirs": 1, "when": "theirs"}
            assert str(version.getbase()) == "1.2"
    finally:
        del ConfigStore.instance().repo["config.yaml"]
        OmegaConf.clear_resolver("now")
    assert logging.getLogger().handlers == handlers
    assert not [each for each in recwarn if "schema" in str(each.message)]


def test_the_public_cases_compose(shared):
    for file in (shared / "cases").glob("*.yaml"):
        assert compose_job(file).config.model.equations
