import importlib
import math
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torchdiffeq import odeint

import node_cli
from node_cli.cli.predict import main
from node_cli.diagnostic import DiagnosticError
from tests.predict.runs import FILES, moved_run, read_table, train, write_files


@pytest.fixture
def predict(capsys):
    def run(name, *options, status=0):
        folder = moved_run(name) if isinstance(name, str) else name
        capsys.readouterr()
        code = main([str(folder), *map(str, options)])
        out, err = capsys.readouterr()
        assert code == status, err
        return (read_table(out) if out else None), err

    return run


@pytest.fixture(scope="module")
def dosed():
    return node_cli.load(moved_run("dosed"))


def dosed_level(t, k=0.5, start=1.0, drip=0.5, dose=2.0):
    """Subject a: a dose at 101, and a drip from 102."""
    since = np.asarray(t) - 100
    dosing = np.where(since >= 1, dose * np.exp(-k * (since - 1)), 0)
    return start * np.exp(-k * since) + dosing + drip / k * -np.expm1(-k * np.maximum(since - 2, 0))


@pytest.mark.parametrize("name", FILES)
def test_a_moved_run_prints_its_own_predictions(name, capsys):
    folder = moved_run(name)
    capsys.readouterr()
    assert main([str(folder)]) == 0
    assert capsys.readouterr().out == (folder / "predictions.csv").read_text()


def test_a_run_for_another_device_predicts_the_same_on_the_cpu(capsys):
    folder = moved_run("exploding", "device=mps", "device.rehearse=true")
    capsys.readouterr()
    assert main([str(folder)]) == 0
    assert capsys.readouterr().out == (folder / "predictions.csv").read_text()


def test_until_keeps_the_datas_spacing_and_origin_and_says_that_inputs_are_held(predict):
    table, messages = predict("dosed", "--until", 105.5, "--trajectory", "a")
    assert table.t.tolist() == [100, 101, 101, 102, 103, 104, 105, 105.5]
    assert table.split.tolist() == ["train"] * 5 + ["forecast"] * 3
    np.testing.assert_allclose(table.level[2:], dosed_level(table.t[2:]), rtol=1e-8)
    assert "held at their last values: drip" in messages


def test_doses_and_inputs_between_the_new_samples_still_act(dosed):
    table = dosed.simulate(step=0.7, until=104.2, trajectories=["a"])
    assert table.t.tolist() == [100, 100.7, 101.4, 102.1, 102.8, 103.5, 104.2]
    np.testing.assert_allclose(table.level, dosed_level(table.t), rtol=1e-8)


def test_a_sample_at_a_dose_sees_the_state_after_it(dosed):
    assert dosed.simulate(times=[101], trajectories=["a"]).level.item() == pytest.approx(dosed_level(101))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"initial": {"level": 3}}, {"start": 3}),
        ({"set": {"k": 0.25}}, {"k": 0.25}),
        ({"set": {"kg": 1}}, {"drip": 1, "dose": 4}),
        ({"set": {"boost[a]": 3}}, {"drip": 1.5}),
        ({"set": {"lambda": 2}, "initial": {"level": 0}}, {"drip": 1, "start": 0}),
    ],
)
def test_changed_values_apply_to_one_call_only(dosed, changes, expected):
    level = dosed.simulate(times=[103], trajectories=["a"], **changes).level.item()
    assert level == pytest.approx(dosed_level(103, **expected), rel=1e-8)
    assert dosed.simulate(times=[103], trajectories=["a"]).level.item() == pytest.approx(dosed_level(103))


@pytest.mark.parametrize("step", [0.3, 0.5])
def test_coarser_samples_leave_fixed_steps_as_they_were(step):
    table = node_cli.load(moved_run("counted")).simulate(step=step, until=3)
    assert table.steps.tolist() == np.round(10 * table.t).tolist()
    np.testing.assert_allclose(table.x, 0.9**table.steps, rtol=1e-12)


