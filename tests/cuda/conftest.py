"""Most tests here run twice: on the emulator (`make test-cuda`), and on a real GPU (`make test-gpu`)."""

import pytest
import torch

from node_cli.checks.rehearsal.rehearse import Rehearsal
from tests.cuda.stand_in import Device, standing_in, why_unavailable

EMULATED = pytest.param("emulated", marks=pytest.mark.cuda)
REAL = pytest.param(
    "real", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
)


@pytest.fixture(params=[EMULATED])
def stand_in():
    """The emulated device, for a job that starts its own rehearsal."""
    if reason := why_unavailable():
        pytest.skip(reason)
    with standing_in(Device()) as device:
        yield device


@pytest.fixture
def emulated(stand_in):
    with Rehearsal("cuda") as rehearsal:
        yield stand_in
    assert rehearsal.findings == []


@pytest.fixture(params=[EMULATED, REAL])
def device(request):
    """The emulator's settings. With a real GPU they have no effect."""
    if request.param == "real":
        yield Device()
        return
    if reason := why_unavailable():
        pytest.skip(reason)
    with standing_in(Device()) as device, Rehearsal("cuda") as rehearsal:
        yield device
    assert rehearsal.findings == []
