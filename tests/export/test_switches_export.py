"""Exported models follow their switches, and keep the modes out of sight."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import node_cli
from node_cli.cli.export import main
from tests.export.test_export import compiled, needs_cc
from tests.fitting import fit
from tests.predict.runs import read_table

T = np.linspace(0, 6, 5)
MODEL = {
    "states": {"v": 1, "y": 0},
    "parameters": {"mu": {"init": 0.9}},
    "equations": {"v": "where(3.2 < t < 3.21, 200, 0) - mu*sign(v)", "y": "u > 0.4"},
}
# It sticks at t = 1.11, is kicked to 1.991, and sticks again at t = 5.42.
EXPECTED = pd.DataFrame({"v": [1, 0, 0, 1.991 - 0.9 * 1.29, 0], "y": [0, 0.9, 1.8, 1.8, 1.8]})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    columns = {"t": T, "v": 1 - T / 6, "u": [0, 1, 0, 0, 0]}
    folder = tmp_path_factory.mktemp("switches")
    return fit(folder, columns, MODEL, "train.steps=0", inputs=["u"], hold="linear").result.folder


def exported(run, form, out):
    assert main([str(run), "--format", form, "--out", str(out)]) == 0
    return out


def assert_expected(table):
    assert list(table) == ["trajectory", "split", "t", "v", "y"]
    np.testing.assert_allclose(table[["v", "y"]], EXPECTED, rtol=0, atol=1e-8)


def test_node_predict(run):
    assert_expected(node_cli.load(run).predict().table)
    assert node_cli.load(run).predict(initial={"v": -2}).table["v"][1] == pytest.approx(-2 + 0.9 * 1.5)


@pytest.mark.exhaustive
def test_torch(run, tmp_path):
    script = exported(run, "torch", tmp_path / "out") / "node_model.py"
    assert_expected(read_table(subprocess.check_output([sys.executable, script], text=True)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("solver", ["dopri5", "stiff"])
def test_torch_finds_two_crossings_between_rows(tmp_path, solver):
    crest = {"states": {"x": 0, "v": 1, "y": 0}, "equations": {"x": "v", "v": "-x", "y": "x > 0.9"}}
    folder = fit(
        tmp_path, {"t": [0, 3], "y": [0, 1]}, crest, "train.steps=0", f"solver={solver}"
    ).result.folder
    script = exported(folder, "torch", tmp_path / "out") / "node_model.py"
    table = read_table(subprocess.check_output([sys.executable, script], text=True))
    assert table["y"][1] == pytest.approx(2 * np.arccos(0.9), rel=1e-4)


OWN_START = """
#include <stdio.h>
#include "example.h"
int main(void) {
    NodeModel *model = node_open();
    const node_real start[] = {-2, 0};
    const NodeRequest request = {2, NULL, 0, start};
    NodeSample samples[2];
    node_real slope[NODE_STATES];
    node_simulate(model, &examples[0].data, &request, samples);
    node_field(model, &examples[0].data, 3.205, start, slope);
    return printf("%d %d %.9g %.9g", NODE_STATES, NODE_EVENTS, samples[1].state[0], slope[0]) < 0;
}
"""


@needs_cc
def test_c(run, tmp_path):
    folder = exported(run, "c", tmp_path / "out")
    sources = sorted(path.name for path in folder.glob("*.c"))
    assert_expected(read_table(subprocess.check_output([compiled(folder, *sources)], text=True)))
    (folder / "main.c").write_text(OWN_START)
    assert subprocess.check_output([compiled(folder, *sources)], text=True) == "2 0 -0.65 200.9"
