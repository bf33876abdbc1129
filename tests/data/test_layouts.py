"""Long, transposed, stacked and joined tables give the right numbers, or a message that names the key."""

import bz2
import datetime
import gzip
import io
import lzma
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from node_cli.data import compressed
from node_cli.data.config import TableConfig
from node_cli.data.dataset import Wanted
from node_cli.data.table.load import load_table
from node_cli.data.tabulate import to_frame
from node_cli.diagnostic import DiagnosticError
from tests.data.test_file_forms import workbook


def rows(dataset):
    """As data.csv has them, without the split and with no decimals where there are none."""
    frame = to_frame(dataset).drop(columns="split")
    return frame.to_csv(index=False, lineterminator=" ", float_format="%.10g").split()


LONG = {"name": "name", "value": "value"}
BY_NAME = "name,time,value\na,0,9\na,1,8\na,2,7\nb,2,3\nb,0,1\n"


def test_a_long_table_has_a_column_for_each_name(load):
    expected = ["trajectory,t,a,b", "0,0,9,1", "0,1,8,", "0,2,7,3"]
    assert rows(load(BY_NAME, long=LONG)) == rows(load(BY_NAME, ["a", "b"], long=LONG)) == expected
    assert rows(load(BY_NAME, ["b"], long={"name": 0, "value": 2}, rows=[2, 4])) == [
        "trajectory,t,b",
        "0,2,3",
    ]


@pytest.mark.parametrize("asked", [{"required": ["a"]}, {"optional": ["a", "b"]}])
def test_a_long_table_without_its_key_is_told_the_key(refusal, asked):
    assert "dataset.long={name: name, value: value}" in refusal(BY_NAME, **asked).fix


def test_a_black_box_is_warned_that_a_long_table_is_mixed(load):
    (found,) = load(BY_NAME).findings
    assert (found.code, found.severity) == ("mixed-series", "warning")
    assert "dataset.long" in found.fix


def test_a_long_table_keeps_replicates_and_gives_a_repeated_dose_once(load):
    text = "id,t,dose,name,value\n1,0,5,a,9\n1,0,5,b,1\n1,1,,a,8\n1,1,,a,7\n1,1,,b,2\n1,2,4,,\n1,2,4,,\n"
    dataset = load(text, ["a", "b", "dose"], long=LONG, trajectory="id")
    assert rows(dataset)[1:] == ["1,0,9,1,5", "1,1,8,2,", "1,1,7,,", "1,2,,,4", "1,2,,,4"]


def test_an_uncertainty_and_a_limit_stay_with_their_value(write):
    path = write("t,name,value,sd\n0,a,<9,1\n0,b,1,2\n1,a,<8,3\n1,b,2,3\n")
    dataset = load_table(TableConfig(path=path, long=LONG), Wanted({}, ("a", "b", "sd"), censoring=True))
    assert rows(dataset)[1:] == ["0,0,<9.0,,1", "0,0,,1,2", "0,1,<8.0,2,3"]


def test_a_numbered_name_is_not_a_position(load):
    text = "t,cmt,dv\n0,1,9\n0,2,5\n1,1.0,8\n"
    dataset = load(text, ["a"], long={"name": "cmt", "value": "dv"}, columns={"a": 1})
    assert rows(dataset)[1:] == ["0,0,9", "0,1,8"]


def test_a_long_tables_bad_cells_are_found_by_line(load, refusal):
    assert refusal(BY_NAME + "b,3,oops\n", ["b"], long=LONG).line == 7
    assert refusal(BY_NAME + ",3,4\n", ["b"], long=LONG).line == 7
    dataset = load(
        BY_NAME + "b,3,oops\n", ["a", "b"], long=LONG, ignore={"value": 'value == "oops" or t == 0'}
    )
    assert rows(dataset)[1:] == ["0,0,,", "0,1,8,", "0,2,7,3", "0,3,,"]