def test_a_sample_inside_a_fixed_step_cuts_that_step_alone():
    table = node_cli.load(moved_run("counted", "solver.step=0.05")).simulate(times=[0.12, 1])
    assert table.steps.tolist() == [3, 21]
    assert table.x[1] == pytest.approx(0.95**19 * 0.98 * 0.97, rel=1e-12)


def test_sparse_new_data_does_not_lengthen_fixed_steps():
    table = node_cli.load(moved_run("counted")).simulate(pd.DataFrame({"t": [0, 2]}))
    assert table.x.tolist() == pytest.approx([1, 0.9**20])


def test_new_data_is_read_as_the_runs_table_was(predict, tmp_path):
    (tmp_path / "new.csv").write_text("Hour;Conc;drip;kg;mg\n7;3,5;0;1;\n8;;0;1;2\n9;;0;1;\n")
    table, _ = predict("dosed", "--data", tmp_path / "new.csv")
    assert table.level.tolist() == pytest.approx([3.5, 3.5 / math.e**0.5 + 2, 3.5 / math.e + 2 / math.e**0.5])


def test_new_data_needs_only_the_columns_that_no_option_gives(predict, tmp_path):
    (tmp_path / "new.csv").write_text("Hour,mg\n0,\n2,\n")
    options = ["--data", tmp_path / "new.csv", "--set", "drip=0", "--set", "kg=1"]
    assert "--initial level=VALUE" in predict("dosed", *options, status=2)[1]
    table, _ = predict("dosed", *options, "--initial", "level=2")
    assert table.level.tolist() == pytest.approx([2, 2 / math.e])


def test_several_records_without_their_id_column_are_refused(predict, tmp_path):
    (tmp_path / "new.csv").write_text("ID,Hour,Conc,drip,kg,mg\n" + "x,0,1,0,1,0\nx,1,1,0,1,0\n" * 2)
    assert "'Who'" in predict("dosed", "--data", tmp_path / "new.csv", status=2)[1]


def test_a_runs_own_data_file_serves_as_new_data(predict):
    table, _ = predict("black_box", "--data", moved_run("black_box") / "data.csv")
    own = read_table((moved_run("black_box") / "predictions.csv").read_text())
    pd.testing.assert_frame_equal(table.drop(columns="split"), own.drop(columns="split"))


def test_new_scenarios_are_rows_of_covariates_and_end_where_they_stop(predict, tmp_path):
    (tmp_path / "new.csv").write_text("h0\n1.25\n5\n")
    table, messages = predict("dropped", "--data", tmp_path / "new.csv", "--events", tmp_path / "events.csv")
    assert table.t.tolist() == pytest.approx([1, 2])
    assert "rest (2)" in messages
    assert pd.read_csv(tmp_path / "events.csv").t.tolist() == pytest.approx([0.5, 1, 1, 1, 2, 2])


def test_a_simulated_sets_model_starts_at_zero_whatever_the_new_times(tmp_path):
    text = """
defaults: [{override /model: equations}, {override /dataset: simulated}]
dataset: {states: {y: 1}, equations: {y: -y}, until: 1, samples: 3}
model: {states: {y: 1}, parameters: {k: {init: 1}}, equations: {y: -k*y}}
"""
    train(write_files(tmp_path, {"run.yaml": text}), tmp_path / "run", "train.steps=0", "engine=torch")
    table = node_cli.load(tmp_path / "run").simulate(pd.DataFrame({"t": [2, 3]}))
    assert table.y.tolist() == pytest.approx(np.exp([-2, -3]), rel=1e-5)


def test_a_module_that_was_imported_before_training_is_kept_too(tmp_path, monkeypatch):
    files = {"early.py": FILES["custom"]["model.py"].replace("parts.forces", "forces")}
    file = write_files(tmp_path, FILES["custom"] | files | {"forces.py": FILES["custom"]["parts/forces.py"]})
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("early")
    train(file, tmp_path / "run", "model._target_=early.Spring", "train.steps=0")
    del sys.modules["early"], sys.modules["forces"]
    assert {path.name for path in (tmp_path / "run/model/python").glob("*.py")} == {"early.py", "forces.py"}


