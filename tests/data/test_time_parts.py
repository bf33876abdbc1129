"""A time in several columns is read as one when they are listed, and is never read in part in silence."""

import re

import numpy as np
import pandas as pd
import pytest

from node_cli.data.config import TableConfig
from node_cli.data.dataset import Wanted
from node_cli.data.table.load import load_table
from node_cli.diagnostic import DiagnosticError


def table(header, *rows):
    return f"{header},y\n" + "".join(f"{row},{number}.5\n" for number, row in enumerate(rows))


def advised(fix):
    """The keys that a message gives."""
    keys = {"time": re.search(r"dataset\.time=\[(.*?)\]", fix)[1].split(",")}
    return keys | {"columns": dict(re.findall(r"dataset\.columns\.(\w+)=(\w+)", fix))}


QUARTER_HOURS = [f"{hour:02}{minute:02}" for hour in (22, 23, 0, 1, 2) for minute in (0, 15, 30, 45)]
DAYS = {
    "days and hours": (table("Day,Hour", "1,0", "1,6", "2,0", "2,18"), [1, 1.25, 2, 2.75]),
    "merged days": (table("Day,Hour", "1,0", ",6", "2,0", ",18"), [1, 1.25, 2, 2.75]),
    "hours called time": (table("Day,Time", "0,6", "0,18", "1,6", "1,12"), [0.25, 0.75, 1.25, 1.5]),
    "a logger's": (table("Year,DOY,Time", "2023,365,600", "2023,365,2400", "2024,1,1200"), [0, 0.75, 1.25]),
    "dates and hours": (table("Date,Hour", "2024-02-28,6", "2024-02-28,12", "2024-03-01,6"), [0, 0.25, 2]),
    "months": (table("Year,Month", "2023,12", "2024,1", "2024,3"), [0, 31, 91]),
    "named months": (table("Month,Year", "Dec,2023", "January,2024", "MAR,2024"), [0, 31, 91]),
    "quarters": (table("Year,Quarter", "2023,Q4", "2024,Q1", "2024,Q2"), [0, 92, 183]),
    "days of the year": (table("Year,DOY", "2024,365", "2024,366", "2025,1"), [0, 1, 2]),
    "ISO weeks": (table("Year,Week", "2015,52", "2015,53", "2016,1"), [0, 7, 14]),
    "MMWR weeks": (table("Year,Week", "2014,52", "2014,53", "2015,1"), [0, 7, 14]),
    "ISO's week dates": (table("year,week,day", "2020,53,6", "2020,53,7", "2021,1,1"), [0, 1, 2]),
    "weekdays from 0": (table("Year,Week,Day", "2023,10,0", "2023,10,6", "2024,30,0"), [0, 6, 504]),
    "numbered in words": (table("Day,Hour", "Day 1,0", "Day 1,6", "Day 2,0"), [1, 1.25, 2]),
    "weeks with a W": (table("Year,Week", "2022,W52", "2023,W01", "2023,W03"), [0, 7, 21]),
    "visits and hours": (table("Visit,Time", "D1,0", "D1,6", "D3,0", "D3,6"), [1, 1.25, 3, 3.25]),
    "weather": (table("YR,MO,DY,HR", "2024,2,28,12", "2024,2,29,0", "2024,3,1,6"), [0, 0.5, 1.75]),
    "a stopwatch": (table("min,sec", "0,0", "0,43.2", "1,4.8", "1,26.4"), [0, 0.0005, 0.00075, 0.001]),
    "a buoy's": (table("YY,MM,DD,hh,mm", "2023,12,31,22,48", "2024,01,01,01,12"), [0, 0.1]),
    "a night": (
        table("Date,Time", "2023-01-01,2100", "2023-01-02,0000", "2023-01-02,0300"),
        [0, 0.125, 0.25],
    ),
    "a numbered night": (table("DOY,Hour", "001,18", "002,0", "002,6"), [1.75, 2, 2.25]),
    "a date that is a day": (table("Year,Month,Date", "2023,01,31", "2023,02,01"), [0, 1]),
    "hours in hundreds": (
        table("Date,Hour", "2023-01-01,0", "2023-01-01,600", "2023-01-01,1200"),
        [0, 0.25, 0.5],
    ),
    "milliseconds": (
        table("Date,Time,ms", "2023-01-01,10:00:00,0", "2023-01-01,10:00:00,864", "2023-01-01,10:00:01,728"),
        [0, 1e-5, 2e-5],
    ),
    "days that happen to rise": (table("Year,Month,Date", "2023,1,1", "2023,2,5", "2023,3,9"), [0, 35, 67]),
    "units under a header": ("Time,,y\nh,min,\n0,0,1\n0,36,2\n1,12,3\n", [0, 0.025, 0.05]),
    "nanoseconds": (table("secs,nsecs", "0,0", "0,864000000"), [0, 1e-5]),
    "packed months": (table("Month", 202311, 202312, 202401), [0, 30, 61]),
    "packed weeks": (table("Week", 202251, 202252, 202301), [0, 7, 14]),
    "half hours": (table("Time", 830, 900, 930, 1000), np.arange(4) / 48),
    "0830, past midnight": (table("Time", *QUARTER_HOURS), np.arange(20) / 96),
}


