"""Times keep their origin and their days, and units that a file states are held to."""

import datetime

import h5py
import numpy as np
import openpyxl
import pytest

from node_cli.data.config import TableConfig
from node_cli.data.dataset import Wanted
from node_cli.data.table.load import load_table


def table(header, *rows):
    return f"{header},y\n" + "".join(f"{row},{number}.5\n" for number, row in enumerate(rows))


def codes(dataset):
    return [(each.code, each.severity) for each in dataset.findings]


HOURS = {
    "past 24 hours": (table("time", "0:30:00", "30:00:00"), {"start": 0}, [0.5, 30]),
    "by its header": (table("Elapsed", "0:30:00", "2:00:00"), {"start": 0}, [0.5, 2]),
    "elapsed, wrapping": (table("Elapsed", "12:00", "23:00", "01:00"), {}, [12, 23, 25]),
    "said to be elapsed": (table("time", "0:30", "2:00"), {"clock": "elapsed", "start": 0}, [0.5, 2]),
    "said to be of the day": (table("time", "0:30", "2:00"), {"clock": "of_day", "start": 0}, [0, 1.5]),
    "with AM": (table("time", "1:30 AM", "9:00 AM"), {"start": 0}, [0, 7.5]),
    "of the day": (table("time", "10:00", "11:00"), {}, [0, 1]),
    "numbered days": (table("Day,Time", "0,08:00", "1,09:00", "3,08:30"), {}, [0, 25, 72.5]),
    "named days": (table("Study day,Time", "D1,22:00", "D3,08:00"), {}, [0, 34]),
    "merged days": (table("Day,Time", "1,08:00", ",16:00", "2,17:00"), {}, [0, 8, 33]),
    "days to 24:00": (table("Day,Time", "1,12:00", "1,24:00", "3,12:00", "3,24:00"), {}, [0, 12, 48, 60]),
    "days beside durations": (table("Day,Time", "1,0:30", "1,8:00", "2,24:00"), {}, [0.5, 8, 24]),
    "a month's end": (table("Day,Time", "31,20:00", "1,02:00", "1,08:00"), {}, [0, 6, 12]),
    "months": (table("Year,Month,Day,Time", "2024,2,5,08:00", "2024,3,6,09:00"), {}, [0, 30 * 24 + 1]),
    "one day's night": (table("Day,Time", "1,23:00", "1,01:00"), {}, [0, 2]),
    "weekdays": (table("Day,Time", "Mon,23:00", "Tue,01:00"), {}, [0, 2]),
    "units that agree": ("Time,y\nh,mM\n1,2\n3,4\n", {}, [1, 3]),
}


@pytest.mark.parametrize("form", HOURS)
def test_clock_times_and_durations_are_told_apart(load, form):
    text, keys, hours = HOURS[form]
    dataset = load(text, required=["y"], time_unit="hour", **keys)
    assert (dataset.trajectories[0].t.tolist(), dataset.findings) == (hours, ())


@pytest.mark.parametrize("transpose", [False, True])
def test_a_workbooks_durations_keep_their_origin(load, tmp_path, transpose):
    book, rows = (
        openpyxl.Workbook(),
        [["time", "y"], *([datetime.timedelta(hours=h), h] for h in (0.5, 2, 8))],
    )
    for row in zip(*rows, strict=True) if transpose else rows:
        book.active.append(row)
    book.save(path := tmp_path / "late.xlsx")
    dataset = load(path=str(path), time_unit="hour", start=0, transpose=transpose)
    assert (dataset.trajectories[0].t.tolist(), dataset.findings) == ([0.5, 2, 8], ())


def test_a_short_test_record_has_durations_if_training_has(load, write):
    dataset = load(table("t", "0:30:00", "30:00:00"), test=write(table("t", "0:30:00", "1:00:00"), "b.csv"))
    assert dataset.trajectories[1].t.tolist() == [1800, 3600]


@pytest.mark.parametrize(
    ("text", "keys", "severity"),
    [
        (table("time", "10:30:00", "12:00:00"), {"start": 0}, "warning"),
        (table("time", "0:30:00", "12:00:00"), {}, "advice"),
        (table("Day,Time", "Mon,08:00", "Tue,09:00"), {}, "warning"),
        (table("Day,Time", "30,08:00", "31,09:00", "1,10:00"), {}, "warning"),
        (table("Month,Day,Time", "1,5,08:00", "2,7,09:00"), {}, "warning"),
    ],
)
def test_times_that_may_be_shifted_get_a_finding(load, text, keys, severity):
    assert codes(load(text, required=["y"], **keys)) == [("ambiguous-time", severity)]


