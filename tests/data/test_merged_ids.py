"""An id that is written once, as in merged cells, holds below; any other empty id is refused."""

import openpyxl
import pandas as pd
import pytest

MERGED = "id,t,y\nA,0,1\n,1,2\n,2,3\nB,0,4\n,1,5\n"


def read(dataset):
    return {each.id: (each.t.tolist(), each.columns["y"].tolist()) for each in dataset.trajectories}


def test_an_id_holds_for_the_empty_cells_under_it(load):
    dataset = load(MERGED, trajectory="id")
    assert read(dataset) == {"A": ([0, 1, 2], [1, 2, 3]), "B": ([0, 1], [4, 5])}
    assert any("has the id above it" in note for note in dataset.notes)


def test_a_workbook_that_pandas_wrote_with_two_indices(load, tmp_path):
    index = pd.MultiIndex.from_product([[7, 8], [1, 2], [0, 12]], names=["id", "Day", "Hour"])
    pd.DataFrame({"y": range(8)}, index).to_excel(tmp_path / "a.xlsx")
    dataset = load(path=str(tmp_path / "a.xlsx"), trajectory="id", time=["Day", "Hour"], time_unit="day")
    assert read(dataset) == {"7": ([1, 1.5, 2, 2.5], [0, 1, 2, 3]), "8": ([1, 1.5, 2, 2.5], [4, 5, 6, 7])}


def test_times_may_fall_throughout(load):
    assert read(load("id,t,y\nA,2,1\n,1,2\nB,2,3\n,0,4\n", trajectory="id"))["B"] == ([0, 2], [4, 3])


def test_merged_ids_that_go_unused_are_pointed_out(load):
    assert "dataset.trajectory=id" in load(MERGED, required=["y"]).findings[0].fix


