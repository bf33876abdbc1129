import pytest

DAY = 86400


def table(times, header="time"):
    return f"{header};x\n" + "".join(f"{time};{row}\n" for row, time in enumerate(times))


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        (["2024-02-28 23:59:59.9", "2024-03-01T00:00:00.0"], [0, 86400.1]),
        (["2024-03-31T01:30:00+01:00", "2024-03-31T03:30:00+02:00", "2024-03-31T02:00Z"], [0, 3600, 5400]),
        (["2024-01-01 00:00:00.000000001", "2024-01-01 00:00:00.000000004"], [0, 3e-9]),
        (["1700-01-01", "2100-01-01"], [0, 146097 * DAY]),
        (["2024-01", "2024-03"], [0, 60 * DAY]),
        (["01/02/2024", "13/02/2024"], [0, 12 * DAY]),
        (["2/1/24", "2/13/24"], [0, 12 * DAY]),
        (["01.02.2024 10:00", "02.02.2024 10:00"], [0, DAY]),
        (["01/02/2024 11:30 AM", "01/02/2024 12:30 PM", "01/02/2024 1:30 PM"], [0, 3600, 7200]),
        (["31 Jan 2024", "Feb 2, 2024", "3-Feb-24"], [0, 2 * DAY, 3 * DAY]),
        (["23:59:58,5", "00:00:01"], [0, 2.5]),
        (["00:00:01", "23:59:59", "23:59:58"], [0, 1, 3]),
        (["10:00:30", "10:00:00", "10:01:00"], [0, 30, 60]),
        (["08:00", "20:00", "08:00"], [0, DAY / 2, DAY]),
        (["0:00:00", "49:00:00"], [0, 49 * 3600]),
        (["00:59.5", "01:00.0"], [0, 0.5]),
        (["1700000000.5", "1700000001"], [1700000000.5, 1700000001]),
    ],
)
def test_times_become_exact_seconds(load, times, seconds):
    assert load(table(times)).trajectories[0].t.tolist() == seconds


@pytest.mark.parametrize(
    ("times", "key", "choices"),
    [
        (["01/02/2024", "01/03/2024"], "day_first", {True: 29 * DAY, False: DAY}),
        (["00:00", "45:30"], "clock", {"hours": 45.5 * 3600, "minutes": 45.5 * 60}),
        (["24-01-02", "24-01-03"], "day_first", {True: 365 * DAY}),
    ],
)
def test_an_ambiguous_time_names_the_key_that_settles_it(load, refusal, times, key, choices):
    assert f"dataset.{key}" in refusal(table(times)).fix
    for choice, seconds in choices.items():
        assert load(table(times), **{key: choice}).trajectories[0].t[1] == seconds


@pytest.mark.parametrize("last", ["2024-02-30", "2024-01-03 10:00Z", "10:00:00", "soon", "2024-01-03 27:00"])
def test_a_bad_timestamp_is_named_by_its_line(refusal, last):
    found = refusal(table(["2024-01-01", "2024-01-02", last]))
    assert (found.line, last in found.message) == (4, True)


@pytest.mark.parametrize(
    "text",
    [
        "Date,Time,x\n2024-01-01,10:00:00,1\n2024-01-03,09:00:00,2\n",
        "date time x\n2024-01-01 10:00:00 1\n2024-01-03 09:00:00 2\n",
        "2024-01-01,10:00:00,1\n2024-01-03,09:00:00,2\n",
        "Date,x\n45292.4166666667,1\n45294.375,2\n",
    ],
)
def test_dates_and_times_of_day_are_read_together(load, text):
    assert load(text).trajectories[0].t.tolist() == [0, 47 * 3600]


def test_eight_digits_under_a_date_header_are_a_date(load):
    assert load(table([20240131, 20240201], "date")).trajectories[0].t.tolist() == [0, DAY]


def test_each_trajectory_counts_from_its_own_first_row(load):
    text = "id,time,x\na,2024-01-02,1\nb,2024-03-01,1\na,2024-01-01,1\nb,2024-03-03,1\n"
    assert [one.t.tolist() for one in load(text, trajectory="id").trajectories] == [[0, DAY], [0, 2 * DAY]]