@pytest.mark.parametrize(
    "text", ["Time,y\nmin,mM\n1,2\n3,4\n", "Time,y\n[min],\n1,2\n3,4\n", table("t,t_unit", "1,min", "2,min")]
)
def test_a_stated_unit_is_not_taken_for_another(refusal, text):
    found = refusal(text, time_unit="hour")
    assert (found.key, "'min'" in found.message) == ("dataset.time_unit", True)


@pytest.mark.parametrize("unit", ["min", np.bytes_(b"minutes since 2020-01-01 00:00")])
def test_an_attributes_unit_is_not_taken_for_another(load, refusal, tmp_path, unit):
    with h5py.File(path := str(tmp_path / "a.h5"), "w") as file:
        file["time"], file["y"] = [1.0, 2.0], [3.0, 4.0]
        file["time"].attrs["units"] = unit
    assert refusal(path=path, time_unit="hour").key == "dataset.time_unit"
    assert load(path=path, time_unit="minute").trajectories[0].t.tolist() == [1, 2]


def test_times_in_two_units_are_refused(load, refusal, write):
    h, hours, m = (write(table(f"t ({unit})", 1, 2), f"{unit}.csv") for unit in ("h", "hours", "min"))
    assert "'h' in h.csv and in 'min' in min.csv" in refusal(path=[h, m]).message
    assert "'h' in the training data" in refusal(path=h, test=m).message
    assert "'min' and in 'h'" in refusal(table("time,time_unit", "30,min", "2,h")).message
    assert load(path=[h, hours]).findings == ()


@pytest.mark.parametrize(
    ("one", "other", "differ"),
    [("mg/L", "ug/L", True), ("µg/L", "ug/l", False), ("°C", "degC", False), ("left", "right", False)],
)
def test_values_in_two_units_are_a_warning(load, write, one, other, differ):
    files = [write(f"t,y ({unit})\n0,1\n1,2\n", f"{n}.csv") for n, unit in enumerate((one, other))]
    assert codes(load(path=files)) == [("mixed-units", "warning")] * differ


@pytest.mark.parametrize("title", ["ID", "Tier"])
def test_subjects_that_share_their_doses_are_a_warning(write, title):
    path = write(f"{title},t,AMT,y\n1,0,9,\n1,1,,3\n1,4,,2\n2,0,9,\n2,2,,3\n2,5,,1\n")
    wanted = Wanted({"AMT": "model.events.dose.rows", "y": "model.observe.y"})
    (found,) = load_table(TableConfig(path=path), wanted).findings
    assert (found.severity, f"dataset.trajectory={title}" in found.fix) == ("warning", True)
    assert load_table(TableConfig(path=path, trajectory=title), wanted).findings == ()


def test_a_plates_wells_are_trajectories_by_position(load, refusal):
    plate = "Cycle Nr.,1,2,3\nTime [s],0,10,20\nTemp. [°C],37,38,37\nB2,1,2,3\nBlank,4,5,6\n"
    dataset = load(plate, transpose=True, trajectory=0, inputs=["Temp."])
    read = {
        each.id: (each.columns["value"].tolist(), each.columns["Temp."][1]) for each in dataset.trajectories
    }
    assert read == {"B2": ([1, 2, 3], 38), "Blank": ([4, 5, 6], 38)}
    assert "dataset.trajectory=0" in refusal(plate, transpose=True, trajectory="Well").fix
    assert "dataset.trajectory=0" in load(plate, optional=["od"], transpose=True).layout_doubt


def test_a_long_table_with_other_names_than_the_models_is_told_the_key(load):
    text = "Probe,t,Parameter,Ergebnis,Ansatz\na,0,NH4-N,1,4\nb,0,NO2-N,2,4\nc,1,NH4-N,3,4\nd,1,NO2-N,4,4\n"
    assert "dataset.long={name: Parameter, value: Ergebnis}" in load(text, optional=["NH4"]).layout_doubt


def test_files_of_arrays_say_what_they_need(load, refusal, tmp_path):
    path = str(tmp_path / "a.npz")
    np.savez(path, time=np.array([30, 90], "timedelta64[m]"), y=[1.0, 2.0])
    assert load(path=path, time_unit="hour").trajectories[0].t.tolist() == [0.5, 1.5]
    np.savez(path, time=np.array([30, 90], "datetime64[ns]"), y=[1.0, 2.0])
    assert "less than a microsecond apart" in refusal(path=path).message
    np.savez(path, q=[1.0, 2.0], t=[0.0, 1.0, 2.0], y=np.ones((2, 3)))
    assert "dataset.axes={y: [trajectory, time]}" in refusal(path=path, required=["y"], covariates=["q"]).fix


