"""A few of the fuzzers' cases. `python -m tests.fuzz` runs them for minutes."""

import random

import pytest

from tests.fuzz import expressions, tables


@pytest.mark.parametrize(
    ("target", "right"), [(tables, "intact: read right"), (expressions, "intact: right")]
)
def test_seeded_cases_are_right_or_refused(target, right, tmp_path):
    outcomes = [target.case(random.Random(f"0 {number}"), tmp_path) for number in range(200)]
    assert outcomes.count(right) > 50
    assert "damaged: refused" in outcomes
