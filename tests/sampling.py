"""Keeps a long list of cases out of the quick tests, but for a sample."""

import pytest


def sampled(cases, every):
    """One case in `every` is quick, and the others are exhaustive."""
    return [
        pytest.param(case, marks=[pytest.mark.exhaustive] * bool(number % every))
        for number, case in enumerate(cases)
    ]