@pytest.mark.parametrize(
    ("unit", "stamps", "days"),
    [
        ("M", ["2023-12", "2024-01", "2024-03"], [0, 31, 91]),
        ("D", ["1969-12-31", "1970-01-02"], [0, 2]),
        ("ns", ["2024-01-01T10:00:00.1", "2024-01-01T10:00:00.100864"], [0, 1e-8]),
    ],
)
def test_numpys_dates_are_timestamps(load, tmp_path, unit, stamps, days):
    np.savez(tmp_path / "a.npz", stamp=np.array(stamps, f"datetime64[{unit}]"), y=np.ones(len(days)))
    times = load(path=str(tmp_path / "a.npz"), time_unit="day").trajectories[0].t
    assert times == pytest.approx(days, rel=1e-12)


def test_dates_in_arrays_in_parts_and_in_text_lie_on_one_calendar(load, write, tmp_path):
    np.savez(tmp_path / "a.npz", date=np.array(["2024-02-28", "2024-03-01"], "datetime64[D]"), x=[1.0, 2.0])
    text = write("date,y\n2024-02-27,1\n2024-02-29,2\n", "b.csv")
    joined = load(path=[str(tmp_path / "a.npz"), text], join=True, time_unit="day").trajectories[0]
    assert joined.t.tolist() == [0, 1, 2, 3] and joined.columns["x"][[1, 3]].tolist() == [1, 2]


def test_joined_files_in_different_zones_are_warned_of(load, write):
    rows = {"x": "EST", "y": "UTC"}.items()
    files = [write(f"Time,tz,{name}\n2024-01-01 10:00,{zone},1\n", f"{name}.csv") for name, zone in rows]
    assert "'EST', 'UTC'" in load(path=files, join=True).findings[0].message


@pytest.mark.parametrize(("other", "warns"), [("UTC", True), ("GMT-04:00", True), ("UTC-5", False)])
def test_a_header_may_give_the_zone(load, write, other, warns):
    zones = {"x": "GMT-05:00", "y": other}.items()
    files = [write(f"Time ({zone}),{name}\n2024-01-01 10:00,1\n", f"{name}.csv") for name, zone in zones]
    assert bool(load(path=files, join=True).findings) == warns


@pytest.mark.parametrize("visits", ["Day-0,Day-3", "D-1,D-3,D7", "D-3,D-1"])
def test_a_dash_that_may_be_a_hyphen_is_refused(refusal, visits):
    text = "Time,y\n" + "".join(f"{visit},1.5\n" for visit in visits.split(","))
    assert "a hyphen or a minus" in refusal(text).message


ALONG_A_ROW = {
    "id,Baseline,D3,D7,D14": "'Baseline' have no time",
    "id,Pre-dose,1,2,4": "'Pre-dose' have no time",
    "id,D0,D7,M1,EOT": "'M1', 'EOT' have no time",
    "id,D0,D3,D3.1,D7": "'D3.1' is read as a later time",
    ",Volume,,Weight,\nid,D0,D3,D0,D3": "under 'Volume', 'Weight' are fitted as replicates",
    ",V,W,V,W\nid,D0,D0,D3,D3": "under 'V', 'W' are fitted as replicates",
    "id,D0,D3,D0,D3": "the columns are fitted as replicates",
    ",Rep 1,,Rep 2,\nid,D0,D3,D0,D3": "",
    "id,D0,D0,D3,D3": "",
    "id,Dose,D0,D3,Total": "",
    "id,0,6h,D1,W1": "",
}


@pytest.mark.parametrize("top", ALONG_A_ROW)
def test_visits_that_are_left_out_or_pooled_are_pointed_out(load, top):
    findings = load(f"{top}\nA,4,3,2,1\nB,5,4,3,2\n", transpose=True, trajectory="id").findings
    assert [ALONG_A_ROW[top] in each.message for each in findings] == [True] * bool(ALONG_A_ROW[top])


def test_a_baseline_may_be_a_covariate(load):
    keys = {"transpose": True, "trajectory": "id", "covariates": ["Baseline"]}
    assert not load("id,Baseline,D3,D7\nA,4,3,2\n", **keys).findings


