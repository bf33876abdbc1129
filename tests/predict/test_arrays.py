"""Predictions of models with arrays, against the closed form of diffusion on a ring."""

import numpy as np
import pandas as pd
import pytest
import torch

import node_cli
from node_cli.cli.predict import main
from node_cli.diagnostic import DiagnosticError
from tests.predict.array_runs import TIMES, heat, saved, wide
from tests.predict.runs import moved_run, read_table

RIPPLE = heat(16, wave=3)


@pytest.fixture(scope="module")
def ring():
    return node_cli.load(moved_run("ring"))


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_a_moved_run_predicts_without_the_files_of_its_arrays(ring):
    close(ring.predict(times=[0.3, 4]).array("u"), heat(16, [0.3, 4]))
    assert ring.arrays["w"].tolist() == [ring.parameters[f"w[{i}]"] for i in range(3)] == [1, -2, 1]
    close(ring.field(0.0, ring.field.y0).detach(), (2 * np.cos(np.pi / 8) - 2) * (heat(16)[0] - 2))


def test_whole_arrays_are_replaced_and_then_restored(ring):
    close(ring.predict(initial={"u": torch.tensor(RIPPLE[0])}).array("u"), RIPPLE)
    close(ring.predict(set={"w": np.array([2, -4, 2])}).array("u"), heat(16, diffusion=2))
    close(ring.predict(set={"source": 0.5}).array("u"), heat(16) + 0.5 * TIMES[:, None])
    close(ring.predict().array("u"), heat(16))


def test_an_element_wins_over_its_array(ring):
    found = ring.predict(initial={"u[3]": 7, "u": 1}, set={"w[1]": -1, "w": 0}).array("u")
    close(found, np.exp(-TIMES)[:, None] * np.where(np.arange(16) == 3, 7, 1))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"initial": {"u": np.ones(15)}}, "'u' has shape [16], and is given shape [15]"),
        ({"initial": {"u": np.ones((1, 16))}}, "is given shape [1, 16]"),
        ({"initial": {"u": np.full(16, np.nan)}}, "not finite"),
        ({"initial": {"u": np.ones(16) * 1j}}, "complex"),
        ({"initial": {"u[16]": 1}}, "no state 'u[16]'"),
        ({"initial": {"u[0]": [1, 2]}}, "Give one number"),
        ({"initial": {"u": "absent.npy"}}, "no file absent.npy"),
        ({"set": {"u": 1}}, "use --initial"),
        ({"set": {"source[2]": 1}}, "as a whole"),
        ({"step": 5e-8, "until": 0.9}, "longer --step"),
        ({"data": pd.DataFrame({"t": [0, 1], "u0": 1})}, "--initial u=FILE.npy"),
    ],
)
def test_values_that_do_not_fit_are_refused(ring, changes, words):
    with pytest.raises(DiagnosticError) as raised:
        ring.predict(**changes)
    assert words in str(raised.value.diagnostic)


def test_the_command_takes_files_and_lists_and_reads_its_own_output(tmp_path, capsys, ring):
    (tmp_path / "a=b.npz").write_bytes(saved(start=RIPPLE[0], other=TIMES))
    options = ["--initial", f"u={tmp_path}/a=b.npz:start", "--set", "w=[2, -4, 2]"]
    assert main([str(moved_run("ring")), *options, "--out", str(tmp_path / "out.csv")]) == 0
    close(read_table((tmp_path / "out.csv").read_text()).iloc[:, 3:], heat(16, diffusion=2, wave=3))
    close(ring.predict(tmp_path / "out.csv").array("u"), RIPPLE)


@pytest.mark.parametrize("header", ["u{}", "u[{}]", "u_{}", None])
def test_new_data_gives_the_start_however_it_is_spelt(ring, tmp_path, header):
    content = wide(RIPPLE, header=header).encode() if header else saved(t=TIMES, u=RIPPLE)
    (tmp_path / "new").write_bytes(content)
    close(ring.predict(tmp_path / "new").array("u"), RIPPLE)


def test_new_data_needs_no_columns_for_an_array_that_is_given(ring):
    close(ring.predict(pd.DataFrame({"t": TIMES}), initial={"u": RIPPLE[0]}).array("u"), RIPPLE)


@pytest.mark.exhaustive
def test_planes_flat_columns_and_per_trajectory_arrays_are_replaced_too():
    mixed, v = node_cli.load(moved_run("mixed")), np.arange(42.0).reshape(3, 14)
    close(mixed.predict(initial={"v": v}).array("v")[[0, 5]], [v, v])
    by_array = mixed.simulate(set={"gain": [5, 0, 1]})
    by_element = mixed.simulate(set={f"gain[{i}][1]": value for i, value in enumerate([5, 0, 1])})
    pd.testing.assert_frame_equal(by_array[5:], by_element[5:])
    assert not by_array[:5].equals(by_element[:5])
    assert mixed.networks["roll_"](torch.ones(7, 3, dtype=torch.float64)).shape == (7, 2)
    flat = node_cli.load(moved_run("convolved")).predict(initial={"u": np.arange(32)})
    close(flat.array("u")[0], np.arange(32))
