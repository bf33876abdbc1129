"""A file that could be taken for another layout is read right, refused, or read with a finding."""

import pytest

from tests.data.test_layouts import LONG, rows


def by_label(title):
    return f"t,{title},value\n0,a,1\n0,b,50\n1,a,2\n1,b,60\n2,a,3\n2,b,70\n"


ACROSS = "t,0,10,20\nx,1,2,3\ny,4,5,6\n"
OWN_TIMES = "time,x,time.1,y\n0,1,0,5\n1,2,5,6\n"
DOUBTFUL = {
    "channels": (by_label("channel"), {}, "warning", "dataset.long={name: channel, value: value}"),
    "channels in turn": ("t,channel,value\n0,a,1\n1,b,50\n2,a,2\n3,b,60\n", {}, "warning", "dataset.long"),
    "compartments": (
        "t,CMT,DV\n0,1,9\n1,2,5\n2,1,8\n3,2,6\n",
        {"required": ["DV"]},
        "warning",
        "dataset.long",
    ),
    "subjects": (by_label("animal"), {}, "advice", "dataset.trajectory"),
    "subjects in a long table": (
        "id,t,name,value\n1,0,a,1\n1,1,a,2\n2,0,a,10\n2,1,a,20\n",
        {"long": LONG, "required": ["a"]},
        "advice",
        "dataset.trajectory",
    ),
    "units": ("t,name,value,unit\n0,a,1,mg\n1,a,900,ug\n", {"long": LONG}, "warning", "one unit"),
    "across, with dt": (ACROSS, {"dt": 1}, "warning", "dataset.transpose"),
    "across, by position": (ACROSS, {"time": 1}, "warning", "dataset.transpose"),
    "across, with numbered rows": ("t,0,10,20\n1,1,2,3\n2,4,5,6\n", {}, "warning", "dataset.transpose"),
    "side by side": (OWN_TIMES, {"required": ["x", "y"]}, "warning", "dataset.block=all"),
}


@pytest.mark.parametrize("form", DOUBTFUL)
def test_series_that_are_read_as_one_are_told_the_key(load, form):
    text, keys, severity, fix = DOUBTFUL[form]
    (found,) = load(text, **keys).findings
    assert (found.code, found.severity, fix in found.fix) == ("mixed-series", severity, True)


PLAIN = {
    "replicates": (by_label("replicate"), {"required": ["value"]}),
    "one name": ("t,name,x\n0,Kim,1\n1,Kim,2\n", {}),
    "a name for each id": (
        "id,species,t,x\n1,cat,0,1\n1,cat,1,2\n2,dog,0,3\n2,dog,1,4\n",
        {"trajectory": "id"},
    ),
    "a square wave": ("t,signal,x\n0,0,1\n1,1,2\n2,0,3\n3,1,4\n", {"required": ["x"]}),
    "a dose's compartment": ("t,CMT,DV\n0,1,.\n1,2,5\n2,1,.\n3,2,6\n4,2,3\n", {"required": ["DV"]}),
    "a unit for each name": ("t,name,value,unit\n0,a,1,mg\n0,b,9,ug\n", {"long": LONG}),
    "numbered units": ("t,unit,x\n0,1,5\n1,1,6\n2,2,7\n3,2,8\n", {"required": ["x"]}),
    "numbered wells": ("time,1,2,3\n1,5,6,7\n2,6,7,8\n3,7,8,9\n", {}),
    "temperatures": ("t,t1,t2,x\n0,20,30,1\n1,21,31,2\n", {}),
    "the same times twice": ("time,x,time.1,y\n0,1,0,5\n1,2,1,6\n", {"required": ["x", "y"]}),
}


