from functools import reduce

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from node_cli.config.compose import compose_config
from node_cli.config.overrides import quote, unquote
from node_cli.config.stored import to_plain


def value_at(config, key):
    return reduce(lambda node, name: node[name], key.split("."), to_plain(config))


UNSET = {"max": None, "per_trajectory": False, "scale": "linear", "prior_scale": "linear"}


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("model.parameters.alpha.min", "0", 0.0),
        ("model.parameters.alpha.max", "inf", float("inf")),
        ("model.parameters.alpha", "2", 2.0),
        ("model.parameters.g", "{init:9,min:0}", {"init": 9, "min": 0} | UNSET),
        ("model.networks.n.penalty", "1e-3", 1e-3),
        ("model.networks.n.hidden", "8", [8]),
        ("model.networks.n.inputs", "[max(x,0), x^2]", ["max(x,0)", "x^2"]),
        ("model.equations.x", "where(x >= 0, -alpha*n(x)[0], 1)", "where(x >= 0, -alpha*n(x)[0], 1)"),
        ("model.equations.x", "'-alpha*(x)'", "-alpha*(x)"),
        ("model.observe.Größe", "x*χ", "x*χ"),
        ("model.events.dose.at", "3", [3]),
        ("dataset.columns.x", "2", 2),
        ("dataset.columns.NO", "'2'", "2"),
        ("dataset.columns.y", "Height [m]", "Height [m]"),
        ("dataset.time", "Time, s", "Time, s"),
        ("dataset.inputs", "u", ["u"]),
        ("dataset.covariates", "[1, Wt, 'a,b']", [1, "Wt", "a,b"]),
        ("dataset.rows", "[10,null]", [10, None]),
        ("dataset.decimal", ",", ","),
        ("dataset.ignore.DV", "EVID != 0", "EVID != 0"),
        ("dataset.test.skip", "50", 50),
        ("loss.sigma.y", "0.1*abs(y) + 1", "0.1*abs(y) + 1"),
        ("loss.scale", "none", "none"),
        ("train.steps", "1e3", 1000),
        ("solver.step", "null", None),
        ("device.rehearse", "true", True),
    ],
)
def test_a_documented_key_needs_no_plus_and_no_quotes(decay, key, text, value):
    found = value_at(compose_config(decay, [f"{key}={text}"]), key)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("prefix", ["", "+", "++"])
def test_a_plus_prefix_is_optional(prefix):
    config = compose_config(None, [f"{prefix}seed=3", f"{prefix}solver=heun"])
    assert (config.seed, config.solver.name) == (3, "heun")


def test_list_items_can_be_set_even_in_a_default():
    overrides = ["model.hidden.0=8", "train.stages=[{optimizer:adam,steps:5}]", "train.stages[0].lr=0.1"]
    config = compose_config(None, overrides)
    assert config.model.hidden == [8, 32]
    assert (config.train.stages[0].steps, config.train.stages[0].lr) == (5, 0.1)


def test_a_tilde_deletes_a_name_and_restores_a_default(decay):
    config = compose_config(decay, ["~model.networks.n", "~solver.step"])
    assert (config.model.networks, config.solver.step) == ({}, None)


def test_a_whole_model_can_be_typed():
    typed = ["model=equations", "model.states.χ=1", "model.parameters.λ.init=2", "model.equations.χ=-λ*χ"]
    model = compose_config(None, typed).model
    assert (model.states, model.equations, model.parameters["λ"].init) == ({"χ": 1}, {"χ": "-λ*χ"}, 2)


def test_a_plus_adds_a_name_that_nothing_uses():
    assert compose_config(None, ["+dataset.parameters.spare=1"]).dataset.parameters["spare"] == 1


def test_custom_takes_any_arguments():
    typed = ["model=custom", "model._target_=field.Net", "model.sizes=[2,8]", "model.target=x", "model.a.b=1"]
    model = compose_config(None, typed).model
    assert (model.target, model.arguments) == ("field.Net", {"sizes": [2, 8], "target": "x", "a": {"b": 1}})


@pytest.mark.parametrize(
    ("override", "fragment"),
    [
        ("train.stps=3", "'steps'"),
        ("+train.epoch=3", "no key 'train.epoch'"),
        ("+experimnt=orbit", "'experiment'"),
        ("steps=3", "'train.steps'"),
        ("train.lr=3", "'optimizer.lr'"),
        ("solver=dopri", "Did you mean 'dopri"),
        ("+experiment=no_such_thing", "no experiment 'no_such_thing'"),
        ("hydra/launcher=jobib", "'joblib'"),
        ("hydra.run.dri=x", "hydra.run.dri"),
        ("model.parameters.alpa.init=1", "'alpha'"),
        ("model.parameters.alpha.minn=1", "'min'"),
        ("model.networks.m.penalty=1", "'m' is not in model.networks"),
        ("model.parameters.min=0", "'min' is not in model.parameters"),
        ("model.states.xx=1", "'x'"),
        ("model.hidden=[4]", "model=mlp"),
        ("model.kind=mlp", "model=mlp"),
        ("model.parameters.g.min=0", "model.parameters.g.init"),
        ("model.networks.n.hidden.5=1", "list of 2"),
        ("model.networks.n.hidden=8,8", "[8,8]"),
        ("dataset.test.pth=a", "'path'"),
        ("~model.parameters.alfa", "'alpha'"),
        ("seed.x=1", "no keys inside"),
        ("seed=1,2", "--multirun"),
        ("solver=rk4,heun", "--multirun"),
        ("seed=-1", "out of range"),
        ("seed=true", "whole number"),
        ("train.steps=2.5", "whole number"),
        ("solver.rtol=tight", "a number"),
        ("solver.rtol=.nan", "a number"),
        ("device.rehearse=yes", "true or false"),
        ("dtype=float16", "float"),
        ("engine=natve", "'native'"),
        ("threads=0", "at least one"),
        ("threads=${sed}", "'seed'"),
        ("seed=${seed", "cannot be resolved"),
        ("seed=${seed}", "cannot be resolved"),
        ("dataset.path=absent.csv", "absent.csv"),
        ("train.init_from=absent", "absent"),
        ("seed", "key=value"),
        ("resume=", "no value"),
        ("hydra.run.dir=", "no value"),
        ("solver=[rk4,heun]", "--multirun"),
        ("model.networks.n.hidden=[8,,8]", "empty item"),
        ("device=cuda:1", "device.index=1"),
    ],
)
def test_a_bad_override_is_refused_with_what_to_type(decay, refusal, override, fragment):
    finding = refusal(decay, override)
    assert fragment in f"{finding.message} {finding.fix}"
    assert finding.file == "command line"


def test_a_misspelt_physical_parameter_is_refused(refusal):
    assert "'damping'" in refusal(None, "dataset.parameters.dampin=1").fix


@pytest.mark.parametrize("text", ["a, é [1]", "it's", "a\\", "a\\'b", 'say "x"', "C:\\new"])
def test_quoting_agrees_with_hydras_grammar(text):
    assert OverridesParser.create().parse_override(f"x={quote(text)}").value() == text
    assert unquote(quote(text)) == text
