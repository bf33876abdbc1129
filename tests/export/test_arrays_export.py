import runpy
import shutil
import subprocess

import numpy as np
import pytest
import torch

from node_cli.export.python_text import names_literal, numbers_literal
from node_cli.expressions.shapes import element_names
from tests.export.test_export import STRICT, assert_same, exported, needs_cc, program, trained
from tests.predict.array_runs import ARRAYS
from tests.sampling import sampled

every_run = pytest.mark.parametrize("name", sampled(ARRAYS, len(ARRAYS)))


def module_of(name):
    return runpy.run_path(str(exported(name, "torch") / "node_model.py"))


@needs_cc
@every_run
def test_the_c_prints_what_node_predict_prints(name):
    assert_same(subprocess.check_output([program(name)], text=True), name, 1e-10)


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