WELLS = "B1,0.5,0.7,\nB2,2,3,5\n"
ACROSS = {
    "labelled": "t,0,30,60\n" + WELLS,
    "empty corner": ",0,30,60\n" + WELLS,
    "titled corner": "Well,0,30,60\n" + WELLS,
    "two columns of labels": "Well,Time (s),0,30,60\nB1,,0.5,0.7,\nB2,,2,3,5\n",
    "plate reader": "Mode,Absorbance\nFlashes,25\n\nCycle,1,2,3\nTime [s],0,30,60\n"
    + WELLS
    + "\nEnd,12:30\n",
    "a time in the preamble": "Time,10:00,11:00\n\nWell,0,30,60\n" + WELLS,
    "durations": "Read,0 s,30 s,1 min\n" + WELLS,
    "clock": "Read,10:00:00,10:00:30,10:01:00\n" + WELLS,
    "totals": "t,0,30,60,Mean\nB1,0.5,0.7,,0.6\nB2,2,3,5,3.3\n",
    "decimal commas": "t;0;30;60\nB1;0,5;0,7;\nB2;2;3;5\n",
    "spaces": "t 0 30 60\nB1 0.5 0.7 NA\nB2 2 3 5\n",
}


@pytest.mark.parametrize("form", ACROSS)
def test_time_may_run_along_a_row(load, refusal, form):
    assert rows(load(ACROSS[form], ["B1", "B2"], transpose=True))[1:] == [
        "0,0,0.5,2",
        "0,30,0.7,3",
        "0,60,,5",
    ]
    assert "dataset.transpose" in refusal(ACROSS[form], ["B1", "B2"]).fix


REGIONS = (
    "State,Country,Lat,1/30/21,1/31/21,2/1/21\n,Ruria,10,1,2,4\nEast,Tarn,20,0,1,3\nWest,Tarn,30,5,6,7\n"
)


def test_dates_may_head_the_columns(load, refusal):
    keys = {"transpose": True, "time_unit": "day"}
    dataset = load(REGIONS, ["Ruria", "East/Tarn", "West"], **keys)
    assert rows(dataset)[1:] == ["0,0,1,0,5", "0,1,2,1,6", "0,2,4,3,7"]
    assert "several columns" in refusal(REGIONS, ["Tarn"], **keys).message


def test_each_row_may_be_a_trajectory(load):
    text = "Rat,Dose,0,2\nr1,5,9,8\nr2,7,6,\nMean,6,7.5,8\n"
    dataset = load(text, transpose=True, trajectory="Rat", covariates=["Dose"], columns={"y": "value"})
    assert rows(dataset) == ["trajectory,t,y,Dose", "r1,0,9,5", "r1,2,8,5", "r2,0,6,7", "r2,2,,7"]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("t,0,1,2\nx,1,2,3\ny,4,oops,6\n", 3, "'oops'"),
        ("t,0,oops,2,3\nx,1,2,3,4\n", 1, "'oops'"),
        ("t,oops,1,2\nx,1,2,3\n", 1, "'oops'"),
        ("Well,about 0,1,2\nx,1,2,3\n", 1, "'about 0'"),
        ("t,,1,2\nx,1,2,3\n", 1, "no time"),
        ("t,0,1,2\nx,1,2,3,4\n", 2, "5 cells"),
        ("t 0 1 2\nx 1 3\n", 2, "3 cells"),
        ("x,1,2,3\ny,4,5,6\n", None, "dataset.time"),
        ("Sample A,1,2,3\nSample B,4,5,6\n", None, "dataset.time"),
        ("Gene,9,4,7\nProtein,4,5,6\n", None, "dataset.time"),
        ("a,b,c,1,2,3\na,b,d,4,5,6\n", None, "dataset.time"),
        ("Well,0,10,20\nT,37,37.1,37.2\nA1,1,2,3\n", None, "dataset.time"),
        ("t,x,y\n0,1,5\n1,2,6\n2,3,8\n", None, "dataset.time"),
        ("Well,Time,0,10,20\nA1,1,2,3\nA2,4,5,6\n", 2, "shifted"),
        ("t,0,1,2\nx,1,2,3\n\nt,0,5,9\ny,1,2,3\n", 4, "dataset.block"),
    ],
)
def test_a_doubtful_transposed_table_is_refused(refusal, text, line, cause):
    found = refusal(text, transpose=True)
    assert (found.line, cause in str(found)) == (line, True)


