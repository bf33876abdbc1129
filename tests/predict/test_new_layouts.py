"""A run trains on each layout, and node-predict --data reads the same file as training did."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import node_cli
from tests.fitting import assert_least_squares, decay, fit, noisy, train
from tests.sampling import sampled

T = [0, 1, 2, 4]
Y = [repr(float(8 * np.exp(-0.5 * t))) for t in T]
ROWS = "".join(f"{t},{y}\n" for t, y in zip(T, Y, strict=True))
LAYOUTS = {
    "long": (
        {"a.csv": "name,t,value\n" + "".join(f"y,{row}\nz,{row}\n" for row in ROWS.split())},
        {"long": {"name": "name", "value": "value"}},
    ),
    "transposed": (
        {"a.csv": f"Well,0,1,2,4\nA1,{','.join(Y)}\n"},
        {"transpose": True, "columns": {"y": "A1"}},
    ),
    "wide": (
        {"a.csv": f"Rat,0,1,2,4\nr1,{','.join(Y)}\n"},
        {"transpose": True, "trajectory": "Rat", "columns": {"y": "value"}},
    ),
    "block": ({"a.csv": f"t,z\n0,1\n1,2\n\nt,y\n{ROWS}"}, {"block": 1}),
    "steps": ({"a.csv": f"t,y\nRun 1\n{ROWS}Run 2\n{ROWS}"}, {}),
    "joined": ({"a.csv": f"t,y\n{ROWS}", "b.csv": "t,z\n0.5,1\n3,1\n"}, {"join": True}),
    "dates": (
        {"a.csv": "date,y\n" + "".join(f"2022-05-0{t + 1},{y}\n" for t, y in zip(T, Y, strict=True))},
        {"time_unit": "day"},
    ),
    "parts": (
        {"a.csv": "day,hour,y\n" + "".join(f"0,{row}\n" for row in ROWS.split())},
        {"time": ["day", "hour"], "time_unit": "hour"},
    ),
    "groups": (
        {"a.csv": "t,y,flag,Rat\n" + "".join(f"{row},ok,r1\n" for row in ROWS.split())},
        {"trajectory": ["flag", "Rat"]},
    ),
    "flags": ({"a.csv": "t,y,flag\n0,99,bad\n" + ROWS}, {"ignore": {"y": 'flag == "bad"'}}),
}


@pytest.mark.parametrize("layout", sampled(LAYOUTS, 8))
def test_new_data_is_read_as_the_runs_own_was(tmp_path, layout):
    files, keys = LAYOUTS[layout]
    for name, text in files.items():
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    defaults = [{"override /model": "equations"}, {"override /dataset": "table"}]
    experiment = {"defaults": defaults, "dataset": {"path": "*.gz", **keys}, "model": decay(y0=None)}
    (tmp_path / "fit.yaml").write_text(yaml.safe_dump(experiment))
    run = train(tmp_path, tmp_path / "fit.yaml")
    assert run["k"] == pytest.approx(0.5, rel=1e-5)
    own, trained = run.table("predictions"), node_cli.load(run.result.folder)
    for data in (str(tmp_path / "*.gz"), Path(run.result.folder, "data.csv")):
        table = trained.simulate(data)
        assert table.trajectory.tolist() == own.trajectory.astype(str).tolist()
        assert table[["t", "y"]].to_numpy() == pytest.approx(own[["t", "y"]].to_numpy(), rel=1e-5)
    first = dict.fromkeys(["y", "A1", "value"], (1, None))
    frame = pd.DataFrame({"t": [0, 2], "Rat": "r1", "day": 0, "hour": [0, 2], "flag": "ok", **first})
    assert trained.simulate(frame).y[1] == pytest.approx(np.exp(-1), rel=1e-4)


def test_ids_with_a_protective_apostrophe_keep_their_fitted_values(tmp_path):
    rates = {"+glucose": 0.2, "-glucose": 0.9, "'quoted": 0.5}
    columns = {
        "id": np.repeat(list(rates), 4),
        "t": T * 3,
        "y": np.exp(-np.outer(list(rates.values()), T)).ravel(),
    }
    run = fit(tmp_path, columns, decay(per_trajectory=True), trajectory="id")
    table = node_cli.load(run.result.folder).simulate(Path(run.result.folder, "data.csv"))
    assert dict(table.query("t == 1")[["trajectory", "y"]].to_numpy()) == pytest.approx(
        {name: np.exp(-k) for name, k in rates.items()}, rel=1e-4
    )


@pytest.mark.exhaustive
def test_dates_fit_in_their_unit_and_a_poor_fit_without_it_names_the_key(tmp_path):
    days = np.arange(20.0)
    y = noisy(3 * np.exp(-0.2 * days) + np.exp(-0.05 * days), 0.01)
    columns = {"date": pd.date_range("2022-02-20", periods=20), "y": y}
    model = {**decay(0.1, 4), "equations": {"y": "-k*(y - exp(-0.05*t)) - 0.05*exp(-0.05*t)"}}
    run = fit(tmp_path, columns, model, time_unit="day")
    assert_least_squares(run, lambda t, k: 3 * np.exp(-k * t) + np.exp(-0.05 * t), days, y, k=0.2)
    slow = decay(0.1, 4, min=0.01)
    assert any("dataset.time_unit=day" in each["fix"] for each in fit(tmp_path, columns, slow).warnings)


def test_a_rate_that_was_guessed_per_day_and_is_fitted_per_second_says_so(tmp_path):
    columns = {"Time": [f"Day {day}" for day in range(8)], "y": np.exp(-0.5 * np.arange(8))}
    run = fit(tmp_path, columns, decay(k=0.3))
    (finding,) = json.loads(Path(run.result.folder, "diagnostics.json").read_bytes())["findings"]
    assert run["k"] == pytest.approx(0.5 / 86400, rel=1e-4) and "dataset.time_unit=day" in finding["fix"]


def test_a_run_from_before_durations_kept_their_origin_resumes_and_predicts_as_it_was_trained(tmp_path):
    columns = {"Elapsed": [f"{hour}:00:00" for hour in range(1, 9)], "y": np.exp(-0.5 * np.arange(8))}
    old = fit(tmp_path, columns, decay(k=1e-4), "train.steps=1", time="Elapsed", from_first_row=True)
    stored = Path(old.result.folder, ".hydra", "config.yaml")
    config = yaml.safe_load(stored.read_bytes())
    del config["dataset"]["block"], config["dataset"]["from_first_row"]
    stored.write_text(yaml.safe_dump(config, sort_keys=False))
    result = node_cli.train(None, [f"resume={old.result.folder}", "train.steps=50"])
    assert result.parameters["k"]["value"] == pytest.approx(0.5 / 3600, rel=1e-4)
    assert node_cli.load(result.folder).simulate(tmp_path / "data.csv").t[0] == 0
