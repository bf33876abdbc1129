"""Most tests here run twice: on the emulator (`make test-cuda`), and on a real GPU (`make test-gpu`)."""

import sys
from contextlib import ExitStack, nullcontext

import pytest
import torch

from node_cli.checks.rehearsal.rehearse import Rehearsal
from tests.checks.jobs import Bench
from tests.cuda.stand_in import Device, RealDriverInUse, has_stood_in, standing_in, why_unavailable

# NVRTC knows no such GPU, so it stops at the PTX for sm_75, which takes a third of the time.
PTX_ONLY = 79
_EMULATED = pytest.param("emulated", marks=pytest.mark.cuda)
_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no cuda device")
_REAL = pytest.param("real", marks=[pytest.mark.gpu, _NO_GPU])


def _device(kind, rehearsed):
    if kind == "real":
        if has_stood_in():
            pytest.skip("this process has the stand-in driver; run `make test-gpu` on its own")
        yield Device(is_real=True)
        return
    if reason := why_unavailable():
        (pytest.fail if sys.platform == "linux" else pytest.skip)(reason)  # NVRTC is for Linux alone.
    with ExitStack() as stack:
        try:
            device = stack.enter_context(standing_in(Device(PTX_ONLY)))
        except RealDriverInUse:
            pytest.skip("this process has the real driver; run `make test-cuda` on its own")
        rehearsal = stack.enter_context(Rehearsal("cuda") if rehearsed else nullcontext())
        yield device
    assert not rehearsed or rehearsal.findings == []


@pytest.fixture(params=[_EMULATED, _REAL])
def device(request):
    """Tensors can go to "cuda". It has the emulator's settings, which a real GPU ignores."""
    yield from _device(request.param, rehearsed=True)


@pytest.fixture(params=[_EMULATED])
def emulated(request):
    yield from _device(request.param, rehearsed=True)


@pytest.fixture(params=[_EMULATED, _REAL])
def driver(request):
    """As `device`, for whole jobs, which start their own rehearsal."""
    yield from _device(request.param, rehearsed=False)


@pytest.fixture(params=[_EMULATED])
def stand_in(request):
    yield from _device(request.param, rehearsed=False)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def on_cuda(bench):
    """Trains on a device from `driver` or `stand_in`."""

    def train(device, file, *overrides):
        return bench.train(
            file, *overrides, "device=cuda", f"device.rehearse={str(not device.is_real).lower()}"
        )

    return train