REFUSED = {
    "the next id is left out": ("A,0,1\n,1,2\n,2,3\n,0,4\n,1,5\n", 5),
    "a short run's id is left out": ("A,0,1\n,1,2\n,0,4\n", 4),
    "the next id is left out, among dates": ("A,0,1\n,7,2\n,30,3\n,37,4\nC,60,5\n,67,6\n", 4),
    "ids take turns": ("A,0,1\nB,0,2\n,0,3\nA,1,4\nB,1,5\n", 4),
    "ids are on every other row": ("A,0,1\nA,1,2\n,2,3\nB,3,4\n", 4),
    "ids stand in the middle": (",0,1\nA,1,2\n,2,3\n", 2),
    "an empty line comes between": ("A,0,1\n,1,2\n\n,2,3\n", 5),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_any_other_empty_id_is_refused(refusal, fault):
    rows, line = REFUSED[fault]
    found = refusal(f"id,t,y\n{rows}", trajectory="id")
    assert "belongs to no trajectory" in found.message and found.line == line


def workbook(path, rows, *ranges):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for each in ranges:
        book.active.merge_cells(each)
    book.save(path)
    return str(path)


def test_a_workbooks_merged_cells_say_how_far_an_id_holds(load, refusal, tmp_path):
    rows = [["id", "t", "y"], ["A", 3, 1], [None, 1, 2], [None, 5, 3], [None, 6, 4]]
    whole = workbook(tmp_path / "a.xlsx", rows, "A2:A5")
    assert read(load(path=whole, trajectory="id")) == {"A": ([1, 3, 5, 6], [2, 1, 3, 4])}
    assert refusal(path=workbook(tmp_path / "b.xlsx", rows, "A2:A3", "A4:A5"), trajectory="id").line == 4


def test_a_merged_name_holds_below_but_a_merged_dose_is_given_once(load, tmp_path):
    rows = [["name", "t", "dose", "value"], ["y", 0, 5, 1], [None, 1, None, 2]]
    path = workbook(tmp_path / "a.xlsx", rows, "A2:A3", "C2:C3")
    dataset = load(path=path, required=["y", "dose"], long={"name": "name", "value": "value"})
    assert read(dataset) == {"0": ([0, 1], [1, 2])}
    assert pd.Series(dataset.trajectories[0].columns["dose"]).sum() == 5


def test_rows_under_a_merged_id_are_replicates_where_time_runs_along_them(load, tmp_path):
    path = workbook(tmp_path / "a.xlsx", [["id", "D0", "D3"], ["A", 1, 2], [None, 3, 4]], "A2:A3")
    (only,) = load(path=path, transpose=True, trajectory="id", time_unit="day").trajectories
    assert (only.t.tolist(), only.columns["value"].tolist()) == ([0, 0, 3, 3], [1, 3, 2, 4])


def test_a_merged_time_or_covariate_holds_for_its_rows(load, tmp_path):
    rows = [
        ["t", "id", "dose", "y"],
        [0, "A", 5, 1],
        [None, "B", None, 2],
        [1, "A", 5, 3],
        [None, "B", None, 4],
    ]
    path = workbook(tmp_path / "a.xlsx", rows, "A2:A3", "A4:A5", "C2:C3", "C4:C5")
    dataset = load(path=path, trajectory="id", covariates=["dose"])
    assert read(dataset) == {"A": ([0, 1], [1, 3]), "B": ([0, 1], [2, 4])}
    assert dataset.stacked("dose").tolist() == [5] * 4


GROUPS = {
    "downward": ("Group,Rat,t,value\nA,1,0,1\n,1,3,2\n,2,0,3\n,2,3,4\nB,1,0,5\n,1,3,6\n", False),
    "across": ("Group,Rat,0,3\nA,1,1,2\n,2,3,4\nB,1,5,6\n", True),
    "under two rows": ("Group,Rat,Size (mm),\n,,0,3\nA,1,1,2\n,2,3,4\nB,1,5,6\n", True),
    "under dates": (",Date,2024-03-04,2024-03-07\nGroup,Rat,D0,D3\nA,1,1,2\n,2,3,4\nB,1,5,6\n", True),
}


@pytest.mark.parametrize("form", GROUPS)
def test_ids_that_begin_again_in_each_group_are_told_the_key(load, form):
    text, transpose = GROUPS[form]
    text += ",2,7,8\n" if transpose else ",2,0,7\n,2,3,8\n"
    keys = {"required": ["value"], "transpose": transpose, "time_unit": "day"}
    (finding,) = load(text, trajectory="Rat", **keys).findings
    assert finding.severity == "warning" and "'dataset.trajectory=[Group,Rat]'" in finding.fix
    dataset = load(text, trajectory=["Group", "Rat"], **keys)
    assert [each.id for each in dataset.trajectories] == ["A/1", "A/2", "B/1", "B/2"]
    assert dataset.stacked("value").tolist() == [*range(1, 9)] and not dataset.findings
    assert dataset.trajectories[-1].t.tolist() == [0, 3]


@pytest.mark.parametrize("group", ["Vehicle", "Saline (mL)"])
def test_a_row_with_a_group_and_an_id_is_no_condition_that_all_share(load, group):
    dataset = load(f"Group,Mouse,0,3\n{group},M1,1,2\n,M2,3,4\n", transpose=True, trajectory="Mouse")
    assert [each.id for each in dataset.trajectories] == ["M1", "M2"]


def test_nested_ids_may_each_be_written_once(load, refusal):
    text, keys = "Group,Rat,t,y\nA,1,0,1\n,,1,2\n,2,0,3\nB,1,0,4\n,,1,5\n", {"trajectory": ["Group", "Rat"]}
    assert read(load(text, **keys)) == {"A/1": ([0, 1], [1, 2]), "A/2": ([0], [3]), "B/1": ([0, 1], [4, 5])}
    assert refusal(text + "C,,2,6\n", **keys).line == 7
    assert "[Group, Mouse]" in refusal(text, trajectory="Rat").fix


def test_a_subject_may_begin_on_the_date_that_the_one_before_ended_on(load):
    text = "id,Date,Time,y\nA,2024-03-04,20:00,1\n,2024-03-05,08:00,2\nB,2024-03-05,09:00,3\n,,21:00,4\n"
    dataset = load(text, trajectory="id", time=["Date", "Time"], time_unit="hour")
    assert read(dataset) == {"A": ([0, 12], [1, 2]), "B": ([0, 12], [3, 4])}


RATS = "1,0,1\n1,1,2\n2,0,3\n2,1,4\n"
SECTIONS = {
    "stacked tables": (f"Vehicle\nRat,t,value\n{RATS}\nDrug\nRat,t,value\n{RATS}", False),
    "headings under one header": (f"Rat,t,value\nVehicle,,\n{RATS}Drug,,\n{RATS}", False),
    "headings between rows": ("Rat,0,1\nVehicle,,\n1,1,2\n2,3,4\nDrug,,\n1,1,2\n2,3,4\n", True),
}


@pytest.mark.parametrize("form", SECTIONS)
def test_ids_that_recur_under_another_heading_are_warned_of(load, form):
    text, transpose = SECTIONS[form]
    dataset = load(text, trajectory="Rat", transpose=transpose)
    assert [each.id for each in dataset.trajectories] == ["1", "2"]
    assert [(each.code, each.severity) for each in dataset.findings] == [("mixed-series", "warning")]


@pytest.mark.parametrize("times", [(0, 1, 2), (2, 1, 0)])
def test_empty_lines_between_times_part_no_runs(load, times):
    assert not load("id,t,y\n" + "\n".join(f"A,{t},1\nB,{t},2\n" for t in times), trajectory="id").findings


def test_a_lone_value_with_no_label_is_no_heading(refusal):
    assert refusal("Rat,0,1\nA,1,2\n,3,\nB,4,5\n", transpose=True, trajectory="Rat").line == 3


def test_rows_at_rest_may_lie_under_an_id_that_is_written_once(load):
    dataset = load("id,t,y\nA,0,1\n,inf,2\n,inf,3\n\nB,1,4\n,inf,5\n", trajectory="id")
    assert read(dataset)["A"] == ([0, float("inf"), float("inf")], [1, 2, 3]) and not dataset.findings