@pytest.mark.parametrize("form", DAYS)
def test_the_message_gives_the_keys_that_read_it(load, form):
    text, days = DAYS[form]
    try:
        (fix,) = [each.fix for each in load(text, required=["y"]).findings if each.severity == "warning"]
    except DiagnosticError as error:
        fix = error.diagnostic.fix
    dataset = load(text, required=["y"], time_unit="day", **advised(fix))
    assert dataset.trajectories[0].t == pytest.approx(days, abs=1e-12)
    assert (dataset.findings, dataset.unused_columns) == ((), ())


@pytest.mark.parametrize("seed", range(3))
def test_random_instants_agree_with_pandas(load, seed):
    seconds = np.sort(np.random.default_rng(seed).integers(-2e9, 2e9, 200))
    stamps = pd.to_datetime(seconds, unit="s")
    forms = {"Year,Month,Day,Hour,Minute,Second": "%Y,%m,%d,%H,%M,%S", "Year,DOY,Time": "%Y,%j,%X"}
    for header, form in forms.items():
        dataset = load(table(header, *stamps.strftime(form)), required=["y"], time=header.split(",")[::-1])
        assert dataset.trajectories[0].t.tolist() == (seconds - seconds[0]).tolist()


WHOLE = {
    "a label of the day": table("Day,Time", "1,0", "1,12", "1,16", "2,16", "2,24"),
    "hours in all": table("Day,Time (h)", "1,0", "1,12", "2,30", "3,60"),
    "a date's own parts": table("Date,Year,Month,Day", "2023-12-31,2023,12,31", "2024-01-01,2024,1,1"),
    "a timestamp's hour": table("Timestamp,Hour", "2024-01-01 06:00,6", "2024-01-02 05:00,5"),
    "years with fractions": table("Year,Quarter", "2023.75,4", "2024,1", "2024.25,2"),
    "one hour each day": table("Date,Hour", "2024-01-01,9", "2024-01-02,9"),
    "minutes on several days": table("Day,Time (min)", "1,0", "1,5", "2,0", "2,5"),
    "hours through the days": table("Day,Time", "1,0", "1,24", "2,24", "2,36", "3,60"),
    "replicates of a day": table("Hour", 0, 8, 16, 0, 8, 16),
    "a sample added last": table("Day", 1, 7, 14, 28, 21),
    "newest first": table("Month", *range(12, 0, -1)),
    "round numbers": table("Time", *range(0, 2000, 50)),
    "one zone": table("datetime,tz_cd", "2024-03-10 01:30,EST", "2024-03-10 03:00,EST"),
    "UTC beside zones": table("Time (UTC),tz", "2024-03-10 06:30,EST", "2024-03-10 07:00,EDT"),
    "offsets beside zones": table("Time,tz", "2024-03-10 01:30-05:00,EST", "2024-03-10 03:00-04:00,EDT"),
    "curves of several ages": table("Time,1 d", "0,1", "1,2", "2,3"),
    "visits that name the times": table("Visit,Time", "Day 1,0", "Day 4,3", "Day 8,7"),
    "weeks that name the times": table("Visit,Time", "Week 0,0", "Week 2,2", "Week 4,4"),
    "wells": table("Well,Time", "D1,0", "D2,1", "D3,5"),
    "a zone of a field": table("Date,Zone", "2024-01-01,north", "2024-01-02,south"),
    "a place in winter": table("Time,tz", "2024-03-01 00:00,Europe/Berlin", "2024-03-31 01:00,Europe/Berlin"),
    "replicates each hour": table("Time", *(f"5/14/2024 {9 + i // 3}:00" for i in range(12))),
    "tens": table("Time", *range(0, 2000, 10)),
}


