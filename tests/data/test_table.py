"""Columns' roles, trajectories, splits and test records."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from node_cli.data.dataset import TEST, VALIDATION
from node_cli.data.tabulate import fingerprint, to_frame
from node_cli.diagnostic import EmptyColumn, MissingColumn

DOSES = "ID,TIME,WT,AMT,EVID,DV\n10,0,,5,1,0\n10,1,70,,0,3\n2,1,60,,0,4\n2,1,60,2,1,dose\n2,0,60,6,1,0\n"


def ids(dataset):
    return [one.id for one in dataset.trajectories]


def test_a_dosing_table_keeps_file_order_within_a_time(load):
    dataset = load(DOSES, ["dv", "amt"], trajectory="id", covariates=["wt"], ignore={"dv": "EVID != 0"})
    two, ten = dataset.trajectories
    assert ids(dataset) == ["2", "10"]
    assert two.lines.tolist() == [6, 4, 5]
    assert_array_equal(two.columns["dv"], [np.nan, 4, np.nan])
    assert_array_equal(two.columns["amt"], [6, np.nan, 2])
    assert (ten.covariates, ten.columns["wt"].tolist()) == ({"wt": 70}, [70, 70])
    assert list(to_frame(dataset)) == ["trajectory", "split", "t", "dv", "amt", "EVID", "wt"]


def test_conditions_see_the_time_and_the_cells_as_read(load):
    dataset = load("t,x,y\n0,1,1\n1,-1,2\n2,3,3\n", ignore={"x": "x < 0", 2: "x < 0 or t > 1.5"})
    assert_array_equal(dataset.stacked("y"), [1, np.nan, np.nan])


@pytest.mark.parametrize(("condition", "kept"), [("d > 0", True), ("d == 0", True), ("d != 0", False)])
def test_a_missing_cell_is_only_unequal(load, condition, kept):
    dataset = load("t,x,d\n0,1,\n1,2,0\n2,3,1\n", ignore={"x": condition})
    assert (dataset.stacked("x")[0] == 1) == kept


def test_a_covariate_that_changes_is_refused_at_the_change(refusal):
    found = refusal("t,x,w\n0,1,5\n1,1,\n2,1,6\n", covariates=["w"])
    assert (found.line, "line 2" in found.message) == (4, True)


def test_an_input_may_have_gaps_but_not_be_absent_from_a_trajectory(load, refusal):
    text = "id,t,x,u\na,0,1,\na,1,1,2\n"
    assert_array_equal(load(text, trajectory="id", inputs=["u"]).stacked("u"), [np.nan, 2])
    assert "trajectory 'b'" in refusal(text + "b,0,1,\n", trajectory="id", inputs=["u"]).message


def test_an_exact_name_wins_over_a_forgiven_one(load, refusal):
    assert load("t,X\n0,1\n1,2\n", ["X"], ["x", "T"]).columns == ["X"]
    assert load("t,X,x\n0,1,5\n1,2,6\n", ["x"]).stacked("x").tolist() == [5, 6]
    assert load("Run,t,y\n1,0,1\n1,1,2\n", optional=["Run", "t", "y"], trajectory="run").columns == ["y"]
    assert load("Run,t,y\n1,0,1\n1,1,2\n", optional=["run", "y"], trajectory=0).columns == ["y"]
    assert "no column 'T'" in refusal("t,x\n0,1\n1,2\n", ["T"]).message


def test_a_name_that_fits_two_columns_is_refused(load, refusal):
    text = "t,x (m),x (cm)\n0,1,100\n1,2,200\n"
    assert "several columns" in refusal(text, ["x"]).message
    assert load(text, ["x"], columns={"x": "x (cm)"}).stacked("x").tolist() == [100, 200]
    assert load(text).columns == ["x (m)", "x (cm)"]


def test_an_unknown_column_gets_its_key_and_the_nearest_name(refusal):
    found = refusal("t,height\n0,1\n", ["hieght"])
    assert (found.key, "'height'" in found.fix) == ("model.observe.hieght", True)


def test_a_column_that_is_observed_already_is_not_what_was_meant(refusal):
    fix = refusal("t,P\n0,1\n", ["P", "Pn", "M"]).fix
    assert fix.startswith("To read it") and fix.endswith("add '~model.observe.Pn' '~model.observe.M'")


def test_columns_rename_first_and_positions_stand_for_names(load):
    dataset = load(
        "a,b,c,d\n0,1,2,3\n1,4,5,6\n", ["b", "3"], columns={"b": "c", "c": "b"}, time=0, inputs=[1]
    )
    assert dataset.inputs == ("c",)
    assert {name: dataset.stacked(name)[0] for name in dataset.columns} == {"b": 2, "c": 1, "3": 3}


def test_everything_leaves_out_text_and_row_numbers(load):
    dataset = load(",t,x,n,tag\n0,0,1.5,1,a\n1,1,2.5,2,b\n")
    assert dataset.columns == ["x", "n"]
    assert "not used: 'column_0', 'tag'" in dataset.notes
    assert dataset.unused_columns == ("column_0", "tag")


def test_true_and_false_in_a_named_column_are_one_and_zero(load):
    assert load("t,x,on\n0,1,TRUE\n1,2,FALSE\n", inputs=["on"]).stacked("on").tolist() == [1, 0]


def test_a_temperature_is_not_guessed_to_be_the_time(load, refusal):
    assert load("T,time\n300,0\n290,1\n").stacked("T").tolist() == [300, 290]
    assert refusal("T,x\n300,0\n290,1\n", optional=["T"]).key == "dataset.time"
    assert refusal("T (K),x\n300,0\n290,1\n").key == "dataset.time"
    assert "Several" in refusal("year,month,x\n2000,1,5\n2000,2,6\n").message


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["10.0", "9.0"], ["9", "10"]),
        (["010", "007"], ["007", "010"]),
        (["1.10", "1.1"], ["1.1", "1.10"]),
        (["s10", "s9", "NA"], ["NA", "s9", "s10"]),
        (['"#2"', '"#1"'], ["#1", "#2"]),
    ],
)
def test_ids_read_as_written_in_natural_order(load, written, read):
    assert ids(load("id,t,x\n" + "".join(f"{name},0,1\n" for name in written), trajectory="id")) == read


def test_each_file_is_a_trajectory_whatever_its_spelling(load, write, tmp_path):
    write("t,x\n0,1\n1,2\n", "runs [a]/run10.csv")
    write("Time;X (m);y\n0;3;1\n1;4,5;1\n", "runs [a]/run9.csv")
    dataset = load(path=str(tmp_path / "runs [a]" / "*.csv"))
    assert ids(dataset) == ["run9", "run10"]
    assert_array_equal(dataset.stacked("X"), [3, 4.5, 1, 2])
    assert_array_equal(dataset.stacked("y"), [1, 1, np.nan, np.nan])


def test_a_numbered_header_that_a_later_file_lacks_is_not_taken_for_a_position(load, write):
    dataset = load(path=[write("t,1,2\n0,5,6\n", "a.csv"), write("t,2\n0,7\n", "b.csv")])
    assert_array_equal(dataset.stacked("1"), [5, np.nan])


def test_files_that_share_names_and_ids_stay_apart(load, write):
    paths = [write("id,t,x\n1,0,1\n", name) for name in ("b/run[1].csv", "a/run[1].csv")]
    assert ids(load(path=paths, trajectory="id")) == ["a/run[1].csv/1", "b/run[1].csv/1"]


def test_a_missing_file_gets_the_nearest_name(refusal, write):
    assert "'lynx.csv'" in refusal(path=write("", "lynx.csv").replace("lynx.", "linx.")).fix


def test_rows_skip_and_start_choose_a_stretch(load):
    (record,) = load(
        "x\nwarming\n1\n2\n3\n4\n", ["x"], dt=0.5, header=1, rows=[1, 3], skip=1, start=-1
    ).trajectories
    assert (record.t.tolist(), record.columns["x"].tolist()) == ([0, 0.5], [2, 3])
    assert (record.skip, record.start) == (1, -1)


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"start": "late"}, "start"),
        ({"long": {"name": "x"}}, "long"),
        ({"long": {"name": "x", "value": "x"}}, "long"),
        ({"block": 1}, "block"),
        ({"block": "first"}, "block"),
        ({"time_unit": "fortnight"}, "time_unit"),
        ({"test": {"time_unit": "day"}}, "test.time_unit"),
        ({"test": {"estimate_start": 2}}, "test.estimate_start"),
        ({"test": {"estimate_start": True}}, "test.estimate_start"),
        ({"skip": 2}, "skip"),
        ({"rows": [0, 3]}, "rows"),
        ({"rows": [1]}, "rows"),
        ({"dt": 0}, "dt"),
        ({"dt": 1, "time": "t"}, "dt"),
        ({"hold": "next"}, "hold"),
        ({"validation": 1}, "validation"),
        ({"encoding": "klingon"}, "encoding"),
        ({"inputs": [7]}, "inputs"),
        ({"inputs": ["x"], "covariates": ["x"]}, "covariates"),
        ({"test": {"row": [0, 1]}}, "test.row"),
        ({"test": {"skip": "two"}}, "test.skip"),
    ],
)
def test_a_bad_setting_is_refused_by_its_key(refusal, keys, key):
    assert refusal("t,x\n0,1\n1,2\n", **keys).key == f"dataset.{key}"


def test_validation_is_spread_over_trajectories(load):
    dataset = load(
        "id,t,x\n" + "".join(f"{name},0,1\n" for name in range(10)), trajectory="id", validation=0.2
    )
    assert [one.id for one in dataset.trajectories if (one.split == VALIDATION).all()] == ["2", "7"]


def test_validation_of_one_trajectory_is_its_tail_with_replicates_together(load):
    (record,) = load("t,x\n0,1\n1,1\n2,1\n3,1\n3,1\n", validation=0.2).trajectories
    assert record.split.tolist() == [0, 0, 0, 1, 1]


def test_a_test_record_may_stand_beside_the_training_one(load):
    text = "u1,u2,y1,y2\n1,2,3,4\n5,6,7,8\n9,10,11,12\n"
    keys = {"dt": 4, "inputs": ["u"], "rows": [0, 2], "skip": 1, "start": -1}
    dataset = load(text, columns={"u": "u1", "y": "y1"}, test={"columns": {"u": "u2", "y": "y2"}}, **keys)
    _, test = dataset.trajectories
    assert (ids(dataset), dataset.columns) == (["0", "test-0"], ["u", "y"])
    assert (test.skip, test.start, test.t.tolist(), test.split.tolist()) == (0, 0, [0, 4, 8], [TEST] * 3)
    assert (test.columns["u"].tolist(), test.columns["y"].tolist()) == ([2, 6, 10], [4, 8, 12])


def test_a_test_file_takes_the_training_records_names(load, refusal, write):
    text = "t,u,x\n0,1,2\n1,1,3\n"
    test = {"path": write("X,drive\n5,7\n6,8\n", "test.csv"), "dt": 2, "inputs": [1]}
    record = load(text, ["x", "u"], inputs=["u"], test=test).trajectories[1]
    assert (record.t.tolist(), record.columns["u"].tolist()) == ([0, 2], [7, 8])
    assert "test record" in refusal(text, test=write("t,z\n0,1\n", "other.csv")).message


def test_a_file_shared_with_the_test_record_is_read_once(load, monkeypatch):
    from node_cli.data.table import load as table

    reads, read = [], table.read_tables
    monkeypatch.setattr(table, "read_tables", lambda *args: reads.append(args) or read(*args))
    dataset = load("x\n1\n2\n3\n", dt=1, rows=[1, None], test={"rows": [0, 1]})
    assert (len(reads), dataset.stacked("x").tolist()) == (1, [2, 3, 1])


def test_a_fingerprint_follows_the_values_and_not_their_form(load, write):
    def of(second):
        return fingerprint(load(path=[write("t,x\n0,1\n", "a.csv"), write(second, "b.csv")]))

    before = of("t,x\n0,1.5\n1,\n")
    assert of("# saved again\nx;t\nNA;1\n1,50;0\n") == before
    after = of("t,x\n0,1.5000000000000002\n1,\n")
    assert [name for name in before if before[name] != after[name]] == ["b.csv"]


def test_a_column_called_split_replaces_nothing_in_the_frame(load):
    assert to_frame(load("t,split\n0,5\n")).to_numpy().tolist() == [["0", "train", 0, 5]]


def test_a_missing_and_an_empty_column_are_told_apart_by_their_cause(refusal):
    assert refusal("t,x,y\n0,1,\n1,2,\n", required=["z"]).cause == MissingColumn("z")
    assert refusal("t,x,y\n0,1,\n1,2,\n", required=["y"]).cause == EmptyColumn("y")