def test_a_sheet_of_stacked_tables_lists_them_and_gives_each(load, refusal, tmp_path):
    def table(title, well, values):
        times = [datetime.time(0, minutes) for minutes in (0, 10, 20)]
        return [
            [],
            [title],
            [],
            [None, "Time", well],
            *([None, *pair] for pair in zip(times, values, strict=True)),
        ]

    cells = [["Plate", "one"], *table(450, "C1", [0.5, 0.6, 0.8]), *table("GFP", "D1", [10, 20, 40])]
    path = workbook(tmp_path / "plate.xlsx", Data=cells)
    found = refusal(path=path)
    assert "0 is lines 6-8 ('450': 'Time', 'C1'), 1 is lines 13-15 ('GFP': 'Time', 'D1')" in found.message
    assert "dataset.block" in found.fix
    assert rows(load(path=path, block=0))[1:] == ["0,0,0.5", "0,600,0.6", "0,1200,0.8"]
    assert rows(load(path=path, block=1))[1:] == ["0,0,10", "0,600,20", "0,1200,40"]
    assert rows(load(path=path, block="all", join=True))[1:] == [
        "0,0,0.5,10",
        "0,600,0.6,20",
        "0,1200,0.8,40",
    ]
    assert "2 tables" in refusal(path=path, block=2).message


FIRST, SECOND = "0,1\n1,2\n2,3\n", "0,5\n1,6\n"
BLOCKS = {
    "repeated header": f"t,x\n{FIRST}t,x\n{SECOND}",
    "titles": f"Cold\nt,x\n{FIRST}\nWarm\nt,x\n{SECOND}",
    "empty lines": f"t,x\n{FIRST}\n\n{SECOND}",
    "comments": f"t,x\n# run 1\n{FIRST}# run 2\n{SECOND}",
    "a gap in the first": f"t,x\n0,1\n\n1,2\n2,3\n\nt,x\n{SECOND}",
    "a remark of two lines": 't,x,note\n0,1,"a\nb"\n1,2,\n2,3,\n\n0,5,\n1,6,\n',
    "settings first": f"Gain,Range\n2,10\n\nt,x\n{FIRST}\nt,x\n{SECOND}",
    "totals": f"t,x\n{FIRST}Total,6\n\nt,x\n{SECOND}Total,11\n",
    "with no column between": "t,x,t.1,x\n0,1,0,5\n1,2,1,6\n2,3,,\n",
    "side by side": "t,x,,t,x\n0,1,,0,5\n1,2,,1,6\n2,3,,,\n",
}


@pytest.mark.parametrize("form", BLOCKS)
def test_a_block_is_chosen_by_its_number(load, form):
    assert rows(load(BLOCKS[form], block=0))[1:] == ["0,0,1", "0,1,2", "0,2,3"]
    assert rows(load(BLOCKS[form], block=1))[1:] == ["0,0,5", "0,1,6"]
    assert [len(each) for each in load(BLOCKS[form], block="all").trajectories] == [3, 2]


@pytest.mark.parametrize("form", ["repeated header", "empty lines", "comments"])
def test_runs_that_read_as_replicates_are_told_the_key(load, form):
    (found,) = load(BLOCKS[form]).findings
    assert (found.severity, "dataset.block" in found.fix) == ("advice", True)


@pytest.mark.parametrize("form", ["titles", "side by side"])
def test_tables_that_may_not_be_runs_need_the_key(refusal, form):
    assert "dataset.block" in refusal(BLOCKS[form]).fix


def test_a_remark_among_the_rows_parts_nothing(refusal):
    text = "t,x\n0,1\n1,2\npaused\n2,3\n3,4\n"
    assert refusal(text).line == refusal(text, block=0).line == 4


