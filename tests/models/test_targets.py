"""`_target_` builds what Hydra's own `instantiate` does, and its faults are placed."""

import functools
import random
import sys

import hydra.utils
import pytest
from omegaconf import OmegaConf

from node_cli.checks.rules.user_errors import explain
from node_cli.export.torch_format import _template
from node_cli.models.importing import instantiate, instantiate_model, user_sources
from node_cli.target import TargetConfig


class Call:
    def __init__(self, *args, **named):
        self.args, self.named = args, named

    @classmethod
    def other(cls, *args, **named):
        return cls("other", *args, **named)


def described(value):
    if isinstance(value, functools.partial):
        return "partial", value.func, described(value.args), described(value.keywords)
    if isinstance(value, Call):
        return "call", described(value.args), described(value.named)
    if isinstance(value, dict) or OmegaConf.is_dict(value):
        return OmegaConf.is_config(value), {name: described(item) for name, item in value.items()}
    if isinstance(value, list | tuple) or OmegaConf.is_list(value):
        return OmegaConf.is_config(value), [described(item) for item in value]
    return value


def drawn(rng, depth, kind=None):
    kind = kind or rng.choice(["scalar", "list", "mapping", "call", "call"] if depth else ["scalar"])
    if kind == "scalar":
        return rng.choice([1, 2.5, "text", None, True])
    items = [drawn(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == "list":
        return items
    node = dict(zip("abc", items, strict=False))
    if kind == "mapping":
        return node
    settings = {
        "_args_": drawn(rng, depth, "list"),
        "_partial_": rng.random() < 0.5,
        "_recursive_": rng.random() < 0.5,
        "_convert_": rng.choice(["none", "partial", "object", "all"]),
    }
    target = rng.choice([f"{__name__}.Call", f"{__name__}.Call.other"])
    return {"_target_": target, **node, **{k: v for k, v in settings.items() if rng.random() < 0.3}}


def test_random_configs_build_what_hydra_builds_here_and_in_an_export():
    rng, exported = random.Random(0), {}
    exec(_template("custom"), exported)
    for _ in range(60):
        call = drawn(rng, 3, "call")
        wanted = described(hydra.utils.instantiate({"_convert_": "all", **call}))
        assert described(instantiate(call, "model", [])) == wanted, call
        assert described(exported["build"](call)) == wanted, call


def test_text_is_not_interpolated_again():
    call = {"_target_": f"{__name__}.Call", "a": ["${b}", "???"]}
    assert instantiate(call, "model", []).named == {"a": ["${b}", "???"]}


SOURCE = """import torch
class Net(torch.nn.Module):
    def __init__(self, width, part=None):
        super().__init__()
        self.share = 1 / width
"""
LINEAR = {"_target_": "torch.nn.Linear"}


@pytest.mark.parametrize(
    ("arguments", "key", "text"),
    [
        ({"widht": 1}, "model.widht", "Did you mean 'width'"),
        ({}, "model", "missing a required argument: 'width'"),
        ({"_args_": [1, 2, 3]}, "model", "It takes (width, part)"),
        ({"_args_": 1}, "model._args_", "must be a list"),
        ({"width": 1, "_partial_": True}, "model._target_", "Remove model._partial_"),
        ({"width": 1, "_convert_": "al"}, "model._convert_", "Did you mean 'all'"),
        ({"width": 1, "_recursive_": "no"}, "model._recursive_", "true or false"),
        ({"width": 1, "part": {"_target": "a.B"}}, "model.part._target", "Did you mean '_target_'"),
        ({"width": 1, "part": [0, {"a": LINEAR | {"bais": 1}}]}, "model.part.1.a.bais", "'bias'"),
        ({"width": 1, "part": LINEAR | {"_args_": [-1, 1]}}, "model.part", "negative dimension"),
        ({"width": 1, "part": {"_target_": "torch.nn.Tahn"}}, "model.part._target_", "Did you mean 'Tanh'"),
        ({"width": 1, "part": {"_target_": "torch.mm2.Tanh"}}, "model.part._target_", "module 'torch.mm2'"),
        ({"width": 1, "part": {"_target_": "own_nte.Net"}}, "model.part._target_", "Did you mean 'own_net'"),
        ({"width": 1, "part": {"_target_": "own_net.Net.mk"}}, "model.part._target_", "has no class 'mk'"),
        ({"width": 1, "part": {"_target_": "math.pi"}}, "model.part._target_", "cannot be called"),
        ({"width": 1, "part": {"_target_": 3}}, "model.part._target_", "does not name a class"),
    ],
)
def test_a_fault_in_the_config_is_placed_at_its_key(tmp_path, arguments, key, text):
    (tmp_path / "own_net.py").write_text(SOURCE)
    with pytest.raises(Exception) as raised:
        instantiate_model(TargetConfig("custom", "own_net.Net", arguments), [tmp_path])
    finding = explain(raised.value)
    assert (finding.code, finding.key) == ("bad-config", key)
    assert text in str(finding)


@pytest.mark.parametrize(
    ("source", "line"),
    [(SOURCE, 5), ("\nimport not_installed", 2), ("import math\nmath.nothing", 2), ("\n\ndef", 3)],
)
def test_a_fault_in_the_python_is_placed_at_its_line(tmp_path, source, line):
    (tmp_path / "own_net.py").write_text(source)
    with pytest.raises(Exception) as raised:
        instantiate_model(TargetConfig("custom", "own_net.Net", {"width": 0}), [tmp_path])
    finding = explain(raised.value)
    assert (finding.code, finding.file, finding.line) == (
        "user-exception",
        str(tmp_path / "own_net.py"),
        line,
    )


def test_what_is_built_after_the_model_shares_its_files(tmp_path):
    (tmp_path / "own_net.py").write_text(SOURCE)
    (tmp_path / "own_data.py").write_text("from own_net import Net\ndef make(): return Net")
    config = TargetConfig("custom", "own_net.Net", {"width": 1})
    model = instantiate_model(config, [tmp_path])
    assert instantiate({"_target_": "own_data.make"}, "dataset", [tmp_path]) is type(model)
    assert {path.name for path in user_sources([tmp_path])} == {"own_net.py", "own_data.py"}
    assert type(instantiate_model(config, [tmp_path])) is not type(model)
    assert "own_data" not in sys.modules
