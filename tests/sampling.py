"""Keeps a long list of cases out of the quick tests, but for a sample."""

import pytest


def sampled(cases, every):
    """One case in `every` is quick, and the others are exhaustive."""
    return [
        pytest.param(case, marks=[pytest.mark.exhaustive] * bool(number % every))
        for number, case in enumerate(cases)
    ]


def all_but(cases, *slow):
    """Only the cases that are named are exhaustive."""
    assert set(slow) <= set(cases)
    return [pytest.param(case, marks=[pytest.mark.exhaustive] * (case in slow)) for case in cases]
