import gc
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_collection_finish():
    """Each full collection of garbage would otherwise walk all of torch, pandas and the tests."""
    gc.freeze()


@pytest.fixture
def shared():
    """The folder of public data files beside the checkout, which the repository does not hold."""
    if not (SHARED / "data").is_dir():
        pytest.skip("the public data files are not beside this checkout")
    return SHARED


@pytest.fixture(autouse=True)
def no_kernel_for_a_check(request, monkeypatch):
    """`node-check device=cuda` would spend seconds in NVRTC. tests/cuda covers that."""
    if request.path.parent.name != "cuda":
        monkeypatch.setattr("node_cli.runner.check.speed.build_kernel", lambda *_: True)