@pytest.mark.parametrize("form", WHOLE)
def test_a_whole_time_gets_no_warning(load, form):
    assert not [each for each in load(WHOLE[form], required=["y"]).findings if each.severity == "warning"]


DOUBTFUL = {
    "a season's weeks": (table("Week", 51, 52, 1, 2), None),
    "a water year's months": (table("Month", 11, 12, 1), None),
    "midnight": (table("Hour,Minute", "23,50", "0,0", "0,10"), ["Hour", "Minute"]),
    "a month's end": (table("Day,Hour", "30,8", "31,8", "1,8"), ["Day", "Hour"]),
    "a week of the next year": (
        table("Year,Week", "2024,51", "2024,52", "2024,1", "2025,2"),
        ["Year", "Week"],
    ),
    "weeks of a month": (table("Year,Month,Week", "2024,1,1", "2024,1,2", "2024,2,1"), ["Year", "Month"]),
    "a packed date": (table("Date,Time", "230101,220000", "230101,230000", "230102,0", "230102,10000"), None),
    "a late date": (table("Date,Time", "2023-01-01,22:00", "2023-01-01,23:00", "2023-01-01,0:00"), None),
    "Sunday first, in ISO's weeks": (
        table("Year,Week,Day", "2024,1,6", "2024,1,7", "2024,1,1", "2024,2,2"),
        ["Year", "Week", "Day"],
    ),
    "summer time": (table("datetime,tz_cd", "2024-03-10 01:30,EST", "2024-03-10 03:00,EDT"), None),
    "offsets": (table("Time,offset", "2024-03-31 01:00,+01:00", "2024-03-31 03:00,+02:00"), None),
    "a place": (table("Time,tz", "2024-03-31 01:00,Europe/Berlin", "2024-03-31 03:00,Europe/Berlin"), None),
    "lost seconds": (table("Time", *(f"5/14/2024 9:0{i // 3}" for i in range(12))), None),
    "lost hours": (table("Time", "50:12.4", "55:12.4", "00:12.4", "05:12.4"), None),
    "periods": (table("Year,Period", "2023,M11", "2023,M12", "2024,M01"), None),
}


@pytest.mark.parametrize("form", DOUBTFUL)
def test_a_time_that_lacks_a_part_is_warned_of(load, form):
    text, time = DOUBTFUL[form]
    first = load(text, required=["y"], time=time).findings[0]
    assert (first.code, first.severity) == ("ambiguous-time", "warning")


@pytest.mark.parametrize(
    ("text", "time", "hours"),
    [
        (table("Date,Time,AM/PM", "2023-01-01,11:00,AM", "2023-01-01,01:00,PM"), None, [0, 2]),
        (table("Day,Hour,AM/PM", "0,12,AM", "0,12,PM", "0,1,PM"), ["Day", "Hour"], [0, 12, 13]),
        (table("Visit,Time", "Day 1,08:00", "Day 1,20:00", "Day 3,08:00"), None, [0, 12, 48]),
        (table("Elapsed,Session", "1:00,PM", "2:00,PM"), None, [1, 2]),
        (table("Year,Month,Date,Time", "2023,1,31,11:00", "2023,2,1,12:00"), None, [0, 25]),
    ],
)
def test_columns_beside_a_clock_are_read_with_it(load, text, time, hours):
    assert load(text, required=["y"], time=time, time_unit="hour").trajectories[0].t.tolist() == hours


def test_columns_that_are_read_with_a_clock_are_not_called_unused(load):
    text = table("Year,Month,Day,Time,AM/PM,note", "2023,1,31,11:00,AM,a", "2023,2,1,01:00,PM,b")
    assert load(text, required=["y"]).unused_columns == ("note",)


