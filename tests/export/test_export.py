import ast
import os
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest

import node_cli
from node_cli.cli.export import main
from node_cli.runs.tables import csv_text
from tests.predict.runs import FILES, moved_run, read_table, train, write_files
from tests.sampling import sampled

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
STRICT = ["cc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
WITHOUT_EVENTS = ["exploding", "differenced", "stiff", "black_box", "hamiltonian", "coordinates", "custom"]


@cache
def exported(name, form, *options):
    out = moved_run(name).parent / "".join([form, *options])
    assert main([str(moved_run(name)), "--format", form, "--out", str(out), *options]) == 0
    return out


def compiled(folder, *sources):
    """As one unit, which is several times quicker to build than file by file."""
    unit = "".join(f'#include "{source}"\n' for source in sources)
    subprocess.run(
        [*STRICT, "-x", "c", "-", "-lm", "-o", "program"], input=unit, text=True, cwd=folder, check=True
    )
    return folder / "program"


@cache
def program(name):
    folder = exported(name, "c")
    return compiled(folder, *sorted(path.name for path in folder.glob("*.c")))


@cache
def trained(name):
    return node_cli.load(moved_run(name))


def assert_same(text, name, tolerance, **options):
    expected = read_table(csv_text(trained(name).predict(**options).table))
    tolerance = 1e-4 if name == "hamiltonian" else tolerance  # It is in float32.
    pd.testing.assert_frame_equal(read_table(text), expected, rtol=tolerance, atol=tolerance)


@needs_cc
@pytest.mark.parametrize("name", sampled(FILES, 2))
def test_the_c_example_prints_what_node_predict_prints(name):
    assert_same(subprocess.check_output([program(name)], text=True), name, 1e-10)


@needs_cc
@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("dosed", {"until": 105.5}, 1e-10),
        ("dosed", {"step": 0.5}, 1e-10),
        ("counted", {"until": 2.05, "step": 0.3}, 1e-12),
        ("counted", {"until": 1.5, "step": 0.04}, 1e-12),
        ("counted", {"until": 0.55}, 1e-12),
        ("dropped", {"step": 0.3}, 1e-10),
        ("differenced", {"until": 8.1, "step": 0.37}, 1e-10),
        ("stiff", {"until": 6, "step": 0.3}, 1e-5),  # Adaptive steps end elsewhere between rows.
    ],
)
def test_the_c_example_takes_the_same_options(name, options, tolerance):
    words = [word for key, value in options.items() for word in (f"--{key}", str(value))]
    assert_same(subprocess.check_output([program(name), *words], text=True), name, tolerance, **options)


@needs_cc
@pytest.mark.parametrize(
    ("name", "status", "tolerance"),
    [
        ("exploding", "step_underflow", 1e-9),
        # The bounces magnify rounding to about 1e-10; other steps would differ by the solver's 1e-4.
        ("bouncing", "events_piled_up", 1e-7),
    ],
)
def test_a_failure_in_c_is_named_and_keeps_the_rows_so_far(name, status, tolerance):
    done = subprocess.run([program(name), "--until", "20", "--step", "0.15"], text=True, capture_output=True)
    assert done.returncode == 1 and status in done.stderr
    assert_same(done.stdout, name, tolerance, until=20, step=0.15)


@needs_cc
@pytest.mark.exhaustive
@pytest.mark.sanitizers
@pytest.mark.parametrize(
    "name", ["dosed", "counted", "dropped", "differenced", "stiff", "coordinates", "coupled"]
)
def test_the_sanitizers_find_nothing_in_the_exported_c(name, tmp_path):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-lm", "-o", tmp_path / "program"]
    subprocess.run([*STRICT, *exported(name, "c").glob("*.c"), *flags], check=True)
    assert_same(subprocess.check_output([tmp_path / "program"], text=True), name, 1e-10)


