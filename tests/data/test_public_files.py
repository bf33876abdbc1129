"""Files as their owners saved them, against the values on their last lines."""

import pytest

CASES = [
    # File, keys, column, trajectories, rows, and the last row's time and value.
    ("hudson-bay-lynx-hare.csv", {}, "Hare", 1, 21, 1920, 24.7),
    ("alpha_pinene.csv", {}, "y5", 1, 8, 36420, 25.7),
    ("Theoph.csv", {"trajectory": "Subject", "covariates": ["Dose"]}, "conc", 12, 132, 24.15, 1.17),
    ("Phenobarb.csv", {"trajectory": "Subject", "covariates": ["Wt"]}, "conc", 59, 744, 146.8, 40.2),
    ("cascaded_tanks.csv", {"dt": 4}, "yVal", 1, 1024, 4092, 3.7179),
    ("SNLS80mV.csv", {"dt": 1}, "V2", 1, 131072, 131071, -0.0072247),
    ("pendulum.txt", {"time": 1, "columns": {"o": 2}}, "o", 1, 556, 99.5, 0.73593359479585685),
    ("torsion_wheel.csv", {}, "Spannung U_B1", 1, 241, 24.00084, 0.005),
    ("oscilloscope.csv", {}, "channel_a", 1, 7817, 9.65519995, 0.02487259),
    ("tracked_pendulum.txt", {}, "x", 1, 4206, 140.22500000000002, 0.1686570972713174),
    ("temperature_logger.log", {"columns": {"T": 3}}, "T", 1, 2024, 2318, 20.38),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_public_file_loads(load, shared, case):
    name, keys, column, *expected = case
    found = load(None, [column], path=str(shared / "data" / name), **keys).trajectories
    assert [len(found), sum(map(len, found)), found[-1].t[-1], found[-1].columns[column][-1]] == expected


def test_a_header_that_leaves_out_columns_asks_for_positions(refusal, shared):
    for keys in ({}, {"time": 1}):
        fix = refusal(optional=["o", "v"], path=str(shared / "data" / "pendulum.txt"), **keys).fix
        assert "by position" in fix
        assert "dataset.columns" in fix