@pytest.mark.parametrize("separator", ["\t", ",", " "])
def test_stepped_runs_are_trajectories_with_their_settings(load, separator):
    steps = (f"Step Information: C={c}  (Step: {i}/2)\n" for i, c in ((1, "4.7u"), (2, "1m")))
    text = "time,V(a)\n" + next(steps) + FIRST + next(steps) + SECOND
    dataset = load(text.replace(",", separator), ["V(a)"], covariates=["C"])
    assert rows(dataset)[1:] == [
        *("C=1m,0,5,0.001", "C=1m,1,6,0.001"),
        *("C=4.7u,0,1,4.7e-06", "C=4.7u,1,2,4.7e-06", "C=4.7u,2,3,4.7e-06"),
    ]


INSTRUMENT = """Logger\t
Version\t2
Time\t08:00:00,5
***End_of_Header***\t
Channels\t2\t\t
Samples\t3\t3\t
Date\t2023/01/15\t2023/01/15\t
Time\t08:00:00,5\t08:00:00,5\t
X_Dimension\tTime\tTime\t
X0\t0,0E+0\t0,0E+0\t
Delta_X\t0,25\t0,25\t
***End_of_Header***\t\t\t
X_Value\tu\ty\tComment
""" + "".join(f"\t0,{i}0\t{9 - i},50\n" for i in range(6))


@pytest.mark.parametrize("asked", [(), ("u", "y")])
def test_a_preamble_may_be_a_table_and_a_header_longer_than_the_rows(load, asked):
    dataset = load(INSTRUMENT, asked, dt=0.25)
    assert rows(dataset)[:3] == ["trajectory,t,u,y", "0,0,0,9.5", "0,0.25,0.1,8.5"]
    assert len(dataset.trajectories[0]) == 6
    assert rows(load(INSTRUMENT, asked, dt=0.25, block=0)) == rows(dataset)


def test_names_may_be_spread_over_two_rows(load, refusal):
    text = "Rate,Frames,Units\n50,2,mm\nFrame,Time,Hip,,Toe,\n,,X,Y,X,Y\n\n1,0,1,2,3,4\n2,0.02,5,6,7,8\n"
    assert rows(load(text, ["hip_y", "Toe_X"]))[1:] == ["0,0,2,3", "0,0.02,6,7"]
    assert "several columns" in refusal(text, ["X"]).message


def test_a_unit_under_the_header_is_no_name(load):
    assert load("t,a,a,b\ns,V,m,m\n0,1,2,3\n1,4,5,6\n", optional=["b", "v"]).columns == ["b"]


def test_stray_nul_bytes_are_skipped_but_not_inside_a_line(load, refusal):
    dataset = load("t\tx@@\r\n@s\tV\r\n@0\t2,5\r\n5\t1,5@\r\n@@@".replace("@", "\0"))
    assert rows(dataset)[1:] == ["0,0,2.5", "0,5,1.5"]
    for torn in ("5,1@@@5", "5,@@@7", "5@@@,7"):
        assert "NUL" in refusal(f"t,x\n0,2\n{torn}\n20,1\n".replace("@", "\0")).message


TIMES = {
    "dashes": ["2023-12-31-23-59-00", "2024-01-01-00-00-30", "2024-01-01-01-59-00"],
    "underscore": ["2023-12-31_23.59.00", "2024-01-01_00.00.30", "2024-01-01_01.59.00"],
    "compact": ["20231231T235900", "20240101T000030", "20240101T015900"],
    "units": ["0h 0m 0s", "0h 1m 30s", "2h 0m 0s"],
    "mixed units": ["0", "1.5 min", "2 hours"],
    "pandas": ["0 days 00:00:00", "0 days 00:01:30", "0 days 02:00:00"],
    "iso": ["PT0S", "PT1M30S", "PT2H"],
}