@needs_cc
def test_the_c_files_serve_a_program_of_ones_own(tmp_path):
    folder = shutil.copytree(exported("dosed", "c"), tmp_path / "c")
    (folder / "example.c").unlink()
    (folder / "main.c").write_text("""
        #include <stdio.h>
        #include "model.h"
        int main(void) {
            const double t[] = {0}, times[] = {2};
            const node_real constants[] = {1, 2, 0}, table[] = {0, 6, 1}, start[] = {1};
            const NodeTrajectory data = {0, constants, 1, t, table, 0};
            const NodeRequest request = {0, times, 1, start};
            NodeSample sample;
            node_real slope;
            node_weights[0] = 0.25;
            NodeModel *model = node_open();
            const int status = node_simulate(model, &data, &request, &sample).status;
            node_field(model, &data, 2, sample.state, &slope);
            node_close(model);
            printf("%.17g %.17g", sample.state[0], slope);
            return status;
        }
    """)
    subprocess.run([*STRICT, *folder.glob("*.c"), "-lm", "-o", folder / "own"], check=True)
    printed = subprocess.check_output([folder / "own"], text=True).split()
    assert list(map(float, printed)) == pytest.approx([4 * np.exp(-0.5), -np.exp(-0.5)])


@pytest.fixture(scope="module")
def outside():
    """What the exported Python prints, all in one process that cannot import this package."""
    script = """
import runpy, sys
sys.modules["node_cli"] = None
import torch
from torchdiffeq import odeint
*folders, dosed, box = sys.argv[1:]
for folder in folders:
    runpy.run_path(folder + "/node_model.py", run_name="__main__")
    print("====")
load = runpy.run_path(dosed + "/node_model.py")["load"]
field = load("a", constants={"kg": 4}, inputs=lambda t: [2])
print(odeint(field, torch.tensor([[1.0], [3.0]]).double(), field.times)[-1].flatten().tolist(), "====")
field = runpy.run_path(box + "/node_model.py")["load"]()
print(odeint(field, field.y0, field.times, rtol=1e-9).tolist())
"""
    folders = [exported(name, "torch") for name in WITHOUT_EVENTS]
    folders += [exported("dosed", "torch", "--without-events"), exported("black_box", "torch")]
    text = subprocess.check_output([sys.executable, "-c", script, *folders], text=True, cwd=os.sep)
    parts = text.replace("building\n", "").split("====\n")
    return dict(zip([*WITHOUT_EVENTS, "changed", "plain"], parts, strict=True))


@pytest.mark.parametrize("name", WITHOUT_EVENTS)
def test_the_exported_python_prints_what_node_predict_prints(outside, name):
    assert_same(outside[name], name, 1e-5 if trained(name).method.adaptive else 1e-10)


def test_plain_torchdiffeq_solves_the_field_with_its_inputs(outside):
    expected = trained("black_box").simulate()[["x", "latent_0"]]
    np.testing.assert_allclose(ast.literal_eval(outside["plain"]), expected, atol=1e-6)


def test_the_field_takes_batches_and_other_constants_and_inputs(outside):
    assert ast.literal_eval(outside["changed"]) == pytest.approx([1, 1 + 2 * np.exp(-1.5)], rel=1e-6)


def test_torch_refuses_events_by_name(tmp_path, capsys):
    assert main([str(moved_run("dropped")), "--format", "torch", "--out", str(tmp_path / "out")]) == 2
    assert "'bounce', 'rest', 'gust'" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_c_refuses_python_control_flow_at_its_line(tmp_path, capsys):
    files = FILES["custom"] | {
        "parts/forces.py": "def pull(k, x):\n    return -k * x if x.sum() > 0 else k * x\n"
    }
    train(write_files(tmp_path, files), tmp_path / "run", "train.steps=0")
    assert main([str(tmp_path / "run"), "--format", "c", "--out", str(tmp_path / "out")]) == 2
    assert "forces.py:2" in capsys.readouterr().err


def test_other_files_are_replaced_only_on_request(tmp_path, capsys):
    (tmp_path / "README.md").write_text("mine")
    arguments = [str(moved_run("exploding")), "--format", "torch", "--out", str(tmp_path)]
    assert main(arguments) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["README.md"]
    assert main([*arguments, "--overwrite"]) == 0
