from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture
def shared():
    """The folder of public data files beside the checkout, which the repository does not hold."""
    if not (SHARED / "data").is_dir():
        pytest.skip("the public data files are not beside this checkout")
    return SHARED