def test_a_failure_is_named_and_keeps_the_rows_so_far(predict):
    table, messages = predict("exploding", "--until", 2, status=1)
    assert "solver-failed" in messages and "step_underflow" in messages
    np.testing.assert_allclose(table.y, 1 / (1 - 0.15 * np.arange(7)), rtol=1e-5)
    with pytest.raises(DiagnosticError, match="step_underflow"):
        node_cli.load(moved_run("exploding")).simulate(until=2)


def test_differences_are_taken_on_the_samples_asked_for(predict):
    table, messages = predict("differenced", "--step", 0.75)
    np.testing.assert_allclose(table.x, np.gradient(table.q, 0.75, edge_order=2), atol=1e-12)
    assert "diff and diff2" in messages


def test_a_coordinate_model_takes_new_points_but_no_grid(predict):
    model = node_cli.load(moved_run("coordinates"))
    assert model.simulate(pd.DataFrame({"x": [0.3, -1]})).v[1] == pytest.approx(model.simulate().v[0])
    assert "--data" in predict("coordinates", "--step", 0.1, status=2)[1]


def test_the_field_is_a_module_that_torchdiffeq_solves():
    model = node_cli.load(moved_run("black_box"))
    table, field = model.simulate(), model.field
    states = odeint(field, field.y0, torch.tensor(table.t.to_numpy()), rtol=1e-9, atol=1e-11)
    np.testing.assert_allclose(states.detach(), table[model.states], atol=1e-6)


def test_parameters_are_named_as_in_the_result(dosed):
    assert dosed.parameters == {"k": 0.5, "boost[a]": 1, 'boost[=b",*/??/]': 1}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--until", "50"], "starts at t = 100"),
        (["--until", "nan"], "finite"),
        (["--step", "0"], "above zero"),
        (["--step", "1e-12"], "rows"),
        (["--set", "kk=1"], "Did you mean 'k'?"),
        (["--set", "level=1"], "--initial"),
        (["--set", "k"], "NAME=NUMBER"),
        (["--trajectory", "z"], "no trajectory 'z'"),
        (["--data", "absent.csv"], "absent.csv"),
    ],
)
def test_bad_options_are_refused(predict, options, said):
    assert said in predict("dosed", *options, status=2)[1]


@pytest.mark.parametrize("name", ["predictions.csv", "checkpoints/best.pt", "model/../data.csv"])
def test_the_runs_own_files_are_never_overwritten(predict, name):
    before = (path := moved_run("counted") / name).read_bytes()
    assert "own files" in predict("counted", "--until", 2, "--out", path, status=2)[1]
    assert path.read_bytes() == before


def test_a_damaged_or_absent_bundle_is_named(predict, tmp_path):
    folder = shutil.copytree(moved_run("counted"), tmp_path / "run")
    path = folder / "model" / "dataset.npz"
    path.write_bytes(path.read_bytes()[:200])
    assert "dataset.npz is damaged" in predict(folder, status=2)[1]
    path.unlink()
    assert "holds no trained model" in predict(folder, status=2)[1]


def test_help_imports_no_torch():
    code = (
        "import sys; from node_cli.cli import distill, export, predict\n"
        "for command in distill, export, predict: assert command.main(['--help']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_new_files_are_all_read_with_their_warnings_and_in_the_trained_unit(predict, tmp_path):
    for name, text in {
        "a": "Hour;Conc;drip;kg;mg\n0;1;0;2;\n1;;0;2;4\n",
        "b": "Hour;Conc;drip;kg;mg;ADDL\n0;1;0;2;4;3\n1;;0;2;;\n",
        "c": "Hour (min);Conc;drip;kg;mg\n0;1;0;2;\n1;;0;2;4\n",
    }.items():
        (tmp_path / f"{name}.csv").write_text(text)
    table, messages = predict("dosed", "--data", tmp_path / "a.csv", "--data", tmp_path / "b.csv")
    assert (table.trajectory.unique().tolist(), "unused-dosing" in messages) == (["a", "b"], True)
    assert "different units" in predict("dosed", "--data", tmp_path / "c.csv", status=2)[1]
