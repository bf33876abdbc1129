import pytest

from tests.checks.jobs import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