@pytest.mark.parametrize("form", TIMES)
def test_timestamps_and_durations_count_in_the_time_unit(load, form):
    text = "time;x\n" + "".join(f"{time};{x}\n" for time, x in zip(TIMES[form], ["", 1, 2], strict=True))
    assert load(text).trajectories[0].t.tolist() == [0, 90, 7200]
    assert "dataset.time_unit=minute" in load(text).unit_doubt
    in_minutes = load(text, time_unit="minute")
    assert (in_minutes.trajectories[0].t.tolist(), in_minutes.unit_doubt) == ([0, 1.5, 120], "")


def test_durations_keep_their_origin_and_plain_numbers_their_unit(load, tmp_path):
    assert load("t,x\n-1 d,1\n2 weeks,2\n1 year,3\n", time_unit="day").trajectories[0].t.tolist() == [
        -1,
        14,
        365.25,
    ]
    assert load("t,x\n5,1\n6,2\n", time_unit="day").trajectories[0].t.tolist() == [5, 6]
    pd.DataFrame({"t": pd.to_timedelta([1, 3], "h"), "x": [1, 2]}).to_parquet(tmp_path / "a.pq")
    assert load(path=str(tmp_path / "a.pq"), time_unit="hour").trajectories[0].t.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [("1m;3m;6m", "months"), ("6h;1d;1m", "months"), ("1 s;2 s;3", "unit"), ("1 s;2 s;1,500 s", "decimal")],
)
def test_a_doubtful_duration_is_refused(refusal, cells, cause):
    assert cause in str(refusal("t;x\n" + "".join(f"{cell};1\n" for cell in cells.split(";"))))


def test_files_are_joined_by_time(load, write):
    paths = [
        write("stamp;Power (W)\n01.03.2024 09:59:30;1,5\n01.03.2024 10:01:00;0\n", "heater.csv"),
        write("time,Temp\n2024-03-01 10:00:00,20\n2024-03-01 10:01:00,21\n", "inner.csv"),
        write("time,Temp\n2024-03-01 10:00:00.1,15\n", "outer.csv"),
    ]
    keys = {"inputs": ["power"], "columns": {"a": "inner/Temp", "b": "outer/1"}}
    dataset = load(None, ["a", "b"], path=paths, join=True, **keys)
    assert rows(dataset) == ["trajectory,t,a,b,power", "0,0,,,1.5", "0,30,20,,", "0,30.1,,15,", "0,90,21,,0"]


def test_files_are_joined_for_each_id_and_a_column_may_continue(load, write):
    texts = ["id,t,x,w\n1,0,9,70\n2,0,8,60\n", "id,t,x\n1,5,7\n", "id,t,y\n2,0,1\n2,3,2\n"]
    paths = [write(text, f"{i}.csv") for i, text in enumerate(texts)]
    dataset = load(path=paths, join=True, trajectory="id", covariates=["w"])
    assert rows(dataset)[1:] == ["1,0,9,,70", "1,5,7,,70", "2,0,8,1,60", "2,3,,2,60"]


@pytest.mark.parametrize(
    ("first", "second", "keys", "cause"),
    [
        ("t,x\n0,1\n2,1\n", "t,x\n1,5\n3,5\n", {}, "overlap"),
        ("t,x\n0,1\n", "t,y\n2024-01-01,5\n", {}, "one way"),
        ("t,x\n2024-01-01 10:00Z,1\n", "t,y\n2024-01-01 10:00,5\n", {}, "zone"),
        ("t (s),x\n0,1\n", "t (min),y\n0,5\n", {}, "units"),
        ("Day,x\n0,1\n", "Hour,y\n0,5\n", {}, "units"),
        ("t,x\n23:50,1\n", "t,y\n00:10,5\n", {}, "dates"),
        ("t,x\n0,1\n", "t,y\n0,5\n", {"inputs": ["u"]}, "'u'"),
        ("t,x\n0,1\n", "t,y\n0,5\n", {"columns": {"a": 1}}, "position"),
        ("t,x,w\n0,1,2\n", "t,y,w\n0,5,3\n", {"covariates": ["w"]}, "covariate"),
    ],
)
def test_a_doubtful_join_is_refused(refusal, write, first, second, keys, cause):
    assert cause in str(refusal(path=[write(first, "a.csv"), write(second, "b.csv")], join=True, **keys))


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_text_and_arrays_may_be_packed(load, pack):
    matlab, numpy = io.BytesIO(), io.BytesIO()
    savemat(matlab, {"t": [0, 2], "y": [5, 3]})
    np.savez(numpy, t=[0, 2], y=[5, 3])
    for content in (b"t,y\n0,5\n2,3\n", matlab.getvalue(), numpy.getvalue()):
        assert rows(load(pack(content)))[1:] == ["0,0,5", "0,2,3"]


