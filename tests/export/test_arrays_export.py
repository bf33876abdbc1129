import runpy
import shutil
import subprocess

import numpy as np
import pytest
import torch

import node_cli
from node_cli.cli.export import main
from node_cli.export.python_text import names_literal, numbers_literal
from node_cli.expressions.shapes import element_names
from tests.export.test_export import STRICT, assert_same, compiled, exported, needs_cc, program, trained
from tests.predict.array_runs import ARRAYS
from tests.predict.runs import read_table, train, write_files
from tests.sampling import sampled

every_run = pytest.mark.parametrize("name", sampled(ARRAYS, len(ARRAYS)))


def module_of(name):
    return runpy.run_path(str(exported(name, "torch") / "node_model.py"))


@needs_cc
@every_run
def test_the_c_prints_what_node_predict_prints(name):
    assert_same(subprocess.check_output([program(name)], text=True), name, 1e-10)


@needs_cc
@pytest.mark.exhaustive
def test_events_that_read_and_set_arrays_are_exported_in_float32(tmp_path):
    events = """  events:
    stir: {at: [0.3], set: {u: "roll(u, 5) + 1"}}
    drain: {when: "mean(u[:4]) - 2.72", set: {u: 0.5*u}}
dtype: float32
"""
    text = ARRAYS["ring"]["run.yaml"].replace("1e-10, atol: 1e-12", "1e-5, atol: 1e-6") + events
    train(write_files(tmp_path, ARRAYS["ring"] | {"run.yaml": text}), tmp_path / "run")
    assert main([str(tmp_path / "run"), "--format", "c", "--out", str(tmp_path / "c")]) == 0
    built = compiled(tmp_path / "c", *sorted(path.name for path in (tmp_path / "c").glob("*.c")))
    expected = node_cli.load(tmp_path / "run").predict()
    assert set(expected.events["event"]) == {"stir", "drain"}
    found = read_table(subprocess.check_output([built], text=True)).iloc[:, 3:]
    np.testing.assert_allclose(found, expected.array("u"), rtol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("name", ["mixed", "convolved"])
def test_each_compiler_finds_nothing_to_warn_of(name, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    sources = exported(name, "c").glob("*.c")
    done = subprocess.run([compiler, *STRICT[1:], "-fsyntax-only", *sources], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@every_run
def test_the_python_prints_what_node_predict_prints(name, capsys):
    module = module_of(name)
    capsys.readouterr()
    module["main"]()
    assert_same(capsys.readouterr().out, name, 1e-5 if trained(name).method.adaptive else 1e-10)
    assert module["STATES"] == trained(name).states


@every_run
def test_the_python_field_takes_batches_and_has_the_models_gradient(name):
    ours, theirs = trained(name).field, module_of(name)["load"]()
    y = ours.y0 + torch.from_numpy(np.random.default_rng(0).normal(0, 0.3, (3, 2, len(ours.y0))))
    slopes = [field(torch.tensor(0.3, dtype=y.dtype), y.requires_grad_()) for field in (ours, theirs)]
    torch.testing.assert_close(*slopes)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), y) for each in slopes))


def test_long_lists_are_written_in_short_and_come_back_the_same():
    arrays = [*element_names("u", (30, 4)), *(f"first(x{i})" for i in range(1, 40))]
    odd = [*(f"v[{i}]" for i in range(0, 40, 2)), *(f"w{i:02}" for i in range(20)), "a'1", "2", ""]
    assert eval(names_literal([*odd, *arrays, *odd]), module_of("ring")) == [*odd, *arrays, *odd]
    assert len(names_literal(arrays)) < 100
    for values, step in (([3, *range(10, 90), 4, 5], 1), ([0.5, *[1e-9] * 90, 2.0], 0)):
        assert eval(text := numbers_literal(values, step)) == values and len(text) < 40
