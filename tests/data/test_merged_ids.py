"""An id that is written once, as in merged cells, holds below; any other empty id is refused."""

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