@pytest.mark.parametrize("form", PLAIN)
def test_an_ordinary_table_has_no_finding(load, form):
    text, keys = PLAIN[form]
    assert load(text, **keys).findings == ()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (OWN_TIMES, ["0,0,1,5", "0,1,2,", "0,5,,6"]),
        ("t,x,y\nStep 1: heat\n0,1,5\n1,2,6\nStep 2: cool\n2,3,7\n", ["0,0,1,5", "0,1,2,6", "0,2,3,7"]),
    ],
)
def test_the_tables_of_a_file_may_be_one_record(load, text, expected):
    assert rows(load(text, ["x", "y"], block="all", join=True))[1:] == expected


@pytest.mark.parametrize(
    ("text", "keys", "key"),
    [
        ("t,x\nStep 1: heat\n0,1\n1,2\nStep 2: cool\n2,3\n3,4\n", {}, "dataset.join"),
        ("id,t,x\na,0,1\nb,0,2\n\nid,t,y\na,0,5\na,1,6\n", {"trajectory": "id"}, "dataset.block"),
        ("# t x y\n0 1 5\n1 2 6\n# t y x\n2 7 3\n", {}, "dataset.block"),
        ("ID,0,10,20\n1,1,2,3\n2,4,5,6\n", {}, "dataset.transpose"),
        ("Mouse,0,1,2\nm1,5,4,3\n", {"transpose": True, "trajectory": "Rat"}, "dataset.trajectory"),
        ("t (s),x\n0,1\n60,2\n", {"time_unit": "minute"}, "dataset.time_unit"),
    ],
)
def test_a_file_with_two_readings_is_refused_by_its_key(refusal, text, keys, key):
    assert key in str(refusal(text, **keys))


def test_a_heading_is_no_series_when_dt_gives_the_times(load):
    assert load("Well,1,2,3\nA1,5,6,7\n", transpose=True, dt=30).columns == ["A1"]


def test_a_bad_cell_beside_durations_is_not_taken_for_a_remark(refusal):
    assert refusal("Gain,20\n\nid,time,y\ns,1h 4m 3s,72\ns,0h 0m 0s,1..2\n", ["y"]).line == 5
    assert refusal("Gain,20\n\ntime,y\n0 s,oops\n9 s,5\n", ["y"]).line == 4


def test_durations_may_stand_beside_one_column_under_settings_and_titles(load):
    text = "Rate,Frames,Units\n100,5,mm\n\ntime,y\n0 s,4\n1 min,3\n1 h,2\n"
    assert rows(load(text))[1:] == ["0,0,4", "0,60,3", "0,3600,2"]
    runs = load("time,y\nRun 1\n0 s,4\n1 min,3\nRun 2\n0 s,5\n2 min,1\n").trajectories
    assert [each.t.tolist() for each in runs] == [[0, 60], [0, 120]]


def test_files_with_no_column_in_common_are_told_to_join(load, refusal, write):
    paths = [write("t,x\n0,1\n1,2\n", "a.csv"), write("t,u\n0,5\n", "b.csv")]
    assert "dataset.join" in load(path=paths).findings[0].fix
    assert "b.csv has it" in refusal(path=paths, inputs=["u"]).fix


@pytest.mark.parametrize("ids", [("Rat", "rat"), ("01", "1")])
def test_ids_may_look_alike_across_files(load, write, ids):
    paths = [write(f"id,t,{name}\n{each},0,1\n", f"{name}.csv") for name, each in zip("xy", ids, strict=True)]
    assert [each.code for each in load(path=paths, join=True, trajectory="id").findings] == ["similar-ids"]


def test_zeros_in_dose_rows_and_resets_are_a_warning(load):
    text, ignore = "TIME,DV,AMT,EVID\n0,0,100,1\n1,5,0,0\n", {"DV": "EVID != 0"}
    (found,) = load(text, ["DV", "AMT"]).findings
    assert (found.code, found.line, "{DV: 'EVID != 0'}" in found.fix) == ("unused-dosing", 2, True)
    assert not load(text, ["DV", "AMT"], ignore=ignore).findings
    (found,) = load(text + "9,0,100,4\n", ["DV", "AMT"], ignore=ignore).findings
    assert (found.line, "reset" in found.fix) == (4, True)