@pytest.mark.parametrize(
    ("header", "form", "step"),
    [("Period", "%G-W%V", 7), ("t", "%GW%V", 7), ("year_week", "%G-%V", 7), ("Date", "%G-W%V-%u", 3)],
)
def test_week_dates_need_no_key(load, header, form, step):
    days = np.arange(0, 40, step)
    cells = (pd.Timestamp("2020-12-14") + pd.to_timedelta(days, "D")).strftime(form)
    assert load(table(header, *cells), time_unit="day").trajectories[0].t.tolist() == days.tolist()


def test_only_a_name_tells_weeks_from_months(load, refusal):
    text, keys = table("Period", "2021-01", "2021-02"), {"time_unit": "day"}
    assert load(text, **keys).trajectories[0].t.tolist() == [0, 31]
    assert load(text, columns={"week": "Period"}, **keys).trajectories[0].t.tolist() == [0, 7]
    assert "years and weeks" in refusal(table("Period", "2021-12", "2021-13")).fix


def test_joined_files_may_have_their_times_in_different_columns(load, refusal, write):
    hours = write("Year,Month,Day,Hour,u\n2024,1,31,0,5\n2024,1,31,2,6\n", "a.csv")
    files = [hours, write("Timestamp,y\n2024-01-31 00:30,1\n", "b.csv")]
    keys = {"path": files, "join": True, "time_unit": "hour"}
    assert load(time=advised(refusal(**keys).fix)["time"], **keys).trajectories[0].t.tolist() == [0, 0.5, 2]
    assert "'Hours'" in refusal(time=["Year", "Month", "Day", "Hours"], **keys).message


def test_a_blank_day_is_not_taken_from_the_subject_before(load):
    text = table("ID,Day,Hour", "A,1,8", "A,2,8", "A,,16", "B,,20", "B,3,8")
    with pytest.raises(DiagnosticError, match="'Day' is empty") as error:
        load(text, required=["y"], time=["Day", "Hour"], trajectory="ID")
    assert error.value.diagnostic.line == 5


REFUSED = {
    "'30', which no day has": (table("Day,Hour", "1,6", "2,30"), 3),
    "'29', which is no date": (table("Year,Month,Day", "2023,2,28", "2023,2,29"), 3),
    "'366', which is no date": (table("Year,DOY", "2023,365", "2023,366"), 3),
    "'0', which is no month": (table("Year,Month", "2023,0", "2023,1"), 2),
    "'Mai', which is no month": (table("Year,Month", "2023,Apr", "2023,Mai"), 3),
    "no year in full": (table("Year,Month", "23,1", "23,2"), 2),
    "not a whole number": (table("Day,Hour", "1,0", "1.25,6"), 3),
    "'Hour' is empty": (table("Day,Hour", "1,0", "2,"), 3),
    "'Day' is empty": (table("Day,Hour", "1,12", ",6", "3,6"), 3),
    "a week 53 is missing": (table("Year,Week", "2015,52", "2016,1"), 3),
    "that year does not have": (table("Year,Week", "2017,52", "2017,53"), 3),
    "no time such as 0830": (table("Day,HHMM", "1,830", "1,875"), 3),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_cell_that_is_no_such_part_is_named(load, words):
    text, line = REFUSED[words]
    with pytest.raises(DiagnosticError, match=words) as error:
        load(text, required=["y"], time=text.split(",y")[0].split(","))
    assert error.value.diagnostic.line == line


@pytest.mark.parametrize(
    ("header", "words"),
    [("Year,Hour", "do not make a time"), ("Month,Day", "List the year"), ("Day,When", "dataset.columns")],
)
def test_a_list_that_is_no_time_is_refused(load, header, words):
    with pytest.raises(DiagnosticError, match=words):
        load(table(header, "1,1", "1,2"), required=["y"], time=header.split(","))


def test_parts_are_no_states_of_a_black_box_and_may_be_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", day=[0, 0, 1], hour=[0, 12, 6], y=[3.0, 2.0, 1.0])
    (tmp_path / "a.csv").write_text(table("day,hour", "0,0", "0,12", "1,6"))
    for name in ("a.npz", "a.csv"):
        config = TableConfig(path=str(tmp_path / name), time=["day", "hour"], time_unit="hour")
        dataset = load_table(config, Wanted({}, everything=True))
        assert (dataset.trajectories[0].t.tolist(), list(dataset.columns)) == ([0, 12, 30], ["y"])