def test_a_packed_file_is_refused_if_cut_short_too_large_or_a_pickle(refusal, monkeypatch):
    packed = gzip.compress(b"t,y\n" + b"0,5\n" * 10**6)
    assert "gzip" in refusal(packed[:-9]).message
    assert "binary" in refusal(gzip.compress(pickle.dumps({"time": [0.1, 1.3]}))).message
    monkeypatch.setattr(compressed, "MAX_BYTES", 2 * 10**6)
    assert "once unpacked" in refusal(packed).message


def test_a_matlab_file_that_would_crash_its_library_is_refused(refusal):
    file = io.BytesIO()
    savemat(file, {"t": [0.0, 2.0], "y": [5.0, 3.0]})
    doubles, unknown = (bytes([kind, 0, 0, 0, 16, 0, 0, 0]) for kind in (9, 0))
    assert "damaged" in refusal(file.getvalue().replace(doubles, unknown)).message


FLAGGED = "t,x,flag\n0,1,ok\n1,BLQ,it's bad\n2,3,\n3,4,ok\n"


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("flag != 'ok'", [1, 4]),
        ('"it\'s bad" == flag or t > 2', [1, 3]),
        ('x == "BLQ" or x < 2 or flag == ""', [4]),
    ],
)
def test_a_condition_may_compare_text(load, condition, kept):
    values = load(FLAGGED, ignore={"x": condition}).stacked("x")
    assert values[~np.isnan(values)].tolist() == kept


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("flag == ok", "quotes"),
        ('flag == "OK"', "not exactly"),
        ('flag < "ok"', "compare"),
        ('t + flag == "ok"', "compare"),
    ],
)
def test_a_doubtful_comparison_with_text_is_refused(refusal, condition, cause):
    assert cause in str(refusal(FLAGGED, ignore={"x": condition}))


@pytest.mark.parametrize("other", ["Zoé", "zoe\u0301", "ｚoé", "zo\u200bé"])
def test_ids_that_look_alike_are_kept_apart_with_a_warning(load, other):
    dataset = load(f"id,t,x\nzoé,0,1\n{other},1,2\nzoe,0,3\n", trajectory="id")
    assert len(dataset.trajectories) == 3
    assert [(each.code, each.severity) for each in dataset.findings] == [("similar-ids", "warning")]


def test_dosing_columns_that_go_unused_are_a_warning(load):
    text = "TIME,DV,AMT,ADDL,II,SS,RATE\n0,.,100,9,12,0,.\n1,5,.,.,.,.,.\n"
    (found,) = load(text, ["DV", "AMT"]).findings
    assert (found.code, found.severity, found.line) == ("unused-dosing", "warning", 2)
    assert "on ADDL, II, which" in found.message
    assert not load(text, ["DV", "AMT", "ADDL", "II"]).findings
    assert not load("t,I,II,rate\n0,1,2,60\n1,2,3,61\n", ["I"]).findings


def test_a_table_with_no_sound_measurement_is_not_taken_for_a_title(load):
    text = "t,y\n0,6\n1,5\n\nt,y\n0,12abc\n1,\n\nt,y\n0,4\n1,3\n"
    with pytest.raises(DiagnosticError, match="12abc"):
        load(text, required=["y"], block="all")


def test_a_last_row_with_no_sound_value_is_not_taken_for_a_remark(refusal):
    text = "Well,0,5,10\nA1,1,2,3\nA2,#REF!,NA,NA\nMeasured by,Kim\n"
    assert refusal(text, transpose=True, trajectory="Well").line == 3