@pytest.mark.parametrize(("name", "warns"), [("Mean", True), ("Group mean", True), ("Max", False)])
def test_a_summary_among_the_trajectories_is_warned_of(load, name, warns):
    findings = load(f"id,t,y\nA,0,1\nA,1,2\n{name},0,1\n{name},1,2\n", trajectory="id").findings
    assert [(each.code, each.line) for each in findings] == [("mixed-series", 4)] * warns


@pytest.mark.parametrize("visits", ["Day -1,Day 0,Day 3,Week 2", "D-1,D0,D3,D14", "day_-1,0,Hour 72,wk2"])
def test_numbered_days_are_durations(load, visits):
    text = "Time,y\n" + "".join(f"{visit},1.5\n" for visit in visits.split(","))
    assert load(text, time_unit="day").trajectories[0].t.tolist() == [-1, 0, 3, 14]


@pytest.mark.parametrize("visits", ["Day 0,Day 3,Week 1", "0 d,3 d,1 wk", "D0,72 h,1 wk"])
def test_visits_along_a_row_are_told_the_key(load, refusal, visits):
    text = f"Cage,{visits}\n1,1,2,3\n2,4,5,6\n"
    assert "dataset.transpose=true" in refusal(text).fix
    last = load(text, transpose=True, trajectory="Cage", time_unit="day").trajectories[-1]
    assert (last.id, last.t.tolist(), last.columns["value"].tolist()) == ("2", [0, 3, 7], [4, 5, 6])


def test_with_dt_a_row_of_visits_is_a_title(load):
    dataset = load("Cage,D0,D3\ny,1,2\n", required=["y"], transpose=True, dt=5)
    assert dataset.trajectories[0].t.tolist() == [0, 5]


def test_numbered_days_beside_a_time_are_headers(load):
    assert list(load("Hour,Day 1,Day 2\n0,1,2\n1,2,3\n").columns) == ["Day 1", "Day 2"]


def test_a_bad_cell_beside_the_first_visit_is_no_row_of_units(refusal):
    assert refusal("Time,y\nDay 0,BLQ\nDay 1,2\nDay 2,3\nDay 3,3\n").line == 2


def test_the_space_in_a_visit_is_no_separator(load):
    text = "id\tvisit\ty\na\tDay 0\t1.5\na\tDay 3\t2.5\n"
    assert load(text, time="visit", trajectory="id", time_unit="day").trajectories[0].t.tolist() == [0, 3]


@pytest.mark.parametrize(
    "header",
    ["t,y,,", "t,y,y.1,y.2", "t,y,...3,...4", "t,y,Unnamed: 2,Unnamed: 3", "t,y,,\n,Rep 1,Rep 2,Rep 3"],
)
def test_replicates_under_one_title_are_not_left_out_in_silence(load, header):
    text = f"{header}\n0,10,11,9\n1,5,6,4\n"
    (finding,) = load(text, required=["y"]).findings
    assert finding.severity == "warning" and "{y_2: 2, y_3: 3}" in finding.fix
    dataset = load(text, required=["y", "y_2", "y_3"], columns={"y_2": 2, "y_3": 3})
    assert dataset.stacked("y_3").tolist() == [9, 4] and not dataset.findings


@pytest.mark.parametrize("text", ["t,y,\n0,10,0.5\n1,5,0.4\n", "t,y,z\n0,10,11\n1,5,6\n"])
def test_a_spread_or_another_quantity_is_no_replicate(load, text):
    assert not load(text, required=["y"]).findings


def test_headers_that_are_no_times_are_quoted(refusal):
    found = refusal("Mouse,T0,T15\nA,1,2\nB,3,4\n", transpose=True, trajectory="Mouse")
    assert "'T0', 'T15' cannot be read as times" in found.message


def test_every_summary_beside_a_mean_is_named(load):
    text = "id,t,y\n" + "".join(f"{name},0,1\n{name},1,2\n" for name in ("A", "N", "Mean", "SD", "CV%"))
    assert "'N', 'Mean', 'SD', 'CV%' are" in load(text, trajectory="id").findings[0].message


def test_study_days_under_the_dates_are_no_trajectory(load):
    text = "Date,2024-03-04,2024-03-07\nStudy day,0,3\nA,1,2\n"
    assert [each.id for each in load(text, transpose=True, trajectory=0).trajectories] == ["A"]


def test_an_oscilloscopes_sample_numbers_are_no_times(load):
    text = "X,CH1,Start,Increment,\nSequence,Volt,0.0e+00,2.0e-05\n" + "".join(
        f"{i},0.5,\n" for i in range(9)
    )
    assert "dataset.dt" in load(text, required=["CH1"], time="X").findings[0].fix
    assert not load(text, required=["CH1"], dt=2e-5).findings
